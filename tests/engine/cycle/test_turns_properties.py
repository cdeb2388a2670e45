"""Random clusters that change between any two cycles, also in the middle of a search."""

import random
from collections import Counter

import pytest
from msgspec import structs

from aliquot.model.pods import PodState
from tests.support.builders.objects import pod, with_meta
from tests.support.closed_loop.generate import random_scenario
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW

SEEDS = 60


class Churn:
    """Pods of a random scenario come and go at random, beside pods with no GPU and pods that accept one node."""

    def __init__(self, seed, max_steps=None):
        scenario = random_scenario(seed)
        self.chance, self.max_steps, self.now = random.Random(seed), max_steps, NOW.timestamp()
        self.nodes = [each for each in scenario.objects if each["kind"] == "Node"]
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}
        self.workloads = scenario.workloads
        self.scheduler = Scheduler([namespace, *scenario.objects, *filter(None, (w.group for w in self.workloads))])
        self.engine, self.view = self.scheduler.engine, self.scheduler.engine.view
        self.created, self.counts = 0, Counter()
        for workload in (each for each in self.workloads if not each.arrives):
            for _ in range(workload.replicas):
                self.create(workload.pod, workload.claim)
        self.wait(0)

    def change(self):
        chance, action = self.chance, self.chance.random()
        pods = [each for _, each in sorted(self.view.pods.items()) if not each.placeholder]
        running = [each for each in pods if each.state is PodState.RUNNING]
        leaving = [each for each in pods if each.state in (PodState.TERMINATING, PodState.STUCK)]
        if action < 0.25:
            workload = chance.choice(self.workloads)
            for _ in range(workload.min_member):
                self.create(workload.pod, workload.claim)
        elif action < 0.45:
            labels = chance.choice([{}, chance.choice(self.workloads).pod["metadata"]["labels"]])
            self.create(pod("cpu", labels=labels, spec={"priority": chance.choice([0, 50])}, cpu=chance.choice([1, 7])))
        elif action < 0.55 and running:
            self.engine.set_pod(structs.replace(chance.choice(running), state=PodState.TERMINATING))
        elif action < 0.7 and leaving:
            self.engine.remove_pod(chance.choice(leaving).uid)
        elif action < 0.92 and pods:
            self.engine.remove_pod(chance.choice(chance.choice([running or pods, pods])).uid)
        elif action < 0.95:
            node = chance.choice(self.nodes)
            self.scheduler.show(with_meta(node, labels=node["metadata"]["labels"] | {"touched": str(action)}))
        else:
            self.wait(chance.choice([20, 320, 700]))

    def create(self, source, claim=None):
        self.created += 1
        name, spec = f"p{self.created}", dict(source["spec"])
        if claim:
            self.scheduler.show(with_meta(claim, name=name))
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        if self.chance.random() < 0.2:
            spec["nodeSelector"] = {"kubernetes.io/hostname": self.chance.choice(self.nodes)["metadata"]["name"]}
        created = NOW.fromtimestamp(self.now, NOW.tzinfo).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.scheduler.show(with_meta(source, name=name, uid=name, creationTimestamp=created) | {"spec": spec})

    def cycle(self):
        """Run one cycle, show its Bindings, and return the pods that it decided on."""
        self.scheduler.catch_up()
        before = {uid: each.state for uid, each in self.view.pods.items() if not each.state.is_reservation}
        has_moves = any(each.state is PodState.MOVED for each in self.view.pods.values())
        decisions = self.engine.decide(self.now, 4, self.max_steps)
        plans = decisions.eviction_plans
        decided = [each.pod.uid for each in decisions.placements]
        decided += [each.pod.uid for plan in plans for each in (*plan.nominees, *plan.evictions)]
        for uid in before.keys() - {*decided, *decisions.withdrawn}:  # so nothing of a paused search shows
            handed_over = [PodState.NOMINATED] if has_moves or plans else []  # a replacement takes a moved pod's place
            assert self.view.pods[uid].state in (before[uid], PodState.STUCK, *handed_over), uid
        self.assert_nothing_is_overfilled()
        for placement in decisions.placements:
            self.engine.set_pod(placement.pod)
        self.counts["evictions"] += sum(len(plan.evictions) for plan in plans)
        for error in self.engine.take_errors():
            raise error.cause
        return decided

    def wait(self, seconds):
        """Let the time pass, with all the cycles that the engine asks for."""
        end, decided = self.now + seconds, []
        for _ in range(20_000):
            self.scheduler.catch_up()
            if self.view.is_busy(self.now):
                decided += self.cycle()
            elif self.now < end:
                self.now = min(end, self.view.next_timer or end)
            else:
                return decided
        raise AssertionError("the engine does not come to rest")

    def assert_nothing_is_overfilled(self):
        for states in ({PodState.TERMINATING}, {PodState.NOMINATED, PodState.MOVED}):
            for node in self.view.nodes():
                pods = [each for each in self.view.pods_on(node.name) if each.state in {PodState.RUNNING, *states}]
                promised = Counter()
                for grant in (grant for each in pods for grants in each.grants.values() for grant in grants):
                    promised[grant.uuid] += grant.memory_mib
                assert all(promised[card.uuid] <= card.memory_mib for card in node.cards)
                assert sum(each.shape.cpu_milli for each in pods) <= node.allocatable["cpu"]

    def assert_waking_all_finds_nothing(self):
        self.wait(0)
        while (self.view.next_timer or self.now + 2) <= self.now + 1:  # a change of the shares is acted on by then
            self.wait(1)
        self.engine.set_budgets({})  # any change of budgets has every job tried again
        assert self.wait(0) == []


def woken_selectively(seed):
    churn = Churn(seed)
    for _ in range(40):
        churn.change()
        churn.assert_waking_all_finds_nothing()
    return churn.counts


def paused_at_every_step(seed):
    churn = Churn(seed, max_steps=1 + seed % 8)
    for _ in range(6):
        for _ in range(10):
            churn.change()
            for _ in range(churn.chance.randrange(8)):
                churn.cycle()
        churn.assert_waking_all_finds_nothing()
    return churn.counts


@pytest.mark.parametrize("run", [woken_selectively, paused_at_every_step])
def test_no_job_that_could_run_is_left_waiting(run):
    counts = Counter()
    for seed in range(SEEDS):
        try:
            counts += run(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert counts["evictions"] > SEEDS

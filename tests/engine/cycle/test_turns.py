"""Cycles that are limited in steps: what pauses, who goes first, and who is tried again."""

import threading

import pytest
from msgspec import structs

from aliquot.engine.cycle.schedule_job import JobScheduler
from aliquot.engine.eviction.scenario import Scenario
from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod, PodState, Shape
from aliquot.model.policy import Policy
from tests.support.builders.objects import node, pod, with_meta
from tests.support.builders.teams import asking, budget, filling, many, pod_group, queue, running
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW

STEPS = 8


class Live:
    """An engine that is shown objects between cycles of a few steps."""

    def __init__(self, *objects):
        self.scheduler = Scheduler([])
        self.engine, self.view = self.scheduler.engine, self.scheduler.engine.view
        self.now, self.bound, self.nominated, self.evicted = NOW.timestamp(), {}, set(), set()
        self.show({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}, *objects)

    def show(self, *objects):
        for each in objects:
            created = each["metadata"].get("creationTimestamp", "2026-06-01T12:00:00Z")
            self.scheduler.show(with_meta(each, uid=each["metadata"]["name"], creationTimestamp=created))
        self.scheduler.catch_up()

    def cycles(self, count, steps=STEPS):
        for _ in range(count):
            decisions = self.engine.decide(self.now, 16, steps)
            self.bound |= {each.pod.name: each.node for each in decisions.placements}
            for plan in decisions.eviction_plans:
                self.nominated.update(each.pod.name for each in plan.nominees)
                self.evicted.update(each.pod.name for each in plan.evictions)
        return self

    def settle(self, steps=STEPS):
        for _ in range(2000):
            if not self.view.is_busy(self.now):
                return self
            self.cycles(1, steps)
        raise AssertionError("the engine does not come to rest")


def borrowed(nodes=12):
    """Nodes of two cards, all taken by the queue `b`, which has no quota."""
    names = [f"n{at}" for at in range(nodes)]
    pods = [each for name in names for each in filling(name, range(2), name, "b", labels={"app": "b"})]
    return [*(node(name, 16000, 16000) for name in names), queue("a", 2 * nodes), queue("b"), *pods]


def blocked(nodes=6):
    """A pod that needs three cards, and nodes of three cards that each have a pod which cannot be evicted."""
    built = [asking("wide", "a", gpu=3, priority=50)]
    for name in (f"w{at}" for at in range(nodes)):
        built += [node(name, *[16000] * 3), running(f"{name}-protected", f"{name}-0", "b", priority=100)]
        built += filling(name, (1, 2), name, "b")
    return built


def gang(name="g", size=10, **terms):
    return [pod_group(name, size), *many(size, name, "a", group=name, **terms)]


@pytest.fixture
def make():
    made = []
    yield lambda *objects: made.append(Live(*objects)) or made[-1]
    for live in made:
        live.engine.close()


def test_a_search_that_pauses_ends_as_one_that_does_not(make):
    paused = make(*borrowed(), *gang()).cycles(5)
    assert not paused.evicted
    assert {each.state for each in paused.view.pods.values()} == {PodState.RUNNING, PodState.PENDING}
    assert [why.status.reason for why in paused.view.explain(["g-0"])] == ["GangDoesNotFit"]
    whole = make(*borrowed(), *gang()).settle(steps=None)
    assert len(whole.evicted) == 10
    assert paused.settle().evicted == whole.evicted
    assert paused.view.pods == whole.view.pods


def test_a_search_finds_the_jobs_that_it_holds_again_after_a_pause():
    session = Session(Policy.DEFAULT)
    session.set_pod(Pod("deleted", "default", "deleted", Shape()))
    session.begin_branch()
    session.set_pod(Pod("supposed", "default", "supposed", Shape()))
    held = dict(session.jobs)
    session.switch_branch()
    session.remove_pod("deleted")
    assert not session.jobs
    session.switch_branch()
    assert session.jobs == held
    assert all(job.has_pending for job in held.values())


def test_a_new_pod_is_placed_in_the_next_cycle_while_a_search_is_paused(make):
    live = make(*borrowed(), *gang()).cycles(5)
    live.show(pod("small", cpu=1))
    assert (list(live.cycles(1).bound), live.evicted) == (["small"], set())
    assert len(live.settle().nominated) == 10


def test_new_pods_without_end_do_not_stop_a_search(make):
    live = make(*borrowed(), *gang())
    for at in range(200):
        live.show(pod(f"small-{at}", cpu="1m"))
        live.cycles(1)
    assert len(live.nominated) == 10


def test_a_new_pod_is_tried_before_many_that_were_refused(make):
    refused = [asking(f"wide-{at}", gpu=3, mem=1000 + at) for at in range(100)]
    live = make(node("n", 16000, 16000), node("m", 16000), running("old", "m-0"), *refused).settle()
    live.engine.remove_pod("old")
    live.cycles(2).show(asking("small", mem=1000, gpu=1))
    assert live.cycles(1).bound == {"small": "n"}


def test_a_new_pod_does_not_take_a_card_that_was_freed_for_an_older_one(make):
    other = node("other", 16000, labels={"pool": "other"}, taints=[{"key": "other", "effect": "NoSchedule"}])
    there = {"nodeSelector": {"pool": "other"}, "tolerations": [{"operator": "Exists"}]}
    older = with_meta(asking("older", spec=there), creationTimestamp="2026-06-01T11:59:00Z")
    live = make(*borrowed(), other, running("ends", "other-0"), older).settle()
    live.show(*gang())
    live.cycles(5).engine.remove_pod("ends")
    live.show(asking("newer", spec=there, gpu=1, mem=1000))
    assert not live.cycles(6).bound
    assert live.settle().bound == {"older": "other"}


def test_a_new_pod_does_not_take_a_limit_that_was_freed_for_an_older_one(make):
    taint, tolerant = [{"key": "other", "effect": "NoSchedule"}], {"tolerations": [{"operator": "Exists"}]}
    nodes = [node(name, 16000, taints=taint) for name in ("x", "y")]
    older = with_meta(asking("older", "c", spec=tolerant), creationTimestamp="2026-06-01T11:59:00Z")
    live = make(*borrowed(), *nodes, queue("c", 1, limit=1), running("ends", "x-0", "c"), older).settle()
    live.show(*gang())
    live.cycles(5).engine.remove_pod("ends")
    live.show(asking("newer", "c", spec=tolerant, gpu=1, mem=1000))
    assert list(live.settle().bound) == ["older"]


def test_a_new_pod_does_not_take_the_free_card_that_a_paused_search_counts_on(make):
    live = make(*borrowed(), node("free", 16000), *gang()).cycles(8)
    live.show(asking("newer", gpu=1, mem=1000))
    assert (live.settle().bound, len(live.evicted)) == ({}, 9)


def test_pods_that_end_during_a_search_are_not_evicted_and_spare_others(make):
    victims = make(*borrowed(), *gang()).settle(steps=None).evicted
    live = make(*borrowed(), *gang()).cycles(5)
    other = min(uid for uid, each in live.view.pods.items() if each.node and uid not in victims)
    for uid in (min(victims), other):
        live.engine.remove_pod(uid)
    assert (len(live.settle().nominated), len(live.evicted)) == (10, 8)


def test_what_a_search_found_is_checked_against_a_budget_that_came_meanwhile(make):
    cycles, counting = 0, make(*borrowed(), *gang())
    while not counting.cycles(1).evicted:
        cycles += 1
    live = make(*borrowed(), *gang()).cycles(cycles - 2)
    live.show(budget("b", {"app": "b"}, maxUnavailable=0) | {"status": {"disruptionsAllowed": 0}})
    assert (live.settle().evicted, live.nominated) == (set(), set())


def test_a_search_ends_although_the_nodes_keep_changing(make):
    live = make(*borrowed(), *gang())
    for at in range(20):
        live.show(node("flapping", labels={"at": str(at)}))
        live.cycles(1)
    assert len(live.nominated) == 10


def test_a_search_that_fails_is_made_again_if_a_pod_ended_while_it_was_paused(make):
    live = make(queue("a", 3), queue("b"), *blocked()).settle()
    live.engine.set_budgets({})  # this wakes every job
    live.cycles(1).engine.remove_pod("w0-protected")
    assert live.settle().evicted == {"w0-1", "w0-2"}


def test_a_job_that_is_woken_again_and_again_leaves_the_next_one_its_search(make):
    live = make(*borrowed(), *blocked(), *gang())
    for _ in range(200):
        live.engine.set_budgets({})  # this wakes every job
        live.cycles(1)
    assert live.nominated == {f"g-{at}" for at in range(10)}


@pytest.mark.parametrize("ending", ["closed", "deleted"])
def test_a_paused_search_leaves_no_thread(make, ending):
    before = set(threading.enumerate())
    live = make(*borrowed(), *gang()).cycles(5)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.is_alive())
    if ending == "closed":
        live.engine.close()
    else:
        for at in range(10):
            live.engine.remove_pod(f"g-{at}")
        live.settle()
    thread.join(30)
    assert not thread.is_alive()
    assert not any(each.state in (PodState.TERMINATING, PodState.NOMINATED) for each in live.view.pods.values())


def test_an_exception_in_a_resumed_search_parks_the_job(make, monkeypatch, pod_errors):
    live = make(*borrowed(), *gang()).cycles(5)
    monkeypatch.setattr(Scenario, "_accept", lambda *_: 1 / 0)
    assert not live.settle().evicted
    assert {type(error.cause) for error in pod_errors} == {ZeroDivisionError}


@pytest.fixture
def tried(monkeypatch):
    """The names of the pods whose jobs were tried."""
    names, schedule = [], JobScheduler.schedule
    monkeypatch.setattr(JobScheduler, "schedule", lambda self, job: names.extend(job.pods) or schedule(self, job))
    return names


@pytest.mark.parametrize(
    ("ending", "woken"),
    [("cpu-on-roomy", []), ("cpu-on-tight", ["for-tight"]), ("gpu-on-roomy", ["in-queue", "for-roomy"])],
)
def test_a_pod_that_ends_wakes_only_the_jobs_that_it_could_help(make, tried, ending, woken):
    nodes = [node("roomy", 16000), node("tight", 16000, room={"cpu": 4})]
    holders = [pod("cpu-on-roomy", on="roomy", cpu=1), pod("cpu-on-tight", on="tight", cpu=4)]
    holders += [running("gpu-on-roomy", "roomy-0"), running("gpu-on-tight", "tight-0")]
    waiting = [
        asking(f"for-{name}", cpu=2, spec={"nodeSelector": {"kubernetes.io/hostname": name}})
        for name in ("roomy", "tight")
    ]
    live = make(*nodes, queue("a", 2), *holders, *waiting, asking("in-queue", "a", gpu=2)).settle()
    live.now += 5
    live.settle()
    tried.clear()
    live.engine.remove_pod(ending)
    live.now += 5
    assert set(live.settle() and tried) == set(woken)


def test_a_pod_that_takes_no_share_wakes_nobody(make, tried):
    live = make(node("n", 16000), queue("a", 1), running("r", "n-0", "a"), asking("waits", "a")).settle()
    live.now += 5
    live.settle().show(pod("small", cpu=1))
    tried.clear()
    live.settle().now += 5
    assert live.settle() and tried == ["small"]


def test_a_shift_of_the_shares_wakes_a_job_that_may_then_reclaim(make):
    queues = [queue(name) for name in "abc"]
    live = make(node("n", 16000, 16000), *queues, *filling("n", (0, 1), "b", "b"), asking("c", "c", gpu=2))
    live.show(asking("a", "a"))
    assert not live.settle().evicted
    live.now += 5
    live.settle().engine.remove_pod("c")
    live.now += 5
    assert live.settle().nominated == {"a"}


def test_the_timer_of_a_nomination_that_has_started_wakes_nobody(make, tried):
    live = make(node("n", 16000), running("r", "n-0"), asking("urgent", priority=50), asking("wide", gpu=2)).settle()
    live.engine.remove_pod("r")
    assert live.settle().bound == {"urgent": "n"}
    tried.clear()
    live.now += 400
    assert live.settle() and tried == []


def test_a_nominee_with_nothing_to_wait_for_starts_without_another_event(make):
    live = make(node("n", 16000, 16000), node("m", 16000, labels={"old": "yes"}), node("free", 16000))
    live.show(pod_group("g", 2), *filling("n", (0, 1), "g", group="g"), running("leaves", "m-0"))
    live.engine.set_pod(structs.replace(live.view.pods["leaves"], state=PodState.TERMINATING))
    live.show(asking("g-2", group="g", spec={"nodeSelector": {"old": "yes"}}))
    assert live.settle().nominated == {"g-2"}
    live.show(asking("g-3", group="g"))
    assert (live.settle().nominated, live.bound) == ({"g-2", "g-3"}, {"g-3": "free"})


def test_a_nominee_starts_on_what_a_later_nomination_gives_up(make):
    live = make(node("n", 16000), node("m", 16000, 16000), running("hangs", "n-0"), running("slow", "m-0"))
    for uid in ("hangs", "slow"):
        live.engine.set_pod(structs.replace(live.view.pods[uid], state=PodState.TERMINATING))
    on_m = {"nodeSelector": {"kubernetes.io/hostname": "m"}}
    live.show(pod_group("z", 2), *many(2, "z", group="z", spec=on_m))
    live.settle().show(asking("a"))
    assert (live.settle().nominated, live.bound) == ({"a", "z-0", "z-1"}, {})
    live.engine.remove_pod("z-0")
    assert live.settle().bound == {"a": "m"}

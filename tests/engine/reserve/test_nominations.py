"""Who may override a nomination that cost evictions, and the back-off of a job whose evictions were in vain."""

import pytest
from msgspec import structs

from aliquot.cluster.messages.unschedulable import describe
from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import node, with_meta
from tests.support.builders.teams import TOPOLOGY, asking, filling, many, node_with, pod_group, running
from tests.support.planning import NOW, inputs_of


class Live:
    """An engine whose victims never leave. The pods in `later` are kept back until `arrive`."""

    def __init__(self, *objects, later=()):
        self.engine = Engine(EngineOptions(watching=True))
        load(self.engine, inputs_of([*objects, *later]), NOW, fair_over_time=False)
        self.later = {each["metadata"]["name"]: self.pod(each["metadata"]["name"]) for each in later}
        for pod in self.later.values():
            self.engine.remove_pod(pod.uid)

    def pod(self, name):
        return self.engine.view.pods[f"default/{name}"]

    def arrive(self, name, **changes):
        self.engine.set_pod(structs.replace(self.later[name], **changes))

    def decide(self, seconds):
        return self.engine.decide(NOW.timestamp() + seconds).eviction_plans

    def nominees(self):
        return [pod.name for each in self.engine.view.reservations() for pod in each.pods]


def preempting(*others, **options):
    live = Live(node_with(1), running("low", "n-0", owned=True), asking("mid", priority=5), *others, **options)
    live.decide(0)
    assert live.nominees() == ["mid"]
    return live


def test_a_new_job_of_higher_priority_overrides_a_nomination():
    live = preempting(later=[asking("high", priority=9)])
    live.arrive("high")
    live.decide(1)
    assert live.nominees() == ["high"]


def test_a_job_that_was_waiting_already_does_not():
    live = preempting(asking("high", priority=9, spec={"nodeSelector": {"pool": "a"}}))
    labelled = live.engine.view.node("n")
    live.engine.set_node(structs.replace(labelled, labels={**labelled.labels, "pool": "a"}))
    live.decide(1)
    assert live.nominees() == ["mid"]


@pytest.mark.parametrize(("is_new", "evicted_at"), [(True, 40), (False, 330)])
def test_a_pod_that_cost_evictions_is_kept_at_first_from_a_job_that_was_waiting_already(is_new, evicted_at):
    high = asking("high", priority=9, spec={"nodeSelector": {"pool": "a"}})
    live = preempting(later=[high]) if is_new else preempting(high)
    live.engine.remove_pod("default/low")
    live.decide(30)
    live.engine.set_pod(live.pod("mid"))  # its Binding has landed
    if is_new:
        live.arrive("high")
    labelled = live.engine.view.node("n")
    live.engine.set_node(structs.replace(labelled, labels={**labelled.labels, "pool": "a"}))
    assert [seconds for seconds in (40, 329, 330) if live.decide(seconds)] == [evicted_at]


def test_a_nominee_that_starts_and_is_unassumed_in_one_cycle_has_its_nomination_withdrawn():
    leaving = with_meta(running("leaving", "n-0"), deletionTimestamp=NOW.isoformat())
    live = Live(node_with(1), leaving, asking("low"), later=[asking("high", priority=9)])
    live.decide(0)
    live.engine.remove_pod("default/leaving")
    live.arrive("high")
    decisions = live.engine.decide(NOW.timestamp() + 1)
    assert ([each.pod.name for each in decisions.placements], decisions.withdrawn) == (["high"], ["default/low"])


def test_a_victims_replacement_overrides_no_nomination():
    live = preempting(later=[asking("high", priority=9)])
    live.arrive("high", owner=live.pod("low").owner)
    live.decide(1)
    assert live.nominees() == ["mid"]


def test_nor_does_the_replacement_of_a_later_victim():
    elsewhere = {"nodeSelector": {"kubernetes.io/hostname": "m"}}
    later = [asking("first", priority=9, spec=elsewhere), asking("high", priority=7)]
    live = preempting(node("m", 16000), running("other", "m-0", priority=7, owned=True), later=later)
    live.arrive("first")
    live.decide(1)
    live.arrive("high", owner=live.pod("other").owner)
    live.decide(2)
    assert sorted(live.nominees()) == ["first", "mid"]


def test_a_job_backs_off_after_two_evictions_in_vain_and_twice_as_long_after_each_more():
    nodes = [node(name, 16000) for name in "abcde"]
    live = Live(*nodes, *(running(f"low-{name}", f"{name}-0") for name in "abcde"), asking("p", priority=9))
    times = []
    for seconds in range(0, 3000, 10):
        for eviction in (eviction for plan in live.decide(seconds) for eviction in plan.evictions):
            deadline = NOW.timestamp() + seconds + 40
            live.engine.set_pod(structs.replace(eviction.pod, state=PodState.TERMINATING, leaves_by=deadline))
            times.append(seconds)
        if seconds == 300:
            (why,) = live.engine.view.explain(["default/p"])
            assert "it evicts nobody for now" in describe(why.about, why.status)
    # Each victim is stuck 100 s after its eviction.
    assert times == [0, 100, 200 + 300, 600 + 600, 1300 + 1200]


def test_evictions_that_were_all_refused_do_not_count():
    live = Live(node_with(4), *filling("n", range(4), "low"), asking("p", priority=9))
    for seconds in range(0, 80, 20):
        (plan,) = live.decide(seconds)
        assert plan.evictions
        live.engine.eviction_failed(plan, (), plan.evictions[0].pod.uid, NOW.timestamp() + seconds)


def test_spare_nominees_start_together_once_the_rest_of_their_gang_has_gone():
    members = [running(f"g-{at}", f"n-{at}", group="g") for at in (0, 1)]
    members += [asking(f"g-{at}", group="g") for at in (2, 3)]
    leaving = [with_meta(running(f"old-{at}", f"n-{at}"), deletionTimestamp="2026-06-01T12:00:30Z") for at in (2, 3)]
    live = Live(node_with(4), pod_group("g", 2), *members, *leaving)
    live.decide(0)
    assert [len(each.pods) for each in live.engine.view.reservations()] == [1, 1]
    for name in ("g-0", "g-1", "old-2", "old-3"):
        live.engine.remove_pod(live.pod(name).uid)
    assert sorted(each.pod.name for each in live.engine.decide(NOW.timestamp() + 1).placements) == ["g-2", "g-3"]


def test_free_cards_outside_a_gangs_topology_do_not_end_its_nomination_during_a_long_grace_period():
    cards = {"n": 2, "m": 1, "k": 1}
    racks = [node(name, *[16000] * cards[name], labels={"zone": "z", "example.com/rack": name}) for name in cards]
    group = pod_group("g", 2, topologyConstraint={"topology": "dc", "requiredTopologyLevel": "rack"})
    live = Live(TOPOLOGY, *racks, group, running("low", "n-0"), *many(2, "g", group="g", priority=5))
    ((eviction,),) = (plan.evictions for plan in live.decide(0))
    live.engine.set_pod(structs.replace(eviction.pod, state=PodState.TERMINATING, leaves_by=NOW.timestamp() + 1800))
    assert [live.engine.decide(NOW.timestamp() + seconds).withdrawn for seconds in (300, 600)] == [[], []]
    assert live.nominees() == ["g-0", "g-1"]

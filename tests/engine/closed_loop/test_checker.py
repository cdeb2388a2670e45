"""Each of the checker's properties can fail: on a wrong history, and on an engine that is made to misbehave."""

import subprocess
import sys
from dataclasses import replace

import pytest
from msgspec import structs

from aliquot.model.decisions import Decisions, Eviction, EvictionPlan, EvictionReason
from aliquot.model.pods import PodState
from tests.support.builders import claims
from tests.support.builders.objects import owned_by
from tests.support.builders.teams import asking, kai_queue, node_with, pod_group, queue
from tests.support.closed_loop import story
from tests.support.closed_loop.checker import Checker, Fault, Violation
from tests.support.closed_loop.history import Bound, Created, Ended, Evicted, Gone, NodeDied, Reserved, Rested
from tests.support.closed_loop.scenario import NEVER, NodeDeath, Restarts, Returns, Scenario, Workload
from tests.support.closed_loop.scheduler import Scheduler

DAY = 86400


def card(index, mib=16000):
    return ((f"GPU-n-{index}", mib, 100 * (mib == 16000)),)


def created(time, name, in_queue=None, *, ends=False, claim=None, gang=None, **request):
    return Created(time, name, name.partition(".")[0], asking(name, in_queue, **request), claim, gang, ends)


def started(time, name, index, in_queue=None, *, mem=None, **terms):
    request = {"mem": mem} if mem else {}
    return [created(time, name, in_queue, **request, **terms), Bound(time, name, "n", card(index, mem or 16000))]


def fault_of(objects, *events):
    checker = Checker(objects)
    try:
        for each in events:
            for event in each if isinstance(each, list) else [each]:
                checker(event)
    except Violation as violation:
        return violation.fault
    return None


def test_the_checker_imports_nothing_of_the_product():
    code = "import sys, tests.support.closed_loop.checker; sys.exit('aliquot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


@pytest.mark.parametrize(("mem", "fault"), [(6000, None), (6001, Fault.OVERFILLED)])
def test_a_card_is_overfilled_also_by_a_pod_that_hangs(mem, fault):
    hung = [*started(0, "a", 0, mem=10000), Evicted(1, "a", "broken-gang")]
    assert fault_of([node_with(1)], hung, started(900, "b", 0, mem=mem)) is fault


@pytest.mark.parametrize(("device", "fault"), [("gpu-1", None), ("gpu-0", Fault.OVERFILLED)])
def test_a_claim_takes_its_card_whole(device, fault):
    objects = [node_with(2), claims.resource_slice("n", claims.gpu("n", 0), claims.gpu("n", 1))]
    claimed = [created(0, "b", gpu=0, claim=claims.claim("b")), Bound(0, "b", "n", devices=(device,))]
    assert fault_of(objects, started(0, "a", 0, mem=1000), claimed) is fault


@pytest.mark.parametrize(
    "wrong",
    [
        [*started(0, "a", 0, cpu=40), *started(0, "b", 1, cpu=40)],
        [created(0, "a"), Bound(0, "a", "n", card(0, 8000))],
        [created(0, "a", gpu=2), Bound(0, "a", "n", card(0))],
        [NodeDied(0, "n"), *started(1, "a", 0)],
        [*started(0, "a", 0, "left"), *started(0, "b", 1, "right", mem=9000)],
        started(0, "a", 0, "left", priority=100),
    ],
    ids=["cpu", "less than asked", "fewer cards", "dead node", "a parent's limit", "non-preemptible over quota"],
)
def test_a_wrong_bind_is_found(wrong):
    queues = [queue("top", 1, limit=1.5), queue("left", 0.5, parent="top"), kai_queue("right", parentQueue="top")]
    assert fault_of([node_with(2), *queues], wrong) is Fault.OVERFILLED


@pytest.mark.parametrize(("time", "fault"), [(20, Fault.OVERFILLED), (40, None)])
def test_a_terminating_pod_counts_against_a_limit_until_its_deadline(time, fault):
    leaving = [*started(0, "a", 0, "q"), Evicted(0, "a", "broken-gang")]
    assert fault_of([node_with(2), queue("q", limit=1)], leaving, started(time, "b", 1, "q")) is fault


def evicted_and_back(turn):
    time = 100 * turn
    return [
        Evicted(time, f"a.{turn}", "broken-gang"),
        Gone(time + 30, f"a.{turn}"),
        *started(time + 31, f"a.{turn + 1}", 0),
    ]


def test_a_victim_that_leaves_and_returns_is_no_change():
    turns = [evicted_and_back(turn) for turn in range(5)]
    assert fault_of([node_with(2)], started(0, "a.0", 0), *turns[:4]) is None
    assert fault_of([node_with(2)], started(0, "a.0", 0), *turns) is Fault.CIRCLE
    assert fault_of([node_with(2)], started(0, "a.0", 0), *turns[:4], started(390, "new", 1), turns[4]) is None


def test_victims_that_hang_are_no_excuse_for_a_circle():
    events = started(0, "a.0", 0)
    for turn in range(5):
        time = 1000 * turn
        events += [Evicted(time, f"a.{turn}", "broken-gang"), Rested(time + 800), Gone(time + 900, f"a.{turn}")]
        events += started(time + 901, f"a.{turn + 1}", 0)
    assert fault_of([node_with(1)], events) is Fault.CIRCLE


def test_an_eviction_long_after_the_last_change_is_a_circle():
    assert fault_of([node_with(1)], started(0, "a", 0), Evicted(DAY, "a", "broken-gang")) is Fault.CIRCLE


@pytest.mark.parametrize(
    ("then", "fault"),
    [
        ([Gone(30, "a"), Bound(30, "b", "n", card(0))], None),
        ([Gone(30, "a")], Fault.IN_VAIN),
        ([Gone(30, "a"), *started(31, "a.1", 0)], Fault.IN_VAIN),
        ([Gone(30, "a"), *started(31, "new", 0)], None),
        ([Gone(30, "a"), *started(900, "new", 0)], Fault.IN_VAIN),
        ([], None),
    ],
    ids=["it runs", "it waits", "the victim is back", "a pod arrives", "one arrives much later", "the victim hangs"],
)
def test_a_beneficiary_must_run_unless_the_cluster_changes(then, fault):
    before = [*started(0, "a", 0), created(0, "b"), Evicted(0, "a", "preempt", "b")]
    assert fault_of([node_with(1)], before, then, Ended(DAY)) is fault


def test_a_beneficiary_that_is_evicted_again_is_counted():
    checker = Checker([node_with(1)])
    served = [Evicted(0, "a", "preempt", "b"), Gone(30, "a"), Bound(30, "b", "n", card(0))]
    for event in [
        *started(0, "a", 0),
        created(0, "b"),
        *served,
        created(31, "a.1"),
        Evicted(31, "b", "reclaim", "a.1"),
    ]:
        checker(event)
    assert (checker.figures["evictions"], checker.figures["beneficiaries evicted again with no change"]) == (2, 1)


@pytest.mark.parametrize(
    ("queues", "small", "fault"),
    [
        ([queue("a", 2), queue("b")], {"in_queue": "b", "ends": True}, Fault.STARVED),
        ([queue("a"), queue("b")], {"in_queue": "a", "ends": True}, Fault.STARVED),
        ([queue("a"), queue("b")], {"in_queue": "b", "ends": True}, None),
        ([queue("a", 2, limit=1), queue("b")], {"in_queue": "b", "ends": True}, None),
        ([queue("a", 2), queue("b")], {"in_queue": "b", "ends": False}, None),
        ([queue("a", 2), queue("b")], {"in_queue": "a", "ends": True, "priority": 50}, None),
        ([queue("a", 2), queue("b", 2)], {"in_queue": "b", "ends": True}, Fault.STARVED),
    ],
    ids=[
        "within quota",
        "within share",
        "above share",
        "above limit",
        "behind a service",
        "behind a higher priority",
        "both within quota",
    ],
)
def test_a_job_starves_if_it_is_within_its_share_and_waits_for_work_that_ends(queues, small, fault):
    events = [*started(0, "s0", 0, **small), created(1, "big", "a", gpu=2), Rested(1)]
    for turn in range(1, 20):
        time = 600 * turn
        events += [*started(time, f"s{turn}", turn % 2, **small), Gone(time, f"s{turn - 1}"), Rested(time)]
    assert fault_of([node_with(2), *queues], events) is fault


@pytest.mark.parametrize(("quota", "fault"), [(1, None), (0.25, Fault.STARVED)])
def test_a_job_above_its_quota_may_wait_for_ever_behind_pods_within_theirs(quota, fault):
    """They would reclaim from it as soon as it ran."""
    small = {"in_queue": "b", "ends": True, "mem": 8000}
    events = [*started(0, "s0", 0, **small), created(1, "big", "a", gpu=2, mem=9000), Rested(1)]
    for turn in range(1, 20):
        time = 600 * turn
        events += [Gone(time, f"s{turn - 1}"), *started(time, f"s{turn}", 0, **small), Rested(time)]
    assert fault_of([node_with(2), queue("a", 1), queue("b", quota)], events) is fault


@pytest.mark.parametrize(
    ("reserved_for", "until", "fault"),
    [(None, 100, None), (None, 200, Fault.IDLE), ("big", 3000, None), ("big", DAY, Fault.IDLE), ("b", 200, Fault.IDLE)],
)
def test_a_card_may_stay_idle_only_in_a_live_reservation_for_another_job(reserved_for, until, fault):
    reserved = (Reserved(reserved_for, "n", card(1), (), 0, None),) if reserved_for else ()
    waiting = [*started(0, "a", 0), created(0, "big", gpu=2), created(0, "b")]
    rests = [Rested(time, reserved) for time in range(0, until + 1, 100)]
    assert fault_of([node_with(2)], waiting, rests) is fault


@pytest.mark.parametrize(("minimum", "fault"), [(2, Fault.IDLE), (3, None)])
def test_a_gang_fits_idle_cards_only_with_its_minimum(minimum, fault):
    members = [created(0, f"g{at}", gang=pod_group("g", minimum)) for at in range(3)]
    assert fault_of([node_with(2)], members, Rested(0), Ended(DAY)) is fault


# The whole loop


def service(name, replicas=1, arrives=0, in_queue=None, *, priority=0, gpu=1, **behaviour):
    built = owned_by(asking(name, in_queue, priority=priority, gpu=gpu), "ReplicaSet", name)
    return Workload(built, replicas, arrives=arrives, **behaviour)


def preemption(**behaviour):
    return Scenario((node_with(1),), (service("low", **behaviour), service("high", arrives=100, priority=50)))


class ConfusesCards(Scheduler):
    """It takes the card n-1 for n-0."""

    def decide(self, now):
        if decisions := super().decide(now):
            for placement in decisions.placements:
                placement.grants["main"] = (structs.replace(placement.grants["main"][0], uuid="GPU-n-0"),)
        return decisions


class EvictsEverything(Scheduler):
    def decide(self, now):
        running = [pod for pod in self.engine.view.pods.values() if pod.state is PodState.RUNNING]
        evictions = tuple(Eviction(pod, EvictionReason.STALE_GANG) for pod in running)
        return Decisions(eviction_plans=[EvictionPlan("", (), evictions)]) if running else super().decide(now)


class MissesDeletions(Scheduler):
    def remove(self, source):
        pass


class MissesBig(Scheduler):
    def show(self, source):
        if source["metadata"]["name"] != "big":
            super().show(source)


class NeverRests(Scheduler):
    def decide(self, now):
        return super().decide(now) or Decisions()


class Raises(Scheduler):
    def decide(self, now):
        raise KeyError("lost")


STREAM = Workload(owned_by(asking("small"), "Job", "small"), 3, runs_for=1200, repeats_until=7200)


@pytest.mark.parametrize(
    ("scenario", "sabotaged", "fault"),
    [
        (Scenario((node_with(2),), (service("a", 2),)), ConfusesCards, Fault.OVERFILLED),
        (Scenario((node_with(1),), (service("a", returns=Returns.LATE),)), EvictsEverything, Fault.CIRCLE),
        (preemption(), MissesDeletions, Fault.IN_VAIN),
        (Scenario((node_with(2),), (STREAM, service("big", arrives=60, gpu=2))), MissesBig, Fault.STARVED),
        (Scenario((node_with(1),), (service("a", 2, runs_for=60),)), MissesDeletions, Fault.IDLE),
        (preemption(), NeverRests, Fault.RESTLESS),
        (preemption(), Raises, Fault.CRASHED),
    ],
)
def test_a_sabotaged_engine_is_caught(scenario, sabotaged, fault):
    assert story.run(scenario, sabotaged).fault is fault
    assert story.run(scenario).fault is None


@pytest.mark.parametrize("restarts", Restarts)
@pytest.mark.parametrize(
    ("returns", "back_at"),
    [(Returns.AT_ONCE, [101]), (Returns.LATE, [131]), (Returns.BACKING_OFF, [140]), (Returns.NEVER, [])],
)
def test_a_victim_leaves_after_its_grace_period_and_returns_as_its_owner_would_have_it(returns, back_at, restarts):
    outcome = story.run(replace(preemption(returns=returns), restarts=restarts))
    assert outcome.violation is None
    assert [(e.time, e.name) for e in outcome.history if isinstance(e, Bound)] == [(0, "low"), (130, "high")]
    assert [e.time for e in outcome.history if isinstance(e, Created) and e.name == "low.1"] == back_at
    assert restarts is not Restarts.ALWAYS or outcome.figures["restarts"] >= 4


def test_the_pods_of_a_dead_node_hang_until_it_is_removed():
    scenario = Scenario((node_with(1),), (service("a", returns=Returns.LATE),), (NodeDeath("n", 100, 600),))
    outcome = story.run(scenario)
    assert (outcome.violation, outcome.figures["pods that hung"]) == (None, 1)
    assert [(e.time, e.name) for e in outcome.history if isinstance(e, Created | Gone)] == [
        (0, "a"),
        (1000, "a"),
        (1001, "a.1"),
    ]


def test_a_failing_scenario_is_shrunk_and_told():
    workloads = (
        service("low", 3),
        service("wide", 2, gpu=4, exits_in=NEVER),
        service("high", arrives=100, priority=50),
    )
    scenario = Scenario((node_with(1), queue("unused")), workloads)
    shrunk = story.shrink(scenario, lambda each: story.run(each, MissesDeletions).fault)
    assert story.tell(shrunk, story.run(shrunk, MissesDeletions)).splitlines()[:6] == [
        "node n: 16000 MiB, 64 CPU",
        "low: 1 x gpu=1, no queue, ReplicaSet, arrives at 0 s, never ends",
        "high: 1 x gpu=1, no queue, priority 50, ReplicaSet, arrives at 100 s, never ends",
        "",
        "      0 s  bind low to n-0",
        "    100 s  EVICT low: preempt for high",
    ]

"""The reservation of a job that has waited long."""

from datetime import timedelta
from itertools import pairwise

import pytest

from tests.support.builders.objects import node, with_meta
from tests.support.builders.teams import asking, filling, many, node_with, pod_group, queue, running
from tests.support.closed_loop import history
from tests.support.closed_loop.scenario import NEVER, Returns, Workload, replica
from tests.support.closed_loop.unchecked import evictions, run, starts
from tests.support.planning import NOW, plan

HOUR = 3600


def waited(built, seconds=HOUR):
    return with_meta(built, creationTimestamp=(NOW - timedelta(seconds=seconds)).isoformat())


def starving(*, gang_quota=4, **blockers):
    """The gang needs all four cards, and two are held by pods that it cannot evict."""
    held = filling("n", range(2), "old", "q", **blockers)
    gang = [waited(p) for p in many(4, "g", group="g")]
    return [node_with(4), queue("q", gang_quota, weight=0), pod_group("g", 4, queue="q"), *held, *gang]


def test_a_gang_within_its_share_keeps_small_pods_off_the_room_it_is_gathering():
    result = plan(*starving(), asking("small", "q"))
    assert result.why("small") == "RoomReserved: the room that it fits in is reserved for the gang default/g, of 4 pods"
    assert result.queues["q"]["allocated"] == 2


@pytest.mark.parametrize(
    "items",
    [
        [*starving(gang_quota=3), asking("small", "q")],
        [*starving(owned=True), asking("small", "q")],
        [*starving(), asking("small", "q", priority=5)],
        [*starving(), queue("other", 1), asking("small", "other")],
    ],
    ids=["beyond its share", "behind services", "higher priority", "another queue's quota"],
)
def test_when_a_waiting_gang_keeps_nobody_out(items):
    assert "small" in plan(*items).placed


@pytest.mark.parametrize("in_queue", ["q", None])
@pytest.mark.parametrize("as_gang", [False, True])
@pytest.mark.parametrize(("seconds", "reserves"), [(599, False), (600, True)])
def test_any_job_reserves_after_ten_minutes(in_queue, as_gang, seconds, reserves):
    pods = many(2, "two", in_queue, group="g") if as_gang else [asking("two", in_queue, gpu=2)]
    cluster = [node_with(2), queue("q", 2), pod_group("g", 2), running("old", "n-0", in_queue)]
    result = plan(*cluster, *(waited(each, seconds) for each in pods), asking("young", in_queue))
    assert ("young" in result.pending) == reserves


@pytest.mark.parametrize(("old_queue", "young_queue"), [("q", None), (None, "borrower")])
@pytest.mark.parametrize(("age", "reserves"), [(1, True), (HOUR - 599, False)])
def test_a_new_scheduler_reserves_before_a_younger_job_that_is_ahead_in_line(old_queue, young_queue, age, reserves):
    cluster = [node_with(2), queue("q", 2), queue("borrower", 0), running("old", "n-0", old_queue)]
    result = plan(*cluster, waited(asking("two", old_queue, gpu=2)), waited(asking("young", young_queue), age))
    assert ("young" in result.pending) == reserves


def test_a_new_scheduler_reserves_first_for_a_job_whose_victims_would_not_be_enough():
    cluster = [node_with(3), queue("borrower", 0), running("old", "n-0"), running("low", "n-1", priority=-1)]
    result = plan(*cluster, waited(asking("three", gpu=3)), asking("young", "borrower", priority=-1))
    assert (result.pending["young"]["reason"], result.evicted) == ("RoomReserved", {})


def test_a_pod_is_told_which_single_pod_has_the_reservation():
    result = plan(node_with(2), running("old", "n-0"), waited(asking("two", gpu=2)), asking("young"))
    assert result.why("young").endswith("the room that it fits in is reserved for default/two, which has waited long")


def test_a_job_that_can_never_fit_leaves_the_reservation_to_the_next():
    waiting = [waited(asking("three", gpu=3), 2 * HOUR), waited(asking("two", gpu=2)), asking("young")]
    assert "default/two" in plan(node_with(2), running("old", "n-0"), *waiting).why("young")


def test_nothing_is_reserved_beside_a_stuck_pod():
    stuck = with_meta(running("old", "n-0"), deletionTimestamp="2026-06-01T11:00:00Z")
    assert "young" in plan(node_with(2), stuck, waited(asking("two", gpu=2)), asking("young")).placed


@pytest.mark.parametrize(
    ("young", "starts"),
    [({"mem": 4000}, True), ({"mem": 4001}, False), ({"gpu": 0, "cpu": 16}, True), ({"gpu": 0, "cpu": 17}, False)],
)
def test_work_may_start_in_what_the_job_will_not_use(young, starts):
    cluster = [node("n", 16000, room={"cpu": "64"}), running("old", "n-0", mib=8000, cpu=32)]
    result = plan(*cluster, waited(asking("large", mem=12000, cpu=48)), asking("young", **young))
    assert ("young" in result.placed) == starts


def test_a_job_that_waits_for_its_limit_keeps_only_its_own_queue_out():
    cluster = [node_with(3), queue("q", limit=2), running("old", "n-0", "q"), running("also", "n-1", "q")]
    cluster += [waited(asking("next", "q"))]
    assert "outside" in plan(*cluster, asking("outside")).placed


@pytest.mark.parametrize("terms", [{"quota": 9, "limit": 3}, {"quota": 3, "weight": 0}], ids=["limit", "share"])
@pytest.mark.parametrize("are_services", [False, True])
def test_a_job_that_its_queues_services_leave_no_room_for_does_not_reserve(terms, are_services):
    held = [node("m", 16000, 16000), *filling("m", range(2), "held", "q", owned=are_services)]
    waiting = [waited(asking("two", "q", gpu=2)), asking("young", "q")]
    result = plan(node_with(2), queue("q", **terms), running("old", "n-0"), *held, *waiting)
    assert ("young" in result.placed) == are_services


def holders(events):
    """Each time at which the reservation changed hands, with its new holder."""
    states = [(e.time, e.reserved[0].name if e.reserved else None) for e in events if isinstance(e, history.Rested)]
    return [after for before, after in pairwise([(0, None), *states]) if before[1] != after[1]]


def stream(replicas, until, **asked):
    pod = asking("small", **asked)
    return Workload(pod, replicas, runs_for=400, repeats_until=until, returns=Returns.NEVER)


def test_a_reservation_that_gains_nothing_lapses_rests_and_doubles():
    workloads = Workload(running("notebook", "n-0")), Workload(asking("all", gpu=8))
    events = run([node_with(8)], *workloads, Workload(asking("small"), arrives=700, runs_for=100), seconds=8000)
    changes = [(600, "all"), (1200, None), (1800, "all"), (3000, None), (4200, "all"), (6600, None)]
    assert (holders(events), starts(events)["small"]) == (changes, 1200)


def test_a_reservation_that_gains_goes_on():
    ending = [Workload(running(f"old-{at}", f"n-{at}"), runs_for=1000 + 600 * at) for at in range(3)]
    events = run([node_with(3)], *ending, Workload(asking("all", gpu=3)), seconds=3000)
    assert (holders(events), starts(events)["all"]) == ([(600, "all"), (2200, None)], 2200)


@pytest.mark.parametrize("asked", [{"gpu": 1}, {"gpu": 1, "mem": 4000}])
def test_a_job_outlasts_long_work_while_small_jobs_keep_coming(asked):
    long = Workload(running("long", "n-0"), runs_for=4 * HOUR)
    events = run(
        [node_with(3)], long, stream(8, 12 * HOUR, **asked), Workload(asking("all", gpu=3), arrives=1), seconds=9 * HOUR
    )
    assert 4 * HOUR <= starts(events)["all"] < 8 * HOUR
    assert len(starts(events)) > 20


def test_after_a_lapse_the_job_waits_for_other_pods():
    nodes = [node_with(2), node("m", 16000, 16000)]
    held = [Workload(running("notebook", "n-0")), Workload(running("long", "m-0"), runs_for=2000)]
    held += [Workload(running("short", "m-1"), runs_for=1900)]
    late = Workload(asking("small", spec={"nodeSelector": {"kubernetes.io/hostname": "m"}}), arrives=1850)
    assert starts(run(nodes, *held, Workload(asking("two", gpu=2)), late, seconds=3000))["two"] == 2000


def test_jobs_that_wait_for_ever_take_turns_and_starve_nobody():
    blocked = [Workload(asking(f"wide-{at}", gpu=4, cpu=at + 1, priority=9)) for at in range(3)]
    notebook = Workload(running("notebook", "n-0", priority=9))
    others = stream(4, 8 * HOUR), Workload(asking("three", gpu=3), arrives=1, runs_for=60)
    events = run([node_with(4)], notebook, *blocked, *others, seconds=4 * HOUR)
    assert {name for _, name in holders(events)} >= {"wide-0", "wide-1", "wide-2"}
    assert "three" in starts(events)
    assert max(time for name, time in starts(events).items() if name.startswith("small")) > 3 * HOUR


def test_a_job_that_has_rested_gets_its_turn_again_beside_one_of_lower_priority():
    small = Workload(asking("small"), 4, runs_for=1200, repeats_until=4 * HOUR, returns=Returns.NEVER)
    low = Workload(asking("low", gpu=2, priority=-10), runs_for=60)
    two = Workload(asking("two", gpu=2, spec={"preemptionPolicy": "Never"}), arrives=60, runs_for=60)
    assert "two" in starts(run([node_with(2)], small, low, two, seconds=3 * HOUR))


def test_a_job_that_has_rested_takes_the_reservation_back_from_younger_ones():
    small = Workload(asking("small"), 4, runs_for=1200, repeats_until=4 * HOUR, returns=Returns.NEVER)
    low = Workload(asking("low", gpu=1, mem=8000, priority=-10))
    two = Workload(asking("two", gpu=2, spec={"preemptionPolicy": "Never"}), arrives=60, runs_for=60)
    assert "two" in starts(run([node_with(2)], small, low, two, seconds=1.5 * HOUR))


def test_a_reservation_yields_to_an_older_job_of_its_queue_that_rests():
    old = Workload(running("old", "n-0"), runs_for=1400)
    first, second = Workload(asking("first"), runs_for=60), Workload(asking("second", gpu=2), arrives=1)
    events = run([node_with(2)], old, Workload(running("long", "n-1")), first, second, seconds=1500)
    assert (holders(events)[:3], starts(events)["first"]) == ([(600, "first"), (1200, None), (1260, "second")], 1400)


def test_the_oldest_job_reserves_whichever_queue_is_tried_first():
    waiting = waited(asking("outside", gpu=2), 2 * HOUR), waited(asking("inside", "q", gpu=2)), asking("small")
    assert "default/outside" in plan(node_with(2), queue("q", 2), running("old", "n-0"), *waiting).why("small")


def test_a_job_beyond_its_parents_share_reserves_nothing():
    tree = queue("top", 1, weight=0), queue("q", 2, parent="top")
    waiting = waited(asking("two", "q", gpu=2)), asking("small", "q")
    assert "small" in plan(node_with(2), *tree, running("old", "n-0"), *waiting).placed


@pytest.mark.parametrize("beside", [[], [node("m", 16000), running("staying", "m-0", "q")]])
def test_a_higher_priority_in_a_queue_above_its_share_does_not_override(beside):
    other = queue("other", weight=0), asking("small", "other", priority=5)
    held = node_with(2), queue("q", 2, weight=0), running("old", "n-0", "q")
    assert plan(*held, *other, beside, waited(asking("two", "q", gpu=2))).why("small").startswith("RoomReserved")


def test_nobody_is_evicted_for_a_job_that_its_queues_reservation_keeps_waiting():
    held = running("old", "n-0", "q"), running("borrower", "n-1", "other")
    teams = queue("q", 3), queue("other", weight=0)
    wide = waited(asking("wide", "q", gpu=3))
    result = plan(node_with(3), *teams, *held, wide, asking("small", "q"))
    assert (result.evicted, result.pending["small"]["reason"]) == ({}, "RoomReserved")


@pytest.mark.parametrize("in_queue", [None, "q"])
def test_a_job_whose_victims_are_always_late_waits_for_one_and_runs(in_queue):
    late = replica(asking("late", in_queue, gpu=1, mem=4000), exits_in=900)
    high = Workload(asking("high", in_queue, gpu=2, priority=50), arrives=100)
    events = run([node_with(2), queue("q", 1)], late, high, seconds=3 * HOUR)
    assert "high" in starts(events)
    assert sum(isinstance(event, history.Evicted) for event in events) == 2


@pytest.mark.parametrize("grace", [30, 250, 600])
def test_a_late_victims_replacement_stops_overriding_the_reservation_though_it_is_within_its_quota(grace):
    """Only `small` is within the quota. Once it runs there, `wide` cannot reserve, and `large` follows."""
    small = replica(asking("small", "b", gpu=1, mem=4000), exits_in=900)
    large = replica(asking("large", "b", gpu=1, mem=12000))
    wide = Workload(asking("wide", "a", gpu=2), arrives=700)
    events = run([node_with(2), queue("a", 2), queue("b", 0.3)], small, large, wide, seconds=3 * HOUR, grace=grace)
    assert "wide" in starts(events)
    assert sum(name.startswith("small") for name in evictions(events)) == 2


@pytest.mark.parametrize("arrives", [700, 11 * HOUR])
def test_victims_that_never_leave_do_not_keep_a_queue_from_its_quota(arrives):
    objects = [*(node(name, *[16000] * 4) for name in "nm"), queue("a", 0), queue("b", 4), queue("c", 0, weight=0)]
    hangs = {"exits_in": NEVER, "returns": Returns.NEVER}
    victims = [Workload(running(f"on-{name}", f"{name}-0", "c", owned=True), **hangs) for name in "nm"]
    wide, entitled = Workload(asking("wide", "a", gpu=4), arrives=10), Workload(asking("p", "b"), 4, arrives=arrives)
    events = run(objects, *victims, wide, entitled, seconds=arrives + HOUR)
    assert sum(isinstance(event, history.Evicted) for event in events) == 2
    assert [starts(events)[f"p-{at}"] for at in range(4)] == [arrives] * 4


def test_late_victims_keep_a_queue_from_its_quota_for_half_an_hour_at_most():
    """`small` hangs for an hour each time. Its first replacement is stuck from 4,390 s."""
    objects = [node_with(2), queue("a", 2), queue("b", 0.3), queue("c", 1)]
    small = replica(asking("small", "b", gpu=1, mem=4000), exits_in=HOUR)
    large = replica(asking("large", "b", gpu=1, mem=12000))
    wide, entitled = Workload(asking("wide", "a", gpu=2), arrives=700), Workload(asking("p", "c"), arrives=4500)
    events = run(objects, small, large, wide, entitled, seconds=3 * HOUR)
    assert starts(events)["p"] == 4390 + 1800


def test_a_gang_reserves_as_soon_as_its_last_pod_comes():
    group = pod_group("g", 2)
    first, last = (Workload(asking(name, group="g"), group=group, arrives=at) for name, at in (("a", 0), ("b", 610)))
    events = run([node_with(2)], Workload(running("old", "n-0")), first, last, seconds=700)
    assert [time for time, _ in holders(events)] == [610]


def test_a_queue_that_goes_first_does_not_keep_the_reservation_from_a_job_in_no_queue():
    small = Workload(
        asking("small", "q", gpu=1, mem=8000), 9, runs_for=1200, repeats_until=4 * HOUR, returns=Returns.NEVER
    )
    outside = Workload(asking("outside", gpu=1, mem=12000), arrives=300, runs_for=60)
    assert "outside" in starts(run([node_with(2), queue("q", 3)], small, outside, seconds=3 * HOUR))

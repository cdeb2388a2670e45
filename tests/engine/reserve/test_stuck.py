"""Pods that are terminating past their deadline."""

import json
from datetime import timedelta

import pytest

from tests.support.builders.objects import node, owned_by, with_meta
from tests.support.builders.teams import asking, filling, many, node_with, pod_group, queue, running
from tests.support.closed_loop import history, story
from tests.support.closed_loop.scenario import NEVER, Scenario
from tests.support.planning import NOW, plan

HOUR = 3600


def late(built, seconds):
    """The pod, so long past its deletion deadline."""
    return with_meta(built, deletionTimestamp=(NOW - timedelta(seconds=seconds)).isoformat())


def nominated(built, card, *, expires):
    grant = {"uuid": f"GPU-{card}", "memory_mib": 16000, "cores": 100}
    record = {"version": 1, "node": card[0], "containers": {"main": [grant]}, "expires": expires}
    built = with_meta(built, annotations={"aliquot.io/nomination": json.dumps(record)})
    return built | {"status": {"phase": "Pending", "nominatedNodeName": card[0]}}


@pytest.mark.parametrize(("seconds", "reason"), [(-20, "WaitingForRoom"), (59, "WaitingForRoom"), (60, "GpuMemory")])
def test_a_pod_is_waited_for_until_a_minute_after_its_deadline(seconds, reason):
    result = plan(node_with(1), late(running("old", "n-0"), seconds), asking("p"))
    assert result.pending["p"]["reason"] == reason


@pytest.mark.parametrize(("seconds", "evicted"), [(-20, ["low"]), (20, [])])
def test_nobody_is_evicted_for_a_job_that_also_needs_the_card_of_an_overdue_pod(seconds, evicted):
    cluster = [node_with(2), late(running("old", "n-0"), seconds), running("low", "n-1")]
    assert list(plan(*cluster, asking("p", gpu=2, priority=9)).evicted) == evicted


def test_a_gang_takes_other_victims_than_those_beside_an_overdue_pod():
    cluster = [node_with(2), late(running("old", "n-0"), 20), running("low", "n-1"), pod_group("g", 2)]
    cluster += [node("m", *[16000] * 4), *filling("m", range(4), "mid", priority=3)]
    result = plan(*cluster, *many(2, "p", group="g", gpu=2, priority=9))
    assert sorted(result.evicted) == ["mid-0", "mid-1", "mid-2", "mid-3"]


def test_a_pod_that_waits_is_told_of_the_stuck_pod():
    result = plan(node_with(1), late(running("old", "n-0"), 600), asking("p"))
    assert result.why("p").endswith("the most free is 0 MiB, on n; stuck terminating on n: default/old")


@pytest.mark.parametrize("expires", ["2026-06-01T11:58:00Z", "2026-06-01T12:04:00Z"])
def test_a_nomination_to_the_card_of_a_stuck_pod_is_dropped(expires):
    rush = nominated(asking("rush", priority=9), "n-0", expires=expires)
    cluster = [node_with(2), late(running("hung", "n-0"), 3 * HOUR), rush]
    result = plan(*cluster, running("low", "n-1"))
    assert (result.evicted, result.cards("rush")) == ({"low": "preempt"}, ["n-1"])
    assert not plan(*cluster, running("high", "n-1", priority=9)).placed


def test_stuck_pods_on_a_dead_node_hold_no_limit():
    stuck = [late(each, 600) for each in filling("dead", range(2), "old", "a", owned=True)]
    result = plan(
        node_with(2), node("dead", 16000, 16000, ready=False), queue("a", 2, limit=2), *stuck, *many(2, "p", "a")
    )
    assert sorted(result.placed) == ["p-0", "p-1"]


def test_the_queues_divide_what_is_not_stuck():
    stuck = [node("m", 16000, 16000), *(late(each, 600) for each in filling("m", range(2), "old", "b"))]
    result = plan(node_with(2), *stuck, queue("a"), queue("b"), *filling("n", range(2), "a", "a"), *many(2, "b", "b"))
    assert (len(result.evicted), len(result.placed)) == (1, 1)


def test_a_stuck_pod_is_no_member_of_its_gang():
    members = [late(running("g-old", "n-0", group="g"), 600), asking("g-new", group="g")]
    assert plan(node_with(2), pod_group("g", 2), *members).pending["g-new"]["reason"] == "GangIncomplete"


@pytest.mark.parametrize("seconds", [600, 3 * HOUR])
def test_victims_are_taken_on_another_node_even_if_dearer(seconds):
    here = [node_with(2), late(running("hung", "n-0"), seconds), running("cheap", "n-1")]
    there = [node("m", 16000), running("dear", "m-0", priority=5)]
    assert list(plan(*here, *there, asking("p", priority=9)).evicted) == ["dear"]


@pytest.mark.parametrize(
    ("lateness", "victims"),
    [([HOUR - 1], 0), ([HOUR], 1), ([3 * HOUR, 3 * HOUR], 1), ([HOUR, HOUR - 1], 0), ([3 * HOUR, 2 * HOUR], 0)],
)
def test_a_node_is_a_last_resort_an_hour_after_its_first_victims_hung(lateness, victims):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
    status = {"status": {"phase": "Running", "conditions": [condition]}}
    stuck = [late(running(f"hung-{at}", f"n-{at}"), seconds) | status for at, seconds in enumerate(lateness)]
    others = filling("n", range(len(stuck), 3), "low")
    assert len(plan(node_with(3), *stuck, *others, asking("p", priority=9)).evicted) == victims


@pytest.mark.parametrize(("count", "in_queue", "victims"), [(1, "a", 1), (2, "a", 0), (1, "b", 0)])
def test_one_pod_that_hangs_without_an_eviction_stops_no_preemption(count, in_queue, victims):
    stuck = [late(each, 600) for each in filling("n", range(count), "hung", "a")]
    cluster = node_with(3), queue("a", 0), queue("b", 1), stuck, filling("n", range(count, 3), "low", "a")
    assert len(plan(*cluster, asking("p", in_queue, priority=9)).evicted) == victims


@pytest.mark.parametrize(("owner", "moved"), [("web", 0), ("other", 1)])
def test_a_pod_is_not_moved_while_another_of_its_owner_is_stuck(owner, moved):
    slices = [owned_by(running(f"web-{at}", f"n-{at}", "q", mib=4000), "ReplicaSet", "web") for at in range(2)]
    hung = late(owned_by(running("hung", "m-0", "q"), "ReplicaSet", owner), 600)
    assert len(plan(node_with(2), node("m", 16000), queue("q", 3), slices, hung, asking("p", "q")).evicted) == moved


def test_victims_that_never_end_do_not_cost_a_queue_one_pod_after_another():
    objects = [
        node_with(8),
        queue("a", 7),
        queue("b", 1),
        *filling("n", range(8), "b", "b", owned=True),
        asking("p", "a"),
    ]
    events = story.run(Scenario.of(objects, exits_in=NEVER)).history
    assert [event.time for event in events if isinstance(event, history.Evicted)] == [0, 30 + HOUR]

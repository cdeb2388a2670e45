"""Nominations and moves whose victims take longer to leave than a nomination lasts."""

import pytest

from tests.support.builders.objects import node, owned_by
from tests.support.builders.teams import asking, node_with, pod_group, queue, running
from tests.support.closed_loop.scenario import Restarts, Returns, Workload
from tests.support.closed_loop.unchecked import evictions, run, starts

GRACE = 1800


def replica(pod, **behaviour):
    return Workload(owned_by(pod, "ReplicaSet", pod["metadata"]["name"]), **behaviour)


@pytest.mark.parametrize("restarts", [Restarts.NEVER, Restarts.ALWAYS])
def test_a_victims_replacement_does_not_take_the_free_part_of_the_nomination(restarts):
    objects = [node_with(2), queue("a", 2), queue("b", 0.3)]
    victims = replica(asking("small", "b", gpu=1, mem=4000)), replica(asking("large", "b", gpu=1, mem=12000))
    wide = Workload(asking("wide", "a", gpu=2), arrives=10)
    events = run(objects, *victims, wide, seconds=2 * GRACE, grace=GRACE, restarts=restarts)
    assert (starts(events).get("wide"), sorted(evictions(events))) == (10 + GRACE, ["large", "small"])


def test_a_nominee_starts_on_a_card_that_is_free_sooner():
    held = replica(running("low", "n-0")), Workload(running("brief", "m-0", priority=9), runs_for=100)
    high = Workload(asking("high", priority=5), arrives=10)
    events = run([node_with(1), node("m", 16000)], *held, high, seconds=GRACE, grace=GRACE)
    assert (starts(events)["high"], evictions(events)) == (100, ["low"])


def test_a_gang_does_so_within_five_minutes():
    low = Workload(running("low", "n-0"), returns=Returns.NEVER)
    brief = Workload(running("brief", "m-0", priority=9), runs_for=400)
    gang = Workload(asking("g", group="g", priority=5), 2, group=pod_group("g", 2), arrives=10)
    events = run([node_with(2), node("m", 16000)], low, brief, gang, seconds=GRACE, grace=GRACE)
    assert ([starts(events)[name] for name in ("g-0", "g-1")], evictions(events)) == ([610, 610], ["low"])


def test_a_move_is_kept_until_the_replacement_of_a_slow_pod_comes():
    """`brief` makes the two halves start on different cards. `later` would fit in the place that is kept."""

    def half(name, **behaviour):
        return Workload(owned_by(asking(name, "q", gpu=1, mem=8000), "StatefulSet", "set"), **behaviour)

    brief = Workload(asking("brief", "q", gpu=1, mem=8000), runs_for=5)
    halves = half("half-0", returns=Returns.LATE), half("half-1", returns=Returns.LATE, arrives=1)
    whole, later = Workload(asking("whole", "q"), arrives=10), Workload(asking("later", gpu=1, mem=8000), arrives=400)
    events = run([node_with(2), queue("q", 2)], brief, *halves, whole, later, seconds=2 * GRACE, grace=GRACE)
    assert evictions(events) == ["half-1"]
    assert (starts(events)["whole"], starts(events).get("half-1.1")) == (10 + GRACE, 11 + GRACE)

"""Nominations and moves whose victims take longer to leave than a nomination lasts."""

import pytest

from aliquot.engine.reserve.nominations import Nominator
from tests.support.builders.objects import node, owned_by
from tests.support.builders.teams import asking, node_with, pod_group, queue, running
from tests.support.closed_loop.scenario import NEVER, Restarts, Returns, Workload, replica
from tests.support.closed_loop.unchecked import evictions, run, starts

GRACE = 1800


@pytest.mark.parametrize("restarts", [Restarts.NEVER, Restarts.ALWAYS])
def test_a_victims_replacement_does_not_take_the_free_part_of_the_nomination(restarts):
    objects = [node_with(2), queue("a", 2), queue("b", 0.3)]
    victims = replica(asking("small", "b", gpu=1, mem=4000)), replica(asking("large", "b", gpu=1, mem=12000))
    wide = Workload(asking("wide", "a", gpu=2), arrives=10)
    events = run(objects, *victims, wide, seconds=2 * GRACE, grace=GRACE, restarts=restarts)
    assert (starts(events).get("wide"), sorted(evictions(events))) == (10 + GRACE, ["large", "small"])


@pytest.mark.parametrize(("owner", "winner"), [("victim", "nominee"), ("other", "urgent")])
def test_a_replacement_of_higher_priority_stays_barred_while_other_evictions_go_on(owner, winner):
    """`high` evicts in another queue more than ten minutes later. Only a job that is new takes the nomination."""
    objects = [node_with(1), node("m", 16000), queue("a", 1), queue("c", 1)]
    victim = replica(running("victim", "n-0", "a"), returns=Returns.NEVER)
    low = Workload(running("low", "m-0", "c"), returns=Returns.NEVER)
    nominee = Workload(asking("nominee", "a", priority=5), arrives=10)
    high = Workload(asking("high", "c", priority=5), arrives=700)
    urgent = Workload(owned_by(asking("urgent", "a", priority=9), "ReplicaSet", owner), arrives=800)
    events = run(objects, victim, low, nominee, high, urgent, seconds=GRACE + 100, grace=GRACE)
    assert (starts(events).get(winner), evictions(events)[:2]) == (10 + GRACE, ["victim", "low"])


def test_a_nominee_starts_on_a_card_that_is_free_sooner():
    held = replica(running("low", "n-0")), Workload(running("brief", "m-0", priority=9), runs_for=100)
    high = Workload(asking("high", priority=5), arrives=10)
    events = run([node_with(1), node("m", 16000)], *held, high, seconds=GRACE, grace=GRACE)
    assert (starts(events)["high"], evictions(events)) == (100, ["low"])


@pytest.mark.parametrize(("restarts", "start"), [(Restarts.NEVER, 420), (Restarts.ALWAYS, 400)])
def test_a_gang_does_so_within_a_minute(restarts, start):
    low = Workload(running("low", "n-0"), returns=Returns.NEVER)
    brief = Workload(running("brief", "m-0", priority=9), runs_for=400)
    gang = Workload(asking("g", group="g", priority=5), 2, group=pod_group("g", 2), arrives=10)
    events = run([node_with(2), node("m", 16000)], low, brief, gang, seconds=GRACE, grace=GRACE, restarts=restarts)
    assert ([starts(events)[name] for name in ("g-0", "g-1")], evictions(events)) == ([start, start], ["low"])


def test_and_so_does_a_pod_that_needs_one_of_the_cards_that_it_is_nominated_to():
    low = Workload(running("low", "n-0"), returns=Returns.NEVER)
    brief = Workload(running("brief", "n-1", priority=9), runs_for=100)
    wide = Workload(asking("wide", gpu=2, priority=5), arrives=10)
    events = run([node_with(3)], low, brief, wide, seconds=GRACE, grace=GRACE)
    assert (starts(events)["wide"], evictions(events)) == (120, ["low"])


def test_a_gang_with_a_spare_pod_keeps_its_nominations_though_one_card_is_free():
    """Had it lost them, it would be nominated anew, and `h`, a later member, could go before `g-1`."""
    low = (replica(running(f"low-{at}", f"n-{at}")) for at in range(3))
    gang = Workload(asking("g", group="g", priority=5), 3, group=pod_group("g", 2), arrives=10)
    later = Workload(asking("h", group="g", priority=5), arrives=320)
    started = starts(run([node_with(4)], *low, gang, later, seconds=2 * GRACE, grace=GRACE))
    assert [started[f"g-{at}"] for at in range(3)] == [10 + GRACE] * 3


def lasting(name, cards, in_queue=None, *, seconds=NEVER, priority=0):
    """A pod on each of these cards, which is not made again."""
    pods = (running(f"{name}-{card}", card, in_queue, priority=priority) for card in cards.split())
    return [Workload(pod, runs_for=seconds, returns=Returns.NEVER) for pod in pods]


def test_a_pending_member_that_ranks_first_does_not_keep_the_nominees_from_free_capacity():
    nodes = node_with(2), node("m", *[16000] * 4)
    objects = [*nodes, pod_group("g", 2), queue("q", 3, limit=3), queue("b", 0), queue("c", 4)]
    held = lasting("low", "n-0 n-1", "b") + lasting("brief", "m-0 m-1 m-2 m-3", "c", seconds=100)
    gang = (Workload(asking(f"g-{at}", "q", group="g", gpu=gpu), arrives=10) for at, gpu in enumerate([2, 1, 1]))
    started = starts(run(objects, *held, *gang, seconds=GRACE, grace=GRACE))
    assert (started.get("g-0"), started.get("g-1"), started.get("g-2")) == (None, 120, 120)


def test_a_spare_pod_does_not_start_before_the_minimum_of_its_sub_group():
    group = pod_group("g", 1, subGroups=[{"name": "a", "minMember": 1}, {"name": "b", "minMember": 2}], minSubGroup=1)
    del group["spec"]["minMember"]
    held = lasting("low", "n-1 n-2 n-3") + lasting("brief", "m-0", seconds=100, priority=9)
    gang = (
        Workload(asking(name, group="g", priority=5, labels={"kai.scheduler/subgroup-name": name[0]}), arrives=at)
        for name, at in [("a", 5), ("b0", 10), ("b1", 10), ("b2", 10)]
    )
    started = starts(run([node_with(4), node("m", 16000), group], *held, *gang, seconds=2 * GRACE, grace=GRACE))
    assert [started[name] for name in ("a", "b0", "b1", "b2")] == [5, *[10 + GRACE] * 3]


def test_nominees_that_came_at_different_times_are_checked_together(monkeypatch):
    times, reconcile = [], Nominator.reconcile
    monkeypatch.setattr(Nominator, "reconcile", lambda self: times.append(self._session.time) or reconcile(self))
    cards = " ".join(f"n-{at}" for at in range(8))
    high = (Workload(asking(f"high-{at}", priority=5), arrives=1 + at) for at in range(8))
    events = run([node_with(8)], *lasting("low", cards), *high, seconds=250, grace=GRACE)
    assert len(evictions(events)) == 8
    assert sorted({time - times[0] for time in times if 10 < time - times[0] < 250}) == [60, 120, 180, 240]


def test_a_gang_that_is_older_than_a_reservation_of_its_queue_starts_on_the_reserved_node():
    objects = [node_with(3), node("m", 16000, 16000), pod_group("g", 2), queue("a", 9), queue("b", 0)]
    held = lasting("low", "m-0 m-1", "b") + lasting("long", "n-0", "a") + lasting("brief", "n-1 n-2", "a", seconds=650)
    gang, wide = Workload(asking("g", "a", group="g"), 2, arrives=1), Workload(asking("wide", "a", gpu=3), arrives=5)
    started = starts(run(objects, *held, gang, wide, seconds=GRACE, grace=GRACE))
    assert (started.get("g-0"), started.get("g-1")) == (660, 660)


def test_a_nominee_leaves_alone_a_reservation_that_it_may_not_override():
    """The reservation of `wide` has lapsed once, and so does not yield to another queue's quota."""
    held = (
        Workload(running(name, card, "a", priority=9), runs_for=seconds)
        for name, card, seconds in [("long", "n-0", 3500), ("brief", "n-1", 650)]
    )
    wide, high = (
        Workload(asking("wide", "a", gpu=2), arrives=1),
        Workload(asking("high", "c", priority=5), arrives=2500),
    )
    objects = [node_with(2), node("m", 16000), queue("a", 2), queue("c", 1)]
    events = run(objects, *held, replica(running("low", "m-0", "c")), wide, high, seconds=4000, grace=120)
    assert (starts(events)["high"], starts(events).get("wide")) == (2620, 3500)


@pytest.mark.parametrize(
    ("holder_lasts", "elsewhere_lasts", "ends"),
    [(2519, 9000, 2520), (NEVER, 9000, 3601), (NEVER, 2700, 2700)],
    ids=["its job is deleted", "it lapses", "its job starts elsewhere"],
)
def test_a_nominee_starts_on_the_reserved_node_as_soon_as_the_reservation_ends(holder_lasts, elsewhere_lasts, ends):
    """Only `wide` may use the node `o`. `young` would take the free card, were the nominee not checked first."""
    apart = node("o", 16000, 16000) | {"spec": {"taints": [{"key": "apart", "effect": "NoSchedule"}]}}
    objects = [node_with(2), node("m", 16000), apart, queue("a", 6), queue("c", 1)]
    held = [Workload(running("long", "n-0", "a", priority=9), runs_for=9000)]
    held += [Workload(running("brief", "n-1", "a", priority=9), runs_for=650)]
    held += [replica(running(f"far-{at}", f"o-{at}", "a", priority=9), runs_for=elsewhere_lasts) for at in range(2)]
    tolerant = asking("wide", "a", gpu=2)
    tolerant["spec"]["tolerations"] = [{"key": "apart", "operator": "Exists"}]
    wide = Workload(tolerant, arrives=1, deleted_after=holder_lasts)
    high, young = Workload(asking("high", "c", priority=5), arrives=2500), Workload(asking("young"), arrives=2510)
    events = run(objects, *held, replica(running("low", "m-0", "c")), wide, high, young, seconds=5000, grace=GRACE)
    assert starts(events)["high"] == ends


def consolidating(grace=GRACE, **behaviour):
    """`brief` makes the two halves start on different cards. `later` would fit in the place that is kept."""

    def half(name, **more):
        return Workload(owned_by(asking(name, "q", gpu=1, mem=8000), "StatefulSet", "set"), **behaviour, **more)

    brief = Workload(asking("brief", "q", gpu=1, mem=8000), runs_for=5)
    whole, later = Workload(asking("whole", "q"), arrives=10), Workload(asking("later", gpu=1, mem=8000), arrives=200)
    workloads = brief, half("half-0"), half("half-1", arrives=1), whole, later
    events = run([node_with(2), queue("q", 2)], *workloads, seconds=2 * GRACE, grace=grace)
    assert evictions(events) == ["half-1"]
    return starts(events)


@pytest.mark.parametrize("grace", [295, GRACE])
def test_a_move_is_kept_until_the_replacement_of_a_slow_pod_comes(grace):
    started = consolidating(grace, returns=Returns.BACKING_OFF)
    assert (started["whole"], started.get("half-1.1")) == (10 + grace, 20 + grace)


def test_but_not_for_the_grace_period_of_a_pod_that_left_early():
    assert consolidating(returns=Returns.NEVER, exits_in=5)["later"] == 310

"""Idle pods under a scheduler that watches: warnings, timers, absent agents and holds. Minutes count from 12:00."""

import pytest

from tests.support.builders.objects import agent_says, labelled_node, owned_by, with_meta
from tests.support.builders.teams import asking, idle, node_with, queue, running
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW


def at(minutes):
    return NOW.timestamp() + 60 * minutes


def live(built):
    return with_meta(built, uid=built["metadata"]["name"])


NOTEBOOK = live(owned_by(idle(running("nb", "n-0", "lab"), "2026-06-01T11:55:00Z"), "StatefulSet", "nb"))


def scheduler_with(after="45m", node=None):
    lab = queue("lab", 1, idle={"after": after})
    return Scheduler([node or node_with(1), lab, queue("other"), NOTEBOOK, live(asking("p", "other"))])


def plans(scheduler, minutes, *, warns=True):
    """Let the scheduler come to rest, and return the plans that evict."""
    found = []
    if warns:
        scheduler.warn(at(minutes))
    while decisions := scheduler.decide(at(minutes)):
        found += [plan for plan in decisions.eviction_plans if plan.evictions]
    return found


@pytest.mark.parametrize(("after", "warned", "due"), [("45m", 30, 40), ("1m", 0, 10)])
def test_it_is_evicted_by_a_timer_ten_minutes_after_its_warning(after, warned, due):
    scheduler = scheduler_with(after)
    assert scheduler.warn(at(warned)) == ["nb"]
    assert plans(scheduler, warned) == plans(scheduler, due - 0.1) == []
    assert len(plans(scheduler, due)) == 1


def test_it_is_never_evicted_without_a_warning():
    assert plans(scheduler_with(), 1000, warns=False) == []


@pytest.mark.parametrize(
    "change", [idle(NOTEBOOK, "2026-06-01T11:56:00Z"), queue("lab", 1, idle={"after": "2m"})], ids=["spell", "policy"]
)
def test_a_warning_holds_for_one_spell_and_one_policy(change):
    scheduler = scheduler_with("1m")
    plans(scheduler, 0)
    scheduler.show(change)
    assert (plans(scheduler, 10, warns=False), scheduler.warn(at(10))) == ([], ["nb"])


@pytest.mark.parametrize(
    "node",
    [agent_says(node_with(1), accepting=False), agent_says(node_with(1), advertised=False), labelled_node("n", 1)],
)
def test_a_mark_counts_only_while_its_agent_is_there(node):
    scheduler = scheduler_with(node=node)
    assert (scheduler.warn(at(60)), scheduler.engine.view.idle_since(scheduler.engine.view.pods["nb"])) == ([], None)
    scheduler.show(node_with(1))
    assert scheduler.warn(at(60)) == ["nb"]


def test_the_replacement_reclaims_once_its_hold_is_over():
    scheduler = scheduler_with()
    plans(scheduler, 30), plans(scheduler, 40)
    scheduler.remove(NOTEBOOK)
    scheduler.show(live(owned_by(asking("again", "lab"), "StatefulSet", "nb")))
    assert plans(scheduler, 41) == []
    scheduler.show(live(running("p", "n-0", "other")))
    assert plans(scheduler, 84.9) == []
    assert [each.pod.name for plan in plans(scheduler, 85) for each in plan.evictions] == ["p"]


def test_an_eviction_that_failed_holds_nobody():
    scheduler = scheduler_with()
    plans(scheduler, 30)
    (plan,) = plans(scheduler, 40)
    scheduler.engine.eviction_failed(plan, (), "nb", at(40))
    scheduler.remove(NOTEBOOK)
    assert scheduler.engine.view.idle_holds() == []

"""An eviction is made only if nobody could then take the capacity back."""

import pytest

from tests.support.builders.objects import node, pod
from tests.support.builders.teams import asking, filling, kai_queue, many, node_with, queue, running
from tests.support.planning import plan

EARLIER = "2026-06-01T09:00:00Z"


def wide(name, cards, in_queue, **terms):
    """A running pod with so many whole cards of the node `n`."""
    return asking(name, in_queue, gpu=cards, spec={"nodeName": "n"}, **terms)


@pytest.mark.parametrize("kind", [queue, kai_queue])
def test_equal_queues_with_equal_parts_of_a_card_keep_them(kind):
    residents = [running(f"{team}-{at}", "n-0", team, mib=4000) for team in "ab" for at in range(2)]
    waiting = many(2, "more-a", "a", mem=4000), many(2, "more-b", "b", mem=4000)
    assert plan(node_with(1), kind("a"), kind("b"), residents, *waiting).evicted == {}


@pytest.mark.parametrize(("small_waits", "evicted"), [(False, 1), (True, 0)])
def test_a_fair_share_is_not_reclaimed_if_that_leaves_a_quota_unmet(small_waits, evicted):
    # b keeps its quota only by the pod that a would reclaim, and its small pod fits in no capacity left over.
    residents = running("a-0", "n-0", "a", mib=9600), running("b-0", "n-1", "b", mib=9600)
    waiting = [asking("a-1", "a", mem=9600), *[asking("small", "b", mem=8000)] * small_waits]
    result = plan(node_with(2), queue("a", 1), queue("b", 0.5, weight=0), *residents, waiting)
    assert len(result.evicted) == evicted


def test_a_large_victim_may_go_if_its_queues_small_jobs_get_what_is_left_over():
    residents = wide("large", 4, "b"), running("a-old", "n-4", "a")
    waiting = many(4, "a", "a"), many(3, "b", "b")
    result = plan(node_with(5), queue("a", 2), queue("b", 3), *residents, *waiting)
    assert (result.evicted, sorted(result.placed)) == ({"large": "reclaim"}, ["a-0", "b-0", "b-1", "b-2"])


@pytest.mark.parametrize(("rival_waits", "evicted"), [(False, 2), (True, 0)])
def test_nobody_is_preempted_for_a_pod_that_would_be_reclaimed(rival_waits, evicted):
    # a cannot reclaim both halves, since the first brings b down to its share. It could reclaim `urgent`.
    residents = [running("a-0", "n-0", "a", mib=9600), *(running(f"b-{at}", "n-1", "b", mib=8000) for at in range(2))]
    waiting = [asking("urgent", "b", priority=50), *[asking("rival", "a", mem=9600)] * rival_waits]
    assert len(plan(node_with(2), queue("a", 1.2), queue("b", 0.5), residents, waiting).evicted) == evicted


def test_nobody_is_preempted_for_a_pod_that_a_victims_replacement_would_reclaim():
    nodes = node("n", 16000, labels={"pool": "fast"}), node("m", 16000)
    residents = running("b-0", "n-0", "b"), [running(f"c-{at}", "m-0", "c", mib=8000) for at in range(2)]
    waiting = asking("want", "a", spec={"nodeSelector": {"pool": "fast"}}), asking("urgent", "c", mem=8000, priority=50)
    result = plan(*nodes, queue("a", 1), queue("b"), queue("c", weight=0), *residents, *waiting)
    assert result.evicted == {"b-0": "reclaim"}


@pytest.mark.parametrize(("quota", "evicted"), [(0, {}), (1, {"high": "reclaim"})])
def test_a_quota_covers_its_queues_highest_priorities_against_all_but_another_quota(quota, evicted):
    nodes = node("n", 16000, labels={"pool": "fast"}), node("m", 16000, 16000)
    residents = running("high", "n-0", "a", priority=50), filling("m", range(2), "low", "a")
    want = asking("want", "b", spec={"nodeSelector": {"pool": "fast"}})
    assert plan(*nodes, queue("a", 1), queue("b", quota), *residents, want).evicted == evicted


def test_reclaim_takes_from_the_leaf_that_is_above_its_share_if_it_can():
    tree = queue("x", 2), queue("modest", 1, parent="x"), queue("greedy", 1, parent="x"), queue("b", 1)
    nodes = node("n", 16000, labels={"pool": "fast"}), node("m", 16000, 16000)
    residents = running("young", "n-0", "modest"), filling("m", range(2), "old", "greedy", since=EARLIER)
    assert plan(*nodes, *tree, *residents, asking("want", "b")).evicted == {"old-1": "reclaim"}
    choosy = asking("want", "b", spec={"nodeSelector": {"pool": "fast"}})
    assert plan(*nodes, *tree, *residents, choosy).evicted == {"young": "reclaim"}


def test_a_quota_is_reclaimed_from_a_queue_above_its_share_before_one_within_it():
    residents = running("young", "n-0", "within"), running("old", "n-1", "above", since=EARLIER)
    teams = queue("within"), queue("above", weight=0), queue("b", 1)
    assert plan(node_with(2), *teams, *residents, asking("want", "b")).evicted == {"old": "reclaim"}


def test_a_pod_of_negative_priority_in_no_queue_goes_before_any_work():
    residents = running("placeholder", "n-0", priority=-10, since=EARLIER), running("work", "n-1", "a")
    assert plan(node_with(2), queue("a"), queue("b", 1), *residents, asking("p", "b")).evicted == {
        "placeholder": "preempt"
    }


def test_a_share_that_no_pod_fits_in_does_not_forbid_consolidation():
    # Each queue has a share of 1.5, so neither could reclaim a whole card.
    halves = [running(f"{team}-half", f"n-{at}", team, mib=8000, owned=True) for at, team in enumerate("ab")]
    others = [running(f"{team}-other", "n-2", team, mib=8000) for team in "ab"]
    result = plan(node_with(3), queue("a", 1), queue("b", 1), halves, others, asking("p", "a"), asking("q", "b"))
    assert (list(result.evicted.values()), list(result.placed)) == (["consolidate"], ["p"])


def test_a_share_that_no_pod_fits_in_does_not_shield_a_placeholder():
    cluster = node("n", 16000, 16000, 16000, room={"cpu": 10}), queue("a", 1), queue("b", 1)
    residents = running("a", "n-0", "a"), running("b", "n-1", "b"), pod("held", on="n", cpu=9, spec={"priority": -10})
    result = plan(*cluster, *residents, asking("p", "a", cpu=4), asking("q", "b", cpu=4))
    assert (result.evicted, list(result.placed)) == ({"held": "preempt"}, ["p"])

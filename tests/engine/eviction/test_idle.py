"""Idle pods in one plan: their place among victims, and a queue's idle policy. The clock is at 12:00."""

from functools import partial

import pytest

from tests.support.builders import teams
from tests.support.builders.claims import dra_node, exactly, gpu_class, holding, wanting
from tests.support.builders.objects import DO_NOT_DISRUPT, MARKED, node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, budget, idle, kai_queue, many, node_with, pod_group, queue
from tests.support.planning import plan, plan_of_snapshot

ONE, TWO, THREE = map(node_with, (1, 2, 3))
POLICY, ALWAYS = {"after": "45m"}, {"after": "45m", "action": "Always"}
LAB, OTHER = queue("lab", 1, idle=POLICY), queue("other")
running = partial(teams.running, since="2026-06-01T08:00:00Z")
young = partial(teams.running, since="2026-06-01T11:50:00Z")
NOTEBOOK, WAITING = idle(running("nb", "n-0", "lab")), asking("p", "other")


# The order of victims


def test_reclaim_takes_an_idle_pod_before_a_busy_one_that_has_run_less():
    objects = TWO, queue("a", 1), queue("b", 1), young("busy", "n-1", "a"), asking("p", "b")
    assert plan(*objects, running("old", "n-0", "a")).evicted == {"busy": "reclaim"}
    assert plan(*objects, idle(running("old", "n-0", "a"))).evicted == {"old": "reclaim"}


def test_preemption_takes_an_idle_pod_before_a_lower_priority_and_before_a_spare_pod():
    gang = [young(f"g-{at}", f"n-{at}", group="g") for at in (1, 2)]
    objects = THREE, pod_group("g", 1), gang, idle(running("nb", "n-0", priority=10)), asking("p", priority=50)
    assert plan(*objects).evicted == {"nb": "preempt"}


def test_consolidation_moves_an_idle_pod():
    halves = idle(running("nb", "n-0", "a", mib=8000, owned=True)), young("busy", "n-1", "a", mib=8000, owned=True)
    assert plan(TWO, queue("a", 2), *halves, asking("p", "a")).evicted == {"nb": "consolidate"}


def test_among_idle_pods_the_work_lost_is_the_time_for_which_each_was_busy():
    brief = idle(running("brief", "n-1"), "2026-06-01T08:10:00Z")
    later = idle(running("later", "n-0", since="2026-06-01T10:00:00Z"))
    assert plan(TWO, brief, later, asking("p", priority=50)).evicted == {"brief": "preempt"}


def test_a_set_with_an_idle_pod_goes_before_one_with_none():
    nodes = node("a", 16000, 16000), node("b", 16000, 16000)
    pods = young("a0", "a-0"), young("a1", "a-1"), young("b0", "b-0"), idle(running("b1", "b-1", priority=10))
    assert set(plan(*nodes, *pods, asking("p", priority=50, gpu=2)).evicted) == {"b0", "b1"}


@pytest.mark.parametrize("mark", ["", "yesterday", "2026-06-01T11:00:00"])
def test_a_mark_that_is_no_time_counts_as_none(mark):
    assert plan(ONE, LAB, OTHER, idle(running("nb", "n-0", "lab"), mark), WAITING).evicted == {}


# WhenNeeded


def test_with_no_policy_an_idle_pod_keeps_its_quota_and_is_named():
    result = plan(ONE, queue("lab", 1), OTHER, NOTEBOOK, WAITING)
    assert (result.evicted, result.why("p").endswith("idle, and holding what it needs: default/nb")) == ({}, True)


def test_only_idle_pods_whose_end_would_be_enough_are_named():
    pods = idle(running("nb", "n-0", mib=4000)), running("busy", "n-0", mib=8000), idle(running("x", "n-0", mib=1000))
    assert plan(ONE, *pods, asking("p", mem=7000)).why("p").endswith("needs: default/nb")
    assert "idle" not in plan(ONE, *pods, asking("p", mem=9000)).why("p")


@pytest.mark.parametrize("make", [plan, plan_of_snapshot])
@pytest.mark.parametrize("in_queue", ["other", "lab", None])
@pytest.mark.parametrize("priority", [0, 100])
def test_an_idle_pod_gives_way_to_any_job_from_inside_its_quota(make, in_queue, priority):
    result = make(ONE, LAB, OTHER, idle(running("nb", "n-0", "lab", priority=priority)), asking("p", in_queue))
    message = "Evicted for default/p, because it has been idle since 2026-06-01T11:00:00Z, and the queue lab allows 45m"
    assert result.json["evictions"] == [{"pod": "default/nb", "reason": "idle", "for": "default/p", "message": message}]
    assert result.placed["p"]["after"] == ["default/nb"]


@pytest.mark.parametrize(("since", "evicted"), [("11:15:00", {"nb": "idle"}), ("11:15:01", {}), ("13:00:00", {})])
def test_it_must_have_been_idle_for_long_enough(since, evicted):
    assert plan(ONE, LAB, OTHER, idle(NOTEBOOK, f"2026-06-01T{since}Z"), WAITING).evicted == evicted


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([ONE, LAB, NOTEBOOK], id="nobody waits"),
        pytest.param([TWO, LAB, NOTEBOOK, WAITING], id="a card is free"),
        pytest.param([TWO, LAB, NOTEBOOK, running("b", "n-1", "other"), asking("p", "other", gpu=2)], id="not enough"),
        pytest.param([ONE, LAB, NOTEBOOK, asking("p", priority=-5)], id="a placeholder waits"),
        pytest.param([ONE, LAB, owned_by(NOTEBOOK, "DaemonSet", "d"), WAITING], id="DaemonSet"),
        pytest.param([ONE, queue("lab", 1, idle=POLICY, minRuntime="5h"), NOTEBOOK, WAITING], id="minimum runtime"),
        pytest.param([ONE, LAB, NOTEBOOK, budget("b", {}, maxUnavailable=0), WAITING], id="budget"),
        pytest.param(
            [ONE, LAB, *(owned_by(each, "ReplicaSet", "r") for each in (NOTEBOOK, asking("p", "lab")))], id="sibling"
        ),
    ],
)
def test_it_stays(objects):
    assert plan(OTHER, *objects).evicted == {}


@pytest.mark.parametrize("policy", [POLICY, ALWAYS])
def test_no_evictions(policy):
    assert plan(ONE, queue("lab", 1, idle=policy), OTHER, NOTEBOOK, WAITING, evictions=False).evicted == {}


@pytest.mark.parametrize(
    ("lab", "evicted"),
    [
        (queue("lab", 1, parent="top"), {"nb": "idle"}),
        (kai_queue("lab", 1, parentQueue="top"), {"nb": "idle"}),
        (queue("lab", 1, parent="top", idle={"after": "2h"}), {}),
        (queue("lab", 1, parent="top", idle={"action": "Never"}), {}),
    ],
)
def test_the_nearest_policy_applies(lab, evicted):
    assert plan(ONE, queue("top", 1, idle=POLICY), lab, OTHER, NOTEBOOK, WAITING).evicted == evicted


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ({}, "spec.idle.after is missing"),
        ({"after": "0s"}, "above 0"),
        ({"after": "-5m"}, "above 0"),
        ({"after": "9" * 400 + "h"}, "spec.idle.after"),
        ({"after": "1 day"}, "a duration such as"),
        ({"after": 45}, "idle.after"),
        ({"after": "45m", "action": "always"}, "WhenNeeded, Always or Never"),
    ],
)
def test_a_queue_with_a_bad_policy_is_invalid_and_evicts_nothing(policy, problem):
    result = plan(ONE, queue("lab", 1, idle=policy), NOTEBOOK, asking("p", "lab"))
    assert (result.evicted, result.pending["p"]["reason"], problem in result.why("p")) == ({}, "QueueInvalid", True)


def test_an_idle_pod_within_its_quota_goes_before_a_busy_borrower():
    pods = NOTEBOOK, young("busy", "n-1", "other"), asking("p", "owner")
    assert plan(TWO, LAB, OTHER, queue("owner", 1), *pods).evicted == {"nb": "idle"}


def test_no_more_are_evicted_than_are_needed():
    pods = [idle(running(f"nb-{at}", "n-0", "lab", mib=4000), f"2026-06-01T09:0{at}:00Z") for at in range(4)]
    result = plan(ONE, LAB, OTHER, pods, many(2, "p", "other", mem=3000))
    assert (set(result.evicted), len(result.placed)) == ({"nb-0", "nb-1"}, 2)


@pytest.mark.parametrize(("lab", "priority"), [(LAB, 100), (queue("lab", 1, limit=1, idle=POLICY), 0)])
def test_it_gives_up_its_part_of_a_quota_or_a_limit(lab, priority):
    pods = idle(running("nb", "n-0", "lab", priority=priority)), asking("p", "lab", priority=priority)
    result = plan(TWO, lab, *pods)
    assert (result.evicted, list(result.placed)) == ({"nb": "idle"}, ["p"])


@pytest.mark.parametrize(("in_queue", "reason"), [("other", "reclaim"), ("owner", "preempt"), (None, "preempt")])
def test_a_job_may_need_an_idle_pod_and_another_victim(in_queue, reason):
    pods = NOTEBOOK, running("busy", "n-1", in_queue, priority=-1), asking("p", "owner", gpu=2)
    assert plan(TWO, LAB, OTHER, queue("owner", 2), *pods).evicted == {"nb": "idle", "busy": reason}


def test_a_busy_pod_is_not_reclaimed_from_the_quota_that_the_idle_one_leaves():
    pods = NOTEBOOK, running("busy", "n-1", "lab"), asking("p", "owner", gpu=2)
    assert plan(TWO, LAB, queue("owner", 2), *pods).evicted == {}


def test_it_does_not_go_for_a_job_that_would_be_reclaimed_from_at_once():
    result = plan(ONE, LAB, OTHER, queue("owner", 1), NOTEBOOK, WAITING, asking("due", "owner"))
    assert (result.evicted, list(result.placed)) == ({"nb": "idle"}, ["due"])


def test_a_pod_with_a_claim_gives_way():
    (claim, holder), waiting = holding("nb", "n", "gpu-0", queue="lab"), wanting("p", card=exactly())
    assert plan(dra_node("n", 1), gpu_class(), LAB, claim, idle(holder), waiting).evicted == {"nb": "idle"}


# Gangs


def gang(*marks, minimum=None):
    """A gang with a pod on each card, and one that has no GPU."""
    pods = [running(f"g-{at}", f"n-{at}", "lab", group="g") for at in range(len(marks))]
    pods = [idle(each, f"2026-06-01T{mark}:00Z") if mark else each for each, mark in zip(pods, marks, strict=True)]
    launcher = pod("launcher", on="n", cpu=1, labels={"aliquot.io/queue": "lab"}, annotations={"pod-group-name": "g"})
    return [pod_group("g", minimum or len(marks) + 1), *pods, launcher]


@pytest.mark.parametrize("policy", [POLICY, ALWAYS])
@pytest.mark.parametrize(("second", "count"), [("11:10", 3), ("11:30", 0), (None, 0)])
def test_a_gang_goes_whole_once_all_its_gpu_pods_have_been_idle(policy, second, count):
    waiting = [WAITING] if policy is POLICY else []
    result = plan(TWO, queue("lab", 2, idle=policy), OTHER, gang("09:00", second), waiting)
    assert list(result.evicted.values()) == ["idle"] * count


def test_an_idle_gang_loses_only_the_spare_pod_that_is_needed():
    result = plan(TWO, queue("lab", 2, idle=POLICY), OTHER, gang("09:00", "09:00", minimum=1), WAITING)
    assert list(result.evicted.values()) == ["idle"]


def test_an_idle_pod_of_a_busy_gang_does_not_go_first():
    pods = gang("09:00", None), young("alone", "n-2", "lab"), asking("p", "lab", priority=50)
    assert plan(THREE, queue("lab", 3), *pods).evicted == {"alone": "preempt"}


def test_a_waiting_gang_takes_several():
    pods = [idle(running(f"nb-{at}", f"n-{at}", "lab")) for at in range(3)]
    result = plan(THREE, queue("lab", 3, idle=POLICY), OTHER, pods, pod_group("w", 2), many(2, "w", "other", group="w"))
    assert (list(result.evicted.values()), len(result.placed)) == (["idle"] * 2, 2)


# The replacement


def held(until, version=1):
    holds = [{"workload": "default/StatefulSet/nb", "until": f"2026-06-01T{until}:00Z"}]
    return LAB | {"status": {"idle": {"version": version, "holds": holds}}}


REPLACEMENT = owned_by(asking("nb-0", "lab"), "StatefulSet", "nb")
BORROWER = young("borrower", "n-0", "other")


@pytest.mark.parametrize("make", [plan, plan_of_snapshot])
def test_a_held_workload_evicts_nobody(make):
    result = make(ONE, held("12:30"), OTHER, BORROWER, REPLACEMENT)
    assert (result.evicted, "evicts nobody until 2026-06-01T12:30:00Z" in result.why("nb-0")) == ({}, True)
    assert make(ONE, held("12:00"), OTHER, BORROWER, REPLACEMENT).evicted == {"borrower": "reclaim"}


def test_a_held_workload_takes_free_capacity_and_holds_up_no_pod_like_it():
    assert list(plan(ONE, held("12:30"), REPLACEMENT).placed) == ["nb-0"]
    assert list(plan(ONE, held("12:30"), OTHER, BORROWER, REPLACEMENT, asking("z", "lab")).placed) == ["z"]


def test_holds_of_a_later_version_are_reported():
    assert any("status.idle has version 2" in text for text in plan(ONE, held("12:30", 2)).warnings)


def test_a_terminating_idle_victim_holds_its_replacement():
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
    victim = with_meta(idle(running("old", "n-1", "lab", mib=100)), deletionTimestamp="2026-06-01T12:00:20Z")
    victim = owned_by(victim, "StatefulSet", "nb")
    objects = TWO, LAB, OTHER, BORROWER, running("kept", "n-1", "other", mib=100, priority=100), REPLACEMENT
    assert plan(*objects, victim).evicted == {"borrower": "reclaim"}
    assert plan(*objects, victim | {"status": {"conditions": [condition]}}).evicted == {}


# Always


def test_always_evicts_a_pod_with_no_owner_when_nobody_waits():
    (eviction,) = plan(ONE, queue("lab", 1, idle=ALWAYS), NOTEBOOK).json["evictions"]
    assert (eviction["pod"], eviction["reason"], eviction["for"]) == ("default/nb", "idle", None)


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([owned_by(NOTEBOOK, "ReplicaSet", "r")], id="it would be made again"),
        pytest.param([idle(running("nb", "n-0", "lab", annotations={DO_NOT_DISRUPT: "true"}))], id="do-not-disrupt"),
    ],
)
def test_always_leaves_some_pods_until_they_are_needed(objects):
    lab = queue("lab", 1, idle=ALWAYS)
    assert plan(ONE, lab, objects).evicted == {}
    assert plan(ONE, lab, OTHER, objects, WAITING).evicted == {"nb": "idle"}


def test_always_ignores_aliquots_own_marks_and_keeps_to_a_budget():
    pods = [idle(running(f"nb-{at}", f"n-{at}", "lab", annotations=MARKED)) for at in range(3)]
    assert len(plan(THREE, queue("lab", 3, idle=ALWAYS), pods, budget("b", {}, minAvailable=1)).evicted) == 2


def in_job(*pods, **labels):
    job = with_meta(workload("Job", "train", pod("t"), parallelism=len(pods)), labels=labels, namespace="default")
    return [job, *(owned_by(each, "Job", "train") for each in pods)]


def test_always_suspends_an_owner_with_its_pods_that_have_no_gpu():
    helper = pod("helper", on="n", cpu=1, labels={"aliquot.io/queue": "lab"})
    evictions = plan(ONE, queue("lab", 1, idle=ALWAYS), in_job(NOTEBOOK, helper)).json["evictions"]
    assert [each["pod"] for each in evictions] == ["default/helper", "default/nb"]
    assert all(each["message"].endswith("Job train is suspended until someone resumes it") for each in evictions)


@pytest.mark.parametrize(
    ("policy", "pods", "stays_suspended"),
    [
        (ALWAYS, [NOTEBOOK], True),
        (POLICY, [NOTEBOOK], False),
        (ALWAYS, [NOTEBOOK, asking("b", "lab", gpu=4)], False),
        (ALWAYS, [idle(running("nb", "n-0", "lab", annotations={DO_NOT_DISRUPT: "true"}))], False),
    ],
)
def test_always_leaves_an_owner_suspended_whose_card_a_job_takes(policy, pods, stays_suspended):
    result = plan(ONE, queue("lab", 1, idle=policy), OTHER, in_job(*pods), WAITING)
    (eviction,) = result.json["evictions"]
    assert (eviction["for"], eviction["message"].endswith("until someone resumes it")) == ("default/p", stays_suspended)


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param(in_job(NOTEBOOK, running("b", "n-1", "lab")), id="busy sibling"),
        pytest.param(in_job(NOTEBOOK, idle(running("b", "n-1", "lab"), "2026-06-01T11:50:00Z")), id="idle of late"),
        pytest.param(in_job(NOTEBOOK, asking("b", "lab", gpu=4)), id="pending sibling"),
        pytest.param(in_job(idle(running("nb", "n-0", "lab", labels={"kueue.x-k8s.io/podset": "main"}))), id="Kueue's"),
    ],
)
def test_always_does_not_suspend(objects):
    assert plan(TWO, queue("lab", 2, idle=ALWAYS), objects).evicted == {}

"""What a pod's own spec, status and owner mean for whom it evicts, and for whether it is evicted."""

import pytest

from tests.support.builders.objects import MARKED, container, node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, budget, filling, kai_queue, many, node_with, pod_group, queue, running
from tests.support.planning import NOW, plan

ONE, TWO = node_with(1), node_with(2)
DB = {"app": "db"}


def with_status(built, **fields):
    return built | {"status": built.get("status", {}) | fields}


def unready(built):
    return with_status(built, conditions=[{"type": "Ready", "status": "False"}])


def deleted(built):
    return with_meta(built, deletionTimestamp="2026-06-01T12:00:30Z")


# Siblings


@pytest.fixture(params=["Workflow", "Job", "PodGroup"])
def siblings(request):
    """Puts pods under one owner or PodGroup that makes no gang of them."""

    def join(*pods):
        if request.param != "PodGroup":
            return [owned_by(each, request.param, "w") for each in pods]
        joined = (with_meta(p, annotations=p["metadata"]["annotations"] | {"pod-group-name": "w"}) for p in pods)
        return [pod_group("w", 1), *joined]

    return join


@pytest.mark.parametrize("terms", [{"priority": 0}, {"priority": 1000, "spec": {"preemptionPolicy": "Never"}}])
def test_a_pod_does_not_preempt_on_its_siblings_terms(siblings, terms):
    pods = siblings(running("driver", "n-1", priority=1000), asking("step", **terms))
    result = plan(TWO, running("victim", "n-0", priority=500), pods)
    assert (result.evicted, list(result.pending)) == ({}, ["step"])


def test_a_pod_is_not_shielded_by_its_siblings_priority(siblings):
    pods = siblings(running("driver", "n-1", priority=1000), running("step", "n-0", priority=0))
    assert plan(TWO, pods, asking("p", priority=500)).evicted == {"step": "preempt"}


def test_a_siblings_unknown_queue_blocks_nobody(siblings):
    result = plan(ONE, queue("a", 1), siblings(asking("bad", "typo", gpu=0, cpu=1), asking("step", "a")))
    assert (list(result.placed), result.pending["bad"]["reason"]) == (["step"], "QueueUnknown")


def test_siblings_with_equal_terms_share_a_minimum_runtime(siblings):
    pods = siblings(*filling("n", range(2), "w", "q"))
    assert len(plan(TWO, queue("q", 2, minRuntime="1h"), pods, many(2, "p", "q", priority=9)).evicted) == 1


# Disruption budgets


def counted(allowed, healthy, desired, **spec):
    status = {"observedGeneration": 1, "disruptionsAllowed": allowed, "expectedPods": 2}
    return budget("b", DB, minAvailable=desired, **spec) | {
        "status": status | {"currentHealthy": healthy, "desiredHealthy": desired}
    }


@pytest.mark.parametrize(
    ("terms", "evicted"),
    [
        (counted(0, 1, 2, unhealthyPodEvictionPolicy="AlwaysAllow"), ["sick"]),
        (counted(1, 1, 0, unhealthyPodEvictionPolicy="AlwaysAllow"), ["sick", "well"]),
        (counted(0, 1, 2), []),
        (counted(0, 1, 1), ["sick"]),
        (budget("b", DB, minAvailable=2, unhealthyPodEvictionPolicy="AlwaysAllow"), ["sick"]),
        (budget("b", DB, minAvailable=2), []),
        (budget("b", DB, minAvailable=1), ["sick"]),
        ([counted(0, 1, 1), budget("other", DB, minAvailable=1)], []),
    ],
)
def test_an_unready_pod_under_a_budget(terms, evicted):
    pods = [unready(running("sick", "n-0", labels=DB)), running("well", "n-1", labels=DB)]
    assert sorted(plan(TWO, terms, pods, many(2, "p", priority=9)).evicted) == evicted


def test_no_budget_covers_a_pod_that_has_not_started():
    starting = with_status(running("db", "n-0", labels=DB), phase="Pending")
    budgets = [counted(0, 0, 2), budget("other", DB, minAvailable=1)]
    assert plan(ONE, budgets, starting, asking("p", priority=9)).evicted == {"db": "preempt"}


# Members of a gang that have ended


@pytest.mark.parametrize(
    ("meta", "conditions", "placed"),
    [
        ({"deletionTimestamp": NOW.isoformat()}, [], 0),
        ({}, [{"type": "DisruptionTarget", "status": "True"}], 0),
        ({}, [{"type": "DisruptionTarget", "status": "False"}], 2),
        ({}, [], 2),
    ],
)
def test_only_members_that_finished_count_toward_a_gang(meta, conditions, placed):
    old = filling("n", range(2), "old", group="g")
    old = [with_status(with_meta(each, **meta), phase="Succeeded", conditions=conditions) for each in old]
    assert len(plan(TWO, pod_group("g", 4), old, many(4, "g", group="g")).placed) == placed


# Consolidation


def scattered(kind, count=2, *, owners=None, team=None, **terms):
    """One pod on each of so many nodes of two cards, of one owner unless `owners` names each."""
    names = owners or ["app"] * count
    pods = [owned_by(running(f"r{at}", f"n{at}-0", "q", **terms), kind, name) for at, name in enumerate(names)]
    return [team or queue("q", 99), *(node(f"n{at}", 16000, 16000) for at in range(len(pods))), *pods]


def moves(*objects, wanted=1):
    evicted = plan(*objects, many(wanted, "wide", "q", gpu=2)).evicted
    assert set(evicted.values()) <= {"consolidate"}
    return sorted(evicted)


def app(kind, name="app", **spec):
    return workload(kind, name, asking("", init=[container("setup")]), **spec)


@pytest.mark.parametrize(
    ("marks", "count"),
    [
        ({"karpenter.sh/do-not-disrupt": "true"}, 0),
        ({"karpenter.sh/do-not-disrupt": "false"}, 1),
        ({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}, 0),
        ({"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}, 1),
        (MARKED, 1),
        (MARKED | {"karpenter.sh/do-not-disrupt": "24h"}, 0),
    ],
)
def test_a_pod_that_is_marked_for_the_autoscalers_is_not_moved(marks, count):
    assert len(moves(scattered("StatefulSet", annotations=marks))) == count


def test_such_a_mark_does_not_stop_preemption():
    marked = running("old", "n-0", annotations={"karpenter.sh/do-not-disrupt": "true"})
    assert plan(ONE, marked, asking("p", priority=9)).evicted == {"old": "preempt"}


def on_codes(action, operator, *values, **rest):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(values)} | rest}


def on_condition(action, kind="DisruptionTarget", **rest):
    return {"action": action, "onPodConditions": [{"type": kind} | rest]}


@pytest.mark.parametrize(
    ("rules", "limit", "count"),
    [
        ([on_codes("FailJob", "NotIn", 42)], 6, 0),
        ([on_codes("FailJob", "In", 137)], 6, 0),
        ([on_codes("FailIndex", "In", 143)], 6, 0),
        ([on_codes("FailJob", "In", 42)], 6, 1),
        ([on_codes("FailJob", "NotIn", 137, 143)], 6, 1),
        ([on_codes("FailJob", "NotIn", 42, containerName="setup")], 6, 1),
        ([on_condition("Ignore"), on_codes("FailJob", "NotIn", 42)], 0, 1),
        ([on_codes("FailJob", "NotIn", 42), on_condition("Ignore")], 6, 0),
        ([on_condition("Count"), on_condition("Ignore")], 0, 0),
        ([on_condition("Count"), on_codes("FailJob", "NotIn", 42)], 6, 1),
        ([on_codes("Ignore", "In", 143)], 0, 0),
        ([on_codes("Ignore", "In", 137, 143)], 0, 1),
        ([on_condition("FailJob")], 6, 0),
        ([on_condition("FailJob", status="False")], 6, 1),
        ([on_condition("FailJob", "ConfigIssue")], 6, 1),
    ],
)
def test_a_jobs_failure_policy_decides_whether_its_pods_are_moved(rules, limit, count):
    assert len(moves(scattered("Job"), app("Job", backoffLimit=limit, podFailurePolicy={"rules": rules}))) == count


@pytest.mark.parametrize(
    ("status", "count"), [({}, 2), ({"failed": 1}, 1), ({"failed": 1, "uncountedTerminatedPods": {"failed": ["x"]}}, 0)]
)
def test_all_moves_together_stay_within_a_jobs_backoff_limit(status, count):
    assert len(moves(scattered("Job", 4), app("Job", backoffLimit=2) | {"status": status}, wanted=2)) == count


@pytest.mark.parametrize(("limit", "failures", "count"), [(0, 0, 0), (1, 0, 1), (1, 1, 0)])
def test_a_pod_whose_index_may_not_fail_again_is_not_moved(limit, failures, count):
    pods = scattered("Job", annotations={"batch.kubernetes.io/job-index-failure-count": str(failures)})
    assert len(moves(pods, app("Job", backoffLimitPerIndex=limit) | {"status": {"failed": 9}})) == count


def test_the_only_replica_of_a_service_is_not_moved_in_an_aliquot_queue():
    sets = [app("StatefulSet", name) for name in "ab"]
    assert not moves(scattered("StatefulSet", owners="ab"), sets)
    assert moves(scattered("StatefulSet", owners="ab"))
    assert moves(scattered("StatefulSet", owners="ab", team=kai_queue("q", 99)), sets)


def test_a_deployments_replicas_are_counted_over_its_replica_sets():
    pods = scattered("ReplicaSet", owners=["a-1", "a-2"])
    assert moves(
        pods, app("Deployment", "a"), [owned_by(app("ReplicaSet", n), "Deployment", "a") for n in ("a-1", "a-2")]
    )
    pods = scattered("ReplicaSet", owners=["a-1", "b-1"], labels={"pod-template-hash": "1"})
    assert not moves(pods, app("Deployment", "a"), app("Deployment", "b"))


def test_only_a_ready_replica_that_stays_counts():
    *cluster, second = scattered("StatefulSet")
    assert moves(cluster, unready(second), app("StatefulSet")) == ["r1"]
    assert moves(cluster, with_status(second, phase="Pending"), app("StatefulSet")) == ["r1"]
    pinned = running("pinned", "n1-1", "q", mib=1000)
    assert not moves(cluster, deleted(second), pinned, app("StatefulSet"))


def test_all_moves_together_leave_a_service_one_ready_replica():
    spare = [node("spare", 16000, 16000, 16000), running("pinned", "spare-0", "q")]
    wide = asking("first", "q", gpu=2, spec={"nodeSelector": {"kubernetes.io/hostname": "n0"}})
    also = asking("second", "q", gpu=2, spec={"nodeSelector": {"kubernetes.io/hostname": "n1"}})
    cluster = [
        *scattered("StatefulSet", spec={"nodeSelector": {"kubernetes.io/hostname": "spare"}}),
        *spare,
        wide,
        also,
    ]
    assert (len(plan(*cluster).evicted), len(plan(*cluster, app("StatefulSet")).evicted)) == (2, 1)


# Placeholders


def placeholder(*, priority=-10, scheduler="hub-user-scheduler", **limits):
    built = pod("placeholder", on="n", spec={"schedulerName": scheduler, "priority": priority}, **limits)
    return owned_by(built, "StatefulSet", "placeholder")


@pytest.mark.parametrize("scheduler", ["hub-user-scheduler", "default-scheduler"])
@pytest.mark.parametrize("holds", [{"memory": "500Gi"}, {"gpu": 1}])
@pytest.mark.parametrize("team", [None, "team"])
def test_a_pod_in_any_queue_preempts_another_schedulers_placeholder(team, holds, scheduler):
    queues = [queue("default", 1), queue("team", 1)]
    result = plan(ONE, queues, placeholder(scheduler=scheduler, **holds), asking("notebook", team, memory="16Gi"))
    assert (result.evicted, list(result.placed)) == ({"placeholder": "preempt"}, ["notebook"])


@pytest.mark.parametrize(
    ("priority", "terms"),
    [(0, {"priority": 9}), (-10, {"priority": -10}), (-10, {"spec": {"preemptionPolicy": "Never"}})],
)
def test_a_queue_preempts_no_other_pod_outside_queues(priority, terms):
    held = placeholder(priority=priority, memory="500Gi")
    assert not plan(ONE, queue("default", 1), held, asking("notebook", memory="16Gi", **terms)).evicted


@pytest.mark.parametrize("as_gang", [False, True])
@pytest.mark.parametrize(("quota", "evicted"), [(0, {"held": "preempt", "borrower": "reclaim"}), (1, {})])
def test_a_placeholder_does_not_keep_a_queue_from_reclaiming_the_card_beside_it(quota, evicted, as_gang):
    residents = running("held", "n-0", priority=-10), running("borrower", "n-1", "b")
    job = [pod_group("g", 2), *many(2, "p", "a", group="g")] if as_gang else asking("p", "a", gpu=2)
    result = plan(node_with(2), queue("a", 2), queue("b", quota, minRuntime="1m"), *residents, job)
    assert (result.evicted, bool(result.placed)) == (evicted, bool(evicted))


def test_a_placeholder_that_is_made_again_does_not_reclaim_its_card():
    again = asking("placeholder", priority=-10, spec={"schedulerName": "hub-user-scheduler"})
    result = plan(ONE, queue("default", 1), queue("team", 0), running("notebook", "n-0", "team"), again)
    assert (result.evicted, list(result.pending)) == ({}, ["placeholder"])

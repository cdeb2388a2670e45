"""Kueue's labels and annotations, on workloads that are not changed for Aliquot."""

from collections import Counter

import pytest

from aliquot.cluster.sync.state import ClusterState
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.api.kinds import Ref
from aliquot.model.policy import EngineOptions
from tests.support.builders.kueue import QUEUE, cluster_queue, flavor, local_queue, queued_job, topology
from tests.support.builders.objects import node, pod, with_meta, workload
from tests.support.builders.teams import asking, filling, many, namespaced, node_with, queue, running
from tests.support.planning import plan, plan_of_snapshot

ADMITTED = {"kueue.x-k8s.io/podset": "main"}
GROUP = {"kueue.x-k8s.io/pod-group-name": "train"}
IN_A_RACK = {"kueue.x-k8s.io/podset-required-topology": "rack"}


def listing(name, *local_queues, limit=None, **terms):
    return queue(name, limit=limit, kueue={"localQueues": list(local_queues)} | terms)


def allocated(result):
    return {name: figures["allocated"] for name, figures in result.queues.items() if figures["allocated"]}


@pytest.mark.parametrize("planner", [plan, plan_of_snapshot])
def test_two_namespaces_may_use_one_name(planner):
    pods = [
        asking("p", namespace="one", labels={QUEUE: "main"}),
        with_meta(queued_job("j", "main", 2), namespace="two"),
    ]
    result = planner(node_with(4), listing("a", "one/main"), listing("b", "two/main"), pods)
    assert (allocated(result), result.warnings) == ({"a": 1, "b": 2}, [])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({}, "a"),
        ({QUEUE: "main"}, "b"),
        ({QUEUE: "main"} | ADMITTED, "b"),
        ({QUEUE: "main", "aliquot.io/queue": "c"}, "c"),
        ({QUEUE: "c"}, "c"),
        ({QUEUE: "c"} | ADMITTED, "default"),
        ({QUEUE: "unknown"}, "default"),
    ],
)
def test_which_queue_a_pod_joins(labels, expected):
    queues = listing("a", "default/default"), listing("b", "default/main"), queue("c"), queue("default")
    assert allocated(plan(node_with(1), *queues, asking("p", labels=labels))) == {expected: 1}


def test_a_pod_whose_queue_was_never_imported_runs_with_a_warning():
    result = plan(node_with(1), queued_job("j", "team", labels={"kueue.x-k8s.io/priority-class": "high"}))
    assert list(result.placed) == ["j-0"]
    assert "no Queue stands for the LocalQueue default/team" in result.warnings[0]
    assert "no WorkloadPriorityClass high" in result.warnings[1]


def test_a_pod_follows_its_local_queue_from_one_queue_to_another():
    state = ClusterState(Engine(EngineOptions()))
    state.resolve(*state.read(convert(asking("p", labels={QUEUE: "main"}), corev1.Pod)[0], [], ours=True))

    def after_setting(name, *local_queues):
        state.set_object(kinds.QUEUE, convert(listing(name, *local_queues), kinds.QUEUE.api_type)[0])
        return [each.job.queue for each, _ in state.flush()]

    assert after_setting("b", "default/main") == ["b"]
    assert after_setting("b", "default/main", "other/main") == []
    assert after_setting("a", "default/main") == ["a"]
    state.remove_object(Ref(kinds.QUEUE, "", "a"))
    assert [each.job.queue for each, _ in state.flush()] == ["b"]
    assert after_setting("b") == [None]
    assert after_setting("b", "default/main") == ["b"]


def test_a_priority_class_of_kueues_preempts_and_may_borrow():
    team = listing("a", "default/main", priorityClasses={"high": 10000})
    urgent = queued_job("j", "main", labels={"kueue.x-k8s.io/priority-class": "high"})
    result = plan(node_with(1), team, running("low", "n-0", labels={QUEUE: "main"}), urgent)
    assert (result.evicted, list(result.placed)) == ({"low": "preempt"}, ["j-0"])


def test_a_job_is_no_gang_under_kueue_itself_or_once_a_pod_has_failed():
    objects = node_with(2), listing("a", "default/main")
    assert plan(*objects, queued_job("j", "main", 3)).placed == {}
    assert len(plan(*objects, queued_job("j", "main", 3) | {"status": {"failed": 1}}).placed) == 2
    assert len(plan(*objects, queued_job("j", "main", 3, template=asking("", labels=ADMITTED))).placed) == 2


def of_size(size, **more):
    return {"labels": GROUP, "annotations": {"kueue.x-k8s.io/pod-group-total-count": str(size)} | more}


@pytest.mark.parametrize("planner", [plan, plan_of_snapshot])
def test_a_pod_group_starts_whole_or_not_at_all(planner):
    assert planner(node_with(2), many(3, "p", **of_size(3))).placed == {}
    assert planner(node_with(3), many(2, "p", **of_size(3))).placed == {}
    result = planner(node_with(3), many(3, "p", **of_size(3)))
    assert (len(result.placed), result.warnings) == (3, [])


def test_a_pod_group_counts_a_pod_that_another_scheduler_bound_and_runs_on_without_one():
    driver = pod("driver", on="n", spec={"schedulerName": "default-scheduler"}, **of_size(3))
    assert len(plan(node_with(2), driver, many(2, "p", **of_size(3))).placed) == 2
    assert plan(node_with(2), filling("n", [0, 1], "p", **of_size(3))).evicted == {}


def test_a_pod_group_is_reclaimed_whole():
    terms = of_size(3) | {"labels": GROUP | {QUEUE: "main"}}
    driver = pod("driver", on="n", spec={"schedulerName": "default-scheduler"}, **terms)
    queues = listing("a", "default/main"), queue("b", 2)
    result = plan(node_with(2), *queues, driver, filling("n", [0, 1], "p", **terms), asking("due", "b"))
    assert result.evicted == dict.fromkeys(("driver", "p-0", "p-1"), "reclaim")


def test_a_group_whose_pods_come_one_by_one_is_no_gang():
    first = asking("p", **of_size(3, **{"kueue.x-k8s.io/pod-group-fast-admission": "true"}))
    assert list(plan(node_with(1), first).placed) == ["p"]


def test_a_pod_group_with_a_bad_size_waits():
    why = plan(node_with(1), asking("p", **of_size("three"))).why("p")
    assert "its pod group, train, is invalid: kueue.x-k8s.io/pod-group-total-count must be a whole number" in why


def racks(**sizes):
    """Nodes named by block and rack, such as `a1`."""
    return [node(name, *[16000] * n, labels={"block": name[0], "rack": name[1]}) for name, n in sizes.items()]


def spread(result):
    return dict(Counter(map(result.node, result.placed)))


def test_a_required_level_is_within_the_levels_above_it():
    objects = topology("dc", "block", "rack"), flavor(topologyName="dc"), cluster_queue("a", 9), local_queue("q", "a")
    job = queued_job("j", "q", 4, template=asking("", annotations=IN_A_RACK))
    assert plan(racks(a1=2, b1=2), *objects, job).placed == {}
    assert spread(plan(racks(a1=2, b1=2, b2=4), *objects, job)) == {"b2": 4}
    preferring = asking("", annotations={"kueue.x-k8s.io/podset-preferred-topology": "rack"})
    assert spread(plan(racks(a1=3, b1=2, b2=2), *objects, queued_job("j", "q", 4, template=preferring))) == {
        "b1": 2,
        "b2": 2,
    }


def test_a_topology_does_not_tie_a_deployment_or_what_kueue_has_placed():
    deployment = workload("Deployment", "web", asking("", annotations=IN_A_RACK), replicas=2)
    admitted = queued_job("j", "q", 2, template=asking("", annotations=IN_A_RACK, labels=ADMITTED))
    for each in (deployment, admitted):
        assert spread(plan(racks(a1=1, a2=1), each)) == {"a1": 1, "a2": 1}


def test_a_pod_groups_topology_is_for_the_pods_that_ask():
    pods = [*many(2, "p", **of_size(3, **IN_A_RACK)), asking("other", **of_size(3))]
    assert plan(racks(a1=1, a2=1, a3=1), pods).placed == {}
    result = plan(racks(a1=1, a2=2), pods)
    assert [result.node(name) for name in ("p-0", "p-1", "other")] == ["a2", "a2", "a1"]


def job_set(**annotations):
    job = workload("Job", "", asking("", annotations=annotations), parallelism=2)
    jobs = [{"name": "w", "replicas": 2, "template": {"spec": job["spec"]}}]
    return namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "s", replicatedJobs=jobs)


def test_a_job_sets_pod_set_is_all_its_replicas_and_a_slice_is_one():
    sliced = {"kueue.x-k8s.io/podset-slice-required-topology": "rack"}
    assert plan(racks(a1=2, a2=2), job_set(**IN_A_RACK)).placed == {}
    result = plan(racks(a1=3, a2=1, a3=2), job_set(**sliced))
    assert (spread(result), result.warnings) == ({"a1": 2, "a3": 2}, [])
    uneven = plan(racks(a1=4), job_set(**sliced, **{"kueue.x-k8s.io/podset-slice-size": "4"}))
    assert "podset-slice-size must be 2, the pods of one Job" in uneven.why("s-w-0-0")


def torch(**annotations):
    roles = {
        role: {"replicas": count, "template": asking("", annotations=annotations)}
        for role, count in (("Master", 1), ("Worker", 4))
    }
    return namespaced("kubeflow.org/v1", "PyTorchJob", "t", pytorchReplicaSpecs=roles)


def test_the_roles_of_a_training_job_have_slices_and_may_share_a_domain():
    assert spread(plan(racks(a1=1, a2=4), torch(**IN_A_RACK))) == {"a1": 1, "a2": 4}
    together = torch(**IN_A_RACK, **{"kueue.x-k8s.io/podset-group-name": "all"})
    assert plan(racks(a1=1, a2=4), together).placed == {}
    assert spread(plan(racks(a1=1, a2=5), together)) == {"a2": 5}
    sliced = torch(**{"kueue.x-k8s.io/podset-slice-required-topology": "rack", "kueue.x-k8s.io/podset-slice-size": "2"})
    assert plan(racks(a1=2, a2=1, a3=1, a4=1), sliced).placed == {}
    assert len(plan(racks(a1=2, a2=2, a3=1), sliced).placed) == 5

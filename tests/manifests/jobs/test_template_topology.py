"""Topology on pod templates, segments, and the exclusive topology of JobSet and LeaderWorkerSet."""

import pytest

from tests.support.builders.objects import node, owned_by, with_meta, workload
from tests.support.builders.teams import TOPOLOGY, asking, filling, namespaced, priority_class, queue, running
from tests.support.planning import plan

RACK = "example.com/rack"
IN_A_RACK = {"kai.scheduler/topology-required-placement": RACK}
SEGMENTS = {"kai.scheduler/segment-topology-required-placement": RACK}
LWS, JOB_SET = "leaderworkerset.sigs.k8s.io", "jobset.sigs.k8s.io"
EXCLUSIVE_JOBS = {f"alpha.{JOB_SET}/exclusive-topology": RACK}
EXCLUSIVE_GROUPS = {f"{LWS}/exclusive-topology": RACK}


def racks(*cards):
    """The nodes a, b, c and so on, each a rack of its own."""
    return [node(n, *[16000] * count, labels={RACK: n, "zone": "z"}) for n, count in zip("abcd", cards, strict=False)]


def template(annotations=None, **request):
    return {"metadata": {"annotations": annotations or {}}, "spec": asking("", **request)["spec"]}


def nodes(result):
    """The node of each placed pod, in order of the pods' names."""
    return "".join(result.node(name) for name in sorted(result.placed))


def kubeflow(workers, annotations, *, kind="PyTorchJob", leader=None, **spec):
    roles = {"Worker": {"replicas": workers, "template": template(annotations)}}
    roles |= {leader: {"template": template()}} if leader else {}
    field = "pytorchReplicaSpecs" if kind == "PyTorchJob" else "mpiReplicaSpecs"
    return namespaced("kubeflow.org/v1", kind, "w", **{field: roles}, **spec)


def job_set(pods, on_job=None, on_pods=None, *, jobs=1, on_set=None):
    job = {"metadata": {"annotations": on_job or {}}, "spec": {"parallelism": pods, "template": template(on_pods)}}
    replicated = [{"name": "j", "replicas": jobs, "template": job}]
    return with_meta(
        namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "w", replicatedJobs=replicated), annotations=on_set or {}
    )


def leader_worker_set(size, on_workers=None, on_set=None, *, replicas=1, startup="LeaderCreated", **group):
    group = {"size": size, "workerTemplate": template(on_workers)} | group
    spec = {"replicas": replicas, "startupPolicy": startup, "leaderWorkerTemplate": group}
    built = namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", **spec)
    return with_meta(built, annotations=on_set or {})


def ray(annotations):
    workers = [{"groupName": "g", "replicas": 3, "template": template(annotations)}]
    return namespaced("ray.io/v1", "RayCluster", "w", headGroupSpec={"template": template()}, workerGroupSpecs=workers)


@pytest.mark.parametrize(
    ("item", "pods"),
    [
        (job_set(3, on_job=IN_A_RACK), 3),
        (job_set(3, on_pods=IN_A_RACK), 3),
        (ray(IN_A_RACK), 4),
        (kubeflow(3, IN_A_RACK, leader="Master"), 4),
        (kubeflow(3, IN_A_RACK, kind="MPIJob", leader="Launcher"), 4),
        (leader_worker_set(3, IN_A_RACK), 3),
        (leader_worker_set(4, IN_A_RACK, leaderTemplate=template()), 4),
        (
            with_meta(
                workload("Job", "w", template(IN_A_RACK), parallelism=3),
                annotations={"kai.scheduler/batch-min-member": "3"},
            ),
            3,
        ),
    ],
)
def test_a_templates_level_holds_its_own_pods_together(item, pods):
    placed = nodes(plan(*racks(1, 2, 3), item))
    assert (len(placed), placed.count("c")) == (pods, 3)
    assert {each["reason"] for each in plan(*racks(2, 2, 2), item).pending.values()} == {"Topology"}


def test_a_template_may_take_the_topology_from_its_workload():
    item = job_set(3, {"kai.scheduler/topology-required-placement": "rack"}, on_set={"kai.scheduler/topology": "dc"})
    assert nodes(plan(TOPOLOGY, *racks(1, 2, 3), item)) == "ccc"


def member_of_job(job, index, build=asking, *arguments, **rest):
    labels = {f"{JOB_SET}/jobset-name": "w", f"{JOB_SET}/replicatedjob-name": "j", f"{JOB_SET}/job-index": str(job)}
    return owned_by(build(f"w-{job}-{index}", *arguments, labels=labels, **rest), "Job", f"w-j-{job}")


def test_a_level_that_a_job_has_from_its_template_does_not_hold_the_whole_job_set():
    jobs = [with_meta(workload("Job", f"w-j-{at}", template()), annotations=IN_A_RACK) for at in range(2)]
    jobs = [owned_by(job, "JobSet", "w", "jobset.x-k8s.io/v1alpha2") for job in jobs]
    pods = [member_of_job(job, index) for job in range(2) for index in range(2)]
    assert nodes(plan(*racks(2, 2), job_set(2, IN_A_RACK, jobs=2), *jobs, *pods)) == "aabb"


@pytest.mark.parametrize(("cards", "placed"), [(1, 0), (2, 2), (3, 3)])
def test_a_job_template_sets_the_minimum_of_each_job(cards, placed):
    assert len(plan(*racks(cards), job_set(5, {"kai.scheduler/batch-min-member": "2"})).placed) == placed


def test_rays_label_names_the_priority_class():
    cluster = [*racks(4), queue("q"), priority_class("urgent", 90), *filling("a", range(4), "low", "q", priority=60)]
    labels = {"aliquot.io/queue": "q"}
    assert not plan(*cluster, with_meta(ray({}), labels=labels)).evicted
    urgent = with_meta(ray({}), labels=labels | {"ray.io/priority-class-name": "urgent"})
    assert len(plan(*cluster, urgent).evicted) == 4


def sized(size):
    return SEGMENTS | {"kai.scheduler/segment-size": str(size)}


def by_policy(size, sub_group_size, kind="LeaderWorker", on_workers=SEGMENTS, **rest):
    policy = {"subGroupSize": sub_group_size, "subGroupPolicyType": kind}
    return leader_worker_set(size, on_workers, subGroupPolicy=policy, **rest)


@pytest.mark.parametrize(
    ("item", "cards", "placed"),
    [
        (kubeflow(6, sized(3)), (3, 3), "aaabbb"),
        (kubeflow(6, sized(3)), (2, 4), ""),
        (kubeflow(5, sized(3)), (2, 3), "bbbaa"),
        (kubeflow(4, sized(2), leader="Master"), (1, 2, 2), "abbcc"),
        (kubeflow(6, sized(3), elasticPolicy={"minReplicas": 2}), (2, 3), "bbbaa"),
        (kubeflow(6, sized(3), elasticPolicy={"minReplicas": 2}), (2, 2), ""),
        (by_policy(6, 3), (3, 3), "aaabbb"),
        (by_policy(6, 3), (2, 4), ""),
        (by_policy(5, 2), (2, 3), "bbbaa"),
        (by_policy(5, 2), (1, 2, 2), ""),
        (by_policy(5, 2, "LeaderExcluded"), (1, 2, 2), "abbcc"),
        (by_policy(6, 3, startup="LeaderReady"), (3, 3), "aaabbb"),
        (by_policy(6, 3, on_workers={}), (2, 4), "aabbbb"),
        (leader_worker_set(6, sized(3)), (2, 4), ""),
        (leader_worker_set(6, on_set=sized(3)), (2, 4), ""),
    ],
)
def test_each_segment_shares_a_domain(item, cards, placed):
    assert nodes(plan(*racks(*cards), item)) == placed


def test_the_message_does_not_ask_one_domain_for_all_segments():
    why = plan(*racks(2, 4), kubeflow(6, sized(3))).why("w-worker-0")
    assert f"needs 6 pods placed together, with sub-groups that each stay within one {RACK}" in why


@pytest.mark.parametrize(
    ("item", "why"),
    [
        (kubeflow(2, sized(0)), "segment-size must be a whole number of 1 or more"),
        (kubeflow(2, SEGMENTS), "needs kai.scheduler/segment-size"),
        (kubeflow(10_001, sized(1)), "limit of 10000 segments"),
        (by_policy(2, 0), "subGroupSize must be 1 or more"),
        (leader_worker_set(2, on_set={f"{LWS}/subgroup-exclusive-topology": RACK}), "needs subGroupPolicy"),
        (job_set(2, {"kai.scheduler/batch-min-member": "few"}), "batch-min-member must be"),
    ],
)
def test_a_bad_value_stops_only_its_workload(item, why):
    result = plan(*racks(4), item, asking("good"))
    assert list(result.placed) == ["good"]
    assert why in result.why(min(result.pending))


@pytest.mark.parametrize(
    "item",
    [
        job_set(2, jobs=2, on_set=EXCLUSIVE_JOBS),
        job_set(2, EXCLUSIVE_JOBS, jobs=2),
        leader_worker_set(2, on_set=EXCLUSIVE_GROUPS, replicas=2),
        by_policy(4, 2, on_workers={}, on_set={f"{LWS}/subgroup-exclusive-topology": RACK}),
    ],
)
def test_an_exclusive_group_has_one_domain_to_itself(item):
    assert nodes(plan(*racks(1, 4, 5), item)) == "bbcc"
    assert nodes(plan(*racks(1, 4, 1), item)) in ("", "bb")


def test_a_job_set_whose_nodes_are_labelled_for_it_selects_them():
    labels = {f"alpha.{JOB_SET}/namespaced-job": "default_w-j-0"}
    taints = [{"key": f"alpha.{JOB_SET}/no-schedule", "effect": "NoSchedule"}]
    item = job_set(2, on_set=EXCLUSIVE_JOBS | {f"alpha.{JOB_SET}/node-selector": "true"})
    assert (
        nodes(plan(*racks(2), node("own", 16000, 16000, labels=labels) | {"spec": {"taints": taints}}, item))
        == "own" * 2
    )


def member_of_group(_, index, build=asking, *arguments, **rest):
    labels = {f"{LWS}/name": "w", f"{LWS}/group-index": "0", f"{LWS}/worker-index": str(index)}
    return build(f"w-0-{index}", *arguments, labels=labels, **rest)


leader_first = pytest.mark.parametrize(
    ("item", "member"),
    [
        (job_set(3, on_set=EXCLUSIVE_JOBS), member_of_job),
        (leader_worker_set(3, on_set=EXCLUSIVE_GROUPS), member_of_group),
        (leader_worker_set(3, on_set=IN_A_RACK, startup="LeaderReady", leaderTemplate=template()), member_of_group),
    ],
)


@leader_first
def test_a_leader_starts_alone_where_its_followers_will_fit(item, member):
    assert nodes(plan(*racks(1, 3, 2), item, member(0, 0))) == "b"
    why = plan(*racks(2, 2), item, member(0, 0)).why("w-0-0")
    assert why.startswith("Topology") and f"needs 3 whole cards in one {RACK}" in why


@leader_first
def test_a_leader_that_runs_alone_stays_and_is_joined_by_all_or_none(item, member):
    leader, followers = member(0, 0, running, "b-0"), [member(0, 1), member(0, 2)]
    assert not plan(*racks(2, 3), item, leader).evicted
    assert nodes(plan(*racks(2, 3), item, leader, *followers)) == "bb"
    assert not plan(*racks(2, 2), item, leader, *followers).placed


@leader_first
@pytest.mark.parametrize(("priority", "placed"), [(5, "b"), (0, "")])
def test_a_leader_counts_on_what_its_followers_could_evict(item, member, priority, placed):
    cluster = [*racks(2, 3), queue("q"), *filling("b", range(3), "low", "q")]
    assert nodes(plan(*cluster, item, member(0, 0, asking, "q", priority=priority))) == placed


def test_a_node_whose_label_is_empty_is_in_no_domain():
    assert not plan(node("n", *[16000] * 3, labels={RACK: ""}), job_set(3, IN_A_RACK)).placed

"""The PodGroups of KAI, Volcano and scheduling.x-k8s.io: their unknown fields, and their pods' owners' topology."""

import pytest

from tests.manifests.jobs.test_template_topology import IN_A_RACK, kubeflow, nodes, racks, template
from tests.support.builders.objects import owned_by, with_meta, workload
from tests.support.builders.teams import asking, many, namespaced, node_with, pod_group, queue, running
from tests.support.planning import plan, plan_of_snapshot

VOLCANO, IN_GROUP = "scheduling.volcano.sh/v1beta1", {"scheduling.k8s.io/group-name": "g"}
HARD, SOFT = {"networkTopology": {"highestTierAllowed": 1}}, {"networkTopology": {"mode": "soft"}}


def volcano_group(**spec):
    return namespaced(VOLCANO, "PodGroup", "g", minMember=3, **spec)


def volcano_job(annotations=None, **spec):
    tasks = [{"name": "w", "replicas": 3, "template": template(annotations)}]
    return namespaced("batch.volcano.sh/v1alpha1", "Job", "v", tasks=tasks, **spec)


@pytest.mark.parametrize(
    "spec", [{"novel": 1}, {"topologyConstraint": {"novel": 1}}, {"subGroups": [{"name": "s", "novel": 1}]}]
)
@pytest.mark.parametrize("planner", [plan, plan_of_snapshot])
def test_an_unknown_field_holds_the_pods_and_is_named(spec, planner):
    member = asking("p", group="g", labels={"kai.scheduler/subgroup-name": "s"})
    result = planner(node_with(2), pod_group("g", **spec), member, asking("other"))
    assert list(result.placed) == ["other"]
    assert result.why("p").startswith("PodGroupInvalid: its PodGroup, g, has the field ")
    assert "novel" in result.why("p")


def test_fields_that_say_nothing_of_placement_hold_no_pod():
    group = pod_group("g", 1, markUnschedulable=True, schedulingBackoff=-1, parallelism=1, scheduleTimeoutSeconds=9)
    assert plan(node_with(1), group, asking("p", group="g")).placed


def test_the_running_pods_of_a_held_group_stay_in_its_queue():
    group = pod_group("g", 2, queue="team", novel=1)
    result = plan(node_with(2), queue("team", 2), group, running("r", "n-0", group="g"), asking("p", group="g"))
    assert (result.placed, result.evicted, result.queues["team"]["allocated"]) == ({}, {}, 1)


@pytest.mark.parametrize(("spec", "placed"), [(HARD, 0), ({"subGroupPolicy": [HARD]}, 0), (SOFT, 3)])
def test_a_hard_network_topology_holds_the_pods_and_any_is_named(spec, placed):
    result = plan(racks(2, 2), volcano_group(**spec), many(3, "p", annotations=IN_GROUP))
    assert len(result.placed) == placed
    assert result.warnings == [f"test: the spec.{next(iter(spec))} of this PodGroup is not applied"]
    assert placed or "hard networkTopology" in result.why("p-0")


@pytest.mark.parametrize(("spec", "placed"), [(HARD, 0), (SOFT, 3)])
def test_a_volcano_job_is_held_as_its_pod_group_would_be(spec, placed):
    assert len(plan(racks(2, 2), volcano_job(**spec)).placed) == placed


@pytest.mark.parametrize(("cards", "spec", "placed"), [((2, 3), {}, "bbb"), ((2, 2), {"minAvailable": 2}, "aa")])
def test_a_volcano_task_has_a_topology(cards, spec, placed):
    result = plan(racks(*cards), volcano_job(IN_A_RACK, **spec))
    assert (nodes(result), result.warnings) == (placed, [])


def test_a_group_with_no_topology_takes_its_owners():
    job = with_meta(workload("Job", "j", template(IN_GROUP), parallelism=3), annotations=IN_A_RACK)
    assert nodes(plan(racks(2, 2), job, volcano_group())) == ""
    assert nodes(plan(racks(2, 2, 3), job, volcano_group())) == "ccc"


def test_a_roles_topology_holds_in_the_group_that_its_controller_makes():
    job = kubeflow(3, IN_A_RACK | IN_GROUP)
    made = owned_by(volcano_group(), "PyTorchJob", "w", "kubeflow.org/v1")
    assert nodes(plan(racks(2, 2), job, made)) == ""
    assert nodes(plan(racks(2, 2, 3), job, made)) == "ccc"
    assert "cannot be combined" in plan(racks(3), job, volcano_group()).why("w-worker-0")

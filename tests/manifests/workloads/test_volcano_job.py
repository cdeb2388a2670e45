import pytest

from tests.support.builders.teams import many, namespaced, node_with, priority_class, queue, running
from tests.support.builders.workloads import template
from tests.support.planning import plan


def job(*tasks, **spec):
    tasks = [{"template": template()} | task for task in tasks]
    return namespaced("batch.volcano.sh/v1alpha1", "Job", "v", tasks=tasks, **spec)


TASKS = {"name": "ps", "replicas": 1}, {"name": "worker", "replicas": 3}


@pytest.mark.parametrize(
    ("cards", "spec", "placed"), [(4, {}, 4), (3, {}, 0), (3, {"minAvailable": 2}, 3), (1, {"minAvailable": 2}, 0)]
)
def test_it_needs_all_its_pods_or_its_minimum(cards, spec, placed):
    result = plan(node_with(cards), job(*TASKS, **spec))
    assert (len(result.placed), len(result.pending)) == (placed, 4 - placed)


def test_each_task_gets_its_own_minimum():
    tasks = {"name": "a", "replicas": 3, "minAvailable": 1}, {"replicas": 1}
    assert sorted(plan(node_with(2), job(*tasks)).placed) == ["v-a-0", "v-default1-0"]


def test_its_pod_group_agrees_with_it_on_a_minimum_below_that_of_the_tasks():
    group = namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", "g", minMember=2, minTaskMember={"worker": 4})
    pods = many(4, "p", annotations={"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": "worker"})
    assert len(plan(node_with(3), group, pods).placed) == 3


def test_its_queue_and_priority_count():
    assert "QueueLimit" in plan(node_with(4), queue("team", 2, limit=2), job(*TASKS, queue="team")).why("v-ps-0")
    urgent = job(TASKS[0], queue="default", priorityClassName="high")
    assert plan(node_with(1), priority_class("high", 50), running("low", "n-0"), urgent).evicted == {"low": "preempt"}


def test_a_network_topology_is_named_and_an_ended_job_has_no_pods():
    assert "networkTopology is not applied" in plan(job(*TASKS, networkTopology={"mode": "hard"})).warnings[0]
    assert not plan(node_with(4), job(*TASKS) | {"status": {"state": {"phase": "Completed"}}}).placed

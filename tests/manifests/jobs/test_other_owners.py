import json

import pytest

from aliquot.manifests.files.documents import Document
from aliquot.manifests.offline.snapshot import write_snapshot
from tests.support.builders.objects import owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, namespaced, node_with, queue, running
from tests.support.builders.workloads import TEAM, template
from tests.support.planning import NOW, plan

API = "example.com/v1"
CLOSED = [node_with(2), queue("team", 0, limit=0)]
ROLLOUT = with_meta(namespaced(API, "Rollout", "web", password="secret"), labels=TEAM)
ITS_POD = owned_by(asking("p"), "Rollout", "web", API)
DRIVER = {"spark-role": "driver"}


def reasons(*objects):
    return [each["reason"] for each in plan(*objects).pending.values()]


@pytest.mark.parametrize(
    "objects",
    [
        [ROLLOUT, ITS_POD],
        [ROLLOUT, owned_by(workload("ReplicaSet", "web-1", asking("")), "Rollout", "web", API)],
        [
            ROLLOUT,
            owned_by(namespaced(API, "Stage", "s"), "Rollout", "web", API),
            owned_by(asking("p"), "Stage", "s", API),
        ],
        [ROLLOUT | {"metadata": {"name": "web", "labels": TEAM}}, with_meta(ITS_POD, namespace="other")],
        [owned_by(asking("p"), "Pod", "parent", "v1"), pod("parent", labels=TEAM, on="n")],
    ],
    ids=["direct", "above a known kind", "two unknown kinds", "cluster-scoped", "a pod"],
)
def test_a_queue_label_counts_on_an_owner_of_any_kind(objects):
    assert reasons(CLOSED, objects) == ["QueueLimit"]


@pytest.mark.parametrize("other", [ROLLOUT | {"apiVersion": "other.com/v1"}, with_meta(ROLLOUT, namespace="other")])
def test_an_object_of_the_same_name_is_no_owner(other):
    assert list(plan(CLOSED, other, ITS_POD).placed) == ["p"]


def test_owners_in_a_cycle_end():
    assert reasons(CLOSED, owned_by(ROLLOUT, "Rollout", "web", API), ITS_POD) == ["QueueLimit"]


def test_a_snapshot_keeps_only_the_metadata_of_such_an_owner():
    documents = [Document("test", each["apiVersion"], each["kind"], each) for each in (*CLOSED, ROLLOUT, ITS_POD)]
    text = b"".join(write_snapshot(documents, NOW))
    assert b"secret" not in text
    assert reasons(json.loads(text)["items"]) == ["QueueLimit"]


def test_a_spark_driver_is_evicted_after_its_executors():
    driver = running("pi-driver", "n-0", labels=DRIVER)
    executor = owned_by(running("exec", "n-1", labels={"spark-role": "executor"}), "Pod", "pi-driver", "v1")
    result = plan(node_with(2), driver, executor, asking("urgent", priority=50))
    assert list(result.evicted) == ["exec"]


def test_volcanos_job_and_kubernetes_job_of_one_name_are_two_gangs():
    tasks = [{"name": "a", "replicas": 3, "template": template()}]
    volcano = namespaced("batch.volcano.sh/v1alpha1", "Job", "j", tasks=tasks)
    own = workload("Job", "j", asking(""), parallelism=2)
    own = with_meta(own, annotations={"kai.scheduler/batch-min-member": "2"})
    assert sorted(plan(node_with(2), volcano, own).placed) == ["j-0", "j-1"]

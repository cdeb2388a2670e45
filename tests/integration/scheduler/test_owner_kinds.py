"""Owners of custom kinds on a real API server. Their controllers do not run, so the tests make the pods."""

import json

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import pod, with_meta
from tests.support.builders.teams import asking, namespaced, node_with, queue
from tests.support.builders.workloads import TEAM, template, train_job, training_runtime
from tests.support.cluster import eventually
from tests.support.planning import run

API = "example.com/v1"


@pytest.fixture
def closed(cluster):
    """The queue `team` may hold no card."""
    cluster.define(queue_definition())
    cluster.create(node_with(4), queue("team", 0, limit=0))
    return cluster


def created(cluster, owner):
    cluster.define_loosely(owner["apiVersion"], owner["kind"])
    return cluster.create(owner)[0]


def under(owner, built):
    names = {key: owner["metadata"][key] for key in ("name", "uid")}
    return with_meta(
        built, ownerReferences=[names | {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}]
    )


def warnings(cluster, name):
    return [message for reason, message in cluster.events(name) if reason == "OwnerNotRead"]


def test_the_chosen_kinds_are_read_and_another_draws_a_warning(closed, start_scheduler):
    sources = {
        "added": namespaced(API, "Rollout", "a"),
        "adapted": train_job(),
        "other": namespaced(API, "Sweep", "b"),
        "ignored": namespaced("argoproj.io/v1alpha1", "Workflow", "c"),
    }
    owners = {name: created(closed, with_meta(each, labels=TEAM)) for name, each in sources.items()}
    start_scheduler(closed, "--owner-kind=rollouts.example.com", "--ignore-owner-kind=workflows.argoproj.io")
    closed.create(*(under(owner, asking(name)) for name, owner in owners.items()))
    for name in ("other", "ignored"):
        closed.grants(name)
        (message,) = eventually(lambda name=name: warnings(closed, name))
        assert f"of kind {sources[name]['kind']} " in message
    for name in ("added", "adapted"):
        closed.condition(name, "QueueLimit")
        assert not warnings(closed, name)


def test_executors_follow_the_queue_label_of_their_driver(closed, start_scheduler):
    driver = pod("driver", labels=TEAM | {"spark-role": "driver"}, on="n", spec={"schedulerName": "default-scheduler"})
    closed.start(driver)
    start_scheduler(closed)
    closed.create(under(closed.pod("driver"), asking("exec")))
    closed.condition("exec", "QueueLimit")
    closed.request("PATCH", "/api/v1/namespaces/default/pods/driver", {"metadata": {"labels": None}})
    closed.grants("exec")
    assert not warnings(closed, "exec")


def test_a_volcano_job_is_a_gang_without_its_pod_group(closed, start_scheduler):
    tasks = [{"name": "a", "replicas": 5, "template": template()}]
    job = created(closed, namespaced("batch.volcano.sh/v1alpha1", "Job", "v", tasks=tasks))
    start_scheduler(closed)
    closed.create(*(under(job, asking(f"v-{at}", labels={"volcano.sh/task-spec": "a"})) for at in range(5)))
    closed.condition("v-4", "GangDoesNotFit")
    assert not closed.bound()


def test_a_snapshot_has_other_owners_and_runtimes(closed, tmp_path):
    closed.create(under(created(closed, with_meta(namespaced(API, "Rollout", "a"), labels=TEAM)), asking("p")))
    created(closed, training_runtime(kind="TrainingRuntime", numNodes=2))
    created(closed, train_job(kind="TrainingRuntime"))
    assert run("snapshot", tmp_path / "all.json", "--kubeconfig", closed.kubeconfig).returncode == 0
    result = json.loads(run("plan", tmp_path / "all.json", "-o", "json").stdout)
    assert [(each["pod"], each["reason"]) for each in result["pending"]] == [("default/p", "QueueLimit")]
    assert len(result["placements"]) == 2

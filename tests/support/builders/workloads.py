"""Builders for workloads of custom kinds, and for the pod templates in them."""

from aliquot.manifests.api import kinds
from aliquot.manifests.offline.expand_workloads import expand_workloads
from tests.support.builders.objects import container, with_meta
from tests.support.builders.teams import namespaced
from tests.support.planning import inputs_of

TEAM = {"aliquot.io/queue": "team"}


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}


def template(count=1, name="main", **spec):
    return {"spec": {"containers": [container(name, gpu=count)], **spec}}


def dumped(built):
    """As the API server would return it."""
    return with_meta(built, uid=f"uid-{built['metadata']['name']}", creationTimestamp="2026-06-01T10:00:00Z")


def pods_of(*objects):
    """The pods that the objects are expanded to, by name."""
    inputs = inputs_of(objects)
    expand_workloads(inputs)
    return {ref.name: found.object for ref, found in inputs.of(kinds.POD)}


def train_job(runtime="torch", kind="ClusterTrainingRuntime", **spec):
    return namespaced(
        "trainer.kubeflow.org/v1alpha1", "TrainJob", "t", runtimeRef={"name": runtime, "kind": kind}, **spec
    )


def replicated_job(name, step=None, count=1, **rest):
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": step} if step else {}
    return {
        "name": name,
        "template": {"metadata": {"labels": labels}, "spec": {"template": template(count, "node")}},
    } | rest


def training_runtime(*jobs, kind="ClusterTrainingRuntime", **policy):
    job_set = {"spec": {"replicatedJobs": list(jobs) or [replicated_job("node", "trainer")]}}
    return namespaced("trainer.kubeflow.org/v1alpha1", kind, "torch", mlPolicy=policy, template=job_set)

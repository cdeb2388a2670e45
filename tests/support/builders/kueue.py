"""Builders for Kueue's objects."""

from tests.support.builders.objects import pod, with_meta, workload

API = "kueue.x-k8s.io/v1beta2"
QUEUE = "kueue.x-k8s.io/queue-name"
GPU = "nvidia.com/gpu"


def _object(kind, name, **spec):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec}


def quota(nominal, *, borrows=None, lends=None):
    limits = {"borrowingLimit": borrows, "lendingLimit": lends}
    return {"nominalQuota": nominal} | {name: value for name, value in limits.items() if value is not None}


def _groups(quotas, resource):
    """`quotas` are by flavor, or one for the flavor `any`. Each is a `quota`, or a nominal quota."""
    is_by_flavor = isinstance(quotas, dict) and "nominalQuota" not in quotas
    flavors = [
        {"name": name, "resources": [{"name": resource} | (each if isinstance(each, dict) else quota(each))]}
        for name, each in (quotas if is_by_flavor else {"any": quotas}).items()
    ]
    return [{"coveredResources": [resource], "flavors": flavors}]


def cluster_queue(name, quotas, cohort=None, resource=GPU, **spec):
    usual = {"namespaceSelector": {}} | ({"cohortName": cohort} if cohort else {})
    return _object("ClusterQueue", name, resourceGroups=_groups(quotas, resource), **usual | spec)


def cohort(name, quotas=None, resource=GPU, **spec):
    return _object("Cohort", name, **({} if quotas is None else {"resourceGroups": _groups(quotas, resource)}), **spec)


def local_queue(name, target, namespace="default"):
    return with_meta(_object("LocalQueue", name, clusterQueue=target), namespace=namespace)


def flavor(name="any", labels=None, **spec):
    return _object("ResourceFlavor", name, **({"nodeLabels": labels} if labels else {}), **spec)


def topology(name, *labels):
    return _object("Topology", name, levels=[{"nodeLabel": label} for label in labels])


def workload_priority(name, value):
    return {"apiVersion": API, "kind": "WorkloadPriorityClass", "metadata": {"name": name}, "value": value}


def queued_job(name, local, pods=1, *, template=None, labels=None, **spec):
    built = workload("Job", name, template or pod("", gpu=1), parallelism=pods, **spec)
    return with_meta(built, labels={QUEUE: local} | (labels or {}))

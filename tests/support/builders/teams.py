"""Builders for queues, gangs and the pods in them."""

from tests.support.builders.objects import granted, node, owned_by, pod, with_meta

STARTED = "2026-06-01T11:55:00Z"  # five minutes before the tests' clock
TOPOLOGY = {
    "apiVersion": "kai.scheduler/v1alpha1",
    "kind": "Topology",
    "metadata": {"name": "dc"},
    "spec": {"levels": [{"nodeLabel": "zone"}, {"nodeLabel": "example.com/rack", "alias": "rack"}]},
}


def queue(name, quota=None, *, limit=None, weight=None, **spec):
    gpu = {key: value for key, value in {"quota": quota, "limit": limit, "weight": weight}.items() if value is not None}
    return {
        "apiVersion": "aliquot.io/v1alpha1",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"gpu": gpu} | spec,
    }


def kai_queue(name, quota=0, weight=1, *, limit=-1, **spec):
    unlimited = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
    resources = {
        "gpu": {"quota": quota, "limit": limit, "overQuotaWeight": weight},
        "cpu": unlimited,
        "memory": unlimited,
    }
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"resources": resources} | spec,
    }


def namespaced(api_version, kind, name, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": "default"}, "spec": spec}


def pod_group(name, minimum=None, **spec):
    minimum = {} if minimum is None else {"minMember": minimum}
    return namespaced("scheduling.run.ai/v2alpha2", "PodGroup", name, **minimum, **spec)


def budget(name, labels, **spec):
    return namespaced("policy/v1", "PodDisruptionBudget", name, selector={"matchLabels": labels}, **spec)


def priority_class(name, value):
    return {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value}


def _terms(in_queue, priority, group, rest):
    return rest | {
        "labels": ({"aliquot.io/queue": in_queue} if in_queue else {}) | rest.get("labels", {}),
        "annotations": ({"pod-group-name": group} if group else {}) | rest.get("annotations", {}),
        "spec": ({} if priority is None else {"priority": priority}) | rest.get("spec", {}),
    }


def asking(name, in_queue=None, *, priority=None, group=None, **rest):
    """For one whole card, unless it says otherwise."""
    wanted = {} if rest.keys() & {"gpu", "mem", "percent"} else {"gpu": 1}
    return pod(name, **wanted, **_terms(in_queue, priority, group, rest))


def many(count, stem, in_queue=None, **rest):
    return [asking(f"{stem}-{at}", in_queue, **rest) for at in range(count)]


def running(name, card, in_queue=None, *, mib=16000, priority=None, group=None, since=STARTED, owned=False, **rest):
    built = granted(name, card, mib, 100 * (mib == 16000), **_terms(in_queue, priority, group, rest))
    built = with_meta(built, creationTimestamp=since) | {"status": {"phase": "Running", "startTime": since}}
    return owned_by(built, "ReplicaSet", f"{name}-owner", "apps/v1") if owned else built


def idle(built, since="2026-06-01T11:00:00Z"):
    """The pod with the agent's mark, by default of an hour before the tests' clock."""
    return with_meta(built, annotations=built["metadata"]["annotations"] | {"aliquot.io/idle-since": since})


def filling(node_name, cards, stem, in_queue=None, **rest):
    """One running pod on each of these cards of the node."""
    return [running(f"{stem}-{at}", f"{node_name}-{at}", in_queue, **rest) for at in cards]


def node_with(count):
    """The node `n`, with so many cards."""
    return node("n", *[16000] * count)


def in_sub_groups(**sizes):
    """Pods of the gang `g`, so many in each sub-group."""
    return [
        p for name, n in sizes.items() for p in many(n, name, group="g", labels={"kai.scheduler/subgroup-name": name})
    ]

"""Builders for Kubernetes' own PodGroups and CompositePodGroups, and the pods in them."""

from tests.support.builders.teams import namespaced

API = "scheduling.k8s.io/v1beta1"
# An API server serves no custom resource in one of its own API groups, so live tests keep them in this one.
STAND_IN_GROUP = "scheduling.example.com"
STAND_IN = f"{STAND_IN_GROUP}/v1beta1"
ALL = {"disruptionMode": {"all": {}}}


def within(key):
    return {"schedulingConstraints": {"topology": [{"key": key}]}}


def _group(kind, count_key, name, minimum, parent, api, spec):
    policy = {"basic": {}} if minimum is None else {"gang": {count_key: minimum}}
    above = {"parentCompositePodGroupName": parent} if parent else {}
    return namespaced(api, kind, name, **{"schedulingPolicy": policy} | above | spec)


def group(name, minimum=None, *, parent=None, api=API, **spec):
    """With no minimum, its policy is `basic`."""
    return _group("PodGroup", "minCount", name, minimum, parent, api, spec)


def composite(name, minimum=None, *, parent=None, api=API, **spec):
    return _group("CompositePodGroup", "minGroupCount", name, minimum, parent, api, spec)


def joined(name, *pods):
    """The pods, in the PodGroup of this name."""
    return [built | {"spec": built["spec"] | {"schedulingGroup": {"podGroupName": name}}} for built in pods]


def define_groups(cluster):
    """Install both kinds as custom resources, with a status of their own as the real ones have."""
    for kind in ("PodGroup", "CompositePodGroup"):
        cluster.define_loosely(STAND_IN, kind, subresources={"status": {}})

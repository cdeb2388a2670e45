"""Kubernetes' own PodGroups on a real API server, which is too old for them.

The kinds are custom resources in another API group. The API server drops a pod's `spec.schedulingGroup`, so a pod
carries its group's name in `spec.subdomain`. The proxy shows both to the scheduler under their real names.
"""

import json
import re
from functools import partial

import pytest

from tests.support.builders import groups as builders
from tests.support.builders.claims import claim, claiming, dra_node, gpu_class
from tests.support.builders.groups import ALL, API, STAND_IN, STAND_IN_GROUP, define_groups
from tests.support.builders.objects import pod
from tests.support.builders.teams import asking, filling, many, node_with, priority_class
from tests.support.cluster import CLAIMS, eventually, path_of
from tests.support.planning import run

SCHEDULED = "PodGroupInitiallyScheduled"
group, composite = partial(builders.group, api=STAND_IN), partial(builders.composite, api=STAND_IN)


def with_real_names(text):
    text = text.replace(STAND_IN_GROUP.encode(), b"scheduling.k8s.io")
    return re.sub(rb'"subdomain":("[^"]*")', rb'"schedulingGroup":{"podGroupName":\1}', text)


@pytest.fixture
def groups(cluster, proxy):
    define_groups(cluster)
    proxy.redirects, proxy.rewrite = {API: STAND_IN}, with_real_names
    return cluster


def of(name):
    return {"subdomain": name}


def conditions(cluster, built):
    found = cluster.request("GET", f"{path_of(built)}/{built['metadata']['name']}")
    return {each["type"]: each for each in found.get("status", {}).get("conditions", [])}


def wait_for(cluster, built, kind, status, reason):
    def reached():
        condition = conditions(cluster, built).get(kind, {})
        return (condition.get("status"), condition.get("reason")) == (status, reason) and condition

    return eventually(reached)


def test_a_tree_waits_is_placed_and_is_preempted_whole_and_its_conditions_say_so(groups, proxy, start_scheduler):
    top, a, b = composite("top", 2, **ALL), group("a", 1, parent="top", **ALL), group("b", 2, parent="top", **ALL)
    odd = group("odd", 1, spread="wide")
    groups.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    groups.create(node_with(3), a, odd, *many(1, "a", spec=of("a")), *many(2, "b", spec=of("b")))
    groups.create(pod("odd", spec=of("odd")))
    groups.start(*filling("n", [2], "other"))
    theirs = {"type": "example.com/Checked", "status": "True", "reason": "Fine", "message": "by a controller"}
    groups.request("PATCH", f"{path_of(a)}/a/status", {"status": {"conditions": [theirs]}})
    start_scheduler(proxy)
    assert "top, does not exist" in wait_for(groups, a, SCHEDULED, "False", "PodGroupError")["message"]
    assert "spread" in wait_for(groups, odd, SCHEDULED, "False", "PodGroupError")["message"]

    groups.create(top, b)
    groups.condition("a-0", "GangDoesNotFit")
    wait_for(groups, top, f"Composite{SCHEDULED}", "False", "Unschedulable")
    live = json.loads(run("plan", "--live", "-o", "json", "--kubeconfig", proxy.kubeconfig).stdout)
    assert sorted(each["reason"] for each in live["pending"]) == [*["GangDoesNotFit"] * 3, "PodGroupInvalid"]
    assert list(groups.bound()) == ["other-2"]

    groups.delete_pod("other-2")
    wait_for(groups, top, f"Composite{SCHEDULED}", "True", "Scheduled")
    assert wait_for(groups, a, SCHEDULED, "True", "Scheduled")["observedGeneration"] == 1
    wait_for(groups, b, SCHEDULED, "True", "Scheduled")
    assert sorted(groups.bound()) == ["a-0", "b-0", "b-1"]

    groups.create(asking("urgent", spec={"priorityClassName": "urgent"}))
    for built in (top, a, b):
        assert (
            "default/urgent" in wait_for(groups, built, "DisruptionTarget", "True", "PreemptionByScheduler")["message"]
        )
    eventually(lambda: all("deletionTimestamp" in each["metadata"] for each in groups.bound().values()))
    assert conditions(groups, a)[SCHEDULED]["status"] == "True"
    for name in ("urgent", "a-0", "b-0", "b-1"):
        groups.delete_pod(name)
    groups.create(*many(1, "a2", spec=of("a")), *many(2, "b2", spec=of("b")))
    wait_for(groups, a, "DisruptionTarget", "False", "Scheduled")
    assert theirs.items() <= conditions(groups, a)[theirs["type"]].items()


def test_a_groups_claim_is_reserved_for_it_and_freed_only_if_it_cannot_start(groups, proxy, start_scheduler):
    groups.create(gpu_class(), *dra_node("d", 1), claim("shared"))
    (made,) = groups.create(group("g", 2, resourceClaims=[{"name": "shared", "resourceClaimName": "shared"}]))
    groups.create(*(claiming(f"p-{at}", "shared", spec=of("g")) for at in range(2)))
    start_scheduler(proxy)
    eventually(lambda: len(groups.bound()) == 2)
    consumer = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": made["metadata"]["uid"]}
    assert groups.claims()["shared"]["status"]["reservedFor"] == [consumer]

    # While one of its pods runs, another that fits nowhere takes nothing from it.
    groups.delete_pod("p-0")
    groups.create(claiming("large", "shared", cpu=1000, spec=of("g")))
    groups.condition("large")
    assert groups.claims()["shared"]["status"]["reservedFor"] == [consumer]
    groups.create(claiming("larger", "shared", cpu=2000, spec=of("g")))
    groups.delete_pod("p-1")
    eventually(lambda: not groups.request("GET", f"{CLAIMS}/shared")["status"])

"""What the scheduler writes for an autoscaler. tests/integration/autoscalers shows what the real ones make of it."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.builders.objects import bare_node, node
from tests.support.builders.teams import many
from tests.support.cluster import eventually
from tests.support.placeholders import NAMESPACE, PLACEHOLDERS, asking, placeholders, reason_of, wait_until_asking
from tests.support.planning import run

STATUS = "/api/v1/namespaces/kube-system/configmaps"
POOL = {"node.kubernetes.io/instance-type": "two", "aliquot.io/agent": "true"}


@pytest.fixture(autouse=True)
def no_autoscaler_after(cluster):
    yield
    cluster.request("DELETE", f"{STATUS}/cluster-autoscaler-status", allow=[404])
    cluster.request("DELETE", PLACEHOLDERS)


def autoscaler_last_ran(cluster, minutes_ago):
    time = (datetime.now(UTC) - timedelta(minutes=minutes_ago)).strftime("%Y-%m-%d %H:%M:%S.%f123 +0000 UTC")
    noted = {
        "name": "cluster-autoscaler-status",
        "annotations": {"cluster-autoscaler.kubernetes.io/last-updated": time},
    }
    cluster.request("DELETE", f"{STATUS}/cluster-autoscaler-status", allow=[404])
    cluster.request("POST", STATUS, {"metadata": noted})


def reasons(cluster):
    return {reason_of(each) for each in cluster.pods().values() if not each["spec"].get("nodeName")}


def test_a_node_is_asked_for_once_from_the_wait_to_the_binding(cluster, proxy, start_scheduler):
    autoscaler_last_ran(cluster, 60)
    cluster.create(node("a", 16000, 16000, labels=POOL), *many(8, "p", gpu=1, mem=8000))
    scheduler = start_scheduler(proxy)
    eventually(lambda: len(cluster.bound()) == 4 and reasons(cluster) == {"Unschedulable"})
    assert not placeholders(cluster)

    autoscaler_last_ran(cluster, 0)
    (name,) = wait_until_asking(cluster, [2])
    eventually(lambda: reasons(cluster) == {"NodeRequested"})
    assert cluster.request("GET", NAMESPACE)["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    assert (
        sum("aliquot.io/cards-in-use" in each["metadata"].get("labels", {}) for each in cluster.bound().values()) == 1
    )
    waiting = min(cluster.pods().keys() - cluster.bound().keys())
    told = "NodeRequested", f"Asked for a node with 2 cards, for 4 pods, by aliquot-demand/{name}"
    eventually(lambda: told in cluster.events(waiting))
    assert scheduler.metric("aliquot_scheduler_placeholder_cards") == 2
    answer = json.loads(run("why", waiting, "-o", "json", "--kubeconfig", cluster.kubeconfig).stdout)
    assert (answer["reason"], answer["node_requested"]) == ("GpuMemory", True)

    # A node that is Ready and has no cards yet must not look like one that will not do.
    cluster.create(bare_node("broken", labels=POOL))
    wait_until_asking(cluster, [])
    cluster.request("DELETE", "/api/v1/nodes/broken")
    assert list(wait_until_asking(cluster, [2])) == [name]

    proxy.requests.clear()
    cluster.create(node("b", 16000, 16000, labels=POOL))
    eventually(lambda: len(cluster.bound()) == 8 and not placeholders(cluster))
    writes = [line for line in proxy.requests if not line.startswith("GET") and "/pods" in line]
    assert name in writes[0]
    assert f"POST {PLACEHOLDERS}" not in writes


def test_placeholders_outlive_a_crash_change_on_a_refusal_and_go_when_turned_off(cluster, start_scheduler):
    cluster.create(node("a", 16000, 16000, labels=POOL), *many(4, "p"))
    scheduler = start_scheduler(cluster, "--demand=on", "--lease-seconds=2")
    (before,) = wait_until_asking(cluster, [2]).values()
    scheduler.process.kill()
    scheduler = start_scheduler(cluster, "--demand=on", "--lease-seconds=2")
    eventually(lambda: scheduler.metric("aliquot_scheduler_placeholders") == 1)
    time.sleep(1.5)
    assert list(placeholders(cluster).values()) == [before]

    about = {"kind": "Pod"} | {key: before["metadata"][key] for key in ("namespace", "name", "uid")}
    refusal = {"metadata": {"generateName": "e-"}, "involvedObject": about, "reason": "NotTriggerScaleUp"}
    cluster.request("POST", f"{NAMESPACE}/events", refusal)
    wait_until_asking(cluster, [1, 1])

    scheduler.child.stop()
    assert asking(cluster) == [1, 1]
    start_scheduler(cluster, "--demand=off")
    eventually(lambda: not placeholders(cluster) and reasons(cluster) == {"Unschedulable"})


def test_pods_whose_placeholder_is_refused_by_the_api_server_are_told_and_ask_by_themselves(cluster, start_scheduler):
    closed = {"metadata": {"name": "closed"}, "spec": {"hard": {"pods": "0"}}}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "no-pods"}})
    cluster.request("POST", "/api/v1/namespaces/no-pods/resourcequotas", closed)
    status = {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}
    cluster.request("PATCH", "/api/v1/namespaces/no-pods/resourcequotas/closed/status", status)
    start_scheduler(cluster, "--demand=on", "--demand-namespace=no-pods")
    cluster.create(*many(1, "p"))
    eventually(lambda: any(r == "NodeNotRequested" and "exceeded quota" in text for r, text in cluster.events("p-0")))
    eventually(lambda: reasons(cluster) == {"Unschedulable"})


def test_a_placeholder_goes_with_its_pod_although_the_autoscalers_answers_cannot_be_read(
    cluster, proxy, start_scheduler
):
    forbidden = proxy.inject(f"GET {NAMESPACE}/events", status=403, times=1000)
    cluster.create(*many(1, "p"))
    start_scheduler(proxy, "--demand=on")
    wait_until_asking(cluster, [1])
    eventually(forbidden.reached.is_set)
    cluster.delete_pod("p-0")
    eventually(lambda: not placeholders(cluster))

"""The scheduler beside an agent that leaves and comes back."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest

from aliquot.scheduler.binding.binder import CONCURRENT_BINDS
from tests.support.builders.objects import agent_says, node, pod
from tests.support.cluster import eventually
from tests.support.planning import run


def show(cluster, built):
    """Make the node as it is built."""
    fields = {"metadata": {"annotations": built["metadata"]["annotations"]}, "status": built["status"]}
    cluster.request("PATCH", f"/api/v1/nodes/{built['metadata']['name']}/status", fields)


def test_a_placement_that_is_not_yet_sent_is_taken_back(cluster, proxy, start_scheduler):
    ready, total = node("a", 16000, 16000), CONCURRENT_BINDS + 4
    sent = proxy.inject("/binding", hold=True, times=CONCURRENT_BINDS)
    cluster.create(ready, *(pod(f"p{at}", gpu=1, mem=100) for at in range(total)))
    start_scheduler(proxy)
    eventually(lambda: len(sent.bodies) == CONCURRENT_BINDS)
    show(cluster, agent_says(ready, accepting=False))
    cluster.create(pod("late", gpu=1, mem=100))
    assert cluster.condition("late")["reason"] == "GpuAgentNotReady"  # not Unschedulable, which adds a node
    sent.release.set()

    unsent = cluster.pods().keys() - {json.loads(body)["metadata"]["name"] for body in sent.bodies}
    for name in unsent:
        cluster.condition(name, "GpuAgentNotReady: has room on a")
    assert len(unsent) == 5
    assert unsent.isdisjoint(cluster.bound())
    why = json.loads(run("why", "late", "-o", "json", "--kubeconfig", cluster.kubeconfig).stdout)
    assert (why["state"], why["reason"]) == ("waiting", "GpuAgentNotReady")
    assert "agent-not-ready" in run("top", "--kubeconfig", cluster.kubeconfig).stdout

    show(cluster, ready)
    eventually(lambda: len(cluster.bound()) == total + 1)
    assert cluster.promised_mib().total() == 100 * (total + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="the agent is for Linux")
def test_an_upgrade_of_the_agent_fails_none_of_the_pods_that_arrive_meanwhile(rig, start_scheduler):
    cluster, done = rig.cluster, Event()

    def arrive():
        for at in count():
            if at == 60 or done.wait(0.3):
                return
            cluster.create(pod(f"p{at}", gpu=1, mem=100))

    def phases():
        return {each["status"]["phase"] for each in cluster.pods().values()}

    start_scheduler(cluster)
    rig.host.status_delay = 3
    with ThreadPoolExecutor(1) as threads:
        arriving = threads.submit(arrive)
        try:
            eventually(cluster.bound)
            rig.agent.process.terminate()
            # The kubelet still advertises its devices, as a real one does for seconds after it has left.
            eventually(lambda: rig.published().get("accepting") is False)
            eventually(lambda: "GpuAgentNotReady" in json.dumps(cluster.pods()) or rig.agent.process.poll() is not None)
            assert rig.agent.process.poll() is None
            assert rig.agent.process.wait(45) == 0
            cluster.create(pod("between", gpu=1, mem=100))
            cluster.condition("between", "GpuAgentNotReady")
            rig.start_agent()
        finally:
            done.set()
        arriving.result()
    eventually(lambda: "Pending" not in phases())
    assert phases() == {"Running"}

"""Remote servers and MIG resources on a real API server."""

import json

from aliquot.manifests.admission.lupine_client import with_remote_client
from tests.support.builders.objects import bare_node, pod
from tests.support.builders.remote import ENDPOINT, client, plugin_mig_node, server
from tests.support.cluster import eventually

FLEET = (bare_node("client"), server("s", 16000, 16000))


def test_two_pods_race_for_one_server_and_a_restart_does_not_give_it_away(cluster, start_scheduler):
    cluster.create(*FLEET)
    scheduler = start_scheduler(cluster)
    cluster.create(*(with_remote_client(client(name, mib=1000), "aliquot:1") for name in "pq"))
    ((winner, bound),) = eventually(cluster.bound).items()
    (loser,) = {"p", "q"} - {winner}
    assert (bound["spec"]["nodeName"], bound["metadata"]["annotations"][ENDPOINT]) == ("client", "192.0.2.1:14833")
    cluster.condition(loser, "ServerBusy")
    assert scheduler.metric('aliquot_remote_server_state{server="s",state="held"}') == 1
    assert scheduler.metric(f'aliquot_remote_server_holder_info{{namespace="default",pod="{winner}",server="s"}}') == 1

    scheduler.child.stop()
    cluster.create(client("late"))
    start_scheduler(cluster)
    cluster.condition("late", "ServerBusy")
    assert list(cluster.bound()) == [winner]
    cluster.delete_pod("late")
    cluster.delete_pod(winner)
    assert cluster.grants(loser) == {}

    cluster.request("DELETE", "/api/v1/nodes/s")
    ((_, message),) = eventually(lambda: [event for event in cluster.events(loser) if event[0] == "RemoteServerLost"])
    assert message.startswith("Its remote server, s, has left the cluster")


def test_when_a_bind_fails_the_next_pod_gets_the_server_at_once(cluster, proxy, start_scheduler):
    cluster.create(*FLEET, client("a-denied"), client("b-next"))
    denial = proxy.inject("pods/a-denied/binding", times=1000, status=403)
    start_scheduler(proxy)
    assert cluster.grants("b-next") == {}
    assert [line.split("/")[6] for line in proxy.requests if "/binding" in line] == ["a-denied", "b-next"]
    assert json.loads(denial.bodies[0])["metadata"]["annotations"][ENDPOINT] == "192.0.2.1:14833"


def test_nvidias_plugin_picks_the_instance_and_gives_none_by_memory(cluster, start_scheduler):
    small = {"nvidia.com/mig-1g.10gb": 1}
    cluster.create(
        plugin_mig_node("n", {"mig-1g.10gb": 1, "mig-3g.40gb": 1}), pod("a", **small), pod("by-memory", gpu=1, mem=1000)
    )
    start_scheduler(cluster)
    assert cluster.grants("a") == {"main": [{"uuid": None, "memory_mib": 10240, "cores": 0, "profile": "1g.10gb"}]}
    cluster.create(pod("b", **small), pod("c", **{"nvidia.com/mig-3g.40gb": 1}))
    cluster.condition("b", "free MIG instance")
    cluster.condition("by-memory", "GpuPlugin")
    assert cluster.grants("c")["main"][0]["profile"] == "3g.40gb"

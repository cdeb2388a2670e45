"""The failure rules: whatever happens to a Binding or to the scheduler, no card is overfilled and no room leaks."""

import json
import signal

import pytest

from aliquot.sandbox.children import free_ports
from aliquot.sandbox.control_plane import ControlPlane
from tests.support.builders.objects import granted, node, pod
from tests.support.cluster import LEASE, PODS, Cluster, eventually
from tests.support.planning import run

BOUND = 'aliquot_scheduler_binds_total{outcome="bound"}'
QUICK_LEASE = ("--lease-seconds", 3)


def test_a_scheduler_killed_part_way_fills_the_cluster_exactly(programs, tmp_path, start_scheduler):
    with ControlPlane(programs, tmp_path, controllers=False) as plane:
        cluster = Cluster(plane)
        cluster.create(*(node(f"n{at}", *[16000] * 8) for at in range(50)))
        cluster.create(*(pod(f"p{at}", gpu=1, percent=25) for at in range(1700)))
        first = start_scheduler(cluster, role=None)
        first.child.wait_until(lambda: first.child.log.read_text().count('"bound"') >= 300)
        first.process.kill()
        first.process.wait()
        assert 300 <= len(cluster.bound()) < 1600

        second = start_scheduler(cluster)
        eventually(lambda: second.metric('aliquot_scheduler_pending_pods{reason="GpuMemory"}') == 100, seconds=120)
        eventually(lambda: len(cluster.bound()) >= 1600)
        second.child.stop()
        assert len(cluster.bound()) == 1600
        assert list(cluster.promised_mib().values()) == [16000] * 400


@pytest.mark.parametrize("watch_lags", [False, True])
def test_a_pod_deleted_between_decision_and_bind_leaks_nothing(cluster, proxy, start_scheduler, watch_lags):
    binding = proxy.inject("/doomed/binding", hold=True)
    cluster.create(node("a", 16000), pod("doomed", gpu=1), pod("next", gpu=1))
    start_scheduler(proxy)
    assert binding.reached.wait(30)
    cluster.condition("next")
    if watch_lags:
        proxy.watches_flow.clear()
    cluster.delete_pod("doomed")
    binding.release.set()
    assert eventually(lambda: binding.replies) == [404]
    proxy.watches_flow.set()
    cluster.grants("next")


@pytest.mark.parametrize("watch_lags", [False, True])
def test_a_pod_recreated_under_its_name_gets_its_own_grant(cluster, proxy, start_scheduler, watch_lags):
    binding = proxy.inject("/twin/binding", hold=True)
    cluster.create(node("a", 16000), pod("twin", gpu=1))
    start_scheduler(proxy)
    assert binding.reached.wait(30)
    if watch_lags:
        proxy.watches_flow.clear()
    cluster.delete_pod("twin")
    cluster.create(pod("twin", gpu=1, mem=1000), pod("rest", gpu=1, mem=15000))
    binding.release.set()
    assert eventually(lambda: binding.replies) == [409]
    proxy.watches_flow.set()
    assert [cluster.grants(name)["main"][0]["memory_mib"] for name in ("twin", "rest")] == [1000, 15000]


def test_a_refused_binding_frees_the_room_at_once(cluster, proxy, start_scheduler):
    refusal = proxy.inject("/denied/binding", status=403, times=1000)
    cluster.create(node("a", 16000), pod("denied", gpu=1), pod("next", gpu=1))
    start_scheduler(proxy)
    cluster.grants("next")
    assert eventually(lambda: [text for _, text in cluster.events("denied") if "403 injected" in text])
    refusal.times = 0
    cluster.delete_pod("next")
    cluster.grants("denied")


def test_a_pod_whose_binding_keeps_failing_starves_nobody(cluster, proxy, start_scheduler):
    proxy.inject("/cursed/binding", status=500, times=1000)
    cluster.create(node("a", 16000), pod("cursed", gpu=1), pod("next", gpu=1))
    start_scheduler(proxy)
    cluster.grants("next")


def test_a_pod_whose_status_cannot_be_written_silences_nobody(cluster, proxy, start_scheduler):
    denial = proxy.inject("/mute/status", status=403, times=1000)
    cluster.create(node("a", 16000), pod("mute", gpu=2))
    start_scheduler(proxy)
    assert denial.reached.wait(30)
    cluster.create(pod("p", gpu=1))
    assert eventually(lambda: cluster.events("p"))[0][0] == "Scheduled"


def test_a_binding_whose_reply_is_lost_stays_counted(cluster, proxy, start_scheduler):
    cluster.create(node("a", 16000), pod("landed", gpu=1), pod("next", gpu=1))
    proxy.watches_flow.clear()
    proxy.inject("/landed/binding", status=504, forward=True)
    fence = proxy.inject(f"PATCH {PODS}/landed", times=2)
    scheduler = start_scheduler(proxy)
    assert eventually(lambda: len(fence.replies) == 2 and fence.replies) == [409, 409]
    proxy.watches_flow.set()
    cluster.create(pod("marker", gpu=9))
    cluster.condition("marker")
    assert list(cluster.bound()) == ["landed"]
    assert scheduler.metric('aliquot_scheduler_binds_total{outcome="unknown"}') == 1


def test_a_binding_in_doubt_is_fenced_before_its_room_is_reused(cluster, proxy, start_scheduler):
    lost = proxy.inject("/slow/binding", status=504)
    fence = proxy.inject(f"PATCH {PODS}/slow", hold=True)
    cluster.create(node("a", 16000), pod("slow", gpu=1))
    start_scheduler(proxy)
    assert fence.reached.wait(30)
    urgent = {"priorityClassName": "system-cluster-critical"}
    cluster.create(pod("urgent", gpu=1, spec=urgent))
    cluster.condition("urgent")
    fence.release.set()
    cluster.grants("urgent")
    late = cluster.request("POST", f"{PODS}/slow/binding", json.loads(lost.bodies[0]), allow=[409])
    assert (late["code"], list(cluster.bound())) == (409, ["urgent"])


@pytest.mark.parametrize("write", ["condition", "nomination"])
def test_no_binding_is_sent_for_a_version_that_a_write_of_ours_has_replaced(cluster, proxy, start_scheduler, write):
    cluster.create(node("a", 16000), granted("old", "a-0", 16000))
    if write == "nomination":  # it is promised the room of a pod that is leaving
        cluster.request("DELETE", f"{PODS}/old?gracePeriodSeconds=600")
    status = proxy.inject("/p/status", hold=True)
    cluster.create(pod("p", gpu=1))
    scheduler = start_scheduler(proxy)
    assert status.reached.wait(30)
    assert (b"nominatedNodeName" in status.bodies[0]) == (write == "nomination")
    # The scheduler hears of a new node, and not yet of its own write.
    proxy.stalled = "/pods?"
    status.release.set()
    eventually(lambda: status.replies and (write == "nomination" or cluster.events("p")))
    cluster.create(node("b", 16000))
    eventually(lambda: scheduler.scrape().one("aliquot_gpu_granted_containers", node="b") == 1)
    proxy.stalled = None
    cluster.grants("p")
    assert len([line for line in proxy.requests if "/binding" in line]) == 1


def test_a_write_of_ours_that_hangs_does_not_hold_up_the_binding(cluster, proxy, start_scheduler):
    status = proxy.inject("/p/status", hold=True)
    cluster.create(pod("p", gpu=1))
    start_scheduler(proxy)
    assert status.reached.wait(30)
    cluster.create(node("a", 16000))
    eventually(cluster.bound, seconds=20)  # the write would be given up after 30


def test_what_happens_while_a_watch_is_lost_is_found_by_a_new_list(cluster, proxy, start_scheduler):
    cluster.create(node("a", 16000), node("b", 16000), granted("old", "a-0", 16000), pod("wide", gpu=2))
    start_scheduler(proxy)
    cluster.condition("wide")
    proxy.watches_flow.clear()
    cluster.delete_pod("old")
    cluster.request("DELETE", "/api/v1/nodes/b")
    cluster.create(pod("new", gpu=1))
    expired = [proxy.inject(f"{kind}?watch=true", status=410) for kind in ("pods", "nodes")]
    proxy.cut_watches()
    assert all(fault.reached.wait(30) for fault in expired)
    proxy.watches_flow.set()
    cluster.grants("new")
    cluster.condition("wide")
    # The reason is Cpu for as long as the scheduler believes in node b.
    cluster.create(pod("elsewhere", cpu=1000, spec={"nodeSelector": {"kubernetes.io/hostname": "b"}}))
    cluster.condition("elsewhere", "NodeSelector")


def test_one_leads_and_sigterm_hands_over_cleanly(cluster, start_scheduler):
    leader = start_scheduler(cluster)
    standby = start_scheduler(cluster, role="standby")
    cluster.create(node("a", 16000), pod("first", gpu=1, mem=1))
    eventually(lambda: leader.metric(BOUND) == 1)
    assert (standby.metric(BOUND), standby.metric("aliquot_scheduler_leader")) == (0, 0)
    leader.process.terminate()
    assert leader.process.wait(20) == 0
    cluster.create(pod("second", gpu=1, mem=1))
    cluster.grants("second")
    assert [entry["contested"] for entry in standby.logs() if entry["message"] == "leading"] == [False]


def test_a_leader_with_a_binding_in_doubt_does_not_hand_over(cluster, proxy, start_scheduler):
    proxy.inject("/slow/binding", status=504)
    fence = proxy.inject(f"PATCH {PODS}/slow", status=500, times=1000)
    cluster.create(node("a", 16000), pod("slow", gpu=1))
    leader = start_scheduler(proxy, *QUICK_LEASE)
    standby = start_scheduler(cluster, *QUICK_LEASE, role="standby")
    assert fence.reached.wait(30)
    leader.process.terminate()
    assert leader.process.wait(20) == 0
    cluster.grants("slow")
    assert [entry["contested"] for entry in standby.logs() if entry["message"] == "leading"] == [True]


def test_a_binding_that_outlasts_the_next_leaders_wait_overfills_nothing(cluster, proxy, start_scheduler):
    late = proxy.inject("/slow/binding", hold=True)
    cluster.create(node("a", 16000), pod("slow", gpu=1))
    leader = start_scheduler(proxy)
    assert late.reached.wait(30)
    cluster.crash(leader)
    cluster.create(pod("urgent", gpu=1, spec={"priorityClassName": "system-cluster-critical"}))
    proxy.inject("/slow/status", status=500, times=1000)  # a condition would stop the Binding too, by chance
    proxy.inject(f"PATCH {PODS}/slow?", status=500)
    start_scheduler(proxy)
    cluster.grants("urgent")
    late.release.set()
    assert (eventually(lambda: late.replies), list(cluster.bound())) == ([409], ["urgent"])


def test_a_leader_paused_past_its_lease_writes_nothing_when_it_wakes(cluster, proxy, start_scheduler):
    cluster.create(node("a", 16000))
    sleeper = start_scheduler(proxy, *QUICK_LEASE)
    successor = start_scheduler(cluster, *QUICK_LEASE, role="standby")
    sleeper.process.send_signal(signal.SIGSTOP)
    cluster.create(pod("first", gpu=1), pod("second", gpu=1))
    cluster.grants("first")
    proxy.requests.clear()
    sleeper.process.send_signal(signal.SIGCONT)
    sleeper.wait_until("standby")
    assert not [line for line in proxy.requests if not line.startswith("GET") and "/leases/" not in line]
    assert [entry["contested"] for entry in successor.logs() if entry["message"] == "leading"] == [True]


def test_a_leader_that_cannot_renew_stops_and_later_resumes(cluster, proxy, start_scheduler):
    cluster.create(node("a", 16000))
    scheduler = start_scheduler(proxy, *QUICK_LEASE)
    outage = proxy.inject(LEASE, status=500, times=1000)
    eventually(lambda: scheduler.metric("aliquot_scheduler_leader") == 0)
    cluster.create(pod("p", gpu=1))
    tries = len(outage.bodies)
    eventually(lambda: len(outage.bodies) > tries + 1)
    assert not cluster.bound()
    outage.times = 0
    cluster.grants("p")


@pytest.mark.parametrize("arguments", [["scheduler"], ["plan", "--live"]])
@pytest.mark.parametrize(
    ("change", "flags", "status", "message"),
    [
        (
            lambda c: c["clusters"][0]["cluster"].update(server=f"https://127.0.0.1:{free_ports(1)[0]}"),
            [],
            1,
            "cannot reach",
        ),
        (lambda c: c["users"][0]["user"].update(token="wrong"), [], 1, "401"),
        (lambda c: c.pop("clusters"), [], 2, "cannot load credentials"),
        (lambda c: None, ["--context", "absent"], 2, "absent"),
    ],
)
def test_a_cluster_that_cannot_be_used(cluster, tmp_path, arguments, change, flags, status, message):
    config = json.loads(cluster.kubeconfig.read_text())
    change(config)
    (tmp_path / "config").write_text(json.dumps(config))
    done = run(*arguments, "--kubeconfig", tmp_path / "config", *flags)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr

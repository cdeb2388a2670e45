"""The short fault run. bench/faults.py is the long one."""

from tests.support.cluster import LEASE, eventually
from tests.support.fault_run.storm import Storm


def test_no_fault_overfills_a_card_or_strands_a_pod(programs, tmp_path):
    with Storm(programs, tmp_path, nodes=5, agents=1, jobs_per_second=3, lease_seconds=8) as storm:
        for fault in (storm.kill_leader, storm.kill_agent, storm.pause_leader, storm.restart_api_server):
            fault()
        storm.expire_watches()
        storm.wait_until(lambda: not storm.missing_kinds())
        settled = storm.settle()
        filled = storm.fill_every_place()
        assert (storm.failures(), filled["holding"]) == ([], storm.places)
        assert settled["counts"]["bound"] > 20
        assert any("too old resource version: 1 " in entry.get("error", "") for entry in storm.logs())


def test_a_busy_api_server_does_not_end_a_scheduler_that_is_starting(cluster, proxy, start_scheduler):
    faults = [proxy.inject(f"/{kind}?limit=1", status=status) for kind, status in (("nodes", 429), ("pods", 500))]
    start_scheduler(proxy)
    assert all(fault.reached.is_set() for fault in faults)


def test_a_leader_outlasts_a_few_failed_renewals(cluster, proxy, start_scheduler):
    scheduler = start_scheduler(proxy)
    failures = proxy.inject(f"PUT {LEASE}", status=500, times=4)
    renewal = proxy.inject(f"PUT {LEASE}")
    eventually(lambda: renewal.replies)
    assert len(failures.bodies) == 4
    assert "no longer leading" not in [entry["message"] for entry in scheduler.logs()]

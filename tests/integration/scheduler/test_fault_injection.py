"""The short fault run. bench/faults.py is the long one."""

from tests.support.builders.objects import granted, node, pod, with_meta
from tests.support.checker import GANG, GANG_SIZE, Books
from tests.support.cluster import LEASE, eventually
from tests.support.storm import CARDS_PER_NODE, Storm


def test_no_fault_overfills_a_card_or_strands_a_pod(programs, tmp_path):
    with Storm(programs, tmp_path, nodes=6, jobs_per_second=4, lease_seconds=4) as storm:
        for fault in (storm.kill_leader, storm.pause_leader, storm.restart_api_server, storm.expire_watches):
            storm.wait(1)
            fault()
        storm.wait(1)
        settled = storm.settle()
        filled = storm.fill_every_card()
        assert (filled["violations"], storm.crashes()) == ([], [])
        assert filled["running"] == 6 * CARDS_PER_NODE
        assert settled["bound"] > 20
        assert any("too old resource version: 1 " in entry.get("error", "") for entry in storm.logs())


def test_a_busy_api_server_does_not_end_a_scheduler_that_is_starting(cluster, proxy, start_scheduler):
    faults = [proxy.inject(f"/{kind}?limit=1", status=status) for kind, status in (("nodes", 429), ("pods", 500))]
    start_scheduler(proxy)
    assert all(fault.reached.is_set() for fault in faults)


def test_the_checker_sees_what_it_is_for():
    def report(*pods):
        books = Books([node("a", 16000)])
        books.see([with_meta(each, uid=each["metadata"]["name"]) for each in pods])
        return books.report()

    held, gang = granted("held", "a-0", 9000, gpu=1), {GANG: "g", GANG_SIZE: "2"}
    assert report(held, granted("more", "a-0", 7001, gpu=1))["violations"] == ["GPU-a-0 is overfilled: 16001 MiB, 0%"]
    assert report(pod("bare", on="a", gpu=1))["violations"] == ["bare was not granted what it asked for"]
    waiting = [pod(f"w{mib}", gpu=1, mem=mib, cores=0) for mib in (7000, 7001)]
    assert report(held, *waiting)["fit_but_wait"] == ["w7000"]
    halves = granted("g0", "a-0", 9000, gpu=1, annotations=gang), pod("g1", gpu=1, annotations=gang)
    assert report(*halves)["partly_bound"] == ["g"]


def test_a_leader_outlasts_a_few_failed_renewals(cluster, proxy, start_scheduler):
    scheduler = start_scheduler(proxy)
    failures = proxy.inject(f"PUT {LEASE}", status=500, times=4)
    renewal = proxy.inject(f"PUT {LEASE}")
    eventually(lambda: renewal.replies)
    assert len(failures.bodies) == 4
    assert "no longer leading" not in [entry["message"] for entry in scheduler.logs()]

import json

from aliquot.cluster.plan.repack import make_repack
from aliquot.model.policy import EngineOptions, Policy
from tests.support.builders.ceilings import ceilings, granted_ceiling
from tests.support.builders.objects import granted, labelled_node, node, owned_by, pod
from tests.support.builders.remote import divided, mig_node, server, using
from tests.support.builders.teams import queue, running
from tests.support.in_process import run
from tests.support.planning import NOW, Result, inputs_of


def repack(*objects, evictions=True, **options):
    result = Result(
        json.loads(
            json.dumps(
                make_repack(inputs_of(objects), NOW, EngineOptions(Policy.BINPACK, evictions), **options).as_json()
            )
        )
    )
    return result, result.json["repack"]


def changes(summary):
    return {(each["pod"].removeprefix("default/"), each["change"]): each["message"] for each in summary["different"]}


def test_scattered_slices_are_gathered():
    slices = [granted(f"{name}{at}", f"{name}-{at}", 4000) for name in "abc" for at in range(2)]
    result, summary = repack([node(name, 16000, 16000) for name in "abc"], slices, pod("web", cpu=1, on="c"))
    assert (summary["pods"], summary["different"], summary["freed_nodes"]) == (6, [], ["b", "c"])
    assert summary["cards"] == {"before": 6, "after": 2, "freed": 4}
    assert summary["nodes"] == {"before": 3, "after": 1, "freed": 2}
    assert {result.node(each["metadata"]["name"]) for each in slices} == {"a"}


def test_the_order_of_arrival_strands_nobody():
    picky = granted("z-picky", "a-0", 12000, spec={"nodeSelector": {"kubernetes.io/hostname": "a"}})
    small = [granted("s1", "a-0", 4000), granted("s2", "b-0", 4000), granted("s3", "b-1", 4000)]
    large = [granted("t1", "b-0", 12000), granted("t2", "b-1", 12000)]
    result, summary = repack(node("a", 16000), node("b", 16000, 16000), picky, small, large)
    assert (result.pending, summary["different"]) == ({}, [])


def test_a_pod_that_would_wait_frees_nothing():
    over = [running("one", "a-0", "ml"), running("two", "b-0", "ml")]
    result, summary = repack(node("a", 16000), node("b", 16000), queue("ml", limit=1), over)
    assert list(changes(summary)) == [("two", "waits")]
    assert changes(summary)["two", "waits"].startswith("QueueLimit: ml holds 1 of its limit of 1 card")
    assert (summary["cards"]["freed"], summary["freed_nodes"], list(result.pending)) == (0, [], ["two"])


def test_waiting_pods_are_planned_afterwards_and_not_counted():
    cluster = node("a", 16000, 16000), granted("x", "a-0", 4000), granted("y", "a-1", 4000)
    result, summary = repack(*cluster, pod("whole", gpu=1, spec={"priority": 9}), pod("late", gpu=1))
    assert (set(result.placed), set(result.pending)) == ({"x", "y", "whole"}, {"late"})
    assert (summary["cards"]["after"], summary["different"]) == (1, [])


def test_a_whole_card_stays_on_its_size_and_a_slice_may_change_model_if_told():
    nodes = node("big", 80000, 80000), node("small", 16000, 16000, model="Tesla T4")
    pods = pod("whole", gpu=1, on="big"), granted("x", "big-1", 60000), granted("y", "small-0", 8000)
    result, summary = repack(*nodes, *pods, any_model=True)
    assert result.grants("whole")[0][1] == 80000
    assert changes(summary) == {("y", "model"): "would run on A100 SXM4 80GB, not Tesla T4"}


def test_kais_fractions_come_under_a_limit_and_its_reservation_pods_go():
    def sharer(name, group):
        return pod(name, on="a", annotations={"gpu-fraction": "0.25"}, labels={"runai-gpu-group": group})

    def holder(group):
        return pod(group, gpu=1, on="a", namespace="kai-resource-reservation", labels={"runai-gpu-group": group})

    result, summary = repack(labelled_node("a", 2), sharer("x", "g1"), sharer("y", "g2"), holder("g1"), holder("g2"))
    assert (set(result.placed), summary["cards"]["freed"]) == ({"x", "y"}, 1)
    assert set(changes(summary)) == {("x", "limit"), ("y", "limit")}


def test_a_daemon_stays_and_keeps_its_card():
    daemon = owned_by(granted("daemon", "b-0", 1000), "DaemonSet", "watch")
    result, summary = repack(node("a", 16000), node("b", 16000), daemon, granted("x", "a-0", 4000))
    assert (list(result.placed), result.node("x"), summary["freed_nodes"]) == (["x"], "b", ["a"])


def test_servers_and_mig_count_as_physical_cards():
    instance = pod("reader", on="m", **{"nvidia.com/mig-1g.10gb": 2})
    nodes = server("s2", 16000, 16000), server("s1", 16000), mig_node("m", divided("m", 0, "1g.10gb", "1g.10gb"))
    result, summary = repack(*nodes, node("client"), using("far", "s2"), instance)
    assert (result.placed["far"]["remote_server"], summary["freed_nodes"]) == ("s1", ["s2"])
    assert summary["cards"] == {"before": 3, "after": 2, "freed": 1}


def test_the_table_begins_with_what_is_freed():
    sizes = {"a": 7000, "b": 6000, "c": 3000}
    objects = [item for name, mib in sizes.items() for item in (node(name, 16000), granted(name, f"{name}-0", mib))]
    done = run("plan", "--repack", "-", input=json.dumps(objects))
    assert "would free 2 cards (3 in use, then 1) and 2 nodes" in done.stdout.splitlines()[0]
    assert done.stdout.splitlines()[1] == "Compaction would move 0 pods and empty 0 nodes"
    assert "default/a has no controller" in done.stdout


def test_pods_stay_on_their_model_and_each_model_has_its_figures():
    nodes = node("h", 80000, model="NVIDIA H100"), *(node(name, 48000, model="NVIDIA L40S") for name in ("l1", "l2"))
    pods = [running(name, f"{name}-0", mib=8000, owned=True) for name in ("h", "l1", "l2")]
    result, summary = repack(*nodes, pods)
    assert (result.node("h"), result.node("l2"), summary["different"]) == ("h", "l1", [])
    figures = {
        each["model"]: (each["cards"]["freed"], each["nodes"]["freed"], each["compacted_nodes"]["freed"])
        for each in summary["models"]
    }
    assert figures == {"H100": (0, 0, 0), "L40S": (1, 1, 1)}
    assert summary["compaction"]["moves"] == [{"pod": "default/l1", "from": "l1", "to": "l2"}]
    assert repack(*nodes, pods, any_model=True)[1]["cards"]["freed"] == 2
    assert repack(*nodes, pods, evictions=False)[1]["compaction"]["freed_nodes"] == []


def test_time_sliced_pods_that_would_wait_count_no_more_cards_than_there_are():
    shared = labelled_node("a", 4, devices=16)
    shared["metadata"]["labels"] |= {"nvidia.com/gpu.replicas": "4", "nvidia.com/gpu.sharing-strategy": "time-slicing"}
    pods = [pod(f"r-{at}", gpu=1, on="a", spec={"schedulerName": "default-scheduler"}) for at in range(10)]
    result, summary = repack(shared, pods, pod("new", gpu=1))
    assert "new" in result.pending
    assert [each["change"] for each in summary["different"]].count("waits") == 6
    assert summary["cards"] == summary["models"][0]["cards"] == {"before": 4, "after": 4, "freed": 0}


def test_a_pod_keeps_its_ceiling_unless_its_queue_no_longer_allows_one():
    queues = queue("ml"), queue("strict", allowCeilings=False)
    pods = [granted_ceiling(running(name, "a-0", name, mib=4000), 9000) for name in ("ml", "strict")]
    result, summary = repack(node("a", 16000), *queues, pods)
    assert ceilings(result, "ml") == [9000]
    assert changes(summary) == {("strict", "ceiling"): "would have no ceiling, and has a ceiling of 9000 MiB"}

"""MIG instances that were made in advance."""

import json

import pytest

from aliquot.manifests.dialects import native
from tests.support.builders.objects import GRANTS, container, hami_node, node, pod
from tests.support.builders.remote import divided, mig_node, plugin_mig_node
from tests.support.builders.teams import STARTED, asking, many, queue
from tests.support.planning import plan

MIXED = mig_node("m", divided("m", 0, "3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"))
ONLY_MIG = {"nvidia.com/vgpu-mode": "mig"}


def profile(name, count=1):
    return {f"nvidia.com/mig-{name}": count}


def wants(name, kind, count=1, in_queue="q", **rest):
    return pod(name, labels={"aliquot.io/queue": in_queue}, **profile(kind, count), **rest)


def profiles(result, name, of="main"):
    return [grant.get("profile") for grant in result.placed[name]["containers"][of]]


def test_a_profile_gets_an_instance_of_its_own_and_costs_its_share():
    result = plan(MIXED, queue("q"), *(wants(f"p{at}", "1g.10gb") for at in range(3)), wants("absent", "7g.80gb"))
    assert result.placed["p0"]["containers"] == {
        "main": [{"uuid": "MIG-m-0-2", "memory_mib": 10000, "cores": 0, "profile": "1g.10gb"}]
    }
    assert result.grants("p1") == [("MIG-m-0-3", 10000, 0)]
    assert result.why("p2") == "GpuMemory: needs 1 free MIG instance of the profile 1g.10gb; the best node, m, has 0"
    assert result.why("absent") == "GpuProfile: needs 1 MIG instance of the profile 7g.80gb; the best node, m, has 0"
    figures = {"fair_share": 0.375, "allocated": 0.25, "requested": 1.375}  # `absent` could never run
    assert result.queues["q"] == {"quota": 0, "limit": None, **figures}


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ({"mem": 4000, "cores": 100}, "1g.10gb"),
        ({"mem": 10001}, "2g.20gb"),
        ({"mem": 40000}, "3g.40gb"),
        ({"mem": 40001}, None),
        ({"percent": 25}, "2g.20gb"),
        ({"gpu": 1}, None),
    ],
)
@pytest.mark.parametrize("policy", ["binpack", "spread", None])
def test_an_amount_gets_the_smallest_instance_that_fits(asked, given, policy):
    annotations = {"hami.io/node-scheduler-policy": policy, "hami.io/gpu-scheduler-policy": policy} if policy else {}
    roomy = mig_node("a", divided("a", 0, "3g.40gb"))
    result = plan(roomy, MIXED, pod("p", annotations=annotations, **asked))
    assert (profiles(result, "p") if result.placed else None) == (given and [given])


def test_an_instance_is_never_shared_and_is_charged_whole():
    result = plan(MIXED, queue("q"), many(5, "p", "q", mem=1000))
    assert [profiles(result, name) for name in result.placed] == [["1g.10gb"], ["1g.10gb"], ["2g.20gb"], ["3g.40gb"]]
    assert (result.queues["q"]["allocated"], list(result.pending)) == (1, ["p-4"])


@pytest.mark.parametrize(
    ("mode", "card"), [("mig", "MIG-m-0-2"), ("hami-core", "GPU-s-0"), (None, "GPU-s-0"), ("hami-core,mig", "GPU-s-0")]
)
def test_the_mode_is_honoured(mode, card):
    result = plan(
        MIXED, node("s", 16000), pod("p", mem=4000, annotations={"nvidia.com/vgpu-mode": mode} if mode else {})
    )
    assert result.grants("p")[0][0] == card
    assert bool(plan(MIXED, pod("p", mem=4000, annotations={"nvidia.com/vgpu-mode": mode or ""})).placed) == (
        mode != "hami-core"
    )


def test_a_whole_card_may_be_the_largest_instance():
    assert profiles(plan(mig_node("m", divided("m", 0, "7g.80gb")), pod("p", gpu=1, annotations=ONLY_MIG)), "p") == [
        "7g.80gb"
    ]


def test_containers_ask_each_in_their_own_way():
    host = mig_node("m", 16000, divided("m", 1, "3g.40gb", "1g.10gb"))
    containers = [container("a", **profile("3g.40gb")), container("b", gpu=1), container("c", mem=9000)]
    p = pod("p", *containers, init=[container("load", **profile("3g.40gb"))], labels={"aliquot.io/queue": "q"})
    result = plan(host, queue("q", limit=2), p)
    assert [profiles(result, "p", name) for name in ("load", "a", "b", "c")] == [
        ["3g.40gb"],
        ["3g.40gb"],
        [None],
        ["1g.10gb"],
    ]
    assert result.queues["q"]["allocated"] == 1.625


@pytest.mark.parametrize("limits", [profile("1g.10gb") | profile("2g.20gb"), profile("1g.10gb") | {"gpu": 1}])
def test_one_container_may_not_mix_kinds(limits):
    assert plan(MIXED, pod("p", **limits)).why("p").startswith("InvalidRequest: container main asks for ")


def test_a_fault_on_the_parent_withdraws_all_its_instances():
    host = mig_node("m", divided("m", 0, "1g.10gb", "1g.10gb", healthy=False), divided("m", 1, "1g.10gb"))
    result = plan(host, queue("q"), wants("p", "1g.10gb"), [wants(f"r{at}", "1g.10gb") for at in range(20)])
    assert (result.grants("p")[0][0], len(result.placed), result.queues["q"]["fair_share"]) == ("MIG-m-1-0", 1, 1)


def test_the_parents_uuid_names_its_instances():
    host = mig_node("m", divided("m", 0, "1g.10gb"), divided("m", 1, "1g.10gb"))
    assert (
        plan(host, pod("p", mem=1, annotations={"nvidia.com/nouse-gpuuuid": "GPU-m-0"})).grants("p")[0][0]
        == "MIG-m-1-0"
    )


def test_an_instance_is_reclaimed():
    def holder(name, at):
        grant = {"uuid": f"MIG-m-0-{at}", "memory_mib": 40000, "cores": 0, "profile": "3g.40gb"}
        record = {GRANTS: json.dumps({"version": 1, "containers": {"main": [grant]}})}
        return asking(name, "a", mem=100, on="m", annotations=record) | {"status": {"startTime": STARTED}}

    cluster = [mig_node("m", divided("m", 0, "3g.40gb", "3g.40gb")), queue("a", 0.5), queue("b", 0.5)]
    result = plan(cluster, holder("a-0", 0), holder("a-1", 1), wants("p", "3g.40gb", in_queue="b"))
    assert (result.evicted, result.grants("p")[0][0]) == ({"a-1": "reclaim"}, "MIG-m-0-1")


@pytest.mark.parametrize(
    ("labels", "each"),
    [
        ({"gpu.count": 2, "gpu.memory": 80000, "mig-1g.10gb.memory": 9600}, 0.12),
        ({}, 0.125),
        ({"gpu.product": "unheard-of"}, 0.142857),
    ],
)
def test_the_resources_of_nvidias_plugin_are_counted(labels, each):
    host = plugin_mig_node("n", {"gpu": 1, "mig-1g.10gb": 3, "mig-3g.40gb": 1}, **labels)
    running = [wants("old", "1g.10gb", on="n"), pod("whole", gpu=1, on="n")]
    result = plan(
        host,
        queue("q"),
        running,
        *(wants(f"p{at}", "1g.10gb") for at in range(3)),
        pod("large", **profile("3g.40gb")),
        pod("no-card", gpu=1),
    )
    assert (set(result.placed), result.queues["q"]["allocated"]) == ({"p0", "p1", "large"}, pytest.approx(3 * each))


def test_under_the_single_strategy_each_gpu_costs_an_instances_share():
    host = plugin_mig_node(
        "n", {"gpu": 7}, **{"gpu.product": "A100-SXM4-40GB-MIG-1g.5gb", "gpu.memory": 5120, "gpu.count": 7}
    )
    result = plan(host, queue("q", limit=0.5), many(5, "p", "q"))
    assert (len(result.placed), result.queues["q"]["allocated"]) == (4, 0.5)


def test_a_card_that_hami_divides_on_demand_takes_no_pod():
    assert (
        plan(hami_node("h", mode="mig"), pod("p", mem=1000))
        .why("p")
        .startswith("GpuMode: needs 1 card not divided by MIG")
    )


def test_the_annotation_is_written_as_it_is_read():
    text = mig_node("m", 16000, divided("m", 1, "3g.40gb", "1g.10gb"), divided("m", 2))["metadata"]["annotations"][
        native.CARDS
    ]
    assert json.loads(native.write_cards(native.read_cards(text))) == json.loads(text)


def test_a_divided_card_is_not_counted_beside_its_instances():
    assert plan(MIXED, pod("p", gpu=9)).why("p").endswith("the largest node, m, has 4")

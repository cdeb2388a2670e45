"""What claims cost, and how they stand beside the other ways of asking."""

import pytest

from tests.support.builders.claims import (
    GPU,
    NIC,
    allocated,
    claim,
    claiming,
    consuming,
    counter_set,
    device,
    device_class,
    dra_node,
    either,
    exactly,
    gpu,
    gpu_class,
    holding,
    mig,
    resource_slice,
    started,
    wanting,
)
from tests.support.builders.objects import MARKED, bare_node, container, granted, labelled_node, node, pod, with_meta
from tests.support.builders.teams import asking, many, queue
from tests.support.planning import plan

CLASSES = [gpu_class(), gpu_class("mig"), device_class(NIC)]
LARGE = f"device.capacity['{GPU}'].memory.compareTo(quantity('40Gi')) >= 0"
PART = {"card": exactly(of="mig.nvidia.com")}


def test_one_limit_counts_claims_and_resources():
    cluster = [*CLASSES, *dra_node("d", 2), node("p", 16000, 16000), queue("q", 4, limit=3)]
    result = plan(cluster, wanting("claim-0", "q"), wanting("claim-1", "q"), many(2, "plain", "q"))
    assert {name: result.node(name) for name in result.placed} == {"claim-0": "d", "claim-1": "d", "plain-0": "p"}
    assert result.why("plain-1") == "QueueLimit: q holds 3 of its limit of 3 cards; this pod needs 1"
    assert (result.queues["q"]["allocated"], result.queues["q"]["requested"]) == (3, 4)


def test_a_claim_is_charged_what_it_was_given():
    request = either(large=exactly(LARGE), small=exactly(count=2))
    assert plan(CLASSES, dra_node("d", 2), queue("q"), wanting("p", "q", card=request)).queues["q"]["allocated"] == 2
    everything = wanting("p", "q", card=exactly(allocationMode="All"))
    assert plan(CLASSES, dra_node("d", 3), queue("q"), everything).queues["q"]["allocated"] == 3


@pytest.mark.parametrize(("sizes", "price"), [(["16Gi"] * 2, 2), (["16Gi", "16Gi", "80Gi"], 1)])
def test_a_waiting_claim_is_priced_by_its_first_alternative_that_could_be_met(sizes, price):
    busy = holding("old", "d", *(f"gpu-{at}" for at in range(len(sizes))))
    waiting = wanting("p", "q", card=either(large=exactly(LARGE), small=exactly(count=2)))
    figures = plan(CLASSES, dra_node("d", *sizes), queue("q"), busy, waiting).queues["q"]
    assert (figures["allocated"], figures["requested"]) == (0, price)


def test_a_limit_steers_a_claim_to_what_it_can_afford():
    request = either(two=exactly(count=2), one=exactly())
    result = plan(CLASSES, dra_node("d", 4), queue("q", limit=1), wanting("p", "q", card=request))
    assert result.devices("p") == ["card/one:gpu-0"]
    everything = wanting("p", "q", card=exactly(allocationMode="All"))
    assert plan(CLASSES, dra_node("d", 4), queue("q", limit=3), everything).why("p").startswith("QueueLimit")


def test_a_limit_on_a_model_holds_for_claims():
    cards = resource_slice("d", gpu("d", 0, productName="H100"), gpu("d", 1, "80Gi"))
    pods = [*wanting("p", "q"), *wanting("r", "q")]
    result = plan(CLASSES, bare_node("d"), cards, queue("q", models={"H100": {"limit": 0}}), pods)
    assert result.devices("p") == ["card:gpu-1"]
    assert result.why("r").startswith("QueueModelLimit")


def test_work_that_cannot_be_preempted_stays_within_quota():
    non_preemptible = {"priority": 100}
    result = plan(
        CLASSES,
        dra_node("d", 2),
        queue("q", 1),
        wanting("p", "q", terms=non_preemptible),
        wanting("r", "q", terms=non_preemptible),
    )
    assert result.why("r").startswith("QueueQuota")


@pytest.mark.parametrize("running", [True, False])
def test_a_shared_claim_is_charged_once(running):
    first = holding("both", "d", "gpu-0", queue="q") if running else wanting("both", "q")
    others = [claiming("second", "both", queue="q"), pod("no-gpu", cpu=1, labels={"aliquot.io/queue": "q"})]
    result = plan(CLASSES, dra_node("d", 1), dra_node("e", 1), queue("q", 1, limit=1), first, others)
    assert not result.pending
    assert (result.node("second"), result.devices("second")) == ("d", ["card:gpu-0"])
    assert (result.queues["q"]["allocated"], result.queues["q"]["requested"]) == (1, 1)


def test_a_claim_that_many_wait_for_is_demanded_once():
    waiting = [claiming(f"p{at}", "c", queue="q") for at in range(5)]
    result = plan(CLASSES, dra_node("d", 1), queue("q"), holding("old", "d", "gpu-0"), claim("c"), waiting)
    assert result.queues["q"]["requested"] == 1


def test_no_sharer_slips_past_a_limit_because_another_is_priced():
    waiting = [claiming(f"p{at}", "c", queue="q") for at in range(2)]
    result = plan(CLASSES, dra_node("d", 2), queue("q", limit=1), claim("c", card=exactly(count=2)), waiting)
    assert [entry["reason"] for entry in result.pending.values()] == ["QueueLimit"] * 2


def test_a_claim_shared_by_two_queues_is_charged_to_one():
    shared = [*holding("c", "d", "gpu-0", queue="a"), claiming("guest", "c", queue="b")]
    result = plan(CLASSES, dra_node("d", 1), queue("a"), queue("b", limit=0), shared)
    assert (list(result.placed), result.queues["a"]["allocated"], result.queues["b"]["allocated"]) == (["guest"], 1, 0)


def test_an_allocated_claim_with_no_pod_holds_its_card_and_is_charged_to_its_label():
    idle = with_meta(allocated(claim("idle"), "d", "gpu-0"), labels={"kai.scheduler/queue": "q"})
    result = plan(CLASSES, dra_node("d", 1), queue("q"), idle, wanting("p"))
    assert (list(result.pending), result.queues["q"]["allocated"]) == (["p"], 1)


@pytest.mark.parametrize(
    ("devices", "spec"),
    [
        (
            [
                mig("d", 0, "x", "10Gi", consuming("c", memory="10Gi")),
                gpu("d", 0, "80Gi", consuming("c", memory="80Gi")),
            ],
            {"sharedCounters": [counter_set("c", memory="80Gi")]},
        ),
        ([mig("d", 0, "x", "5Gi", productName="X"), gpu("d", 0, "40Gi", productName="X")], {}),
        ([mig("d", 0, "x", "10Gi"), mig("d", 0, "y", "20Gi")], {}),
        ([mig("d", 0, "x", "5Gi", productName="X"), mig("d", 0, "y", "35Gi", productName="X")], {}),
    ],
    ids=["counters", "listed parent", "model name", "siblings"],
)
def test_a_partition_costs_its_share_and_its_card_is_supply_once(devices, spec):
    cluster = [*CLASSES, bare_node("d"), resource_slice("d", *devices, **spec), queue("q")]
    assert plan(cluster, wanting("p", "q", **PART)).queues["q"]["allocated"] == 0.125
    assert plan(cluster, *(wanting(f"p{at}", "q", **PART) for at in range(24))).queues["q"]["fair_share"] == 1


def test_a_share_of_a_shareable_gpu_costs_that_share():
    cards = resource_slice("d", gpu("d", 0, fields={"allowMultipleAllocations": True}))
    quarter = wanting("p", "q", card=exactly(capacity={"requests": {"memory": "4Gi"}}))
    assert plan(CLASSES, bare_node("d"), cards, queue("q"), quarter).queues["q"]["allocated"] == 0.25


@pytest.mark.parametrize(
    ("driver", "configured", "cost"),
    [
        (NIC, None, 0),
        ("gpu-link.example.com", None, 0),
        ("gpu.amd.com", None, 1),
        ("gpu.intel.com", None, 1),
        (NIC, (NIC,), 1),
        (GPU, (NIC,), 0),
    ],
)
def test_the_driver_decides_what_is_a_gpu_whatever_the_class_is_called(driver, configured, cost):
    cluster = [bare_node("d"), resource_slice("d", device("x"), driver=driver), device_class("gpu", "true"), queue("q")]
    result = plan(
        cluster, wanting("p", "q", x=exactly(of="gpu")), **({"gpu_drivers": configured} if configured else {})
    )
    assert (list(result.placed), result.queues["q"]["allocated"]) == (["p"], cost)


def test_admin_access_costs_nothing():
    result = plan(CLASSES, dra_node("d", 1), queue("q", limit=0), wanting("p", "q", card=exactly(adminAccess=True)))
    assert (list(result.placed), result.queues["q"]["allocated"]) == (["p"], 0)


def test_supply_is_every_healthy_card_once():
    lost = {"taints": [{"key": "gpu.nvidia.com/gpu-lost", "effect": "NoSchedule"}]}
    cluster = [
        *(node("both", 16384, 16384), dra_node("both", 2)[1]),
        *(labelled_node("plugin", 2), dra_node("plugin", 2)[1]),
        *(bare_node("d"), resource_slice("d", gpu("d", 0), gpu("d", 1, fields=lost), generation=2)),
        resource_slice("d", gpu("d", 5), gpu("d", 6), name="old"),
        resource_slice(None, gpu("shelf", 0), pool="shelf", allNodes=True),
    ]
    assert plan(CLASSES, cluster, queue("q"), many(20, "p", "q")).queues["q"]["fair_share"] == 6


BOTH_WAYS = [*CLASSES, node("d", 16384, 16384), dra_node("d", 2)[1]]


def test_a_card_with_a_slice_takes_no_claim():
    result = plan(BOTH_WAYS, granted("slice", "d-0", 1000), wanting("p"), wanting("q"))
    assert (result.devices("p"), list(result.pending)) == (["card:gpu-1"], ["q"])


def test_a_card_with_a_claim_takes_no_slice():
    result = plan(BOTH_WAYS, holding("old", "d", "gpu-0"), pod("p", mem=10000), pod("q", mem=10000))
    assert (result.cards("p"), list(result.pending)) == (["d-1"], ["q"])


def test_a_pod_may_ask_both_ways_and_gets_two_cards():
    result = plan(BOTH_WAYS, queue("q"), claim("p"), claiming("p", queue="q", mem=8192))
    assert (result.devices("p"), result.cards("p"), result.queues["q"]["allocated"]) == (["card:gpu-0"], ["d-1"], 1.5)


def test_a_claim_takes_none_of_the_nodes_own_count():
    cluster = [*CLASSES, node("d", 16384, 16384, room={"nvidia.com/gpu": 1}), dra_node("d", 2)[1]]
    assert plan(cluster, holding("old", "d", "gpu-0"), pod("p", gpu=1)).cards("p") == ["d-1"]


DECLARING = gpu_class(extendedResourceName="nvidia.com/gpu")
LABELS = {"nvidia.com/gpu.count": "4", "nvidia.com/gpu.memory": "16384"}


def test_a_plain_request_on_a_dra_node_becomes_a_claim():
    two = pod("p", container("proxy"), container("train", gpu=2), labels={"aliquot.io/queue": "q"})
    result = plan(
        DECLARING,
        dra_node("d", 4, labels=LABELS),
        queue("q"),
        holding("old", "d", "gpu-0"),
        two,
        wanting("r"),
        wanting("s"),
    )
    assert result.devices("p") == ["container-1-request-0:gpu-1", "container-1-request-0:gpu-2"]
    charged = {"aliquot.io/charged": '{"version":1,"queue":"q"}'}
    assert (result.placed["p"]["annotations"], result.queues["q"]["allocated"]) == (MARKED | charged, 2)
    assert (result.devices("r"), list(result.pending)) == (["card:gpu-3"], ["s"])


def test_otherwise_it_gets_the_reason():
    why = plan(gpu_class(), dra_node("d", 4, labels=LABELS), pod("p", gpu=1)).why("p")
    assert why.startswith("GpuOnlyByClaim: needs 1 card; d is served only by a DRA driver, and no DeviceClass has ext")
    assert "served only by a DRA driver" in plan(DECLARING, dra_node("d", 4), pod("p", mem=1000)).why("p")


def test_a_pod_that_runs_by_such_a_claim_is_counted_once():
    mappings = [{"containerName": "main", "resourceName": "nvidia.com/gpu", "requestName": "card"}]
    old = started(asking("old", "q", on="d"))
    old["status"]["extendedResourceClaimStatus"] = {"resourceClaimName": "made", "requestMappings": mappings}
    made = with_meta(
        allocated(claim("made"), "d", "gpu-1", to=["old"]),
        annotations={"resource.kubernetes.io/extended-resource-claim": "true"},
    )
    result = plan(DECLARING, dra_node("d", 2), queue("q"), old, made, asking("p"))
    assert (result.devices("p"), result.queues["q"]["allocated"]) == (["container-0-request-0:gpu-0"], 1)


@pytest.mark.parametrize("listed", [True, False])
def test_a_partition_costs_no_more_while_its_pool_is_incomplete_or_gone(listed):
    part = resource_slice("d", mig("d", 0, "1g10gb-0", "10Gi", consuming("yet-to-come", memory="10Gi")), count=2)
    result = plan(
        CLASSES, bare_node("d"), [part] * listed, queue("q"), holding("p", "d", "gpu-0-mig-1g10gb-0", queue="q")
    )
    assert result.queues["q"]["allocated"] == 0.125

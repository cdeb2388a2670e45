"""Which devices a claim is given."""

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
    label_in,
    mig,
    resource_slice,
    selectors,
    started,
    template,
    wanting,
)
from tests.support.builders.objects import MARKED, bare_node, pod, with_meta, workload
from tests.support.planning import plan

CLASSES = [gpu_class(), gpu_class("mig"), device_class(NIC)]
LARGE = f"device.capacity['{GPU}'].memory.compareTo(quantity('40Gi')) >= 0"
ROOT = "resource.kubernetes.io/pcieRoot"


def test_a_claim_gets_a_device_that_its_selector_accepts():
    result = plan(CLASSES, dra_node("a", 2), dra_node("b", "16Gi", "80Gi"), wanting("p", card=exactly(LARGE)))
    assert result.placed["p"]["claims"] == {
        "default/p": [{"request": "card", "driver": GPU, "pool": "b", "device": "gpu-1"}]
    }
    assert (result.node("p"), result.placed["p"]["containers"], result.placed["p"]["annotations"]) == ("b", {}, MARKED)


def test_a_claim_that_takes_any_card_leaves_the_large_one():
    result = plan(CLASSES, dra_node("a", "80Gi", "16Gi"), wanting("any"), wanting("large", card=exactly(LARGE)))
    assert (result.devices("any"), result.devices("large")) == (["card:gpu-1"], ["card:gpu-0"])


def test_claims_are_packed_onto_the_fullest_node():
    result = plan(CLASSES, dra_node("a", 4), dra_node("b", 4), holding("old", "b", "gpu-0"), wanting("p"))
    assert result.node("p") == "b"


def test_all_of_a_pods_claims_are_solved_together():
    cards = resource_slice("a", gpu("a", 0, fast=True), gpu("a", 1, fast=False))
    fast = claim("fast", card=exactly(f"device.attributes['{GPU}'].fast"))
    result = plan(CLASSES, bare_node("a"), cards, claim("any"), fast, claiming("p", "any", "fast"))
    assert result.devices("p") == ["card:gpu-1", "card:gpu-0"]


def test_a_pod_gets_all_its_claims_or_none():
    result = plan(CLASSES, dra_node("a", 1), claim("x"), claim("y"), claiming("both", "x", "y"), wanting("one"))
    assert list(result.placed) == ["one"]
    alone = plan(CLASSES, dra_node("a", 1), claim("x"), claim("y"), claiming("both", "x", "y"))
    assert alone.why("both") == (
        "DeviceTogether: each request of its claims x, y can be met alone on a, "
        "but no set of free devices meets them all"
    )


@pytest.mark.parametrize(
    ("sizes", "given"),
    [(["16Gi", "16Gi"], ["card/small:gpu-0", "card/small:gpu-1"]), (["16Gi", "16Gi", "80Gi"], ["card/large:gpu-2"])],
)
def test_the_first_alternative_that_can_be_met_wins(sizes, given):
    request = either(large=exactly(LARGE), small=exactly(count=2))
    assert plan(CLASSES, dra_node("a", *sizes), wanting("p", card=request)).devices("p") == given


def test_an_earlier_alternative_on_an_emptier_node_beats_packing():
    request = either(large=exactly(LARGE), small=exactly())
    result = plan(CLASSES, dra_node("a", 1), dra_node("b", "80Gi", "80Gi"), wanting("p", card=request))
    assert result.node("p") == "b"


def test_an_alternative_gives_way_to_a_later_request():
    requests = {"first": either(large=exactly(LARGE), small=exactly()), "second": exactly(LARGE)}
    result = plan(CLASSES, dra_node("a", "80Gi", "16Gi"), wanting("p", **requests))
    assert result.devices("p") == ["first/small:gpu-1", "second:gpu-0"]


def test_all_takes_every_match_and_needs_them_all_free():
    everything = wanting("p", card=exactly(allocationMode="All"))
    busy = [*dra_node("a", 2), *holding("old", "a", "gpu-0"), bare_node("empty")]
    assert plan(CLASSES, busy, dra_node("b", 3), everything).devices("p") == [f"card:gpu-{n}" for n in range(3)]
    assert plan(CLASSES, busy, everything).why("p") == (
        f"DeviceBusy: its claim p needs all devices of the class {GPU} for card; the best node, a, has 2, of which 1 "
        "free (ruled out: 1 node with too few such devices)"
    )


def namespace(**labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": labels}}


def test_admin_access_takes_devices_in_use_and_occupies_none():
    cluster = [*CLASSES, *dra_node("a", 2), *holding("old", "a", "gpu-0")]
    pods = [*wanting("monitor", card=exactly(allocationMode="All", adminAccess=True)), *wanting("work")]
    result = plan(cluster, namespace(**{"resource.kubernetes.io/admin-access": "true"}), pods)
    assert (result.devices("monitor"), result.devices("work")) == (["card:gpu-0", "card:gpu-1"], ["card:gpu-1"])
    assert "lacks the label resource.kubernetes.io/admin-access" in plan(cluster, namespace(), pods).why("monitor")


def test_a_match_constraint_pairs_devices_of_two_drivers():
    cards = resource_slice("a", gpu("a", 0, **{ROOT: "pci0"}), gpu("a", 1, **{ROOT: "pci1"}), gpu("a", 2))
    ports = resource_slice("a", device("eth-1", **{ROOT: "pci1"}), device("eth-2", **{ROOT: "pci2"}), driver=NIC)
    terms = {"constraints": [{"matchAttribute": ROOT}], "card": exactly(), "port": exactly(of=NIC)}
    result = plan(CLASSES, bare_node("a"), cards, ports, wanting("p", **terms), wanting("q", **terms))
    assert result.devices("p") == ["card:gpu-1", "port:eth-1"]
    assert result.why("q").endswith(f"but no set of free devices meets them all with one {ROOT}")


@pytest.mark.parametrize(
    ("kind", "values", "given"),
    [
        ("matchAttribute", [1, "1", True, 1], [0, 3]),
        ("distinctAttribute", [0, 0, 0, 1], [0, 3]),
        ("distinctAttribute", [0, 0, 0, 0], None),
    ],
)
def test_constraints_compare_type_and_value(kind, values, given):
    cards = resource_slice("a", *(gpu("a", at, numa=value) for at, value in enumerate(values)))
    result = plan(
        CLASSES, bare_node("a"), cards, wanting("p", constraints=[{kind: f"{GPU}/numa"}], card=exactly(count=2))
    )
    assert (result.devices("p") if result.placed else None) == (given and [f"card:gpu-{at}" for at in given])


@pytest.mark.parametrize(("covers", "given"), [("pair", "pair/one:gpu-0"), ("pair/one", "pair/two:gpu-0")])
def test_a_constraint_covers_the_requests_that_it_names(covers, given):
    cards = resource_slice("a", gpu("a", 0, numa=0), gpu("a", 1, numa=1))
    constraint = {"requests": [covers], "matchAttribute": f"{GPU}/numa"}
    request = either(two=exactly(count=2), one=exactly())
    assert (
        plan(CLASSES, bare_node("a"), cards, wanting("p", constraints=[constraint], pair=request)).devices("p")[0]
        == given
    )


@pytest.mark.parametrize(
    ("effect", "toleration", "fits"),
    [
        ("NoSchedule", None, False),
        ("NoExecute", {"key": "worn", "value": "no"}, False),
        ("NoExecute", {"operator": "Exists", "effect": "NoSchedule"}, False),
        ("NoExecute", {"key": "worn", "value": "yes"}, True),
        ("NoSchedule", {"operator": "Exists"}, True),
        ("None", None, True),
    ],
)
def test_a_taint_blocks_unless_it_is_tolerated(effect, toleration, fits):
    cards = resource_slice("a", gpu("a", 0, fields={"taints": [{"key": "worn", "value": "yes", "effect": effect}]}))
    result = plan(
        CLASSES, bare_node("a"), cards, wanting("p", card=exactly(tolerations=[toleration] * bool(toleration)))
    )
    assert bool(result.placed) == fits
    assert fits or result.why("p").endswith(f"has 1, and 0 without a taint such as worn=yes:{effect}")


def taint_rule(effect="NoSchedule", **selector):
    spec = {"deviceSelector": selector, "taint": {"key": "drain", "effect": effect}}
    return {
        "apiVersion": "resource.k8s.io/v1alpha3",
        "kind": "DeviceTaintRule",
        "metadata": {"name": "r"},
        "spec": spec,
    }


@pytest.mark.parametrize(
    "selector",
    [{"device": "gpu-0", "pool": "a"}, {"deviceClassName": GPU, "selectors": selectors(f"!({LARGE})")}],
)
def test_a_rule_taints_the_devices_that_it_selects(selector):
    assert plan(CLASSES, dra_node("a", "16Gi", "80Gi"), taint_rule(**selector), wanting("p")).devices("p") == [
        "card:gpu-1"
    ]


@pytest.mark.parametrize(("effect", "joins"), [("NoSchedule", True), ("NoExecute", False)])
def test_only_an_evicting_taint_keeps_new_pods_from_an_allocated_claim(effect, joins):
    result = plan(CLASSES, dra_node("a", 1), taint_rule(effect), holding("old", "a", "gpu-0"), claiming("p", "old"))
    assert bool(result.placed) == joins


@pytest.mark.parametrize("counters_apart", [False, True])
def test_partitions_and_their_card_exclude_each_other(counters_apart):
    counters = {"sharedCounters": [counter_set("card", memory="80Gi", low=1, high=1)]}
    devices = [
        gpu("a", 0, "80Gi", consuming("card", memory="80Gi", low=1, high=1)),
        mig("a", 0, "low", "40Gi", consuming("card", memory="40Gi", low=1)),
        mig("a", 0, "low-small", "10Gi", consuming("card", memory="10Gi", low=1)),
        mig("a", 0, "high", "40Gi", consuming("card", memory="40Gi", high=1)),
    ]
    slices = [resource_slice("a", *devices, **counters)]
    if counters_apart:
        slices = [resource_slice("a", *devices, count=2), resource_slice("a", name="counters", count=2, **counters)]
    parts = [item for name in "pqr" for item in wanting(name, card=exactly(of="mig.nvidia.com"))]
    result = plan(CLASSES, bare_node("a"), slices, parts, wanting("whole"))
    assert {name: result.devices(name) for name in result.placed} == {
        "p": ["card:gpu-0-mig-low-small"],
        "q": ["card:gpu-0-mig-high"],
    }
    assert not plan(CLASSES, bare_node("a"), slices, holding("whole", "a", "gpu-0"), parts).placed


def link(policy=None, shareable=True):
    bandwidth = {"value": "10G"} | ({"requestPolicy": policy} if policy else {})
    port = device("eth", {"bandwidth": bandwidth}, {"allowMultipleAllocations": shareable})
    return [*CLASSES, bare_node("a"), resource_slice("a", port, driver=NIC)]


def asking_for(name, amount):
    return wanting(name, port=exactly(of=NIC, capacity={"requests": {"bandwidth": amount} if amount else {}}))


@pytest.mark.parametrize(
    ("policy", "asked", "consumed"),
    [
        (None, "3G", 3),
        (None, None, 10),
        (None, "11G", None),
        ({"default": "1G"}, None, 1),
        ({"default": "2G", "validValues": ["2G", "5G"]}, "3G", 5),
        ({"default": "2G", "validValues": ["2G", "5G"]}, "6G", None),
        ({"default": "1G", "validRange": {"min": "1G", "step": "2G", "max": "5G"}}, "1M", 1),
        ({"default": "1G", "validRange": {"min": "1G", "step": "2G", "max": "5G"}}, "2G", 3),
        ({"default": "1G", "validRange": {"min": "1G", "step": "2G", "max": "5G"}}, "6G", None),
    ],
)
def test_a_shareable_device_serves_claims_until_its_capacity_is_consumed(policy, asked, consumed):
    result = plan(link(policy), *(asking_for(f"p{at}", asked) for at in range(11)))
    shares = [entry["claims"][entry["pod"]][0]["consumed_capacity"] for entry in result.placed.values()]
    assert shares == ([{"bandwidth": f"{consumed}000000000"}] * (10 // consumed) if consumed else [])


def test_on_any_other_device_a_capacity_request_only_filters():
    result = plan(link(shareable=False), asking_for("huge", "11G"), asking_for("p", "1G"), asking_for("q", "1G"))
    assert list(result.placed) == ["p"]
    assert result.why("huge").startswith("DeviceCount: ")


def test_shares_that_are_allocated_already_count():
    old = allocated(claim("old"), "a", "eth", driver=NIC, shareID="s", consumedCapacity={"bandwidth": "8G"})
    assert list(plan(link(), old, asking_for("large", "3G"), asking_for("small", "2G")).placed) == ["small"]


def test_only_the_newest_generation_of_a_pool_counts():
    slices = [resource_slice("a", gpu("a", 0), name="old"), resource_slice("a", gpu("a", 1), name="new", generation=2)]
    result = plan(CLASSES, bare_node("a"), slices, wanting("p"), wanting("q"))
    assert (result.devices("p"), list(result.pending)) == (["card:gpu-1"], ["q"])


@pytest.mark.parametrize(
    ("slices", "words"),
    [
        ([resource_slice("a", gpu("a", 0), count=2)], "has 1 of the 2 slices of its generation"),
        ([resource_slice("a", gpu("a", 0), name=name, count=2) for name in "xy"], "lists the device gpu-0 2 times"),
        ([resource_slice("a", gpu("a", 0), gpu("a", 1, "lots"))], "its device gpu-1: memory must be a quantity"),
        ([resource_slice("a", gpu("a", 0), gpu("a", 1, fields=consuming("none", x=1)))], "the pool does not have"),
    ],
)
def test_a_bad_pool_gives_nothing_and_stops_no_other(slices, words):
    result = plan(CLASSES, bare_node("a"), slices, dra_node("b", 1), wanting("p"), wanting("q"))
    assert result.node("p") == "b"
    assert words in plan(CLASSES, bare_node("a"), slices, wanting("p")).why("p")
    assert any(words in warning for warning in result.warnings)


def test_a_network_attached_device_serves_one_of_the_nodes_that_reach_it():
    nodes = [bare_node(name, labels={"rack": rack}) for name, rack in (("a", "1"), ("b", "2"), ("c", "2"))]
    shelf = resource_slice(None, device("d-0"), pool="shelf", driver=NIC, nodeSelector=label_in("rack", "2"))
    port = {"port": exactly(of=NIC)}
    sharer = claiming("sharer", "p", spec={"nodeSelector": {"kubernetes.io/hostname": "c"}})
    stranger = claiming("stranger", "p", spec={"nodeSelector": {"rack": "1"}})
    result = plan(CLASSES, nodes, shelf, wanting("p", **port), wanting("q", **port), sharer, stranger)
    assert {name: result.node(name) for name in result.placed} == {"p": "b", "sharer": "c"}
    assert result.why("stranger").startswith("ClaimNode: its claim p already has devices, which are out of reach of")


def test_each_device_may_say_where_it_is():
    devices = [device("near", fields={"nodeName": "b"}), device("far", fields={"allNodes": True})]
    shelf = resource_slice(None, *devices, pool="shelf", driver=NIC, perDeviceNodeSelection=True)
    result = plan(CLASSES, bare_node("a"), bare_node("b"), shelf, wanting("p", port=exactly(of=NIC, count=2)))
    assert (result.node("p"), result.devices("p")) == ("b", ["port:near", "port:far"])


def test_a_template_makes_a_claim_for_each_replica():
    deployment = workload("Deployment", "web", claiming("web", templates=["one"]), replicas=3)
    result = plan(CLASSES, dra_node("a", 2), template("one"), deployment)
    assert [list(entry["claims"]) for entry in result.placed.values()] == [["default/web-0-one"], ["default/web-1-one"]]
    assert list(result.pending) == ["web-2"]


def test_a_running_pod_holds_devices_even_where_its_claim_is_left_out():
    result = plan(
        CLASSES, dra_node("a", 1), template("one"), started(claiming("old", templates=["one"], on="a")), wanting("p")
    )
    assert result.why("p").startswith("DeviceBusy")
    lost = plan(CLASSES, dra_node("a", 1), started(claiming("old", on="a")))
    assert lost.warnings == [
        "not counted: the claim default/old of the running pod default/old, whose devices are not known"
    ]


def with_status(built, claim_name):
    return built | {"status": {"resourceClaimStatuses": [{"name": "one", "resourceClaimName": claim_name}]}}


def test_a_status_entry_without_a_claim_means_that_none_is_needed():
    assert plan(bare_node("a"), with_status(claiming("p", templates=["one"]), None)).placed["p"]["claims"] == {}


OTHER_POD = [{"apiVersion": "v1", "kind": "Pod", "name": "other", "uid": "u", "controller": True}]


@pytest.mark.parametrize(
    ("objects", "why"),
    [
        ([claiming("p")], "ClaimNotReady: its claim p does not exist"),
        ([claiming("p", templates=["one"])], "ClaimNotReady: its ResourceClaimTemplate one does not exist"),
        ([with_meta(claim("p"), deletionTimestamp="2026-06-01T00:00:00Z"), claiming("p")], "is being deleted"),
        (
            [with_meta(claim("c"), ownerReferences=OTHER_POD), with_status(claiming("p", templates=["one"]), "c")],
            "ClaimNotReady: its claim c was made for another pod",
        ),
        (
            wanting("p", card=exactly(of="none")),
            "ClaimNotReady: its claim p names the DeviceClass none, which does not",
        ),
        (wanting("p", card=exactly(allocationMode="Most")), "request card: allocationMode must be ExactCount or All"),
        (wanting("p", card=exactly(count=33)), "InvalidRequest: its claim p: request card: count must be from 1 to 32"),
        (wanting("p", card=exactly(count="many")), "count must be a whole number"),
        (wanting("p", constraints=[{"matchAttribute": "numa"}]), "must be a name with its domain"),
        (wanting("p", constraints=[{"matchAttribute": "a/b", "requests": ["x"]}]), "names the request x"),
        ([claim("p") | {"apiVersion": "resource.k8s.io/v1beta1"}, claiming("p")], "Aliquot reads resource.k8s.io/v1"),
        (
            [allocated(claim("p"), "a", "gpu-1", to=[f"x{at}" for at in range(256)]), claiming("p")],
            "ClaimNotReady: its claim p is in use by 256 pods",
        ),
        (
            [
                *(claim(f"c{at}", card=exactly(count=32)) for at in range(9)),
                claiming("p", *(f"c{at}" for at in range(9))),
            ],
            "its claims have 288 devices, above the limit of 256",
        ),
    ],
)
def test_a_claim_that_cannot_be_used_stops_only_its_pod(objects, why):
    result = plan(CLASSES, dra_node("a", 2), objects, wanting("q"), pod("plain"))
    assert why in result.why("p")
    assert set(result.placed) == {"q", "plain"}


def test_a_hopeless_search_is_cut_short():
    counters = [counter_set("few", n=15)]
    devices = [device(f"d-{at}", fields=consuming("few", n=1)) for at in range(40)]
    ports = resource_slice("a", *devices, driver=NIC, sharedCounters=counters)
    result = plan(
        CLASSES,
        bare_node("a"),
        ports,
        wanting("p", x=exactly(of=NIC, count=16)),
        wanting("q", x=exactly(of=NIC, count=15)),
    )
    assert list(result.placed) == ["q"]
    assert (
        plan(CLASSES, bare_node("a"), ports, wanting("p", x=exactly(of=NIC, count=16)))
        .why("p")
        .startswith("SearchLimit")
    )


def test_the_order_of_requests_does_not_exhaust_the_search():
    cards = resource_slice("a", *(gpu("a", at, **{ROOT: f"pci{at}"}) for at in range(8)))
    ports = resource_slice("a", *(device(f"eth-{at}", **{ROOT: f"pci{at}"}) for at in range(2, 8)), driver=NIC)
    requests = {f"g{at}": exactly() for at in range(6)} | {f"n{at}": exactly(of=NIC) for at in range(6)}
    pairs = [{"requests": [f"g{at}", f"n{at}"], "matchAttribute": ROOT} for at in range(6)]
    given = plan(CLASSES, bare_node("a"), cards, ports, wanting("p", constraints=pairs, **requests)).devices("p")
    assert [entry.partition(":")[0] for entry in given] == list(requests)
    assert [entry[-1] for entry in given[:6]] == [entry[-1] for entry in given[6:]]


def test_an_earlier_request_leaves_the_device_that_a_first_alternative_needs():
    cards = resource_slice("a", gpu("a", 0, fast=True), gpu("a", 1, fast=False))
    second = either(fast=exactly(f"device.attributes['{GPU}'].fast"), any=exactly())
    result = plan(CLASSES, bare_node("a"), cards, wanting("p", first=exactly(), second=second))
    assert result.devices("p") == ["first:gpu-1", "second/fast:gpu-0"]


def test_a_partition_goes_where_it_rules_out_the_fewest_others():
    places = {"small-0": {"low": 1}, "small-1": {"high": 1}, "large": {"low": 1}}
    devices = [
        mig("a", 0, name, "40Gi" if name == "large" else "10Gi", consuming("c", **n)) for name, n in places.items()
    ]
    cards = resource_slice("a", *devices, sharedCounters=[counter_set("c", low=1, high=1)])
    pods = [*wanting("p", card=exactly(of="mig.nvidia.com")), *wanting("q", card=exactly(LARGE, of="mig.nvidia.com"))]
    assert len(plan(CLASSES, bare_node("a"), cards, pods).placed) == 2


def test_a_capacity_may_be_named_with_its_domain():
    assert plan(
        CLASSES, dra_node("a", 1), wanting("p", card=exactly(capacity={"requests": {f"{GPU}/memory": "8Gi"}}))
    ).placed


def test_each_of_several_pods_that_wait_alike_is_told_of_its_own_claim():
    result = plan(CLASSES, bare_node("a"), template("one"), *(claiming(name, templates=["one"]) for name in "pq"))
    assert [result.why(name).split()[3] for name in "pq"] == ["p-one", "q-one"]


def test_devices_that_share_their_attributes_are_told_apart_by_all_else_that_a_selector_reads():
    shared = {"allowMultipleAllocations": True}
    alike = [device("a", {"speed": 1}), device("b", {"speed": 2}), device("c", {"speed": 2}, shared)]
    selector = f"device.capacity['{NIC}'].speed.compareTo(quantity('2')) == 0 && device.allowMultipleAllocations"
    cluster = CLASSES, bare_node("n"), resource_slice("n", *alike, driver=NIC)
    result = plan(*cluster, wanting("p", nic=exactly(selector, of=NIC)))
    assert [each["device"] for each in result.placed["p"]["claims"]["default/p"]] == ["c"]


def test_a_device_with_a_number_beyond_64_bits_is_read():
    cluster = CLASSES, bare_node("n"), resource_slice("n", device("a", serial=1 << 64), driver=NIC)
    assert plan(*cluster, wanting("p", nic=exactly(of=NIC))).node("p") == "n"


def test_a_claim_is_tried_on_every_node_in_order():
    nodes = [dra_node(f"n{n}", "80Gi" if n > 10 else "16Gi") for n in range(14)]
    assert plan(CLASSES, *nodes, wanting("p", card=exactly(LARGE))).node("p") == "n11"

"""Other vendors' accelerators as cards."""

import json
import random

import click
import pytest

from aliquot.cli.main import app
from aliquot.cluster.plan.load import load
from aliquot.cluster.usage.scrape import AgentSamples
from aliquot.cluster.usage.views import view_nodes
from aliquot.engine.engine import Engine
from aliquot.manifests.dialects import native
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import device, device_class, resource_slice
from tests.support.builders.objects import (
    GRANTS,
    HAMI_ALLOCATED,
    agent_says,
    bare_node,
    container,
    labelled_node,
    node,
    pod,
)
from tests.support.builders.teams import asking, kai_queue, namespaced, pod_group, queue, running
from tests.support.builders.vendors import AMD, MI300X, amd_node, on_amd
from tests.support.planning import NOW, inputs_of, plan, plan_of_snapshot, run

I915, NEURON = "gpu.intel.com/i915", "aws.amazon.com/neuron"
TWO_VENDORS = node("both", 16000, 16000, labels=MI300X, room={AMD: 2})


def loaded(*objects, **options):
    engine = Engine(EngineOptions(**options))
    load(engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=False)
    return engine


def shown(*objects):
    """Each card's model, with the pods on it, as `top` and the dashboard have them."""
    (view,) = view_nodes(loaded(*objects).view, AgentSamples({}, {}))
    return [(card.model[:3], *(each.pod.removeprefix("default/") for each in card.slices)) for card in view.cards]


@pytest.mark.parametrize("make_plan", [plan, plan_of_snapshot])
def test_a_queues_limit_holds_for_another_vendors_cards(make_plan):
    pods = [on_amd(f"p-{at}", labels={"kai.scheduler/queue": "t"}) for at in range(4)]
    result = make_plan(amd_node("a", 8, {}), kai_queue("t", 2, limit=2), pods)
    assert (list(result.placed), result.warnings) == (["p-0", "p-1"], [])
    assert result.why("p-3") == "QueueLimit: t holds 2 of its limit of 2 cards; this pod needs 1"


@pytest.mark.parametrize(
    ("resource", "count", "labels", "model", "mib", "supply"),
    [
        (AMD, 8, MI300X, "AMD_Instinct_MI300X_OAM", 196608, 8),
        (AMD, 2, {"beta.amd.com/gpu.product-name": "MI210", "beta.amd.com/gpu.vram": "64G"}, "MI210", 65536, 2),
        (AMD, 16, {"amd.com/gpu.compute-memory-partition": "cpx_nps4", "amd.com/gpu.vram": "-1"}, AMD, 0, 2),
        ("amd.com/spx_nps1", 2, MI300X, "AMD_Instinct_MI300X_OAM", 196608, 2),
        (I915, 2, {"gpu.intel.com/product": "Flex_170", "gpu.intel.com/device.count": "2"}, "Flex_170", 0, 2),
        (I915, 10, {"gpu.intel.com/device-id.0300-9a49.count": "1"}, I915, 0, 1),
        ("gpu.intel.com/xe", 1, {"gpu.intel.com/family": "B_Series"}, "B_Series", 0, 1),
        ("habana.ai/gaudi", 8, {"habana.ai/product.name": "Gaudi3"}, "Gaudi3", 0, 8),
        ("huawei.com/Ascend910", 8, {"node.kubernetes.io/npu.chip.name": "910B3"}, "Ascend910B3", 0, 8),
        (NEURON, 16, {"node.kubernetes.io/instance-type": "trn1n.32xlarge"}, "Trainium1", 0, 16),
        ("google.com/tpu", 4, {"cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice"}, "tpu-v6e-slice", 0, 4),
    ],
)
def test_each_vendors_labels_describe_its_cards(resource, count, labels, model, mib, supply):
    objects = bare_node("a", labels=labels, room={resource: count}), queue("q")
    assert {(card.model, card.memory_mib) for card in loaded(*objects).view.node("a").cards} == {(model, mib)}
    pods = [pod(name, labels={"aliquot.io/queue": "q"}, **{resource: count}) for name in "pr"]
    result = plan(*objects, pods)
    assert (list(result.placed), result.queues["q"]["allocated"], result.queues["q"]["fair_share"]) == (
        ["p"],
        supply,
        supply,
    )


def test_a_pod_never_gets_another_vendors_card():
    assert plan(amd_node("a", 8), pod("p", gpu=1)).why("p") == (
        "GpuCount: needs 1 card of nvidia.com/gpu; 0 of 1 node have any"
    )
    assert "needs 1 card of amd.com/gpu; 0 of" in plan(node("a", 16000), on_amd("p")).why("p")
    assert not plan(bare_node("a", room={I915: 1}), on_amd("p")).placed


def test_a_node_with_two_vendors_keeps_their_cards_apart():
    pods = [*(on_amd(f"amd-{at}") for at in range(3)), *(pod(f"nv-{at}", mem=10000) for at in range(3))]
    result = plan(TWO_VENDORS, pods)
    assert set(result.pending) == {"amd-2", "nv-2"}
    assert {*result.cards("nv-0"), *result.cards("nv-1")} == {"both-0", "both-1"}
    assert result.why("amd-2") == "GpuMemory: needs 1 free card of amd.com/gpu; the best node, both, has 0"
    assert {GRANTS, HAMI_ALLOCATED}.isdisjoint(result.placed["amd-0"]["annotations"])


def test_running_pods_are_counted_on_their_own_vendors_cards_whatever_they_are_annotated_with():
    copied = running("x", "both-0")["metadata"]["annotations"]
    old = on_amd("old", count=2, on="both", annotations=copied, spec={"schedulerName": "default-scheduler"})
    assert shown(TWO_VENDORS, old, running("nv", "both-1")) == [("NVI",), ("NVI", "nv"), ("AMD", "old"), ("AMD", "old")]
    assert not loaded(TWO_VENDORS, on_amd("old", on="both")).view.pods["default/old"].lacks_grant


def test_the_agents_absence_does_not_hold_another_vendors_pod():
    engine = loaded(agent_says(TWO_VENDORS, accepting=False), on_amd("amd"), pod("nv", gpu=1))
    assert [each.pod.name for each in engine.decide(NOW.timestamp()).placements] == ["amd"]


@pytest.mark.parametrize("limits", [{"gpu": 1, AMD: 2}, {I915: 1, AMD: 2}])
@pytest.mark.parametrize(("limit", "is_placed"), [(3, True), (2, False)])
def test_a_pod_with_cards_of_two_vendors_pays_for_both(limits, limit, is_placed):
    mixed = node("both", 16000, room={AMD: 2, I915: 1})
    wanting = pod("p", labels={"aliquot.io/queue": "q"}, **limits)
    result = plan(node("nv", 16000), amd_node("amd", 8), mixed, queue("q", limit=limit), wanting)
    assert (result.node("p") if is_placed else result.pending["p"]["reason"]) == ("both" if is_placed else "QueueLimit")
    assert result.queues["q"]["allocated"] == 3 * is_placed
    bound = pod("p", on="both", labels={"aliquot.io/queue": "q"}, **limits)
    assert plan(mixed, queue("q"), bound).queues["q"]["allocated"] == 3


def test_reclaim_takes_only_pods_of_the_vendor_that_is_wanted():
    held = [running(f"nv-{at}", f"both-{at}", "big") for at in range(2)]
    held += [on_amd(f"amd-{at}", "big", on="both") for at in range(2)]
    for wanting, stem in (on_amd("p", "small"), "amd"), (asking("p", "small"), "nv"):
        result = plan(TWO_VENDORS, queue("big", 1), queue("small", 2), held, wanting)
        assert ([name[:-2] for name in result.evicted], result.node("p")) == ([stem], "both")


def test_a_nomination_keeps_its_vendor_when_it_is_read_back():
    objects = TWO_VENDORS, queue("big", 0), queue("small", 2), on_amd("old", "big", count=2, on="both")
    engine = loaded(*objects, on_amd("p", "small"))
    engine.decide(NOW.timestamp())
    grants = engine.view.pods["default/p"].grants
    assert native.read_grants(native.write_grants(grants))["main"][0].resource == AMD


def test_a_model_is_chosen_and_limited_as_nvidias_are():
    nodes = amd_node("new", 4), amd_node("old", 4, {"amd.com/gpu.product-name": "AMD_Instinct_MI210"})
    assert plan(*nodes, on_amd("p", annotations={"nvidia.com/use-gputype": "Instinct MI210"})).node("p") == "old"
    result = plan(*nodes, queue("q", models={"MI300X": {"limit": 1}}), [on_amd(f"p-{at}", "q") for at in range(8)])
    assert sorted(map(result.node, result.placed)) == ["new", *["old"] * 4]


def test_a_namespaces_quota_of_nvidias_memory_does_not_count_them():
    quota = namespaced("v1", "ResourceQuota", "q", hard={"limits.nvidia.com/gpumem": "4000"})
    assert set(plan(TWO_VENDORS, quota, on_amd("a"), on_amd("b"), pod("c", mem=4000)).placed) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        ({AMD: 1, "amd.com/gpumem": 4096}, "amd.com/gpumem"),
        ({"amd.com/cpx_nps4": 1}, "amd.com/cpx_nps4"),
        ({I915: 1, "gpu.intel.com/millicores": 500}, "millicores"),
        ({"huawei.com/Ascend910B": 1, "huawei.com/Ascend910B-memory": 4096}, "Ascend910B-memory"),
        ({"huawei.com/Ascend310P-4c.3cpu": 1}, "4c.3cpu"),
        ({f"{NEURON}core": 1}, "neuroncore"),
        ({AMD: 1, "mem": 4000}, "only for nvidia.com/gpu"),
        ({AMD: 1, "annotations": {"gpu-fraction": "0.5"}}, "only for nvidia.com/gpu"),
    ],
)
def test_a_vendors_slice_waits_with_that_cause(limits, named):
    roomy = node("a", 16000, room={name: 9999 if "mem" in name else 8 for name in limits if "/" in name})
    why = plan(roomy, pod("p", **limits)).why("p")
    assert why.startswith("VendorSlice: it asks for part of another vendor's card")
    assert named in why


def test_two_names_for_one_device_are_one_card():
    both = bare_node("a", room={NEURON: 2, f"{NEURON}device": 2})
    result = plan(both, pod("p", **{NEURON: 1}), pod("q", **{f"{NEURON}device": 1}), pod("r", **{NEURON: 1}))
    assert list(result.pending) == ["r"]


def test_an_unhealthy_card_takes_no_pod_and_its_pod_is_still_charged():
    ailing = amd_node("a", 2)
    ailing["status"]["allocatable"] = ailing["status"]["allocatable"] | {AMD: "1"}
    assert plan(ailing, on_amd("p", count=2)).why("p").startswith("GpuUnhealthy")
    assert plan(ailing, queue("q"), on_amd("p", "q", count=2, on="a")).queues["q"]["allocated"] == 2


def test_cards_that_a_driver_also_publishes_or_alone_serves_count_once():
    def published(on):
        return resource_slice(on, device("gpu-0"), device("gpu-1"), driver="gpu.amd.com")

    assert len(loaded(amd_node("a", 2), published("a")).view.node("a").cards) == 2
    served = device_class("amd", "device.driver == 'gpu.amd.com'", extendedResourceName=AMD)
    fleet = amd_node("plugin", 2), bare_node("driver"), published("driver"), served
    for limit, placed in (None, 4), (3, 3), (1, 1):
        result = plan(*fleet, queue("q", limit=limit), [on_amd(f"p-{at}", "q") for at in range(5)])
        assert (len(result.placed), result.queues["q"]["allocated"]) == (placed, placed)


@pytest.mark.parametrize("seed", range(15))
def test_a_fleet_of_amds_cards_is_decided_as_one_under_nvidias_plugin(seed):
    rng = random.Random(seed)
    sizes = {f"n{at}": rng.choice([2, 4, 8]) for at in range(3)}
    objects = [queue(name, rng.randint(0, 6), limit=rng.choice([None, 6])) for name in "xy"] + [pod_group("g", 2)]
    for name, size in sizes.items():
        objects += [
            on_amd(f"{name}-{at}", "x", on=name, priority=rng.randint(0, 1)) for at in range(rng.randint(0, size))
        ]
    objects += [on_amd(f"p-{at}", rng.choice("xy"), rng.randint(1, 4), priority=rng.randint(0, 2)) for at in range(4)]
    objects += [on_amd(f"g-{at}", "y", 2, group="g") for at in range(2)]
    amd = plan([amd_node(name, size, {}) for name, size in sizes.items()], objects)
    as_nvidia = json.loads(json.dumps(objects).replace(AMD, "nvidia.com/gpu"))
    nvidia = plan([labelled_node(name, size, mib=0) for name, size in sizes.items()], as_nvidia)
    assert (set(amd.placed), amd.evicted, amd.queues) == (set(nvidia.placed), nvidia.evicted, nvidia.queues)


def test_an_init_container_reuses_the_pods_cards():
    built = pod("p", container(**{AMD: 2}), init=[container("setup", **{AMD: 1})], labels={"aliquot.io/queue": "q"})
    assert plan(amd_node("a", 2), queue("q", limit=2), built).queues["q"]["allocated"] == 2


def test_the_flag_replaces_the_list(tmp_path):
    own = "example.com/npu"
    objects = [bare_node("a", labels={f"{own}.product": "N1"}, room={own: 2, AMD: 2}), queue("q", limit=1)]
    objects += [pod(f"own-{at}", labels={"aliquot.io/queue": "q"}, **{own: 1}) for at in range(2)]
    (path := tmp_path / "all.json").write_text(json.dumps({"kind": "List", "items": [*objects, on_amd("amd", "q", 2)]}))
    done = run("plan", path, "--accelerator", own)
    assert ("a  N1" in done.stdout, "2 pods placed, 1 waiting; 1 of 2 cards in use" in done.stdout) == (True, True)
    assert "does not count amd.com/gpu" in done.stderr
    assert app.commands["plan"].make_context("plan", ["--accelerator="]).params["accelerators"] == ()


@pytest.mark.parametrize("name", ["gpu", "nvidia.com/gpu", "aliquot.io/slot", "a.com/b c"])
def test_the_flag_refuses_what_is_no_other_vendors_resource(name):
    with pytest.raises(click.BadParameter, match=r"is no (extended|other vendor's) resource"):
        app.commands["plan"].make_context("plan", ["--accelerator", name])

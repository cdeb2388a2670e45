"""Nodes whose cards another device plugin shares."""

import json

import msgspec
import pytest

from aliquot.cluster.plan.load import load
from aliquot.doctor.nodes import sharing
from aliquot.doctor.survey import Survey
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1
from aliquot.manifests.readers.nodes import read_live_node
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import bare_node, hami_node, labelled_node, node, pod, with_meta
from tests.support.planning import NOW, inputs_of, plan, run


def offering(room, name="a", labels=None, **described):
    """`described` are NVIDIA's labels, beside those of one card of 16000 MiB."""
    described = {"count": 1, "product": "Tesla-T4", "memory": 16000} | described
    own = {f"nvidia.com/gpu.{key.replace('_', '-')}": str(value) for key, value in described.items() if value}
    return bare_node(name, labels=own | (labels or {}), room=room)


def wanting(count, **limits):
    return [pod(f"p{at}", **limits) for at in range(count)]


def placed_live(*objects):
    engine = Engine(EngineOptions())
    load(engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=False)
    return len(engine.decide(0).placements)


def findings(*nodes):
    return list(sharing(Survey([json.dumps(each).encode() for each in nodes], [])))


GPU = "nvidia.com/gpu"
GKE = {"cloud.google.com/gke-gpu-sharing-strategy": "mps", "cloud.google.com/gke-max-shared-clients-per-gpu": "8"}
SCALED = with_meta(hami_node("a", devmem=32000), labels={"nvidia.com/gpu.memory": "16000"})
MULTIPLIED = {
    "time-slicing": (offering({GPU: 8}, count=2, replicas=4), 2, "8 of nvidia.com/gpu, 4 for each card"),
    "no count": (offering({GPU: 8}, count=0, replicas=4), 2, "and has 2"),
    "no label of sharing": (offering({GPU: 8}, count=2), 2, "8 of nvidia.com/gpu, and nvidia.com/gpu.count is 2"),
    "another plugin": (offering({GPU: 10}, replicas=1), 1, "10 of nvidia.com/gpu, and nvidia.com/gpu.count is 1"),
    "shared and mixed": (offering({GPU: 12}, replicas=4), 3, "and has 3"),
    "GKE": (bare_node("a", labels=GKE, room={GPU: 8}), 1, "8 for each card (cloud.google.com/"),
    "HAMi's scaling": (SCALED, 1, "32000 MiB for a card that has 16000 MiB"),
}


@pytest.mark.parametrize("case", MULTIPLIED)
def test_a_plan_counts_the_real_cards_and_the_scheduler_uses_none(case):
    built, cards, figures = MULTIPLIED[case]
    result = plan(built, wanting(5, gpu=1), pod("too-many", gpu=cards + 1))
    assert len(result.placed) == cards
    assert "too-many" in result.pending
    [warning] = result.warnings
    assert warning.startswith("test: Node a: it ")
    assert figures in warning
    assert placed_live(built, wanting(1, gpu=1), pod("plain")) == 1
    [finding] = findings(built)
    assert finding.status == "warning"
    assert figures in finding.message
    problems = []
    read_live_node(msgspec.convert(built, corev1.Node), problems)
    assert figures in problems[0]


@pytest.mark.parametrize(
    "room",
    [
        {"nvidia.com/gpu.shared": 50},
        {"nvidia.com/mig-1g.5gb.shared": 14},
        {"volcano.sh/vgpu-number": 10, "volcano.sh/vgpu-memory": 16000},
        {"volcano.sh/gpu-memory": 16000},
        {"aliyun.com/gpu-mem": 15, "aliyun.com/gpu-count": 1},
    ],
    ids=lambda room: next(iter(room)),
)
@pytest.mark.parametrize("beside", [{}, {GPU: 1}])
def test_cards_that_are_shared_under_another_resource_take_no_pod(room, beside):
    resource, count = next(iter(room.items()))
    objects = (
        offering(room | beside),
        pod("old", on="a", **{resource: 1}),
        pod("share", **{resource: 1}),
        pod("whole", gpu=1),
        pod("slice", mem=100),
        pod("plain"),
    )
    result = plan(*objects)
    assert list(result.placed) == ["plain"]
    assert placed_live(*objects) == 1
    [warning] = result.warnings
    assert f"{count} of {resource}" in warning
    assert warning.endswith("its cards take no new pod")


@pytest.mark.parametrize(
    "built",
    [
        offering({GPU: 4}, count=0, product="Tesla-T4-SHARED"),
        offering({GPU: 4}, count=0, sharing_strategy="time-slicing"),
        bare_node("a", labels={"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, room={GPU: 4}),
        bare_node("a", labels=GKE, room={GPU: 4}),
    ],
)
def test_shared_cards_that_cannot_be_counted_take_no_pod(built):
    result = plan(built, wanting(1, gpu=1))
    assert (result.placed, placed_live(built, wanting(1, gpu=1))) == ({}, 0)
    assert "advertises 4 of nvidia.com/gpu, which are shares" in result.warnings[0]


def test_a_waiting_pod_is_told_the_figures():
    assert "50 of nvidia.com/gpu.shared" in plan(offering({"nvidia.com/gpu.shared": 50}), pod("p", gpu=1)).why("p")


def test_a_second_plugin_beside_the_agent_closes_the_node_and_fails_the_doctor():
    built = node("a", 16000, room={"aliyun.com/gpu-mem": 15})
    assert not plan(built, pod("p", mem=100)).placed
    assert findings(built)[0].status == "failed"


def test_every_card_of_a_mixed_node_is_given_whole_and_as_no_model():
    mixed = offering({GPU: 3}, replicas=1, sharing_strategy="none")
    result = plan(mixed, wanting(4, gpu=1))
    assert len(result.placed) == placed_live(mixed, wanting(4, gpu=1)) == 3
    assert "3 of nvidia.com/gpu, and nvidia.com/gpu.count is 1" in result.warnings[0]
    assert not plan(mixed, pod("t4", gpu=1, annotations={"nvidia.com/use-gputype": "T4"}), pod("s", mem=100)).placed


def test_scaled_memory_is_not_promised():
    assert list(plan(SCALED, pod("big", gpu=1, mem=16001), pod("fits", gpu=1, mem=16000)).placed) == ["fits"]
    named = hami_node("a", devmem=81920, type="NVIDIA-A100-SXM4-40GB")
    assert not plan(named, pod("big", gpu=1, mem=41000)).placed


def test_time_sliced_mig_instances():
    profile = "nvidia.com/mig-1g.5gb"
    built = offering({profile: 8}, labels={f"{profile}.count": "2"})
    assert len(plan(built, wanting(3, **{profile: 1})).placed) == 2
    assert placed_live(built, wanting(1, **{profile: 1})) == 0


def test_true_figures_draw_no_warning():
    nodes = (
        node("agent", 16000, labels={"nvidia.com/gpu.replicas": "4"}, room={"nvidia.com/gpu.shared": 0}),
        labelled_node("plugin", 2),
        offering({GPU: 1}, "one-lost", count=2, replicas=1),
        offering({GPU: 4}, "stale-label", count=4, replicas=4),
        with_meta(hami_node("hami"), labels={"nvidia.com/gpu.memory": "15360"}),
    )
    assert plan(*nodes).warnings == []
    assert [finding.status for finding in findings(*nodes)] == ["ok"]


def test_like_nodes_share_a_warning_which_is_in_the_json():
    items = [offering({GPU: 4}, name, replicas=4) for name in "abc"]
    text = json.dumps({"kind": "List", "items": [*items, pod("p", gpu=2), {"no": "kind"}]})
    for command in (["plan"], ["plan", "--repack"], ["plan", "--drain", "a"], ["why", "p"]):
        done = run(*command, "-", "-o", "json", input=text)
        warnings = json.loads(done.stdout)["warnings"]
        assert [f"warning: {each}" for each in warnings] == done.stderr.splitlines()[:2]
        assert "has no kind" in warnings[0]
        assert "Node a and 2 more: it advertises 4" in warnings[1]

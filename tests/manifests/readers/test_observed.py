"""What an observer's record changes for the scheduler, and what it must not."""

import msgspec
import pytest

from aliquot.cluster.plan.load import load
from aliquot.cluster.usage.scrape import AgentSamples, parse_page
from aliquot.cluster.usage.views import view_nodes
from aliquot.cluster.why.explain import explain
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.readers.nodes import read_node
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import dra_node, gpu_class, holding, started
from tests.support.builders.objects import A100, bare_node, container, labelled_node, node, observed, pod, with_meta
from tests.support.planning import NOW, inputs_of, plan, plan_of_snapshot

FAULTY = {"healthy": False, "cause": "Xid 79"}
FOUR = (16000,) * 4


def running(name, *containers, on="a", **rest):
    built = started(pod(name, *containers, on=on, **rest))
    built["status"]["containerStatuses"] = [{"name": "main", "state": {"running": {}}}]
    return with_meta(built, uid=name)


def live(*objects):
    engine = Engine(EngineOptions())
    return engine, load(engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=False)


def cards(*objects, page=""):
    (view,) = view_nodes(live(*objects)[0].view, AgentSamples({"a": parse_page(page)}, {}))
    return view.cards


def holders(*objects):
    return [sorted({each.pod.removeprefix("default/") for each in card.slices}) for card in cards(*objects)]


def placed_live(*objects):
    engine, _ = live(*objects)
    return {each.pod.name: each.grants for each in engine.decide(NOW.timestamp(), 100).placements}


def test_each_pod_is_on_the_card_that_the_observer_saw():
    pods = running("x", gpu=1), running("y", gpu=2)
    record = {"x": {"main": [3]}, "y": {"main": [0, 2]}}
    objects = observed(labelled_node("a", 4), *FOUR, pods=record), *pods
    assert holders(*objects) == [["y"], [], ["y"], ["x"]]
    ref = kinds.Ref(kinds.POD, "default", "p")
    answer = explain(inputs_of([*objects, pod("p", gpu=4)]), ref, NOW, EngineOptions(), as_if_installed=False)
    assert {each["pod"]: each["holds"] for each in msgspec.to_builtins(answer)["holders"]}["default/x"].endswith(
        "card 3"
    )
    assert plan_of_snapshot(*objects, pod("p", gpu=1)).cards("p") == ["a-1"]


@pytest.mark.parametrize(("init", "main", "free"), [(1, 2, 2), (3, 1, 1), (1, 1, 3)])
def test_an_init_container_has_the_cards_of_those_after_it(init, main, free):
    built = running("x", container(gpu=main), init=[container("setup", gpu=init)])
    found = holders(observed(labelled_node("a", 4), *FOUR, pods={"x": {"main": [3, 2][:main]}}), built)
    assert (found[3], found.count([])) == (["x"], free)


@pytest.mark.parametrize(
    "plain",
    [labelled_node("a", 4), labelled_node("a", 4, devices=3), labelled_node("a", 4, devices=16), bare_node("a")],
    ids=["all offered", "one withdrawn", "time-sliced", "no plugin"],
)
@pytest.mark.parametrize("seen", [FOUR, (16000, FAULTY, FAULTY, 16000), (16000,), FOUR * 2])
def test_the_node_takes_the_same_pods_as_without_an_observer(plain, seen):
    by_uuid = [
        pod(f"by-{key}", gpu=1, annotations={f"nvidia.com/{key}-gpuuuid": "GPU-a-0"}) for key in ("use", "nouse")
    ]
    pods = running("x", gpu=1), *by_uuid, pod("part", gpu=1, mem=1000), *(pod(f"p{n}", gpu=1) for n in range(4))
    assert placed_live(observed(plain, *seen, pods={"x": {"main": [1]}}), *pods) == placed_live(plain, *pods)


def test_a_fault_is_shown_and_only_the_plugin_withdraws_a_card():
    seen = (16000, FAULTY, 16000)
    for offered, flag in ((3, "faulty"), (2, "unhealthy")):
        found = cards(observed(labelled_node("a", 3, devices=offered), *seen))
        assert [(card.flags, card.cause) for card in found] == [([], None), ([flag], "Xid 79"), ([], None)]


def test_a_node_with_no_labels_gets_the_model_only_if_it_has_one():
    plain = bare_node("a", room={"nvidia.com/gpu": 2})
    assert {(card.model, card.memory_mib) for card in cards(observed(plain, 16000, 16000))} == {(A100, 16000)}
    assert {(card.model, card.memory_mib) for card in cards(observed(plain, 16000, 40000))} == {("", 0)}
    assert len(plan(observed(plain, 16000, 16000), [pod(f"p{n}", mem=1000) for n in range(3)]).placed) == 3


@pytest.mark.parametrize("resource", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu"], ids=["mixed", "single"])
def test_a_pod_is_on_its_mig_instance(resource):
    instances = [{"uuid": f"GPU-a-{name}", "profile": "1g.10gb", "memory_mib": 9728} for name in "ij"]
    built = observed(bare_node("a", room={resource: 2}), {"instances": instances}, pods={"x": {"main": "j"}})
    found = cards(built, running("x", **{resource: 1}))
    assert {card.uuid: len(card.slices) for card in found} == {"GPU-a-i": 0, "GPU-a-j": 1}


def test_a_claims_card_shows_its_use_and_its_fault():
    plain, published = dra_node("a", 2)
    labels = 'container="main",namespace="default",pod="x",uuid="GPU-a-1"'
    page = f"aliquot_container_gpu_memory_used_bytes{{{labels}}} {3000 << 20}\n"
    found = cards(observed(plain, 16000, FAULTY), published, gpu_class(), holding("x", "a", "gpu-1"), page=page)
    assert [(card.flags, [each.used_mib for each in card.slices]) for card in found] == [([], []), (["faulty"], [3000])]


def test_once_the_agent_has_the_node_new_pods_keep_off_the_recorded_cards():
    for taken in (0, 1):
        built = observed(node("a", 16000, 16000), FAULTY, FAULTY, pods={"x": {"main": [taken]}})
        assert plan(built, running("x", gpu=1), pod("p", mem=1000)).cards("p") == [f"a-{1 - taken}"]
    assert [card.flags for card in cards(built)] == [[], []]


def test_a_record_counts_only_for_its_own_nodes_pods():
    engine, _ = live(observed(labelled_node("a", 1), 16000, pods={"x": {"main": [0]}}), running("x", on="b", gpu=1))
    assert [use.uuid for use in engine.view.pods["default/x"].card_uses] == [None]


@pytest.mark.parametrize("fields", [{"version": 2}, {"errors": 7}, {"cards": [{"uuid": "GPU-1"}]}])
def test_a_record_that_cannot_be_read_counts_as_absent(fields):
    plain, problems = labelled_node("a", 1), []
    built = observed(plain, 16000)
    text = built["metadata"]["annotations"]["aliquot.io/observed"]
    built["metadata"]["annotations"]["aliquot.io/observed"] = msgspec.json.encode(
        msgspec.json.decode(text) | fields
    ).decode()
    assert read_node(msgspec.convert(built, corev1.Node), problems) == read_node(
        msgspec.convert(plain, corev1.Node), []
    )
    assert problems[0].startswith("aliquot.io/observed") and problems[0].endswith("it counts as absent")

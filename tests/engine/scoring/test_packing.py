import pytest

from aliquot.engine.scoring.workload_mix import MAX_TYPICAL_PODS, WorkloadMix
from aliquot.engine.state.session import Session
from aliquot.model.cards import WHOLE_PORTION, Card, GpuRequest, Share
from aliquot.model.nodes import Node
from aliquot.model.pods import Pod, Shape
from aliquot.model.policy import EngineOptions, Policy
from aliquot.model.selectors import CardFilter, ModelFilter
from aliquot.simulate.replay import engine_on
from tests.support.builders.objects import bare_node, granted, node, pod
from tests.support.planning import plan

NODE_POLICY, CARD_POLICY = "hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy"
PART_USED = [node("a", 16000, 16000), node("b", 16000, 16000), granted("old", "b-1", 4000)]


@pytest.mark.parametrize(
    ("policy", "annotations", "card"),
    [
        (Policy.BINPACK, {}, "b-1"),
        (Policy.SPREAD, {}, "a-0"),
        (Policy.DEFAULT, {NODE_POLICY: "spread"}, "a-0"),
        (Policy.SPREAD, {NODE_POLICY: "binpack"}, "b-0"),
        (Policy.SPREAD, {NODE_POLICY: "binpack", CARD_POLICY: "binpack"}, "b-1"),
        (Policy.BINPACK, {CARD_POLICY: "spread"}, "b-0"),
        (Policy.BINPACK, {CARD_POLICY: "mutex,binpack"}, "b-0"),
    ],
)
def test_a_pods_annotation_overrides_the_policy(policy, annotations, card):
    assert plan(*PART_USED, pod("p", mem=4000, annotations=annotations), policy=policy).cards("p") == [card]


@pytest.mark.parametrize(("weights", "card"), [("slot=0,core=0,memory=1", "a-0"), ("slot=0,core=1,memory=0", "a-1")])
def test_scoring_weights(weights, card):
    asking = pod("p", mem=1, annotations={CARD_POLICY: "binpack", "hami.io/device-scoring-weights": weights})
    assert plan(node("a", 16000, 16000), granted("m", "a-0", 8000), granted("c", "a-1", 1, 50), asking).cards("p") == [
        card
    ]


def test_the_default_keeps_gaps_that_the_usual_pods_can_use():
    # The tightest fit for the first pod would leave 4000 MiB, which no later pod can use.
    cluster = [node("a", 6000, 8000), pod("first", mem=2000), *(pod(f"later-{n}", mem=6000) for n in range(2))]
    assert not plan(*cluster).pending


def test_the_default_pairs_slices_as_the_tightest_packing_does():
    # All fit only if each 3200 goes with a 6500, and both 2300 with the 4700.
    pods = (pod(f"p-{n}", mem=mib) for n, mib in enumerate([3200, 6500, 3200, 4700, 2300, 6500, 2300]))
    assert not plan(node("a", 10000, 10000, 10000), *pods).pending


def test_the_default_keeps_cpu_for_free_cards():
    result = plan(
        node("a", 16000, room={"cpu": 8}), node("b", 16000), pod("cpu", cpu=8), *(pod(n, gpu=1, cpu=4) for n in "xy")
    )
    assert (result.node("cpu"), result.pending) == ("b", {})


def test_the_default_keeps_a_whole_node_for_wide_pods():
    fleet = [node("a", 16000, 16000), node("b", 16000, 16000, 16000)]
    assert not plan(*fleet, pod("narrow", gpu=1), pod("wide-0", gpu=2), pod("wide-1", gpu=2)).pending


def test_a_pod_with_no_card_prefers_a_node_with_none():
    assert plan(node("a", 16000), bare_node("b"), pod("p", cpu=1)).node("p") == "b"


def test_free_form_requests_make_a_bounded_number_of_weights():
    mix = WorkloadMix()
    for mib in range(1, 5000):
        mix.count(Shape(gpu_requests=(GpuRequest(1, Share(mib)),)), 1)
    mix.count(Shape(gpu_requests=(GpuRequest(1, Share(4001)),)), 100)
    weights = mix.weigh(idle([])).weights
    assert len(weights) == MAX_TYPICAL_PODS
    assert max(weights, key=weights.get).share == Share(4001)


def by_annotation(name, model):
    return pod(name, gpu=1, annotations={"nvidia.com/use-gputype": model})


def by_selector(name, model):
    return pod(name, gpu=1, spec={"nodeSelector": {"pool": model}})


def by_affinity(name, model):
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [model]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return pod(name, gpu=1, spec={"affinity": {"nodeAffinity": required}})


@pytest.mark.parametrize("naming", [by_annotation, by_selector, by_affinity])
def test_the_default_keeps_a_scarce_model_for_the_pods_that_need_it(naming):
    # More pods name the common model, but it has room for them and to spare.
    fleet = [
        node("rare", 16000, model="T4", labels={"pool": "T4"}),
        node("common", *[16000] * 4, labels={"pool": "A100"}),
    ]
    picky = [naming(f"later-{n}", model) for n, model in enumerate(["A100", "A100", "T4"])]
    result = plan(*fleet, pod("any", gpu=1), *picky)
    assert (result.node("any"), result.pending) == ("common", {})


def test_the_default_keeps_a_large_card_for_the_pod_that_needs_it():
    fleet = [node("a", 80000), node("b", 16000, 16000, 16000)]
    assert not plan(*fleet, *(pod(f"small-{n}", mem=8000) for n in range(6)), pod("vast", mem=80000)).pending


def alike(model, mib, nodes, cards):
    return [Node(f"{model}-{n}", {}, tuple(Card(None, at, model, mib) for at in range(cards))) for n in range(nodes)]


def idle(nodes):
    ledger = Session(Policy.DEFAULT).ledger
    for each in nodes:
        ledger.set_node(each.name, each)
    return ledger.now


FLEET = [*alike("T4", 16000, 36, 2), *alike("A100", 80000, 1, 8)]


@pytest.mark.parametrize(
    ("count", "mib", "models", "pods", "times"),
    [
        pytest.param(1, 16000, (), 100, 1, id="anywhere"),
        pytest.param(1, 16000, ("A100",), 900, 10, id="by-model"),
        pytest.param(1, 80000, (), 900, 10, id="by-memory"),
        pytest.param(4, 16000, (), 900, 2 * 10, id="by-width"),
        pytest.param(1, 80000, (), 20, 5, id="half-needed"),
        pytest.param(1, 80000, (), 2, 1, id="hardly-needed"),
        pytest.param(1, 16000, ("H100",), 1, 1, id="nowhere"),
    ],
)
def test_a_shape_counts_more_where_its_cards_are_few_and_needed(count, mib, models, pods, times):
    mix = WorkloadMix()
    mix.count(Shape(resources=(("cpu", 1),), gpu_requests=(GpuRequest(1, Share(portion=WHOLE_PORTION)),)), 380)
    mix.count(Shape(gpu_requests=(GpuRequest(count, Share(mib)),), cards=CardFilter(ModelFilter(models))), pods)
    weights = {demand.cpu_milli: weight for demand, weight in mix.weigh(idle(FLEET)).weights.items()}
    assert weights[0] / pods == pytest.approx(times * weights[1] / 380)


def whole(cards, cpu=0):
    return Shape((("cpu", cpu),) if cpu else (), (GpuRequest(cards, Share(portion=WHOLE_PORTION)),))


def with_running(narrow):
    """Return the arrays of 20 nodes of 4 cards, after `spread` has placed so many pods of one card."""
    engine = engine_on(alike("T4", 16000, 20, 4), EngineOptions(Policy.SPREAD))
    for n in range(narrow):
        engine.set_pod(Pod(str(n), "", str(n), whole(1), gpu_containers=("main",)))
    assert len(engine.decide(0.0).placements) == narrow
    return engine._session.ledger.now


def mix_of(narrow, wide):
    mix = WorkloadMix()
    mix.count(whole(1), narrow)
    mix.count(whole(4), wide)
    return mix


@pytest.mark.parametrize(("running", "times"), [(0, 1), (16, 4), (19, 61 / 4), (20, 32)])
def test_a_wide_shape_counts_more_as_the_free_nodes_run_out(running, times):
    weights = {each.count: weight for each, weight in mix_of(36, 1).weigh(with_running(running)).weights.items()}
    assert weights[4] / (weights[1] / 36) == pytest.approx(2 * times)


def test_a_node_without_the_cpu_for_a_wide_shape_does_not_count_as_free_for_it():
    fleet = [Node(each.name, {"cpu": 8 + 8 * (n < 5)}, each.cards) for n, each in enumerate(alike("T4", 16000, 20, 4))]
    mix = WorkloadMix()
    mix.count(whole(4, cpu=8), 1)
    mix.count(whole(4, cpu=16), 1)
    weights = {each.cpu_milli: weight for each, weight in mix.weigh(idle(fleet)).weights.items()}
    assert weights[16] == 4 * weights[8]


@pytest.mark.parametrize(("running", "wide", "drifted"), [(40, 1, True), (40, 0, False), (10, 1, False)])
def test_weights_follow_growth_closely_only_while_wide_pods_could_lose_their_nodes(running, wide, drifted):
    mix = mix_of(40, wide)
    mix.weigh(with_running(running))
    for times in [1, -1] * 5:
        mix.count(whole(1), times)
    assert not mix.drifted
    mix.count(whole(1), 9)
    assert mix.drifted is drifted

"""An exception that one pod causes stays with that pod. No such pod is known, so each case makes a function fail."""

import pytest

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from aliquot.model.times import seconds
from tests.support.builders.objects import owned_by
from tests.support.builders.teams import asking, filling, many, node_with, pod_group, queue, running
from tests.support.faults import fail_for
from tests.support.planning import NOW, inputs_of, plan

READ = "aliquot.cluster.sync.state:read_pod"
RESOLVE = "aliquot.cluster.sync.state:with_job"
PRICE = "aliquot.engine.state.pricing:Pricing.price"
PLACE = "aliquot.engine.state.session:Session.place_at"
LEDGER = "aliquot.engine.ledger.ledger:named_loads"
CHARGE = "aliquot.engine.ledger.ledger:NodeInfo.charge_of"
START = seconds(NOW)


@pytest.fixture
def failing(monkeypatch, pod_errors):
    return lambda *arguments, **options: fail_for(monkeypatch.setattr, *arguments, **options)


def engine_with(*objects):
    return load(Engine(EngineOptions()), inputs_of(objects), NOW, fair_over_time=False).engine


def placed(engine, after=0):
    return [placement.pod.name for placement in engine.decide(START + after).placements]


@pytest.mark.parametrize("owned", [False, True])
@pytest.mark.parametrize(
    ("target", "after"),
    [(READ, False), (RESOLVE, False), (PRICE, False), (PLACE, True), (LEDGER, True), (CHARGE, True)],
)
def test_the_other_pods_get_every_card(failing, pod_errors, target, after, owned):
    failing(target, "bad", after=after)
    pods = [asking(name, "q") for name in ("a", "bad", "c", "d")]
    result = plan(node_with(3), queue("q", 3), [owned_by(each, "Job", "j") if owned else each for each in pods])
    assert sorted(card for name in result.placed for card in result.cards(name)) == ["n-0", "n-1", "n-2"]
    assert result.why("bad").startswith("SchedulerError: Aliquot failed while")
    assert result.why("bad").endswith("(ZeroDivisionError: injected)")
    assert (result.queues["q"]["allocated"], [error.name for error in pod_errors]) == (3, ["bad"])


def test_a_half_placed_gang_is_undone(failing, pod_errors):
    failing(PLACE, "g-2", after=True)
    result = plan(node_with(3), pod_group("g", 3), many(3, "g", group="g", priority=9), asking("wide", gpu=3))
    assert list(result.placed) == ["wide"]
    assert [entry["reason"] for entry in result.pending.values()] == ["GangIncomplete"] * 2 + ["SchedulerError"]


def test_nobody_is_evicted_for_a_pod_that_fails(failing, pod_errors):
    failing(PLACE, "bad", after=True)
    result = plan(node_with(1), running("old", "n-0"), asking("bad", priority=9), asking("next"))
    assert (result.evicted, result.placed, result.pending["bad"]["reason"]) == ({}, {}, "SchedulerError")


@pytest.mark.parametrize(
    "targets", [[READ], [RESOLVE], [READ, "aliquot.manifests.readers.unreadable:read_pod"], [LEDGER], [CHARGE]]
)
def test_a_bound_pod_that_fails_keeps_its_card(failing, pod_errors, targets):
    for target in targets:
        failing(target, "bad", times=1, after=True)
    result = plan(node_with(2), running("bad", "n-0"), many(2, "p", priority=9))
    assert (result.cards("p-0"), list(result.pending), result.evicted) == (["n-1"], ["p-1"], {})
    assert [text for text in result.warnings if text.startswith("Pod default/bad: Aliquot failed while reading")]


@pytest.mark.parametrize(
    "target", ["aliquot.engine.explain.pending:Explainer._alone", "aliquot.cluster.messages.unschedulable:describe"]
)
def test_the_other_pods_are_still_explained(failing, pod_errors, target):
    failing(target, "bad")
    result = plan(node_with(1), asking("bad", gpu=2), asking("other", gpu=3))
    assert "failed while explaining" in result.why("bad")
    assert result.pending["other"]["reason"] == "GpuCount"


def test_a_parked_pod_is_tried_again_after_a_backoff_that_doubles(failing, pod_errors):
    failing(PLACE, "bad", times=2)
    engine = engine_with(node_with(1), asking("bad"))
    as_read = engine.view.pods["default/bad"]
    assert (placed(engine), engine.view.next_timer) == ([], START + 10)
    engine.set_pod(as_read)
    assert (placed(engine, 9), len(engine.take_errors())) == ([], 1)
    assert (placed(engine, 10), placed(engine, 29), len(engine.take_errors())) == ([], [], 1)
    assert placed(engine, 30) == ["bad"]


def test_a_parked_pod_is_tried_again_when_it_changes(failing, pod_errors):
    failing(PLACE, "bad", times=1)
    engine = engine_with(node_with(1), asking("bad"))
    assert placed(engine) == []
    engine.set_pod(engine_with(asking("bad", labels={"mended": "true"})).view.pods["default/bad"])
    assert placed(engine, 1) == ["bad"]


def test_a_nominee_that_fails_to_start_holds_up_no_other(failing, pod_errors):
    engine = engine_with(
        node_with(2), filling("n", range(2), "old"), asking("a", priority=9), asking("bad", priority=9)
    )
    assert len(engine.decide(START).eviction_plans) == 2
    failing(PLACE, "bad", after=True)
    for at in range(2):
        engine.remove_pod(f"default/old-{at}")
    decisions = engine.decide(START + 1)
    assert ([each.pod.name for each in decisions.placements], decisions.withdrawn) == (["a"], ["default/bad"])
    assert engine.view.pods["default/bad"].state is PodState.PENDING
    assert [pod.name for pod in engine.view.pods_on("n")] == ["a"]

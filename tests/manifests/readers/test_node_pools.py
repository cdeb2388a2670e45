"""Which nodes a plan leaves out because Karpenter is to replace them."""

from datetime import datetime

import pytest

from aliquot.manifests.api.values import Malformed
from aliquot.manifests.core.cron import read_schedule
from tests.support.builders.karpenter import node_claim, node_pool
from tests.support.builders.objects import granted, node, pod, with_meta
from tests.support.planning import plan

ANY_TAINT = {"tolerations": [{"operator": "Exists"}]}


def is_open(*budgets):
    return "p" in plan(node("a", 16000), node_claim("a"), node_pool(*budgets), pod("p", gpu=1)).placed


def test_a_drifted_node_takes_no_pod_whatever_it_tolerates():
    result = plan(node("a", 16000), node_claim("a"), node_pool(), pod("p", gpu=1, spec=ANY_TAINT))
    assert result.why("p").startswith("Taint: every node it could use is tainted, or is to be replaced by Karpenter")
    assert plan(node("a", 16000), node_claim("a", drifted=False), node_pool(), pod("p", gpu=1)).placed


def test_a_deleted_node_takes_no_pod():
    deleted = with_meta(node("a", 16000), deletionTimestamp="2026-06-01T11:00:00Z")
    assert "to be replaced" in plan(deleted, pod("p", gpu=1, spec=ANY_TAINT)).why("p")


def test_one_that_its_budget_keeps_is_the_last_resort():
    fleet = node("a", 16000), granted("x", "a-0", 1000), node("b", 16000)
    frozen = node_claim("a"), node_pool({"nodes": "0"})
    assert plan(*fleet, pod("p", gpu=1, mem=1000)).node("p") == "a"
    assert plan(*fleet, *frozen, pod("p", gpu=1, mem=1000)).node("p") == "b"


@pytest.mark.parametrize(
    ("budgets", "kept"),
    [
        ([{"nodes": "0%"}], True),
        ([{"nodes": "1%"}], False),
        ([{"nodes": "5"}, {"nodes": "0"}], True),
        ([{"nodes": "0", "reasons": ["Underutilized", "Empty"]}], False),
        ([{"nodes": "0", "reasons": ["Drifted"]}], True),
        # The plan is made on a Monday at noon.
        ([{"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "8h"}], True),
        ([{"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "3h"}], False),
        ([{"nodes": "1", "schedule": "0 9 * * someday", "duration": "3h", "reasons": ["Empty"]}], True),
    ],
)
def test_the_budgets_that_keep_a_drifted_node(budgets, kept):
    assert is_open(*budgets) == kept


def test_an_unreadable_budget_is_named():
    [warning] = plan(node("a", 16000), node_claim("a"), node_pool({"nodes": "some"})).warnings
    assert "NodePool gpu: spec.disruption.budgets[0].nodes" in warning


@pytest.mark.parametrize(
    ("schedule", "last"),
    [
        ("@hourly", "2026-06-01T12:00"),
        ("@weekly", "2026-05-31T00:00"),
        ("*/7 * * * *", "2026-06-01T12:07"),
        ("5/20 3,11 * * ?", "2026-06-01T11:45"),
        ("30 22 * * FRI", "2026-05-29T22:30"),
        ("0 0 20 * sat", "2026-05-30T00:00"),
        ("0 0 30 * mon-tue/2", "2026-06-01T00:00"),
        ("0 0 20 jan-mar *", "2026-03-20T00:00"),
        ("0 0 29 2 *", "2024-02-29T00:00"),
    ],
)
def test_when_a_schedule_was_last_due(schedule, last):
    now, last = (datetime.fromisoformat(f"{text}Z").timestamp() for text in ("2026-06-01T12:10", last))
    read = read_schedule("schedule", schedule)
    assert (read.fired_within(now - last, now), read.fired_within(now - last + 1, now)) == (False, True)


@pytest.mark.parametrize("schedule", ["", "* * * *", "60 * * * *", "*/0 * * * *", "5-1 * * * *", "* * * * 7", "@never"])
def test_what_is_no_schedule(schedule):
    with pytest.raises(Malformed, match="a cron schedule"):
        read_schedule("schedule", schedule)

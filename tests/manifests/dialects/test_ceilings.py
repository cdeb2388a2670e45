"""Ceilings: how a pod asks for one, how the grant records it, and what is said where it has no effect."""

import json

import pytest

from aliquot.manifests.dialects import native
from aliquot.model.cards import Grant
from tests.support.builders.ceilings import ceilings, elastic, granted_ceiling
from tests.support.builders.claims import dra_node, exactly, gpu_class, wanting
from tests.support.builders.objects import (
    CEILING,
    GRANTS,
    HAMI_ALLOCATED,
    container,
    granted,
    labelled_node,
    node,
    pod,
    workload,
)
from tests.support.builders.remote import divided, mig_node
from tests.support.builders.teams import asking, queue
from tests.support.planning import plan, plan_of_snapshot

NOT_APPLIED = f"the annotation {CEILING} is not applied"


def test_a_grant_keeps_its_version_and_names_a_ceiling_only_where_it_has_one():
    grants = {"main": (Grant("GPU-a", 4000, 0, ceiling_mib=9000), Grant("GPU-b", 4000, 0))}
    text = native.write_grants(grants)
    assert json.loads(text) == {
        "version": 1,
        "containers": {
            "main": [
                {"uuid": "GPU-a", "memory_mib": 4000, "cores": 0, "ceiling_mib": 9000},
                {"uuid": "GPU-b", "memory_mib": 4000, "cores": 0},
            ]
        },
    }
    assert native.read_grants(text) == grants


@pytest.mark.parametrize(
    "request_",
    [
        {"mem": 4000},
        {"gpu": 1, "percent": 25},
        {"annotations": {"gpu-fraction": "0.25"}},
        {"annotations": {"gpu-memory": "4000"}},
    ],
)
def test_a_slice_in_either_dialect_gets_its_ceiling_and_other_tools_see_the_grant(request_):
    result = plan(node("a", 16000), elastic(pod("p", **request_), 9000))
    written = result.placed["p"]["annotations"]
    assert native.read_grants(written[GRANTS]) == {"main": (Grant("GPU-a-0", 4000, 0, ceiling_mib=9000),)}
    assert written[HAMI_ALLOCATED] == "GPU-a-0,NVIDIA,4000,0:;"
    assert result.warnings == []


@pytest.mark.parametrize(
    ("text", "mib"), [("card", 16000), (" card ", 16000), ("9k", 9000), ("8Gi", 8192), ("20000", 16000), ("1Pi", 16000)]
)
def test_a_ceiling_is_in_the_units_of_gpumem_and_ends_at_the_card(text, mib):
    assert ceilings(plan(node("a", 16000), elastic(pod("p", mem=4000), text)), "p") == [mib]


@pytest.mark.parametrize("text", ["", "0", "-5", "9000.5", "lots", "50%", "8GB", "9" * 5000])
def test_a_ceiling_that_cannot_be_read_keeps_its_pod_waiting_and_no_other(text):
    result = plan(node("a", 16000), elastic(pod("p", mem=4000), text), pod("other", mem=4000))
    assert f"{CEILING} must be `card`, or an amount of memory" in result.why("p")
    assert (result.pending["p"]["reason"], list(result.placed)) == ("InvalidRequest", ["other"])


def test_a_ceiling_below_the_request_is_an_error():
    result = plan(node("a", 16000), elastic(pod("p", mem=4000), 16))
    assert f"{CEILING} must be above the 4000 MiB that the pod requests, not '16'" in result.why("p")


def test_a_running_pod_counts_whatever_its_ceiling_says():
    result = plan(node("a", 16000), elastic(granted("old", "a-0", 12000), "lots"), pod("p", mem=4001))
    assert result.pending["p"]["reason"] == "GpuMemory"
    assert ["must be `card`" in text for text in result.warnings] == [True]


def test_each_container_and_each_card_has_a_ceiling_of_its_own():
    containers = container("wide", gpu=2, mem=1000), container("large", mem=12000), container("proxy")
    result = plan(node("a", 8000, 16000), elastic(pod("p", *containers), 10000))
    assert (sorted(ceilings(result, "p", "wide")), ceilings(result, "p", "large")) == ([8000, 10000], [None])
    text = f"{NOT_APPLIED} to container large: its grant of 12000 MiB is not below the ceiling"
    assert result.warnings == [f"test: Pod p: {text}"]


@pytest.mark.parametrize(
    ("cluster", "request_", "cause"),
    [
        (node("a", 16000), {"gpu": 1}, "it has all of its card's memory"),
        (node("a", 16000), {"cores": 30}, "it has all of its card's memory"),
        (node("a", 0), {"gpu": 1}, "it has all of its card's memory"),
        (mig_node("a", divided("a", 0, "1g.10gb")), {"nvidia.com/mig-1g.10gb": 1}, "a MIG instance is given whole"),
    ],
)
def test_a_request_that_leaves_nothing_to_borrow_draws_a_warning(cluster, request_, cause):
    result = plan(cluster, elastic(pod("p", **request_)))
    assert ceilings(result, "p") == [None]
    assert result.warnings == [f"test: Pod p: {NOT_APPLIED} to container main: {cause}"]


@pytest.mark.parametrize(
    ("cluster", "request_", "ceiling", "cause"),
    [
        (node("a", 16000), {"percent": 75}, 9000, "its grant of 12000 MiB is not below the ceiling"),
        (node("a", 16000), {"mem": 16000}, "card", "it has all of its card's memory"),
        (mig_node("a", divided("a", 0, "1g.10gb")), {"mem": 4000}, "card", "a MIG instance is given whole"),
    ],
)
def test_a_plan_warns_when_the_chosen_card_leaves_nothing_to_borrow(cluster, request_, ceiling, cause):
    result = plan(cluster, elastic(pod("p", **request_), ceiling))
    assert ceilings(result, "p") == [None]
    assert result.warnings == [f"Pod default/p: {NOT_APPLIED} to container main: {cause}"]


def test_a_claim_and_a_pod_with_no_gpu_have_no_ceiling():
    claiming = [elastic(each) if each["kind"] == "Pod" else each for each in wanting("p", card=exactly())]
    result = plan(gpu_class(), dra_node("a", 1), claiming, elastic(pod("web", cpu=1)))
    assert result.placed.keys() == {"p", "web"}
    assert [f"and 1 more: {NOT_APPLIED}: no container asks for a slice" in text for text in result.warnings] == [True]


def test_a_misspelt_or_misplaced_ceiling_draws_a_warning():
    pods = pod("a", mem=1, annotations={"nvidia.com/gpumem-ceiling": "card"}), pod("b", mem=1, labels={CEILING: "card"})
    first, second = plan(labelled_node("n", 1), *pods).warnings
    assert first.endswith(f"did you mean {CEILING}?") and second.endswith("no effect as a label; it is an annotation")


def test_a_snapshot_keeps_ceilings_and_bans():
    old = granted_ceiling(granted("old", "a-1", 8000), 16000)
    cluster = node("a", 16000, 16000), granted("fixed", "a-0", 8000), old, queue("strict", allowCeilings=False)
    free, banned = (plan_of_snapshot(*cluster, elastic(asking("p", name, mem=2000))) for name in (None, "strict"))
    assert (free.cards("p"), ceilings(free, "p"), ceilings(banned, "p")) == (["a-1"], [16000], [None])


def test_a_ceiling_in_a_workload_is_not_taken_for_a_request():
    result = plan(node("a", 16000), workload("Deployment", "d", elastic(pod("", mem=4000), 9000), replicas=1))
    assert (ceilings(result, "d-0"), result.warnings) == ([9000], [])

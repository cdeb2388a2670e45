"""Cards and running pods as other tools describe them."""

import pytest

from tests.support.builders.objects import (
    GRANTS,
    HAMI_ALLOCATED,
    HAMI_REGISTER,
    bare_node,
    container,
    granted,
    hami_node,
    labelled_node,
    node,
    pod,
    with_meta,
)
from tests.support.builders.teams import queue
from tests.support.planning import plan


def room_for(mib, *cluster):
    """Whether exactly that much is the most that a new pod can get on one card."""
    fits = [bool(plan(*cluster, pod("probe", mem=amount)).placed) for amount in (mib, mib + 1) if amount]
    return fits == [True, False][-len(fits) :]


def by_hami(record, *containers, init=(), on="a", name="old"):
    return pod(name, *containers, init=init, on=on, annotations={HAMI_ALLOCATED: record})


def test_pods_placed_by_hami_are_counted_in_all_three_layouts():
    old_form = bare_node("c", annotations={HAMI_REGISTER: "GPU-c,10,15360,100,NVIDIA-Tesla T4,0,true:"})
    apps, init = (container("proxy"), container("app", gpu=1, mem=10000)), [container("setup")]
    running = [
        by_hami(f"{padding}GPU-{at},NVIDIA,10000,0:;", *apps, init=init, on=at, name=f"old-{at}")
        for at, padding in zip("abc", ("", ";", ";;"), strict=True)
    ]
    result = plan(hami_node("a"), hami_node("b"), old_form, *running, *(pod(f"new-{n}", mem=5000) for n in range(4)))
    assert sorted(map(result.node, result.placed)) == ["a", "b", "c"]
    assert list(result.pending) == ["new-3"]


@pytest.mark.parametrize(
    ("record", "free"),
    [
        pytest.param("GPU-a,NVIDIA,9000,0:;GPU-a,NVIDIA,4000,0:;;", 6360, id="init and app: the peak"),
        pytest.param("GPU-a,NVIDIA,4000,0:;,,0,0:;", 11360, id="from before init containers got cards"),
        pytest.param("GPU-a,NVIDIA,9000,0,extra:;GPU-a,NVIDIA,4000,0,extra:;", 6360, id="a fifth field"),
        pytest.param("GPU-a,NVIDIA,5000,0:;GPU-a,NVIDIA,5000,0:;", 5360, id="pairs with nothing: the sum"),
        pytest.param("GPU-a[1-2],NVIDIA,9728,14:;GPU-a[1-2],NVIDIA,4864,14:;", 5632, id="MIG suffix"),
        pytest.param("nonsense", 6360, id="unreadable: from the requests"),
    ],
)
def test_hami_records_are_paired_with_containers(record, free):
    old = by_hami(record, container("app", gpu=1, mem=4000), container("plain"), init=[container("i", gpu=1, mem=9000)])
    assert room_for(free, hami_node("a"), old)


def test_the_nine_field_register_form():
    register = "GPU-y,10,8000,100,NVIDIA-T4,0,true,1,hami-core:GPU-x,10,9000,100,NVIDIA-T4,0,false,0,hami-core:"
    assert room_for(8000, bare_node("a", annotations={HAMI_REGISTER: register}))


def test_a_registered_card_with_no_health_is_unhealthy():
    assert plan(hami_node("a", health=False), pod("p", mem=1)).pending["p"]["reason"] == "GpuUnhealthy"


def test_our_annotation_wins_over_hamis():
    assert room_for(9000, node("a", 9000, annotations=hami_node("a")["metadata"]["annotations"]))


@pytest.mark.parametrize(
    "cards",
    [
        "{",
        '{"version": 2, "cards": []}',
        '{"version": 1, "cards": [{"uuid": "x"}]}',
        '{"version": 1, "cards": [{"uuid": "x", "index": 0, "model": "T4", "memory_mib": -1}]}',
    ],
)
def test_a_node_with_unreadable_cards_stops_no_other(cards):
    broken = node("a", 16000, annotations={"aliquot.io/cards": cards})
    assert "aliquot.io/cards" in plan(broken, pod("p", gpu=1)).why("p")
    result = plan(broken, node("b", 16000), pod("p", gpu=1))
    assert result.node("p") == "b"
    assert "Node a" in result.warnings[0]


def test_cards_from_nvidias_labels_have_an_index_for_a_uuid():
    result = plan(labelled_node("a", 2), pod("whole", gpu=1), *(pod(f"x-{n}", percent=50) for n in range(3)))
    assert result.placed["whole"]["containers"] == {
        "main": [{"uuid": None, "memory_mib": 16000, "cores": 100, "index": 0}]
    }
    assert [result.placed[f"x-{n}"]["containers"]["main"][0]["index"] for n in range(2)] == [1, 1]
    assert list(result.pending) == ["x-2"]


@pytest.mark.parametrize(("devices", "usable"), [(8, 2), (1, 1), (0, 0)])
def test_time_sliced_and_withdrawn_devices(devices, usable):
    assert len(plan(labelled_node("a", 2, devices=devices), *(pod(f"p{n}", gpu=1) for n in range(3))).placed) == usable


def test_cards_of_unknown_size_are_given_only_whole():
    fleet = bare_node("a", room={"nvidia.com/gpu": 2})
    result = plan(fleet, pod("half", percent=50), *(pod(f"whole-{n}", gpu=1) for n in range(3)))
    assert (list(result.placed), result.pending["half"]["reason"]) == (["whole-0", "whole-1"], "GpuSizeUnknown")


@pytest.mark.parametrize(
    "part",
    [{"mem": 1}, {"percent": 99}, {"annotations": {"gpu-fraction": "0.5"}}, {"annotations": {"gpu-memory": "1"}}],
)
def test_an_agents_card_with_no_memory_figure_is_never_sliced(part):
    assert plan(node("a", 0), pod("p", **part)).why("p") == (
        "GpuSizeUnknown: needs part of 1 card whose memory size is known; the best node, a, has 0, "
        "and a card of unknown size is given only whole"
    )
    assert plan(node("a", 0, 16000), pod("p", **part)).cards("p") == ["a-1"]


@pytest.mark.parametrize("whole", [{"gpu": 1}, {"percent": 100}, {"cores": 30}, {"gpu": 1, "cores": 0}])
def test_an_agents_card_with_no_memory_figure_takes_one_pod_and_costs_one_card(whole):
    result = plan(node("a", 0), queue("default", 1), pod("p", **whole), pod("q", **whole))
    assert (list(result.placed), result.queues["default"]["allocated"]) == (["p"], 1)
    ((_, mib, cores),) = result.grants("p")
    assert not plan(node("a", 0), granted("p", "a-0", mib, cores, gpu=1), pod("q", **whole)).placed


@pytest.mark.parametrize("fleet", [node("a", 16000, 16000, 16000), labelled_node("a", 3)])
def test_pods_with_no_record_are_counted_from_their_requests(fleet):
    old = pod("old", container(gpu=2), init=[container("setup", gpu=1)], on="a")
    assert list(plan(fleet, old, pod("p", gpu=1), pod("q", mem=1)).pending) == ["q"]


def test_a_pod_with_no_record_is_assumed_to_be_where_it_fits():
    assert room_for(15000, node("a", 16000, 16000), granted("slice", "a-0", 1000), pod("old", gpu=1, on="a"))


def test_a_record_of_a_card_that_the_node_lacks_is_still_counted():
    assert room_for(6000, node("a", 16000), granted("old", "a-7", 10000))


def kai_card(group, fraction, uuid=None):
    labels = {"runai-gpu-group": group}
    found = {"run.ai/reserve_for_gpu_index": uuid} if uuid else {}
    yield pod(f"r-{group}", gpu=1, on="a", namespace="kai-resource-reservation", labels=labels, annotations=found)
    for number in range(2):
        yield pod(f"{group}-{number}", on="a", labels=labels, annotations={"gpu-fraction": fraction})


def test_a_card_shared_by_kai_is_counted_once():
    cluster = [labelled_node("a", 2), *kai_card("g", "0.3")]
    assert list(plan(*cluster, pod("p", gpu=1), pod("q", gpu=1)).placed) == ["p"]
    assert room_for(6400, *cluster, pod("other", gpu=1, on="a"))


def test_kais_groups_are_different_cards():
    assert room_for(12800, labelled_node("a", 2), *kai_card("g", "0.1"), *kai_card("h", "0.2"))


def test_kais_reservation_names_the_card():
    assert plan(node("a", 16000, 16000), *kai_card("g", "0.1", "GPU-a-1"), pod("p", gpu=1)).cards("p") == ["a-0"]


@pytest.mark.parametrize(
    ("change", "free"),
    [
        (lambda old: old | {"status": {"phase": "Succeeded"}}, 16000),
        (lambda old: old | {"status": {"phase": "Failed"}}, 16000),
        (lambda old: with_meta(old, deletionTimestamp="2026-06-01T11:00:00Z"), 6000),
        (lambda old: with_meta(old, annotations={GRANTS: "{"}), 6000),
        (lambda old: with_meta(old, annotations={GRANTS: '{"version": 1, "containers": {}}'}), 6000),
    ],
)
def test_when_a_pod_holds_its_grant(change, free):
    assert room_for(free, node("a", 16000), change(granted("old", "a-0", 10000)))


def test_a_record_on_an_unbound_pod_is_ignored():
    gated = granted("old", "a-0", 10000, spec={"nodeName": None, "schedulingGates": [{"name": "later"}]})
    assert room_for(16000, node("a", 16000), gated)

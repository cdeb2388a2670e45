"""What fits on a card, and what a pod that does not is told."""

from itertools import permutations

import pytest

from tests.support.builders.objects import container, granted, hami_node, node, pod
from tests.support.planning import plan

MUTEX = {"hami.io/gpu-scheduler-policy": "mutex"}
NUMA = {"nvidia.com/numa-bind": "true"}


def test_a_card_is_never_overfilled():
    result = plan(node("a", 46068), *(pod(f"p-{n}", annotations={"gpu-memory": "2000"}) for n in range(24)))
    assert (len(result.placed), list(result.pending)) == (23, ["p-23"])


@pytest.mark.parametrize("apps", [*permutations([container("small", mem=10000), container("large", mem=20000)])])
def test_containers_are_fitted_together(apps):
    result = plan(node("a", 24000, 16000), pod("pair", *apps))
    assert (result.cards("pair", "large"), result.cards("pair", "small")) == (["a-0"], ["a-1"])


def test_a_fit_that_largest_first_would_miss():
    apps = [container(f"c{at}", mem=mib) for at, mib in enumerate([5000, 4000, 3000, 3000, 3000, 2000])]
    assert "p" in plan(node("a", 10000, 10000), pod("p", *apps)).placed


def test_init_containers_run_in_turn():
    staged = pod("staged", container(mem=4000), init=[container(f"step-{n}", mem=10000) for n in range(3)])
    result = plan(node("a", 16000), staged, pod("beside", mem=6000), pod("too-late", mem=1))
    assert list(result.pending) == ["too-late"]


def test_a_sidecar_runs_beside_the_app():
    both = pod("both", container(mem=9000), init=[container("helper", sidecar=True, mem=9000)])
    assert "need 18000 MiB at the same time" in plan(node("a", 16000), both).why("both")


def test_a_sidecar_runs_beside_later_init_containers_only():
    sidecar, setup = container("helper", sidecar=True, mem=9000), container("setup", mem=9000)
    assert "p" in plan(node("a", 16000), pod("p", init=[setup, sidecar])).placed
    assert "p" in plan(node("a", 16000), pod("p", init=[sidecar, setup])).pending


@pytest.mark.parametrize("card_policy", ["", "binpack", "spread"])
def test_an_init_container_reuses_the_pods_card(card_policy):
    annotations = {"hami.io/gpu-scheduler-policy": card_policy}
    asking = pod("p", container(mem=4000), init=[container("setup", mem=10000)], annotations=annotations)
    result = plan(node("a", 16000, 16000, 16000), granted("old", "a-0", 11000), asking)
    assert result.cards("p") == result.cards("p", "setup") != ["a-0"]


def test_numa_bind_keeps_a_containers_cards_together():
    cards = node("a", {"numa": 0}, {"numa": 1}, {"numa": 1})
    assert plan(cards, pod("p", gpu=2, annotations=NUMA)).cards("p") == ["a-1", "a-2"]


def test_oversubscribed_compute_is_not_exclusive():
    result = plan(hami_node("a", devcore=200), *(pod(name, mem=100, cores=100) for name in "pqr"))
    assert list(result.pending) == ["r"]


def awkward(name, cards):
    return node(name, *(16000 - at for at in range(cards)))


# Eight cards of about 16000 MiB cannot hold these, though no count or sum shows it: a large one shares with nothing.
HARD = [container(f"c{at}", mem=mib + at) for at, mib in enumerate([11000] * 4 + [5400] * 9)]


def test_a_search_that_cannot_end_is_cut_short_and_stops_nobody():
    result = plan(awkward("a", 8), pod("hopeless", *HARD), pod("small", mem=1))
    assert (result.pending["hopeless"]["reason"], list(result.placed)) == ("SearchLimit", ["small"])


def test_a_pod_whose_search_was_cut_short_is_still_accounted_for():
    fleet = [node(name, *(16000 - at - 9 * ord(name) % 50 for at in range(8))) for name in "abcd"] + [awkward("z", 9)]
    result = plan(*fleet, pod("hard", *HARD), *(pod(f"later-{at}", gpu=8) for at in range(4)))
    assert "hard" in result.placed.keys() | result.pending.keys()


def test_plainly_impossible_nodes_do_not_use_up_the_search():
    fleet = [node(name, *(16000 - at - ord(name) for at in range(8))) for name in "abcdef"] + [awkward("z", 9)]
    assert plan(*fleet, pod("p", *(container(f"c{at}", mem=8100 + at) for at in range(9)))).node("p") == "z"


def test_containers_that_do_not_fit_together_are_told_what_is_short():
    both = pod("p", container("a", mem=1, cores=60), container("b", mem=1, cores=60))
    assert "need 120 percent of compute at the same time; at best, a has 100 free" in plan(node("a", 16000), both).why(
        "p"
    )


@pytest.mark.parametrize(
    ("cluster", "asking", "why"),
    [
        ([], {"gpu": 1}, "NoNodes: needs a node; the cluster has 0"),
        ([node("a")], {"gpu": 1}, "GpuCount: needs 1 card; 0 of 1 node have any"),
        (
            [node("a", 16000, 16000)],
            {"gpu": 4, "percent": 5},
            "GpuCount: needs 4 distinct cards on one node; the largest node, a, has 2",
        ),
        (
            [node("a", 48000), node("b", 48000), granted("x", "a-0", 40000), granted("y", "b-0", 38784)],
            {"mem": 40000},
            "GpuMemory: needs 40000 MiB on one card; the most free is 9216 MiB, on b",
        ),
        (
            [node("a", 16000), granted("x", "a-0", 1)],
            {"mem": 40000},
            "GpuMemory: needs 40000 MiB on one card; the most free is 15999 MiB, on a, "
            "and the largest card has 16000 MiB",
        ),
        (
            [node("a", 16000, 16000), granted("x", "a-0", 9000)],
            {"gpu": 2, "percent": 50},
            "GpuMemory: needs 8000 MiB (50%) on each of 2 cards; the best node, a, has 1, "
            "and its next card has 7000 MiB free",
        ),
        (
            [node("a", 16000), granted("x", "a-0", 1, 80)],
            {"mem": 1, "cores": 30},
            "GpuCores: needs 30% of compute on one card; the most free is 20%, on a",
        ),
        (
            [node("a", 16000), granted("x", "a-0", 1, 100)],
            {"mem": 1},
            "GpuCores: needs some unpromised compute on one card; the most free is 0%, on a",
        ),
        (
            [node("a", 16000), granted("x", "a-0", 1)],
            {"mem": 1, "cores": 100},
            "GpuExclusive: needs 1 card to itself; the best node, a, has 0, and its next card has 1 container on it",
        ),
        (
            [node("a", 16000), granted("x", "a-0", 1), granted("y", "a-0", 1)],
            {"mem": 1, "annotations": MUTEX},
            "GpuExclusive: needs 1 card to itself; the best node, a, has 0, and its next card has 2 containers on it",
        ),
        (
            [node("a", {"slots": 2}), granted("x", "a-0", 1), granted("y", "a-0", 1)],
            {"mem": 1},
            "GpuSlots: needs a free slot on 1 card; the best node, a, has 0, and its next card has all 2 slots in use",
        ),
        ([node("a", {"healthy": False})], {"mem": 1}, "GpuUnhealthy: needs 1 healthy card; the best node, a, has 0"),
        (
            [node("a", 16000, annotations={"hami.io/device-cordon": "GPU-x, GPU-a-0"})],
            {"mem": 1},
            "GpuCordoned: needs 1 card not cordoned; the best node, a, has 0",
        ),
        (
            [node("a", 16000, model="T4"), node("cpu")],
            {"mem": 1, "annotations": {"nvidia.com/use-gputype": "H100"}},
            "GpuModel: needs 1 card of model H100; the best node, a, has 0 among its T4 "
            "(ruled out: 1 node with too few cards)",
        ),
        (
            [node("a", {"numa": 0}, {"numa": 1})],
            {"gpu": 2, "annotations": NUMA},
            "GpuNuma: needs 2 cards with room on one NUMA node; the best node, a, has 1",
        ),
        (
            [hami_node("a", mode="mig")],
            {"mem": 1},
            "GpuMode: needs 1 card not divided by MIG, or as many instances made in advance; the best node, a, has 0",
        ),
        (
            [node("a", 16000, room={"aliquot.io/slot": 1}), granted("x", "a-0", 1)],
            {"mem": 1},
            "Resource: needs 1 of aliquot.io/slot; the most free is 0, on a",
        ),
    ],
)
def test_reasons_carry_their_numbers(cluster, asking, why):
    assert plan(*cluster, pod("p", **asking)).why("p") == why

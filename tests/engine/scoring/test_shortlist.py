import random
from unittest.mock import patch

import pytest

from aliquot.engine.scoring import shortlist, workload_mix
from aliquot.engine.scoring.fragmentation import FragmentationScore
from tests.support.builders.objects import granted, node, pod
from tests.support.planning import plan

# More nodes than the shortlist holds, each with the gap that suits a slice of 4000 best.
TIGHT = [each for n in range(12) for each in (node(f"t{n}", 16000), granted(f"old-{n}", f"t{n}-0", 12000))]


@pytest.fixture
def every_size_is_rare():
    with patch.object(workload_mix, "_MAX_FIXED_SIZES", 0), patch.object(workload_mix, "_COMMON_ONE_IN", 0):
        yield


def slices(count, seed=1):
    sizes = random.Random(seed).sample(range(500, 12000), count)
    return [pod(f"p{n}", mem=mib) for n, mib in enumerate(sizes)]


@pytest.mark.parametrize(("pods", "is_bounded"), [(300, True), (100, False)])
def test_free_form_slices_are_scored_on_few_cards(pods, is_bounded):
    nodes = [node(f"n{n}", *[16000] * 4) for n in range(40)]
    with patch.object(FragmentationScore, "effect", autospec=True, side_effect=FragmentationScore.effect) as effect:
        assert not plan(*nodes, *slices(pods)).pending
    assert (max(len(call.args[1].rows) for call in effect.call_args_list) <= shortlist.LENGTH) is is_bounded


@pytest.mark.usefixtures("every_size_is_rare")
class TestRareSizes:
    def test_the_gap_that_a_slice_fills_is_found_among_many(self):
        loose = [each for n in range(12) for each in (node(f"a{n}", 16000), granted(f"l{n}", f"a{n}-0", 11000))]
        exact = node("z", 16000, 16000), granted("old", "z-1", 12001)
        assert plan(*loose, *exact, pod("p", mem=3999)).cards("p") == ["z-1"]

    def test_the_full_score_chooses_among_equal_cards(self):
        nodes = node("a", 16000, room={"cpu": 4}), node("b", 16000)
        assert plan(*nodes, pod("first", mem=3000, cpu=4), pod("second", mem=4000, cpu=1)).node("first") == "b"

    def test_a_slice_that_fits_none_of_the_shortlist_is_scored_on_every_node(self):
        cluster = node("z", 16000, 16000), granted("old", "z-1", 12000)
        wanted = pod("p", mem=4000)
        with patch.object(shortlist, "_accepts", return_value=False):
            assert plan(*cluster, wanted).cards("p") == ["z-1"]

    def test_a_preferred_node_wins_although_its_cards_rank_last(self):
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["z"]}]}
        preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
        wanted = pod("p", mem=4000)
        wanted["spec"]["affinity"] = {"nodeAffinity": preferred}
        assert plan(*TIGHT, node("z", 6000), wanted).node("p") == "z"

    def test_the_order_of_the_nodes_does_not_matter(self):
        nodes, pods = [node(f"n{n}", 16000, 24000) for n in range(20)], slices(60)
        first, second = plan(*nodes, *pods), plan(*reversed(nodes), *pods)
        assert [first.cards(f"p{n}") for n in range(60)] == [second.cards(f"p{n}") for n in range(60)]

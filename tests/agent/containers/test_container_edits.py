import pytest
from msgspec import structs

from aliquot.agent.containers.container_edits import cuda_names
from tests.support.agent import CARDS


def with_first(**changes):
    return CARDS | {"GPU-0": structs.replace(CARDS["GPU-0"], **changes)}


@pytest.mark.parametrize(
    ("cards", "names"),
    [
        (CARDS, ["1", "2"]),
        (with_first(model="L4"), ["GPU-2", "GPU-1"]),
        (with_first(healthy=False), ["GPU-2", "GPU-1"]),
        (with_first(parent="GPU-divided"), ["GPU-2", "GPU-1"]),
        ({uuid: CARDS[uuid] for uuid in ("GPU-1", "GPU-2")}, ["GPU-2", "GPU-1"]),
        ({uuid: CARDS[uuid] for uuid in ("GPU-0", "GPU-1")}, ["GPU-2", "GPU-1"]),
    ],
    ids=["alike", "two models", "a fault", "MIG", "one is not listed", "its own has gone"],
)
def test_a_privileged_containers_cards_are_named_by_index_where_cuda_numbers_them_as_nvml_does(cards, names):
    assert cuda_names(["GPU-2", "GPU-1"], cards) == names

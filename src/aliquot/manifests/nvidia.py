"""NVIDIA's device plugin: its resource, and the labels that describe a node's cards."""

from collections.abc import Mapping

from aliquot.manifests.values import Malformed, natural_number
from aliquot.model.cards import DEFAULT_SLOTS, MAX_CARD_MIB, MAX_CARDS_PER_NODE, Card

GPU = "nvidia.com/gpu"
_COUNT = "nvidia.com/gpu.count"
PRODUCT = "nvidia.com/gpu.product"
_MEMORY = "nvidia.com/gpu.memory"
_MIG_PREFIX = "nvidia.com/mig-"


def labelled_cards(labels: Mapping[str, str], allocatable: Mapping[str, int]) -> tuple[Card, ...]:
    """With time-slicing the resource counts each card several times, so the label gives the number if it can."""
    count = natural_number(_COUNT, labels[_COUNT]) if _COUNT in labels else allocatable.get(GPU, 0)
    if not count:
        count = allocatable.get(GPU, 0)
    if count > MAX_CARDS_PER_NODE:
        raise Malformed(f"{count} cards are above the limit of {MAX_CARDS_PER_NODE} a node")
    partitioned = any(resource.startswith(_MIG_PREFIX) for resource in allocatable)
    offered = allocatable.get(GPU, 0 if partitioned else count)
    memory_mib = natural_number(_MEMORY, labels.get(_MEMORY) or "0", most=MAX_CARD_MIB)
    model = labels.get(PRODUCT, "").removesuffix("-SHARED")
    slots = DEFAULT_SLOTS if memory_mib else 1
    return tuple(Card(None, index, model, memory_mib, slots=slots, healthy=index < offered) for index in range(count))

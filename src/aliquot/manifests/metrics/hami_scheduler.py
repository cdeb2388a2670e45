"""The series of HAMi's scheduler: what is granted of each card, to each pod, and under each namespace's quota."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from aliquot.manifests.dialects import hami
from aliquot.manifests.metrics.exposition import Column, Exposition, Values, column, transposed, values
from aliquot.manifests.metrics.hami import Series, as_legacy, card_labels, device_uuid, instance_labels, without
from aliquot.model.cards import ALL_CORES, MILLION, Card, Load
from aliquot.model.pods import Pod
from aliquot.model.queues import NamespaceQuota

_MEMORY_LIMIT = Series("hami_gpu_memory_limit_bytes", "GPUDeviceMemoryLimit", "Memory that the card offers.")
_CORE_LIMIT = Series("hami_gpu_core_limit_ratio", "GPUDeviceCoreLimit", "Percent of compute that the card offers.")
_MEMORY = Series("hami_gpu_memory_allocated_bytes", "GPUDeviceMemoryAllocated", "Memory granted on the card.")
_CORES = Series("hami_gpu_core_allocated_ratio", "GPUDeviceCoreAllocated", "Percent of the card's compute granted.")
_SHARED = Series("hami_gpu_shared_count", "GPUDeviceSharedNum", "Containers that have part of the card.")
_OVERVIEW = Series("hami_node_gpu_overview", "nodeGPUOverview", "Bytes granted on the card.")
_FULLNESS = Series(
    "hami_node_gpu_memory_allocated_ratio", "nodeGPUMemoryPercentage", "Part of the card's memory granted, 0 to 1."
)
_INSTANCE = Series("hami_node_gpu_mig_instance_info", "nodeGPUMigInstance", "1 for each MIG instance that is granted.")
_POD_MEMORY = Series("hami_vgpu_memory_allocated_bytes", "vGPUMemoryAllocated", "Memory granted to the pod.")
_POD_CORES = Series("hami_vgpu_core_allocated_ratio", "vGPUCoreAllocated", "Percent of compute granted to the pod.")
_OLD_POD_MEMORY = Series(None, "vGPUPodsDeviceAllocated", "Bytes granted to the pod.")
_OLD_POD_FULLNESS = Series(None, "vGPUMemoryPercentage", "Part of the card's memory granted to the pod, 0 to 1.")
_OLD_POD_CORES = Series(None, "vGPUCorePercentage", "Percent of compute granted to the pod.")
_QUOTA_USED = Series("hami_resource_quota_used", "QuotaUsed", "MiB or percent of compute granted in the namespace.")
_QUOTA_LIMIT = Series("hami_resource_quota_limit", None, "The namespace's quota, in MiB or percent of compute.")


class NodeLoads(NamedTuple):
    """What is taken of a node's cards, in all and by each pod. Loads are by position in `cards`."""

    name: str
    cards: Sequence[Card]
    used: Sequence[Load]
    pods: Iterable[tuple[Pod, Mapping[int, Load]]]


def add_nodes(page: Exposition, nodes: Iterable[NodeLoads]) -> None:
    """Add the nodes' cards and pods. HAMi needs a UUID, so cards without are left out."""
    of_cards: list[tuple[str, Card, Load]] = []
    of_pods: list[tuple[str, Card, Load, Pod]] = []
    instances: list[tuple[str, Card]] = []
    for node, cards, used, pods in nodes:
        physical = {card.uuid: card for card in cards if card.uuid and not card.profile}
        for uuid, load in _by_physical_card(cards, enumerate(used)).items():
            of_cards.append((node, physical[uuid], load))
        instances += [(node, card) for card, load in zip(cards, used, strict=True) if card.parent and load.slots]
        for pod, loads in pods:
            for uuid, load in _by_physical_card(cards, loads.items()).items():
                of_pods.append((node, physical[uuid], load, pod))
    if of_cards:
        _add_cards(page, *zip(*of_cards, strict=True))
    if instances:
        labels, legacy = map(transposed, zip(*starmap(_instance_labels, instances), strict=True))
        _INSTANCE.add_all(page, labels, values([1] * len(instances)), legacy)
    if of_pods:
        _add_pods(page, *zip(*of_pods, strict=True))


def _by_physical_card(cards: Sequence[Card], loads: Iterable[tuple[int, Load]]) -> dict[str, Load]:
    """Sum loads by physical card. A granted MIG instance takes its share of the parent's compute."""
    sums: dict[str, Load] = {}
    for position, load in loads:
        if uuid := device_uuid(card := cards[position]):
            part = load._replace(cores=card.share * ALL_CORES // MILLION) if card.parent and load.slots else load
            sums[uuid] = sums[uuid].plus(part) if uuid in sums else part
    return sums


def _instance_labels(node: str, instance: Card) -> tuple[dict[str, str], dict[str, str]]:
    """The current and the legacy labels of a MIG instance."""
    card, identity = without(card_labels(node, instance, ""), "device_type"), instance_labels(instance)
    placement, name = {"placement_start": "", "placement_size": ""}, f"{instance.profile}-{instance.uuid}"
    if site := instance.site:
        if site.size is not None:
            placement = {"placement_start": str(site.start or 0), "placement_size": str(site.size)}
        # The legacy series has no other label that tells the compute instances of one GPU instance apart.
        name = f"{instance.profile}-{site.gpu_instance}"
        if site.compute_instance:
            name += f"-{site.compute_instance}"
    return card | identity | placement, as_legacy(card) | {"migname": name}


def _add_cards(page: Exposition, nodes: Sequence[str], cards: Sequence[Card], loads: Sequence[Load]) -> None:
    labels = {
        "node": column(nodes),
        "device_index": column([str(card.index) for card in cards]),
        "device_uuid": column([card.uuid or "" for card in cards]),
        "device_type": column([card.model for card in cards]),
    }
    with_cores = labels | {"device_cores": column([str(card.cores) for card in cards])}
    with_size = with_cores | {"device_memory_limit": column([str(card.memory_mib) for card in cards])}
    memory = values([load.memory_mib << 20 for load in loads])
    _MEMORY_LIMIT.add_all(page, labels, values([card.memory_mib << 20 for card in cards]))
    _CORE_LIMIT.add_all(page, labels, values([card.cores for card in cards]))
    _MEMORY.add_all(page, with_cores, memory)
    _CORES.add_all(page, labels, values([load.cores for load in loads]))
    _SHARED.add_all(page, labels, values([load.slots for load in loads]))
    _OVERVIEW.add_all(page, with_size, memory)
    _FULLNESS.add_all(page, labels, _fullness(cards, loads), as_legacy(without(labels, "device_type")))


def _add_pods(
    page: Exposition, nodes: Sequence[str], cards: Sequence[Card], loads: Sequence[Load], pods: Sequence[Pod]
) -> None:
    """Add each pod's load on one card. As in HAMi, its containers are merged and called container 0."""
    labels: dict[str, Column | str] = {
        "namespace": column([pod.namespace for pod in pods]),
        "pod": column([pod.name for pod in pods]),
        "container_index": "0",
        "device_uuid": column([card.uuid or "" for card in cards]),
    }
    node = column(nodes)
    labels, legacy = labels | {"node": node}, as_legacy(labels) | {"nodename": node}
    with_cores = legacy | {"deviceusedcore": column([str(load.cores) for load in loads])}
    memory, cores = values([load.memory_mib << 20 for load in loads]), values([load.cores for load in loads])
    _POD_MEMORY.add_all(page, labels, memory, legacy)
    _POD_CORES.add_all(page, labels, cores, legacy)
    _OLD_POD_MEMORY.add_all(page, labels, memory, with_cores)
    _OLD_POD_FULLNESS.add_all(page, labels, _fullness(cards, loads), legacy)
    _OLD_POD_CORES.add_all(page, labels, cores, legacy)


def add_quota(page: Exposition, quota: NamespaceQuota, used: Load) -> None:
    figures = (hami.MEMORY, quota.memory_mib, used.memory_mib), (hami.CORES, quota.cores, used.cores)
    for resource, limit, amount in figures:
        if limit is not None:
            labels = {"namespace": quota.namespace, "quota_name": resource}
            legacy = {"quotanamespace": quota.namespace, "quotaName": resource, "limit": str(limit)}
            _QUOTA_USED.add(page, labels | {"limit": str(limit)}, amount, legacy)
            _QUOTA_LIMIT.add(page, labels, limit)


def _fullness(cards: Sequence[Card], loads: Sequence[Load]) -> Values:
    pairs = zip(cards, loads, strict=True)
    return values([load.memory_mib / card.memory_mib if card.memory_mib else None for card, load in pairs])

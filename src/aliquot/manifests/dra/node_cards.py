"""Joins the cards that DRA drivers publish for a node with those of its device plugin. A card is one card."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import structs

from aliquot.manifests.dialects import mig, native, nvidia
from aliquot.manifests.dra.gpus import NVIDIA
from aliquot.model.cards import MAX_CARDS_PER_NODE, MILLION, Card, CardMode
from aliquot.model.claims import DeviceSelector, SelectorError
from aliquot.model.devices import Device
from aliquot.model.nodes import Node, PluginCapability
from aliquot.model.pods import natural_sort_key

_FAULTS = (f"{NVIDIA}/xid", f"{NVIDIA}/gpu-lost")
_ONLY_DRA = "is served only by a DRA driver"
_NOT_DECLARED = (
    f"{_ONLY_DRA}, and no DeviceClass has extendedResourceName: {nvidia.GPU}, which needs the feature gate "
    "DRAExtendedResource; ask with a ResourceClaim instead"
)
_WHOLE_ONLY = f"{_ONLY_DRA}, which gives each container whole cards of its own"
_OUT_OF_REACH = f"{_ONLY_DRA}, and {nvidia.GPU} reaches none of its cards as a whole; ask with a ResourceClaim instead"


def is_plain(device: Device) -> bool:
    """Whether a device can stand for a card that is given whole, with nothing else to check or to count."""
    special = device.requested_counters, device.node_resources, device.skipped_operations, device.compatibility
    return not (device.shareable or any(special))


def whole_cards(devices: Iterable[Device], selectors: tuple[DeviceSelector, ...]) -> dict[str, Device]:
    """Find, by card, the whole device that a claim with only these selectors could be given."""
    found: dict[str, Device] = {}
    for device in devices:
        is_free = is_plain(device) and not device.taints
        with suppress(SelectorError):
            if device.gpu and device.gpu.share == MILLION and is_free and all(s.matches(device) for s in selectors):
                found.setdefault(device.gpu.card, device)
    return found


def with_published_cards(node: Node, devices: list[Device], on_request: Iterable[str] | None) -> Node:
    """Add the cards of these devices to the node, merging those that its device plugin lists too.

    `on_request` names the cards that `nvidia.com/gpu` can reach by a claim. It is None if no class declares that.
    """
    published = _cards(devices)
    has_plugin = any(node.allocatable.get(resource) for resource in (nvidia.GPU, native.SLOT))
    has_plugin |= mig.is_partitioned(node.allocatable)
    own = [card for card in node.cards if has_plugin or (card.uuid and not card.profile)]
    # NVIDIA's plugin names no card, so its cards are taken to be the driver's, in order.
    unnamed = iter(dict.fromkeys(d.gpu.card for d in devices if d.gpu and d.id.driver == NVIDIA))

    def key_of(card: Card) -> str:
        if uuid := card.parent or card.uuid:
            return uuid if uuid in published else ""
        return "" if card.profile else next(unnamed, "")

    cards = [structs.replace(card, claim_key=key_of(card)) for card in own]
    for key in {card.claim_key for card in cards}:
        published.pop(key, None)
    first = max((card.index for card in cards), default=-1) + 1
    cards += [structs.replace(card, index=index) for index, card in enumerate(published.values(), first)]
    cards = cards[:MAX_CARDS_PER_NODE]
    if has_plugin:
        return structs.replace(node, cards=tuple(cards))
    reachable = set(on_request or ())
    cards = [
        structs.replace(card, slots=1, mode=CardMode.SLICED if card.claim_key in reachable else CardMode.CLAIMED)
        for card in cards
    ]
    node = structs.replace(node, cards=tuple(cards))
    if on_request is None:
        return structs.replace(node, capability=PluginCapability.NONE, capability_note=_NOT_DECLARED)
    node = structs.replace(node, allocatable=node.allocatable | {nvidia.GPU: len(cards)})
    return structs.replace(
        node, capability=PluginCapability.BY_CLAIM, capability_note=_WHOLE_ONLY if reachable else _OUT_OF_REACH
    )


def _cards(devices: Sequence[Device]) -> dict[str, Card]:
    """Return the devices' cards, in order of their first device. A card is healthy if one of its devices is."""
    ordered = sorted(devices, key=lambda device: (device.id.driver, device.id.pool, natural_sort_key(device.id.name)))
    parts = {device.gpu.card: device.gpu for device in ordered if device.gpu}
    healthy = {d.gpu.card for d in devices if d.gpu and not (d.taints and any(t.key in _FAULTS for t in d.taints))}
    return {
        key: Card(
            gpu.uuid, 0, gpu.model, gpu.card_mib, slots=1, healthy=key in healthy, mode=CardMode.CLAIMED, claim_key=key
        )
        for key, gpu in parts.items()
    }

"""Recognises the nodes whose cards another device plugin shares, and keeps new pods off what it may have given away."""

import re
from collections.abc import Mapping
from contextlib import suppress

from msgspec import structs

from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import hami_annotations, mig, native, nvidia
from aliquot.model.cards import Card
from aliquot.model.nodes import Node, PluginCapability

# The names under which NVIDIA's, Volcano's and Alibaba's plugins advertise shares of a card.
_SHARES = re.compile(r"nvidia\.com/.*\.shared|(?:volcano\.sh/v?|aliyun\.com/)gpu-.*")
_SIZE_TOLERANCE = 1.05  # a model's name and NVML differ by a few percent


def with_sharing(node: Node, annotations: Mapping[str, str]) -> Node:
    """Correct the node's cards and capability for how its plugin shares them, and say how in `sharing`."""
    shares = {name: count for name, count in sorted(node.allocatable.items()) if count and _SHARES.fullmatch(name)}
    if shares:
        figures = " and ".join(f"{count} of {name}" for name, count in list(shares.items())[:4])
        cards = sum(not card.profile for card in node.cards)
        known = f"{cards} card{'s' if cards > 1 else ''}" if cards else "its cards"
        allocatable = {name: n for name, n in node.allocatable.items() if name not in shares}
        node = structs.replace(node, allocatable=allocatable, has_foreign_shares=True)
        return _closed(node, f"shares {known} as {figures}, which Aliquot cannot trace to a card")
    if not node.cards or node.has_agent or native.CARDS in annotations:
        return node
    if hami_annotations.REGISTER in annotations and node.cards[0].uuid:
        return _unscaled(node)
    count = nvidia.count_cards(node.labels, node.allocatable)
    if not count.discrepancy and (label := nvidia.uncounted_sharing(node.labels)):
        text = f"advertises {count.offered} of {nvidia.GPU}, which are shares by {label}, and no label counts its cards"
        return _closed(structs.replace(node, has_foreign_shares=True), text)
    if count.is_mixed and count.cards == node.allocatable[nvidia.GPU]:  # each device is still a whole card
        return structs.replace(node, sharing=count.discrepancy)
    text = count.discrepancy or _shared_instances(node)
    return _closed(node, text) if text else node


def _closed(node: Node, text: str) -> Node:
    return structs.replace(node, capability=PluginCapability.NONE, capability_note=text, sharing=text)


def _shared_instances(node: Node) -> str:
    for profile in sorted({card.profile for card in node.cards} - {""}):
        resource, instances = mig.PREFIX + profile, sum(card.profile == profile for card in node.cards)
        if node.allocatable.get(resource, 0) > instances:
            return f"advertises {node.allocatable[resource]} of {resource}, and {resource}.count is {instances}"
    return ""


def _unscaled(node: Node) -> Node:
    """Undo HAMi's `deviceMemoryScaling`, by which it registers more than a card has."""
    cards = tuple(structs.replace(card, memory_mib=_real_mib(card, node)) for card in node.cards)
    for registered, real in zip(node.cards, cards, strict=True):
        if registered != real:
            text = f"is registered by HAMi with {registered.memory_mib} MiB for a card that has {real.memory_mib} MiB"
            return structs.replace(_closed(node, text), cards=cards)
    return node


def _real_mib(card: Card, node: Node) -> int:
    """The card's size by NVIDIA's labels, if they describe its model, or else by its name."""
    size = mig.size_in_name(card.model)
    with suppress(Malformed):
        labelled = nvidia.labelled_card(node.labels)
        is_only_model = all(other.model == card.model for other in node.cards)
        if labelled.share == card.share and (is_only_model or labelled.model_name == card.model_name):
            size = labelled.memory_mib or size
    return size if size and card.memory_mib > size * _SIZE_TOLERANCE else card.memory_mib

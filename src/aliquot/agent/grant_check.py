"""Checks, just before a container starts, that its pod's grant fits beside those that the node has admitted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import structs

from aliquot.model.cards import ALL_CORES, Card, CardUse, ContainerPhase, Load, Share, peak_load

Cards = Mapping[str, Card]  # by UUID, in the order of their indexes
Loads = dict[str, Load]


class Cause(StrEnum):
    NO_GRANT = "NoGrant"
    OVERFILL = "Overfill"
    UNKNOWN_CARD = "UnknownCard"
    UNHEALTHY_CARD = "UnhealthyCard"
    NODE_ERROR = "NodeError"
    BORROWED = "MemoryBorrowed"
    CDI_DISABLED = "CdiDisabled"  # it is the runtime that fails the start

    @property
    def needs_another_place(self) -> bool:
        """Whether the pod can never start here. Other causes may pass: a grant is written, or a card recovers."""
        return self in (Cause.OVERFILL, Cause.UNKNOWN_CARD)


class NotStarted(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def pod_loads(cards: Cards, card_uses: Iterable[CardUse]) -> Loads:
    """One pod's peak load on each card. Uses that name no card of the node are left out."""
    shares: dict[str, list[tuple[ContainerPhase, Share]]] = defaultdict(list)
    for use in card_uses:
        if use.uuid and use.uuid in cards:
            shares[use.uuid].append((use.phase, use.share))
    return {uuid: peak_load(cards[uuid], on_card) for uuid, on_card in shares.items()}


def with_instances(cards: Cards, uuid: str) -> set[str]:
    """The UUIDs of a physical card and of its MIG instances."""
    return {uuid, *(key for key, card in cards.items() if card.parent == uuid)}


def total_loads(cards: Cards, pods: Iterable[Sequence[CardUse]]) -> Loads:
    total = dict.fromkeys(cards, Load())
    for card_uses in pods:
        for uuid, load in pod_loads(cards, card_uses).items():
            total[uuid] = total[uuid].plus(load)
    return total


def on_named_cards(cards: Cards, card_uses: Sequence[CardUse], other_loads: Loads) -> tuple[CardUse, ...]:
    """Give each use a UUID and an amount. One that leaves the choice to the node gets a card to itself."""
    by_index = {card.index: uuid for uuid, card in cards.items() if not card.parent}
    named: list[CardUse] = []
    for use in sorted(card_uses, key=lambda use: (use.uuid is None and use.index is None, use.phase)):
        if use.uuid is None and use.index is None:
            uuid: str | None = _free_card(cards, use, named, other_loads)
        else:
            uuid = use.uuid or by_index.get(use.index or 0)
        if uuid is None or uuid not in cards:
            where = use.uuid or f"card {use.index}"
            raise NotStarted(Cause.UNKNOWN_CARD, f"the grant names {where}, which this node does not offer")
        if use.container and any((other.container, other.uuid) == (use.container, uuid) for other in named):
            raise NotStarted(Cause.NO_GRANT, f"the grant of container {use.container} names {uuid} twice")
        named.append(_placed(use, cards[uuid]))
    return tuple(named)


def check_room(cards: Cards, card_uses: Sequence[CardUse], admitted: Loads) -> None:
    """Raise NotStarted if the uses do not fit beside the admitted load."""
    for uuid, load in pod_loads(cards, card_uses).items():
        card, others = cards[uuid], admitted[uuid]
        sizes = (card.memory_mib, card.cores, card.slots)
        for unit, wanted, held, size in zip((" MiB", "% of compute", " slots"), load, others, sizes, strict=True):
            if wanted and wanted + held > size:
                cause = f"the grant takes {wanted}{unit} of {uuid}, where other pods hold {held} of {size}"
                raise NotStarted(Cause.OVERFILL, cause)


def is_whole(cards: Cards, use: CardUse, *, requested_whole: bool) -> bool:
    """Whether a container has its card's memory to itself, so that a limit would protect nobody.

    A whole card's grant is less than its size while the host holds some. The compute instances of one GPU instance
    share its memory.
    """
    if (card := cards.get(use.uuid or "")) is None:
        return False
    if card.parent:
        places = [(each.parent, each.site.gpu_instance) for each in cards.values() if each.site]
        return card.site is None or places.count((card.parent, card.site.gpu_instance)) == 1
    return use.share.memory_mib >= card.memory_mib or (requested_whole and use.share.cores == ALL_CORES)


def can_borrow(use: CardUse) -> bool:
    """A MIG instance lends nothing: where several share memory, NVML does not show which of them holds it."""
    return use.ceiling_mib > use.share.memory_mib and not (use.uuid or "").startswith("MIG-")


def _placed(use: CardUse, card: Card) -> CardUse:
    """A MIG instance has its own compute, so it needs no limit."""
    share = Share(use.share.memory_on(card.memory_mib), cores=0 if card.parent else use.share.cores)
    return structs.replace(use, share=share, uuid=card.uuid, index=None)


def _free_card(cards: Cards, use: CardUse, earlier: list[CardUse], other_loads: Loads) -> str:
    """The pod's own cards come first, so that a later container reuses an init container's."""
    own = {other.uuid for other in earlier}
    for uuid in sorted(cards, key=lambda uuid: uuid not in own):
        card = cards[uuid]
        if card.healthy and card.profile == use.share.profile and not other_loads[uuid].slots:
            load = pod_loads(cards, [*earlier, _placed(use, card)])[uuid]
            if load.fits(card):
                return uuid
    what = f"a MIG instance of the profile {use.share.profile}" if use.share.profile else "a whole card"
    raise NotStarted(Cause.OVERFILL, f"container {use.container} was granted {what}, and none is free")

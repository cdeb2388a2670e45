"""Cards, the shares of them that containers request, and the shares that containers hold."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

MAX_CARDS_PER_NODE = 256
MAX_CARD_MIB = 10_000_000
DEFAULT_SLOTS = 32
ALL_CORES = 100
MILLION = 1_000_000
# The unit of `Share.portion`: as fine as it can be while a portion times MAX_CARD_MIB fits in 64 bits.
WHOLE_PORTION = 10**11


class CardMode(StrEnum):
    """How a card is divided."""

    SLICED = "sliced"
    MPS = "mps"
    MIG = "mig"  # it is a MIG instance, which is given only whole
    DIVIDED = "divided"  # into MIG instances; it takes no pod itself
    REMOTE = "remote"  # it belongs to a server, and is used only over the network
    CLAIMED = "claimed"  # only a DRA driver serves it


_TAKES_NO_POD = (CardMode.DIVIDED, CardMode.REMOTE)


def nominal_share(profile: str) -> int:
    """Estimate a MIG profile's part of its card, in millionths, from its name. Any other name counts as a whole."""
    named = re.search(r"([1-7])g\.", profile)
    return int(named[1]) * MILLION // 7 if named else MILLION


def model_name(model: str) -> str:
    """Normalize a model. NVIDIA's label has hyphens where the driver has spaces, and HAMi repeats the vendor."""
    return model.replace("-", " ").removeprefix("NVIDIA ").removeprefix("NVIDIA ") or "an unknown model"


class CardKind(NamedTuple):
    """The properties by which a card is charged and scored. Cards of one kind are interchangeable."""

    memory_mib: int
    model: str
    cores: int
    share: int = MILLION
    profile: str = ""
    resource: str = ""


class MigPlacement(Struct, frozen=True, gc=False):
    """Where a MIG instance is on its parent. It only labels metrics."""

    gpu_instance: int
    compute_instance: int
    start: int | None = None  # in slices of memory; the driver tells only a privileged caller
    size: int | None = None


class Card(Struct, frozen=True, gc=False):
    """A physical GPU, or a MIG instance of one."""

    uuid: str | None  # None where only the number of cards is known
    index: int
    model: str
    memory_mib: int  # 0 where the size is unknown; such a card is only given whole
    cores: int = ALL_CORES
    slots: int = DEFAULT_SLOTS
    numa: int = 0
    healthy: bool = True
    cordoned: bool = False
    mode: CardMode = CardMode.SLICED
    claim_key: str = ""  # set where a DRA driver publishes it: `GpuPart.card` of its devices
    profile: str = ""  # of a MIG instance
    parent: str | None = None  # the UUID of the card that a MIG instance is part of
    share: int = MILLION  # of a physical card, in millionths
    links: tuple[tuple[str, int], ...] = ()  # how good its link to each other card is, by UUID; higher is better
    site: MigPlacement | None = None
    cause: str = ""  # why it is not healthy, as its agent says
    is_observed: bool = False  # only an observer knows its UUID, so no pod can choose it by that
    resource: str = ""  # by which pods ask for it, if it is another vendor's; empty for NVIDIA's

    @property
    def model_name(self) -> str:
        return model_name(self.model)

    @property
    def kind(self) -> CardKind | None:
        """The card's kind, or None if it takes no pod."""
        if not self.healthy or self.cordoned or self.mode in _TAKES_NO_POD:
            return None
        return CardKind(self.memory_mib, self.model, self.cores, self.share, self.profile, self.resource)


class Share(Struct, frozen=True, order=True, gc=False):
    """Part of one card. Its memory is either an amount or a portion of whichever card it lands on."""

    memory_mib: int = 0
    portion: int = 0
    cores: int = 0
    profile: str = ""  # set where it must be a MIG instance of this profile

    @property
    def takes_all_memory(self) -> bool:
        return self.portion == WHOLE_PORTION

    def memory_on(self, card_mib: int) -> int:
        if not self.portion:
            return self.memory_mib
        # A portion never rounds down to nothing: a limit of 0 means "no limit" to those who read it.
        return card_mib * self.portion // WHOLE_PORTION or min(card_mib, 1)


WHOLE_CARD = Share(portion=WHOLE_PORTION, cores=ALL_CORES)


class ContainerPhase(Struct, frozen=True, order=True, gc=False):
    """When a container runs. The default is an app container, which starts after every init container."""

    start: int = 1 << 30  # for init containers and sidecars, the position among them
    transient: bool = False  # a plain init container, which ends before the next one starts


APP = ContainerPhase()


def peak(amounts: Iterable[tuple[ContainerPhase, int]]) -> int:
    """Return the most that a pod's containers use at one time, as Kubernetes adds up init containers and sidecars."""
    by_phase: dict[ContainerPhase, int] = {}
    for phase, amount in amounts:
        by_phase[phase] = by_phase.get(phase, 0) + amount
    long_running = highest = 0
    for phase in sorted(by_phase):
        if phase.transient:
            highest = max(highest, long_running + by_phase[phase])
        else:
            long_running += by_phase[phase]
    return max(highest, long_running)


class GpuRequest(Struct, frozen=True, order=True, gc=False):
    """What one container requests: the same share of each of `count` distinct cards."""

    count: int
    share: Share
    phase: ContainerPhase = APP


class Grant(Struct, frozen=True, gc=False):
    """What a container is given on one card. With neither `uuid` nor `index`, the node picks the card."""

    uuid: str | None
    memory_mib: int
    cores: int
    index: int | None = None
    profile: str = ""  # set for a MIG instance
    ceiling_mib: int = 0  # what it may hold by borrowing; at or below `memory_mib`, as 0 is, it borrows nothing
    resource: str = ""  # as in its `Card`

    @property
    def share(self) -> Share:
        if self.uuid is None and self.index is None:
            return Share(portion=WHOLE_PORTION, profile=self.profile) if self.profile else WHOLE_CARD
        return Share(self.memory_mib, 0, self.cores)


class CardUse(Struct, frozen=True, gc=False):
    """What a placed container occupies on one card, and all that is known of which card that is."""

    container: str | None  # None where the record does not say
    share: Share
    phase: ContainerPhase = APP
    uuid: str | None = None
    index: int | None = None
    group: str | None = None  # uses with the same group are on one card, across the pods of a node
    ceiling_mib: int = 0  # as in its `Grant`
    resource: str = ""  # as in its `Card`


class Load(NamedTuple):
    """An amount of one card."""

    memory_mib: int = 0
    cores: int = 0
    slots: int = 0

    def fits(self, card: Card) -> bool:
        return self.memory_mib <= card.memory_mib and self.cores <= card.cores and self.slots <= card.slots

    def plus(self, other: Self, times: int = 1) -> "Load":
        (mib, cores, slots), (more_mib, more_cores, more_slots) = self, other
        # Every change of the ledger comes through here, and `Load(...)` would take as long again.
        return tuple.__new__(Load, (mib + times * more_mib, cores + times * more_cores, slots + times * more_slots))


def peak_load(card: Card, shares: list[tuple[ContainerPhase, Share]]) -> Load:
    """Return what a pod takes from a card on which its containers have these shares."""
    if len(shares) == 1:
        share = shares[0][1]
        return tuple.__new__(Load, (share.memory_on(card.memory_mib), share.cores, 1))  # as in `Load.plus`
    return Load(
        peak((phase, share.memory_on(card.memory_mib)) for phase, share in shares),
        peak((phase, share.cores) for phase, share in shares),
        peak((phase, 1) for phase, _ in shares),
    )


Loads = dict[int, Load]  # by the card's position on the node


def card_cost(card: Card | CardKind, load: Load) -> int:
    """The larger of the shares of memory and of compute, in millionths. A MIG instance costs all of its share."""
    if card.share < MILLION or card.profile:
        return card.share
    return _larger_share(load, card.memory_mib, card.cores)


@lru_cache(maxsize=4096)
def _larger_share(load: Load, memory_mib: int, cores: int) -> int:
    memory = load.memory_mib * MILLION // memory_mib if memory_mib else MILLION
    return min(max(memory, load.cores * MILLION // max(cores, 1)), MILLION)


_NEARLY_ALL = 950_000


def least_instance_share(share: Share) -> int:
    """Return the smallest MIG instance that serves the share's portion, in millionths of a card.

    A portion is of the physical card, and even the largest MIG instance is a little smaller than that.
    """
    return share.portion * _NEARLY_ALL // WHOLE_PORTION


def suits(share: Share, kind: CardKind) -> bool:
    """Whether an idle card of this kind is large enough, and of the right profile."""
    if share.profile:
        return kind.profile == share.profile
    return kind.memory_mib >= share.memory_mib and (not kind.profile or kind.share >= least_instance_share(share))

"""An immutable snapshot of the node's GPU containers, which the event loop passes to the hardware thread."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from aliquot.agent.containers.store import Files
from aliquot.agent.host.cgroups import Origin
from aliquot.model.cards import CardUse


class GpuContainer(NamedTuple):
    """A running container that has a grant."""

    namespace: str
    pod: str
    name: str
    queue: str
    card_uses: tuple[CardUse, ...]  # in the order of the cards in its files
    files: Files | None  # None if another plugin started it, so that it does not run under our shim
    report_only: bool
    always_paced: bool = False  # its compute limit binds also while no other container wants the card
    whole: frozenset[str] = frozenset()  # the cards that it has to itself, on which its memory has no limit
    ceilings: Mapping[str, int] = MappingProxyType({})  # in MiB, for the cards on which it borrows and lends


class Account(NamedTuple):
    """Who is charged for card time."""

    namespace: str
    queue: str
    model: str


class FixedGrant(NamedTuple):
    """The memory of one pod on one card that is never lent."""

    pod_uid: str
    pod: str  # as NAMESPACE/NAME
    peak_mib: int
    mib: Mapping[str, int]  # by container


class Hold(NamedTuple):
    """Memory that a container is about to be given, by the card's UUID. Borrowers must leave all of it."""

    pod_uid: str
    container: str
    mib: Mapping[str, int]


class RunningContainers(NamedTuple):
    by_origin: Mapping[Origin, GpuContainer]
    counted_pods: frozenset[str]  # UIDs of the pods that the scheduler counts on a card
    granted: Mapping[Account, float]  # in cards
    is_server: bool = False  # its cards are used over the network, through processes that have no grant
    # Containers that may start at any moment, and that their pod's status does not show as running. They have no ID.
    starting: Sequence[tuple[Origin, GpuContainer]] = ()
    fixed_grants: Mapping[str, Sequence[FixedGrant]] = MappingProxyType({})  # by the card's UUID
    elastic_cards: frozenset[str] = frozenset()  # those on which a container has a ceiling
    holds: Sequence[Hold] = ()

    def under_shim(self) -> list[tuple[Origin, GpuContainer]]:
        """The containers that run under the shim, or may start to."""
        return [(origin, each) for origin, each in (*self.by_origin.items(), *self.starting) if each.files]


NO_CONTAINERS = RunningContainers({}, frozenset(), {})

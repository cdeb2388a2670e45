"""A pod, as far as placement cares, and the decision to place one."""

import re

from msgspec import Struct, structs

from aliquot.model.cards import Ask, Grant, Hold
from aliquot.model.filters import CardFilter, NodeFilter, Repulsion
from aliquot.model.nodes import CPU
from aliquot.model.policy import Preference
from aliquot.model.refusals import Refusal


class Shape(Struct, frozen=True, cache_hash=True):
    """All that decides where a pod fits and which place is best. Pods of one shape share that work."""

    resources: tuple[tuple[str, int], ...] = ()  # what the kubelet counts, sorted by name
    asks: tuple[Ask, ...] = ()  # sorted, so that the order of app containers cannot matter
    nodes: NodeFilter = NodeFilter()
    cards: CardFilter = CardFilter()
    same_numa: bool = False  # each container's cards share a NUMA node
    unshared: bool = False  # each container wants cards that nothing else uses yet
    preference: Preference = Preference()

    @property
    def cpu_milli(self) -> int:
        return next((amount for name, amount in self.resources if name == CPU), 0)

    @property
    def most_cards(self) -> int:
        return max((ask.count for ask in self.asks), default=0)


class Pod(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    shape: Shape
    askers: tuple[str, ...] = ()  # the container behind each of `shape.asks`
    containers: tuple[str, ...] = ()  # all of them, init containers first
    labels: dict[str, str] = {}
    priority: int = 0
    created: float = 0.0
    node: str | None = None
    holds: tuple[Hold, ...] = ()
    repulsions: tuple[Repulsion, ...] = ()
    blocked: Refusal | None = None  # why an unbound pod cannot even be tried
    stale_record: bool = False  # unbound, yet annotated with cards: the Binding must overwrite that

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


Grants = dict[str, tuple[Grant, ...]]


class Placement(Struct, frozen=True):
    pod: Pod
    node: str
    grants: Grants

    def bound_pod(self) -> Pod:
        """The pod as it will be once the placement is carried out."""
        holds = tuple(
            Hold(container, grant.share, ask.span, grant.uuid, grant.index)
            for container, ask in zip(self.pod.askers, self.pod.shape.asks, strict=True)
            for grant in self.grants[container]
        )
        return structs.replace(self.pod, node=self.node, holds=holds, stale_record=False)


_DIGITS = re.compile(r"[0-9]+")


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts worker-2 before worker-10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name), name

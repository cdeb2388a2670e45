"""Allocates devices on one node to a shape's claims, beside what other claims and slices hold."""

from collections.abc import Mapping, Sequence

from aliquot.engine.capacity.search_limits import STEPS_PER_NODE, OutOfSteps
from aliquot.engine.dra.allocator import Allocator, Choice, Solution
from aliquot.engine.dra.claims import ClaimTracker
from aliquot.engine.dra.counters import Counters, DeviceUse
from aliquot.model.cards import MILLION, Card, CardMode, Load
from aliquot.model.claims import SubRequest
from aliquot.model.nodes import Node
from aliquot.model.pods import Shape

_FIRST_TRY_STEPS = 300


def steps_for_node(left_for_pod: int) -> int:
    """Return the step limit for a node. Once the pod's steps are used up, it allows little more than a first try."""
    return max(min(left_for_pod, STEPS_PER_NODE), _FIRST_TRY_STEPS)


def closed_cards(node: Node, slices: Sequence[Load]) -> frozenset[str]:
    """Return the cards that take no claim: those that hold a slice, and those that their agent has withdrawn."""
    pairs = zip(node.cards, slices, strict=True)
    return frozenset(card.claim_key for card, load in pairs if card.claim_key and (load.slots or _is_withdrawn(card)))


def _is_withdrawn(card: Card) -> bool:
    return card.mode is CardMode.REMOTE or (card.mode is not CardMode.CLAIMED and (card.cordoned or not card.healthy))


class NodeAllocator:
    """Allocates claims on one node, and is valid until that node's pods or claims change."""

    def __init__(
        self,
        claims: ClaimTracker,
        node: Node,
        views: Sequence[Counters],
        closed: frozenset[str],
        requested: Mapping[str, int] | None,
    ) -> None:
        """`requested` is what pods use of the node's resources. With None, devices may take any amount of those."""
        self.extra_steps = 0  # steps beyond a first try
        self._claims = claims
        self._node = node
        self._views = views
        self._closed = closed
        self._requested = requested

    def solve(self, shape: Shape, steps: int) -> Solution | None:
        """Return an allocation for each claim, or None if they do not fit. Raises OutOfSteps."""
        allocator = Allocator(shape.claims, self.choice, self._views, shape.claim_gpu_limits, self.room(shape), steps)
        try:
            return allocator.solve(self._node.name)
        finally:
            self.extra_steps += max(steps - allocator.steps - _FIRST_TRY_STEPS, 0)

    def room(self, shape: Shape) -> dict[str, int] | None:
        """Return how much of each of the node's resources the shape's devices may take."""
        if (requested := self._requested) is None or not self._claims.devices.take_resources:
            return None
        own, allocatable = dict(shape.resources), self._node.allocatable.items()
        left = {name: max(amount - requested.get(name, 0) - own.get(name, 0), 0) for name, amount in allocatable}
        return left | dict(shape.pod_level_room)

    def solve_or_give_up(self, shape: Shape, steps: int) -> Solution | None:
        try:
            return self.solve(shape, steps)
        except OutOfSteps:
            return None

    def free_devices(self, alternative: SubRequest) -> list[DeviceUse]:
        if alternative.devices.server:
            return self._claims.free_servers(alternative.devices, self._views)
        uses = self._claims.devices.matches_on(alternative.devices, self._node).usable
        if alternative.admin:
            return list(uses)
        free = [use for use in uses if use.card not in self._closed]
        for view in self._views:
            free = list(filter(view.has_room, free))
        return free

    def choice(self, alternative: SubRequest, rank: int) -> Choice | None:
        """Return the free devices for an alternative, most preferred first, or None if there are too few."""
        if self._node.advertises(alternative.unless_advertised):
            return Choice(alternative, (), 0, rank)
        free, count = self.free_devices(alternative), alternative.count
        if not free:
            return None
        if count is None:
            devices = self._claims.devices
            has_all = len(free) == devices.matches_on(alternative.devices, self._node).matching
            is_known = has_all and not devices.pool_problem_on(self._node)
            return Choice(alternative, free, len(free), rank) if is_known else None
        if len(free) < count and all(use.consumed is None for use in free):
            return None
        if any(use.cost < MILLION for use in free) or self._views[0] is not self._claims.soon:
            free.sort(key=self._preference)
        return Choice(alternative, free, count, rank)

    def _preference(self, use: DeviceUse) -> tuple[bool, bool, int]:
        """Sort devices: no attaching first, then no eviction, then the fullest card, which leaves others whole."""
        attaches = bool(use.device and use.device.ready_conditions)
        needs_eviction = self._views[0] is not self._claims.soon and not self._claims.soon.has_room(use)
        return attaches, needs_eviction, -self._views[0].drawn(use.card)

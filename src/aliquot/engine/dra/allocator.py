"""Finds devices on one node for all of a pod's claims together.

Taking requests one at a time can reject claims that fit, so this backtracks. Of devices that are equivalent for every
request only one is tried at each point, which keeps a search over ordinary cards short.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from aliquot.engine.capacity.search_limits import OutOfSteps
from aliquot.engine.dra.counters import Counters, DeviceUse
from aliquot.model.claims import MAX_DEVICES_PER_CLAIM, Allocation, ClaimSpec, Constraint, DeviceResult, SubRequest
from aliquot.model.devices import Attribute, Device, values_of
from aliquot.model.selectors import NodeTerm, on_model, only_node


class Choice(NamedTuple):
    """An alternative, and the devices that are free for it before the pod has taken any."""

    alternative: SubRequest
    uses: Sequence[DeviceUse]
    wanted: int
    rank: int  # its index among its request's alternatives


class Solution(NamedTuple):
    allocations: tuple[Allocation, ...]  # one for each claim
    rank: int  # 0 where each request has its first alternative
    cards: frozenset[str]


class _Pick(NamedTuple):
    alternative: SubRequest
    use: DeviceUse
    request: int


class _Option(NamedTuple):
    claim: int
    request: int  # its index among all the pod's requests
    choice: Choice


class Allocator:
    def __init__(
        self,
        specs: Sequence[ClaimSpec],
        choices: Callable[[SubRequest, int], Choice | None],
        views: Sequence[Counters],
        gpu_limits: Sequence[tuple[str, int]],
        room: Mapping[str, int] | None,
        steps: int,
    ) -> None:
        """A device must have room in each of `views`. `gpu_limits` bound the GPU taken, of one model or of any.

        `room`, if given, bounds what the devices take of the node's own resources.
        """
        self._room = room
        self.steps = steps
        self._specs = specs
        requests = ((claim, request) for claim, spec in enumerate(specs) for request in spec.requests)
        self._options = [
            [_Option(claim, at, choice) for rank, each in enumerate(request) if (choice := choices(each, rank))]
            for at, (claim, request) in enumerate(requests)
        ]
        self._bases = views
        self._gpu_limits = gpu_limits
        self._gave_up = False
        self._equivalence: dict[Hashable, Hashable] = {}

    def solve(self, node: str) -> Solution | None:
        """Return an allocation for each claim, or None if they do not fit. Raises OutOfSteps."""
        fixed = [alternatives[0] for alternatives in self._options if len(alternatives) == 1]
        if not all(self._options) or not self._choose(fixed, [each for each in self._options if len(each) > 1]):
            if self._gave_up:
                raise OutOfSteps
            return None
        cards = frozenset(p.use.card for picks in self._picks for p in picks if p.use.card and not p.alternative.admin)
        allocations = tuple(_allocation(sorted(picks, key=lambda pick: pick.request), node) for picks in self._picks)
        return Solution(allocations, sum(option.choice.rank for option in self._chosen), cards)

    def _choose(self, chosen: list[_Option], open_requests: list[list[_Option]]) -> bool:
        """Fix each request's alternative before its devices, so that no choice of device forces a later alternative."""
        # Where there are alternatives, one that cannot be met may use only half of the remaining steps.
        if not self._search(chosen, self.steps // 2 if any(len(each) > 1 for each in self._options) else self.steps):
            return False
        return not open_requests or any(self._choose([*chosen, each], open_requests[1:]) for each in open_requests[0])

    def _search(self, options: list[_Option], steps: int) -> bool:
        sizes = [0] * len(self._specs)
        for option in options:
            sizes[option.claim] += option.choice.wanted
        self.steps -= 1
        self._floor = max(self.steps - steps, 0)
        self._chosen = self._hardest_first(options) if len(options) > 1 else options
        self._views = [Counters(counters) for counters in self._bases]
        self._gpu_left = dict(self._gpu_limits)
        self._room_left = defaultdict(int, self._room or {})
        self._picks: list[list[_Pick]] = [[] for _ in self._specs]
        try:
            if self.steps < 0:
                raise OutOfSteps
            return max(sizes, default=0) <= MAX_DEVICES_PER_CLAIM and self._satisfy_from(0)
        except OutOfSteps:
            self._gave_up = True
            return False

    def _hardest_first(self, options: list[_Option]) -> list[_Option]:
        """Order the requests by fewest devices to spare, each followed by those that share a constraint with it."""
        left = sorted(options, key=lambda option: len(option.choice.uses) - option.choice.wanted)
        ordered: list[_Option] = []
        constrained: set[tuple[int, str]] = set()
        while left:
            option = next((o for o in left if (o.claim, o.choice.alternative.name) in constrained), left[0])
            ordered.append(option)
            left = [each for each in left if each is not option]
            for constraint in self._specs[option.claim].constraints:
                if option.choice.alternative.name in constraint.covers:
                    constrained.update((option.claim, name) for name in constraint.covers)
        return ordered

    def _satisfy_from(self, at: int) -> bool:
        return at == len(self._chosen) or self._pick(at, self._chosen[at].choice.wanted, 0)

    def _pick(self, index: int, left: int, start: int) -> bool:
        if not left:
            return self._satisfy_from(index + 1)
        claim, request, (alternative, uses, _, _) = self._chosen[index]
        # A request with a count may take several shares of one device.
        repeats = alternative.count is not None and not alternative.admin
        ends = len(uses) if repeats and any(use.consumed is not None for use in uses) else len(uses) - left + 1
        tried: set[Hashable] = set()
        for at in range(start, ends):
            use = uses[at]
            self.steps -= 1
            if self.steps < self._floor:
                raise OutOfSteps
            if not self._allows(claim, alternative, use) or (tried and self._equivalence_key(use) in tried):
                continue
            self._count(claim, _Pick(alternative, use, request), 1)
            if self._pick(index, left - 1, at + (not repeats or use.consumed is None)):
                return True
            self._count(claim, _Pick(alternative, use, request), -1)
            tried.add(self._equivalence_key(use))
        return False

    def _allows(self, claim: int, alternative: SubRequest, use: DeviceUse) -> bool:
        picks = self._picks[claim]
        # Admin access ignores other claims, but gives no device twice within its own.
        if any(other.id == use.id and (each.admin or alternative.admin) for each, other, _ in picks):
            return False
        if not alternative.admin:
            if not all(counters.has_room(use) for counters in self._views):
                return False
            if any(_cost_on(model, use) > left for model, left in self._gpu_left.items()):
                return False
            if any(amount > self._room_left[name] for name, amount in self._node_costs(alternative, use)):
                return False
        constraints = self._specs[claim].constraints
        return all(_satisfies(each, picks, use) for each in constraints if alternative.name in each.covers)

    def _count(self, claim: int, pick: _Pick, times: int) -> None:
        alternative, use, _ = pick
        if times > 0:
            self._picks[claim].append(pick)
        else:
            self._picks[claim].pop()
        if not alternative.admin:
            for counters in self._views:
                counters.add(use, times)
            for model in self._gpu_left:
                self._gpu_left[model] -= times * _cost_on(model, use)
            for name, amount in self._node_costs(alternative, use):
                self._room_left[name] -= times * amount

    def _node_costs(self, alternative: SubRequest, use: DeviceUse) -> Sequence[tuple[str, int]]:
        if self._room is None or use.device is None:
            return ()
        return use.device.node_costs(use.consumed, alternative.containers)

    def _equivalence_key(self, use: DeviceUse) -> Hashable:
        """Return a key that is equal for two free devices that could swap places in any solution."""
        if not self._equivalence:
            choices = [option.choice for alternatives in self._options for option in alternatives]
            constraints = [constraint for spec in self._specs for constraint in spec.constraints]
            any_admin = any(choice.alternative.admin for choice in choices)
            traits: dict[Hashable, list[Hashable]] = {}
            for at, choice in enumerate(choices):  # an attribute may be derived for one request alone
                for each in choice.uses:
                    is_plain = each.consumed is None and not (any_admin or (each.device and each.device.has_counters))
                    own = (each.costs, *self._node_costs(choice.alternative, each)) if is_plain else each.id
                    traits.setdefault(each.id, []).append((at, own, *(_value(c, each) for c in constraints)))
            self._equivalence = {device_id: tuple(found) for device_id, found in traits.items()}
        return self._equivalence[use.id]


def _cost_on(model: str, use: DeviceUse) -> int:
    return on_model(use.costs, model) if model else use.cost


def _value(constraint: Constraint, use: DeviceUse) -> Attribute | None:
    return use.device.attributes.get(constraint.attribute) if use.device else None


def _satisfies(constraint: Constraint, picks: list[_Pick], use: DeviceUse) -> bool:
    """A match needs one value that all the devices have. Distinct devices have no value in common, pair by pair."""
    if (value := _value(constraint, use)) is None:
        return False
    own = values_of(value)
    picked = (_value(constraint, other) for each, other, _ in picks if each.name in constraint.covers)
    others = map(values_of, filter(None, picked))
    return all(map(own.isdisjoint, others)) if constraint.distinct else bool(own.intersection(*others))


def _allocation(picks: list[_Pick], node: str) -> Allocation:
    results = tuple(
        DeviceResult(
            each.name, use.id, use.cost if use.card else 0, each.admin, use.consumed, use.server, use.requested
        )
        for each, use, _ in picks
    )
    return Allocation(results, node_selector_of([pick.use.device for pick in picks if pick.use.device], node))


def node_selector_of(devices: list[Device], node: str) -> tuple[NodeTerm, ...] | None:
    """Return the terms for the nodes that can use all these devices, once they are allocated for `node`."""
    if any(device.node is not None or device.binds_to_node for device in devices):
        return only_node(node)
    terms = [term for device in devices for term in device.node_selector or ()]
    labels = tuple(dict.fromkeys(requirement for term in terms for requirement in term.labels))
    fields = tuple(dict.fromkeys(requirement for term in terms for requirement in term.fields))
    return (NodeTerm(labels, fields),) if terms else None

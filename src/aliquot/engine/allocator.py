"""Finds devices on one node for all of a pod's claims together.

Taking requests one at a time can refuse claims that fit, so this backtracks. Of devices that are alike to every
request only one is tried at each point, which keeps a search over ordinary cards short.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from aliquot.engine.arrange import OutOfSteps
from aliquot.engine.charges import on_model
from aliquot.engine.usage import Usage, Use
from aliquot.model.claims import MOST_DEVICES_PER_CLAIM, Allocation, Alternative, ClaimSpec, Constraint, Result
from aliquot.model.devices import Attribute, Device
from aliquot.model.filters import NodeTerm, only_node


class Choice(NamedTuple):
    """An alternative, and the devices that are free for it before the pod has taken any."""

    alternative: Alternative
    uses: Sequence[Use]
    wanted: int
    rank: int  # its place among its request's alternatives


class Solution(NamedTuple):
    allocations: tuple[Allocation, ...]  # one for each claim
    rank: int  # 0 where each request has its first alternative
    cards: frozenset[str]


class _Pick(NamedTuple):
    alternative: Alternative
    use: Use


class Allocator:
    def __init__(
        self,
        specs: Sequence[ClaimSpec],
        choices: Callable[[Alternative, int], Choice | None],
        usages: Sequence[Usage],
        budget: Sequence[tuple[str, int]],
        steps: int,
    ) -> None:
        """A device must have room in each of `usages`. `budget` bounds the GPU taken, of one model or of any."""
        self.steps = steps
        self._specs = specs
        self._requests = [
            (claim, [choice for rank, each in enumerate(request) if (choice := choices(each, rank))])
            for claim, spec in enumerate(specs)
            for request in spec.requests
        ]
        self._usages = [Usage(usage) for usage in usages]
        self._budget = dict(budget)
        self._picks: list[list[_Pick]] = [[] for _ in specs]
        self._rank = 0
        self._likeness: dict[Hashable, Hashable] = {}

    def solve(self, node: str) -> Solution | None:
        """Raises OutOfSteps."""
        if not all(choices for _, choices in self._requests) or not self._meet(0):
            return None
        cards = frozenset(use.card for picks in self._picks for each, use in picks if use.card and not each.admin)
        return Solution(tuple(_allocation(picks, node) for picks in self._picks), self._rank, cards)

    def _meet(self, request: int) -> bool:
        if request == len(self._requests):
            return True
        claim, choices = self._requests[request]
        for choice in choices:
            if len(self._picks[claim]) + choice.wanted <= MOST_DEVICES_PER_CLAIM:
                self._rank += choice.rank
                if self._pick(request, choice, choice.wanted, 0):
                    return True
                self._rank -= choice.rank
        return False

    def _pick(self, request: int, choice: Choice, left: int, start: int) -> bool:
        if not left:
            return self._meet(request + 1)
        claim, (alternative, uses, _, _) = self._requests[request][0], choice
        # A request with a count may take several shares of one device.
        repeats = alternative.count is not None and not alternative.admin
        ends = len(uses) if repeats and any(use.consumed is not None for use in uses) else len(uses) - left + 1
        tried: set[Hashable] = set()
        for at in range(start, ends):
            use = uses[at]
            self.steps -= 1
            if self.steps < 0:
                raise OutOfSteps
            if not self._allows(claim, alternative, use) or (tried and self._like(use) in tried):
                continue
            self._count(claim, alternative, use, 1)
            if self._pick(request, choice, left - 1, at + (not repeats or use.consumed is None)):
                return True
            self._count(claim, alternative, use, -1)
            tried.add(self._like(use))
        return False

    def _allows(self, claim: int, alternative: Alternative, use: Use) -> bool:
        picks = self._picks[claim]
        # Admin access ignores other claims, but gives no device twice within its own.
        if any(other.id == use.id and (each.admin or alternative.admin) for each, other in picks):
            return False
        if not alternative.admin:
            if not all(usage.has_room(use) for usage in self._usages):
                return False
            if any(_cost_on(model, use) > room for model, room in self._budget.items()):
                return False
        constraints = self._specs[claim].constraints
        return all(_holds(each, picks, use) for each in constraints if alternative.name in each.covers)

    def _count(self, claim: int, alternative: Alternative, use: Use, times: int) -> None:
        if times > 0:
            self._picks[claim].append(_Pick(alternative, use))
        else:
            self._picks[claim].pop()
        if not alternative.admin:
            for usage in self._usages:
                usage.add(use, times)
            for model in self._budget:
                self._budget[model] -= times * _cost_on(model, use)

    def _like(self, use: Use) -> Hashable:
        """Equal for two free devices that could swap places in any solution."""
        if not self._likeness:
            choices = [choice for _, choices in self._requests for choice in choices]
            accepted = [{use.id for use in choice.uses} for choice in choices]
            constraints = [constraint for spec in self._specs for constraint in spec.constraints]
            any_admin = any(choice.alternative.admin for choice in choices)
            for each in (each for choice in choices for each in choice.uses):
                traits = *(each.id in ids for ids in accepted), *(_value(c, each) for c in constraints)
                is_plain = each.consumed is None and not each.counters and not any_admin
                self._likeness[each.id] = (each.costs, traits) if is_plain else each.id
        return self._likeness[use.id]


def _cost_on(model: str, use: Use) -> int:
    return on_model(use.costs, model) if model else use.cost


def _value(constraint: Constraint, use: Use) -> Attribute | None:
    return use.device.attributes.get(constraint.attribute) if use.device else None


def _holds(constraint: Constraint, picks: list[_Pick], use: Use) -> bool:
    value = _value(constraint, use)
    others = (_value(constraint, other) for each, other in picks if each.name in constraint.covers)
    return value is not None and all((other == value) != constraint.distinct for other in others)


def _allocation(picks: list[_Pick], node: str) -> Allocation:
    results = tuple(
        Result(each.name, use.id, bool(use.card), each.admin, use.consumed, use.device.server if use.device else None)
        for each, use in picks
    )
    return Allocation(results, reach_of([use.device for _, use in picks if use.device], node))


def reach_of(devices: list[Device], node: str) -> tuple[NodeTerm, ...] | None:
    """The nodes that can use all these devices, once they are allocated for `node`."""
    if any(device.node is not None or device.binds_to_node for device in devices):
        return only_node(node)
    terms = [term for device in devices for term in device.reach or ()]
    labels = tuple(dict.fromkeys(requirement for term in terms for requirement in term.labels))
    fields = tuple(dict.fromkeys(requirement for term in terms for requirement in term.fields))
    return (NodeTerm(labels, fields),) if terms else None

"""Computes what a pod is charged against its queue and its namespace, and sums the charges."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct, structs

from aliquot.model.cards import (
    MILLION,
    Card,
    CardKind,
    CardMode,
    Load,
    Loads,
    Share,
    card_cost,
    nominal_share,
    peak,
    suits,
)
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.pods import MOVED, NOMINATED, PENDING, RUNNING, Pod, PodState, Shape, added
from aliquot.model.queues import Resource
from aliquot.model.selectors import model_matches, on_model

# The positions in `Charge.figures` after the three resources: those again for non-preemptible pods, and then
# GPU memory and compute as a namespace's quota counts them.
NON_PREEMPTIBLE = len(Resource)
MIB = 2 * NON_PREEMPTIBLE
CORES = MIB + 1
FIGURES = CORES + 1

Models = tuple[tuple[str, int], ...]
_STATES = range(len(PodState))


class Charge(Struct, frozen=True, gc=False):
    """What one pod counts against quotas and limits."""

    queue: str | None
    namespace: str
    state: PodState
    figures: tuple[int, ...]
    models: Models  # the GPU figure again, by model
    will_be_recreated: bool
    choices: Models | None = None  # of a price, if a model has a quota: the price on each model that the pod could get


def charge_for(pod: Pod, cards: Sequence[Card], loads: Loads) -> Charge:
    """Return the charge of a placed pod, from its load on each card."""
    models = []
    gpu = mib = cores = 0
    for at, load in loads.items():
        card = cards[at]
        models.append((card.model, cost := card_cost(card, load)))
        gpu += cost
        if not card.resource:  # a namespace's quota names NVIDIA's memory and compute
            mib += load.memory_mib
            cores += load.cores
    return _charge(pod, tuple(models), gpu, mib, cores)


def price_on(pod: Pod, kind: CardKind | None, others: frozenset[CardKind] = frozenset()) -> Charge:
    """Return what a pod would be charged if all its cards were of one kind. With no kind, each counts as whole.

    A request for another MIG profile is priced on the smallest of `others` that has it.
    """
    return _charge(pod, *_price(pod.shape, kind, others))


@lru_cache(maxsize=4096)
def _price(shape: Shape, kind: CardKind | None, others: frozenset[CardKind]) -> tuple[Models, int, int, int]:
    prices = [(request, _price_of_one(request.share, kind, others)) for request in shape.gpu_requests]
    gpu, mib, cores = (peak((request.phase, request.count * price[at]) for request, price in prices) for at in range(3))
    models: Models = ((kind.model if kind and prices else "", gpu),)
    if shape.cards.resource:
        mib = cores = 0
    if shape.other_cards:
        by_claim = {each.resource for spec in shape.claims for each in spec.mappings}  # priced with the claim
        gpu += sum(count * MILLION for name, count in shape.other_cards if name not in by_claim)
    return models, gpu, mib, cores


def _price_of_one(share: Share, kind: CardKind | None, others: Iterable[CardKind]) -> tuple[int, int, int]:
    if share.profile and (kind is None or kind.profile != share.profile):
        kind = min((other for other in others if other.profile == share.profile), default=None)
    if kind is None:
        return nominal_share(share.profile), 0, 0
    load = Load(kind.memory_mib, 0, 1) if kind.profile else Load(share.memory_on(kind.memory_mib), share.cores, 1)
    return card_cost(kind, load), load.memory_mib, load.cores


@lru_cache(maxsize=4096)
def kinds_for(shape: Shape, kinds: frozenset[CardKind]) -> Sequence[CardKind]:
    """Return the kinds of card that could take the shape, smallest first."""
    requested = [request.share for request in shape.gpu_requests]
    shares = [share for share in requested if not share.profile] or requested[:1]
    card_filter = shape.cards
    return sorted(
        kind
        for kind in kinds
        if all(suits(share, kind) for share in shares)
        and kind.resource == card_filter.resource
        and card_filter.models.allows(kind.model)
        and (CardMode.MIG in card_filter.modes if kind.profile else card_filter.modes != {CardMode.MIG})
    )


def _charge(pod: Pod, models: Models, gpu: int, mib: int, cores: int) -> Charge:
    figures = _figures(pod.shape, pod.device_resources, pod.job.preemptible, gpu, mib, cores)
    return Charge(pod.job.queue, pod.namespace, pod.state, figures, models, pod.will_be_recreated)


@lru_cache(maxsize=4096)
def _figures(
    shape: Shape, of_devices: tuple[tuple[str, int], ...], preemptible: bool, gpu: int, mib: int, cores: int
) -> tuple[int, ...]:
    resources = dict(added(shape.resources, of_devices))
    amounts = (gpu, resources.get(CPU, 0), resources.get(MEMORY, 0))
    return amounts + ((0, 0, 0) if preemptible else amounts) + (mib, cores)


def with_claims(charge: Charge, costs: Sequence[tuple[str, int]], *, non_preemptible: bool) -> Charge:
    """Add the cost of claims to a charge. A namespace's quota on GPU memory and compute counts only grants."""
    figures, total = list(charge.figures), sum(cost for _, cost in costs)
    figures[Resource.GPU] += total
    figures[NON_PREEMPTIBLE + Resource.GPU] += total if non_preemptible else 0
    return structs.replace(charge, figures=tuple(figures), models=(*charge.models, *costs))


def on_one_model(charge: Charge, name: str) -> Charge | None:
    """Return the part of a charge that is for one model's cards. A price counts in full for each model it could get."""
    if charge.choices is None:
        gpu = on_model(charge.models, name)
    else:
        gpu = max((price for model, price in charge.choices if model_matches(name, model)), default=0)
    return structs.replace(charge, figures=(gpu, *[0] * (FIGURES - 1)), models=(), choices=None) if gpu else None


def made_non_preemptible(charge: Charge, gpu: int) -> Charge:
    """Add GPU to the non-preemptible figure of a charge, and to no other."""
    figures = list(charge.figures)
    figures[NON_PREEMPTIBLE + Resource.GPU] += gpu
    return structs.replace(charge, figures=tuple(figures))


class QuotaUsage:
    """The sum of the charges of a queue or a namespace, by the state of their pods."""

    __slots__ = ("_parent", "_width", "figures", "models", "not_demand", "recreated")

    def __init__(
        self, parent: "QuotaUsage | None" = None, *, by_model: bool = False, of_namespace: bool = False
    ) -> None:
        self._parent = parent
        self._width = FIGURES if of_namespace else MIB  # no queue has a limit on the figures from there on
        self.figures = [[0] * self._width for _ in _STATES]
        self.models: list[defaultdict[str, int]] = [defaultdict(int) for _ in _STATES if by_model]
        self.recreated = [0] * len(Resource)  # of the victims whose replacements are awaited
        self.not_demand = [0] * len(Resource)  # of the pending pods that could not run on the idle cluster

    def allocated(self, at: int) -> int:
        """Return one figure as it will be once the terminating pods are gone and the nominated ones run."""
        figures = self.figures
        return figures[RUNNING][at] + figures[NOMINATED][at] + figures[MOVED][at]

    def requested(self, at: int) -> int:
        return self.allocated(at) + self.figures[PENDING][at]

    def demand(self, at: int) -> int:
        return self.requested(at) - self.not_demand[at] + self.recreated[at]

    def add(self, charge: Charge, times: int) -> None:
        """Add a charge here and in every ancestor, or subtract it if `times` is -1."""
        state, changes = charge.state, _changes(charge.figures, self._width, times)
        usage: QuotaUsage | None = self
        while usage is not None:
            figures = usage.figures[state]
            for at, amount in changes:
                figures[at] += amount
            if usage.models:
                for model, cost in charge.models:
                    usage.models[state][model] += times * cost
            if charge.will_be_recreated:
                usage.recreated = [total + times * n for total, n in zip(usage.recreated, charge.figures, strict=False)]
            usage = usage._parent


@lru_cache(maxsize=4096)
def _changes(figures: tuple[int, ...], width: int, times: int) -> list[tuple[int, int]]:
    return [(at, times * amount) for at, amount in enumerate(figures[:width]) if amount]

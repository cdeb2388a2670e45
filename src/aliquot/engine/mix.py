"""Which GPU shapes the cluster's pods have, and how often: what the default policy keeps room for."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from aliquot.model.cards import MAX_CARDS_PER_NODE, Share
from aliquot.model.filters import ModelFilter
from aliquot.model.pods import Shape

MOST_DEMANDS = 128


class Demand(Struct, frozen=True, order=True):
    cpu_milli: int
    count: int
    share: Share
    models: ModelFilter


Weights = dict[Demand, int]


class Mix:
    def __init__(self) -> None:
        self._counts: Counter[Demand] = Counter()
        self._weighed = 0
        self._changes = 0

    def count(self, shape: Shape, times: int) -> None:
        for demand in _demands(shape):
            self._counts[demand] += times
            if not self._counts[demand]:
                del self._counts[demand]
            self._changes += 1

    @property
    def drifted(self) -> bool:
        """New weights void every cached score, so they wait until half as many pods have come or gone."""
        return 2 * self._changes > self._weighed

    def weigh(self) -> Weights:
        """The commonest shapes. Free-form requests make thousands, so near ones count as their commonest."""
        self._weighed = self._counts.total()
        self._changes = 0
        weights: Weights = {}
        leaders: dict[object, Demand] = {}
        for demand, count in _commonest_first(self._counts):
            leader = leaders.setdefault(_bucket(demand), demand)
            weights[leader] = weights.get(leader, 0) + count
        return dict(_commonest_first(weights)[:MOST_DEMANDS])


def _demands(shape: Shape) -> Iterator[Demand]:
    for ask in shape.asks:
        if ask.count <= MAX_CARDS_PER_NODE and not ask.share.profile:
            yield Demand(shape.cpu_milli, ask.count, ask.share, shape.cards.models)


def _commonest_first(counts: Weights) -> list[tuple[Demand, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _bucket(demand: Demand) -> object:
    share = demand.share
    memory = (_leading_bits(share.memory_mib, 6), _leading_bits(share.portion, 6))
    return _leading_bits(demand.cpu_milli, 3), demand.count, memory, share.cores, demand.models


def _leading_bits(amount: int, bits: int) -> int:
    dropped = max(amount.bit_length() - bits, 0)
    return amount >> dropped << dropped

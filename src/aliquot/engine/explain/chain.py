"""Runs filters in order over a set of candidates, and reports which filter rejected which."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Ints, Mask
from aliquot.engine.filters.pod_affinity import Filters
from aliquot.model.unschedulable import FilterFailure, Reason


class FilterChain:
    """Each filter yields the candidates that pass it, and the failure to report if no remaining one does.

    Filters are generators that run lazily, so each sees `remaining` as the earlier ones left it.
    """

    def __init__(self, candidates: Mask) -> None:
        self.remaining = candidates

    def closest(self, score: Ints | Mask) -> int:
        """Return the position of the remaining candidate with the highest score."""
        return int(np.where(self.remaining, score, np.iinfo(np.int64).min).argmax())

    def rejections(self, filters: Filters) -> Iterator[tuple[Mask, FilterFailure]]:
        """Yield the candidates that each filter is the first to reject, until none remains."""
        for passes, failure in filters:
            yield self.remaining & ~passes, failure
            self.remaining = self.remaining & passes
            if not self.remaining.any():
                return

    def failure(self, filters: Filters) -> FilterFailure | None:
        """Return the failure of the filter that rejects the last candidates, or None if one passes every filter."""
        earlier: Counter[Reason] = Counter()
        for rejected, failure in self.rejections(filters):
            count = int(np.count_nonzero(rejected))
            if count == np.count_nonzero(self.remaining):
                earlier.pop(failure.reason, None)
                return structs.replace(failure, nodes=count, earlier=tuple((+earlier).items()))
            earlier[failure.reason] += count
        return None

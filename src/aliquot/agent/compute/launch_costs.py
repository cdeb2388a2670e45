"""Estimates what one launch of each user of a card costs, in seconds of the card's time.

Two things are known of each stretch of time. The owners of NVML's samples tell each user's part, but only as five or
so draws a second. The card's busy time is exact, and is the sum of every user's launches times their cost: that tells
the costs apart whenever the mix of launches changes. The estimate is the weighted least-squares fit to both.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_MEMORY_SECONDS = 180  # while the fit is good, a stretch this long ago counts 1/e as much
_LEAST_MEMORY_SECONDS = 10
_MISFIT_SECONDS = 8  # the same, for the misses of the fit
_POOR_MISS = 0.08  # of the card's time: at this miss, the costs say no more than the samples' owners
_MOST_MISS = 0.15  # that is counted, or one wild estimate would discredit the good ones long after it
_LEAST_MISS, _FIRST_MISS = 0.004, 0.03
_SURPRISE = 4  # a miss this many times the usual, twice in a row, means that the kernels have changed
# As a user starts, its launches run ahead of its work. That stretch is unlike later ones, so it would decide the fit.
_START_SECONDS = 3
_RIDGE = 1 + 1e-9  # keeps rounding from making the equations singular
# Kernels still in a queue make the counts of launches noisy, which biases a fit that takes them at their word.
_CAUTION = 2
_BUSY = object()  # the card's busy time, among the users in the sums of products


class Stretch(NamedTuple):
    """A couple of seconds on a card."""

    seconds: float
    sample_seconds: float  # what one sample stands for
    busy_seconds: float | None  # None if some of it was for launches that are not counted here
    launches: Mapping[Hashable, float]
    owned_seconds: Mapping[Hashable, float]
    doubtful_seconds: float  # how far the owned seconds may be off in a way that does not average out


@dataclass
class _Sums:
    launches: float = 0
    owned_seconds: float = 0
    doubtful_seconds: float = 0


class LaunchCosts:
    def __init__(self) -> None:
        self.seconds: dict[Hashable, float] = {}
        self.age_seconds = 0.0  # of work, since a user came or the kernels changed
        self._sums: dict[Hashable, _Sums] = {}
        self._products: dict[Hashable, dict[Hashable, float]] = {_BUSY: {_BUSY: 0}}  # of rates, over the stretches
        self._stretches = 0.0
        self._usual_miss = self._recent_miss = _FIRST_MISS
        self._was_surprised = False

    @property
    def misfit(self) -> float:
        """From 0, where the launches have lately explained the card's busy time, towards 1, where they have not."""
        return self._recent_miss**2 / (self._recent_miss**2 + _POOR_MISS**2)

    def learn(self, stretch: Stretch) -> None:
        rates = {user: count / stretch.seconds for user, count in stretch.launches.items()}
        busy = None if stretch.busy_seconds is None else stretch.busy_seconds / stretch.seconds
        is_surprise = busy is not None and self._is_surprise(rates, busy)
        has_changed = is_surprise and self._was_surprised
        self._was_surprised = is_surprise and not has_changed
        self.age_seconds = 0 if has_changed else self.age_seconds + stretch.seconds
        memory_seconds = max(_MEMORY_SECONDS * (1 - self.misfit) ** 3, _LEAST_MEMORY_SECONDS)
        self._fade(math.exp(-stretch.seconds / memory_seconds))
        if has_changed:
            self._begin_again(stretch.launches)
        self._add_owners(stretch)
        if busy is not None and not self._was_surprised and self.age_seconds >= _START_SECONDS:
            self._add_products({**rates, _BUSY: busy})
        self._fit(stretch.sample_seconds)
        if busy is not None:
            kept = math.exp(-stretch.seconds / _MISFIT_SECONDS)
            miss = min(abs(self._miss(rates, busy)), _MOST_MISS)
            self._recent_miss = math.sqrt(kept * self._recent_miss**2 + (1 - kept) * miss**2)

    def forget(self, user: Hashable) -> None:
        """Keep only what the past says of the others whatever this one cost: its own estimate may have been wrong."""
        if self._sums.pop(user, None) is None:
            return
        del self.seconds[user]
        own = self._products.pop(user)
        for one, row in self._products.items():
            del row[user]
            if own[user]:
                for other in row:
                    row[other] -= own[one] * own[other] / own[user] / _RIDGE

    def _miss(self, rates: Mapping[Hashable, float], busy: float) -> float:
        return busy - sum(self.seconds.get(user, 0) * rate for user, rate in rates.items())

    def _is_surprise(self, rates: Mapping[Hashable, float], busy: float) -> bool:
        is_known = rates.keys() <= self.seconds.keys()
        return is_known and abs(self._miss(rates, busy)) > _SURPRISE * self._usual_miss + _POOR_MISS / 2

    def _fade(self, kept: float) -> None:
        self._stretches *= kept
        self._products = {
            one: {other: kept * each for other, each in row.items()} for one, row in self._products.items()
        }
        for sums in self._sums.values():
            sums.launches *= kept
            sums.owned_seconds *= kept
            sums.doubtful_seconds *= kept

    def _begin_again(self, users: Collection[Hashable]) -> None:
        """Drop the past of those whose kernels may have changed, since a trace of many short ones hides long ones."""
        self._stretches = 0
        self._products = {one: dict.fromkeys(row, 0) for one, row in self._products.items()}
        self._sums |= {user: _Sums() for user in users}

    def _add_owners(self, stretch: Stretch) -> None:
        for user, count in stretch.launches.items():
            if user not in self._sums:
                self.age_seconds = 0
                self._sums[user] = _Sums()
                self._products[user] = dict.fromkeys(self._products, 0)
                for row in self._products.values():
                    row[user] = 0
            self._sums[user].launches += count
            self._sums[user].doubtful_seconds += stretch.doubtful_seconds
        for user, sums in self._sums.items():
            sums.owned_seconds += stretch.owned_seconds.get(user, 0)

    def _add_products(self, rates: Mapping[Hashable, float]) -> None:
        self._stretches += 1
        for one, rate in rates.items():
            row = self._products[one]
            for other, other_rate in rates.items():
                row[other] += rate * other_rate

    def _fit(self, sample_seconds: float) -> None:
        weight, equations = 1 / (_CAUTION * self._usual_miss**2), []
        for position, (user, sums) in enumerate(self._sums.items()):
            equation = [weight * self._products[user][other] for other in (*self._sums, _BUSY)]
            owned = sums.owned_seconds + sample_seconds / 2  # one that has owned no sample yet is not free
            variance = sample_seconds * (owned + sample_seconds) + sums.doubtful_seconds**2
            launches = max(sums.launches, 1e-3)
            by_owners = launches**2 / variance
            # The fit would take noise in the counts for a change of the mix. Each user is taken to cause as much.
            noise = self._stretches / _CAUTION / len(self._sums) * (launches / owned) ** 2
            equation[position] = _RIDGE * equation[position] + by_owners - min(noise, by_owners / 2)
            equation[-1] += launches * owned / variance
            equations.append(equation)
        self.seconds = {user: max(cost, 0) for user, cost in zip(self._sums, _solve(equations), strict=True)}
        terms = {**self.seconds, _BUSY: -1}
        squares = sum(terms[one] * terms[other] * each for one in terms for other, each in self._products[one].items())
        self._usual_miss = math.sqrt((max(squares, 0) + _FIRST_MISS**2) / (self._stretches + 1) + _LEAST_MISS**2)


def _solve(equations: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination, which needs no pivoting for the positive definite matrix of a least-squares fit."""
    for position in range(len(equations)):
        pivot = [each / equations[position][position] for each in equations[position]]
        equations = [[each - row[position] * part for each, part in zip(row, pivot, strict=True)] for row in equations]
        equations[position] = pivot
    return [row[-1] for row in equations]

"""Works out how far apart a container's launches must be to hold it to its compute limit.

The pace is what a launch has lately cost, divided by the limit, with a bounded correction for what that has missed.
Neither changes while the container is idle.
"""

import math
from collections import deque

from aliquot.agent.containers.policy_file import SLOWEST_PACE
from aliquot.model.cards import ALL_CORES

PERIOD_SECONDS = 0.25
WINDOW_STEPS = 4  # a second, the longest that a driver takes to make a sample

_MEMORY_SECONDS = 1.5  # a launch this long ago counts 1/e as much
_MOST_WEIGHT = 12  # of the past against one step, or a flood of short kernels would hide the long ones after it
_NOISY_SLOWING = 5  # how many times longer the past counts, at most, where the busy time is drawn from samples

_SETTLING_SECONDS = 3  # a miss before this is the first pace being found, and is not made up for
_EASING_SECONDS = 4  # a miss of the whole limit for this long changes the pace e times
_LEAST_EASING, _MOST_EASING = 0.25, 3
_FULL, _BACKLOG_SECONDS, _RECOVERY_SECONDS = 0.98, 4, 20


class _Easing:
    """Uneven kernels make an even pace miss the limit. This adds up the miss, while the container has work."""

    def __init__(self, limit: float) -> None:
        self.factor = 1.0
        self._limit = limit
        self._unsettled_seconds: float = _SETTLING_SECONDS
        self._waiting_seconds = self._full_seconds = 0.0

    def step(self, seconds: float, busy: float, paced_seconds: float, slowing: float, speed: float) -> None:
        self._waiting_seconds = max(self._waiting_seconds - seconds, 0) + paced_seconds
        self._full_seconds = self._full_seconds + seconds if busy >= _FULL else 0
        if self._full_seconds > _BACKLOG_SECONDS:
            # The card is working off a long queue. To make up for the lull after it would fill the queue again.
            self.factor, self._unsettled_seconds = 1, _RECOVERY_SECONDS
        elif busy or self._waiting_seconds:
            self._unsettled_seconds -= seconds
            if self._unsettled_seconds < 0:
                miss = speed - busy / self._limit
                factor = self.factor * math.exp(miss * seconds / _EASING_SECONDS / math.sqrt(slowing))
                self.factor = min(max(factor, _LEAST_EASING), _MOST_EASING)


class Pacer:
    """One container on one card. `pace` is in nanoseconds a launch, and 0 until one is known."""

    def __init__(self, cores: int, pace: int = 0) -> None:
        self.pace = pace
        self._limit = cores / ALL_CORES
        self._recent = deque[int](maxlen=WINDOW_STEPS)
        self._easing = _Easing(self._limit)
        self._busy_seconds = self._launches = 0.0  # sums that fade
        self._open_seconds = self._open_busy_seconds = 0.0  # since the last step that saw a launch

    def step(self, seconds: float, busy: float, launched: int, speed: float | None, noise: float) -> None:
        """`busy` and `noise` are as CardTime has them. The launches are spread over as long a window.

        `speed` is the multiple of its limit that the container is meant to get just now. It is None while the limit
        does not bind, and the pace is then kept ready for when it will.
        """
        self._recent.append(launched)
        launches = sum(self._recent) / len(self._recent)
        slowing = 1 + _NOISY_SLOWING * noise
        self._open_seconds += seconds
        self._open_busy_seconds += busy * seconds
        if speed is None:
            self._easing = _Easing(self._limit)
        elif self.pace:
            self._easing.step(seconds, busy, launched * self.pace / speed / 1e9, slowing, speed)
        if not launches:
            return
        kept = max(math.exp(-self._open_seconds / _MEMORY_SECONDS / slowing), 0.5)
        kept = min(kept, _MOST_WEIGHT * slowing * launches / max(self._launches, 1))
        self._busy_seconds = kept * self._busy_seconds + self._open_busy_seconds
        self._launches = kept * self._launches + launches
        current = self.pace or 1e9 * seconds / max(launches, launched)
        self._open_seconds = self._open_busy_seconds = 0.0
        if self._busy_seconds or self.pace:
            wanted = 1e9 * self._busy_seconds / self._launches / self._limit / self._easing.factor
            self.pace = min(max(round(min(max(wanted, current / 2), current * 2)), 1), SLOWEST_PACE)

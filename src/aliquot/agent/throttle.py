"""Holds a container to its compute limit, by telling the shim how far apart its launches must be.

The pace is what a launch has lately cost, divided by the limit, with a bounded correction for what that has missed.
Neither changes while the container is idle. If the agent stops, the last pace stays.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from aliquot.agent.nvml import WINDOW_SECONDS
from aliquot.agent.policy_file import SLOWEST_PACE, read_pace, write_pace
from aliquot.agent.usage_file import read_launches
from aliquot.model.cards import ALL_CORES

PERIOD_SECONDS = 0.25

_MEMORY_SECONDS = 1.5  # a launch this long ago counts 1/e as much
_MOST_WEIGHT = 12  # of the past against one step, or a flood of short kernels would hide the long ones after it
_IDLE_SECONDS = 1  # how often the launches of an idle container are read
_LEAST_CHANGE = 0.01  # a smaller one is not worth a write

_SETTLING_SECONDS = 3  # a miss before this is the first pace being found, and is not made up for
_EASING_SECONDS = 4  # a miss of the whole limit for this long changes the pace e times
_LEAST_EASING, _MOST_EASING = 0.25, 2.7
_FULL, _BACKLOG_SECONDS, _RECOVERY_SECONDS = 0.98, 4, 20


class _Easing:
    """Uneven kernels make an even pace miss the limit. This adds up the miss, while the container has work."""

    def __init__(self, limit: float) -> None:
        self.factor = 1.0
        self._limit = limit
        self._unsettled_seconds: float = _SETTLING_SECONDS
        self._waiting_seconds = self._full_seconds = 0.0

    def step(self, seconds: float, busy: float, paced_seconds: float) -> None:
        self._waiting_seconds = max(self._waiting_seconds - seconds, 0) + paced_seconds
        self._full_seconds = self._full_seconds + seconds if busy >= _FULL else 0
        if self._full_seconds > _BACKLOG_SECONDS:
            # The card is working off a long queue. To make up for the lull after it would fill the queue again.
            self.factor, self._unsettled_seconds = 1, _RECOVERY_SECONDS
        elif busy or self._waiting_seconds:
            self._unsettled_seconds -= seconds
            if self._unsettled_seconds < 0:
                factor = self.factor * math.exp((1 - busy / self._limit) * seconds / _EASING_SECONDS)
                self.factor = min(max(factor, _LEAST_EASING), _MOST_EASING)


class Pacer:
    """One container on one card. `pace` is in nanoseconds a launch, and 0 for no limit."""

    def __init__(self, cores: int, pace: int = 0) -> None:
        self.pace = pace
        self._limit = cores / ALL_CORES
        self._recent = deque([0] * round(WINDOW_SECONDS / PERIOD_SECONDS))
        self._easing = _Easing(self._limit)
        self._busy_seconds = self._launches = 0.0  # sums that fade
        self._open_seconds = self._open_busy_seconds = 0.0  # since the last step that saw a launch

    def step(self, seconds: float, busy: float | None, launched: int) -> None:
        """`busy` is a mean over NVML's window, so the launches are spread over one as long."""
        self._recent.popleft()
        self._recent.append(launched)
        launches = sum(self._recent) / len(self._recent)
        if busy is None:
            self.pace = 0
            return
        self._open_seconds += seconds
        self._open_busy_seconds += busy * seconds
        if self.pace:
            self._easing.step(seconds, busy, launched * self.pace / 1e9)
        if not launches:
            return
        kept = max(math.exp(-self._open_seconds / _MEMORY_SECONDS), 0.5)
        kept = min(kept, _MOST_WEIGHT * launches / max(self._launches, 1))
        self._busy_seconds = kept * self._busy_seconds + self._open_busy_seconds
        self._launches = kept * self._launches + launches
        current = self.pace or 1e9 * seconds / max(launches, launched)
        self._open_seconds = self._open_busy_seconds = 0.0
        if self._busy_seconds or self.pace:
            wanted = 1e9 * self._busy_seconds / self._launches / self._limit / self._easing.factor
            self.pace = min(max(round(min(max(wanted, current / 2), current * 2)), 1), SLOWEST_PACE)


class Throttle:
    """`cores` has a percentage for each of the policy's cards. 0 and 100 are no limit."""

    def __init__(self, policy: Path, usage: Path, cores: Sequence[int]) -> None:
        self._policy, self._usage, self._cards = policy, usage, len(cores)
        self._written = dict.fromkeys((position for position, limit in enumerate(cores) if 0 < limit < ALL_CORES), 0)
        with suppress(OSError):  # carry on from the agent before this one
            self._written = {position: read_pace(policy, position) for position in self._written}
        self._pacers = {position: Pacer(cores[position], pace) for position, pace in self._written.items()}
        self._launches: tuple[int, ...] | None = None
        self._counted = self._stepped = -math.inf

    def step(self, now: float, busy: Sequence[float | None]) -> None:
        """Call this every PERIOD_SECONDS, with the part of each card's time that the container took."""
        stepped, self._stepped = self._stepped, now
        if not any(busy) and now - self._counted < _IDLE_SECONDS:
            return
        before, self._launches = self._launches, read_launches(self._usage, self._cards)
        counted, self._counted = self._counted, now
        if before is None or self._launches is None or now <= counted:
            return
        for position, pacer in self._pacers.items():
            part = busy[position]
            average = part and part * (now - stepped) / (now - counted)  # the steps that were skipped were idle
            pacer.step(now - counted, average, max(self._launches[position] - before[position], 0))
            if abs(pacer.pace - self._written[position]) > _LEAST_CHANGE * self._written[position]:
                with suppress(OSError):  # the pod has gone
                    write_pace(self._policy, position, pacer.pace)
                    self._written[position] = pacer.pace

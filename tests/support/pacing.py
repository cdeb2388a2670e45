"""A program, the shim, a card and NVML in simulated time, to try the agent's pace on."""

import itertools
from collections import deque

from aliquot.agent.throttle import PERIOD_SECONDS

BURST_SECONDS = 0.25

_TICK = 0.005
_QUEUE_DEPTH = 1024


class Simulation:
    def __init__(self, pacer):
        self.pacer = pacer
        self._now = self._turn = self._queued_seconds = 0
        self._window = deque([0] * 5, maxlen=5)  # the newest step has not reached NVML

    def run(self, seconds, *phases):
        """The program launches each phase's (count, seconds a kernel), waits for the card, and begins again.

        With no phase it is idle. Returns the part of the time in which the card ran.
        """
        program, ran, steps = self._program(phases), 0, round(seconds / PERIOD_SECONDS)
        for _ in range(steps):
            launched = busy = 0
            for _ in range(round(PERIOD_SECONDS / _TICK)):
                self._now += _TICK
                launched += next(program)
                running = min(self._queued_seconds, _TICK)
                self._queued_seconds -= running
                busy += running / PERIOD_SECONDS
            self._window.append(busy)
            self.pacer.step(PERIOD_SECONDS, round((sum(self._window) - busy) / 4, 2), launched)
            ran += busy
        return ran / steps

    def _program(self, phases):
        """Yields how many kernels it launches in each tick."""
        if not phases:
            yield from itertools.repeat(0)
        launched = 0
        while True:
            for left, kernel_seconds in phases:
                while left:
                    count = self._launch(min(left, _QUEUE_DEPTH - int(self._queued_seconds / kernel_seconds)))
                    self._queued_seconds += count * kernel_seconds
                    launched, left = launched + count, left - count
                    if left:
                        yield launched
                        launched = 0
            while self._queued_seconds >= _TICK:
                yield launched
                launched = 0

    def _launch(self, most):
        if not (pace := self.pacer.pace / 1e9) or most <= 0:
            return max(most, 0)
        self._turn = max(self._turn, self._now - BURST_SECONDS)
        count = min(most, max(int((self._now - self._turn) // pace) + 1, 0))
        self._turn += count * pace
        return count

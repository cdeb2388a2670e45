"""Programs, the shim, a card and NVML in simulated time, around the agent's real throttle and real files."""

import os
import random
import struct

from aliquot.agent.cards.nvml import Samples
from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers.policy_file import Limit, Policy, read_pace, write_policy
from aliquot.agent.containers.usage_file import create_usage
from tests.support.driver.gpus import LIMIT, UUIDS

BURST_SECONDS = 0.25
CARD = UUIDS[0]

_TICK = 1 / 240
_QUEUE_DEPTH = 1024
_LAUNCHES_OFFSET = 64


def waits(*phases, ahead=0.0, pause=0.0):
    """A program that launches each phase's (count, seconds a kernel), waits for the card, and begins again.

    It stops waiting when `ahead` seconds of kernels are left, and then sleeps for about `pause` seconds.
    """

    def program(container, chance):
        while True:
            for left, kernel_seconds in phases:
                while left := left - container.launch(left, kernel_seconds):
                    yield
            while container.queued >= ahead + _TICK:
                yield
            for _ in range(round(chance.expovariate(1 / pause) / _TICK) if pause else 0):
                yield

    return program


def varies(kernel_seconds, spread, seconds):
    """A program whose kernels change size about every `seconds`, by a factor whose logarithm has that spread."""

    def program(container, chance):
        while True:
            size = kernel_seconds * chance.lognormvariate(0, spread)
            steady = waits((max(round(0.02 / size), 1), size))(container, chance)
            for _ in range(round(chance.expovariate(1 / seconds) / _TICK)):
                yield next(steady)

    return program


class SimulatedContainer:
    def __init__(self, simulation, folder, has_shim):
        self.queued = self.ran = self.reported = 0.0  # seconds
        self.launches = 0
        self.policy, self.usage = folder / "policy", folder / "usage"
        self._simulation, self._has_shim = simulation, has_shim
        self._turn = self._pace = 0.0
        self.program = None
        folder.mkdir()
        write_policy(self.policy, Policy((Limit(CARD, LIMIT),)))
        create_usage(self.usage, 1)

    @property
    def pace(self):
        return read_pace(self.policy, 0)

    def start(self, program):
        self.program = program(self, self._simulation.chance)

    def stop(self):
        self.program = None

    def launch(self, most, kernel_seconds):
        """As many as the driver's queue and the shim let through now."""
        count, now = max(min(most, _QUEUE_DEPTH - int(self.queued / kernel_seconds)), 0), self._simulation.now
        if self._pace and count:
            self._turn = max(self._turn, now - BURST_SECONDS)
            count = min(count, max(int((now - self._turn) // self._pace) + 1, 0))
            self._turn += count * self._pace
        self.queued += count * kernel_seconds
        self.launches += count
        return count

    def write_launches(self):
        if self._has_shim:
            descriptor = os.open(self.usage, os.O_WRONLY)
            os.pwrite(descriptor, struct.pack("Q", self.launches), _LAUNCHES_OFFSET)
            os.close(descriptor)

    def read_policy(self):
        self._pace = self.pace / 1e9 if self._has_shim else 0


class Simulation:
    """The card is shared and sampled as the stand-in driver's is. A container's PID is its place in the list."""

    def __init__(self, folder, seed=0, sample_seconds=0.2, credits_last_user=False):
        self.now, self.chance, self.has_figures = 0.0, random.Random(seed), True
        self.containers, self.reported = [], []
        self._folder, self._credits_last_user = folder, credits_last_user
        self._sample_ticks = round(sample_seconds / _TICK)
        self._ticks_left = self._draw_tick = self.chance.randrange(self._sample_ticks) + 1
        self._busy, self._owner, self._last_user, self._samples, self._specs = 0.0, None, None, [], []
        self.restart_agent()

    def restart_agent(self, owner=lambda pid, now: pid):
        self.throttle = Throttle(self, owner)
        for pid, spec in enumerate(self._specs):
            self.throttle.add(pid, spec)

    def add(self, cores, program=None, always_paced=False, has_shim=True):
        pid = len(self.containers)
        container = SimulatedContainer(self, self._folder / str(pid), has_shim)
        self.containers.append(container)
        self._specs.append(ThrottleSpec((CARD,), (cores,), container.policy, container.usage, always_paced))
        self.throttle.add(pid, self._specs[-1])
        if program:
            container.start(program)
        return container

    def run(self, seconds, has_agent=True):
        """Returns the percentage of that time for which each container ran, and leaves what the agent made of it."""
        for container in self.containers:
            container.ran = container.reported = 0.0
            container.read_policy()
        for _ in range(round(seconds / PERIOD_SECONDS)):
            for _ in range(round(PERIOD_SECONDS / _TICK)):
                self._tick()
            for container in self.containers:
                container.write_launches()
            if has_agent:
                self.throttle.step([CARD], self.now)
            for pid, container in enumerate(self.containers):
                container.reported += (self.throttle.busy(pid)[0] or 0) * PERIOD_SECONDS
                container.read_policy()
        self.reported = [100 * container.reported / seconds for container in self.containers]
        return [100 * container.ran / seconds for container in self.containers]

    def samples(self, uuid):
        """As `Nvml.samples`."""
        samples, self._samples, by_pid = self._samples, [], {}
        for busy, owner in samples:
            if busy and owner is not None:
                by_pid[owner] = by_pid.get(owner, 0) + busy / len(samples)
        return Samples([busy for busy, _ in samples], by_pid) if self.has_figures else None

    def _tick(self):
        self.now += _TICK
        waiting = []
        for pid, container in enumerate(self.containers):
            if container.program:
                next(container.program)
            if container.queued > 0:
                waiting.append((container.queued, pid, container))
        waiting.sort()
        left, ran = _TICK, []
        for place, (queued, pid, container) in enumerate(waiting):
            seconds = min(queued, left / (len(waiting) - place))
            container.queued -= seconds
            container.ran += seconds
            left -= seconds
            ran.append(seconds)
            self._last_user = pid
        self._busy += _TICK - left
        if self._ticks_left == self._draw_tick:
            idle_owner = self._last_user if self._credits_last_user else None
            [self._owner] = self.chance.choices([*(pid for _, pid, _ in waiting), idle_owner], [*ran, max(left, 0)])
        self._ticks_left -= 1
        if not self._ticks_left:
            self._samples.append((round(self._busy / (self._sample_ticks * _TICK), 2), self._owner))
            self._busy, self._ticks_left = 0.0, self._sample_ticks
            self._draw_tick = self.chance.randrange(self._sample_ticks) + 1

"""Measures each container's part of its cards' time, and holds it to its compute limit while another wants the card.

The agent and `aliquot selftest` both drive this. A container is known by any key that the caller chooses.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.compute.card_time import QUIET_SECONDS, CardTime
from aliquot.agent.compute.pacer import Pacer
from aliquot.agent.containers.policy_file import SLOWEST_PACE, read_pace, write_pace
from aliquot.agent.containers.usage_file import read_launches
from aliquot.model.cards import ALL_CORES

_IDLE_SECONDS = 1  # how often launches are read where the cards are idle
_LEAST_CHANGE = 0.01  # a smaller one is not worth a write
_VARIATION, _VARIATION_STEPS = 0.3, 16


class ThrottleSpec(NamedTuple):
    """A container's cards and compute limits, in the order of its files."""

    uuids: tuple[str, ...]
    cores: tuple[int, ...]  # a percentage of each; 0 and 100 are no limit
    policy: Path | None = None  # neither file if it does not run under the shim
    usage: Path | None = None
    always_paced: bool = False  # its limits bind also while no other container wants the card


class _Limit:
    """One container's limit on one card."""

    def __init__(self, policy: Path, position: int, cores: int, seed: str) -> None:
        self._policy, self._position, self._cores = policy, position, cores
        self._written = 0
        with suppress(OSError):  # carry on from the agent before this one
            self._written = read_pace(policy, position)
        self.pacer = Pacer(cores, self._written)
        self._variations = _variations(seed)
        self.was_binding = bool(self._written)

    def step(self, seconds: float, card: CardTime, key: Hashable, launched: int, binds: bool) -> None:
        speed = next(self._variations) if card.needs_variation(self._cores) else 1
        self.pacer.step(seconds, card.parts.get(key, 0), launched, speed if binds else None, card.noise)
        self.write(min(round(self.pacer.pace / speed), SLOWEST_PACE) if binds else 0)

    def write(self, pace: int) -> None:
        if abs(pace - self._written) > _LEAST_CHANGE * self._written:
            with suppress(OSError):  # the pod has gone
                write_pace(self._policy, self._position, pace)
                self._written = pace


class _Container:
    def __init__(self, key: Hashable, spec: ThrottleSpec) -> None:
        self.spec = spec
        self.limits = {
            position: _Limit(spec.policy, position, cores, f"{key} {position}")
            for position, cores in enumerate(spec.cores)
            if spec.policy and 0 < cores < ALL_CORES
        }
        for position in range(len(spec.cores)):
            with suppress(OSError):  # a resize may have lifted a limit whose pace is still there
                if spec.policy and position not in self.limits and read_pace(spec.policy, position):
                    write_pace(spec.policy, position, 0)
        self.counted = -math.inf
        self.launched: list[int] | None = None  # since the step before; None if that cannot be told
        self._launches: tuple[int, ...] | None = None

    def count_launches(self, now: float, is_idle: bool) -> None:
        if self.spec.usage is None:
            return
        before = self._launches
        if not is_idle or now - self.counted >= _IDLE_SECONDS:
            self._launches, self.counted = read_launches(self.spec.usage, len(self.spec.uuids)), now
        if before is None or self._launches is None:
            self.launched = None
        else:
            self.launched = [max(new - old, 0) for old, new in zip(before, self._launches, strict=True)]


class Throttle:
    """Paces containers' launches. `owner` gives the key for a host PID at a time, or None if it finds no process."""

    def __init__(self, nvml: Nvml, owner: Callable[[int, float], Hashable]) -> None:
        self._nvml, self._owner = nvml, owner
        self._containers: dict[Hashable, _Container] = {}
        self._cards: dict[str, CardTime] = {}  # those with figures for single processes
        self._began: float | None = None
        self._stepped = -math.inf

    def add(self, key: Hashable, spec: ThrottleSpec) -> None:
        self._containers[key] = _Container(key, spec)

    def remove(self, key: Hashable) -> None:
        del self._containers[key]
        for card in self._cards.values():
            card.forget(key)

    def busy(self, key: Hashable) -> list[float | None]:
        """The part of each of its cards' time that it took in the last second. None where NVML cannot tell."""
        cards = map(self._cards.get, self._containers[key].spec.uuids)
        return [None if card is None else card.parts.get(key, 0) for card in cards]

    def noise(self, uuid: str) -> float:
        """From 0, where `busy` is close to the truth in each second, to 1, where only its mean over many is."""
        return self._cards[uuid].noise if uuid in self._cards else 0

    def step(self, uuids: Collection[str], now: float) -> None:
        """Call this every PERIOD_SECONDS, with the cards to sample."""
        seconds, self._stepped = now - self._stepped, now
        self._began = now if self._began is None else self._began
        sampled = {uuid: samples for uuid in uuids if (samples := self._nvml.samples(uuid)) is not None}
        self._cards = {uuid: self._cards.get(uuid) or CardTime(now) for uuid in sampled}
        busy = {uuid for uuid, samples in sampled.items() if any(samples.busy) or self._cards[uuid].is_busy}
        launched: dict[str, dict[Hashable, int]] = defaultdict(dict)
        for key, container in self._containers.items():
            container.count_launches(now, is_idle=busy.isdisjoint(container.spec.uuids))
            for uuid, count in zip(container.spec.uuids, container.launched or (), strict=False):
                if count:
                    launched[uuid][key] = count
        for uuid, samples in sampled.items():
            owners: dict[Hashable, float] = defaultdict(float)
            for pid, part in samples.by_pid.items():
                owners[self._owner(pid, now)] += part
            self._cards[uuid].step(now, samples.busy, owners, launched[uuid])
        self._set_paces(now, seconds, is_new=now - self._began < QUIET_SECONDS)

    def stop(self) -> None:
        """Lift the limits that bind only under contention. Call this after the last step.

        Nothing would lift one when the neighbour leaves, or correct its pace when the container's kernels change.
        """
        for container in self._containers.values():
            for position, limit in container.limits.items():
                is_kept = container.spec.always_paced and container.spec.uuids[position] in self._cards
                limit.write(limit.pacer.pace if is_kept else 0)

    def _set_paces(self, now: float, seconds: float, is_new: bool) -> None:
        """Write each container's pace. A new throttle cannot yet tell that a card is uncontended, so lifts none."""
        # A process that cannot be found may be the container's own, just ended.
        wanted_by = {uuid: card.wanted_by(now) - {None} for uuid, card in self._cards.items()}
        for key, container in self._containers.items():
            for position, limit in container.limits.items():
                uuid = container.spec.uuids[position]
                if (card := self._cards.get(uuid)) is None:
                    limit.write(0)
                elif container.launched is not None:
                    is_contended = len(wanted_by[uuid]) > (key in wanted_by[uuid])
                    binds = is_contended or container.spec.always_paced or (is_new and limit.was_binding)
                    limit.step(seconds, card, key, container.launched[position], binds)


def _variations(seed: str) -> Iterator[float]:
    """A factor for each step: above 1 for a while and as long below, in an order of its own."""
    chance = random.Random(seed)
    while True:
        for sign in chance.sample((1, -1), 2):
            yield from itertools.repeat(1 + sign * _VARIATION, _VARIATION_STEPS)

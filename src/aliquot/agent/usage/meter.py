"""Measures what each container uses, from outside it, and steps the throttles.

NVML's figures for each process are the measure. A container's usage file adds only what NVML cannot know. Its count of
launches is believed only as far as it explains the card's busy time. A figure that cannot be had is None.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from aliquot.agent.cards.nvml import Load, Nvml
from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers.running_containers import NO_CONTAINERS, Account, GpuContainer, RunningContainers
from aliquot.agent.containers.usage_file import CardUsage, Waits, read_launches, read_usage, read_waits
from aliquot.agent.grant_check import Cards
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory, read_card_memory
from aliquot.agent.usage.chargeback import Chargeback
from aliquot.agent.usage.idleness import Idleness
from aliquot.model.cards import ALL_CORES, Card, CardMode, CardUse

AVERAGE_SECONDS = 2  # of figures that each cover the second before
NOISY_AVERAGE_SECONDS = 30  # where they are drawn from the owners of NVML's samples
UNPACED_SECONDS = 10


class ShareReading(NamedTuple):
    """One container on one card."""

    container: GpuContainer
    position: int
    use: CardUse
    card: Card | None  # None if the node no longer has it
    used_bytes: int | None
    untracked_bytes: int | None  # what NVML shows beyond the shim's total
    busy: float | None
    since_kernel_seconds: float | None  # None until one has been seen
    usage: CardUsage | None
    waits: Waits | None = None
    idle_seconds: float | None = None  # 0 unless it is idle on this card


class CardReading(NamedTuple):
    card: Card
    used_bytes: int | None
    outside_bytes: int | None
    load: Load


class _MeteredContainer:
    def __init__(self, container: GpuContainer, now: float) -> None:
        self.container = container
        self.uuids = [use.uuid or "" for use in container.card_uses]
        self.busy = [deque[float](maxlen=round(NOISY_AVERAGE_SECONDS / PERIOD_SECONDS)) for _ in container.card_uses]
        self.measured = [now] * len(container.card_uses)
        self.busy_seconds = [0.0] * len(container.card_uses)  # not yet charged
        self.launches: tuple[int, ...] | None = None
        self.last_kernel: list[float | None] = [None] * len(container.card_uses)
        cores = tuple(0 if container.report_only else use.share.cores for use in container.card_uses)
        policy, usage = (container.files.policy, container.files.usage) if container.files else (None, None)
        self.spec = ThrottleSpec(tuple(self.uuids), cores, policy, usage, container.always_paced)

    def sample(self, busy: list[float | None], now: float, seconds: float) -> None:
        for position, part in enumerate(busy):
            if part is None:
                self.busy[position].clear()
            else:
                self.busy[position].append(part)
                self.measured[position] = now
                if part:
                    self.busy_seconds[position] += part * seconds
                    self.last_kernel[position] = now

    def mean_busy(self, position: int, noise: float = 0) -> float | None:
        """Average the busy time, over longer the noisier the figures are. It is 0 soon after the work ends."""
        parts = list(self.busy[position])
        if not any(parts[-round(AVERAGE_SECONDS / PERIOD_SECONDS) :]):
            return 0 if parts else None
        seconds = AVERAGE_SECONDS + noise * (NOISY_AVERAGE_SECONDS - AVERAGE_SECONDS)
        parts = parts[-round(seconds / PERIOD_SECONDS) :]
        return sum(parts) / len(parts)

    def note_launches(self, now: float) -> None:
        """Note activity from the shim's launch count, which shows kernels too short for a sample."""
        launches = read_launches(self.container.files.usage, len(self.uuids)) if self.container.files else None
        for position, (before, after) in enumerate(zip(self.launches or (), launches or (), strict=False)):
            if before != after and not self.mean_busy(position):
                self.last_kernel[position] = now
        self.launches = launches

    def measured_cards(self, origin: Origin, memory: Mapping[str, CardMemory]) -> list[bool]:
        """For each card, whether NVML would show a kernel of the container's there, or shows it to have no process."""
        found = []
        for position, uuid in enumerate(self.uuids):
            on_card, files = memory.get(uuid), self.container.files
            if on_card is None or on_card.by_origin is None:
                found.append(False)
            elif origin in on_card.by_origin:
                found.append(bool(self.busy[position]))
            else:
                usage = read_usage(files.usage, len(self.uuids)) if files else None
                found.append(not _may_be_untraced(on_card, usage[position].used_bytes if usage else None))
        return found


class Meter:
    def __init__(self, nvml: Nvml, processes: Processes, now: float, idleness: Idleness | None = None) -> None:
        self.chargeback = Chargeback()
        self.idleness = idleness or Idleness()
        self._nvml = nvml
        self._processes = processes
        self._throttle = Throttle(nvml, processes.origin)
        self._measurable: set[str] = set()
        self._running = NO_CONTAINERS
        self._metered: dict[Origin, _MeteredContainer] = {}
        self._ticked = self._charged = now

    def follow(self, running: RunningContainers, cards: Cards, now: float) -> None:
        if running is self._running:
            return
        self._charge(cards, now)
        self._running = running
        self.idleness.keep_only(running.by_origin)
        for origin, metered in list(self._metered.items()):
            if running.by_origin.get(origin) != metered.container:
                del self._metered[origin]
                self._throttle.remove(origin)
        for origin, container in running.by_origin.items():
            if origin not in self._metered:
                self._metered[origin] = _MeteredContainer(container, now)
                self._throttle.add(origin, self._metered[origin].spec)

    def tick(self, cards: Cards, now: float) -> None:
        """Sample the cards and step the throttle, every PERIOD_SECONDS. NVML has no utilisation under MIG."""
        sliced = [uuid for uuid, card in cards.items() if card.mode is CardMode.SLICED]
        self._throttle.step(sliced, now)
        self._measurable = {uuid for uuid in sliced if cards[uuid].healthy}
        seconds, self._ticked = now - self._ticked, now
        for origin, metered in self._metered.items():
            metered.sample(busy := self._throttle.busy(origin), now, seconds)
            for position, part in enumerate(busy):
                if part:
                    self.idleness.note_work(origin, position, now)

    def unpaced(self) -> list[tuple[Origin, str]]:
        """The containers whose compute limit on a healthy card is not in force, for want of figures from NVML."""
        return [
            (origin, uuid)
            for origin, metered in self._metered.items()
            for uuid, cores, measured in zip(metered.uuids, metered.spec.cores, metered.measured, strict=True)
            if metered.container.files and 0 < cores < ALL_CORES and uuid in self._measurable
            if self._ticked - measured >= UNPACED_SECONDS
        ]

    def stop(self) -> None:
        """Leave the containers as they should be while no agent runs. Call this after the last tick."""
        self._throttle.stop()

    def survey(self, cards: Cards, memory: Mapping[str, CardMemory], now: float) -> dict[str, int]:
        """Charge the time used. Returns the bytes held outside any grant, for each card where that is known."""
        self._charge(cards, now)
        self._observe_kernels(memory, now)
        self._processes.forget_unused(now)
        outside = {
            # Nothing is kept back of a card that is given whole to a remote pod, or whose instances stand for it.
            uuid: 0 if self._running.is_server or card.mode is CardMode.DIVIDED else memory[uuid].outside_bytes
            for uuid, card in cards.items()
        }
        return {uuid: size for uuid, size in outside.items() if size is not None}

    def read(self, cards: Cards, now: float) -> tuple[list[CardReading], list[ShareReading]]:
        self._charge(cards, now)
        memory = {uuid: read_card_memory(self._nvml, self._processes, self._running, uuid, now) for uuid in cards}
        self._observe_kernels(memory, now)
        shares = []
        for origin, metered in self._metered.items():
            files, count = metered.container.files, len(metered.uuids)
            usage = read_usage(files.usage, count) if files else None
            waits = read_waits(files.usage, count) if files else None
            for position, uuid in enumerate(metered.uuids):
                counts = usage[position] if usage else None
                busy = metered.mean_busy(position, self._throttle.noise(uuid))
                share = _share(origin, metered, position, cards.get(uuid), memory.get(uuid), counts, busy, now)
                idle_seconds = self.idleness.seconds(origin, position, now)
                shares.append(share._replace(waits=waits[position] if waits else None, idle_seconds=idle_seconds))
        return [
            CardReading(card, memory[uuid].used_bytes, memory[uuid].outside_bytes, self._nvml.load(uuid))
            for uuid, card in cards.items()
        ], shares

    def _observe_kernels(self, memory: Mapping[str, CardMemory], now: float) -> None:
        """Read each container's launches. A process whose launches nothing counts is taken to be working."""
        processes = [each for on_card in memory.values() for each in on_card.origins.items()]
        unmetered_pods = {origin.pod_uid for _, origin in processes if origin not in self._metered}
        without_shim = {
            origin
            for pid, origin in processes
            if origin in self._metered and self._processes.program_without_shim(pid) is not None
        }
        for origin, metered in self._metered.items():
            metered.note_launches(now)
            files = metered.container.files
            is_counted = origin not in without_shim and origin.pod_uid not in unmetered_pods
            launches = metered.launches if is_counted else None
            self.idleness.observe(origin, metered.measured_cards(origin, memory), launches, now, has_shim=bool(files))

    def _charge(self, cards: Cards, now: float) -> None:
        used: dict[Account, float] = defaultdict(float)
        for metered in self._metered.values():
            container = metered.container
            for position, uuid in enumerate(metered.uuids):
                if uuid in cards and metered.busy[position]:
                    account = Account(container.namespace, container.queue, cards[uuid].model)
                    used[account] += metered.busy_seconds[position]
                    metered.busy_seconds[position] = 0.0
        seconds, self._charged = now - self._charged, now
        self.chargeback.add({account: held * seconds for account, held in self._running.granted.items()}, used, now)


def _may_be_untraced(memory: CardMemory, tracked_bytes: int | None) -> bool:
    """Whether a container with no process on the card uses it, or may, under PIDs that are not its own: as with MPS."""
    return bool(tracked_bytes or (memory.unplaced and tracked_bytes is None))


def _share(
    origin: Origin,
    metered: _MeteredContainer,
    position: int,
    card: Card | None,
    memory: CardMemory | None,
    usage: CardUsage | None,
    busy: float | None,
    now: float,
) -> ShareReading:
    tracked = usage.used_bytes if usage else None
    measured = None
    if memory and memory.by_origin is not None:
        if origin in memory.by_origin:
            measured = memory.by_origin[origin]
        elif _may_be_untraced(memory, tracked):
            busy = busy or None
        else:
            measured = 0
    last_kernel = metered.last_kernel[position]
    return ShareReading(
        metered.container,
        position,
        metered.container.card_uses[position],
        card,
        used_bytes=tracked if measured is None else measured,
        untracked_bytes=None if measured is None or tracked is None else measured - tracked,
        busy=busy,
        since_kernel_seconds=None if last_kernel is None else now - last_kernel,
        usage=usage,
    )

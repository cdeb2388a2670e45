"""Measures the memory that the driver holds for a container beyond what the shim counts, and tells the shim.

That is loaded code, graphs, stacks, and whatever a process without the shim holds. The shim counts it against the
container's limit. It is measured every survey in which it may have changed, and at once when the shim asks.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.policy_file import write_measurement
from aliquot.agent.containers.running_containers import GpuContainer, RunningContainers
from aliquot.agent.containers.store import Files
from aliquot.agent.containers.usage_file import read_usage
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory, read_card_memory


class Target(NamedTuple):
    """One container on one card."""

    files: Files
    position: int  # of the card in its files
    cards: int  # in its files


def measure(targets: Collection[Target], read_driver: Callable[[], Mapping[Target, int]]) -> Mapping[Target, int]:
    """Write each target's untracked bytes to its policy. `read_driver` gives the bytes that NVML shows for each.

    The shim charges before the driver allocates, and credits after it frees. So the larger of its counts from before
    and after NVML's takes no allocation in flight for untracked memory.
    Returns NVML's figures for the targets whose count did not move meanwhile.
    """
    began = time.monotonic_ns()
    before = {target: _tracked_bytes(target) for target in targets}
    steady = {}
    for target, held in read_driver().items():
        first, second = before[target], _tracked_bytes(target)
        if first is not None and second is not None:
            with suppress(OSError):  # the pod has gone
                untracked = max(held - max(first, second), 0)
                write_measurement(target.files.policy, target.position, target.cards, untracked, began)
            if first == second:
                steady[target] = held
    return steady


class UntrackedMemory:
    """Measures the node's containers that have a memory limit."""

    def __init__(self, nvml: Nvml, processes: Processes) -> None:
        self._nvml = nvml
        self._processes = processes
        self._steady: dict[Target, tuple[Origin, int]] = {}  # who was last measured there, and NVML's figure

    def survey(self, running: RunningContainers, memory: Mapping[str, CardMemory], now: float) -> None:
        """Measure the containers whose memory has changed in NVML since their last measurement."""
        due: dict[str, dict[Target, Origin]] = defaultdict(dict)
        unchanged = {}
        for origin, container in running.by_origin.items():
            for uuid, target in _targets(container).items():
                held = _held_bytes(memory[uuid], origin) if uuid in memory else None
                if self._steady.get(target) == (origin, held):
                    unchanged[target] = self._steady[target]
                elif held is not None:
                    due[uuid][target] = origin
        self._steady = unchanged
        for uuid, origins in due.items():
            self._measure(running, uuid, origins, now)

    def answer(self, running: RunningContainers, files: Files, now: float) -> None:
        """Measure the container with these files, whose shim has asked for it."""
        for origin, container in running.under_shim():
            if container.files == files:
                for uuid, target in _targets(container).items():
                    self._measure(running, uuid, {target: origin}, now)

    def _measure(self, running: RunningContainers, uuid: str, origins: Mapping[Target, Origin], now: float) -> None:
        def read_driver() -> dict[Target, int]:
            memory = read_card_memory(self._nvml, self._processes, running, uuid, now)
            known = {t: o if o.container_id else self._identify(t, o.pod_uid, memory) for t, o in origins.items()}
            return {t: held for t, origin in known.items() if (held := _held_bytes(memory, origin)) is not None}

        steady = measure(origins, read_driver)
        for target, origin in origins.items():
            self._steady.pop(target, None)
            if target in steady:
                self._steady[target] = origin, steady[target]

    def _identify(self, target: Target, pod_uid: str, memory: CardMemory) -> Origin:
        """Find a container that its pod's status does not name yet, by the usage file that is mounted in it."""
        of_pod = ((pid, origin) for pid, origin in memory.origins.items() if origin.pod_uid == pod_uid)
        found = (origin for pid, origin in of_pod if self._processes.has_usage_file(pid, target.files.usage))
        return next(found, Origin(pod_uid))


def _targets(container: GpuContainer) -> dict[str, Target]:
    """By the UUID of each card on which it has a memory limit."""
    uuids = [use.uuid or "" for use in container.card_uses]
    if (files := container.files) is None:
        return {}
    return {uuid: Target(files, at, len(uuids)) for at, uuid in enumerate(uuids) if uuid not in container.whole}


def _held_bytes(memory: CardMemory, origin: Origin) -> int | None:
    return None if memory.by_origin is None else memory.by_origin.get(origin, 0)


def _tracked_bytes(target: Target) -> int | None:
    usage = read_usage(target.files.usage, target.cards)
    return usage[target.position].used_bytes if usage else None

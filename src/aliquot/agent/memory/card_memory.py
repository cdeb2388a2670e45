"""Reads one card's memory from NVML, and adds it up by the container that holds it."""

from collections.abc import Mapping
from typing import NamedTuple

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.running_containers import RunningContainers
from aliquot.agent.host.cgroups import Origin, Processes


class CardMemory(NamedTuple):
    """One card's memory, by holder. A figure that is not available is None."""

    used_bytes: int | None
    by_origin: Mapping[Origin, int | None] | None
    outside_bytes: int | None  # held by processes that the scheduler counts on no card
    unplaced: bool  # some process could not be found, so it may be anyone's
    origins: Mapping[int, Origin]  # of the card's processes, by host PID


def read_card_memory(nvml: Nvml, processes: Processes, running: RunningContainers, uuid: str, now: float) -> CardMemory:
    memory = nvml.memory(uuid)
    if memory.by_pid is None:
        return CardMemory(memory.used_bytes, None, None, unplaced=False, origins={})
    origins = {pid: origin for pid in memory.by_pid if (origin := processes.origin(pid, now)) is not None}
    by_origin: dict[Origin, int | None] = {}
    for pid, origin in origins.items():
        by_origin[origin] = _sum([by_origin.get(origin, 0), memory.by_pid[pid]])
    unplaced = len(origins) < len(memory.by_pid)
    outside = _sum([size for origin, size in by_origin.items() if origin.pod_uid not in running.counted_pods])
    unknown = running.is_server or (unplaced and not outside)
    return CardMemory(memory.used_bytes, by_origin, None if unknown else outside, unplaced, origins)


def _sum(sizes: list[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))

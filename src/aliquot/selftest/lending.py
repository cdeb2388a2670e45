"""Lends a part of the card among a check's containers, with the agent's code and no cluster."""

import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.policy_file import Limit, Policy, add_loans
from aliquot.agent.containers.running_containers import NO_CONTAINERS, FixedGrant, GpuContainer
from aliquot.agent.containers.store import Files
from aliquot.agent.containers.usage_file import add_waits
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.lender import Lender, Stop
from aliquot.agent.memory.untracked import UntrackedMemory
from aliquot.model.cards import Card, CardUse, Share
from aliquot.selftest.container import Container
from aliquot.selftest.rig import Rig, Skipped
from aliquot.selftest.worker import Worker

_ROUND_SECONDS = 0.05


class Running(NamedTuple):
    """A container with one process."""

    container: Container
    worker: Worker
    pid: int  # as NVML has it


class _Workers(Processes):
    """Knows a container by its worker, where the agent reads a cgroup. It can kill no other process."""

    def __init__(self) -> None:
        super().__init__(Path("/proc"))
        self.by_pid: dict[int, tuple[Origin, Worker]] = {}

    def origin(self, pid: int, now: float) -> Origin:
        return self.by_pid[pid][0] if pid in self.by_pid else Origin()

    def may_kill(self, pid: int) -> bool:
        return pid in self.by_pid

    def kill(self, containers: Collection[Origin]) -> list[int]:
        pids = [pid for pid, (origin, _) in self.by_pid.items() if origin in containers]
        for pid in pids:
            self.by_pid[pid][1].send_kill()
        return pids


class LentCard(ExitStack):
    """The lender is told that the card has only `room` bytes free, so that a check never fills a real one."""

    def __init__(self, rig: Rig, room: int, grace_seconds: float) -> None:
        super().__init__()
        self.stops: list[Stop] = []
        self._rig = rig
        self._used_before = rig.nvml.memory(rig.uuid).used_bytes or 0
        self._cards = {rig.uuid: Card(rig.uuid, 0, "", (self._used_before + room) >> 20)}
        self._running = NO_CONTAINERS._replace(elastic_cards=frozenset([rig.uuid]))
        self._workers, nvml = _Workers(), Nvml()
        self._untracked = UntrackedMemory(nvml, self._workers)
        self._lender = Lender(nvml, self._workers, self.stops.append, grace_seconds=grace_seconds)
        self._lock = threading.Lock()  # of the lender, and of what it reads
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        thread = threading.Thread(target=self._lend, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._ended.set)
        return self

    def run(self, name: str, grant: int, ceiling: int = 0) -> Running:
        """Start a container. Its process has a context."""
        uuid, origin = self._rig.uuid, Origin(name, name)
        container = self.enter_context(self._rig.container_under(Policy((Limit(uuid, grant),), measured=True)))
        files = Files(container.policy_file, container.usage_file)
        add_loans(files.policy, 1)
        add_waits(files.usage, 1)
        uses, ceilings = (CardUse("main", Share(grant >> 20), uuid=uuid),), {uuid: ceiling >> 20} if ceiling else {}
        described = GpuContainer("selftest", name, "main", "", uses, files, report_only=False, ceilings=ceilings)
        fixed = [] if ceiling else [FixedGrant(name, f"selftest/{name}", grant >> 20, {"main": grant >> 20})]
        with self._lock:
            self._running = self._running._replace(
                by_origin={**self._running.by_origin, origin: described},
                fixed_grants={uuid: [*self._running.fixed_grants.get(uuid, ()), *fixed]},
            )
        self._round()
        worker, pid = self._rig.start_with_pid(container)
        if pid is None or not (self._rig.nvml.memory(uuid).by_pid or {}).get(pid):
            raise Skipped("NVML has no memory figure for the process, and without one the agent lends nothing")
        with self._lock:
            self._workers.by_pid[pid] = origin, worker
        self._round()
        return Running(container, worker, pid)

    def held(self, running: Running) -> int:
        """NVML's figure for the container. It is 0 once its process has ended."""
        return (self._rig.nvml.memory(self._rig.uuid).by_pid or {}).get(running.pid) or 0

    def used(self) -> int:
        """How much of the room is in use, by NVML's figure for the card."""
        return (self._rig.nvml.memory(self._rig.uuid).used_bytes or 0) - self._used_before

    def _lend(self) -> None:
        while not self._ended.wait(_ROUND_SECONDS):
            self._round()

    def _round(self) -> None:
        with self._lock:
            for _, container in self._running.under_shim():
                if container.files:
                    self._untracked.answer(self._running, container.files, time.monotonic())
            self._lender.settle(self._running, self._cards, self._cards.keys())

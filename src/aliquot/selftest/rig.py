"""What one check runs on: a card, the containers that it starts there, and NVML's figures for them."""

import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.policy_file import Limit, Policy
from aliquot.model.errors import AliquotError
from aliquot.selftest.container import Container
from aliquot.selftest.cuda import CudaError
from aliquot.selftest.measuring import measuring
from aliquot.selftest.programs.serve import STACKS_SIGNAL
from aliquot.selftest.worker import Worker

SLICE_BYTES = 2 << 30
LARGE_SLICE_BYTES = 6 << 30  # a context and a framework's code fit in the quarter that JAX leaves

_RELEASE_SECONDS, _POLL_SECONDS = 1, 0.05
_LAST_LINES = 60


class Found(NamedTuple):
    figures: str
    values: Mapping[str, object] = {}  # the same, for the JSON


class Failed(AliquotError):
    """A check does not hold."""

    def __init__(self, figures: str, values: Mapping[str, object] = {}) -> None:
        super().__init__(figures)
        self.values = values


class Skipped(AliquotError):
    """A check cannot be made here."""


def require(holds: bool, figures: str, **values: object) -> Found:
    """Fail the check unless `holds`. The figures describe it either way."""
    if not holds:
        raise Failed(figures, values)
    return Found(figures, values)


def mib(size: int) -> str:
    return f"{round(size / 2**20)} MiB"


class Rig:
    """One check's card and containers. Start NVML first. Any thread may call `print_stacks`, `end` and `log`."""

    def __init__(self, uuid: str, folder: Path) -> None:
        self.nvml = Nvml()
        self.uuid = uuid
        self._folder = folder
        self._used_before: dict[Container, int | None] = {}  # the card's memory in use when each was made
        self._ended = threading.Event()

    @contextmanager
    def container(self, size: int = SLICE_BYTES, measured: bool = False, shim: bool = True) -> Iterator[Container]:
        """Make a container. If it is `measured`, its untracked memory counts against its limit, as under an agent."""
        with self.container_under(Policy((Limit(self.uuid, size),), measured=measured)) as container:
            if not shim:
                del container.environment["LD_PRELOAD"]
            nvml = Nvml()  # for the thread that measures
            with measuring(container, lambda: self._held(container, nvml)) if measured else nullcontext():
                yield container

    def container_under(self, policy: Policy) -> Container:
        """Make a container, which the caller must close. Nothing measures it."""
        used = self.nvml.memory(self.uuid).used_bytes
        self.sleep(0)
        container = Container(self._folder / str(len(self._used_before)), policy, {"CUDA_VISIBLE_DEVICES": self.uuid})
        self._used_before[container] = used
        return container

    def start_with_pid(self, container: Container) -> tuple[Worker, int | None]:
        """A new process, and NVML's PID for it. Outside the host's PID namespace, that is the one that appears."""
        before = set(self._listed())
        worker = container.start()
        listed = set(self._listed())
        new = {worker.pid} & listed or listed - before
        return worker, new.pop() if len(new) == 1 else None

    def held(self, container: Container) -> int:
        """The bytes that the driver holds for it. If NVML lists none of its PIDs, what the card's use has grown by."""
        if (size := self._held(container, self.nvml)) is None:
            raise Failed("NVML has no memory figure for the process")
        return size

    def untracked(self, container: Container) -> int:
        """The bytes that the driver holds beyond the shim's count. Negative if the shim counts too much."""
        return self.held(container) - container.usage().used_bytes

    def remark(self, container: Container) -> str:
        """A note to add to the figures if `held` is not by PID."""
        if _own(container, self._listed()):
            return ""
        return " (by the card's whole use, since NVML does not list our PIDs; an agent needs them)"

    def sleep(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            raise Failed("it is out of time")

    def await_release(self) -> None:
        """Waits briefly for the card's use to be as at first. A killed process's own children take a moment to end."""
        first, until = next(iter(self._used_before.values()), None), time.monotonic() + _RELEASE_SECONDS
        while first is not None and (self.nvml.memory(self.uuid).used_bytes or 0) > first and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)

    def print_stacks(self, seconds: float) -> None:
        """Makes each process write to its log where it is. They take turns in that time, or their lines would mix."""
        workers, listed = self._workers(), sorted(int(path.name) for path in Path("/proc").glob("[0-9]*"))
        pids = [pid for pid in listed if any(worker.includes(pid) for worker in workers)]
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, STACKS_SIGNAL)
            time.sleep(seconds / len(pids))

    def end(self) -> None:
        """Kills every process, so that a check which waits for one goes on to its end."""
        self._ended.set()
        for worker in self._workers():
            worker.send_kill()

    def log(self) -> list[str]:
        """The last lines that each container's processes printed."""
        return [line for container in list(self._used_before) for line in container.log()[-_LAST_LINES:]]

    def explain(self, error: Exception) -> str:
        """The error, and the last line of the log before any stacks that Python printed at a crash."""
        lines = itertools.takewhile(lambda line: not line.startswith("Fatal Python error"), self.log())
        cause = str(error) if isinstance(error, CudaError | AliquotError) else repr(error)
        return "; ".join([cause, *list(filter(None, lines))[-1:]])

    def _workers(self) -> list[Worker]:
        return [worker for container in list(self._used_before) for worker in container.workers]

    def _listed(self) -> Mapping[int, int | None]:
        return self.nvml.memory(self.uuid).by_pid or {}

    def _held(self, container: Container, nvml: Nvml) -> int | None:
        (used, by_pid), before = nvml.memory(self.uuid), self._used_before[container]
        if sizes := _own(container, by_pid or {}):
            return None if None in sizes else sum(filter(None, sizes))
        return None if used is None or before is None else max(used - before, 0)


def _own(container: Container, by_pid: Mapping[int, int | None]) -> list[int | None]:
    return [size for pid, size in by_pid.items() if any(worker.includes(pid) for worker in container.workers)]

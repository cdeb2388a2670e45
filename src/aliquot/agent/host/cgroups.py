"""Which pod and container a host process belongs to, told from its cgroup, and whether it has the shim.

It also kills a container's processes.
"""

import errno
import os
import re
import signal
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from aliquot.agent.host.libraries import CONTAINER_USAGE

RECHECK_SECONDS = 2.0

# Anchored on the pod's UID and the ID after it, since all else varies with the runtime, the cgroup driver and the
# reader's cgroup namespace. systemd writes the UID with underscores, and a static pod's has no separators.
_POD = re.compile(r"(?:^|[/-])pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-z])")
_CONTAINER = re.compile(r"(?<!conmon)[/:-]([0-9a-f]{64})(?![0-9a-z])")
_SHIM = b"/libaliquot"
_START_TIME = 19  # among the fields of /proc/PID/stat that follow the command's name


class Origin(NamedTuple):
    pod_uid: str = ""  # empty outside Kubernetes
    container_id: str = ""


def parse(text: str) -> Origin:
    """Find the pod and container in the text of /proc/PID/cgroup, for cgroup v1, v2 or both."""
    found = Origin()
    for line in text.splitlines():
        path = line.split(":", 2)[-1]
        if pod := _POD.search(path):
            container = _CONTAINER.search(path, pod.end())
            found = Origin(pod[1].replace("_", "-"), container[1] if container else "")
            if container:
                break
    return found


def _start_time(stat: bytes) -> bytes:
    return stat.rpartition(b")")[2].split()[_START_TIME]


class _Known(NamedTuple):
    origin: Origin
    start_time: bytes
    checked: float
    has_shim: bool | None = None  # None until it has been looked for


class Processes:
    """Remembers each PID with its start time, which tells a reused PID from the process that had it before."""

    def __init__(self, proc_root: Path) -> None:
        self._root = proc_root
        self._known: dict[int, _Known] = {}

    def origin(self, pid: int, now: float) -> Origin | None:
        """Find a process's container. None if it has ended, or is in a PID namespace that the agent cannot see."""
        known = self._known.get(pid)
        if known and now - known.checked < RECHECK_SECONDS:
            return known.origin
        try:
            start_time = _start_time(self._read(pid, "stat"))
            if known is None or known.start_time != start_time:
                known = _Known(self._current_origin(pid), start_time, now)
        except (OSError, IndexError):
            return None
        self._known[pid] = known._replace(checked=now)
        return known.origin

    def program_without_shim(self, pid: int) -> str | None:
        """The name of a process that has not loaded the shim, or None. Call `origin` first."""
        try:
            known = self._known[pid]
            if known.has_shim is None:  # reading this stalls the process, so it is done once
                mappings = self._read(pid, "maps")  # none while it exits
                self._known[pid] = known = known._replace(has_shim=_SHIM in mappings if mappings else None)
            return self._read(pid, "comm").decode(errors="replace").strip() if known.has_shim is False else None
        except (OSError, KeyError):
            return None

    def has_usage_file(self, pid: int, usage: Path) -> bool:
        """Whether that file of the host is the one mounted in the process's container."""
        try:
            return usage.samefile(f"{self._root}/{pid}/root{CONTAINER_USAGE}")
        except OSError:
            return False

    def may_kill(self, pid: int) -> bool:
        """False if the agent lacks the right, or the ID is of another PID namespace. True if the process has ended."""
        try:
            start_time = _start_time(self._read(pid, "stat"))
        except (OSError, IndexError):
            return True
        try:
            os.kill(pid, 0)
            return start_time == _start_time(Path(f"/proc/{pid}/stat").read_bytes())
        except (OSError, IndexError):
            return not (self._root / str(pid) / "stat").exists()

    def kill(self, containers: Collection[Origin]) -> list[int]:
        """Send SIGKILL to every process of these containers. Returns those that got it."""
        wanted = {origin for origin in containers if origin.container_id}
        killed = []
        for pid in (int(entry.name) for entry in self._root.iterdir() if entry.name.isdecimal()):
            with suppress(OSError):  # it has ended
                if self._current_origin(pid) in wanted and self._kill(pid, wanted):
                    killed.append(pid)
        return killed

    def _kill(self, pid: int, containers: Collection[Origin]) -> bool:
        """The process is checked once a descriptor holds it, so no process that is given its ID can get the signal."""
        with ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := os.pidfd_open(pid))
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EPERM):  # before Linux 5.3, or under a seccomp profile
                    raise
                descriptor = -1
            if not self.may_kill(pid) or self._current_origin(pid) not in containers or not self._read(pid, "stat"):
                return False
            if descriptor < 0:
                os.kill(pid, signal.SIGKILL)
            else:
                signal.pidfd_send_signal(descriptor, signal.SIGKILL)
            return True

    def _current_origin(self, pid: int) -> Origin:
        return parse(self._read(pid, "cgroup").decode(errors="replace"))

    def forget_unused(self, now: float) -> None:
        self._known = {pid: known for pid, known in self._known.items() if now - known.checked < 10 * RECHECK_SECONDS}

    def _read(self, pid: int, name: str) -> bytes:
        with open(f"{self._root}/{pid}/{name}", "rb", buffering=0) as stream:  # noqa: PTH123 - a Path costs more than the read
            return stream.read()

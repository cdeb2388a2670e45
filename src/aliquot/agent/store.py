"""The agent's folder on the host: what it has admitted, and the files that each container mounts.

A running container holds its files by inode, so none is replaced while it can be in use. The record is the last of
a pod's files that the agent trusts: once it is written, edits of the pod's annotations change nothing.
"""

import fcntl
import hashlib
import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from aliquot.agent import libraries
from aliquot.agent.cdi import bind_mount
from aliquot.agent.files import VERSION, Versioned, read_versioned, write_whole
from aliquot.agent.policy_file import Limit, Policy, write_policy
from aliquot.agent.usage_file import create_usage, read_usage
from aliquot.model.cards import Hold, Share, Span
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

PRELOAD = "/etc/ld.so.preload"
_RECORD = "admitted.json"  # no container can have this name


class Admission(NamedTuple):
    holds: tuple[Hold, ...]  # each names its card by UUID
    queue: str
    library: str  # the shim that its containers get, for the pod's whole life

    def of(self, container: str) -> tuple[Hold, ...]:
        return tuple(hold for hold in self.holds if hold.container == container)


class Files(NamedTuple):
    policy: Path
    usage: Path


class _Hold(msgspec.Struct):
    container: str | None
    uuid: str
    memory_mib: int
    cores: int
    start: int
    transient: bool


class _Record(Versioned, frozen=True):
    queue: str
    library: str
    holds: list[_Hold]


class Store:
    def __init__(self, folder: Path) -> None:
        self._pods = folder / "pods"
        self._libraries = folder / "lib"
        self._preload = folder / "ld.so.preload"
        self.library = ""

    def install(self, shim: Path) -> None:
        """Under a name made from its content, so a new release's shim stands beside the one in use."""
        # A usage file is writable by anyone, since a container may run as any user. This folder keeps the host's out.
        self._pods.mkdir(mode=0o700, exist_ok=True)
        self._libraries.mkdir(exist_ok=True)
        content = shim.read_bytes()
        self.library = f"libaliquot-{hashlib.sha256(content).hexdigest()[:16]}.so"
        _ensure(self._libraries / self.library, content, 0o755)
        _ensure(self._preload, f"{libraries.CONTAINER_SHIM}\n".encode(), 0o644)

    def admissions(self) -> dict[str, Admission]:
        """By pod UID. A record that cannot be read is left out, and made again from the pod."""
        found = {}
        for folder in self._pods.iterdir():
            try:
                record = read_versioned(folder / _RECORD, _Record)
            except AliquotError as error:
                log.warning("record ignored", extra={"error": str(error)})
                continue
            if record:
                holds = tuple(
                    Hold(h.container, Share(h.memory_mib, cores=h.cores), Span(h.start, h.transient), h.uuid)
                    for h in record.holds
                )
                found[folder.name] = Admission(holds, record.queue, record.library)
        return found

    def record(self, uid: str, admission: Admission) -> None:
        holds = [
            _Hold(h.container, h.uuid or "", h.share.memory_mib, h.share.cores, h.span.start, h.span.transient)
            for h in admission.holds
        ]
        (self._pods / uid).mkdir(exist_ok=True)
        record = _Record(VERSION, admission.queue, admission.library, holds)
        write_whole(self._pods / uid / _RECORD, msgspec.json.encode(record))

    def files(self, uid: str, container: str) -> Files:
        return Files(self._pods / uid / container / "policy", self._pods / uid / container / "usage")

    def write_files(self, files: Files, holds: Sequence[Hold], *, report_only: bool, starting: bool) -> None:
        """A container that is `starting` gets a new usage file if its last run damaged the old one."""
        files.policy.parent.mkdir(exist_ok=True)
        limits = tuple(Limit(hold.uuid or "", hold.share.memory_mib << 20) for hold in holds)
        write_policy(files.policy, Policy(limits, report_only))
        if starting and read_usage(files.usage, len(holds)) is None:
            files.usage.unlink(missing_ok=True)
        create_usage(files.usage, len(holds))

    def mounts(self, admission: Admission, files: Files) -> list[Any]:
        library = self._libraries / admission.library
        return [
            bind_mount(library if library.is_file() else self._libraries / self.library, libraries.CONTAINER_SHIM),
            bind_mount(self._preload, PRELOAD),
            bind_mount(files.policy, libraries.CONTAINER_POLICY),
            bind_mount(files.usage, libraries.CONTAINER_USAGE, writable=True),
        ]

    def keep_only(self, uids: Collection[str], libraries_in_use: Collection[str]) -> None:
        for folder in self._pods.iterdir():
            if folder.name not in uids:
                shutil.rmtree(folder, ignore_errors=True)
        for library in self._libraries.iterdir():
            if library.name != self.library and library.name not in libraries_in_use:
                library.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AliquotError(f"{folder}: another agent is running there") from None
        yield


def _ensure(path: Path, content: bytes, mode: int) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_whole(path, content, mode)

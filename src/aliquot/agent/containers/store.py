"""The agent's folder on the host: what it has admitted, and the files that each container mounts.

A running container holds its files by inode, so none that changes is replaced while it can be in use. The record is the
last of a pod's files that the agent trusts: once it is written, edits of the pod's annotations change nothing.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from aliquot.agent.containers.container_edits import HostFiles
from aliquot.agent.containers.policy_file import NO_LIMIT, Limit, Policy, add_loans, write_measurement, write_policy
from aliquot.agent.containers.usage_file import add_waits, create_usage, read_usage
from aliquot.agent.host import libraries
from aliquot.agent.host.files import VERSION, Versioned, read_versioned, write_whole
from aliquot.agent.host.selinux import label_for_containers
from aliquot.model.cards import CardUse, ContainerPhase, Share
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

_RECORD, _IDLE_RECORD = "admitted.json", "idle.json"  # no container can have these names


class AnsweredResize(msgspec.Struct, frozen=True):
    """The last order of a resize that the agent has carried out or refused."""

    revision: str = ""
    refusal: str = ""


class AdmittedGrant(NamedTuple):
    card_uses: tuple[CardUse, ...]  # each names its card by UUID
    queue: str
    resize: AnsweredResize = AnsweredResize()
    sliced: frozenset[str] = frozenset()  # containers whose memory was resized, so that none has a card whole by asking

    def of(self, container: str) -> tuple[CardUse, ...]:
        return tuple(use for use in self.card_uses if use.container == container)


class Files(NamedTuple):
    policy: Path
    usage: Path


class _StoredUse(msgspec.Struct):
    container: str | None
    uuid: str
    memory_mib: int
    cores: int
    start: int
    transient: bool
    ceiling_mib: int = 0


class _Record(Versioned, frozen=True):
    queue: str
    holds: list[_StoredUse]
    library: str = ""  # version 1 has it. A container gets the shim of the agent that starts it
    resize: AnsweredResize = AnsweredResize()
    sliced: frozenset[str] = frozenset()


class Store:
    def __init__(self, folder: Path) -> None:
        self._pods = folder / "pods"
        self._libraries = folder / "lib"
        self._preload = folder / "ld.so.preload"
        self._shim = self._libraries / "libaliquot.so"
        self._hook = self._libraries / "preload-hook"

    def install(self, shim: Path, hook: Path) -> None:
        """Put this release's shim and hook in place. A running container keeps the shim that it has mounted."""
        # A usage file is writable by anyone, since a container may run as any user. This folder keeps the host's out.
        self._pods.mkdir(mode=0o700, exist_ok=True)
        self._libraries.mkdir(exist_ok=True)
        _ensure(self._shim, shim.read_bytes(), 0o755)
        _ensure(self._hook, hook.read_bytes(), 0o755)
        _ensure(self._preload, f"{libraries.CONTAINER_SHIM}\n".encode(), 0o644)

    @property
    def can_run_hook(self) -> bool:
        """False where the folder is on a `noexec` mount."""
        return os.access(self._hook, os.X_OK)

    def admitted_grants(self) -> dict[str, AdmittedGrant]:
        """Read the records, by pod UID. One that cannot be read is left out, and made again from the pod."""
        found = {}
        for folder in self._pods.iterdir():
            try:
                record = read_versioned(folder / _RECORD, _Record)
            except AliquotError as error:
                log.warning("record ignored", extra={"error": str(error)})
                continue
            if record:
                uses = tuple(
                    CardUse(
                        u.container,
                        Share(u.memory_mib, cores=u.cores),
                        ContainerPhase(u.start, u.transient),
                        u.uuid,
                        ceiling_mib=u.ceiling_mib,
                    )
                    for u in record.holds
                )
                found[folder.name] = AdmittedGrant(uses, record.queue, resize=record.resize, sliced=record.sliced)
        return found

    def record(self, uid: str, grant: AdmittedGrant) -> None:
        uses = [
            _StoredUse(
                u.container,
                u.uuid or "",
                u.share.memory_mib,
                u.share.cores,
                u.phase.start,
                u.phase.transient,
                u.ceiling_mib,
            )
            for u in grant.card_uses
        ]
        (self._pods / uid).mkdir(exist_ok=True)
        record = _Record(VERSION, grant.queue, uses, resize=grant.resize, sliced=grant.sliced)
        write_whole(self._pods / uid / _RECORD, msgspec.json.encode(record))

    def idle_record(self, uid: str) -> Path:
        return self._pods / uid / _IDLE_RECORD

    def files(self, uid: str, container: str) -> Files:
        return Files(self._pods / uid / container / "policy", self._pods / uid / container / "usage")

    def write_files(
        self, files: Files, uses: Sequence[CardUse], whole: Collection[str], *, report_only: bool, starting: bool
    ) -> None:
        """Write a container's limits. It has none on the cards that it has `whole`.

        One that is `starting` has no untracked memory, and gets a new usage file if its last run damaged the old one.
        It will run under this release's shim, so its files get their sections for lending.
        """
        files.policy.parent.mkdir(exist_ok=True)
        limits = tuple(Limit(u.uuid or "", limit_bytes(u, whole)) for u in uses)
        write_policy(files.policy, Policy(limits, report_only, measured=True))
        if starting:
            for position in range(len(uses)):
                write_measurement(files.policy, position, len(uses), 0, 0)
            if read_usage(files.usage, len(uses)) is None:
                files.usage.unlink(missing_ok=True)
        create_usage(files.usage, len(uses))
        if starting:
            add_loans(files.policy, len(uses))
            add_waits(files.usage, len(uses))
        for path in files:
            label_for_containers(path)

    def host_files(self, files: Files) -> HostFiles:
        return HostFiles(self._shim, self._preload, *files, self._hook if self.can_run_hook else None)

    def keep_only(self, uids: Collection[str]) -> None:
        for folder in self._pods.iterdir():
            if folder.name not in uids:
                shutil.rmtree(folder, ignore_errors=True)
        for library in set(self._libraries.iterdir()) - {self._shim, self._hook}:
            library.unlink(missing_ok=True)


def limit_bytes(use: CardUse, whole: Collection[str]) -> int:
    return NO_LIMIT if use.uuid in whole else use.share.memory_mib << 20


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
    label_for_containers(path)

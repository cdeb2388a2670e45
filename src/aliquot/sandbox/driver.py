"""A stand-in for NVIDIA's driver: cards that programs can allocate on and keep busy, and that can be made to fail."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import UUID

from aliquot.agent.host.libraries import stand_in_folder
from aliquot.model.cards import MigPlacement
from aliquot.model.errors import AliquotError

CONTEXT_BYTES = 2 << 20

_LOST, _MIG, _WSL, _JUNK_SAMPLES, _DESTROYED, _BRIDGED, _NO_MEMORY_FIGURE = 1, 2, 4, 8, 16, 32, 64
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # of shim/stand_in/control.c: the result, then the arguments
    "create": (c_void_p, c_char_p),
    "open": (c_void_p, c_char_p),
    "add": (c_bool, c_void_p, c_char_p, c_char_p, c_uint64, c_uint64, c_uint64),
    "make_instance": (None, c_void_p, c_int, c_uint, c_uint, c_uint, c_uint),
    "find": (c_int, c_void_p, c_char_p),
    "set_mode": (None, c_void_p, c_int, c_uint, c_bool),
    "set_minor": (None, c_void_p, c_int, c_uint),
    "set_recovery_action": (None, c_void_p, c_int, c_int),
    "set_driver_version": (None, c_void_p, c_char_p),
    "set_idle_credit": (None, c_void_p, c_bool),
    "raise_xid": (None, c_void_p, c_int, c_uint64),
    "fail": (c_bool, c_void_p, c_int, c_char_p, c_int),
    "used_bytes": (c_uint64, c_void_p, c_int),
    "peak_bytes": (c_uint64, c_void_p, c_int),
    "denials": (c_uint64, c_void_p, c_int),
    "busy_nanoseconds": (c_uint64, c_void_p, c_int, c_uint),
}


class StandInInstance(NamedTuple):
    uuid: str
    profile: str
    memory_mib: int
    site: MigPlacement


class StandInCard(NamedTuple):
    uuid: str
    model: str
    memory_mib: int  # what programs can have
    reserve_mib: int = 0  # the driver's own, on top of that
    context_bytes: int = CONTEXT_BYTES  # for each process; a multiple of 2 MiB
    instances: tuple[StandInInstance, ...] = ()  # with any, it is in MIG mode


def card_uuid(node: str, index: int) -> str:
    """Make a card's UUID, which is the same every time."""
    return f"GPU-{UUID(bytes=hashlib.sha256(f'{node}/{index}'.encode()).digest()[:16])}"


def instance_uuid(parent: str, index: int) -> str:
    return card_uuid(parent, index).replace("GPU-", "MIG-")


class StandInDriver:
    """One machine's cards. Their state is a file in `folder`, which all of its processes share."""

    def __init__(self, folder: Path) -> None:
        self._path = _state_file(folder)
        self._machine = _control("open")(bytes(self._path))
        if not self._machine:
            raise AliquotError(f"{self._path} is not the state of a stand-in driver of this version")

    @classmethod
    def create(cls, folder: Path, cards: Iterable[StandInCard]) -> Self:
        path = _state_file(folder)
        folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if not _control("create")(bytes(path)):
            raise AliquotError(f"cannot write {path}")
        driver = cls(folder)
        for card in cards:
            driver._add(card)
            for instance in card.instances:
                driver.make_instance(card, instance)
        return driver

    def make_instance(self, parent: StandInCard, instance: StandInInstance) -> None:
        uuid, profile, memory_mib, site = instance
        self._add(StandInCard(uuid, f"{parent.model} MIG {profile}", memory_mib, context_bytes=parent.context_bytes))
        self._call("make_instance", parent.uuid, site.gpu_instance, site.compute_instance, site.start, site.size)

    def destroy_instance(self, uuid: str) -> None:
        self._call("set_mode", uuid, _DESTROYED, True)

    def environment(self, visible: Iterable[str] | None = None) -> dict[str, str]:
        """The variables that make a process use this driver. `visible` has the UUIDs that a container was given."""
        variables = {"LD_LIBRARY_PATH": os.fspath(stand_in_folder()), "ALIQUOT_STAND_IN": os.fspath(self._path)}
        return variables if visible is None else {**variables, "ALIQUOT_STAND_IN_CARDS": ",".join(visible)}

    def raise_xid(self, uuid: str, code: int) -> None:
        """Report an Xid. A card that needed nothing needs a reboot after 79, and a reset after 95, 119 or 120.

        `set_recovery_action(uuid, 0)` stands for either. The real driver also reports that change, as Xid 154.
        """
        self._call("raise_xid", uuid, code)

    def set_recovery_action(self, uuid: str, action: int | None) -> None:
        """Set what NVML says the card needs: 0 nothing, 1 a reset, 2 a reboot. None is a driver that cannot tell."""
        self._call("set_recovery_action", uuid, -1 if action is None else action)

    def set_minor(self, uuid: str, minor: int) -> None:
        """Make the card /dev/nvidia<minor>. At first that number is its index."""
        self._call("set_minor", uuid, minor)

    def set_driver_version(self, text: str) -> None:
        _control("set_driver_version")(self._machine, text.encode())

    def set_no_memory_figure(self, uuid: str, on: bool) -> None:
        """Make NVML answer "not supported" for the card's memory, as it does for an integrated GPU."""
        self._call("set_mode", uuid, _NO_MEMORY_FIGURE, on)

    def set_lost(self, uuid: str, on: bool) -> None:
        self._call("set_mode", uuid, _LOST, on)

    def set_mig(self, uuid: str, on: bool) -> None:
        self._call("set_mode", uuid, _MIG, on)

    def bridge(self, *uuids: str) -> None:
        """Join these cards by NVLink."""
        for uuid in uuids:
            self._call("set_mode", uuid, _BRIDGED, True)

    def set_wsl(self, uuid: str, on: bool) -> None:
        """Imitate WSL, where NVML has no figures for single processes, and no events."""
        self._call("set_mode", uuid, _WSL, on)

    def set_idle_credit(self, to_last_user: bool) -> None:
        """Choose who owns a sample that finds the engine idle. At first nobody does."""
        _control("set_idle_credit")(self._machine, to_last_user)

    def set_junk_samples(self, uuid: str, on: bool) -> None:
        self._call("set_mode", uuid, _JUNK_SAMPLES, on)

    def fail(self, uuid: str, symbol: str, code: int) -> None:
        """Make a call return `code` until that is set to 0. A negative one is a signal that it raises in its caller.

        An NVML call fails for this card only, and a CUDA call for every card.
        """
        if not self._call("fail", uuid, symbol.encode(), code):
            raise AliquotError(f"{self._path}: too many calls are set to fail")

    def used_bytes(self, uuid: str) -> int:
        return self._call("used_bytes", uuid)

    def peak_bytes(self, uuid: str) -> int:
        return self._call("peak_bytes", uuid)

    def denials(self, uuid: str) -> int:
        """How often the card was asked for more memory than it had."""
        return self._call("denials", uuid)

    def busy_seconds(self, uuid: str, pid: int | None = None) -> float:
        """How long the card has run kernels: those of one live process, or everyone's."""
        return self._call("busy_nanoseconds", uuid, pid or 0) / 1e9

    def _add(self, card: StandInCard) -> None:
        sizes = card.memory_mib << 20, card.reserve_mib << 20, card.context_bytes
        if not _control("add")(self._machine, UUID(card.uuid.partition("-")[2]).bytes, card.model.encode(), *sizes):
            raise AliquotError(f"{self._path}: the stand-in driver has no room for {card.uuid}")

    def _call(self, name: str, uuid: str, *arguments: object) -> int:
        if (position := _control("find")(self._machine, uuid.encode())) < 0:
            raise AliquotError(f"{self._path}: the stand-in driver has no card {uuid}")
        answer: int = _control(name)(self._machine, position, *arguments)
        return answer


def _state_file(folder: Path) -> Path:
    return folder.absolute() / "machine"


@functools.cache
def _control(name: str) -> Any:
    function = ctypes.CDLL(os.fspath(stand_in_folder() / "libcontrol.so"))[f"stand_in_{name}"]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function

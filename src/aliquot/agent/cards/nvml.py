"""What the driver knows of the node's cards, by UUID. A figure that it cannot give is None, and nothing raises.

One thread at a time may use it.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import pynvml

from aliquot.model.cards import MigPlacement
from aliquot.model.errors import AliquotError

APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})  # a program's own faults, which leave the card sound

_ATTEMPTS = 3
_MOST_BEHIND_MICROSECONDS = 10_000_000  # the driver keeps no older samples
_MOST_AHEAD_MICROSECONDS = 60_000_000  # a later time is junk
_NVLINK_SCORE = 100
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# An empty place, an instance that has just been destroyed, or one that this process may not see.
_NO_INSTANCE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NO_PERMISSION)
_RECOVERY_ACTIONS = {  # nvmlDeviceGpuRecoveryAction_t
    0: "",
    1: "a reset",
    2: "a reboot",
    3: "its peer-to-peer traffic drained",
    4: "a drain and a reset",
    5: "its IMEX domain recovered",
    6: "a bus reset",
    7: "a reboot of the whole system",
}


class Instance(NamedTuple):
    uuid: str
    profile: str  # as NVML writes it
    memory_mib: int
    site: MigPlacement


class Device(NamedTuple):
    uuid: str
    index: int  # type: ignore[assignment]
    model: str
    memory_mib: int  # less the driver's reserve; 0 for a card that does not tell it
    numa: int
    mig: bool
    instances: tuple[Instance, ...] = ()
    links: tuple[tuple[str, int], ...] = ()  # as a card's
    minor: int | None = None  # the N of /dev/nvidiaN


class Memory(NamedTuple):
    used_bytes: int | None  # less the driver's reserve
    by_pid: Mapping[int, int | None] | None  # host PIDs


class Load(NamedTuple):
    """Parts of the time, from 0 to 1."""

    busy: float | None
    memory_busy: float | None


class Samples(NamedTuple):
    """The driver makes one to six samples a second. Each has the whole card's busy time, and at most one owner."""

    busy: list[float]  # from 0 to 1, in each sample
    by_pid: Mapping[int, float]  # the busy time of the samples that a process owns, as a part of the time of all


class Xid(NamedTuple):
    uuid: str | None
    code: int


class Nvml:
    def __init__(self) -> None:
        self.unlisted: list[str] = []  # a line for each card that the last listing left out
        self._handles: dict[str, Any] = {}
        self._instance_handles: dict[str, Any] = {}  # as of the last listing: the driver reuses them
        self._sampled: dict[str, int] = {}  # the time of the newest sample read, in microseconds
        self._events: Any = None
        self._links: dict[str, tuple[tuple[str, int], ...]] = {}

    def __enter__(self) -> Self:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise AliquotError(f"no GPU: NVIDIA's driver does not answer ({error})") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(pynvml.NVMLError):
            if self._events:
                pynvml.nvmlEventSetFree(self._events)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def driver_version(self) -> str | None:
        version: str | None = _try(pynvml.nvmlSystemGetDriverVersion)
        return version

    def devices(self) -> list[Device]:
        """List the cards that answer."""
        found, self.unlisted, self._instance_handles = [], [], {}
        for index in range(_try(pynvml.nvmlDeviceGetCount) or 0):
            try:
                found.append(self._device(index))
            except pynvml.NVMLError as error:
                self.unlisted.append(f"the driver cannot describe card {index}: {error}")
        return self._with_links(found)

    def recovery_action(self, uuid: str) -> str | None:
        """What the card needs before it is sound again, as in "a reset". Empty for nothing."""
        if (handle := self._handle(uuid)) is None:
            return None
        fields = _try(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        action = fields[0].value.uiVal
        return _RECOVERY_ACTIONS.get(action, f"NVML's recovery action {action}")

    def memory(self, uuid: str) -> Memory:
        if (handle := self._handle(uuid)) is None:
            return Memory(None, None)
        _, used = _try(_size_and_use, handle) or (None, None)
        if (computing := _try(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)) is None:
            return Memory(used, None)
        # A process that does both is in both lists, with its whole use in each.
        drawing = _try(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
        return Memory(used, {process.pid: process.usedGpuMemory for process in [*drawing, *computing]})

    def load(self, uuid: str) -> Load:
        handle = self._handle(uuid)
        rates = None if handle is None else _try(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Load(None, None) if rates is None else Load(min(rates.gpu / 100, 1), min(rates.memory / 100, 1))

    def samples(self, uuid: str) -> Samples | None:
        """The card's utilisation since the last call. None if the driver has no figures for single processes."""
        if (handle := self._handle(uuid)) is None:
            return None
        now = round(time.time() * 1e6)
        since, horizon = self._sampled.get(uuid, 0), now + _MOST_AHEAD_MICROSECONDS
        if not now - _MOST_BEHIND_MICROSECONDS < since < horizon:  # the first call, or the clock was set
            since = now - 1_000_000
        if (whole := _try(_card_samples, handle, since)) is None:  # the last one alone is a fair sample of them
            latest = self.load(uuid).busy
            whole = [] if latest is None else [(now, latest)]
        if (owners := _try(_process_samples, handle, since)) is None:
            return None
        whole = [(stamp, busy) for stamp, busy in whole if since < stamp < horizon and busy <= 1]
        self._sampled[uuid] = max((stamp for stamp, _ in whole), default=since)
        if not whole:  # the processes' samples are read again, with the card's
            return Samples([], {})
        parts = defaultdict(list)
        for each in owners:
            if each.pid and 0 < each.smUtil <= 100 and since < each.timeStamp < horizon:
                parts[each.pid].append(each.smUtil / 100)
        return Samples([busy for _, busy in whole], {pid: sum(part) / len(part) for pid, part in parts.items()})

    def watch_xids(self, uuid: str) -> bool:
        """Subscribe to a card's Xids. Returns False if it cannot report them. Earlier ones are lost."""
        if (handle := self._handle(uuid)) is None:
            return False
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        except pynvml.NVMLError:
            return False
        return True

    def next_xid(self, wait_seconds: float) -> Xid | None:
        event = _try(pynvml.nvmlEventSetWait_v2, self._events, round(wait_seconds * 1000)) if self._events else None
        if event is None or event.eventType != pynvml.nvmlEventTypeXidCriticalError:
            return None
        # By handle, since a card that has fallen off the bus cannot give its UUID.
        uuids = (uuid for uuid, handle in self._handles.items() if bytes(handle) == bytes(event.device))
        return Xid(next(uuids, None), event.eventData)

    def _device(self, index: int) -> Device:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        mig = bool((_try(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0])
        try:
            size, _ = _size_and_use(handle)
        except pynvml.NVMLError as error:
            # An integrated GPU has no figure, and only a privileged caller is told that of a card in MIG mode.
            if not mig and error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            size = 0
        minor = _try(pynvml.nvmlDeviceGetMinorNumber, handle)
        instances = self._instances(handle) if mig else ()
        self._handles[uuid] = handle
        return Device(uuid, index, model, size >> 20, _numa_node(handle), mig, instances, minor=minor)

    def _with_links(self, devices: list[Device]) -> list[Device]:
        """Add each card's link scores, unless all are equal and so give nothing to choose by."""
        uuids = [device.uuid for device in devices if not device.mig]
        if uuids != list(self._links):  # it takes calls for each pair of cards, and the throttle waits meanwhile
            self._links = {
                one: tuple(
                    (other, _link_score(self._handles[one], self._handles[other])) for other in uuids if other != one
                )
                for one in uuids
            }
        if len({score for scores in self._links.values() for _, score in scores}) < 2:
            return devices
        return [device._replace(links=self._links.get(device.uuid, ())) for device in devices]

    def _instances(self, parent: Any) -> tuple[Instance, ...]:
        """List a card's MIG instances. Compute instances of one GPU instance get equal parts of its memory."""
        found = []
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
            try:
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
                found.append(_instance(parent, handle))
            except pynvml.NVMLError as error:
                if error.value not in _NO_INSTANCE:
                    raise
            else:
                self._instance_handles[found[-1].uuid] = handle
        sharers = Counter(each.site.gpu_instance for each in found)
        return tuple(each._replace(memory_mib=each.memory_mib // sharers[each.site.gpu_instance]) for each in found)

    def _handle(self, uuid: str) -> Any:
        if uuid.startswith("MIG-"):
            return self._instance_handles.get(uuid)
        if uuid not in self._handles and (handle := _try(pynvml.nvmlDeviceGetHandleByUUID, uuid)) is not None:
            self._handles[uuid] = handle
        return self._handles.get(uuid)


def _try(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _instance(parent: Any, handle: Any) -> Instance:
    ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
    gpu_instance = _try(pynvml.nvmlDeviceGetGpuInstanceById, parent, ids[0])
    info = None if gpu_instance is None else _try(pynvml.nvmlGpuInstanceGetInfo, gpu_instance)
    site = MigPlacement(*ids) if info is None else MigPlacement(*ids, info.placement.start, info.placement.size)
    profile = pynvml.nvmlDeviceGetName(handle).rpartition(" ")[2]  # as in "NVIDIA A30 MIG 2g.12gb"
    return Instance(pynvml.nvmlDeviceGetUUID(handle), profile, _size_and_use(handle)[0] >> 20, site)


def _link_score(one: Any, other: Any) -> int:
    if _try(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
        return _NVLINK_SCORE
    distance: int | None = _try(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)  # from 0, on one board
    return 0 if distance is None else int(pynvml.NVML_TOPOLOGY_SYSTEM - distance)


def _size_and_use(handle: Any) -> tuple[int, int]:
    if memory := _try(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return memory.total - memory.reserved, memory.used
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)  # a driver before 510 does not tell its reserve apart
    return memory.total, memory.used


def _numa_node(handle: Any) -> int:
    try:
        address = pynvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:]  # the kernel's domain has 4 digits, not 8
        return max(int((_PCI_DEVICES / address / "numa_node").read_text()), 0)
    except (pynvml.NVMLError, OSError, ValueError):
        return 0


def _card_samples(handle: Any, since: int) -> list[tuple[int, float]]:
    """Each one's time, and the part of its period in which the card was busy."""
    try:
        _, samples = pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_FOUND:
            raise
        return []
    return [(each.timeStamp, each.sampleValue.uiVal / 100) for each in samples]


def _process_samples(handle: Any, since: int) -> list[Any] | None:
    for _ in range(_ATTEMPTS):
        try:
            return list(pynvml.nvmlDeviceGetProcessUtilization(handle, since))
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return []
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:  # else a process began between its two calls
                raise
    return None

"""The kubelet's record of which container was given which devices: the one place that ties a token to a pod.

The format is the kubelet's own and has no version. Unknown fields are ignored, and anything else is an error.
"""

from pathlib import Path
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from aliquot.agent.containers import cdi
from aliquot.agent.host.files import stamp
from aliquot.agent.kubelet import plugin_api
from aliquot.manifests.dialects import mig, native, nvidia
from aliquot.model.errors import AliquotError

FILE_NAME = "kubelet_internal_checkpoint"
RESOURCES = (nvidia.GPU, native.SLOT)  # served on every node; there is one more for each MIG profile


class _StoredEntry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    container_name: str
    resource_name: str
    device_ids: dict[str, list[str] | None] | list[str] | None = field(name="DeviceIDs")  # by NUMA node; once a list
    alloc_resp: bytes | None

    @property
    def ids(self) -> frozenset[str]:
        if isinstance(self.device_ids, dict):
            return frozenset(name for names in self.device_ids.values() for name in names or ())
        return frozenset(self.device_ids or ())


class _StoredData(Struct, rename="pascal"):
    pod_device_entries: list[_StoredEntry] | None


class _Stored(Struct, rename="pascal"):
    data: _StoredData


class Entry(NamedTuple):
    pod_uid: str
    container: str
    resource: str
    ids: frozenset[str]
    token: str | None  # None where the plugin that ran before Aliquot made the allocation


class Checkpoint:
    def __init__(self, plugin_folder: Path) -> None:
        self.path = plugin_folder / FILE_NAME
        self._stamp: object = None
        self._entries: tuple[Entry, ...] = ()

    def read(self) -> tuple[Entry, ...]:
        """The entries for Aliquot's resources, as they are now."""
        seen = stamp(self.path)
        try:
            stored = msgspec.json.decode(self.path.read_bytes(), type=_Stored).data.pod_device_entries or ()
            self._entries = tuple(_entry(entry) for entry in stored if is_served(entry.resource_name))
        except FileNotFoundError:
            self._entries = ()
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise AliquotError(f"cannot read the kubelet's checkpoint, {self.path}: {error}") from None
        self._stamp = seen
        return self._entries

    def latest(self) -> tuple[Entry, ...]:
        """The last entries that could be read. Cheap while the file is unchanged."""
        try:
            return self._entries if stamp(self.path) == self._stamp else self.read()
        except AliquotError:
            return self._entries


def is_served(resource: str) -> bool:
    return resource in RESOURCES or resource.startswith(mig.PREFIX)


def _entry(stored: _StoredEntry) -> Entry:
    try:
        names = [device.name for device in plugin_api.Allocation.FromString(stored.alloc_resp or b"").cdi_devices]
    except DecodeError:
        names = []
    token = next(filter(None, map(cdi.token_of, names)), None)
    return Entry(stored.pod_uid, stored.container_name, stored.resource_name, stored.ids, token)

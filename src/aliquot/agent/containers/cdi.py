"""CDI specs: NVIDIA's, which say what a container needs to use a card, and ours, one for each container.

The runtime resolves a token's device name only as it creates the container, and fails if it cannot. So until the
agent has written the spec, the container does not start. container_edits.py deals with a runtime that has CDI off.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import ryaml
from msgspec import Struct

from aliquot.agent.containers.stale_spec import DriverFacts, disagreements
from aliquot.agent.host.files import stamp, write_whole
from aliquot.manifests.dialects import nvidia
from aliquot.model.errors import AliquotError

KIND = "aliquot.io/share"
TOKEN_VARIABLE = "ALIQUOT_TOKEN"
_DEVICE_NAME = re.compile(rf"{re.escape(KIND)}=(t[0-9a-f]{{32}})")
_PREFIX = "aliquot_"
_SUFFIXES = (".json", ".yaml")
_LEAST_VERSION = "0.4.0"  # for a mount that has a type
_ADVICE = "make one with `nvidia-ctk cdi generate`"

Edits = dict[str, Any]  # NVIDIA's are passed on as they are, so that a field from a later CDI is not lost


class Device(Struct, rename="camel"):
    name: str
    container_edits: Edits = {}


class Spec(Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[Device]
    container_edits: Edits = {}


def new_token() -> str:
    return f"t{secrets.token_hex(16)}"  # old runtimes refuse a name that begins with a digit


def device_name(token: str) -> str:
    return f"{KIND}={token}"


def token_of(name: str) -> str | None:
    match = _DEVICE_NAME.fullmatch(name)
    return match[1] if match else None


def spec_files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name.endswith(_SUFFIXES))
    except OSError:
        return []


def read_spec(path: Path) -> Spec | None:
    """Read a CDI spec. Returns None for any other file, since the folders are shared with other vendors."""
    return _parsed(path, stamp(path))


@lru_cache(maxsize=64)
def _parsed(path: Path, _stamp: object) -> Spec | None:
    try:
        return msgspec.convert(ryaml.loads(path.read_text()), Spec)
    except (OSError, ValueError, RecursionError, ryaml.InvalidYamlError):
        return None


class Catalogue:
    """The devices of other vendors' specs, as they were at one moment."""

    def __init__(self, folders: Sequence[Path], further_devices: Sequence[str]) -> None:
        paths = (path for folder in folders for path in spec_files(folder) if not path.name.startswith(_PREFIX))
        specs = ((path, spec) for path in paths if (spec := read_spec(path)))
        self._devices = {
            f"{spec.kind}={each.name}": (path, spec, each) for path, spec in specs for each in spec.devices
        }
        self._places = " or ".join(map(str, folders))
        self._further = further_devices

    def problem(self, uuid: str, facts: DriverFacts) -> str:
        """Why no container could be given the card, or an empty string."""
        try:
            _, parts = self.edits([uuid])
        except AliquotError as error:
            return str(error)
        path, _, _ = self._devices[f"{nvidia.GPU}={uuid}"]
        return next((f"the CDI spec {path} is stale: {each}" for each in disagreements(parts, facts)), "")

    def edits(self, uuids: Sequence[str]) -> tuple[list[str], list[Edits]]:
        """The CDI versions and the edits of these cards and of the further devices. Raises AliquotError."""
        names = [*(f"{nvidia.GPU}={uuid}" for uuid in uuids), *self._further]
        for name in names:
            if name not in self._devices:
                advice = "it is named by --cdi-device" if name in self._further else _ADVICE
                raise AliquotError(f"no CDI spec in {self._places} has the device {name}; {advice}")
        _, specs, devices = zip(*(self._devices[name] for name in names), strict=True)
        return [spec.cdi_version for spec in specs], [each.container_edits for each in (*specs, *devices)]


class Specs:
    """Writes Aliquot's CDI specs to the last of the runtime's `folders`, which overrides the others.

    Every container also gets `further_devices`, which are full CDI names.
    """

    def __init__(self, folders: Sequence[Path], further_devices: Sequence[str] = ()) -> None:
        self._folders = folders
        self._further = further_devices
        self.folder = folders[-1]

    def catalogue(self) -> Catalogue:
        return Catalogue(self._folders, self._further)

    def write(self, pod_uid: str, container: str, tokens: Collection[str], uuids: Sequence[str], own: Edits) -> None:
        """Write a container's spec. The edits are the spec's, not its devices', so two tokens apply them once."""
        versions, parts = self.catalogue().edits(uuids)
        version = max(_LEAST_VERSION, *versions, key=lambda text: [*map(int, re.findall(r"\d+", text))])
        devices = [Device(token, {"env": [f"{TOKEN_VARIABLE}={token}"]}) for token in sorted(tokens)]
        spec = Spec(version, KIND, devices, _merged([*parts, own]))
        write_whole(self.folder / f"{_PREFIX}{pod_uid}_{container}.json", msgspec.json.encode(spec))

    def written(self) -> Iterator[tuple[str, Path]]:
        """Our specs, each with its pod's UID."""
        for path in spec_files(self.folder):
            if path.name.startswith(_PREFIX):
                yield path.name.split("_")[1], path


def _merged(parts: list[Edits]) -> Edits:
    merged: Edits = {}
    for part in parts:
        for key, value in part.items():
            if isinstance(value, list):
                earlier = merged.get(key, [])
                merged[key] = earlier + [item for item in value if item not in earlier]
            elif value is not None:
                merged[key] = value
    return merged

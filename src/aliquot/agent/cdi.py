"""CDI specs: NVIDIA's, which say what a container needs to use a card, and ours, one for each container.

The runtime resolves a token's device name only as it creates the container, and fails if it cannot. So until the
agent has written the spec, the container does not start.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import ryaml
from msgspec import Struct

from aliquot.agent.files import stamp, write_whole
from aliquot.manifests import nvidia
from aliquot.model.errors import AliquotError

KIND = "aliquot.io/share"
TOKEN_VARIABLE = "ALIQUOT_TOKEN"
_DEVICE_NAME = re.compile(rf"{re.escape(KIND)}=(t[0-9a-f]{{32}})")
_PREFIX = "aliquot_"
_SUFFIXES = (".json", ".yaml")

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


def bind_mount(source: Path, target: str, *, writable: bool = False) -> dict[str, object]:
    options = ["rw" if writable else "ro", "nosuid", "nodev", "bind"]
    return {"hostPath": str(source), "containerPath": target, "options": options}


def spec_files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name.endswith(_SUFFIXES))
    except OSError:
        return []


def read_spec(path: Path) -> Spec | None:
    """None if it is no spec: the folders are shared with other vendors."""
    return _parsed(path, stamp(path))


@lru_cache(maxsize=64)
def _parsed(path: Path, _stamp: object) -> Spec | None:
    try:
        return msgspec.convert(ryaml.loads(path.read_text()), Spec)
    except (OSError, ValueError, RecursionError, ryaml.InvalidYamlError):
        return None


class Specs:
    """`folders` are the runtime's, the one that overrides the others last. Ours are written there."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self.folder = folders[-1]

    def described_cards(self) -> Collection[str]:
        return self._nvidia().keys()

    def missing(self, uuid: str) -> str:
        places = " or ".join(map(str, self._folders))
        return f"no CDI spec in {places} has the device {nvidia.GPU}={uuid}; make one with `nvidia-ctk cdi generate`"

    def write(
        self, pod_uid: str, container: str, tokens: Collection[str], uuids: Sequence[str], mounts: list[Any]
    ) -> None:
        """The edits belong to the spec, not its devices, so a container with two tokens gets them once."""
        known = self._nvidia()
        for uuid in uuids:
            if uuid not in known:
                raise AliquotError(self.missing(uuid))
        sources = [known[uuid] for uuid in uuids]
        parts = [*(spec.container_edits for spec, _ in sources), *(device.container_edits for _, device in sources)]
        version = max((spec.cdi_version for spec, _ in sources), key=lambda text: [*map(int, re.findall(r"\d+", text))])
        devices = [Device(token, {"env": [f"{TOKEN_VARIABLE}={token}"]}) for token in sorted(tokens)]
        spec = Spec(version, KIND, devices, _merged([*parts, {"mounts": mounts}]))
        write_whole(self.folder / f"{_PREFIX}{pod_uid}_{container}.json", msgspec.json.encode(spec))

    def written(self) -> Iterator[tuple[str, Path]]:
        """Our specs, each with its pod's UID."""
        for path in spec_files(self.folder):
            if path.name.startswith(_PREFIX):
                yield path.name.split("_")[1], path

    def _nvidia(self) -> Mapping[str, tuple[Spec, Device]]:
        paths = (path for folder in self._folders for path in spec_files(folder) if not path.name.startswith(_PREFIX))
        specs = (spec for spec in map(read_spec, paths) if spec and spec.kind == nvidia.GPU)
        return {device.name: (spec, device) for spec in specs for device in spec.devices}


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

"""What Aliquot adds to a GPU container beside its cards: the shim, its files, and the proof that CDI is on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aliquot.agent.containers.cdi import Edits
from aliquot.agent.grant_check import Cards
from aliquot.agent.host import libraries
from aliquot.manifests.dialects.native import CDI_DISABLED_PATH, PRELOAD_LIST
from aliquot.manifests.dialects.nvidia import NO_VISIBLE_DEVICES

# The shim makes this CUDA_VISIBLE_DEVICES, unless the container has its own, which a CDI edit would replace.
_GRANTED_CARDS = "ALIQUOT_CUDA_VISIBLE_DEVICES"


class HostFiles(NamedTuple):
    shim: Path
    preload: Path
    policy: Path
    usage: Path
    hook: Path | None  # None where the state folder allows no program to run


def cdi_guard(runtime: str) -> list[dict[str, object]]:
    """The mounts, for Allocate, that stop a container unless its runtime applies the CDI spec.

    A runtime with CDI off ignores a CDI device without an error, and the container would have no limit. So it gets two
    mounts that cannot both be made, a file and one below it. Only the CDI spec mends the first.

    CRI-O gets none. It always has CDI on, and up to 1.33.0 it lets these mounts replace the spec's.
    """
    paths = () if runtime.startswith("cri-o:") else (CDI_DISABLED_PATH, f"{CDI_DISABLED_PATH}/check")
    return [{"container_path": path, "host_path": "/dev/null", "read_only": True} for path in paths]


def cuda_names(uuids: Sequence[str], cards: Cards) -> list[str]:
    """What CUDA calls these cards in a container that has every card's device node.

    vLLM and others accept only indexes. CUDA's are NVML's where all cards are there, undivided and of one model.
    """
    listed = list(cards.values())
    if all(c.index == at and c.healthy and not c.parent and c.model == listed[0].model for at, c in enumerate(listed)):
        indexes = [str(card.index) for card in listed if card.uuid in uuids]
        if len(indexes) == len(uuids):
            return indexes
    return list(uuids)


def shim_edits(files: HostFiles, token: str, visible: Sequence[str]) -> Edits:
    """The CDI edits that put a container under the shim. `visible`, unless empty, are the cards for CUDA to show."""
    options = ["nosuid", "nodev", "noexec", "mode=755", "size=64k"]
    edits: Edits = {
        "env": ["{name}={value}".format(**NO_VISIBLE_DEVICES)],
        "mounts": [
            _bind_mount(files.shim, libraries.CONTAINER_SHIM),
            _bind_mount(files.preload, PRELOAD_LIST),
            _bind_mount(files.policy, libraries.CONTAINER_POLICY),
            _bind_mount(files.usage, libraries.CONTAINER_USAGE, writable=True),
            {"hostPath": token, "containerPath": CDI_DISABLED_PATH, "type": "tmpfs", "options": options},
        ],
    }
    if visible:
        edits["env"].append(f"{_GRANTED_CARDS}={','.join(visible)}")
    if files.hook:
        arguments = [files.hook.name, token, CDI_DISABLED_PATH]
        edits["hooks"] = [{"hookName": "createContainer", "path": str(files.hook), "args": arguments}]
    return edits


def _bind_mount(source: Path, target: str, *, writable: bool = False) -> dict[str, object]:
    options = ["rw" if writable else "ro", "nosuid", "nodev", "bind"]
    return {"hostPath": str(source), "containerPath": target, "options": options}

"""NVIDIA's container runtime and CDI hook, built from their source, and the CDI spec of the emulated cards."""

import os
import shutil

import ryaml

from aliquot.manifests.dialects import nvidia
from aliquot.sandbox.driver import StandInCard, card_uuid
from aliquot.sandbox.programs import install
from tests.node.rig.cache import cached
from tests.node.rig.commands import run
from tests.support.builders.objects import A100

NODE = "gpu"
CARD_MIB = 16000
CARDS = tuple(StandInCard(card_uuid(NODE, index), A100, CARD_MIB) for index in range(2))
UUIDS = tuple(card.uuid for card in CARDS)
DRIVER_VERSION = "580.142"  # the stand-in's

_MODULE, _VERSION = "github.com/NVIDIA/nvidia-container-toolkit", "v1.19.1"
_PROGRAMS = ("nvidia-container-runtime", "nvidia-cdi-hook")
_LIBRARY_FOLDER = "/usr/lib/x86_64-linux-gnu"
_MAJOR, _CONTROL_MINOR = 195, 255


def programs():
    """The folder that holds them."""

    def build(folder):
        packages = (f"{_MODULE}/cmd/{name}@{_VERSION}" for name in _PROGRAMS)
        environment = os.environ | {"GOBIN": str(folder), "CGO_ENABLED": "1", "CC": "gcc"}
        # They name NVML's functions, and load that library only when they need it.
        run(_go(), "install", "-ldflags=-s -extldflags=-Wl,-z,lazy", *packages, env=environment, cwd=folder)

    return cached("toolkit", [_VERSION, *_PROGRAMS], build)


def _go():
    """From 1.21, Go fetches a later release of itself if a module needs one."""
    if (found := shutil.which("go")) and int(run(found, "env", "GOVERSION").split(".")[1]) >= 21:
        return found
    return install("go", "Go", ["go-nocgo >=1.25"]) / "go"


def cdi_spec():
    """As `nvidia-ctk cdi generate` writes it, which it cannot do without a real driver."""

    def node(name, minor):
        return {"path": f"/dev/{name}", "major": _MAJOR, "minor": minor, "fileMode": 0o666, "permissions": "rwm"}

    def hook(*arguments):
        return {
            "hookName": "createContainer",
            "path": "/usr/bin/nvidia-cdi-hook",
            "args": ["nvidia-cdi-hook", *arguments],
        }

    nodes = [node(f"nvidia{index}", index) for index in range(len(CARDS))]
    named = {name: [nodes[index]] for index, uuid in enumerate(UUIDS) for name in (str(index), uuid)} | {"all": nodes}
    libraries = [f"{_LIBRARY_FOLDER}/{name}.so.{DRIVER_VERSION}" for name in ("libcuda", "libnvidia-ml")]
    options = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
    shared = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [node("nvidiactl", _CONTROL_MINOR)],
        "hooks": [
            hook("create-symlinks", "--link", f"libcuda.so.1::{_LIBRARY_FOLDER}/libcuda.so"),
            hook("update-ldcache", "--folder", _LIBRARY_FOLDER),
        ],
        "mounts": [
            *({"hostPath": path, "containerPath": path, "options": options} for path in libraries),
            # What a kernel module would know: the cards' state, and each process's PID on the host.
            {"hostPath": "/run/aliquot-stand-in", "containerPath": "/run/aliquot-stand-in", "options": ["rbind"]},
        ],
    }
    devices = [{"name": name, "containerEdits": {"deviceNodes": given}} for name, given in named.items()]
    return ryaml.dumps({"cdiVersion": "0.5.0", "kind": nvidia.GPU, "devices": devices, "containerEdits": shared})

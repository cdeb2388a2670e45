"""Where the built C libraries are in this installation, and where a container finds the shim and its files."""

import os
import platform
from pathlib import Path

from aliquot.model.errors import AliquotError

# shim/preload/files.c has the same folder.
CONTAINER_SHIM = "/.aliquot/libaliquot.so"
CONTAINER_POLICY = "/.aliquot/policy"
CONTAINER_USAGE = "/.aliquot/usage"


def shim_library() -> Path:
    return _built("libaliquot.so")


def preload_hook() -> Path:
    """The OCI hook that adds an image's own `/etc/ld.so.preload` to the agent's."""
    return _built("preload-hook")


def stand_in_folder() -> Path:
    """Holds the stand-in driver's `libcuda.so.1` and `libnvidia-ml.so.1`."""
    return _built("stand-in/libcuda.so.1").parent


def shim_environment(policy: Path, usage: Path, shim: Path | None = None) -> dict[str, str]:
    """The variables that put a process under the shim outside a container. A mounted policy overrides them."""
    preload = os.fspath(shim or shim_library())
    if " " in preload or ":" in preload:
        raise AliquotError(f"cannot preload {preload}: the loader splits a path at a space or a colon")
    return {
        "LD_PRELOAD": preload,
        "ALIQUOT_POLICY_FILE": os.fspath(policy),
        "ALIQUOT_USAGE_FILE": os.fspath(usage),
    }


def _built(name: str) -> Path:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise AliquotError(f"the shim runs on Linux on x86_64 or aarch64, not {platform.system()} {platform.machine()}")
    path = Path(__file__).parents[2] / "lib" / platform.machine() / name
    if not path.is_file():
        raise AliquotError(f"{path} is missing: install Aliquot again, or in a checkout run `make shim`")
    return path

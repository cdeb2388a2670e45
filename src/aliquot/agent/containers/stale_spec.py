"""Tells whether NVIDIA's CDI edits for a card still describe the node. A reboot or a new driver outdates them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_CARD_NODE = re.compile(r".*/nvidia([0-9]+)")
_DRIVER_LIBRARY = re.compile(r".*/lib(?:cuda|nvidia-ml)\.so\.([0-9]{3,}(?:\.[0-9]+)+)")
_UVM_DRIVER = re.compile(r"^ *([0-9]+) nvidia-uvm$", re.MULTILINE)


class DriverFacts(NamedTuple):
    """What is true of one card now. A fact that is not known is None, and is not compared."""

    minor: int | None
    version: str | None
    uvm_major: int | None


def read_uvm_major(proc_root: Path) -> int | None:
    """The kernel gives the unified-memory device a new major number each time its module is loaded."""
    with suppress(OSError):
        if found := _UVM_DRIVER.search((proc_root / "devices").read_text()):
            return int(found[1])
    return None


def disagreements(edits: Iterable[dict[str, Any]], facts: DriverFacts) -> Iterator[str]:
    """Each way in which the edits differ from the driver."""
    for part in edits:
        for node in _entries(part, "deviceNodes"):
            path, major = str(node.get("hostPath") or node.get("path")), node.get("major")
            card = _CARD_NODE.fullmatch(path)
            if card and facts.minor not in (None, int(card[1])):
                yield f"it names {path}, and the card is /dev/nvidia{facts.minor}"
            elif path.endswith("/nvidia-uvm") and major and facts.uvm_major not in (None, major):
                yield f"it gives {path} the major number {major}, and the kernel gives it {facts.uvm_major}"
        for mount in _entries(part, "mounts"):
            library = _DRIVER_LIBRARY.fullmatch(str(mount.get("hostPath")))
            if library and facts.version not in (None, library[1]):
                yield f"it is for the driver {library[1]}, and the node runs {facts.version}"


def _entries(edits: dict[str, Any], key: str) -> list[dict[str, Any]]:
    listed = edits.get(key)
    return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []

"""Writing a file whole, and reading one back by its version."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from aliquot.model.errors import AliquotError

VERSION = 1


class Versioned(msgspec.Struct, frozen=True):
    version: int


_Format = TypeVar("_Format", bound=Versioned)


def write_whole(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write a file atomically, so that a reader sees the old file or the new one."""
    draft = path.with_name(f".{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as stream:
        os.fchmod(stream.fileno(), mode)  # whatever the umask
        stream.write(content)
    draft.replace(path)


def read_versioned(path: Path, kind: type[_Format]) -> _Format | None:
    """Read a JSON file of this release's version. Returns None if there is no such file."""
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=Versioned).version
        if version != VERSION:
            raise AliquotError(f"{path} has version {version}, and this Aliquot reads version {VERSION}")
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AliquotError(f"{path}: {error}") from None


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when the file is replaced or rewritten, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size

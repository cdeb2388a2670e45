"""Reads a file as text, however it was saved."""

import codecs
import sys
from pathlib import Path

from aliquot.model.errors import InputError

STDIN = "-"
MAX_FILE_BYTES = 4 << 30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CHUNK = 1 << 24


def label(path: str) -> str:
    return "standard input" if path == STDIN else path


def read_text(path: str) -> str:
    data = _read_bytes(path)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise InputError(f"{label(path)}: byte {error.start}: broken {encoding.upper()} text") from None
        # Older Windows programs save this way. What we read is ASCII, so a wrong guess only garbles comments.
        text = data.decode("cp1252", errors="replace")
    if (at := text.find("\0")) >= 0:
        raise InputError(
            f"{label(path)}: line {line_at(text, at)}: not a text file (it has a NUL byte); save it as UTF-8"
        )
    return text


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _read_bytes(path: str) -> bytearray:
    too_large = InputError(f"{label(path)}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    data = bytearray()
    try:
        if path != STDIN and Path(path).stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as stream:
            while chunk := stream.read(_CHUNK):
                data += chunk
                if len(data) > MAX_FILE_BYTES:
                    raise too_large
    except OSError as error:
        raise InputError(f"{label(path)}: {error.strerror or error}") from None
    return data

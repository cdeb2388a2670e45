"""A container's policy file: its cards, their limits, the pace of its launches, its untracked memory and its loans.

shim/preload/files.h reads it. Running processes have it mapped, so it is changed in place and never shrinks.
"""

import mmap
import os
import re
import stat
import struct
from enum import IntFlag
from pathlib import Path
from typing import NamedTuple

from aliquot.model.errors import AliquotError

VERSION = 1
MOST_CARDS = 64
NO_LIMIT = 2**64 - 1  # the shim counts the card's memory, and refuses none
SLOWEST_PACE = 2**32 - 1  # nanoseconds a launch

_MAGIC = b"ALQPOLCY"
_HEADER = struct.Struct("<8sIIII")  # magic, version, cards, report only, context bytes a thread
_LIMIT = struct.Struct("<16sQ")
_PACE = struct.Struct("<II")  # the pace and its complement, which shows a torn write
_MEASUREMENT = struct.Struct("<QQQ")  # untracked bytes, when they were measured, and a check for a torn write
_LOANS_HEADER = struct.pack("<8sI4x", b"ALQLOANS", 1)  # the section's magic and version
_LOAN = struct.Struct("<7Q")
# A file's mode has this bit while its section for loans counts. Earlier agents know no such section, but do reset the
# mode of every policy when they start. So it shows a rollback, with no change to a byte that an earlier shim reads.
_LENDING_MODE = stat.S_IXUSR
_CARD_SIZE = _LIMIT.size + _PACE.size
_UUID = re.compile(r"(?:GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)


class Limit(NamedTuple):
    uuid: str
    memory_bytes: int


class Policy(NamedTuple):
    limits: tuple[Limit, ...]
    report_only: bool = False
    context_bytes_per_thread: int = 2048  # a context is charged this for each thread that the card can hold
    measured: bool = False  # an agent writes the container's untracked memory here, and the shim may ask it to


class LoanFlag(IntFlag):
    CARD_HAS_BORROWERS = 1
    CARD_IS_SHORT = 2  # borrowers must give memory back
    IS_RECALLED = 4  # this container is one of them
    IS_VICTIM = 8  # and will be stopped if too little comes back


class Loan(NamedTuple):
    """A container's terms on one card, in bytes. Times are in nanoseconds on the monotonic clock."""

    ceiling: int = 0  # 0 unless it is elastic, and the next three then mean nothing
    limit: int = 0  # these three are as in `lending.Terms`
    booked: int = 0
    reach: int = 0
    began: int = 0  # they answer every request that was made before this
    flags: int = 0
    wait_seconds: int = 0


def write_policy(path: Path, policy: Policy) -> None:
    """Write a policy in place, so that running processes follow at once.

    A card that the file already lists keeps its pace, measurement and loan.
    """
    cards = len(policy.limits)
    if cards > MOST_CARDS:
        raise AliquotError(f"{path}: a container can have {MOST_CARDS} cards, not {cards}")
    limits = [_LIMIT.pack(_uuid_bytes(limit.uuid), limit.memory_bytes) for limit in policy.limits]
    content = _HEADER.pack(_MAGIC, VERSION, cards, policy.report_only, policy.context_bytes_per_thread)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
        os.fchmod(file.fileno(), 0o644 | os.fstat(file.fileno()).st_mode & _LENDING_MODE)  # whatever the umask
        before = file.read()
        for position, limit in enumerate(limits):
            same_card = before.startswith(limit[:16], len(content))
            content += limit + _packed(_pace_in(before, position) if same_card else 0)
        if policy.measured:
            blank = _packed_measurement(0, 0) * cards
            content += b"" if before[:16] == content[:16] and len(before) >= len(content) + len(blank) else blank
        file.seek(0)
        file.write(content)


def write_limit(path: Path, position: int, memory_bytes: int) -> None:
    """Change one card's limit with a single aligned store, so that no running process sees half of it."""
    offset = _HEADER.size + position * _CARD_SIZE + _LIMIT.size - 8
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), offset + 8) as mapped,
        memoryview(mapped).cast("Q") as words,
    ):
        words[offset // 8] = memory_bytes


def read_pace(path: Path, position: int) -> int:
    """Nanoseconds from one launch to the next on that card, or 0 for no limit."""
    return _pace_in(path.read_bytes(), position)


def write_pace(path: Path, position: int, pace: int) -> None:
    _write_at(path, _pace_offset(position), _packed(pace))


def write_measurement(path: Path, position: int, cards: int, untracked_bytes: int, began_ns: int) -> None:
    """Tell the shim what the driver holds for the container on one of its `cards`, beyond what the shim counts.

    `began_ns` is on the monotonic clock.
    """
    _write_at(path, _measurement_offset(position, cards), _packed_measurement(untracked_bytes, began_ns))


def read_untracked(path: Path, position: int, cards: int) -> int:
    """The last measurement of a container that has loans."""
    return int.from_bytes(_content_if_lending(path)[_measurement_offset(position, cards) :][:8], "little")


def add_loans(path: Path, cards: int) -> None:
    """Give a measured policy its section for loans, unless it has one. A process that runs already will not see it."""
    if read_loan(path, 0, cards) is None:
        _write_at(path, _measurement_offset(cards, cards), _LOANS_HEADER + _packed_loan(Loan()) * cards)
        path.chmod(0o644 | _LENDING_MODE)


def read_loan(path: Path, position: int, cards: int) -> Loan | None:
    """Read a container's terms on a card. None if its shim may not follow them.

    That is so without the section, and once an agent that does not lend has written the file: that agent may have
    started the container again, under its own shim.
    """
    content, offset = _content_if_lending(path), _loan_offset(position, cards)
    if len(content) < offset + _LOAN.size or not content.startswith(_LOANS_HEADER, _measurement_offset(cards, cards)):
        return None
    ceiling, limit, booked, reach, began, word, _ = _LOAN.unpack_from(content, offset)
    return Loan(ceiling, limit, booked, reach, began, word & 0xFFFFFFFF, word >> 32)


def write_loan(path: Path, position: int, cards: int, loan: Loan) -> None:
    _write_at(path, _loan_offset(position, cards), _packed_loan(loan))


def _content_if_lending(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.stat().st_mode & _LENDING_MODE else b""
    except FileNotFoundError:  # the pod has gone
        return b""


def _measurement_offset(position: int, cards: int) -> int:
    return _HEADER.size + cards * _CARD_SIZE + position * _MEASUREMENT.size


def _loan_offset(position: int, cards: int) -> int:
    return _measurement_offset(cards, cards) + len(_LOANS_HEADER) + position * _LOAN.size


def _packed_loan(loan: Loan) -> bytes:
    words = (*loan[:5], loan.flags | loan.wait_seconds << 32)
    return _LOAN.pack(*words, ~sum(words) & NO_LIMIT)


def _write_at(path: Path, offset: int, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.pwrite(descriptor, content, offset)
    finally:
        os.close(descriptor)


def _packed_measurement(untracked_bytes: int, began_ns: int) -> bytes:
    return _MEASUREMENT.pack(untracked_bytes, began_ns, untracked_bytes ^ began_ns ^ NO_LIMIT)


def _pace_offset(position: int) -> int:
    return _HEADER.size + position * _CARD_SIZE + _LIMIT.size


def _pace_in(content: bytes, position: int) -> int:
    word = content[_pace_offset(position) :][: _PACE.size]
    pace = int.from_bytes(word[:4], "little")
    return pace if word == _packed(pace) else 0


def _packed(pace: int) -> bytes:
    return _PACE.pack(pace, pace ^ SLOWEST_PACE)


def _uuid_bytes(uuid: str) -> bytes:
    if not (match := _UUID.fullmatch(uuid)):
        raise AliquotError(f"{uuid!r} is not the UUID of a GPU")
    return bytes.fromhex(match[1].replace("-", ""))

"""A container's usage file, in which the shim counts. shim/preload/files.h has the layout.

The container can write anything there. So the file is read, never mapped; every size comes from the caller; and a
file that makes no sense is None, not an error.
"""

import fcntl
import os
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

VERSION = 1
SLOTS = 1024

_MAGIC = b"ALQUSAGE"
_HEADER = struct.Struct("<8sIII44x")  # magic, version, cards, slots ever used
_TALLY = struct.Struct("<Q8xQQQ24x")  # launches, refusals, overruns, the driver's refusals
_HOLDING = struct.Struct("<QQ")  # bytes, and the part of them that contexts take
_WAITS_HEADER = struct.pack("<8sI4x", b"ALQWAITS", 1)  # the section's magic and version
_WAITS = struct.Struct("<QQQ")  # waits, their nanoseconds, those that failed
_REQUEST = struct.Struct("<QQ")  # bytes inside the grant, and bytes that would pass it
_LOCK = struct.Struct("hhqqi4x")  # struct flock
_MOST = 1 << 56  # no true count or size comes near it

_Figures = TypeVar("_Figures")


class CardUsage(NamedTuple):
    used_bytes: int  # by the processes that are alive
    context_bytes: int  # a part of `used_bytes`
    launches: int
    refusals: int
    overruns: int
    driver_refusals: int = 0  # the driver ran out of memory inside the grant


class Waits(NamedTuple):
    """Allocations inside the grant that waited for the agent."""

    count: int  # type: ignore[assignment]
    seconds: float
    failed: int


class Denials(NamedTuple):
    """Allocations that failed for want of memory, by who denied them."""

    by_shim: int = 0
    by_driver: int = 0  # inside the grant
    by_timeout: int = 0  # inside the grant, of memory that had been lent


class _Head(NamedTuple):
    descriptor: int
    slots: int
    tallies: list[tuple[int, int, int, int]]


def create_usage(path: Path, cards: int) -> None:
    """Create the file unless it exists. Anyone may write it, since a container may run as any user."""
    if os.path.lexists(path):
        return
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        os.fchmod(file.fileno(), 0o666)
        # Written out, since a store into a hole of a full disk would kill the process that made it.
        file.write(_HEADER.pack(_MAGIC, VERSION, cards, 0).ljust(_size(cards), b"\0"))
    draft.replace(path)


def add_waits(path: Path, cards: int) -> None:
    """Give the file its section for waits, unless it has one. A process that runs already will not see it."""
    with os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b") as file:
        if not _has_waits(file.fileno(), cards):
            file.seek(_size(cards))
            file.write(_WAITS_HEADER.ljust(_waits_size(cards), b"\0"))


def read_waits(path: Path, cards: int) -> tuple[Waits, ...] | None:
    """Read the waits on each card. None also if the file has no section for them."""
    return _read(path, cards, _waits)


def read_requests(path: Path, cards: int, position: int) -> tuple[int, tuple[int, ...]]:
    """What live processes wait for on a card: the bytes inside the grant, and each allocation that would pass it."""
    posted = _read(path, cards, lambda head: _requests(head, position)) or []
    return sum(owed for owed, _ in posted), tuple(wished for _, wished in posted if wished)


def read_usage(path: Path, cards: int) -> tuple[CardUsage, ...] | None:
    """Read the usage of each card, in the order of the policy's cards."""
    return _read(path, cards, _usage)


def read_launches(path: Path, cards: int) -> tuple[int, ...] | None:
    """The same counts as `read_usage` gives, for less work."""
    return _read(path, cards, lambda head: tuple(tally[0] for tally in head.tallies))


def read_denials(path: Path, cards: int) -> tuple[Denials, ...] | None:
    """Read the failed allocations on each card, without the work of adding up the processes' memory."""
    return _read(path, cards, _denials)


def _head_size(cards: int) -> int:
    return _HEADER.size + cards * _TALLY.size


def _size(cards: int) -> int:
    return _head_size(cards) + SLOTS * cards * _HOLDING.size


def _waits_size(cards: int) -> int:
    return len(_WAITS_HEADER) + cards * (_WAITS.size + SLOTS * _REQUEST.size)


def _has_waits(descriptor: int, cards: int) -> bool:
    is_long_enough = os.fstat(descriptor).st_size >= _size(cards) + _waits_size(cards)
    return is_long_enough and os.pread(descriptor, len(_WAITS_HEADER), _size(cards)) == _WAITS_HEADER


def _read(path: Path, cards: int, figures: Callable[[_Head], _Figures | None]) -> _Figures | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size < _size(cards):
            return None
        content = os.pread(descriptor, _head_size(cards), 0)
        magic, version, listed, slots = _HEADER.unpack_from(content)
        tallies = [_TALLY.unpack_from(content, _head_size(position)) for position in range(cards)]
        if (magic, version, listed) != (_MAGIC, VERSION, cards) or slots > SLOTS:
            return None
        return figures(_Head(descriptor, slots, tallies)) if all(max(tally) < _MOST for tally in tallies) else None
    except (OSError, struct.error):  # the second if it shrinks as it is read
        return None
    finally:
        os.close(descriptor)


def _usage(head: _Head) -> tuple[CardUsage, ...] | None:
    cards = len(head.tallies)
    slot_size = cards * _HOLDING.size
    content = os.pread(head.descriptor, head.slots * slot_size, _head_size(cards))
    used, contexts, empty = [0] * cards, [0] * cards, bytes(slot_size)
    for index in range(head.slots):
        slot = content[index * slot_size : (index + 1) * slot_size]
        if slot != empty and _is_alive(head.descriptor, index):
            for position, (size, context_size) in enumerate(_HOLDING.iter_unpack(slot)):
                used[position] += size
                contexts[position] += min(context_size, size)
    if any(size >= _MOST for size in used):
        return None
    return tuple(CardUsage(used[position], contexts[position], *tally) for position, tally in enumerate(head.tallies))


def _waits(head: _Head) -> tuple[Waits, ...] | None:
    cards = len(head.tallies)
    if not _has_waits(head.descriptor, cards):
        return None
    content = os.pread(head.descriptor, cards * _WAITS.size, _size(cards) + len(_WAITS_HEADER))
    tallies = [_WAITS.unpack_from(content, position * _WAITS.size) for position in range(cards)]
    if any(max(tally) >= _MOST for tally in tallies):
        return None
    return tuple(Waits(count, nanoseconds / 1e9, failed) for count, nanoseconds, failed in tallies)


def _denials(head: _Head) -> tuple[Denials, ...]:
    waits = _waits(head)
    return tuple(
        Denials(refusals, driver_refusals, waits[position].failed if waits else 0)
        for position, (_, refusals, _, driver_refusals) in enumerate(head.tallies)
    )


def _requests(head: _Head, position: int) -> list[tuple[int, int]] | None:
    cards = len(head.tallies)
    if not _has_waits(head.descriptor, cards):
        return None
    offset = _size(cards) + len(_WAITS_HEADER) + cards * _WAITS.size
    posted = list(_REQUEST.iter_unpack(os.pread(head.descriptor, head.slots * cards * _REQUEST.size, offset)))
    return [each for slot, each in enumerate(posted[position::cards]) if any(each) and _is_alive(head.descriptor, slot)]


def _is_alive(descriptor: int, slot: int) -> bool:
    """Whether a process has the slot locked. It only tests the lock: taking it would keep a process out."""
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0))
    return bool(_LOCK.unpack(answer)[0] != fcntl.F_UNLCK)

"""What a check finds."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

_MOST_NAMED = 5


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class Finding(NamedTuple):
    status: Status
    message: str


def ok(message: str) -> Finding:
    return Finding(Status.OK, message)


def warning(message: str) -> Finding:
    return Finding(Status.WARNING, message)


def failed(message: str) -> Finding:
    return Finding(Status.FAILED, message)


def listed(names: Iterable[str]) -> str:
    known = sorted(set(names))
    return ", ".join(known[:_MOST_NAMED]) + (f" and {len(known) - _MOST_NAMED} more" * (len(known) > _MOST_NAMED))

"""What a check finds."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from aliquot.cluster.messages.units import first_names
from aliquot.kube.api import ApiError

_MOST_NAMED = 5
_LACKS_RIGHT = re.compile(r'User "(?P<user>[^"]*)" cannot (?P<verb>\w+) resource "(?P<resource>[^"]*)"')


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


def not_checked(error: ApiError) -> Finding:
    right = _LACKS_RIGHT.search(str(error))
    return warning(
        f"not checked: {right['user']} may not {right['verb']} {right['resource']}"
        if right
        else f"not checked: {error}"
    )


def listed(names: Iterable[str]) -> str:
    return first_names(sorted(set(names)), _MOST_NAMED)

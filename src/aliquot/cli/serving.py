"""Options that the long-running commands share."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from aliquot.model.errors import InputError


class LogLevel(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


NoHamiMetricsOption = Annotated[bool, typer.Option("--no-hami-metrics", help="Leave out HAMi's series.")]


def namespace_name(flag: str, text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise InputError(f"{flag} must be the name of a namespace, not {text!r}")
    return text


def address(text: str | None, flag: str = "--listen") -> tuple[str, int] | None:
    if not text:
        return None
    match = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", text)
    if match is None or int(match[2]) > 65535:
        raise InputError(f"{flag} must be HOST:PORT, such as 127.0.0.1:9395, not {text!r}")
    return match[1], int(match[2])

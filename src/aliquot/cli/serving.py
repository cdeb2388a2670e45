"""Options that the long-running commands share."""

import re
from collections.abc import Callable

import click

from aliquot.cli.common import F
from aliquot.model.errors import InputError

log_level_option = click.option(
    "--log-level", type=click.Choice(["info", "warning", "error"]), default="info", help="The least that is logged."
)
no_hami_metrics_option = click.option("--no-hami-metrics", is_flag=True, help="Leave out HAMi's series.")


def listen_option(purpose: str, port: int) -> Callable[[F], F]:
    text = f"For {purpose}. Default: {port}, on loopback unless in a pod."
    return click.option("--listen", metavar="HOST:PORT", help=text)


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

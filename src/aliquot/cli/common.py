"""Options and output that commands share."""

import gc
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from aliquot.model.errors import AliquotError
from aliquot.model.policy import ACCELERATORS, GPU_DRIVERS, Policy

F = TypeVar("F", bound=Callable[..., Any])


def output_option(*more: str) -> Callable[[F], F]:
    formats = click.Choice(["table", "json", *more])
    return click.option("--output", "-o", type=formats, default="table", help="How to print the result.")


def policy_option(default: Policy | None = Policy.DEFAULT, remark: str = "") -> Callable[[F], F]:
    return click.option(
        "--policy",
        type=click.Choice([policy.value for policy in Policy]),
        default=default and default.value,
        callback=lambda _context, _option, name: name and Policy(name),
        help=f"How to choose among the places where a pod fits. {remark}".strip(),
    )


no_evictions_option = click.option(
    "--no-evictions", is_flag=True, help="Never reclaim, preempt, consolidate or break up a gang."
)
fair_over_time_option = click.option(
    "--fair-over-time", is_flag=True, help="Give less surplus to the queues that have had more of late."
)
require_queue_option = click.option("--require-queue", is_flag=True, help="Let no GPU pod start unless it has a queue.")
gpu_drivers_option = click.option(
    "--gpu-driver",
    "gpu_drivers",
    metavar="NAME",
    multiple=True,
    default=GPU_DRIVERS,
    help="A DRA driver whose devices are GPUs. Repeatable.",
)


def _accelerators(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in filter(None, names):
        if not re.fullmatch(r"[a-z0-9.-]+/[A-Za-z0-9._-]+", name):
            raise click.BadParameter(f"{name!r} is no extended resource, such as amd.com/gpu")
        if re.match(r"nvidia\.com/|aliquot\.io/|([^/]*\.)?kubernetes\.io/", name):
            raise click.BadParameter(f"{name} is no other vendor's resource")
    return tuple(filter(None, names))


accelerators_option = click.option(
    "--accelerator",
    "accelerators",
    metavar="NAME",
    multiple=True,
    default=ACCELERATORS,
    callback=_accelerators,
    help="Another vendor's resource whose devices count as cards. Repeatable. It replaces the list; '' empties that.",
)


def cluster_options(command: F) -> F:
    found = "Default: KUBECONFIG, ~/.kube/config, or the pod's service account."
    command = click.option("--context", metavar="NAME", help="The kubeconfig context to use.")(command)
    return click.option("--kubeconfig", metavar="FILE", help=found)(command)


@contextmanager
def needing_extra(extra: str, command: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise AliquotError(f"the {command} needs {error.name}: install Aliquot with its [{extra}] extra") from None


def printable(text: str) -> str:
    """Escape unprintable characters. Names come from users' files, and must not control the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Look for reference cycles among new objects only. It suits a command that keeps all it reads until it ends."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)

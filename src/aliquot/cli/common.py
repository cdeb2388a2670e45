"""Options and output that commands share."""

import json
import sys
from enum import StrEnum
from typing import Annotated

import typer

from aliquot.model.policy import Policy


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


OutputOption = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
PolicyOption = Annotated[Policy, typer.Option(help="How to choose among the places where a pod fits.")]
NoEvictionsOption = Annotated[
    bool, typer.Option("--no-evictions", help="Never reclaim, preempt, consolidate or break up a gang.")
]
FairOverTimeOption = Annotated[
    bool, typer.Option("--fair-over-time", help="Give less surplus to the queues that have had more of late.")
]
GpuDriverOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="A DRA driver whose devices are GPUs. Repeatable. Default: NVIDIA's, AMD's and Intel's."
    ),
]
KubeconfigOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="Default: KUBECONFIG, ~/.kube/config, or the pod's service account.")
]
ContextOption = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig context to use.")]


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))

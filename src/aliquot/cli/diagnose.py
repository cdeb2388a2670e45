"""aliquot diagnose"""

import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aliquot.cli.common import ContextOption, KubeconfigOption, note, print_json, printable
from aliquot.model.errors import InputError

if TYPE_CHECKING:
    from aliquot.diagnose.report import Report

_UNWRAPPED = 100_000


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    HTML = "html"


def diagnose(
    pod: Annotated[str, typer.Argument(metavar="NAMESPACE/POD")],
    container: Annotated[
        str | None, typer.Option("--container", "-c", metavar="NAME", help="Default: the one that died.")
    ] = None,
    evidence: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read only this folder, and contact nothing.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep what was read, for --evidence.")] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="How to print the report.")] = Format.TABLE,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="The window's start, for a pod that is gone: a time, or 2h.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Its end. Default: now.")] = None,
    prometheus: Annotated[str | None, typer.Option(metavar="URL", help="Where the history is.")] = None,
    prometheus_token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A bearer token.")] = None,
    prometheus_ca: Annotated[Path | None, typer.Option(metavar="FILE", help="The CA to trust, as PEM.")] = None,
    prometheus_header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="A header to send. Repeatable.")
    ] = None,
    cluster_selector: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL=VALUE", help="This cluster's series, in a store that has several. Repeatable."),
    ] = None,
    aks: Annotated[
        str | None, typer.Option(metavar="SUBSCRIPTION/GROUP/CLUSTER", help="Read the pool's GPU profile with az.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, max=3600, help="For each read.")] = 30,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Say why a container ran out of memory. It only reads."""
    from aliquot.diagnose import entry, options
    from aliquot.diagnose.collection_plan import Reach

    question = options.question(pod, container, since, until, cluster_selector or [], context)
    flags = {"--kubeconfig": kubeconfig, "--context": context}
    url = options.plain_url(prometheus) if prometheus else None
    reach = Reach(tuple(f"{flag}={value}" for flag, value in flags.items() if value), url)
    if evidence:
        if save:
            raise InputError("--save keeps what is read from a cluster, and --evidence reads none; give one of them")
        _print(entry.from_folder(evidence, question, reach), output)
        return

    from aliquot.diagnose.collect import Sources
    from aliquot.kube.credentials import Target

    server = options.prometheus(prometheus, prometheus_token_file, prometheus_ca, prometheus_header or [])
    sources = Sources(Target(kubeconfig, context), server, options.aks(aks) if aks else None, timeout)
    _print(entry.from_cluster(sources, question, reach, save), output)
    if save:
        note(f"note: what was read is in {save}; the log is as the container wrote it, so read it before you share it")


def _print(report: "Report", output: Format) -> None:
    from aliquot.diagnose import formats
    from aliquot.diagnose.report import NO_READS

    if output is Format.JSON:
        print_json(report.as_json())
        if not report.reads:
            note(f"note: {NO_READS}")
    elif output is Format.HTML:
        print("\n".join(formats.as_html(report, printable)).encode("ascii", "xmlcharrefreplace").decode())
    elif output is Format.MARKDOWN:
        print("\n".join(formats.as_markdown(report, printable)))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNWRAPPED
        print("\n".join(formats.as_text(report, printable, width)))

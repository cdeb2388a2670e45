"""aliquot plan"""

from datetime import UTC, datetime
from typing import Annotated

import typer

from aliquot.cli.common import (
    ContextOption,
    FairOverTimeOption,
    Format,
    GpuDriverOption,
    KubeconfigOption,
    NoEvictionsOption,
    OutputOption,
    PolicyOption,
    note,
    print_json,
)
from aliquot.model.errors import InputError
from aliquot.model.policy import GPU_DRIVERS, Options, Policy


def plan(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="YAML or JSON files, folders of them, or - for standard input."),
    ] = None,
    output: OutputOption = Format.TABLE,
    policy: PolicyOption = Policy.DEFAULT,
    live: Annotated[bool, typer.Option("--live", help="Add the current cluster's objects.")] = False,
    now: Annotated[str | None, typer.Option(metavar="TIME", help="The clock, such as 2026-06-01T12:00:00Z.")] = None,
    no_evictions: NoEvictionsOption = False,
    fair_over_time: FairOverTimeOption = False,
    gpu_driver: GpuDriverOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Show what the scheduler would do. Changes nothing."""
    from aliquot.cluster.plan import make_plan
    from aliquot.manifests.documents import read_documents
    from aliquot.manifests.inputs import Inputs

    if not paths and not live:
        raise InputError("give a file, a folder, - for standard input, or --live")
    clock = _clock(now)
    inputs = Inputs(warn=lambda text: note(f"warning: {text}"))
    if live:
        import asyncio

        from aliquot.cluster.live import read_cluster
        from aliquot.kube.credentials import Target

        inputs.add(asyncio.run(read_cluster(Target(kubeconfig, context), inputs.warn)))
    inputs.add(read_documents(paths or [], inputs.warn))
    options = Options(policy, not no_evictions, gpu_drivers=tuple(gpu_driver or GPU_DRIVERS))
    result = make_plan(inputs, clock, options, fair_over_time=fair_over_time)
    if output is Format.JSON:
        print_json(result.as_json())
    else:
        from aliquot.cli.plan_table import print_plan

        print_plan(result)
    note("note: planned as if Aliquot's webhook ran, and its agent on every GPU node that no DRA driver serves")


def _clock(text: str | None) -> datetime:
    try:
        return datetime.now(UTC) if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"--now must be a time such as 2026-06-01T12:00:00Z, not {text!r}") from None

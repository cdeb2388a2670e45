"""aliquot plan"""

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
    note,
    print_json,
)
from aliquot.cli.reading import AS_IF_INSTALLED, LiveOption, NowOption, PathsArgument, read_inputs
from aliquot.model.errors import InputError
from aliquot.model.policy import GPU_DRIVERS, Options, Policy


def plan(
    paths: PathsArgument = None,
    output: OutputOption = Format.TABLE,
    policy: Annotated[
        Policy | None, typer.Option(help="How to choose among the places where a pod fits. With --repack: binpack.")
    ] = None,
    live: LiveOption = False,
    repack: Annotated[
        bool, typer.Option("--repack", help="Place the running GPU pods afresh, and show what that would free.")
    ] = False,
    now: NowOption = None,
    no_evictions: NoEvictionsOption = False,
    fair_over_time: FairOverTimeOption = False,
    gpu_driver: GpuDriverOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Show what the scheduler would do. Changes nothing."""
    from aliquot.cluster.plan import make_plan
    from aliquot.cluster.repack import Repack, make_repack

    if not paths and not live:
        raise InputError("give a file, a folder, - for standard input, or --live")
    inputs, clock = read_inputs(paths, now, kubeconfig, context, live=live)
    policy = policy or (Policy.BINPACK if repack else Policy.DEFAULT)
    options = Options(policy, not no_evictions, gpu_drivers=tuple(gpu_driver or GPU_DRIVERS))
    result = (make_repack if repack else make_plan)(inputs, clock, options, fair_over_time=fair_over_time)
    if output is Format.JSON:
        print_json(result.as_json())
    else:
        from aliquot.cli.plan_table import print_plan, print_repack

        print_repack(result) if isinstance(result, Repack) else print_plan(result)
    note(f"note: planned {AS_IF_INSTALLED}" + f"; repacked with --policy {policy}" * repack)

"""aliquot plan"""

import click

from aliquot.cli import common
from aliquot.cli.common import note, print_json
from aliquot.cli.reading import AS_IF_INSTALLED, live_option, now_option, paths_argument, read_inputs
from aliquot.model.errors import InputError
from aliquot.model.policy import EngineOptions, Policy


@click.command()
@paths_argument
@common.output_option()
@live_option
@click.option("--repack", is_flag=True, help="Place the running GPU pods afresh, and show what that would free.")
@click.option("--any-model", is_flag=True, help="With --repack: let pods move to another GPU model.")
@click.option("--drain", metavar="NODE", multiple=True, help="Plan as if this node were drained. Repeatable.")
@now_option
@common.policy_option(None, "With --repack, the default is binpack.")
@common.no_evictions_option
@common.require_queue_option
@common.fair_over_time_option
@common.gpu_drivers_option
@common.accelerators_option
@common.cluster_options
def plan(
    paths: tuple[str, ...],
    output: str,
    live: bool,
    repack: bool,
    any_model: bool,
    drain: tuple[str, ...],
    now: str | None,
    policy: Policy | None,
    no_evictions: bool,
    require_queue: bool,
    fair_over_time: bool,
    gpu_drivers: tuple[str, ...],
    accelerators: tuple[str, ...],
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Show what the scheduler would do. Changes nothing."""
    from aliquot.cluster.plan.drain import Drain, make_drain
    from aliquot.cluster.plan.plan import Plan, make_plan
    from aliquot.cluster.plan.repack import Repack, make_repack

    if not paths and not live:
        raise InputError("give a file, a folder, - for standard input, or --live")
    if repack and drain:
        raise InputError("give --repack or --drain, not both")
    if any_model and not repack:
        raise InputError("--any-model needs --repack")
    click.get_current_context().with_resource(common.without_full_collections())
    inputs, clock = read_inputs(paths, now, kubeconfig, context, live=live)
    policy = policy or (Policy.BINPACK if repack else Policy.DEFAULT)
    options = EngineOptions(
        policy, not no_evictions, requires_queue=require_queue, gpu_drivers=gpu_drivers, accelerators=accelerators
    )
    result: Plan | Repack | Drain
    if repack:
        result = make_repack(inputs, clock, options, fair_over_time=fair_over_time, any_model=any_model)
    elif drain:
        result = make_drain(inputs, drain, clock, options, fair_over_time=fair_over_time)
    else:
        result = make_plan(inputs, clock, options, fair_over_time=fair_over_time)
    if output == "json":
        print_json(result.as_json() | {"warnings": inputs.warnings})
    else:
        from aliquot.cli.plan_table import print_drain, print_plan, print_repack

        if isinstance(result, Repack):
            print_repack(result)
        elif isinstance(result, Drain):
            print_drain(result)
        else:
            print_plan(result)
    note(f"note: planned {AS_IF_INSTALLED}" + (f"; repacked with --policy {policy}" if repack else ""))

"""aliquot why"""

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
from aliquot.cli.reading import AS_IF_INSTALLED, LiveOption, NowOption, PathsArgument, read_inputs
from aliquot.model.errors import InputError
from aliquot.model.policy import GPU_DRIVERS, Options, Policy


def why(
    pod: Annotated[str, typer.Argument(metavar="NAMESPACE/POD", help="A name alone is in the default namespace.")],
    paths: PathsArgument = None,
    output: OutputOption = Format.TABLE,
    policy: PolicyOption = Policy.DEFAULT,
    live: LiveOption = False,
    now: NowOption = None,
    no_evictions: NoEvictionsOption = False,
    fair_over_time: FairOverTimeOption = False,
    gpu_driver: GpuDriverOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Say why a pod waits and what would let it run. With no path, it reads the cluster."""
    import msgspec

    from aliquot.cluster.why import explain, keep_only_ours
    from aliquot.manifests import kinds
    from aliquot.manifests.offline.inputs import DEFAULT_NAMESPACE

    namespace, _, name = pod.rpartition("/")
    if not name or "/" in namespace:
        raise InputError(f"name the pod first, as NAMESPACE/POD, not {pod!r}")
    ref = kinds.Ref(kinds.POD, namespace or DEFAULT_NAMESPACE, name)
    inputs, clock = read_inputs(paths, now, kubeconfig, context, live=live or not paths)
    as_it_is = not paths and keep_only_ours(inputs, ref)
    options = Options(policy, not no_evictions, gpu_drivers=tuple(gpu_driver or GPU_DRIVERS))
    answer = explain(inputs, ref, clock, options, fair_over_time=fair_over_time, as_it_is=as_it_is)
    if output is Format.JSON:
        print_json(msgspec.to_builtins(answer))
    else:
        from aliquot.cli.why_table import print_answer

        print_answer(answer)
    if not as_it_is and answer.queue:
        note(f"note: answered by Aliquot's rules, {AS_IF_INSTALLED}")
    elif answer.state == "fits":
        note("note: if it is not bound within seconds, check that Aliquot's scheduler runs, with `aliquot doctor`")

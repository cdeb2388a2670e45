"""aliquot scheduler"""

from typing import Annotated

import typer

from aliquot.cli.common import (
    ContextOption,
    FairOverTimeOption,
    GpuDriverOption,
    KubeconfigOption,
    NoEvictionsOption,
    PolicyOption,
)
from aliquot.cli.serving import LogLevel, NoHamiMetricsOption, address, namespace_name
from aliquot.model.errors import InputError
from aliquot.model.policy import GPU_DRIVERS, Options, Policy


def scheduler(
    scheduler_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also schedule pods with this schedulerName. Repeatable.")
    ] = None,
    policy: PolicyOption = Policy.DEFAULT,
    no_evictions: NoEvictionsOption = False,
    fair_over_time: FairOverTimeOption = False,
    usage_half_life: Annotated[
        str, typer.Option(metavar="DURATION", help="With --fair-over-time: how fast past use is forgotten.")
    ] = "72h",
    gpu_driver: GpuDriverOption = None,
    exempt_namespace: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Give cards to GPU pods that others bind there. Repeatable. Default: the GPU Operator's.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For health and metrics. Default: 9395, on loopback unless in a pod."),
    ] = None,
    dashboard_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For the dashboard, which has no login; or off. Default: 127.0.0.1:9396."
        ),
    ] = None,
    lease_namespace: Annotated[str, typer.Option(metavar="NAME", help="Where the Lease is kept.")] = "kube-system",
    lease_seconds: Annotated[int, typer.Option(min=2, max=600, help="How long a silent leader keeps the Lease.")] = 10,
    wait_seconds: Annotated[int, typer.Option(min=1, help="How long a pod's volumes or devices may take.")] = 600,
    no_hami_metrics: NoHamiMetricsOption = False,
    log_level: LogLevel = LogLevel.INFO,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Schedule the pods whose schedulerName is aliquot."""
    import asyncio

    from aliquot.cli.logs import log_as_json
    from aliquot.kube.credentials import Target
    from aliquot.manifests.native import EXEMPT_NAMESPACES, SCHEDULER_NAME
    from aliquot.manifests.values import Malformed, duration
    from aliquot.scheduler.service import Service
    from aliquot.scheduler.settings import Settings

    exempt = (namespace_name("--exempt-namespace", name) for name in exempt_namespace or EXEMPT_NAMESPACES if name)
    names = frozenset({SCHEDULER_NAME, *(scheduler_name or ())})
    try:
        if (half_life := duration("--usage-half-life", usage_half_life)) <= 0:
            raise Malformed("--usage-half-life must be above 0")
    except Malformed as error:
        raise InputError(str(error)) from None
    options = Options(policy, evictions=not no_evictions, watching=True, gpu_drivers=tuple(gpu_driver or GPU_DRIVERS))
    log_as_json(log_level)
    settings = Settings(
        Target(kubeconfig, context),
        names,
        options,
        half_life if fair_over_time else None,
        address(listen),
        namespace_name("--lease-namespace", lease_namespace),
        lease_seconds,
        exempt_namespaces=frozenset(exempt),
        hami_metrics=not no_hami_metrics,
        dashboard=dashboard_address != "off",
        dashboard_listen=None if dashboard_address == "off" else address(dashboard_address, "--dashboard-address"),
        wait_seconds=wait_seconds,
    )
    asyncio.run(Service(settings).run())

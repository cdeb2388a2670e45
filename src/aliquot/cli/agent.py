"""aliquot agent"""

import re
from pathlib import Path

import click

from aliquot.cli.common import cluster_options, needing_extra
from aliquot.cli.serving import address, listen_option, log_level_option, no_hami_metrics_option
from aliquot.model.errors import InputError


@click.command()
@click.option(
    "--node", metavar="NAME", envvar="NODE_NAME", show_envvar=True, required=True, help="The node that it runs on."
)
@click.option("--observe", is_flag=True, help="Only measure, beside another device plugin or a DRA driver.")
@click.option(
    "--pod-resources-dir",
    metavar="DIR",
    type=Path,
    default="/var/lib/kubelet/pod-resources",
    help="Where the kubelet has the socket of its PodResources API, for --observe.",
)
@click.option(
    "--state-dir",
    metavar="DIR",
    type=Path,
    default="/var/lib/aliquot",
    help="For the files that containers mount. The same path as on the host.",
)
@click.option(
    "--device-plugin-dir",
    metavar="DIR",
    type=Path,
    default="/var/lib/kubelet/device-plugins",
    help="Where the kubelet has its socket and checkpoint.",
)
@click.option(
    "--cdi-dir",
    metavar="DIR",
    type=Path,
    multiple=True,
    default=("/etc/cdi", "/var/run/cdi"),
    help="Where CDI specs are. Repeatable; the last is written.",
)
@click.option(
    "--cdi-device",
    metavar="KIND=NAME",
    multiple=True,
    help="A further CDI device for every GPU container, such as nvidia.com/gdrcopy=all. Repeatable.",
)
@click.option("--proc-root", metavar="DIR", type=Path, default="/proc", help="The host's /proc.")
@click.option(
    "--ignore-xid",
    metavar="XID",
    type=click.IntRange(0),
    multiple=True,
    help="Leave a card in service after this Xid too. Repeatable.",
)
@click.option(
    "--recovery-seconds",
    metavar="N",
    type=click.IntRange(1),
    default=300,
    help="How long a card must go without a fault before it is offered again.",
)
@click.option(
    "--grant-wait-seconds",
    metavar="N",
    type=click.IntRange(1, 3600),
    default=120,
    help="How long an allocation inside an elastic container's grant waits for an agent that is down.",
)
@click.option(
    "--idle-seconds",
    metavar="N",
    type=click.IntRange(1),
    help="How long a container must run no kernel to be idle. Default: five minutes.",
)
@listen_option("health and metrics", 9394)
@no_hami_metrics_option
@log_level_option
@cluster_options
def agent(
    node: str,
    observe: bool,
    pod_resources_dir: Path,
    state_dir: Path,
    device_plugin_dir: Path,
    cdi_dir: tuple[Path, ...],
    cdi_device: tuple[str, ...],
    proc_root: Path,
    ignore_xid: tuple[int, ...],
    recovery_seconds: int,
    grant_wait_seconds: int,
    idle_seconds: int | None,
    listen: str | None,
    no_hami_metrics: bool,
    log_level: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Serve one GPU node. It publishes the cards, holds each container to its grant, and reports what it uses."""
    import asyncio

    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", node):
        raise InputError(f"--node must be the name of a node, not {node!r}")
    for name in cdi_device:
        if not re.fullmatch(r"[\w.-]+/[\w.-]+=[\w.:-]+", name) or name.startswith("nvidia.com/gpu="):
            raise InputError(f"--cdi-device must be VENDOR/CLASS=NAME, and no GPU, not {name!r}")
    kubelet = ("--pod-resources-dir", pod_resources_dir) if observe else ("--device-plugin-dir", device_plugin_dir)
    for flag, folder in (kubelet, ("--proc-root", proc_root)):
        if not folder.is_dir():
            raise InputError(f"{flag}: {folder} is not a folder")
    with needing_extra("agent", "agent"):
        from aliquot.agent.cards.nvml import APPLICATION_XIDS
        from aliquot.agent.observer import run_observer
        from aliquot.agent.service import run_agent
    from aliquot.agent.settings import Settings
    from aliquot.cli.logs import log_as_json
    from aliquot.kube.credentials import Target
    from aliquot.manifests.dialects.idle_mark import QUIET_SECONDS

    settings = Settings(
        Target(kubeconfig, context),
        node,
        state_dir.absolute(),
        device_plugin_dir,
        cdi_dir,
        cdi_device,
        proc_root,
        APPLICATION_XIDS | set(ignore_xid),
        recovery_seconds,
        grant_wait_seconds,
        idle_seconds or QUIET_SECONDS,
        address(listen),
        hami_metrics=not no_hami_metrics,
    )
    log_as_json(log_level)
    asyncio.run(run_observer(settings, pod_resources_dir / "kubelet.sock") if observe else run_agent(settings))

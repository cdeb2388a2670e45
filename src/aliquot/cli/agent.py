"""aliquot agent"""

import re
from pathlib import Path
from typing import Annotated

import typer

from aliquot.cli.common import ContextOption, KubeconfigOption
from aliquot.cli.serving import LogLevel, NoHamiMetricsOption, address
from aliquot.model.errors import AliquotError, InputError

_CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))


def agent(
    node: Annotated[str, typer.Option(metavar="NAME", envvar="NODE_NAME", help="The node that it runs on.")],
    state_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="For the files that containers mount. The same path as on the host.")
    ] = Path("/var/lib/aliquot"),
    device_plugin_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the kubelet has its socket and checkpoint.")
    ] = Path("/var/lib/kubelet/device-plugins"),
    cdi_dir: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="Where CDI specs are. Repeatable; the last is written. Default: /etc/cdi, /var/run/cdi."
        ),
    ] = None,
    proc_root: Annotated[Path, typer.Option(metavar="DIR", help="The host's /proc.")] = Path("/proc"),
    ignore_xid: Annotated[
        list[int] | None,
        typer.Option(metavar="XID", min=0, help="Leave a card in service after this Xid too. Repeatable."),
    ] = None,
    recovery_seconds: Annotated[
        int, typer.Option(min=1, help="How long a card must go without a fault before it is offered again.")
    ] = 300,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For health and metrics. Default: 9394, on loopback unless in a pod."),
    ] = None,
    no_hami_metrics: NoHamiMetricsOption = False,
    log_level: LogLevel = LogLevel.INFO,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Serve one GPU node: publish its cards, hold each container to its grant, and report what it uses."""
    import asyncio

    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", node):
        raise InputError(f"--node must be the name of a node, not {node!r}")
    for flag, folder in (("--device-plugin-dir", device_plugin_dir), ("--proc-root", proc_root)):
        if not folder.is_dir():
            raise InputError(f"{flag}: {folder} is not a folder")
    try:
        from aliquot.agent.nvml import APPLICATION_XIDS
        from aliquot.agent.service import run_agent
    except ModuleNotFoundError as error:
        raise AliquotError(f"the agent needs {error.name}: install Aliquot with its [agent] extra") from None
    from aliquot.agent.settings import Settings
    from aliquot.cli.logs import log_as_json
    from aliquot.kube.credentials import Target

    settings = Settings(
        Target(kubeconfig, context),
        node,
        state_dir.absolute(),
        device_plugin_dir,
        tuple(cdi_dir or _CDI_FOLDERS),
        proc_root,
        APPLICATION_XIDS | set(ignore_xid or ()),
        recovery_seconds,
        address(listen),
        hami_metrics=not no_hami_metrics,
    )
    log_as_json(log_level)
    asyncio.run(run_agent(settings))

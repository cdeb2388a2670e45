"""aliquot webhook"""

from pathlib import Path
from typing import Annotated

import typer

from aliquot.cli.common import ContextOption, KubeconfigOption
from aliquot.cli.serving import LogLevel, address, namespace_name
from aliquot.model.errors import AliquotError


def webhook(
    scheduler_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also take GPU pods with this schedulerName. Repeatable.")
    ] = None,
    image: Annotated[
        str, typer.Option(metavar="NAME", help="Aliquot's image, for the init container of a remote GPU's pod.")
    ] = "aliquot",
    hide_gpus_everywhere: Annotated[
        bool, typer.Option("--hide-gpus-everywhere", help="Also hide the cards from pods that ask for no GPU at all.")
    ] = False,
    cert_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds tls.crt and tls.key. Default: make them, and keep them in a Secret."),
    ] = None,
    namespace: Annotated[str, typer.Option(metavar="NAME", help="Where that Secret is.")] = "aliquot",
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 9397, on loopback unless in a pod.")
    ] = None,
    log_level: LogLevel = LogLevel.INFO,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Serve admission: send GPU pods to Aliquot, and reject malformed requests."""
    import asyncio

    try:
        from aliquot.admission.service import Settings, run_webhook
    except ModuleNotFoundError as error:
        raise AliquotError(f"the webhook needs {error.name}: install Aliquot with its [webhook] extra") from None
    from aliquot.admission.review import Rules
    from aliquot.cli.logs import log_as_json
    from aliquot.kube.credentials import Target
    from aliquot.manifests.native import DEFAULT_SCHEDULER, SCHEDULER_NAME

    names = frozenset({DEFAULT_SCHEDULER, SCHEDULER_NAME, *(scheduler_name or ())})
    rules = Rules(names, image, hide_gpus_everywhere)
    target, namespace = Target(kubeconfig, context), namespace_name("--namespace", namespace)
    settings = Settings(target, rules, cert_dir, namespace, address(listen))
    log_as_json(log_level)
    asyncio.run(run_webhook(settings))

"""aliquot doctor"""

from typing import Annotated

import typer

from aliquot.cli.common import ContextOption, Format, KubeconfigOption, OutputOption, print_json, printable
from aliquot.cli.serving import namespace_name
from aliquot.model.errors import AliquotError


def doctor(
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="Where to try a GPU pod, by a dry run.")
    ] = "default",
    output: OutputOption = Format.TABLE,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Check an installation: versions, scheduler, webhook, permissions, runtime, CDI and rival plugins."""
    import asyncio

    from aliquot.doctor.checkup import check_up
    from aliquot.doctor.findings import Status
    from aliquot.kube.credentials import Target

    results = asyncio.run(check_up(Target(kubeconfig, context), namespace_name("--namespace", namespace)))
    if output is Format.JSON:
        print_json({"checks": [{"check": name, **finding._asdict()} for name, finding in results]})
    else:
        for name, (status, message) in results:
            print(
                printable(f"{status.upper() if status is Status.FAILED else status:7}  {name:11}  {message}"),
                flush=True,
            )
    if failed := [name for name, finding in results if finding.status is Status.FAILED]:
        raise AliquotError(f"checks that failed: {', '.join(dict.fromkeys(failed))}")

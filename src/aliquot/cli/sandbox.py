"""aliquot sandbox"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aliquot.cli.common import note
from aliquot.model.errors import AliquotError

if TYPE_CHECKING:
    from aliquot.sandbox.run import Ready

_TRY = """\
The sandbox is ready. In another terminal:

  export KUBECONFIG={kubeconfig}
  alias kubectl={kubectl}
  kubectl get nodes
  kubectl run chat --image=llama --annotations=gpu-fraction=0.25 --overrides='{{"spec": {{"schedulerName": "aliquot", \
"containers": [{{"name": "chat", "image": "llama", "resources": {{"limits": {{"aliquot.io/slot": 1}}}}}}]}}}}'
  kubectl get pods -o wide
  kubectl get events
  aliquot plan --live

Metrics are at {metrics}. Ctrl-C stops the sandbox."""


def sandbox(
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Keep the state here. Default: a temporary folder.")
    ] = None,
) -> None:
    """Run a local control plane, stand-in GPU nodes and the scheduler until interrupted."""
    try:
        from aliquot.sandbox.run import run_sandbox
    except ModuleNotFoundError as error:
        raise AliquotError(f"the sandbox needs {error.name}: install Aliquot with its [sandbox] extra") from None
    note("Starting the sandbox")
    run_sandbox(folder, _announce)


def _announce(ready: "Ready") -> None:
    kubectl = shlex.quote(shlex.quote(str(ready.kubectl)))  # once for the alias, once for its use
    print(
        _TRY.format(kubeconfig=shlex.quote(str(ready.kubeconfig)), kubectl=kubectl, metrics=ready.metrics[0]),
        flush=True,
    )

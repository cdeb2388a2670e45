"""aliquot sandbox"""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aliquot.cli.common import note
from aliquot.model.errors import AliquotError

if TYPE_CHECKING:
    from aliquot.sandbox.run import Ready

_CHAT = {
    "name": "chat",
    "image": "llama",
    "env": [{"name": "SANDBOX_MEMORY_MIB", "value": "3000"}, {"name": "SANDBOX_BUSY_PERCENT", "value": "40"}],
    "resources": {"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000}},
}
_TRY = """\
The sandbox is ready. In another terminal:

  export KUBECONFIG={kubeconfig}
  alias kubectl={kubectl}
  kubectl get nodes
  kubectl run chat --image=llama --overrides={overrides}
  kubectl get pods -o wide
  kubectl get events
  aliquot top

The dashboard is at {dashboard}
What each container uses is at {agents}
What is granted is at {scheduler}
Ctrl-C stops the sandbox."""


def sandbox(
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Keep the state here. Default: a temporary folder.")
    ] = None,
) -> None:
    """Run a local control plane, the scheduler, the webhook, and the agent on stand-in GPU nodes, until interrupted."""
    try:
        from aliquot.sandbox.run import run_sandbox
    except ModuleNotFoundError as error:
        raise AliquotError(f"the sandbox needs {error.name}: install Aliquot with its [sandbox] extra") from None
    note("Starting the sandbox")
    run_sandbox(folder, _announce)


def _announce(ready: "Ready") -> None:
    kubectl = shlex.quote(shlex.quote(str(ready.kubectl)))  # once for the alias, once for its use
    overrides = json.dumps({"spec": {"containers": [_CHAT]}})
    lines = _TRY.format(
        kubeconfig=shlex.quote(str(ready.kubeconfig)),
        kubectl=kubectl,
        overrides=shlex.quote(overrides),
        dashboard=ready.dashboard,
        scheduler=ready.metrics[0],
        agents=" ".join(ready.metrics[1:]),
    )
    print(lines, flush=True)

"""The `aliquot` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from aliquot.cli import (
    agent,
    diagnose,
    doctor,
    plan,
    remote_shim,
    sandbox,
    scheduler,
    selftest,
    simulate,
    snapshot,
    top,
    webhook,
    why,
)
from aliquot.cli.common import note
from aliquot.model.errors import AliquotError

app = typer.Typer(
    help="GPU sharing for Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (plan.plan, simulate.simulate, scheduler.scheduler, agent.agent, sandbox.sandbox, selftest.selftest):
    app.command()(command)
app.command()(webhook.webhook)
app.command()(diagnose.diagnose)
app.command()(snapshot.snapshot)
app.command()(why.why)
app.command()(top.top)
app.command()(doctor.doctor)
app.command(hidden=True)(remote_shim.remote_shim)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"aliquot {version('aliquot')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    # Modules and a cluster's records are many, and hardly ever garbage: look for cycles seldom, and not on the way out.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="aliquot")
    except AliquotError as error:
        for line in f"error: {error}".split("\n"):
            note(line)
        sys.exit(error.exit_status)

"""aliquot selftest"""

import math
import os
import sys
import threading
import time
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING

import click

from aliquot.cli.common import needing_extra, note, output_option, print_json, printable, warn
from aliquot.model.errors import AliquotError, InputError

if TYPE_CHECKING:
    from aliquot.agent.cards.nvml import Device
    from aliquot.selftest.steps import Result, Step

_FRAMEWORKS_SECONDS, _LAST_SECONDS = 470, 5  # of 8 minutes; the rest is for Python to start and end


@click.command()
@click.option("--card", metavar="INDEX|UUID", help="The card to use. It should be idle. Default: the first.")
@click.option(
    "--seconds",
    type=float,
    help="How long each load has to settle, and is then measured for. Default: 8, and for two loads 15 and 60.",
)
@click.option(
    "--frameworks",
    is_flag=True,
    help="Also run PyTorch, JAX, CuPy, Triton and nvidia-smi where installed, and measure the driver. Takes at most "
    "8 minutes.",
)
@click.option(
    "--python",
    "pythons",
    metavar="PATH",
    multiple=True,
    help="An interpreter that has frameworks. Repeatable. Default: Aliquot's own, then python3 on the PATH.",
)
@output_option()
def selftest(card: str | None, seconds: float | None, frameworks: bool, pythons: Sequence[str], output: str) -> None:
    """Check the limits and the usage figures on a real GPU."""
    deadline = time.monotonic() + (_FRAMEWORKS_SECONDS if frameworks else math.inf)
    if seconds is not None and not 1 <= seconds <= 3600:
        raise InputError(f"--seconds must be from 1 to 3600, not {seconds:g}")
    if pythons and not frameworks:
        raise InputError("--python needs --frameworks")
    if frameworks:
        _exit_after(_FRAMEWORKS_SECONDS + _LAST_SECONDS)
    with needing_extra("agent", "selftest"):
        from aliquot.agent.cards.nvml import Nvml
        from aliquot.selftest.steps import run_steps
    steps = _steps(seconds, frameworks, pythons)
    results = []
    with Nvml() as nvml:
        device, driver = _chosen(nvml.devices(), card), nvml.driver_version()
        note(f"Checking {device.model} {device.uuid}, driver {driver}")
        for result in run_steps(steps, device.uuid, deadline):
            results.append(result)
            print(*map(printable, _lines(result)), sep="\n", file=sys.stderr if output == "json" else None, flush=True)
        report = _report(results)
        if output == "json":
            print_json({"uuid": device.uuid, "model": device.model, "driver": driver, **report})
            sys.stdout.flush()  # before NVML is shut down, which may hang
    if failed := sum(result.outcome == "failed" for result in results):
        raise AliquotError(f"{failed} of {len(report['checks'])} checks failed")


def _exit_after(seconds: float) -> None:
    """End the process after this long. Steps have their own limits, but NVML's start and end cannot be interrupted."""

    def leave() -> None:
        note("error: out of time: NVIDIA's driver does not answer")
        os._exit(1)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()


def _steps(seconds: float | None, with_frameworks: bool, pythons: Sequence[str]) -> list["Step"]:
    from aliquot.selftest import compute, elastic, frameworks, measurements, memory

    checks = [*memory.memory_checks(), *elastic.elastic_checks(), *compute.compute_checks(seconds)]
    if not with_frameworks:
        return checks
    interpreters = frameworks.find_interpreters(pythons, warn)
    steps = [
        *checks,
        measurements.CONTEXT,
        measurements.UNTRACKED,
        compute.idle_credit_measurement(seconds),
        *frameworks.framework_checks(interpreters),
        frameworks.cost_measurement(interpreters),
        measurements.CHECKPOINT,  # last, since a failure may leave the driver in a bad state
    ]
    if seconds and sum(step.seconds for step in steps) > _FRAMEWORKS_SECONDS:
        raise InputError(f"--seconds {seconds:g} is too long for the 8 minutes of --frameworks")
    return steps


def _lines(result: "Result") -> list[str]:
    word = {"ok": "found" if result.step.measures else "ok", "failed": "FAILED", "skipped": "skipped"}[result.outcome]
    return [f"{word:7} {result.step.name}: {result.figures}", *(f"{'':7} | {line}" for line in result.stderr)]


def _report(results: Sequence["Result"]) -> dict[str, Sized]:
    """Sort the results into the JSON's three parts. A measurement that could not be made is a failed check."""
    checks, skipped, measurements = [], [], {}
    for step, outcome, figures, values, stderr in results:
        if outcome == "skipped":
            skipped.append({"check": step.name, "reason": figures})
        elif outcome == "ok" and step.measures:
            measurements[step.measures] = {"figures": figures, **values}
        else:
            passed = outcome == "ok"
            checks.append({"check": step.name, "passed": passed, "figures": figures, **values, "stderr": stderr})
    return {"checks": checks, "skipped": skipped, "measurements": measurements}


def _chosen(devices: list["Device"], name: str | None) -> "Device":
    if not devices:
        raise AliquotError("no GPU to check: NVIDIA's driver shows none")
    for device in devices:
        if name in (None, str(device.index), device.uuid):
            if device.mig:
                raise AliquotError(f"{device.uuid} is divided by MIG: name a whole card with --card")
            return device
    raise InputError(f"--card: there is no card {name}; there are {', '.join(device.uuid for device in devices)}")

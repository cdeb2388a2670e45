"""aliquot selftest"""

from typing import TYPE_CHECKING

import click

from aliquot.cli.common import needing_extra, note, output_option, print_json, printable
from aliquot.model.errors import AliquotError, InputError

if TYPE_CHECKING:
    from aliquot.agent.nvml import Device


@click.command()
@click.option("--card", metavar="INDEX|UUID", help="The card to use. It should be idle. Default: the first.")
@click.option("--seconds", type=float, default=8, help="How long each load has to settle, and is then measured for.")
@output_option()
def selftest(card: str | None, seconds: float, output: str) -> None:
    """Check the limits and the usage figures on a real GPU."""
    if not 1 <= seconds <= 3600:
        raise InputError(f"--seconds must be from 1 to 3600, not {seconds:g}")
    with needing_extra("agent", "selftest"):
        from aliquot.agent.nvml import Nvml
        from aliquot.selftest.checks import run_checks
    results = []
    with Nvml() as nvml:
        device, driver = _chosen(nvml.devices(), card), nvml.driver_version()
        note(f"Checking {device.model} {device.uuid}, driver {driver}")
        for result in run_checks(nvml, device, seconds):
            results.append(result)
            if output == "table":
                print(
                    printable(f"{'ok' if result.passed else 'FAILED':6}  {result.check}: {result.figures}"), flush=True
                )
    if output == "json":
        checks = [result._asdict() for result in results]
        print_json({"uuid": device.uuid, "model": device.model, "driver": driver, "checks": checks})
    if failed := sum(not result.passed for result in results):
        raise AliquotError(f"{failed} of {len(results)} checks failed")


def _chosen(devices: list["Device"], name: str | None) -> "Device":
    if not devices:
        raise AliquotError("no GPU to check: NVIDIA's driver shows none")
    for device in devices:
        if name in (None, str(device.index), device.uuid):
            if device.mig:
                raise AliquotError(f"{device.uuid} is divided by MIG: name a whole card with --card")
            return device
    raise InputError(f"--card: there is no card {name}; there are {', '.join(device.uuid for device in devices)}")

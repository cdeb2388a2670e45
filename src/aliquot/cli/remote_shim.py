"""aliquot remote-shim, which only the init container of a remote pod runs."""

import os
import re
from pathlib import Path

import click

from aliquot.model.errors import InputError


@click.command("remote-shim", hidden=True)
@click.argument("folder", type=Path)
@click.argument("limits", metavar="CONTAINER=MIB...", nargs=-1, required=True)
def remote_shim(folder: Path, limits: tuple[str, ...]) -> None:
    """Put the shim, and each container's limit, in FOLDER."""
    from aliquot.agent.containers.remote_shim import install
    from aliquot.manifests.admission.lupine_client import DEVICES_VARIABLE

    pairs = [re.fullmatch(r"([a-z0-9-]{1,63})=([0-9]{1,12})", limit) for limit in limits]
    if not all(pairs):
        raise InputError(f"each limit must be CONTAINER=MIB, not {limits[pairs.index(None)]!r}")
    install(folder, os.environ.get(DEVICES_VARIABLE, ""), {pair[1]: int(pair[2]) for pair in pairs if pair})

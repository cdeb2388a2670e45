"""Installs the shim in a pod that uses a remote server. No agent serves such a pod, so an init container does this."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from aliquot.agent.containers.policy_file import Limit, Policy, write_policy
from aliquot.agent.containers.usage_file import create_usage
from aliquot.agent.host.libraries import shim_library
from aliquot.manifests.admission.lupine_client import shim_files
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import hami_annotations, lupine
from aliquot.model.errors import InputError


def install(folder: Path, record: str, limits_mib: Mapping[str, int]) -> None:
    """Write each container's shim files. `record` is the pod's annotation that lists the server's cards."""
    try:
        uuids = list(dict.fromkeys(device.rpartition("/")[2] for device in hami_annotations.recorded_devices(record)))
    except Malformed:
        uuids = []
    if not uuids:
        raise InputError(f"{lupine.ALLOCATED} lists no card: the pod was not given a server")
    if any(uuid.isdigit() for uuid in uuids):
        raise InputError("a memory limit needs the UUIDs of the server's cards: run Aliquot's agent on the server")
    try:
        for container, mib in limits_mib.items():
            library, policy, usage = map(Path, shim_files(str(folder), container))
            shutil.copy(shim_library(), library)
            write_policy(policy, Policy(tuple(Limit(uuid, mib << 20) for uuid in uuids)))
            create_usage(usage, len(uuids))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None

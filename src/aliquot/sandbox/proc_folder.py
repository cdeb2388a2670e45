"""Stands in for the host's /proc. The sandbox makes no cgroup, so it lists each process with the one it would have."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from aliquot.agent.host.libraries import CONTAINER_USAGE


def container_cgroup(pod_uid: str, container_id: str) -> str:
    """As systemd and containerd name it."""
    pod = f"kubepods-burstable-pod{pod_uid.replace('-', '_')}.slice"
    return f"0::/kubepods.slice/kubepods-burstable.slice/{pod}/cri-containerd-{container_id}.scope\n"


def enter(root: Path, pid: int, cgroup: str) -> None:
    """List the calling process, whose ID is `pid`."""
    draft = Path(tempfile.mkdtemp(dir=root))
    (draft / "cgroup").write_text(cgroup)
    for name in ("stat", "comm", "maps"):
        (draft / name).symlink_to(f"/proc/{pid}/{name}")
    if usage := os.environ.get("ALIQUOT_USAGE_FILE"):
        (mounted := draft / f"root{CONTAINER_USAGE}").parent.mkdir(parents=True)
        mounted.symlink_to(usage)
    shutil.rmtree(root / str(pid), ignore_errors=True)
    draft.rename(root / str(pid))


def members(root: Path, cgroup: str) -> list[int]:
    found = []
    for folder in root.iterdir():
        with suppress(OSError, ValueError):  # one that is being entered or removed
            if (folder / "cgroup").read_text() == cgroup:
                found.append(int(folder.name))
    return found


def remove(root: Path, cgroup: str) -> None:
    for pid in members(root, cgroup):
        shutil.rmtree(root / str(pid), ignore_errors=True)

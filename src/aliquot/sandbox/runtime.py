"""Stands in for the container runtime: it resolves CDI devices as containerd does, and starts a plain process.

That process has no mount namespace, so what would be mounted is named to it in its environment instead.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ryaml

from aliquot.agent.host import libraries
from aliquot.agent.kubelet import plugin_api
from aliquot.manifests.dialects.native import PRELOAD_LIST
from aliquot.sandbox import proc_folder
from aliquot.sandbox.children import die_with_parent
from aliquot.sandbox.driver import StandInDriver
from aliquot.sandbox.pod_spec import Work
from aliquot.sandbox.toolkit import CdiDevice


class NotCreated(Exception):
    pass


class NotRun(Exception):
    """The container was created, and could not be started."""


class Bundle(NamedTuple):
    """What a container is created with."""

    variables: dict[str, str]
    mounts: dict[str, Path]  # by the path inside
    cards: list[str]  # the UUIDs of the cards and MIG instances whose device nodes it has


class Runtime:
    def __init__(self, folder: Path, driver: StandInDriver, devices: Sequence[CdiDevice]) -> None:
        self.cdi_folder = folder / "cdi"
        self.proc_root = folder / "proc"
        self.log_folder = folder / "logs"
        self.has_cdi = True  # containerd 1.7 has it off by default, and then ignores CDI devices without an error
        self.applies_cdi_first = False  # as CRI-O does up to 1.33.0, so that a plugin's mount replaces one from CDI
        self._driver = driver
        self._devices = devices

    def create(self, allocations: Sequence[plugin_api.Message]) -> Bundle:
        """Create a container. Raises NotCreated, or NotRun where a real runtime would fail only at the start."""
        variables = {variable.name: variable.value for each in allocations for variable in each.envs}
        asked = {mount.container_path: Path(mount.host_path) for each in allocations for mount in each.mounts}
        mounts = dict(asked)
        names = [device.name for each in allocations for device in each.cdi_devices] if self.has_cdi else []
        nodes: set[str] = set()
        for edits in self._edits(names):
            variables.update(variable.split("=", 1) for variable in edits.get("env", ()))
            for mount in edits.get("mounts", ()):
                mounts[mount["containerPath"]] = Path(mount["hostPath"])
                if mount.get("type") == "tmpfs":  # an empty folder, which the process would not see
                    del mounts[mount["containerPath"]]
            nodes.update(node["path"] for node in edits.get("deviceNodes", ()))
        mounts |= asked if self.applies_cdi_first else {}
        for target, source in mounts.items():
            if not source.exists():
                raise NotCreated(f"cannot mount {source}: no such file")
            if any(not mounts[str(above)].is_dir() for above in Path(target).parents if str(above) in mounts):
                raise NotRun(f'error mounting "{source}" to rootfs at "{target}": not a directory')
        return Bundle(variables, mounts, [device.uuid for device in self._devices if nodes.issuperset(device.nodes)])

    async def run(self, name: str, cgroup: str, bundle: Bundle, work: Work, *, privileged: bool) -> int:
        """Run a container, and return its exit status. When this ends or is cancelled, so do all its processes."""
        command = ["-m", "aliquot.sandbox.workload", *map(str, (self.proc_root, cgroup, len(bundle.cards), *work))]
        with ExitStack() as files:
            log = files.enter_context((self.log_folder / f"{name}.log").open("ab"))
            environment, descriptors = self._environment(bundle, privileged=privileged), []
            if preload := bundle.mounts.get(PRELOAD_LIST):
                # By descriptor, since LD_PRELOAD cannot hold a path with a space in it.
                descriptors = [files.enter_context(bundle.mounts[preload.read_text().strip()].open("rb")).fileno()]
                policy, usage = bundle.mounts[libraries.CONTAINER_POLICY], bundle.mounts[libraries.CONTAINER_USAGE]
                environment |= libraries.shim_environment(policy, usage, Path(f"/proc/self/fd/{descriptors[0]}"))
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=descriptors,
                process_group=0,
                preexec_fn=die_with_parent(),
            )
        try:
            status = await process.wait()
            return status if status >= 0 else 128 - status
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            proc_folder.remove(self.proc_root, cgroup)

    def _environment(self, bundle: Bundle, *, privileged: bool) -> dict[str, str]:
        """Build the process's variables. A privileged container has every device node of the host."""
        visible = None if privileged else bundle.cards
        environment = {**os.environ, **bundle.variables, **self._driver.environment(visible)}
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # the user's own, which is about other cards
        return environment

    def _edits(self, names: Sequence[str]) -> list[Any]:
        """Resolve CDI devices to their edits, each after those of its spec. The specs are read anew each time."""
        specs = list(filter(None, map(_read_spec, self.cdi_folder.iterdir()))) if names else []
        edits: list[Any] = []
        for name in names:
            found = [(s, device) for s in specs for device in s["devices"] if f"{s['kind']}={device['name']}" == name]
            if len(found) != 1:
                raise NotCreated(f"unresolvable CDI device {name}")
            edits += [part for each in found[0] if (part := each.get("containerEdits", {})) not in edits]
        return edits


def _read_spec(path: Path) -> Any:
    with suppress(OSError, ValueError, ryaml.InvalidYamlError):
        spec = ryaml.loads(path.read_text()) if path.suffix in (".json", ".yaml") else None
        if isinstance(spec, dict) and spec.keys() >= {"cdiVersion", "kind", "devices"}:
            return spec
    return None

"""One stand-in GPU machine: its driver, device manager and runtime, and how to start the real agent on it."""

import asyncio
import logging
import os
import shutil
import sys
from pathlib import Path
from typing import Self

from aliquot.agent.host.libraries import stand_in_folder
from aliquot.agent.kubelet.checkpoint import RESOURCES
from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError
from aliquot.manifests.dialects import mig, native
from aliquot.model.cards import MigPlacement
from aliquot.sandbox.children import LOOPBACK, Child, free_ports
from aliquot.sandbox.device_manager import DeviceManager
from aliquot.sandbox.driver import StandInCard, StandInDriver, StandInInstance, card_uuid, instance_uuid
from aliquot.sandbox.nodes import Machine
from aliquot.sandbox.runtime import Runtime
from aliquot.sandbox.toolkit import DRIVER_VERSION, UVM_MAJOR, cdi_devices, cdi_spec

log = logging.getLogger(__name__)

_RESERVE_MIB = 512


class Host:
    """The machine, as a context manager. Making one is like a boot: of `folder`, only what is on disk is kept."""

    def __init__(self, machine: Machine, folder: Path) -> None:
        self.name = machine.name
        self.folder = folder
        self.address = f"{LOOPBACK}:{free_ports(1)[0]}"  # the agent's
        self.uuids = [card_uuid(machine.name, index) for index in range(machine.cards)]
        for name in ("cdi", "proc", "driver"):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in ("cdi", "proc", "driver", "logs", "device-plugins"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self.cards = [StandInCard(uuid, machine.model, machine.memory_mib, _RESERVE_MIB) for uuid in self.uuids]
        if machine.instances:
            self.cards[-1] = _divided(self.cards[-1], machine)
        self.driver = StandInDriver.create(folder / "driver", self.cards)
        self.runtime = Runtime(folder, self.driver, list(cdi_devices(self.cards)))
        self.driver_library = folder / "driver" / f"libcuda.so.{DRIVER_VERSION}"
        self.driver_library.symlink_to(stand_in_folder() / "libcuda.so.1")
        (self.runtime.cdi_folder / "nvidia.yaml").write_text(cdi_spec(self.cards, self.driver_library))
        (self.runtime.proc_root / "devices").write_text(f"Character devices:\n{UVM_MAJOR} nvidia-uvm\n")
        self.resources = {*RESOURCES, *(mig.PREFIX + mig.profile_name(profile) for profile, _ in machine.instances)}
        # A socket's path may have 107 bytes, so its folder goes by a short name, whatever its real one.
        self._descriptor = os.open(folder / "device-plugins", os.O_RDONLY | os.O_DIRECTORY)
        self.plugin_folder = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self.advertised = asyncio.Event()  # the node's status shows devices of all of those
        self.is_down = False
        self.status_delay = 0.0  # until a change of the devices shows there. A real kubelet takes up to 10 seconds
        self._devices_changed = asyncio.Event()
        self.devices = DeviceManager(self.plugin_folder, self._devices_changed.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def start_agent(self, kubeconfig: Path, *more_flags: str) -> Child:
        flags = {
            "node": self.name,
            "kubeconfig": kubeconfig,
            "listen": self.address,
            "state-dir": self.folder / "agent",
            "device-plugin-dir": self.plugin_folder,
            "cdi-dir": self.runtime.cdi_folder,
            "proc-root": self.runtime.proc_root,
        }
        command = [sys.executable, "-m", "aliquot", "agent", *(f"--{flag}={value}" for flag, value in flags.items())]
        return Child("agent", [*command, *more_flags], self.folder, {**os.environ, **self.driver.environment()})

    async def run(self, api: Api) -> None:
        """Serve device plugins, and show their devices in the node's status."""
        await self.devices.start()
        try:
            while await self._devices_changed.wait():
                await asyncio.sleep(self.status_delay)
                self._devices_changed.clear()
                room = {"capacity": self.devices.capacity(), "allocatable": self.devices.allocatable()}
                where = {"labels": {native.SANDBOX_AGENT_PORT: self.address.rpartition(":")[2]}}
                try:
                    patch = {"metadata": where, "status": room}
                    await api.request("PATCH", f"{watch.NODES.path}/{self.name}/status", patch)
                except ApiError as error:
                    if error.status != 404:  # else the node has been deleted
                        log.warning("stand-in kubelet: %s", error)
                        await asyncio.sleep(2)
                        self._devices_changed.set()
                        continue
                if all(map(room["allocatable"].get, self.resources)):
                    self.advertised.set()
        finally:
            await self.devices.stop()


def _divided(card: StandInCard, machine: Machine) -> StandInCard:
    """Divide a card into MIG instances side by side, each as wide as its profile's first digit."""
    instances, start = [], 0
    for position, (profile, memory_mib) in enumerate(machine.instances):
        site = MigPlacement(position + 1, 0, start, size := int(profile[0]))
        instances.append(StandInInstance(instance_uuid(card.uuid, position), profile, memory_mib, site))
        start += size
    return card._replace(instances=tuple(instances))

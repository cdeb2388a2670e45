"""Stands in for the kubelet's device manager, over real gRPC: its calls, its reuse of IDs, and its checkpoint."""

import asyncio
import base64
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import grpc

from aliquot.agent.host.files import write_whole
from aliquot.agent.kubelet import plugin_api as api
from aliquot.agent.kubelet.checkpoint import FILE_NAME
from aliquot.manifests.core.containers import Container

_CONNECT_SECONDS = 10
_PRE_START_SECONDS = 30
_NO_NUMA_NODE = "-1"


class Given(NamedTuple):
    ids: list[str]
    reply: api.Message


@dataclass
class _Endpoint:
    """One resource. From a restart until its plugin registers again, it has no channel and no devices."""

    channel: grpc.aio.Channel | None = None
    pre_start: bool = False
    health: dict[str, bool] = field(default_factory=dict)

    @property
    def healthy(self) -> list[str]:
        return [name for name, healthy in self.health.items() if healthy]


class DeviceManager:
    def __init__(self, folder: Path, changed: Callable[[], None]) -> None:
        self.given: dict[tuple[str, str, str], Given] = {}  # by pod UID, container and resource
        self._folder = folder
        self._changed = changed
        self._endpoints: dict[str, _Endpoint] = {}
        self._listeners: set[asyncio.Task[None]] = set()
        self._reusable: dict[str, set[str]] = {}  # by pod UID, for the one pod that is being admitted
        self._server: grpc.aio.Server | None = None

    async def start(self) -> None:
        """Start from the checkpoint alone. Deleting the plugins' sockets tells them to register again."""
        self._read_checkpoint()
        for path in self._folder.iterdir():
            if path.is_socket():
                path.unlink()
        self._server = await api.serve(self._folder / api.KUBELET_SOCKET, {api.REGISTER: self._register})
        self._changed()

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(grace=None)
        for listener in self._listeners:
            listener.cancel()
        await asyncio.gather(*self._listeners, return_exceptions=True)

    def capacity(self) -> dict[str, int]:
        return {resource: len(endpoint.health) for resource, endpoint in self._endpoints.items()}

    def allocatable(self) -> dict[str, int]:
        return {resource: len(endpoint.healthy) for resource, endpoint in self._endpoints.items()}

    async def allocate(self, uid: str, container: Container, active: Collection[str]) -> None:
        """Allocate a container's devices. Call it for init containers first. CallFailed ends the pod."""
        self.given = {key: given for key, given in self.given.items() if key[0] in active}
        self._reusable = {uid: self._reusable.get(uid, set())}
        for resource in self._resources(container):
            key = uid, container.name, resource
            if key not in self.given:
                ids = self._choose(resource, container.limits[resource], self._reusable[uid])
                reply = await self._ask(resource, api.ALLOCATE, api.ALLOCATE.request(containers=[{"ids": ids}]), None)
                self.given[key] = Given(ids, reply.containers[0])
                self.write_checkpoint()
            elif not set(self._endpoints[resource].healthy).issuperset(self.given[key].ids):
                raise api.CallFailed(f"the devices of {resource} that it was given are no longer healthy")
            own = {f"{resource}={name}" for name in self.given[key].ids}
            self._reusable[uid] = self._reusable[uid] | own if container.phase.transient else self._reusable[uid] - own

    async def pre_start(self, uid: str, container: Container) -> list[api.Message]:
        """Call PreStartContainer, as before each creation of a container. Returns what `Allocate` answered."""
        given = {resource: self.given.get((uid, container.name, resource)) for resource in self._resources(container)}
        for resource, each in given.items():
            if each and self._endpoints[resource].pre_start:
                request = api.PRE_START.request(ids=each.ids[::-1])  # their order is not promised
                await self._ask(resource, api.PRE_START, request, _PRE_START_SECONDS)
        return [each.reply for each in given.values() if each]

    def write_checkpoint(self) -> None:
        entries = [
            {
                "PodUID": uid,
                "ContainerName": container,
                "ResourceName": resource,
                "DeviceIDs": {_NO_NUMA_NODE: given.ids},
                "AllocResp": base64.b64encode(given.reply.SerializeToString()).decode(),
            }
            for (uid, container, resource), given in self.given.items()
        ]
        registered = {resource: endpoint.healthy for resource, endpoint in self._endpoints.items()}
        data = {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}
        write_whole(self._folder / FILE_NAME, json.dumps({"Data": data, "Checksum": 0}).encode())

    def _resources(self, container: Container) -> list[str]:
        return [resource for resource, count in container.limits.items() if count and resource in self._endpoints]

    def _choose(self, resource: str, count: int, reusable: Collection[str]) -> list[str]:
        taken = {name for key, given in self.given.items() if key[2] == resource for name in given.ids}
        healthy = self._endpoints[resource].healthy
        ids = [name for name in healthy if f"{resource}={name}" in reusable]
        ids += [name for name in healthy if name not in taken]
        if len(ids) < count:
            raise api.CallFailed(f"it needs {count} of {resource}, and {len(ids)} are healthy and free")
        return ids[:count]

    async def _ask(self, resource: str, call: api.Call, request: api.Message, seconds: float | None) -> api.Message:
        if (channel := self._endpoints[resource].channel) is None:
            raise api.CallFailed(f"the device plugin of {resource} is not connected")
        try:
            return await api.ask(channel, call, request, seconds)
        except asyncio.CancelledError:  # gRPC also raises it in the calls of a channel that `_listen` closes
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise api.CallFailed(f"the device plugin of {resource} has disconnected") from None

    async def _register(self, request: api.Message) -> api.Message:
        if request.version != api.VERSION:
            raise api.CallFailed(f"version {request.version} is not supported")
        socket = self._folder / request.endpoint
        try:  # the kubelet waits for a socket that is missing, and the plugin's call waits with it
            async with api.channel_to(socket) as channel, asyncio.timeout(_CONNECT_SECONDS):
                await channel.channel_ready()
                options = await api.ask(channel, api.OPTIONS, api.Empty(), None)
        except TimeoutError:
            raise api.CallFailed(f"cannot connect to {socket}") from None
        self._endpoints[request.resource_name] = endpoint = _Endpoint(pre_start=options.pre_start_required)
        self._listeners.add(listener := asyncio.create_task(self._listen(endpoint, socket)))
        listener.add_done_callback(self._listeners.discard)
        return api.Empty()

    async def _listen(self, endpoint: _Endpoint, socket: Path) -> None:
        async with api.channel_to(socket) as endpoint.channel:
            try:
                with suppress(grpc.aio.AioRpcError):
                    async for reply in api.LIST_AND_WATCH.on(endpoint.channel)(api.Empty()):
                        endpoint.health = {device.id: device.health == api.HEALTHY for device in reply.devices}
                        self.write_checkpoint()
                        self._changed()
            finally:
                endpoint.channel, endpoint.health = None, dict.fromkeys(endpoint.health, False)
                self._changed()

    def _read_checkpoint(self) -> None:
        self.given, self._endpoints, self._reusable = {}, {}, {}
        with suppress(FileNotFoundError, ValueError):  # the kubelet too carries on without it
            data = json.loads((self._folder / FILE_NAME).read_bytes())["Data"]
            self._endpoints = {resource: _Endpoint() for resource in data["RegisteredDevices"]}
            for entry in data["PodDeviceEntries"] or ():
                reply = api.Allocation.FromString(base64.b64decode(entry["AllocResp"]))
                key = entry["PodUID"], entry["ContainerName"], entry["ResourceName"]
                self.given[key] = Given(entry["DeviceIDs"][_NO_NUMA_NODE], reply)

"""Serves one resource to the kubelet, and registers it again whenever the kubelet has lost it.

Device IDs only count containers: they choose no card. Each `Allocate` answers with a new token, which the kubelet
itself then pairs with one container.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from itertools import count, islice
from pathlib import Path

from aliquot.agent import cdi
from aliquot.agent import plugin_api as api
from aliquot.agent.files import stamp

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5
_REGISTER_SECONDS = 10.0
# NVIDIA's runtime, if it is the node's default, would otherwise give the container every card that its image names.
_NO_OTHER_CARDS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}

Start = Callable[[str, frozenset[str], Callable[[], None]], Awaitable[None]]


def device_health(held: Collection[str], total: int, healthy: int) -> dict[str, bool]:
    """`total` IDs, of which `healthy` are.

    The kubelet fails a pod that it admits again, as after a reboot, unless the pod's IDs are still healthy. So those
    that containers hold come first, also if another plugin named them, and a faulty card costs IDs that are free.
    """
    fresh = (name for number in count() if (name := f"share-{number}") not in held)
    names = [*sorted(held), *islice(fresh, total)][:total]
    return {name: position < healthy for position, name in enumerate(names)}


class Plugin:
    def __init__(self, resource: str, folder: Path, start: Start) -> None:
        self.resource = resource
        self._socket = folder / f"aliquot-{resource.rpartition('/')[2]}.sock"
        self._kubelet = folder / api.KUBELET_SOCKET
        self._start = start
        self._devices: dict[str, bool] = {}
        self._streams: set[asyncio.Event] = set()

    @property
    def is_registered(self) -> bool:
        return bool(self._streams)

    def offer(self, devices: dict[str, bool]) -> None:
        if devices != self._devices:
            self._devices = devices
            self._send_devices()

    async def run(self) -> None:
        last_error = ""
        while True:
            try:
                await self._serve_one_kubelet()
                last_error = ""
            except (api.CallFailed, OSError) as error:
                if str(error) != last_error:
                    last_error = str(error)
                    log.warning("cannot register", extra={"resource": self.resource, "error": last_error})
                await asyncio.sleep(_CHECK_SECONDS)

    async def _serve_one_kubelet(self) -> None:
        """A kubelet that starts deletes our socket. One that drops the stream does not call again."""
        if not stamp(self._kubelet):
            raise OSError(f"there is no kubelet at {self._kubelet}")
        handlers = {api.OPTIONS: self._options, api.ALLOCATE: self._allocate, api.PRE_START: self._pre_start}
        server = await api.serve(self._socket, {**handlers, api.LIST_AND_WATCH: self._list_and_watch})
        try:
            ours = stamp(self._socket)
            options = await self._options(None)
            request = api.REGISTER.request(
                version=api.VERSION, endpoint=self._socket.name, resource_name=self.resource, options=options
            )
            await api.call_once(self._kubelet, api.REGISTER, request, _REGISTER_SECONDS)
            log.info("registered", extra={"resource": self.resource})
            patience = _REGISTER_SECONDS  # for the stream to begin
            while stamp(self._socket) == ours and (self._streams or patience > 0):
                await asyncio.sleep(_CHECK_SECONDS)
                patience = 0 if self._streams else patience - _CHECK_SECONDS
        finally:
            await server.stop(grace=None)

    def _send_devices(self) -> None:
        for stream in self._streams:
            stream.set()

    async def _options(self, _: api.Message) -> api.Message:
        return api.OPTIONS.reply(pre_start_required=True)

    async def _list_and_watch(self, _: api.Message) -> AsyncIterator[api.Message]:
        changed = asyncio.Event()
        self._streams.add(changed)
        try:
            while True:
                changed.clear()
                devices = self._devices.items()
                yield api.LIST_AND_WATCH.reply(
                    devices=[{"id": name, "health": api.HEALTHY if ok else api.UNHEALTHY} for name, ok in devices]
                )
                await changed.wait()
        finally:
            self._streams.discard(changed)

    async def _allocate(self, request: api.Message) -> api.Message:
        """It looks nothing up, since an error here would fail the pod for good."""
        answers = [
            {"envs": [_NO_OTHER_CARDS], "cdi_devices": [{"name": cdi.device_name(cdi.new_token())}]}
            for _ in request.containers
        ]
        return api.ALLOCATE.reply(containers=answers)

    async def _pre_start(self, request: api.Message) -> api.Message:
        await self._start(self.resource, frozenset(request.ids), self._send_devices)
        return api.Empty()

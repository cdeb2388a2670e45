"""Serves one resource to the kubelet, and registers it again whenever the kubelet has lost it.

Device IDs only count containers: they choose no card. Each `Allocate` answers with a new token, which the kubelet
itself then pairs with one container.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from aliquot.agent.containers import cdi
from aliquot.agent.containers.container_edits import cdi_guard
from aliquot.agent.host.files import stamp
from aliquot.agent.kubelet import plugin_api as api
from aliquot.kube.serving import until_one_ends, wait
from aliquot.manifests.dialects.nvidia import NO_VISIBLE_DEVICES

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.005  # the kubelet makes its socket a moment before it listens
_LONGEST_PAUSE_SECONDS = 0.5
_REGISTER_SECONDS = 10.0

Start = Callable[[str, frozenset[str], Callable[[], None]], Awaitable[None]]


def device_health(held: Collection[str], total: int, healthy: int) -> dict[str, bool]:
    """List `total` device IDs, of which the first `healthy` are healthy.

    The kubelet fails a pod that it admits again, as after a reboot, unless the pod's IDs are still healthy. So those
    that containers hold come first, also if another plugin named them, and a faulty card costs IDs that are free.
    """
    fresh = (name for number in count() if (name := f"share-{number}") not in held)
    names = [*sorted(held), *islice(fresh, total)][:total]
    return {name: position < healthy for position, name in enumerate(names)}


class Plugin:
    """The device plugin of one resource. `changed` is called when the kubelet starts or stops watching it."""

    def __init__(self, resource: str, folder: Path, start: Start, changed: Callable[[], None]) -> None:
        self.resource = resource
        self.runtime = ""  # the node's container runtime, as its status names it
        self._socket = folder / f"aliquot-{resource.rpartition('/')[2]}.sock"
        self._kubelet = folder / api.KUBELET_SOCKET
        self._start = start
        self._changed = changed
        self._woken = asyncio.Event()
        self._folder_changed = asyncio.Event()
        self._last_error = ""
        self._devices: dict[str, bool] = {}
        self._streams: set[asyncio.Event] = set()

    @property
    def is_registered(self) -> bool:
        return bool(self._streams)

    def offer(self, devices: dict[str, bool]) -> None:
        if devices != self._devices:
            self._devices = devices
            self._send_devices()

    def sockets_changed(self) -> None:
        """Check the registration now. Call this when a socket appears in the kubelet's folder, or goes.

        A kubelet that starts admits its pods again within a fraction of a second, and fails those that have a GPU
        container which is not running unless the plugin has registered by then.
        """
        self._folder_changed.set()
        self._woken.set()

    async def run(self) -> None:
        while True:
            try:
                await self._serve_until_deleted()
            except OSError as error:
                self._warn(str(error))
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)

    async def _serve_until_deleted(self) -> None:
        """Serve on one socket, which a kubelet that starts deletes. One that drops the stream does not call again."""
        handlers = {api.OPTIONS: self._options, api.ALLOCATE: self._allocate, api.PRE_START: self._pre_start}
        server = await api.serve(self._socket, {**handlers, api.LIST_AND_WATCH: self._list_and_watch})
        try:
            # A call that names a deleted socket is given up, since the kubelet would wait 10 seconds for that socket.
            await until_one_ends([self._wait_until_deleted(stamp(self._socket)), self._stay_registered()])
        finally:
            await server.stop(grace=None)

    async def _wait_until_deleted(self, ours: object) -> None:
        while ours and stamp(self._socket) == ours:
            self._folder_changed.clear()
            await wait(self._folder_changed, _REGISTER_SECONDS)

    async def _stay_registered(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            self._woken.clear()
            if self._streams or await self._register():
                await wait(self._woken, _REGISTER_SECONDS)
            else:
                await wait(self._woken, pause)
            pause = _FIRST_PAUSE_SECONDS if self._woken.is_set() else min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _register(self) -> bool:
        """Register, and wait for the kubelet to ask for the devices. Returns True if it did."""
        options = await self._options(None)
        request = api.REGISTER.request(
            version=api.VERSION, endpoint=self._socket.name, resource_name=self.resource, options=options
        )
        try:
            if not stamp(self._kubelet):
                raise api.CallFailed(f"there is no kubelet at {self._kubelet}")
            await api.call_once(self._kubelet, api.REGISTER, request, _REGISTER_SECONDS)
        except api.CallFailed as error:
            self._warn(str(error))
            return False
        log.info("registered", extra={"resource": self.resource})
        self._last_error = ""
        with suppress(TimeoutError):
            async with asyncio.timeout(_REGISTER_SECONDS):
                while not self._streams:
                    self._woken.clear()
                    await self._woken.wait()
        return bool(self._streams)

    def _warn(self, error: str) -> None:
        if error != self._last_error:
            self._last_error = error
            log.warning("cannot register", extra={"resource": self.resource, "error": error})

    def _streams_changed(self) -> None:
        self._woken.set()
        self._changed()

    def _send_devices(self) -> None:
        for stream in self._streams:
            stream.set()

    async def _options(self, _: api.Message) -> api.Message:
        return api.OPTIONS.reply(pre_start_required=True)

    async def _list_and_watch(self, _: api.Message) -> AsyncIterator[api.Message]:
        changed = asyncio.Event()
        self._streams.add(changed)
        self._streams_changed()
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
            self._streams_changed()

    async def _allocate(self, request: api.Message) -> api.Message:
        """Give each container a new token. It looks nothing up, since an error here would fail the pod for good."""
        common = {"envs": [NO_VISIBLE_DEVICES], "mounts": cdi_guard(self.runtime)}
        answers = [common | {"cdi_devices": [{"name": cdi.device_name(cdi.new_token())}]} for _ in request.containers]
        return api.ALLOCATE.reply(containers=answers)

    async def _pre_start(self, request: api.Message) -> api.Message:
        await self._start(self.resource, frozenset(request.ids), self._send_devices)
        return api.Empty()

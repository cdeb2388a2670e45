"""The scheduler's process: its endpoints, its wait for the Lease, and its stop."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from aliquot.kube import watch
from aliquot.kube.api import Api, connect
from aliquot.kube.credentials import in_cluster
from aliquot.model.errors import AliquotError
from aliquot.scheduler.campaign import Campaign
from aliquot.scheduler.metrics import Metrics
from aliquot.scheduler.settings import Settings
from aliquot.scheduler.term import Term, wait

log = logging.getLogger(__name__)

PORT = 9395
_STANDBY_CHECK_SECONDS = 0.1
_FIRST_CONTACT_SECONDS = 10


def on_stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class Service:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metrics = Metrics()
        self._campaign = Campaign(settings)
        self._term: Term | None = None

    async def run(self) -> None:
        stop = on_stop_signal()
        async with connect(self._settings.target) as api:
            for collection in (watch.NODES, watch.PODS):  # a wrong address or role fails now, and loudly
                await api.get(collection.path, {"limit": "1"}, seconds=_FIRST_CONTACT_SECONDS)
            async with self._serving() as address:
                log.info("started", extra={"address": address, "identity": self._campaign.identity})
                await self._stand_for_election(api, stop)
        log.info("stopped")

    async def _stand_for_election(self, api: Api, stop: asyncio.Event) -> None:
        campaign = asyncio.create_task(self._campaign.run())
        settled = False
        try:
            while not stop.is_set() and not campaign.done():
                if (tenure := self._campaign.tenure) is None:
                    await wait(stop, _STANDBY_CHECK_SECONDS)
                    continue
                log.info("leading", extra={"contested": tenure.contested})
                self._term, settled = Term(api, self._settings, self._metrics, tenure), False
                settled = await self._term.run(stop) and stop.is_set()
                self._term = None
                log.log(logging.INFO if stop.is_set() else logging.WARNING, "no longer leading")
        finally:
            self._campaign.stop(hand_over=settled)
            await campaign

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[str]:
        app = web.Application()
        app.add_routes([web.get("/healthz", self._health), web.get("/readyz", self._ready)])
        app.add_routes([web.get("/metrics", self._scrape)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await self._listen(runner)
            host, port = runner.addresses[0][:2]
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            await runner.cleanup()

    async def _listen(self, runner: web.AppRunner) -> None:
        host, port = self._settings.listen or ("" if in_cluster() else "127.0.0.1", PORT)
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            if self._settings.listen:
                raise AliquotError(f"cannot listen on {host}:{port}: {error.strerror}") from None
            log.warning("port taken; using another", extra={"port": port})
            await web.TCPSite(runner, host or None, 0).start()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, _: web.Request) -> web.Response:
        """A standby is ready, or a rolling update would wait for it for ever."""
        if self._term is not None and self._term.deciding:
            return web.Response(text="leading\n")
        if self._term is None and self._campaign.standing_by:
            return web.Response(text="standby\n")
        return web.Response(status=503, text="starting\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        if self._term is not None:
            self._term.reporter.count_pending()
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics.registry), headers={"Content-Type": content_type})

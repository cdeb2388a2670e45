"""The scheduler's process: its HTTP endpoints, leader election and shutdown."""

import asyncio
import gc
import logging
from contextlib import AbstractAsyncContextManager, nullcontext

from aiohttp import web

from aliquot.cluster.demand.shapes import NodeShapes
from aliquot.kube import watch
from aliquot.kube.api import Api, connect
from aliquot.kube.serving import metrics_page, on_stop_signal, serving, wait
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.dashboard.feed import Feed
from aliquot.scheduler.dashboard.server import serving_dashboard
from aliquot.scheduler.leader_election import LeaderElection
from aliquot.scheduler.loop import Scheduler
from aliquot.scheduler.metrics.ledger import ledger_page
from aliquot.scheduler.metrics.scheduler import Metrics
from aliquot.scheduler.settings import Settings

log = logging.getLogger(__name__)

PORT = 9395
_STANDBY_CHECK_SECONDS = 0.1


class SchedulerProcess:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metrics = Metrics()
        self._shapes = NodeShapes(settings.node_shapes)
        self._election = LeaderElection(settings)
        self._scheduler: Scheduler | None = None

    async def run(self) -> None:
        stop = on_stop_signal()
        async with connect(self._settings.target) as api:
            for collection in (watch.NODES, watch.PODS):
                await api.check_access(collection.path, {"limit": "1"})
            routes = {"/healthz": self._health, "/readyz": self._ready, "/metrics": self._scrape}
            async with serving(routes, self._settings.listen, PORT) as address, self._dashboard(api) as dashboard:
                addresses = {"address": address, "dashboard": dashboard}
                log.info("started", extra={**addresses, "identity": self._election.identity})
                await self._lead_when_elected(api, stop)
        log.info("stopped")

    def _leading(self) -> AssumeCache | None:
        return self._scheduler.cache if self._scheduler and self._scheduler.deciding else None

    def _dashboard(self, api: Api) -> AbstractAsyncContextManager[str | None]:
        if not self._settings.dashboard:
            return nullcontext()
        feed = Feed(api, self._settings, self._metrics, self._leading, self._election.is_in_contact)
        return serving_dashboard(feed, self._settings.dashboard_listen)

    async def _lead_when_elected(self, api: Api, stop: asyncio.Event) -> None:
        election = asyncio.create_task(self._election.run())
        can_hand_over = False
        try:
            while not stop.is_set() and not election.done():
                if (tenure := self._election.tenure) is None:
                    await wait(stop, _STANDBY_CHECK_SECONDS)
                    continue
                log.info("leading", extra={"contested": tenure.contested})
                can_hand_over = False
                self._scheduler = Scheduler(api, self._settings, self._metrics, tenure, self._shapes)
                can_hand_over = await self._scheduler.run(stop) and stop.is_set()
                self._scheduler = None
                log.log(logging.INFO if stop.is_set() else logging.WARNING, "no longer leading")
                if not stop.is_set():
                    gc.collect()  # the term's state has reference cycles, and the next term lists it all again
        finally:
            self._election.stop(hand_over=can_hand_over)
            await election

    async def _health(self, _: web.Request) -> web.Response:
        if self._scheduler is not None and self._scheduler.is_stuck:
            return web.Response(status=503, text="a term as leader has not ended\n")
        return web.Response(text="ok\n")

    async def _ready(self, _: web.Request) -> web.Response:
        """Report ready while leading, and as a standby too, or a rolling update would wait for ever."""
        if self._leading():
            return web.Response(text="leading\n")
        if self._scheduler is None and self._election.standing_by:
            return web.Response(text="standby\n")
        return web.Response(status=503, text="starting\n")

    async def _scrape(self, request: web.Request) -> web.StreamResponse:
        """Serve the metrics. Only the leader shows the ledger, so a sum over all schedulers counts each card once."""
        view = None
        if self._scheduler is not None and self._scheduler.deciding:
            self._scheduler.pod_status.count_pending()
            view = self._scheduler.cache.engine.view
        page = await ledger_page(view, with_hami=self._settings.hami_metrics)
        return await metrics_page(request, page.parts(), self._metrics.registry)

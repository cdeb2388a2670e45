"""The HTTP endpoints that the agent and the observer both serve: /healthz and /metrics."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from prometheus_client import ProcessCollector

from aliquot.agent.hardware import Hardware, Readings
from aliquot.kube.serving import metrics_page
from aliquot.manifests.metrics.exposition import Exposition

_NO_ANSWER = "the driver does not answer\n"


class Endpoints:
    """`page_maker` copies what it needs on the event loop. The function that it returns runs on another thread."""

    def __init__(
        self, hardware: Hardware, surveyed: asyncio.Event, page_maker: Callable[[Readings], Callable[[], Exposition]]
    ) -> None:
        self._hardware = hardware
        self._surveyed = surveyed
        self._page_maker = page_maker
        self._process = ProcessCollector(registry=None)

    async def health(self, _: web.Request) -> web.Response:
        if self._surveyed.is_set() and self._hardware.is_stuck:
            return web.Response(status=503, text=_NO_ANSWER)
        return web.Response(text="ok\n")

    async def scrape(self, request: web.Request) -> web.StreamResponse:
        try:
            readings = await self._hardware.read()
        except TimeoutError:
            return web.Response(status=503, text=_NO_ANSWER)
        page = await asyncio.to_thread(self._page_maker(readings))
        return await metrics_page(request, page.parts(), self._process)

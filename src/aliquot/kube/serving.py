"""What Kubernetes expects of a long-running process: probes, a metrics page, and a clean stop on a signal."""

import asyncio
import logging
import math
import signal
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from aiohttp import web
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from aliquot.kube.credentials import in_cluster
from aliquot.kube.turns import in_turns
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def on_stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def wait(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds if seconds < math.inf else None):
            await event.wait()


async def until_one_ends(jobs: list[Coroutine[Any, Any, object]]) -> None:
    """Run jobs until one ends, then cancel the others. Unlike a TaskGroup, it raises an error unwrapped."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def serving(
    routes: Mapping[str, Handler], listen: tuple[str, int] | None, port: int
) -> AbstractAsyncContextManager[str]:
    app = web.Application()
    app.add_routes([web.get(path, handler) for path, handler in routes.items()])
    return serving_app(app, listen, port)


@asynccontextmanager
async def serving_app(
    app: web.Application,
    listen: tuple[str, int] | None,
    port: int,
    tls: ssl.SSLContext | None = None,
    *,
    private: bool = False,
) -> AsyncIterator[str]:
    """Serve the app, and yield its URL.

    With no `listen` it takes `port`, or any port if that is taken, on loopback unless it is in a pod and not `private`.
    """
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        host, port = listen or ("" if in_cluster() and not private else "127.0.0.1", port)
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
        except OSError as error:
            if listen:
                raise AliquotError(f"cannot listen on {host}:{port}: {error.strerror}") from None
            log.warning("port taken; using another", extra={"port": port})
            await web.TCPSite(runner, host or None, 0, ssl_context=tls).start()
        host, port = runner.addresses[0][:2]
        scheme = "https" if tls else "http"
        yield f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    finally:
        await runner.cleanup()


async def metrics_page(request: web.Request, parts: Iterable[bytes], lasting: Collector) -> web.StreamResponse:
    """Serve the series of `lasting`, then the parts. Each is sent as it is made, so a large page is never in memory."""
    response = web.StreamResponse(headers={"Content-Type": _TEXT_FORMAT})
    with suppress(ConnectionError):  # the scraper has given up
        await response.prepare(request)
        if request.method != "HEAD":
            await response.write(generate_latest(lasting))
            async for part in in_turns(parts):
                await response.write(part)
    return response

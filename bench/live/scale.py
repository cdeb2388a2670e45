"""Aliquot on a large cluster, against itself on one a tenth of the size."""

import asyncio
import json
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from aliquot.sandbox.children import Child
from bench.live import clusters
from bench.live.bindings import BindingWatcher, check, seconds_to_bind, watch_bindings
from bench.live.testbed import (
    ALIQUOT,
    Object,
    Testbed,
    concurrently,
    cpu_seconds,
    peak_mib,
    run_on,
    share_of_core,
    until_quiet,
)
from bench.report import Figures, middle, print_table, verdict

_MAX_GROWTH = 12
_MAX_HELD_UP_MS = 50
_IDLE_SECONDS = 10
_NEW_PODS = 100  # that wait at each restart
_SCRAPES = 5
_PAUSE_SECONDS = 0.02
_TIME, _MEMORY, _IDLE = "Start to last bind, s", "Peak memory, MiB", "Idle, % of a core"
_RESTART, _SCRAPE = "Restart, s", "A scrape, ms"
_SLOWEST, _SLOWEST_SCRAPED = "Slowest bind, ms", "The same while scraped, ms"
_UNDER = {_MEMORY: 1024, _IDLE: 2, _RESTART: 10, _SCRAPE: 1000}


def compare(nodes: int, pods: int, runs: int, stores: Path) -> bool:
    sizes = {(nodes // 10, pods // 10): (small := list[Figures]()), (nodes, pods): (large := list[Figures]())}
    for _ in range(runs):
        for size, row in sizes.items():
            row.append(run_on(clusters.mixed_backlog(*size), stores, partial(_schedule, size[1])))
    print_table("Aliquot", {f"{size[0]:,} nodes, {size[1]:,} pods": row for size, row in sizes.items()})
    growth = middle(large, _TIME) / middle(small, _TIME)
    met = [verdict(f"{growth:.1f} times the time, for a target of at most {_MAX_GROWTH}", growth <= _MAX_GROWTH)]
    for heading, target in _UNDER.items():
        figure = middle(large, heading)
        met.append(verdict(f"{heading}: {figure:.1f}, for a target of under {target}", figure < target))
    held_up = middle(large, _SLOWEST_SCRAPED) - middle(large, _SLOWEST)
    claim = f"Scrapes add {held_up:.0f} ms to the slowest bind, for a target of under {_MAX_HELD_UP_MS}"
    return all([*met, verdict(claim, held_up < _MAX_HELD_UP_MS)])


async def _schedule(pods: int, testbed: Testbed) -> Figures:
    async with watch_bindings(testbed.api) as watcher:
        began, server_cpu = time.monotonic(), testbed.server_cpu()
        with testbed.scheduler(ALIQUOT) as scheduler:
            await watcher.until(pods)
            figures = {
                _TIME: time.monotonic() - began,
                "Its CPU, s": cpu_seconds(scheduler),
                "Server's CPU, s": testbed.server_cpu() - server_cpu,
                _MEMORY: peak_mib(scheduler),
            }
        # The first would be writing events for minutes yet, so a second is the one that idles.
        async with _restarted(testbed, watcher, is_contested=False) as (scheduler, seconds):
            figures[_RESTART] = seconds
            await until_quiet(scheduler)
            figures[_IDLE] = 100 * await share_of_core(scheduler, _IDLE_SECONDS)
            figures |= await _scrapes(testbed, watcher, _logged(scheduler, "started")["address"])
            figures[_MEMORY] = max(figures[_MEMORY], peak_mib(scheduler))
            scheduler.process.kill()
        async with _restarted(testbed, watcher, is_contested=True) as (_, seconds):
            figures["After a crash, s"] = seconds
    await check(testbed, len(watcher.bound_at), granted=True)
    return figures


@asynccontextmanager
async def _restarted(
    testbed: Testbed, watcher: BindingWatcher, *, is_contested: bool
) -> AsyncIterator[tuple[Child, float]]:
    """Start a scheduler, and time it until it has bound the pods that were created while none ran."""
    numbers = range(len(watcher.bound_at), len(watcher.bound_at) + _NEW_PODS)
    await concurrently(testbed.create, map(_new_pod, numbers))
    began = time.monotonic()
    with testbed.scheduler(ALIQUOT) as scheduler:
        await watcher.until(numbers.stop)
        seconds = time.monotonic() - began
        if _logged(scheduler, "leading")["contested"] != is_contested:
            sys.exit(f"the Lease was {'' if is_contested else 'not '}handed over")
        yield scheduler, seconds


async def _scrapes(testbed: Testbed, watcher: BindingWatcher, address: str) -> Figures:
    """Time scrapes alone. Then time new pods beside as many more, and for as long with no scrape."""
    seconds = await asyncio.to_thread(_scrape, address)
    began = time.monotonic()
    scraped = await _slowest_bind(testbed, watcher, asyncio.to_thread(_scrape, address))
    alone = await _slowest_bind(testbed, watcher, asyncio.sleep(time.monotonic() - began))
    return {_SCRAPE: 1000 * seconds, _SLOWEST: 1000 * alone, _SLOWEST_SCRAPED: 1000 * scraped}


async def _slowest_bind(testbed: Testbed, watcher: BindingWatcher, meanwhile: Awaitable[object]) -> float:
    """Create one pod after another until `meanwhile` ends, and return the longest wait."""
    other, waits = asyncio.ensure_future(meanwhile), []
    while not other.done():
        waits.append(await seconds_to_bind(testbed, watcher, _new_pod(len(watcher.bound_at))))
        await asyncio.sleep(_PAUSE_SECONDS)
    await other
    return max(waits)


def _scrape(address: str) -> float:
    """Read the page several times in a row, and return the median time."""
    opener, times = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    for _ in range(_SCRAPES):
        began, has_ledger = time.monotonic(), False
        with opener.open(f"{address}/metrics", timeout=120) as reply:
            while part := reply.read(1 << 20):
                has_ledger = has_ledger or b"\nhami_vgpu_memory_allocated_bytes{" in part
        times.append(time.monotonic() - began)
        if not has_ledger:
            sys.exit("the metrics page has no ledger")
    return median(times)


def _new_pod(number: int) -> Object:
    return clusters.pod(f"new-{number}", cpu=1, mem=4096)


def _logged(scheduler: Child, message: str) -> Object:
    return next(line for line in map(json.loads, scheduler.log.read_text().splitlines()) if line["message"] == message)

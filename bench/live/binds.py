"""Binds per second, from the first bind to the last, with all pods waiting at the start."""

import time
from functools import partial
from pathlib import Path

from aliquot.kube import writes
from bench.live import clusters
from bench.live.bindings import BindingWatcher, check, watch_bindings
from bench.live.testbed import ALIQUOT, PEER, Testbed, concurrently, cpu_seconds, run_on
from bench.report import Figures, middle, print_table, verdict
from tests.support.cluster import PODS

_CEILING = "Bare Bindings"
_RATE = "Binds per second"
_LEAST_SHARE = 0.85  # of the ceiling


def compare(nodes: int, pods: int, target: float, runs: int, stores: Path) -> bool:
    """`target` is in times kube-scheduler's rate."""
    acts = {name: partial(_schedule, name, pods) for name in (ALIQUOT, PEER)} | {_CEILING: partial(_bind_bare, nodes)}
    rows: dict[str, list[Figures]] = {name: [] for name in acts}
    for _ in range(runs):
        for name, measure in acts.items():
            rows[name].append(run_on(clusters.backlog(nodes, pods), stores, measure))
    print_table(f"{nodes:,} nodes, {pods:,} pods", rows)
    ratio, share = (middle(rows[ALIQUOT], _RATE) / middle(rows[other], _RATE) for other in (PEER, _CEILING))
    beats_peer = verdict(f"{ratio:.2f} times kube-scheduler's rate, for a target of {target}", ratio >= target)
    claim = f"{share:.0%} of the rate of bare Bindings, for a target of {_LEAST_SHARE:.0%}"
    return verdict(claim, share >= _LEAST_SHARE) and beats_peer


async def _schedule(name: str, pods: int, testbed: Testbed) -> Figures:
    async with watch_bindings(testbed.api) as watcher:
        began, server_cpu = time.monotonic(), testbed.server_cpu()
        with testbed.scheduler(name) as scheduler:
            await watcher.until(pods)
            figures = {
                _RATE: _rate(watcher),
                "Start to last bind, s": time.monotonic() - began,
                "Its CPU, s": cpu_seconds(scheduler),
                "Server's CPU, s": testbed.server_cpu() - server_cpu,
            }
    await check(testbed, pods, granted=name == ALIQUOT)
    return figures | {"Events by then": len(await testbed.listed("/api/v1/namespaces/default/events"))}


async def _bind_bare(nodes: int, testbed: Testbed) -> Figures:
    """The most that the server allows: nothing is decided, and no scheduler watches."""

    async def bind(number: int) -> None:
        meta = waiting[number]["metadata"]
        pod = writes.PodVersion(meta["namespace"], meta["name"], meta["uid"], meta["resourceVersion"])
        await writes.bind(testbed.api, pod, f"n{number % nodes}", {})

    waiting = await testbed.listed(PODS)
    async with watch_bindings(testbed.api) as watcher:
        own_cpu, server_cpu = time.process_time(), testbed.server_cpu()
        await concurrently(bind, range(len(waiting)))
        await watcher.until(len(waiting))
        figures = {
            _RATE: _rate(watcher),
            "Its CPU, s": time.process_time() - own_cpu,
            "Server's CPU, s": testbed.server_cpu() - server_cpu,
        }
    await check(testbed, len(waiting), granted=False)
    return figures


def _rate(watcher: BindingWatcher) -> float:
    moments = watcher.bound_at.values()
    return (len(moments) - 1) / (max(moments) - min(moments))

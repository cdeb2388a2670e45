"""From creating one pod to seeing it bound, on a cluster that is 90% full and has a backlog that cannot fit."""

import asyncio
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench.live import clusters
from bench.live.bindings import CARDS, check, seconds_to_bind, watch_bindings
from bench.live.testbed import ALIQUOT, PEER, Testbed, cpu_seconds, run_on, until_quiet
from bench.report import Figures, middle, print_table, verdict
from tests.support.cluster import PODS

_PAUSE_SECONDS = 0.01
_P99 = "p99, ms"


def compare(nodes: int, stuck: int, probes: int, runs: int, stores: Path) -> bool:
    running = nodes * CARDS * 9 // 10
    rows: dict[str, list[Figures]] = {ALIQUOT: [], PEER: []}
    for _ in range(runs):
        for name, row in rows.items():
            row.append(run_on(clusters.crowded(nodes, running, stuck), stores, partial(_probe, name, running, probes)))
    print_table(f"{nodes:,} nodes, {stuck:,} pods that cannot fit", rows)
    ratio = middle(rows[ALIQUOT], _P99) / middle(rows[PEER], _P99)
    return verdict(f"p99 is {ratio:.2f} times kube-scheduler's, for a target of at most 1", ratio <= 1)


async def _probe(name: str, running: int, probes: int, testbed: Testbed) -> Figures:
    waits = []
    async with watch_bindings(testbed.api) as watcher:
        with testbed.scheduler(name) as scheduler:
            await asyncio.wait_for(_until_all_unschedulable(testbed), 600)
            await until_quiet(scheduler)
            own_cpu, server_cpu = cpu_seconds(scheduler), testbed.server_cpu()
            for number in range(probes):
                waits.append(1000 * await seconds_to_bind(testbed, watcher, clusters.pod(f"probe-{number}")))
                await asyncio.sleep(_PAUSE_SECONDS)
            figures = {
                "Median, ms": median(waits),
                _P99: quantiles(waits, n=100, method="inclusive")[-1],
                "Its CPU, s": cpu_seconds(scheduler) - own_cpu,
                "Server's CPU, s": testbed.server_cpu() - server_cpu,
            }
    await check(testbed, running + probes, granted=name == ALIQUOT)
    return figures


async def _until_all_unschedulable(testbed: Testbed) -> None:
    while True:
        await asyncio.sleep(3)
        if all(pod["status"].get("conditions") for pod in await testbed.listed(PODS, "spec.nodeName=")):
            return

"""From creating one pod to seeing it bound, on a cluster that is 90% full and has a backlog that cannot fit."""

import asyncio
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench.live import scenes
from bench.live.stage import ALIQUOT, PEER, Stage, cpu_seconds, perform, until_quiet
from bench.live.witness import CARDS, check, witnessing
from bench.report import Figures, middle, print_table, verdict
from tests.support.cluster import PODS

_PAUSE_SECONDS = 0.01
_P99 = "p99, ms"


def compare(nodes: int, stuck: int, probes: int, runs: int, stores: Path) -> bool:
    running = nodes * CARDS * 9 // 10
    rows: dict[str, list[Figures]] = {ALIQUOT: [], PEER: []}
    for _ in range(runs):
        for name, row in rows.items():
            row.append(perform(scenes.crowded(nodes, running, stuck), stores, partial(_probe, name, running, probes)))
    print_table(f"{nodes:,} nodes, {stuck:,} pods that cannot fit", rows)
    ratio = middle(rows[ALIQUOT], _P99) / middle(rows[PEER], _P99)
    return verdict(f"p99 is {ratio:.2f} times kube-scheduler's, for a target of at most 1", ratio <= 1)


async def _probe(name: str, running: int, probes: int, stage: Stage) -> Figures:
    waits = []
    async with witnessing(stage.api) as witness:
        with stage.scheduler(name) as scheduler:
            await asyncio.wait_for(_until_all_refused(stage), 600)
            await until_quiet(scheduler)
            own_cpu, server_cpu = cpu_seconds(scheduler), stage.server_cpu()
            for number in range(probes):
                began = time.monotonic()
                await stage.create(scenes.pod(f"probe-{number}"))
                await witness.until(number + 1)
                waits.append(1000 * (witness.bound_at[f"probe-{number}"] - began))
                await asyncio.sleep(_PAUSE_SECONDS)
            figures = {
                "Median, ms": median(waits),
                _P99: quantiles(waits, n=100, method="inclusive")[-1],
                "Its CPU, s": cpu_seconds(scheduler) - own_cpu,
                "Server's CPU, s": stage.server_cpu() - server_cpu,
            }
    await check(stage, running + probes, granted=name == ALIQUOT)
    return figures


async def _until_all_refused(stage: Stage) -> None:
    while True:
        await asyncio.sleep(3)
        if all(pod["status"].get("conditions") for pod in await stage.listed(PODS, "spec.nodeName=")):
            return

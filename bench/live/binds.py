"""Binds per second, from the first bind to the last, with all pods waiting at the start."""

import time
from functools import partial
from pathlib import Path

from aliquot.kube import writes
from bench.live import scenes
from bench.live.stage import ALIQUOT, PEER, Stage, concurrently, cpu_seconds, perform
from bench.live.witness import Witness, check, witnessing
from bench.report import Figures, middle, print_table, verdict
from tests.support.cluster import PODS

_CEILING = "Bare Bindings"
_RATE = "Binds per second"


def compare(nodes: int, pods: int, target: float, runs: int, stores: Path) -> bool:
    acts = {name: partial(_schedule, name, pods) for name in (ALIQUOT, PEER)} | {_CEILING: partial(_bind_bare, nodes)}
    rows: dict[str, list[Figures]] = {name: [] for name in acts}
    for _ in range(runs):
        for name, act in acts.items():
            rows[name].append(perform(scenes.backlog(nodes, pods), stores, act))
    print_table(f"{nodes:,} nodes, {pods:,} pods", rows)
    ratio = middle(rows[ALIQUOT], _RATE) / middle(rows[PEER], _RATE)
    return verdict(f"{ratio:.2f} times kube-scheduler's rate, for a target of {target}", ratio >= target)


async def _schedule(name: str, pods: int, stage: Stage) -> Figures:
    async with witnessing(stage.api) as witness:
        began, server_cpu = time.monotonic(), stage.server_cpu()
        with stage.scheduler(name) as scheduler:
            await witness.until(pods)
            figures = {
                _RATE: _rate(witness),
                "Start to last bind, s": time.monotonic() - began,
                "Its CPU, s": cpu_seconds(scheduler),
                "Server's CPU, s": stage.server_cpu() - server_cpu,
            }
    await check(stage, pods, granted=name == ALIQUOT)
    return figures | {"Events by then": len(await stage.listed("/api/v1/namespaces/default/events"))}


async def _bind_bare(nodes: int, stage: Stage) -> Figures:
    """The most that the server allows: nothing is decided, and no scheduler watches."""

    async def bind(number: int) -> None:
        meta = waiting[number]["metadata"]
        pod = writes.PodVersion(meta["namespace"], meta["name"], meta["uid"], meta["resourceVersion"])
        await writes.bind(stage.api, pod, f"n{number % nodes}", {})

    waiting = await stage.listed(PODS)
    async with witnessing(stage.api) as witness:
        own_cpu, server_cpu = time.process_time(), stage.server_cpu()
        await concurrently(bind, range(len(waiting)))
        await witness.until(len(waiting))
        figures = {
            _RATE: _rate(witness),
            "Its CPU, s": time.process_time() - own_cpu,
            "Server's CPU, s": stage.server_cpu() - server_cpu,
        }
    await check(stage, len(waiting), granted=False)
    return figures


def _rate(witness: Witness) -> float:
    moments = witness.bound_at.values()
    return (len(moments) - 1) / (max(moments) - min(moments))

"""How long `why`, `plan --repack` and the dashboard's data take on 1,000 nodes, beside a plain plan of the same."""

import asyncio
import random
import time

from aliquot.cluster.plan.plan import make_plan
from aliquot.cluster.plan.repack import make_repack
from aliquot.cluster.usage.scrape import AgentSamples, parse_page
from aliquot.cluster.why.explain import explain
from aliquot.manifests.api import kinds
from aliquot.model.policy import EngineOptions, Policy
from aliquot.scheduler.dashboard.data import collect_data
from tests.support.builders.objects import granted, node, pod
from tests.support.caches import cache_of
from tests.support.planning import NOW, inputs_of

NODES, CARDS = 1000, 8


def timed(name, work):
    began = time.process_time()
    result = work()
    print(f"{name:32} {time.process_time() - began:6.2f} s of CPU")
    return result


def agent_page(pods):
    return "\n".join(
        f'aliquot_container_gpu_{series}{{container="main",namespace="default",pod="{name}",uuid="GPU-{card}"}} {value}'
        for name, card in pods
        for series, value in (("memory_used_bytes", "3.1e+09"), ("utilization_ratio", "0.4"))
    )


async def dashboard(objects, places):
    cache = cache_of(objects)
    cache.decide(100)
    pages = {name: agent_page(pods) for name, pods in places.items()}
    readings = timed("reading the agents' pages", lambda: {name: parse_page(page) for name, page in pages.items()})
    began, longest = time.process_time(), 0.0
    taking = asyncio.create_task(collect_data(cache, AgentSamples(readings, {}), [], leads=True))
    while not taking.done():
        step = time.thread_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.thread_time() - step)
    print(f"{'the data of the dashboard':32} {time.process_time() - began:6.2f} s of CPU", end="")
    print(f", {longest * 1000:.0f} ms at a time at most, {len(taking.result().gzipped) >> 10} KiB to send")


def main():
    rng = random.Random(1)
    places = {
        f"n{at}": [(f"job-{at}-{card}-{n}", f"n{at}-{card}") for card in range(CARDS) for n in range(2)]
        for at in range(NODES)
    }
    objects = [node(name, *[80000] * CARDS) for name in places]
    objects += [granted(*each, rng.randrange(10, 40) * 1000, cpu=2) for pods in places.values() for each in pods]
    objects += [pod("waits", gpu=2, mem=70000)]
    print(f"{NODES} nodes, {NODES * CARDS} cards, {len(objects) - NODES} pods")
    inputs = [inputs_of(objects) for _ in range(3)]
    timed("plan", lambda: make_plan(inputs[0], NOW, EngineOptions()))
    answer = timed("why", lambda: explain(inputs[1], kinds.Ref(kinds.POD, "default", "waits"), NOW, EngineOptions()))
    print(*(f"  {change.message}" for change in answer.changes), sep="\n")
    repack = timed("plan --repack", lambda: make_repack(inputs[2], NOW, EngineOptions(Policy.BINPACK)))
    cards, nodes, _ = repack.total
    print(f"  frees {cards.freed} cards and {nodes.freed} nodes; {len(repack.different)} differences")
    asyncio.run(dashboard(objects, places))


if __name__ == "__main__":
    main()

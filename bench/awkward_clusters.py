"""Clusters that hold more than plain pods, and one that does not. Each is seeded, and has nodes of 8 cards."""

import random
from collections.abc import Callable, Iterator

from bench.live.bindings import CARD_MIB, CARDS
from bench.live.long_searches import gang_reclaim, gpu_nodes, running_pod, waiting_pod
from bench.live.testbed import Object
from tests.support.builders import claims, objects, teams

_PODS_PER_NODE = 10
_HALF, _QUARTER, _EIGHTH = ({"gpu": 1, "mem": CARD_MIB // parts} for parts in (2, 4, 8))
_WHOLE = {"gpu": 1}
# Each MIG profile's number of memory slices, of a card's 8, and where it may begin.
_PROFILES = {"1g.10gb": (1, range(7)), "2g.20gb": (2, (0, 2, 4)), "3g.40gb": (4, (0, 4)), "7g.80gb": (8, (0,))}


def plain(nodes: int, chance: random.Random) -> Iterator[Object]:
    yield from gpu_nodes(nodes)
    for at in range(_PODS_PER_NODE * nodes):
        yield waiting_pod(f"w{at}", None, **chance.choice([_EIGHTH, _QUARTER, _HALF, _WHOLE]))


def freeform(nodes: int, chance: random.Random) -> Iterator[Object]:
    """Nearly every pod asks for an amount of its own."""
    yield from gpu_nodes(nodes)
    for at in range(_PODS_PER_NODE * nodes):
        yield waiting_pod(f"w{at}", None, gpu=1, mem=chance.randrange(1000, 60_000))


def containers(nodes: int, chance: random.Random) -> Iterator[Object]:
    """A slice runs on every card, and a pod of 2 to 8 GPU containers waits for each node. There are 20 kinds."""
    yield from gpu_nodes(nodes)
    for at in range(nodes * CARDS):
        yield running_pod(f"r{at}", *divmod(at, CARDS), None, chance, 1000 * chance.randrange(2, 50))
    kinds = [chance.choices([4000, 8000, 12_000, 16_000, 24_000], k=chance.randint(2, 8)) for _ in range(20)]
    for at in range(nodes):
        sizes = enumerate(chance.choice(kinds))
        yield objects.pod(f"w{at}", *(objects.container(f"c{n}", gpu=1, mem=mib, cpu=1) for n, mib in sizes))


def deep_queues(nodes: int, chance: random.Random) -> Iterator[Object]:
    """Four levels of queues, with a leaf for each node. The quotas of each level add up to half of the cards."""
    yield from gpu_nodes(nodes)
    widths = [4, 20, max(nodes // 5, 20), nodes]
    for level, width in enumerate(widths):
        for at in range(width):
            parent = {"parent": f"q{level - 1}-{at % widths[level - 1]}"} if level else {}
            yield teams.queue(f"q{level}-{at}", nodes * CARDS // 2 // width, **parent)
    for at in range(_PODS_PER_NODE * nodes):
        yield waiting_pod(f"w{at}", f"q3-{chance.randrange(nodes)}", **chance.choice([_HALF, _WHOLE, _WHOLE]))


def reclaim(nodes: int, chance: random.Random) -> Iterator[Object]:
    """Half of 20 equal queues hold every card, and 4 pods a node wait in all of them."""
    yield from gpu_nodes(nodes)
    yield from (teams.queue(f"q{at}", nodes * CARDS // 20) for at in range(20))
    for at in range(nodes * CARDS):
        yield running_pod(f"r{at}", *divmod(at, CARDS), f"q{chance.randrange(10)}", chance)
    yield waiting_pod("refused", "q0", **_WHOLE)  # its queue is above its share
    for at in range(4 * nodes):
        request = chance.choice([_QUARTER, _HALF, _WHOLE, {"gpu": 2}])
        yield waiting_pod(f"w{at}", f"q{chance.randrange(20)}", **request)


def reclaiming_gang(nodes: int, _: random.Random) -> Iterator[Object]:
    shape = gang_reclaim(nodes)
    yield from shape.standing + shape.running + shape.waiting


def dra_mig(nodes: int, chance: random.Random) -> Iterator[Object]:
    """Every card is published as 14 devices that share counters, and each pod claims one partition."""
    yield from map(claims.gpu_class, ("gpu", "mig"))
    for at in range(nodes):
        yield objects.bare_node(f"n{at}")
        yield from (_partitionable(f"n{at}", card) for card in range(CARDS))
    for at in range(_PODS_PER_NODE * nodes):
        selector = f"device.attributes['{claims.GPU}'].profile == '{chance.choice(list(_PROFILES))}'"
        yield from claims.wanting(f"w{at}", terms={"cpu": 1}, part=claims.exactly(selector, of="mig.nvidia.com"))


def _partitionable(node: str, card: int) -> Object:
    def counters(start: int, size: int) -> dict[str, object]:
        return {"memory": f"{10 * size}Gi"} | {f"slice-{at}": 1 for at in range(start, start + size)}

    name = f"card-{card}"
    devices = [claims.gpu(node, card, "80Gi", claims.consuming(name, **counters(0, 8)))]
    for profile, (size, starts) in _PROFILES.items():
        for start in starts:
            uses = claims.consuming(name, **counters(start, size))
            devices.append(claims.mig(node, card, f"{profile[:2]}-{start}", f"{10 * size}Gi", uses, profile=profile))
    shared = [claims.counter_set(name, **counters(0, 8))]
    return claims.resource_slice(node, *devices, name=f"{node}-{card}", count=CARDS, sharedCounters=shared)


CLUSTERS: dict[str, Callable[[int, random.Random], Iterator[Object]]] = {
    "plain": plain,
    "freeform": freeform,
    "containers": containers,
    "deep-queues": deep_queues,
    "reclaim": reclaim,
    "gang-reclaim": reclaiming_gang,
    "dra-mig": dra_mig,
}

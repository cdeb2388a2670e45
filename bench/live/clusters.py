"""The clusters. Every node has 8 cards, and CPU and memory for all the pods that its cards can take."""

from collections.abc import Iterator
from itertools import cycle, islice

from bench.live.bindings import CARD_MIB, CARDS
from bench.live.testbed import SCHEDULER_NAME, Cluster, Object
from tests.support.builders import objects

_SLICES_MIB = (4096, 8192, 16384, 20480, 40448)


def node(number: int, *, shared: bool = False) -> Object:
    """Unless its cards are `shared` it offers one device for each, which is all that kube-scheduler can count."""
    card = {"memory_mib": CARD_MIB} | ({} if shared else {"slots": 1})
    return objects.node(f"n{number}", *[card] * CARDS, room={"cpu": 128, "memory": "1Ti"})


def pod(name: str, cards: int = 1, cpu: int = 4, **limits: int) -> Object:
    return objects.pod(name, spec={"schedulerName": SCHEDULER_NAME}, gpu=cards, cpu=cpu, memory="8Gi", **limits)


def backlog(nodes: int, pods: int) -> Cluster:
    """Pods that wait for one whole card each."""

    def make() -> Iterator[Object]:
        yield from map(node, range(nodes))
        yield from (pod(f"p{number}") for number in range(pods))

    return Cluster(f"backlog-{nodes}-{pods}", make)


def mixed_backlog(nodes: int, pods: int) -> Cluster:
    """Pods of 21 shapes that wait: a whole card, two, or a slice of five sizes, each with three amounts of CPU."""

    def make() -> Iterator[Object]:
        yield from (node(number, shared=True) for number in range(nodes))
        requests = [{"cards": 1}, {"cards": 2}, *({"mem": mib} for mib in _SLICES_MIB)]
        for number, request in enumerate(islice(cycle(requests), pods)):
            yield pod(f"p{number}", cpu=(1, 2, 4)[number % 3], **request)

    return Cluster(f"mixed-{nodes}-{pods}", make)


def crowded(nodes: int, running: int, stuck: int) -> Cluster:
    """No node has two cards free, and the `stuck` pods ask for 2, 4 or 8."""

    def make() -> Iterator[Object]:
        yield from map(node, range(nodes))
        for number in range(running):
            built = pod(f"r{number}")
            holder = objects.granted("", f"n{number % nodes}-{number // nodes}", CARD_MIB, 100)
            built["spec"]["nodeName"] = holder["spec"]["nodeName"]
            yield objects.with_meta(built, annotations=holder["metadata"]["annotations"])
        yield from (pod(f"s{number}", cards=(2, 4, 8)[number % 3]) for number in range(stuck))

    return Cluster(f"crowded-{nodes}-{running}-{stuck}", make)

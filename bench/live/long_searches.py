"""Clusters on which the waiting jobs need long searches for victims. Each is seeded."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bench.live.bindings import CARD_MIB, CARDS
from bench.live.testbed import SCHEDULER_NAME, Object
from tests.support.builders import objects, teams

PROTECTED = teams.priority_class("protected", 100)  # from this priority on, a pod is not preemptible
_NODES_PER_RACK, _ZONES = 16, 3


class Shape(NamedTuple):
    standing: list[Object]  # nodes, queues and the like
    running: list[Object]
    waiting: list[Object]
    probe: Callable[[str], Object]  # a small pod that fits at once


def backlog_freeform(nodes: int) -> Shape:
    """Two slices of any size on every card, and a waiting pod for every five nodes. No card has room for one."""
    chance = random.Random(1)
    running = [
        running_pod(f"r{node}-{card}-{at}", node, card, "q", chance, mib=chance.randrange(28_000, 38_000))
        for node, card in _cards(nodes)
        for at in range(2)
    ]
    waiting = [waiting_pod(f"w{at}", "q", gpu=1, mem=chance.randrange(30_000, 60_000)) for at in range(nodes // 5)]
    standing = [*gpu_nodes(nodes), teams.queue("q", CARDS * nodes)]
    return Shape(standing, running, waiting, lambda name: waiting_pod(name, "q", gpu=1, mem=1000))


def gang_reclaim(nodes: int) -> Shape:
    """Every card is borrowed, and a gang with a pod of one card for each node reclaims within one zone."""
    chance = random.Random(1)
    running = [running_pod(f"r{node}-{card}", node, card, "borrower", chance) for node, card in _cards(nodes)]
    return _with_gang(nodes, running, size=nodes, cards=1)


def gang_blocked(nodes: int) -> Shape:
    """The gang needs one node in eight whole, but three nodes in four have a pod that cannot be evicted."""
    chance = random.Random(1)
    running = [
        running_pod(f"r{node}-{card}", node, card, "borrower", chance, is_protected=card == 0 and node % 4 > 0)
        for node, card in _cards(nodes)
    ]
    return _with_gang(nodes, running, size=nodes // 8, cards=CARDS)


SHAPES = {
    "backlog-freeform": (backlog_freeform, 250),
    "gang-reclaim": (gang_reclaim, 500),
    "gang-blocked": (gang_blocked, 500),
}


def ending_order(shape: Shape) -> list[Object]:
    """The running pods in the order in which they end. Those that block a gang stay."""
    ending = [pod for pod in shape.running if "priorityClassName" not in pod["spec"]]
    random.Random(2).shuffle(ending)
    return ending


def _with_gang(nodes: int, running: list[Object], size: int, cards: int) -> Shape:
    queues = [teams.queue(name, CARDS * nodes // 2) for name in ("q", "borrower")]
    within_zone = {"topology": "dc", "requiredTopologyLevel": "zone"}
    group = teams.pod_group("gang", size, queue="q", topologyConstraint=within_zone)
    waiting = [waiting_pod(f"w{at}", "q", group="gang", gpu=cards) for at in range(size)]
    return Shape(
        [*gpu_nodes(nodes), *queues, teams.TOPOLOGY, group], running, waiting, lambda name: waiting_pod(name, None)
    )


def _cards(nodes: int) -> Iterator[tuple[int, int]]:
    return ((node, card) for node in range(nodes) for card in range(CARDS))


def gpu_nodes(count: int) -> Iterator[Object]:
    for number in range(count):
        rack = number // _NODES_PER_RACK
        labels = {"zone": f"z{rack % _ZONES}", "example.com/rack": f"r{rack}"}
        yield objects.node(f"n{number}", *[CARD_MIB] * CARDS, labels=labels, room={"cpu": 128, "memory": "1Ti"})


def waiting_pod(name: str, queue: str | None, *, group: str = "", **limits: int) -> Object:
    labels, annotations = {"aliquot.io/queue": queue} if queue else {}, {"pod-group-name": group} if group else {}
    spec = {"schedulerName": SCHEDULER_NAME}
    return objects.pod(name, labels=labels, annotations=annotations, spec=spec, cpu=1, **limits)


def running_pod(
    name: str,
    node: int,
    card: int,
    queue: str | None,
    chance: random.Random,
    mib: int = CARD_MIB,
    *,
    is_protected: bool = False,
) -> Object:
    """It has an owner, so it may be moved."""
    spec = {"schedulerName": SCHEDULER_NAME} | (
        {"priorityClassName": "protected", "priority": 100} if is_protected else {}
    )
    cores = 100 if mib == CARD_MIB else 0
    labels = {"aliquot.io/queue": queue} if queue else {}
    built = objects.granted(name, f"n{node}-{card}", mib, cores, labels=labels, spec=spec, cpu=1)
    status = {"phase": "Running", "startTime": f"2026-06-01T11:{chance.randrange(60):02}:00Z"}
    return objects.owned_by(built, "ReplicaSet", name) | {"status": status}

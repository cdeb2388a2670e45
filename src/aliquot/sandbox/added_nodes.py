"""Boots the nodes that are added to a running sandbox, as by an autoscaler, and stands in for their agents.

As in a cloud, such a node is Ready first, and gets its cards and the agent's counts a little later.
"""

import asyncio
import logging
from collections.abc import Collection

from msgspec import Raw

from aliquot.kube import watch
from aliquot.kube.api import Api
from aliquot.kube.writes import now
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.dialects import native, nvidia
from aliquot.manifests.readers.nodes import agents_devices, read_node
from aliquot.model.cards import DEFAULT_SLOTS, Card
from aliquot.sandbox.driver import card_uuid
from aliquot.sandbox.kubelet import retried
from aliquot.sandbox.nodes import FLEET

log = logging.getLogger(__name__)

_AGENT_SECONDS = 2.0
_UNLABELLED = FLEET[0]  # the model of cards that no label describes


class AddedNodes:
    def __init__(self, api: Api, own: Collection[str] = (), agent_seconds: float = _AGENT_SECONDS) -> None:
        """`own` names the nodes that have a real agent. A stand-in agent takes `agent_seconds` to start."""
        self._api = api
        self._own = own
        self._agent_seconds = agent_seconds
        self._tasks = asyncio.TaskGroup()
        self._booted: set[str] = set()
        self._served: set[str] = set()  # the UIDs of the nodes that have been given an agent

    async def run(self) -> None:
        async with self._tasks:
            await watch.Reflector(self._api, watch.NODES, self._changed, self._gone).run()

    def _changed(self, raw: Raw) -> None:
        node = decode(raw, corev1.Node)
        meta = node.metadata
        if meta.name in self._own:
            return
        boots = meta.uid not in self._booted and not any(each.type == "Ready" for each in node.status.conditions)
        wants_agent = meta.labels.get(native.AGENT_LABEL) == "true" and native.SLOT not in node.status.allocatable
        cards = _cards(node) if wants_agent and meta.uid not in self._served else ()
        self._booted.add(meta.uid)
        if cards:
            self._served.add(meta.uid)
        if boots or cards:
            self._tasks.create_task(self._start(node, cards, boots=boots))

    def _gone(self, uid: str) -> None:
        self._booted.discard(uid)
        self._served.discard(uid)

    async def _start(self, node: corev1.Node, cards: tuple[Card, ...], *, boots: bool) -> None:
        meta = node.metadata
        # Karpenter's provider leaves the capacity at its pods' requests. No device plugin has registered yet.
        room = {**node.status.allocatable, **({nvidia.GPU: None} if cards else {})}
        ready = {"type": "Ready", "status": "True", "reason": "StandIn", "lastTransitionTime": now()}
        labels = {"kubernetes.io/hostname": meta.name, "kubernetes.io/os": "linux"} | meta.labels
        conditions = {"conditions": [ready]} if boots else {}
        await self._write(meta, {"labels": labels}, {"capacity": room, "allocatable": room, **conditions})
        if cards:
            await asyncio.sleep(self._agent_seconds)
            counts = {name: str(count) for name, count in agents_devices(cards).items()}
            await self._write(meta, {"annotations": {native.CARDS: native.write_cards(cards)}}, {})
            await self._write(meta, {}, {"capacity": counts, "allocatable": counts})

    async def _write(self, meta: corev1.Meta, metadata: dict[str, object], status: dict[str, object]) -> None:
        patch = {"metadata": {"uid": meta.uid, **metadata}, "status": status}
        path = f"{watch.NODES.path}/{meta.name}/status"
        await retried(lambda: self._api.request("PATCH", path, patch), "stand-in agent")


def _cards(source: corev1.Node) -> tuple[Card, ...]:
    """The cards that an agent would find: those of the node's annotation, else those of NVIDIA's labels and count."""
    meta = source.metadata
    problems: list[str] = []
    cards = read_node(source, problems).cards
    for problem in problems:
        log.warning("stand-in agent: node %s: %s", meta.name, problem)
    if native.CARDS in meta.annotations:
        return cards
    return tuple(
        Card(
            card_uuid(meta.name, card.index),
            card.index,
            card.model.replace("-", " ", 1) or _UNLABELLED.model,
            card.memory_mib or _UNLABELLED.memory_mib,
            slots=DEFAULT_SLOTS,
        )
        for card in cards
    )

"""Feeds the engine from the watches, and keeps each placement counted until its fate is known.

A Binding names the version of the pod that the decision was made on. So once the pod is seen at any other version,
that Binding has either landed or never can, and the pod as seen is the truth. Until then the placement is held.
"""

import asyncio
import logging
from dataclasses import dataclass

from msgspec import Raw

from aliquot.engine.cycle import Engine
from aliquot.kube.writes import PodVersion
from aliquot.manifests import objects
from aliquot.manifests.lenient import decode
from aliquot.manifests.nodes import read_node
from aliquot.manifests.pods import read_pod
from aliquot.model.pods import Placement, Pod

log = logging.getLogger(__name__)

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0


@dataclass(slots=True)
class Unbound:
    """One of our pods, as last seen with no node."""

    pod: Pod
    ref: PodVersion
    condition: objects.Condition | None
    held: Placement | None = None
    failures: int = 0
    resting: asyncio.TimerHandle | None = None  # set while it is kept from the engine after a refused Binding

    @property
    def backoff(self) -> float:
        return float(min(_FIRST_BACKOFF * 2 ** min(self.failures - 1, 16), _LONGEST_BACKOFF))


class Tracker:
    def __init__(self, engine: Engine, names: frozenset[str]) -> None:
        self.engine = engine
        self.unbound: dict[str, Unbound] = {}
        self.unexplained: set[str] = set()  # pods that changed since their condition was last looked at
        self.changed = asyncio.Event()
        self._names = names
        self._node_names: dict[str, str] = {}  # by UID
        self._problems: dict[str, list[str]] = {}  # as last logged, by UID

    def node_changed(self, raw: Raw) -> None:
        source = decode(raw, objects.Node)
        problems: list[str] = []
        self._node_names[source.metadata.uid] = source.metadata.name
        self.engine.set_node(read_node(source, problems, as_if_installed=False))
        self._log_problems(source.metadata, "node", problems)
        self.changed.set()

    def node_gone(self, uid: str) -> None:
        name = self._node_names.pop(uid, None)
        self._problems.pop(uid, None)
        if name is not None and name not in self._node_names.values():  # it may have been replaced under its name
            self.engine.remove_node(name)
            self.changed.set()

    def pod_changed(self, raw: Raw) -> None:
        source = decode(raw, objects.Pod)
        meta = source.metadata
        if source.finished or not (source.spec.node_name or source.spec.scheduler_name in self._names):
            self.pod_gone(meta.uid)
            return
        before = self.unbound.get(meta.uid)
        if before is not None and before.ref.version == meta.resource_version:
            return
        problems: list[str] = []
        pod = read_pod(source, problems, as_if_installed=False)
        if pod.node is not None:
            self._forget(meta.uid)
            self._log_problems(meta, "pod", problems)
            self.engine.set_pod(pod)
        else:
            ref = PodVersion(meta.namespace, meta.name, meta.uid, meta.resource_version)
            condition = next((c for c in source.status.conditions if c.type == "PodScheduled"), None)
            entry = self.unbound[meta.uid] = Unbound(pod, ref, condition)
            if before is not None:
                entry.failures, entry.resting = before.failures, before.resting
            if entry.resting is None:
                self._offer(meta.uid)
        self.changed.set()

    def pod_gone(self, uid: str) -> None:
        self._forget(uid)
        self._problems.pop(uid, None)
        self.engine.remove_pod(uid)
        self.changed.set()

    def decide(self, most: int) -> list[Unbound]:
        decided = []
        for placement in self.engine.decide(most):
            entry = self.unbound[placement.pod.uid]
            entry.held = placement
            decided.append(entry)
        return decided

    def is_current(self, entry: Unbound) -> bool:
        return self.unbound.get(entry.ref.uid) is entry

    def release(self, entry: Unbound) -> None:
        """Its Binding was refused outright: the room is free at once, and the pod rests before its next try."""
        if self.is_current(entry):
            entry.held = None
            self.engine.remove_pod(entry.ref.uid)
            entry.resting = asyncio.get_running_loop().call_later(entry.backoff, self._offer, entry.ref.uid)
            self.changed.set()

    def close(self) -> None:
        for uid in list(self.unbound):
            self._forget(uid)

    def _offer(self, uid: str) -> None:
        entry = self.unbound[uid]
        entry.resting = None
        self.engine.set_pod(entry.pod)
        self.unexplained.add(uid)
        self.changed.set()

    def _forget(self, uid: str) -> None:
        entry = self.unbound.pop(uid, None)
        self.unexplained.discard(uid)
        if entry is not None and entry.resting is not None:
            entry.resting.cancel()

    def _log_problems(self, meta: objects.Meta, kind: str, problems: list[str]) -> None:
        if problems and problems != self._problems.get(meta.uid):
            name = f"{meta.namespace}/{meta.name}".removeprefix("/")
            log.warning("object partly unreadable", extra={kind: name, "problems": problems})
            self._problems[meta.uid] = problems

"""Keeps Aliquot's marks on the running pods that hold a card, and lifts them where the node is to be drained.

A Binding carries them. This covers the pods that were bound otherwise, and every later change.
"""

import asyncio
import logging
import time

from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.manifests.jobs import marks
from aliquot.manifests.readers.nodes import AUTOSCALER_TAINT, KARPENTER_TAINT
from aliquot.model.nodes import Node
from aliquot.model.pods import Pod, PodState
from aliquot.model.selectors import DELETED, WHOLE_NUMBER
from aliquot.scheduler.context import Context
from aliquot.scheduler.status.pods import pause_after_stretch

log = logging.getLogger(__name__)

# Cluster Autoscaler looks at the pods again 5 seconds after its taint. A mark on one that was bound just before the
# taint then calls the deletion off, which is better than losing the pod.
_SECOND_LOOK_SECONDS = 15
_WRITES_PER_SECOND = 50


def is_drained_by_karpenter(node: Node) -> bool:
    return any(taint.key in (KARPENTER_TAINT, DELETED) for taint in node.taints)


class PodMarker:
    def __init__(self, context: Context) -> None:
        self.released: set[str] = set()  # nodes that are left to Karpenter to drain, though it has not begun
        self._context = context
        self._cache = context.cache
        self._draining: set[str] = set()
        self._nodes: dict[str, Node] = {}  # as last looked at
        self._writing = asyncio.Lock()

    async def sync(self) -> None:
        """Queue a write for each pod that has changed, or whose node has, and whose marks are not as they should be."""
        cache, view = self._cache, self._cache.engine.view
        before, self._nodes = self._nodes, {node.name: node for node in view.nodes()}
        draining = self.released | {name for name, node in self._nodes.items() if self._is_drained(node)}
        changed = {name for name, node in self._nodes.items() if before.get(name) is not node}
        changed |= (draining ^ self._draining) & self._nodes.keys()
        uids, cache.unmarked = cache.unmarked, set()
        uids.update(pod.uid for name in changed for pod in view.pods_on(name))
        self._draining = draining
        since = time.monotonic()
        for uid in uids:  # for a new leader, every running pod
            if self._changes(uid):
                self._context.queue.add(self._write, uid)
            since = await pause_after_stretch(since)

    def _is_drained(self, node: Node) -> bool:
        """Whether an autoscaler has begun to remove the node."""
        for taint in node.taints:
            if taint.key == AUTOSCALER_TAINT:
                since = int(taint.value) if WHOLE_NUMBER.fullmatch(taint.value) else 0
                if abs(time.time() - since) >= _SECOND_LOOK_SECONDS:
                    return True
                self._context.queue.add(self.sync, delay=1)
        return is_drained_by_karpenter(node)

    def _changes(self, uid: str) -> dict[str, str | None]:
        pod = self._cache.engine.view.pods.get(uid)
        if pod is None or pod.state is not PodState.RUNNING or uid not in self._cache.running:
            return {}
        annotations = self._cache.state.annotations_of(uid)
        return marks.changes(annotations, self._wanted(pod, marks.own(annotations)))

    def _wanted(self, pod: Pod, present: tuple[str, ...]) -> tuple[str, ...]:
        view = self._cache.engine.view
        if pod.node in self._draining or not (pod.shape.gpu_requests or pod.card_uses or pod.claims):
            return ()
        node = view.node(pod.node or "")
        holds_card = node is not None and not pod.waits_for_grant_on(node) and (pod.server or view.cards_of(pod))
        if node is not None and holds_card and (node.has_agent or not pod.is_foreign):
            return pod.marks
        return present  # its node's cards or its claim may only be out of sight

    async def _write(self, uid: str) -> None:
        async with self._writing:
            if not (changes := self._changes(uid)):
                return
            self._context.check_may_write()
            pod = self._cache.running[uid]
            try:
                await writes.annotate(self._context.api, pod, changes)
            except ApiError as error:
                if not error.is_outdated:  # else the watch brings the pod back here
                    log.warning("marks not written", extra={"pod": pod.key, "error": str(error)})
                    raise
            finally:
                await asyncio.sleep(1 / _WRITES_PER_SECOND)

"""Keeps nominatedNodeName true for the pods that wait for something other than victims.

Autoscalers count a pod on the node that it names, and add no node for it. The evictor writes it for its own nominees.
"""

import logging
from contextlib import suppress

from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.manifests.dialects import native
from aliquot.model.pods import PodState
from aliquot.scheduler.cache.assume_cache import PendingPod
from aliquot.scheduler.context import Context

log = logging.getLogger(__name__)


async def nominate_while_waiting(context: Context, pending: PendingPod) -> bool:
    """Name the node on which an assumed pod is about to wait for its volumes or devices.

    Returns True if the pod has changed. It is then placed again first, and prefers that node.
    A write that fails only leaves the pod without a nomination.
    """
    assert pending.assumed is not None
    with suppress(ApiError):
        return pending.nominated_node != pending.assumed.node and await _write(context, pending, pending.assumed.node)
    return False


class StaleNominations:
    """Clears the nomination of each pod that has had its turn, and for which no node is kept."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.cache

    async def sync(self) -> None:
        for uid in filter(self._is_stale, self._cache.nominated):
            self._context.queue.add(self._clear, uid)

    async def _clear(self, uid: str) -> None:
        if uid in self._cache.nominated and self._is_stale(uid):
            await _write(self._context, self._cache.pending_pods[uid], None)

    def _is_stale(self, uid: str) -> bool:
        pending, view = self._cache.pending_pods[uid], self._cache.engine.view
        if pending.assumed is not None or pending.is_outdated or pending.own_writes:
            return False
        if (pod := view.pods.get(uid)) is None:  # it backs off, or waits for its owner to be seen
            return bool(pending.failure)
        return pod.state is PodState.PENDING and not view.is_active(uid)


async def _write(context: Context, pending: PendingPod, node: str | None) -> bool:
    """Write to this version of the pod, so as never to undo a later nomination. Returns True if another is coming."""
    context.check_may_write()
    try:
        await pending.write(writes.nominate(context.api, pending.ref, node, {native.NOMINATION: None}))
    except ApiError as error:
        if error.is_outdated:
            return True
        log.warning("nomination not written", extra={"pod": pending.pod.key, "error": str(error)})
        raise
    return pending.is_outdated

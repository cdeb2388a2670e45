"""Fences what the previous leader may have written to, so that no write of its that is still on the way can land.

Nothing records which those are. But each such write names a version that a new leader's list still shows.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.kube.writes import PodVersion
from aliquot.manifests.dialects import native
from aliquot.model.pods import Pod
from aliquot.scheduler.binding.binder import CONCURRENT_BINDS
from aliquot.scheduler.binding.claim_writer import ClaimWriter
from aliquot.scheduler.context import Context

log = logging.getLogger(__name__)

_MOST_WAITING_PODS = 2000  # a fence costs about as much as a Binding, and nothing is placed meanwhile
_LONGEST_SECONDS = 30.0  # so that one object that cannot be written does not stop the rest
_RETRY_SECONDS = 0.25
_WATCH_CHECK_SECONDS = 0.05


def next_in_line(pods: Iterable[Pod], most: int) -> list[Pod]:
    """The waiting pods that a leader is most likely to have placed: the first of each queue and shape, and so on."""
    ahead: Counter[object] = Counter()
    ranked = []
    for pod in sorted(pods, key=lambda pod: (-pod.priority, pod.created, pod.name)):
        ahead[line := (pod.job.queue, pod.shape)] += 1
        ranked.append(((pod.blocked is not None, ahead[line]), pod))
    return [pod for _, pod in sorted(ranked, key=lambda each: each[0])[:most]]


class Takeover:
    def __init__(self, context: Context, claim_writer: ClaimWriter) -> None:
        self._context = context
        self._cache = context.cache
        self._claim_writer = claim_writer
        self._writing = asyncio.Semaphore(CONCURRENT_BINDS)
        self._unfenced: set[PodVersion | str] = set()  # pods, and the keys of claims

    async def fence(self) -> None:
        """Return once the watches show each object at a later version, with the previous leader's write or without."""
        cache = self._cache
        waiting = next_in_line((pending.pod for pending in cache.pending_pods.values()), _MOST_WAITING_PODS)
        pods = {cache.pending_pods[pod.uid].ref for pod in waiting} | set(cache.ungranted.values())
        pods |= {ref for ref, annotations in cache.resizing.values() if native.RESIZE in annotations}
        # A late release would take the devices from a pod that has since been bound with them.
        claims = {key for pod in waiting for key in pod.claims if cache.engine.view.observed_claim(key)}
        self._unfenced = {*pods, *claims}
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_SECONDS), asyncio.TaskGroup() as tasks:
                for ref in pods:
                    tasks.create_task(self._insist(ref, partial(self._fence_pod, ref)))
                for key in claims:
                    tasks.create_task(self._insist(key, partial(self._claim_writer.fence, key)))
        left = len(self._unfenced) + max(len(cache.pending_pods) - _MOST_WAITING_PODS, 0)
        details = {"fenced": len(pods) + len(claims) - len(self._unfenced), "unfenced": left}
        log.log(logging.WARNING if left else logging.INFO, "previous leader fenced", extra=details)

    async def _insist(self, target: PodVersion | str, fence: Callable[[], Awaitable[None]]) -> None:
        while target in self._unfenced:
            try:
                await fence()
                self._unfenced.remove(target)
            except ApiError as error:
                name = target.key if isinstance(target, PodVersion) else target
                log.warning("fence failed", extra={"object": name, "error": str(error)})
                if error.is_refusal:
                    return
                await asyncio.sleep(_RETRY_SECONDS)

    async def _fence_pod(self, ref: PodVersion) -> None:
        async with self._writing:
            self._context.check_may_write()
            try:
                await writes.fence(self._context.api, ref)
            except ApiError as error:
                if not error.is_outdated:
                    raise
        while self._is_current(ref):  # noqa: ASYNC110 - an event would wake every pod's task at each change
            await asyncio.sleep(_WATCH_CHECK_SECONDS)

    def _is_current(self, ref: PodVersion) -> bool:
        pending, resizing = self._cache.pending_pods.get(ref.uid), self._cache.resizing.get(ref.uid)
        return ref in (pending and pending.ref, resizing and resizing[0], self._cache.ungranted.get(ref.uid))

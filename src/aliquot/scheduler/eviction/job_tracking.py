"""Keeps an eviction from counting as a failure of a Job.

The Job controller counts only the pods that have its finalizer, and removes that from the pods of a Job that it
suspends. The same is done here for one pod. A pod that is not evicted after all gets the finalizer back.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.manifests.dialects import native
from aliquot.manifests.workloads.batch import TRACKING_FINALIZER
from aliquot.scheduler.context import Context

_TRIES = 4
_WATCH_SECONDS = 0.25  # for the watch to show the version that a write conflicted with


class JobTracking:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.cache
        self._victims: set[str] = set()

    @contextmanager
    def evicting(self, uids: Iterable[str]) -> Iterator[None]:
        """Meanwhile, none of these pods gets its finalizer back."""
        self._victims |= (victims := set(uids))
        try:
            yield
        finally:
            self._victims -= victims
            self._context.queue.add(self.sync, delay=_WATCH_SECONDS)

    async def untrack(self, uid: str) -> writes.PodVersion | None:
        """Remove the finalizer, but only from a version that still runs: the end of a finished pod must count.

        Returns the version that this leaves, or None if the pod no longer runs.
        """
        for tries_left in reversed(range(_TRIES)):
            if (ref := self._cache.running.get(uid)) is None:
                break
            try:
                return ref._replace(version=await self._write(ref, is_tracked=False))
            except ApiError as error:
                if not error.is_outdated or not tries_left:
                    raise
            await asyncio.sleep(_WATCH_SECONDS)
        return None

    async def sync(self) -> None:
        for uid in self._cache.untracked - self._victims:
            self._context.queue.add(self._track, uid)

    async def _track(self, uid: str) -> None:
        cache = self._cache
        if uid in cache.untracked - self._victims and (owner := cache.state.owner_of(uid)) and owner.kind == "Job":
            await self._write(cache.running[uid], is_tracked=True)

    async def _write(self, pod: writes.PodVersion, *, is_tracked: bool) -> str:
        self._context.check_may_write()
        annotations = {native.REQUEUED: None if is_tracked else native.write_requeued()}
        return await writes.set_finalizer(self._context.api, pod, TRACKING_FINALIZER, annotations, present=is_tracked)

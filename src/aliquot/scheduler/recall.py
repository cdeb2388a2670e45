"""Evicts the pods that a node's agent will not start where they are bound, so that their owners can try elsewhere."""

import asyncio
import logging
import time
from collections.abc import Callable

from aliquot.kube import writes
from aliquot.kube.api import Api, ApiError
from aliquot.manifests import native
from aliquot.scheduler.metrics import AGENT_REFUSED, Metrics
from aliquot.scheduler.reporter import Reporter
from aliquot.scheduler.tracker import Tracker

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 10.0


class Recall:
    def __init__(
        self, api: Api, tracker: Tracker, reporter: Reporter, metrics: Metrics, may_write: Callable[[], bool]
    ) -> None:
        self._api = api
        self._marked = tracker.refused
        self._reporter = reporter
        self._metrics = metrics
        self._may_write = may_write

    async def run(self) -> None:
        tried: dict[str, float] = {}  # by pod UID
        while True:
            tried = {uid: moment for uid, moment in tried.items() if time.monotonic() < moment + _RETRY_SECONDS}
            for uid in self._marked.keys() - tried.keys():
                if uid in self._marked and self._may_write():
                    tried[uid] = time.monotonic()
                    await self._evict(*self._marked[uid])
            await asyncio.sleep(_LOOK_SECONDS)

    async def _evict(self, pod: writes.PodVersion, refused: native.Refused) -> None:
        key, message = f"{pod.namespace}/{pod.name}", f"{refused.reason}: {refused.message}"
        try:
            await writes.evict(self._api, pod, dry_run=False)
        except ApiError as error:
            self._metrics.evictions_refused.inc(error.is_definite)
            log.warning("eviction stopped", extra={"pod": key, "error": str(error)})
        else:
            log.info("evicted", extra={"pod": key, "action": AGENT_REFUSED, "reason": message})
            self._metrics.evicted(key, AGENT_REFUSED, message)
            self._reporter.warn(pod, "AgentRefused", f"Evicted, since the node will not start it. {message}")

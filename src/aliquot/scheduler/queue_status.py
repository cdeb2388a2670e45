"""Writes each of Aliquot's Queues' figures to its status, and keeps there the usage for fairness over time."""

import asyncio
import logging
import time
from collections.abc import Callable

from aliquot.kube.api import Api, ApiError
from aliquot.manifests import kinds
from aliquot.manifests.queues import write_status
from aliquot.model.cards import MILLION
from aliquot.model.queues import NOTHING, Amounts, QueueFigures
from aliquot.scheduler.tracker import Tracker

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_SAMPLES_PER_HALF_LIFE = 100
_LONGEST_SAMPLE_SECONDS = 300.0


class QueueStatus:
    def __init__(self, api: Api, tracker: Tracker, half_life: float | None, may_write: Callable[[], bool]) -> None:
        """With no `half_life`, usage is neither kept nor heeded."""
        self._api = api
        self._tracker = tracker
        self._half_life = half_life
        self._may_write = may_write
        self._written: dict[str, object] = {}  # by the Queue's UID
        self._usage: dict[str, tuple[float, ...]] = {}  # millionths of the cluster, by name
        self._averaged_at = self._sampled_at = time.time()
        self._sample: dict[str, Amounts] = {}
        if half_life is not None:
            self._average([])
            self._take_sample()

    async def run(self) -> None:
        engine, seen = self._tracker.engine, None
        figures: list[QueueFigures] = []
        while True:
            if seen != engine.version:
                figures, seen = engine.queue_figures(), engine.version
            if self._half_life is not None:
                self._average(figures)
                period = min(self._half_life / _SAMPLES_PER_HALF_LIFE, _LONGEST_SAMPLE_SECONDS)
                if time.time() >= self._sampled_at + period or self._usage.keys() - self._sample.keys():
                    self._take_sample()
            await self._write(figures)
            await asyncio.sleep(_LOOK_SECONDS)

    def _average(self, figures: list[QueueFigures]) -> None:
        """Each queue's part of the cluster, with the past counting half as much every half-life."""
        assert self._half_life is not None
        now, supply, stored = time.time(), self._tracker.engine.ledger.supply, self._tracker.state.stored_usage
        kept = 0.5 ** (max(now - self._averaged_at, 0) / self._half_life)
        past = {name: tuple(map(float, usage)) for name, usage in stored.items()} | self._usage
        self._averaged_at, self._usage = now, {} if figures else past
        for queue in figures:
            held = (
                amount * MILLION / total if total else 0 for amount, total in zip(queue.allocated, supply, strict=True)
            )
            before = past.get(queue.queue.name, NOTHING)
            self._usage[queue.queue.name] = tuple(
                kept * old + (1 - kept) * new for old, new in zip(before, held, strict=True)
            )

    def _take_sample(self) -> None:
        self._sampled_at = time.time()
        self._sample = {name: tuple(map(round, usage)) for name, usage in self._usage.items()}
        self._tracker.engine.set_usage(self._sample)
        self._tracker.changed.set()

    async def _write(self, figures: list[QueueFigures]) -> None:
        uids = self._tracker.state.own_queues
        self._written = {uid: self._written[uid] for uid in uids.values() if uid in self._written}
        for queue in figures:
            name = queue.queue.name
            status = write_status(queue, self._sample.get(name))
            if name not in uids or self._written.get(uid := uids[name]) == status or not self._may_write():
                continue
            try:
                path = f"{kinds.QUEUE.path(kinds.QUEUE.versions[0])}/{name}/status"
                await self._api.request("PATCH", path, {"status": status})
                self._written[uid] = status
            except ApiError as error:
                log.warning("queue status not written", extra={"queue": name, "error": str(error)})

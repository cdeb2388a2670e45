"""Tells pods why they wait, and records events. These writes give way to Bindings, and their rate is limited."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aliquot.cluster.wording import describe, describe_placement
from aliquot.kube import writes
from aliquot.kube.api import Api, ApiError
from aliquot.manifests.objects import Condition
from aliquot.model.pods import Placement
from aliquot.model.refusals import Reason, Refusal
from aliquot.scheduler.metrics import Metrics
from aliquot.scheduler.tracker import Tracker, Unbound

log = logging.getLogger(__name__)

_WRITES_PER_SECOND = 100
_LONGEST_GIVE_WAY = 0.5
_LOOK_SECONDS = 0.1
_REVIEW_SECONDS = 2.0
_REVIEW_SHARE = 0.05  # of the time, at most
_MOST_EVENTS = 20_000
_MOST_MESSAGE = 2000
_BIND_FAILED = "BindFailed"


class _Event(NamedTuple):
    pod: writes.PodVersion
    reason: str
    message: str


class Reporter:
    def __init__(self, api: Api, tracker: Tracker, metrics: Metrics, may_write: Callable[[], bool]) -> None:
        self._api = api
        self._tracker = tracker
        self._metrics = metrics
        self._may_write = may_write
        self._conditions: dict[str, Condition] = {}  # to be written, by pod UID
        self._events: deque[_Event] = deque(maxlen=_MOST_EVENTS)
        self._reasons: dict[str, str] = {}  # by pod UID
        self._work = asyncio.Event()
        self._no_binds = asyncio.Event()
        self._no_binds.set()

    def give_way(self, binding: bool) -> None:
        if binding:
            self._no_binds.clear()
        else:
            self._no_binds.set()

    def bound(self, pod: writes.PodVersion, placement: Placement) -> None:
        self._events.append(_Event(pod, "Scheduled", describe_placement(placement)))
        self._work.set()

    def bind_failed(self, entry: Unbound, error: ApiError) -> None:
        self._reasons[entry.ref.uid] = _BIND_FAILED
        if error.is_definite:
            self._say(entry, "SchedulerError", _BIND_FAILED, str(error), exact=False)
        elif entry.failures.bit_count() == 1:  # ever more rarely; the pod itself must stay as it is
            self._events.append(_Event(entry.ref, "FailedScheduling", f"{_BIND_FAILED}: {error}"))
            self._work.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._look())
            tasks.create_task(self._write())

    async def _look(self) -> None:
        """Explain changed pods soon, and review all the others now and then if the cluster has changed."""
        tracker, columns = self._tracker, self._tracker.engine.ledger.columns
        reviewed, next_review = columns.clock, 0.0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            fresh = {uid for uid in tracker.unexplained if not tracker.engine.is_due(uid)}
            tracker.unexplained -= fresh
            await self._explain(fresh)
            if columns.clock != reviewed and time.monotonic() >= next_review:
                reviewed, started = columns.clock, time.monotonic()
                await self._explain(list(tracker.engine.waiting))
                next_review = time.monotonic() + max(_REVIEW_SECONDS, (time.monotonic() - started) / _REVIEW_SHARE)

    def count_pending(self) -> None:
        unbound = self._tracker.unbound
        counts = Counter(self._reasons.get(uid, "NotTried") for uid, entry in unbound.items() if entry.held is None)
        self._metrics.pending.clear()
        for reason, count in counts.items():
            self._metrics.pending.labels(reason).set(count)

    async def _explain(self, uids: Iterable[str]) -> None:
        unbound = self._tracker.unbound
        if len(self._reasons) > 2 * len(unbound):
            self._reasons = {uid: reason for uid, reason in self._reasons.items() if uid in unbound}
        for pods, refusal in self._tracker.engine.refusals(uids):
            for pod in pods:
                if (entry := unbound.get(pod.uid)) is not None and entry.pod == pod:
                    self._reasons[pod.uid] = refusal.reason.value
                    self._refused(entry, refusal)
            await asyncio.sleep(0)

    def _refused(self, entry: Unbound, refusal: Refusal) -> None:
        if refusal.reason in (Reason.GATED, Reason.TERMINATING):
            return  # the API server marks the one, and the other is leaving
        # Unschedulable makes an autoscaler add a node, which cannot help a pod that is itself at fault.
        own_fault = entry.pod.blocked is not None
        reason = refusal.reason.value if own_fault else "Unschedulable"
        self._say(entry, reason, refusal.reason.value, describe(entry.pod, refusal), exact=own_fault)

    def _say(self, entry: Unbound, reason: str, code: str, text: str, *, exact: bool) -> None:
        """The message begins with the code, so a restarted scheduler can tell that the reason is the same."""
        message = f"{code}: {text}"[:_MOST_MESSAGE]
        said = entry.condition or Condition()
        if said.reason == reason and said.message.startswith(message if exact else f"{code}: "):
            self._conditions.pop(entry.ref.uid, None)
        else:
            self._conditions[entry.ref.uid] = Condition("PodScheduled", "False", reason, message)
            self._work.set()

    async def _write(self) -> None:
        while True:
            if not (self._conditions or self._events):
                self._work.clear()
                await self._work.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GIVE_WAY):
                    await self._no_binds.wait()
            started = time.monotonic()
            try:
                wrote = await self._write_one()
            except ApiError as error:
                wrote = True
                if error.status not in (404, 409):  # the pod changed, and will be looked at again
                    log.warning("status write failed", extra={"error": str(error)})
                    await asyncio.sleep(_LONGEST_GIVE_WAY)
            await asyncio.sleep(started + wrote / _WRITES_PER_SECOND - time.monotonic())

    async def _write_one(self) -> bool:
        if not self._may_write():
            return True
        if self._conditions:
            uid = next(iter(self._conditions))
            return await self._write_condition(uid, self._conditions.pop(uid))
        if self._events:
            pod, reason, message = self._events.popleft()
            await writes.record_event(self._api, pod, reason, message, warning=reason != "Scheduled")
        return True

    async def _write_condition(self, uid: str, condition: Condition) -> bool:
        entry = self._tracker.unbound.get(uid)
        if entry is None or entry.held is not None:
            return False
        first = entry.condition is None or entry.condition.status != "False"
        try:
            await writes.mark_unscheduled(self._api, entry.ref, condition.reason, condition.message, first=first)
        except ApiError:
            if uid in self._tracker.unbound:
                self._tracker.unexplained.add(uid)
            raise
        entry.condition = condition
        log.info("waiting", extra={"pod": entry.pod.key, "reason": condition.message})
        # Ahead of the events of pods that were bound, which matter less.
        self._events.appendleft(_Event(entry.ref, "FailedScheduling", condition.message))
        return True

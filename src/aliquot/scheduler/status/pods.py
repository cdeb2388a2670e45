"""Writes pods' PodScheduled conditions and events, at a limited rate and at a lower priority than Bindings."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from aliquot.cluster.demand.pools import is_stated
from aliquot.cluster.messages.ceilings import describe_unapplied_ceiling
from aliquot.cluster.messages.decisions import describe_placement
from aliquot.cluster.messages.unschedulable import IDLE_NOTE, describe_or_report
from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.manifests.api.corev1 import Condition
from aliquot.manifests.readers.placeholders import NODE_REQUESTED, UNSCHEDULABLE
from aliquot.model.errors import PodError, Stage
from aliquot.model.pods import Placement, Pod
from aliquot.model.unschedulable import FilterFailure, GangShortfall, Reason
from aliquot.scheduler.cache.assume_cache import PendingPod
from aliquot.scheduler.context import Context

log = logging.getLogger(__name__)

_WRITES_PER_SECOND = 100
_LONGEST_GIVE_WAY = 0.5
_SCAN_SHARE = 0.01  # of the time, at most: each scan goes through every pod that has not had its turn
_REVIEW_SECONDS = 2.0
_REVIEW_SHARE = 0.05  # of the time, at most
_STRETCH_SECONDS = 0.002
_PODS_PER_BATCH = 2000  # which the engine sorts into groups without a pause
_RETRY_SECONDS = 10.0
_MOST_EVENTS = 20_000
_MOST_MESSAGE = 2000
_BIND_FAILED = "BindFailed"


class _Event(NamedTuple):
    pod: writes.PodVersion
    reason: str
    message: str


class _Status(NamedTuple):
    """What a PodScheduled condition is to say."""

    reason: str
    code: str
    text: str = ""
    names_idle_pods: bool = False

    @property
    def message(self) -> str:
        """`PendingPod.reported` reads this form back from the pod."""
        return f"{self.code}: {self.text}"[:_MOST_MESSAGE]


class PodStatusWriter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.cache
        self._conditions: dict[str, _Status] = {}  # to be written, by pod UID
        self._reviewed_version: int | None = None
        self._backing_off: set[str] = set()  # pods whose condition could not be written
        self._warning_events: deque[_Event] = deque(maxlen=_MOST_EVENTS)
        self._normal_events: deque[_Event] = deque(maxlen=_MOST_EVENTS)  # written when nothing else is to be
        self._reasons: dict[str, str] = {}  # by pod UID
        self._has_writes = asyncio.Event()
        self._no_binds = asyncio.Event()
        self._no_binds.set()

    def give_way(self, binding: bool) -> None:
        """Hold writes back, briefly, while Bindings are outstanding."""
        if binding:
            self._no_binds.clear()
        else:
            self._no_binds.set()

    def bound(self, pod: writes.PodVersion, placement: Placement) -> None:
        try:
            self.notify(pod, "Scheduled", describe_placement(placement))
            if text := describe_unapplied_ceiling(self._cache.engine.view, placement):
                self.warn(pod, "CeilingNotApplied", text)
        except Exception as error:
            self._cache.state.errors.append(PodError.of(placement.pod, Stage.EXPLAINING, error))

    def evicted(self, pod: Pod, action: str, message: str) -> None:
        log.info("evicted", extra={"pod": pod.key, "action": action, "reason": message})
        self._context.metrics.evicted(pod, action, message)
        self.warn(writes.PodVersion(pod.namespace, pod.name, pod.uid), action.title().replace("-", ""), message)

    def notify(self, pod: writes.PodVersion, reason: str, message: str) -> None:
        self._normal_events.append(_Event(pod, reason, message))
        self._has_writes.set()

    def warn(self, pod: writes.PodVersion, reason: str, message: str) -> None:
        self._warning_events.append(_Event(pod, reason, message))
        self._has_writes.set()

    def count_pending(self) -> None:
        waiting = (uid for uid, pending in self._cache.pending_pods.items() if pending.assumed is None)
        counts = Counter(self._reasons.get(uid, "NotTried") for uid in waiting)
        self._context.metrics.pending.clear()
        for reason, count in counts.items():
            self._context.metrics.pending.labels(reason).set(count)

    async def explain_changed(self) -> None:
        """Work out the conditions of the pods that have changed and have had their turn."""
        cache, started = self._cache, time.thread_time()
        tried = {uid for uid in cache.unexplained if not cache.engine.view.is_active(uid)}
        seconds = time.thread_time() - started
        cache.unexplained -= tried
        await self._explain(tried)
        await asyncio.sleep(seconds / _SCAN_SHARE)

    async def review_all(self) -> None:
        """Work out the condition of every waiting pod again, if the cluster has changed, and then pause."""
        view, started = self._cache.engine.view, time.monotonic()
        if self._reviewed_version != view.version:
            self._reviewed_version = view.version
            await self._explain(view.waiting)
            await asyncio.sleep(max(_REVIEW_SECONDS, (time.monotonic() - started) / _REVIEW_SHARE))

    async def _end_backoff(self, uid: str) -> None:
        self._backing_off.discard(uid)
        self._cache.unexplained.add(uid)
        self._cache.changed.set()

    async def _explain(self, uids: Iterable[str]) -> None:
        left, since = iter(uids), time.monotonic()
        while batch := list(islice(left, _PODS_PER_BATCH)):
            since = await self._explain_batch(batch, since)

    async def _explain_batch(self, uids: list[str], since: float) -> float:
        """`since` is the start of the present stretch of work, and so is the result."""
        pending_pods, engine = self._cache.pending_pods, self._cache.engine
        if len(self._reasons) > 2 * len(pending_pods):
            self._reasons = {uid: reason for uid, reason in self._reasons.items() if uid in pending_pods}
        tried = []
        for pending in (pending for uid in uids if (pending := pending_pods.get(uid)) and pending.assumed is None):
            pod = engine.view.pods.get(pending.ref.uid)
            if pending.failure and (pod is None or pod.node is not None):
                self._set_condition(pending, _Status("SchedulerError", _BIND_FAILED, pending.failure))
            else:
                tried.append(pending.ref.uid)
        since = await pause_after_stretch(since)
        for why in engine.view.explain(tried):
            code = why.status.reason
            # The API server marks a gated pod itself, and a terminating one is leaving.
            is_marked_anyway = code in (Reason.GATED, Reason.TERMINATING)
            cause = why.status.cause if isinstance(why.status, GangShortfall) else why.status
            names_idle_pods = isinstance(cause, FilterFailure) and bool(cause.idle)
            for pod in (pod for pod in why.pods if pod.uid in pending_pods):
                status = _Status(self._condition_reason(pod, code), code.value, names_idle_pods=names_idle_pods)
                pending, self._reasons[pod.uid] = pending_pods[pod.uid], status.code
                if is_marked_anyway or (not pending.pod.blocked and _has_condition(pending, status)):
                    self._conditions.pop(pod.uid, None)
                else:
                    text = describe_or_report(why.subject_for(pod), why.status, self._cache.state.errors)
                    self._set_condition(pending, status._replace(text=text))
                since = await pause_after_stretch(since)
        return await pause_after_stretch(since)

    def _condition_reason(self, pod: Pod, code: Reason) -> str:
        """Unschedulable makes an autoscaler add a node, which helps only a pod that waits for capacity."""
        demand = self._cache.demand
        if pod.uid in demand.requested:
            return NODE_REQUESTED
        is_spoken_for = demand.is_on and is_stated(pod) and pod.uid not in demand.unstated
        return UNSCHEDULABLE if code.is_about_capacity and not is_spoken_for else code.value

    def _set_condition(self, pending: PendingPod, status: _Status) -> None:
        uid = pending.ref.uid
        self._reasons[uid] = status.code
        if _has_condition(pending, status):
            self._conditions.pop(uid, None)
        elif uid not in self._backing_off:
            self._conditions[uid] = status
            self._has_writes.set()

    async def run(self) -> None:
        while True:
            if not (self._conditions or self._warning_events or self._normal_events):
                self._has_writes.clear()
                await self._has_writes.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GIVE_WAY):
                    await self._no_binds.wait()
            started = time.monotonic()
            try:
                wrote = await self._write_one()
            except ApiError as error:
                wrote = True
                if not error.is_outdated:  # the pod changed, and will be looked at again
                    log.warning("status write failed", extra={"error": str(error)})
                if not error.is_definite or error.status == 429:
                    await asyncio.sleep(_LONGEST_GIVE_WAY)
            await asyncio.sleep(started + wrote / _WRITES_PER_SECOND - time.monotonic())

    async def _write_one(self) -> bool:
        if not self._context.may_write():
            return True
        if self._conditions and not self._warning_events:
            uid = next(iter(self._conditions))
            return await self._write_condition(uid, self._conditions.pop(uid))
        if events := self._warning_events or self._normal_events:
            pod, reason, message = events.popleft()
            await writes.record_event(self._context.api, pod, reason, message, warning=events is self._warning_events)
        return True

    async def _write_condition(self, uid: str, status: _Status) -> bool:
        pending = self._cache.pending_pods.get(uid)
        if pending is None or pending.assumed is not None or _has_condition(pending, status):
            return False
        condition = Condition("PodScheduled", "False", status.reason, status.message)
        first = pending.condition is None or pending.condition.status != "False"
        change = writes.mark_unscheduled(
            self._context.api, pending.ref, condition.reason, condition.message, first=first
        )
        try:
            await pending.write(change)
        except ApiError as error:
            self._backing_off.add(uid)
            self._context.queue.add(self._end_backoff, uid, delay=0 if error.status == 409 else _RETRY_SECONDS)
            raise
        pending.condition = condition
        log.info("waiting", extra={"pod": pending.pod.key, "reason": condition.message})
        self.warn(pending.ref, "FailedScheduling", condition.message)
        return True


async def pause_after_stretch(since: float) -> float:
    """Sleep if this stretch of work has been long. Returns the start of the current stretch.

    A new pod needs several turns of the event loop to be bound, so yielding for one would not do.
    """
    if time.monotonic() < since + _STRETCH_SECONDS:
        return since
    await asyncio.sleep(_STRETCH_SECONDS)
    return time.monotonic()


def _has_condition(pending: PendingPod, status: _Status) -> bool:
    """Whether the pod's condition has this code already, and names idle pods if this does.

    For a pod that is itself at fault, the text must match too.
    """
    current = pending.condition
    if current is None or current.reason != status.reason:
        return False
    if pending.pod.blocked:
        return current.message.startswith(status.message)
    is_cut_short = len(current.message) >= _MOST_MESSAGE
    has_same_note = is_cut_short or (IDLE_NOTE in current.message) == status.names_idle_pods
    return pending.reported[0] == status.code and has_same_note

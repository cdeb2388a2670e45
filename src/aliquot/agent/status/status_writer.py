"""Writes the node's cards, events, and why a pod was not started, to the API server.

Each write is queued and retried until it succeeds, so an API server that is down delays no container.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial

from msgspec import Raw

from aliquot.agent.grant_check import Cause, NotStarted
from aliquot.agent.memory.lender import Stop
from aliquot.agent.pods import NodePod
from aliquot.agent.status.enforcement import Violation
from aliquot.kube.api import Api, ApiError
from aliquot.kube.writes import PodVersion, record_event, record_node_event
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import native, resize_annotations
from aliquot.model.cards import Card

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class StatusWriter:
    def __init__(self, api: Api, node: str, key: str = native.CARDS) -> None:
        """`key` is the node's annotation that has the cards."""
        self.refusals: Counter[Cause] = Counter(dict.fromkeys(Cause, 0))
        self.stops: Counter[tuple[str, str, str]] = Counter()  # of borrowers, by pod UID, container and card
        self.published = asyncio.Event()  # the node has shown our cards at least once
        self._api = api
        self._node = node
        self._key = key
        self._cards = ""
        self._cards_seen: str | None = None
        self._faults: Mapping[str, str] = {}
        self._reported_causes: dict[str, set[Cause]] = {}  # by pod UID
        self._reported_violations: set[Violation] = set()
        self._reported_waits: dict[str, str] = {}  # the revision of a resize, by pod UID
        self._pending: dict[tuple[str | None, str], Callable[[], Awaitable[object]]] = {}  # by pod UID and subject
        self._wake = asyncio.Event()

    @property
    def node_accepts_pods(self) -> bool:
        """What the node's annotation says now, and so what the scheduler sees."""
        try:
            return native.read_agent_status(self._cards_seen or "").accepting
        except Malformed:
            return False

    def publish(self, cards: Sequence[Card], status: native.AgentStatus) -> None:
        self.publish_text(native.write_cards(cards, status))

    def publish_text(self, text: str) -> None:
        if text != self._cards:
            self._cards = text
            self._write_cards()

    def node_changed(self, raw: Raw) -> None:
        """Note the node's annotation, and restore it if it was edited or the node was created again."""
        self._cards_seen = decode(raw, corev1.Object).metadata.annotations.get(self._key)
        if self._cards_seen == self._cards:
            self.published.set()
        elif self._cards:
            self._write_cards()

    def report_refusal(self, pod: NodePod, refusal: NotStarted) -> None:
        """Record an event once for each cause, and annotate a pod that the scheduler should evict."""
        cause = refusal.cause
        self.refusals[cause] += 1
        if cause not in self._reported_causes.setdefault(pod.uid, set()):
            self._reported_causes[pod.uid].add(cause)
            log.warning("not started", extra={"pod": pod.key, "reason": cause, "error": str(refusal)})
            self._warn(pod, "GpuRefused", f"{cause}: {refusal}")
        if cause.needs_another_place and not pod.is_marked_refused:
            self._annotate(pod, native.REFUSED, native.write_refused(native.Refused(cause, str(refusal)), pod.uid))

    def clear_refusal(self, pod: NodePod) -> None:
        if pod.is_marked_refused or any(cause.needs_another_place for cause in self._reported_causes.pop(pod.uid, ())):
            self._annotate(pod, native.REFUSED, None)

    def mark_idle(self, pod: NodePod, since: str | None) -> None:
        log.info("idle" if since else "not idle", extra={"pod": pod.key})
        self._annotate(pod, native.IDLE_SINCE, since)

    def report_faults(
        self,
        faults: Mapping[str, str],
        pods_on: Callable[[str], Sequence[NodePod]],
        *,
        began: str = "is out of service",
        ended: str = "is back in service",
    ) -> None:
        """Record an event on the node for each fault that began or ended, and one on the card's pods as it begins.

        `faults` has the present cause for each card's UUID.
        """
        for uuid, cause in faults.items():
            if cause != self._faults.get(uuid):
                message = f"{uuid} {began}: {cause}"
                self._record_on_node("GpuFault", message, warning=True)
                for pod in pods_on(uuid):
                    self._warn(pod, "GpuFault", message)
        for uuid in self._faults.keys() - faults.keys():
            self._record_on_node("GpuRecovered", f"{uuid} {ended}", warning=False)
        self._faults = faults

    def report_violation(self, pod: NodePod, violation: Violation, message: str) -> None:
        """Record an event, once in the pod's life for each violation."""
        if violation not in self._reported_violations:
            self._reported_violations.add(violation)
            log.warning("limit not enforced", extra={"pod": pod.key, "reason": violation.reason, "error": message})
            self._warn(pod, "GpuLimitNotEnforced", f"{violation.reason}: {message}")

    def report_resize(self, pod: NodePod, report: resize_annotations.Report) -> None:
        """Annotate the pod for the scheduler, and record one event if its resize has to wait."""
        self._annotate(pod, native.RESIZE_REPORT, resize_annotations.write(report))
        if report.state is resize_annotations.State.WAITING and self._reported_waits.get(pod.uid) != report.revision:
            self._reported_waits[pod.uid] = report.revision
            write = partial(record_event, self._api, _pod_ref(pod), "GpuResizeWaiting", report.message, warning=False)
            self._enqueue((pod.uid, report.message), write)

    def report_stop(self, pod: NodePod, stop: Stop) -> None:
        self.stops[pod.uid, stop.container, stop.uuid] += 1
        log.warning("borrower stopped", extra={"pod": pod.key, "error": stop.message})
        self._warn(pod, "GpuBorrowerStopped", stop.message, explains_an_end=True)

    def report_denial(self, pod: NodePod, reason: str, message: str) -> None:
        log.warning("memory denied", extra={"pod": pod.key, "reason": reason, "error": message})
        self._warn(pod, reason, message, explains_an_end=True)

    def keep_only(self, uids: Collection[str]) -> None:
        self.stops = Counter({key: times for key, times in self.stops.items() if key[0] in uids})
        self._reported_violations = {violation for violation in self._reported_violations if violation.pod_uid in uids}
        self._reported_causes = {uid: causes for uid, causes in self._reported_causes.items() if uid in uids}
        self._reported_waits = {uid: revision for uid, revision in self._reported_waits.items() if uid in uids}
        self._pending = {key: write for key, write in self._pending.items() if key[0] is None or key[0] in uids}

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            for key, write in list(self._pending.items()):
                try:
                    await write()
                except ApiError as error:
                    if error.status not in (404, 409, 422):  # else the object has gone, or has been replaced
                        log.warning("cannot write", extra={"error": str(error)})
                        continue
                if self._pending.get(key) is write:
                    del self._pending[key]
            if self._pending and not self._wake.is_set():
                await asyncio.sleep(_RETRY_SECONDS)
                self._wake.set()

    def _write_cards(self) -> None:
        if self._cards == self._cards_seen:
            self.published.set()
        patch = {"metadata": {"annotations": {self._key: self._cards}}}
        self._enqueue((None, self._key), partial(self._api.request, "PATCH", f"/api/v1/nodes/{self._node}", patch))

    def _record_on_node(self, reason: str, message: str, *, warning: bool) -> None:
        write = partial(record_node_event, self._api, self._node, reason, message, warning=warning)
        self._enqueue((None, message), write)

    def _warn(self, pod: NodePod, reason: str, message: str, *, explains_an_end: bool = False) -> None:
        """An event is dropped if its pod finishes before it is written, unless it may say why the pod did."""
        write = partial(record_event, self._api, _pod_ref(pod), reason, message, warning=True)
        self._enqueue((None, f"{pod.uid} {message}") if explains_an_end else (pod.uid, message), write)

    def _annotate(self, pod: NodePod, key: str, text: str | None) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {key: text}}}
        self._enqueue((pod.uid, key), partial(self._api.request, "PATCH", _pod_ref(pod).path, patch))

    def _enqueue(self, key: tuple[str | None, str], write: Callable[[], Awaitable[object]]) -> None:
        self._pending[key] = write
        self._wake.set()


def _pod_ref(pod: NodePod) -> PodVersion:
    return PodVersion(pod.namespace, pod.name, pod.uid)

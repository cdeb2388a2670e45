"""What the agent writes to the API server: the node's cards, and why a pod was not started.

Each is kept as a wish, and written until it holds, so an API server that is down delays no container.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from msgspec import Raw

from aliquot.agent.last_check import Cause, NotStarted
from aliquot.agent.pods import NodePod
from aliquot.kube.api import Api, ApiError
from aliquot.kube.writes import PodVersion, record_event
from aliquot.manifests import native, objects
from aliquot.manifests.lenient import decode
from aliquot.model.cards import Card

log = logging.getLogger(__name__)

EVENT_REASON = "GpuRefused"
_RETRY_SECONDS = 2


class Notices:
    def __init__(self, api: Api, node: str) -> None:
        self.refusals: Counter[Cause] = Counter(dict.fromkeys(Cause, 0))
        self.published = asyncio.Event()  # the node has shown our cards at least once
        self._api = api
        self._node = node
        self._cards = ""
        self._cards_seen: str | None = None
        self._told: dict[str, set[Cause]] = {}  # by pod UID
        self._wishes: dict[tuple[str | None, str], Callable[[], Awaitable[object]]] = {}  # by pod UID and subject
        self._wake = asyncio.Event()

    def publish(self, cards: Sequence[Card]) -> None:
        text = native.write_cards(cards)
        if text != self._cards:
            self._cards = text
            self._write_cards()

    def node_changed(self, raw: Raw) -> None:
        """Puts the annotation back if it is edited, or the node is made anew."""
        self._cards_seen = decode(raw, objects.Object).metadata.annotations.get(native.CARDS)
        if self._cards_seen == self._cards:
            self.published.set()
        elif self._cards:
            self._write_cards()

    def refused(self, pod: NodePod, refusal: NotStarted) -> None:
        cause = refusal.cause
        self.refusals[cause] += 1
        if cause not in self._told.setdefault(pod.uid, set()):
            self._told[pod.uid].add(cause)
            log.warning("not started", extra={"pod": pod.key, "reason": cause, "error": str(refusal)})
            message = f"{cause}: {refusal}"
            self._wish(
                (pod.uid, cause), partial(record_event, self._api, _name(pod), EVENT_REASON, message, warning=True)
            )
        if cause.needs_another_place and not pod.marked:
            self._mark(pod, native.write_refused(native.Refused(cause, str(refusal)), pod.uid))

    def accepted(self, pod: NodePod) -> None:
        if pod.marked or any(cause.needs_another_place for cause in self._told.pop(pod.uid, ())):
            self._mark(pod, None)

    def keep_only(self, uids: Collection[str]) -> None:
        self._told = {uid: causes for uid, causes in self._told.items() if uid in uids}
        self._wishes = {key: write for key, write in self._wishes.items() if key[0] is None or key[0] in uids}

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            for key, write in list(self._wishes.items()):
                try:
                    await write()
                except ApiError as error:
                    if error.status not in (404, 409, 422):  # else the object has gone, or has been replaced
                        log.warning("cannot write", extra={"error": str(error)})
                        continue
                if self._wishes.get(key) is write:
                    del self._wishes[key]
            if self._wishes and not self._wake.is_set():
                await asyncio.sleep(_RETRY_SECONDS)
                self._wake.set()

    def _write_cards(self) -> None:
        if self._cards == self._cards_seen:
            self.published.set()
        patch = {"metadata": {"annotations": {native.CARDS: self._cards}}}
        self._wish((None, native.CARDS), partial(self._api.request, "PATCH", f"/api/v1/nodes/{self._node}", patch))

    def _mark(self, pod: NodePod, text: str | None) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {native.REFUSED: text}}}
        self._wish((pod.uid, native.REFUSED), partial(self._api.request, "PATCH", _name(pod).path, patch))

    def _wish(self, key: tuple[str | None, str], write: Callable[[], Awaitable[object]]) -> None:
        self._wishes[key] = write
        self._wake.set()


def _name(pod: NodePod) -> PodVersion:
    return PodVersion(pod.namespace, pod.name, pod.uid)

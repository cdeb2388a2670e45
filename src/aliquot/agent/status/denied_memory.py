"""Tells a pod, by an event, that one of its containers did not get the GPU memory that it asked for.

The counts are the shim's, over the pod's life. A container can write them, so its events are paced.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.containers.usage_file import Denials, read_denials
from aliquot.agent.grant_check import can_borrow
from aliquot.agent.pods import NodePod
from aliquot.model.cards import CardUse

REFUSED, NOT_RETURNED = "GpuMemoryRefused", "GpuMemoryNotReturned"
REPEAT_SECONDS = 600  # well within the hour for which an event is kept


class _Told(NamedTuple):
    times: int
    at: float


class DeniedMemory:
    """`report` is called with the pod, and the reason and the message of each event."""

    def __init__(self, store: Store, report: Callable[[NodePod, str, str], None]) -> None:
        self._store = store
        self._report = report
        self._told: dict[tuple[str, str, str | None, str], _Told] = {}  # by pod UID, container, card and cause

    def check(self, pod: NodePod, grant: AdmittedGrant, now: float) -> None:
        """Report the counts that have risen. Call this also as a pod finishes, before its files are removed."""
        for container in {use.container for use in grant.card_uses if use.container}:
            uses = grant.of(container)
            counts = read_denials(self._store.files(pod.uid, container).usage, len(uses)) or ()
            for use, denials in zip(uses, counts, strict=False):
                for cause, times, reason, why in _causes(use, denials) if any(denials) else ():
                    told = self._told.get(key := (pod.uid, container, use.uuid, cause))
                    if times and (not told or (times != told.times and now - told.at >= REPEAT_SECONDS)):
                        self._told[key] = _Told(times, now)
                        count = "once" if times == 1 else f"{times} times"
                        opening = f"container {container} has been denied memory on {use.uuid} {count} so far"
                        self._report(pod, reason, f"{opening}: {why}")

    def keep_only(self, uids: Collection[str]) -> None:
        self._told = {key: told for key, told in self._told.items() if key[0] in uids}


def _causes(use: CardUse, denials: Denials) -> Iterator[tuple[str, int, str, str]]:
    """Each cause's name and count, with the reason and the words for its event."""
    grant = f"its grant of {use.share.memory_mib} MiB"
    limit = f"it could borrow beyond {grant}, up to its ceiling of {use.ceiling_mib} MiB" if can_borrow(use) else grant
    yield "shim", denials.by_shim, REFUSED, f"it asked for more than {limit}"
    yield "driver", denials.by_driver, REFUSED, f"the request was inside {grant}, but the driver had no memory for it"
    late = f"the request was inside {grant}, but memory that had been lent was not taken back in time"
    yield "timeout", denials.by_timeout, NOT_RETURNED, late

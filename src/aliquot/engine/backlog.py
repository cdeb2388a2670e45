"""The pods that wait: those due a try, in order, and those set aside until something could help them."""

import heapq
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from aliquot.model.pods import Pod, natural

Cause = TypeVar("Cause", bound=Hashable)
_Turn = tuple[int, float, tuple[str, str], str]


def turn(pod: Pod) -> _Turn:
    """Higher priority first, then older, then by name."""
    return -pod.priority, pod.created, natural(pod.key), pod.uid


class Backlog(Generic[Cause]):
    """Pods set aside for the same cause are woken together, after one test."""

    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self._due: dict[str, _Turn] = {}
        self._heap: list[_Turn] = []  # may also hold turns that are no longer due
        self._parked: dict[Cause, set[str]] = {}
        self._causes: dict[str, Cause] = {}

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def is_due(self, uid: str) -> bool:
        return uid in self._due

    def is_parked_for(self, cause: Cause) -> bool:
        return cause in self._parked

    def add(self, pod: Pod) -> None:
        self.pods[pod.uid] = pod
        if pod.blocked is None:
            self._make_due(pod.uid)

    def remove(self, uid: str) -> Pod:
        self._due.pop(uid, None)
        if uid in self._causes:
            cause = self._causes.pop(uid)
            self._parked[cause].remove(uid)
            if not self._parked[cause]:
                del self._parked[cause]
        return self.pods.pop(uid)

    def next_due(self) -> Pod:
        """The caller must then remove or park it."""
        while True:
            entry = heapq.heappop(self._heap)
            uid = entry[-1]
            if self._due.get(uid) == entry:
                del self._due[uid]
                return self.pods[uid]

    def park(self, uid: str, cause: Cause) -> None:
        self._parked.setdefault(cause, set()).add(uid)
        self._causes[uid] = cause

    def wake(self, lifted: Callable[[Cause], bool]) -> None:
        for cause in [cause for cause in self._parked if lifted(cause)]:
            for uid in self._parked.pop(cause):
                del self._causes[uid]
                self._make_due(uid)

    def _make_due(self, uid: str) -> None:
        self._due[uid] = entry = turn(self.pods[uid])
        heapq.heappush(self._heap, entry)

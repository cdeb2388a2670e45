"""Pods that are still terminating past their deadline. Nobody waits for such a pod, and it holds only its capacity."""

import heapq
import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.reserve.blockers import blockers
from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod, PodState

_MARGIN_SECONDS = 60.0  # after the deadline, since a kubelet kills at it and needs time to clean up
_PASS_OVER_SECONDS = 3600.0  # after the deadline


class StuckPods:
    """Tells when each terminating pod becomes STUCK, which follows from its deletion deadline and the time alone."""

    def __init__(self, session: Session, wake_at: Callable[[float], None]) -> None:
        self._session = session
        self._wake_at = wake_at
        self._heap: list[tuple[float, str]] = []  # may hold pods that have left

    @property
    def next_due(self) -> float | None:
        """When the next pod becomes stuck, unless it leaves first."""
        terminating, heap = self._session.in_state[PodState.TERMINATING], self._heap
        while heap and not ((pod := terminating.get(heap[0][1])) and _stuck_from(pod) == heap[0][0]):
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def observe(self, pod: Pod) -> Pod:
        """Return a terminating pod as STUCK if it is so by now, or else note when it will be."""
        if pod.leaves_by is None:
            return pod
        if (due := _stuck_from(pod)) > self._session.time:
            heapq.heappush(self._heap, (due, pod.uid))
            return pod
        self._session.replicas.pod_hung(pod, self._session.time)
        if pod.leaves_by + _PASS_OVER_SECONDS > self._session.time:
            self._wake_at(pod.leaves_by + _PASS_OVER_SECONDS)
        return structs.replace(pod, state=PodState.STUCK, will_be_recreated=False)

    def pop_due(self) -> Iterator[Pod]:
        """Yield the terminating pods that are stuck by now, for the caller to set again."""
        while (due := self.next_due) is not None and due <= self._session.time:
            yield self._session.pods[heapq.heappop(self._heap)[1]]


def waits_for_overdue_pod(session: Session, nominee: Pod) -> bool:
    """Whether a pod in the nominee's way is past its deadline, and so may be about to become stuck."""

    def is_overdue(pod: Pod) -> bool:
        return pod.leaves_by is not None and pod.leaves_by < session.time

    return any(map(is_overdue, session.node_of(nominee).pods.values())) and any(
        map(is_overdue, blockers(session, nominee))
    )


def nodes_for_victims(session: Session, allowed: Mask | None, *, preempts: bool) -> Iterator[Mask | None]:
    """Yield the allowed nodes on which to look for victims, and then any that are a last resort.

    A node with a stuck pod is passed over, since the next victim there may not end either.
    """
    by_row: dict[int, list[Pod]] = {}
    for pod in session.in_state[PodState.STUCK].values():
        if pod.node and session.ledger.node(pod.node):
            by_row.setdefault(session.row_of(pod.node), []).append(pod)
    if not by_row:
        yield allowed
        return
    everywhere = np.ones(session.ledger.now.height, np.bool_) if allowed is None else allowed
    clear, last_resort = everywhere.copy(), np.zeros_like(everywhere)
    for row, pods in by_row.items():
        clear[row] = False
        last_resort[row] = everywhere[row] and _is_last_resort(pods, session.time, preempts=preempts)
    yield clear
    if last_resort.any():
        yield last_resort


def _is_last_resort(stuck: list[Pod], now: float, *, preempts: bool) -> bool:
    """Whether a node with these stuck pods gets one more try, so that they cannot shield its other pods for ever.

    A pod that hangs an hour or more after the first shows that such a try has failed, and ends them.
    """
    if preempts and len(stuck) == 1 and stuck[0].evicted_at is None:
        return True  # no eviction has failed there
    deadlines = [pod.leaves_by or 0.0 for pod in stuck]
    return max(deadlines) < min(deadlines) + _PASS_OVER_SECONDS and max(deadlines) + _PASS_OVER_SECONDS <= now


def _stuck_from(pod: Pod) -> float:
    return math.inf if pod.leaves_by is None else pod.leaves_by + _MARGIN_SECONDS

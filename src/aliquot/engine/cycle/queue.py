"""The scheduling queue: which job is tried next."""

import heapq
from collections.abc import Container, Hashable, Iterable, Iterator
from itertools import count

from aliquot.engine.cycle.queue_order import QueuedJob, QueueOrder, SortKey
from aliquot.engine.quota.quotas import Quotas

_Heap = list[tuple[SortKey, int, QueuedJob]]  # which may hold entries that were removed


class _EquivalenceClass:
    __slots__ = ("heap", "is_woken", "size")

    def __init__(self) -> None:
        self.heap: _Heap = []
        self.size = 0
        self.is_woken = False  # it is active only through `activate_all`


class SchedulingQueue:
    """Orders the jobs that have pods to place. A job is active, unschedulable, or dirty: its entry is out of date.

    Jobs with the same equivalence key form a class. When the first of a class is unschedulable, so is the whole class
    until something changes, and a thousand hopeless pods cost one try.
    """

    def __init__(self, quotas: Quotas) -> None:
        self._order = QueueOrder(quotas)
        self._entries: dict[str, QueuedJob] = {}
        self._dirty: set[str] = set()
        self._classes: dict[Hashable, _EquivalenceClass] = {}
        self._unschedulable: set[Hashable] = set()
        self._refused: set[Hashable] = set()  # the classes that are or once were unschedulable
        self._active: dict[str | None, _Heap] = {}  # by queue, the first job of each class
        self._new_heads: set[str | None] = set()  # the queues whose first active job may have changed
        self._serial = count()

    @property
    def has_active(self) -> bool:
        return len(self._classes) > len(self._unschedulable)

    @property
    def has_unschedulable(self) -> bool:
        return bool(self._unschedulable)

    @property
    def has_refused(self) -> bool:
        """Whether any job has been refused, be it active again or not."""
        return bool(self._refused)

    @property
    def has_dirty(self) -> bool:
        return bool(self._dirty)

    def is_active(self, job: str) -> bool:
        """Whether the job will be tried. A dirty one counts as active."""
        entry = self._entries.get(job)
        return job in self._dirty or (entry is not None and entry.equivalence_key not in self._unschedulable)

    def entry(self, job: str) -> QueuedJob | None:
        return self._entries.get(job)

    def is_woken(self, job: str) -> bool:
        """Whether the job is active only because all jobs were activated."""
        return self._classes[self._entries[job].equivalence_key].is_woken

    def is_new(self, entry: QueuedJob) -> bool:
        """Whether neither the job nor its like has been refused."""
        return entry.equivalence_key not in self._refused

    def entries(self) -> Iterable[QueuedJob]:
        return self._entries.values()

    def first_of_each_class(self) -> Iterator[str]:
        return (members.heap[0][-1].job for members in self._classes.values())

    def in_order(self, queue: str | None) -> list[str]:
        """The keys of the queue's jobs, first to last."""
        entries = (entry for entry in self._entries.values() if entry.queue == queue)
        return [entry.job for entry in sorted(entries, key=lambda entry: (not entry.urgent, entry.sort_key))]

    def mark_dirty(self, job: str) -> None:
        self._dirty.add(job)

    def pop_dirty(self) -> Iterator[str]:
        while self._dirty:
            yield self._dirty.pop()
        self._dirty.clear()  # or it keeps the size that it once had, and every `pop` scans that

    def add(self, entry: QueuedJob) -> None:
        """Add the job, or replace its entry."""
        if entry.job in self._entries:
            self.remove(entry.job)
        self._entries[entry.job] = entry
        if (members := self._classes.get(entry.equivalence_key)) is None:
            members = self._classes[entry.equivalence_key] = _EquivalenceClass()
        members.size += 1
        heapq.heappush(members.heap, (entry.sort_key, next(self._serial), entry))
        if members.heap[0][-1] is entry:
            self._push_first(members)

    def remove(self, job: str) -> None:
        if (entry := self._entries.pop(job, None)) is None:
            return
        self._new_heads.add(entry.line)
        members = self._classes[entry.equivalence_key]
        members.size -= 1
        if not members.size:
            del self._classes[entry.equivalence_key]
            self._refused.discard(entry.equivalence_key)
            self._unschedulable.discard(entry.equivalence_key)
        elif members.heap[0][-1] is entry:
            while not self._is_current(members.heap[0][-1]):
                heapq.heappop(members.heap)
            self._push_first(members)
        elif len(members.heap) > 2 * members.size:
            members.heap = sorted(item for item in members.heap if self._is_current(item[-1]))

    def mark_unschedulable(self, job: str) -> None:
        if entry := self._entries.get(job):
            self._unschedulable.add(entry.equivalence_key)
            self._refused.add(entry.equivalence_key)
            self._new_heads.add(entry.line)

    def activate_all(self) -> None:
        while self._unschedulable:
            members = self._classes[self._unschedulable.pop()]
            members.is_woken = True
            self._push_first(members)

    def activate(self, jobs: Container[str]) -> None:
        """Activate each class whose first job is one of these."""
        self.activate_classes([key for key in self._refused if self._classes[key].heap[0][-1].job in jobs])

    def activate_classes(self, equivalence_keys: Iterable[Hashable]) -> None:
        for key in equivalence_keys:
            if (members := self._classes.get(key)) is not None:
                members.is_woken = False
                if key in self._unschedulable:
                    self._unschedulable.remove(key)
                    self._push_first(members)

    def choose_next(self) -> str:
        """Return the key of the job to try. It stays active until it is removed, added again or marked."""
        for queue in self._new_heads:
            self._order.set_head(queue, self._skip_to_head(queue) if queue in self._active else None)
        self._new_heads.clear()
        return self._order.first().job

    def _is_current(self, entry: QueuedJob) -> bool:
        return self._entries.get(entry.job) is entry

    def _push_first(self, members: _EquivalenceClass) -> None:
        entry = members.heap[0][-1]
        if entry.equivalence_key not in self._unschedulable:
            heapq.heappush(self._active.setdefault(line := entry.line, []), members.heap[0])
            self._new_heads.add(line)

    def _skip_to_head(self, queue: str | None) -> QueuedJob | None:
        """Drop outdated entries from the top of the queue's heap, and return its first active job."""
        heap = self._active[queue]
        while heap:
            entry = heap[0][-1]
            if self._is_current(entry) and entry.equivalence_key not in self._unschedulable:
                return entry
            heapq.heappop(heap)
        del self._active[queue]
        return None

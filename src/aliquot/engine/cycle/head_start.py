"""Lets a new scheduler reserve for the jobs that have waited long, before younger ones take the free capacity."""

import heapq
from collections.abc import Callable

from aliquot.engine.cycle.queue import SchedulingQueue
from aliquot.engine.reserve.starvation import waiting_since
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session

_MAX_JOBS = 8


class HeadStart:
    """Has the oldest jobs tried out of turn, once each, if that can only end in a refusal and so in a reservation."""

    def __init__(
        self, session: Session, queue: SchedulingQueue, wait_seconds: float, is_refused: Callable[[JobInfo], bool]
    ) -> None:
        self._session = session
        self._queue = queue
        self._wait_seconds = wait_seconds  # before a job reserves
        self._is_refused = is_refused
        self._oldest: list[tuple[float, str]] | None = None  # those left, the oldest last

    def choose_next(self) -> str:
        """Return the first job in line, or one that could have reserved before that job was created."""
        jobs, queue = self._session.jobs, self._queue
        first = queue.choose_next()
        if self._oldest is None:
            keys = queue.first_of_each_class() if self._session.has_queues else ()  # one line is in order of age
            self._oldest = heapq.nsmallest(_MAX_JOBS, ((waiting_since(jobs[key]), key) for key in keys))[::-1]
        while self._oldest and self._oldest[-1][0] + self._wait_seconds <= waiting_since(jobs[first]):
            _, key = self._oldest.pop()
            if (entry := queue.entry(key)) and queue.is_new(entry) and self._is_refused(jobs[key]):
                return key
        return first

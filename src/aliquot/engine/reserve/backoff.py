"""Keeps a job from causing evictions for a while, after some that came to nothing."""

from dataclasses import dataclass

from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod

_FIRST_SECONDS = 300.0
_MAX_DOUBLINGS = 8  # about 21 hours
_PASS_ON_SECONDS = 3600.0  # after a job's last failure and its back-off, in which a replacement carries them on


@dataclass(slots=True)
class _History:
    until: float = 0.0
    failures: int = 0
    failed_at: float = 0.0
    earlier_failures: int = 0  # of the job that this one replaces. They count once this one has failed too


class EvictionBackoff:
    """The time from which each job may cause evictions again."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._jobs: dict[str, _History] = {}
        self._started: dict[str, _History] = {}  # by job; kept only in case it is evicted
        self._evicted: dict[str, _History] = {}  # by owner, for the next pod that it makes

    def until(self, job: str) -> float:
        return self._jobs[job].until if job in self._jobs else 0.0

    def failures(self, job: str) -> int:
        """How often pods were evicted for the job in vain."""
        return self._jobs[job].failures if job in self._jobs else 0

    def has_failed_again(self, job: str) -> bool:
        """Whether pods were evicted for the job in vain more than once."""
        return self.failures(job) > 1

    def postpone(self, job: str, until: float) -> None:
        history = self._jobs.setdefault(job, _History())
        history.until = max(history.until, until)

    def evicted_in_vain(self, job: str, evicted_at: float) -> None:
        """Note that the job did not get the capacity of its victims. From the second time on, it backs off.

        Evictions that were under way together count once.
        """
        history, now = self._jobs.setdefault(job, _History()), self._session.time
        if history.failures and evicted_at < history.failed_at:
            return
        history.failures, history.failed_at = (history.failures or history.earlier_failures) + 1, now
        if self.has_failed_again(job):
            self.postpone(job, now + _FIRST_SECONDS * 2 ** min(history.failures - 2, _MAX_DOUBLINGS))

    def job_started(self, job: str) -> None:
        """End the job's back-off."""
        if history := self._jobs.pop(job, None):
            self._started[job] = history

    def pod_evicted(self, pod: Pod) -> None:
        """Leave the history of the pod's job to its replacement. Otherwise jobs that run briefly never back off."""
        history = self._jobs.get(pod.job_key) or self._started.get(pod.job_key)
        if history and pod.owner and self._is_recent(history):
            self._evicted = {owner: each for owner, each in self._evicted.items() if self._is_recent(each)}
            self._evicted[pod.owner] = history

    def pod_arrived(self, pod: Pod) -> None:
        """Give a new pod the history that an evicted pod of its owner has left."""
        if (left := self._evicted.pop(pod.owner, None)) and self._is_recent(left):
            failures = left.failures or left.earlier_failures
            self._jobs.setdefault(pod.job_key, _History(left.until, 0, left.failed_at, failures))

    def forget(self, job: str) -> None:
        """Clear the record of a job that is gone."""
        self._jobs.pop(job, None)
        self._started.pop(job, None)

    def _is_recent(self, history: _History) -> bool:
        has_failed = bool(history.failures or history.earlier_failures)
        return has_failed and self._session.time < max(history.failed_at, history.until) + _PASS_ON_SECONDS

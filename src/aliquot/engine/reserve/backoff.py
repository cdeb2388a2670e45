"""Keeps a job from causing evictions for a while, after some that came to nothing."""

from dataclasses import dataclass

from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod, PodState

_FIRST_SECONDS = 300.0
_MAX_DOUBLINGS = 8  # about 21 hours
_LATE_VICTIM_SECONDS = 1800.0  # after a failure, for which stuck victims are expected to leave as earlier ones did
_PASS_ON_SECONDS = 3600.0  # after a failure, in which a replacement carries on the job's count and back-off


@dataclass(slots=True)
class _History:
    until: float = 0.0
    failures: int = 0
    failed_at: float = 0.0
    earlier_failures: int = 0  # of the job that this one replaces. They count once this one has failed too
    stuck: frozenset[str] = frozenset()  # the victims that were stuck at the last failure
    victims_are_late: bool = False  # one of those of the failure before had left by then


class EvictionBackoff:
    """The time from which each job may cause evictions again."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._jobs: dict[str, _History] = {}
        self._started: dict[str, _History] = {}  # by job; kept only in case it is evicted
        self._evicted: dict[str, tuple[str, _History]] = {}  # by owner: the UID and history of its last victim

    def until(self, job: str) -> float:
        return self._jobs[job].until if job in self._jobs else 0.0

    def failures(self, job: str) -> int:
        """How often pods were evicted for the job in vain."""
        return self._jobs[job].failures if job in self._jobs else 0

    def awaits_late_victims_until(self, job: str) -> float:
        """Until when the job's stuck victims are expected to leave, because its earlier ones did. 0 if they are not."""
        history = self._jobs.get(job)
        return history.failed_at + _LATE_VICTIM_SECONDS if history and history.victims_are_late else 0.0

    def postpone(self, job: str, until: float) -> None:
        history = self._jobs.setdefault(job, _History())
        history.until = max(history.until, until)

    def evicted_in_vain(self, job: str, evicted_at: float, victims: frozenset[str]) -> None:
        """Note that the job did not get the capacity of its victims. From the second time on, it backs off.

        Evictions that were under way together count once.
        """
        history, now = self._jobs.setdefault(job, _History()), self._session.time
        if history.failures and evicted_at < history.failed_at:
            return
        history.failures, history.failed_at = (history.failures or history.earlier_failures) + 1, now
        stuck = frozenset(uid for uid in victims if uid in self._session.in_state[PodState.STUCK])
        history.victims_are_late = bool(stuck) and any(uid not in self._session.pods for uid in history.stuck)
        history.stuck = stuck
        if history.failures > 1:
            self.postpone(job, now + _FIRST_SECONDS * 2 ** min(history.failures - 2, _MAX_DOUBLINGS))

    def job_started(self, job: str) -> None:
        """End the job's back-off."""
        if history := self._jobs.pop(job, None):
            self._started[job] = history

    def pod_evicted(self, pod: Pod) -> None:
        """Leave the history of a job that stops to its replacement. Otherwise jobs that run briefly never back off."""
        history = self._jobs.get(pod.job_key) or self._started.get(pod.job_key)
        job = self._session.jobs.get(pod.job_key)
        if history and pod.owner and self._passes_on(history) and not (job and job.has_min_placed):
            self._evicted = {owner: left for owner, left in self._evicted.items() if self._passes_on(left[1])}
            self._evicted[pod.owner] = pod.uid, history

    def pod_arrived(self, pod: Pod) -> None:
        """Give a new pod the history that an evicted pod of its owner has left, unless that eviction was refused."""
        if pod.owner not in self._evicted:
            return
        victim, left = self._evicted.pop(pod.owner)
        if self._passes_on(left) and victim not in self._session.in_state[PodState.RUNNING]:
            until, failures = min(left.until, left.failed_at + _PASS_ON_SECONDS), left.failures or left.earlier_failures
            self._jobs.setdefault(pod.job_key, _History(until, 0, left.failed_at, failures, left.stuck))

    def forget(self, job: str) -> None:
        """Clear the record of a job that is gone."""
        self._jobs.pop(job, None)
        self._started.pop(job, None)

    def _passes_on(self, history: _History) -> bool:
        return bool(history.stuck) and self._session.time < history.failed_at + _PASS_ON_SECONDS

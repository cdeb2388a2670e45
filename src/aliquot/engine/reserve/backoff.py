"""Keeps a job from causing evictions for a while, after some that came to nothing."""

from dataclasses import dataclass

from aliquot.engine.state.session import Session

_FIRST_SECONDS = 300.0
_MAX_DOUBLINGS = 8  # about 21 hours


@dataclass(slots=True)
class _History:
    until: float = 0.0
    failures: int = 0
    failed_at: float = 0.0


class EvictionBackoff:
    """The time from which each job may cause evictions again."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._jobs: dict[str, _History] = {}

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
        history.failures, history.failed_at = history.failures + 1, now
        if self.has_failed_again(job):
            self.postpone(job, now + _FIRST_SECONDS * 2 ** min(history.failures - 2, _MAX_DOUBLINGS))

    def forget(self, job: str) -> None:
        """Clear the record of a job that has started, or is gone."""
        self._jobs.pop(job, None)

"""Times the gangs that run with fewer pods than their minimum."""

from aliquot.engine.eviction.disruption import DisruptionGuard
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session


class StaleGangs:
    def __init__(self, session: Session, disruption: DisruptionGuard, *, watching: bool) -> None:
        self._session = session
        self._disruption = disruption
        self._watching = watching
        self._since: dict[str, float] = {}
        self._failed_binds: set[str] = set()  # since they were last seen whole

    def update(self, job: JobInfo) -> bool:
        """Start or stop the job's clock, and return whether it is a stale gang.

        The clock stops only once the gang is seen whole, or Bindings that keep failing would keep resetting it.
        """
        if not job.is_gang:
            return False
        if not job.is_stale:
            if job.key in self._since and self._disruption.are_confirmed(job.pods):
                self.forget(job.key)
            return False
        if job.key not in self._since:
            last_change = max(pod.started if pod.node else pod.created for pod in job.pods.values())
            self._since[job.key] = self._session.time if self._watching else job.spec.stale_since or last_change
        return True

    def bind_failed(self, job: str) -> None:
        self._failed_binds.add(job)

    def forget(self, job: str) -> None:
        self._since.pop(job, None)
        self._failed_binds.discard(job)

    def deadline(self, job: JobInfo) -> float | None:
        """When the job is to be evicted as stale, if ever."""
        grace = job.spec.grace_seconds
        # A gang whose missing pods are nominated is about to be whole.
        is_recovering = job.has_min_placed and job.key not in self._failed_binds
        return None if grace is None or is_recovering or not job.is_stale else self._since[job.key] + grace

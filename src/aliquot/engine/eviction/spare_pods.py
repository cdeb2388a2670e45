"""Spare pods: those that a job can lose and still have its minimum. They are evicted before any job's minimum."""

from collections.abc import Iterable

from aliquot.engine.state.job_info import JobInfo, rank
from aliquot.engine.state.session import Session
from aliquot.model.jobs import Disruption
from aliquot.model.pods import Pod, PodState


class SparePods:
    """Tells spare pods from the others. What it remembers of a queue holds until `clear`, and only orders victims."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._could_preempt: dict[tuple[str | None, int, bool], bool] = {}

    def clear(self) -> None:
        self._could_preempt.clear()

    def go_first(self, victims: Iterable[Pod]) -> bool:
        """Whether all these are spare together. Some may be terminating already.

        A pod whose replacement would only preempt another does not go first, since that evicts two pods for one.
        """
        session = self._session
        by_job: dict[str, list[Pod]] = {}
        for pod in victims:
            if not pod.job.key or (pod.owner and self._replacement_could_preempt(pod)):
                return False
            running = by_job.setdefault(pod.job_key, [])
            if session.pods[pod.uid].state is PodState.RUNNING:
                running.append(pod)
        return not any(session.jobs[key].fails_without(pods) for key, pods in by_job.items())

    def _replacement_could_preempt(self, pod: Pod) -> bool:
        """Whether a pod of lower priority runs in its queue. A gang's spare pod stops no other gang."""
        queue, priority, in_gang = key = pod.job.queue, pod.priority, pod.job.root.is_gang
        if key not in self._could_preempt:
            lower = (pods for level, pods in self._session.evictable.get(queue, {}).items() if level < priority)
            others = (other for pods in lower for other in pods.values())
            self._could_preempt[key] = any(not (in_gang and other.job.root.is_gang) for other in others)
        return pod.job.may_preempt and self._could_preempt[key]


def spare_pods_of(job: JobInfo) -> list[Pod]:
    """The running pods that the job would lose first, as many as leave it its minimum."""
    if sum(job.running.values()) <= job.spec.root.min_member or job.spec.root.disruption is Disruption.ALL:
        return []
    running = sorted((pod for pod in job.pods.values() if pod.state is PodState.RUNNING), key=rank, reverse=True)
    if not job.spec.root.sub_groups:
        return running[: len(running) - job.spec.root.min_member]
    spare: list[Pod] = []
    for pod in running:
        if not job.fails_without([*spare, pod]):
            spare.append(pod)
    return spare

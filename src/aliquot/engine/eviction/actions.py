"""When one job may evict others: the rules of every action, and those of moves and preemption."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator

from aliquot.engine.eviction.disruption import DisruptionGuard, VictimGroups
from aliquot.engine.eviction.progress import Progress
from aliquot.engine.quota.charges import MIB
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.decisions import EvictionReason
from aliquot.model.pods import Pod, PodState, Shape
from aliquot.model.queues import Amounts, Queue, Resource

_MAX_MOVES = 16  # for one pending pod


class EvictionRules:
    """What protects a pod from every eviction that is chosen among victims."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._tree = session.quotas.tree

    def approve(
        self, groups: VictimGroups, earlier: list[Pod], disruption: DisruptionGuard, wake_at: Callable[[float], None]
    ) -> bool:
        """Check that these may be evicted beside the `earlier` victims, which are marked as terminating.

        If a protection that ends, or a Binding in flight, is in the way, have the job tried again when that ends.
        """
        if not self._admits_all(groups):
            return False
        if self._tree.has_min_runtimes and (until := self._protected_until(groups)) is not None:
            wake_at(until)
            return False
        if not self._is_within_excess(groups):
            return False
        victims = [pod for group in groups for pod in group]
        if (until := self._kept_until(victims, disruption)) is not None:
            wake_at(until)
            return False
        if not (allowed := disruption.allows(victims, earlier)):
            disruption.await_binding(victims)
        return allowed

    def admits(self, pod: Pod) -> bool:
        """Whether the pod may be evicted, whatever the other victims."""
        return pod.evictable

    def _admits_all(self, groups: VictimGroups) -> bool:
        return all(self.admits(pod) for group in groups for pod in group)

    def _is_within_excess(self, groups: VictimGroups) -> bool:
        """Whether the victims' queues and jobs can be made to give up this much."""
        return True

    def _kept_until(self, victims: list[Pod], disruption: DisruptionGuard) -> float | None:
        """The end of a protection of pods for which others were evicted."""
        return disruption.kept_from(None, victims)

    def _min_runtime(self, victim: Pod) -> float:
        return self._tree.min_runtime(victim.job.queue)

    def _inherited(self, path: Iterable[str], setting: Callable[[Queue], float | None]) -> float:
        return next((value for name in path if (value := setting(self._tree.queues[name])) is not None), 0.0)

    def _protected_until(self, groups: VictimGroups) -> float | None:
        """The end of a minimum runtime that forbids this. Until then a job loses only pods that it can do without."""
        by_job: dict[str, list[Pod]] = {}
        for group in groups:
            if self._min_runtime(group[0]):
                by_job.setdefault(group[0].job_key, []).extend(group)
        for key, pods in by_job.items():
            job = self._session.jobs[key]
            started = job.spec.last_start or min(p.started for p in job.pods.values() if p.state is PodState.RUNNING)
            until = started + self._min_runtime(pods[0])
            if until > self._session.time and job.fails_without(pods):
                return until
        return None


class MoveRules(EvictionRules):
    """What also protects a pod from being moved, by consolidation and by compaction."""

    def admits(self, pod: Pod) -> bool:
        return super().admits(pod) and pod.movable and (not pod.claims or self._session.claims.is_freed_with(pod))

    def _admits_all(self, groups: VictimGroups) -> bool:
        # A gang's pods would have to find capacity together, and one that has a topology is not free to go anywhere.
        are_single = all(len(group) == 1 and not group[0].job.root.is_gang for group in groups)
        if not (are_single and len(groups) <= _MAX_MOVES and super()._admits_all(groups)):
            return False
        if any(self._session.replicas.may_hang(group[0], self._session.time) for group in groups):
            return False
        return self._session.replicas.can_spare([group[0] for group in groups])

    def _min_runtime(self, victim: Pod) -> float:
        reclaim = self._inherited(self._tree.path(victim.job.queue), lambda queue: queue.reclaim_min_runtime)
        return max(super()._min_runtime(victim), reclaim)


class EvictionAction(EvictionRules, ABC):
    """The rules of one kind of eviction, for one attempt by one job."""

    reason: EvictionReason
    needs_cheapest_claims = False  # the job may evict only if it takes the cheapest sub-requests of its claims
    takes_non_preemptible = False  # some victims may be of the work that must stay within a quota

    def __init__(self, session: Session, job: JobInfo, demand: Amounts) -> None:
        super().__init__(session)
        self.job = job
        self._quotas = session.quotas
        self._queue = job.spec.queue
        self._demand = demand
        self._fits_elsewhere: dict[Shape, bool] = {}

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """A value that is equal for attempts that have the same candidates."""

    @property
    def sources(self) -> tuple[Hashable, frozenset[str]] | None:
        """A kind of candidate and some queues, if the candidates are just the pods of that kind in those queues."""
        return None

    @abstractmethod
    def candidates(self) -> Iterator[dict[str, Pod]]:
        """The pods that might be evicted, in batches by UID. There are none if the action is not open to the job."""

    def clear_cache(self) -> None:
        """Forget what was learnt of free capacity, since another of the job's pods has been placed."""
        self._fits_elsewhere.clear()

    def admits(self, pod: Pod) -> bool:
        return pod.evictable and pod.job_key != self.job.key

    def is_worth_trying(self, pod: Pod) -> bool:
        """Whether the pod may be in a set of victims that is approved. The answer holds until `clear_cache`."""
        return self.admits(pod)

    def takes_as_idle(self, victim: Pod) -> bool:
        """Whether an approved victim goes because it is idle, and not for `reason`."""
        return False

    def is_fair(self, nominees: list[Pod], victims: list[Pod]) -> bool:
        """Whether the outcome is fair to the other queues, with the job placed and the victims terminating.

        A queue may not evict its way to more than its share while another's is unmet, which would reclaim it.
        """
        freed = self._session.pricing.demand(victims)[Resource.GPU] if self.reason is EvictionReason.PREEMPT else 0
        siblings = self._quotas.siblings_below_share(self._queue) if self._demand[Resource.GPU] > freed else []
        return not (siblings and Progress(self._session, nominees, victims).is_any_unmet(siblings))

    def _kept_until(self, victims: list[Pod], disruption: DisruptionGuard) -> float | None:
        return disruption.kept_from(self.job, victims)


class Consolidation(MoveRules, EvictionAction):
    """Moves pods that fit elsewhere, so that scattered free capacity comes together."""

    reason = EvictionReason.CONSOLIDATE

    @property
    def key(self) -> Hashable:
        return self.reason

    def candidates(self) -> Iterator[dict[str, Pod]]:
        if self._queue is not None and self._demand[Resource.GPU] and self._is_enough_free():
            for queue, by_priority in self._session.evictable.items():
                if queue in self._tree.paths:
                    yield from filter(None, by_priority.values())

    def admits(self, pod: Pod) -> bool:
        if not super().admits(pod):
            return False
        if pod.shape not in self._fits_elsewhere:
            self._fits_elsewhere[pod.shape] = self._session.select_soon.best(pod.shape) is not None
        return self._fits_elsewhere[pod.shape]

    def _is_enough_free(self) -> bool:
        """Whether what the job needs is free already, however scattered. Moving pods frees no GPU."""
        needed = self._session.pricing.least_price(self.job.next_pods(), lambda price: price.figures[MIB])
        return needed <= self._session.select_soon.free_mib()


class Preemption(EvictionAction):
    """Evicts jobs of lower priority in the job's own queue, and pods of negative priority that are in no queue."""

    reason = EvictionReason.PREEMPT

    def __init__(self, session: Session, job: JobInfo, demand: Amounts) -> None:
        super().__init__(session, job, demand)
        self._is_spare_step = job.spec.root.is_gang and job.has_min_placed and not job.spec.root.starts_in_order

    @property
    def key(self) -> Hashable:
        return type(self), self._queue, self.job.priority, self._is_spare_step

    def candidates(self) -> Iterator[dict[str, Pod]]:
        for queue in {self._queue, None}:
            for priority, pods in self._session.evictable.get(queue, {}).items():
                if pods and self._outranks(queue, priority):
                    yield pods

    def admits(self, pod: Pod) -> bool:
        return super().admits(pod) and self._outranks(pod.job.queue, self._session.jobs[pod.job_key].priority)

    def _outranks(self, queue: str | None, priority: int) -> bool:
        is_in_reach = queue == self._queue or (queue is None and priority < 0)
        return is_in_reach and priority < self.job.priority and self.job.spec.may_preempt

    def _is_within_excess(self, groups: VictimGroups) -> bool:
        """A gang's spare pods stop no other gang, since they would be evicted before its minimum."""
        gangs = (group for group in groups if group[0].job.root.is_gang)
        return not (self._is_spare_step and any(self._session.jobs[g[0].job_key].fails_without(g) for g in gangs))


class PlaceholderPreemption(Preemption):
    """Evicts only pods of negative priority that are in no queue. They are there to give way, so this goes first."""

    def _outranks(self, queue: str | None, priority: int) -> bool:
        return queue is None and self._queue is not None and super()._outranks(queue, priority)

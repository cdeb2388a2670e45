"""Schedules one step of one job."""

from collections.abc import Iterable
from dataclasses import dataclass

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.cycle.decisions import DecisionLog
from aliquot.engine.cycle.queue import SchedulingQueue
from aliquot.engine.cycle.searches import PausableSearches
from aliquot.engine.cycle.timers import Timers
from aliquot.engine.eviction.evaluator import EvictionEvaluator
from aliquot.engine.eviction.reclaim import Reclaim
from aliquot.engine.placement.gang import place_on_free_capacity
from aliquot.engine.placement.later_pods import min_resources_shortfall
from aliquot.engine.placement.pod import place_pod
from aliquot.engine.reserve.nominations import Nominator
from aliquot.engine.reserve.reservations import Reservations
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.pods import RUNNING, Pod, PodState
from aliquot.model.queues import Amounts, Resource
from aliquot.model.reservations import ReservationKind

_MAX_TRIAL_PODS = 16  # for which victims are sought in a trial, since that search cannot be paused


@dataclass(slots=True)
class PendingEvents:
    """What has happened that the cycle has yet to act on."""

    freed: bool = False  # some capacity, so the unschedulable jobs are worth another try
    reconcile: bool = False  # some nomination may be able to start, or may have become invalid


@dataclass(slots=True)
class JobScheduler:
    """Tries, in turn: free capacity, capacity that is being freed, other pods' nominations, and eviction."""

    _session: Session
    _nominator: Nominator
    _reservations: Reservations
    _evaluator: EvictionEvaluator
    _searches: PausableSearches
    _queue: SchedulingQueue
    _decisions: DecisionLog
    _events: PendingEvents
    _timers: Timers
    _evictions_enabled: bool

    def schedule(self, job: JobInfo) -> bool:
        """Assume or nominate the job's next pods, and return whether that was possible."""
        session = self._session
        if not job.has_pending or self._is_barred(job):
            return False
        if self._allocate(job):
            return True
        if not (yielding := self._reservations.overridable_by(job)):
            return self._make_room(job)
        scheduled = self._reservations.override(yielding, lambda: self._allocate(job) or self._make_room(job))
        self._events.freed |= any(pod.uid not in session.pods for pod in yielding)
        return scheduled

    def would_refuse(self, job: JobInfo) -> bool:
        """Whether the job is known to fit neither on free capacity nor by eviction. Nothing is changed."""
        session, pods = self._session, job.next_pods()
        try:
            with session.statement():
                if not pods or place_on_free_capacity(session, job, PodState.NOMINATED):
                    return False
                demand = session.pricing.demand(pods)
                if not (self._evictions_enabled and self._evaluator.has_candidates(job, demand)):
                    return True
                return len(pods) <= _MAX_TRIAL_PODS and self._evaluator.find_victims(job, demand) is None
        except Exception:  # it is raised again when the job is tried, which parks the pod
            return False
        finally:
            self._evaluator.clear_searches()

    def start_on(self, job: JobInfo, allowed: Mask) -> bool:
        """Assume the job's next pods if they fit on the free capacity of these nodes."""
        return not self._is_barred(job) and self._allocate(job, allowed)

    def evict_stale_gang(self, job: JobInfo, deadline: float | None) -> bool:
        """Evict a gang that is still stale at its deadline."""
        if deadline is None or self._postpone_eviction(job, deadline):
            return False
        if (evictions := self._evaluator.evict_stale_gang(job)) is None:
            return False
        self._decisions.withdraw(self._nominator.withdraw(job.key))
        self._decisions.record_preemption(job.key, [], evictions)
        self._events.freed = True
        return True

    def pods_placed(self, pods: Iterable[Pod]) -> None:
        """Activate the jobs whose affinity or topology spread waits for such a pod."""
        if self._queue.has_refused:
            for pod in pods:
                for jobs in self._session.affinity.jobs_waiting_for(pod):
                    self._queue.activate(jobs)

    def _is_barred(self, job: JobInfo) -> bool:
        """Whether the job's queue or its `minResources` keep it from starting, wherever its pods would fit."""
        spec, session = job.spec, self._session
        if spec.min_resources is not None and min_resources_shortfall(session, job):
            with self._reservations.suspended(ReservationKind.STARVATION):  # which it may hold, or override
                if min_resources_shortfall(session, job):
                    return True
        return bool(session.quotas.tree.unschedulable(spec.queue))

    def _make_room(self, job: JobInfo) -> bool:
        demand = self._session.pricing.demand(job.next_pods())
        return self._nominate(job) or (not self._is_behind_its_queue(job) and self._displace_or_evict(job, demand))

    def _is_behind_its_queue(self, job: JobInfo) -> bool:
        """Whether the job fits in what is reserved for another of its queue. Nobody is evicted for a reservation."""
        session = self._session
        reserved = next(iter(session.in_state[PodState.RESERVED].values()), None)
        if reserved is None or reserved.job.queue != job.spec.queue:
            return False
        with self._reservations.suspended(ReservationKind.STARVATION), session.statement():
            return place_on_free_capacity(session, job, PodState.NOMINATED)

    def _place_next(self, job: JobInfo, state: PodState, allowed: Mask | None = None) -> list[Pod]:
        """Place the job's next step without evicting, and return its pods."""
        session = self._session
        if len(job.pods) == 1 and not job.is_gang:  # the commonest job, which needs no statement
            if not ((pending := job.next_pods()) and place_pod(session, pending[0], allowed, state)):
                return []
            pods = list(job.pods.values())
        else:
            with session.statement() as statement:
                if not place_on_free_capacity(session, job, state, allowed):
                    return []
                statement.commit()
                pods = [pod for uid in statement.changed() if (pod := session.pods[uid]).state is state]
        self.pods_placed(pods)
        return pods

    def _allocate(self, job: JobInfo, allowed: Mask | None = None) -> bool:
        # While some of a gang is only nominated, the rest must not start ahead of it.
        if job.is_gang and sum(job.placed.values()) > sum(job.running.values()):
            return False
        pods = self._place_next(job, RUNNING, allowed)
        self._decisions.assume(pods)
        return bool(pods)

    def _nominate(self, job: JobInfo) -> bool:
        in_state = self._session.in_state
        if not (in_state[PodState.TERMINATING] or in_state[PodState.NOMINATED] or self._session.ledger.awaiting_agent):
            return False  # no more will be free soon than is free now
        if pods := self._place_next(job, PodState.NOMINATED):
            self._decisions.record_preemption(job.key, pods, [])
        return bool(pods)

    def _displace_or_evict(self, job: JobInfo, demand: Amounts) -> bool:
        """Take the capacity of nominees that the job could evict if they ran, before that of any pod that runs."""
        session = self._session
        if (held_until := session.held_until(job)) is not None:
            self._timers.wake_at(held_until, job.key)
            return False
        if not session.in_state[PodState.NOMINATED]:
            return self._evict(job, demand)
        lower = self._nominator.outranked_by(job)
        gain = demand[Resource.GPU] - self._gpu([pod for group in lower for pod in group])
        if lower and gain > 0 and session.quotas.siblings_below_share(job.spec.queue, gain):
            lower = []
        for division, wanted in session.pricing.demands(job.spec.queue, job.next_pods()):
            reclaim = Reclaim(session, job, wanted, division)
            borrowers = reclaim.reclaimable(self._nominator.without_victims(reclaim.may_take_from))
            if borrowers and self._displace(job, demand, lower + borrowers):
                return True
        return self._displace(job, demand, lower) if lower else self._evict(job, demand)

    def _displace(self, job: JobInfo, demand: Amounts, nominees: list[list[Pod]]) -> bool:
        """Schedule the job without these nominations, and then restore those that still fit."""
        with self._session.statement() as statement:
            for pod in (pod for group in nominees for pod in group):
                self._session.unplace(pod)
            self._evaluator.clear_searches()
            scheduled = self._nominate(job) or self._evict(job, demand)
            self._evaluator.clear_searches()
            if not scheduled:
                return False
            displaced = [pod for group in nominees if not self._nominator.restore(group) for pod in group]
            self._nominator.displace(displaced)
            self._decisions.record_displacement(displaced)
            self._events.reconcile = True
            self._events.freed |= bool(displaced)
            return statement.commit()

    def _evict(self, job: JobInfo, demand: Amounts) -> bool:
        if self._postpone_eviction(job, job.spec.evicts_from):
            return False
        with self._session.statement() as statement:
            if (evictions := self._searches.find_victims(job, demand)) is None:
                return False
            statement.commit()
            changed = map(self._session.pods.get, statement.changed())
        nominees = [pod for pod in changed if pod and pod.state is PodState.NOMINATED]
        leaves_surplus = self._gpu([eviction.pod for eviction in evictions]) > self._gpu(nominees)
        self._events.freed |= leaves_surplus and self._queue.has_unschedulable
        self._events.reconcile |= self._decisions.record_preemption(job.key, nominees, evictions)
        # A gang's nominees cannot start without the pods that it has just lost.
        gangs = (self._session.jobs[each.pod.job_key] for each in evictions if each.pod.job.root.is_gang)
        self._events.reconcile |= any(any(gang.placed.values()) and not gang.has_min_placed for gang in gangs)
        return True

    def _postpone_eviction(self, job: JobInfo, not_before: float) -> bool:
        """Return True if the job may cause no eviction now, and set a timer for when it may."""
        if not self._evictions_enabled:
            return True
        until = max(not_before, self._nominator.backoff.until(job.key))
        if is_early := until > self._session.time:
            self._timers.wake_at(until, job.key)
        return is_early

    def _gpu(self, pods: list[Pod]) -> int:
        return self._session.pricing.demand(pods)[Resource.GPU]

"""The scheduling cycle: pop a job, try to schedule it, and mark it unschedulable if that fails.

Freed capacity makes every unschedulable job active again, and those that it cannot help are passed over untried. A
change in queue allocations may allow a reclaim, so it does too, but only once no job is active, and in the live
scheduler at most once a second.

A cycle may be limited in steps. docs/latency.md says what goes first then.
"""

import math
from collections.abc import Callable, Container, Iterable
from functools import partial
from operator import attrgetter

from msgspec import structs

from aliquot.engine.capacity.search_limits import STEPS_PER_PLACEMENT
from aliquot.engine.cycle.compaction import Compactor
from aliquot.engine.cycle.decisions import DecisionLog
from aliquot.engine.cycle.head_start import HeadStart
from aliquot.engine.cycle.idle_stops import IdleStopper
from aliquot.engine.cycle.parking import Parking
from aliquot.engine.cycle.queue import SchedulingQueue
from aliquot.engine.cycle.queue_order import QueuedJob
from aliquot.engine.cycle.rounds import Round
from aliquot.engine.cycle.schedule_job import JobScheduler, PendingEvents
from aliquot.engine.cycle.searches import PausableSearches
from aliquot.engine.cycle.timers import EVERY_JOB, Timers
from aliquot.engine.eviction.disruption import DisruptionGuard
from aliquot.engine.eviction.evaluator import EvictionEvaluator
from aliquot.engine.eviction.reprieve import unevict
from aliquot.engine.eviction.stale_gangs import StaleGangs
from aliquot.engine.reserve.demand import Demand
from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.reserve.nominations import Nominator
from aliquot.engine.reserve.reservations import Reservations
from aliquot.engine.reserve.starvation import StarvationGuard
from aliquot.engine.reserve.stuck import StuckPods
from aliquot.engine.state.equivalence import equivalence_key
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.decisions import Decisions, EvictionPlan
from aliquot.model.pods import PENDING, Pod, PodState, Readiness, natural_sort_key
from aliquot.model.policy import EngineOptions
from aliquot.model.queues import NOTHING, IdleHold, Resource

_CREATED, _FOREIGN_NODE = attrgetter("created"), attrgetter("foreign_nominated_node")
_SHARES_RETRY_SECONDS = 1.0
_REFUSED_VICTIM_SECONDS = 15.0
_FAILED_EVICTION_BACKOFF_SECONDS = 2.0


class SchedulingCycle:
    """Runs the cycle, and passes each event on to the parts that keep state between cycles."""

    def __init__(self, session: Session, options: EngineOptions) -> None:
        self.version = 0  # changes whenever a reason for waiting might
        self._session = session
        self._timers = timers = Timers()
        self._events = events = PendingEvents()
        self.queue = queue = SchedulingQueue(session.quotas)
        self.disruption = DisruptionGuard(session)
        self.idle_fit = IdleFit(session)
        self.parking = Parking(session, self.disruption, queue, timers)
        self.stuck = StuckPods(session, timers.wake_at)
        self.reservations = Reservations(session)
        self.nominator = Nominator(session, self.reservations, timers.reconcile_at)
        self.starvation = StarvationGuard(
            session, self.reservations, self.idle_fit, self.nominator.backoff, timers.wake_at, options.reserve_after
        )
        self.demand = Demand(session, self.idle_fit)
        self.evaluator = EvictionEvaluator(session, self.disruption, self.idle_fit, timers.wake_at)
        self._stale_gangs = StaleGangs(session, self.disruption, watching=options.watching)
        self._decisions = log = DecisionLog(session, self.disruption, self.nominator, queue, timers)
        self.searches = PausableSearches(session, self.evaluator)
        self._round = Round(session, queue)
        self._new_jobs_went_first = False  # in the last cycle, so that the others go on in this one
        self._scheduler = JobScheduler(
            session,
            self.nominator,
            self.reservations,
            self.evaluator,
            self.searches,
            queue,
            log,
            events,
            timers,
            options.evictions,
        )
        self._head_start = HeadStart(session, queue, options.reserve_after, self._scheduler.would_refuse)
        self._compactor: Compactor | None = None
        if options.compact_after is not None and options.evictions:
            self._compactor = Compactor(
                session, self.disruption, self.idle_fit, self.nominator, self.reservations, log, options.compact_after
            )
        self._idle_stopper = IdleStopper(session, self.disruption, log) if options.evictions else None
        self._urgent: set[str] = set()  # jobs that go first once, having just lost the capacity kept for them
        self._shares_outdated = False  # so they are divided again before the next job is tried
        self._shares_changed = False  # since the unschedulable jobs were last tried for that reason
        self._retries_any_job = False  # that retry is also for the jobs outside queues
        self._shares_retry_seconds = _SHARES_RETRY_SECONDS if options.watching else 0.0
        self._shares_retry_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether `run` has anything to do, timers aside."""
        queue, events = self.queue, self._events
        is_retry_due = events.freed or (self._shares_changed and self._session.time >= self._shares_retry_at)
        has_work = queue.has_active or queue.has_dirty or events.reconcile or self._shares_outdated
        return has_work or self.searches.is_paused or (is_retry_due and queue.has_unschedulable)

    def is_active(self, job: JobInfo) -> bool:
        """Whether the job waits only for its turn to be tried."""
        return job is not self.searches.job and self.queue.is_active(job.key)

    @property
    def next_timer(self) -> float | None:
        retry_at = self._shares_retry_at if self._shares_changed and self.queue.has_unschedulable else None
        compact_at = self._compactor.next_check(self.version) if self._compactor else None
        stop_at = self._idle_stopper.next_check(self.version) if self._idle_stopper else None
        times = self._timers.next, self.stuck.next_due, self._session.awaited.next_expiry, retry_at, compact_at, stop_at
        return min((time for time in times if time is not None), default=None)

    def cluster_changed(self, *, freed: bool, reconcile: bool = False) -> None:
        """Note a change from outside. `freed` says that it may let an unschedulable job fit."""
        self._events.freed |= freed
        self._retry_later(any_job=True)
        self._state_changed(reconcile=freed or reconcile)

    def nodes_changed(self, names: Iterable[str | None]) -> None:
        """Note that these nodes may offer more. None is for what is on no node, such as a volume or a limit."""
        if self.queue.has_refused:
            self._round.changes.may_offer_more(names)
        self.cluster_changed(freed=True)

    def pod_leaves(self, pod: Pod) -> None:
        """Note that a pod is about to give up its place, or begin to."""
        if self.queue.has_refused:
            self._round.changes.pod_leaves(pod)
            self._round.changes.helps_any_job |= self.disruption.is_evicted(pod.uid)  # its budgets allow one more
            self._activate_all()
        self._events.reconcile = True

    def _state_changed(self, *, reconcile: bool) -> None:
        self.version += 1
        self._events.reconcile |= reconcile
        self._shares_outdated = self._session.has_queues
        self.evaluator.clear_searches()

    def _retry_later(self, *, any_job: bool) -> None:
        """Have the unschedulable jobs of queues, or all of them, tried again for a change in the shares."""
        if self._session.has_queues:
            self._shares_changed = True
            self._retries_any_job |= any_job

    def _pod_counted(self, pod: Pod) -> None:
        """Note that a pod has come, gone or been placed."""
        if self._retries_any_job:
            return
        is_ready_replica = pod.service and pod.readiness is Readiness.READY
        spares_others = pod.job.root.is_gang or (pod.job.key and self._session.quotas.tree.has_min_runtimes)
        if is_ready_replica or spares_others or pod.claims or pod.constraints or pod.placeholder:
            self._retry_later(any_job=True)  # it may decide whether other pods can be evicted
        elif self._round.changes.counts_toward_shares(pod):
            self._retry_later(any_job=False)

    def pod_observed(self, before: Pod, pod: Pod) -> None:
        """Note that the API server has shown a known pod again, changed or not."""
        if self.disruption.pod_observed(before, pod):
            self.cluster_changed(freed=True)

    def pod_changed(self, before: Pod | None, pod: Pod, *, freed: bool) -> None:
        """Act on a pod that has been set in the session."""
        self.queue.mark_dirty(pod.job_key)
        if before is not None:
            self.queue.mark_dirty(before.job_key)
        if pod.node is not None:
            self._scheduler.pods_placed([pod])
        if pod.is_foreign_nomination:
            self.reservations.add_foreign(pod)
        elif pod.state is PENDING and (before is None or before.job_key != pod.job_key):
            self.nominator.pod_arrived(pod)
        if before is None and pod.nomination is not None and pod.state is PENDING and not pod.blocked:
            try:
                self.nominator.adopt(pod)
            except Exception as error:
                self.parking.park([pod], error)
            self._timers.wake_at(pod.nomination.expires)
            self.cluster_changed(freed=freed, reconcile=True)
            return
        reconcile = pod.node is None and self.reservations.has_move_for(pod.owner)
        if freed or (before is not None and not _only_starts_or_ends(before, pod)):
            self.cluster_changed(freed=freed, reconcile=reconcile)
        else:
            self._pod_counted(pod)
            self._state_changed(reconcile=reconcile)

    def pod_removed(self, pod: Pod) -> None:
        self.disruption.pod_removed(pod)
        self.parking.forget(pod.uid)
        self.queue.mark_dirty(pod.job_key)
        self._pod_counted(pod)
        self._state_changed(reconcile=pod.job.root.is_gang)

    def bind_failed(self, pod: Pod, not_before: float) -> None:
        self.disruption.bind_failed(pod.uid)
        self._stale_gangs.bind_failed(pod.job_key)
        self.nominator.bind_failed(pod, not_before)
        self.queue.mark_dirty(pod.job_key)
        self._timers.wake_at(not_before)
        self.cluster_changed(freed=False)

    def eviction_failed(self, plan: EvictionPlan, evicted: Container[str], refused: str | None, now: float) -> None:
        pods = self._session.pods
        for eviction in plan.evictions:
            victim = pods.get(eviction.pod.uid)
            if victim is not None and self.disruption.is_evicted(victim.uid) and victim.uid not in evicted:
                self.disruption.unmark_evicted(victim)
                unevict(self._session, victim)
                self.queue.mark_dirty(victim.job_key)
        if refused is not None and refused in pods:
            self.disruption.eviction_failed(refused, now + _REFUSED_VICTIM_SECONDS)
            self._timers.wake_at(now + _REFUSED_VICTIM_SECONDS)
        self.nominator.backoff.postpone(plan.job, now + _FAILED_EVICTION_BACKOFF_SECONDS)
        self.queue.mark_dirty(plan.job)
        self.cluster_changed(freed=True)

    def withdraw(self, uids: Iterable[str], *, in_vain: bool = False) -> list[str]:
        nominees = list(filter(None, map(self._session.in_state[PodState.NOMINATED].get, uids)))
        self.nominator.forget(nominees, in_vain=in_vain)
        for pod in nominees:
            self._session.unplace(pod)
            self.queue.mark_dirty(pod.job_key)
        return [pod.uid for pod in nominees]

    def hold(self, holds: Iterable[IdleHold]) -> None:
        """Keep these workloads from evicting. Their waiting pods are then no longer equivalent to others."""
        if workloads := self._session.idle.add_holds(holds, self._session.time):
            for pod in self._session.in_state[PodState.PENDING].values():
                if pod.workload in workloads:
                    self.queue.mark_dirty(pod.job_key)
            self.cluster_changed(freed=True)

    def activate(self, job: str) -> None:
        self._urgent.add(job)
        self.queue.mark_dirty(job)

    def run(self, max_jobs: int | None, max_steps: int | None) -> Decisions:
        """Try active jobs until there is none, `max_jobs` have been tried, or about `max_steps` are done."""
        self.searches.max_steps = max_steps
        if (due := self._timers.pop_due(self._session.time)) is not None:
            self._events.reconcile = True
            self._events.freed |= EVERY_JOB in due
            for key in due - {EVERY_JOB}:
                self.queue.mark_dirty(key)
        if self._session.awaited.expire(self._session.time):
            self.cluster_changed(freed=False)
        if self._shares_outdated:
            self._shares_outdated = False
            self.demand.update(thorough=not self._shares_retry_seconds)
            self._session.update_fair_shares()
        if self._compactor and self._compactor.adopt_moves():
            self._events.reconcile = True
        limits = math.inf if max_jobs is None else max_jobs, self._session.steps.total + (max_steps or math.inf)
        may_go_first = self._round.steps_in_vain >= (max_steps or math.inf) and not self._new_jobs_went_first
        self._new_jobs_went_first = may_go_first and self._start_new_jobs(*limits)
        if not self._new_jobs_went_first:
            self._try_in_order(*limits)
        self._reprieve()
        if not (self.queue.has_active or self.searches.is_paused):
            self._end_round()
            if self._idle_stopper and self._idle_stopper.check(self.version):
                self.cluster_changed(freed=True)
            if self._compactor and self._compactor.check(self.version):
                self.cluster_changed(freed=True)
        if max_steps is not None and self.queue.has_refused:
            self._round.changes.note_reservations()
        decisions = self._decisions.commit()
        self.starvation.end_cycle()
        self.nominator.evictions_decided(decisions.eviction_plans)
        self._events.reconcile |= bool(decisions.eviction_plans)  # some nominee may have nothing to wait for
        if decisions.placements or decisions.eviction_plans or decisions.withdrawn:
            self.version += 1
        return decisions

    def follow(self) -> None:
        """Update all that explanations rest on, as `run` does, but try no job."""
        self._timers.pop_due(self._session.time)
        self._session.awaited.expire(self._session.time)
        self.nominator.adopt_all()
        self.demand.update(thorough=True)
        self._session.update_fair_shares()
        for key in self.queue.pop_dirty():
            if key not in self._session.jobs:
                self.nominator.job_removed(key)

    def _try_in_order(self, max_jobs: float, last_step: float) -> None:
        steps, searches, tries = self._session.steps, self.searches, 0
        while tries < max_jobs and steps.total < last_step and self._refresh_queue():
            tries, before, is_scheduled = tries + 1, steps.total, False
            if searches.is_paused:
                searches.resume()
            else:
                steps.count(STEPS_PER_PLACEMENT)
                is_scheduled = self._or_park(self._head_start.choose_next(), self._schedule_one)
            if not is_scheduled:
                self._round.steps_in_vain += steps.total - before

    def _start_new_jobs(self, max_jobs: float, last_step: float) -> bool:
        """Start the jobs that were never refused and fit without any freed capacity. Returns whether any was tried."""
        steps, tries, started = self._session.steps, 0, 0
        while started < max_jobs and steps.total < last_step and self._refresh_queue():
            if (entry := self._round.pop_new_job()) is None:
                break
            tries += 1
            steps.count(STEPS_PER_PLACEMENT)
            if self._or_park(entry.job, self._start_new_job):
                started += 1
            else:
                self._round.pass_over(entry)
        return tries > 0

    def _start_new_job(self, job: JobInfo) -> bool:
        allowed = self._round.changes.nodes_unchanged_for(job, self.searches.nodes_in_use)
        if allowed is None or job is self.searches.job or job.key == self.starvation.holder:
            return False
        pods = job.next_pods()
        if is_started := self.parking.attempt(job, partial(self._scheduler.start_on, allowed=allowed)):
            self._job_scheduled(job, pods)
        return is_started

    def _or_park(self, key: str, schedule: Callable[[JobInfo], bool]) -> bool:
        try:
            return schedule(self._session.jobs[key])
        except Exception as error:
            self.parking.park_job(key, error)
            self.cluster_changed(freed=False)
            return False

    def _end_round(self) -> None:
        put_off, self._round = self._round.put_off, Round(self._session, self.queue)
        self.searches.end_round()
        self.queue.activate_classes(put_off)

    def _refresh_queue(self) -> bool:
        """Act on the pending events, and return whether any job is active or paused."""
        queue, holder = self.queue, self.starvation.holder
        if self._events.reconcile:
            self._reconcile_nominations()
        for key in queue.pop_dirty():
            try:
                self._enqueue(key)
            except Exception as error:
                self.parking.park_job(key, error)
        if holder != self.starvation.holder:  # it waits no more, and nominees are first to its capacity
            return self._refresh_queue()
        if self._events.freed:
            self._events.freed = False
            self._round.changes.helps_any_job = True
            self._activate_all()
        if queue.has_active or self.searches.is_paused:
            return True
        if self._reprieve():
            return self._refresh_queue()
        self._end_round()
        if self._shares_changed and self._session.time >= self._shares_retry_at:
            self._round.changes.shifts_shares, self._round.changes.helps_any_job = True, self._retries_any_job
            self._shares_changed = self._retries_any_job = False
            self._shares_retry_at = self._session.time + self._shares_retry_seconds
            self.demand.update(thorough=True)
            self._session.update_fair_shares()
            self._activate_all()
        return queue.has_active

    def _reprieve(self) -> bool:
        if not self._decisions.may_reprieve:
            return False
        with self.starvation.suspended():  # nobody is evicted for the sake of a reservation
            reprieved = self._decisions.reprieve()
        self._events.freed |= reprieved
        self._events.reconcile |= reprieved  # a nominee may have moved to capacity that is free already
        return reprieved

    def _activate_all(self) -> None:
        self._round.wakes += 1
        self.evaluator.clear_searches()
        self.queue.activate_all()

    def _reconcile_nominations(self) -> None:
        self._events.reconcile = False
        result = self.nominator.reconcile()
        self._decisions.start(result.started)
        for nomination in result.served:
            for uid in nomination.uids:
                self.disruption.beneficiary_started(uid, nomination.yields_to)
        self._scheduler.pods_placed(result.started)
        self._round.changes.helps_any_job |= bool(result.started)  # they can be evicted now
        for pods, error in result.failed:
            self.parking.park([pod.unplaced() for pod in pods], error)
        self._decisions.withdraw(result.withdrawn)
        self._urgent.update(pod.job_key for pod in result.withdrawn)
        if result.freed or result.withdrawn:  # a nominee that was checked earlier may now start there
            self._events.freed = self._events.reconcile = True

    def _enqueue(self, key: str) -> None:
        """Bring the job's entry in the queue up to date, or remove it if there is nothing to do for the job."""
        job = self._session.jobs.get(key)
        is_stale = job is not None and self._stale_gangs.update(job)
        if job is None or not (job.has_pending or is_stale):
            self.queue.remove(key)
            self._urgent.discard(key)
            if job is None:
                self._stale_gangs.forget(key)
                self.nominator.job_removed(key)
            self._stops_waiting(key)
            return
        spec, pods = job.spec, job.next_pods()
        sort_key = (
            -job.priority,
            # Jobs below their minimum go first, then those at it, then those above.
            0 if not job.has_min_placed else 1 if job.size(spec.root, job.placed) <= spec.root.min_member else 2,
            not any(map(_FOREIGN_NODE, pods)),
            spec.created if spec.created is not None else min(map(_CREATED, pods)) if pods else 0.0,
            *natural_sort_key(spec.name or pods[0].key),
            key,
        )
        is_urgent = is_stale or key in self._urgent or key == self.starvation.holder
        is_unique = spec.key or is_urgent or spec.evicts_from or self.nominator.backoff.until(key)
        equivalence = key if is_unique or self._session.held_until(job) else equivalence_key(self._session, pods[0])
        demand = self._session.pricing.demand(pods) if spec.queue else NOTHING
        by_model: tuple[tuple[str, int], ...] = ()
        if self._session.quotas.models:
            demands = self._session.pricing.model_demands(spec.queue, pods)
            by_model = tuple((division.model, amounts[Resource.GPU]) for division, amounts in demands)
        self.queue.add(entry := QueuedJob(sort_key, key, spec.queue, equivalence, demand, is_urgent, by_model))
        self._round.job_queued(entry)

    def _schedule_one(self, job: JobInfo) -> bool:
        key, holder, searches = job.key, self.starvation.holder, self.searches
        if key != holder and self.queue.is_woken(key) and not self._round.changes.could_help(job):
            self.queue.mark_unschedulable(key)
            return False
        was_urgent, pods = key in self._urgent, job.next_pods()
        self._urgent.discard(key)
        if key == holder:
            reserved = dict(self._session.in_state[PodState.RESERVED])
            self.starvation.set_aside()
        was_paused = searches.begin_try(key, may_search=self._round.may_search(key))
        is_scheduled = self.parking.attempt(job, self._scheduler.schedule)
        searches.end_try(key)
        if not (is_scheduled or searches.is_paused or searches.was_put_off):
            is_scheduled = self._scheduler.evict_stale_gang(job, self._stale_gangs.deadline(job))
        if is_scheduled:
            self._job_scheduled(job, pods)
            return True
        self.starvation.reserve(job)
        if holder is not None and holder != self.starvation.holder:
            self._reservation_ended()
            self.version += 1
            self._enqueue(holder)
        elif key == holder and reserved != self._session.in_state[PodState.RESERVED]:
            self._round.changes.helps_any_job = True
        if was_urgent and searches.is_paused:
            self._urgent.add(key)
        elif was_urgent or holder != self.starvation.holder:
            self._enqueue(key)
        self._round.job_refused(key, searches, was_paused=was_paused)
        return False

    def _job_scheduled(self, job: JobInfo, pods: list[Pod]) -> None:
        self.queue.mark_dirty(job.key)
        if self.nominator.backoff.failures(job.key):  # pods were evicted for it, though not for this place
            queue = job.spec.queue
            for pod in pods:
                self.disruption.beneficiary_started(pod.uid, lambda other: other.spec.queue == queue)
        for pod in pods:
            self._pod_counted(pod)
        if self._decisions.has_plans:
            self._round.changes.helps_any_job = True
            self._retry_later(any_job=True)
        self._stops_waiting(job.key)

    def _stops_waiting(self, job: str) -> None:
        if job == self.starvation.holder:
            self._reservation_ended()
        self.starvation.forget(job)

    def _reservation_ended(self) -> None:
        """Offer the capacity that was reserved to the nominees that were kept from it, and then to waiting jobs."""
        self._events.freed = self._events.reconcile = True


def _only_starts_or_ends(before: Pod, pod: Pod) -> bool:
    """Whether nothing is new but that the pod's Binding has landed, or that it has begun to terminate."""
    if before.state is PodState.RUNNING and pod.state is PodState.TERMINATING:
        return True
    return before.node is not None and structs.replace(before, started=pod.started, grants=pod.grants) == pod

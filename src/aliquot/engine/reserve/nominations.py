"""Keeps capacity for nominated pods until those in their way have left, and for the replacements of moved pods."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec import structs

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.placement.gang import place_members
from aliquot.engine.placement.pod import nomination_is_valid, nominations_are_valid, place_pod
from aliquot.engine.reserve.backoff import EvictionBackoff
from aliquot.engine.reserve.blockers import blockers, still_taken
from aliquot.engine.reserve.reservations import Reservation, Reservations
from aliquot.engine.state.awaited import REPLACEMENT_SECONDS
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.decisions import EvictionPlan
from aliquot.model.pods import Move, Pod, PodState, Shape, moved_uid, unmoved_uid
from aliquot.model.reservations import ReservationKind as Kind

NOMINATION_SECONDS = 300.0
_LONG_GRACE_SECONDS = 60.0  # a nominee that may have to wait for longer starts wherever it fits first
_SEARCH_AGAIN_SECONDS = 60.0  # between two searches for a whole nomination, which are costly for a large gang
_MAX_DISPLACEMENTS = 3  # of one job, so that a ring of jobs cannot pass one place around for ever
_NOMINATING = Kind.BIND_RETRY, Kind.NOMINATION  # the kinds that real pods hold, in the order in which they start


@dataclass(slots=True)
class Reconciliation:
    """What came of checking the reservations."""

    started: list[Pod] = field(default_factory=list)
    served: list[Reservation] = field(default_factory=list)  # those of `started` for which pods were evicted
    withdrawn: list[Pod] = field(default_factory=list)
    failed: list[tuple[list[Pod], Exception]] = field(default_factory=list)  # withdrawn because of an exception
    freed: bool = False  # capacity was given up, other than by `withdrawn`


class Nominator:
    """Makes the reservations of nominated and moved pods, and starts their pods when the capacity is free."""

    def __init__(self, session: Session, reservations: Reservations, reconcile_at: Callable[[float], None]) -> None:
        self.backoff = EvictionBackoff(session)
        self._session = session
        self._reservations = reservations
        self._reconcile_at = reconcile_at
        self._reserved_nodes: set[str | None] = set()  # of the starvation reservation, which `reconcile` suspends
        self._displacements: Counter[str] = Counter()  # by job
        self._evicting_cycles = 0
        self._arrived: dict[str, int] = {}  # by job: `_evicting_cycles` when it came
        self._victims: dict[str, float] = {}  # by owner and by job, when it last had a victim; oldest first
        self._unchecked_moves: dict[str, float] = {}  # adopted since the last `reconcile`: when each was made, by UID

    def nominate(self, job: str, uids: list[str], expires: float, *, anywhere: bool = False) -> Reservation:
        nomination = Reservation(Kind.NOMINATION, job, uids, expires, _anyone, anywhere=anywhere)
        nomination.search_at = _next_search(self._session.time)
        return self._reservations.add(nomination)

    def bind_failed(self, pod: Pod, not_before: float) -> None:
        """Nominate an assumed pod to its own node, to be bound again from `not_before`."""
        self._session.set_pod(structs.replace(pod, state=PodState.NOMINATED))
        (retry,) = self._reservations.of_owner(pod.job_key, Kind.BIND_RETRY) or [
            self._reservations.add(
                Reservation(Kind.BIND_RETRY, pod.job_key, [], not_before + NOMINATION_SECONDS, _anyone)
            )
        ]
        retry.uids.append(pod.uid)
        retry.not_before = not_before

    def keep_move(self, uid: str, expires: float) -> None:
        """Keep the placeholder of a moved pod's replacement until then."""
        owner = self._session.pods[uid].owner
        if not any(uid in move.uids for move in self._reservations.of_owner(owner, Kind.MOVE)):
            self._reservations.add(Reservation(Kind.MOVE, owner, [uid], expires))

    def put_off_moves(self, moves: list[Reservation]) -> None:
        """Keep each move until its replacement is due. That goes in steps, since the moved pod may leave early."""
        now, terminating = self._session.time, self._session.in_state[PodState.TERMINATING]
        for move in moves:
            for victim in filter(None, (terminating.get(unmoved_uid(uid)) for uid in move.uids)):
                due = (victim.leaves_by or 0.0) + REPLACEMENT_SECONDS
                if now >= move.expires - REPLACEMENT_SECONDS:
                    self._put_off(move, min(due, now + NOMINATION_SECONDS))
                if due > move.expires:
                    self._reconcile_at(move.expires - REPLACEMENT_SECONDS)

    def adopt(self, pod: Pod) -> None:
        """Take up a nomination that an earlier scheduler recorded. The next `reconcile` checks it."""
        record = pod.nomination
        assert record is not None
        self._session.set_pod(pod.placed(record.node, record.grants, PodState.NOMINATED, 0.0))
        of_its_gang = self._reservations.of_owner(pod.job_key, Kind.NOMINATION) if pod.job.root.is_gang else []
        nomination = of_its_gang[-1] if of_its_gang else self.nominate(pod.job_key, [], record.expires)
        nomination.uids.append(pod.uid)
        nomination.search_at = self._session.time
        # The record does not name the victims, so it is not known which jobs are their replacements.
        nomination.evicted_at = record.expires - NOMINATION_SECONDS
        nomination.yields_to = lambda job: job.spec.queue == pod.job.queue
        for move in record.moves:
            self.adopt_move(move, pod.namespace, record.expires)
            self._unchecked_moves[moved_uid(move.uid)] = nomination.evicted_at

    def adopt_all(self) -> None:
        """Replace every nomination and move with those that the pods' records now have."""
        session = self._session
        for reservation in self._reservations.of_kinds(Kind.NOMINATION, Kind.MOVE):
            self._reservations.release(reservation)
        for pod in list(session.in_state[PodState.PENDING].values()):
            if pod.nomination and pod.nomination.expires > session.time and not pod.blocked:
                self.adopt(pod)

    def adopt_move(self, move: Move, namespace: str, expires: float, *, was_moved: bool = False) -> None:
        """Keep the place that an earlier scheduler recorded for a moved pod's replacement."""
        uid, shape = moved_uid(move.uid), Shape(move.resources)
        placeholder = Pod(uid, namespace, move.uid, shape, owner=move.owner, placeholder=True, was_moved=was_moved)
        self._session.set_pod(placeholder.placed(move.node, move.grants, PodState.MOVED, 0.0))
        self.keep_move(uid, expires)

    def pod_arrived(self, pod: Pod) -> None:
        """Note a new pending pod. If its job had none, the job is new to every nomination made so far."""
        self.backoff.pod_arrived(pod)
        if self._evicting_cycles and len(self._session.jobs[pod.job_key].pods) == 1:
            self._arrived[pod.job_key] = self._evicting_cycles

    def job_removed(self, job: str) -> None:
        self._arrived.pop(job, None)
        self._displacements.pop(job, None)
        self.backoff.forget(job)

    def evictions_decided(self, plans: list[EvictionPlan]) -> None:
        """Shield the nominations that cost evictions from the jobs that are here now, and from victims' replacements.

        Otherwise the victims would have gone for nothing, or for a job that had no right to evict them.
        """
        if not (plans := [plan for plan in plans if plan.evictions and plan.nominees]):
            return
        self._evicting_cycles = cycle = self._evicting_cycles + 1
        now, victims = self._session.time, self._victims
        evicted = {key for plan in plans for e in plan.evictions for key in (e.pod.owner, e.pod.job_key) if key}
        for key in evicted:
            victims.pop(key, None)
            victims[key] = now
        for key in list(takewhile(lambda key: victims[key] < now - 2 * NOMINATION_SECONDS, victims)):
            del victims[key]
        for eviction in (eviction for plan in plans for eviction in plan.evictions):
            self.backoff.pod_evicted(eviction.pod)

        def is_new(job: JobInfo) -> bool:
            keys = job.key, *(pod.owner for pod in job.pods.values())
            is_replacement = any(key in victims or key in evicted for key in keys)
            return self._arrived.get(job.key, 0) >= cycle and not is_replacement

        uids = {placement.pod.uid for plan in plans for placement in plan.nominees}
        by_job: dict[str, list[str]] = {}
        for plan in plans:
            by_job.setdefault(plan.job, []).extend(eviction.pod.uid for eviction in plan.evictions)
        for job, its_victims in by_job.items():
            shared = frozenset(its_victims)
            for nomination in self._reservations.of_owner(job, Kind.NOMINATION):
                if not uids.isdisjoint(nomination.uids):
                    nomination.evicted_at, nomination.yields_to, nomination.victims = now, is_new, shared

    def restore(self, pods: list[Pod]) -> bool:
        """Put displaced pods of one job back where they were nominated, if all of that capacity is still there."""
        session = self._session
        with session.statement() as statement:
            for pod in pods:
                session.set_pod(pod)
            is_whole = session.jobs[pods[0].job_key].has_min_placed
            return is_whole and all(nominations_are_valid(session, pod.node) for pod in pods) and statement.commit()

    def displace(self, pods: list[Pod]) -> None:
        """Forget the nominations of pods that lost their capacity to another job, and count that against the limit."""
        self.forget(pods, in_vain=True)
        self._displacements.update({pod.job_key for pod in pods})

    def forget(self, pods: list[Pod], *, in_vain: bool = False) -> None:
        """Take the pods out of their nominations, so that they can be nominated anew. The caller unplaces them.

        `in_vain` says that their victims, if they had any, are lost.
        """
        uids = {pod.uid for pod in pods}
        for job in {pod.job_key for pod in pods}:
            for nomination in self._reservations.of_owner(job, *_NOMINATING):
                if in_vain and nomination.evicted_at is not None and not uids.isdisjoint(nomination.uids):
                    self.backoff.evicted_in_vain(job, nomination.evicted_at, nomination.victims)
                nomination.uids = [uid for uid in nomination.uids if uid not in uids]

    def withdraw(self, job: str) -> list[Pod]:
        """Make the job's nominated pods pending again, and return them."""
        return [pod for each in self._reservations.of_owner(job, *_NOMINATING) for pod in self._withdraw(each)]

    def reconcile(self) -> Reconciliation:
        """Start the pods whose capacity is free, and end the reservations that have expired or become invalid."""
        self._reserved_nodes = {pod.node for pod in self._session.in_state[PodState.RESERVED].values()}
        # A nominee's own place comes before the reservation of a job that has waited long.
        with self._reservations.suspended(Kind.STARVATION):
            return self._reconcile_all()

    def _reconcile_all(self) -> Reconciliation:
        result, reservations = Reconciliation(), self._reservations
        for foreign in reservations.of_kinds(Kind.FOREIGN):
            if not reservations.pods(foreign):
                reservations.release(foreign)
        if moves := reservations.of_kinds(Kind.MOVE):
            self.put_off_moves(moves)
            self._reconcile_moves(moves, result)
        for nomination in reservations.of_kinds(*_NOMINATING):
            try:
                waits_on = self._reconcile_one(nomination, result)
            except Exception as error:
                result.failed.append((reservations.pods(nomination), error))
                waits_on = False
            if not waits_on:
                result.withdrawn += self._withdraw(nomination)
        # A gang's later nominations are each for one spare pod, which cannot start without the minimum.
        for key in sorted({pod.job_key for pod in result.withdrawn if pod.job.root.is_gang}):
            job = self._session.jobs[key]
            if not job.has_min_members(job.spec.root, job.running):
                result.withdrawn += self.withdraw(key)
        return result

    def move_of(self, victim: Pod) -> Move | None:
        """Where capacity is kept for the victim's replacement."""
        kept = self._session.pods.get(moved_uid(victim.uid))
        if kept is None or not kept.node:
            return None
        return Move(victim.uid, kept.owner, kept.node, kept.grants, kept.resources)

    def outranked_by(self, job: JobInfo) -> list[list[Pod]]:
        """The nominees that the job could preempt if they ran, a list for each nomination, highest priority first."""
        if not job.spec.may_preempt:
            return []
        by_priority = self._session.displaceable.get(job.spec.queue, {})
        lower = [pods for priority, pods in by_priority.items() if priority < job.priority]
        groups = (pods for nomination, pods in self._displaceable(lower) if nomination.yields_to(job))
        return [pods for pods in groups if self._session.jobs[pods[0].job_key].priority < job.priority]

    def without_victims(self, is_in_reach: Callable[[str], bool]) -> list[list[Pod]]:
        """The nominees in the queues in reach for which nobody was evicted, in the same form as `outranked_by`."""
        by_queue = self._session.displaceable
        nominees = [pods for queue in by_queue if queue and is_in_reach(queue) for pods in by_queue[queue].values()]
        return [pods for each, pods in self._displaceable(nominees) if each.anywhere and each.evicted_at is None]

    def _displaceable(self, nominees: list[dict[str, Pod]]) -> Iterator[tuple[Reservation, list[Pod]]]:
        jobs = map(self._session.jobs.__getitem__, {pod.job_key for pods in nominees for pod in pods.values()})
        for job in sorted(jobs, key=lambda job: (-job.priority, job.key)):
            if not job.is_stale and self._displacements[job.key] < _MAX_DISPLACEMENTS:
                for nomination in self._reservations.of_owner(job.key, *_NOMINATING):
                    if pods := self._reservations.pods(nomination):
                        yield nomination, pods

    def _withdraw(self, nomination: Reservation) -> list[Pod]:
        pods = self._reservations.release(nomination)
        if pods and nomination.evicted_at is not None:
            self.backoff.evicted_in_vain(nomination.owner, nomination.evicted_at, nomination.victims)
        return pods

    def _reconcile_one(self, nomination: Reservation, result: Reconciliation) -> bool:
        """Start the nomination's pods if their capacity is free. Returns True if they wait on for it."""
        session = self._session
        if not (pods := [self._choose_devices(pod) for pod in self._reservations.pods(nomination)]):
            return False
        job = session.jobs[pods[0].job_key]
        may_run = job.has_min_placed and not session.quotas.tree.unschedulable(job.spec.queue)
        if not (may_run and all(nomination_is_valid(session, pod) for pod in pods)):
            return False
        together = self._starting_with(nomination, job)
        pods += [pod for each in together[1:] for pod in self._reservations.pods(each)]
        waits_long = nomination.kind is Kind.NOMINATION and any(map(self._may_wait_long, pods))
        anywhere = nomination.anywhere or waits_long
        is_started = session.time >= nomination.not_before and self._start(job, pods, anywhere)
        if is_started or (waits_long and self._search_again(nomination, job, pods)):
            result.started += [session.pods[pod.uid] for pod in pods]
            result.served += [each for each in together if each.evicted_at is not None]
            result.freed |= anywhere
            self.backoff.job_started(job.key)
            return False
        if session.time >= nomination.expires and self._outlasts_expiry(nomination, pods):
            self._put_off(nomination, session.time + NOMINATION_SECONDS)
        return session.time < nomination.expires

    def _may_wait_long(self, nominee: Pod) -> bool:
        """Whether a pod on the nominee's node has much of its grace period left. False if compaction moved it."""
        if nominee.was_moved:
            return False
        soon = self._session.time + _LONG_GRACE_SECONDS
        return any((pod.leaves_by or 0.0) > soon for pod in self._session.node_of(nominee).pods.values())

    def _outlasts_expiry(self, nomination: Reservation, pods: list[Pod]) -> bool:
        """Whether it cost evictions, and still waits for a pod that is not stuck."""
        if nomination.anywhere or nomination.kind is not Kind.NOMINATION:
            return False
        return any(other.leaves_by is not None for pod in pods for other in blockers(self._session, pod))

    def _search_again(self, nomination: Reservation, job: JobInfo, pods: list[Pod]) -> bool:
        """Start the pods on any free capacity, if a search is due and finds it. Otherwise set a timer for the next."""
        if self._session.time >= nomination.search_at:
            nomination.search_at = _next_search(self._session.time)
            if self._start_on_free_capacity(job, pods):
                return True
        self._reconcile_at(nomination.search_at)
        return False

    def _start_on_free_capacity(self, job: JobInfo, pods: list[Pod]) -> bool:
        """Start these nominees together on any free capacity, that of their own places included."""
        session = self._session
        with session.statement() as statement:
            uids = {session.unplace(pod).uid for pod in pods}
            are_placed = place_members(session, job, uids, PodState.RUNNING, self._allowed_nodes(job))
            return are_placed and job.runs_minimums_of(pods) and statement.commit()

    def _allowed_nodes(self, job: JobInfo) -> Mask | None:
        """Where the job's nominees may start away from their own place. None means on any node."""
        reservations = self._reservations.of_kinds(Kind.STARVATION)
        if not self._reserved_nodes or all(each.yields_to(job) for each in reservations):
            return None
        return self._session.mask_without(self._reserved_nodes)

    def _put_off(self, reservation: Reservation, expires: float) -> None:
        if expires > reservation.expires:
            reservation.expires = expires
            self._reconcile_at(expires)

    def _starting_with(self, nomination: Reservation, job: JobInfo) -> list[Reservation]:
        """The nomination, and if its gang runs below its minimum, the gang's others that could start now.

        Spare pods are nominated one by one. Once the pods that ran are evicted, only several together make a minimum.
        """
        if not job.spec.root.is_gang or job.has_min_members(job.spec.root, job.running):
            return [nomination]
        session = self._session
        others = [each for each in self._reservations.of_owner(job.key, *_NOMINATING) if each is not nomination]

        def is_ready(other: Reservation) -> bool:
            pods = list(map(self._choose_devices, self._reservations.pods(other)))
            are_valid = session.time >= other.not_before and all(nomination_is_valid(session, pod) for pod in pods)
            return are_valid and self._is_free(pods)

        return [nomination, *filter(is_ready, others)] if others and is_ready(nomination) else [nomination]

    def _is_free(self, pods: list[Pod]) -> bool:
        return not any(self._session.ledger.awaits_agent(pod) or any(still_taken(self._session, pod)) for pod in pods)

    def _choose_devices(self, pod: Pod) -> Pod:
        """Choose devices again for an adopted nomination, whose record names none."""
        session = self._session
        if pod.claims and not pod.allocations:
            with session.statement() as statement:
                if place_pod(session, session.unplace(pod), session.mask_of(pod.node), PodState.NOMINATED):
                    statement.commit()
        return session.pods[pod.uid]

    def _start(self, job: JobInfo, pods: list[Pod], anywhere: bool) -> bool:
        session = self._session
        is_free = self._is_free(pods)
        if not is_free and not (anywhere and not job.spec.root.is_gang and session.select_now.best(pods[0].shape)):
            return False
        with session.statement() as statement:
            for pod in pods:  # one at a time, so that none takes the capacity of another
                pending = session.unplace(pod)
                allowed = session.mask_of(pod.node) if is_free else self._allowed_nodes(job)
                if not place_pod(session, pending, allowed, PodState.RUNNING):
                    return False
            return job.runs_minimums_of(pods) and statement.commit()

    def _reconcile_moves(self, moves: list[Reservation], result: Reconciliation) -> None:
        """Give each move's capacity to a pending pod of the same owner, youngest first, or free it once expired."""
        session = self._session
        by_owner: dict[str, list[Pod]] = {}
        for pod in session.in_state[PodState.PENDING].values():
            if pod.blocked is None and not pod.job.root.is_gang:
                by_owner.setdefault(pod.owner, []).append(pod)
        replacements: set[str] = set()
        for move in moves:
            placeholders = self._reservations.pods(move)
            if placeholders and move.expires > session.time and not self._was_served(placeholders[0], replacements):
                pending = sorted(by_owner.get(move.owner, ()), key=lambda pod: (-pod.created, pod.uid))
                if not any(self._try_hand_over(placeholders[0], pod, move.expires) for pod in pending):
                    continue
            elif placeholders:
                result.freed = True
            self._reservations.release(move)
        self._unchecked_moves.clear()

    def _was_served(self, placeholder: Pod, replacements: set[str]) -> bool:
        """Whether an earlier scheduler gave an adopted move to a pod of its owner. Each pod counts once, in the set."""
        if (made := self._unchecked_moves.get(placeholder.uid)) is None:
            return False
        since = math.floor(made)  # a pod's times are given in whole seconds
        for pod in self._session.node_of(placeholder).pods.values():
            is_new = pod.state is PodState.NOMINATED or (pod.state is PodState.RUNNING and pod.started >= since)
            if is_new and pod.owner == placeholder.owner and pod.uid not in replacements:
                replacements.add(pod.uid)
                return True
        return False

    def _try_hand_over(self, placeholder: Pod, replacement: Pod, expires: float) -> bool:
        try:
            return self._hand_over(placeholder, replacement, expires)
        except Exception:  # its job is tried next, and it is parked if it fails there too
            return False

    def _hand_over(self, placeholder: Pod, replacement: Pod, expires: float) -> bool:
        session = self._session
        if session.pods[replacement.uid].node:
            return False
        if placeholder.was_moved:  # even if it must go elsewhere
            session.set_pod(replacement := structs.replace(replacement, was_moved=True))
        with session.statement() as statement:
            session.remove_pod(placeholder.uid)
            if not place_pod(session, replacement, session.mask_of(placeholder.node), PodState.NOMINATED):
                return False
            self.nominate(replacement.job_key, [replacement.uid], expires)
            return statement.commit()


def _next_search(now: float) -> float:
    """The time of the next search. All nominations share it, since each timer has every one of them checked."""
    return (now // _SEARCH_AGAIN_SECONDS + 1) * _SEARCH_AGAIN_SECONDS


def _anyone(_: JobInfo) -> bool:
    """The rule of a nomination that cost no eviction: it yields to any job that could evict its pods if they ran."""
    return True

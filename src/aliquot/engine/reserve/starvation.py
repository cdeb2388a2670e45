"""Reserves capacity for a job that has waited long, so that a stream of smaller ones cannot starve it.

docs/waiting.md has the rules. Nothing is stored: a new scheduler makes the reservation afresh.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from aliquot.engine.placement.gang import GangPlacer
from aliquot.engine.placement.later_pods import min_resources_shortfall
from aliquot.engine.quota.limits import QuotaLimit
from aliquot.engine.quota.quotas import minus, plus, within
from aliquot.engine.reserve.backoff import EvictionBackoff
from aliquot.engine.reserve.blockers import blockers
from aliquot.engine.reserve.future_fit import FutureFit
from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.reserve.reservations import Reservation, Reservations
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod, PodState
from aliquot.model.reservations import ReservationKind as Kind

_FIRST_TERM_SECONDS = 600.0
_SHORT_WAIT_SECONDS = 1800.0  # beyond it, a term that is not earned by lapses is at most half the time waited
_PAUSE_SECONDS = 60.0  # after a lapse nobody reserves, or jobs that take turns could keep cards idle for ever
_SEARCH_AGAIN_SECONDS = 60.0  # for a job for which nothing could be reserved
_SEARCH_SECONDS_PER_POD = 0.01  # between two searches for a nearer place, so that a large gang takes few turns
_UID_SUFFIX = "/reserved"


@dataclass(slots=True)
class _Lapses:
    """The reservations of one job that gained nothing."""

    count: int = 0
    seconds: float = 0.0  # of their terms and rests
    rests_until: float = -math.inf
    outlasted_by: frozenset[str] = frozenset()  # the pods that they waited for

    @property
    def next_term(self) -> float:
        return _FIRST_TERM_SECONDS * (1 << self.count)


class _Place(NamedTuple):
    """The capacity that is reserved, and the running pods that still hold part of it."""

    placeholders: list[Pod]
    blockers: frozenset[str]
    distance: tuple[int, int]  # how many placeholders are blocked, and by how many pods. Less is nearer to running


@dataclass(slots=True)
class _Holding:
    reservation: Reservation
    place: _Place
    began: float
    distance_before: tuple[int, int] = (0, 0)  # at the start of the present term
    # As of the last search for a place: the time, the ledger's `nodes_version`, and the size of the job's next step.
    searched: float = 0.0
    nodes_version: int = 0
    pods_wanted: int = 0


class StarvationGuard:
    """Lets one job at a time hold, by placeholders, the capacity that is free and that nearest to being free."""

    def __init__(
        self,
        session: Session,
        reservations: Reservations,
        idle_fit: IdleFit,
        backoff: EvictionBackoff,
        wake_at: Callable[[float], None],
        wait_seconds: float,
    ) -> None:
        self._session = session
        self._reservations = reservations
        self._idle_fit = idle_fit
        self._backoff = backoff
        self._wake_at = wake_at
        self._wait_seconds = wait_seconds  # before a job reserves
        self.holder: str | None = None  # the key of the job that has the reservation
        self._holding: _Holding | None = None
        self._lapses: dict[str, _Lapses] = {}  # by job
        self._served: dict[str, tuple[_Holding, _Lapses]] = {}  # by job: the reservations that ended in this cycle
        self._searched_in_vain: dict[str, tuple[float, int]] = {}  # by job: when, and how many pods it had
        self._ignores_priority = False  # for the one turn that follows a job's repeated lapse
        self._paused_until = -math.inf
        self._next_due = -math.inf  # the earliest time at which a job that was refused may reserve

    def suspended(self) -> AbstractContextManager[None]:
        """Free the reserved capacity for the length of a `with` block."""
        return self._reservations.suspended(Kind.STARVATION)

    def set_aside(self) -> None:
        """Free the reserved capacity for the holder's own try, which must end in `reserve` or `forget`."""
        for uid in list(self._session.in_state[PodState.RESERVED]):
            self._session.remove_pod(uid)

    def forget(self, job: str) -> None:
        """End the reservation and the history of a job that no longer waits."""
        lapses = self._lapses.pop(job, None)
        self._searched_in_vain.pop(job, None)
        if self._holding and job == self.holder:
            self._served[job] = self._holding, lapses or _Lapses()
            self._ignores_priority = False
            self._release()

    def end_cycle(self) -> None:
        """Drop the histories of the jobs that were scheduled, now that their places can no longer be taken back."""
        self._served.clear()

    def reserve(self, job: JobInfo) -> None:
        """Make, keep or end the reservation of a job that was just found unschedulable."""
        if job.key in self._served and not any(job.placed.values()):  # its place was taken back before it started
            holding, self._lapses[job.key] = self._served.pop(job.key)
            self._rest(holding)
        if self._holding and job.key == self.holder:
            self._review(job, self._holding)
            return
        session = self._session
        if not self._is_due(job):
            return
        if not (self._goes_before_holder(job) and self._is_within_bounds(job)):
            return
        searched, size = self._searched_in_vain.get(job.key, (0.0, 0))
        if size == len(job.pods) and session.time < searched + _SEARCH_AGAIN_SECONDS:
            return
        with self.suspended():
            place = self._search(job) if self._idle_fit.fits(job) else None
        if place is None:
            self._searched_in_vain[job.key] = session.time, len(job.pods)
            return
        self._release()
        reservation = self._reservations.add(Reservation(Kind.STARVATION, job.key, []))
        self.holder, self._holding = reservation.owner, _Holding(reservation, place, session.time)
        self._note_search(job, self._holding)
        self._begin_term(self._holding)
        self._hold(job, self._holding)
        if self._awaits_late_victims(job):
            self._wake_at(self._backoff.awaits_late_victims_until(job.key))

    def _review(self, job: JobInfo, holding: _Holding) -> None:
        """Move the reservation if another place is nearer to being free, and let it lapse if a term gained nothing."""
        now = self._session.time
        if not self._is_within_bounds(job):
            self._release()
            return
        place = self._place_as_it_is(job, holding)
        if place is None or now >= holding.searched + len(place.placeholders) * _SEARCH_SECONDS_PER_POD:
            self.set_aside()
            self._note_search(job, holding)
            found = self._search(job)
            place = place if place and found and place.distance <= found.distance else found
        if place is None:
            self._release()
            return
        holding.place = place
        self._hold(job, holding)
        if now >= holding.reservation.expires and place.distance < holding.distance_before:
            self._begin_term(holding)
        elif now >= holding.reservation.expires:
            self._rest(holding)
            self._release()

    def _place_as_it_is(self, job: JobInfo, holding: _Holding) -> _Place | None:
        """Take the same capacity again, and measure it. None if the job or a node has changed, or a pod moved in."""
        before = holding.place
        members = (job.pods.get(pod.uid.removesuffix(_UID_SUFFIX)) for pod in before.placeholders)
        are_waiting = all(pod and pod.state is PodState.PENDING and not pod.blocked for pod in members)
        is_same_job = are_waiting and len(job.next_pods()) == holding.pods_wanted
        if not is_same_job or holding.nodes_version != self._session.ledger.nodes_version:
            return None
        place = self._take(before.placeholders)
        return place if place.blockers <= before.blockers else None

    def _note_search(self, job: JobInfo, holding: _Holding) -> None:
        holding.searched, holding.nodes_version = self._session.time, self._session.ledger.nodes_version
        holding.pods_wanted = len(job.next_pods())

    def _begin_term(self, holding: _Holding) -> None:
        holding.distance_before = holding.place.distance
        now, job = self._session.time, self._session.jobs[holding.reservation.owner]
        term = self._lapses_of(job.key).next_term
        # A nomination ends the job's lapses, so one that was in vain doubles the term too, within what it has waited.
        waited = now - waiting_since(job)
        longest = max(min(waited, _SHORT_WAIT_SECONDS), waited / 2)
        holding.reservation.expires = now + max(term, min(term * 2 ** self._backoff.failures(job.key), longest))
        self._wake_at(holding.reservation.expires)

    def _hold(self, job: JobInfo, holding: _Holding) -> None:
        for pod in holding.place.placeholders:
            if pod.uid not in self._session.pods:
                self._session.set_pod(pod)
        holding.reservation.uids = [pod.uid for pod in holding.place.placeholders]
        holding.reservation.yields_to = self._override_rule(job, holding.place)

    def _rest(self, holding: _Holding) -> None:
        """Count the reservation as lapsed. The job rests for one term, and its next term is twice as long."""
        now, lapses = self._session.time, self._lapses.setdefault(holding.reservation.owner, _Lapses())
        lapses.rests_until = now + lapses.next_term
        lapses.count += 1
        lapses.seconds += lapses.rests_until - holding.began
        self._ignores_priority = lapses.count > 1 and not self._ignores_priority
        lapses.outlasted_by |= holding.place.blockers
        self._paused_until = now + _PAUSE_SECONDS
        self._wake_at(self._paused_until)

    def _release(self) -> None:
        if self._holding:
            self._reservations.release(self._holding.reservation)
            self.holder = self._holding = None

    def _lapses_of(self, job: str) -> _Lapses:
        return self._lapses.get(job) or _Lapses()

    def _due_at(self, job: JobInfo) -> float:
        return max(waiting_since(job) + self._wait_seconds, self._lapses_of(job.key).rests_until)

    def _is_due(self, job: JobInfo) -> bool:
        """Whether the job has waited, or rested, long enough. If not, have it tried again by the time that it has."""
        now, due = self._session.time, max(self._due_at(job), self._paused_until)
        if now < due < math.inf and not now < self._next_due <= due:
            self._next_due = due
            self._wake_at(due)
        return due <= now

    def _goes_before_holder(self, job: JobInfo) -> bool:
        """Whether nobody has the reservation, or the job may take it over."""
        if self._holding is None or (holder := self._session.jobs.get(self._holding.reservation.owner)) is None:
            return True
        return self._place_in_line(job) < self._place_in_line(holder)

    def _place_in_line(self, job: JobInfo) -> tuple[bool, int, float]:
        """The order in which jobs get the reservation. Only so many jobs can ever go before one of the same priority.

        A job that awaits late victims counts as of the highest priority, since it would otherwise evict again.
        Some turns ignore priority, or jobs that wait for pods that never end could keep the reservation from the rest.
        """
        since = waiting_since(job) + self._lapses_of(job.key).seconds
        if self._ignores_priority:
            return False, 0, since
        return not self._awaits_late_victims(job), -job.priority, since

    def _awaits_late_victims(self, job: JobInfo) -> bool:
        return self._session.time < self._backoff.awaits_late_victims_until(job.key)

    def _has_evicted(self, job: JobInfo) -> bool:
        """Whether pods were evicted for the job in vain.

        It may then reserve beyond its share, and wait for stuck victims. Otherwise it would evict their replacements.
        """
        return self._backoff.failures(job.key) > 0

    def _is_within_bounds(self, job: JobInfo) -> bool:
        """Whether the job would be within its limits and each level's entitlement, if nothing else were charged."""
        queue, quotas, pricing = job.spec.queue, self._session.quotas, self._session.pricing
        if not (pods := job.next_pods()) or quotas.tree.unschedulable(queue) or not pricing.fits_limits(queue, pods):
            return False
        placed = job.members(job.spec.root, PodState.RUNNING, PodState.NOMINATED)
        return self._has_evicted(job) or any(
            all(within(demand, division.entitlement(name)) for name in quotas.tree.path(queue))
            for division, demand in pricing.demands(queue, pods + placed)
        )

    def _is_entitled(self, queue: str, pods: list[Pod], without: Sequence[Pod] = (), *, by_quota: bool = False) -> bool:
        """Whether the queue, with these pods and without those, is within its entitlement or quota in some division."""
        pricing = self._session.pricing
        for division, demand in pricing.demands(queue, pods):
            held = minus(plus(division.allocated(queue), demand), pricing.demand(list(without), division))
            if within(held, division.quota(queue) if by_quota else division.entitlement(queue)):
                return True
        return False

    def _is_barred_by_services(self, job: JobInfo) -> bool:
        """Whether pods that never end hold so much of a limit or of the entitlement that the job would exceed it."""
        session, quotas, pricing = self._session, self._session.quotas, self._session.pricing
        queue, pods = job.spec.queue, job.next_pods()

        def services() -> Iterator[Pod]:
            return (pod for pod in session.in_state[PodState.RUNNING].values() if pod.is_service)

        for limit in quotas.limits(queue, pods[0].namespace):
            wanted = pricing.least_price(pods, limit.of)
            is_in_the_way = wanted and limit.used(now=False) + wanted > limit.bound
            if is_in_the_way and self._charged_to(limit, services()) + wanted > limit.bound:
                return True
        if queue is None or self._has_evicted(job):
            return False
        if self._is_entitled(queue, pods):
            return False
        its_services = [pod for pod in services() if pod.job.queue == queue]
        divisions = (division for division, _ in pricing.demands(queue, pods))
        return not any(within(pricing.demand(pods + its_services, each), each.entitlement(queue)) for each in divisions)

    def _charged_to(self, limit: QuotaLimit, pods: Iterable[Pod]) -> int:
        quotas = self._session.quotas
        return sum(limit.of(quotas.charges[p.uid]) for p in pods if limit in quotas.limits(p.job.queue, p.namespace))

    def _search(self, job: JobInfo) -> _Place | None:
        """Find the place that is nearest to being free, if possible away from pods that outlasted a reservation."""
        if self._is_barred_by_services(job) or min_resources_shortfall(self._session, job):
            return None
        lapses = self._lapses_of(job.key)
        place = self._search_without(job, lapses.outlasted_by)
        if place is None and lapses.outlasted_by:
            lapses.outlasted_by = frozenset()
            return self._search_without(job, lapses.outlasted_by)
        return place

    def _search_without(self, job: JobInfo, staying: frozenset[str]) -> _Place | None:
        def ends(pod: Pod) -> bool:
            if pod.state is PodState.STUCK:
                return self._has_evicted(job) and pod.evicted_at is not None
            # A service never ends, so waiting for its capacity would only keep other capacity idle.
            return pod.state in (PodState.RUNNING, PodState.NOMINATED) and not pod.is_service and pod.uid not in staying

        session = self._session
        with session.statement() as statement:
            if not GangPlacer(session, job, FutureFit(session, ends), makes_room=True, waits=True).place_next():
                return None
            placed = [pod for uid in statement.changed() if (pod := session.pods[uid]).state is PodState.RESERVED]
        with session.statement():
            return self._take(list(map(self._placeholder, placed)))

    def _take(self, placeholders: list[Pod]) -> _Place:
        """Put the placeholders in the session, and measure what is in their way."""
        for pod in placeholders:
            self._session.set_pod(pod)
        in_the_way = [blockers(self._session, pod) for pod in placeholders]
        uids = frozenset(pod.uid for pods in in_the_way for pod in pods)
        return _Place(placeholders, uids, (sum(map(bool, in_the_way)), len(uids)))

    def _placeholder(self, pod: Pod) -> Pod:
        """A copy of the pod with its claims renamed, so that no real pod takes the reserved devices as allocated."""
        names = {key: key if self._session.claims.allocation(key) else key + _UID_SUFFIX for key in pod.claims}
        return structs.replace(
            pod,
            uid=pod.uid + _UID_SUFFIX,
            claims=tuple(names.values()),
            allocations={names[key]: allocation for key, allocation in pod.allocations.items()},
            volumes={},
            foreign_nominated_node="",
            placeholder=True,
        )

    def _override_rule(self, holder: JobInfo, place: _Place) -> Callable[[JobInfo], bool]:
        """Return the test of whether a job may take the capacity that the placeholders now hold."""
        session, quotas = self._session, self._session.quotas
        queue, priority, since = holder.spec.queue, holder.priority, waiting_since(holder)
        ending = [session.pods[uid] for uid in place.blockers]
        # The limits and the entitlement that would stop the holder even with its blockers gone.
        full_limits = [
            limit
            for limit in quotas.limits(queue, place.placeholders[0].namespace)
            if self._charged_to(limit, place.placeholders)
            and limit.used(now=False) - self._charged_to(limit, ending) > limit.bound
        ]
        its_ending = [pod for pod in ending if pod.job.queue == queue]
        # A stuck victim is in no quota or share, so its replacement could otherwise override each time, and be evicted.
        awaits_victims = self._awaits_late_victims(holder)
        is_entitled = queue is None or awaits_victims or self._is_entitled(queue, place.placeholders, its_ending)
        is_firm = awaits_victims or (is_entitled and holder.key in self._lapses)

        def yields_to(job: JobInfo) -> bool:
            other, pods = job.spec.queue, job.next_pods()
            if job.is_stale or any(each not in quotas.limits(other, p.namespace) for each in full_limits for p in pods):
                return True
            if other is None or other == queue:
                is_ahead = (-job.priority, waiting_since(job)) < (-priority, since)
                return is_ahead if other == queue else job.priority > priority or not is_entitled
            is_higher = job.priority > priority
            if is_higher and queue is None:
                return not is_firm or self._is_entitled(other, pods)
            return not is_firm and self._is_entitled(other, pods, by_quota=is_entitled and not is_higher)

        return yields_to


def waiting_since(job: JobInfo) -> float:
    return min((pod.created for pod in job.next_pods()), default=math.inf)

"""Tries the waiting jobs in turn, each as far as it can go: free room, room that is being freed, then eviction.

A job that is refused is set aside. Room being freed wakes all such jobs at once; a mere shift in who holds what, which
can give grounds for a reclaim, wakes them once nothing else is due.
"""

import heapq
from collections.abc import Iterable
from functools import partial

from aliquot.engine import visitors
from aliquot.engine.assembly import Assembly
from aliquot.engine.backlog import Backlog, Entry
from aliquot.engine.crew import Crew
from aliquot.engine.docket import Docket
from aliquot.engine.evicting import Evicting
from aliquot.engine.grounds import Reclaim
from aliquot.engine.nominations import Nominations
from aliquot.engine.protection import Protection
from aliquot.engine.reservation import Reservation
from aliquot.engine.seating import give_back, seat
from aliquot.engine.topology import Topology
from aliquot.engine.waiting import need_of
from aliquot.engine.world import World
from aliquot.model.decisions import Decisions
from aliquot.model.pods import Pod, State, natural
from aliquot.model.policy import Options
from aliquot.model.queues import NOTHING, Amounts, Resource

_STIR_SECONDS = 1.0


class Cycle:
    def __init__(self, world: World, options: Options) -> None:
        self.topology = Topology(world.ledger, world.atlas)
        self.protection = Protection(world)
        self.nominations = Nominations(world)
        self.reservation = Reservation(world, self.topology)
        self.evicting = Evicting(world, self.topology, self.protection, self.remind)
        self.backlog = Backlog(world.quotas)
        self.touched: set[str] = set()  # jobs whose place in the backlog is out of date
        self.overdue: list[Pod] = []  # terminating pods that are not worth waiting for
        self.short_since: dict[str, float] = {}  # by job
        self.failed_binds: set[str] = set()  # gangs, since they were last seen whole
        self._world = world
        self._options = options
        self.urgent: set[str] = set()  # jobs that have just lost the room kept for them
        self._resting: dict[str, float] = {}  # jobs that may cause no eviction until then
        self._alarms: list[float] = []
        self._alarm_set: set[float] = set()
        self._freed = self._stirred = self._to_review = self._to_divide = False
        self._next_stir = 0.0
        self._docket = Docket(world, self.protection, self.nominations, self.touched, self.remind)

    @property
    def busy(self) -> bool:
        stirred = self._stirred and self.backlog.has_parked and self._world.time >= self._next_stir
        woken = self._freed and self.backlog.has_parked
        return bool(self.backlog.has_due or self.touched or self._to_review or self._to_divide or woken or stirred)

    @property
    def next_alarm(self) -> float | None:
        times = self._alarms[:1] + [self._next_stir] * (self._stirred and self.backlog.has_parked)
        return min(times, default=None)

    def remind(self, time: float) -> None:
        if time not in self._alarm_set:
            self._alarm_set.add(time)
            heapq.heappush(self._alarms, time)

    def changed(self, *, freed: bool, review: bool = False) -> None:
        """Something has changed from outside."""
        self._freed |= freed
        self._to_review |= freed or review
        self._to_divide = has_queues = bool(self._world.quotas.tallies)
        self._stirred |= has_queues
        self.evicting.forget()

    def arrived(self, pods: Iterable[Pod]) -> None:
        """Wake the jobs that wait to be near such a pod, or for their spread to even out."""
        for pod in pods if self.backlog.has_parked else ():
            for jobs in self._world.neighbours.seekers_of(pod):
                self.backlog.wake_lines_of(jobs)

    def rest(self, job: str, until: float) -> None:
        self._resting = {key: time for key, time in self._resting.items() if time > self._world.time} | {job: until}
        self.touched.add(job)

    def run(self, most: int | None) -> Decisions:
        while self._alarms and self._alarms[0] <= self._world.time:
            self._alarm_set.remove(heapq.heappop(self._alarms))
            self._freed = self._to_review = True
        if self._to_divide:
            self._to_divide = False
            self._world.divide()
        tries = 0
        while tries != most and self._anything_due():
            tries += 1
            self._try(self._world.crews[self.backlog.next_due()])
        self._freed |= self._spare()
        return self._docket.close()

    def _anything_due(self) -> bool:
        if self._to_review:
            self._review()
        while self.touched:
            self._enter(self.touched.pop())
        self.touched.clear()  # or it keeps the size that it once had, and every `pop` scans that
        if self._freed:
            self._wake()
        if not self.backlog.has_due and self._spare():
            self._freed = True
            return self._anything_due()
        if not self.backlog.has_due and self._stirred and self._world.time >= self._next_stir:
            self._stirred = False
            self._next_stir = self._world.time + _STIR_SECONDS * self._options.watching
            self._world.divide()
            self._wake()
        return self.backlog.has_due

    def _spare(self) -> bool:
        if not self._docket.to_spare:
            return False
        with self.reservation.lifted():  # nobody is evicted for the sake of a reservation
            return self._docket.spare()

    def _wake(self) -> None:
        self._freed = False
        self.evicting.forget()
        self.backlog.wake()

    def _review(self) -> None:
        self._to_review = False
        with self.reservation.lifted():  # what is promised comes before what is merely reserved
            review = self.nominations.review()
        self._docket.start(review.started)
        self.arrived(review.started)
        self.overdue += review.overdue
        self._withdrawn(review.withdrawn)
        self.urgent.update(pod.job_key for pod in review.withdrawn)
        self._freed |= review.freed

    def _withdrawn(self, pods: list[Pod]) -> None:
        self._docket.withdraw(pods)
        self._freed |= bool(pods)

    def _enter(self, key: str) -> None:
        crew = self._world.crews.get(key)
        short = crew is not None and self._note_shortness(crew)
        if crew is None or not (crew.has_waiting or short):
            self.backlog.withdraw(key)
            self.urgent.discard(key)
            if crew is None:
                self.short_since.pop(key, None)
                self.failed_binds.discard(key)
            if key == self.reservation.holder:
                self.reservation.release()
                self._freed = True
            return
        job, pods = crew.job, crew.next_pods()
        first = short or key in self.urgent or key == self.reservation.holder
        size = crew.size(job.root, crew.placed)
        standing = 0 if not crew.stands(job.root, crew.placed) else 1 if size <= job.root.min_pods else 2
        created = job.created if job.created is not None else min((pod.created for pod in pods), default=0.0)
        turn = (
            -crew.priority,
            standing,
            not any(pod.favoured for pod in pods),
            created,
            natural(job.name or pods[0].key),
            key,
        )
        shares_a_line = not (job.key or first or job.evicts_from or key in self._resting)
        need = need_of(self._world, pods[0]) if shares_a_line else key
        demand = self._world.demand(pods) if job.queue else NOTHING
        self.backlog.enter(Entry(turn, key, job.queue, need, demand, first))

    def _note_shortness(self, crew: Crew) -> bool:
        """The clock stops only once the gang is seen whole, or Bindings that keep failing would keep resetting it."""
        if crew.job.root.is_loose:
            return False
        if not crew.is_short:
            if crew.key in self.short_since and self.protection.unconfirmed.isdisjoint(crew.pods):
                del self.short_since[crew.key]
                self.failed_binds.discard(crew.key)
            return False
        if crew.key not in self.short_since:
            last_change = max(pod.started if pod.node else pod.created for pod in crew.pods.values())
            self.short_since[crew.key] = (
                self._world.time if self._options.watching else crew.job.short_since or last_change
            )
        return True

    def _try(self, crew: Crew) -> None:
        was_urgent, held_room = crew.key in self.urgent, crew.key == self.reservation.holder
        self.urgent.discard(crew.key)
        if held_room:
            self.reservation.release()
        if self._advance(crew) or self._break_up(crew):
            self.touched.add(crew.key)
            self._stirred |= bool(self._world.quotas.tallies)
            self._freed |= held_room
            return
        self.reservation.claim(crew)
        holds_room = crew.key == self.reservation.holder
        self._freed |= held_room and not holds_room
        if was_urgent or held_room != holds_room:
            self._enter(crew.key)
        self.backlog.park(crew.key)

    def _advance(self, crew: Crew) -> bool:
        if not crew.has_waiting or self._world.quotas.tree.refusal(crew.job.queue):
            return False
        if self._take_free_room(crew):
            return True
        if self._world.in_state[State.MOVED] and (outranked := visitors.outranked(self._world, crew.priority)):
            done = visitors.overtake(self._world, outranked, lambda: self._take_free_room(crew) or self._get_room(crew))
            self._freed |= any(pod.uid not in self._world.pods for pod in outranked)
            return done
        return self._get_room(crew)

    def _get_room(self, crew: Crew) -> bool:
        demand = self._world.demand(crew.next_pods())
        if not self.reservation.yields_to(crew, demand):
            return self._wait_for_room(crew) or self._make_room(crew, demand)
        with self.reservation.lifted():
            return self._take_free_room(crew) or self._wait_for_room(crew) or self._make_room(crew, demand)

    def _step(self, crew: Crew, state: State) -> list[Pod]:
        world = self._world
        if len(crew.pods) == 1 and crew.job.root.is_loose:  # the commonest job, which has nothing to assemble
            if not any(seat(world, pod, None, state) for pod in crew.next_pods()):
                return []
            self.arrived(pods := list(crew.pods.values()))
            return pods
        with world.what_if() as trial:
            if Assembly(world, self.topology, crew, partial(seat, world, state=state)).step():
                trial.keep()
                self.arrived(pods := [pod for uid in trial.originals() if (pod := world.pods[uid]).state is state])
                return pods
        return []

    def _take_free_room(self, crew: Crew) -> bool:
        # While some of a gang waits for its room, the rest must not start ahead of it.
        if not crew.job.root.is_loose and sum(crew.placed.values()) > sum(crew.running.values()):
            return False
        pods = self._step(crew, State.RUNNING)
        self._docket.start(pods)
        return bool(pods)

    def _wait_for_room(self, crew: Crew) -> bool:
        in_state = self._world.in_state
        pods = self._step(crew, State.NOMINATED) if in_state[State.LEAVING] or in_state[State.NOMINATED] else []
        if pods:
            self._docket.clear(crew.key, pods, [])
        return bool(pods)

    def _make_room(self, crew: Crew, demand: Amounts) -> bool:
        """Room that is only promised, to pods that the job could evict, is taken before any pod that runs."""
        lower = self.nominations.outranked_by(crew)
        gain = demand[Resource.GPU] - self._world.demand([pod for lot in lower for pod in lot])[Resource.GPU]
        if lower and gain > 0 and self._world.quotas.overreaches(crew.job.queue, gain):
            lower = []
        reclaim = Reclaim(self._world, crew, demand, self.remind) if self._world.in_state[State.NOMINATED] else None
        borrowed = reclaim.among(self.nominations.freely_promised(reclaim.rivals_over())) if reclaim else []
        if borrowed and self._displace(crew, demand, lower + borrowed):
            return True
        return self._displace(crew, demand, lower) if lower else self._evict_for(crew, demand)

    def _displace(self, crew: Crew, demand: Amounts, lots: list[list[Pod]]) -> bool:
        world = self._world
        with world.what_if() as trial:
            for pod in (pod for lot in lots for pod in lot):
                world.put(pod.unplaced())
            self.evicting.forget()
            made = self._wait_for_room(crew) or self._evict_for(crew, demand)
            self.evicting.forget()
            if not made:
                return False
            displaced = [pod for lot in lots if not give_back(world, lot) for pod in lot]
            self.nominations.displace(displaced)
            self._docket.overturn(displaced)
            self._to_review = True
            self._freed |= bool(displaced)
            return trial.keep()

    def _evict_for(self, crew: Crew, demand: Amounts) -> bool:
        if not self._may_evict(crew, crew.job.evicts_from):
            return False
        world = self._world
        with world.what_if() as trial:
            evictions = self.evicting.clear_for(crew, demand)
            trial.keep()
            changed = [world.pods.get(uid) for uid in trial.originals()]
        if evictions is None:
            return False
        nominees = [pod for pod in changed if pod and pod.state is State.NOMINATED]
        left_over = world.demand([e.pod for e in evictions])[Resource.GPU] > world.demand(nominees)[Resource.GPU]
        self._freed |= left_over and self.backlog.has_parked
        self._to_review |= self._docket.clear(crew.key, nominees, evictions)
        return True

    def _break_up(self, crew: Crew) -> bool:
        grace = crew.job.grace_seconds
        # A gang whose missing pods only wait for their room is about to be whole.
        mending = crew.stands(crew.job.root, crew.placed) and crew.key not in self.failed_binds
        if (
            grace is None
            or mending
            or not crew.is_short
            or not self._may_evict(crew, self.short_since[crew.key] + grace)
        ):
            return False
        if (evictions := self.evicting.break_up(crew)) is None:
            return False
        self._withdrawn(self.nominations.withdraw(crew.key))
        self._docket.clear(crew.key, [], evictions)
        self._freed = True
        return True

    def _may_evict(self, crew: Crew, not_before: float) -> bool:
        until = max(not_before, self._resting.get(crew.key, 0.0))
        if self._options.evictions and until > self._world.time:
            self.remind(until)
        return self._options.evictions and until <= self._world.time

"""Evicts for one step of one job. Nothing is evicted unless the step then fits, and no victim can be reprieved."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice

from msgspec import structs

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.eviction.actions import EvictionAction
from aliquot.engine.eviction.disruption import DisruptionGuard
from aliquot.engine.eviction.reprieve import Reprieve
from aliquot.engine.eviction.victims import VictimSearch
from aliquot.engine.filters.pod_counts import View
from aliquot.engine.placement.gang import GangPlacer
from aliquot.engine.placement.pod import (
    feasible_nodes,
    nomination_is_valid,
    place_ignoring_quota,
    place_pod,
    within_quota,
)
from aliquot.engine.quota.limits import QuotaLimit
from aliquot.engine.reserve.moves import reserve_replacements
from aliquot.engine.reserve.stuck import waits_for_overdue_pod
from aliquot.engine.state.job_info import rank
from aliquot.engine.state.session import Session
from aliquot.model.decisions import Eviction, EvictionReason
from aliquot.model.pods import Pod, PodState, Shape, moved_uid

_MAX_VICTIM_SETS = 32  # tried for one pod


class Scenario:
    """One attempt by one job to make room by one action."""

    _search: VictimSearch  # set by `run`

    def __init__(
        self,
        session: Session,
        disruption: DisruptionGuard,
        action: EvictionAction,
        wake_at: Callable[[float], None],
        is_taken_back: Callable[[list[Pod]], bool],
    ) -> None:
        """`is_taken_back` says whether another job could take the capacity of these nominees at once."""
        self.preemptors: dict[str, str] = {}  # the UID of the pod that each victim made way for
        self._session = session
        self._disruption = disruption
        self._action = action
        self._approve = partial(action.approve, disruption=disruption, wake_at=wake_at)
        self._moves_victims = action.reason is EvictionReason.CONSOLIDATE
        self._is_taken_back = is_taken_back
        self._is_one_pod = len(action.job.next_pods()) == 1
        self._is_accepted = False
        self._last_placed = ""
        self._chosen: dict[str, Pod] = {}  # as they were; some may have been undone since

    @property
    def victims(self) -> list[Pod]:
        return [pod for uid, pod in self._chosen.items() if self._session.pods[uid].state is PodState.TERMINATING]

    def run(self, search: VictimSearch) -> bool:
        """Mark victims as TERMINATING and the job's next pods as NOMINATED, or change nothing and return False."""
        session, job, self._search = self._session, self._action.job, search
        with session.statement() as statement:
            if not GangPlacer(session, job, self._place, makes_room=True).place_next():
                return False
            nominees = {uid for uid in statement.changed() if uid in job.pods and session.pods[uid].node}
            return (self._is_accepted or self._accept(nominees)) and statement.commit()

    def repeat(self, evictions: list[Eviction], placed: list[Pod]) -> bool:
        """As `run`, with the victims and the places that were found earlier. A victim may have left since."""
        session, job = self._session, self._action.job
        by_preemptor: dict[str, list[Pod]] = {}
        for eviction in evictions:
            victim = session.pods.get(eviction.pod.uid)
            if victim and victim.state is PodState.RUNNING and eviction.preemptor:
                by_preemptor.setdefault(eviction.preemptor.uid, []).append(victim)
        nominees = {pod.uid for pod in placed if not pod.placeholder}
        if not (by_preemptor and nominees <= job.pods.keys()):
            return False
        with session.statement() as statement:
            for uid, victims in by_preemptor.items():
                groups = self._disruption.with_gang_members(victims)
                earlier = self.victims if self._disruption.has_budgets else []
                if sum(map(len, groups)) > len(victims) or not self._approve(groups, earlier):
                    return False
                self._evict(victims, job.pods[uid])
            wanted = nominees | set(map(moved_uid, self._chosen))
            placed = [pod for pod in placed if pod.uid in wanted]
            if not (all(map(self._place_again, placed)) and job.has_min_placed):
                return False
            are_valid = all(nomination_is_valid(session, session.pods[pod.uid]) for pod in placed)
            return are_valid and self._accept(nominees) and statement.commit()

    def _place_again(self, placed: Pod) -> bool:
        """Put a pod that has not changed where it was placed earlier. Its volumes may have been taken since."""
        session, pending = self._session, placed.unplaced()
        if not placed.placeholder and session.pods[placed.uid].unplaced() != pending:
            return False
        if placed.volumes:
            return place_pod(session, pending, session.mask_of(placed.node), placed.state)
        session.set_pod(placed)
        return True

    def _accept(self, uids: set[str]) -> bool:
        """Reprieve the needless victims, and judge the outcome with these pods nominated."""
        session = self._session
        if len(victims := self.victims) > 1 or len(uids) != 1:
            Reprieve(session, uids, self.preemptors).run(victims, self._disruption)
        nominees = [session.pods[uid] for uid in sorted(uids)]
        if self.victims and any(waits_for_overdue_pod(session, pod) for pod in nominees):
            return False
        return self._action.is_fair(nominees, self.victims) and not self._is_taken_back(nominees)

    def _accept_if_last(self, pod: Pod) -> bool:
        """Judge a step of one pod at once, so that other victims can be tried."""
        if not self._is_one_pod:
            return True
        self._is_accepted = self._accept({pod.uid})
        return self._is_accepted

    def _place(self, pod: Pod, allowed: Mask | None) -> bool:
        if self._last_placed and self._session.pods[self._last_placed].node is None:
            self._search.clear_cache()  # the gang is being tried another way, so earlier victims run again
            self._last_placed = ""
        if placed := self._place_or_evict(pod, allowed):
            self._last_placed = pod.uid
        return placed

    def _place_or_evict(self, pod: Pod, allowed: Mask | None) -> bool:
        session = self._session
        if place_pod(session, pod, allowed, PodState.NOMINATED):
            return True
        narrowed = within_quota(session, pod, now=False)
        shapes = [narrowed] if narrowed else []
        if narrowed != (shape := session.shape_of(pod)) and not self._moves_victims:
            shapes.append(shape)  # a limit is in the way, which evictions may lift
        if self._action.needs_cheapest_claims:
            shapes = list(map(self._with_cheapest_claims, shapes))
        return any(self._place_shape(pod, shape, allowed) for shape in shapes)

    def _with_cheapest_claims(self, shape: Shape) -> Shape:
        least = sum(cost for spec in shape.claims for _, cost in self._session.pricing.claim_cost(spec).least)
        limits = dict(shape.claim_gpu_limits) | {"": least}
        return structs.replace(shape, claim_gpu_limits=tuple(sorted(limits.items())))

    def _place_shape(self, pod: Pod, shape: Shape, allowed: Mask | None) -> bool:
        session = self._session
        with session.statement() as statement:
            if place_ignoring_quota(session, pod, shape, allowed, PodState.NOMINATED):
                return self._evict_for_limits(pod) and statement.commit()
        approve = partial(self._approve, earlier=self.victims if self._disruption.has_budgets else [])
        allowed = feasible_nodes(session, pod, allowed, View.SOON, fixed=True)
        with closing(self._search.victim_sets(self._action, approve, pod, shape, allowed)) as victim_sets:
            for _, node, victims in islice(victim_sets, _MAX_VICTIM_SETS):
                with session.statement() as statement:
                    self._evict(victims, pod)
                    if (
                        place_ignoring_quota(session, pod, shape, session.mask_of(node), PodState.NOMINATED)
                        and not waits_for_overdue_pod(session, session.pods[pod.uid])
                        and self._evict_for_limits(pod)
                        and (not self._moves_victims or reserve_replacements(session, victims))
                        and self._accept_if_last(pod)
                    ):
                        return statement.commit()
        return False

    def _evict(self, victims: list[Pod], preemptor: Pod) -> None:
        for victim in sorted(victims, key=rank):
            self._chosen[victim.uid] = victim
            self.preemptors[victim.uid] = preemptor.uid
            recreated = not self._moves_victims  # a moved pod has a placeholder instead
            is_idle = self._action.takes_as_idle(victim)
            self._session.set_pod(
                structs.replace(victim, state=PodState.TERMINATING, will_be_recreated=recreated, gives_way_idle=is_idle)
            )

    def _evict_for_limits(self, pod: Pod) -> bool:
        """Evict more victims, wherever they run, until the placed pod exceeds no limit."""
        while limit := self._session.exceeded_limit(pod):
            if (
                self._moves_victims
                or (limit.is_quota and not self._action.takes_non_preemptible)
                or limit.of(self._session.quotas.charges[pod.uid]) > limit.bound
                or limit.has_reserved  # evicting would only make room for the reservation
                or not (victims := self._choose_victims_under(limit))
            ):
                return False
            self._evict(victims, pod)
        return True

    def _choose_victims_under(self, limit: QuotaLimit) -> list[Pod]:
        """Choose the cheapest group of victims that takes part of the limit."""
        quotas = self._session.quotas
        for pod in self._search.cheapest_first():
            if limit.of(quotas.charges[pod.uid]) and limit in quotas.limits(pod.job.queue, pod.namespace):
                groups = self._disruption.with_gang_members([pod])
                if self._approve(groups, self.victims if self._disruption.has_budgets else []):
                    return groups[0]
        return []

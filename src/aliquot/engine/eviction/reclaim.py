"""When a queue may take capacity back from others. docs/eviction.md has the rules."""

from collections.abc import Container, Hashable, Iterable, Iterator
from fractions import Fraction
from functools import reduce
from itertools import chain

from aliquot.engine.eviction.actions import EvictionAction, PlaceholderPreemption
from aliquot.engine.eviction.disruption import VictimGroups
from aliquot.engine.eviction.other_divisions import OtherDivisions
from aliquot.engine.eviction.progress import Progress
from aliquot.engine.eviction.spare_pods import spare_pods_of
from aliquot.engine.quota.quotas import Bounds, Quotas, least, minus, plus, within
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.decisions import EvictionReason
from aliquot.model.pods import Pod, PodState, natural_sort_key
from aliquot.model.queues import NOTHING, Amounts, Resource


class Reclaim(EvictionAction):
    """Evicts from queues that are above their entitlement, for a job that stays within its queue's fair share.

    Two queues are compared by their *sides*: their ancestors just below the point where their paths split.
    A reclaim is *by quota* if the job's side stays within its own.

    All amounts are those of one division: the general one, or that of a model.
    """

    reason = EvictionReason.RECLAIM

    def __init__(
        self, session: Session, job: JobInfo, demand: Amounts, division: Quotas, *, above_share_only: bool = False
    ) -> None:
        """With `above_share_only`, every queue from a victim's leaf up to its side must be above its entitlement.

        Such victims are tried first, since the replacement of any other may well reclaim in its turn.
        """
        super().__init__(session, job, demand)
        self._above_share_only = above_share_only
        self._spare: dict[str, dict[str, Amounts]] = {}  # by leaf and UID, what each spare pod of its gangs holds
        self._has_excess: dict[str, bool] = {}  # by leaf
        self._quotas = quotas = division
        self._path = self._tree.path(self._queue)
        if self._path and not division.model and session.claims.by_key and not self._is_within_share(demand):
            self._demand = session.pricing.least_demand(job.next_pods())
            self.needs_cheapest_claims = self._demand != demand
        after = {name: plus(quotas.allocated(name), self._demand) for name in self._path}
        self._within_quota = frozenset(name for name in self._path if within(after[name], quotas.quota(name)))
        self._is_entitled = False
        if self._path:
            resources = zip(self._demand, quotas.tree.queues[self._path[0]].resources, strict=True)
            has_quota = any(wanted and share.is_set for wanted, share in resources)
            self._is_entitled = has_quota and self._is_within_share(self._demand)

    @property
    def division(self) -> Quotas:
        return self._quotas

    @property
    def key(self) -> Hashable:
        return self.reason, self._quotas.model, self._queue, self._within_quota, self._above_share_only

    @property
    def sources(self) -> tuple[Hashable, frozenset[str]] | None:
        if self._session.claims.shared or self.job.spec.root.is_gang:  # a gang's queues change from pod to pod
            return None
        return (self.reason, self._quotas.model), frozenset(self.victim_queues())

    def candidates(self) -> Iterator[dict[str, Pod]]:
        queues = set[str]()
        for queue in self.victim_queues():
            queues.add(queue)
            yield from filter(None, map(self._in_division, self._session.evictable.get(queue, {}).values()))
        # A shared claim is freed only if its pods in other queues go too.
        shared = self._session.claims.shared.values()
        claims = (claim for claim in shared if claim.payer and claim.payer.job.queue in queues)
        sharers = (pod for claim in claims for pod in claim.placed.values() if pod.state is PodState.RUNNING)
        if others := {pod.uid: pod for pod in sharers if pod.job.queue not in queues}:
            yield others

    @property
    def reaches_within_shares(self) -> bool:
        """Whether some victim is possible that `above_share_only` might rule out."""
        return any(
            self._below_side(leaf)
            or self._excess(leaf, leaf) != self._above(leaf, self._quotas.reclaimable_above(leaf))
            for leaf in self.victim_queues()
        )

    def clear_cache(self) -> None:
        self._spare.clear()
        self._has_excess.clear()

    def victim_queues(self) -> Iterator[str]:
        """The queues that the job may reclaim from, each judged only when it is asked for."""
        session = self._session
        queues = session.evictable.keys() | session.displaceable.keys() if self._is_entitled else ()
        by_sides: dict[tuple[str, str], bool] = {}
        for leaf in filter(self._is_other_queue, sorted(filter(None, queues))):
            if (sides := self._tree.diverging_ancestors(self._path[0], leaf)) not in by_sides:
                by_sides[sides] = self.may_take_from(leaf)
            if by_sides[sides]:
                yield leaf

    def may_take_from(self, leaf: str) -> bool:
        return self._is_entitled and self._is_other_queue(leaf) and max(self._excess(leaf, self.side_of(leaf))) > 0

    def reclaimable(self, nominees: VictimGroups) -> VictimGroups:
        """Those of the nominees that could be reclaimed if they ran. The last are taken first."""
        left: dict[str, Amounts] = {}
        unprotected = (group for group in reversed(nominees) if not self._min_runtime(group[0]))
        groups = self._not_due(group for group in unprotected if self._in_division({pod.uid: pod for pod in group}))
        return [group for group in groups if self._take(self._held(group), group[0].job.queue or "", left)][::-1]

    def admits(self, pod: Pod) -> bool:
        return super().admits(pod) and self._is_other_queue(pod.job.queue)

    def is_worth_trying(self, pod: Pod) -> bool:
        if (leaf := pod.job.queue) is None or self._session.claims.shared:  # another pod may pay for its claim
            return self.admits(pod)
        if leaf not in self._has_excess:
            self._has_excess[leaf] = self.may_take_from(leaf)
        return self._has_excess[leaf] and super().admits(pod)

    def is_fair(self, nominees: list[Pod], victims: list[Pod]) -> bool:
        if self._quotas.model and not self._gains_model(nominees):
            return False
        return self._has_lower_ratio(victims) and Progress(self._session, nominees, victims).is_made()

    def _gains_model(self, nominees: list[Pod]) -> bool:
        """Whether the placed pods have cards of the model, and no more of them than the job may reclaim."""
        quotas = self._quotas
        is_within_quotas = all(within(quotas.allocated(name), quotas.quota(name)) for name in self._within_quota)
        return any(self._held(nominees)) and is_within_quotas and self._is_within_share(NOTHING)

    def _held(self, pods: list[Pod]) -> Amounts:
        return self._session.pricing.demand(pods, self._quotas)

    def _in_division(self, pods: dict[str, Pod]) -> dict[str, Pod]:
        """Those of the pods, by UID, that do not run on cards of other models only."""
        if not self._quotas.model:
            return pods
        return {uid: pod for uid, pod in pods.items() if uid in self._quotas.charges or not pod.uses_gpu}

    def _not_due(self, groups: Iterable[list[Pod]]) -> Iterator[list[Pod]]:
        """Those of the groups, taken in turn, that their queues are not due in another division."""
        if not self._session.quotas.models:
            yield from groups
            return
        others = OtherDivisions(self._session, self._quotas)
        for group in groups:
            leaf = group[0].job.queue or ""
            ours, theirs = self._tree.diverging_ancestors(self._path[0], leaf)
            queues = (*self._below_side(leaf), theirs) if self._above_share_only else (theirs,)
            if others.take(group, queues, by_quota=ours in self._within_quota):
                yield group

    def _has_lower_ratio(self, victims: list[Pod]) -> bool:
        """Whether the job's side, if above its fair share, has a lower ratio of allocation to share than theirs."""
        allocated = self._quotas.allocated
        for queue in {pod.job.queue for pod in victims if pod.job.queue}:
            ours, theirs = self._tree.diverging_ancestors(self._path[0], queue)
            lost = self._held([pod for pod in victims if pod.job.queue == queue])
            figures = allocated(ours), self._quotas.fair_share(ours), allocated(theirs), self._quotas.fair_share(theirs)
            for resource, (used, share, their_used, their_share) in enumerate(zip(*figures, strict=True)):
                if not (self._demand[resource] or lost[resource]) or share is None or used <= share:
                    continue
                if their_share and (not share or Fraction(used, share) >= Fraction(their_used, their_share)):
                    return False
        return True

    def side_of(self, queue: str) -> str:
        return self._tree.diverging_ancestors(self._path[0], queue)[1]

    def _is_within_excess(self, groups: VictimGroups) -> bool:
        if self._session.claims.shared:
            uids = {pod.uid for group in groups for pod in group}
            groups = [group for group in groups if not all(self._is_paid_for(pod, uids) for pod in group)]
        # Each group must find its queue still above its entitlement. Smallest first gives that its best chance.
        ordered = sorted(
            ((self._held(group), group[0].job.queue or "", group) for group in groups), key=lambda e: e[:2]
        )
        left: dict[str, Amounts] = {}
        if not all(self._take(amounts, leaf, left) for amounts, leaf, _ in ordered):
            return False
        groups = [group for *_, group in ordered]
        if any(map(self._is_guaranteed, groups)) or not self._may_take_minimums(groups):
            return False
        if len(list(self._not_due(groups))) < len(groups):
            return False
        return not self._above_share_only or all(
            self._take(amounts, leaf, left, of=name) for amounts, leaf, _ in ordered for name in self._below_side(leaf)
        )

    def _take(self, amounts: Amounts, leaf: str, left: dict[str, Amounts], of: str = "") -> bool:
        """Subtract the amounts from the excess `of` a queue, or the side's, which `left` keeps. False if none is."""
        name = of or self.side_of(leaf)
        excess = left.get(name) or self._excess(leaf, name)
        if max(excess) <= 0:
            return False
        left[name] = minus(excess, amounts)
        return True

    def _is_guaranteed(self, group: list[Pod]) -> bool:
        """Whether the quota covers these pods once it goes to the highest priorities. Only a quota may take them.

        Within a priority it goes to the oldest, if the queue would otherwise be left with less than its quota.
        """
        first, quotas = min(group, key=_age), self._quotas
        leaf = first.job.queue or ""
        ours, theirs = self._tree.diverging_ancestors(self._path[0], leaf)
        if ours in self._within_quota:
            return False
        above = tuple(map(max, *(self._above(name, quotas.guarantee(name)) for name in (leaf, theirs))))
        levels = [*self._session.evictable.get(leaf, {}).items(), *self._session.displaceable.get(leaf, {}).items()]
        later: Iterator[Pod] = (pod for level, pods in levels if level < first.priority for pod in pods.values())
        if self._held(group)[Resource.GPU] > above[Resource.GPU]:
            uids = {pod.uid for pod in group}
            peers = (pod for level, pods in levels if level == first.priority for pod in pods.values())
            later = chain(later, (pod for pod in peers if _age(pod) > _age(first) and pod.uid not in uids))
        for pod in later:
            if charge := quotas.charges.get(pod.uid):
                above = minus(above, charge.figures)
                if max(above) <= 0:
                    return True
        return False

    def _may_take_minimums(self, groups: VictimGroups) -> bool:
        """Whether each group that is not spare finds its side above its quota, with its gangs' spare pods gone."""
        session, left = self._session, dict[str, Amounts]()
        for group in groups:
            leaf = group[0].job.queue or ""
            is_spare = group[0].job.root.is_gang and not session.jobs[group[0].job_key].fails_without(group)
            if is_spare or not (spare := self._spare_in(leaf)):
                continue
            if leaf not in left:
                side = self.side_of(leaf)
                left[leaf] = reduce(minus, spare.values(), self._above(side, self._quotas.quota(side)))
            if max(left[leaf]) <= 0:
                return False
            left[leaf] = minus(left[leaf], self._held([pod for pod in group if pod.uid not in spare]))
        return True

    def _spare_in(self, leaf: str) -> dict[str, Amounts]:
        if leaf not in self._spare:
            session = self._session
            gangs = (session.jobs[key] for key in session.gangs.get(leaf, ()))
            pods = (pod for job in gangs for pod in spare_pods_of(job) if pod.evictable)
            self._spare[leaf] = {pod.uid: self._held([pod]) for pod in pods}
        return self._spare[leaf]

    def _is_within_share(self, demand: Amounts) -> bool:
        return within(plus(self._quotas.allocated(self._path[0]), demand), self._quotas.fair_share(self._path[0]))

    def _is_paid_for(self, pod: Pod, payers: Container[str]) -> bool:
        """Whether the pod is charged no GPU, and shares a claim that one of these pods pays for."""
        paid = (claim.payer and claim.payer.uid in payers and claim.costs for claim in self._session.claims.of(pod))
        return any(paid) and not self._session.pricing.demand([pod])[Resource.GPU]

    def _is_other_queue(self, queue: str | None) -> bool:
        # Pods may still run in a queue that has since been given children.
        return queue in self._tree.paths and queue not in self._path

    def _excess(self, leaf: str, queue: str) -> Amounts:
        """What a queue on the leaf's path has above its entitlement, or for a reclaim by quota above its quota."""
        quotas = self._quotas
        bounds = quotas.reclaimable_above(queue)
        if not self._above_share_only and self._tree.diverging_ancestors(self._path[0], leaf)[0] in self._within_quota:
            bounds = tuple(map(least, bounds, quotas.quota(queue)))
        return self._above(queue, bounds)

    def _above(self, queue: str, bounds: Bounds) -> Amounts:
        pairs = zip(self._quotas.allocated(queue), bounds, strict=True)
        return tuple(0 if bound is None else allocated - bound for allocated, bound in pairs)

    def _below_side(self, leaf: str) -> tuple[str, ...]:
        path = self._tree.path(leaf)
        return path[: path.index(self.side_of(leaf))]

    def _min_runtime(self, victim: Pod) -> float:
        """The value set on the victim's side or above it; or on Aliquot's own Queue, nearest the victim."""
        path = self._tree.path(victim.job.queue)
        below = self._below_side(path[0])
        counted = [name for name in path if name not in below or self._tree.queues[name].min_runtime_applies_to_all]
        return self._inherited(counted, lambda queue: queue.reclaim_min_runtime)


class ReclaimWithPlaceholders(Reclaim):
    """A reclaim that also preempts placeholders, for a job that needs the capacity of both."""

    def __init__(self, session: Session, job: JobInfo, demand: Amounts, division: Quotas) -> None:
        super().__init__(session, job, demand, division)
        self._preemption = PlaceholderPreemption(session, job, demand)

    @property
    def key(self) -> Hashable:
        return super().key, self._preemption.key

    @property
    def sources(self) -> None:
        return None

    def candidates(self) -> Iterator[dict[str, Pod]]:
        if any(self._preemption.candidates()) and any(super().candidates()):
            yield from chain(self._preemption.candidates(), super().candidates())

    def admits(self, pod: Pod) -> bool:
        return super().admits(pod) or self._preemption.admits(pod)

    def _is_within_excess(self, groups: VictimGroups) -> bool:
        return super()._is_within_excess([group for group in groups if group[0].job.queue is not None])

    def _min_runtime(self, victim: Pod) -> float:
        return 0.0 if victim.job.queue is None else super()._min_runtime(victim)


def _age(pod: Pod) -> tuple[float, tuple[str, str]]:
    """The order in which pods of one priority are scheduled."""
    return pod.created, natural_sort_key(pod.name)

"""Tries each eviction action in turn for a job that does not fit, and describes the evictions that come of it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec import structs

from aliquot.engine.eviction.actions import Consolidation, EvictionAction, PlaceholderPreemption, Preemption
from aliquot.engine.eviction.disruption import DisruptionGuard
from aliquot.engine.eviction.idle import IdleEviction, WithIdlePods, due_pods
from aliquot.engine.eviction.reclaim import Reclaim, ReclaimWithPlaceholders
from aliquot.engine.eviction.scenario import Scenario
from aliquot.engine.eviction.take_back import is_taken_back
from aliquot.engine.eviction.victims import VictimSearch
from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.decisions import Eviction, EvictionReason
from aliquot.model.pods import Pod, PodState
from aliquot.model.queues import Amounts, Resource


class Outcome(NamedTuple):
    """What a search for victims has found."""

    evictions: list[Eviction]
    placed: list[Pod]  # the nominees, and the placeholders of moved pods


class EvictionEvaluator:
    def __init__(
        self, session: Session, disruption: DisruptionGuard, idle_fit: IdleFit, wake_at: Callable[[float], None]
    ) -> None:
        self.search_count = 0
        self._session = session
        self._disruption = disruption
        self._wake_at = wake_at
        self._searches: dict[Hashable, VictimSearch] = {}  # by `EvictionAction.key`
        self._shared: dict[Hashable, tuple[VictimSearch, frozenset[str]]] = {}  # by `EvictionAction.sources`
        self._due: dict[str, Pod] | None = None  # the idle pods that may be evicted; kept as long as the searches
        self._idle_fit = idle_fit

    def clear_searches(self) -> None:
        """Drop the victim searches, since pods have changed other than by their evictions."""
        self._searches.clear()
        self._shared.clear()
        self._due = None

    def find_victims(self, job: JobInfo, demand: Amounts) -> list[Eviction] | None:
        """Mark victims as TERMINATING and the job's next pods as NOMINATED, or change nothing and return None."""
        for action in self._actions(job, demand):
            if not any(action.candidates()):
                continue
            if not self._idle_fit.fits(job):
                return None
            self.search_count += 1
            scenario = self._scenario(action)
            with self._search_for(action) as search:
                if scenario.run(search):
                    return self._evictions(action, scenario)
                if scenario.preemptors:
                    search.clear_cache()
        return None

    @contextmanager
    def _search_for(self, action: EvictionAction) -> Iterator[VictimSearch]:
        """Lend the search of the action's key.

        Each eviction outdates a node in every search, so queues that reclaim from the same others share one. It is
        shared only while it has passed over no victims, which another queue might be allowed to take.
        """
        if action.key not in self._searches and (sources := action.sources):
            kind, queues = sources
            search, known = self._shared.get(kind) or (VictimSearch(self._session, self._disruption, action), queues)
            if queues <= known:
                self._searches[action.key] = search
                self._shared[kind] = search, queues
                yield search
                if search.has_passed_over:
                    self._shared.pop(kind, None)
                else:
                    self._searches.pop(action.key, None)
                return
        if action.key not in self._searches:
            self._searches[action.key] = VictimSearch(self._session, self._disruption, action)
        yield self._searches[action.key]

    def has_candidates(self, job: JobInfo, demand: Amounts) -> bool:
        """Whether there is any pod that the job might evict."""
        return any(any(action.candidates()) for action in self._actions(job, demand))

    def search(self, job: JobInfo, demand: Amounts) -> Outcome | None:
        """`find_victims`, with all that `repeat` needs."""
        with self._session.statement() as statement:
            if (evictions := self.find_victims(job, demand)) is None:
                return None
            statement.commit()
            changed = filter(None, map(self._session.pods.get, statement.changed()))
            return Outcome(evictions, [pod for pod in changed if pod.state.is_reservation])

    def repeat(self, job: JobInfo, demand: Amounts, outcome: Outcome) -> list[Eviction] | None:
        """As `find_victims`, if the outcome of an earlier search is still allowed and still enough."""
        reasons = {eviction.reason for eviction in outcome.evictions}
        for action in self._actions(job, demand):
            scenario = self._scenario(action)
            if action.reason in reasons and any(action.candidates()) and scenario.repeat(*outcome):
                return self._evictions(action, scenario)
        return None

    def _scenario(self, action: EvictionAction) -> Scenario:
        taken_back = partial(is_taken_back, self._session, self._disruption)
        return Scenario(self._session, self._disruption, action, self._wake_at, taken_back)

    def _evictions(self, action: EvictionAction, scenario: Scenario) -> list[Eviction]:
        pods, preemptors = self._session.pods, scenario.preemptors
        idle, evictions = list[Eviction](), list[Eviction]()
        for pod in scenario.victims:
            preemptor = pods[preemptors[pod.uid]]
            if action.takes_as_idle(pod):
                idle.append(Eviction(pod, EvictionReason.IDLE, preemptor, idle=self._session.idle.spell(pod)))
            else:
                evictions.append(Eviction(pod, action.reason, preemptor))
        action = action.other if isinstance(action, WithIdlePods) else action
        if not isinstance(action, Reclaim):
            return idle + evictions
        preempted = [structs.replace(e, reason=EvictionReason.PREEMPT) for e in evictions if e.pod.job.queue is None]
        reclaimed = self._with_queue_figures(action, [e for e in evictions if e.pod.job.queue is not None])
        return idle + preempted + reclaimed

    def _actions(self, job: JobInfo, demand: Amounts) -> Iterator[EvictionAction]:
        session = self._session
        yield (placeholders := PlaceholderPreemption(session, job, demand))
        if self._due is None:
            self._due = due_pods(session, self._wake_at)
        yield (idle := IdleEviction(session, job, demand, self._due))
        yield Consolidation(session, job, demand)
        has_idle = any(idle.candidates())
        if has_idle:
            yield WithIdlePods(session, demand, idle, placeholders)
        for action in self._reclaims_and_preemption(job, demand, placeholders):
            if has_idle:
                yield WithIdlePods(session, demand, idle, action)
            yield action

    def _reclaims_and_preemption(
        self, job: JobInfo, demand: Amounts, placeholders: PlaceholderPreemption
    ) -> Iterator[EvictionAction]:
        session = self._session
        for division, wanted in session.pricing.demands(job.spec.queue, job.next_pods()):
            if (reclaim := Reclaim(session, job, wanted, division)).reaches_within_shares:
                yield Reclaim(session, job, wanted, division, above_share_only=True)
            yield reclaim
            if any(placeholders.candidates()):
                yield ReclaimWithPlaceholders(session, job, wanted, division)
        yield Preemption(session, job, demand)

    def evict_stale_gang(self, job: JobInfo) -> list[Eviction] | None:
        """Mark all the gang's running pods as TERMINATING, preemptible or not. None if that is not allowed now."""
        pods = [pod for pod in job.pods.values() if pod.state is PodState.RUNNING]
        if not self._disruption.allows(pods):
            self._disruption.await_binding(pods)
            return None
        needed = max(len(pods) + len(job.next_pods()), job.spec.root.min_member)
        for pod in pods:
            self._session.set_pod(structs.replace(pod, state=PodState.TERMINATING))
        pods.sort(key=lambda pod: pod.key)
        return [Eviction(pod, EvictionReason.STALE_GANG, running=len(pods), min_member=needed) for pod in pods]

    def _with_queue_figures(self, reclaim: Reclaim, evictions: list[Eviction]) -> list[Eviction]:
        """Add to each eviction what its queue's side held before the reclaim, and the bound that this exceeded."""
        quotas = reclaim.division
        sides = [reclaim.side_of(eviction.pod.job.queue or "") for eviction in evictions]
        victims: dict[str, list[Pod]] = {}
        for side, eviction in zip(sides, evictions, strict=True):
            victims.setdefault(side, []).append(eviction.pod)
        figures = {}
        for side, pods in victims.items():
            allocated = quotas.allocated(side)[Resource.GPU] + self._session.pricing.demand(pods, quotas)[Resource.GPU]
            share, quota = quotas.shares[side][Resource.GPU], quotas.quota(side)[Resource.GPU]
            by_quota = quota is not None and quota < allocated <= share
            figures[side] = {"allocated": allocated, "entitlement": quota if by_quota else share, "by_quota": by_quota}
        return [
            structs.replace(each, queue=side, model=quotas.model, **figures[side])
            for side, each in zip(sides, evictions, strict=True)
        ]

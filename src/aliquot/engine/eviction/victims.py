"""Finds the cheapest victims whose eviction lets one pod fit."""

import heapq
import math
from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.eviction.actions import EvictionAction
from aliquot.engine.eviction.disruption import DisruptionGuard, EvictionCost, VictimGroups
from aliquot.engine.filters.pod_counts import View
from aliquot.engine.placement.node_fit import NodeFit
from aliquot.engine.reserve.stuck import nodes_for_victims
from aliquot.engine.state.job_info import rank
from aliquot.engine.state.session import Session
from aliquot.model.decisions import EvictionReason
from aliquot.model.pods import RUNNING, Pod, Shape

_COSTS_PER_STEP = 2

_Approve = Callable[[VictimGroups], bool]
_Order = tuple[tuple[bool, bool, int], int, EvictionCost]
_Heap = list[tuple[EvictionCost, int, str, int]]  # the least cost, the rank of the node's name, the node, sets to skip


class VictimSet(NamedTuple):
    cost: EvictionCost
    node: str
    victims: list[Pod]


class VictimSearch:
    """Searches the nodes for victims, cheapest first. It is valid until anything but its own evictions changes.

    Nodes wait in a heap under a lower bound on the cost of evicting there, and are examined only as they come to the
    top. The heap serves pod after pod, so finding victims for a gang costs about one look at each node.
    """

    def __init__(self, session: Session, disruption: DisruptionGuard, action: EvictionAction) -> None:
        self.has_passed_over = False  # victims that were enough, since the action or its job refused them
        self._session = session
        self._disruption = disruption
        self._costs: dict[str, EvictionCost] = {}  # of each candidate, with the pods that it would take along
        self._by_node: dict[str, list[str]] = {}
        self._heaps: dict[Shape, tuple[bytes, _Heap]] = {}  # each with the mask of nodes that it is for
        self._group_costs: dict[tuple[str, str, int, int], EvictionCost] = {}  # by job, sub-group and their sizes
        self._pods = candidates = [pod for pods in action.candidates() for pod in pods.values()]
        for at, pod in enumerate(candidates):
            if not at % _COSTS_PER_STEP:
                session.steps.count(1)
            self._costs[pod.uid] = self._cost(pod)
        attached = {pod.uid for pod in session.claims.attached_pods()}
        self._attached = attached & self._costs.keys()  # they may free a device for any node
        for pod in candidates:
            if pod.node is not None and session.ledger.node(pod.node):
                self._by_node.setdefault(pod.node, []).append(pod.uid)

    def cheapest_first(self) -> Iterator[Pod]:
        """Yield the candidates that still run. One that is no longer spare is put back to its present place."""
        running = self._session.in_state[RUNNING]
        put_back: list[tuple[_Order, int, Pod]] = []
        for at, uid in enumerate(self._first_order):
            if (pod := running.get(uid)) is not None:
                heapq.heappush(put_back, (_order(pod, self._cost_now(pod)), at, pod))
                while put_back and put_back[0][0] <= _order(pod, self._costs[uid]):
                    yield heapq.heappop(put_back)[-1]
        yield from (pod for *_, pod in sorted(put_back))

    @cached_property
    def _first_order(self) -> list[str]:
        """The UIDs of all the candidates, by their costs when the search began."""
        return [pod.uid for pod in _by_cost(self._pods, self._costs)]

    def clear_cache(self) -> None:
        """Forget what was learnt inside a statement that has been undone."""
        self._heaps.clear()

    def victim_sets(
        self, action: EvictionAction, approve: _Approve, pod: Pod, shape: Shape, allowed: Mask | None
    ) -> Generator[VictimSet, None, None]:
        """Yield the sets that would let the pod fit, cheapest first. Closing the generator accepts the last one."""
        action.clear_cache()

        def is_approved(groups: VictimGroups) -> bool:
            self.has_passed_over |= not (approved := approve(groups))
            return approved

        self.has_passed_over |= self._session.inter_pod.applies_to(pod)  # what is enough then depends on the pod
        for nodes in nodes_for_victims(self._session, allowed, preempts=action.reason is EvictionReason.PREEMPT):
            yield from self._pop_sets(self._heap(shape, nodes), action, is_approved, pod, shape)

    def _pop_sets(
        self, heap: _Heap, action: EvictionAction, approve: _Approve, pod: Pod, shape: Shape
    ) -> Generator[VictimSet, None, None]:
        while heap:
            self._session.steps.count(len(self._by_node.get(heap[0][2], ())))
            bound, name_rank, node, skip = heapq.heappop(heap)
            if not (candidates := list(filter(action.is_worth_trying, self._running(node, shape)))):
                continue
            if heap and not skip and (least := self._least_cost_now(node, candidates, shape)) > bound:
                heapq.heappush(heap, (least, name_rank, node, 0))  # its cheapest pods have gone for other jobs
                continue
            search = _NodeSearch(self._session, self._disruption, approve, pod, shape, node)
            candidates = _by_cost(candidates, {each.uid: self._cost_now(each) for each in candidates})
            for at, victim_set in islice(enumerate(search.victim_sets(candidates)), skip, None):
                if heap and (victim_set.cost, name_rank) > heap[0][:2]:
                    heapq.heappush(heap, (victim_set.cost, name_rank, node, at))
                    break
                try:
                    yield victim_set
                except GeneratorExit:  # the node may serve the next pod too
                    if uids := [each.uid for each in self._running(node, shape)]:
                        heapq.heappush(heap, (self._least_cost(node, uids), name_rank, node, 0))
                    raise
                self.has_passed_over = True

    def _cost(self, pod: Pod) -> EvictionCost:
        """The cost of a running pod, with the pods that it would take along."""
        disruption, group_costs = self._disruption, self._group_costs
        if not pod.job.root.is_gang:
            return disruption.eviction_cost([pod])
        running = self._session.jobs[pod.job_key].running
        if (key := (pod.job_key, pod.sub_group, running[pod.sub_group], sum(running.values()))) not in group_costs:
            group_costs[key] = disruption.eviction_cost(disruption.with_gang_members([pod])[0])
        return group_costs[key] if group_costs[key][-1] > 1 else disruption.eviction_cost([pod])

    def _cost_now(self, pod: Pod) -> EvictionCost:
        """A pod that was spare when the search began may not be so now, since its job has lost others."""
        _, is_needed, *_ = cost = self._costs[pod.uid]
        return cost if is_needed else self._cost(pod)

    def _candidates(self, node: str, shape: Shape) -> list[str]:
        uids = self._by_node.get(node, [])
        return list({*uids, *self._attached}) if shape.claims and self._attached else uids

    def _running(self, node: str, shape: Shape) -> list[Pod]:
        """The candidates for the node that have not been evicted or moved since the search began."""
        pods = map(self._session.in_state[RUNNING].get, self._candidates(node, shape))
        return [pod for pod in pods if pod and (pod.node == node or pod.uid in self._attached)]

    def _least_cost(self, node: str, uids: list[str], lacking: int = 1) -> EvictionCost:
        """A lower bound on the cost of making room on `lacking` cards of the node."""
        costs = list(map(self._costs.__getitem__, uids))
        if lacking <= 1:
            return min(costs)
        busy, minimums, priorities, works, sizes = map(sorted, zip(*costs, strict=True))
        if sizes[-1] > 1:  # the costs of a gang's pods overlap
            return min(costs)
        if self._session.idle.marked and not busy[0]:  # beside busy pods, idle ones cost nothing
            return min(costs)
        info = self._session.ledger.node_info(node)
        widest = max((len(info.cards_of(info.pods[uid])) for uid in uids if uid in info.pods), default=1)
        needed = min(math.ceil(lacking / max(widest, 1)), len(costs))
        return busy[needed - 1], minimums[needed - 1], priorities[needed - 1], sum(works[:needed]), needed

    def _least_cost_now(self, node: str, candidates: list[Pod], shape: Shape) -> EvictionCost:
        session = self._session
        lacking = session.select_soon.cards_lacking(shape).item(session.row_of(node)) if shape.most_cards > 1 else 0
        return self._least_cost(node, [pod.uid for pod in candidates], lacking)

    def _heap(self, shape: Shape, allowed: Mask | None) -> _Heap:
        mask = b"" if allowed is None else allowed.tobytes()
        if shape in self._heaps and self._heaps[shape][0] == mask:
            return self._heaps[shape][1]
        arrays, selection = self._session.ledger.soon, self._session.select_soon
        ranks, lacking = arrays.name_rank().tolist(), selection.cards_lacking(shape).tolist()
        accepting = self._session.ledger.accepting(shape, allowed)  # an agent that is away may not come back
        heap = [
            (self._least_cost(name, uids, lacking[row]), ranks[row], name, 0)
            for row in selection.feasible_when_idle(shape, accepting).nonzero()[0].tolist()
            if (uids := self._candidates(name := arrays.node(row).name, shape))
        ]
        heapq.heapify(heap)
        self._heaps[shape] = mask, heap
        return heap


class _NodeSearch:
    """Finds the sets of victims on one node that let the pod fit, and from which no pod can be reprieved."""

    def __init__(
        self, session: Session, disruption: DisruptionGuard, approve: _Approve, pod: Pod, shape: Shape, node: str
    ) -> None:
        self._disruption = disruption
        self._idle = session.idle
        self._approve = approve
        self._shape = shape
        self._node = node
        self._info = session.ledger.node_info(node)
        self._fit = NodeFit(session, self._info, shape)
        self._enough: dict[frozenset[str], bool] = {}  # by the UIDs of the pods that would go
        inter_pod = session.inter_pod
        self._feasible_without = partial(inter_pod.allowed, pod, View.SOON) if inter_pod.applies_to(pod) else None
        selectors = [term.pods for term in pod.constraints.affinity] if pod.constraints else []
        self._affine = session.affinity.matching_pods(*selectors).pods if selectors else {}

    def victim_sets(self, candidates: list[Pod]) -> Iterator[VictimSet]:
        """Yield the approved sets, cheapest first. A pod alone is judged only when its turn comes, which is seldom."""
        if self._affine and not self._is_enough(candidates):  # its affinity needs some of them to stay
            candidates = [pod for pod in candidates if pod.uid not in self._affine]
        if not candidates or not self._is_enough(candidates):
            return
        found: dict[frozenset[str], tuple[VictimSet, list[Pod]]] = {}  # each with the pod that is still to be judged
        for start in self._starting_sets(self._spare_first(candidates)):
            if pods := start if len(start) == 1 else self._fewest_approved(start):
                victims = self._with_gang_members(pods)
                victim_set = VictimSet(self._disruption.eviction_cost(victims), self._node, victims)
                found.setdefault(frozenset(pod.uid for pod in victims), (victim_set, start if len(start) == 1 else []))
        for victim_set, alone in sorted(found.values(), key=lambda each: each[0].cost):
            if not alone or (self._fewest(alone) and self._approve_pods(alone)):
                yield victim_set

    def _fewest_approved(self, start: list[Pod]) -> list[Pod]:
        if not (pods := self._fewest(start)) or self._approve_pods(pods):
            return pods
        pods = self._fewest(self._approve_most(start))
        return pods if pods and self._approve_pods(pods) else []

    def _spare_first(self, candidates: list[Pod]) -> list[Pod]:
        """Move back the pods that are each spare alone, but not together with the job's pods before them."""
        go_first = self._disruption.spare_pods.go_first
        spare: dict[str, list[Pod]] = {}
        needed: set[str] = set()
        for pod in candidates:
            if pod.job.key and go_first([pod]):
                if go_first([*spare.setdefault(pod.job.key, []), pod]):
                    spare[pod.job.key].append(pod)
                else:
                    needed.add(pod.uid)
        if not needed:
            return candidates
        first, since = {pod.uid for pods in spare.values() for pod in pods}, self._idle.since
        return sorted(candidates, key=lambda p: (since(p) is None, p.uid not in first, p.priority, p.uid in needed))

    def _starting_sets(self, candidates: list[Pod]) -> Iterator[list[Pod]]:
        """All candidates, those of each card, and each alone. Reprieving the dearest first is not always cheapest."""
        yield candidates
        if len(candidates) == 1:
            return
        if self._shape.most_cards <= 1:
            by_card: dict[int, list[Pod]] = {}
            for pod in candidates:
                for position in self._info.cards_of(pod):
                    by_card.setdefault(position, []).append(pod)
            yield from (pods for _, pods in sorted(by_card.items()) if 1 < len(pods) < len(candidates))
        yield from ([pod] for pod in candidates if len(self._info.cards_of(pod)) >= self._shape.most_cards)

    def _fewest(self, pods: list[Pod]) -> list[Pod]:
        """The pods without those that need not go, tried from the dearest. Empty if all together are not enough."""
        if not self._is_enough(pods):
            return []
        for at in reversed(range(len(pods))):
            if self._is_enough(rest := pods[:at] + pods[at + 1 :]):
                pods = rest
        return pods

    def _approve_most(self, candidates: list[Pod]) -> list[Pod]:
        """Take each candidate in turn that is approved together with those taken before it."""
        pods: list[Pod] = []
        for pod in candidates:
            if self._approve_pods([*pods, pod]):
                pods.append(pod)
        return pods

    def _approve_pods(self, pods: list[Pod]) -> bool:
        return self._approve(self._disruption.with_gang_members(pods))

    def _with_gang_members(self, pods: list[Pod]) -> list[Pod]:
        return [pod for group in self._disruption.with_gang_members(pods) for pod in group]

    def _is_enough(self, pods: list[Pod]) -> bool:
        if any(pod.job.root.is_gang for pod in pods):
            pods = self._with_gang_members(pods)
        absent = frozenset([pod.uid for pod in pods])
        if absent not in self._enough:
            self._enough[absent] = self._fits_without(absent)
        return self._enough[absent]

    def _fits_without(self, absent: frozenset[str]) -> bool:
        if not self._fit.fits_without(absent):
            return False
        feasible = self._feasible_without(absent) if self._feasible_without else None
        return feasible is None or bool(feasible[self._info.row])


def _order(pod: Pod, cost: EvictionCost) -> _Order:
    return cost[:3], pod.rank, cost


def _by_cost(pods: list[Pod], costs: dict[str, EvictionCost]) -> list[Pod]:
    last_first = sorted(pods, key=rank, reverse=True)
    return sorted(last_first, key=lambda pod: _order(pod, costs[pod.uid]))

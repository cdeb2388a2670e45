"""Places a job's next step, whole or not at all: its minimum, or one more pod or sub-group."""

from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.capacity.search_limits import STEPS_PER_PLACEMENT
from aliquot.engine.placement.pod import place_pod
from aliquot.engine.placement.topology import TopologyDomains
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.cards import MILLION, WHOLE_CARD
from aliquot.model.jobs import SubGroup
from aliquot.model.nodes import CPU, MEMORY, PODS
from aliquot.model.pods import LEADER_RANK, Pod, PodState, Shape
from aliquot.model.policy import CardKey, Policy, Preference

PlacePod = Callable[[Pod, Mask | None], bool]  # puts the pod on one of the allowed nodes, or changes nothing
_Item = TypeVar("_Item", Pod, SubGroup)

_MAX_ORDERS = 6
_MAX_ANCHORS = 64
_EXTRA_STEPS = 2000  # tries to place a pod, beyond one for each pod and order


def place_on_free_capacity(session: Session, job: JobInfo, state: PodState, allowed: Mask | None = None) -> bool:
    """Place the job's next step with `place_pod`."""
    return GangPlacer(session, job, partial(place_pod, session, state=state)).place_next(allowed)


def place_members(session: Session, job: JobInfo, uids: Set[str], state: PodState, allowed: Mask | None = None) -> bool:
    """Place all these pending pods of the job, and no other, in as many steps as that takes."""

    def place(pod: Pod, nodes: Mask | None) -> bool:
        return pod.uid in uids and place_pod(session, pod, nodes, state)

    while not all(session.pods[uid].node for uid in uids):
        if not GangPlacer(session, job, place).place_next(allowed):
            return False
    return True


class GangPlacer:
    """Walks a job's sub-groups, topology domains and pods. `place` finds capacity for each single pod.

    With `makes_room`, `place` may use more than what is free, as by eviction, so no domain is passed over as full.
    With `waits` it may also count on pods that end by themselves.

    An *anchor* is a pod whose node settles where others must go, through a shared claim or volume, or affinity.
    """

    def __init__(
        self, session: Session, job: JobInfo, place: PlacePod, *, makes_room: bool = False, waits: bool = False
    ) -> None:
        self.most_placed = 0  # pods, in the try that got furthest
        self._session = session
        self._job = job
        self.topology = TopologyDomains(session, job, checks_followers=not waits)
        self._place = place
        self._makes_room = makes_room
        self._anchor: tuple[str, str] | None = None  # its node, and its `_anchor_key`
        self._failed_anchor_nodes: Mask | None = None
        self._steps_left = _EXTRA_STEPS + _MAX_ORDERS * len(job.pods)
        self._placed_before = sum(job.placed.values())

    def place_next(self, allowed: Mask | None = None) -> bool:
        return self._place_step(self._job.spec.root, allowed)

    def _place_step(self, group: SubGroup, allowed: Mask | None) -> bool:
        job = self._job
        if not group.is_gang:
            return self._place_one_more(group, allowed)
        has_minimum = job.has_min_members(group, job.placed)
        if not (has_minimum or job.has_min_members(group, job.placed_or_pending())) or not any(job.pending(group)):
            return False
        gpu = None if self._makes_room else 0 if has_minimum or group.sub_groups else self._whole_cards(group) * MILLION
        place = self._place_one_more if has_minimum else self._place_minimum
        for domain in self.topology.domains(group, allowed, gpu):
            for _ in range(_MAX_ANCHORS):
                with self._session.statement() as statement:
                    if place(group, domain):
                        return statement.commit()
                if self._anchor is None:
                    break
                self._rule_out_anchor(*self._anchor)
            self._failed_anchor_nodes = None
        return False

    def _rule_out_anchor(self, node: str, key: str) -> None:
        """Keep the next try's anchor out of the domain in which the other pods did not fit."""
        arrays, row = self._session.ledger.soon, self._session.row_of(node)
        domains = self._session.node_labels.domain_ids((key,)) if key else None
        if domains is not None and (domains == domains[row]).sum() > 1:
            failed: Mask = domains == domains[row]
        else:  # a node with no more free than that one is no better
            gpu = arrays.cards(np.arange(arrays.height)).free_share().sum(axis=1)
            failed = np.all([free <= free[row] for free in (gpu, *map(arrays.free, (CPU, MEMORY, PODS)))], axis=0)
        self._anchor = None
        self._failed_anchor_nodes = failed if self._failed_anchor_nodes is None else self._failed_anchor_nodes | failed

    def _anchor_key(self, pod: Pod) -> str | None:
        """The label of the domain to which the pod would tie others. It is empty for its node, and None for no tie."""
        session = self._session
        if (pod.constraints is None and not pod.claims) or len(self._job.pods) == 1:
            return None
        unbound = pod.constraints.unbound_claims if pod.constraints else ()
        if undecided := list(filter(session.volumes.is_undecided, unbound)):
            others = (other.constraints for other in self._job.pods.values() if other.uid != pod.uid)
            if any(claim in theirs.unbound_claims for theirs in filter(None, others) for claim in undecided):
                return ""
        if any(claim.allocation is None and claim.is_shared for claim in session.claims.of(pod)):
            return ""
        return session.inter_pod.first_pod_topology_key(pod)

    def _equivalence_key(self, pod: Pod) -> Hashable:
        return self._session.shape_of(pod), self._session.inter_pod.equivalence_key(pod)

    def _whole_cards(self, leaf: SubGroup) -> int:
        """The fewest whole cards that the minimum needs, which is enough to skip the domains that are plainly full."""
        counts = sorted(
            max((request.count for request in pod.shape.gpu_requests if request.share == WHOLE_CARD), default=0)
            for pod in self._job.pending(leaf)
        )
        return sum(counts[: self._job.minimum(leaf)[0] - self._job.size(leaf, self._job.placed)])

    def _place_one_more(self, group: SubGroup, allowed: Mask | None) -> bool:
        if group.sub_groups:
            return any(self._place_step(child, allowed) for child in self._job.open_sub_groups(group))
        failed: set[Hashable] = set()
        for pod in self._job.pending(group):
            if (key := self._equivalence_key(pod)) not in failed and self._place_pod(pod, allowed):
                return True
            failed.add(key)
        return False

    def _place_minimum(self, group: SubGroup, allowed: Mask | None) -> bool:
        job = self._job
        if not group.sub_groups:
            return self._place_minimum_of_leaf(group, allowed)
        lacking = [child for child in job.open_sub_groups(group) if not job.has_min_members(child, job.placed)]
        lacking.sort(key=lambda child: -job.size(child, job.placed))
        wanted = job.minimum(group)[1] - sum(job.has_min_members(child, job.placed) for child in group.sub_groups)
        if not self._place_some(lacking, wanted, lambda child: self._place_step(child, allowed), lambda child: child):
            return False
        while not job.has_min_members(group, job.placed):
            if not self._place_one_more(group, allowed):
                return False
        return True

    def _place_minimum_of_leaf(self, leaf: SubGroup, allowed: Mask | None) -> bool:
        pods = list(self._job.pending(leaf))
        wanted = self._job.minimum(leaf)[0] - self._job.size(leaf, self._job.placed)
        # Rank says who is in the minimum. Among them the largest go first, being the hardest to fit.
        pods[:wanted] = sorted(pods[:wanted], key=lambda pod: self._session.pricing.demand([pod]), reverse=True)
        leaders = [pod.uid for pod in pods[:wanted] if pod.rank >= LEADER_RANK]
        placed = self._place_some(pods, wanted, lambda pod: self._place_pod(pod, allowed), self._equivalence_key)
        if not placed and self.most_placed and _packing_matters(pods):
            placed = self._place_some(pods, wanted, lambda pod: self._pack_pod(pod, allowed), self._equivalence_key)
        return placed and all(self._session.pods[uid].node for uid in leaders)

    def _place_some(
        self, items: Sequence[_Item], wanted: int, place: Callable[[_Item], bool], key_of: Callable[[_Item], object]
    ) -> bool:
        """Place `wanted` of the items. If that fails, try again with those like the first that failed in front."""
        order = list(items)
        tried: list[list[object]] = []
        while len(tried) < _MAX_ORDERS and (keys := list(map(key_of, order))) not in tried:
            tried.append(keys)
            failed: list[object] = []
            left = wanted
            with self._session.statement() as statement:
                for at, item in enumerate(order):
                    if left <= 0 or left > len(order) - at:
                        break
                    if keys[at] in failed:
                        continue
                    if place(item):
                        left -= 1
                    else:
                        failed.append(keys[at])
                if left <= 0:
                    return statement.commit()
            # A pod with affinity to others of its gang fits only after them, so the second order puts it last.
            has_affinity = any(pod.constraints and pod.constraints.affinity for pod in self._job.pods.values())
            goes_last = len(tried) == 1 and has_affinity and keys[-1] not in failed[:1]
            pairs = sorted(zip(keys, order, strict=True), key=lambda pair: (pair[0] in failed[:1]) == goes_last)
            order = [item for _, item in pairs]
        return False

    def _pack_pod(self, pod: Pod, allowed: Mask | None) -> bool:
        """Place the pod so as to leave room for the rest of its gang, whatever the policy or the pod prefers.

        Slices of several cards go on the emptiest ones, since the next such pod needs several cards too.
        """
        cards = CardKey.SPREAD if _has_slices_of_several_cards(pod.shape) else CardKey.BINPACK
        packed = structs.replace(pod.shape, preference=Preference(Policy.BINPACK, (cards,)))
        if placed := self._place_pod(structs.replace(pod, shape=packed), allowed):
            self._session.set_pod(structs.replace(self._session.pods[pod.uid], shape=pod.shape))
        return placed

    def _place_pod(self, pod: Pod, allowed: Mask | None) -> bool:
        self._session.steps.count(STEPS_PER_PLACEMENT)
        self._steps_left -= 1
        key = self._anchor_key(pod)
        if key is not None and self._failed_anchor_nodes is not None:
            allowed = ~self._failed_anchor_nodes if allowed is None else allowed & ~self._failed_anchor_nodes
        if self._steps_left < 0 or not self._place(pod, allowed):
            return False
        if key is not None:
            self._anchor = self._session.pods[pod.uid].node or "", key
        self.most_placed = max(self.most_placed, sum(self._job.placed.values()) - self._placed_before)
        return True


def _has_slices_of_several_cards(shape: Shape) -> bool:
    return any(request.count > 1 and request.share != WHOLE_CARD for request in shape.gpu_requests)


def _packing_matters(pods: list[Pod]) -> bool:
    """Whether the choice of cards and nodes for some of the pods can decide if the others fit."""
    shapes = {pod.shape for pod in pods if pod.shape.gpu_requests}
    return len({shape.gpu_requests for shape in shapes}) > 1 or any(map(_has_slices_of_several_cards, shapes))

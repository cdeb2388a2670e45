"""Places one pod on capacity that is free, or will be, within the limits of its queue and namespace."""

from functools import lru_cache

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Ints, Mask
from aliquot.engine.cards.fit import single_card_fit
from aliquot.engine.filters.pod_counts import NOMINATED_STATES, View
from aliquot.engine.filters.static import capability_needed
from aliquot.engine.placement.shared_claims import barred_from_claims, conflicting_claim
from aliquot.engine.quota.charges import NON_PREEMPTIBLE, kinds_for, price_on
from aliquot.engine.state.session import Session
from aliquot.model.cards import WHOLE_CARD, Card, Load, Share
from aliquot.model.claims import Allocation, ClaimSpec
from aliquot.model.nodes import Node
from aliquot.model.pods import RUNNING, Pod, PodState, Shape
from aliquot.model.queues import Resource
from aliquot.model.selectors import matches_node_terms
from aliquot.model.unschedulable import PodProblem, Reason, SelectorFailure, Unschedulable


def place_pod(session: Session, pod: Pod, allowed: Mask | None, state: PodState) -> bool:
    """Put the pod on the best of the allowed nodes, or change nothing and return False. None allows all nodes.

    As RUNNING it takes capacity that is free now; in any other state, capacity that is free soon.
    """
    if not session.quotas.has_limit_for(pod):
        return place_ignoring_quota(session, pod, session.shape_of(pod), allowed, state)
    now = state is RUNNING
    shape = within_quota(session, pod, now=now)
    with session.statement() as statement:
        # `within_quota` assumes one kind of card, so the charge for the cards really chosen is checked too.
        if shape and place_ignoring_quota(session, pod, shape, allowed, state):
            return not session.exceeded_limit(pod, now=now) and statement.commit()
    return False


def place_ignoring_quota(session: Session, pod: Pod, shape: Shape, allowed: Mask | None, state: PodState) -> bool:
    """`place_pod` without its limits. `shape` is `session.shape_of(pod)`, or what `within_quota` narrows it to."""
    if session.quotas.tree.unschedulable(pod.job.queue) or (pod.claims and claim_failure(session, pod)):
        return False
    now = state is RUNNING
    selection = session.select_now if now else session.select_soon
    allowed = session.ledger.accepting(shape, allowed) if now else allowed
    if session.inter_pod.applies_to(pod):
        allowed = feasible_nodes(session, pod, allowed, View.NOW if now else View.SOON)
    preference = session.inter_pod.preference_scores(pod)
    if session.quotas.models:
        preference = _borrowed_last(session, pod, preference)
    choice = selection.best(shape, allowed, _avoided_last(session, preference) if session.avoided else preference)
    if choice is None:
        return False
    if len(shape.claims) == len(pod.claims):
        session.place_at(pod, choice, state)
        return True
    with session.statement() as statement:  # it joins a claim, whose devices may be kept for others or not yet free
        session.place_at(pod, choice, state)
        return not conflicting_claim(session.claims, session.ledger, pod, now=now) and statement.commit()


def _borrowed_last(session: Session, pod: Pod, preference: Ints | None) -> Ints | None:
    """Rank last the nodes from which a quota of their model could evict the pod, unless it prefers them."""
    if len(prices := session.pricing.by_model(pod)) < 2:
        return preference
    borrowed = session.model_choices.borrowed_nodes(pod.job.queue, prices)
    return (0 if preference is None else preference) - (borrowed << 21)  # less than a preferred term weighs


def _avoided_last(session: Session, preference: Ints | None) -> Ints:
    """Rank the nodes that compaction empties, or has emptied, below all others."""
    ranked = np.zeros(session.ledger.now.height, np.int64) if preference is None else preference.copy()
    for name, lateness in session.avoided.items():
        if session.ledger.node(name):
            ranked[session.row_of(name)] -= lateness << 58
    return ranked


def feasible_nodes(session: Session, pod: Pod, allowed: Mask | None, view: View, *, fixed: bool = False) -> Mask | None:
    """Narrow the allowed nodes to those that pass the inter-pod filters."""
    passing = session.inter_pod.allowed(pod, view, fixed=fixed)
    return allowed if passing is None else passing if allowed is None else allowed & passing


def claim_failure(session: Session, pod: Pod) -> Unschedulable | None:
    """Why the pod's claims keep it off every node, whatever is free. As in Kubernetes, one failing selector does."""
    failures = session.select_soon.static_filters.node_failures
    for at, (key, spec) in enumerate(zip(pod.claims, pod.shape.claims, strict=True)):
        for node, error in sorted(session.pricing.claim_cost(spec).errors.items(), key=str):
            usable = node is None or (session.ledger.node(node) and not failures(pod.shape.nodes)[session.row_of(node)])
            if usable and session.claims.allocation(key) is None:
                return SelectorFailure(Reason.DEVICE_SELECTOR, at, error)
    for name, left in session.shape_of(pod).pod_level_room if pod.shape.pod_level_room else ():
        if left < 0:
            return PodProblem(
                Reason.CLAIM_NOT_READY, f"its spec.resources has too little {name} for its claims' devices"
            )
    return barred_from_claims(session.claims, pod)


def within_quota(session: Session, pod: Pod, *, now: bool) -> Shape | None:
    """The pod's shape, narrowed to the kinds of card on which it exceeds no limit. None if there is no such kind."""
    shape, exceeded_limit = session.shape_of(pod), session.quotas.exceeded_limit
    if shape.claims and (limits := _claim_gpu_limits(session, pod, shape, now=now)):
        shape = structs.replace(shape, claim_gpu_limits=limits)
    if not shape.gpu_requests:
        return None if exceeded_limit(price_on(pod, None), now=now) else shape
    if len(shape.gpu_requests) > 1 and any(request.share.profile for request in shape.gpu_requests):
        return shape  # no one kind would do for all its containers
    kinds = kinds_for(shape, session.ledger.kinds)
    within = frozenset(kind for kind in kinds if not exceeded_limit(price_on(pod, kind), now=now))
    if len(within) == len(kinds) or (not within and len(shape.gpu_requests) > 1):
        return shape  # several containers may cost less than their price, by sharing a card or using unlike ones
    return structs.replace(shape, cards=structs.replace(shape.cards, kinds=within)) if within else None


def _claim_gpu_limits(session: Session, pod: Pod, shape: Shape, *, now: bool) -> tuple[tuple[str, int], ...]:
    """The GPU that limits leave for the pod's claims, by model.

    A limit that the claims cannot reach is left out, so that pods far from their limits still share one shape.
    """
    most, left_by_model = sum(session.pricing.claim_cost(spec).most for spec in shape.claims), dict[str, int]()
    for limit in session.quotas.limits(pod.job.queue, pod.namespace):
        if limit.figure == Resource.GPU or (limit.figure == NON_PREEMPTIBLE + Resource.GPU and not pod.job.preemptible):
            own_cards = (
                0 if limit.is_by_model else session.pricing.least_price([structs.replace(pod, claims=())], limit.of)
            )
            left = max(limit.bound - limit.used(now=now) - own_cards, 0)
            possible = (model for spec in shape.claims for model, _ in session.pricing.claim_cost(spec).by_model)
            for model in filter(limit.counts, possible) if limit.besides else [limit.model]:
                if left < left_by_model.get(model, most):
                    left_by_model[model] = left
    return tuple(sorted(left_by_model.items()))


def nomination_is_valid(session: Session, pod: Pod) -> bool:
    """Whether the capacity kept for the pod will really be there, on a node that it accepts, within its limits."""
    if pod.node is None or (node := session.ledger.node(pod.node)) is None:
        return False
    info, shape = session.ledger.node_info(pod.node), pod.shape
    requested, used = info.soon()
    eligible = session.select_soon.eligible_cards(shape, info.row)
    for at, load in info.loads[pod.uid].items():
        card = node.cards[at]
        is_eligible = eligible[at] or card.resource != shape.cards.resource  # as are its `other_cards`
        if not is_eligible or not fits_beside(pod, card, load, used[at].plus(load, -1)):
            return False
    return (
        (pod.placeholder or not session.select_soon.static_filters.node_failures(shape.nodes)[info.row])
        and (pod.placeholder or node.capability >= capability_needed(shape))
        and all(requested[name] <= node.allocatable.get(name, 0) for name, _ in pod.resources)
        and not session.exceeded_limit(pod)
        and (not pod.claims or _has_its_devices(session, pod, node))
        and ((passing := session.inter_pod.allowed(pod, View.SOON, [pod.uid])) is None or bool(passing[info.row]))
    )


def nominations_are_valid(session: Session, node: str | None) -> bool:
    """Whether all the pods that Aliquot has nominated to the node will fit there."""
    pods = *session.ledger.node_info(node or "").pods.values(), *session.claims.attached_pods()
    nominated = (pod for pod in pods if pod.state in NOMINATED_STATES and not pod.is_foreign_nomination)
    return all(nomination_is_valid(session, pod) for pod in nominated)


def _has_its_devices(session: Session, pod: Pod, node: Node) -> bool:
    for claim, spec in zip(session.claims.of(pod), pod.shape.claims, strict=True):
        if not (claim.allocation and matches_node_terms(claim.allocation.node_selector, node.name, node.labels)):
            return False
        if not (claim.actual or _is_allocatable(session, claim.allocation, spec, node)):
            return False
    return not conflicting_claim(session.claims, session.ledger, pod, now=False)


def _is_allocatable(session: Session, allocation: Allocation, spec: ClaimSpec, node: Node) -> bool:
    """Whether the devices that the engine chose for a claim are still published, and still match it."""
    for result in allocation.results:
        request = spec.alternative(result.request)
        usable = session.claims.devices.matches_on(request.devices, node).usable if request else ()
        if all(use.id != result.device for use in usable):
            return False
    return True


def fits_beside(pod: Pod, card: Card, load: Load, others: Load) -> bool:
    """Whether what a pod takes of a card goes with what others take there."""
    size = Load(card.memory_mib, card.cores, card.slots)
    return others.plus(load).fits(card) and _has_room(load, pod.shape.unshared, size, size.plus(others, -1))


@lru_cache(maxsize=4096)
def _has_room(load: Load, unshared: bool, size: Load, free: Load) -> bool:
    share = Share(load.memory_mib, cores=load.cores) if size.memory_mib else WHOLE_CARD
    # Containers whose compute adds up to all of it are not thereby exclusive.
    return load.slots > 1 or bool(single_card_fit(share, unshared, size, free).fits)

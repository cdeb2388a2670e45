"""Writes pod-deletion-cost, so that a ReplicaSet first deletes the replicas that free a node or card."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from aliquot.engine.view import EngineView
from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.manifests.core.deletion_cost import write_deletion_cost
from aliquot.model.pods import Pod, PodState
from aliquot.scheduler.context import Context

log = logging.getLogger(__name__)

_MAX_WRITES = 50  # in one sync
_GAP = 64  # between neighbours, so that another pod can be put between them with one write
_LOWEST = -1_000_000  # Karpenter adds the cost, over 2**27, to a pod's weight of 1


class DeletionCostWriter:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def sync(self) -> None:
        context = self._context
        for pod, cost in list(self._changes())[:_MAX_WRITES]:
            context.check_may_write()
            try:
                await writes.annotate(context.api, pod, write_deletion_cost(cost))
            except ApiError as error:
                if not error.is_outdated:  # else the next sync sees the change
                    log.warning("deletion cost not written", extra={"pod": pod.key, "error": str(error)})
                    if not error.is_definite:
                        raise

    def _changes(self) -> Iterator[tuple[writes.PodVersion, int | None]]:
        cache = self._context.cache
        view, versions = cache.engine.view, cache.running
        by_owner: dict[str, list[Pod]] = {}
        for pod in filter(None, map(view.pods.get, cache.deletion_costs)):
            if (
                pod.state is PodState.RUNNING
                and pod.uid in versions
                and view.node(pod.node or "")
                and view.cards_of(pod)
            ):
                by_owner.setdefault(pod.owner, []).append(pod)
        for pods in by_owner.values():
            stored = {pod.uid: cache.deletion_costs[pod.uid] for pod in pods}
            if any(cost.is_authors for cost in stored.values()):  # ours beside it would change what it means
                yield from ((versions[uid], None) for uid, cost in stored.items() if cost.ours is not None)
                continue
            present = {uid: cost.ours or 0 for uid, cost in stored.items()}
            order = deletion_order(view, pods, present)
            for pod, cost in zip(order, rising_costs([present[pod.uid] for pod in order]), strict=True):
                if cost != present[pod.uid]:
                    yield versions[pod.uid], cost


def deletion_order(view: EngineView, replicas: Sequence[Pod], present: Mapping[str, int]) -> list[Pod]:
    """Order one owner's replicas: nodes that they alone use, then cards that they alone use, then the rest.

    Within each, what takes the fewest deletions to free is first. Ties keep the order of the `present` costs.
    """
    places = {pod.uid: (pod.node or "", min(view.cards_of(pod))) for pod in replicas}
    on_node, on_card = Counter(node for node, _ in places.values()), Counter(places.values())
    shared_cards: set[tuple[str, int]] = set()
    shared_nodes = {name for name in on_node if (node := view.node(name)) and node.is_kept}
    for name in on_node:
        for other in view.pods_on(name):
            if other.uid not in places and not (other.state.is_leaving or other.is_pinned):
                cards = view.cards_of(other)
                shared_cards.update((name, at) for at in cards)
                shared_nodes.update([name] if cards or other.keeps_node else [])
    least: dict[object, int] = {}  # of the present costs, by node and by card
    for uid, card in places.items():
        for key in (card, card[0]):
            least[key] = min(least.get(key, 0), present[uid])

    def order(pod: Pod) -> tuple[object, ...]:
        node, _ = card = places[pod.uid]
        by_node = (True,) if node in shared_nodes else (False, on_node[node], least[node], node)
        by_card = (True,) if card in shared_cards else (False, on_card[card], least[card], card)
        return by_node, by_card, present[pod.uid], pod.name

    return sorted(replicas, key=order)


def rising_costs(present: Sequence[int]) -> list[int]:
    """Return costs that rise to at most 0, the cost of a pod that has none, and keep most of the present ones."""
    costs, above = list(present), 1
    for at in reversed(range(len(costs))):
        below = costs[at - 1] if at and costs[at - 1] < above - 1 else None
        if costs[at] >= above or (below is not None and costs[at] <= below):
            costs[at] = above - _GAP if below is None else (above + below) // 2
        above = costs[at]
    return costs if above >= min(_LOWEST, -_GAP * len(costs)) else [_GAP * at for at in range(1 - len(costs), 1)]

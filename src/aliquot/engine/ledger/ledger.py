"""Records what each pod holds on every node and card.

The ledger records facts and rejects none: a pod that someone else bound is counted even if it overfills a card. Its
state depends only on the nodes and pods that it holds now.

It has two views. `soon` is the free capacity once the terminating pods are gone and the nominated ones run. `now` is
what is free both then and at this moment, so a pod placed in it takes nothing that is reserved for another.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, attrgetter, sub

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Mask, NodeArrays, NodeUsage
from aliquot.engine.capacity.card_layouts import CardLayout, CardLayouts
from aliquot.engine.dra.claims import ClaimTracker
from aliquot.engine.dra.counters import Counters
from aliquot.engine.ledger.card_inference import infer_cards, named_loads
from aliquot.engine.quota.charges import Charge, Models, charge_for
from aliquot.model.cards import MILLION, Card, CardKind, CardMode, Load, Loads
from aliquot.model.nodes import CPU, MEMORY, Node, PluginCapability
from aliquot.model.pods import RUNNING, STUCK, TERMINATING, Pod, PodState, Shape
from aliquot.model.queues import Amounts

_NO_LOAD = Load()
_CLAIM_KEY, _MODE = attrgetter("claim_key"), attrgetter("mode")


def claimed_load(card: Card, millionths: int) -> Load:
    """Return the load of claims on a card. Any claim takes all its slots, which keeps slices off it."""
    if not millionths:
        return _NO_LOAD
    share = min(millionths, MILLION)
    slots = 1 if card.mode is CardMode.CLAIMED else card.slots
    return Load(card.memory_mib * share // MILLION, card.cores * share // MILLION, slots)


class _Totals:
    """The resources and card loads of some of a node's pods, summed."""

    __slots__ = ("pods", "requested", "used")

    def __init__(self, cards: int) -> None:
        self.pods = 0
        self.requested: dict[str, int] = {}
        self.used = [_NO_LOAD] * cards

    def add(self, pod: Pod, loads: Loads, times: int) -> None:
        self.pods += times
        for resource, amount in pod.resources:
            self.requested[resource] = self.requested.get(resource, 0) + times * amount
        for position, load in loads.items():
            self.used[position] = self.used[position].plus(load, times)


class NodeInfo:
    """One node, its pods and what they use. Pods may be known before their node is, or after it is gone."""

    def __init__(self, claims: ClaimTracker) -> None:
        self.node: Node | None = None
        self.cards: tuple[Card, ...] = ()
        self.is_server = False
        self.is_claimable = False  # a DRA driver publishes some of its cards
        self._claims = claims
        self.row = -1
        self.pods: dict[str, Pod] = {}
        self._clear()

    def soon(self) -> NodeUsage:
        return self._with_claims(self._running_and(self._reserved, self._reserved), self._claims.soon)

    def soon_on(self, position: int) -> Load:
        """Return one card's load in the view `soon`."""
        if self.is_claimable:
            return self.soon()[1][position]
        return self._running.used[position].plus(self._reserved.used[position])

    def now(self) -> NodeUsage:
        if not (self._reserved.pods or self._terminating.pods or self.is_claimable):
            return self._running.requested, self._running.used
        reserved = self._reserved_less_overlap() if self._reserved.pods else self._reserved
        usage = self._running_and(reserved, self._terminating)
        return self._with_claims(usage, self._claims.soon, self._claims.actual)

    def must_end(self) -> list[Pod]:
        """Return the running pods that, each by itself, leave too little for the node's RESERVED placeholders."""
        if not (wanted := self._sum(PodState.RESERVED)).pods or self.node is None:
            return []
        left = {name: self.node.allocatable.get(name, 0) - amount for name, amount in wanted.requested.items()}
        return [
            pod
            for pod in self.pods.values()
            if pod.state is RUNNING
            and (
                any(amount > left.get(name, amount) for name, amount in pod.resources)
                or any(not wanted.used[at].plus(load).fits(self.cards[at]) for at, load in self.loads[pod.uid].items())
            )
        ]

    def actual(self) -> NodeUsage:
        """Return what is in use at this moment, with no reservations."""
        return self._with_claims(self._running_and(self._terminating, self._terminating), self._claims.actual)

    def slices(self, *, now: bool) -> Sequence[Load]:
        """Return each card's load without that of claims."""
        return self._running_and(self._reserved, self._terminating if now else self._reserved)[1]

    def claimed(self, *views: Counters) -> list[Load]:
        """Return each card's load from claims: the largest in any of the views."""
        keys = [card.claim_key for card in self.cards]
        drawn = zip(*[map(counters.drawn, keys) for counters in views], strict=True)
        return list(map(claimed_load, self.cards, map(max, drawn)))

    def claim_loads(self, pod: Pod) -> Iterator[tuple[str, int, Load]]:
        """Yield the claim, the card's position and the load, for each card that the pod's claims use."""
        positions = {card.claim_key: at for at, card in enumerate(self.cards) if card.claim_key} if pod.claims else {}
        for claim in self._claims.of(pod):
            for use in claim.uses:
                if (at := positions.get(use.card)) is not None:
                    yield claim.key, at, claimed_load(self.cards[at], max(use.cost, 1))

    def charge_of(self, pod: Pod) -> Charge:
        """Return the pod's charge for its slices and whole cards, without its claims."""
        return charge_for(pod, self.cards, self.loads[pod.uid])

    def cards_of(self, pod: Pod) -> set[int]:
        """Return the positions of the cards that the pod uses, directly or through a claim."""
        sliced = set(self.loads.get(pod.uid, ()))
        return sliced.union(at for _, at, _ in self.claim_loads(pod)) if pod.claims else sliced

    def set_node(self, node: Node | None, row: int) -> None:
        self.node, self.row, self.cards = node, row, node.cards if node else ()
        self.is_server = CardMode.REMOTE in map(_MODE, self.cards)
        self.is_claimable = any(map(_CLAIM_KEY, self.cards))
        self._recompute()

    def reinfer_cards(self) -> bool:
        """Infer the pods' cards again after claims have changed. Returns False if every pod names its cards."""
        if moved := self._is_inferring:
            self._recompute()
        return moved

    def replace(self, before: Pod | None, after: Pod | None) -> bool:
        """Add, change or remove a pod. Returns True if the other pods' cards were inferred again."""
        moved, named = False, None
        if before is not None:
            del self.pods[before.uid]
            loads = self.loads.pop(before.uid)
            if after and after.card_uses is before.card_uses and not (self._is_inferring or after.lacks_grant):
                named = loads  # only its state has changed, as a victim's does
            self._totals_for(before).add(before, loads, -1)
            moved = bool(loads) and self._is_inferring
        if after is not None:
            self.pods[after.uid] = after
            if named is None:
                named = named_loads(self.cards, self._as_counted(after)) if self.node else {}
            self.loads[after.uid] = named or {}
            self._totals_for(after).add(after, named or {}, 1)
            moved |= named is None or (bool(named) and self._is_inferring)
        if moved:
            self._recompute()
        return moved

    def discard(self, uid: str) -> None:
        self.pods.pop(uid, None)
        self._recompute()

    def _sum(self, state: PodState) -> _Totals:
        totals = _Totals(len(self.cards))
        for pod in self.pods.values():
            if pod.state is state:
                totals.add(pod, self.loads[pod.uid], 1)
        return totals

    def _reserved_less_overlap(self) -> _Totals:
        """Return what is reserved, less what RESERVED placeholders will get from the pods that must end for them.

        So other pods may start in the rest of a card or a node, which delays nobody.
        """
        if not (ending := self.must_end()):
            return self._reserved
        freed, wanted, totals = _Totals(len(self.cards)), self._sum(PodState.RESERVED), _Totals(len(self.cards))
        for pod in ending:
            freed.add(pod, self.loads[pod.uid], 1)
        totals.pods = self._reserved.pods
        totals.requested = {
            name: amount - min(wanted.requested.get(name, 0), freed.requested.get(name, 0))
            for name, amount in self._reserved.requested.items()
        }
        overlaps = (Load(*map(min, a, b)) for a, b in zip(wanted.used, freed.used, strict=True))
        totals.used = [load.plus(overlap, -1) for load, overlap in zip(self._reserved.used, overlaps, strict=True)]
        return totals

    def _as_counted(self, pod: Pod) -> Pod:
        return structs.replace(pod, card_uses=()) if pod.lacks_grant and pod.waits_for_grant_on(self.node) else pod

    def _with_claims(self, usage: NodeUsage, *views: Counters) -> NodeUsage:
        return (usage[0], list(map(Load.plus, usage[1], self.claimed(*views)))) if self.is_claimable else usage

    def _totals_for(self, pod: Pod) -> _Totals:
        if pod.state is RUNNING or pod.state is STUCK:
            return self._running
        return self._terminating if pod.state is TERMINATING else self._reserved

    def _running_and(self, one: _Totals, other: _Totals) -> NodeUsage:
        """Return the usage of the running pods, plus the larger of two other totals."""
        running = self._running
        if not (one.pods or other.pods):
            return running.requested, running.used
        requested = dict(running.requested)
        for name in one.requested.keys() | other.requested.keys():
            requested[name] = requested.get(name, 0) + max(one.requested.get(name, 0), other.requested.get(name, 0))
        extra = one.used
        if one is not other:
            extra = [a if a == b else Load(*map(max, a, b)) for a, b in zip(extra, other.used, strict=True)]
        return requested, [a if b == _NO_LOAD else a.plus(b) for a, b in zip(running.used, extra, strict=True)]

    def _clear(self) -> None:
        count = len(self.cards)
        self._running, self._terminating, self._reserved = _Totals(count), _Totals(count), _Totals(count)
        self.loads: dict[str, Loads] = {}  # by pod UID
        self._is_inferring = False  # some pod does not name its cards, so any change may move it to others

    def _recompute(self) -> None:
        """Rebuild every load and total. Bound pods come first, so that no reservation moves their inferred cards."""
        self._clear()
        if not self.pods:
            return
        cards, counted = self.cards, list(map(self._as_counted, self.pods.values()))
        self._is_inferring = any(named_loads(cards, pod) is None for pod in counted)
        for reserved in (False, True):
            pods = [pod for pod in counted if pod.state.is_reservation == reserved]
            claims = self._claims.soon if reserved else self._claims.actual
            self.loads |= infer_cards(cards, pods, self._with_claims(({}, self._running.used), claims)[1])
            for pod in pods:
                self._totals_for(pod).add(pod, self.loads[pod.uid], 1)


class Ledger:
    """The `NodeInfo` of every node, and the arrays of both views."""

    def __init__(
        self, claims: ClaimTracker, on_charge: Callable[[Pod, Charge], None], on_supply: Callable[[Models, int], None]
    ) -> None:
        """`on_charge` is called with a pod's charge whenever that may have changed.

        `on_supply` is called with cards by model, and with 1 as they join the supply or -1 as they leave it.
        """
        self._layouts = CardLayouts()
        infos: dict[str, NodeInfo] = {}
        self.now = NodeArrays(lambda name: infos[name].now(), self._layouts.kinds)
        self.soon = NodeArrays(lambda name: infos[name].soon(), self._layouts.kinds)
        self.kinds: frozenset[CardKind] = frozenset()  # of the cards in service
        self._kind_counts: Counter[CardKind] = Counter()
        self.supply: Amounts = (0, 0, 0)
        self.nodes_version = 0  # changes with any node or published device
        self.awaiting_agent: set[str] = set()  # nodes whose cards count as capacity, but take no pod right now
        self._claims = claims
        self._on_charge = on_charge
        self._on_supply = on_supply
        self._infos = infos

    def node_info(self, node: str) -> NodeInfo:
        return self._infos[node]

    def node(self, name: str) -> Node | None:
        info = self._infos.get(name)
        return info.node if info else None

    def node_infos(self) -> Iterator[NodeInfo]:
        """Return the info of every known node, in order of name."""
        return (self._infos[self.now.node(row).name] for row in self.now.rows().tolist())

    def accepting(self, shape: Shape, allowed: Mask | None) -> Mask | None:
        """Narrow `allowed` to the nodes that a pod of this shape may be bound to right now. None means all."""
        if not (self.awaiting_agent and shape.asks_for_nvidia):
            return allowed
        mask = np.ones(self.now.height, np.bool_) if allowed is None else allowed.copy()
        mask[[self._infos[name].row for name in self.awaiting_agent]] = False
        return mask

    def awaits_agent(self, pod: Pod) -> bool:
        """Whether the pod needs the agent, and is placed on a node whose agent is away."""
        return pod.node in self.awaiting_agent and pod.shape.asks_for_nvidia

    def set_node(self, name: str, node: Node | None) -> None:
        info = self._get_or_add(name)
        self.awaiting_agent.discard(name)
        if node is not None and not node.accepting and node.capability is PluginCapability.SLICES:
            self.awaiting_agent.add(name)
        if info.node is not None:
            self._count_supply(info.node, self._layouts.intern(info.cards), -1)
        layout = self._layouts.intern(node.cards if node else ())
        if node is not None:
            self._count_supply(node, layout, 1)
        for arrays in (self.now, self.soon):  # they are changed in step, so their rows agree
            row = arrays.allocate_row() if info.node is None else info.row
            if node is None:
                arrays.release_row(row)
            else:
                arrays.set_node(row, node, layout)
        info.set_node(node, row)
        self.nodes_version += 1
        self._publish(name, info, info.pods.values())

    def replace(self, before: Pod | None, after: Pod | None) -> bool:
        """Add, change or remove a pod, placed or not. Returns True if other pods' inferred cards may have changed."""
        old, new = before and before.node, after and after.node
        if old and old == new:
            return self._replace_on(old, before, after)
        moved = self._replace_on(old, before, None) if old else False
        return (self._replace_on(new, None, after) or moved) if new else moved

    def discard(self, pod: Pod) -> None:
        """Remove a pod that `replace` may have half recorded, and count its node anew."""
        if pod.node and (info := self._infos.get(pod.node)) is not None:
            info.discard(pod.uid)
            self._publish(pod.node, info, info.pods.values())

    def refresh_devices(self, name: str) -> None:
        """Update a node after claims have taken or freed its devices, or its devices have changed."""
        if (info := self._infos.get(name)) is not None:
            self._publish(name, info, info.pods.values() if info.reinfer_cards() else ())

    def record_pool_change(self, names: Iterable[str]) -> None:
        """Record a change of the published devices, and update the nodes that it concerns."""
        self.nodes_version += 1
        for name in names:
            self.refresh_devices(name)

    def recharge(self, pod: Pod) -> None:
        self._on_charge(pod, self._infos[pod.node or ""].charge_of(pod))

    def _replace_on(self, name: str, before: Pod | None, after: Pod | None) -> bool:
        info = self._get_or_add(name)
        recomputed = info.replace(before, after)
        self._publish(name, info, info.pods.values() if recomputed else (after,) if after else ())
        return recomputed

    def _get_or_add(self, name: str) -> NodeInfo:
        return self._infos.get(name) or self._infos.setdefault(name, NodeInfo(self._claims))

    def _count_supply(self, node: Node, layout: CardLayout, times: int) -> None:
        for kind, count in layout.kinds.items():
            self._kind_counts[kind] += times * count
            if self._kind_counts[kind] <= count:
                self.kinds = frozenset(+self._kind_counts)
        if node.ready:
            supply = (layout.supply, node.allocatable.get(CPU, 0), node.allocatable.get(MEMORY, 0))
            self.supply = tuple(map(add if times > 0 else sub, self.supply, supply))
            self._on_supply(layout.supply_by_model, times)

    def _publish(self, name: str, info: NodeInfo, recharged: Iterable[Pod]) -> None:
        for pod in recharged:
            self._on_charge(pod, info.charge_of(pod))
        if info.is_server or self._claims.servers_in_local_use:
            self._claims.set_local_use(name, info.is_server and any(load.slots for load in info.now()[1]))
        if info.node is not None:
            self.now.touch(info.row)
            self.soon.touch(info.row)
        elif not info.pods:
            del self._infos[name]

"""The engine's front: events go in, placements come out."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aliquot.engine.backlog import Backlog
from aliquot.engine.ledger import Ledger
from aliquot.engine.mix import Mix
from aliquot.engine.placer import Placer
from aliquot.engine.repulsion import Domains, Repellers
from aliquot.engine.shortfall import shortfall
from aliquot.model.nodes import Node
from aliquot.model.pods import Placement, Pod, Shape
from aliquot.model.policy import Policy
from aliquot.model.refusals import Refusal


class _Need(NamedTuple):
    """All that decides whether a pod fits. If one pod with this need is refused, so are the others."""

    shape: Shape
    barred: Domains


class Engine:
    def __init__(self, policy: Policy = Policy.DEFAULT) -> None:
        self.ledger = Ledger()
        self._placer = Placer(self.ledger.columns, policy)
        self._repellers = Repellers(self.ledger)
        self._mix = Mix()
        self._backlog: Backlog[_Need] = Backlog()
        self._freed_seen = 0

    @property
    def waiting(self) -> dict[str, Pod]:
        return self._backlog.pods

    @property
    def busy(self) -> bool:
        """Whether `decide` has anything to try."""
        return self._backlog.has_due or (self._backlog.has_parked and self._freed_seen != self.ledger.freed)

    def is_due(self, uid: str) -> bool:
        """Whether the pod waits only for its turn to be tried."""
        return self._backlog.is_due(uid)

    def set_node(self, node: Node) -> None:
        self.ledger.set_node(node)

    def remove_node(self, name: str) -> None:
        self.ledger.remove_node(name)

    def set_pod(self, pod: Pod) -> None:
        """Take the pod as it is now. Setting a placed pod as unbound gives its place back."""
        known = self.ledger.pods.get(pod.uid) or self._backlog.pods.get(pod.uid)
        if known == pod:
            return
        if known is None or known.shape != pod.shape:
            self._mix.count(pod.shape, 1)
            if known is not None:
                self._mix.count(known.shape, -1)
        self._take_out(pod.uid)
        if pod.node is None:
            self._backlog.add(pod)
        else:
            self.ledger.add(pod)
            self._repellers.add(pod)

    def remove_pod(self, uid: str) -> None:
        if (pod := self._take_out(uid)) is not None:
            self._mix.count(pod.shape, -1)

    def reweigh(self) -> None:
        """Take the packing weights from the current pods now, without waiting for them to drift."""
        self._placer.set_weights(self._mix.weigh())

    def decide(self, most: int | None = None) -> list[Placement]:
        """Try up to `most` waiting pods, in turn. The ledger counts each placement at once."""
        if self._mix.drifted:
            self.reweigh()
        placements = []
        tries = 0
        while tries != most and self._anything_due():
            tries += 1
            pod = self._backlog.next_due()
            need = self._need(pod)
            allowed = self._repellers.allowed(need.barred)
            place = None if self._backlog.is_parked_for(need) else self._placer.best(pod.shape, allowed)
            if place is None:
                self._backlog.park(pod.uid, need)
            else:
                placements.append(place.given_to(pod))
                self.set_pod(placements[-1].bound_pod())
        return placements

    def refusals(self, uids: Iterable[str]) -> Iterator[tuple[list[Pod], Refusal]]:
        """Why these pods wait, a group at a time. Pods that have not been tried yet, or would fit, are left out."""
        groups: dict[_Need | Refusal, list[Pod]] = {}
        for uid in uids:
            if (pod := self._backlog.pods.get(uid)) is not None and not self._backlog.is_due(uid):
                groups.setdefault(pod.blocked or self._need(pod), []).append(pod)
        for cause, pods in groups.items():
            if isinstance(cause, Refusal):
                yield pods, cause
            elif found := shortfall(
                self.ledger.columns, self._placer, cause.shape, self._repellers.allowed(cause.barred)
            ):
                yield pods, found

    def _anything_due(self) -> bool:
        if self._freed_seen != self.ledger.freed:
            self._freed_seen = self.ledger.freed
            # The barred domains may have changed too, so those pods are simply tried again.
            self._backlog.wake(lambda need: bool(need.barred) or self._placer.best(need.shape) is not None)
        return self._backlog.has_due

    def _need(self, pod: Pod) -> _Need:
        return _Need(pod.shape, self._repellers.barred(pod))

    def _take_out(self, uid: str) -> Pod | None:
        if uid in self.ledger.pods:
            pod = self.ledger.remove(uid)
            self._repellers.remove(pod)
            return pod
        return self._backlog.remove(uid) if uid in self._backlog.pods else None

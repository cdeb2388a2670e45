"""All that the engine knows of nodes, pods and queues. A pod changes in one way only, which a what-if can undo."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aliquot.engine.charges import Charge, kinds_for, price_on
from aliquot.engine.crew import Crew
from aliquot.engine.ledger import Ledger
from aliquot.engine.placer import Placer
from aliquot.engine.quotas import Quotas
from aliquot.engine.repulsion import Repellers
from aliquot.model.cards import CardKind
from aliquot.model.pods import Pod, State
from aliquot.model.policy import Policy
from aliquot.model.queues import Amounts, Resource


class WhatIf:
    def __init__(self, journal: list[tuple[str, Pod | None]]) -> None:
        self.kept = False
        self.start = len(journal)
        self._journal = journal

    def keep(self) -> bool:
        self.kept = True
        return True

    def originals(self) -> dict[str, Pod | None]:
        """Each pod that has been changed, as it was when the what-if began."""
        originals: dict[str, Pod | None] = {}
        for uid, before in self._journal[self.start :]:
            originals.setdefault(uid, before)
        return originals


class World:
    def __init__(self, policy: Policy) -> None:
        self.time = 0.0
        self.quotas = Quotas()
        self.ledger = Ledger(self.quotas.charge)
        self.now = Placer(self.ledger.now, policy)
        self.soon = Placer(self.ledger.soon, policy)
        self.repellers = Repellers(self.ledger)
        self.pods: dict[str, Pod] = {}
        self.crews: dict[str, Crew] = {}
        self.in_state: list[dict[str, Pod]] = [{} for _ in State]
        self.evictable: dict[str | None, dict[int, dict[str, Pod]]] = {}  # running pods by queue, priority and UID
        self.displaceable: dict[str | None, dict[int, dict[str, Pod]]] = {}  # likewise, nominated pods
        self._priced_on: frozenset[CardKind] = frozenset()
        self._journal: list[tuple[str, Pod | None]] = []
        self._depth = 0

    def put(self, pod: Pod) -> bool:
        """Whether the guess about other pods' cards may have moved."""
        return self._set(pod.uid, pod)

    def drop(self, uid: str) -> bool:
        return self._set(uid, None)

    @contextmanager
    def what_if(self) -> Iterator[WhatIf]:
        """Undoes every change, newest first, unless kept. What an inner one keeps, an outer one can still undo."""
        trial = WhatIf(self._journal)
        self._depth += 1
        try:
            yield trial
        finally:
            self._depth -= 1
            while not trial.kept and len(self._journal) > trial.start:
                self._apply(*self._journal.pop())
            if not self._depth:
                self._journal.clear()

    def least_price(self, pod: Pod, figure: Callable[[Charge], int]) -> int:
        """Of one figure, on whichever kind of card makes it least."""
        kinds = kinds_for(pod.shape, self.ledger.kinds)
        return min((figure(price_on(pod, kind)) for kind in kinds), default=figure(price_on(pod, None)))

    def price(self, pod: Pod) -> Charge:
        """A waiting pod's demand: its cost on the smallest card that could take it."""
        return price_on(pod, next(iter(kinds_for(pod.shape, self.ledger.kinds)), None))

    def demand(self, pods: list[Pod]) -> Amounts:
        charges = [self.quotas.charges.get(pod.uid) or self.price(pod) for pod in pods]
        return tuple(sum(charge.figures[resource] for charge in charges) for resource in Resource)

    def divide(self) -> bool:
        """Bring prices and fair shares up to date. Whether the shares changed."""
        if self._priced_on != self.ledger.kinds.keys():
            self._priced_on = frozenset(self.ledger.kinds)
            for pod in self.in_state[State.WAITING].values():
                self._charge_demand(pod)
        return bool(self.quotas.tallies) and self.quotas.divide(self.ledger.supply)

    def _set(self, uid: str, pod: Pod | None) -> bool:
        if self._depth:
            self._journal.append((uid, self.pods.get(uid)))
        return self._apply(uid, pod)

    def _apply(self, uid: str, pod: Pod | None) -> bool:
        before = self.pods.pop(uid, None)
        if before is not None:
            self._index(before, -1)
            self.quotas.charge(uid, None)
        moved = self.ledger.replace(before, pod)
        if pod is not None:
            self.pods[uid] = pod
            self._index(pod, 1)
            if pod.state is State.WAITING:
                self._charge_demand(pod)
        if before is not None and before.job_key in self.crews and not self.crews[before.job_key].pods:
            del self.crews[before.job_key]
        return moved

    def _charge_demand(self, pod: Pod) -> None:
        if pod.job.queue is not None and pod.blocked is None:
            self.quotas.charge(pod.uid, self.price(pod))

    def _index(self, pod: Pod, times: int) -> None:
        shelves = [self.in_state[pod.state]]
        if pod.evictable and pod.state in (State.RUNNING, State.NOMINATED):
            by_queue = self.evictable if pod.state is State.RUNNING else self.displaceable
            shelves.append(by_queue.setdefault(pod.job.queue, {}).setdefault(pod.priority, {}))
        for shelf in shelves:
            if times > 0:
                shelf[pod.uid] = pod
            else:
                del shelf[pod.uid]
        if pod.repulsions and pod.node is not None:
            (self.repellers.add if times > 0 else self.repellers.remove)(pod)
        if not pod.placeholder:
            if pod.job_key not in self.crews:
                self.crews[pod.job_key] = Crew(pod.job_key)
            self.crews[pod.job_key].count(pod, times)

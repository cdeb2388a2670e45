"""The one record of capacity that is kept for pods that do not run yet, and the register of all such records.

The capacity itself is held in the ledger, by nominated pods or by placeholders. A record says whose it is, until when,
and who may take it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aliquot.engine.placement.pod import nomination_is_valid
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod
from aliquot.model.reservations import ReservationKind as Kind
from aliquot.model.reservations import ReservationSummary


@dataclass(slots=True, eq=False)
class Reservation:
    """Capacity for pods that start together."""

    kind: Kind
    owner: str
    uids: list[str]  # of the pods that hold it in the ledger
    expires: float = math.inf
    yields_to: Callable[[JobInfo], bool] = lambda _: False  # who may override it
    not_before: float = 0.0  # when its pods may start
    anywhere: bool = False  # nothing was evicted for it, so any node will do
    search_at: float = 0.0  # when free capacity is next sought for all its pods together
    evicted_at: float | None = None  # when pods were evicted for it, where that matters
    victims: frozenset[str] = frozenset()  # their UIDs, unless an earlier scheduler evicted them


class Reservations:
    """Every reservation, by kind and owner. One whose pods have all gone counts for nothing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._records: dict[Kind, dict[str, list[Reservation]]] = {kind: {} for kind in Kind}
        self._moves = self._records[Kind.MOVE]

    def add(self, reservation: Reservation) -> Reservation:
        self._records[reservation.kind].setdefault(reservation.owner, []).append(reservation)
        return reservation

    def of_owner(self, owner: str, *kinds: Kind) -> list[Reservation]:
        """The owner's reservations of these kinds, oldest first within each."""
        return [each for kind in kinds for each in self._records[kind].get(owner, ())]

    def has_move_for(self, owner: str) -> bool:
        """Whether capacity is kept for a replacement that this controller will create."""
        return bool(self._moves.get(owner))

    def of_kinds(self, *kinds: Kind) -> list[Reservation]:
        return [each for kind in kinds for _, owned in sorted(self._records[kind].items()) for each in owned]

    def pods(self, reservation: Reservation) -> list[Pod]:
        """The pods that still hold capacity for it."""
        pods = map(self._session.pods.get, reservation.uids)
        return [pod for pod in pods if pod is not None and pod.state.is_reservation]

    def release(self, reservation: Reservation) -> list[Pod]:
        """End the reservation. Its placeholders are removed, and its nominees are made pending and returned."""
        by_owner = self._records[reservation.kind]
        by_owner[reservation.owner].remove(reservation)
        if not by_owner[reservation.owner]:
            del by_owner[reservation.owner]
        pods = self.pods(reservation)
        for pod in pods:
            if pod.placeholder:
                self._session.remove_pod(pod.uid)
            else:
                self._session.unplace(pod)
        return [pod for pod in pods if not pod.placeholder]

    def add_foreign(self, placeholder: Pod) -> None:
        """Record another scheduler's nomination. As in Kubernetes, only a higher priority may override it."""
        uid, priority = placeholder.uid, placeholder.priority
        if not self.of_owner(uid, Kind.FOREIGN):
            self.add(Reservation(Kind.FOREIGN, uid, [uid], yields_to=lambda job: job.priority > priority))

    def overridable_by(self, job: JobInfo) -> list[Pod]:
        """The placeholders whose capacity the job may take."""
        reservations = self.of_kinds(Kind.FOREIGN, Kind.STARVATION)
        return [pod for each in reservations if (pods := self.pods(each)) and each.yields_to(job) for pod in pods]

    def override(self, placeholders: list[Pod], schedule: Callable[[], bool]) -> bool:
        """Call `schedule` without the placeholders. A foreign one that then does not fit is dropped, as it will be."""
        with self._without(placeholders):
            if not schedule():
                return False
        for pod in placeholders:
            if pod.is_foreign_nomination and not nomination_is_valid(self._session, pod):
                self._session.remove_pod(pod.uid)
        return True

    @contextmanager
    def suspended(self, kind: Kind) -> Iterator[None]:
        """Free the capacity of the placeholders of this kind for the length of a `with` block."""
        with self._without([pod for each in self.of_kinds(kind) for pod in self.pods(each)]):
            yield

    def summaries(self) -> list[ReservationSummary]:
        live = ((each, tuple(self.pods(each))) for each in self.of_kinds(*Kind))
        return [ReservationSummary(each.kind, each.owner, each.expires, pods) for each, pods in live if pods]

    @contextmanager
    def _without(self, placeholders: list[Pod]) -> Iterator[None]:
        for pod in placeholders:
            self._session.remove_pod(pod.uid)
        try:
            yield
        finally:
            for pod in placeholders:
                self._session.set_pod(pod)

"""Which cards are out of service after a fault, and when each may come back.

The driver reports an Xid once, so the marks are kept on disk. A reboot resets the cards, and clears the marks.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from aliquot.agent.host.files import VERSION, Versioned, read_versioned, write_whole
from aliquot.manifests.dialects.mig import instance_of
from aliquot.model.cards import Card, CardMode, MigPlacement
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

# For a driver that cannot say what a card needs: the Xids after which NVIDIA's catalogue has it reset or rebooted.
XIDS_THAT_NEED_A_RESET = frozenset({46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158})
RESET = "a reset"

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LONGEST_SECONDS = 3600  # the longest wait, and how long a fault counts against a card that has come back
_MOST_LATER_CAUSES = 4


class _Instance(Struct, frozen=True):
    uuid: str
    profile: str
    memory_mib: int
    site: MigPlacement | None


class _Mark(Struct, frozen=True):
    index: int
    model: str
    memory_mib: int
    cause: str  # the first since it was last in service
    seconds: float  # how long the card must go without a fault
    until: float  # on the monotonic clock, which is the same for every process of one boot
    out: bool = True
    instances: list[_Instance] | None = None  # a list where the card is in MIG mode
    later_causes: tuple[str, ...] = ()
    needs: str = ""  # what must be done before it comes back, such as RESET

    def __str__(self) -> str:
        causes = ", ".join(filter(None, (self.cause, *self.later_causes)))
        return "; ".join(filter(None, (causes, self.needs and f"the card needs {self.needs}")))


class _Marks(Versioned, frozen=True):
    boot_id: str
    cards: dict[str, _Mark]


class Faults:
    def __init__(self, folder: Path | None, recovery_seconds: float) -> None:
        """With no folder, the marks end with the process."""
        self._path = folder / "faults.json" if folder else None
        self._seconds = recovery_seconds
        self._boot_id = _BOOT_ID.read_text().strip()
        self._marks: dict[str, _Mark] = {}
        try:
            stored = read_versioned(self._path, _Marks) if self._path else None
        except AliquotError as error:
            log.warning("marks ignored", extra={"error": str(error)})
        else:
            self._marks = stored.cards if stored and stored.boot_id == self._boot_id else {}

    def is_out(self, uuid: str) -> bool:
        return uuid in self._marks and self._marks[uuid].out

    def causes(self) -> dict[str, str]:
        """Why each card that is out is so, by UUID."""
        return {uuid: str(mark) for uuid, mark in self._marks.items() if mark.out}

    def cards(self) -> Iterator[Card]:
        """Yield the cards that are out, with their instances. A lost card is described from its mark."""
        for uuid, mark in self._marks.items():
            if mark.out:
                mode = CardMode.SLICED if mark.instances is None else CardMode.DIVIDED
                card = Card(uuid, mark.index, mark.model, mark.memory_mib, healthy=False, mode=mode, cause=str(mark))
                yield card
                yield from (instance_of(card, *structs.astuple(each)) for each in mark.instances or ())

    def mark(self, card: Card, cause: str, now: float, instances: Sequence[Card] = (), needs: str = "") -> None:
        """Withdraw a card, or note a further fault. One that fails soon after coming back stays out twice as long.

        `cause` is empty where the driver only says what the card needs.
        """
        uuid = card.uuid or ""
        last = self._marks.get(uuid)
        if last and last.out:
            later = [each for each in dict.fromkeys([*last.later_causes, cause]) if each and each != last.cause]
            mark = structs.replace(last, until=now + last.seconds, later_causes=tuple(later[:_MOST_LATER_CAUSES]))
        else:
            relapsed = last is not None and now < last.until + _LONGEST_SECONDS
            seconds = max(self._seconds, min(2 * last.seconds, _LONGEST_SECONDS) if last and relapsed else 0)
            mark = _Mark(card.index, card.model, card.memory_mib, cause, seconds, now + seconds)
            log.error("card withdrawn", extra={"uuid": uuid, "cause": cause, "needs": needs, "seconds": seconds})
        if card.mode is CardMode.DIVIDED:
            mark = structs.replace(mark, instances=msgspec.convert(instances, list[_Instance], from_attributes=True))
        self._store(uuid, structs.replace(mark, needs=needs or mark.needs))

    def clear_need(self, uuid: str) -> None:
        """Note that the driver says the card needs nothing."""
        if self.is_out(uuid) and (mark := self._marks[uuid]).needs:
            cause = mark.cause or f"it needed {mark.needs}, and now waits for --recovery-seconds"
            self._store(uuid, structs.replace(mark, cause=cause, needs=""))

    def recover(self, uuid: str, now: float) -> bool:
        """Return a card that answers to service, if it needs nothing and its wait is over. True if it did."""
        if not self.is_out(uuid) or self._marks[uuid].needs or now < self._marks[uuid].until:
            return False
        log.info("card back in service", extra={"uuid": uuid})
        self._store(uuid, structs.replace(self._marks[uuid], out=False))
        return True

    def _store(self, uuid: str, mark: _Mark) -> None:
        self._marks[uuid] = mark
        if self._path is None:
            return
        try:
            write_whole(self._path, msgspec.json.encode(_Marks(VERSION, self._boot_id, self._marks)))
        except OSError as error:
            log.error("cannot save the marks", extra={"error": str(error)})

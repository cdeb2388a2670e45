"""Which cards are out of service after a fault, and when each may come back.

The driver reports an Xid once, so the marks are kept on disk. A reboot resets the cards, and clears the marks.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from aliquot.agent.files import VERSION, Versioned, read_versioned, write_whole
from aliquot.manifests.mig import instance_of
from aliquot.model.cards import Card, Mode, Site
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LONGEST_SECONDS = 3600  # the longest wait, and how long a fault counts against a card that has come back


class _Instance(Struct, frozen=True):
    uuid: str
    profile: str
    memory_mib: int
    site: Site | None


class _Mark(Struct, frozen=True):
    index: int
    model: str
    memory_mib: int
    cause: str
    seconds: float  # how long the card must go without a fault
    until: float  # on the monotonic clock, which is the same for every process of one boot
    out: bool = True
    instances: list[_Instance] | None = None  # a list where the card is in MIG mode


class _Marks(Versioned, frozen=True):
    boot_id: str
    cards: dict[str, _Mark]


class Faults:
    def __init__(self, folder: Path, recovery_seconds: float) -> None:
        self._path = folder / "faults.json"
        self._seconds = recovery_seconds
        self._boot_id = _BOOT_ID.read_text().strip()
        self._marks: dict[str, _Mark] = {}
        try:
            stored = read_versioned(self._path, _Marks)
        except AliquotError as error:
            log.warning("marks ignored", extra={"error": str(error)})
        else:
            self._marks = stored.cards if stored and stored.boot_id == self._boot_id else {}

    def is_out(self, uuid: str) -> bool:
        return uuid in self._marks and self._marks[uuid].out

    def cards(self) -> Iterator[Card]:
        """Those that are out, with their instances. A lost card cannot describe itself, so its mark does."""
        for uuid, mark in self._marks.items():
            if mark.out:
                mode = Mode.SLICED if mark.instances is None else Mode.DIVIDED
                yield (card := Card(uuid, mark.index, mark.model, mark.memory_mib, healthy=False, mode=mode))
                yield from (instance_of(card, *structs.astuple(each)) for each in mark.instances or ())

    def mark(self, card: Card, cause: str, now: float, instances: Sequence[Card] = ()) -> None:
        """A card that fails again soon after coming back stays out twice as long."""
        uuid = card.uuid or ""
        last = self._marks.get(uuid)
        if last and last.out:
            seconds = last.seconds
        else:
            relapsed = last is not None and now < last.until + _LONGEST_SECONDS
            seconds = max(self._seconds, min(2 * last.seconds, _LONGEST_SECONDS) if last and relapsed else 0)
            log.error("card withdrawn", extra={"uuid": uuid, "cause": cause, "seconds": seconds})
        mark = _Mark(card.index, card.model, card.memory_mib, cause, seconds, now + seconds)
        if card.mode is Mode.DIVIDED:
            mark = structs.replace(mark, instances=msgspec.convert(instances, list[_Instance], from_attributes=True))
        self._marks[uuid] = mark
        self._save()

    def recover(self, uuid: str, now: float) -> bool:
        """For a card that answers. Whether it has just come back."""
        if not self.is_out(uuid) or now < self._marks[uuid].until:
            return False
        self._marks[uuid] = structs.replace(self._marks[uuid], out=False)
        log.info("card back in service", extra={"uuid": uuid})
        self._save()
        return True

    def _save(self) -> None:
        try:
            write_whole(self._path, msgspec.json.encode(_Marks(VERSION, self._boot_id, self._marks)))
        except OSError as error:
            log.error("cannot save the marks", extra={"error": str(error)})

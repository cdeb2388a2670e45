"""Keeps memory that is held outside any grant out of new grants, by offering less of the card."""

from collections.abc import Mapping

from msgspec import structs

from aliquot.agent.grant_check import Cards
from aliquot.model.cards import Card

# Each change is a write to the node, so small ones are passed over.
_STEP_MIB = 64
_WORTH_RELEASING = 0.9


class UnaccountedMemory:
    def __init__(self) -> None:
        self._last: Mapping[str, int] = {}
        self._mib: dict[str, int] = {}

    def observe(self, outside_bytes: Mapping[str, int]) -> bool:
        """Record the memory outside grants. Returns True if the offer changes.

        Memory must be seen twice, since a pod's processes can outlast it by a moment.
        """
        before = dict(self._mib)
        for uuid, size in outside_bytes.items():
            mib = -(-min(size, self._last.get(uuid, size)) // (_STEP_MIB << 20)) * _STEP_MIB
            withheld = self._mib.get(uuid, 0)
            if not withheld * _WORTH_RELEASING < mib <= withheld:
                self._mib[uuid] = mib
        self._last = outside_bytes
        return self._mib != before

    def offered(self, cards: Cards) -> list[Card]:
        """The cards less that memory, which may be less than is granted. Never 0, which means an unknown size."""
        return [
            structs.replace(card, memory_mib=max(card.memory_mib - self._mib.get(uuid, 0), min(card.memory_mib, 1)))
            for uuid, card in cards.items()
        ]

"""The node's cards and their health, from NVML."""

import logging
from collections import Counter
from collections.abc import Collection

from msgspec import structs

from aliquot.agent.cdi import Specs
from aliquot.agent.faults import Faults
from aliquot.agent.last_check import Cards
from aliquot.agent.nvml import Nvml
from aliquot.model.cards import Card

log = logging.getLogger(__name__)

_MOST_XIDS_AT_ONCE = 100


class Inventory:
    def __init__(self, nvml: Nvml, faults: Faults, specs: Specs, ignored_xids: Collection[int]) -> None:
        self.cards: Cards = {card.uuid or "": card for card in faults.cards()}
        self.xids: Counter[tuple[str, int]] = Counter()
        self._nvml = nvml
        self._faults = faults
        self._specs = specs
        self._ignored = ignored_xids
        self._watched: set[str] = set()
        self._said: set[str] = set()

    def take_xids(self, now: float) -> None:
        for _ in range(_MOST_XIDS_AT_ONCE):
            if (xid := self._nvml.next_xid(0)) is None:
                return
            # With no card named, any of them may be the one.
            for uuid in self.cards.keys() & {xid.uuid} if xid.uuid else list(self.cards):
                self.xids[uuid, xid.code] += 1
                if xid.code not in self._ignored:
                    self._faults.mark(self.cards[uuid], f"Xid {xid.code}", now)
                    self.cards = {**self.cards, uuid: structs.replace(self.cards[uuid], healthy=False)}

    def survey(self, now: float) -> None:
        devices, described = self._nvml.devices(), self._specs.described_cards()
        cards = {}
        for uuid in self.cards.keys() - {device.uuid for device in devices}:
            self._faults.mark(self.cards[uuid], "it does not answer", now)
            self._watched.discard(uuid)
            cards[uuid] = structs.replace(self.cards[uuid], healthy=False)
        for device in devices:
            uuid = device.uuid
            if device.mig:
                self._say_once(f"{uuid} is divided by MIG, and is left out")
                continue
            if self._faults.recover(uuid, now) or uuid not in self._watched:
                self._watched.add(uuid)
                if not self._nvml.watch_xids(uuid):
                    self._say_once(f"{uuid} reports no Xids, so its faults will go unseen")
            if uuid not in described:  # no container could start on it
                self._say_once(self._specs.missing(uuid))
            healthy = uuid in described and not self._faults.is_out(uuid)
            cards[uuid] = Card(uuid, device.index, device.model, device.memory_mib, numa=device.numa, healthy=healthy)
        self.cards = dict(sorted(cards.items(), key=lambda pair: (pair[1].index, pair[0])))

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)

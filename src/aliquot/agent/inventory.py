"""The node's cards, their MIG instances and their health, from NVML. A fault is always a whole card's."""

import logging
from collections import Counter
from collections.abc import Collection

from msgspec import structs

from aliquot.agent.cdi import Specs
from aliquot.agent.faults import Faults
from aliquot.agent.last_check import Cards
from aliquot.agent.nvml import Device, Nvml
from aliquot.manifests import mig
from aliquot.model.cards import Card, Mode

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
            for uuid in self._physical() & {xid.uuid} if xid.uuid else self._physical():
                self.xids[uuid, xid.code] += 1
                if xid.code not in self._ignored:
                    self.cards = {**self.cards, **self._withdraw(uuid, f"Xid {xid.code}", now)}

    def survey(self, now: float, *, is_server: bool) -> None:
        """No container is started on a remote server's cards, so they need no CDI spec."""
        devices, described = self._nvml.devices(), None if is_server else self._specs.described_cards()
        for problem in self._nvml.unlisted:
            self._say_once(problem)
        cards: dict[str, Card] = {}
        for uuid in self._physical() - {device.uuid for device in devices}:
            cards |= self._withdraw(uuid, "it does not answer", now)
            self._watched.discard(uuid)
        for device in devices:
            uuid = device.uuid
            if self._faults.recover(uuid, now) or uuid not in self._watched:
                self._watched.add(uuid)
                if not self._nvml.watch_xids(uuid):
                    self._say_once(f"{uuid} reports no Xids, so its faults will go unseen")
            cards |= {card.uuid or "": card for card in self._cards_of(device, described)}
        self.cards = dict(sorted(cards.items(), key=lambda pair: (pair[1].index, pair[1].profile, pair[0])))

    def _cards_of(self, device: Device, described: Collection[str] | None) -> list[Card]:
        """NVIDIA's spec has the instances of a card in MIG mode, and not the card."""
        needed = [each.uuid for each in device.instances] if device.mig else [device.uuid]
        missing = [uuid for uuid in needed if described is not None and uuid not in described]
        for uuid in missing:  # no container could start on it
            self._say_once(self._specs.missing(uuid))
        healthy = not self._faults.is_out(device.uuid) and not (missing and missing == needed)
        size = device.memory_mib or mig.size_in_name(device.model)
        card = Card(
            device.uuid, device.index, device.model, size, numa=device.numa, healthy=healthy, links=device.links
        )
        if not device.mig:
            return [card]
        if not device.instances:
            self._say_once(f"{device.uuid} is in MIG mode and shows no instance, so it takes no container")
        instances = (
            mig.instance_of(card, uuid, mig.profile_name(profile), memory_mib, site, healthy=uuid not in missing)
            for uuid, profile, memory_mib, site in device.instances
        )
        return [structs.replace(card, mode=Mode.DIVIDED), *instances]

    def _physical(self) -> set[str]:
        return {uuid for uuid, card in self.cards.items() if not card.parent}

    def _withdraw(self, uuid: str, cause: str, now: float) -> dict[str, Card]:
        """The card and its instances, out of service."""
        family = {key: card for key, card in self.cards.items() if uuid in (key, card.parent)}
        self._faults.mark(family[uuid], cause, now, [card for card in family.values() if card.parent])
        return {key: structs.replace(card, healthy=False) for key, card in family.items()}

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)

"""The node's cards, their MIG instances and their health, from NVML. A fault is always a whole card's."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import structs

from aliquot.agent.cards.faults import RESET, XIDS_THAT_NEED_A_RESET, Faults
from aliquot.agent.cards.nvml import Device, Nvml
from aliquot.agent.containers.cdi import Catalogue, Specs
from aliquot.agent.containers.stale_spec import DriverFacts, read_uvm_major
from aliquot.agent.grant_check import Cards
from aliquot.manifests.dialects import mig
from aliquot.model.cards import Card, CardMode

log = logging.getLogger(__name__)

_MOST_XIDS_AT_ONCE = 100


class Inventory:
    def __init__(
        self, nvml: Nvml, faults: Faults, specs: Specs | None, ignored_xids: Collection[int], proc_root: Path
    ) -> None:
        """With no `specs`, a card needs no CDI device."""
        self.minors: Mapping[str, int] = {}  # the N of /dev/nvidiaN, by UUID
        self.cards: Cards = {card.uuid or "": card for card in faults.cards()}
        self.xids: Counter[tuple[str, int]] = Counter()
        self._nvml = nvml
        self._faults = faults
        self._specs = specs
        self._ignored = ignored_xids
        self._proc_root = proc_root
        self._watched: set[str] = set()
        self._warned: set[str] = set()

    @property
    def faults(self) -> Mapping[str, str]:
        """The cause, for each physical card that is out after a fault."""
        return self._faults.causes()

    def take_xids(self, now: float) -> None:
        for _ in range(_MOST_XIDS_AT_ONCE):
            if (xid := self._nvml.next_xid(0)) is None:
                return
            # With no card named, any of them may be the one.
            for uuid in self._physical() & {xid.uuid} if xid.uuid else self._physical():
                self.xids[uuid, xid.code] += 1
                if xid.code not in self._ignored:
                    if (needs := self._nvml.recovery_action(uuid)) is None:
                        needs = RESET if xid.code in XIDS_THAT_NEED_A_RESET else ""
                    self.cards = {**self.cards, **self._withdraw(self.cards, uuid, f"Xid {xid.code}", needs, now)}

    def survey(self, now: float, *, is_server: bool) -> None:
        """List the cards again. No container is started on a remote server's, so they need no CDI spec."""
        devices, catalogue = self._nvml.devices(), self._specs.catalogue() if self._specs and not is_server else None
        self.minors = {**self.minors, **{device.uuid: device.minor for device in devices if device.minor is not None}}
        version, uvm_major = self._nvml.driver_version(), read_uvm_major(self._proc_root)
        for problem in self._nvml.unlisted:
            self._warn_once(problem)
        cards: dict[str, Card] = {}
        for uuid in self._physical() - {device.uuid for device in devices}:
            cards |= self._withdraw(self.cards, uuid, "it does not answer", "", now)
            self._watched.discard(uuid)
        for device in devices:
            facts = DriverFacts(device.minor, version, uvm_major)
            family = {card.uuid or "": card for card in self._cards_of(device, catalogue, facts)}
            cards |= self._with_health(family, device.uuid, now)
        self.cards = dict(sorted(cards.items(), key=lambda pair: (pair[1].index, pair[1].profile, pair[0])))

    def _with_health(self, family: dict[str, Card], uuid: str, now: float) -> dict[str, Card]:
        """Withdraw or return a card that answers. The driver also tells of a fault from while no agent ran."""
        if needs := self._nvml.recovery_action(uuid):
            self._withdraw(family, uuid, "", needs, now)
        elif needs is not None:
            self._faults.clear_need(uuid)
        if self._faults.recover(uuid, now) or uuid not in self._watched:
            self._watched.add(uuid)
            if not self._nvml.watch_xids(uuid):
                self._warn_once(f"{uuid} reports no Xids, so its faults will go unseen")
        return self._out_of_service(family, uuid) if self._faults.is_out(uuid) else family

    def _cards_of(self, device: Device, catalogue: Catalogue | None, facts: DriverFacts) -> list[Card]:
        """Describe a card and its instances. For a card in MIG mode, NVIDIA's spec has only the instances."""
        needed = [each.uuid for each in device.instances] if device.mig else [device.uuid]
        unusable = {uuid: why for uuid in needed if catalogue and (why := catalogue.problem(uuid, facts))}
        for problem in unusable.values():  # no container could start on it
            self._warn_once(problem)
        cause = unusable[needed[0]] if unusable and len(unusable) == len(needed) else ""
        size = device.memory_mib or (mig.size_in_name(device.model) if device.mig else 0)
        card = Card(device.uuid, device.index, device.model, size, numa=device.numa, links=device.links)
        card = _withdrawn(card, cause)
        if not device.mig:
            return [card]
        if not device.instances:
            self._warn_once(f"{device.uuid} is in MIG mode and shows no instance, so it takes no container")
        instances = (
            _withdrawn(mig.instance_of(card, uuid, mig.profile_name(profile), memory_mib, site), unusable.get(uuid, ""))
            for uuid, profile, memory_mib, site in device.instances
        )
        return [structs.replace(card, mode=CardMode.DIVIDED), *instances]

    def _physical(self) -> set[str]:
        return {uuid for uuid, card in self.cards.items() if not card.parent}

    def _withdraw(self, cards: Cards, uuid: str, cause: str, needs: str, now: float) -> dict[str, Card]:
        """Mark a card as faulty. Returns it and its instances, out of service."""
        family = {key: card for key, card in cards.items() if uuid in (key, card.parent)}
        self._faults.mark(family[uuid], cause, now, [card for card in family.values() if card.parent], needs)
        return self._out_of_service(family, uuid)

    def _out_of_service(self, family: Cards, uuid: str) -> dict[str, Card]:
        cause = self._faults.causes()[uuid]
        return {key: structs.replace(card, healthy=False, cause=cause) for key, card in family.items()}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def _withdrawn(card: Card, cause: str) -> Card:
    return structs.replace(card, healthy=False, cause=cause) if cause else card

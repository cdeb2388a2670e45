"""The thread that calls the driver. A faulty card can block a call for good, which must not block the kubelet too."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from aliquot.agent.cards.inventory import Inventory
from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.containers.running_containers import NO_CONTAINERS, Account
from aliquot.agent.containers.store import Files
from aliquot.agent.grant_check import Cards
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory, read_card_memory
from aliquot.agent.memory.lender import Lender
from aliquot.agent.memory.untracked import UntrackedMemory
from aliquot.agent.usage.idleness import Idleness, Spell
from aliquot.agent.usage.meter import CardReading, Meter, ShareReading
from aliquot.model.cards import CardMode

log = logging.getLogger(__name__)

SURVEY_SECONDS = 2
_STUCK_SECONDS = 60
_READ_SECONDS = 5


class Readings(NamedTuple):
    cards: list[CardReading]
    shares: list[ShareReading]
    xids: Mapping[tuple[str, int], int]
    granted_seconds: Mapping[Account, float]
    used_seconds: Mapping[Account, float]


class Survey(NamedTuple):
    """Which containers use the cards. A container on a card is its origin and the card's UUID."""

    memory: Mapping[str, CardMemory]  # by UUID; a card in MIG mode is here as its instances
    outside_bytes: Mapping[str, int]  # held outside any grant, for each card where that is known
    without_shim: Mapping[tuple[Origin, str], str]  # the name of a program that should have the shim, and has not
    unpaced: Collection[tuple[Origin, str]]  # those whose compute limit cannot be applied
    spells: Mapping[Origin, Spell]  # of the idle containers that run under the shim


Surveyed = Callable[[Cards, Mapping[str, str], Survey | None], object]
_Question = tuple[Future[Any], Callable[[], object]]
_Answer = TypeVar("_Answer")


class Hardware:
    """Samples the cards on a thread, which calls `surveyed` with the cards and faults after each survey and Xid."""

    def __init__(
        self,
        nvml: Nvml,
        processes: Processes,
        inventory: Inventory,
        lender: Lender,
        surveyed: Surveyed,
        idleness: Idleness | None = None,
    ) -> None:
        self.running = NO_CONTAINERS  # for the caller to replace
        self._nvml = nvml
        self._processes = processes
        self._inventory = inventory
        self._stepped = self._next_survey = time.monotonic()
        self._meter = Meter(nvml, processes, self._stepped, idleness)
        self._untracked = UntrackedMemory(nvml, processes)
        self._lender = lender
        self._surveyed = surveyed
        self._queued_measurements: set[Files] = set()  # those in the queue
        self._requests: queue.SimpleQueue[_Question | Files | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hardware", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._requests.put(None)
        self._thread.join(_READ_SECONDS)

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() - self._stepped > _STUCK_SECONDS

    async def read(self) -> Readings:
        """Get the current figures from the thread. Raises TimeoutError if the driver does not answer."""
        return await asyncio.wait_for(self._ask(lambda: self._readings(time.monotonic())), _READ_SECONDS)

    async def settle(self, uuids: Collection[str]) -> bool:
        """Have the lender look at these cards. Returns False while borrowers owe memory there."""
        if not any(self._lender.lends_on(self.running, uuid) for uuid in uuids):
            return True
        return await self._ask(lambda: self._lender.settle(self.running, self._inventory.cards, uuids))

    def measure_soon(self, files: Files) -> None:
        """Have the container with these files measured and its terms renewed, as its shim asks."""
        if files not in self._queued_measurements:
            self._queued_measurements.add(files)
            self._requests.put(files)

    async def _ask(self, question: Callable[[], _Answer]) -> _Answer:
        future: Future[_Answer] = Future()
        self._requests.put((future, question))
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        due = time.monotonic()
        while True:
            if (now := time.monotonic()) >= due:
                due = max(due + PERIOD_SECONDS, now + PERIOD_SECONDS / 2)
                try:
                    self._step(now)
                    self._stepped = now
                except Exception:  # one bad sample must not end the measuring; if all are bad, /healthz fails
                    log.exception("cannot sample the cards")
            self._lender.renew(self.running, self._inventory.cards)
            try:
                request = self._requests.get(timeout=max(min(due, self._lender.due) - time.monotonic(), 0))
            except queue.Empty:
                continue
            if request is None:
                self._meter.stop()
                return
            if isinstance(request, Files):
                self._measure(request)
                continue
            future, question = request
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(question())
                except Exception as error:
                    future.set_exception(error)

    def _measure(self, files: Files) -> None:
        self._queued_measurements.discard(files)
        try:
            self._untracked.answer(self.running, files, time.monotonic())
        except Exception:
            log.exception("cannot measure a container's memory")
        self._lender.answer(self.running, self._inventory.cards, files)

    def _step(self, now: float) -> None:
        inventory, before = self._inventory, self._inventory.cards
        inventory.take_xids(now)
        if inventory.cards is not before:
            self._surveyed(inventory.cards, inventory.faults, None)
        self._meter.follow(self.running, inventory.cards, now)
        self._meter.tick(inventory.cards, now)
        if now >= self._next_survey:
            self._next_survey = now + SURVEY_SECONDS
            inventory.survey(now, is_server=self.running.is_server)
            self._surveyed(inventory.cards, inventory.faults, self._survey(inventory.cards, now))

    def _survey(self, cards: Cards, now: float) -> Survey:
        running = self.running
        uuids = (uuid for uuid, card in cards.items() if card.mode is not CardMode.DIVIDED)
        memory = {uuid: read_card_memory(self._nvml, self._processes, running, uuid, now) for uuid in uuids}
        self._untracked.survey(running, memory, now)
        without_shim = {
            (origin, uuid): program
            for uuid, on_card in memory.items()
            for pid, origin in on_card.origins.items()
            if origin in running.by_origin and running.by_origin[origin].files
            if (program := self._processes.program_without_shim(pid)) is not None
        }
        outside_bytes = self._meter.survey(cards, memory, now)
        return Survey(memory, outside_bytes, without_shim, self._meter.unpaced(), self._meter.idleness.spells())

    def _readings(self, now: float) -> Readings:
        cards, shares = self._meter.read(self._inventory.cards, now)
        totals = self._meter.chargeback
        return Readings(cards, shares, dict(self._inventory.xids), dict(totals.granted), dict(totals.used))

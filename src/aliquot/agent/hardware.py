"""The thread that talks to the driver. A sick card can block a call for good, and must not block the kubelet's too."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from aliquot.agent.census import NOBODY, Account
from aliquot.agent.inventory import Inventory
from aliquot.agent.last_check import Cards
from aliquot.agent.meter import CardReading, Meter, ShareReading
from aliquot.agent.throttle import PERIOD_SECONDS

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


Surveyed = Callable[[Cards, Mapping[str, int] | None], object]


class Hardware:
    """`surveyed` is called from the thread with the cards, and after a survey, the bytes held outside any grant."""

    def __init__(self, inventory: Inventory, meter: Meter, surveyed: Surveyed) -> None:
        self.census = NOBODY  # for the caller to replace
        self._inventory = inventory
        self._meter = meter
        self._surveyed = surveyed
        self._requests: queue.SimpleQueue[Future[Readings] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hardware", daemon=True)
        self._stepped = self._next_survey = time.monotonic()

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._requests.put(None)
        self._thread.join(_READ_SECONDS)

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() - self._stepped > _STUCK_SECONDS

    async def read(self) -> Readings:
        """Raises TimeoutError if the driver does not answer."""
        future: Future[Readings] = Future()
        self._requests.put(future)
        return await asyncio.wait_for(asyncio.wrap_future(future), _READ_SECONDS)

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
            try:
                request = self._requests.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                continue
            if request is None:
                return
            if request.set_running_or_notify_cancel():
                try:
                    request.set_result(self._readings(time.monotonic()))
                except Exception as error:
                    request.set_exception(error)

    def _step(self, now: float) -> None:
        inventory, before = self._inventory, self._inventory.cards
        inventory.take_xids(now)
        if inventory.cards is not before:
            self._surveyed(inventory.cards, None)
        self._meter.follow(self.census, inventory.cards, now)
        self._meter.tick(inventory.cards, now)
        if now >= self._next_survey:
            self._next_survey = now + SURVEY_SECONDS
            inventory.survey(now, is_server=self.census.is_server)
            self._surveyed(inventory.cards, self._meter.survey(inventory.cards, now))

    def _readings(self, now: float) -> Readings:
        cards, shares = self._meter.read(self._inventory.cards, now)
        totals = self._meter.chargeback
        return Readings(cards, shares, dict(self._inventory.xids), dict(totals.granted), dict(totals.used))

"""One spell as leader: list the cluster afresh, then watch, decide and write until it ends."""

import asyncio
import logging
import time

from aliquot.engine.cycle import Engine
from aliquot.kube import watch
from aliquot.kube.api import Api
from aliquot.kube.lease import Tenure
from aliquot.kube.writes import BIND_SECONDS
from aliquot.scheduler.binder import Binder
from aliquot.scheduler.metrics import Metrics
from aliquot.scheduler.reporter import Reporter
from aliquot.scheduler.settings import Settings
from aliquot.scheduler.tracker import Tracker

log = logging.getLogger(__name__)

_PODS_PER_CYCLE = 16
_TENURE_CHECK_SECONDS = 0.5


class Term:
    def __init__(self, api: Api, settings: Settings, metrics: Metrics, tenure: Tenure) -> None:
        self.deciding = False
        self._api = api
        self._metrics = metrics
        self._tenure = tenure
        self._stopping = False
        self._tracker = Tracker(Engine(settings.policy), settings.names)
        self.reporter = Reporter(api, self._tracker, metrics, self._may_write)
        self._binder = Binder(api, self._tracker, self.reporter, metrics, self._may_write)

    async def run(self, stop: asyncio.Event) -> bool:
        """Until the tenure ends or `stop` is set. True if no Binding, ours or a forerunner's, can still land."""
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work())
                while self._tenure.seconds_left() and not stop.is_set():
                    await wait(stop, min(self._tenure.seconds_left(), _TENURE_CHECK_SECONDS))
                self._stopping = True
                if self._tenure.seconds_left():
                    await self._binder.drain()
                work.cancel()
        finally:
            self.deciding = False
            self._tracker.close()
            self._metrics.leader.set(0)
            self._metrics.pending.clear()
        return self._binder.nothing_in_doubt and self._forerunner_seconds() <= 0

    def _may_write(self) -> bool:
        return not self._stopping and self._tenure.seconds_left() > 0

    def _forerunner_seconds(self) -> float:
        """A Lease does not fence: a Binding that the last leader sent may land until the server abandons it."""
        return self._tenure.began + BIND_SECONDS - time.monotonic() if self._tenure.contested else 0.0

    async def _work(self) -> None:
        await asyncio.sleep(self._forerunner_seconds())
        tracker = self._tracker
        followers = [
            watch.Follower(self._api, watch.NODES, tracker.node_changed, tracker.node_gone),
            watch.Follower(self._api, watch.UNFINISHED_PODS, tracker.pod_changed, tracker.pod_gone),
        ]
        async with asyncio.TaskGroup() as tasks:
            for follower in followers:
                tasks.create_task(follower.run())
            for follower in followers:
                await follower.synced.wait()
            tasks.create_task(self._binder.run())
            tasks.create_task(self.reporter.run())
            self.deciding = True
            self._metrics.leader.set(1)
            log.info("scheduling", extra={"running": len(tracker.engine.ledger.pods), "waiting": len(tracker.unbound)})
            await self._decide()

    async def _decide(self) -> None:
        tracker = self._tracker
        while True:
            tracker.changed.clear()
            if not (tracker.engine.busy and self._binder.room >= _PODS_PER_CYCLE and self._may_write()):
                await tracker.changed.wait()
                continue
            with self._metrics.cycle_seconds.time():
                decided = tracker.decide(_PODS_PER_CYCLE)
            for entry in decided:
                self._binder.submit(entry)
            await asyncio.sleep(0)


async def wait(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set, or the time is up."""
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return

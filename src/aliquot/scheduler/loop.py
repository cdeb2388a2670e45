"""One term as leader: list the cluster, then watch, decide and write until the term ends."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aliquot.cluster.demand.shapes import NodeShapes
from aliquot.engine.engine import Engine
from aliquot.kube.api import Api
from aliquot.kube.lease import Tenure
from aliquot.kube.serving import wait
from aliquot.kube.writes import BIND_SECONDS
from aliquot.scheduler.binding.binder import Binder
from aliquot.scheduler.binding.bound_pods import BoundPodGranter
from aliquot.scheduler.binding.claim_writer import ClaimWriter
from aliquot.scheduler.binding.claims import ClaimPreBinder
from aliquot.scheduler.binding.takeover import Takeover
from aliquot.scheduler.binding.unreserve import ClaimUnreserver
from aliquot.scheduler.binding.volumes import VolumeBinder
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.cache.informers import Informers
from aliquot.scheduler.context import Context, WritesInDoubt
from aliquot.scheduler.demand.controller import DemandController
from aliquot.scheduler.disruption.drift import DriftedNodeEmptier
from aliquot.scheduler.disruption.marks import PodMarker
from aliquot.scheduler.eviction.deletion_cost import DeletionCostWriter
from aliquot.scheduler.eviction.evictor import Evictor
from aliquot.scheduler.eviction.idle_warnings import IdleWarner
from aliquot.scheduler.eviction.kueue_starter import KueueStarter
from aliquot.scheduler.eviction.rejected_pods import RejectedPodEvictor
from aliquot.scheduler.eviction.send_back import SendBack
from aliquot.scheduler.metrics.scheduler import Metrics
from aliquot.scheduler.resize.controller import ResizeController
from aliquot.scheduler.settings import Settings
from aliquot.scheduler.status.errors import PodErrorReporter
from aliquot.scheduler.status.nominations import StaleNominations
from aliquot.scheduler.status.pod_groups import PodGroupStatus
from aliquot.scheduler.status.pods import PodStatusWriter
from aliquot.scheduler.status.queues import QueueStatus
from aliquot.scheduler.status.remote_servers import LostServerReporter
from aliquot.scheduler.status.unread_owners import UnreadOwnerReporter
from aliquot.scheduler.work_queue import WorkQueue

log = logging.getLogger(__name__)

JOBS_PER_CYCLE = 16
STEPS_PER_CYCLE = 300
# A new pod needs several turns of the event loop to be bound, so after a slow cycle one turn would not do.
_PAUSE_SECONDS = 0.002
_TENURE_CHECK_SECONDS = 0.5
_LONGEST_STOP_SECONDS = 30.0
# How long a change waits for those that follow it, before a controller syncs them all.
_SHORT_BATCH, _BATCH, _LONG_BATCH = 0.1, 0.25, 1.0
_DELETION_COST_BATCH = 5.0


class Scheduler:
    """Runs the engine on the watched cluster, and hands its decisions to the binders and the evictor."""

    def __init__(self, api: Api, settings: Settings, metrics: Metrics, tenure: Tenure, shapes: NodeShapes) -> None:
        self.deciding = False
        self._tenure = tenure
        self._stopping = False
        self._overdue_at = math.inf
        self._has_taken_over = not tenure.contested
        self.cache = AssumeCache(Engine(settings.options), settings.names)
        self._context = context = Context(
            api, settings, self.cache, metrics, WorkQueue(), WritesInDoubt(), self._may_write
        )
        self.pod_status = pod_status = PodStatusWriter(context)
        self._binder = Binder(context, pod_status)
        claim_writer = ClaimWriter(context)
        self._takeover = Takeover(context, claim_writer)
        self._unreserver = ClaimUnreserver(context, claim_writer)
        self._pre_binder = ClaimPreBinder(context, pod_status, claim_writer, self._unreserver)
        self._volumes = VolumeBinder(context, pod_status)
        self._group_status = PodGroupStatus(context)
        self._evictor = Evictor(context, pod_status, self._group_status)
        self._demand = DemandController(context, pod_status, shapes)

    @property
    def is_stuck(self) -> bool:
        """Whether the term should have ended long ago. The Lease is still renewed, so no standby can take over."""
        return time.monotonic() > self._overdue_at

    async def run(self, stop: asyncio.Event) -> bool:
        """Schedule until the tenure ends or `stop` is set.

        Returns True if no write, ours or the previous leader's, can still land.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work())
                while self._tenure.seconds_left() and not stop.is_set():
                    await wait(stop, min(self._tenure.seconds_left(), _TENURE_CHECK_SECONDS))
                self._stopping = True
                self._overdue_at = time.monotonic() + _LONGEST_STOP_SECONDS
                if self._tenure.seconds_left():
                    await self._binder.drain()
                work.cancel()
        finally:
            self.deciding = False
            self.cache.close()
            self._context.metrics.leader.set(0)
            self._context.metrics.pending.clear()
            self._demand.close()
        return not self._context.in_doubt and self._has_taken_over

    def _may_write(self) -> bool:
        return not self._stopping and self._tenure.seconds_left() > 0

    def _previous_leader_grace(self) -> float:
        """The seconds for which the API server may still be working on a write of the previous leader."""
        return self._tenure.began + BIND_SECONDS - time.monotonic() if self._tenure.contested else 0.0

    async def _work(self) -> None:
        await asyncio.sleep(self._previous_leader_grace())
        cache = self.cache
        settings = self._context.settings
        informers = Informers(self._context.api, cache, settings.owner_kinds, settings.ignored_owner_kinds)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(informers.run())
            await informers.synced.wait()
            if not self._has_taken_over:
                await self._takeover.fence()
                self._has_taken_over = True
            await self._demand.start(tasks)
            cache.catch_up()
            tasks.create_task(self._binder.run())
            tasks.create_task(self.pod_status.run())
            tasks.create_task(self._context.queue.run())
            self.deciding = True
            self._context.metrics.leader.set(1)
            log.info("scheduling", extra={"pods": len(cache.engine.view.pods), "waiting": len(cache.pending_pods)})
            await self._decide(tasks)

    def _controllers(self) -> dict[Callable[[], Awaitable[None]], float]:
        """What to queue after any change, with its delay. Call this once, when the cluster has been listed."""
        context, pod_status = self._context, self.pod_status
        marker = PodMarker(context)
        controllers: dict[Callable[[], Awaitable[None]], float] = {
            self._volumes.sync: 0,
            pod_status.explain_changed: _SHORT_BATCH,
            pod_status.review_all: _SHORT_BATCH,
            self._unreserver.sync: _BATCH,
            BoundPodGranter(context, pod_status).sync: _BATCH,
            ResizeController(context, pod_status).sync: _SHORT_BATCH,
            SendBack(context, pod_status).sync: _BATCH,
            self._evictor.suspender.sync: _BATCH,
            KueueStarter(context, self._evictor.suspender).sync: _BATCH,
            self._evictor.job_tracking.sync: _BATCH,
            StaleNominations(context).sync: _BATCH,
            LostServerReporter(self.cache, pod_status).sync: _BATCH,
            UnreadOwnerReporter(self.cache, pod_status).sync: _BATCH,
            PodErrorReporter(context, pod_status).sync: _BATCH,
            marker.sync: _LONG_BATCH,
            DriftedNodeEmptier(context, pod_status, marker).sync: _LONG_BATCH,
            QueueStatus(context).sync: _LONG_BATCH,
            self._group_status.sync: _LONG_BATCH,
        }
        if context.settings.options.evictions:
            controllers[RejectedPodEvictor(context, pod_status).sync] = _BATCH
            controllers[IdleWarner(context).sync] = _LONG_BATCH
        if context.settings.options.compact_after is not None:
            controllers[DeletionCostWriter(context).sync] = _DELETION_COST_BATCH
        return controllers

    async def _decide(self, tasks: asyncio.TaskGroup) -> None:
        cache, engine, controllers = self.cache, self.cache.engine, self._controllers()
        # A placement's claims are written first, then its volumes are bound, and then the pod is.
        bind = partial(self._volumes.submit, then=self._binder.submit, tasks=tasks)
        while True:
            cache.catch_up()
            cache.changed.clear()
            for sync, delay in controllers.items():
                self._context.queue.add(sync, delay=delay)
            if self._binder.free_slots - self._pre_binder.busy < JOBS_PER_CYCLE or not self._may_write():
                await cache.changed.wait()
            elif not engine.view.is_busy(time.time()):
                await wait(cache.changed, (engine.view.next_timer or math.inf) - time.time())
            else:
                began = time.monotonic()
                assumed, decisions = cache.decide(JOBS_PER_CYCLE, STEPS_PER_CYCLE)
                self._context.metrics.cycle_seconds.observe(seconds := time.monotonic() - began)
                self._demand.placed(assumed, tasks)
                for pending in assumed:
                    try:
                        self._pre_binder.submit(pending, bind, tasks)
                    except Exception as error:
                        cache.park(pending, error)
                self._evictor.submit(decisions, tasks)
                is_slow = seconds > _PAUSE_SECONDS and len(assumed) < JOBS_PER_CYCLE
                await asyncio.sleep(_PAUSE_SECONDS if is_slow else 0)

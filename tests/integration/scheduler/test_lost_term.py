"""What a process keeps from one term as leader to the next."""

import asyncio
import gc
import weakref

from aliquot.kube.credentials import Target
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.service import SchedulerProcess
from aliquot.scheduler.settings import Settings
from tests.support.builders.objects import node, pod
from tests.support.cluster import LEASE, eventually


def test_the_state_of_a_lost_term_is_freed(cluster, monkeypatch):
    cluster.create(node("a", 16000), pod("p", gpu=1), pod("waits", gpu=2))
    monkeypatch.setattr("aliquot.scheduler.service.on_stop_signal", lambda: stop)
    target, stop = Target(str(cluster.kubeconfig)), asyncio.Event()
    terms = frozenset({"aliquot"}), EngineOptions(watching=True), None, ("127.0.0.1", 0), LEASE.split("/")[-3], 10
    process = SchedulerProcess(Settings(target, *terms, frozenset(), hami_metrics=False))

    def lose_a_term():
        engine = weakref.ref(eventually(process._leading).engine)
        cluster.request("PATCH", LEASE, {"spec": {"holderIdentity": "another", "leaseDurationSeconds": 600}})
        eventually(lambda: engine() is None, 10)

    async def run():
        running = asyncio.create_task(process.run())
        try:
            await asyncio.to_thread(lose_a_term)
        finally:
            stop.set()
            await running

    gc.disable()  # on a large cluster, hours may pass between two full collections
    try:
        asyncio.run(run())
    finally:
        gc.enable()

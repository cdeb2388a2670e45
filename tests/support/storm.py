"""The fault run: two schedulers behind a faulty proxy, pods that come and go, and a checker that watches."""

import asyncio
import json
import random
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack

from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.manifests.jobs.queues import queue_definition
from aliquot.sandbox.children import Child
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.kubelet import Kubelet
from tests.support import checker
from tests.support.builders.objects import node, pod
from tests.support.builders.teams import priority_class, queue
from tests.support.churn import QUEUES, URGENT, Churn
from tests.support.cluster import PODS, Cluster, Scheduler, eventually
from tests.support.proxy import Fault, Proxy
from tests.support.rig import call

CARDS_PER_NODE = 4
# Each request has this chance of each. The longest delay outlasts the scheduler's wait for a Binding's answer.
WEATHER = {
    "429": (0.03, {"status": 429}),
    "500": (0.03, {"status": 500}),
    "lost reply": (0.03, {"status": 504, "forward": True}),
    "cut connection": (0.01, {"hang_up": True}),
    "delay of 1 s": (0.03, {"delay": 1.0}),
    "delay of 6.5 s": (0.005, {"delay": 6.5}),
}


class Storm(ExitStack):
    """Use it from the main thread, since its processes end with the thread that started them."""

    def __init__(self, programs, folder, *, nodes, jobs_per_second, lease_seconds, seed=1):
        super().__init__()
        self.faults = Counter()
        self._folder = folder
        self._cards = nodes * CARDS_PER_NODE
        self._lease_seconds = lease_seconds
        self._random = random.Random(seed)
        self._calm = True
        self._jobs = []
        try:
            self._set_up(programs, nodes, jobs_per_second, seed)
        except BaseException:
            self.close()
            raise

    def leader(self):
        return eventually(lambda: next((s for s in self._tended() if s.get("/readyz") == "leading\n"), None), 180)

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        eventually(lambda: self._tended() and time.monotonic() > deadline, seconds + 60)

    def kill_leader(self):
        self._leader_at_work().child.process.kill()
        self.faults["leader killed"] += 1
        self.wait(0.2)

    def pause_leader(self):
        """Until its successor is binding pods."""
        paused = self._leader_at_work()
        paused.child.process.send_signal(signal.SIGSTOP)
        self.schedulers.remove(paused)
        try:
            self._leader_at_work()
        finally:
            self.schedulers.append(paused)
            paused.child.process.send_signal(signal.SIGCONT)
        self.faults["leader paused past its lease"] += 1

    def restart_api_server(self):
        self._leader_at_work()
        self._plane.restart_api_server()
        self.faults["API server restarted"] += 1

    def expire_watches(self):
        self.leader()
        expiry = self._proxy.inject("/api/v1/pods?watch=true", expire=True)
        eventually(lambda: self._proxy.cut_watches() or (self._tended() and expiry.reached.wait(1)))
        self.faults["watches expired"] += 1

    def report(self):
        self._checker.check()
        return json.loads((self._folder / "report.json").read_text())

    def settle(self):
        """With the faults and the churn stopped: the checker's report, once nothing more is due."""
        self._calm = True
        call(self._churn.freeze())
        call(asyncio.wait_for(self._churning, 100))
        return self._settled() | {"created": self._churn.created}

    def fill_every_card(self):
        """A hold that the leader had leaked would keep one of these pods waiting."""
        cluster = Cluster(self._plane)
        cluster.request("DELETE", f"{PODS}?gracePeriodSeconds=0")
        cluster.create(*(pod(f"last-{at}", gpu=1) for at in range(self._cards)))
        return self._settled()

    def logs(self):
        """A line that is no JSON is a failure to start, or a crash."""
        lines = [line for each in self.schedulers for line in each.child.log.read_text().splitlines()]
        return [json.loads(line) if line.startswith("{") else {"message": line} for line in lines]

    def crashes(self):
        return [entry for entry in self.logs() if "traceback" in entry or "Traceback" in entry["message"]]

    def _set_up(self, programs, nodes, jobs_per_second, seed):
        folder = self._folder
        self._plane = plane = self.enter_context(ControlPlane(programs, folder, controllers=False))
        cluster = Cluster(plane)
        cluster.define(queue_definition())
        cluster.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
        cluster.create(priority_class(URGENT, 50), *(queue(name, self._cards // 6) for name in QUEUES))
        cluster.create(*(node(f"n{at}", *[16000] * CARDS_PER_NODE) for at in range(nodes)))
        command = [sys.executable, checker.__file__, plane.kubeconfig, folder / "report.json"]
        self._checker = Child("checker", command, folder)
        self.callback(self._checker.stop)
        self._proxy = Proxy(plane, folder, self._weather)
        self.callback(self._proxy.close)
        flags = [f"--lease-seconds={self._lease_seconds}"]
        self.schedulers = [Scheduler(folder, self._proxy.kubeconfig, *flags) for _ in range(2)]
        for scheduler in self.schedulers:
            self.callback(scheduler.child.stop, patience=0)
        self._checker.wait_until((folder / "report.json").exists)
        self.leader()
        stack = AsyncExitStack()
        self.callback(lambda: call(stack.aclose()))
        call(self._start_pods(stack, seed, jobs_per_second))
        self._calm = False

    async def _start_pods(self, stack, seed, jobs_per_second):
        api = await stack.enter_async_context(connect(Target(str(self._plane.kubeconfig))))
        self._churn = Churn(api, seed, jobs_per_second, self._cards)
        self._churning = asyncio.create_task(self._churn.run())
        self._jobs = jobs = [self._churning, asyncio.create_task(Kubelet(api, []).run())]
        stack.push_async_callback(asyncio.wait, jobs)
        for job in jobs:
            stack.callback(job.cancel)

    def _weather(self, line):
        draw = self._random.random()
        for name, (chance, how) in {} if self._calm or "watch=true" in line else WEATHER.items():
            if (draw := draw - chance) < 0:
                self.faults[name] += 1
                return Fault("", **how)
        return None

    def _tended(self):
        """As a Deployment would."""
        for scheduler in self.schedulers:
            scheduler.child.revive()
        for job in filter(asyncio.Task.done, self._jobs):
            job.result()  # if the pods have stopped coming, this says why
        return self.schedulers

    def _leader_at_work(self):
        """Just as it has sent a Binding, whose answer it will not have in time."""
        self.leader()
        binding = self._proxy.inject("/binding", delay=0.3)
        eventually(lambda: self._tended() and binding.reached.wait(0.5), 180)
        return self.leader()

    def _settled(self):
        cluster = Cluster(self._plane)

        def is_settled():
            self._tended()
            pods = cluster.pods().values()
            report = self.report()
            is_current = report["version"] >= max((int(p["metadata"]["resourceVersion"]) for p in pods), default=0)
            is_busy = report["partly_bound"] or report["fit_but_wait"] or report["running"] != report["holding"]
            return is_current and not is_busy and report

        try:
            return eventually(is_settled, 150)
        except AssertionError:
            raise AssertionError(f"it did not settle: {self.report()}") from None

"""Two schedulers and real agents behind faulty proxies, jobs that come and go, and the checker."""

import asyncio
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from http.client import HTTPException
from pathlib import Path

from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.manifests.jobs.queues import queue_definition
from aliquot.sandbox.children import Child
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.host import Host
from aliquot.sandbox.kubelet import Kubelet
from aliquot.sandbox.nodes import Machine, node_object
from tests.support.builders.claims import dra_node, gpu_class, wanting
from tests.support.builders.objects import A100, node, pod
from tests.support.builders.remote import client, server
from tests.support.builders.rules import storage_class
from tests.support.builders.teams import priority_class, queue
from tests.support.cluster import LEASE, PODS, Cluster, Scheduler, eventually
from tests.support.fault_run import checker
from tests.support.fault_run.books import KINDS
from tests.support.fault_run.churn import IDLE_QUEUE, QUEUES, URGENT, Churn
from tests.support.fault_run.due import REAL_AGENT
from tests.support.programs.peer import controllers
from tests.support.proxy import Fault, Proxy
from tests.support.rig import call
from tests.support.storage import provision

_LATE_WRITE = "write delayed by 25 s"
# Each request has this chance of each. One delay outlasts the wait for a write's answer, and one a change of leader.
WEATHER = {
    "429": (0.03, {"status": 429}),
    "500": (0.03, {"status": 500}),
    "lost reply": (0.03, {"status": 504, "forward": True}),
    "cut connection": (0.01, {"hang_up": True}),
    "delay of 1 s": (0.03, {"delay": 1.0}),
    "delay of 6.5 s": (0.005, {"delay": 6.5}),
    _LATE_WRITE: (0.003, {"delay": 25.0}),
}
_CARDS_PER_NODE = 4
_SERVERS, _DRA_NODES, _DEVICES_PER_NODE = 2, 2, 2
_CONTROLLERS = (
    "resourceclaim",
    "persistentvolume-binder",
    "persistentvolume-protection",
    "persistentvolumeclaim-protection",
)


class _ReadablePlane(ControlPlane):
    """Stores objects as JSON, for the checker."""

    @property
    def etcd(self):
        return self._api_server_flags()["etcd-servers"]

    def _api_server_flags(self):
        return super()._api_server_flags() | {"storage-media-type": "application/json"}


class Storm(ExitStack):
    """Use it from the main thread, since its processes end with the thread that started them."""

    def __init__(self, programs, folder, *, nodes, agents, jobs_per_second, lease_seconds, seed=1):
        """Of the `nodes` that give out cards by grants, `agents` run the real one."""
        super().__init__()
        self.faults = Counter()
        self.schedulers, self._agents, self._jobs = [], [], []
        self._folder = folder
        self._cards = nodes * _CARDS_PER_NODE
        self.places = self._cards + _SERVERS + _DRA_NODES * _DEVICES_PER_NODE
        self._random = random.Random(seed)
        self._calm = True
        self._has_short_lease = lease_seconds < 10  # which the weather would end before its leader had begun
        try:
            self._start_cluster(programs, nodes - agents)
            self._proxy = self._start_proxy(folder)
            flags = [f"--lease-seconds={lease_seconds}", "--demand=on", "--idle-warning=2s"]
            for _ in range(2):
                self.schedulers.append(Scheduler(folder, self._proxy.kubeconfig, *flags))
                self.callback(self.schedulers[-1].child.stop, patience=0)
            self._start_nodes_and_jobs(agents, seed, jobs_per_second)
        except BaseException:
            self.close()
            raise
        self._calm = False

    def leader(self):
        return eventually(lambda: next((s for s in self._tended() if s.get("/readyz") == "leading\n"), None), 180)

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline, seconds + 60)

    def wait_until(self, check, seconds=180):
        return eventually(lambda: self._tended() and check(), seconds)

    def kill_leader(self):
        """Just as it has sent a Binding, which arrives only once its successor is binding pods."""
        leader, late = self._leader_at_work(hold=True)
        Cluster(self._plane).crash(leader.child)
        self._leader_at_work()
        self.wait(1)
        late.release.set()
        self.faults["leader killed"] += 1

    def pause_leader(self):
        """Until its successor is binding pods."""
        paused, _ = self._leader_at_work()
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
        self.wait_until(lambda: self._proxy.cut_watches() or expiry.reached.wait(1))
        self.faults["watches expired"] += 1

    def kill_agent(self):
        """Just as it reports a resize or marks a pod as idle, if it does so soon."""
        agent, proxy = self._agents[self.faults["agent killed"] % len(self._agents)]
        write, deadline = proxy.inject(f"PATCH {PODS}/", delay=0.3), time.monotonic() + 5
        self.wait_until(lambda: write.reached.wait(0.2) or time.monotonic() > deadline)
        agent.process.kill()
        self.faults["agent killed"] += 1
        self.faults["agent killed as it wrote to a pod"] += write.reached.is_set()

    def report(self):
        self._checker.check()
        return json.loads((self._folder / "report.json").read_text())

    def missing_kinds(self):
        """What a run is to cover, and has not happened."""
        counts = Counter(self.report()["counts"]) + self.faults
        return [kind for kind in (*KINDS, "agent killed") if not counts[kind]]

    def settle(self):
        """With the faults and the churn stopped: the checker's report, once nothing more is due."""
        self._calm = True
        call(self._churn.freeze())
        call(asyncio.wait_for(self._churning, 100))
        return self._settled() | {"created": self._churn.created}

    def fill_every_place(self):
        """A hold on a card, a device or a server that the leader had leaked would keep one of these pods waiting."""
        cluster = Cluster(self._plane)
        cluster.request("DELETE", PODS)
        cluster.create(*(pod(f"last-{at}", gpu=1) for at in range(self._cards)))
        cluster.create(*(client(f"last-client-{at}") for at in range(_SERVERS)))
        cluster.create(*(item for at in range(_DRA_NODES * _DEVICES_PER_NODE) for item in wanting(f"last-claim-{at}")))
        return self._settled()

    def logs(self):
        """Of the schedulers and the agents. A line that is no JSON is a failure to start, or a crash."""
        lines = [line for child in self._children() for line in child.log.read_text().splitlines()]
        return [json.loads(line) if line.startswith("{") else {"message": line} for line in lines]

    def failures(self):
        """Everything that fails a run."""
        crashes = [entry for entry in self.logs() if "traceback" in entry or "Traceback" in entry["message"]]
        programs = sorted(self._folder.glob("nodes/*/logs/*.log"))
        refused = [f"{log.stem} was refused memory inside its grant" for log in programs if "MEMORY" in log.read_text()]
        missing = [f"never happened: {kind}" for kind in self.missing_kinds()]
        return [*self.report()["violations"], *refused, *crashes, *missing]

    def _start_cluster(self, programs, plain_nodes):
        folder = self._folder
        self._plane = plane = self.enter_context(_ReadablePlane(programs, folder, controllers=False))
        # With no site packages, it could not import Aliquot.
        command = [sys.executable, "-S", "-m", checker.__name__, plane.etcd, folder]
        self._checker = Child("checker", command, folder, os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])})
        self.callback(self._checker.stop)
        self.enter_context(controllers(programs, folder, plane.kubeconfig, *(f"{n}-controller" for n in _CONTROLLERS)))
        cluster = Cluster(plane)
        cluster.define(queue_definition())
        cluster.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
        cluster.create(priority_class(URGENT, 50), *(queue(name, self._cards // 6) for name in QUEUES))
        cluster.create(queue(IDLE_QUEUE, 1, idle={"after": "2s", "action": "Always"}), gpu_class(), storage_class())
        cluster.create(*(node(f"n{at}", *[16000] * _CARDS_PER_NODE) for at in range(plain_nodes)))
        cluster.create(*(server(f"s{at}", 16000) for at in range(_SERVERS)))
        cluster.create(*(item for at in range(_DRA_NODES) for item in dra_node(f"d{at}", _DEVICES_PER_NODE)))
        self._checker.wait_until((folder / "report.json").exists)

    def _start_proxy(self, folder):
        proxy = Proxy(self._plane, folder, self._weather)
        self.callback(proxy.close)
        return proxy

    def _start_nodes_and_jobs(self, agents, seed, jobs_per_second):
        hosts = []
        for name in (f"a{at}" for at in range(agents)):
            built = node_object(name, A100)
            built["metadata"]["labels"][REAL_AGENT] = "true"
            Cluster(self._plane).create(built)
            host = self.enter_context(Host(Machine(name, A100, 16000, _CARDS_PER_NODE), self._folder / "nodes" / name))
            proxy = self._start_proxy(host.folder)
            agent = host.start_agent(proxy.kubeconfig, "--idle-seconds=3")
            self.callback(agent.stop, patience=0)
            self._agents.append((agent, proxy))
            hosts.append(host)
        stack = AsyncExitStack()
        self.callback(lambda: call(stack.aclose()))
        api = call(stack.enter_async_context(connect(Target(str(self._plane.kubeconfig)))))
        for job in (*(host.run(api) for host in hosts), Kubelet(api, hosts).run(), self._provision()):
            call(self._begin(stack, job))
        self.wait_until(lambda: all(host.advertised.is_set() for host in hosts))
        self.leader()
        self._churn = Churn(api, seed, jobs_per_second, self._cards)
        self._churning = call(self._begin(stack, self._churn.run()))

    async def _begin(self, stack, job):
        self._jobs.append(task := asyncio.create_task(job))
        stack.push_async_callback(asyncio.wait, [task])
        stack.callback(task.cancel)
        return task

    async def _provision(self):
        while True:
            with suppress(OSError, HTTPException, AssertionError):  # the API server is restarting
                cluster = Cluster(self._plane)
                while True:
                    await asyncio.sleep(0.7)
                    await asyncio.to_thread(provision, cluster)

    def _weather(self, line):
        draw = self._random.random()
        is_spared = self._calm or "watch=true" in line or (LEASE in line and self._has_short_lease)
        for name, (chance, how) in {} if is_spared else WEATHER.items():
            if (draw := draw - chance) < 0:
                if name == _LATE_WRITE and line.startswith("GET"):
                    break
                self.faults[name] += 1
                return Fault("", **how)
        return None

    def _children(self):
        return [*(scheduler.child for scheduler in self.schedulers), *(agent for agent, _ in self._agents)]

    def _tended(self):
        """As a Deployment and a DaemonSet would."""
        for child in self._children():
            child.revive()
        for job in filter(asyncio.Task.done, self._jobs):
            job.result()  # if the pods have stopped coming, this says why
        return self.schedulers

    def _leader_at_work(self, **how):
        """The leader, just as it has sent a Binding whose answer it will not have in time, and that Binding."""
        self.leader()
        binding = self._proxy.inject("/binding", delay=0.3, **how)
        self.wait_until(lambda: binding.reached.wait(0.5))
        return self.leader(), binding

    def _settled(self):
        cluster = Cluster(self._plane)

        def is_settled():
            pods = cluster.pods().values()
            report = self.report()
            is_current = report["revision"] >= max((int(p["metadata"]["resourceVersion"]) for p in pods), default=0)
            return is_current and not report["due"] and report

        try:
            return self.wait_until(lambda: is_settled() or time.sleep(0.3), 150)
        except AssertionError:
            raise AssertionError(f"it did not settle: {self.report()}") from None

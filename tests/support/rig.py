"""One stand-in machine with the real agent, on a real API server. Its kubelet runs on a thread of this process."""

import asyncio
import json
import os
import struct
import subprocess
import sys
import threading
import uuid
from contextlib import AsyncExitStack, contextmanager
from functools import cache

from aliquot.agent.containers.policy_file import NO_LIMIT
from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.sandbox import proc_folder
from aliquot.sandbox.children import Child
from aliquot.sandbox.host import Host
from aliquot.sandbox.kubelet import Kubelet
from aliquot.sandbox.nodes import Machine, node_object
from tests.support.builders.objects import A100, GRANTS, container
from tests.support.cluster import PODS, eventually
from tests.support.scrape import Scrape, get, settled_page

MIB = 1 << 20
NODE = "gpu"
USED = "aliquot_container_gpu_memory_used_bytes"
LIMIT = "aliquot_container_gpu_memory_limit_bytes"
BUSY = "aliquot_container_gpu_utilization_ratio"
REFUSALS = "aliquot_container_gpu_memory_refusals_total"


@cache
def _loop():
    """gRPC wants one loop for a process's whole life, and a container ends with the thread that started it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def call(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(120)


def working(name="main", *, takes=None, code=None, busy=None, workers=None, seconds=None, **rest):
    """A container that runs as a process."""
    given = {"MEMORY_MIB": takes, "CODE_MIB": code, "BUSY_PERCENT": busy, "WORKERS": workers, "RUN_SECONDS": seconds}
    env = [{"name": f"SANDBOX_{key}", "value": str(value)} for key, value in given.items() if value is not None]
    return container(name, **rest) | {"env": env}


class Rig:
    def __init__(self, cluster, programs, folder, cards=2, memory_mib=16000, instances=(), is_server=False):
        self.cluster = cluster
        self.agent = self.kubelet = None
        self._kubectl = [programs / "kubectl", "--kubeconfig", cluster.kubeconfig, "--cache-dir", folder / "cache"]
        self._jobs = {}
        self._stack = AsyncExitStack()
        machine = Machine(NODE, A100, memory_mib, cards, instances)
        self.host = self._stack.enter_context(Host(machine, folder / "the node"))
        self.uuids, self.driver, self.devices = self.host.uuids, self.host.driver, self.host.devices
        self.instances = [instance.uuid for instance in self.host.cards[-1].instances]
        self.state = self.host.folder / "agent"
        cluster.create(node_object(NODE, A100, is_server=is_server))
        self._api = call(self._stack.enter_async_context(connect(Target(str(cluster.kubeconfig)))))
        call(self._begin("host", self.host.run(self._api)))

    def close(self):
        for name in reversed(list(self._jobs)):
            call(self._end(name))
        if self.agent:
            self.agent.stop(patience=0)
            print(self.agent.log.read_text()[-6000:])
        call(self._stack.aclose())

    def start_agent(self, *flags, kubeconfig=None):
        self.agent = self.host.start_agent(kubeconfig or self.cluster.kubeconfig, *flags)
        self.agent.wait_until(lambda: self.get("/readyz") and self._registered() == len(self.host.resources))
        eventually(self._advertised)

    def kill_agent(self):
        self.agent.stop(patience=0)
        eventually(lambda: not self._registered())

    def start_kubelet(self, **options):
        self.kubelet = Kubelet(self._api, [self.host], **options)
        call(self._begin("kubelet", self.kubelet.run()))

    def stop_kubelet(self):
        """Its containers end too, as when the machine loses power."""
        call(self._end("kubelet"))
        self.kubelet = None

    def restart_kubelet(self):
        """Containers run on. Pods are admitted again once the agent has registered, or at once if it is not running."""
        call(self.devices.stop())
        call(self.devices.start())
        eventually(lambda: self._registered() == len(self.host.resources) or self.agent.process.poll() is not None)
        if self.kubelet:
            call(self.kubelet.admit_again())

    @contextmanager
    def unshimmed(self, card, mib, busy=0, cgroup="0::/user.slice/session-3.scope\n"):
        """Run a process on a card without the shim. By default it is the host's own."""
        work = [self.host.runtime.proc_root, cgroup, 1, mib, busy, 0, 0, 0]
        command = [sys.executable, "-m", "aliquot.sandbox.workload", *map(str, work)]
        environment = os.environ | self.driver.environment(visible=[self.uuids[card]])
        child = Child("unshimmed", command, self.host.folder, environment)
        try:
            yield
        finally:
            child.stop()

    def kubectl_create(self, *items):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        subprocess.run([*self._kubectl, "create", "--validate=false", "-f", "-"], input=listed, text=True, check=True)

    def granting(self, built, **grants):
        """The pod as the scheduler would bind it. Each container has a list of its card, MiB and percent.

        MIG instances are numbered after the cards.
        """
        containers = {
            name: [
                {"uuid": [*self.uuids, *self.instances][card], "memory_mib": mib, "cores": cores}
                for card, mib, cores in given
            ]
            for name, given in grants.items()
        }
        built["metadata"]["annotations"][GRANTS] = json.dumps({"version": 1, "containers": containers})
        built["spec"]["nodeName"] = NODE
        return built

    def get(self, path):
        return get(f"http://{self.host.address}{path}")

    def scrape(self):
        return Scrape(self.get("/metrics"))

    def scrape_until(self, check):
        return settled_page(self.scrape, check, eventually)

    def wait_for_use(self, **mib_by_pod):
        wanted = {name: mib * MIB for name, mib in mib_by_pod.items()}
        return self.scrape_until(lambda page: page.by("pod", USED) == wanted)

    def node(self):
        return self.cluster.request("GET", f"/api/v1/nodes/{NODE}")

    def published(self):
        return json.loads(self.node()["metadata"]["annotations"]["aliquot.io/cards"])

    def cards(self):
        return self.published()["cards"]

    def health(self):
        return [card.get("healthy", True) for card in self.cards()]

    def status(self, pod, name="main"):
        status = self.cluster.pod(pod)["status"]
        statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((each for each in statuses if each["name"] == name), {"state": {}})

    def is_undisturbed(self, pod):
        status = self.status(pod)
        return (status.get("restartCount"), list(status["state"])) == (0, ["running"])

    def why_waiting(self, pod):
        return eventually(lambda: self.status(pod)["state"].get("waiting", {}).get("message"))

    def cgroup(self, pod, name="main"):
        uid, container_id = self.cluster.pod(pod)["metadata"]["uid"], self.status(pod, name)["containerID"]
        return proc_folder.container_cgroup(uid, container_id.rpartition("/")[2])

    def pids(self, pod, name="main"):
        return sorted(proc_folder.members(self.host.runtime.proc_root, self.cgroup(pod, name)))

    def files(self, pod, name="main"):
        return self.state / "pods" / self.cluster.pod(pod)["metadata"]["uid"] / name

    def limits_in(self, policy):
        """MiB by UUID, read as the shim reads them. None is no limit."""
        content = policy.read_bytes()
        cards = struct.iter_unpack("<16sQ8x", content[24:][: 32 * int.from_bytes(content[12:16], "little")])
        return {f"GPU-{uuid.UUID(bytes=name)}": None if size == NO_LIMIT else size // MIB for name, size in cards}

    def log(self, pod, name="main"):
        return (self.host.runtime.log_folder / f"default_{pod}_{name}.log").read_text()

    def delete(self, *pods):
        for pod in pods:
            self.cluster.request("DELETE", f"{PODS}/{pod}")
        eventually(lambda: self.cluster.pods().keys().isdisjoint(pods))

    def _registered(self):
        """How many resources have healthy devices."""

        async def count():
            return sum(map(bool, self.devices.allocatable().values()))

        return call(count())

    def _advertised(self):
        room = self.node()["status"]["allocatable"]
        return all(room.get(resource, "0") != "0" for resource in self.host.resources)

    async def _begin(self, name, job):
        self._jobs[name] = asyncio.create_task(job)

    async def _end(self, name):
        job = self._jobs.pop(name)
        job.cancel()
        await asyncio.wait([job])
        if not job.cancelled():
            job.result()

"""A cluster whose nodes a real autoscaler adds and removes, through its `kwok` provider.

The programs come from environment variables. Every setting that decides an outcome is left at its default.
"""

import asyncio
import json
import os
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.kube.serving import until_one_ends
from aliquot.manifests.jobs.queues import queue_definition
from aliquot.sandbox.added_nodes import AddedNodes
from aliquot.sandbox.admission import Webhook
from aliquot.sandbox.children import Child, free_ports
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.kubelet import Kubelet
from tests.support.builders.objects import pod, with_meta, workload
from tests.support.cluster import Cluster, Scheduler, eventually
from tests.support.scrape import get

NODES = "/api/v1/nodes"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
NODE_POOL = "/apis/karpenter.sh/v1/nodepools/gpu"
NODE_CLAIMS = "/apis/karpenter.sh/v1/nodeclaims"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"


class InstanceType(NamedTuple):
    name: str
    cards: int
    model: str = "NVIDIA-A100-SXM4-80GB"
    memory_mib: int = 81000

    @property
    def room(self):
        return {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(self.cards)}

    @property
    def labels(self):
        return {"nvidia.com/gpu.product": self.model, "nvidia.com/gpu.memory": str(self.memory_mib)}


def from_environment(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


def deployment(name, replicas, *, labels=None, spec=None, **rest):
    """Of pods that name no scheduler, as users write them. `rest` is as for `pod`."""
    template = pod("", labels={"app": name} | (labels or {}), spec=spec, **rest)
    del template["spec"]["schedulerName"], template["metadata"]["name"], template["metadata"]["namespace"]
    built = workload("Deployment", name, template, replicas=replicas, selector={"matchLabels": {"app": name}})
    return with_meta(built, namespace="default")


class Cloud(Cluster):
    """The control plane with its controllers, Aliquot's webhook, and stand-in kubelets and agents."""

    def __init__(self, plane, folder, stack):
        super().__init__(plane)
        self.folder = folder
        self.stack = stack
        self.children = []

    def keep(self, child):
        """Watch over a process, and stop it when the test ends."""
        self.children.append(child)
        self.stack.callback(lambda: print(f"--- {child.log}\n{child.log.read_text()[-3000:]}"))
        self.stack.callback(child.stop, patience=0)
        return child

    def start_scheduler(self, *flags):
        scheduler = Scheduler(self.folder, self.kubeconfig, *flags)
        self.keep(scheduler.child)
        return scheduler.wait_until("leading")

    def stop(self, child):
        """Kill a process. If it were asked to end, Cluster Autoscaler's provider would delete its nodes."""
        self.children.remove(child)
        child.process.kill()
        child.process.wait()

    def nodes(self):
        return {node["metadata"]["name"]: node for node in self.request("GET", NODES)["items"]}

    def running(self):
        """The node of each pod that runs and is not terminating."""
        return {
            name: each["spec"]["nodeName"]
            for name, each in self.pods().items()
            if each["status"].get("phase") == "Running" and "deletionTimestamp" not in each["metadata"]
        }

    def scale(self, name, replicas):
        self.request("PATCH", f"{DEPLOYMENTS}/{name}", {"spec": {"replicas": replicas}})

    def age_nodes(self):
        """Make the nodes Ready for long enough that Cluster Autoscaler takes them as their groups' templates."""
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        for name in self.nodes():
            self.request("PATCH", f"{NODES}/{name}/status", {"status": {"conditions": [ready]}})

    def until(self, check, seconds=180):
        """The first true result of `check`. Fails at once if a program ends."""
        return eventually(lambda: self._pause() or check(), seconds)

    def throughout(self, check, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert check()
            self._pause()

    def _pause(self):
        time.sleep(0.5)
        for child in self.children:
            child.check()


class ClusterAutoscaler:
    """Each instance type is a node group, of 0 to 200 nodes."""

    settle_seconds = 25  # in which it removes a node that it thinks unneeded
    _TIMERS = (
        "--scan-interval=2s",
        "--scale-down-unneeded-time=6s",
        "--scale-down-delay-after-add=0s",
        "--scale-down-delay-after-failure=0s",
        "--unremovable-node-recheck-timeout=2s",
        "--node-delete-delay-after-taint=1s",
    )

    def __init__(self):
        self._program = from_environment("ALIQUOT_CLUSTER_AUTOSCALER")
        self._types = {}

    def prepare(self, cloud, *types):
        self._types = {each.name: each for each in types}
        config = {
            "apiVersion": "v1alpha1",
            "readNodesFrom": "configmap",
            "configmap": {"name": "kwok-provider-templates"},
            "nodegroups": {"fromNodeLabelKey": INSTANCE_TYPE},
            "nodes": {
                "skipTaint": True,
                "gpuConfig": {
                    "gpuLabelKey": "nvidia.com/gpu.product",
                    "availableGPUTypes": {each.model: {} for each in types},
                },
            },
        }
        templates = {"apiVersion": "v1", "kind": "List", "items": [self._template(each) for each in types]}
        for name, content in (("config", config), ("templates", templates)):
            metadata = {"name": f"kwok-provider-{name}", "namespace": "kube-system"}
            data = {name: yaml.safe_dump(content)}
            cloud.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})

    def add_node(self, cloud, name, instance_type):
        """Add a node to a group, as if the autoscaler had. Returns its name."""
        node = self._template(self._types[instance_type])
        joined = {"cluster-autoscaler.kwok.nodegroup/name": instance_type, "kwok.x-k8s.io/node": "fake"}
        cloud.create(with_meta(node, name=name, annotations=joined) | {"spec": {"providerID": f"kwok:{name}"}})
        return name

    def start(self, cloud):
        flags = ["--cloud-provider=kwok", f"--kubeconfig={cloud.kubeconfig}", "--leader-elect=false", "--v=2"]
        command = [self._program, *flags, "--address=127.0.0.1:0", *self._TIMERS]
        environment = {
            "KUBECONFIG": str(cloud.kubeconfig),
            "KWOK_PROVIDER_MODE": "local",
            "POD_NAMESPACE": "kube-system",
        }
        self.child = cloud.keep(Child("cluster-autoscaler", command, cloud.folder, environment))
        status = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"
        self.child.wait_until(lambda: "data" in cloud.request("GET", status, allow=[404]))

    @staticmethod
    def _template(instance_type):
        labels = {INSTANCE_TYPE: instance_type.name, "kubernetes.io/os": "linux", "aliquot.io/agent": "true"}
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": instance_type.name,
                "labels": labels | instance_type.labels,
                "annotations": {"cluster-autoscaler.kwok.nodegroup/min-count": "0"},
            },
            "status": {"capacity": instance_type.room, "allocatable": instance_type.room},
        }


class Karpenter:
    """One NodePool, `gpu`, has all instance types. Each costs as much as its cards have memory."""

    settle_seconds = 60

    def __init__(self):
        self._program = from_environment("ALIQUOT_KARPENTER")
        self._definitions = from_environment("ALIQUOT_KARPENTER_CRDS")

    def prepare(self, cloud, *types):
        for path in sorted(self._definitions.glob("*.yaml")):
            cloud.define(yaml.safe_load(path.read_text()))
        (cloud.folder / "instance-types.json").write_text(json.dumps([self._offer(each) for each in types]))
        node_class = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"}
        template = {
            "metadata": {"labels": {"aliquot.io/agent": "true"}},
            "spec": {"nodeClassRef": node_class, "requirements": [_is("karpenter.sh/capacity-type", "on-demand")]},
        }
        cloud.create(
            {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "default"}},
            {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "gpu"}}
            | {"spec": {"template": template}},
        )

    def start(self, cloud):
        port = free_ports(1)[0]
        flags = ["--disable-leader-election=true", "--metrics-port=0", f"--health-probe-port={port}"]
        command = [self._program, *flags, f"--instance-types-file-path={cloud.folder / 'instance-types.json'}"]
        self.child = cloud.keep(Child("karpenter", command, cloud.folder, {"KUBECONFIG": str(cloud.kubeconfig)}))
        self.child.wait_until(lambda: get(f"http://127.0.0.1:{port}/readyz"))

    @staticmethod
    def drift(cloud):
        """Change the pool's template, so that every node that it has now is to be replaced."""
        cloud.request("PATCH", NODE_POOL, {"spec": {"template": {"metadata": {"labels": {"image": "new"}}}}})

    @staticmethod
    def _offer(instance_type):
        labels = {"karpenter.sh/capacity-type": "on-demand", "topology.kubernetes.io/zone": "a"} | instance_type.labels
        offering = {
            "Price": instance_type.cards * instance_type.memory_mib / 81000,
            "Available": True,
            "Requirements": [_is(key, value) for key, value in labels.items()],
        }
        return {
            "name": instance_type.name,
            "architecture": "amd64",
            "operatingSystems": ["linux"],
            "resources": instance_type.room | {"ephemeral-storage": "100Gi"},
            "offerings": [offering],
        }


def _is(key, value):
    return {"key": key, "operator": "In", "values": [value]}


@contextmanager
def running_cloud(programs, folder):
    with ExitStack() as stack:
        (folder / "control-plane").mkdir()
        cloud = Cloud(stack.enter_context(ControlPlane(programs, folder / "control-plane")), folder, stack)
        cloud.define(queue_definition())
        webhook = Webhook(folder, cloud.kubeconfig)
        cloud.keep(webhook.child)
        target = Target(str(cloud.kubeconfig))

        async def register():
            async with connect(target) as api:
                await webhook.register(api)

        async def play_nodes(stop):
            async with connect(target) as api:
                await until_one_ends([Kubelet(api, []).run(), AddedNodes(api).run(), asyncio.to_thread(stop.wait)])

        asyncio.run(register())
        stop = threading.Event()
        thread = threading.Thread(target=lambda: asyncio.run(play_nodes(stop)), daemon=True)
        thread.start()
        stack.callback(thread.join, 10)
        stack.callback(stop.set)
        yield cloud

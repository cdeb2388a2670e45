"""The chart, installed by Helm on a real control plane. Its pods run as processes, under their own service accounts."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from aliquot.sandbox.children import Child, free_ports
from aliquot.sandbox.control_plane import ControlPlane
from tests.support.cluster import Cluster, Scheduler, eventually
from tests.support.planning import command
from tests.support.programs.conda import helm_program
from tests.support.rig import NODE, Rig

CHART = Path(__file__).parents[3] / "deploy" / "chart"
HOME = "/api/v1/namespaces/aliquot"
REGISTRATION = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/aliquot-webhook"
EVERYTHING = {
    "takeover": ["kai-scheduler"],
    "exemptNamespaces": [],
    "requireQueue": True,
    "demand": {
        "mode": True,
        "nodeShapes": [{"instanceType": "a", "cards": 8, "model": "M", "cardMiB": 81000, "cpu": 60, "memory": "1Ti"}],
    },
    "imagePullSecrets": [{"name": "pull"}],
    "scheduler": {"sidecars": [{"name": "login", "image": "proxy"}], "extraArgs": ["--no-evictions"]},
    "webhook": {
        "extendedResources": ["example.com/card"],
        "certManager": True,
        "hideGpusEverywhere": False,
        "nodeSelector": {"pool": "system"},
    },
    "agent": {
        "driverRoot": "/opt/driver",
        "cdiCommand": ["nvidia-ctk", "cdi", "generate"],
        "kubeletDir": "/data/kubelet",
        "podAnnotations": {"team": "ml"},
        "extraVolumes": [{"name": "tools", "hostPath": {"path": "/opt/tools"}}],
        "extraVolumeMounts": [{"name": "tools", "mountPath": "/tools"}],
    },
    "monitoring": {"serviceMonitors": True, "rules": True, "grafanaDashboard": True, "labels": {"release": "1"}},
}


def helm(folder, *arguments):
    """`folder` is its home."""
    program = helm_program()
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=environment, timeout=180)


def namespace(name, labels=None):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}}


class Release(ExitStack):
    """One stand-in node with two cards, which also holds Aliquot's pods."""

    def __init__(self, programs, folder):
        super().__init__()
        self.folder = folder
        self.webhooks = {}  # by address
        self._programs = programs

    def start(self, *flags):
        self.cluster = cluster = Cluster(self.enter_context(ControlPlane(self._programs, self.folder)))
        cluster.create(
            {
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {"name": "nvidia"},
                "handler": "nvidia",
            }
        )
        self.rig = Rig(cluster, self._programs, self.folder)
        self.callback(self.rig.close)
        cluster.request("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"aliquot.io/agent": "true"}}})
        self._flags = flags
        self.helm("install", "--create-namespace")
        # Every one of them is made while the webhook is registered and down.
        eventually(lambda: len(self.pods()) == 5)
        for pod in self.pods():
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": NODE}}
            cluster.request("POST", f"{HOME}/pods/{pod['metadata']['name']}/binding", binding)
        self.rig.start_kubelet()
        self.start_webhooks()
        self.schedulers = [
            Scheduler(self.folder, self.kubeconfig_of(pod), *_flags(pod)) for pod in self.pods("scheduler")
        ]
        for scheduler in self.schedulers:
            self.callback(scheduler.child.stop, patience=0)
        self.rig.start_agent(kubeconfig=self.kubeconfig_of(*self.pods("agent")))
        eventually(lambda: {each.get("/readyz") for each in self.schedulers} == {"leading\n", "standby\n"})
        self.wait_for_webhook()

    def helm(self, action, *flags):
        where = ["--namespace=aliquot", f"--kubeconfig={self.cluster.kubeconfig}"]
        done = helm(self.folder, action, "gpus", CHART, *where, *self._flags, *flags)
        assert done.returncode == 0, done.stderr

    def pods(self, component=""):
        selector = f"?labelSelector=app.kubernetes.io/component%3D{component}" if component else ""
        return self.cluster.request("GET", f"{HOME}/pods{selector}")["items"]

    def start_webhooks(self):
        """The first listens at the Service's address, which is on loopback."""
        service = self.cluster.request("GET", f"{HOME}/services/aliquot-webhook")["spec"]
        assert service["clusterIP"].startswith("127.")
        addresses = [(service["clusterIP"], service["ports"][0]["port"]), ("127.0.0.1", free_ports(1)[0])]
        self.webhooks = {}
        for (host, port), pod in zip(addresses, self.pods("webhook"), strict=True):
            flags = [*_flags(pod), f"--kubeconfig={self.kubeconfig_of(pod)}", f"--listen={host}:{port}"]
            self.webhooks[host, port] = child = Child(pod["metadata"]["name"], command("webhook", *flags), self.folder)
            self.callback(child.stop, patience=0)

    def wait_for_webhook(self):
        trial = {"metadata": {"name": "trial", "annotations": {"gpu-fraction": "0.5"}}}
        trial["spec"] = {"containers": [{"name": "main", "image": "app"}]}
        path = "/api/v1/namespaces/default/pods?dryRun=All"
        eventually(lambda: "spec" in self.cluster.request("POST", path, trial, allow=[500]))

    def token(self, account, pod=None, path=HOME):
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}} if pod else {}
        return self.cluster.request("POST", f"{path}/serviceaccounts/{account}/token", {"spec": spec})["status"][
            "token"
        ]

    def kubeconfig_of(self, pod):
        config = json.loads(self.cluster.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = self.token(pod["spec"]["serviceAccountName"], pod)
        path = self.folder / f"{pod['metadata']['name']}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def logs(self):
        children = [*self.webhooks.values(), self.rig.agent, *(each.child for each in self.schedulers)]
        return "".join(child.log.read_text() for child in children)


def _flags(pod):
    (container,) = pod["spec"]["containers"]
    assert container["command"] == ["aliquot", container["name"]]
    return container["args"]

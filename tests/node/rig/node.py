"""A test's access to the running node: its machine, its cluster and Aliquot's release."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from aliquot.manifests.dialects import native, nvidia
from aliquot.sandbox.programs import install_programs
from tests.node.rig.commands import run
from tests.node.rig.machine import PATIENCE, Machine
from tests.node.rig.toolkit import NODE
from tests.support.cluster import PODS, Cluster, eventually
from tests.support.planning import command
from tests.support.programs.conda import helm_program
from tests.support.programs.release import CHART, HOME, helm
from tests.support.scrape import Scrape, get

RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
# A second replica would only slow the machine, and a card that stays out for minutes would hold up the next case.
_VALUES = (
    *("--set=scheduler.replicas=1", "--set=webhook.replicas=1"),
    "--set=agent.extraArgs={--recovery-seconds=10}",
)


class Node:
    """It holds no state, so any process of the run can make one from the run's folder."""

    def __init__(self, folder):
        self.folder = folder
        self.machine = Machine(folder)
        kubeconfig = folder / "admin.kubeconfig"
        config = json.loads(kubeconfig.read_text())
        server, token = config["clusters"][0]["cluster"]["server"], config["users"][0]["user"]["token"]
        certificate = folder / "apiserver.crt"
        self.cluster = Cluster(
            SimpleNamespace(kubeconfig=kubeconfig, server=server, token=token, certificate=certificate)
        )

    def search_path(self):
        folders = install_programs(), helm_program().parent, Path(sys.executable).parent
        return os.pathsep.join([*map(str, folders), os.environ["PATH"]])

    def kubectl(self, *arguments):
        return run(*self._kubectl(), *arguments, timeout=PATIENCE)

    def helm(self, action, *flags):
        """An upgrade goes back to the values of the installation, but for those in `flags`."""
        where = "--namespace=aliquot", f"--kubeconfig={self.cluster.kubeconfig}"
        done = helm(self.folder, action, "aliquot", CHART, *where, *_VALUES, *flags)
        assert done.returncode == 0, done.stderr

    def aliquot(self, *arguments):
        """Runs a command here, as an administrator. Returns its exit status, and its JSON."""
        return _with_json(command(*arguments, "--output=json", f"--kubeconfig={self.cluster.kubeconfig}"))

    def aliquot_in_agent(self, *arguments):
        """The same in the agent's pod."""
        pod = self.agent()["metadata"]["name"]
        return _with_json(
            [*self._kubectl(), "exec", "-n", "aliquot", pod, "--", "aliquot", *arguments, "--output=json"]
        )

    def own_pods(self, component=""):
        selector = f"?labelSelector=app.kubernetes.io/component%3D{component}" if component else ""
        return self.cluster.request("GET", f"{HOME}/pods{selector}")["items"]

    def agent(self):
        (pod,) = self.own_pods("agent")
        return pod

    def object(self):
        return self.cluster.request("GET", f"/api/v1/nodes/{NODE}")

    def cards(self):
        return native.read_cards(self.object()["metadata"]["annotations"][native.CARDS])

    def scrape(self):
        return Scrape(get(f"http://{self.agent()['status']['podIP']}:9394/metrics"))

    def wait_until_ready(self):
        """Until the chart has rolled out, and would take and place a GPU pod."""
        eventually(lambda: self._rolled_out() and self._offers_cards() and self._admits(), PATIENCE)

    def versions(self):
        about = self.object()["status"]["nodeInfo"]
        return f"kubelet {about['kubeletVersion']}, {about['containerRuntimeVersion']}, Linux {about['kernelVersion']}"

    def _kubectl(self):
        return [install_programs() / "kubectl", "--kubeconfig", self.cluster.kubeconfig, "--cache-dir", self.folder]

    def _rolled_out(self):
        sets = self.cluster.request("GET", "/apis/apps/v1/namespaces/aliquot/daemonsets")["items"]
        wanted = [(each["metadata"]["generation"], 1) for each in sets]
        reached = [(s["status"].get("observedGeneration"), s["status"].get("updatedNumberScheduled")) for s in sets]
        pods = self.own_pods()
        return reached == wanted and len(pods) == 3 and all(map(is_ready, pods))

    def _offers_cards(self):
        node = self.object()
        text = node["metadata"].get("annotations", {}).get(native.CARDS)
        return (
            text
            and all(node["status"]["allocatable"].get(resource, "0") != "0" for resource in (nvidia.GPU, native.SLOT))
            and all(card.healthy for card in native.read_cards(text))
            and native.read_agent_status(text) == native.AgentStatus()
        )

    def _admits(self):
        trial = {"metadata": {"name": "trial", "annotations": {"gpu-fraction": "0.5"}}}
        trial["spec"] = {"containers": [{"name": "main", "image": "app"}]}
        return "spec" in self.cluster.request("POST", f"{PODS}?dryRun=All", trial, allow=[500])


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def _with_json(words):
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=4 * PATIENCE)
    print(done.stdout, done.stderr)
    return done.returncode, json.loads(done.stdout)

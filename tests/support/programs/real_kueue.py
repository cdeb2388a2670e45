"""The real Kueue, installed from its own chart. Its program and the chart come from environment variables."""

import base64
import json
import re
from pathlib import Path

import yaml

from aliquot.sandbox.children import LOOPBACK, Child, free_ports
from tests.support.builders.kueue import flavor
from tests.support.builders.objects import pod
from tests.support.cluster import path_of
from tests.support.programs.cloud import from_environment
from tests.support.programs.release import helm, namespace

HOME = "kueue-system"
KEY = "controller_manager_config.yaml"
_INSTALLED = ("CustomResourceDefinition", "Secret", "Service", "ConfigMap", "WebhookConfiguration")


def documented_settings():
    """The first block of YAML on the page about Kueue."""
    page = Path(__file__).parents[3] / "docs" / "kueue.md"
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)[1])


def manager_pod():
    """With the label, the flag and the volume that Kueue's chart gives its pod."""
    container = {"name": "manager", "image": "kueue", "args": [f"--config=/{KEY}"]}
    spec = {"schedulerName": "none", "volumes": [{"name": "config", "configMap": {"name": "kueue-manager-config"}}]}
    return pod("kueue", container, labels={"app.kubernetes.io/name": "kueue"}, namespace=HOME, spec=spec)


class Kueue:
    """Its webhook listens at its Service's address, which is on loopback. It runs no other server."""

    def __init__(self):
        self._program = from_environment("ALIQUOT_KUEUE")
        self._chart = from_environment("ALIQUOT_KUEUE_CHART")
        self._child = None

    def install(self, cloud):
        self._cloud, self._port = cloud, free_ports(1)[0]
        done = helm(cloud.folder, "template", "kueue", self._chart, f"--namespace={HOME}")
        assert done.returncode == 0, done.stderr
        cloud.create(namespace(HOME))
        for item in filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)):
            if item["kind"] == "Deployment":  # the doctor looks for its pod, which no scheduler takes
                template = item["spec"]["template"]
                spec = template["spec"] | {"schedulerName": "none", "serviceAccountName": "default"}
                self._pod = manager_pod() | {"spec": spec}
                self._pod["metadata"]["labels"] = template["metadata"]["labels"]
            elif item["kind"].endswith(_INSTALLED):
                if item["kind"] == "ConfigMap":
                    self._defaults = yaml.safe_load(item["data"][KEY])
                elif item["kind"].endswith("WebhookConfiguration"):
                    item["metadata"].pop("namespace", None)
                cloud.request("POST", path_of(item), self._at_our_port(item))
        cloud.until(lambda: "spec" in cloud.request("POST", path_of(self._pod), self._pod, allow=[403]))

    def start(self, settings):
        """Start it, or restart it, with these settings over those of its chart."""
        cloud, certificates = self._cloud, self._cloud.folder / "kueue-certificates"
        if self._child:
            cloud.stop(self._child)
        host = cloud.request("GET", f"/api/v1/namespaces/{HOME}/services/kueue-webhook-service")["spec"]["clusterIP"]
        assert host.startswith("127.")
        text = json.dumps(
            self._defaults
            | settings
            | {
                "webhook": {"host": host, "port": self._port, "certDir": str(certificates)},
                "health": {"healthProbeBindAddress": f"{LOOPBACK}:{free_ports(1)[0]}"},
                "metrics": {"bindAddress": "0"},
                "featureGates": {"VisibilityOnDemand": False},
                "leaderElection": {"leaderElect": False},
            }
        )
        cloud.request("PATCH", f"/api/v1/namespaces/{HOME}/configmaps/kueue-manager-config", {"data": {KEY: text}})
        (cloud.folder / KEY).write_text(text)
        command = [self._program, f"--config={cloud.folder / KEY}", f"--kubeconfig={cloud.kubeconfig}"]
        self._child = cloud.keep(Child("kueue", command, cloud.folder))
        secret = f"/api/v1/namespaces/{HOME}/secrets/kueue-webhook-server-cert"
        certificates.mkdir(exist_ok=True)
        for name, content in sorted(
            cloud.until(lambda: cloud.request("GET", secret).get("data")).items(), reverse=True
        ):
            (certificates / name).write_bytes(base64.b64decode(content))  # as a kubelet would
        trial = flavor("trial")
        cloud.until(lambda: "spec" in cloud.request("POST", f"{path_of(trial)}?dryRun=All", trial, allow=[404, 500]))

    def _at_our_port(self, item):
        conversion = item.get("spec", {}).get("conversion", {}).get("webhook")
        for webhook in [*item.get("webhooks", ()), *filter(None, [conversion])]:
            webhook["clientConfig"]["service"]["port"] = self._port
        if item["metadata"]["name"] == "kueue-webhook-service":
            item["spec"]["ports"][0]["port"] = self._port
        return item

"""Kubernetes' own programs, beside a test's API server."""

import json
from contextlib import contextmanager

from aliquot.sandbox.children import Child
from aliquot.sandbox.control_plane import DRA_GATES
from tests.support.cluster import PODS, eventually


@contextmanager
def _running(programs, folder, name, *flags):
    common = [f"--feature-gates={DRA_GATES}", "--secure-port=0", "--leader-elect=false"]
    child = Child(name, [str(programs / name), *common, *flags], folder)
    try:
        yield child
    finally:
        child.stop(patience=0)


def kube_scheduler(programs, folder, kubeconfig, *flags):
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig), "qps": 5000, "burst": 5000},
    }
    (folder / "kube-scheduler.json").write_text(json.dumps(settings))
    return _running(programs, folder, "kube-scheduler", f"--config={folder / 'kube-scheduler.json'}", *flags)


def controllers(programs, folder, kubeconfig, *names):
    flags = [f"--kubeconfig={kubeconfig}", f"--controllers={','.join(names)}", "--kube-api-qps=500"]
    flags += ["--kube-api-burst=500", f"--flex-volume-plugin-dir={folder}"]
    return _running(programs, folder, "kube-controller-manager", *flags)


def verdicts(cluster, scheduler, pods, meanwhile=lambda: None, whys=None):
    """The node that kube-scheduler gives each pod, or None. Those that it refuses are deleted again, and their
    conditions put in `whys`."""
    cluster.create(*(pod | {"spec": pod["spec"] | {"schedulerName": "default-scheduler"}} for pod in pods))
    names = [pod["metadata"]["name"] for pod in pods]

    def all_tried():
        scheduler.check()
        meanwhile()
        seen = cluster.pods()
        return (
            all(seen[name]["spec"].get("nodeName") or seen[name]["status"].get("conditions") for name in names) and seen
        )

    seen = eventually(all_tried, seconds=60 + len(pods))
    nodes = {name: seen[name]["spec"].get("nodeName") for name in names}
    for name in (name for name, node in nodes.items() if node is None):
        if whys is not None:
            whys[name] = seen[name]["status"]["conditions"][0]["message"]
        cluster.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
    return nodes

"""Builds the cases' pods as a user would write them, and watches them on the node."""

import json
import time
from uuid import UUID

from tests.node.rig.archives import APP, NO_LIBDL
from tests.node.rig.node import is_ready
from tests.node.rig.toolkit import UUIDS
from tests.support.builders import objects
from tests.support.cluster import PODS, path_of

WAIT_SECONDS = 120
SECONDS_PER_POD = 15  # on top of that, for each of several that start or stop together
SHIM = "libaliquot.so"
OPTED_OUT = {"aliquot.io/webhook": "ignore"}


def until(check, seconds=WAIT_SECONDS):
    """The first true result of `check`. It asks seldom, since the machine pays for each question."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} seconds"
        time.sleep(0.5)
    return result


def working(name="main", *, does=None, env=None, fields=None, **limits):
    """A container that runs workload.py, whose arguments are `does`."""
    variables = [{"name": key, "value": value} for key, value in (env or {}).items()]
    own = {"image": APP, "args": [json.dumps(does or {})], "env": variables}
    return objects.container(name, **limits) | own | (fields or {})


def sleeping(name="main", **limits):
    """A container that starts sooner, and uses no card."""
    return objects.container(name, **limits) | {"image": NO_LIBDL}


def pod(name, *containers, card=None, annotations=None, spec=None, **rest):
    """Its network and its service account are left out, since each costs seconds under emulation."""
    quick = {"hostNetwork": True, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 1}
    pinned = {} if card is None else {"nvidia.com/use-gpuuuid": UUIDS[card]}
    spec = {"schedulerName": "default-scheduler"} | quick | (spec or {})
    return objects.pod(name, *containers, annotations=pinned | (annotations or {}), spec=spec, **rest)


def with_gpu_init(name):
    """A pod whose GPU init container ends at once."""
    setup = sleeping("setup", gpu=1, mem=1000) | {"command": ["sleep", "0"]}
    return pod(name, sleeping(gpu=1, mem=1000), init=[setup])


class Pods:
    """Those of one case, by name."""

    def __init__(self, node):
        self._node = node
        self._cluster = node.cluster
        self._paths = {}

    def create(self, *items):
        for made in self._cluster.create(*items):
            self._paths[made["metadata"]["name"]] = f"{path_of(made)}/{made['metadata']['name']}"

    def start(self, *items):
        self.create(*items)
        self.wait_until_running(*(item["metadata"]["name"] for item in items))

    def wait_until_running(self, *names):
        for name in names:
            until(lambda name=name: is_ready(self._alive(name)), WAIT_SECONDS + SECONDS_PER_POD * len(names))

    def delete(self, *names):
        paths = [self._paths.pop(name) for name in names]
        for path in paths:
            self._cluster.request("DELETE", f"{path}?propagationPolicy=Foreground", allow=[404])
        patience = WAIT_SECONDS + SECONDS_PER_POD * len(paths)
        until(lambda: not any("spec" in self._cluster.request("GET", path, allow=[404]) for path in paths), patience)

    def clear(self):
        self.delete(*self._paths)
        self._cluster.request("DELETE", "/api/v1/namespaces/default/events")

    def get(self, name):
        return self._cluster.request("GET", self._paths.get(name, f"{PODS}/{name}"))

    def status(self, name, container="main"):
        status = self.get(name)["status"]
        statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((each for each in statuses if each["name"] == container), {"state": {}})

    def is_undisturbed(self, name):
        status = self.status(name)
        return (status.get("restartCount"), list(status["state"])) == (0, ["running"]) and is_ready(self.get(name))

    def log(self, name, container="main"):
        return self._node.kubectl("logs", name, "-c", container, "-n", self.get(name)["metadata"]["namespace"])

    def reports(self, name, container="main", count=1):
        """Waits for what that many of the workload's processes say."""

        def said():
            self._alive(name)
            lines = self.log(name, container).splitlines() if self.status(name, container).get("containerID") else []
            found = [json.loads(line) for line in lines if line.startswith("{")]
            return found if len(found) >= count else None

        return [each | {"cards": [f"GPU-{UUID(card)}" for card in each["cards"]]} for each in until(said)]

    def report(self, name, container="main"):
        return self.reports(name, container)[0]

    def event(self, name, reason, containing=""):
        """Waits for such an event about the pod or node of that name. Returns its message."""

        def messages():
            found = self._cluster.request("GET", f"/api/v1/events?fieldSelector=involvedObject.name%3D{name}")["items"]
            return [each["message"] for each in found if each["reason"] == reason and containing in each["message"]]

        return until(messages)[0]

    def _alive(self, name):
        """The pod. There is no use in waiting for one that has failed or crashed."""
        found = self.get(name)
        status = found["status"]
        assert status["phase"] != "Failed", status
        for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            assert not each.get("lastState", {}).get("terminated", {}).get("exitCode"), each
        return found

"""A test's client for a real API server, and the scheduler processes that it starts."""

import http.client
import json
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from aliquot.sandbox.children import Child, free_ports
from tests.support.builders import objects
from tests.support.builders.objects import GRANTS
from tests.support.planning import command
from tests.support.scrape import Scrape, get

PODS = "/api/v1/namespaces/default/pods"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
DRA = "/apis/resource.k8s.io/v1"
CLAIMS = f"{DRA}/namespaces/default/resourceclaims"
LEASE = f"{LEASES}/aliquot-scheduler"


def eventually(check, seconds=60):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} seconds"
        time.sleep(0.1)
    return result


def _plural(kind):
    return f"{kind[:-1]}ies" if kind.endswith("y") else kind + ("es" if kind.endswith("s") else "s")


def path_of(item):
    version = item["apiVersion"]
    namespace = item["metadata"].get("namespace")
    kind = item["kind"].lower()
    return f"/api{'s' * ('/' in version)}/{version}{f'/namespaces/{namespace}' if namespace else ''}/{_plural(kind)}"


class Cluster:
    def __init__(self, plane):
        self.plane = plane
        self.kubeconfig = plane.kubeconfig
        self._tls = ssl.create_default_context(cafile=plane.certificate)
        self._local = threading.local()

    def request(self, method, path, body=None, *, allow=()):
        # The API server closes a connection that has been idle for 90 seconds.
        used, self._local.used = getattr(self._local, "used", None), time.monotonic()
        if used is None or self._local.used - used > 60:
            self._local.connection = http.client.HTTPSConnection(urlsplit(self.plane.server).netloc, context=self._tls)
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.plane.token}", "Content-Type": content_type}
        self._local.connection.request(method, path, body and json.dumps(body), headers)
        response = self._local.connection.getresponse()
        content = response.read()
        reply = json.loads(content) if content.startswith(b"{") else {"code": response.status}
        assert response.status < 300 or response.status in allow, reply
        return reply

    def create(self, *items):
        if len(items) < 50:
            return [self.request("POST", path_of(item), item) for item in items]
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(lambda item: self.request("POST", path_of(item), item), items))

    def start(self, *pods):
        """Create bound pods, and report them as running."""
        for pod in self.create(*pods):
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            self.request("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})

    def start_agent_pod(self, name, *, on, address, privileged=True):
        """Create a pod with an agent's labels, and report it as running at this IP address."""
        labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": "agent"}
        volumes = [{"name": "proc", "hostPath": {"path": "/proc"}}] if privileged else []
        self.create(objects.pod(name, on=on, labels=labels, spec={"volumes": volumes}))
        self.request("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running", "podIP": address}})

    def define(self, definition):
        """Install a custom resource, and wait until it is served. Returns the definition's path."""
        self.request("POST", DEFINITIONS, definition, allow=[409])
        spec = definition["spec"]
        folder = f"/apis/{spec['group']}/{spec['versions'][0]['name']}"
        plural = spec["names"]["plural"]
        eventually(lambda: plural in [r["name"] for r in self.request("GET", folder, allow=[404]).get("resources", [])])
        return f"{DEFINITIONS}/{definition['metadata']['name']}"

    def define_loosely(self, api_version, kind, scope="Namespaced", **of_version):
        """Another project's resource, with any fields allowed."""
        (group, version), plural = api_version.split("/"), _plural(kind.lower())
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema} | of_version]
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions}
        approval = {"api-approved.kubernetes.io": "unapproved, for tests"}  # a group under k8s.io needs one
        return self.define({"metadata": {"name": f"{plural}.{group}", "annotations": approval}, "spec": spec})

    def pod(self, name):
        return self.request("GET", f"{PODS}/{name}")

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.request("GET", PODS)["items"]}

    def claims(self):
        return {claim["metadata"]["name"]: claim for claim in self.request("GET", CLAIMS)["items"]}

    def bound(self):
        return {name: pod for name, pod in self.pods().items() if pod["spec"].get("nodeName")}

    def delete_pod(self, name):
        self.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def crash(self, leader):
        """Kill the leader, and shorten its Lease, so that the next one need not wait long for that."""
        leader.process.kill()
        leader.process.wait()
        self.request("PATCH", LEASE, {"spec": {"leaseDurationSeconds": 1}})

    def grants(self, name):
        """Waits for the pod to be bound."""
        eventually(lambda: self.pod(name)["spec"].get("nodeName"))
        return json.loads(self.pod(name)["metadata"]["annotations"][GRANTS])["containers"]

    def condition(self, name, containing=""):
        """Waits for the pod to be marked as not scheduled."""

        def marked():
            conditions = self.pod(name)["status"].get("conditions", [])
            return [c for c in conditions if c["type"] == "PodScheduled" and containing in c.get("message", "\0")]

        condition = eventually(marked)[0]
        assert condition["status"] == "False"
        return condition

    def events(self, name):
        found = self.request("GET", f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{name}")
        return [(event["reason"], event["message"]) for event in found["items"]]

    def promised_mib(self):
        """By card, from the pods' annotations alone."""
        promised = Counter()
        for pod in self.bound().values():
            for grants in json.loads(pod["metadata"]["annotations"][GRANTS])["containers"].values():
                for grant in grants:
                    promised[grant["uuid"]] += grant["memory_mib"]
        return promised

    def clear(self):
        for path in (f"{PODS}?gracePeriodSeconds=0", "/api/v1/nodes", "/api/v1/namespaces/default/events"):
            self.request("DELETE", path)
        for path in (
            LEASE,
            "/api/v1/namespaces/default/resourcequotas",
            "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
            *(
                f"{DRA}/{kind}"
                for kind in ("resourceslices", "deviceclasses", "namespaces/default/resourceclaimtemplates")
            ),
            "/apis/resource.k8s.io/v1alpha3/devicetaintrules",
            CLAIMS,
            *self._custom_collections(),
        ):
            self.request("DELETE", path, allow=[404])
        for name in self.claims():
            self.request("PATCH", f"{CLAIMS}/{name}", {"metadata": {"finalizers": []}}, allow=[404])

    def _custom_collections(self):
        """Definitions outlive the test that installed them. Their objects must not."""
        for definition in self.request("GET", DEFINITIONS)["items"]:
            spec = definition["spec"]
            scope = "/namespaces/default" if spec["scope"] == "Namespaced" else ""
            yield f"/apis/{spec['group']}/{spec['versions'][0]['name']}{scope}/{spec['names']['plural']}"


class Scheduler:
    def __init__(self, folder, kubeconfig, *flags, command=command):
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        arguments = [
            "scheduler",
            "--kubeconfig",
            kubeconfig,
            "--listen",
            self.address,
            "--dashboard-address=off",
            *flags,
        ]
        self.child = Child(f"scheduler-{self.address.rpartition(':')[2]}", command(*arguments), folder)
        self.process = self.child.process

    def get(self, path):
        return get(f"http://{self.address}{path}")

    def scrape(self):
        return Scrape(self.get("/metrics"))

    def wait_until(self, role):
        self.child.wait_until(lambda: self.get("/readyz") == f"{role}\n")
        return self

    def metric(self, series):
        lines = (line.rpartition(" ") for line in self.get("/metrics").splitlines())
        return next((float(value) for name, _, value in lines if name == series), None)

    def logs(self):
        return [json.loads(line) for line in self.child.log.read_text().splitlines()]

"""Watches the API server from a process of its own, and keeps its own books. It shares no code with Aliquot.

Usage: python checker.py KUBECONFIG REPORT

It knows the pods of the fault run: app containers only, each asking for whole cards or for MiB and percent.
"""

import base64
import http.client
import json
import ssl
import sys
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from pathlib import Path

GANG = "pod-group-name"
GANG_SIZE = "gang-size"
_GRANTS = "aliquot.io/grants"


def _number(text):
    return int(text.removesuffix("k")) * 1000 if text.endswith("k") else int(text)


def _notes(pod):
    return pod["metadata"].get("annotations", {})


def _asks(pod):
    """Cards, MiB (None for all) and percent, by container."""
    limits = {each["name"]: each["resources"]["limits"] for each in pod["spec"]["containers"]}
    return {
        name: (int(asked["nvidia.com/gpu"]), _number(asked["nvidia.com/gpumem"]), int(asked["nvidia.com/gpucores"]))
        if "nvidia.com/gpumem" in asked
        else (int(asked["nvidia.com/gpu"]), None, 100)
        for name, asked in limits.items()
    }


class Books:
    def __init__(self, nodes):
        self.cards = {
            node["metadata"]["name"]: {
                card["uuid"]: card["memory_mib"]
                for card in json.loads(node["metadata"]["annotations"]["aliquot.io/cards"])["cards"]
            }
            for node in nodes
        }
        self.pods = {}
        self.violations = set()
        self.counts = Counter()
        self.version = 0
        self._partial_since = {}
        self._longest_partial = 0.0

    def see(self, changed, gone=()):
        for uid in gone:
            self.pods.pop(uid, None)
        for pod in changed:
            before = self.pods.get(pod["metadata"]["uid"])
            if before and before["spec"].get("nodeName"):
                if _notes(before).get(_GRANTS) != _notes(pod).get(_GRANTS):
                    self.violations.add(f"the grant of {pod['metadata']['name']} changed")
            elif pod["spec"].get("nodeName"):
                self.counts["bound"] += 1
                self._check_grant(pod)
            self.pods[pod["metadata"]["uid"]] = pod
        self.counts["states"] += 1
        memory, cores, _ = self._held()
        for uuid, size in (card for cards in self.cards.values() for card in cards.items()):
            if memory[uuid] > size or cores[uuid] > 100:
                self.violations.add(f"{uuid} is overfilled: {memory[uuid]} MiB, {cores[uuid]}%")
        self._partial()

    def report(self):
        waiting = [pod for pod in self.pods.values() if not pod["spec"].get("nodeName")]
        return {
            "violations": sorted(self.violations),
            "partly_bound": self._partial(),
            "longest_partly_bound_seconds": round(self._longest_partial, 1),
            "fit_but_wait": sorted(pod["metadata"]["name"] for pod in waiting if self._fits(pod)),
            "waiting": len(waiting),
            "running": sum(pod.get("status", {}).get("phase") == "Running" for pod in self.pods.values()),
            "holding": len(self._holders()),
            "version": self.version,
            **self.counts,
        }

    def _check_grant(self, pod):
        grants = json.loads(_notes(pod).get(_GRANTS, "{}")).get("containers", {})
        cards = self.cards[pod["spec"]["nodeName"]]
        for name, (count, mib, cores) in _asks(pod).items():
            given = grants.get(name, [])
            right = {g["uuid"] for g in given if (g["memory_mib"], g["cores"]) == (mib or cards.get(g["uuid"]), cores)}
            if not len(given) == len(right & cards.keys()) == count:
                self.violations.add(f"{pod['metadata']['name']} was not granted what it asked for")

    def _holders(self):
        """A terminating pod still holds its grant."""
        bound = (pod for pod in self.pods.values() if pod["spec"].get("nodeName"))
        return [pod for pod in bound if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")]

    def _held(self):
        memory, cores, users = Counter(), Counter(), Counter()
        for pod in self._holders():
            for given in json.loads(_notes(pod).get(_GRANTS, "{}")).get("containers", {}).values():
                for grant in given:
                    memory[grant["uuid"]] += grant["memory_mib"]
                    cores[grant["uuid"]] += grant["cores"]
                    users[grant["uuid"]] += 1
        return memory, cores, users

    def _gangs(self):
        gangs = defaultdict(list)
        for pod in self.pods.values():
            if GANG in _notes(pod) and not pod["metadata"].get("deletionTimestamp"):
                gangs[_notes(pod)[GANG]].append(pod)
        return gangs

    def _partial(self):
        now = time.monotonic()
        self._longest_partial = max([self._longest_partial, *(now - since for since in self._partial_since.values())])
        self._partial_since = {
            name: self._partial_since.get(name, now)
            for name, pods in self._gangs().items()
            if 0 < sum(bool(pod["spec"].get("nodeName")) for pod in pods) < int(_notes(pods[0])[GANG_SIZE])
        }
        return sorted(self._partial_since)

    def _fits(self, pod):
        """A gang's pods are alike, so if they fit at all, they fit one by one on the first card with room."""
        together = [pod]
        if GANG in _notes(pod):
            together = self._gangs()[_notes(pod)[GANG]]
            if len(together) < int(_notes(pod)[GANG_SIZE]):
                return False
        memory, cores, users = self._held()
        for each in (each for each in together if not each["spec"].get("nodeName")):
            ((count, mib, percent),) = _asks(each).values()
            for cards in self.cards.values():
                roomy = [
                    uuid
                    for uuid, size in cards.items()
                    if memory[uuid] + (mib or size) <= size
                    and cores[uuid] + max(percent, 1) <= 100
                    and users[uuid] < 32
                ]
                if len(roomy) >= count:
                    for uuid in roomy[:count]:
                        memory[uuid] += mib or cards[uuid]
                        cores[uuid] += percent
                        users[uuid] += 1
                    break
            else:
                return False
        return True


def _follow(get, books, lock):
    """Lists again only when the server can no longer tell what happened meanwhile."""
    version = None
    while True:
        try:
            if version is None:
                listed = json.load(get("/api/v1/pods"))
                version = listed["metadata"]["resourceVersion"]
                with lock:
                    books.counts["lists"] += 1
                    books.see(listed["items"], books.pods.keys() - {pod["metadata"]["uid"] for pod in listed["items"]})
                    books.version = int(version)
            for event in map(json.loads, get(f"/api/v1/pods?watch=true&resourceVersion={version}")):
                pod = event["object"]
                if event["type"] == "ERROR":
                    version = None
                    break
                version = pod["metadata"]["resourceVersion"]
                with lock:
                    books.see(*(([], [pod["metadata"]["uid"]]) if event["type"] == "DELETED" else ([pod],)))
                    books.version = int(version)
        except (OSError, http.client.HTTPException, json.JSONDecodeError):
            time.sleep(0.1)


def main(kubeconfig, report):
    config = json.loads(kubeconfig.read_text())
    cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    opener.addheaders = [("Authorization", f"Bearer {token}")]

    def get(path):
        return opener.open(cluster["server"] + path)

    books, lock = Books(json.load(get("/api/v1/nodes"))["items"]), threading.Lock()
    follower = threading.Thread(target=_follow, args=(get, books, lock), daemon=True)
    follower.start()
    while follower.is_alive():
        with lock:
            report.with_suffix(".new").write_text(json.dumps(books.report()))
        report.with_suffix(".new").replace(report)
        time.sleep(0.2)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Follows the run's etcd from a process of its own, and keeps writing a report.

Usage: python -m tests.support.fault_run.checker ETCD_URL FOLDER

Unlike the API server's watches, etcd's has the writes to all kinds in one order, and misses none while that restarts.
"""

import base64
import json
import ssl
import struct
import sys
import threading
import time
import urllib.request
import uuid
from functools import partial
from pathlib import Path

from tests.support.fault_run.books import Books, node_of
from tests.support.fault_run.due import due

_STORAGE = (b"persistentvolumeclaims", b"persistentvolumes")
_RESOURCES = (b"pods", b"minions", b"events", b"resourceclaims", b"resourceslices", *_STORAGE)  # minions are nodes


def limits_in_force(folder, pod):
    """MiB by card, from the file that the pod's shim reads. None if there is none."""
    policy = folder / "nodes" / node_of(pod) / "agent" / "pods" / pod["metadata"]["uid"] / "main" / "policy"
    try:
        content = policy.read_bytes()
    except FileNotFoundError:
        return None
    cards = struct.iter_unpack("<16sQ8x", content[24:][: 32 * int.from_bytes(content[12:16], "little")])
    return {f"GPU-{uuid.UUID(bytes=name)}": size >> 20 for name, size in cards}


def _writes(url, folder):
    """Yield the revision and the key of each write, and the object's JSON, or None for a deletion."""
    tls = ssl.create_default_context(cafile=folder / "etcd.crt")
    tls.load_cert_chain(folder / "etcd.crt", folder / "etcd.key")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    first, last = (base64.b64encode(key).decode() for key in (b"/registry/", b"/registry0"))
    request = {"create_request": {"key": first, "range_end": last, "start_revision": 1}}
    for line in opener.open(f"{url}/v3/watch", json.dumps(request).encode()):
        for event in json.loads(line)["result"].get("events", []):
            entry = event["kv"]
            value = None if event.get("type") == "DELETE" else base64.b64decode(entry["value"])
            yield int(entry["mod_revision"]), base64.b64decode(entry["key"]), value


class Checker:
    def __init__(self, folder):
        self._books = Books(partial(limits_in_force, folder))
        self._revision = 0
        self._lock = threading.Lock()

    def follow(self, writes):
        stored = {}
        for revision, key, value in writes:
            with self._lock:
                if key.split(b"/")[2] in _RESOURCES:
                    self._see(stored, key, value)
                self._revision = revision

    def report(self):
        with self._lock:
            books = self._books
            books.time_gangs()
            return {
                "violations": sorted(books.violations),
                "due": due(books),
                "longest_partly_bound_seconds": round(books.longest_partly_bound, 1),
                "waiting": sum(not node_of(pod) for pod in books.pods.values()),
                "holding": len(books.holders()),
                "revision": self._revision,
                "counts": dict(books.counts),
            }

    def _see(self, stored, key, value):
        if value is None:
            if key in stored:
                self._books.see(stored.pop(key), gone=True)
            return
        self._books.see(item := json.loads(value))
        if item["kind"] != "Event":
            stored[key] = item


def main(url, folder):
    checker, report = Checker(folder), folder / "report.json"
    follower = threading.Thread(target=checker.follow, args=[_writes(url, folder)], daemon=True)
    follower.start()
    while follower.is_alive():
        report.with_suffix(".new").write_text(json.dumps(checker.report()))
        report.with_suffix(".new").replace(report)
        time.sleep(0.3)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

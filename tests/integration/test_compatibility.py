"""The routes, series and JSON fields that a release has offered, in tests/compatibility/v1/running.json, stay.

That file holds what the first release showed in these same set-ups. The product is reached only through its commands
and HTTP, so that the tests run unchanged on any release.
"""

import http.client
import json
import os
import ssl
from contextlib import closing, suppress

import pytest
import ryaml
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.test_surface import CHART, V1, fields
from tests.support.builders.objects import pod
from tests.support.builders.remote import server, using
from tests.support.builders.teams import kai_queue, namespaced, queue
from tests.support.cluster import Child, eventually, free_ports
from tests.support.planning import command, run
from tests.support.rig import NODE, working

RELEASED = json.loads((V1 / "running.json").read_text())
PROBES = ("/healthz", "/readyz")


def lost(part, look, seconds=0):
    """What was released of this part, and is not in what `look` returns. It looks again for up to `seconds`."""
    released, seen = set(RELEASED[part]), []
    assert released, f"nothing is recorded of {part}"
    with suppress(AssertionError):
        eventually(lambda: seen.append(look()) or released <= seen[-1], seconds)
    return sorted(released - seen[-1])


def series(page):
    """Each series with its type, and with each of its label names. The client library's `_created` are not public."""
    return {
        fact
        for family in text_string_to_metric_families(page)
        for name, labels, *_ in family.samples
        if not name.endswith("_created")
        for fact in (f"{name}: {family.type}", *(f"{name}{{{label}}}" for label in labels))
    }


def printed(*arguments, **options):
    """The fields of a command's JSON, whatever its exit status."""
    done = run(*arguments, "-o", "json", **options)
    if not done.stdout:
        pytest.fail(done.stderr)
    return fields(json.loads(done.stdout))


def answer(connection, path, body=None):
    """The method, path and status of a request; then the reply's media type, and its fields if it is JSON."""
    method = "POST" if body else "GET"
    with closing(connection):
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        content, media_type = reply.read(), reply.headers.get_content_type()
    inside = fields(json.loads(content)) - {""} if media_type == "application/json" else ()
    return {f"{method} {path} {fact}" for fact in (reply.status, media_type, *inside)}


def routes(address):
    return set().union(*(answer(http.client.HTTPConnection(address, timeout=30), p) for p in (*PROBES, "/metrics")))


def test_no_released_route_series_or_field_of_the_agent_the_scheduler_top_or_doctor_is_gone(make_rig, start_scheduler):
    rig = make_rig(memory_mib=80000, instances=(("2g.20gb", 20000),))
    cluster = rig.cluster
    cluster.define(ryaml.loads((CHART / "crds" / "queues.yaml").read_text()))
    kai_queues = cluster.define_loosely("scheduling.run.ai/v2", "Queue", scope="Cluster")
    scheduler = start_scheduler(cluster, "--fair-over-time", "--no-evictions", role=None)
    rig.start_agent()
    rig.start_kubelet()
    in_queue = {"aliquot.io/queue": "ml"}
    cluster.create(
        queue("all", 2),
        queue("ml", 1, limit=2, parent="all"),
        queue("orphan", parent="gone"),
        kai_queue("vision", 0.5),
        namespaced("v1", "ResourceQuota", "gpu", hard={"limits.nvidia.com/gpumem": "900k"}),
        server("server", 16000),
        using("client", "server", on=NODE),
        pod("chat", working(takes=1000, busy=20, gpu=1, mem=4000, cores=30), labels=in_queue),
        pod("divided", working(takes=100, **{"nvidia.com/mig-2g.20gb": 1}), labels=in_queue),
        pod("waiting", gpu=1, mem=100000),
        rig.granting(pod("refused", gpu=1), main=[(1, 100, 0)]),  # the parent of an instance cannot be granted
    )
    rig.driver.raise_xid(rig.uuids[0], 13)  # a program's own fault, which leaves the card in service
    scheduler.wait_until("leading")
    reach = ("--kubeconfig", cluster.kubeconfig)
    looks = {
        "agent series": lambda: series(rig.get("/metrics")),
        "scheduler series": lambda: series(scheduler.get("/metrics")),
        "agent routes": lambda: routes(rig.host.address),
        "scheduler routes": lambda: routes(scheduler.address),
        "top": lambda: printed("top", *reach),
        "doctor": lambda: printed("doctor", *reach),
    }
    try:
        missing = {part: lost(part, look, seconds=30) for part, look in looks.items()}
    finally:
        cluster.request("DELETE", kai_queues)
    assert missing == {part: [] for part in looks}


def test_no_released_route_of_the_webhook_is_gone(cluster, tmp_path):
    address, certificate = f"127.0.0.1:{free_ports(1)[0]}", cluster.plane.certificate  # which is for loopback
    (tmp_path / "tls.crt").symlink_to(certificate)
    (tmp_path / "tls.key").symlink_to(certificate.with_suffix(".key"))
    tls = ssl.create_default_context(cafile=certificate)

    def ask(path, body=None):
        return answer(http.client.HTTPSConnection(address, timeout=30, context=tls), path, body)

    def review(built):
        request = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": "default", "object": built}
        return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}

    def look():
        patched = pod("patched", gpu=1, mem=1000, spec={"schedulerName": "default-scheduler"})
        rejected = pod("rejected", annotations={"gpu-fraction": "half"})
        with suppress(ConnectionRefusedError):
            return set().union(*map(ask, PROBES), *(ask("/mutate", review(each)) for each in (patched, rejected)))
        webhook.check()
        return set()

    webhook = Child("webhook", command("webhook", "--listen", address, "--cert-dir", tmp_path), tmp_path)
    try:
        assert lost("webhook routes", look, seconds=30) == []
    finally:
        webhook.stop(patience=0)
        print(webhook.log.read_text())


def test_no_released_field_of_selftest_is_gone(make_rig):
    environment = os.environ | make_rig(cards=1).driver.environment()
    assert lost("selftest", lambda: printed("selftest", "--seconds=1", env=environment)) == []

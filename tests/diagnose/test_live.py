"""A real API server and a real Prometheus that holds the incident. The kubelet's log service and `az` stand in."""

import json
import os
import re
import shlex
import socket
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from aliquot.sandbox.control_plane import ControlPlane, answers
from aliquot.sandbox.keys import write_loopback_certificate
from aliquot.sandbox.programs import install_programs
from tests.support.builders import incidents as i
from tests.support.builders.oom_scenarios import AKS, DRIVER_REFUSED, PROBE
from tests.support.cluster import Cluster, eventually, path_of
from tests.support.planning import run
from tests.support.programs.conda import installed
from tests.support.programs.history import empty_prometheus, fetch, managed, remote_write, serving

TOKEN, SECRET = "t0ken-of-prometheus", "s3cret-of-the-pod"
ODD_NAME = 'a"b\\c} or up{'
GONE_CARD = "GPU-gone"
WINDOW = ["--since", i.at(-30), "--until", i.at(i.END + 200)]


class AuditedPlane(ControlPlane):
    def _api_server_flags(self):
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]}
        (self._folder / "policy.json").write_text(json.dumps(policy))
        with (self._folder / "tokens.csv").open("a") as tokens:
            tokens.write("narrow-token,narrow,narrow\n")
        audit = {"audit-policy-file": self._folder / "policy.json", "audit-log-path": self._folder / "audit.log"}
        return super()._api_server_flags() | audit


def fill_cluster(cluster, kubelet_port):
    def create(item):
        made = cluster.request("POST", path_of(item), item)
        if "status" in item:
            cluster.request("PATCH", f"{path_of(item)}/{item['metadata']['name']}/status", {"status": item["status"]})
        return made["metadata"]["uid"]

    for name in ("ml", "gpu-operator"):
        create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    kubelet = {"daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}}}
    create(i.node(AKS, addresses=[{"type": "InternalIP", "address": "127.0.0.1"}], **kubelet))
    create(i.exporter(command=["dcgm-exporter", "--address=:9555", f"--password={SECRET}"]))
    create(i.pod(mib=10240, meta={"uid": None}, env=[{"name": "HF_TOKEN", "value": SECRET}]))
    uid = create(i.pod(i.KILLED, card="GPU-quiet", meta={"name": "probed", "uid": None}))
    create(i.event("Killing", PROBE, i.END - 30, name="probed", uid=uid))
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "pods", "namespace": "ml"}}
    create({**head, "kind": "Role", "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "pods"}
    create({**head, "kind": "RoleBinding", "roleRef": role, "subjects": [{"kind": "User", "name": "narrow"}]})


def history():
    def of(pod):
        return {"exported_namespace": "ml", "exported_pod": pod, "exported_container": "main", "pod": "dcgm-exporter-x"}

    ours = i.card(i.filling()) + i.share(3, 10) + i.share(70, 20, namespace="lab", pod="hog")
    ours += i.card(i.filling(), uuid=GONE_CARD, **of("gone")) + i.card(i.filling(), uuid="GPU-odd", **of(ODD_NAME))
    theirs = i.card(100, uuid="GPU-staging", **of("gone")) + i.share(10, 10, uuid="GPU-staging")
    return [
        {**series, "metric": series["metric"] | {"cluster": cluster}}
        for cluster, several in (("prod", ours), ("staging", theirs))
        for series in several
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    programs = installed(install_programs)
    folder = tmp_path_factory.mktemp("site")
    tls = folder / "site.crt", folder / "site.key"
    write_loopback_certificate(*tls)
    (folder / "token").write_text(f"{TOKEN}\n")

    def kubelet(path, _):
        is_dead_run = path.startswith("/containerLogs/ml/chat/main?") and "previous=true" in path
        return 200, i.log(DRIVER_REFUSED, i.CUDA_OOM).encode() * (is_dead_run and "timestamps=true" in path)

    def gateway(path, headers):
        is_known = (headers["Authorization"], headers["X-Scope-OrgID"]) == (f"Bearer {TOKEN}", "ml")
        return (200, fetch(url + path)) if is_known else (403, b"who are you?")

    with ExitStack() as stack:
        url = stack.enter_context(empty_prometheus(folder))
        plane = stack.enter_context(AuditedPlane(programs, folder, controllers=False))
        fill_cluster(Cluster(plane), stack.enter_context(serving(kubelet, *tls)))
        remote_write(url, history())
        guarded = f"https://127.0.0.1:{stack.enter_context(serving(gateway, *tls))}"
        narrow = folder / "narrow.kubeconfig"
        narrow.write_text(plane.kubeconfig.read_text().replace(plane.token, "narrow-token"))
        eventually(lambda: answers(f"{plane.server}/api/v1/namespaces/ml/pods/chat", "narrow-token", plane.certificate))
        yield SimpleNamespace(folder=folder, admin=plane.kubeconfig, narrow=narrow, url=url, guarded=guarded, ca=tls[0])


def diagnose(*arguments, **options):
    done = run("diagnose", *arguments, "-o", "json", **options)
    assert done.returncode == 0, done.stderr
    return i.Outcome(json.loads(done.stdout))


def test_it_only_reads_and_what_it_saves_gives_the_same_verdicts(site, tmp_path):
    access = [
        "--prometheus",
        site.guarded,
        "--prometheus-ca",
        site.ca,
        "--prometheus-token-file",
        site.folder / "token",
    ]
    access += ["--prometheus-header", "X-Scope-OrgID: ml", "--cluster-selector", "cluster=prod"]
    live = diagnose("ml/chat", "--kubeconfig", site.admin, *access, "--save", tmp_path / "saved")
    assert (live.supported, live.refuted) == ({"CARD", "neighbour"}, {"self", "SLICE", "KILL"})
    assert "lab/hog" in live.json["summary"] and live.json["target"]["cluster"] == "prod"

    audit = [json.loads(line) for line in (site.folder / "audit.log").read_text().split("\n")[:-1]]
    ours = [entry for entry in audit if entry.get("userAgent") == "aliquot"]
    assert {entry["verb"] for entry in ours} == {"get", "list"}
    touched = {(entry["objectRef"]["resource"], entry["objectRef"].get("subresource")) for entry in ours}
    assert touched >= {("pods", None), ("pods", "log"), ("events", None), ("nodes", None)}

    again = diagnose("ml/chat", "--evidence", tmp_path / "saved")
    for part in ("summary", "target", "hypotheses", "timeline", "excluded", "unrecognised"):
        assert again.json[part] == live.json[part]
    assert live.json["reads"] and not again.json["reads"] and not again.json["unrecognised"]
    kept = live.text + "".join(path.read_text() for path in (tmp_path / "saved").iterdir())
    assert TOKEN not in kept and SECRET not in kept


def test_denied_reads_are_reported_and_confirm_nothing(site):
    outcome = diagnose(
        "ml/probed", "--kubeconfig", site.narrow, "--prometheus", site.guarded, "--prometheus-ca", site.ca
    )
    assert (outcome.supported, outcome.refuted) == (set(), set())
    for read in ("/log?", "/events?", "/nodes/gpu-1", "/api/v1/query"):
        assert any(read in line and ": denied (403" in line for line in outcome.json["reads"])


def test_an_agent_that_cannot_be_read_is_reported(site):
    notes = "\n".join(diagnose("ml/chat", "--kubeconfig", site.narrow).json["notes"])
    assert re.search("Aliquot's agent on gpu-1: .*403", notes)


def test_events_the_exporters_port_and_empty_replies(site):
    outcome = diagnose("ml/probed", "--kubeconfig", site.admin, "--prometheus", site.url)
    assert (outcome.supported, outcome.verdicts["CARD"]) == ({"KILL"}, "unconfirmed")
    assert "replies for the cards are all empty" in outcome.text
    assert "dcgm-exporter-x7:9555/proxy/metrics" in outcome.plan and "19400" not in outcome.text


def test_a_silent_prometheus_and_a_managed_aks_pool(site, tmp_path):
    profile = json.dumps({"driver": "Install", "nvidia": {"managementMode": "Managed"}})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho \"$@\" > {tmp_path}/asked\necho '{profile}'\n")
    (tmp_path / "az").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ["--prometheus", f"http://127.0.0.1:{silent.getsockname()[1]}", "--timeout=5", "--aks=sub/rg/prod"]
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        outcome = diagnose("ml/chat", "--kubeconfig", site.admin, *flags, env=env)
    asked = "aks nodepool show --subscription sub -g rg --cluster-name prod -n gpupool --query gpuProfile -o json\n"
    assert (tmp_path / "asked").read_text() == asked
    assert outcome.verdicts["CARD"] == "unconfirmed" and ": timed out" in outcome.text
    assert "/nodes/gpu-1:19400/proxy/metrics" in outcome.plan


@pytest.mark.parametrize(("name", "card"), [("gone", GONE_CARD), (ODD_NAME, "GPU-odd")])
def test_a_pod_that_is_gone_is_diagnosed_from_history(site, tmp_path, name, card):
    flags = ["--kubeconfig", site.admin, "--prometheus", site.url, "--cluster-selector", 'cluster="prod"']
    live = diagnose(f"ml/{name}", *flags, *WINDOW, "--save", tmp_path)
    assert (live.supported, live.json["target"]["gpus"]) == ({"CARD"}, [card])
    assert diagnose(f"ml/{name}", "--evidence", tmp_path).json["hypotheses"] == live.json["hypotheses"]


@pytest.mark.parametrize("service", ["google", "azure"])
def test_a_managed_prometheus_gives_the_same_verdicts(site, service):
    with serving(managed(site.url, service), site.ca, site.folder / "site.key") as port:
        flags = ["--prometheus", f"https://127.0.0.1:{port}", "--prometheus-ca", site.ca]
        live = diagnose("ml/chat", "--kubeconfig", site.admin, *flags, "--cluster-selector", "cluster=prod")
    assert (live.supported, live.refuted) == ({"CARD", "neighbour"}, {"self", "SLICE", "KILL"})
    assert "lab/hog" in live.json["summary"] and not any("failed (400" in line for line in live.json["reads"])
    assert "curl" in live.plan and ("__name__" in live.plan) == (service != "google")


def test_a_pod_that_is_gone_needs_a_window(site):
    done = run("diagnose", "ml/gone", "--kubeconfig", site.admin)
    assert done.returncode == 2 and "--since and --until" in done.stderr


def test_the_plans_queries_run_and_settle_what_they_promise(site, tmp_path):
    before = i.diagnose(tmp_path, i.evidence(i.pod(mib=10240), i.log(i.CUDA_OOM)))
    assert before.supported == set()
    for words in (shlex.split(line, comments=True) for line in before.plan.split("\n") if line.startswith("curl")):
        fields = [word.split("=", 1) for flag, word in pairwise(words) if flag == "--data-urlencode"]
        reply = fetch(f"{words[2].replace('$PROMETHEUS_URL', site.url)}?{urlencode(list(map(tuple, fields)))}")
        (tmp_path / words[-1]).write_bytes(reply)
    after = i.diagnose(tmp_path, {})
    assert after.supported == {"CARD", "neighbour"}

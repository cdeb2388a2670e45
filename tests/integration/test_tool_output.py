"""`plan` on what kubectl, Kustomize and Helm really print."""

import json
import subprocess

import pytest

from aliquot.manifests.files.documents import documents_in
from aliquot.sandbox.children import free_ports
from tests.support.builders.objects import granted, node, pod
from tests.support.in_process import planned, run
from tests.support.programs.conda import helm_program

TRICKY = {"version": "1.10", "switch": "on", "mode": "0755", "large": "1e3", "day": "2026-01-01"}
NOTES = {"script": "a: [\n {{ x }}\n\t*b &c\n---\nkind: z", "time": "12:30", "equals": "=", "colour": "\x1b[0m"}
ASKING = pod("new", gpu=1, mem=8000, annotations=NOTES, spec={"nodeSelector": TRICKY})


@pytest.fixture
def printed(cluster, programs):
    def printed(line, program=programs / "kubectl"):
        command = [program, "--kubeconfig", cluster.kubeconfig, *line.split()]
        return subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            check=True,
            env={"KUBECTL_KYAML": "true", "HOME": cluster.kubeconfig.parent},
        ).stdout

    return printed


def outcome(*paths, text=""):
    result = planned(*paths, "-", input=text)
    return result.grants("new"), list(result.pending)


def test_every_form_of_a_dump_gives_one_plan(cluster, printed, tmp_path):
    host = node("a", 16000, labels=TRICKY)
    # A dump asks the node for logs, and nothing listens there.
    host["status"]["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
    host["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": free_ports(1)[0]}}
    cluster.create(host, ASKING, pod("huge", gpu=1, mem=20000))
    cluster.start(granted("old", "a-0", 4000))
    expected = ([("GPU-a-0", 8000, 0)], ["huge"])
    for form in ("yaml", "json", "kyaml"):
        assert outcome(text=printed(f"get nodes,pods --show-managed-fields -o {form}")) == expected
    for form in ("yaml", "json"):
        assert outcome(text=printed(f"get nodes -o {form}") + printed(f"get pods -o {form}")) == expected
        assert outcome(text=printed(f"cluster-info dump --namespaces default -o {form}")) == expected
        printed(f"cluster-info dump --namespaces default -o {form} --output-directory {tmp_path / form}")
        assert outcome(tmp_path / form) == expected
    for line, named in (("get pods -A -o wide", "a table"), ("describe pod new", "`kubectl describe`")):
        done = run("plan", "-", input=printed(line))
        assert (done.returncode, named in done.stderr) == (2, True)


def test_kustomize_and_helm(printed, tmp_path):
    helm = helm_program()
    (tmp_path / "node.json").write_text(json.dumps(node("a", 16000, labels=TRICKY)))
    (tmp_path / "pod.json").write_text(json.dumps(ASKING))
    (tmp_path / "kustomization.yaml").write_text("resources: [pod.json]\n")
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: chart, version: 1.0.0}")
    (chart / "values.yaml").write_text(json.dumps({"pod": ASKING}))
    (chart / "templates" / "pod.yaml").write_text("{{- toYaml .Values.pod }}\n")
    (chart / "templates" / "NOTES.txt").write_text("1. Run: this: now\n")
    for text in (
        printed(f"kustomize {tmp_path}"),
        printed(f"template x {chart}", helm),
        printed(f"install x {chart} --dry-run=client", helm),
    ):
        assert outcome(tmp_path / "node.json", text=text) == ([("GPU-a-0", 8000, 0)], [])
    assert "pod.yaml: line 1: an unrendered template" in run("plan", chart).stderr


def test_bare_numbers_are_read_as_kubectl_reads_them(printed, tmp_path):
    bare = "0755, 0o17, 089, 0x1F, 0b11, 1_000, +1, -0, 1e3, 1.10, .5, 12:30, 1:30:00, 2026-01-01, 2026-13-45, =, ~"
    text = f"apiVersion: example.com/v1\nkind: Any\nmetadata: {{name: a}}\nvalues: [{bare}]\n"
    (tmp_path / "bare.yaml").write_text(text)
    theirs = json.loads(printed(f"label --local -f {tmp_path / 'bare.yaml'} a=b -o json"))["values"]
    (ours,) = (document.body["values"] for document in documents_in("", bytearray(text, "utf-8"), print))
    # A fraction stays text until its field is known.
    assert [float(a) if isinstance(b, int | float) else a for a, b in zip(ours, theirs, strict=True)] == theirs

import json
from pathlib import Path

import pytest
import ryaml

from tests.support.builders.objects import MARKED, granted, node, pod, with_meta
from tests.support.in_process import planned, run
from tests.support.planning import run as as_process

EXAMPLES = Path(__file__).parents[2] / "examples"
OBJECTS = [
    node("a", 16000),
    granted("old", "a-0", 4000),
    pod("new", mem=8000),
    pod("huge", mem=9000, spec={"priority": -1}),
]
YAML = "---\n".join(map(ryaml.dumps, OBJECTS))


def test_the_json_of_the_contract():
    result = planned("-", "--now", "2026-06-01T12:00:00Z", input=YAML)
    annotations = result.placed["new"].pop("annotations")
    assert result.json == {
        "placements": [
            {
                "pod": "default/new",
                "node": "a",
                "containers": {"main": [{"uuid": "GPU-a-0", "memory_mib": 8000, "cores": 0}]},
                "claims": {},
                "remote_server": None,
                "after": [],
            }
        ],
        "evictions": [],
        "pending": [
            {
                "pod": "default/huge",
                "reason": "GpuMemory",
                "message": "needs 9000 MiB on one card; the most free is 4000 MiB, on a",
            }
        ],
        "queues": [],
        "warnings": [],
    }
    assert annotations.keys() == {"aliquot.io/grants", "hami.io/vgpu-devices-allocated", *MARKED}
    assert "as if" in result.warnings


def test_the_table_shows_who_holds_each_card():
    lines = run("plan", "-", input=YAML).stdout.splitlines()
    assert "  0 ██████▒▒▒▒▒▒▒▒▒▒▒▒······  12000/16000  MiB   0%  █ default/old  ▒ +default/new" in lines
    assert lines[-1] == "1 pod placed, 1 waiting; 1 of 1 card in use"


def test_names_stay_text_on_a_terminal():
    hostile = json.dumps([node("a", 16000), pod("[bold]x\x1b[2J", mem=1)])
    printed = run("plan", "-", input=hostile).stdout
    assert "[bold]x\\x1b[2J" in printed
    assert "\x1b" not in printed


def test_what_the_api_server_would_fill_in_may_be_missing():
    text = """
kind: Node
metadata: {name: a, labels: {nvidia.com/gpu.memory: 16000, spot: true}}
status: {capacity: {cpu: 4, nvidia.com/gpu: 1}}
---
kind: Pod
metadata: {name: p, creationTimestamp: null, labels: null, annotations: {gpu-fraction: 0.25}}
spec: {nodeSelector: {spot: true}, containers: [{name: main, resources: {limits: {cpu: 0.5}, requests: null}}]}
"""
    assert planned("-", input=text).grants("p") == [(None, 4000, 0)]


def test_the_later_of_two_objects_wins_and_a_shared_uid_joins_nothing(tmp_path):
    (tmp_path / "1.json").write_text(json.dumps([node("a", 16000), pod("p", mem=1)]))
    (tmp_path / "2.json").write_text(json.dumps([with_meta(pod(name, mem=2), uid="same") for name in "pq"]))
    result = planned(tmp_path)
    assert result.grants("p") == result.grants("q") == [("GPU-a-0", 2, 0)]


def test_an_object_of_the_wrong_form_stops_no_other():
    bad_pod = pod("bad", spec={"tolerations": "all"})
    bad_running = granted("old", "a-0", 15000, spec={"volumes": 3})
    objects = [
        node("a", 16000),
        node("b", 16000, taints="none"),
        bad_pod,
        bad_running,
        pod("p", mem=1000),
        pod("q", mem=1),
    ]
    result = planned("-", input=json.dumps([*objects, {"kind": "Pod"}]))
    assert result.why("bad") == "InvalidRequest: spec.tolerations must be a list, not 'all'"
    assert (list(result.placed), result.pending["q"]["reason"]) == (["p"], "GpuMemory")
    for warning in ("Node b: skipped: spec.taints", "Pod default/old: counted", "no metadata.name"):
        assert warning in result.warnings


def test_as_a_process():
    good, bad = (as_process("plan", "-", input=text) for text in (YAML, "kind: Pod\nmetadata:\n\tname: x\n"))
    assert (good.returncode, good.stdout) == (0, run("plan", "-", input=YAML).stdout)
    assert (bad.returncode, bad.stdout) == (2, "")
    assert bad.stderr == "error: standard input: line 3: indented with a tab, where YAML needs spaces\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "absent.yaml: No such file"),
        (["."], "no .yaml"),
        ([], "give a file"),
        (["-", "--now", "noon"], "--now"),
        (["-", "--now", "9999-12-31T23:59:59Z"], "--now"),
        (["-", "-o", "xml"], "xml"),
        (["--live", "--kubeconfig", "absent"], "absent: no such kubeconfig"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    done = run("plan", *arguments, cwd=tmp_path, input="")
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("text", "warning"), [("", "is empty"), ("kind: pod", "it is spelt Pod"), ("a: 1", "no kind")])
def test_input_that_holds_nothing_gets_a_warning(text, warning):
    assert warning in planned("-", input=text).warnings


@pytest.mark.parametrize("page", ["queues", "gangs", "models"])
def test_the_docs_show_what_their_example_prints(page):
    docs = EXAMPLES.parent / "docs"
    printed = run("plan", docs / "examples" / f"{page}.yaml").stdout
    assert "EVICTED" in printed
    assert printed.partition("\n\n")[2] in (docs / f"{page}.md").read_text(encoding="utf-8")


def test_the_docs_show_what_why_prints():
    printed = run("why", "ml/tune", EXAMPLES).stdout
    assert "WHAT WOULD LET IT RUN" in printed
    assert printed in (EXAMPLES.parent / "docs" / "why.md").read_text(encoding="utf-8")


def test_the_readme_shows_what_the_example_prints():
    assert run("plan", EXAMPLES).stdout in (EXAMPLES.parent / "README.md").read_text(encoding="utf-8")


def test_the_example_shows_every_way_of_asking():
    result = planned(EXAMPLES)
    assert "warning" not in result.warnings
    assert {"chat-0", "notebook", "train-0"} <= {name.partition("/")[2] for name in result.placed}
    assert [entry["reason"] for entry in result.json["pending"]] == ["GpuMemory"]

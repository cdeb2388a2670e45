"""The table, the patches and the page, and the command's errors."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.builders.objects import CEILING, container, labelled_node, owned_by, pod
from tests.support.builders.savings import replica, run_savings, used, whole
from tests.support.builders.teams import namespaced
from tests.support.in_process import run

ROOT = Path(__file__).parents[2]
EXAMPLE = "aliquot savings examples/savings/*.jsonl --prices examples/savings/prices.txt"
NODE = labelled_node("a", 8)


def patches_of(script):
    """Run a script with a kubectl that only records, and return the arguments and the patch of each call."""
    recorder = 'kubectl() { echo "---"; echo "$# $2" | tr -c "a-zA-Z0-9./ \\n" _; echo "---"; cat; }\n'
    done = subprocess.run(["sh", "-e"], input=recorder + script, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    documents = list(yaml.safe_load_all(done.stdout))
    return dict(zip(documents[::2], documents[1::2], strict=True))


def test_the_readme_and_the_manual_show_what_the_example_prints():
    paths = sorted(ROOT.glob("examples/savings/*.jsonl"))
    done = run("savings", *paths, "--prices", "examples/savings/prices.txt", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"$ {EXAMPLE}\n{done.stdout}```" in (ROOT / "docs" / "savings.md").read_text(encoding="utf-8")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    verdict, _, by_model = done.stdout.split("\n\n")[:3]
    assert f"$ {EXAMPLE}\n{verdict}\n...\n{by_model}\n```" in readme


def test_what_cannot_be_applied_is_a_comment(tmp_path):
    owners = {"run": ("Job", "batch/v1"), "lab": ("Notebook", "kubeflow.org/v1"), "odd": ("Odd", "example.com/v1")}
    pods = [whole("bare"), replica("chat", "bbbbb")]
    pods += [owned_by(whole(f"{name}-0"), kind, name, version) for name, (kind, version) in owners.items()]
    text = run_savings(tmp_path, [NODE, pods, [used(each["metadata"]["name"], 2000) for each in pods]], "-o", "patch")
    assert list(patches_of(text)) == ["4 deployment.apps/chat"]
    assert "# 1 workload to patch, and 4 to change by hand." in text
    named = re.findall("# Change (.*) by hand", text)
    assert sorted(named) == ["Job default/run", "Notebook default/lab", "Odd default/odd", "Pod default/bare"]
    assert text.count("nvidia.com/gpumem: '2304'") == text.count(f"{CEILING}: card") == 5


def test_an_inference_service_is_patched_in_its_component(tmp_path):
    model = {"modelFormat": {"name": "onnx"}, "resources": {"limits": {"nvidia.com/gpu": 1}}}
    service = namespaced("serving.kserve.io/v1beta1", "InferenceService", "s", predictor={"model": model})
    made = owned_by(namespaced("apps/v1", "Deployment", "s-predictor"), "InferenceService", "s", service["apiVersion"])
    served = replica("s-predictor", "bbbbb", pod("", container("kserve-container", gpu=1), on="a"))
    history = used(served["metadata"]["name"], 2000, container="kserve-container")
    (patch,) = patches_of(run_savings(tmp_path, [NODE, service, made, served, history], "-o", "patch")).values()
    assert patch == [
        {"op": "add", "path": "/spec/predictor/annotations", "value": {CEILING: "card"}},
        {"op": "add", "path": "/spec/predictor/model/resources/limits/nvidia.com~1gpumem", "value": "2304"},
    ]


def test_a_name_runs_nothing_in_the_script(tmp_path):
    name = "a'; exit 3 $(exit 4)\nEOF\nexit 5"
    built = owned_by(pod("p", container(name, gpu=1), on="a"), "StatefulSet", name)
    script = run_savings(tmp_path, [NODE, built, used("p", 2000, container=name)], "-o", "patch")
    ((arguments, patch),) = patches_of(script).items()
    assert (arguments[:19], patch["metadata"]["name"]) == ("4 statefulset.apps/", name)


@pytest.mark.parametrize("output", ["table", "patch", "html"])
def test_names_stay_text(tmp_path, output):
    name = "<script>\x1b[2J\nkind: Secret"
    items = [labelled_node("a", 1, model=name), whole(name, namespace=name), used(name, 2000, 0, namespace=name)]
    text = run_savings(tmp_path, items, "-o", output)
    assert "\x1b" not in text and "\nkind" not in text
    assert ("&lt;script&gt;" if output == "html" else "<script>") in text
    assert output != "html" or "<script" not in text


def test_the_page_is_one_file_and_draws_granted_against_used(tmp_path):
    items = [NODE, [[whole(name), used(name, 4000, 10, hours=2)] for name in "xy"]]
    page = run_savings(tmp_path, items, "-o", "html")
    assert "<h1>2 T4s could be 1, which frees 1.</h1>" in page
    assert not re.search(r"src=|href=|url\(|@import", page)
    heights = {
        name: set(re.findall(r"V([\d.]+)h", path)) for name, path in re.findall('class="(\\w+)" d="(.*?)"', page)
    }
    assert heights == {"granted": {"0.0"}, "used": {"75.0"}, "compute": {"90.0"}}  # down from the top, of 2 cards


@pytest.mark.parametrize("output", ["table", "patch", "html"])
def test_a_cluster_with_no_gpu_pod_or_no_history_still_gets_an_answer(tmp_path, output):
    assert re.search("nothing to save|0 workloads", run_savings(tmp_path, [NODE, pod("web", on="a")], "-o", output))
    assert re.search("too little history|0 workloads", run_savings(tmp_path, [NODE, whole("p")], "-o", output))


def test_the_first_sentence_does_not_call_cards_needed_whose_use_is_not_known(savings):
    server = whole("vllm", spec={"containers": [container(gpu=1) | {"image": "vllm/vllm-openai"}]})
    short = savings(NODE, server, [[whole(name), used(name, 2000, hours=0.5)] for name in "xy"])
    assert short.left["vllm"] == "fills-its-memory"
    assert short.json["summary"] == "There is too little history to tell whether 3 T4s could be fewer."
    unsized = savings(labelled_node("a", 8, mib=0), [[whole(name), used(name, 2000)] for name in "xy"])
    assert unsized.json["summary"] == "Too little is known to tell whether 2 T4s could be fewer."
    assert "need no fewer" in savings(NODE, whole("x"), used("x", [15000, 9000])).json["summary"]


def test_a_history_that_is_of_no_running_pod_is_explained(savings):
    unnamed = used("", 2000)
    for history, text in [([], "no series"), (used("other", 1), "only of other pods"), (unnamed, "name no pod")]:
        (warning,) = savings(NODE, whole("p"), history).json["warnings"]
        assert text in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --prometheus URL"),
        (["cluster.json"], "there is no history"),
        (["history.json"], "the input has no nodes and no pods: add --live"),
        ([".", "--since", "soon"], "--since must be a time"),
        ([".", "--since", "2026-06-02T00:00:00Z"], "--since must be before"),
        ([".", "--now", "noon"], "--now must be a time"),
    ],
)
def test_bad_usage_is_explained(tmp_path, arguments, message):
    run_savings(tmp_path, [NODE, whole("p"), used("p", 2000, hours=1)])
    done = run("savings", *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_the_period_ends_at_the_last_sample_and_since_shortens_it(tmp_path):
    run_savings(tmp_path, [NODE, whole("p"), used("p", 9000, ago=5), used("p", 2000, hours=4, ago=1)])
    printed = json.loads(run("savings", tmp_path, "--since", "3h", "-o", "json").stdout)
    assert (printed["since"], printed["until"]) == ("2026-06-01T08:00:00Z", "2026-06-01T11:00:00Z")
    assert printed["containers"][0]["peak_mib"] == 2000

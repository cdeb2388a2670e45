"""Which size each container is given, and which are left as they are."""

import pytest

from aliquot.savings.programs import filling_program
from tests.support.builders.claims import claim, claiming, dra_node, gpu_class
from tests.support.builders.objects import (
    CEILING,
    bare_node,
    container,
    granted,
    labelled_node,
    node,
    owned_by,
    pod,
    with_meta,
)
from tests.support.builders.remote import plugin_mig_node
from tests.support.builders.savings import replica, used, whole
from tests.support.builders.teams import queue

NODE = labelled_node("a", 8)


def test_the_grant_is_a_little_over_the_peak_and_the_old_size_is_the_ceiling(savings):
    found = savings(NODE, whole("p"), used("p", [1000, 4000, 2000, 2000], [0, 40, 0, 0]))
    assert found.sizes == {"p": (4352, 16000)}
    figures = ("granted_mib", "peak_mib", "idle_ratio", "mean_utilization", "history_hours")
    assert [found.containers["p"][key] for key in figures] == [16000, 4000, 0.75, 0.1, 6]
    grant = {"uuid": None, "memory_mib": 4352, "cores": 0, "index": 0, "ceiling_mib": 16000}
    assert found.placed["p"]["containers"] == {"main": [grant]}


def test_a_slice_keeps_its_compute_and_any_higher_ceiling(savings):
    pods = granted("plain", "a-0", 8000, 30), granted("elastic", "a-1", 8000, annotations={CEILING: "12000"})
    found = savings(node("a", 16000, 16000), *pods, used("plain", 2000), used("elastic", 2000))
    assert found.sizes == {"plain": (2304, 8000), "elastic": (2304, 12000)}
    assert found.placed["plain"]["containers"]["main"][0]["cores"] == 30


def test_replicas_get_one_size_from_all_pods_that_their_workload_has_had(savings):
    pods = [replica("chat", suffix) for suffix in ("bbbbb", "ccccc", "ddddd")]
    history = [used("chat-5d8f7c9b6-bbbbb", 2000), used("chat-5d8f7c9b6-ccccc", 3000)]
    history += [used("chat-7f6b5c4d8-zzzzz", 6000, ago=6)]  # of the revision before
    strangers = ("chat-large-7f6b5c4d8-zzzzz", "chat-eval-zzzzz", "chat-0")
    history += [used(name, 15000) for name in strangers] + [used("chat-7f6b5c4d8-xxxxx", 15000, namespace="other")]
    found = savings(NODE, pods, history)
    assert set(found.sizes.values()) == {(6400, 16000)}
    newest = found.containers["chat-5d8f7c9b6-ddddd"]
    figures = ("workload", "peak_mib", "history_hours", "workload_peak_mib", "workload_history_hours", "earlier_pods")
    assert [newest[key] for key in figures] == ["Deployment/chat", None, 0, 6000, 12, 1]


def test_a_cron_jobs_earlier_runs_count(savings):
    job = owned_by({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "sum-2900"}}, "CronJob", "sum")
    running = owned_by(whole("sum-2900-bbbbb"), "Job", "sum-2900")
    found = savings(NODE, job, running, used("sum-2900-bbbbb", 500, hours=0.25), used("sum-2800-ccccc", 5000, ago=1))
    assert found.sizes == {"sum-2900-bbbbb": (5376, 16000)}


def test_an_earlier_pod_of_the_same_name_counts_only_for_a_workload(savings):
    pods = [whole("bare"), owned_by(whole("db-0"), "StatefulSet", "db")]
    pods = [with_meta(each, creationTimestamp="2026-06-01T09:00:00Z") for each in pods]
    history = [
        [used(name, 9000, ago=3, uuid=f"GPU-old-{name}"), used(name, 2000, hours=3)] for name in ("bare", "db-0")
    ]
    assert savings(NODE, pods, history).sizes == {"bare": (2304, 16000), "db-0": (9472, 16000)}


def test_gaps_are_neither_history_nor_idleness(savings):
    found = savings(NODE, whole("p"), used("p", 3000, hours=2, ago=6), used("p", 2000, hours=1))
    assert [found.containers["p"][key] for key in ("peak_mib", "history_hours", "idle_ratio")] == [3000, 3, 0]


def test_several_cards_get_the_size_of_the_fullest(savings):
    found = savings(NODE, whole("p", gpu=2), used("p", 2000, uuid="GPU-1"), used("p", 5000, uuid="GPU-2"))
    assert [each["memory_mib"] for each in found.placed["p"]["containers"]["main"]] == [5376, 5376]
    assert found.cards == (2, 2, 2, 2)


def test_too_little_history_is_named_and_changes_nothing(savings):
    history = [used("old", 2000, hours=200), used("day", 2000, hours=24), used("new", 2000, 0, hours=23)]
    history += [used("stale", 2000, 0, hours=30, ago=48)]
    found = savings(NODE, [whole(name) for name in ("old", "day", "new", "none", "stale")], history)
    assert found.left == dict.fromkeys(("new", "none", "stale"), "too-little-history")
    assert found.containers["new"]["left_alone"]["message"].startswith("it has only 23 hours of history")
    assert (found.sizes["new"], found.cards) == ((16000, 16000), (5, 5, 4, 4))
    brief = savings(NODE, whole("p"), used("p", 2000, hours=0.5))
    assert brief.json["summary"] == "There is too little history to tell whether 1 T4 could be fewer."


@pytest.mark.parametrize(
    ("fields", "program"),
    [
        ({"image": "registry.example/vllm/vllm-openai:v0.9"}, "vLLM"),
        ({"command": ["sh", "-c", "python -m sglang.launch_server"]}, "SGLang"),
        ({"args": ["--gpu-memory-utilization=0.4"]}, "vLLM"),
        ({"image": "huggingface/text-generation-inference:3"}, "TGI"),
        ({"env": [{"name": "XLA_PYTHON_CLIENT_MEM_FRACTION", "value": ".5"}]}, "JAX"),
        ({"image": "jax:25", "env": [{"name": "XLA_PYTHON_CLIENT_PREALLOCATE", "value": "False"}]}, ""),
        ({"image": "tensorflow/serving"}, "TensorFlow"),
        ({"image": "tensorflow/serving", "env": [{"name": "TF_FORCE_GPU_ALLOW_GROWTH", "value": "true"}]}, ""),
        ({"image": "ajax", "args": ["--llm=http://vllm:8000"], "env": [{"name": "VLLM_URL"}]}, ""),
        ({"image": 7, "args": "x", "env": [None]}, ""),
    ],
)
def test_programs_that_fill_their_memory_are_recognised(fields, program):
    assert filling_program(fields) == program


def test_a_program_that_fills_its_memory_is_left_alone_by_name_or_by_its_use(savings):
    named = pod("named", container(gpu=1) | {"image": "vllm/vllm-openai"}, on="a")
    history = [used("named", 6000), used("steady", [500] + [12000] * 35), used("varies", [6000, 12000])]
    found = savings(NODE, named, [whole(name) for name in ("steady", "varies", "small")], history, used("small", 4000))
    assert found.left == {"named": "fills-its-memory", "steady": "fills-its-memory"}
    assert "vLLM" in found.containers["named"]["left_alone"]["message"]
    assert found.sizes["named"] == found.sizes["steady"] == (16000, 16000)


def test_no_ceiling_is_given_that_a_filling_neighbour_in_the_pod_would_use(savings):
    both = pod("p", container(mem=8000), container("llm", mem=4000) | {"image": "vllm"}, on="a")
    found = savings(node("a", 16000), both, used("p", 2000), used("p", 3600, container="llm"))
    assert found.left == {"p": "no-ceiling", "p/llm": "fills-its-memory"}


def test_other_causes_to_leave_a_container_alone(savings):
    pods = [whole("full"), whole("strict", labels={"aliquot.io/queue": "strict"})]
    pods += [pod("over", on="a", annotations={"gpu-fraction": "0.25"})]
    pods += [pod("mig", on="m", **{"nvidia.com/mig-1g.10gb": 1}), claiming("c")]
    pods[-1]["spec"]["nodeName"] = "d"
    nodes = NODE, plugin_mig_node("m", {"mig-1g.10gb": 7}), dra_node("d", 1), gpu_class(), claim("c")
    history = [used(name, [1000, mib]) for name, mib in {"full": 14500, "strict": 2000, "over": 6000}.items()]
    found = savings(*nodes, queue("strict", allowCeilings=False), pods, history, used("mig", 1000), used("c", 1000))
    left = {"full": "well-sized", "strict": "no-ceiling", "over": "over-its-grant"}
    assert found.left == left | {"mig": "not-a-slice", "c": "not-a-slice"}
    assert all(each["suggested_mib"] == each["granted_mib"] for each in found.containers.values())
    assert found.placed.keys() == found.left.keys()


def test_a_whole_cards_series_sizes_none_of_the_pods_that_share_it(savings):
    sliced = labelled_node("a", 1, devices=4)
    found = savings(sliced, [[whole(name), used(name, [6000, 7000], uuid="GPU-1")] for name in "xyz"])
    assert found.left == dict.fromkeys("xyz", "shared-series")
    assert (found.cards, len(found.placed)) == ((1, 1, 1, 1), 3)


def test_the_cards_of_a_node_without_nvidias_labels_are_learnt_from_dcgm(savings):
    items = [bare_node("a", room={"nvidia.com/gpu": 2}), whole("x"), whole("y"), used("x", 2000), used("y", 3000)]
    assert savings(items).left == {"x": "unknown-card", "y": "unknown-card"}
    free = used("x", [13000, 15000])[0]
    free["metric"] |= {"__name__": "DCGM_FI_DEV_FB_FREE", "modelName": "Tesla T4"}
    items[-1][0]["metric"]["modelName"] = "Tesla T4"
    found = savings(items, free)
    assert (found.json["summary"], found.sizes["x"]) == ("2 T4s could be 1, which frees 1.", (2304, 15000))

import json

from tests.support.builders.objects import node, owned_by, pod, workload
from tests.support.builders.teams import asking, running
from tests.support.in_process import run
from tests.support.planning import Result

NOW = "--now=2026-06-01T12:00:00Z"


def drain(objects, *names):
    flags = [f"--drain={name}" for name in names]
    printed = json.loads(run("plan", *flags, NOW, "-o", "json", "-", input=json.dumps(objects)).stdout)
    return Result(printed), printed["drain"]


def names(entries):
    return [each["pod"].removeprefix("default/") for each in entries]


def test_pods_go_elsewhere_and_those_with_no_place_are_named():
    nodes = [node("a", 16000, 16000), node("b", 16000), node("c", 8000)]
    pods = [running(name, f"a-{at}", mib=12000, owned=True) for at, name in enumerate("xy")]
    others = [owned_by(pod("web", cpu=1, on="a"), "ReplicaSet", "web"), owned_by(pod("log", on="a"), "DaemonSet", "d")]
    result, summary = drain(nodes + pods + others, "a")
    assert summary["pods"] == ["default/web", "default/x", "default/y"]
    assert result.node("x") == "b" and result.node("web") != "a"
    assert [(each["pod"], each["node"], each["reason"]) for each in summary["no_place"]] == [
        ("default/y", "a", "GpuMemory")
    ]
    _, summary = drain(nodes + pods + others, "b", "a", "a")
    assert (summary["nodes"], names(summary["no_place"])) == (["a", "b"], ["x", "y"])


def test_pods_that_nobody_would_make_again_are_named_and_take_no_place_from_others():
    job = workload("Job", "train", pod("", gpu=1), backoffLimit=0)
    pods = [
        running("bare", "a-0"),
        owned_by(running("job", "a-1"), "Job", "train"),
        running("served", "a-2", owned=True),
    ]
    result, summary = drain([node("a", 16000, 16000, 16000), node("b", 16000), job, *pods], "a")
    assert list(result.placed) == ["served"]
    causes = [each["message"] for each in summary["not_recreated"]]
    assert causes == ["it has no controller", "its Job, train, would fail"]


def test_a_pod_that_waits_already_is_ahead_of_a_replacement():
    early = asking("z-early")
    early["metadata"]["creationTimestamp"] = "2026-06-01T11:59:00Z"
    result, summary = drain([node("a", 16000), node("b", 16000), running("x", "a-0", owned=True), early], "a")
    assert (list(result.placed), names(summary["no_place"])) == (["z-early"], ["x"])


def test_a_replacement_may_preempt_and_the_table_begins_with_the_verdict():
    pods = [running("x", "a-0", priority=9, owned=True), running("y", "a-1"), running("low", "b-0")]
    lines = run("plan", "--drain=a", "-", input=json.dumps([node("a", 16000, 16000), node("b", 16000), *pods])).stdout
    verdict = "Draining a would evict 2 pods: 1 would find no place, and 1 would not be made again; 1 other pod evicted"
    assert lines.splitlines()[0] == verdict
    assert "NO PLACE" in lines and "NOT MADE AGAIN" in lines


def test_an_unknown_node_and_flags_that_do_not_go_together_are_errors():
    for flags, text in (
        (["--drain=gpu1"], "there is no node 'gpu1' among the 1 that were read; did you mean gpu-1?"),
        (["--drain=gpu-1", "--repack"], "not both"),
        (["--any-model"], "needs --repack"),
    ):
        done = run("plan", *flags, "-", input=json.dumps(node("gpu-1", 16000)))
        assert (done.returncode, done.stdout) == (2, "") and text in done.stderr

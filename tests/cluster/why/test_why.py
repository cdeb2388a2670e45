import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.cluster.why.explain import explain
from aliquot.manifests.api import kinds
from aliquot.model.policy import EngineOptions
from tests.support.builders.ceilings import elastic
from tests.support.builders.claims import allocated, claim, dra_node, exactly, gpu_class, holding, wanting
from tests.support.builders.objects import (
    agent_says,
    bare_node,
    container,
    granted,
    hami_node,
    labelled_node,
    node,
    pod,
    workload,
)
from tests.support.builders.remote import client, divided, mig_node, server, using
from tests.support.builders.teams import (
    asking,
    idle,
    kai_queue,
    many,
    namespaced,
    pod_group,
    priority_class,
    queue,
    running,
)
from tests.support.in_process import run
from tests.support.planning import NOW, inputs_of, plan

TAINT = [{"key": "team", "value": "ml", "effect": "NoSchedule"}]
ZONE = {"nodeSelector": {"zone": "x"}}


def why(*objects, name="p", live=False):
    ref = kinds.Ref(kinds.POD, "default", name)
    return msgspec.to_builtins(explain(inputs_of(objects), ref, NOW, EngineOptions(), as_if_installed=not live))


def changes(answer):
    return [change["message"].replace("default/", "") for change in answer["changes"]]


def groups(answer):
    return {group["reason"]: group["nodes"] for group in answer["nodes"]}


def holders(answer):
    return {holder["pod"].removeprefix("default/"): holder["holds"] for holder in answer["holders"]}


@pytest.mark.parametrize("part", [{"gpu": 1, "mem": 100}, {"percent": 50}, {"annotations": {"gpu-fraction": "0.5"}}])
def test_a_slice_that_meets_only_cards_of_unknown_size_is_told_to_ask_for_whole_ones(part):
    answer = why(node("a", 0), pod("p", **part))
    assert answer["reason"] == "GpuSizeUnknown"
    assert changes(answer) == ["ask for whole cards, with nvidia.com/gpu and no amount of memory"]


def test_the_whole_answer():
    nodes = [node("a", 16000), node("b", 16000), node("t", 16000, taints=TAINT), bare_node("cpu")]
    held = running("x", "a-0", "ml", mib=7000), running("y", "b-0", "ml", mib=12000)
    waiting = asking("huge", "ml", mem=90000, priority=5), asking("p", "ml", mem=10000), asking("q", "ml", mem=90000)
    answer = why(nodes, queue("ml", 1), *held, *waiting)
    assert (answer["state"], answer["reason"]) == ("waiting", "GpuMemory")
    standing = answer["queue"]
    assert (standing["name"], standing["position"], standing["waiting"]) == ("ml", 2, 3)
    assert (standing["ahead"], standing["gpu"]["quota"]) == (["default/huge"], 1)
    assert groups(answer) == {"GpuMemory": ["a", "b"], "Taint": ["t"], "GpuCount": ["cpu"]}
    figures = [(each["node"], each["wanted"], each["available"]) for each in answer["nodes"][0]["closest"]]
    assert figures == [("a", 10000, 9000), ("b", 10000, 4000)]
    assert holders(answer) == {"x": "7000 MiB of card 0", "y": "12000 MiB of card 0"}
    assert changes(answer) == [
        "lower nvidia.com/gpumem from 10000 to 9000",
        "tolerate team=ml:NoSchedule",
        "stop x, or wait for it to end",
    ]
    assert [change["node"] for change in answer["changes"]] == ["a", "t", "a"]


QUOTA = namespaced("v1", "ResourceQuota", "q", hard={"limits.nvidia.com/gpumem": "3000"})
HALF = [node("a", 16000), granted("x", "a-0", 9600)]
CASES = {
    "remove its request for example.com/fpga": [node("a", 16000), pod("p", gpu=1, **{"example.com/fpga": 1})],
    "delete the claim old, which has devices and no running pod": [
        dra_node("d", 1),
        gpu_class(),
        allocated(claim("old"), "d", "gpu-0"),
        wanting("p"),
    ],
    "lower nvidia.com/gpu from 3 to 2": [node("a", 16000, 16000), pod("p", gpu=3)],
    "lower nvidia.com/gpucores from 50 to 40": [
        node("a", 16000),
        granted("x", "a-0", 1, 60),
        pod("p", mem=1, cores=50),
    ],
    "lower cpu from 70 to 64": [node("a", 16000), pod("p", gpu=1, cpu=70)],
    "lower memory from 614400Mi to 524288Mi": [node("a", 16000), pod("p", gpu=1, memory="600Gi")],
    "lower gpu-fraction from 0.5 to 0.4": [*HALF, pod("p", annotations={"gpu-fraction": "0.5"})],
    "lower gpu-fraction from 0.405 to 0.4": [*HALF, pod("p", annotations={"gpu-fraction": "0.405"})],
    "lower memory from 524289Mi to 524288Mi": [node("a", 16000), pod("p", gpu=1, memory=(512 << 30) + 1)],
    "raise the gpu quota of the queue ml from 0 to 1; and stop x, or wait for it to end": [
        node("a", 16000),
        queue("ml"),
        running("x", "a-0", priority=200),
        asking("p", "ml", priority=100),
    ],
    "remove zone=x from its node selector; and stop x, or wait for it to end": [
        node("a", 16000),
        running("x", "a-0"),
        pod("p", gpu=1, spec=ZONE),
    ],
    "remove its scheduling gates: hold; and stop x, or wait for it to end": [
        node("a", 16000),
        running("x", "a-0"),
        pod("p", gpu=1, spec={"schedulingGates": [{"name": "hold"}]}),
    ],
    "lower nvidia.com/gpumem in b from 6000 to 5400": [
        *HALF,
        pod("p", container("a", mem=1000), container("b", mem=6000)),
    ],
    "ask for part of a card, with nvidia.com/gpumem: 15000": [
        node("a", 16000),
        granted("x", "a-0", 1000),
        pod("p", gpu=1),
    ],
    "remove zone=x from its node selector": [node("a", 16000), pod("p", gpu=1, spec=ZONE)],
    "remove its annotation nvidia.com/use-gputype": [
        node("a", 16000),
        pod("p", gpu=1, annotations={"nvidia.com/use-gputype": "H100"}),
    ],
    "remove its scheduling gates: hold": [
        node("a", 16000),
        pod("p", gpu=1, spec={"schedulingGates": [{"name": "hold"}]}),
    ],
    "uncordon a": [node("a", 16000, unschedulable=True), pod("p", gpu=1)],
    "raise the gpu limit of the queue ml from 1 to 2": [
        node("a", 16000, 16000),
        queue("ml", limit=1),
        running("x", "a-0", "ml"),
        asking("p", "ml"),
    ],
    "raise the gpu limit of the queue ml from 0 to 1": [node("a", 16000), kai_queue("ml", limit=0), asking("p", "ml")],
    "raise the A100 limit of the queue ml from 0 to 1": [
        node("a", 16000),
        queue("ml", models={"A100": {"limit": 0}}),
        asking("p", "ml"),
    ],
    "let it be preempted, with the label kai.scheduler/preemptibility=preemptible": [
        node("a", 16000),
        queue("ml"),
        asking("p", "ml", priority=100),
    ],
    "raise limits.nvidia.com/gpumem in the ResourceQuota of default to 8000": [
        node("a", 16000),
        QUOTA,
        pod("p", mem=8000),
    ],
    "lower minMember of g from 3 to 2": [
        node("a", 16000, 16000),
        pod_group("g", 3),
        asking("p", group="g"),
        many(2, "w", group="g"),
    ],
    "lower nvidia.com/gpumem from 10000 to 8000": [
        node("a", 16000),
        pod_group("g", 2),
        asking("p", group="g", mem=10000),
        asking("w", group="g", mem=10000),
    ],
    "lower the count of card in the claim p from 3 to 2": [
        dra_node("d", 2),
        gpu_class(),
        wanting("p", card=exactly(count=3)),
    ],
    "remove the selectors of card in the claim p": [dra_node("d", 1), gpu_class(), wanting("p", card=exactly("false"))],
    "lower nvidia.com/remote-gpu from 3 to 2": [server("s", 16000, 16000), bare_node("c"), client("p", 3)],
    "ask for nvidia.com/mig-1g.10gb in place of nvidia.com/mig-3g.40gb": [
        mig_node("m", divided("m", 0, "1g.10gb")),
        pod("p", **{"nvidia.com/mig-3g.40gb": 1}),
    ],
    "lower nvidia.com/gpumem from 20000 to 16000; and remove zone=x from its node selector": [
        node("a", 16000),
        pod("p", mem=20000, spec=ZONE),
    ],
    "lower cpu from 70 to 64; and remove zone=x from its node selector": [
        labelled_node("a", 1),
        pod("p", gpu=1, cpu=70, spec=ZONE),
    ],
}


@pytest.mark.parametrize("smallest", CASES)
def test_the_smallest_change(smallest):
    assert changes(why(*CASES[smallest]))[0] == smallest


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 7), max_size=3), min_size=1, max_size=3), st.integers(10, 16))
def test_what_is_suggested_works_and_nothing_less_does(cards, thousands):
    held = {
        f"x{at}-{n}": granted(f"x{at}-{n}", f"a-{at}", size * 750)
        for at, c in enumerate(cards)
        for n, size in enumerate(c)
    }

    def runs(mib=thousands * 1000, without=()):
        others = [each for name, each in held.items() if name not in without]
        return "p" in plan(node("a", *[16000] * len(cards)), others, pod("p", mem=mib)).placed

    answer = why(node("a", *[16000] * len(cards)), list(held.values()), pod("p", mem=thousands * 1000))
    assert (answer["state"] == "fits") == runs()
    steps = {step["action"]: step for change in answer["changes"] for step in change["steps"]}
    assert runs() or {"lower", "end"} <= steps.keys()
    if steps:
        mib = int(steps["lower"]["message"].split()[-1])
        assert runs(mib) and not runs(mib + 1)
        ended = {name.rpartition("/")[2] for name in steps["end"]["objects"]}
        assert runs(without=ended) and not any(runs(without=ended - {spared}) for spared in ended)


def test_capacity_that_another_pod_would_take_first_is_not_suggested():
    waiting = asking("first", priority=5, spec={"preemptionPolicy": "Never"}), asking("p")
    answer = why(node("a", 16000), running("x", "a-0", priority=3), priority_class("high", 50), *waiting)
    assert changes(answer)[0] == "give it the PriorityClass high (50)"
    assert answer["changes"][0]["evicts"] == ["default/x"]
    assert [step["action"] for step in answer["changes"][1]["steps"]] == ["end", "wait"]


@pytest.mark.parametrize("others", [2, 300])
@pytest.mark.parametrize(("mib", "steps"), [(16000, ["end", "wait"]), (16001, ["end"])])
def test_a_long_line_of_other_pods_changes_no_suggestion(others, mib, steps):
    ahead = many(others, "w", mem=mib, priority=5, spec={"preemptionPolicy": "Never"})
    answer = why(node("a", 16000), running("x", "a-0", priority=9), ahead, asking("p"))
    assert steps in [[step["action"] for step in change["steps"]] for change in answer["changes"]]


def test_a_gang_waits_for_pods_on_several_nodes():
    held = [running(f"x{name}", f"{name}-0", priority=9) for name in "abc"]
    answer = why([node(name, 16000) for name in "abc"], held, pod_group("g", 2), many(2, "w", group="g"), name="w-1")
    assert answer["reason"] == "GangDoesNotFit"
    assert len(answer["changes"][0]["steps"][0]["objects"]) == 2


def test_a_jobs_own_pods_may_be_what_it_waits_for():
    answer = why(node("a", 16000), workload("Job", "sweep", pod("", gpu=1), parallelism=3), name="sweep-2")
    assert list(holders(answer)) == ["sweep-0"]
    assert [[step["action"] for step in change["steps"]] for change in answer["changes"]].count(["end", "wait"]) == 1


def test_a_change_is_made_to_the_pods_of_its_gang_that_the_plan_would_place():
    answer = why(node("a", 16000), pod_group("g", 2), many(3, "w", group="g", mem=8000), name="w-2")
    assert changes(answer)[0] == "lower nvidia.com/gpumem from 8000 to 5333"
    assert len(answer["changes"][0]["steps"][0]["objects"]) == 3


def test_blockers_that_hold_claims_servers_cpu_and_limits():
    answer = why(dra_node("d", 1), gpu_class(), holding("x", "d", "gpu-0"), wanting("p"))
    assert (holders(answer), groups(answer)) == ({"x": "gpu-0 by the claim x"}, {"DeviceBusy": ["d"]})
    assert changes(answer)[0].startswith("stop x")

    answer = why(server("s", 16000, 16000), server("t", 16000), bare_node("client"), using("x", "s"), client("p", 2))
    assert (holders(answer), groups(answer)["ServerBusy"], groups(answer)["ServerSize"]) == (
        {"x": "the server s"},
        ["s"],
        ["t"],
    )
    assert any(change.startswith("stop x") for change in changes(answer))

    assert holders(why(node("a", 16000), pod("x", cpu=60, on="a"), pod("p", gpu=1, cpu=8))) == {"x": "60 CPU"}

    held = running("x", "a-0", "ml"), running("other", "a-1")
    answer = why(node("a", *[16000] * 3), queue("ml", limit=1), *held, asking("p", "ml"))
    assert (list(holders(answer)), groups(answer)) == (["x"], {None: ["a"]})


def test_blockers_that_hold_a_port_and_of_a_zone():
    def serving(name, **rest):
        return pod(name, container(mem=1) | {"ports": [{"containerPort": 80, "hostPort": 80}]}, **rest)

    answer = why(node("a", 16000), serving("x", on="a"), granted("y", "a-0", 1), serving("p"))
    assert (list(holders(answer)), changes(answer)[0]) == (["x"], "stop x, or wait for it to end")

    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "zone"}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    nodes = node("a", 16000, labels={"zone": "1"}), bare_node("b", labels={"zone": "1"})
    answer = why(*nodes, pod("db", on="b", labels={"app": "db"}), pod("p", gpu=1, spec=apart))
    assert list(holders(answer)) == ["db"]
    assert changes(answer)[:2] == ["remove its pod anti-affinity", "stop db, or wait for it to end"]


def test_pods_that_do_not_wait_or_cannot_be_tried():
    cluster = [node("a", 16000), granted("x", "a-0", 4000)]
    assert why(cluster, name="x")["message"] == "is bound to a, where it has 4000 MiB of card 0"
    assert (why(cluster, pod("p", mem=1))["state"], why(cluster, pod("p", mem=1))["node"]) == ("fits", "a")
    assert why(cluster, pod("p", on="a") | {"status": {"phase": "Succeeded"}})["state"] == "finished"
    assert why(cluster, asking("p", priority=5))["message"] == "has a place on a, by evicting default/x"
    answer = why(cluster, pod("p", mem="lots"))
    assert (answer["reason"], answer["changes"], answer["queue"]["position"]) == ("InvalidRequest", [], None)
    assert why(pod("p", gpu=1))["reason"] == "NoNodes"


def theirs(built):
    return built | {"spec": built["spec"] | {"schedulerName": "default-scheduler"}}


def test_another_schedulers_running_pod_can_be_evicted_only_in_a_plan():
    claimed = [theirs(each) if each["kind"] == "Pod" else each for each in holding("x", "d", "gpu-0")]
    urgent = {"priority": 5}
    for cluster in (
        [node("a", 16000), theirs(running("x", "a-0")), pod("p", gpu=1, spec=urgent)],
        [dra_node("d", 1), gpu_class(), claimed, wanting("p", terms={"spec": urgent})],
    ):
        assert why(queue("default"), *cluster)["message"].endswith("by evicting default/x")
        assert why(queue("default"), *cluster, live=True)["reason"] in ("GpuMemory", "DeviceBusy")


def test_live_another_schedulers_waiting_pod_counts_only_by_its_nomination():
    rival = theirs(asking("rival", priority=5))
    nominated = rival | {"status": {"nominatedNodeName": "a"}}
    assert why(node("a", 16000), rival, asking("p"))["state"] == "waiting"
    assert why(node("a", 16000), rival, asking("p"), live=True)["state"] == "fits"
    assert why(node("a", 16000), nominated, asking("p"), live=True)["reason"] == "GpuMemory"


def test_the_command_answers_for_hamis_pods_and_for_workloads():
    said = {"type": "PodScheduled", "status": "False", "message": "1 node CardInsufficientMemory\x1b[2J"}
    waiting = pod("p", gpu=1, mem=20000, spec={"schedulerName": "hami-scheduler"}) | {"status": {"conditions": [said]}}
    text = json.dumps([hami_node("h"), waiting, workload("Deployment", "chat", pod("", mem=100))])
    printed = run("why", "default/p", "-", input=text).stdout
    assert "hami-scheduler, last said: 1 node CardInsufficientMemory\\x1b[2J" in printed
    assert "1. Lower nvidia.com/gpumem from 20000 to 15260: runs on h" in printed
    assert json.loads(run("why", "chat-0", "-", "-o", "json", input=text).stdout)["state"] == "fits"
    missing = run("why", "ml/chat", "-", input=text)
    assert (missing.returncode, "did you mean default/chat-0?" in missing.stderr) == (2, True)


def test_a_pod_that_fits_is_told_its_ceiling_or_why_it_has_none():
    cluster = node("a", 16000), queue("strict", allowCeilings=False)
    answer = why(*cluster, elastic(pod("p", mem=4000)))
    assert answer["message"] == "fits on a; main gets 4000 MiB of GPU-a-0, with a ceiling of 16000 MiB"
    answer = why(*cluster, elastic(asking("p", "strict", mem=4000)))
    assert answer["message"].endswith("not applied to container main: the queue strict does not allow ceilings")


def test_a_pod_with_a_ceiling_waits_only_for_its_grant():
    answer = why(node("a", 16000), granted("old", "a-0", 13000), elastic(pod("p", mem=4000)))
    assert (answer["reason"], "4000 MiB" in answer["message"]) == ("GpuMemory", True)
    assert any("3000" in text for text in changes(answer))


def test_a_pod_with_a_wrong_ceiling_is_told_to_drop_it():
    answer = why(node("a", 16000), elastic(pod("p", mem=4000), 16))
    assert changes(answer)[0] == "remove its annotation aliquot.io/gpumem-ceiling"


def test_idle_holders_are_named_first_even_on_a_node_that_is_not_among_the_closest():
    nodes = [node(f"n{at}", 16000) for at in range(8)]
    pods = [running(f"busy-{at}", f"n{at}-0", mib=9000) for at in range(7)]
    answer = why(*nodes, *pods, idle(running("nb", "n7-0")), asking("p"))
    first, second, *_ = answer["holders"]
    assert (first["pod"], first["idle_since"], second["idle_since"]) == ("default/nb", "2026-06-01T11:00:00Z", None)
    assert answer["message"].endswith("idle, and holding what it needs: default/nb")


def test_live_a_mark_does_not_count_while_its_agent_is_away():
    away = agent_says(node("n", 16000), accepting=False)
    answer = why(away, queue("lab", 1, idle={"after": "1m"}), idle(running("nb", "n-0", "lab")), asking("p"), live=True)
    assert ("idle" in answer["message"], answer["node"]) == (False, None)

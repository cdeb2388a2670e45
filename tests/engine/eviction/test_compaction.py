"""Which nodes compaction empties, by its forecast, and how it paces itself, in the closed loop."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from aliquot.cluster.plan.repack import make_repack
from aliquot.manifests.dialects.native import GRANTS
from aliquot.manifests.dialects.resize_annotations import rewrite_grants
from aliquot.model.policy import EngineOptions
from aliquot.model.resize import Size
from tests.support.builders import teams
from tests.support.builders.objects import node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, budget, pod_group, queue
from tests.support.closed_loop import history, story
from tests.support.closed_loop.generate import random_scenario
from tests.support.closed_loop.scenario import Restarts, Returns, Scenario, Workload
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW, inputs_of

running = partial(teams.running, slot=1)  # as the webhook leaves it
compacting = partial(Scheduler, compact_after=300.0)


def forecast(*objects):
    printed = json.loads(json.dumps(make_repack(inputs_of(objects), NOW, EngineOptions()).as_json()))
    found = printed["repack"]["compaction"]
    return found["freed_nodes"], {each["node"]: each["reason"] for each in found["kept"]}


def two_nodes(**of_a):
    """`b` stays, for its pod has no controller, and has room for two more."""
    return [node("a", 16000, 16000, **of_a), node("b", 16000, 16000, 16000), running("bare", "b-0")]


def x(*arguments, **rest):
    return running("x", "a-0", *arguments, owned=True, **rest)


def resized(built):
    annotations = built["metadata"]["annotations"]
    annotations[GRANTS] = rewrite_grants(annotations[GRANTS], "main", {"GPU-a-0": Size(8000, 50)}, None)
    return built


def replica(name, card, owner="web", **rest):
    return owned_by(running(name, card, labels={"app": owner}, **rest), "ReplicaSet", owner)


def deployment_of(name):
    return owned_by(workload("ReplicaSet", name, pod("", gpu=1)), "Deployment", f"{name}-deployment")


def job_of(limit, *cards):
    pods = [owned_by(running(f"j{card}", card), "Job", "j") for card in cards]
    return [workload("Job", "j", pod("", gpu=1), backoffLimit=limit), *pods]


def beside(**rest):
    return owned_by(pod("cpu", on="a", **{"cpu": 1} | rest), "ReplicaSet", "cpu")


@pytest.mark.parametrize(
    ("objects", "reason"),
    [
        ([x()], None),
        ([x("q"), queue("q", 1, limit=1)], None),
        ([x(), beside(), owned_by(running("watch", "a-1", mib=100), "DaemonSet", "watch")], None),
        ([replica("w0", "a-0"), replica("w1", "a-1"), deployment_of("web")], None),
        ([replica("w0", "a-0"), replica("w1", "a-1"), budget("one", {"app": "web"}, maxUnavailable=1)], None),
        (job_of(2, "a-0", "a-1"), None),
        ([x(), asking("too-large", gpu=9)], None),
        ([x(), asking("over-limit", "q", gpu=3), queue("q", 0, limit=1)], None),
        ([running("x", "a-0")], "pod-stays"),
        ([resized(x())], "pod-stays"),
        ([x(annotations={"karpenter.sh/do-not-disrupt": "true"})], "pod-stays"),
        ([x(annotations={"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"})], "pod-stays"),
        ([x("q", priority=100), queue("q", 1)], "pod-stays"),
        ([x(group="g"), running("y", "a-1", group="g", owned=True), pod_group("g", 2)], "pod-stays"),
        (job_of(0, "a-0"), "pod-stays"),
        ([x(), pod("cpu", on="a", cpu=1)], "pod-stays"),
        ([x(), beside(annotations={"karpenter.sh/do-not-disrupt": "true"})], "pod-stays"),
        (job_of(1, "a-0", "a-1"), "pod-protected"),
        ([replica("w0", "a-0"), deployment_of("web")], "pod-protected"),
        ([replica("w0", "a-0"), budget("none", {"app": "web"}, maxUnavailable=0)], "pod-protected"),
        ([x(), beside(labels={"app": "c"}), budget("none", {"app": "c"}, maxUnavailable=0)], "pod-protected"),
        ([x("q"), queue("q", 1, minRuntime="1h")], "pod-protected"),
        ([x(), asking("waits", gpu=3)], "pod-waits"),
        ([x(), running("y", "a-1", owned=True), running("z", "b-1"), node("idle", 16000, 16000)], "no-room"),
        ([x(), beside(spec={"nodeSelector": {"kubernetes.io/hostname": "a"}})], "no-room"),
    ],
)
def test_what_keeps_a_node(objects, reason):
    emptied, kept = forecast(two_nodes(), objects)
    assert (emptied, kept.get("a")) == ([] if reason else ["a"], reason)


@pytest.mark.parametrize(
    ("of_a", "reason"),
    [
        ({"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}, "node-kept"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, "node-kept"),
        ({"unschedulable": True}, "node-closed"),
        ({"model": "NVIDIA L4"}, "no-room"),
    ],
)
def test_a_node_that_is_not_ours_to_empty_or_is_the_only_one_of_its_model(of_a, reason):
    assert forecast(two_nodes(**of_a), x()) == ([], {"a": reason, "b": "pod-stays"})


def half_empty(nodes=4, cards=12, **behaviour):
    """Every other card has a replica of one Deployment."""
    objects = [node(f"n{at}", *[16000] * cards) for at in range(nodes)] + [deployment_of("web")]
    objects += [replica(f"w{at}-{card}", f"n{at}-{card}") for at in range(nodes) for card in range(0, cards, 2)]
    return Scenario.of(objects, **behaviour)


def run(scenario, make_scheduler=compacting):
    outcome = story.run(scenario, make_scheduler)
    assert outcome.violation is None, story.tell(scenario, outcome)
    return outcome.history


def moves(events):
    return [event for event in events if isinstance(event, history.Evicted) and event.reason == "compact"]


def places(events):
    """The node of each replica in the end."""
    return {event.name.partition(".")[0]: event.node for event in events if isinstance(event, history.Bound)}


def most_moves_of_a_replica(events):
    return max(Counter(event.name.partition(".")[0] for event in moves(events)).values(), default=0)


@pytest.mark.parametrize(
    ("returns", "restarts"),
    [(Returns.AT_ONCE, Restarts.NEVER), (Returns.LATE, Restarts.NEVER), (Returns.AT_ONCE, Restarts.ALWAYS)],
)
def test_a_half_empty_pool_shrinks_by_half_a_few_pods_at_a_time(returns, restarts):
    events = run(half_empty(returns=returns, restarts=restarts))
    assert sorted(Counter(places(events).values()).values()) == [12, 12]
    assert (len(moves(events)), most_moves_of_a_replica(events)) == (12, 1)
    away = most = 0
    for event in events[[type(each) for each in events].index(history.Evicted) :]:
        away += isinstance(event, history.Evicted) - isinstance(event, history.Bound)
        most = max(most, away)
    assert most == 4


@pytest.mark.parametrize("make_scheduler", [Scheduler, partial(compacting, evictions=False)])
def test_nothing_moves_unless_it_is_asked_for_and_evictions_are_on(make_scheduler):
    assert not moves(run(half_empty(), make_scheduler))


def arriving(scenario, name, at, gpu=1, **behaviour):
    return replace(scenario, workloads=(*scenario.workloads, Workload(asking(name, gpu=gpu), arrives=at, **behaviour)))


@pytest.mark.parametrize("restarts", [Restarts.NEVER, Restarts.ALWAYS])
def test_a_replacement_is_not_moved_even_when_its_node_could_be_emptied(restarts):
    """Once `short` has gone, the replacement is alone on b, and c has room for it."""
    nodes = [node("a", 16000), node("b", 16000, 16000), node("c", 16000, 16000)]
    scenario = Scenario.of([*nodes, x(), running("bare", "c-0")], restarts)
    others = Workload(running("short", "b-0"), runs_for=900), Workload(running("shorter", "c-1"), runs_for=600)
    events = run(replace(scenario, workloads=(*scenario.workloads, *others)))
    assert (places(events)["x"], len(moves(events))) == ("b", 1)


def test_a_node_that_is_being_emptied_takes_a_pod_only_if_no_other_has_room():
    nodes = [node("a", 16000, 16000), node("b", 16000, 16000), node("idle", *[16000] * 4)]
    scenario = Scenario.of([*nodes, x(), running("bare", "b-0")])
    assert places(run(arriving(scenario, "new", 5), Scheduler))["new"] == "a"
    assert places(run(arriving(scenario, "new", 5)))["new"] == "idle"
    assert places(run(arriving(arriving(scenario, "wide", 4, gpu=4), "new", 5)))["new"] == "a"


def test_it_waits_until_a_node_has_been_quiet_and_no_pod_has_waited():
    fresh = Scenario.of([*two_nodes(), x(since="2026-06-01T11:59:00Z")])
    assert [event.time for event in moves(run(fresh))] == [240]
    assert [event.time for event in moves(run(arriving(fresh, "wide", 10, gpu=3, deleted_after=590)))] == [900]


def test_it_stops_where_emptied_nodes_are_not_removed():
    nodes = [node("a", 16000), node("b", 16000, 16000, 16000), node("c", 16000)]
    scenario = Scenario.of([*nodes, x(), running("bare", "b-0")])
    for start, count in ((600, 2), (2400, 1)):
        late = with_meta(running("y", "c-0", owned=True), creationTimestamp="2026-06-01T11:00:00Z")
        events = run(replace(scenario, workloads=(*scenario.workloads, Workload(late, arrives=start))))
        assert len(moves(events)) == count


def test_evictions_stop_in_random_clusters():
    moved = 0
    for seed in range(150):
        scenario = replace(random_scenario(seed), restarts=Restarts.NEVER)
        moved += len(moves(run(scenario)))
    assert moved

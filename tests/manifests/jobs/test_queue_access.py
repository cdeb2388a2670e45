"""Who may use a queue, as the scheduler decides it."""

import json

import pytest

from aliquot.cluster.sync.state import ClusterState
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.decode import convert
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import GRANTS, pod, with_meta, workload
from tests.support.builders.teams import asking, kai_queue, node_with, pod_group, queue, running
from tests.support.builders.vendors import amd_node, on_amd
from tests.support.planning import plan, plan_of_snapshot
from tests.support.programs.release import namespace

ONLY_VISION = {"namespaceSelector": {"matchLabels": {"team": "vision"}}}
LABEL = {"aliquot.io/queue": "vision"}
CLUSTER = [node_with(4), namespace("default", {"team": "speech"}), namespace("eyes", {"team": "vision"})]
VISION = queue("vision", 2, **ONLY_VISION)
REFUSED = "QueueForbidden: its queue, vision, is only for namespaces with team=vision; default is not one"


@pytest.mark.parametrize("run", [plan, plan_of_snapshot])
def test_a_pod_from_elsewhere_waits_and_is_no_demand(run):
    result = run(CLUSTER, VISION, asking("p", "vision"), asking("own", "vision", namespace="eyes"))
    assert (result.why("p"), list(result.placed)) == (REFUSED, ["eyes/own"])
    assert result.queues["vision"]["requested"] == 1


@pytest.mark.parametrize(
    "objects",
    [
        [asking("p", labels={"kai.scheduler/queue": "vision"})],
        [with_meta(workload("Job", "p", asking("")), labels=LABEL)],
        [pod_group("g", 1, queue="vision"), asking("p", group="g")],
        [namespace("default", LABEL), asking("p")],
        [with_meta(namespace("default"), annotations=LABEL), asking("p")],
    ],
    ids=["kai", "owner", "group", "namespace's label", "namespace's annotation"],
)
def test_it_holds_however_the_queue_is_named(objects):
    result = plan(CLUSTER, VISION, objects)
    assert [result.why(name) for name in result.pending] == [REFUSED]


def test_a_default_queue_that_refuses_a_pod_does_not_leave_it_outside_quotas():
    assert plan(CLUSTER, queue("default", **ONLY_VISION), asking("p")).pending["p"]["reason"] == "QueueForbidden"


@pytest.mark.parametrize(
    "leaf", [queue("leaf", parent="mid", namespaceSelector={}), kai_queue("leaf", parentQueue="mid")]
)
def test_a_child_cannot_widen_what_an_ancestor_allows(leaf):
    tree = [VISION, queue("mid", parent="vision"), leaf]
    result = plan(CLUSTER, tree, asking("p", "leaf"), asking("own", "leaf", namespace="eyes"))
    assert "its queue, leaf, is under vision, which is only for namespaces with team=vision" in result.why("p")
    assert list(result.placed) == ["eyes/own"]


def test_without_the_namespace_only_its_name_is_known():
    by_name = {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["eyes"]}]}
    not_speech = {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["speech"]}]}
    queues = [queue("a", namespaceSelector=by_name), queue("b", namespaceSelector=not_speech)]
    pods = [asking("own", "a", namespace="eyes"), asking("p", "a"), asking("q", "b"), running("r", "n-0", "b")]
    result = plan(node_with(4), queues, pods)
    assert list(result.placed) == ["eyes/own"]
    assert result.why("p").endswith("kubernetes.io/metadata.name=eyes; default is not one")
    assert result.why("q").endswith("team NotIn [speech]; the Namespace default is not known")
    assert result.queues["b"]["allocated"] == 1


def granted_in(name, built):
    annotations = built["metadata"]["annotations"]
    annotations[GRANTS] = json.dumps(json.loads(annotations[GRANTS]) | {"queue": name})
    return built


def test_a_running_pod_that_may_not_use_its_queue_stays_in_that_of_its_grant():
    pods = [
        granted_in("vision", running("before-the-selector", "n-0", "vision")),
        granted_in("speech", running("relabelled", "n-1", "vision")),
        running("never-in-a-queue", "n-2", "vision"),
        pod("of-another-scheduler", on="n", gpu=1, labels=LABEL, spec={"schedulerName": "other"}),
    ]
    result = plan(CLUSTER, VISION, queue("speech"), pods)
    assert ({name: each["allocated"] for name, each in result.queues.items()}, result.evicted) == (
        {"vision": 1, "speech": 1},
        {},
    )


@pytest.mark.parametrize("label", ["vision", "missing", "org", None])
@pytest.mark.parametrize("build", [asking, on_amd])
def test_a_running_pod_cannot_leave_its_limit_by_a_change_of_label(build, label):
    queues = [VISION, queue("org"), queue("speech", parent="org", gpu={"limit": 1})]
    cluster = [*CLUSTER, amd_node("amd", 4), *queues]
    placed = plan(cluster, build("first", "speech")).placed["first"]
    relabelled = build("first", label, on=placed["node"], annotations=placed["annotations"])
    result = plan(cluster, relabelled, build("second", "speech"), requires_queue=True)
    assert result.why("second").startswith("QueueLimit: speech holds 1 of its limit of 1")


def test_a_running_pod_moves_to_a_leaf_that_it_may_use():
    result = plan(CLUSTER, queue("a"), queue("b"), granted_in("a", running("p", "n-0", "b")))
    assert {name: each["allocated"] for name, each in result.queues.items()} == {"a": 0, "b": 1}


def test_a_wrong_selector_closes_its_queue_and_no_other():
    wrong = queue("vision", namespaceSelector={"matchExpressions": [{"key": "team", "operator": "Is"}]})
    result = plan(CLUSTER, wrong, queue("speech"), asking("p", "vision"), asking("q", "speech"))
    assert result.why("p").startswith("QueueInvalid: its queue, vision, is invalid: spec.namespaceSelector: the oper")
    assert list(result.placed) == ["q"]


def test_a_required_queue_binds_gpu_pods_and_cannot_be_left_by_removing_the_label():
    pods = [asking("p"), asking("q", "speech"), pod("cpu", cpu=1), granted_in("speech", running("r", "n-0"))]
    result = plan(CLUSTER, queue("speech"), pods, requires_queue=True)
    assert result.why("p").startswith("QueueRequired: every GPU pod must have a queue; set the label aliquot.io/queue")
    assert (set(result.placed), result.queues["speech"]["allocated"]) == ({"q", "cpu"}, 2)
    assert not plan(CLUSTER, queue("default"), asking("p"), requires_queue=True).pending


def test_a_waiting_pod_is_judged_again_when_a_namespace_or_an_ancestor_changes():
    state = ClusterState(Engine(EngineOptions()))

    def is_refused_after(kind, built):
        state.set_object(kind, convert(built, kind.api_type)[0])
        return [bool(each.blocked) for each, _ in state.flush()]

    for kind, built in [(kinds.NAMESPACE, CLUSTER[1]), (kinds.QUEUE, queue("leaf", parent="vision"))]:
        is_refused_after(kind, built)
    state.resolve(*state.read(convert(asking("p", "leaf"), corev1.Pod)[0], [], ours=True))
    assert is_refused_after(kinds.QUEUE, VISION) == [True]
    assert is_refused_after(kinds.QUEUE, VISION | {"status": {"usage": {"gpu": 0.5}}}) == []
    assert is_refused_after(kinds.NAMESPACE, namespace("default", {"team": "vision"})) == [False]
    assert is_refused_after(kinds.NAMESPACE, namespace("default")) == [True]
    assert is_refused_after(kinds.QUEUE, queue("vision")) == [False]
    assert is_refused_after(kinds.NAMESPACE, namespace("default", {"team": "vision"})) == []


@pytest.mark.parametrize(("in_queue", "reason"), [("vision", "QueueForbidden"), (None, "QueueRequired")])
def test_a_pod_that_another_scheduler_bound_is_refused_its_cards_alike(in_queue, reason):
    state = ClusterState(Engine(EngineOptions(requires_queue=True)))
    for kind, built in [(kinds.NAMESPACE, CLUSTER[1]), (kinds.QUEUE, VISION)]:
        state.set_object(kind, convert(built, kind.api_type)[0])
    list(state.flush())
    bound, _ = state.resolve(*state.read(convert(asking("p", in_queue, on="n"), corev1.Pod)[0], [], ours=False))
    assert (bound.job.queue, state.queue_refusal(bound.uid).reason) == (None, reason)

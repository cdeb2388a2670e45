import pytest

from tests.support.builders.objects import bare_node, container, granted, node, pod, with_meta
from tests.support.planning import plan

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
APP_TERM = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "zone"}


@pytest.mark.parametrize(
    ("room", "limits", "why"),
    [
        ({"cpu": "1500m"}, {"cpu": 1}, "Cpu: needs 1 CPU; the most free is 0.5, on a"),
        ({"memory": "3Gi"}, {"memory": "2Gi"}, "Memory: needs 2 GiB of memory; the most free is 1 GiB, on a"),
        ({"pods": 1}, {}, "PodCount: needs room for 1 more pod, and there is none on 1 node: a"),
        ({"rdma/hca": 3}, {"rdma/hca": 2}, "Resource: needs 2 of rdma/hca; the most free is 1, on a"),
    ],
)
def test_the_kubelets_counts(room, limits, why):
    result = plan(bare_node("a", room=room), pod("p", **limits), pod("q", **limits))
    assert (list(result.placed), result.why("q")) == (["p"], why)


def test_a_resource_that_no_node_has():
    assert "the largest of those nodes has 0" in plan(node("a", 16000), pod("p", **{"example.com/fpga": 1})).why("p")


@pytest.mark.parametrize(
    ("asking", "cpu"),
    [
        (pod("p", container(cpu=2), container("b", cpu=1), init=[container("i", cpu=2)]), 3),
        (pod("p", container(cpu=1), init=[container("s", sidecar=True, cpu=1), container("i", cpu=4)]), 5),
        (pod("p", cpu=1, spec={"overhead": {"cpu": "1"}}), 2),
        (pod("p", cpu=1, spec={"resources": {"requests": {"cpu": 4}}}), 4),
        (pod("p", {"name": "main", "resources": {"limits": {"cpu": 8}, "requests": {"cpu": 2}}}), 2),
    ],
)
def test_effective_requests(asking, cpu):
    assert "p" in plan(bare_node("a", room={"cpu": cpu}), asking).placed
    assert "p" in plan(bare_node("a", room={"cpu": f"{cpu * 1000 - 1}m"}), asking).pending


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values, on="matchExpressions"):
    return {on: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"nodeSelector": {"zone": "x"}}, None),
        ({"nodeSelector": {"zone": "x", "tier": "9"}}, "NodeSelector"),
        (affinity(term("zone", "In", "y"), term("zone", "In", "x")), None),
        (affinity(term("zone", "NotIn", "x")), "NodeAffinity"),
        (affinity(term("absent", "NotIn", "x")), None),
        (affinity(term("zone", "Exists")), None),
        (affinity(term("zone", "DoesNotExist")), "NodeAffinity"),
        (affinity(term("tier", "Gt", "9")), None),
        (affinity(term("tier", "Lt", "10")), "NodeAffinity"),
        (affinity(term("zone", "Gt", "0")), "NodeAffinity"),
        (affinity(term("metadata.name", "In", "a", on="matchFields")), None),
        (affinity(term("metadata.name", "In", "b", on="matchFields")), "NodeAffinity"),
        (affinity({}), "NodeAffinity"),
        (affinity(term("zone", "Like", "x")), "InvalidRequest"),
        (affinity(term("tier", "Gt", "many")), "InvalidRequest"),
    ],
)
def test_node_selection(spec, reason):
    result = plan(bare_node("a", labels={"zone": "x", "tier": "10"}), pod("p", spec=spec))
    assert result.pending.get("p", {}).get("reason") == reason


@pytest.mark.parametrize(
    ("effect", "toleration", "placed"),
    [
        ("NoSchedule", None, False),
        ("NoExecute", None, False),
        ("PreferNoSchedule", None, True),
        ("NoSchedule", {"key": "team", "value": "ml"}, True),
        ("NoSchedule", {"key": "team", "value": "web"}, False),
        ("NoSchedule", {"key": "team", "operator": "Exists"}, True),
        ("NoSchedule", {"operator": "Exists"}, True),
        ("NoExecute", {"operator": "Exists", "effect": "NoSchedule"}, False),
    ],
)
def test_taints(effect, toleration, placed):
    tainted = bare_node("a", taints=[{"key": "team", "value": "ml", "effect": effect}])
    result = plan(tainted, pod("p", spec={"tolerations": [toleration] if toleration else []}))
    assert placed == ("p" in result.placed)
    assert placed or f"team=ml:{effect}" in result.why("p")


def test_cordoned_and_unready_nodes():
    assert plan(bare_node("a", unschedulable=True), pod("p")).pending["p"]["reason"] == "NodeCordoned"
    assert plan(bare_node("a", ready="Unknown"), pod("p")).pending["p"]["reason"] == "NodeNotReady"
    tolerant = pod("p", spec={"tolerations": [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]})
    assert "p" in plan(bare_node("a", unschedulable=True), tolerant).placed


def test_gated_and_terminating_pods_wait():
    gated = pod("gated", spec={"schedulingGates": [{"name": "example.com/quota"}]})
    result = plan(bare_node("a"), gated, with_meta(pod("leaving"), deletionTimestamp="2026-06-01T11:00:00Z"))
    assert result.why("gated") == "SchedulingGated: held by 1 scheduling gate: example.com/quota"
    assert result.pending["leaving"]["reason"] == "Terminating"


def test_soft_rules_and_plain_volumes_hold_nothing_up():
    spec = {
        "topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}},
        "volumes": [{"name": "shm", "emptyDir": {}}, {"name": "settings", "configMap": {"name": "c"}}],
    }
    assert "p" in plan(bare_node("a"), pod("p", spec=spec)).placed


def test_a_running_pods_anti_affinity_keeps_others_away():
    fleet = [node(name, 16000, labels={"zone": zone}) for name, zone in zip("abc", "xxy", strict=True)]
    loner = granted("loner", "a-0", 1, spec={"affinity": {"podAntiAffinity": {REQUIRED: [APP_TERM]}}})
    matching = [pod(f"db-{n}", gpu=1, labels={"app": "db"}) for n in range(2)]
    result = plan(*fleet, loner, *matching, pod("web", gpu=1, labels={"app": "db"}, namespace="elsewhere"))
    assert (result.node("db-0"), result.node("elsewhere/web")) == ("c", "b")
    assert "db-1" in result.pending
    assert plan(*fleet[:2], loner, matching[0]).pending["db-0"]["reason"] == "PodAntiAffinity"


def test_higher_priority_goes_first_then_the_older():
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    pods = [
        with_meta(pod("a-young", gpu=1), creationTimestamp="2026-06-01T11:00:00Z"),
        with_meta(pod("b-old", gpu=1), creationTimestamp="2026-06-01T10:00:00Z"),
        pod("c-urgent", gpu=1, spec={"priorityClassName": "urgent"}),
    ]
    assert list(plan(node("a", 16000, 16000), urgent, *pods).placed) == ["c-urgent", "b-old"]

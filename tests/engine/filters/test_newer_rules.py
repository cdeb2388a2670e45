"""The placement rules that Kubernetes has added since 1.34."""

import pytest

from aliquot.manifests.api import kinds
from tests.support.builders.objects import bare_node, container, node, pod
from tests.support.builders.rules import (
    DRIVER,
    attach_limit,
    bound,
    csi_driver,
    declaring,
    mounting,
    storage_class,
    volume_claim,
)
from tests.support.planning import plan, plan_of_snapshot
from tests.support.watched import Watched

RESTART_ALL = "RestartAllContainersOnContainerExits"
RESTARTS = {"restartPolicyRules": [{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [88]}}]}
OCI = {"securityContext": {"seccompProfile": {"type": "OCI"}}}
REQUIRED_DRIVER = csi_driver() | {"spec": {"preventPodSchedulingIfMissing": True}}


def certificate(key_type):
    return {"volumes": [{"name": "v", "projected": {"sources": [{}, {"podCertificate": {"keyType": key_type}}]}}]}


@pytest.mark.parametrize(
    ("asking", "feature"),
    [
        (pod("p", container() | RESTARTS), RESTART_ALL),
        (pod("p", init=[container("i") | RESTARTS]), RESTART_ALL),
        (pod("p", spec={"hostNetwork": True, "hostUsers": False}), "UserNamespacesHostNetworkSupport"),
        (pod("p", container() | {"volumeMounts": [{}, {"bindMountOptions": ["noexec"]}]}), "VolumeBindMountOptions"),
        (pod("p", spec={"podNetwork": "Isolated"}), "NetworkIsolatedPods"),
        (pod("p", spec={"resources": {"limits": {"pids": "2048"}}}), "PerPodPIDLimit"),
        (pod("p", container() | {"hostCgroupNamespace": False}), "CgroupNamespacesSupport"),
        (pod("p", container() | {"securityContext": {"cgroupOptions": {"mountMode": "ReadWrite"}}}), "CgroupOptions"),
        (pod("p", container() | OCI), "SecurityProfileOCI"),
        (pod("p", spec=OCI), "SecurityProfileOCI"),
        (pod("p", spec=certificate("MLDSA65")), "PodCertificateMLDSA"),
    ],
)
def test_a_pod_goes_only_to_a_node_that_declares_what_it_needs(asking, feature):
    others = bare_node("a"), declaring(bare_node("b"), "Another")
    for run in (plan, plan_of_snapshot):
        result = run(*others, declaring(bare_node("c"), feature), asking)
        assert (result.node("p"), result.warnings) == ("c", [])
    why = f"NodeFeature: needs the feature {feature}, which is not declared by 2 nodes, such as a"
    assert plan(*others, asking).why("p") == why
    assert "p" in plan(bare_node("a"), asking).placed  # the cluster is too old to declare anything


def test_the_usual_values_of_those_fields_need_no_feature():
    usual = {
        "restartPolicyRules": [{"action": "Restart"}],
        "volumeMounts": [{"name": "v", "bindMountOptions": []}],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, "cgroupOptions": {}},
    }
    pods = (
        pod("p", container(swap="1Gi") | usual, spec={"hostNetwork": True} | certificate("ED25519")),
        pod("q", spec={"hostUsers": False}),
    )
    result = plan(declaring(bare_node("a"), "Another"), *pods)
    assert (list(result.placed), result.warnings) == (["p", "q"], [])


def test_the_rule_ends_with_the_last_node_that_declares_anything():
    live = Watched()
    live.set(bare_node("a"), declaring(bare_node("b"), "Another"), pod("p", container() | RESTARTS))
    assert live.decide() == {}
    live.delete(kinds.NODE, "b")
    assert live.decide() == {"p": "a"}


@pytest.mark.parametrize(
    ("wanted", "allocated", "actual", "condition", "overhead", "held"),
    [
        (2, 14, 14, None, 0, 14),
        (2, 2, 14, None, 0, 14),
        (2, 14, None, None, 0, 14),
        (14, 2, 2, "Deferred", 0, 14),
        (100, 2, 2, "Infeasible", 0, 2),
        (2, 3, 3, None, 1, 3),  # the status includes the overhead
        (2, None, None, "Infeasible", 0, 2),
    ],
)
def test_a_pod_level_resize_holds_the_largest_size(wanted, allocated, actual, condition, overhead, held):
    status = {"phase": "Running", "conditions": [{"type": "PodResizePending", "reason": condition}] * bool(condition)}
    status |= {"allocatedResources": {"cpu": allocated}} if allocated else {}
    status |= {"resources": {"requests": {"cpu": actual}}} if actual else {}
    spec = {"resources": {"requests": {"cpu": wanted}}, "overhead": {"cpu": overhead}}
    cluster = bare_node("a", room={"cpu": 16}), pod("old", on="a", spec=spec) | {"status": status}
    why = plan_of_snapshot(*cluster, pod("new", cpu=16)).why("new")
    assert why == f"Cpu: needs 16 CPU; the most free is {16 - held}, on a"


@pytest.mark.parametrize("storage", [bound("data"), [storage_class(), volume_claim("data")]])
def test_a_driver_may_require_that_the_node_has_it(storage):
    nodes = [node(name, 16000) for name in "abc"]
    cluster = nodes, storage, attach_limit("b", 8, "other.example.com"), pod("p", gpu=1, spec=mounting("data"))
    assert plan_of_snapshot(*cluster, REQUIRED_DRIVER, attach_limit("c", 8)).node("p") == "c"
    why = f"VolumeDriver: needs the CSI driver {DRIVER}, which is missing on 3 nodes, such as a"
    assert plan(*cluster, REQUIRED_DRIVER).why("p") == why
    assert plan(*cluster, csi_driver() | {"spec": {}}).node("p") == "a"


@pytest.mark.parametrize("change", [attach_limit("a", 8), csi_driver()])
def test_a_pod_starts_once_the_driver_is_installed_or_no_longer_required(change):
    live = Watched()
    live.set(bare_node("a"), *bound("data"), REQUIRED_DRIVER, pod("p", spec=mounting("data")))
    assert live.decide() == {}
    live.set(change)
    assert live.decide() == {"p": "a"}


@pytest.mark.parametrize(
    ("value", "operator", "bound_value", "tolerates"),
    [
        ("950", "Gt", "900", True),
        ("900", "Gt", "900", False),
        ("950", "Lt", "900", False),
        ("950", "Lt", "1000", True),
        ("0", "Gt", "-1", True),
        (str(2**63 - 1), "Gt", "0", True),
        (str(2**63), "Gt", "0", False),
        ("0950", "Gt", "900", False),
        ("950", "Gt", "+900", False),
        ("9.5", "Gt", "9", False),
        ("high", "Lt", "900", False),
        ("950", "Gt", "", False),
    ],
)
def test_a_toleration_compares_numbers(value, operator, bound_value, tolerates):
    tainted = bare_node("a", taints=[{"key": "sla", "value": value, "effect": "NoSchedule"}])
    result = plan(tainted, pod("p", spec={"tolerations": [{"key": "sla", "operator": operator, "value": bound_value}]}))
    assert result.node("p") == "a" if tolerates else result.pending["p"]["reason"] == "Taint"

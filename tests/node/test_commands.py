"""`doctor` and `selftest`, from outside and in the agent's pod."""

from tests.node.checks import doctor_says
from tests.node.pods import until
from tests.node.rig.node import RUNTIME_CLASS
from tests.support.cluster import path_of
from tests.support.programs.release import HOME


def test_doctor_passes_a_new_installation(node):
    code, answer = node.aliquot("doctor")
    assert code == 0
    assert {"scheduler", "webhook", "agents", "cdi"} <= {c["check"] for c in answer["checks"] if c["status"] == "ok"}


def test_doctor_runs_in_the_agents_pod_with_its_rights(node):
    code, answer = node.aliquot_in_agent("doctor")
    assert code == 0
    assert {"agents", "cdi"} <= {check["check"] for check in answer["checks"] if check["status"] == "ok"}


def test_selftest_passes_in_the_agents_pod(node):
    code, answer = node.aliquot_in_agent("selftest")
    assert [check for check in answer["checks"] if not check["passed"]] == []
    assert (code, len(answer["checks"]) > 10) == (0, True)
    assert "a borrower is stopped for the owner" in [check["check"] for check in answer["checks"]]


def test_doctor_names_a_missing_runtime_class(node):
    node.cluster.request("DELETE", f"{path_of(RUNTIME_CLASS)}/nvidia")
    try:
        node.cluster.request("DELETE", f"{HOME}/pods/{node.agent()['metadata']['name']}")
        until(lambda: not node.own_pods("agent"))
        assert doctor_says(node, "RuntimeClass", "nvidia") == 1
    finally:
        node.cluster.create(RUNTIME_CLASS)

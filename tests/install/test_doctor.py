"""The doctor's checks of nodes. tests/live/test_release.py runs the command."""

import msgspec
import pytest

from aliquot.doctor import nodes
from aliquot.doctor.survey import Node, Pod, Survey
from tests.support.objects import HAMI_REGISTER, bare_node, labelled_node, node, pod
from tests.support.planning import run
from tests.support.remote import divided, mig_node

SOCKETS = {"volumes": [{"hostPath": {"path": "/var/lib/kubelet/device-plugins/"}}]}
UNRESOLVED = {"containerStatuses": [{"state": {"waiting": {"message": "unresolvable CDI devices aliquot.io/share=t"}}}]}


def under(runtime):
    built = node("a", 16000)
    built["status"]["nodeInfo"] = {"containerRuntimeVersion": runtime}
    return built


def running(name, **rest):
    return pod(name, **rest) | {"status": {"phase": "Running"}}


def own(component, *args):
    labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": component}
    return pod(component, {"name": component, "args": list(args)}, labels=labels, on="a")


@pytest.mark.parametrize(
    ("check", "objects", "status", "words"),
    [
        (nodes.agents, [node("a", 16000), labelled_node("b", 1)], "ok", "agent: 1; with another GPU plugin: 1"),
        (nodes.agents, [labelled_node("b", 1)], "warning", "no node has the label"),
        (nodes.agents, [bare_node("a", labels={"aliquot.io/agent": "true"})], "failed", "on a;"),
        (nodes.agents, [node("a", 16000), own("agent")], "failed", "on a;"),
        (nodes.runtimes, [under("containerd://1.6.33")], "failed", "1.7 or later"),
        (nodes.runtimes, [under("containerd://1.7.2-k3s1")], "warning", "enable_cdi"),
        (nodes.runtimes, [under("cri-o://1.31.0")], "ok", "has CDI"),
        (nodes.runtimes, [under("")], "warning", "not known"),
        (nodes.cdi, [mig_node("a", divided("a", 0, "1g.10gb", "1g.10gb"))], "ok", "CDI device: 1"),
        (nodes.cdi, [node("a", {"healthy": False})], "failed", "nvidia-ctk cdi generate"),
        (nodes.cdi, [node("a", 16000, {"healthy": False})], "warning", "GPU-a-1"),
        (nodes.cdi, [node("a", 1, annotations={"aliquot.io/cards": "{"})], "failed", "a: aliquot.io/cards"),
        (nodes.cdi, [node("a", 16000), pod("p", on="a") | {"status": UNRESOLVED}], "failed", "default/p"),
        (nodes.rivals, [node("a", 1), pod("hami-device-plugin-x", on="a", spec=SOCKETS)], "failed", "-x on a"),
        (nodes.rivals, [node("a", 1), pod("hami-device-plugin-x", on="b", spec=SOCKETS)], "ok", ""),
        (nodes.rivals, [node("a", 1), pod("nvidia-device-plugin-gpu-feature-discovery", on="a")], "ok", ""),
        (nodes.rivals, [own("scheduler"), running("kai-scheduler-default-x")], "ok", ""),
        (
            nodes.rivals,
            [own("scheduler", "--scheduler-name=kai-scheduler"), running("kai-scheduler-default-x")],
            "failed",
            "stop it",
        ),
        (
            nodes.rivals,
            [node("a", 1, annotations={HAMI_REGISTER: "[]"}), running("hami-scheduler-x")],
            "failed",
            "remove",
        ),
    ],
)
def test_a_cluster_and_its_finding(check, objects, status, words):
    def all_of(kind):
        return [msgspec.convert(each, kind) for each in objects if each["kind"] == kind.__name__]

    (finding,) = check(Survey(all_of(Node), all_of(Pod)))
    assert finding.status == status
    assert words in finding.message


def test_bad_usage_is_said_plainly(tmp_path):
    for arguments, cause in (
        (["doctor", "-n", "a/b"], "--namespace must be"),
        (["webhook", "--cert-dir", tmp_path], "tls.crt: No such file"),
    ):
        done = run(*arguments)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)

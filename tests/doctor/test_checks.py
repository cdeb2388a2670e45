"""The doctor's checks of nodes. tests/integration/install/test_chart_install.py runs the command."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from aliquot.doctor import cards, control, nodes
from aliquot.doctor.accelerators import accelerators
from aliquot.doctor.agents import agents as check_agents
from aliquot.doctor.observers import observers
from aliquot.doctor.survey import Survey
from aliquot.manifests.dialects.native import CDI_DISABLED_PATH
from tests.support.builders.objects import (
    HAMI_REGISTER,
    agent_says,
    bare_node,
    granted,
    labelled_node,
    node,
    observed,
    pod,
    with_meta,
)
from tests.support.builders.remote import divided, mig_node
from tests.support.builders.vendors import amd_node
from tests.support.planning import run

SOCKETS = {"volumes": [{"hostPath": {"path": "/var/lib/kubelet/device-plugins/"}}]}
UNRESOLVED = {"containerStatuses": [{"state": {"waiting": {"message": "unresolvable CDI devices aliquot.io/share=t"}}}]}
NO_CDI = {"terminated": {"message": f'error mounting "/dev/null" to rootfs at "{CDI_DISABLED_PATH}/x"'}}
BACKING_OFF = granted("p", "a-0", 1) | {
    "status": {"phase": "Running", "containerStatuses": [{"state": {"waiting": {}}, "lastState": NO_CDI}]}
}
FAILED = with_meta(granted("p", "a-0", 1), creationTimestamp="2026-06-01T12:00:00Z") | {
    "status": {"phase": "Failed", "containerStatuses": [{"state": NO_CDI}]}
}
PENDING = pod("p", on="a", gpu=1) | {"status": {"phase": "Pending"}}
STALE = {"healthy": False, "cause": "the CDI spec /etc/cdi/nvidia.yaml is stale: it names /dev/nvidia1"}
PLUGINS = labelled_node("a", 1)
FAULTY = {"healthy": False, "cause": "Xid 95; the card needs a reset"}


def agents(survey):
    """These cases ask the API server nothing."""

    async def findings():
        return [each async for each in check_agents(None, survey)]

    return asyncio.run(findings())


def under(runtime):
    built = node("a", 16000)
    built["status"]["nodeInfo"] = {"containerRuntimeVersion": runtime}
    return built


def reporting(reason):
    return agent_says(node("a", 16000), problems=[{"reason": reason, "message": "words", "pod": "ml/p"}])


def ready(built, since="2026-06-01T12:00:00Z"):
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return with_meta(built, creationTimestamp=since) | {"status": status}


def running(name, **rest):
    return pod(name, **rest) | {"status": {"phase": "Running"}}


def own(component, *args):
    labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": component}
    return pod(component, {"name": component, "args": list(args)}, labels=labels, on="a")


@pytest.mark.parametrize(
    ("check", "objects", "status", "words"),
    [
        (observers, [observed(PLUGINS, 16000), ready(own("observer"))], "ok", "nodes with an observer: 1"),
        (observers, [PLUGINS, own("observer")], "failed", "not ready on a (default/observer)"),
        (observers, [with_meta(PLUGINS, labels={"aliquot.io/observer": "true"})], "failed", "has no pod on a"),
        (observers, [observed(PLUGINS, 16000)], "warning", "no observer keeps aliquot.io/observed current on a"),
        (observers, [observed(PLUGINS, FAULTY), ready(own("observer"))], "warning", "GPU-a-0 on a has a fault: Xid 95"),
        (observers, [observed(PLUGINS, errors=["words"]), ready(own("observer"))], "warning", "a: words"),
        (observers, [observed(PLUGINS, version=2), ready(own("observer"))], "failed", "has version 2"),
        (agents, [node("a", 16000), labelled_node("b", 1)], "ok", "agent: 1; with another GPU plugin: 1"),
        (agents, [labelled_node("b", 1)], "warning", "no node has the label"),
        (agents, [node("a", 16000), own("agent")], "failed", "on a (default/agent);"),
        (agents, [agent_says(node("a", 16000), accepting=False), ready(own("agent"))], "failed", "not ready"),
        (nodes.runtimes, [under("containerd://1.6.33")], "failed", "1.7.2 or later"),
        (nodes.runtimes, [under("containerd://1.7.1")], "failed", "1.7.2 or later"),
        (nodes.runtimes, [under("containerd://1.7.2-k3s1")], "warning", "enable_cdi"),
        (nodes.runtimes, [under("containerd://2.1.0"), BACKING_OFF], "failed", "has CDI off"),
        (nodes.runtimes, [under("cri-o://1.27.8")], "failed", "1.28.0 or later"),
        (nodes.runtimes, [under("cri-o://1.31.0")], "ok", "has CDI"),
        (nodes.runtimes, [under("")], "warning", "not known"),
        (cards.cdi, [mig_node("a", divided("a", 0, "1g.10gb", "1g.10gb"))], "ok", "CDI device: 1"),
        (cards.cdi, [node("a", STALE)], "failed", "on a: GPU-a-0: the CDI spec /etc/cdi/nvidia.yaml is stale"),
        (cards.cdi, [node("a", 16000, STALE)], "warning", "GPU-a-1"),
        (cards.cdi, [node("a", 16000, FAULTY)], "ok", "CDI device: 1"),
        (cards.cdi, [node("a", 16000), pod("p", on="a") | {"status": UNRESOLVED}], "failed", "default/p"),
        (cards.cdi, [reporting("CdiDisabled")], "failed", "ml/p on a: CdiDisabled"),
        (cards.cdi, [node("a", 16000), BACKING_OFF], "failed", "default/p on a: CdiDisabled"),
        (cards.cdi, [node("a", 16000), FAILED, ready(granted("q", "a-0", 1), "2026-05-01T00:00:00Z")], "failed", "/p"),
        (cards.cdi, [node("a", 16000), FAILED, ready(granted("q", "a-0", 1), "2026-07-01T00:00:00Z")], "ok", ""),
        (cards.cards, [node("a", 16000, STALE)], "ok", "in service: 1"),
        (cards.cards, [node("a", 16000, FAULTY)], "warning", "on a: GPU-a-1: Xid 95; the card needs a reset"),
        (cards.cards, [node("a", FAULTY, FAULTY)], "failed", "GPU-a-0, GPU-a-1: Xid 95"),
        (cards.cards, [node("a", {"healthy": False})], "failed", "the agent's log"),
        (cards.cards, [node("a", 1, annotations={"aliquot.io/cards": "{"})], "failed", "a: aliquot.io/cards"),
        (cards.limits, [node("a", 16000)], "ok", "no agent reports"),
        *(
            (cards.limits, [reporting(reason)], "failed", f"ml/p on a: {reason}: words")
            for reason in ("NoShim", "NoGrant", "OverGrant", "NoComputeLimit", "OneOfALaterRelease")
        ),
        (cards.starts, [node("a", 1), PENDING], "warning", "default/p on a: NoGrant: it was bound without a grant"),
        (cards.starts, [node("b", 1), labelled_node("a", 1), PENDING], "ok", ""),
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
        return [json.dumps(each).encode() for each in objects if each["kind"] == kind]

    (finding,) = check(Survey(all_of("Node"), all_of("Pod")))
    assert finding.status == status
    assert words in finding.message


def test_what_other_vendors_cards_escape():
    objects = [amd_node("a", 8, {}), bare_node("b", room={"hygon.com/dcu": 4, "amd.com/cpx_nps4": 8, "rdma/hca": 1})]
    pods = [own("scheduler", "--accelerator=amd.com/gpu"), own("webhook", "--accelerator=")]
    found = list(accelerators(Survey(*([json.dumps(each).encode() for each in kind] for kind in (objects, pods)))))
    assert [(each.status, each.message.partition(";")[0]) for each in found] == [
        ("failed", "the scheduler and the webhook disagree on amd.com/gpu"),
        ("warning", "amd.com/cpx_nps4, on b, is part of a card"),
        ("ok", "amd.com/gpu counts as cards, on a"),
        ("warning", "no queue counts hygon.com/dcu, on b"),
        ("warning", "no label tells the model of amd.com/gpu on a, so that name stands for it"),
    ]


def test_bad_usage_is_said_plainly(tmp_path):
    for arguments, cause in (
        (["doctor", "-n", "a/b"], "--namespace must be"),
        (["webhook", "--cert-dir", tmp_path], "tls.crt: No such file"),
    ):
        done = run(*arguments)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("server", "status", "words"),
    [
        ("v1.29.9", "failed", "is too old"),
        ("v1.38.12-gke.100", "ok", "Kubernetes v1.38.12"),
        ("v1.39.0-alpha.1", "warning", "is newer than 1.38, the newest that this Aliquot knows"),
        ("v2.0.0", "warning", "is newer than 1.38"),
    ],
)
def test_the_version_of_kubernetes(server, status, words):
    async def get(_):
        return json.dumps({"gitVersion": server})

    async def findings():
        return [each async for each in control.versions(SimpleNamespace(get=get), Survey([], []))]

    (finding,) = asyncio.run(findings())
    assert (finding.status, words in finding.message) == (status, True)

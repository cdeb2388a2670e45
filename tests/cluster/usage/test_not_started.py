"""Bound GPU pods that their node does not start: what they hold, and what `why` and `top` say of them."""

import json

import msgspec
import pytest

from aliquot.cluster.why.explain import explain
from aliquot.manifests.api import kinds
from aliquot.manifests.dialects import native
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import granted, labelled_node, node, pod, with_meta
from tests.support.builders.teams import asking, queue
from tests.support.planning import NOW, inputs_of, plan

# As the kubelet words them.
PRE_START = "device plugin PreStartContainer rpc failed with err: rpc error: code = Unknown desc = "
NO_CDI = f'failed to create containerd task: error mounting "/dev/null" to rootfs at "{native.CDI_DISABLED_PATH}"'


def pending(built, **container_status):
    statuses = [{"name": "main", **container_status}] * bool(container_status)
    return built | {"status": {"phase": "Pending", "containerStatuses": statuses}}


def why(*objects):
    ref = kinds.Ref(kinds.POD, "default", "p")
    return msgspec.to_builtins(explain(inputs_of(objects), ref, NOW, EngineOptions(), as_if_installed=False))


def test_a_pod_that_waits_for_a_grant_holds_no_card_and_no_quota():
    slices = granted("x", "a-0", 3000), granted("y", "a-1", 3000)
    stray = pending(asking("stray", "ml", on="a"))
    result = plan(node("a", 16000, 16000), queue("ml", limit=1), *slices, stray, asking("p", "ml", mem=13000))
    assert (result.node("p"), result.queues["ml"]["allocated"]) == ("a", 0.8125)


@pytest.mark.parametrize(
    ("host", "bound"),
    [
        (labelled_node("a", 1), pending(pod("old", on="a", gpu=1))),
        (node("a", 16000), pending(pod("old", on="a", gpu=1), state={"running": {}})),
        (node("a", 16000), pending(pod("old", on="a", gpu=1), state={"waiting": {}}, restartCount=1)),
        (node("a", 16000), pod("old", on="a", gpu=1) | {"status": {"phase": "Running"}}),
        (node("a", 16000), pending(granted("old", "a-0", 16000))),
    ],
    ids=["another plugin gives it a card", "it runs", "it has run", "its phase", "it has a grant"],
)
def test_any_other_bound_pod_holds_its_card(host, bound):
    assert list(plan(host, bound, pod("p", gpu=1)).pending) == ["p"]


def marked(built, uid):
    mark = json.dumps({"version": 1, "uid": uid, "reason": "Overfill", "message": "others hold it"})
    return with_meta(built, uid="own", annotations=built["metadata"]["annotations"] | {native.REFUSED: mark})


GRANTED = granted("p", "a-0", 1000)


@pytest.mark.parametrize(
    ("bound", "reason", "words"),
    [
        (pending(pod("p", on="a", gpu=1)), "NoGrant", "is bound to a; the node will not start it: NoGrant: it was"),
        (marked(GRANTED, "own"), "Overfill", "Overfill: others hold it"),
        (
            pending(GRANTED, state={"waiting": {"message": f"{PRE_START}UnhealthyCard: GPU-a-0 is out"}}),
            "UnhealthyCard",
            "UnhealthyCard: GPU-a-0 is out",
        ),
        (
            pending(GRANTED, state={"waiting": {}}, lastState={"terminated": {"message": NO_CDI}}),
            "CdiDisabled",
            "enable_cdi = true",
        ),
    ],
)
def test_why_says_what_a_bound_pod_waits_for(bound, reason, words):
    answer = why(node("a", 16000), bound)
    assert (answer["state"], answer["reason"]) == ("bound", reason)
    assert words in answer["message"]


@pytest.mark.parametrize(
    "bound",
    [
        marked(GRANTED, "that of the pod it was copied from"),
        pending(GRANTED, state={"waiting": {"message": "Back-off pulling image"}}),
        pending(GRANTED, state={"running": {}}, lastState={"terminated": {"message": NO_CDI}}),
    ],
)
def test_why_blames_the_node_for_nothing_else(bound):
    answer = why(node("a", 16000), bound)
    assert (answer["reason"], answer["message"]) == (None, "is bound to a, where it has 1000 MiB of card 0")

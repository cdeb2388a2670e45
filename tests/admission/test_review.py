"""What the webhook makes of a pod."""

import base64
import copy
import json

import pytest

from aliquot.admission.review import Rules, answer
from aliquot.manifests.api.values import Malformed
from tests.support.builders.ceilings import elastic
from tests.support.builders.objects import CEILING, GRANTS, HAMI_ALLOCATED, MARKED, container, owned_by, pod, workload
from tests.support.builders.remote import remote

RULES = Rules(frozenset({"default-scheduler", "aliquot", "kai-scheduler"}), "aliquot:1")
PLAIN = {"schedulerName": "default-scheduler"}
HIDDEN = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
MIG = {"nvidia.com/mig-1g.10gb": 1}


def review(built, rules=RULES):
    request = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": built}
    response = json.loads(answer(json.dumps({"request": request}).encode(), rules))["response"]
    assert response["uid"] == "u"
    return response


def admitted(built, rules=RULES):
    response, changed = review(built, rules), copy.deepcopy(built)
    assert response["allowed"], response
    for step in json.loads(base64.b64decode(response.get("patch", "W10="))):
        _, part, field = step["path"].split("/")
        changed[part][field] = step["value"]
    assert "patch" not in review(changed, rules), "a second call must change nothing"
    return changed


def containers(built, check):
    return {
        each["name"] for each in built["spec"].get("initContainers", []) + built["spec"]["containers"] if check(each)
    }


def has_slot(each):
    resources = each.get("resources", {})
    return [resources.get(side, {}).get("aliquot.io/slot") for side in ("limits", "requests")] == ["1", "1"]


def is_hidden(each):
    return HIDDEN in each.get("env", [])


def test_all_the_pods_of_a_group_get_one_scheduler():
    grouped = {"schedulingGroup": {"podGroupName": "train"}}
    launcher, worker = (admitted(pod("p", spec=PLAIN | grouped, **limits)) for limits in ({"cpu": 1}, {"gpu": 1}))
    assert (launcher["spec"]["schedulerName"], worker["spec"]["schedulerName"]) == ("aliquot", "aliquot")
    assert (containers(launcher, is_hidden), containers(launcher, has_slot)) == ({"main"}, set())
    assert admitted(pod("p", spec={"schedulerName": "volcano"} | grouped))["spec"]["schedulerName"] == "volcano"


FRACTION_IN_INIT = {"gpu-memory": "2000", "gpu-fraction-container-name": "warm"}
CLAIMING = {"name": "main", "image": "app", "resources": {"claims": [{"name": "card"}]}}


@pytest.mark.parametrize(
    ("built", "slots", "hidden"),
    [
        (pod("whole", container("proxy"), container(gpu=1), spec=PLAIN), set(), {"proxy"}),
        (pod("memory", mem=3000, spec=PLAIN), {"main"}, set()),
        (pod("cores", container(cores=30), init=[container("warm", gpu=1)], spec=PLAIN), {"main"}, set()),
        (
            pod("kai", {"name": "main"}, annotations={"gpu-fraction": "0.5"}, spec={"schedulerName": "kai-scheduler"}),
            {"main"},
            set(),
        ),
        (pod("init", init=[container("warm")], annotations=FRACTION_IN_INIT, spec=PLAIN), {"warm"}, {"main"}),
        (pod("mig", container(**MIG), container("off", gpu=0), spec=PLAIN), set(), {"off"}),
        (pod("class", container(**{"deviceclass.resource.kubernetes.io/any": 1}), spec=PLAIN), set(), set()),
        (pod("remote", remote(mib=1000), spec=PLAIN), set(), {"main", "aliquot-remote-shim"}),
        (
            pod("claim", CLAIMING, container("proxy"), spec=PLAIN | {"resourceClaims": [{"name": "card"}]}),
            set(),
            {"proxy"},
        ),
    ],
    ids=lambda value: value["metadata"]["name"] if isinstance(value, dict) else "",
)
def test_each_dialect_is_routed(built, slots, hidden):
    changed = admitted(built)
    assert changed["spec"]["schedulerName"] == "aliquot"
    assert (containers(changed, has_slot), containers(changed, is_hidden)) == (slots, hidden)


@pytest.mark.parametrize(
    "built",
    [
        owned_by(pod("dcgm-exporter", cpu=1, spec=PLAIN), "DaemonSet", "dcgm-exporter"),
        pod("time-sliced", container(**{"nvidia.com/gpu.shared": 1}), spec=PLAIN),
        pod("vgpu", container(**{"volcano.sh/vgpu-number": 1}), spec={"schedulerName": "volcano"}),
        pod("rival-fraction", annotations={"gpu-fraction": "0.5"}, spec={"schedulerName": "runai-scheduler"}),
        pod("cpu-label", cpu=1, labels={"aliquot.io/webhook": "ignore"}, spec=PLAIN),
        pod("rival", mem=1000, spec={"schedulerName": "hami-scheduler"}),
        pod("hami-label", percent=500, labels={"hami.io/webhook": "ignore"}, spec=PLAIN),
        pod("own-label", mem=1000, labels={"aliquot.io/webhook": "ignore"}, spec=PLAIN),
        pod("nameless", container("", gpu=1), spec=PLAIN),
        pod("empty", annotations={"gpu-fraction": "0.5"}, spec={"containers": []}),
    ],
    ids=lambda built: built["metadata"]["name"],
)
def test_others_are_left_alone(built):
    assert review(built) == {"uid": "u", "allowed": True}


@pytest.mark.parametrize(
    "built",
    [
        pod("cpu", init=[container("warm")], cpu=1, spec=PLAIN),
        pod("rival", cpu=1, spec={"schedulerName": "volcano"}),
        pod("nic", container(**{"rdma/hca": 1}), spec=PLAIN),
        pod("privileged", container() | {"securityContext": {"privileged": True}}, spec=PLAIN),
    ],
    ids=lambda built: built["metadata"]["name"],
)
def test_a_pod_that_asks_for_no_gpu_sees_none_unless_that_is_turned_off(built):
    changed = admitted(built)
    assert containers(changed, is_hidden) == containers(built, bool)
    assert changed["spec"]["schedulerName"] == built["spec"]["schedulerName"]
    assert "warnings" not in review(built)
    assert review(built, Rules(RULES.names, "", hide_everywhere=False)) == {"uid": "u", "allowed": True}


@pytest.mark.parametrize("hide_everywhere", [True, False])
def test_a_pod_that_asks_for_zero_always_sees_none(hide_everywhere):
    plain = pod("zero", gpu=0, spec=PLAIN)
    for built in (plain, owned_by(plain, "DaemonSet", "daemon")):
        changed = admitted(built, Rules(RULES.names, "", hide_everywhere))
        assert (containers(changed, is_hidden), changed["spec"]["schedulerName"]) == ({"main"}, "default-scheduler")


@pytest.mark.parametrize("amount", ["nvidia.com/gpumem", "nvidia.com/gpucores", "nvidia.com/priority"])
def test_a_container_that_asks_for_zero_sees_none_though_it_still_names_an_amount(amount):
    off = container("off", gpu=0, **{amount: 1})
    for built in (pod("alone", off, spec=PLAIN), pod("beside", off, container(gpu=1), spec=PLAIN)):
        assert containers(admitted(built), is_hidden) == {"off"}


def test_a_pods_own_setting_to_see_every_card_is_replaced_with_a_warning():
    built = pod("cpu", container() | {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}, spec=PLAIN)
    assert admitted(built)["spec"] == PLAIN | {"containers": [container() | {"env": [HIDDEN]}]}
    assert review(built)["warnings"] == ["container main asks for no GPU, so its NVIDIA_VISIBLE_DEVICES is set to void"]


def test_a_copied_pod_loses_its_allocation_and_nothing_else():
    records = {GRANTS: "{broken", HAMI_ALLOCATED: "GPU-1,NVIDIA,1,0:;", "aliquot.io/nomination": "{}"} | MARKED
    labels = {"runai-gpu-group": "g", "runai-gpu-group/a": "a", "app": "chat"}
    meta = admitted(pod("p", gpu=1, annotations=records | {"a/b~c": "kept"}, labels=labels))["metadata"]
    assert (meta["annotations"], meta["labels"]) == ({"a/b~c": "kept"}, {"app": "chat"})


@pytest.mark.parametrize(
    ("built", "cause"),
    [
        (pod("p", percent=101), "container main: nvidia.com/gpumem-percentage must be from 0 to 100"),
        (pod("p", annotations={"gpu-fraction": "1.5"}), "gpu-fraction must be a number above 0 and below 1"),
        (pod("p", gpu=1, annotations={"gpu-memory": "100"}), "cannot be used together"),
        (pod("p", annotations={"gpu-fraction-num-devices": "2"}), "needs gpu-fraction or gpu-memory"),
        (pod("p", gpu=1, annotations={"hami.io/node-scheduler-policy": "binpak"}), "one of binpack, spread"),
        (pod("p", remote(mib=1) | {"env": [{"name": "LD_PRELOAD", "valueFrom": {"x": 1}}]}), "through valueFrom"),
    ],
)
def test_a_malformed_request_is_rejected_with_its_cause(built, cause):
    response = review(built)
    assert not response["allowed"]
    assert cause in response["status"]["message"]


PRIVILEGED = {"securityContext": {"privileged": True}}
PRELOADING = {"volumeMounts": [{"name": "list", "mountPath": "/etc//ld.so.preload", "subPath": "list"}]}


@pytest.mark.parametrize(
    ("built", "words"),
    [
        (pod("p", container(gpu=1) | PRIVILEGED), "CUDA_VISIBLE_DEVICES defaults to its grant"),
        (pod("p", container(gpu=1), container("proxy") | PRIVILEGED), "container proxy is privileged"),
        (pod("p", init=[container("warm", gpu=1)]), "init container warm asks for a GPU"),
        (pod("p", init=[container("warm")], annotations=FRACTION_IN_INIT), "init container warm asks for a GPU"),
        (pod("p", container(mem=100) | PRELOADING), "container main mounts a volume at /etc/ld.so.preload"),
    ],
)
def test_what_may_go_wrong_on_the_node_is_warned_of(built, words):
    (warning,) = review(built)["warnings"]
    assert words in warning


def test_a_gpu_sidecar_and_a_preload_list_beside_the_gpu_container_draw_no_warning():
    assert "warnings" not in review(pod("p", container() | PRELOADING, init=[container("side", sidecar=True, gpu=1)]))


@pytest.mark.parametrize("body", [b"", b"{}", b"[" * 100_000, b'{"request": {"uid": 1}}'], ids=len)
def test_what_is_no_review_is_an_error(body):
    with pytest.raises(Malformed, match="not an AdmissionReview"):
        answer(body, RULES)


def test_a_toleration_may_compare_numbers():
    spec = PLAIN | {"tolerations": [{"key": "sla", "operator": "Gt", "value": "900"}]}
    assert admitted(pod("p", gpu=1, spec=spec))["spec"]["schedulerName"] == "aliquot"


def test_a_ceiling_is_checked_and_one_that_can_have_no_effect_draws_a_warning():
    assert "warnings" not in review(elastic(pod("p", spec=PLAIN, mem=4000), "9Gi"))
    assert admitted(elastic(pod("p", spec=PLAIN, mem=4000)))["metadata"]["annotations"] == {CEILING: "card"}
    for text, cause in (("lots", "an amount of memory"), ("2000", "above the 4000 MiB")):
        response = review(elastic(pod("p", spec=PLAIN, mem=4000), text))
        assert not response["allowed"] and cause in response["status"]["message"]
    for limits, cause in (({"gpu": 1}, "all of its card"), (MIG, "MIG instance"), ({"cpu": 1}, "no container asks")):
        (warning,) = review(elastic(pod("p", spec=PLAIN, **limits)))["warnings"]
        assert warning.startswith(f"the annotation {CEILING} is not applied") and cause in warning
    assert "warnings" not in review(elastic(pod("p", spec={"schedulerName": "volcano"}, gpu=1)))


@pytest.mark.parametrize(("ceiling", "cause"), [("card", "all of its card"), ("lots", "an amount of memory")])
def test_whoever_applies_a_workload_is_told_of_its_ceiling(ceiling, cause):
    built = workload("Deployment", "d", elastic(pod("", spec=PLAIN, gpu=1), ceiling))
    request = {"uid": "u", "kind": {"group": "apps", "kind": "Deployment"}, "object": built}
    (warning,) = json.loads(answer(json.dumps({"request": request}).encode(), RULES))["response"]["warnings"]
    assert cause in warning


def test_another_vendors_pod_is_routed_with_no_slot_and_sees_none_of_nvidias_cards():
    built = pod("p", spec=PLAIN, **{"amd.com/gpu": 1})
    spec = admitted(built)["spec"]
    assert spec["schedulerName"] == "aliquot"
    assert spec["containers"] == [built["spec"]["containers"][0] | {"env": [HIDDEN]}]
    assert "warnings" not in review(built)
    assert admitted(built, Rules(RULES.names, "", accelerators=()))["spec"]["schedulerName"] == "default-scheduler"


def test_the_author_of_a_vendors_slice_is_told_that_it_will_wait():
    (warning,) = review(pod("p", spec=PLAIN, **{"aws.amazon.com/neuroncore": 1}))["warnings"]
    assert warning.startswith("the pod will wait: it asks for part of another vendor's card")

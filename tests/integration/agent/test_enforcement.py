"""Each container is held to its grant or does not start, and the agent reports every limit that is not in force."""

from aliquot.manifests.dialects.native import CDI_DISABLED_PATH
from tests.support.builders.objects import container, pod
from tests.support.cluster import eventually
from tests.support.rig import MIB, NODE, REFUSALS, USED, working

NOT_ENFORCED = "aliquot_gpu_limit_not_enforced"
UNTRACKED = "aliquot_container_gpu_memory_untracked_bytes"
DRIVER_REFUSALS = "aliquot_container_gpu_memory_driver_refusals_total"


def problems(rig):
    return {each["pod"].removeprefix("default/"): each["reason"] for each in rig.published().get("problems", ())}


def reported(rig, name, reason):
    """Wait for a violation to be on the node, in the series and in the pod's one event. Returns the event's text."""
    eventually(lambda: problems(rig).get(name) == reason)
    assert rig.scrape().one(NOT_ENFORCED, pod=name, reason=reason) == 1
    ((event, message),) = eventually(lambda: rig.cluster.events(name))
    assert event == "GpuLimitNotEnforced"
    return message.removeprefix(f"{reason}: ")


def test_with_cdi_off_no_gpu_container_starts_and_its_event_says_why(rig):
    rig.host.runtime.has_cdi = False
    rig.cluster.create(rig.granting(pod("chat", working(takes=100, gpu=1)), main=[(0, 1000, 0)]), pod("web", on=NODE))
    ((reason, message),) = eventually(lambda: rig.cluster.events("chat"))
    assert (reason, message.partition(":")[0], "enable_cdi = true" in message) == ("GpuRefused", "CdiDisabled", True)
    assert CDI_DISABLED_PATH in rig.status("chat")["state"]["terminated"]["message"]
    eventually(lambda: problems(rig) == {"chat": "CdiDisabled"} and rig.is_undisturbed("web"))
    assert rig.driver.peak_bytes(rig.uuids[0]) == 0

    rig.host.runtime.has_cdi = True
    rig.wait_for_use(chat=100)
    eventually(lambda: not problems(rig))


def test_a_gpu_container_starts_under_cri_o_which_applies_cdi_before_a_plugins_mounts(make_rig):
    rig = make_rig(cards=1)
    rig.host.runtime.applies_cdi_first = True
    status = {"status": {"nodeInfo": {"containerRuntimeVersion": "cri-o://1.31.0"}}}
    rig.cluster.request("PATCH", f"/api/v1/nodes/{NODE}/status", status)
    rig.start_agent()
    rig.start_kubelet()
    rig.cluster.create(rig.granting(pod("chat", working(takes=100, gpu=1)), main=[(0, 1000, 0)]))
    assert list(eventually(lambda: rig.status("chat")["state"].keys() - {"waiting"})) == ["running"]
    rig.wait_for_use(chat=100)


def test_loaded_code_counts_against_its_own_container_and_never_a_neighbour(make_rig):
    """The grants fill the card, so the last to start would lack what the others took unseen."""
    rig = make_rig(cards=1, memory_mib=3000)
    rig.start_agent()
    rig.start_kubelet()

    def start(name, **work):
        rig.cluster.create(rig.granting(pod(name, working(gpu=1, **work)), main=[(0, 1000, 0)]))

    start("modest", takes=600, code=400)
    start("greedy", takes=1000, code=400)
    rig.scrape_until(lambda page: page.by("pod", REFUSALS) == {"modest": 0, "greedy": 1})
    start("last", takes=1000)
    page = rig.wait_for_use(modest=1000, greedy=402, last=1000)
    assert page.by("pod", UNTRACKED) == {"modest": 400 * MIB, "greedy": 400 * MIB, "last": 0}
    assert f"used={402 * MIB} limit={1000 * MIB}" in rig.log("greedy")
    assert (set(page.by("pod", DRIVER_REFUSALS).values()), problems(rig)) == ({0}, {})


def test_a_process_without_the_shim_is_reported(make_rig):
    rig = make_rig(cards=1, memory_mib=3000)
    rig.start_agent()
    rig.start_kubelet()
    rig.cluster.create(rig.granting(pod("static", gpu=1), main=[(0, 1000, 0)]))
    rig.wait_for_use(static=0)
    with rig.unshimmed(0, 2500, cgroup=rig.cgroup("static")):
        message = reported(rig, "static", "NoShim")
        assert message.startswith("container main runs python") and f"{rig.uuids[0]} without the shim" in message
        eventually(lambda: rig.cards()[0]["memory_mib"] <= 1500)  # what it took beyond its grant is not granted again
    eventually(lambda: not problems(rig) and rig.cards()[0]["memory_mib"] == 3000)
    assert rig.scrape().find(NOT_ENFORCED) == []


def test_the_drivers_out_of_memory_inside_a_grant_is_logged_and_counted(rig):
    rig.cluster.create(rig.granting(pod("first", working(takes=100, gpu=1)), main=[(0, 100, 0)]))
    rig.wait_for_use(first=100)
    rig.driver.fail(rig.uuids[0], "cuMemAlloc_v2", 2)
    rig.cluster.create(rig.granting(pod("denied", working(takes=500, gpu=1)), main=[(0, 1000, 0)]))
    page = rig.scrape_until(lambda page: page.by("pod", DRIVER_REFUSALS) == {"first": 0, "denied": 1})
    assert page.one(REFUSALS, pod="denied") == 0
    assert "GPU memory within the limit, denied by the driver" in rig.log("denied")


def test_a_pod_on_a_card_that_it_was_not_granted_is_reported(rig):
    elsewhere = rig.granting(pod("elsewhere", container(gpu=1), container("side")), main=[(0, 1000, 0)])
    rig.cluster.create(pod("cpu", on=NODE), elsewhere)
    eventually(lambda: rig.is_undisturbed("cpu") and rig.is_undisturbed("elsewhere"))
    with rig.unshimmed(0, 1280, cgroup=rig.cgroup("cpu")), rig.unshimmed(1, 640, cgroup=rig.cgroup("elsewhere")):
        for name, uuid in zip(("cpu", "elsewhere"), rig.uuids, strict=True):
            assert reported(rig, name, "NoGrant") == f"container main uses {uuid}, on which it has no grant"
        eventually(lambda: [card["memory_mib"] for card in rig.cards()] == [16000 - 1280, 16000 - 640])
    eventually(lambda: not problems(rig))


def test_a_container_that_holds_more_than_its_grant_is_reported(rig):
    """It took that while its namespace was report-only."""

    def label(value):
        patch = {"metadata": {"labels": {"aliquot.io/enforcement": value}}}
        rig.cluster.request("PATCH", "/api/v1/namespaces/default", patch)

    rig.cluster.create(rig.granting(pod("first", working(takes=100, gpu=1)), main=[(1, 100, 0)]))
    rig.wait_for_use(first=100)
    enforcing = (policy := rig.files("first") / "policy").read_bytes()[16:20]
    label("report-only")
    try:
        eventually(lambda: policy.read_bytes()[16:20] != enforcing)
        rig.cluster.create(rig.granting(pod("over", working(takes=2280, gpu=1)), main=[(0, 1000, 0)]))
        eventually(lambda: rig.cards()[0]["memory_mib"] == 16000 - 1280)
        assert not problems(rig)
    finally:
        label(None)
    assert reported(rig, "over", "OverGrant") == f"container main holds more of {rig.uuids[0]} than it was granted"


def test_a_whole_card_has_no_limit_though_the_host_holds_some_of_it(make_rig, start_scheduler):
    rig = make_rig(cards=1)
    start_scheduler(rig.cluster, role=None)
    rig.start_agent()
    rig.start_kubelet()
    with rig.unshimmed(0, 640):
        eventually(lambda: rig.cards()[0]["memory_mib"] == 15360)
        rig.cluster.create(pod("train", working(takes=1000, gpu=1)))
        rig.wait_for_use(train=1000)
    eventually(lambda: rig.cards()[0]["memory_mib"] == 16000)
    rig.kill_agent()
    rig.start_agent()
    assert rig.limits_in(rig.files("train") / "policy") == {rig.uuids[0]: None}


def test_a_privileged_container_uses_the_card_that_it_was_granted(rig):
    main = working(takes=500, gpu=1) | {"securityContext": {"privileged": True}}
    rig.cluster.create(rig.granting(pod("root", main), main=[(1, 1000, 0)]))
    assert rig.wait_for_use(root=500).by("uuid", USED) == {rig.uuids[1]: 500 * MIB}
    (spec,) = rig.host.runtime.cdi_folder.glob("aliquot_*")
    assert '"ALIQUOT_CUDA_VISIBLE_DEVICES=1"' in spec.read_text()  # vLLM fails on a UUID
    assert rig.driver.peak_bytes(rig.uuids[0]) == 0

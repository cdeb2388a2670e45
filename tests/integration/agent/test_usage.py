"""From `kubectl create` to a scrape: the real scheduler and agent, and real processes under the shim."""

import os
import random
import signal
import time

import pytest

from aliquot.agent.containers.policy_file import read_pace
from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import A100, container, pod
from tests.support.builders.teams import queue
from tests.support.cluster import eventually
from tests.support.rig import BUSY, LIMIT, MIB, NODE, REFUSALS, USED, working

OLD_USED = "vGPU_device_memory_usage_in_bytes"
OLD_BUSY = "Device_utilization_desc_of_container"


@pytest.fixture
def scheduled(make_rig, start_scheduler):
    """Eight cards of 16000 MiB. The kubelet is not started."""
    rig = make_rig(cards=8)
    scheduler = start_scheduler(rig.cluster, role=None)
    rig.start_agent()
    scheduler.wait_until("leading")
    return rig


def near(values, wanted, points=5):
    return values.keys() == wanted.keys() and all(abs(values[key] - wanted[key]) <= points for key in wanted)


def test_usage_is_shown_under_the_container_that_has_the_gpu(scheduled):
    def llama(mib, busy, name="llamacpp", **rest):
        return working(name, takes=mib, busy=busy, gpu=1, mem=9000, **rest)

    proxy, mesh = working("linkerd-proxy", takes=100), container("mesh-agent")
    scheduled.start_kubelet()
    scheduled.kubectl_create(
        pod("middle", proxy, llama(1000, 20), mesh),
        pod("first", llama(2000, 35), proxy, mesh),
        pod("last", proxy, mesh, llama(3000, 50)),
        pod("sidecar", proxy, mesh, init=[container("setup"), llama(4000, 65, sidecar=True)]),
        pod("init", proxy, mesh, init=[container("setup"), llama(5000, 80, seconds=600)]),
        pod("two", llama(6000, 30), proxy, llama(7000, 60, "whisper")),
    )
    expected = {
        ("middle", "llamacpp"): (1000, 20),
        ("first", "llamacpp"): (2000, 35),
        ("last", "llamacpp"): (3000, 50),
        ("sidecar", "llamacpp"): (4000, 65),
        ("init", "llamacpp"): (5000, 80),
        ("two", "llamacpp"): (6000, 30),
        ("two", "whisper"): (7000, 60),
    }

    def by_container(page, name):
        return {(s.labels["podname"], s.labels["ctrname"]): s.value for s in page.find(name)}

    busy = {key: percent for key, (_, percent) in expected.items()}
    page = scheduled.scrape_until(lambda page: near(by_container(page, OLD_BUSY), busy))
    assert by_container(page, OLD_USED) == {key: mib * MIB for key, (mib, _) in expected.items()}
    assert "linkerd-proxy" not in page.text
    assert "mesh-agent" not in page.text

    uuid = scheduled.cluster.grants("middle")["llamacpp"][0]["uuid"]
    ours = {"namespace": "default", "pod": "middle", "container": "llamacpp", "uuid": uuid}
    current = {"namespace": "default", "pod": "middle", "container": "llamacpp", "vdevice_index": "0"}
    current |= {"device_uuid": uuid, "zone": "vGPU"}
    old = {"podnamespace": "default", "podname": "middle", "ctrname": "llamacpp", "vdeviceid": "0"}
    old |= {"deviceuuid": uuid, "zone": "vGPU"}
    parts = {"context": str(2 * MIB), "module": "0", "data": str(998 * MIB), "offset": "0"}
    index = str(scheduled.uuids.index(uuid))
    card = {"device_index": index, "device_uuid": uuid, "device_type": f"NVIDIA-{A100}", "zone": "vGPU"}
    old_card = {"nodeid": NODE, "deviceidx": index, "deviceuuid": uuid, "devicetype": f"NVIDIA-{A100}", "zone": "vGPU"}
    about = {s.name: s for s in page.samples if uuid in s.labels.values()}
    for name, labels, value in [
        (USED, ours, 1000 * MIB),
        (LIMIT, ours, 9000 * MIB),
        (BUSY, ours, pytest.approx(0.2, abs=0.06)),
        (REFUSALS, ours, 0),
        ("hami_vgpu_memory_used_bytes", current, 1000 * MIB),
        ("hami_vgpu_memory_limit_bytes", current, 9000 * MIB),
        ("vGPU_device_memory_limit_in_bytes", old, 9000 * MIB),
        ("hami_container_device_memory_bytes", current, 1000 * MIB),
        ("Device_memory_desc_of_container", old | parts, 1000 * MIB),
        ("hami_vgpu_memory_context_bytes", current, 2 * MIB),
        ("hami_vgpu_memory_module_bytes", current, 0),
        ("hami_vgpu_memory_buffer_bytes", current, 998 * MIB),
        ("hami_container_device_utilization_ratio", current, pytest.approx(20, abs=5)),
        ("hami_container_last_kernel_elapsed_seconds", current, pytest.approx(0, abs=5)),
        ("Device_last_kernel_of_container", old, pytest.approx(0, abs=5)),
        ("hami_host_gpu_memory_used_bytes", card | {"node": NODE}, 1000 * MIB),
        ("HostGPUMemoryUsage", old_card, 1000 * MIB),
        ("hami_host_gpu_utilization_ratio", card | {"node": NODE}, pytest.approx(20, abs=19)),
        ("HostCoreUtilization", old_card, pytest.approx(20, abs=19)),
    ]:
        assert (name, about[name].labels, about[name].value) == (name, labels, value)
    assert about["hami_host_gpu_memory_controller_utilization_ratio"].labels == card


def test_forked_workers_are_counted_on_every_card_and_fall_to_zero(scheduled):
    scheduled.start_kubelet()
    scheduled.kubectl_create(pod("train", working(takes=500, busy=97, workers=8, gpu=8)))
    page = scheduled.scrape_until(
        lambda page: near(page.by("deviceuuid", OLD_BUSY), dict.fromkeys(scheduled.uuids, 97))
    )
    assert page.by("uuid", USED) == dict.fromkeys(scheduled.uuids, 500 * MIB)

    workers = [pid for pid in scheduled.pids("train") if os.getpgid(pid) != pid]
    assert len(workers) == 8
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    nothing = dict.fromkeys(scheduled.uuids, 0)
    scheduled.scrape_until(lambda page: page.by("deviceuuid", OLD_BUSY) == page.by("uuid", USED) == nothing)
    assert scheduled.is_undisturbed("train")


def test_workers_that_share_a_card_take_its_total_to_the_byte(scheduled):
    scheduled.start_kubelet()
    scheduled.kubectl_create(pod("train", working(takes=1000, workers=3, gpu=1, mem=1000)))
    scheduled.scrape_until(lambda page: page.by("pod", USED) == {"train": 1000 * MIB})
    assert scheduled.is_undisturbed("train")


def test_a_container_past_its_grant_is_refused_and_its_neighbour_carries_on(scheduled):
    one_card = {"nvidia.com/use-gpuuuid": scheduled.uuids[3]}
    scheduled.start_kubelet()
    scheduled.kubectl_create(pod("neighbour", working(takes=4000, busy=40, gpu=1, mem=4000), annotations=one_card))
    scheduled.wait_for_use(neighbour=4000)
    fraction = one_card | {"gpu-fraction": "0.25"}
    scheduled.kubectl_create(pod("greedy", working(takes=4001, slot=1), annotations=fraction))
    page = scheduled.scrape_until(lambda page: page.by("pod", REFUSALS) == {"neighbour": 0, "greedy": 1})
    assert page.by("pod", LIMIT) == {"neighbour": 4000 * MIB, "greedy": 4000 * MIB}
    eventually(lambda: "CUDA_ERROR_OUT_OF_MEMORY" in scheduled.log("greedy"))
    assert scheduled.driver.used_bytes(scheduled.uuids[3]) == 4002 * MIB  # the second has only its context

    before = scheduled.driver.busy_seconds(scheduled.uuids[3])
    eventually(lambda: scheduled.driver.busy_seconds(scheduled.uuids[3]) > before + 0.2)
    for name in ("neighbour", "greedy"):
        assert scheduled.is_undisturbed(name)


def capped(name, cores, card, policy=None):
    """A pod that would keep its card busy all the time."""
    main = working(takes=100, busy=100, gpu=1, mem=1600, cores=cores)
    main["env"] += [{"name": "GPU_CORE_UTILIZATION_POLICY", "value": policy}] if policy else []
    return pod(name, main, annotations={"nvidia.com/use-gpuuuid": card}, labels={"aliquot.io/queue": "ml"})


def test_compute_limits_settle_and_card_seconds_are_charged(scheduled):
    """Without limits the pair would get 50 each, and each that is alone 100."""
    cluster, (shared, first, second) = scheduled.cluster, scheduled.uuids[:3]
    cluster.define(queue_definition())
    scheduled.start_kubelet()
    scheduled.kubectl_create(
        queue("ml", 8),
        capped("small", 30, shared),
        capped("large", 70, shared),
        capped("forced", 40, first, "force"),
        capped("alone", 20, second),
    )
    wanted = {"small": 30, "large": 70, "forced": 40, "alone": 100}
    cards = {"small": shared, "large": shared, "forced": first, "alone": second}
    scheduled.scrape_until(lambda page: near(page.by("podname", OLD_BUSY), wanted))
    pids = {name: scheduled.pids(name)[0] for name in wanted}
    account = {"namespace": "default", "queue": "ml", "model": A100}

    def totals():
        page = scheduled.scrape()
        by_driver = {name: scheduled.driver.busy_seconds(cards[name], pid) for name, pid in pids.items()}
        charged = {kind: page.one(f"aliquot_gpu_{kind}_seconds_total", **account) for kind in ("granted", "used")}
        return by_driver | charged | {"time": time.monotonic()}

    def settled():
        """By the driver's own clock, over eight seconds: one turn of the variation in a new pair's paces."""
        before, _, after = totals(), time.sleep(8), totals()
        rates = {key: 100 * (after[key] - before[key]) / (after["time"] - before["time"]) for key in after}
        print(rates)
        granted, used, _ = map(rates.pop, ("granted", "used", "time"))
        return near(rates, wanted) and abs(granted - 160) < 5 and abs(used - sum(rates.values())) < 15

    eventually(settled)
    assert scheduled.scrape().by("pod", "aliquot_container_gpu_compute_limit_enforced") == dict.fromkeys(wanted, 1)

    def paced():
        return {name for name in wanted if read_pace(scheduled.files(name) / "policy", 0)}

    assert paced() == {"small", "large", "forced"}
    scheduled.agent.process.terminate()
    assert (scheduled.agent.process.wait(60), paced()) == (0, {"forced"})


def test_a_compute_limit_that_nvml_gives_no_figures_for_draws_an_event(rig):
    rig.driver.fail(rig.uuids[0], "nvmlDeviceGetProcessUtilization", 3)
    rig.cluster.create(
        rig.granting(pod("limited", working(takes=100, gpu=1)), main=[(0, 1000, 30)]),
        rig.granting(pod("unlimited", working(takes=100, gpu=1)), main=[(0, 1000, 0)]),
        rig.granting(pod("elsewhere", working(takes=100, gpu=1)), main=[(1, 1000, 30)]),
    )
    not_enforced = "aliquot_gpu_limit_not_enforced"
    page = rig.scrape_until(lambda page: page.by("pod", not_enforced, reason="NoComputeLimit") == {"limited": 1})
    assert page.by("pod", "aliquot_container_gpu_compute_limit_enforced") == {"limited": 0, "elsewhere": 1}
    eventually(lambda: "GpuLimitNotEnforced" in dict(rig.cluster.events("limited")))
    rig.driver.fail(rig.uuids[0], "nvmlDeviceGetProcessUtilization", 0)
    rig.scrape_until(lambda page: not page.find(not_enforced))


def test_ten_pods_admitted_in_shuffled_order_each_get_their_own_card_and_limit(make_rig, start_scheduler):
    rig = make_rig(cards=10)
    start_scheduler(rig.cluster, role=None)
    rig.start_agent()
    sizes = {f"pod-{number}": 9000 + 100 * number for number in range(10)}
    # Each takes its whole grant, which it could not under a smaller pod's limit.
    rig.kubectl_create(*(pod(name, working(takes=mib, gpu=1, mem=mib)) for name, mib in sizes.items()))
    cards = {name: rig.cluster.grants(name)["main"][0]["uuid"] for name in sizes}
    rig.start_kubelet(arrange=random.Random(5).shuffle)
    page = rig.wait_for_use(**sizes)

    names = {built["metadata"]["uid"]: name for name, built in rig.cluster.pods().items()}
    assert [names[uid] for uid, _, _ in rig.devices.given] not in (list(sizes), list(sizes)[::-1])
    assert sorted(cards.values()) == sorted(rig.uuids)
    for name, mib in sizes.items():
        assert page.by("uuid", LIMIT, pod=name) == {cards[name]: mib * MIB}
        assert rig.driver.used_bytes(cards[name]) == mib * MIB
        assert rig.limits_in(rig.files(name) / "policy") == {cards[name]: mib}


def test_a_pod_whose_grant_would_overfill_a_card_is_evicted(rig, start_scheduler):
    start_scheduler(rig.cluster, role=None)
    rig.cluster.create(rig.granting(pod("first", working(takes=100, gpu=1)), main=[(0, 9000, 0)]))
    rig.wait_for_use(first=100)
    rig.cluster.create(rig.granting(pod("second", working(takes=100, gpu=1)), main=[(0, 9000, 0)]))
    eventually(lambda: list(rig.cluster.pods()) == ["first"])
    eventually(lambda: {reason for reason, _ in rig.cluster.events("second")} == {"GpuRefused", "AgentRefused"})
    assert rig.driver.peak_bytes(rig.uuids[0]) == 100 * MIB


def test_report_only_is_for_the_namespace_to_choose(rig):
    def greedy(name, **rest):
        return rig.granting(pod(name, working(takes=3000, gpu=1), **rest), main=[(0, 1000, 0)])

    def label(value):
        rig.cluster.request("PATCH", "/api/v1/namespaces/default", {"metadata": {"labels": {key: value}}})

    def limits():
        """The policy's header and its card's limit. The measurement that follows them changes by itself."""
        return (rig.files("wishful") / "policy").read_bytes()[:48]

    key, overruns = "aliquot.io/enforcement", "aliquot_container_gpu_memory_overruns_total"
    rig.cluster.create(greedy("wishful", labels={key: "report-only"}, annotations={key: "report-only"}))
    rig.scrape_until(lambda page: page.by("pod", REFUSALS) == {"wishful": 1})
    enforcing = limits()
    label("report-only")
    try:
        eventually(lambda: limits() != enforcing)  # running containers follow
        rig.cluster.create(greedy("allowed"))
        page = rig.wait_for_use(wishful=2, allowed=3000)
        assert (page.by("pod", overruns), page.one(REFUSALS, pod="allowed")) == ({"wishful": 0, "allowed": 1}, 0)
    finally:
        label(None)
    eventually(lambda: limits() == enforcing)

"""Each rule of evidence, beside its near misses."""

import pytest

from aliquot.model.errors import InputError
from tests.support.builders import incidents as i
from tests.support.builders.incidents import (
    CARD,
    CUDA_OOM,
    END,
    GIB,
    KILLED,
    OOM_KILLED,
    SIZE,
    card,
    diagnose,
    event,
    evidence,
    kernel,
    log,
    pod,
)
from tests.support.builders.oom_scenarios import AKS, BUS_ERROR, DRIVER_REFUSED, LOW_MEMORY, PROBE

YES, NO, OPEN = "supported", "refuted", "unconfirmed"
FULL, ROOMY = card(i.filling()), card(4000)
DENIED = "within the limit, denied by the driver"
QUIET = [(-60, "eth0: link up"), (END + 60, "eth0: link up")]
SHM_MOUNT = [{"name": "shm", "mountPath": "/dev/shm"}]
EXPORTED = {f"exported_{label}": value for label, value in i.OURS.items()} | {"pod": "dcgm-exporter-x7"}


def evicted(message, **options):
    return pod(KILLED, restarted=False, status={"reason": "Evicted", "message": message}, **options)


def shm_volume(medium="Memory"):
    return {"volumes": [{"name": "shm", "emptyDir": {"medium": medium, "sizeLimit": "16Gi"}}]}


def deleted(end, deadline):
    return pod(end, restarted=False, meta={"deletionTimestamp": i.at(deadline), "deletionGracePeriodSeconds": 30})


def refusals(rise):
    return i.series("aliquot_container_gpu_memory_refusals_total", lambda s: 4 + (s > rise), uuid=CARD, **i.OURS)


def xids(value, seconds=range(5, END + 90, 15)):
    return i.series("DCGM_FI_DEV_XID_ERRORS", value, seconds, UUID=CARD)


def available(gib, instance="gpu-1:9100"):
    return i.series("node_memory_MemAvailable_bytes", gib * GIB, instance=instance)


def kai():
    limits = {"limits": {"memory": "8Gi"}}
    return pod(meta={"annotations": {"gpu-memory": "8192", "gpu-fraction-container-name": "main"}}, resources=limits)


VOLUME_FULL = 'Usage of EmptyDir volume "shm" exceeds the limit "16Gi". '
PER_POD = {"UUID": CARD, "namespace": "lab", "pod": "hog", "container": "main"}
MIG = pod(card=None, resources={"limits": {"nvidia.com/mig-1g.10gb": "1", "memory": "8Gi"}})

# fmt: off
RULES = {
    "OOMKilled with no limit is the node's": (evidence(pod(OOM_KILLED, limit=None)), {"LIMIT": NO, "NODE": YES}),
    "a limit of the whole pod is a limit": (
        evidence(pod(OOM_KILLED, limit=None, spec={"resources": {"limits": {"memory": "9Gi"}}})),
        {"LIMIT": YES, "NODE": OPEN}),
    "OOMKilled says nothing of the card": (evidence(pod(OOM_KILLED), log(), ROOMY), {"CARD": OPEN}),
    "a full working set with exit 137 proves nothing": (
        evidence(pod(KILLED), metrics=i.series("container_memory_working_set_bytes", 8 * GIB, **i.OURS)),
        {"LIMIT": OPEN, "KILL": OPEN}),
    "a kill above the pod": (
        evidence(pod(OOM_KILLED), kernel=kernel((END, i.kill("kubepods")))), {"LIMIT": NO, "NODE": YES}),
    "a kill of an earlier run": (
        evidence(pod(KILLED), kernel=kernel((END, i.kill(run="e" * 64)))), {"LIMIT": OPEN, "NODE": OPEN}),
    "a kill that names no cgroup": (
        evidence(pod(KILLED), kernel=kernel(*QUIET, (END, "Out of memory: Killed process 42 (python)"))),
        {"LIMIT": OPEN, "NODE": OPEN}),
    "dmesg has no dates, but has the container's ID": (
        evidence(pod(KILLED), kernel=f"[ 8123.456789] {i.kill()}\n"), {"LIMIT": YES, "NODE": NO}),
    "dmesg -T": (evidence(pod(), metrics=ROOMY, kernel=f"[Mon Mar  2 10:09:50 2026] {i.xid(79)}\n"), {"XID": YES}),
    "syslog": (evidence(pod(), metrics=ROOMY, kernel=f"Mar  2 10:09:50 gpu-1 kernel: {i.xid(79)}\n"), {"XID": YES}),
    "a quiet kernel log that spans the run": (evidence(pod(KILLED), kernel=kernel(*QUIET)), {"LIMIT": NO, "XID": NO}),
    "one that ends early": (
        evidence(pod(KILLED), kernel=kernel(QUIET[0], (300, "eth0: link up"))), {"LIMIT": OPEN, "XID": OPEN}),
    "another node's": (evidence(pod(KILLED), kernel=kernel(*QUIET, host="gpu-2")), {"LIMIT": OPEN, "XID": OPEN}),
    "it does not undo OOMKilled": (evidence(pod(OOM_KILLED), kernel=kernel(*QUIET)), {"LIMIT": YES}),
    "the node had room": (evidence(pod(KILLED), metrics=available(300), objects=[i.node()]), {"NODE": NO}),
    "the node was short, but nothing ties it": (
        evidence(pod(KILLED), metrics=available(1),
                 objects=[i.node(), event("SystemOOM", "", END, kind="Node", name="gpu-1")]),
        {"NODE": OPEN}),
    "another node had room": (
        evidence(pod(KILLED), metrics=available(300, "gpu-10:9100"), objects=[i.node()]), {"NODE": OPEN}),
    "evicted for disk": (
        evidence(evicted("The node was low on resource: ephemeral-storage.")), {"NODE": OPEN, "KILL": YES}),
    "evicted, with no container's status": (
        evidence(pod(status={"reason": "Evicted", "message": "[DiskPressure]", "containerStatuses": []})),
        {"KILL": YES}),
    "evicted for a volume in memory": (
        evidence(evicted(VOLUME_FULL, spec=shm_volume())), {"SHM": YES, "NODE": OPEN, "KILL": NO}),
    "evicted for a volume on disk": (evidence(evicted(VOLUME_FULL, spec=shm_volume(""))), {"SHM": OPEN, "KILL": YES}),
    "the kubelet's condition, for memory": (
        evidence(pod(KILLED, status=i.disrupted("TerminationByKubelet", message=LOW_MEMORY))),
        {"NODE": YES, "KILL": NO}),
    "a disruption with no termination": (
        evidence(pod(i.RUNNING, restarted=False, status=i.disrupted("PreemptionByScheduler"))), {"KILL": OPEN}),
    "a disruption after the crash": (
        evidence(pod(status=i.disrupted("PreemptionByScheduler", END + 300))), {"KILL": NO}),
    "a readiness probe": (
        evidence(pod(KILLED), objects=[event("Unhealthy", "Readiness probe failed", END - 30)]), {"KILL": OPEN}),
    "another container's probe": (
        evidence(pod(KILLED), objects=[event("Killing", PROBE, END - 30, "proxy")]), {"KILL": OPEN}),
    "a probe, and then OOMKilled": (
        evidence(pod(OOM_KILLED), objects=[event("Killing", PROBE, END - 9)]), {"KILL": NO, "LIMIT": YES}),
    "an error after a request to stop": (
        evidence(pod(), objects=[event("Killing", "Stopping container main", END - 9)]), {"KILL": OPEN}),
    "a grace period that ends with the run": (evidence(deleted(KILLED, END)), {"KILL": YES}),
    "one that had not ended": (evidence(deleted(KILLED, END + 20)), {"KILL": OPEN}),
    "a deletion after the end": (evidence(deleted(KILLED, END + 900)), {"KILL": OPEN}),
    "a bus error with the default /dev/shm": (evidence(pod(), log(BUS_ERROR)), {"SHM": YES}),
    "a bus error with a large one": (
        evidence(pod(spec=shm_volume(), volumeMounts=SHM_MOUNT), log(BUS_ERROR)), {"SHM": OPEN}),
    "pinned memory": (
        evidence(pod(), log("RuntimeError: Caught RuntimeError in pin memory thread for device 0.", CUDA_OOM)),
        {"SHM": YES}),

    "samples that stop too early": (evidence(pod(), log(CUDA_OOM), card(SIZE - 9, range(5, 400, 15))), {"CARD": OPEN}),
    "full early in the run": (
        evidence(pod(), log(CUDA_OOM), card(lambda s: SIZE - 9 if s < 200 else 4000)), {"CARD": OPEN}),
    "full just before the run": (
        evidence(pod(i.ended(end=13)), log((12, CUDA_OOM)), card(SIZE - 9, [-20, -5])), {"CARD": OPEN}),
    "healthy samples refute nothing": (evidence(pod(mib=SIZE), log(i.torch()), ROOMY), {"CARD": OPEN, "SLICE": NO}),
    "less free than was asked for": (evidence(pod(), log(i.torch("9.00 GiB")), card(i.filling(8000))), {"CARD": YES}),
    "an empty card and an absurd request": (evidence(pod(), log(i.torch("900.00 GiB")), ROOMY), {"CARD": OPEN}),
    "NaN is not zero": (
        evidence(pod(), log(CUDA_OOM), ROOMY[:1] + i.series("DCGM_FI_DEV_FB_FREE", "NaN", UUID=CARD)), {"CARD": OPEN}),
    "an aggregate": (evidence(pod(), log(CUDA_OOM), [{**s, "metric": {}} for s in FULL]), {"CARD": OPEN}),
    "series are not summed": (
        evidence(pod(), log(CUDA_OOM), [s for name in "abc" for s in card(30000, pod=name)]), {"CARD": OPEN}),
    "Aliquot's series alone": (
        evidence(pod(), log(CUDA_OOM), i.series("aliquot_gpu_memory_used_bytes", 79.9 * GIB, uuid=CARD)
                 + i.series("aliquot_gpu_memory_size_bytes", 80 * GIB, uuid=CARD)), {"CARD": YES}),
    "two clusters and no selector": (
        evidence(pod(card=None), log(CUDA_OOM), card(4000, cluster="a", **i.OURS)
                 + card(i.filling(), uuid=i.OTHER_CARD, cluster="b", **i.OURS)), {"CARD": OPEN}),
    "the card's figure is not the labelled pod's": (
        evidence(pod(mib=8192), log(CUDA_OOM), card(i.filling(), **i.OURS)),
        {"CARD": YES, "self": OPEN, "neighbour": OPEN, "SLICE": OPEN}),
    "DCGM's figures for each pod": (
        evidence(pod(), log(CUDA_OOM), card(SIZE - 9) + i.series("DCGM_FI_DEV_FB_USED", 70000, **PER_POD)),
        {"neighbour": YES}),
    "a neighbour that had left": (
        evidence(pod(mib=8192), log(CUDA_OOM), FULL + i.share(70, 20, range(5, 200, 15), pod="hog")),
        {"neighbour": OPEN}),
    "it held the card itself": (
        evidence(pod(mib=8192), log(CUDA_OOM), FULL + i.share(78, 8) + i.share(1, 20, pod="small")),
        {"self": YES, "neighbour": NO, "SLICE": NO}),
    "a plain plugin gives whole cards": (
        evidence(pod(), log(CUDA_OOM), FULL, objects=[i.node({"nvidia.com/gpu.count": "4"})]),
        {"self": YES, "SLICE": NO}),
    "unless it slices time": (
        evidence(pod(), log(CUDA_OOM), FULL, objects=[i.node({"nvidia.com/gpu.count": "1"})]), {"self": OPEN}),
    "a full MIG instance": (
        evidence(MIG, log(CUDA_OOM), card(9700, size=9728, GPU_I_ID="3", **i.OURS)), {"SLICE": YES, "CARD": OPEN}),
    "another instance of its card": (
        evidence(MIG, log(CUDA_OOM), card(900, size=9728, GPU_I_ID="3", **i.OURS)
                 + card(9700, size=9728, GPU_I_ID="4")),
        {"SLICE": OPEN, "CARD": OPEN}),

    "HAMi's line alone": (evidence(pod(mib=8192), log(i.hami(9, 8)), ROOMY), {"SLICE": OPEN, "CARD": OPEN}),
    "HAMi's second check passed": (evidence(pod(mib=8192), log(i.hami(9, 8), DRIVER_REFUSED, CUDA_OOM)), {"SLICE": NO}),
    "a refusal with no history": (evidence(pod(mib=8192), log(i.shim(), CUDA_OOM)), {"SLICE": YES, "CARD": OPEN}),
    "a refusal that was survived": (
        evidence(pod(KILLED, mib=8192), log((100, i.shim()), (130, "step 7 loss 0.3")), ROOMY), {"SLICE": OPEN}),
    "HAMi's line, and a failure much later": (
        evidence(pod(mib=8192), log((100, i.hami(9, 8)), CUDA_OOM), ROOMY), {"SLICE": OPEN, "CARD": OPEN}),
    "a refusal, and then an exit": (evidence(pod(mib=8192), log(i.shim())), {"SLICE": YES}),
    "a refusal, and an exit much later": (evidence(pod(mib=8192), log((100, i.shim()))), {"SLICE": OPEN}),
    "a refusal, and then a kill": (evidence(pod(OOM_KILLED, mib=8192), log(i.shim())), {"SLICE": OPEN}),
    "a refusal on another card": (evidence(pod(mib=8192), log(i.shim(card=i.OTHER_CARD))), {"SLICE": OPEN}),
    "the driver's refusal inside the slice": (
        evidence(pod(mib=8192), log(i.shim(DENIED), CUDA_OOM), FULL), {"SLICE": NO, "CARD": YES}),
    "the driver's refusal, and an exit much later": (
        evidence(pod(mib=8192), log((100, i.shim(DENIED)))), {"SLICE": OPEN}),
    "report only": (
        evidence(pod(mib=8192), log((99, i.shim("over the limit, allowed")), i.torch()), FULL),
        {"SLICE": NO, "CARD": YES}),
    "the counter rose": (evidence(pod(mib=8192), log(CUDA_OOM), ROOMY + refusals(580)), {"SLICE": YES, "CARD": NO}),
    "it rose long before": (evidence(pod(mib=8192), log(CUDA_OOM), ROOMY + refusals(100)), {"SLICE": OPEN}),
    "it rose, and something else killed": (evidence(pod(OOM_KILLED, mib=8192), log(), refusals(580)), {"SLICE": OPEN}),
    "a slice of unknown use": (evidence(pod(mib=8192), log(CUDA_OOM), ROOMY), {"SLICE": OPEN, "CARD": OPEN}),
    "a request that fits": (
        evidence(pod(mib=8192), log("CUDA out of memory. Tried to allocate 1.00 GiB"), i.share(3, 8)), {"SLICE": NO}),
    "its other processes filled the slice": (
        evidence(pod(mib=8192), log(i.torch(total="8.00 GiB", held="3.00 GiB")), card(8000)), {"SLICE": YES}),
    "unless its own series says otherwise": (
        evidence(pod(mib=8192), log(i.torch(total="8.00 GiB", held="3.00 GiB")), card(8000) + i.share(3.5, 8)),
        {"SLICE": NO}),
    "a fraction that nothing enforces": (
        evidence(kai(), log(i.torch(held="7.00 GiB")), FULL), {"SLICE": OPEN, "CARD": YES}),
    "the framework's cap": (
        evidence(pod(), log(i.torch(free="60.00 GiB", held="19.00 GiB", cap="20.00 GiB allowed; ")), card(20000)),
        {"CARD": NO, "FRAG": OPEN}),
    "fragmentation, at its edge": (evidence(pod(), log(i.torch("409.00 MiB"))), {"FRAG": YES}),
    "one MiB past it": (evidence(pod(), log(i.torch("410.00 MiB"))), {"FRAG": NO}),

    "the gauge changed": (evidence(pod(), metrics=xids(lambda s: 79 * (s > 560))), {"XID": YES}),
    "it changed after the end": (evidence(pod(), metrics=xids(lambda s: 79 * (s > END))), {"XID": OPEN}),
    "a new series": (evidence(pod(), metrics=ROOMY + xids(79, [575, 590])), {"XID": YES}),
    "a series that begins with the query": (evidence(pod(), metrics=ROOMY + xids(79)), {"XID": OPEN}),
    "clean-up after the kill": (evidence(pod(KILLED), metrics=ROOMY, kernel=kernel((END, i.xid(45)))), {"XID": OPEN}),
    "an Xid at an unknown address": (evidence(pod(), kernel=kernel(*QUIET, (500, i.xid(79)))), {"XID": OPEN}),
    "an Xid of another card": (
        evidence(pod(), metrics=ROOMY, kernel=kernel(*QUIET, (500, i.xid(79, "0000:86:00")))), {"XID": NO}),
}
# fmt: on


@pytest.mark.parametrize("name", RULES)
def test_rule(name, tmp_path):
    files, expected = RULES[name]
    verdicts = diagnose(tmp_path, files).verdicts
    assert {hypothesis: verdicts[hypothesis] for hypothesis in expected} == expected


def with_claim(holder):
    subject = pod(card=None, resources={"claims": [{"name": "gpu"}]})
    subject["status"]["resourceClaimStatuses"] = [{"name": "gpu", "resourceClaimName": "chat-gpu"}]
    given = {"request": "card", "driver": "gpu.nvidia.com", "pool": "gpu-1", "device": "gpu-3"}
    status = {"allocation": {"devices": {"results": [given]}}, "reservedFor": [{"uid": holder}]}
    devices = [{"name": "gpu-3", "attributes": {"uuid": {"string": CARD}}}]
    spec = {"driver": "gpu.nvidia.com", "pool": {"name": "gpu-1"}, "devices": devices}
    claim = {"kind": "ResourceClaim", "metadata": {"name": "chat-gpu"}, "status": status}
    return evidence(subject, metrics=FULL, objects=[claim, {"kind": "ResourceSlice", "spec": spec}])


def with_status():
    subject = pod(card=None)
    subject["status"]["containerStatuses"][0]["allocatedResourcesStatus"] = [
        {"resources": [{"resourceID": f"{CARD}::2"}]}
    ]
    return evidence(subject, metrics=FULL)


def recorded_by_hami(record):
    return evidence(pod(card=None, meta={"annotations": {"hami.io/vgpu-devices-allocated": record}}), metrics=FULL)


@pytest.mark.parametrize(
    ("files", "method"),
    [
        (recorded_by_hami(f";{CARD},NVIDIA,81920,100:;"), "record"),
        (recorded_by_hami(f"{CARD},NVIDIA,81920,100:;"), "record"),
        (with_status(), "status"),
        (with_claim(i.UID), "claim"),
        (with_claim(i.OTHER_UID), None),
        (evidence(pod(card=None), metrics=card(i.filling(), **EXPORTED)), "series"),
        (evidence(pod(card=None), metrics=card(i.filling(), **EXPORTED | {"exported_namespace": "lab"})), None),
        (evidence(pod(card=None), metrics=card(i.filling(), pod_uid=i.OTHER_UID, **i.OURS)), None),
        (evidence(pod(card=None), metrics=card(i.filling(), Hostname="gpu-2", **i.OURS)), None),
        (evidence(pod(card=None), log(f"GPU 0: (UUID: {CARD})"), FULL), "log"),
        (evidence(pod(card=None), log(f"GPU 0: {CARD}", f"GPU 1: {i.OTHER_CARD}"), FULL), None),
        (evidence(pod(card=None), metrics=FULL, objects=[i.node(gpus=1)]), "only one card"),
        (evidence(pod(card=None), log(i.torch()), card(i.filling(), gpu="0"), objects=[i.node()]), None),
    ],
)
def test_the_gpu_is_bound_or_the_card_stays_unconfirmed(files, method, tmp_path):
    outcome = diagnose(tmp_path, files)
    assert outcome.json["target"]["gpus"] == ([CARD] if method else [])
    assert method is None or method in outcome.json["target"]["gpus_from"]
    assert outcome.verdicts["CARD"] == (YES if method else OPEN)


def test_the_plan_reads_each_claim_and_the_slices_once(tmp_path):
    subject = pod(card=None, resources={"claims": [{"name": "a"}, {"name": "b"}]})
    subject["status"]["resourceClaimStatuses"] = [{"name": name, "resourceClaimName": name} for name in "ab"]
    plan = diagnose(tmp_path, evidence(subject)).plan
    assert (plan.count("get resourceclaim "), plan.count("get resourceslices ")) == (2, 1)


MANAGED = {"driver": "Install", "nvidia": {"managementMode": "Managed"}}
DECLARES = i.exporter(ports=[{"containerPort": 9500}])
TEMPLATE = {"metadata": {"labels": {"app": "gpu-metrics"}}, "spec": DECLARES["spec"]}


@pytest.mark.parametrize(
    ("profile", "declared", "port"),
    [
        (MANAGED, DECLARES, 19400),
        ({"name": "gpupool", "gpuProfile": {"driver": "Install", "managementMode": "Managed"}}, None, 19400),
        (MANAGED | {"driver": "None"}, DECLARES, 9500),
        ({"driver": "Install", "nvidia": {"managementMode": "Unmanaged"}}, DECLARES, 9500),
        ({"driver": "Install", "nvidia": None}, None, None),
        ([{"name": "gpupool", "gpuProfile": None}, {"name": "other", "gpuProfile": MANAGED}], None, None),
        (None, i.exporter(env=[{"name": "DCGM_EXPORTER_LISTEN", "value": ":9600"}]), 9600),
        (None, i.exporter(args=["-a", ":9700"], ports=[{"containerPort": 9400}]), 9700),
        (None, i.exporter("gpu-2", ports=[{"containerPort": 9400}]), None),
        (None, {"kind": "DaemonSet", "metadata": {"name": "metrics"}, "spec": {"template": TEMPLATE}}, 9500),
        (None, {"kind": "Service", "metadata": {"name": "dcgm-exporter"}, "spec": {"ports": [{"port": 9800}]}}, 9800),
    ],
)
def test_the_exporters_port_is_observed_and_never_assumed(profile, declared, port, tmp_path):
    outcome = diagnose(tmp_path, evidence(pod(), log(CUDA_OOM), objects=[i.node(AKS), declared], profile=profile))
    assert f":{port}/proxy/metrics" in outcome.plan if port else "9400" not in outcome.text
    assert ("19400" in outcome.text) == (port == 19400)


def test_the_container_that_died_first_and_by_itself_is_the_default(tmp_path):
    statuses = [i.status_of("main", i.ended(137, end=END + 30))]
    status = {"containerStatuses": statuses, "initContainerStatuses": [i.status_of("fetch", OOM_KILLED)]}
    files = evidence(pod(spec={"initContainers": [{"name": "fetch", "restartPolicy": "Always"}]}, status=status))
    assert diagnose(tmp_path, files).json["target"]["container"] == "fetch"
    assert diagnose(tmp_path, files, container="main").json["target"]["window"]["end"] == i.at(END + 30)
    with pytest.raises(InputError, match="no container mian; it has proxy, main, fetch"):
        diagnose(tmp_path, files, container="mian")


def test_the_latest_run_is_judged_on_its_own_facts(tmp_path):
    status = {"containerStatuses": [i.status_of("main", i.ended(start=700, end=900), OOM_KILLED)]}
    files = evidence(pod(status=status), log(CUDA_OOM), FULL)
    assert diagnose(tmp_path, files).supported == set()
    assert diagnose(tmp_path, files, since=i.START, until=i.START + END).supported == {"LIMIT", "CARD"}


def test_a_pod_that_is_gone_is_judged_while_its_series_last(tmp_path):
    reason = i.series("kube_pod_container_status_last_terminated_reason", 1, [END + 310], reason="OOMKilled", **i.OURS)
    limit = i.series("kube_pod_container_resource_limits", 8 * GIB, resource="memory", **i.OURS)
    successor = card(SIZE - 9, range(END + 100, END + 300, 15), pod="next")
    replacement = pod(i.RUNNING, restarted=False, meta={"creationTimestamp": i.at(9000)})
    files = evidence(replacement, metrics=card(4000, **i.OURS) + successor + reason + limit)
    outcome = diagnose(tmp_path, files, since=i.START - 60, until=i.START + END + 300)
    assert (outcome.supported, outcome.json["target"]["container"]) == ({"LIMIT"}, "main")
    assert "created after the window" in outcome.excluded


def test_no_advice_on_sizes_and_no_step_that_changes_anything(tmp_path):
    outcome = diagnose(tmp_path, evidence(pod(KILLED), metrics=card(4000, modelName="NVIDIA H100")))
    assert "H100" not in outcome.text
    assert all(step["settles"] for step in outcome.json["plan"])
    verbs = {tuple(step["command"].split()[:2]) for step in outcome.json["plan"]}
    assert verbs == {("kubectl", "get"), ("kubectl", "logs"), ("curl", "-sSG"), ("ssh", "--")}


def test_a_container_that_never_ran_is_not_said_to_have_started(tmp_path):
    def opening(name, subject):
        return diagnose(tmp_path / name, evidence(subject)).json["timeline"][0]["what"]

    assert opening("dead", pod()) == "The container started"
    assert opening("pending", pod() | {"status": {"phase": "Pending", "startTime": i.at(0)}}) == "The window opens"

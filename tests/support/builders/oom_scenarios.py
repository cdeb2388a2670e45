"""Incidents and their outcomes: what is supported, what is refuted, and words of the report. All are model-labelled."""

from tests.support.builders import incidents as i
from tests.support.builders.incidents import (
    CUDA_OOM,
    END,
    GIB,
    KILLED,
    OOM_KILLED,
    SIZE,
    card,
    evidence,
    kernel,
    log,
    pod,
)

AKS = {"kubernetes.azure.com/agentpool": "gpupool", "kubernetes.azure.com/dcgm-exporter": "enabled"}
LOW_MEMORY = "The node was low on resource: memory. Container main was using 60Gi, request is 1Gi."
PROBE = "Container main failed liveness probe, will be restarted"
BUS_ERROR = "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. "
NO_SHM = "RuntimeError: unable to write to file </torch_77_3>: No space left on device (28)"
NOT_A_FAILURE = (
    "W bfc_allocator.cc:296] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.20GiB with "
    "freed_by_count=0. The caller indicates that this is not a failure, but may mean performance gains."
)
DRIVER_REFUSED = "[HAMI-core ERROR (pid:7 thread=140 allocator.c:121)]: cuMemoryAllocate failed res=2"
STEADY = card(SIZE * 9 // 10)


def working_set(gib):
    return i.series("container_memory_working_set_bytes", gib * GIB, **i.OURS)


def sidecar_died():
    return [i.status_of("main", i.RUNNING), i.status_of("proxy", {"running": {"startedAt": i.at(END + 1)}}, OOM_KILLED)]


# fmt: off
SCENARIOS = {
    "host-memory": (
        evidence(pod(OOM_KILLED), log(), working_set(7.9) + card(SIZE - 30720), kernel((END, i.kill("pod")))),
        "LIMIT", "NODE KILL", ["host memory", "no device failure was seen", "near the limit"]),
    "bare-137": (evidence(pod(KILLED), log()), "", "", ["SIGKILL", "unknown origin", "journalctl"]),
    "card-full": (
        evidence(pod(mib=SIZE), log(i.torch()), card(i.filling())),
        "CARD self", "neighbour SLICE FRAG KILL", ["VRAM pressure", "Which part of the workload"]),
    "no-telemetry": (
        evidence(pod(), log(i.torch())),
        "", "FRAG KILL", ["allocation failed", "no reads ran", f'UUID="{i.CARD}"', "owner's authorization"]),
    "another-card-full": (
        evidence(pod(), log(CUDA_OOM), card(i.filling(), uuid=i.OTHER_CARD)),
        "", "KILL", [f"{i.OTHER_CARD}: it is not this container's GPU"]),
    "full-an-hour-earlier": (
        evidence(pod(), log(CUDA_OOM), card(SIZE - 100, range(-3700, -3400, 15))),
        "", "KILL", ["peak of 81820 MiB", "outside the window"]),
    "both-paths": (
        evidence(pod(OOM_KILLED), log(CUDA_OOM), card(i.filling())),
        "LIMIT CARD", "KILL", ["when an allocation failed; it reached its limit"]),
    "sidecar": (
        evidence(pod(status={"containerStatuses": sidecar_died()}), log(), STEADY),
        "LIMIT", "KILL", ["Container proxy of", "main did not die", "card data does not apply"]),
    "slice": (
        evidence(pod(mib=8192), log(i.hami(9, 8), CUDA_OOM), card(SIZE - 51200)),
        "SLICE", "CARD KILL", ["refused while the card had room"]),
    "neighbour": (
        evidence(pod(mib=10240), log(DRIVER_REFUSED, CUDA_OOM),
                 card(i.filling()) + i.share(3, 10) + i.share(70, 20, namespace="lab", pod="hog")),
        "CARD neighbour", "self SLICE KILL", ["lab/hog (container main) held 70 GiB on a share of 20 GiB"]),
    "fragmented": (
        evidence(pod(mib=SIZE), log(i.torch("1.00 GiB", "205.00 MiB", "6.00 GiB", held="73.00 GiB")),
                 card(i.filling(200))),
        "FRAG CARD self", "neighbour SLICE KILL", ["was full", "6 GiB of fragmented cache"]),
    "evicted": (
        evidence(pod(KILLED, restarted=False, status={"phase": "Failed", "reason": "Evicted", "message": LOW_MEMORY}),
                 objects=[i.node(conditions=[{"type": "MemoryPressure", "status": "False"}])]),
        "NODE", "KILL", ["present condition does not undo"]),
    "global-kill": (
        evidence(pod(OOM_KILLED, limit="64Gi"), log(), working_set(20), kernel((END, i.kill("node")))),
        "NODE", "LIMIT KILL", ["the node ran out", "limit was not reached"]),
    "liveness": (
        evidence(pod(KILLED), log((500, NOT_A_FAILURE)), STEADY, objects=[i.event("Killing", PROBE, END - 30)]),
        "KILL", "", ["failed its liveness probe", "carried on without the buffer"]),
    "shm": (
        evidence(pod(), log(BUS_ERROR, NO_SHM), card(SIZE // 2)),
        "SHM", "KILL", ["shared host memory", "not VRAM"]),
    "child-killed": (
        evidence(pod(), log("RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed. "),
                 kernel=kernel((END - 4, i.kill()))),
        "LIMIT", "NODE KILL", ["A child process was killed, although the container ended with the reason Error"]),
    "xid": (
        evidence(pod(), log("RuntimeError: CUDA error: unspecified launch failure"),
                 card(30000, range(5, END - 5, 15)), kernel((END - 5, i.xid(79)))),
        "XID", "KILL", ["GPU fault", "no memory shortage was shown"]),
    "between-samples": (
        evidence(pod(i.ended(end=13)), log((12, CUDA_OOM)), card(0, [-40, -10, 20, 50])),
        "", "KILL", ["allocation failed", "fell between samples"]),
    "preempted": (
        evidence(pod(KILLED, restarted=False, status=i.disrupted("PreemptionByScheduler")), log(),
                 i.series("DCGM_FI_DEV_XID_ERRORS", 31, range(-86400, END, 300), UUID=i.CARD)),
        "KILL", "", ["preempted", "the Xid is old"]),
    "aks-unknown": (
        evidence(pod(KILLED), log(), objects=[i.node(AKS), i.exporter(ports=[{"containerPort": 9400}])]),
        "", "", [":9400/proxy/metrics", "az aks nodepool show"]),
    "slice-by-use": (
        evidence(pod(mib=8192), log(i.torch(total="8.00 GiB", held="7.20 GiB")), card(7700) + i.share(7.5, 8)),
        "SLICE", "CARD FRAG KILL", ["above its slice of 8 GiB", "while the card had room"]),
    "shim": (
        evidence(pod(mib=8192), log(i.shim(), CUDA_OOM), card(7700)),
        "SLICE", "CARD KILL", ["Aliquot's shim refused 9 GiB in all, against 8 GiB"]),
}
# fmt: on

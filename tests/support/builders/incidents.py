"""Builds evidence folders. The run starts at second 0 and ends at second END."""

import json
from datetime import UTC, datetime

from aliquot.diagnose.evidence.folder import Question
from aliquot.diagnose.report.next_steps import Access
from aliquot.diagnose.run import from_folder

START = int(datetime(2026, 3, 2, 10, tzinfo=UTC).timestamp())
END = 600
MIB, GIB = 1 << 20, 1 << 30
SIZE = 81920
UID = "5d1c0c1e-7a52-4b0e-9c11-0f6f3f1f7a10"
OTHER_UID = "0b0b0b0b-1111-4222-8333-444444444444"
RUN_ID = "c0" * 32
CARD, OTHER_CARD = "GPU-11111111-2222-3333-4444-555555555555", "GPU-99999999-2222-3333-4444-555555555555"
OURS = {"namespace": "ml", "pod": "chat", "container": "main"}
CUDA_OOM = "RuntimeError: CUDA error: out of memory"
SHORT = {
    "container_limit": "LIMIT",
    "node_pressure": "NODE",
    "card_exhausted": "CARD",
    "slice_limit": "SLICE",
    "memory_lent": "LENT",
    "fragmentation": "FRAG",
    "shared_memory": "SHM",
    "other_kill": "KILL",
    "gpu_fault": "XID",
}


def at(second):
    return datetime.fromtimestamp(START + second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def ended(code=1, reason="Error", start=0, end=END):
    times = {"startedAt": at(start), "finishedAt": at(end)}
    return {"terminated": {"exitCode": code, "reason": reason, "containerID": f"containerd://{RUN_ID}", **times}}


KILLED, OOM_KILLED, RUNNING = ended(137), ended(137, "OOMKilled"), {"running": {"startedAt": at(0)}}


def status_of(name, state, last=None):
    known = {"name": name, "image": "app", "imageID": "", "ready": False, "restartCount": int(bool(last))}
    return {**known, "state": state, "lastState": last or {}}


def pod(
    end=None, *, limit="8Gi", mib=None, ceiling=0, card=CARD, restarted=True, meta=None, spec=None, status=None, **main
):
    """With `mib` it has a grant of that size. Without, only its variable names its card, which may be shared."""
    limits = {"nvidia.com/gpu": "1"} | ({"memory": limit} if limit else {})
    container = {"name": "main", "image": "app", "resources": {"limits": limits}}
    annotations = {}
    if mib:
        grant = {"uuid": card, "memory_mib": mib, "cores": 100 * (mib == SIZE)} | (
            {"ceiling_mib": ceiling} if ceiling else {}
        )
        annotations["aliquot.io/grants"] = json.dumps({"version": 1, "containers": {"main": [grant]}})
        limits |= {} if mib == SIZE else {"nvidia.com/gpumem": str(mib)}
    elif card:
        container["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": card}]
    end, proxy = end or ended(), {"name": "proxy", "image": "app", "resources": {"limits": {"memory": "128Mi"}}}
    own = status_of("main", {"waiting": {"reason": "CrashLoopBackOff"}}, end) if restarted else status_of("main", end)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "chat", "namespace": "ml", "uid": UID, "annotations": annotations, **(meta or {})},
        "spec": {"nodeName": "gpu-1", "containers": [proxy, container | main], **(spec or {})},
        "status": {"phase": "Running", "containerStatuses": [own, status_of("proxy", RUNNING)], **(status or {})},
    }


def node(labels=None, gpus=4, **status):
    room = {"memory": "512Gi", "nvidia.com/gpu": str(gpus)}
    status = {"capacity": room, "allocatable": room, **status}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-1", "labels": labels or {}}, "status": status}


def event(reason, message, second, container="main", **subject):
    about = {"kind": "Pod", "namespace": "ml", "name": "chat", "uid": UID}
    about |= {"fieldPath": f"spec.containers{{{container}}}"} if container else {}
    head = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": f"chat.{second}", "namespace": "ml"}}
    return {
        **head,
        "involvedObject": about | subject,
        "reason": reason,
        "message": message,
        "lastTimestamp": at(second),
    }


def disrupted(reason, second=END - 30, message=""):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message}
    return {"conditions": [{**condition, "lastTransitionTime": at(second)}]}


def exporter(node_name="gpu-1", **container):
    container = {"name": "exporter", "image": "nvidia/dcgm-exporter:4", **container}
    meta = {"name": "dcgm-exporter-x7", "namespace": "gpu-operator"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": meta,
        "spec": {"nodeName": node_name, "containers": [container]},
    }


def log(*lines):
    """A line is text, written as the run ends, or a second and a text."""
    timed = [(10, "Loading model weights"), *((END - 2, line) if isinstance(line, str) else line for line in lines)]
    return "".join(f"{at(second)[:-1]}.123456789Z {text}\n" for second, text in timed)


def torch(request="2.00 GiB", free="307.00 MiB", cached="102.00 MiB", total="80.00 GiB", held="79.10 GiB", cap=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacity of "
        f"{total} of which {free} is free. {cap}Of the allocated memory {held} is allocated by PyTorch, and {cached} "
        "is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )


def hami(wanted, limit):
    return f"[HAMI-core ERROR (pid:7 thread=140 allocator.c:52)]: Device 0 OOM {wanted * GIB} / {limit * GIB}"


def shim(verdict="refused", card=CARD):
    figures = f"request={2 * GIB} used={7 * GIB} limit={8 * GIB}"
    return f"aliquot: GPU memory {verdict}: {figures} card={card} call=cuMemAlloc_v2"


def kernel(*lines, host="gpu-1"):
    return "".join(f"{at(second)[:-1]}+0000 {host} kernel: {text}\n" for second, text in lines)


def kill(level="container", uid=UID, run=RUN_ID):
    of_pod = f"/kubepods.slice/kubepods-burstable-pod{uid.replace('-', '_')}.slice"
    victim = f"{of_pod}/cri-containerd-{run}.scope"
    full = {"container": victim, "pod": of_pod, "kubepods": "/kubepods.slice"}.get(level)
    why = f"CONSTRAINT_MEMCG,nodemask=(null),oom_memcg={full}" if full else "CONSTRAINT_NONE,nodemask=(null),global_oom"
    return f"oom-kill:constraint={why},task_memcg={victim},task=python,pid=4242,uid=0"


def xid(code, address="0000:3b:00"):
    return f"NVRM: Xid (PCI:{address}): {code}, pid=4242, name=python, GPU has fallen off the bus."


def series(name, value, seconds=range(5, END, 15), **labels):
    values = [[START + second, str(value(second) if callable(value) else value)] for second in seconds]
    return [{"metric": {"__name__": name, **labels}, "values": values}]


def card(used, seconds=range(5, END, 15), uuid=CARD, size=SIZE, **labels):
    use = used if callable(used) else lambda _: used
    address = "00000000:3B:00.0" if uuid == CARD else "00000000:86:00.0"
    labels = {"UUID": uuid, "Hostname": "gpu-1", "pci_bus_id": address, **labels}
    free = series("DCGM_FI_DEV_FB_FREE", lambda second: size - use(second), seconds, **labels)
    return series("DCGM_FI_DEV_FB_USED", use, seconds, **labels) + free


def filling(free=300):
    return lambda second: max(min(second * 200, SIZE - free), 0)


def share(used, limit, seconds=range(5, END, 15), uuid=CARD, **labels):
    labels = {**OURS, "device_uuid": uuid, **labels}
    limits = series("hami_vgpu_memory_limit_bytes", limit * GIB, seconds, **labels)
    return series("hami_vgpu_memory_used_bytes", used * GIB, seconds, **labels) + limits


def evidence(subject, log=None, metrics=(), kernel=None, objects=(), **files):
    """Files by name. In `files`, `profile` stands for profile.json."""
    named = {"pod.json": subject, "main.log": log, "metrics.json": list(metrics), "dmesg.txt": kernel}
    named["objects.json"] = objects and {"apiVersion": "v1", "kind": "List", "items": list(objects)}
    return {name: held for name, held in named.items() if held} | {f"{name}.json": held for name, held in files.items()}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if name.startswith("metrics") and isinstance(content, list):
            content = {"status": "success", "data": {"resultType": "matrix", "result": content}}
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


class Outcome:
    def __init__(self, printed):
        self.json = printed
        self.text = json.dumps(printed, ensure_ascii=False).replace('\\"', '"')
        self.verdicts = {SHORT[name]: each["verdict"] for name, each in printed["hypotheses"].items()}
        held_by = printed["hypotheses"]["card_exhausted"]["held_by"]
        self.verdicts |= {who: held_by[who] for who in ("self", "neighbour")}
        self.supported, self.refuted = (
            {name for name, verdict in self.verdicts.items() if verdict == wanted}
            for wanted in ("supported", "refuted")
        )
        self.excluded = "\n".join(printed["excluded"])
        self.plan = "\n".join(step["command"] for step in printed["plan"])


def diagnose(folder, files, **question):
    return Outcome(from_folder(write(folder, files), Question("ml", "chat", **question), Access()).as_json())


def check(folder, files, verdicts, words):
    """Diagnose the files, and expect these verdicts, and these words in the summary."""
    outcome = diagnose(folder, files)
    assert {hypothesis: outcome.verdicts[hypothesis] for hypothesis in verdicts} == verdicts, outcome.verdicts
    assert words in outcome.json["summary"], outcome.json["summary"]

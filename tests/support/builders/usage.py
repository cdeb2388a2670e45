"""Builds series of GPU usage, as Prometheus returns them."""

import json

from aliquot.history.files import SavedReplies
from aliquot.history.records import Period

START = 1_780_272_000  # 2026-06-01T00:00:00Z
HOUR, MIB = 3600, 1 << 20
H100 = "NVIDIA H100 80GB HBM3"


def hours(count):
    return Period(START, START + round(count * HOUR))


def series(name, value, begin=0, end=HOUR, every=30, **labels):
    """Samples after `begin` and up to `end`, in seconds from START. `value` may be a function of that time."""
    times = range(begin + every, end + 1, every)
    values = [[START + time, str(value(time) if callable(value) else value)] for time in times]
    return {"metric": {"__name__": name, **labels}, "values": values}


def dcgm(pod, mib, percent, uuid="GPU-a", namespace="ml", **more):
    labels = {"exported_namespace": namespace, "exported_pod": pod, "exported_container": "main", "UUID": uuid}
    labels |= {"namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x", "modelName": H100, "Hostname": "n"} | more
    return [series("DCGM_FI_DEV_FB_USED", mib, **labels), series("DCGM_FI_DEV_GPU_UTIL", percent, **labels)]


def agent(pod, mib, busy, grant_mib, uuid="GPU-a", namespace="ml", cores=0, **more):
    """The agent's series of one container, and of its card of 80,000 MiB."""
    labels = {"namespace": namespace, "pod": pod, "container": "main", "uuid": uuid, **more}
    figures = {"memory_used_bytes": mib * MIB, "memory_limit_bytes": grant_mib * MIB, "utilization_ratio": busy}
    figures |= {"compute_limit_ratio": cores / 100} if cores else {}
    card = series("aliquot_gpu_memory_size_bytes", 80_000 * MIB, uuid=uuid, model=H100, node="n", **more)
    return [card, *(series(f"aliquot_container_gpu_{name}", value, **labels) for name, value in figures.items())]


def counter(kind, value, queue="vision", namespace="ml", instance="n1", model=H100, **more):
    labels = {"namespace": namespace, "queue": queue, "model": model, "instance": instance, **more}
    return series(f"aliquot_gpu_{kind}_seconds_total", value, **labels)


def reply(results):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": results}})


def saved(results, warn=None, selector=None):
    def unexpected(text):
        raise AssertionError(text)

    store = SavedReplies(warn or unexpected, selector)
    assert store.take("history.json", bytearray(reply(results).encode()))
    return store

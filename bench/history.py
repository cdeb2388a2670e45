"""Time and peak memory of `savings` and `report` on 14 days of 2,000 containers, from a real Prometheus."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from aliquot.model.times import timestamp
from bench.report import verdict
from tests.support.builders.objects import node, pod
from tests.support.builders.usage import H100, START
from tests.support.programs.history import empty_prometheus, field, label_fields, send_write

CONTAINERS, DAYS, SCRAPE_SECONDS = 2000, 14, 60
END = START + DAYS * 86400
CARD_MIB, CARDS_A_NODE = 81000, 8
METRICS = ("DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_GPU_UTIL")
WRITE_SECONDS = 2 * 3600
# A Sample of the remote write protocol. Every time in these years takes six bytes.
SAMPLE = np.dtype([("head", "S3"), ("value", "<f8"), ("tag", "S1"), ("time", "u1", 6)])


def place(number: int) -> tuple[str, str, str, str]:
    """The namespace, pod, node and card of a container."""
    host = f"n{number // CARDS_A_NODE}"
    return f"team-{number % 20}", f"model-{number}", host, f"GPU-{host}-{number % CARDS_A_NODE}"


def cluster() -> dict[str, object]:
    hosts = sorted({place(number)[2] for number in range(CONTAINERS)})
    items = [node(host, *[CARD_MIB] * CARDS_A_NODE, model=H100) for host in hosts]
    for namespace, name, host, uuid in map(place, range(CONTAINERS)):
        grants = {"version": 1, "containers": {"main": [{"uuid": uuid, "memory_mib": CARD_MIB, "cores": 100}]}}
        made = pod(name, namespace=namespace, on=host, annotations={"aliquot.io/grants": json.dumps(grants)}, gpu=1)
        items.append(made | {"status": {"phase": "Running", "startTime": timestamp(START)}})
    return {"apiVersion": "v1", "kind": "List", "items": items}


def fill(url: str) -> None:
    random = np.random.default_rng(0)
    peaks = random.integers(4000, 60000, CONTAINERS)
    heads = {}
    for number in range(CONTAINERS):
        namespace, name, host, uuid = place(number)
        labels = {"namespace": namespace, "pod": name, "container": "main", "UUID": uuid, "Hostname": host}
        heads[number] = [label_fields(labels | {"__name__": metric, "modelName": H100}) for metric in METRICS]
    for begin in range(START, END, WRITE_SECONDS):
        times = np.arange(begin + SCRAPE_SECONDS, begin + WRITE_SECONDS + 1, SCRAPE_SECONDS) * 1000
        samples = np.zeros(len(times), SAMPLE)
        samples["head"], samples["tag"] = struct.pack("3B", 0x12, SAMPLE.itemsize - 2, 0x09), b"\x10"
        samples["time"] = (times[:, None] >> 7 * np.arange(6) & 127) | np.array([128] * 5 + [0])
        written = []
        for number, peak in enumerate(peaks):
            for head, (least, most) in zip(heads[number], [(peak // 2, peak), (0, 20)], strict=True):
                samples["value"] = random.integers(least, most, len(times))
                written.append(field(1, head + samples.tobytes()))
        send_write(url, b"".join(written))


def measure(*arguments: object) -> tuple[dict, bool]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "aliquot", *map(str, arguments), "-o", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds, mib = time.perf_counter() - start, usage.ru_maxrss >> 10
    print(f"{arguments[0]}: {seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of its own CPU, {mib} MiB")
    return json.loads(printed), mib < 1024


def run_both(url: str, folder: Path) -> bool:
    (objects := folder / "cluster.json").write_text(json.dumps(cluster()))
    savings, savings_fits = measure("savings", objects, "--prometheus", url, "--now", timestamp(END))
    report, report_fits = measure("report", "--prometheus", url, "--since", timestamp(START), "--until", timestamp(END))
    is_whole = report["total"]["granted_card_hours"] == CONTAINERS * DAYS * 24
    is_whole &= sum(bool(each["peak_mib"]) for each in savings["containers"]) == CONTAINERS
    return verdict("Every container is read, within 1 GiB", is_whole and savings_fits and report_fits)


def main() -> None:
    # Long blocks only spare it the merging of two weeks of short ones.
    blocks = [f"--storage.tsdb.{bound}-block-duration=2d" for bound in ("min", "max")]
    with tempfile.TemporaryDirectory() as folder, empty_prometheus(Path(folder), *blocks) as url:
        fill(url)
        sys.exit(not run_both(url, Path(folder)))


if __name__ == "__main__":
    main()

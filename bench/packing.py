"""How full the default policy packs the Alibaba traces at 130% demand, beside `binpack` and FGD's published figures.

Usage: ALIQUOT_TRACES=FOLDER python bench/packing.py [SEEDS]

Each replay is a process of its own, run as a user would, so the time and memory include start-up.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median

# The mean of 10 seeds, from the expected results in hkust-adsl/kubernetes-scheduler-simulator, and the margin to reach.
FGD = {
    "default": (95.39, 0.2),
    "cpu250": (93.41, 0.2),
    "gpuspec33": (94.55, 0.2),
    "gpushare100": (86.90, -0.1),
    "multigpu40": (96.99, -0.1),
}
MOST_MIB = 500


def replay(folder: Path, trace: str, seed: int, policy: str) -> dict[str, float]:
    command = [sys.executable, "-m", "aliquot", "simulate", "-o", "json", f"--policy={policy}", "--demand=1.3"]
    command += [f"--nodes={folder}/openb_node_list_gpu_node.csv", f"--pods={folder}/openb_pod_list_{trace}.csv"]
    started = time.perf_counter()
    with subprocess.Popen([*command, f"--shuffle={seed}"], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"simulate failed on {trace}")
    mib = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return json.loads(printed) | {"seconds": time.perf_counter() - started, "mib": mib}


def main() -> int:
    if "ALIQUOT_TRACES" not in os.environ:
        print("skipped: ALIQUOT_TRACES is not set; docs/packing.md says where the traces are")
        return 0
    folder = Path(os.environ["ALIQUOT_TRACES"])
    seeds = range(1, 1 + int(sys.argv[1] if len(sys.argv) > 1 else 3))
    print("| Trace | Aliquot | Range | FGD | Margin | `binpack` | Aliquot at 100% | Pods | Seconds | MiB |")
    print("| --- " * 10 + "|")
    missed = []
    for trace, (fgd, margin) in FGD.items():
        runs = [replay(folder, trace, seed, "default") for seed in seeds]
        binpack = mean(replay(folder, trace, seed, "binpack")["allocated_percent"] for seed in seeds)
        scores = [run["allocated_percent"] for run in runs]
        mib = max(run["mib"] for run in runs)
        at_100 = mean(run["allocated_percent_at_100"] for run in runs)
        print(
            f"| {trace} | {mean(scores):.2f} | {min(scores):.2f} to {max(scores):.2f} | {fgd:.2f} "
            f"| {mean(scores) - fgd:+.2f} | {binpack:.2f} | {at_100:.2f} "
            f"| {mean(run['placed'] + run['dropped'] for run in runs):,.0f} "
            f"| {median(run['seconds'] for run in runs):.1f} | {mib:.0f} |",
            flush=True,
        )
        if mean(scores) < fgd + margin or mib > MOST_MIB:
            missed.append(trace)
    print(f"Targets missed on: {', '.join(missed)}" if missed else "All targets met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())

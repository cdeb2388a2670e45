"""The engine beside the KAI Scheduler, on the shapes of KAI's action benchmarks and on reclaim for one large gang.

Usage: [ALIQUOT_KAI=FOLDER] python -m bench.actions [RUNS]

A time covers building the state from records and deciding. The folder has KAI's compiled benchmarks, `actions.test` and
`reclaim.test`, which then take turns with Aliquot. Without it KAI's published times, from other machines, are shown.
Either way the 100 ms that its timed loop spends waiting are taken off.
"""

import gc
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.report import spread, verdict
from bench.shapes import SHAPES, Case, large_gang, measure

KAI_FOLDER = os.environ.get("ALIQUOT_KAI")
KAI_WAIT_MS = 100
KAI = {  # its name for each shape, and its published time
    "Allocate, small": ("AllocateAction_SmallCluster", 107.9),
    "Allocate, medium": ("AllocateAction_MediumCluster", 135.1),
    "Allocate, large": ("AllocateAction_LargeCluster", 211.5),
    "Reclaim, small": ("ReclaimAction_SmallCluster", 102.8),
    "Reclaim, medium": ("ReclaimAction_MediumCluster", 105.6),
    "Preempt, small": ("PreemptAction_SmallCluster", 103.7),
    "Preempt, medium": ("PreemptAction_MediumCluster", 112.8),
    "Consolidation, small": ("ConsolidationAction_SmallCluster", 113.3),
    "Consolidation, medium": ("ConsolidationAction_MediumCluster", 200.8),
    "Full cycle, small": ("FullSchedulingCycle_SmallCluster", 105.1),
    "Full cycle, medium": ("FullSchedulingCycle_MediumCluster", 118.9),
    "Full cycle, large": ("FullSchedulingCycle_LargeCluster", 156.6),
    "Many queues": ("ManyQueues_MediumCluster", 139.0),
    "Gangs": ("GangScheduling_MediumCluster", 156.5),
}
KAI_LARGE_GANG = {10: 105.2, 50: 130.7, 100: 213.4, 200: 728.0, 500: 1380.0, 1000: 76300.0}
KAI_ONCE_MS = 20_000  # a benchmark that takes longer is run once
KAI_TIMEOUT_SECONDS = 120
MAX_GROWTH = 15
MIN_RATIO = 1.5  # times as fast as KAI, on each of its shapes
ROUNDS = {"actions.test": 3, "reclaim.test": 1}  # in one run, for both


def run_kai(program: str, name: str) -> float:
    flags = ["-test.run=^$", f"-test.bench=^Benchmark{name}$", "-test.timeout=0", f"-test.benchtime={ROUNDS[program]}x"]
    try:
        command = [Path(KAI_FOLDER or "") / program, *flags]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=KAI_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return math.inf
    return float(re.findall(r"([0-9.]+) ns/op", output.stdout)[-1]) / 1e6


def compare(
    build: Callable[[], Case], runs: int, program: str, name: str, published: float, target: float
) -> tuple[str, float, bool]:
    """The cells of a row, Aliquot's time, and whether it is `target` times as fast."""
    ours, theirs = [], [] if KAI_FOLDER else [published - KAI_WAIT_MS]
    for _ in range(runs):
        ours.append(measure(build(), ROUNDS[program])[0])
        if KAI_FOLDER and max(theirs, default=0) < KAI_ONCE_MS:
            theirs.append(run_kai(program, name) - KAI_WAIT_MS)
    unfinished = math.inf in theirs
    ratio = (1000 * KAI_TIMEOUT_SECONDS if unfinished else median(theirs)) / median(ours)
    kai = f"Stopped at {KAI_TIMEOUT_SECONDS} s | Over" if unfinished else f"{spread(theirs)} |"
    outcome = f"{target}: {'met' if ratio >= target else 'missed'}" if target else ""
    return f"{spread(ours)} | {kai} {ratio:.1f} | {outcome}", median(ours), ratio >= target


def main() -> int:
    gc.set_threshold(20_000)  # as the command line does
    runs, met = int(sys.argv[1]) if len(sys.argv) > 1 else 5, []
    columns = f"Aliquot, ms | KAI{'' if KAI_FOLDER else ', as published'}, ms | Times as fast | Target"
    print(f"| Shape | Nodes | Pods placed | {columns} |\n" + "| --- " * 7 + "|")
    for name, build in SHAPES.items():
        cells, _, is_met = compare(build, runs, "actions.test", *KAI[name], 2 if "large" in name else MIN_RATIO)
        met.append(is_met)
        print(f"| {name} | {len(build().nodes)} | {build().placed} | {cells} |", flush=True)
    print(f"\n| Nodes | Evictions | {columns} | A hopeless gang, ms | Its searches |\n" + "| --- " * 8 + "|")
    times = {}
    for nodes, published in KAI_LARGE_GANG.items():
        build, name = partial(large_gang, nodes, nodes // 2), f"ReclaimLargeJobs_{nodes}Node"
        cells, times[nodes], is_met = compare(build, runs, "reclaim.test", name, published, 5 if nodes >= 500 else 0)
        hopeless, searches = measure(large_gang(nodes, nodes + 1), runs)
        met.append(is_met and not searches)
        print(f"| {nodes} | {4 * nodes} | {cells} | {hopeless:.0f} | {searches} |", flush=True)
    growth = {nodes: times[10 * nodes] / times[nodes] for nodes in times if 10 * nodes in times}
    ratios = ", ".join(f"{ratio:.1f} times the time from {nodes}" for nodes, ratio in growth.items())
    print()
    is_linear = verdict(f"Ten times the nodes: {ratios}, for at most {MAX_GROWTH}", max(growth.values()) <= MAX_GROWTH)
    return not (verdict("The targets in the tables", all(met)) and is_linear)


if __name__ == "__main__":
    sys.exit(main())

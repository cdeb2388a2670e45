"""The engine in a closed loop on seeded random clusters, held to the properties of docs/closed-loop.md."""

import argparse
import gc
import multiprocessing
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.report import verdict
from tests.support.closed_loop import story
from tests.support.closed_loop.checker import Fault, Violation
from tests.support.closed_loop.circles import variant
from tests.support.closed_loop.cluster import Cluster
from tests.support.closed_loop.generate import (
    endless_scenario,
    idle_scenario,
    late_scenario,
    model_scenario,
    random_scenario,
)
from tests.support.closed_loop.scenario import GRACE_SECONDS, Restarts, Scenario

MOST_CPU_SECONDS = 20  # for one cluster: a single cycle that never returns must not stop the run
SEEDS_SHOWN = 40
PATIENCE = 4
SAMPLES = 10
MOST_GROWTH = 1.1  # of the memory, over the second half of the long run


def scenario_of(seed: int, restarts: Restarts | None, grace: int, make: Callable[[int], Scenario]) -> Scenario:
    scenario = make(seed).with_grace(grace)
    return replace(scenario, restarts=restarts) if restarts else scenario


class OutOfTime(Violation):
    def __init__(self) -> None:
        super().__init__(Fault.RESTLESS, 0, f"the run took more than {MOST_CPU_SECONDS} s of CPU")


def run_limited(scenario: Scenario) -> story.Outcome:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_CPU_SECONDS, 1)
    try:
        return story.run(scenario)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def run_seed(make: Callable[[int], Scenario], seed: int) -> tuple[int, Fault | None, Counter[str], float]:
    began = time.process_time()
    outcome = run_limited(make(seed))
    if seed % 100 == 0:
        gc.collect(1)  # a simulated cluster has reference cycles, and the collector is set to run seldom
    return seed, outcome.fault, outcome.figures, time.process_time() - began


def print_figures(figures: Counter[str]) -> None:
    print("\n| Figure | Count |\n| --- | --- |")
    for name, count in sorted(figures.items()):
        print(f"| {name.capitalize()} | {count:,} |")


def run_seeds(seeds: range, processes: int, make: Callable[[int], Scenario]) -> bool:
    figures, cpu = Counter[str](), 0.0
    failing: dict[Fault, list[int]] = {fault: [] for fault in Fault}
    with multiprocessing.Pool(processes, maxtasksperchild=200) as pool:
        for done, result in enumerate(pool.imap(partial(run_seed, make), seeds, chunksize=25), 1):
            seed, fault, counted, seconds = result
            figures.update(counted)
            figures.update({"clusters": 1, "clusters with evictions": int(counted["evictions"] > 0)})
            cpu += seconds
            if fault:
                failing[fault].append(seed)
            if done % 1000 == 0:
                faults = {str(fault): f"{len(found)}, last {found[-1]}" for fault, found in failing.items() if found}
                print(f"{done:,} of {len(seeds):,} clusters; faults: {faults or 'none'}", flush=True)
    print_figures(figures)
    print("\n| Fault | Clusters | Seeds |\n| --- | --- | --- |")
    for fault, found in failing.items():
        print(f"| {fault} | {len(found):,} | {' '.join(map(str, found[:SEEDS_SHOWN]))} |")
    print_second_looks(sorted(seed for found in failing.values() for seed in found)[:SEEDS_SHOWN], make)
    print(f"\n{1000 * cpu / len(seeds):.1f} ms of CPU a cluster. `--story SEED` tells what happened in one.")
    return verdict("No cluster has a fault", not any(failing.values()))


def print_second_looks(seeds: list[int], make: Callable[[int], Scenario]) -> None:
    """Tell a fault that needs restarts, and a job that only runs late, from the rest. The verdict does not change."""
    if seeds:
        print(f"\n| Seed | Fault | Restarts | With no restarts | And {PATIENCE} times as long |\n" + "| --- " * 5 + "|")
    for seed in seeds:
        steady = replace(scenario := make(seed), restarts=Restarts.NEVER)
        first, *again = (run_limited(each).fault or "none" for each in (scenario, steady, steady.drawn_out(PATIENCE)))
        print(f"| {seed} | {first} | {scenario.restarts} | {' | '.join(again)} |")


def tell_story(scenario: Scenario, *, whole: bool) -> bool:
    outcome = run_limited(scenario)
    if outcome.fault and not whole and not isinstance(outcome.violation, OutOfTime):
        scenario = story.shrink(scenario, lambda simpler: run_limited(simpler).fault)
        outcome = run_limited(scenario)
    print(story.tell(scenario, outcome))
    return outcome.fault is None


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def run_long(placements: int, seed: int) -> bool:
    cluster, sizes = Cluster(endless_scenario(seed)), []
    figures = cluster.checker.figures
    print("\n| Placements | Virtual days | Evictions | CPU s | Resident MiB | Python's blocks |\n" + "| --- " * 6 + "|")
    try:
        for sample in range(1, SAMPLES + 1):
            cluster.run(until=lambda goal=placements * sample // SAMPLES: figures["placements"] >= goal)
            sizes.append(resident_mib())
            cells = figures["placements"], cluster.time / 86400, figures["evictions"], time.process_time(), sizes[-1]
            print(f"| {' | '.join(f'{cell:,.0f}' for cell in (*cells, sys.getallocatedblocks()))} |", flush=True)
    except Violation as violation:
        print(violation)
        return verdict("The long run has no fault", False)
    print_figures(figures)
    verdict("\nThe long run has no fault", True)
    is_level = sizes[-1] <= MOST_GROWTH * sizes[SAMPLES // 2 - 1]
    return verdict(f"Memory grows by at most {MOST_GROWTH - 1:.0%} in its second half", is_level)


def seed_range(text: str) -> range:
    first, _, end = text.rpartition(":")
    if not (seeds := range(int(first or 0), int(end))):
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def main() -> bool:
    parser = argparse.ArgumentParser(
        prog="python -m bench.closed_loop",
        description=f"{__doc__} With no --seeds, --long or --story: 10,000 clusters, then 100,000 placements.",
    )
    parser.add_argument("--seeds", type=seed_range, metavar="[FIRST:]END", help="run a cluster for each, without END")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--restarts", type=Restarts, choices=list(Restarts), help="instead of what each seed chooses")
    parser.add_argument("--story", type=int, metavar="SEED", help="tell what happens, in a shrunk cluster if it fails")
    parser.add_argument("--whole", action="store_true", help="do not shrink the story's cluster")
    parser.add_argument("--long", type=int, metavar="PLACEMENTS", help="run one cluster for so many placements")
    parser.add_argument("--long-seed", type=int, default=0, metavar="SEED")
    parser.add_argument("--late", action="store_true", help="have most victims hang for 15 minutes, with no restarts")
    parser.add_argument("--grace", type=int, default=GRACE_SECONDS, metavar="SECONDS", help="every pod's grace period")
    kinds = parser.add_mutually_exclusive_group()
    for flag, kind, text in (
        ("--near-circles", variant, "vary clusters that are known to invite circles"),
        ("--idle", idle_scenario, "add idle pods and idle policies to each cluster"),
        ("--models", model_scenario, "add models of card, and quotas of them, to each cluster"),
    ):
        kinds.add_argument(flag, dest="make", action="store_const", const=kind, default=random_scenario, help=text)
    options = parser.parse_args()
    gc.set_threshold(20_000)  # as the command line does
    make = partial(late_scenario, make=options.make) if options.late else options.make
    make = partial(scenario_of, restarts=options.restarts, grace=options.grace, make=make)
    if options.story is not None:
        return tell_story(make(options.story), whole=options.whole)
    if not (options.seeds or options.long):
        options.seeds, options.long = range(10_000), 100_000
    met = run_seeds(options.seeds, options.processes, make) if options.seeds else True
    return (run_long(options.long, options.long_seed) if options.long else True) and met


if __name__ == "__main__":
    sys.exit(not main())

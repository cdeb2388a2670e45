"""The long fault run: what a separate checker saw, and the schedulers' memory over time.

Usage: python -m bench.faults [MINUTES [SEED]]

A new leader starts with no state, which would hide a leak. So for the last third, leaders are left alone and only
requests, watches and agents fail.
"""

import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aliquot.sandbox.programs import install_programs
from tests.support.fault_run.churn import GRACE_SECONDS
from tests.support.fault_run.storm import Storm

NODES, AGENTS = 8, 2
JOBS_PER_SECOND = 1.2
LEASE_SECONDS = 10
PAUSE_SECONDS = 8
# A gang can be caught by a change of leader, whose successor then waits out its grace, and by the next fault too.
MAX_PARTLY_BOUND_SECONDS = 3 * (LEASE_SECONDS + 5 + GRACE_SECONDS)


@contextmanager
def kept_on_error() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="aliquot-"))
    print(f"The logs are in {folder}, and stay there if the run fails.")
    yield folder
    shutil.rmtree(folder)


def sample(storm: Storm, seconds: float) -> None:
    leader, report = storm.leader(), storm.report()
    sizes = [
        each.metric("process_resident_memory_bytes") for each in sorted(storm.schedulers, key=lambda s: s is not leader)
    ]
    mib = [f"{size / 2**20:.1f}" if size else "-" for size in sizes]
    terms = sum(entry["message"] == "scheduling" for entry in storm.logs())
    row = [f"{seconds / 60:.1f}", terms, *mib, report["counts"].get("bound", 0), report["holding"], report["waiting"]]
    print(*(f"{cell:>11}" for cell in row), flush=True)


def main(minutes: float = 20, seed: float = 1) -> None:
    with (
        kept_on_error() as folder,
        Storm(
            install_programs(),
            folder,
            nodes=NODES,
            agents=AGENTS,
            jobs_per_second=JOBS_PER_SECOND,
            lease_seconds=LEASE_SECONDS,
            seed=seed,
        ) as storm,
    ):
        print(
            *(
                f"{title:>11}"
                for title in ("minute", "term", "leader MiB", "standby MiB", "bound", "holding", "waiting")
            )
        )
        faults = itertools.cycle(
            [storm.expire_watches, storm.kill_leader, storm.pause_leader, storm.restart_api_server]
        )
        began = time.monotonic()
        while (seconds := time.monotonic() - began) < 60 * minutes:
            (next(faults) if seconds < 40 * minutes else storm.expire_watches)()
            storm.leader()
            storm.wait(PAUSE_SECONDS)
            storm.kill_agent()
            storm.wait(PAUSE_SECONDS)
            sample(storm, time.monotonic() - began)
        calm = time.monotonic()
        settled = storm.settle()
        print(f"\nSettled in {time.monotonic() - calm:.1f} s: {settled}")
        filled = storm.fill_every_place()
        print(f"Cards, devices and servers that could then be filled: {filled['holding']} of {storm.places}")
        print(f"Faults: {dict(storm.faults)}")
        logged = (entry for entry in storm.logs() if entry["message"] in ("bind failed", "evicted", "eviction stopped"))
        print(
            "Logged:",
            dict(Counter(" ".join(filter(None, map(e.get, ("message", "outcome", "action")))) for e in logged)),
        )
        failures = storm.failures()
        if settled["longest_partly_bound_seconds"] > MAX_PARTLY_BOUND_SECONDS:
            failures.append(f"a gang was partly bound for more than {MAX_PARTLY_BOUND_SECONDS} s")
        if failures:
            sys.exit("\n".join(map(str, failures)))
    print("No violation")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))

"""How well compute limits hold over a minute, under both ways in which a driver may credit an idle engine.

Usage: python -m bench.compute [RUNS]

First the agent's throttle paces simulated programs, in RUNS seeded runs for each load and each way. Then it paces real
processes under the shim on the stand-in driver, whose own clock tells what each got.
"""

import ctypes
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers.policy_file import Limit, Policy
from aliquot.agent.host.libraries import stand_in_folder
from aliquot.sandbox.driver import StandInCard, StandInDriver
from aliquot.selftest.container import Container
from tests.support.driver.pacing import Simulation, varies, waits

LIMITS = (30, 70)
KERNEL_SECONDS = ((0.005, 0.005), (0.02, 0.02), (0.001, 0.05), (0.05, 0.001)) * 2  # of each card's pair
SETTLING_SECONDS, MEASURED_SECONDS = 10, 60
MAX_POINTS = 5

STEADY, SHORT, LONG = waits((4, 0.005)), waits((200, 1e-4)), waits((1, 0.05))
WITH_TARGET = {
    "5 ms kernels": [(30, STEADY), (70, STEADY)],
    "20 ms kernels, 0.1 s of them queued": [(cores, waits((1, 0.02), ahead=0.08)) for cores in LIMITS],
    "0.1 ms beside 50 ms kernels": [(30, SHORT), (70, LONG)],
    "50 ms beside 0.1 ms kernels": [(30, LONG), (70, SHORT)],
}
WITHOUT_TARGET = {
    "20 ms kernels, 0.5 s of them queued": [(cores, waits((1, 0.02), ahead=0.5)) for cores in LIMITS],
    "Three containers that leave the card partly idle": [(10, STEADY), (20, LONG), (30, SHORT)],
    "Kernels that change size about every 2 s": [(cores, varies(0.005, 0.7, 2)) for cores in LIMITS],
    "Kernels that change size about every 20 s": [(cores, varies(0.005, 0.7, 20)) for cores in LIMITS],
}

Result = list[tuple[int, float, float]]  # for each container on a card: its limit, what it got, and what was reported


class Load(NamedTuple):
    uuid: str
    cores: int
    pid: int


def simulate(programs: list[tuple[int, object]], seed: int, to_last_user: bool) -> Result:
    """The containers start a few seconds apart, in either order. The driver makes five or six samples a second."""
    with tempfile.TemporaryDirectory() as name:
        simulation = Simulation(Path(name), seed, 1 / (5 + seed % 2), to_last_user)
        starts = [(simulation.add(cores), program) for cores, program in programs]
        for container, program in simulation.chance.sample(starts, len(starts)):
            simulation.run(simulation.chance.randint(1, 12) * PERIOD_SECONDS)
            container.start(program)
        simulation.run(SETTLING_SECONDS)
        ran = simulation.run(MEASURED_SECONDS)
    return list(zip([cores for cores, _ in programs], ran, simulation.reported, strict=True))


def watch(throttle: Throttle, driver: StandInDriver, loads: list[Load], seconds: float) -> list[tuple[float, float]]:
    """Step the throttle. Returns the percentage of that time that each load ran for, and that it was reported to."""
    began, before = time.monotonic(), [driver.busy_seconds(load.uuid, load.pid) for load in loads]
    reported, steps = [0.0] * len(loads), round(seconds / PERIOD_SECONDS)
    for step in range(1, steps + 1):
        time.sleep(max(began + step * PERIOD_SECONDS - time.monotonic(), 0))
        throttle.step({load.uuid for load in loads}, time.monotonic())
        for position, load in enumerate(loads):
            reported[position] += (throttle.busy(load.pid)[0] or 0) / steps
    ran = [driver.busy_seconds(load.uuid, load.pid) - then for load, then in zip(loads, before, strict=True)]
    elapsed = time.monotonic() - began
    return [(100 * each / elapsed, 100 * part) for each, part in zip(ran, reported, strict=True)]


def run_for_real(folder: Path, to_last_user: bool) -> list[Result]:
    uuids = [f"GPU-{uuid4()}" for _ in KERNEL_SECONDS]  # the stand-in seeds each card's samples from its UUID
    driver = StandInDriver.create(folder, [StandInCard(uuid, "Stand-in", 16000) for uuid in uuids])
    driver.set_idle_credit(to_last_user)
    os.environ["ALIQUOT_STAND_IN"] = driver.environment()["ALIQUOT_STAND_IN"]
    ctypes.CDLL(str(stand_in_folder() / "libnvidia-ml.so.1"))  # once loaded by its path, it answers to NVML's name
    with Nvml() as nvml, ExitStack() as stack:
        throttle, loads, workers = Throttle(nvml, lambda pid, _: pid), [], []
        for uuid, kernels in zip(uuids, KERNEL_SECONDS, strict=True):
            for cores, kernel_seconds in zip(LIMITS, kernels, strict=True):
                policy = Policy((Limit(uuid, 1 << 30),))
                container = stack.enter_context(Container(folder / str(len(loads)), policy, driver.environment([uuid])))
                worker = container.start()
                throttle.add(worker.pid, ThrottleSpec((uuid,), (cores,), container.policy_file, container.usage_file))
                loads.append(Load(uuid, cores, worker.pid))
                workers.append((worker, kernel_seconds))
        for worker, kernel_seconds in workers:
            worker.ask("start_work", 1, kernel_seconds)
        watch(throttle, driver, loads, SETTLING_SECONDS)
        shares = list(zip(loads, watch(throttle, driver, loads, MEASURED_SECONDS), strict=True))
    return [[(load.cores, *share) for load, share in shares if load.uuid == uuid] for uuid in uuids]


def show(name: str, results: list[Result]) -> bool:
    """Print a row. Returns whether every run was within the target."""
    held = sum(all(abs(ran - cores) <= MAX_POINTS for cores, ran, _ in result) for result in results)
    ranges = ", ".join(
        f"{runs[0][0]}: {min(ran for _, ran, _ in runs):.1f} to {max(ran for _, ran, _ in runs):.1f}"
        for runs in zip(*results, strict=True)
    )
    error = max(abs(ran - reported) for result in results for _, ran, reported in result)
    print(f"| {name} | {held} of {len(results)} | {ranges} | {error:.1f} |", flush=True)
    return held == len(results)


def main() -> int:
    seeds, ways = range(int(sys.argv[1]) if len(sys.argv) > 1 else 50), (False, True)
    print(f"| Load | Runs within {MAX_POINTS} points | What each limit got | Largest error of reported use |")
    held = {
        name: show(name, [simulate(programs, seed, way) for seed in seeds for way in ways])
        for name, programs in (WITH_TARGET | WITHOUT_TARGET).items()
    }
    with tempfile.TemporaryDirectory() as name:
        for way, owner in zip(ways, ("nobody", "its last user"), strict=True):
            title = f"Real processes, an idle engine credited to {owner}"
            held[title] = show(title, run_for_real(Path(name) / str(way), way))
    missed = [name for name, holds in held.items() if not holds and name not in WITHOUT_TARGET]
    print(f"target: every run of the first {len(WITH_TARGET)} loads and of real processes; missed: {missed or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

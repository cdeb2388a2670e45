"""The shim's keeping of a pace, and real processes under the agent's throttle."""

import struct
import subprocess
import sys
import time

import pytest

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers.policy_file import Limit, Policy, write_pace, write_policy
from aliquot.selftest.container import Container
from aliquot.selftest.cuda import OUT
from tests.support.driver.gpus import LIMIT, UUIDS
from tests.support.driver.pacing import BURST_SECONDS
from tests.support.driver.virtual_clock import run_on_virtual_clock

SLOW = 4_000_000_000  # a pace that no test could wait out many times


def launches(worker):
    """Each way to launch, with how many kernels it stands for."""
    kernel, stream = worker.ask("kernel"), worker.call("cuStreamCreate", OUT, 0)
    worker.call("cuStreamBeginCapture_v2", stream, 0)
    for _ in range(3):
        worker.ask("spin", 0, stream)
    child, graph = worker.call("cuStreamEndCapture", stream, OUT), worker.call("cuGraphCreate", OUT, 0)
    for _ in range(2):
        worker.call("cuGraphAddChildGraphNode", OUT, graph, 0, 0, child)
    for suffix in ("", "_ptsz"):
        yield 1, f"cuLaunchKernel{suffix}", (kernel, *[1] * 6, 0, 0, 0, 0)
        yield 1, f"cuLaunchCooperativeKernel{suffix}", (kernel, *[1] * 6, 0, stream, 0)
        yield 1, f"cuLaunchKernelEx{suffix}", (bytes(56), kernel, 0, 0)
        for symbol in ("cuGraphInstantiate", "cuGraphInstantiate_v2", f"cuGraphInstantiateWithParams{suffix}"):
            yield 6, f"cuGraphLaunch{suffix}", (worker.call(symbol, OUT, graph, 0, 0, 0), 0)
    yield 1, "cuLaunch", (kernel,)
    yield 1, "cuLaunchGrid", (kernel, 1, 1)
    yield 1, "cuLaunchGridAsync", (kernel, 1, 1, stream)
    yield 2, "cuLaunchCooperativeKernelMultiDevice", (2 * struct.pack("Q7IQQ", kernel, *[1] * 7, stream, 0), 2, 0)


def set_next_turn(container, seconds_ahead):
    with container.usage_file.open("r+b", buffering=0) as file:
        file.seek(72)
        file.write(struct.pack("Q", time.monotonic_ns() + round(seconds_ahead * 1e9)))


def seconds_of(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


@pytest.mark.parametrize("cards", [1, 2])
def test_every_launch_is_counted_and_waits_for_its_turn(cards, new_container, either_build):
    container = new_container(dict.fromkeys(range(cards), LIMIT), **either_build)
    worker = container.start()
    write_pace(container.policy_file, 0, 1000)
    for kernels, symbol, arguments in launches(worker):
        before, began = container.usage().launches, time.monotonic()
        set_next_turn(container, 0.02)
        worker.call(symbol, *arguments)
        assert time.monotonic() - began >= 0.02, symbol
        assert container.usage().launches - before == kernels, symbol


def test_idle_time_buys_only_a_short_burst(container, worker):
    write_pace(container.policy_file, 0, 10_000_000)
    set_next_turn(container, -30)
    assert seconds_of(lambda: [worker.ask("spin", 0) for _ in range(61)]) >= 0.6 - BURST_SECONDS


def test_a_torn_pace_is_passed_over(container, worker):
    write_pace(container.policy_file, 0, 1000)
    worker.ask("spin", 0)
    with container.policy_file.open("r+b") as file:
        file.seek(48)
        file.write(bytes(4))
    assert seconds_of(lambda: (set_next_turn(container, 0.1), worker.ask("spin", 0))) >= 0.1


@pytest.mark.parametrize("case", ["captured", "report-only", "implausible", "lifted"])
def test_a_launch_that_should_not_wait_does_not(case, container, worker):
    stream = worker.call("cuStreamCreate", OUT, 0)
    write_pace(container.policy_file, 0, SLOW)
    set_next_turn(container, 1e6 if case == "implausible" else 50)
    if case == "captured":
        worker.call("cuStreamBeginCapture_v2", stream, 0)
    if case == "report-only":
        write_policy(container.policy_file, container.policy._replace(report_only=True))
    worker.send("spin", 0, stream)
    if case == "lifted":
        time.sleep(0.1)
        write_pace(container.policy_file, 0, 0)
    assert seconds_of(worker.receive) < 25


SETTLING_SECONDS, MEASURED_SECONDS = 10, 60  # as the target in docs/compute.md has them
LOAD = """
import ctypes, os, signal, sys
from aliquot.selftest.cuda import OUT, Cuda
cuda, ordinal, kind, seconds = Cuda(), int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
if kind == "forked":
    os.fork() and os.fork()
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: end with the parent
cuda.use(ordinal)
os.write(1, b"%d\\n" % os.getpid())
if kind != "graph":
    cuda.keep_busy(1, lambda: False, seconds)
stream = cuda.call("cuStreamCreate", OUT, 0)
cuda.call("cuStreamBeginCapture_v2", stream, 0)
for _ in range(20):
    cuda.spin(seconds, stream)
graph = cuda.call("cuGraphInstantiateWithFlags", OUT, cuda.call("cuStreamEndCapture", stream, OUT), 0)
while True:
    cuda.call("cuGraphLaunch", graph, stream)
    cuda.synchronize()
"""
LOADS = [  # card, limit, kind, seconds a kernel
    (0, 30, "plain", 0.005),
    (0, 70, "plain", 0.005),
    (1, 30, "plain", 0.0005),
    (2, 40, "plain", 0.1),
    (3, 50, "graph", 0.002),
    (4, 20, "forked", 0.01),
]
PROCESSES = {"plain": 1, "graph": 1, "forked": 3}


def start(container, card, kind, kernel_seconds):
    """Start a load, and return its PIDs."""
    command = [sys.executable, "-c", LOAD, str(card), kind, str(kernel_seconds)]
    process = subprocess.Popen(command, env=container.environment, stdout=subprocess.PIPE)
    return [int(process.stdout.readline()) for _ in range(PROCESSES[kind])]


def shares(driver, folder):
    """The percentage of its card's time that each load gets under the agent's throttle."""
    loads, owners = [], {}
    with Nvml() as nvml:
        throttle = Throttle(nvml, lambda pid, now: owners.get(pid))
        for number, (card, cores, kind, kernel_seconds) in enumerate(LOADS):
            container = Container(folder / str(number), Policy((Limit(UUIDS[card], LIMIT),)), {})
            pids = start(container, card, kind, kernel_seconds)
            owners |= dict.fromkeys(pids, number)
            loads.append((UUIDS[card], pids))
            files = container.policy_file, container.usage_file
            throttle.add(number, ThrottleSpec((UUIDS[card],), (cores,), *files, always_paced=card > 0))

        def busy_seconds_after(seconds):
            for _ in range(round(seconds / PERIOD_SECONDS)):
                time.sleep(PERIOD_SECONDS)
                throttle.step(UUIDS, time.monotonic())
            return [sum(driver.busy_seconds(uuid, pid) for pid in pids) for uuid, pids in loads]

        before, after = busy_seconds_after(SETTLING_SECONDS), busy_seconds_after(MEASURED_SECONDS)
    return [100 * (now - then) / MEASURED_SECONDS for now, then in zip(after, before, strict=True)]


def test_real_processes_settle_within_five_points_of_their_limits(tmp_path):
    got = run_on_virtual_clock(shares, sum(PROCESSES[kind] for _, _, kind, _ in LOADS), tmp_path)
    assert got == pytest.approx([cores for _, cores, _, _ in LOADS], abs=5)

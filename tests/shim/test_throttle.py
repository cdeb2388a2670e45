"""The agent's pace, and the shim's keeping of it."""

import struct
import subprocess
import sys
import time

import pytest

from aliquot.agent.policy_file import read_pace, write_pace, write_policy
from aliquot.agent.throttle import PERIOD_SECONDS, Pacer, Throttle
from aliquot.selftest.cuda import OUT
from tests.support.gpus import LIMIT, UUIDS
from tests.support.pacing import BURST_SECONDS, Simulation

SLOW = 4_000_000_000  # a pace that no test could wait out many times


@pytest.mark.parametrize("cores", [10, 30, 70, 95])
@pytest.mark.parametrize("kernels", [(2000, 5e-6), (20, 0.005), (1, 0.2)], ids=["5us", "5ms", "200ms"])
def test_the_pace_settles_on_the_limit(cores, kernels):
    simulation = Simulation(Pacer(cores))
    simulation.run(5, kernels)
    assert simulation.run(30, kernels) == pytest.approx(cores / 100, abs=0.02)


@pytest.mark.parametrize("cores", [30, 70])
@pytest.mark.parametrize(
    "phases",
    [[(1, 1)], [(100, 1e-4), (1, 1)], [(3000, 2e-5), (40, 0.02)], [(50000, 4e-5), (100, 0.02)]],
    ids=["one-second", "long-tail", "two-phases", "long-phases"],
)
def test_uneven_kernels_get_their_share_over_time(cores, phases):
    simulation = Simulation(Pacer(cores))
    simulation.run(20, *phases)
    assert simulation.run(120, *phases) == pytest.approx(cores / 100, abs=0.03)


@pytest.mark.parametrize("cores", [30, 70, 90])
def test_a_program_that_never_waits_for_the_card_settles_once_its_queue_has_run(cores):
    simulation, endless = Simulation(Pacer(cores)), (10**9, 0.02)
    simulation.run(60, endless)
    assert [simulation.run(10, endless) for _ in range(6)] == pytest.approx([cores / 100] * 6, abs=0.02)


@pytest.mark.parametrize(("before", "after"), [((1000, 1e-5), (5, 0.02)), ((1, 0.1), (100, 1e-4))])
def test_the_pace_follows_a_change_of_kernels(before, after):
    simulation = Simulation(Pacer(30))
    simulation.run(20, before)
    simulation.run(15, after)
    assert simulation.run(10, after) == pytest.approx(0.3, abs=0.05)


def test_nothing_winds_up_while_idle_and_with_no_samples_there_is_no_limit():
    simulation = Simulation(Pacer(30))
    simulation.run(20, (10, 0.01))
    simulation.run(200)
    assert simulation.run(3, (10, 0.01)) < 0.4
    simulation.pacer.step(PERIOD_SECONDS, None, 10)
    assert simulation.pacer.pace == 0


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


def test_idle_time_buys_only_a_short_burst_and_the_pace_outlives_the_agent(container, worker):
    write_pace(container.policy_file, 0, 10_000_000)
    set_next_turn(container, -30)
    assert seconds_of(lambda: [worker.ask("spin", 0) for _ in range(61)]) >= 0.6 - BURST_SECONDS
    Throttle(container.policy_file, container.usage_file, [30]).step(0, [0.3])
    assert read_pace(container.policy_file, 0) == 10_000_000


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


LOAD = """
import os, sys
from aliquot.selftest.cuda import OUT, Cuda
cuda, ordinal, kind, seconds = Cuda(), int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
parent = os.getppid()
if kind == "forked" and (first := os.getpid()) and not (os.fork() and os.fork()):
    parent = first
cuda.use(ordinal)
os.write(1, b"%d\\n" % os.getpid())
if kind != "graph":
    cuda.keep_busy(1, lambda: os.getppid() != parent, seconds)
    sys.exit()
stream = cuda.call("cuStreamCreate", OUT, 0)
cuda.call("cuStreamBeginCapture_v2", stream, 0)
for _ in range(20):
    cuda.spin(seconds, stream)
graph = cuda.call("cuGraphInstantiateWithFlags", OUT, cuda.call("cuStreamEndCapture", stream, OUT), 0)
while os.getppid() == parent:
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


def test_real_processes_settle_within_five_points_of_their_limits(new_container, driver, nvml, request):
    loads = []
    for card, cores, kind, kernel_seconds in LOADS:
        container = new_container({card: LIMIT})
        command = [sys.executable, "-c", LOAD, str(card), kind, str(kernel_seconds)]
        process = subprocess.Popen(command, env=container.environment, stdout=subprocess.PIPE)
        request.addfinalizer(lambda process=process: (process.kill(), process.communicate()))
        pids = [int(process.stdout.readline()) for _ in range(3 if kind == "forked" else 1)]
        loads.append((UUIDS[card], pids, Throttle(container.policy_file, container.usage_file, [cores])))

    def shares_after(seconds):
        def ran():
            return [sum(driver.busy_seconds(uuid, pid) for pid in pids) for uuid, pids, _ in loads]

        began, before = time.monotonic(), ran()
        while time.monotonic() < began + seconds:
            time.sleep(PERIOD_SECONDS)
            busy = {uuid: nvml.busy_by_pid(uuid) for uuid in UUIDS}
            for uuid, pids, throttle in loads:
                throttle.step(time.monotonic(), [sum(busy[uuid].get(pid, 0) for pid in pids)])
        return [100 * (now - then) / (time.monotonic() - began) for now, then in zip(ran(), before, strict=True)]

    shares_after(5)
    assert shares_after(5) == pytest.approx([cores for _, cores, _, _ in LOADS], abs=5)

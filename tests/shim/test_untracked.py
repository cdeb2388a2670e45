"""Memory that the shim cannot see counts against its own container, and never against a neighbour."""

import ctypes
import os
import select
import struct
import threading
import time

import pytest

from aliquot.agent.containers.policy_file import NO_LIMIT, write_measurement
from aliquot.sandbox.driver import CONTEXT_BYTES
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT
from aliquot.selftest.routes import STEP
from tests.support.driver.gpus import LIMIT, MIB, NODE_BYTES, ROOM, UUIDS, is_refused, run

STACK, HEAP = 0, 2
THREADS = CONTEXT_BYTES // 2048
IN_MODIFY = 2


class Agent(threading.Thread):
    """Stands for the agent. It measures only when it is asked, so nothing here passes by the luck of a round."""

    def __init__(self, nvml):
        super().__init__()
        self.requests, self.answers = 0, True
        self._nvml, self._libc, self._watched = nvml, ctypes.CDLL(None), {}
        self._events, self._stop_asked = self._libc.inotify_init1(os.O_CLOEXEC), os.eventfd(0)

    def watch(self, container):
        self._watched[self._libc.inotify_add_watch(self._events, bytes(container.usage_file), IN_MODIFY)] = container
        return container

    def measure(self, container):
        began, by_pid = time.monotonic_ns(), self._nvml.memory(UUIDS[0]).by_pid
        held = sum(by_pid.get(worker.pid, 0) for worker in container.workers)
        write_measurement(container.policy_file, 0, 1, max(held - container.usage().used_bytes, 0), began)

    def run(self):
        while self._stop_asked not in select.select([self._events, self._stop_asked], [], [])[0]:
            for watch, *_ in struct.iter_unpack("iIII", os.read(self._events, 4096)):
                self.requests += 1
                if self.answers:
                    self.measure(self._watched[watch])

    def stop(self):
        os.eventfd_write(self._stop_asked, 1)
        self.join()
        os.close(self._events)
        os.close(self._stop_asked)


@pytest.fixture
def agent(nvml):
    agent = Agent(nvml)
    agent.start()
    yield agent
    agent.stop()


@pytest.fixture
def container(new_container, agent):
    return agent.watch(new_container(measured=True))


def free_bytes(worker):
    return worker.call("cuMemGetInfo_v2", OUT, OUT)[0]


def load(worker, size):
    return worker.call("cuModuleLoadData", OUT, ptx(size))


def take_unseen(container, size):
    """Memory that passes no hook at all, as code that is loaded at its first launch. Returns the process."""
    unseen = container.start(LD_PRELOAD="")
    routes.plain(unseen, size - CONTEXT_BYTES)
    return unseen


def ptx(size):
    arrays = f".global .align 16 .b8 table[{size - 1}];\n.visible .global .b8 flag[1];"
    return f".version 6.0\n{arrays}\n.entry load() {{ .local .b8 own[64]; ld.global.b8 a, [table]; }}".encode()


def by_loading(symbol, unload="cuModuleUnload", from_file=False):
    def hide(worker, size, folder):
        (path := folder / "module.ptx").write_bytes(ptx(size))
        module = worker.call(symbol, OUT, bytes(path) if from_file else ptx(size), *[0] * 6)
        return lambda: worker.call(unload, module)

    return hide


def by_limit(limit, threads):
    def hide(worker, size, _folder):
        before = worker.call("cuCtxGetLimit", OUT, limit)
        worker.call("cuCtxSetLimit", limit, before + size // threads)
        return lambda: worker.call("cuCtxSetLimit", limit, before)

    return hide


def by_instantiating(symbol, *arguments):
    def hide(worker, size, _folder):
        stream = worker.call("cuStreamCreate", OUT, 0)
        worker.call("cuStreamBeginCapture_v2", stream, 0)
        for _ in range(16):
            worker.ask("spin", 0, stream)
        child, graph = worker.call("cuStreamEndCapture", stream, OUT), worker.call("cuGraphCreate", OUT, 0)
        children, kernels = divmod(size // NODE_BYTES, 17)
        for inner in [child] * children + [worker.call("cuGraphCreate", OUT, 0)] * kernels:
            worker.call("cuGraphAddChildGraphNode", OUT, graph, 0, 0, inner)
        instance = worker.call(symbol, OUT, graph, *arguments)
        return lambda: worker.call("cuGraphExecDestroy", instance)

    return hide


# Each makes the driver take that many bytes, and returns how to give them back.
WAYS = {
    "module": by_loading("cuModuleLoadData"),
    "module-options": by_loading("cuModuleLoadDataEx"),
    "fat-binary": by_loading("cuModuleLoadFatBinary"),
    "module-file": by_loading("cuModuleLoad", from_file=True),
    "library": by_loading("cuLibraryLoadData", "cuLibraryUnload"),
    "library-file": by_loading("cuLibraryLoadFromFile", "cuLibraryUnload", from_file=True),
    "stack": by_limit(STACK, THREADS),
    "heap": by_limit(HEAP, 1),
    "graph": by_instantiating("cuGraphInstantiateWithFlags", 0),
    "graph-log": by_instantiating("cuGraphInstantiate_v2", 0, 0, 0),
    "graph-options": by_instantiating("cuGraphInstantiateWithParams_ptsz", struct.pack("32x")),
}


@pytest.mark.parametrize("hide", WAYS.values(), ids=WAYS)
def test_the_stand_in_takes_memory_that_the_shim_does_not_count(hide, container, worker, driver, tmp_path):
    undo = hide(worker, 4 * MIB, tmp_path)
    assert (container.usage().used_bytes, driver.used_bytes(UUIDS[0])) == (CONTEXT_BYTES, CONTEXT_BYTES + 4 * MIB)
    undo()
    assert driver.used_bytes(UUIDS[0]) == CONTEXT_BYTES


def test_of_eight_slices_that_load_code_and_fill_what_is_shown_each_gets_its_whole_grant(new_container, agent, driver):
    grant, code = 2000 * MIB, 104 * MIB
    for _ in range(8):
        container = agent.watch(new_container({0: grant}, measured=True))
        worker = container.start()
        load(worker, code)
        assert free_bytes(worker) == grant - CONTEXT_BYTES - code
        routes.plain(worker, grant - CONTEXT_BYTES - code)
        assert is_refused(routes.plain, worker, 1)
        assert container.usage().driver_refusals == 0
    assert driver.used_bytes(UUIDS[0]) == driver.peak_bytes(UUIDS[0]) == 8 * grant == 16000 * MIB


@pytest.mark.parametrize("hide", WAYS.values(), ids=WAYS)
def test_a_full_slice_refuses_it_and_is_left_as_it_was(hide, container, worker, driver, tmp_path):
    routes.plain(worker, ROOM - 3 * MIB)
    assert is_refused(hide, worker, 4 * MIB, tmp_path)
    assert is_refused(hide, worker, 4 * MIB, tmp_path)
    assert (driver.used_bytes(UUIDS[0]), container.usage().refusals) == (LIMIT - 3 * MIB, 2)
    assert f"refused: request={4 * MIB} used={LIMIT - 3 * MIB} limit={LIMIT} " in container.log()[0]
    undo = hide(worker, 3 * MIB, tmp_path)
    assert free_bytes(worker) == 0
    undo()
    assert free_bytes(worker) == 3 * MIB


def test_idle_memory_makes_room_for_code(worker, driver):
    pointer = worker.call("cuMemAllocAsync", OUT, ROOM, 0)
    worker.call("cuMemFreeAsync", pointer, 0)
    load(worker, STEP)
    assert driver.used_bytes(UUIDS[0]) == CONTEXT_BYTES + STEP


@pytest.mark.parametrize("take", [routes.plain, routes.handle, routes.array, routes.default_pool])
def test_an_allocation_counts_it_at_once_and_no_longer_than_it_lasts(take, new_container, agent, either_build):
    container = agent.watch(new_container(measured=True, **either_build))
    worker = container.start()
    routes.plain(worker, 1)()
    unseen = take_unseen(container, STEP)
    assert is_refused(take, worker, ROOM)
    assert f" used={CONTEXT_BYTES + STEP} " in container.log()[0]
    take(worker, ROOM - STEP)
    unseen.kill()
    take(worker, STEP)
    assert container.usage().refusals == 1


def test_small_allocations_stop_at_the_limit(container, worker, driver):
    load(worker, 10 * MIB)
    routes.plain(worker, ROOM - 10 * MIB - 3000)
    for _ in range(3):
        routes.plain(worker, 1000)
    assert is_refused(routes.plain, worker, 1000)
    assert driver.peak_bytes(UUIDS[0]) == LIMIT


def test_every_process_is_shown_it_through_cuda_and_nvml(container, worker):
    watcher = container.start(None)
    assert watcher.ask("nvml_memory", UUIDS[0]) == [(LIMIT, ROOM, CONTEXT_BYTES)] * 2
    take_unseen(container, STEP)
    assert watcher.ask("nvml_memory", UUIDS[0]) == [(LIMIT, ROOM - STEP, CONTEXT_BYTES + STEP)] * 2
    take_unseen(container, STEP)
    assert worker.call("cuMemGetInfo", OUT, OUT) == (ROOM - 2 * STEP, LIMIT)
    take_unseen(container, STEP)
    assert free_bytes(container.start()) == ROOM - 3 * STEP - CONTEXT_BYTES


def test_a_neighbour_neither_costs_it_anything_nor_hides_what_it_took(container, worker, new_container):
    neighbour = new_container({0: 9 * LIMIT}).start()
    assert free_bytes(worker) == ROOM
    free = routes.plain(neighbour, 8 * LIMIT)
    routes.plain(worker, ROOM)()
    take_unseen(container, STEP)
    free()
    assert (free_bytes(worker), container.log()) == (ROOM - STEP, [])


def test_the_agent_is_asked_only_when_it_matters(container, worker, agent, new_container):
    for take in (routes.plain, routes.handle, routes.default_pool):
        take(worker, ROOM)()
        assert free_bytes(worker) == ROOM
    assert is_refused(routes.plain, worker, ROOM + 1)
    load(worker, MIB)
    routes.plain(new_container().start(), STEP)
    routes.plain(worker, STEP)
    assert agent.requests == 0
    assert free_bytes(worker) == free_bytes(worker) == ROOM - STEP - MIB
    assert is_refused(routes.plain, worker, ROOM)
    assert agent.requests == 1
    load(worker, MIB)
    routes.plain(worker, STEP)
    agent.measure(container)  # as it does every two seconds
    assert (free_bytes(worker), agent.requests) == (ROOM - 2 * STEP - 2 * MIB, 1)


@pytest.mark.parametrize("scenario", ["racing_threads", "fork_under_load"])
def test_threads_that_ask_at_once_keep_the_count(scenario, program, new_container, agent, either_build):
    new_container().start()  # so that there is something to ask about
    container = agent.watch(new_container(measured=True, **either_build))
    done = run([program, scenario], container.environment)
    assert all("refused" in line for line in done.stderr.splitlines())
    assert agent.requests > 0


def test_a_silent_agent_is_waited_for_once_and_again_after_it_has_measured(container, worker, agent):
    agent.answers = False
    load(worker, STEP)
    assert free_bytes(worker) == ROOM
    assert free_bytes(container.start()) == ROOM - CONTEXT_BYTES
    routes.plain(worker, ROOM - CONTEXT_BYTES)()
    assert agent.requests == 1
    [line] = container.log()
    assert line.startswith("aliquot: the agent did not measure")
    agent.answers = True
    agent.measure(container)
    load(worker, STEP)
    assert (free_bytes(worker), agent.requests) == (ROOM - CONTEXT_BYTES - 2 * STEP, 2)


def test_a_measurement_from_before_a_reboot_is_not_taken_for_an_answer(container, worker):
    write_measurement(container.policy_file, 0, 1, STEP, time.monotonic_ns() + 10**15)
    routes.plain(worker, ROOM)
    assert container.log() == []


def test_a_torn_measurement_leaves_the_last_one(new_container):
    container = new_container(measured=True, report_only=True)
    worker = container.start()
    write_measurement(container.policy_file, 0, 1, STEP, 1)
    routes.plain(worker, ROOM)()
    with container.policy_file.open("r+b") as file:
        file.seek(-24, os.SEEK_END)
        file.write(bytes(8))
    routes.plain(worker, ROOM)()
    routes.plain(worker, ROOM - STEP)
    assert container.usage().overruns == 2


@pytest.mark.parametrize(
    "policy",
    [{}, {"measured": True, "report_only": True}, {"measured": True, "limits": {0: NO_LIMIT}}],
    ids=["not-measured", "report-only", "no-limit"],
)
def test_where_it_is_not_enforced_nothing_is_asked_or_refused(policy, new_container, agent):
    container = agent.watch(new_container(**policy))
    worker = container.start()
    load(worker, LIMIT)
    free_bytes(worker)
    routes.plain(worker, ROOM)
    load(worker, LIMIT)
    assert (agent.requests, container.log()) == (0, [])


def test_a_capture_outlives_measurements_and_a_refusal(container, worker, agent):
    stream = worker.call("cuStreamCreate", OUT, 0)
    worker.call("cuStreamBeginCapture_v2", stream, 0)
    worker.ask("spin", 0, stream)
    load(worker, STEP)
    routes.handle(worker, ROOM - STEP)
    assert is_refused(load, worker, MIB)
    assert free_bytes(worker) == 0
    assert worker.call("cuStreamEndCapture", stream, OUT)
    assert agent.requests > 0

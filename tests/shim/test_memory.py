"""Every way to take memory is counted, refused at the limit, and credited when it ends."""

import random
import struct
import sys

import pytest

from aliquot.agent.containers.policy_file import write_policy
from aliquot.sandbox.driver import CONTEXT_BYTES
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT, OUT_OF_MEMORY, CudaError, Out
from aliquot.selftest.routes import STEP, placement
from tests.support.driver.gpus import LIMIT, MIB, NODE_BYTES, ROOM, UUIDS, error_of, is_refused, run

BYTE, FLOAT = 0x01, 0x20
LAYERED, SPARSE, DEFERRED = 0x01, 0x40, 0x80
ON_HOST = struct.pack("4i72x", 1, 0, 2, 0)
KEEP_ALL = struct.pack("Q", 2**64 - 1)


def shape(width, height=0, depth=0, kind=BYTE, channels=1, flags=0):
    return struct.pack("3Q4I", width, height, depth, kind, channels, flags, 0)


def by_calls(symbol, free, arguments):
    def take(worker, size):
        answer = worker.call(symbol, OUT, *arguments(size))
        return lambda: worker.call(free, answer[0] if isinstance(answer, tuple) else answer)

    return take


def from_pool(suffix):
    def take(worker, size):
        pool = worker.call("cuDeviceGetDefaultMemPool", OUT, 0)
        pointer = worker.call(f"cuMemAllocFromPoolAsync{suffix}", OUT, size, pool, 0)
        return lambda: (worker.call("cuMemFree_v2", pointer), worker.call("cuMemPoolTrimTo", pool, 0))

    return take


ROUTES = {
    **{take.__name__: take for take in routes.ROUTES.values() if take is not routes.graph},
    "32-bit": by_calls("cuMemAlloc", "cuMemFree", lambda size: [size]),
    "32-bit-pitched": by_calls("cuMemAllocPitch", "cuMemFree", lambda size: [OUT, 1000, size // 1024, 4]),
    "32-bit-array": by_calls("cuArrayCreate", "cuArrayDestroy", lambda size: [struct.pack("4I", size, 0, BYTE, 1)]),
    "32-bit-3d": by_calls(
        "cuArray3DCreate", "cuArrayDestroy", lambda size: [struct.pack("6I", size // 64, 4, 4, FLOAT, 1, 0)]
    ),
    "3d": by_calls("cuArray3DCreate_v2", "cuArrayDestroy", lambda size: [shape(size // 64, 4, 2, FLOAT, 2)]),
    "mipmapped": by_calls("cuMipmappedArrayCreate", "cuMipmappedArrayDestroy", lambda size: [shape(size), 1]),
    "async": by_calls("cuMemAllocAsync", "cuMemFree_v2", lambda size: [size, 0]),
    "from-pool": from_pool(""),
    "from-pool-per-thread": from_pool("_ptsz"),
}


@pytest.fixture
def held(container, driver):
    """What the container holds beside one context. The shim and the driver must agree on it, but for graphs' nodes."""

    def held(nodes=0):
        assert container.usage().used_bytes == driver.used_bytes(UUIDS[0]) - nodes * NODE_BYTES
        return container.usage().used_bytes - CONTEXT_BYTES

    return held


@pytest.mark.parametrize("take", ROUTES.values(), ids=ROUTES)
def test_a_route_fills_the_slice_and_not_one_byte_more(take, container, worker, held):
    free_byte = routes.plain(worker, 1)
    assert is_refused(take, worker, ROOM)
    assert (held(), container.usage().refusals) == (1, 1)
    free_byte()
    free = take(worker, ROOM)
    assert held() == ROOM
    assert is_refused(routes.plain, worker, 1)
    free()
    worker.ask("synchronize")
    assert held() == 0


def test_a_refusal_logs_one_line_with_its_figures(container, worker):
    routes.plain(worker, 1000)
    assert is_refused(routes.plain, worker, ROOM)
    figures = f"request={ROOM} used={CONTEXT_BYTES + 1000} limit={LIMIT} card={UUIDS[0]} call=cuMemAlloc_v2"
    assert container.log() == [f"aliquot: GPU memory refused: {figures}"]


def test_sizes_that_overflow_are_refused(container, worker, held):
    most = 2**64 - 1
    calls = [
        ("cuMemAlloc_v2", OUT, most),
        ("cuMemAlloc_v2", OUT, most - CONTEXT_BYTES + 1),
        ("cuMemAllocPitch_v2", OUT, OUT, 2**32, 2**32, 4),
        ("cuArray3DCreate_v2", OUT, shape(2**32, 2**16, 2**16)),
        ("cuArray3DCreate_v2", OUT, shape(2**61, 1, 1)),
        ("cuMemAllocAsync", OUT, most, 0),
        ("cuMemCreate", OUT, most, placement(), 0),
    ]
    assert all(is_refused(worker.call, *call) for call in calls)
    assert (held(), container.usage().refusals) == (0, len(calls))


@pytest.mark.parametrize(
    ("symbol", "take"),
    [
        ("cuMemAlloc_v2", routes.plain),
        ("cuMemAllocPitch_v2", routes.pitched),
        ("cuArrayCreate_v2", routes.array),
        ("cuMemCreate", routes.handle),
        ("cuMemAllocAsync_ptsz", routes.default_pool),
    ],
)
def test_what_the_driver_refuses_is_told_of_and_not_charged(symbol, take, container, worker, driver, held):
    driver.fail(UUIDS[0], symbol, OUT_OF_MEMORY)
    assert is_refused(take, worker, STEP)
    assert (held(), container.usage().refusals, container.usage().driver_refusals) == (0, 0, 1)
    [line] = container.log()
    assert line.startswith("aliquot: GPU memory within the limit, denied by the driver: request=")
    assert line.endswith(f" used={CONTEXT_BYTES} limit={LIMIT} card={UUIDS[0]} call={symbol}")


def test_a_card_that_an_outsider_has_filled_is_told_of_whatever_fails_on_it(container, worker):
    module = b".global .b8 table[%d];"
    assert is_refused(worker.call, "cuModuleLoadData", OUT, module % (16000 * MIB))
    assert container.log() == []  # that would have failed in any case
    routes.plain(container.start(LD_PRELOAD=""), 15990 * MIB)
    assert is_refused(routes.plain, worker, STEP)
    assert is_refused(routes.graph, worker, STEP)
    assert is_refused(worker.call, "cuModuleLoadData", OUT, module % STEP)
    told = [(line.split("request=")[1].split()[0], line.split("call=")[1]) for line in container.log()]
    assert told == [(str(STEP), "cuMemAlloc_v2"), ("0", "cuGraphLaunch"), ("0", "cuModuleLoadData")]
    assert (container.usage().refusals, container.usage().driver_refusals) == (0, 3)


def test_padding_that_the_shim_refuses_is_not_put_down_to_the_driver(container, worker):
    assert is_refused(worker.call, "cuMemAllocPitch_v2", OUT, OUT, 1, ROOM // 256, 4)
    assert (container.usage().refusals, container.usage().driver_refusals) == (1, 0)


def test_only_a_free_that_succeeds_is_credited_and_only_once(worker, driver, held):
    routes.plain(worker, 100)
    free = routes.plain(worker, 1000)
    driver.fail(UUIDS[0], "cuMemFree_v2", 700)
    assert (error_of(free), held()) == (700, 1100)
    driver.fail(UUIDS[0], "cuMemFree_v2", 0)
    free()
    assert (error_of(free), error_of(worker.call, "cuMemFree_v2", 12345), held()) == (1, 1, 100)


def test_with_no_context_the_driver_gives_the_error(container):
    worker = container.start(None)
    assert error_of(routes.plain, worker, 1) == 3
    worker.call("cuInit", 0)
    assert (error_of(routes.plain, worker, 1), container.usage().used_bytes) == (201, 0)


@pytest.mark.parametrize(
    ("array", "levels", "size"),
    [
        (shape(64, 32, kind=FLOAT, channels=4), 3, (64 * 32 + 32 * 16 + 16 * 8) * 16),
        (shape(8, 2, 4), 4, 64 + 8 + 2 + 1),
        (shape(8, 8, 5, flags=LAYERED), 2, (64 + 16) * 5),
        (shape(2**20, 2**20, flags=SPARSE), 1, 0),
        (shape(2**20, 2**20, flags=DEFERRED), 1, 0),
    ],
    ids=["levels", "volume", "layers", "sparse", "deferred"],
)
def test_an_array_is_charged_by_its_shape(array, levels, size, worker, held):
    worker.call("cuMipmappedArrayCreate", OUT, array, levels)
    assert held() == size


def test_a_handle_lasts_while_it_is_referenced_or_mapped(worker, held):
    first, second = (worker.call("cuMemCreate", OUT, STEP, placement(), 0) for _ in range(2))
    start = worker.call("cuMemAddressReserve", OUT, 2**40, 0, 0, 0)
    for place, handle in ((0, first), (1, second), (3, second)):
        worker.call("cuMemMap", start + place * STEP, STEP, 0, handle, 0)
    for handle in (first, second):
        worker.call("cuMemRelease", handle)
    retained = worker.call("cuMemRetainAllocationHandle", OUT, start + 100)
    assert held() == 2 * STEP
    worker.call("cuMemUnmap", start, 4 * STEP)
    assert held() == STEP
    worker.call("cuMemRelease", retained)
    assert held() == 0


@pytest.mark.parametrize("ending", ["unmap", "destroy"])
def test_a_tile_of_a_sparse_array_keeps_its_handle(ending, worker, held):
    array = worker.call("cuArray3DCreate_v2", OUT, shape(4096, 4096, flags=SPARSE))
    handle = worker.call("cuMemCreate", OUT, STEP, placement(), 0)

    def tile(operation):
        return struct.pack("iQi4x8IiiQQ4I", 0, array, 0, *[0] * 5, 64, 64, 1, operation, 0, handle, 0, 1, 0, 0, 0)

    worker.call("cuMemMapArrayAsync", tile(1), 1, 0)
    worker.call("cuMemRelease", handle)
    assert held() == STEP
    if ending == "unmap":
        worker.call("cuMemMapArrayAsync_ptsz", tile(2), 1, 0)
    else:
        worker.call("cuArrayDestroy", array)
    assert held() == 0


def test_host_memory_costs_nothing(worker, held):
    worker.call("cuMemCreate", OUT, 2 * ROOM, ON_HOST, 0)
    for pool in (worker.call("cuMemPoolCreate", OUT, ON_HOST), worker.call("cuMemGetMemPool", OUT, ON_HOST[8:16], 1)):
        worker.call("cuMemAllocFromPoolAsync", OUT, 2 * ROOM, pool, 0)
    assert held() == 0


def test_the_exporter_pays(container, worker, new_container):
    exported = worker.call("cuIpcGetMemHandle", Out(bytes(64)), worker.ask("allocate", ROOM))
    other = new_container()
    importer = other.start()
    handle = importer.call("cuMemImportFromShareableHandle", OUT, exported, 1)
    importer.call("cuMemMap", importer.call("cuMemAddressReserve", OUT, ROOM, 0, 0, 0), ROOM, 0, handle, 0)
    importer.call("cuMemRelease", handle)
    assert (container.usage().used_bytes, other.usage().used_bytes) == (LIMIT, CONTEXT_BYTES)
    script = f"""
import ctypes
from cuda.bindings import driver as cuda
cuda.cuInit(0); cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
handle = cuda.CUipcMemHandle(); ctypes.memmove(handle.getPtr(), {exported}, 64)
opened, pointer = cuda.cuIpcOpenMemHandle(handle, 1)
print(int(opened), cuda.cuMemGetInfo()[1], int(cuda.cuIpcCloseMemHandle(pointer)[0]), cuda.cuMemGetInfo()[1])
"""
    assert run([sys.executable, "-c", script], new_container().environment).stdout == f"0 {ROOM} 0 {ROOM}\n"


def test_a_pool_is_charged_what_it_keeps_until_that_is_needed(container, worker, held):
    pool = worker.call("cuMemPoolCreate", OUT, placement())
    worker.call("cuMemPoolSetAttribute", pool, 4, KEEP_ALL)
    worker.call("cuDeviceSetMemPool", 0, pool)
    routes.default_pool(worker, ROOM - 1)()
    assert held() == ROOM
    routes.default_pool(worker, ROOM)()
    routes.plain(worker, MIB)
    assert (held(), container.usage().refusals) == (MIB, 0)


def test_a_pool_may_not_grow_past_the_limit_for_a_request_that_fits(worker, held):
    routes.plain(worker, ROOM - MIB)
    assert is_refused(routes.default_pool, worker, 1)
    assert held() == ROOM - MIB


def test_a_destroyed_pool_lasts_until_its_last_free(worker, held):
    pool = worker.call("cuMemPoolCreate", OUT, placement())
    pointer = worker.call("cuMemAllocFromPoolAsync", OUT, 1, pool, 0)
    worker.call("cuMemPoolDestroy", pool)
    assert held() == STEP
    worker.call("cuMemFreeAsync", pointer, 0)
    assert held() == 0


def test_a_stream_of_a_green_context_allocates_under_the_limit(worker, held):
    green = worker.call("cuGreenCtxCreate", OUT, 0, 0, 1)
    stream = worker.call("cuGreenCtxStreamCreate", OUT, green, 1, 0)
    worker.call("cuMemAllocAsync", OUT, STEP, stream)
    assert held() == STEP
    assert is_refused(worker.call, "cuMemAllocAsync", OUT, ROOM, stream)


def test_a_capture_takes_nothing_until_it_runs_and_outlives_the_shims_questions(worker, held):
    routes.default_pool(worker, 1)
    stream = worker.call("cuStreamCreate", OUT, 0)
    worker.call("cuStreamBeginCapture_v2", stream, 0)
    worker.call("cuMemAllocAsync", OUT, 2 * STEP, stream)
    assert is_refused(worker.call, "cuMemAllocAsync", OUT, LIMIT + 1, stream)
    assert is_refused(routes.handle, worker, 2 * ROOM)
    worker.call("cuMemGetInfo_v2", OUT, OUT)
    graph = worker.call("cuGraphInstantiateWithFlags", OUT, worker.call("cuStreamEndCapture", stream, OUT), 0)
    assert held(nodes=1) == STEP
    worker.call("cuGraphUpload", graph, stream)
    assert held(nodes=1) == 3 * STEP
    routes.plain(worker, ROOM - STEP)
    assert held(nodes=1) == ROOM


@pytest.mark.parametrize(
    "symbol", ["cuGraphAddMemAllocNode", "cuGraphAddNode", "cuGraphAddNode_v2", "cuGraphAddNode_v3"]
)
def test_a_node_larger_than_the_limit_is_refused(symbol, worker, held):
    graph = worker.call("cuGraphCreate", OUT, 0)

    def add(size):
        node = Out(placement() + struct.pack("4Q", 0, 0, size, 0))
        what = node if "Mem" in symbol else Out(struct.pack("i12x", 10) + node.content + bytes(120))
        worker.call(symbol, OUT, graph, 0, *([0] if "_v" in symbol else []), 0, what)

    assert is_refused(add, LIMIT + 1)
    add(ROOM)
    worker.call("cuGraphInstantiateWithParams", OUT, graph, Out(struct.pack("Q24x", 2)))
    assert held(nodes=1) == ROOM


def test_a_graph_that_overshoots_is_charged_and_then_trimmed_away(worker, held):
    routes.plain(worker, ROOM)
    routes.graph(worker, STEP)
    assert held(nodes=1) == ROOM + STEP
    assert is_refused(routes.plain, worker, 1)
    assert held(nodes=1) == ROOM


def test_no_new_graph_takes_memory_while_the_container_is_over_its_limit(container, worker, held):
    routes.plain(worker, ROOM)
    write_policy(
        container.policy_file,
        container.policy._replace(limits=(container.policy.limits[0]._replace(memory_bytes=ROOM),)),
    )
    assert is_refused(routes.graph, worker, STEP)
    assert held(nodes=1) == ROOM


@pytest.mark.parametrize(
    ("create", "arguments", "destroy"),
    [
        ("cuCtxCreate", (0, 0), "cuCtxDestroy"),
        ("cuCtxCreate_v2", (0, 0), "cuCtxDestroy_v2"),
        ("cuCtxCreate_v3", (0, 0, 0, 0), "cuCtxDetach"),
        ("cuCtxCreate_v4", (0, 0, 0), "cuCtxDestroy_v2"),
    ],
)
def test_a_context_is_charged_and_takes_its_own_memory_with_it(create, arguments, destroy, worker, held):
    free = routes.plain(worker, ROOM - CONTEXT_BYTES + 1)
    assert is_refused(worker.call, create, OUT, *arguments)
    free()
    routes.plain(worker, 1)
    context = worker.call(create, OUT, *arguments)
    for take in (routes.plain, routes.array, routes.handle, routes.default_pool):
        take(worker, STEP)
    worker.call("cuCtxDetach", worker.call("cuCtxAttach", OUT, 0))
    assert held() == 1 + CONTEXT_BYTES + 4 * STEP
    worker.call(destroy, context)
    assert held() == 1 + 2 * STEP


@pytest.mark.parametrize("suffix", ["", "_v2"])
def test_the_primary_context_counts_once_and_ends_at_a_reset_or_the_last_release(suffix, container, worker, held):
    worker.ask("use", 0)
    routes.plain(worker, 100)
    worker.call(f"cuDevicePrimaryCtxRelease{suffix}", 0)
    assert (held(), container.usage().context_bytes) == (100, CONTEXT_BYTES)
    worker.call(f"cuDevicePrimaryCtxRelease{suffix}", 0)
    assert (held(), container.usage().context_bytes) == (-CONTEXT_BYTES, 0)
    worker.ask("use", 0)
    routes.plain(worker, 100)
    worker.call(f"cuDevicePrimaryCtxReset{suffix}", 0)
    assert held() == -CONTEXT_BYTES


@pytest.mark.parametrize("take", [routes.plain, routes.default_pool])
def test_report_only_counts_and_allows_and_can_be_switched_while_it_runs(take, container, worker, held):
    write_policy(container.policy_file, container.policy._replace(report_only=True))
    for _ in range(2):
        take(worker, 2 * ROOM)
    assert (held(), container.usage().overruns, container.usage().refusals) == (4 * ROOM, 2, 0)
    assert worker.call("cuDeviceTotalMem_v2", OUT, 0) == 16000 * MIB
    [line] = container.log()
    assert line.startswith(f"aliquot: GPU memory over the limit, allowed: request={2 * ROOM} ")
    write_policy(container.policy_file, container.policy)
    assert is_refused(take, worker, STEP)


def test_many_allocations_are_all_found_again(new_container, either_build):
    container = new_container(**either_build)
    worker = container.start()
    frees = [routes.plain(worker, size) for size in range(1, 1001)]
    assert container.usage().used_bytes == CONTEXT_BYTES + 500_500
    for free in frees:
        free()
    assert container.usage().used_bytes == CONTEXT_BYTES


@pytest.mark.parametrize("seed", range(2))
def test_random_sequences_agree_with_the_driver(seed, new_container, driver, either_build):
    chance, container = random.Random(seed), new_container({0: 2 * LIMIT}, **either_build)
    workers, frees, refused = [container.start(), container.start()], [], 0
    for _ in range(400):
        if frees and chance.random() < 0.4:
            frees.pop(chance.randrange(len(frees)))()
        else:
            size = chance.randint(1, 48) * 2 * MIB
            try:
                frees.append(chance.choice(list(ROUTES.values()))(chance.choice(workers), size))
            except CudaError as error:
                refused += 1
                assert error.code == OUT_OF_MEMORY
                assert driver.used_bytes(UUIDS[0]) + size + STEP > 2 * LIMIT
        assert container.usage().used_bytes == driver.used_bytes(UUIDS[0]) <= 2 * LIMIT
    assert container.usage().refusals == refused > 20

"""The ways in which a program can take a card's memory. Each takes that many bytes, and returns how to free them."""

import struct
from collections.abc import Callable

from aliquot.selftest.cuda import OUT
from aliquot.selftest.worker import Worker

Free = Callable[[], object]

STEP = 32 << 20  # every route can take a multiple of this exactly

_ROW = 1 << 16
_FLOAT, _CHANNELS = 0x20, 4
_TEXEL = 16


def placement(device: int = 0) -> bytes:
    """The properties of a handle or a pool: pinned, and on that device."""
    return struct.pack("4i72x", 1, 0, 1, device)


def plain(worker: Worker, size: int) -> Free:
    return _freeing(worker, "cuMemFree_v2", worker.call("cuMemAlloc_v2", OUT, size))


def resolved(worker: Worker, size: int) -> Free:
    pointer = worker.ask("call_resolved", "cuMemAlloc", OUT, size)
    return lambda: worker.ask("call_resolved", "cuMemFree", pointer)


def managed(worker: Worker, size: int) -> Free:
    return _freeing(worker, "cuMemFree_v2", worker.call("cuMemAllocManaged", OUT, size, 1))


def pitched(worker: Worker, size: int) -> Free:
    pointer, _ = worker.call("cuMemAllocPitch_v2", OUT, OUT, _ROW - 4, size // _ROW, 4)
    return _freeing(worker, "cuMemFree_v2", pointer)


def array(worker: Worker, size: int) -> Free:
    shape = struct.pack("2Q2I", 2 * _ROW // _TEXEL, size // _ROW // 2, _FLOAT, _CHANNELS)
    return _freeing(worker, "cuArrayDestroy", worker.call("cuArrayCreate_v2", OUT, shape))


def handle(worker: Worker, size: int) -> Free:
    """Released while it is mapped, so it is the unmapping that frees it."""
    memory = worker.call("cuMemCreate", OUT, size, placement(), 0)
    address = worker.call("cuMemAddressReserve", OUT, size, 0, 0, 0)
    worker.call("cuMemMap", address, size, 0, memory, 0)
    worker.call("cuMemRelease", memory)
    return _freeing(worker, "cuMemUnmap", address, size)


def default_pool(worker: Worker, size: int) -> Free:
    pointer = worker.call("cuMemAllocAsync_ptsz", OUT, size, 0)
    return lambda: (worker.call("cuMemFreeAsync_ptsz", pointer, 0), worker.call("cuStreamSynchronize_ptsz", 0))


def own_pool(worker: Worker, size: int) -> Free:
    pool = worker.call("cuMemPoolCreate", OUT, placement())
    pointer = worker.call("cuMemAllocFromPoolAsync", OUT, size, pool, 0)
    return lambda: (worker.call("cuMemFreeAsync", pointer, 0), worker.call("cuCtxSynchronize"))


def graph(worker: Worker, size: int) -> Free:
    stream = worker.call("cuStreamCreate", OUT, 0)
    worker.call("cuStreamBeginCapture_v2", stream, 0)
    try:
        worker.call("cuMemFreeAsync", worker.call("cuMemAllocAsync", OUT, size, stream), stream)
    finally:
        captured = worker.call("cuStreamEndCapture", stream, OUT)
    worker.call("cuGraphLaunch", worker.call("cuGraphInstantiateWithFlags", OUT, captured, 0), stream)
    worker.call("cuStreamSynchronize", stream)
    return _freeing(worker, "cuDeviceGraphMemTrim", 0)


def _freeing(worker: Worker, symbol: str, *arguments: int) -> Free:
    return lambda: worker.call(symbol, *arguments)


ROUTES: dict[str, Callable[[Worker, int], Free]] = {
    "plain memory": plain,
    "memory through cuGetProcAddress": resolved,
    "managed memory": managed,
    "pitched memory": pitched,
    "an array": array,
    "a mapped handle": handle,
    "the default pool": default_pool,
    "a pool of its own": own_pool,
    "a captured graph": graph,
}

"""A driver library may call its own exports, as Lupine's does. Those calls enter the shim a second time."""

import struct

import pytest

from aliquot.sandbox.driver import CONTEXT_BYTES
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT
from aliquot.selftest.routes import STEP
from shim.build import SOURCES, compile_c
from tests.support.driver.gpus import LIMIT, ROOM, UUIDS, hooks, is_refused, run

PARAMETERS = ", ".join(f"long {name}" for name in "abcdefghijk")  # as many as any function has
ARGUMENTS = ", ".join("abcdefghijk")
# A name, and how it calls another.
FORWARDED = {
    "cuDevicePrimaryCtxRelease": "cuDevicePrimaryCtxRelease_v2(a)",
    "cuDevicePrimaryCtxReset": "cuDevicePrimaryCtxReset_v2(a)",
    "cuCtxDestroy": "cuCtxDestroy_v2(a)",
    "cuCtxCreate_v4": "cuCtxCreate_v2(a, c, d)",
    "cuMemAllocAsync_ptsz": "cuMemAllocAsync(a, b, c)",
    "cuMemFreeAsync_ptsz": "cuMemFreeAsync(a, b)",
    "cuLaunchKernel_ptsz": f"cuLaunchKernel({ARGUMENTS})",
}
# The resolver answers with its own reference to a function, which is bound to the shim's.
HEAD = """
#include <dlfcn.h>
#include <string.h>
#define CALL(name, ...) ((int (*)(long, ...))dlsym(RTLD_DEFAULT, name))(__VA_ARGS__)
static int bound(int result, const char *name, void **function) {
    Dl_info found;
    if (strstr(name, "GetProcAddress") && result == 0 && *function && dladdr(*function, &found))
        *function = dlsym(RTLD_DEFAULT, found.dli_sname);
    return result;
}
"""


def export(name):
    """It calls another name, or else once its own, before the stand-in's function does the work."""
    other, _, arguments = FORWARDED.get(name, f"{name}({ARGUMENTS})").partition("(")
    return f"""
#undef {name}
int inner_{name}({PARAMETERS});
int {name}({PARAMETERS}) {{
    static __thread int depth;
    int result = depth++ ? inner_{name}({ARGUMENTS}) : CALL("{other}", {arguments};
    return depth--, bound(result, __func__, (void **)b);
}}"""


@pytest.fixture(scope="module")
def forwarding(built):
    """The folder of a stand-in that is not linked symbolically, and in which every hooked function calls an export."""
    names = sorted(name for name in hooks() if name.startswith("cu"))
    source = built / "forwarding.c"
    source.write_text(HEAD + "".join(map(export, names)))
    stand_in = [SOURCES / "stand_in/machine.c", *sorted(SOURCES.glob("stand_in/cuda/*.c"))]
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-D{name}=inner_{name}" for name in names)]
    return compile_c(built / "forwarding/libcuda.so.1", [*stand_in, source], flags).parent


@pytest.fixture
def container(new_container, forwarding):
    return new_container(LD_LIBRARY_PATH=str(forwarding))


def test_every_route_is_counted_once(container, worker, driver):
    for name, take in routes.ROUTES.items():
        free = take(worker, STEP)
        assert container.usage().used_bytes == CONTEXT_BYTES + STEP, name
        assert worker.call("cuMemGetInfo_v2", OUT, OUT) == (ROOM - STEP, LIMIT)
        free()
        assert container.usage().used_bytes == CONTEXT_BYTES, name
    routes.default_pool(worker, ROOM)
    assert is_refused(routes.default_pool, worker, 1)
    assert len(container.log()) == 1


@pytest.mark.parametrize("ending", ["cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset"])
def test_contexts_begin_and_end(ending, container, worker, driver):
    context = worker.call("cuCtxCreate_v4", OUT, 0, 0, 0)
    assert container.usage().used_bytes == driver.used_bytes(UUIDS[0]) == 2 * CONTEXT_BYTES
    worker.call("cuCtxDestroy", context)
    worker.call(ending, 0)
    assert container.usage().used_bytes == driver.used_bytes(UUIDS[0]) == 0


def test_a_launch_is_counted_once(container, worker):
    kernel = worker.ask("kernel")
    for suffix in ("", "_ptsz"):
        worker.call(f"cuLaunchKernel{suffix}", kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
        worker.call(f"cuLaunchCooperativeKernel{suffix}", kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0)
        worker.call(f"cuLaunchKernelEx{suffix}", struct.pack("7IQQQ", *[1] * 6, 0, 0, 0, 0), kernel, 0, 0)
    assert container.usage().launches == 6


def test_a_resolved_hook_is_not_told_of_as_an_escape(container, lookups, forwarding):
    names = sorted({name.partition("_")[0] for name in hooks() if name.startswith("cu")})
    done = run([lookups, forwarding / "libcuda.so.1", "libc.so.6", *names], container.environment)
    found = {line.split("\t")[1].split()[0] for line in done.stdout.splitlines()}
    assert (found, done.stderr) == ({"libaliquot.so", "none"}, "")

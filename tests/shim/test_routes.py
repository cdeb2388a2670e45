"""However a program finds a function of the driver, it gets the hook; and every other lookup is as it was."""

import os
import sys

import pytest

from aliquot.agent.host.libraries import stand_in_folder
from aliquot.selftest.cuda import Out
from shim.build import SOURCES, build_library, compile_c
from tests.support.driver.gpus import LIMIT, ROOM, UUIDS, compare_lookups, error_of, exports, hooks, run

CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"


def test_every_lookup_gives_the_hook_for_the_symbol_that_the_driver_chose(lookups, new_container, either_build):
    names = exports(stand_in_folder() / CUDA) | hooks() | {"nvmlDeviceGetUUID", "cuNothing", ""}
    environment = new_container(**either_build).environment
    found = compare_lookups(lookups, CUDA, NVML, names, environment)
    assert found["dlsym"] == hooks()
    assert found["v1"] == found["v2"] == {name for name in hooks() if name.startswith("cu")}


def test_a_newer_version_of_a_hooked_function_is_told_of(container, tmp_path):
    source = tmp_path / "newer.c"
    source.write_text('__attribute__((visibility("default"))) int cuMemAlloc_v3(void) { return 0; }')
    newer = build_library(f"stand-in/{CUDA}", tmp_path, [source])
    container.start(LD_LIBRARY_PATH=str(newer.parent)).ask("call_resolved", "cuMemAlloc")
    [line] = container.log()
    assert line.startswith("aliquot: cuMemAlloc for CUDA 12000 is a function that this shim does not know")


def test_a_linked_program_is_bound_to_every_hook(container, tmp_path):
    names = sorted(hooks())
    source = tmp_path / "linked.c"
    checks = "".join(f"dladdr({name}, &found); puts(found.dli_fname);" for name in names)
    declared = "".join(f"void {name}(void);" for name in names)
    source.write_text(
        f"#include <dlfcn.h>\n#include <stdio.h>\n{declared} int main(void) {{ Dl_info found; {checks} }}"
    )
    program = compile_c(
        tmp_path / "linked", [source], ["-fPIE", "-pie", stand_in_folder() / CUDA, stand_in_folder() / NVML]
    )
    libraries = run([program], container.environment).stdout.split()
    assert libraries == [container.environment["LD_PRELOAD"]] * len(names)


def test_every_hook_calls_its_own_symbol_and_passes_its_error_on(new_container, driver, either_build):
    container = new_container(**either_build)
    worker = container.start()
    before = container.usage().used_bytes
    for name in sorted(name for name in hooks() if name.startswith("cu") and "GetProcAddress" not in name):
        first = 0 if name.startswith(("cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset")) else Out(bytes(64))
        driver.fail(UUIDS[0], name, 719)
        assert error_of(worker.call, name, first, *[0] * 10) == 719, name
        driver.fail(UUIDS[0], name, 0)
    assert container.usage().used_bytes == before


@pytest.mark.parametrize("stream", ["zero", "own"])
def test_a_launch_stays_on_its_stream(container, stream):
    script = """
import ctypes, struct, sys
from aliquot.selftest.cuda import OUT, Cuda
cuda = Cuda(); cuda.use(0); kernel = cuda.kernel()
stream = cuda.call("cuStreamCreate", OUT, 0) if sys.argv[1] == "own" else 0
graph = cuda.call("cuGraphInstantiateWithFlags", OUT, cuda.call("cuGraphCreate", OUT, 0), 0)
next_call = ctypes.CDLL("libcuda.so.1").stand_in_next_call
next_call.restype, reached = ctypes.c_char_p, ctypes.c_uint64()
for name, *arguments in (
    ("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0),
    ("cuLaunchCooperativeKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, 0),
    ("cuLaunchKernelEx", struct.pack("7IQQQ", 1, 1, 1, 1, 1, 1, 0, stream, 0, 0), kernel, 0, 0),
    ("cuGraphLaunch", graph, stream),
):
    for symbol in (name, name + "_ptsz"):
        while next_call(ctypes.byref(reached)): pass
        cuda.call(symbol, *arguments)
        print(next_call(ctypes.byref(reached)).decode() == symbol and reached.value == stream)
"""
    assert run([sys.executable, "-c", script, stream], container.environment).stdout.split() == ["True"] * 8


def test_rtld_next_is_answered_for_the_library_that_asks(container, tmp_path):
    flags = ["-shared", "-fPIC"]
    wrappers = [
        compile_c(tmp_path / f"wrapper{place}.so", [SOURCES / "tests/wrapper.c"], [*flags, f"-DPLACE={place}"])
        for place in (1, 2, 3)
    ]
    preload = f"{wrappers[0]} {container.environment['LD_PRELOAD']} {wrappers[1]} {wrappers[2]}"
    command = [sys.executable, "-c", "import ctypes; ctypes.CDLL(None).greet()"]
    assert run(command, container.environment | {"LD_PRELOAD": preload}).stdout == "123"


def test_a_hooked_name_is_not_found_in_a_library_that_lacks_it(container):
    script = """
import ctypes
ctypes.CDLL("libcuda.so.1")
try: ctypes.CDLL("libm.so.6").cuMemAlloc_v2
except AttributeError as error: print(error)
"""
    printed = run([sys.executable, "-c", script], container.environment).stdout
    assert printed.endswith("libm.so.6: undefined symbol: cuMemAlloc_v2\n")


def test_a_process_that_uses_no_gpu_is_left_alone(container):
    script = "import ctypes, os; print(open('/proc/self/maps').read(), len(os.listdir('/proc/self/task')))"
    container.policy_file.write_bytes(b"would be complained of, if it were read")
    done = run([sys.executable, "-c", script], container.environment)
    assert "libaliquot.so" in done.stdout
    assert str(container.usage_file.parent) not in done.stdout
    assert (done.stdout.split()[-1], done.stderr) == ("1", "")


def test_with_no_driver_a_hook_returns_an_error(container):
    script = (
        "import ctypes; here = ctypes.CDLL(None); print(here.cuMemAlloc_v2(0, 1), here.nvmlDeviceGetMemoryInfo(0, 0))"
    )
    environment = container.environment | {"LD_LIBRARY_PATH": os.devnull}
    assert run([sys.executable, "-c", script], environment).stdout == "3 1\n"


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_cuda_bindings_are_held_to_the_limit(container, per_thread):
    script = f"""
from cuda.bindings import driver as cuda
cuda.cuInit(0); cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
results = [cuda.cuMemAlloc({ROOM // 2}), cuda.cuMemAllocAsync({ROOM // 2}, 0)]
results += [cuda.cuMemAlloc(1), cuda.cuMemAllocAsync(1, 0)]
print(*[int(result[0]) for result in results], *cuda.cuMemGetInfo()[1:])
"""
    environment = container.environment | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
    done = run([sys.executable, "-c", script], environment)
    assert done.stdout == f"0 0 2 2 0 {LIMIT}\n"
    assert done.stderr.endswith("call=cuMemAllocAsync_ptsz\n" if per_thread == "1" else "call=cuMemAllocAsync\n")

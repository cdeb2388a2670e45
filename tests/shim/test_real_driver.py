"""NVIDIA's own libcuda answers lookups with no GPU. So the list of hooks can be checked against the real thing."""

import re
import sys
from pathlib import Path

import pytest

from aliquot.agent.host.libraries import stand_in_folder
from aliquot.sandbox.programs import install
from tests.support.driver.gpus import compare_lookups, exports, hooks, run
from tests.support.programs.conda import installed

SUSPECT = re.compile("Alloc|Create|Launch|Instantiate|Import|Upload|AddNode|Retain|Map|OpenMem")
EXEMPT = {
    "host memory": "cuMemAllocHost cuMemHostAlloc",
    "runs on the host": "cuLaunchHostFunc",
    "only asks": "cuMemGetAllocationGranularity cuMemGetAllocationPropertiesFromHandle cuGraphMemAllocNodeGetParams",
    "the exporter pays": """cuIpcOpenMemHandle cuImportExternalMemory cuImportExternalSemaphore cuMemPoolImportPointer
        cuMemImportFromShareableHandle cuMemPoolImportFromShareableHandle cuExternalMemoryGetMappedBuffer
        cuExternalMemoryGetMappedMipmappedArray""",
    "memory of a graphics API": """cuGLMapBufferObject cuGLMapBufferObjectAsync cuGLSetBufferObjectMapFlags
        cuGraphicsMapResources cuGraphicsResourceGetMappedEglFrame cuGraphicsResourceGetMappedMipmappedArray
        cuGraphicsResourceGetMappedPointer cuGraphicsResourceSetMapFlags cuGraphicsSubResourceGetMappedArray""",
    "a context that is not charged; what is allocated in it is": "cuGLCtxCreate cuVDPAUCtxCreate cuGreenCtxCreate",
    "an object with no size": """cuEventCreate cuStreamCreate cuStreamCreateWithPriority cuGreenCtxStreamCreate
        cuGraphCreate cuGraphConditionalHandleCreate cuGraphRetainUserObject cuUserObjectCreate cuUserObjectRetain
        cuLinkCreate cuSurfObjectCreate cuTexObjectCreate cuTexRefCreate cuMulticastCreate cuTensorMapEncodeIm2col
        cuTensorMapEncodeIm2colWide cuTensorMapEncodeTiled cuTensorMapReplaceAddress""",
}
NEWER_THAN_THIS_DRIVER = {"cuGraphAddNode_v3"}


@pytest.fixture(scope="module")
def libcuda():
    programs = installed(install, "libcuda-595", "NVIDIA's libcuda", ["cuda-compat-impl 595.*"])
    return programs.parent / "cuda-compat/libcuda.so.1"


@pytest.fixture(scope="module")
def real_exports(libcuda):
    return exports(libcuda)


def plain_name(symbol):
    return symbol.partition("_")[0]


def test_every_lookup_gives_the_hook_for_the_symbol_that_the_driver_chose(libcuda, real_exports, lookups, container):
    names = {plain_name(symbol) for symbol in real_exports} | hooks() | {""}
    found = compare_lookups(lookups, libcuda, stand_in_folder() / "libnvidia-ml.so.1", names, container.environment)
    assert found["dlsym"] == hooks() - NEWER_THAN_THIS_DRIVER
    assert found["v1"] == found["v2"] == {name for name in found["dlsym"] if name.startswith("cu")}


@pytest.mark.parametrize("version", [12, 13])
def test_nvidias_runtime_starts_as_it_does_without_the_shim_and_holds_only_hooks(version, libcuda, container):
    programs = installed(install, f"cudart-{version}", "CUDA's runtime", [f"cuda-cudart {version}.0.*"])
    command = [
        sys.executable,
        Path(__file__).with_name("runtime_table.py"),
        programs.parent / f"lib/libcudart.so.{version}",
    ]
    shimmed = container.environment | {"LD_LIBRARY_PATH": str(libcuda.parent)}
    bare, done = run(command, shimmed | {"LD_PRELOAD": ""}), run(command, shimmed)
    (wanted, *originals), (answer, *held) = bare.stdout.splitlines(), done.stdout.splitlines()
    assert (answer, done.stderr) == (wanted, bare.stderr)
    hooked = hooks() & {line.split()[1] for line in originals}
    assert hooked > {"cuMemAlloc_v2", "cuLaunchKernel_ptsz", "cuDevicePrimaryCtxRetain"}
    assert {line for line in held if line.split()[1] in hooked} == {f"libaliquot.so {name}" for name in hooked}


def test_whatever_may_allocate_or_launch_is_hooked_or_exempt(real_exports):
    unhooked = {plain_name(symbol) for symbol in real_exports - hooks() if SUSPECT.search(symbol)}
    assert unhooked == set(" ".join(EXEMPT.values()).split())


def test_every_version_of_a_hooked_function_is_hooked(real_exports):
    hooked = {plain_name(symbol) for symbol in hooks()}
    assert {symbol for symbol in real_exports if plain_name(symbol) in hooked} - hooks() == set()

"""Signatures, their look-alikes, and logs as they are really saved."""

import tracemalloc

import pytest

from aliquot.diagnose.logs.signatures import figures, recognise
from tests.support.builders import incidents as i
from tests.support.builders.incidents import CUDA_OOM, END, GIB, MIB, diagnose, evidence, log, pod
from tests.support.builders.oom_scenarios import NOT_A_FAILURE

OLD = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 13.00 GiB already allocated; "
CUDA_MALLOC = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 512,50 MiB on device 0: cudaMalloc failed: out of memory"
)
ARENA = "BFCArena::AllocateRawInternal(size_t) Failed to allocate memory for requested buffer of size 4096"
TENSORRT = (
    "[TRT] [E] 2: [virtualMemoryBuffer.cpp::resizePhysical::140] Error Code 2: OutOfMemory (no further information)"
)
TENSOR = "OOM when allocating tensor with shape[64,3] and type float on /job:localhost/device:"

FATAL = {
    OLD + "0 bytes free; 1.00 GiB cached)": {"request": 2 * GIB, "free": 0, "unallocated": GIB},
    OLD + "512.00 MiB free; 15.00 GiB reserved in total by PyTorch)": {"free": 512 * MIB, "unallocated": 2 * GIB},
    OLD + "2.00 GiB free; 14.00 GiB allowed; 13.50 GiB reserved in total by PyTorch)": {"cap": 14 * GIB},
    i.torch().replace("capacity", "capacty"): {"total": 80 * GIB, "unallocated": 102 * MIB},
    i.torch(cap="Process 7 has 1.00 GiB memory in use. 12.00 GiB allowed; ").replace(
        "PyTorch, and", "PyTorch, with 3.00 GiB allocated in private pools (e.g., CUDA Graphs), and"
    ): {"cap": 12 * GIB, "unallocated": 102 * MIB},
    i.torch(cap="Including non-PyTorch memory, this process has 79.50 GiB memory in use. "): {"used": 79.5 * GIB},
    "Failed to generate a completion: CUDA error: out of memory": {},
    "  what():  CUDA error: out of memory": {},
    "[rank3]: " + CUDA_OOM: {},
    '{"level":"error","msg":"CUDA error: out of memory"}': {},
    "worker failed: RuntimeError('CUDA error: out of memory')": {},
    TENSOR + "GPU:0 by allocator GPU_0_bfc": {},
    "ResourceExhaustedError: OOM when allocating tensor with shape[64,3]": {},
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.50GiB (rounded to 9)": {"request": 2.5 * GIB},
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.": {"request": 4096},
    "Resource exhausted: Out of memory while trying to allocate 2.5G": {"request": 2.5 * GIB},
    "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00MiB (1048576B) on device ordinal 0": {"request": MIB},
    "ValueError: Free memory on device cuda:0 (3.5/80.0 GiB) on startup is less than desired GPU memory utilization "
    "(0.9, 72.0 GiB).": {"free": 3.5 * GIB, "request": 72 * GIB},
    "ValueError: No available memory for the cache blocks.": {},
    CUDA_MALLOC: {"request": 512.5 * MIB},
    "Available memory of 10 is smaller than requested bytes of 4096": {"request": 4096},
    "CUDA failure 2: out of memory ; GPU=0 ; hostname=chat": {},
    TENSORRT: {},
    "Requested amount of GPU memory (4096 bytes) could not be allocated": {"request": 4096},
    "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,048,576 bytes (allocated so far: 2,048 bytes, "
    "limit set to: 4,096 bytes).": {"request": MIB, "allocated": 2048, "cap": 4096},
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": {},
    "chat:7:7 [0] include/alloc.h:50 NCCL WARN Cuda failure 2 'out of memory'": {},
    "chat:7:7 [0] NCCL WARN Failed to CUDA calloc 4096 bytes": {"request": 4096},
}


def failed(folder, text):
    return diagnose(folder, evidence(pod(), text)).json["allocation_failed"]


@pytest.mark.parametrize("line", FATAL, ids=range(len(FATAL)))
def test_a_signature_is_a_failure_with_its_figures(line, tmp_path):
    assert failed(tmp_path, log(line))
    assert FATAL[line].items() <= figures(recognise(line)[1]).items()


@pytest.mark.parametrize(
    "lines",
    [
        [NOT_A_FAILURE],
        ["failed to allocate 2.12G (2276332544 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"],
        [TENSORRT, "[TRT] [W] Skipping tactic 3 due to insufficient memory on requested size of 8"],
        [CUDA_MALLOC, "llama_context: compute buffer allocation failed, retrying without pipeline parallelism"],
        ["ggml_cuda_host_malloc: failed to allocate 900.00 MiB of pinned memory: out of memory"],
        [i.hami(9, 8)],
        [ARENA],
        [TENSOR + "CPU:0 by allocator cpu"],
        ["RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes."],
        ["java.lang.OutOfMemoryError: Java heap space", "MemoryError", "what():  std::bad_alloc"],
        ["ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."],
        ["status = StatusCode.RESOURCE_EXHAUSTED: Received message larger than max"],
        ["CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"],
        ["NCCL error: unhandled cuda error", "CUDA error: an illegal memory access was encountered"],
        ['    if "CUDA out of memory" in str(error):', "ValueError: bad label"],
        ['    raise RuntimeError("CUDA error: out of memory")'],
        ['    log.error("CUDA out of memory")'],
        ["    except torch.cuda.OutOfMemoryError:"],
        [f"Received request 7: prompt: 'what does {i.torch()} mean?'"],
        ['{"role": "user", "content": "I get RuntimeError: CUDA error: out of memory"}'],
        [f"WARNING {CUDA_OOM}; retrying with batch size 16"],
        [(100, i.torch()), (100, "Reducing batch size to 16")],
        [(100, i.torch()), (103, "epoch 1 step 10 loss=0.52"), "ValueError: bad label"],
        [(100, i.torch()), (400, "wrote shard 12")],
        [(560, i.torch()), (570, "wrote shard 12"), (590, "wrote shard 13")],
        [(END + 60, i.torch())],
    ],
)
def test_a_look_alike_is_no_fatal_device_failure(lines, tmp_path):
    outcome = diagnose(tmp_path, evidence(pod(), log(*lines)))
    assert not outcome.json["allocation_failed"]
    assert outcome.supported == set()


@pytest.mark.parametrize(
    "lines",
    [
        [(590, i.torch()), (593, "Saving checkpoint at step 90"), "wandb: loss 0.5", "Avg throughput: 0.0 tokens/s"],
        [(20, "Using CUDAExecutionProvider"), ARENA],
        [(100, i.torch()), (101, "step 1 loss 0.5"), i.torch()],
        [i.torch(), " 12%|█▏        | 12/100 [00:09<01:10,  1.25it/s]"],
        [(590, f"[rank1]: {i.torch()}"), (593, "[rank0]: step 90 loss 0.5"), "ChildFailedError: ", "Failures:"],
        [(100, i.torch()), (400, '"GET /health HTTP/1.1" 200 OK'), (590, "Watchdog timeout"), "Shutting down"],
    ],
)
def test_what_a_dying_process_prints_is_not_work(lines, tmp_path):
    assert failed(tmp_path, log(*lines))


def test_an_error_in_a_run_that_succeeded_was_not_fatal(tmp_path):
    completed = pod(i.ended(0, "Completed"), restarted=False)
    assert not diagnose(tmp_path, evidence(completed, log(CUDA_OOM))).json["allocation_failed"]


CLEAN = log(i.torch(cached="6.00 GiB"))
SAVED = {
    "colour": CLEAN.replace("CUDA out", "\x1b[1;31mCUDA\x1b[0m out").replace("2.00", "\x1b[36m2.00\x1b[0m"),
    "progress bar": CLEAN.replace("torch.Out", " 1%|▏ | 1/99\r" * 200_000 + "torch.Out"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no-break spaces": CLEAN.replace(" GiB", "\xa0GiB"),
    "bad utf-8": CLEAN.encode().replace(b"torch.Out", b"\xff\xfe\x00 torch.Out"),
    "bad utf-8 after a long start": f"{'█' * 10}\n{'x' * (3 << 20)}\n".encode() + b"\xff\n" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "no last newline": CLEAN.rstrip(),
    "offset": CLEAN.replace("T10:", "T12:").replace("Z ", "+02:00 "),
    "runtime's file": CLEAN.replace("Z ", "Z stderr F "),
    "prefix": CLEAN.replace("2026-", "[pod/chat/main] 2026-"),
    "no timestamps": "".join(line.partition(" ")[2] for line in CLEAN.splitlines(True)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(form, tmp_path):
    outcome = diagnose(tmp_path, evidence(pod(), SAVED[form]))
    assert outcome.supported == {"FRAG"}
    times = [moment["time"] for moment in outcome.json["timeline"] if "allocation failed" in moment["what"]]
    assert times == [i.at(END if form == "no timestamps" else END - 2)]


def test_a_log_is_streamed(tmp_path):
    """bench/diagnose.py measures a whole process, on 1 GB."""
    files = evidence(pod(), log(*[(20, "step 1 loss 0.5 " * 60)] * 20_000, (30, "x" * (40 << 20)), i.torch()).encode())
    i.write(tmp_path, files)
    tracemalloc.start()
    try:
        assert diagnose(tmp_path, {}).json["allocation_failed"]
        assert tracemalloc.get_traced_memory()[1] < len(files["main.log"]) / 3
    finally:
        tracemalloc.stop()


def test_only_the_containers_own_log_counts(tmp_path):
    (tmp_path / "other-pod").mkdir()
    files = evidence(pod()) | dict.fromkeys(["proxy.log", "other-pod/main.log", "app.log"], CLEAN)
    outcome = diagnose(tmp_path, files)
    assert not outcome.json["allocation_failed"]
    assert "proxy.log" in outcome.excluded and "other-pod/main.log" in outcome.excluded
    assert outcome.json["unrecognised"] == ["app.log: not recognised; the container's log must be named main.log"]

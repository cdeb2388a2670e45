"""What servers and launchers print when memory runs short, what follows it, and what the report then says."""

import json

import pytest

from aliquot.diagnose.logs.signatures import Kind
from aliquot.manifests.dialects import native
from tests.support.builders import incidents as i
from tests.support.builders.incidents import CUDA_OOM, END, GIB, SIZE, card, diagnose, evidence, log, pod

NO_SHORTAGE = "no memory shortage was shown"
FULL, ROOMY = card(i.filling()), card(4000)
EXITED = i.ended(0, "Completed")
TRITON = "E0302 10:09:58.1 1 model_lifecycle.cc:654] \"failed to load 'llm' version 1: Internal: "
ENGINE_DEAD = "(APIServer pid=1) ERROR [async_llm.py:430] EngineDeadError: EngineCore encountered an issue."
STATISTICS = "INFO [loggers.py:123] Avg prompt throughput: 640.2 tokens/s, Avg generation throughput: 31.5 tokens/s"
ANSWERED = 'INFO:     192.0.2.7:4410 - "POST /v1/completions HTTP/1.1" 200 OK'
TRACEBACK = (
    "Traceback (most recent call last):\n" + '  File "a.py", line 3, in load_model\n    run(prompt=text)\n' * 150
)


def gin(status, method, path):
    return f'[GIN] 2026/03/02 - 10:09:00 | {status} |     1.2s |   192.0.2.7 | {method}     "{path}"'


WORDING = {
    Kind.CAP: [
        "ValueError: The model's max seq len (8192) is larger than the maximum number of tokens that can be stored in "
        "KV cache (912). Try increasing `gpu_memory_utilization` or decreasing `max_model_len`.",
        "ValueError: To serve at least one request with the models's max seq len (8192), (4.0 GiB KV cache is needed, "
        "which is larger than the available KV cache memory (1.1 GiB).",
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.4.",
        "RuntimeError: Prefill out of memory. Try to lower your batch size.",
        "[TensorRT-LLM][ERROR] maxTokensInPagedKvCache must be large enough to process at least 1 sequence",
        "Error: Backend(NotEnoughMemory): Not enough memory to handle `max_total_tokens=9000`",
        "Server error: Out of available cache blocks: asked 40, only 31 free blocks",
        "ValueError: Out of memory! No free blocks are available.",
        "RuntimeError: alloc_req_slots runs out of memory. Please set a smaller number for `--max-running-requests`.",
    ],
    Kind.DEVICE: [
        TRITON + "[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaMallocAsync(ptr, n, stream): out of memory (a.h:1)",
        "RuntimeError: Executor creation failed due to insufficient GPU memory.",
        'level=ERROR msg="error loading llama server" error="error loading model: unable to allocate ROCm0 buffer"',
        "RuntimeError: Not enough memory to handle 4096 prefill tokens. You need to decrease it",
        "RuntimeError: CUDA failed with error out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: cuda runtime error (2) : out of memory at THCGeneral.cpp:50",
        "RuntimeError: CUDA out of memory. Try reducing batch size.",
        "RuntimeError: HIP error: out of memory",
        "ROCm error: out of memory",
        "error: 'hipErrorOutOfMemory'(2) at square.cpp:76",
        "Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: Code: 0x1008 Available Free mem : 14 MB",
        "MIOpen Error: handlehip.cpp:70: Memory not available to allocate buffer: 4096",
        'E0302 10:09:58.1 1 server.cc:243] "Failed to allocate CUDA memory with byte size 64 on GPU 0: out of memory"',
        "MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp",
        "ResourceExhaustedError: {{function_node AddV2_device_/task:0/device:GPU:0}} failed to allocate memory",
        "[TRT] [E] Error Code 1: Cuda Runtime (In allocate at allocator.cpp:74 out of memory)",
        "Error out of memory at line 380 in file ops.cu",
        'INFO answered {"detail":"CUDA out of memory. Tried to allocate 2.00 GiB"}',
        json.dumps({"level": "ERROR", "message": TRACEBACK + CUDA_OOM}),
    ],
    Kind.HOST: [
        'level=INFO msg="NewLlamaServer failed" error="model requires more system memory (9 GiB) than is available"',
        "ValueError: Not enough host memory available. Requesting 8.24 GB but only have 7.53 GB free.",
        "OSError: [Errno 12] Cannot allocate memory",
        "(raylet) 2 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed",
    ],
    Kind.SHM: [
        TRITON + "Unable to initialize shared memory key 'region_2' to requested size (67108864 bytes). If you are "
        "running Triton inside docker, use '--shm-size' flag. Error: No space left on device",
        "Failed to increase the shared memory pool size to 134217728 bytes.",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2>: No space left on device (28)",
        "traceback : Signal 7 (SIGBUS) received by PID 41",
    ],
    Kind.CHILD_KILLED: [
        "[ERROR] [launch.py:324:sigkill_handler] ['python', 'tune.py'] exits with return code = -9",
        "E0302 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 41)",
        "subprocess.CalledProcessError: Command '['python', 'tune.py']' died with <Signals.SIGKILL: 9>.",
        "ProcessExitedException: process 0 terminated with signal SIGKILL",
        "mpirun noticed that process rank 1 with PID 0 on node chat exited on signal 9 (Killed).",
        "ERROR shard-manager: Shard process was signaled to shutdown with signal 9 rank=0",
        'level=ERROR error="llama runner process has terminated: signal: killed"',
        "RuntimeError: DataLoader worker (pid 41) is killed by signal: Killed.",
        "[ERROR] Worker (pid:41) was sent SIGKILL! Perhaps out of memory?",
        "/start.sh: line 4:    41 Killed                  python tune.py",
        "Killed",
        "RuntimeError: worker exited during startup with code -9",
        "RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore_0': -9}",
        "c++: fatal error: Killed signal terminated program cc1plus",
    ],
    Kind.UNKNOWN: [
        "FooError: device arena exhausted while growing to 3 GiB",
        "engine: could not reserve 3.5 GiB for the weights",
        "fatal: OOM",
        "There are some potential root causes. (1) The process is killed by SIGKILL by OOM killer",
        "RuntimeError: Workspace can't be allocated, no enough memory.",
        "ValueError: Some modules are on the CPU. Make sure you have enough GPU RAM to fit the model.",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 4096",
        "RuntimeError: cublas runtime error : resource allocation failed",
        "RuntimeError: Insufficient VRAM for this model",
        "panic: the model does not fit in the available memory",
        "RuntimeError: the load failed, possibly due to insufficient GPU memory",
        "ur_result: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "Call returned HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate the necessary resources.",
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":844',
        "RuntimeError: No executable batch size found, reached zero.",
        "rocBLAS error: rocblas_status_memory_error",
        "FATAL: memory allocation error",
        "fatal: memory limit reached",
        "Error: the model needs 40 GiB but only 12 GiB is available",
        "malloc of 4096 bytes returned NULL",
        "error: could not obtain 4.0 GiB of device memory",
        "RuntimeError: 显存不足",
    ],
    None: [
        "INFO CUDA graphs take memory. If you are running out of memory, consider decreasing `gpu_memory_utilization`",
        "INFO reserved 4.25 GiB for KV Cache. If OOM'ed, check the free memory",
        "WARNING skip the warm-up, which may cause OOM",
        "Set max_split_size_mb to avoid CUDA out of memory errors",
        "WARNING Sequence group 7 is preempted by RECOMPUTE mode because there is not enough KV cache space.",
        "Decode out of memory happened. #retracted_reqs: 2",
        'level=INFO msg="model requires more memory than is currently available, evicting a model to make space"',
        "W0302 failed to allocate pinned system memory: no pool, falling back to non-pinned system memory",
        "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
        "Unable to initialize shared memory key 'region_2' to requested size (64 bytes). Error: Permission denied",
        "[ERROR] [launch.py:324:sigkill_handler] ['python', 'tune.py'] exits with return code = 1",
        "Sending process 41 closing signal SIGKILL",
        "failed (exitcode: -11) local_rank: 0",
        "UserWarning: There appear to be 1 leaked shared_memory objects to clean up at shutdown",
        "loading bloom-7b into room 4 with oom_score_adj=0",
        "OSError: [Errno 28] No space left on device: '/data/out'",
        "INFO No available shared memory broadcast block found in 60 seconds.",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore_0': 1}",
        '(EngineCore_0 pid=7) ERROR 03-02 10:09:58 [core.py:700]     if "CUDA out of memory" in str(error):',
        json.dumps({"level": "ERROR", "message": "    except torch.cuda.OutOfMemoryError:"}),
        json.dumps({"role": "user", "content": TRACEBACK[:90] + CUDA_OOM}),
    ],
}
# What is supported and refuted beside a card with room, whether an allocation failed, and what the summary says.
OUTCOMES = {
    Kind.CAP: (set(), {"CARD"}, True, "the engine's own budget"),
    Kind.DEVICE: (set(), set(), True, "a device allocation failed"),
    Kind.HOST: (set(), set(), False, "host memory ran short"),
    Kind.SHM: ({"SHM"}, set(), False, "/dev/shm"),
    Kind.CHILD_KILLED: (set(), set(), False, "a child process was killed by SIGKILL"),
    Kind.UNKNOWN: (set(), set(), False, "looks like a memory failure"),
    None: (set(), set(), False, NO_SHORTAGE),
}


@pytest.mark.parametrize(("kind", "line"), [(kind, line) for kind, lines in WORDING.items() for line in lines])
def test_a_line_is_reported_as_what_it_shows_and_no_more(kind, line, tmp_path):
    supported, refuted, has_failed, phrase = OUTCOMES[kind]
    outcome = diagnose(tmp_path, evidence(pod(), log(line), ROOMY))
    summary = outcome.json["summary"]
    assert phrase in summary and (NO_SHORTAGE in summary) == (kind is None)
    assert (outcome.supported, outcome.refuted - {"KILL"}) == (supported, refuted)
    assert outcome.json["allocation_failed"] == has_failed
    assert kind not in (Kind.UNKNOWN, Kind.HOST) or line in summary


def test_an_unknown_line_is_quoted_beside_any_verdict_and_confirms_none(tmp_path):
    line = WORDING[Kind.UNKNOWN][0]
    preempted = pod(i.KILLED, status=i.disrupted("PreemptionByScheduler"))
    cases = {
        "full": evidence(pod(), log(line), FULL),
        "preempted": evidence(preempted, log(line)),
        "survived": evidence(pod(), log((100, line), (130, "step 9 loss 0.1"))),
    }
    said = {name: diagnose(tmp_path / name, files).json["summary"] for name, files in cases.items()}
    assert all(line in summary and NO_SHORTAGE not in summary for summary in said.values())
    assert "not shown to be the cause" in said["full"] and "not shown to be fatal" in said["survived"]


DUMP = [f"I bfc_allocator.cc:1095] InUse at 7f10{n:04x} of size 256 by op Conv step 7 next {n}" for n in range(80)]
PROBES = (gin(200, "GET", "/"), gin(200, "POST", "/api/show"), '"GET /v1/models HTTP/1.1" 200 OK', "heartbeat 7")
BAR = " {0}%|████▌     | {0}/100 [08:20<10:11,  1.11s/it]"
AFTER = {
    "probes": (False, [(second, line) for second in range(510, END, 20) for line in PROBES]),
    "an allocator's dump": (False, [(505, line) for line in DUMP]),
    "lines that say nothing of work": (False, [(second, "waiting for peers") for second in range(510, END)]),
    "averages of the time before": (False, [(505, STATISTICS)]),
    "a server with a dead engine": (False, [(501, ENGINE_DEAD), (503, STATISTICS), (560, ANSWERED)]),
    "other models, loaded and unloaded": (
        False,
        [(503, "successfully loaded 'tokenize'"), (505, "successfully unloaded 'tokenize' version 1")],
    ),
    "a connection that is tried again": (False, [(502, "Connection refused, retrying")]),
    "advice": (False, [(500, "Consider reducing the batch size")]),
    "a progress bar, drawn again": (False, [(502, BAR.format(45)), (504, BAR.format(45))]),
    "another process that loads": (False, [(500 + n, f"Loading shards: {BAR.format(n)}") for n in (2, 4)]),
    "a probe's record": (False, [(520, '{"msg":"request completed","method":"GET","path":"/","status":200}')]),
    "a failed request's record": (False, [(520, 'msg="handled request" method=POST path=/chat status=503')]),
    "a failed job": (False, [(503, "Job finished with status 1")]),
    "a stream that its runner's crash cut": (False, [(501, "SIGABRT: abort"), (503, gin(200, "POST", "/api/chat"))]),
    "a server with no model": (False, [(501, f"Failed to load: {CUDA_OOM}"), (503, "Application startup complete.")]),
    "a progress bar that advances": (True, [(502, BAR.format(45)), (504, BAR.format(46))]),
    "an answered request, in a record": (True, [(520, json.dumps({"message": ANSWERED}))]),
    "an answered request's record": (True, [(520, '{"method":"POST","path":"/chat","status":200}')]),
    "an answered request": (True, [(520, ANSWERED)]),
    "one of Ollama's": (True, [(520, gin(200, "POST", "/api/chat"))]),
    "later averages": (True, [(530, STATISTICS)]),
    "a smaller layout": (True, [(501, 'level=INFO msg="model layout did not fit, applying backoff" backoff=0.10')]),
    "a new engine": (True, [(501, ENGINE_DEAD), (560, "INFO:     Application startup complete.")]),
}


@pytest.mark.parametrize("name", AFTER)
def test_only_evidence_of_work_shows_that_an_error_was_survived(name, tmp_path):
    has_worked, lines = AFTER[name]
    outcome = diagnose(tmp_path, evidence(pod(), log((500, i.torch()), *lines), FULL))
    assert outcome.json["allocation_failed"] != has_worked
    assert ("not shown to be the cause" in outcome.json["summary"]) == has_worked


def test_a_dump_with_no_timestamps_is_not_work(tmp_path):
    text = "\n".join(["Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.20GiB", *DUMP])
    assert "when an allocation failed" in diagnose(tmp_path, evidence(pod(), text, FULL)).json["summary"]


@pytest.mark.parametrize(
    ("subject", "lines", "is_fatal"),
    [
        (pod(EXITED, restarted=False), [ENGINE_DEAD, STATISTICS], True),
        (pod(EXITED, restarted=False), ["INFO:     Shutting down"], True),
        (pod(EXITED), [], True),
        (pod(EXITED), [ANSWERED, "INFO:     Shutting down"], False),
        (pod(EXITED, restarted=False), ["bye"], False),
        (pod(i.RUNNING, restarted=False), [gin(500, "POST", "/api/chat"), gin(200, "GET", "/")], True),
    ],
)
def test_a_server_can_outlive_its_engine_or_exit_with_0(subject, lines, is_fatal, tmp_path):
    outcome = diagnose(tmp_path, evidence(subject, log((590, CUDA_OOM), *lines)))
    assert outcome.json["allocation_failed"] == is_fatal


@pytest.mark.parametrize(
    ("second", "error", "is_refused"),
    [
        (END - 3, "RuntimeError: CUDA error: unrecognized error code", True),
        (END - 3, "RuntimeError: CUDA driver error: unknown error", True),
        (END - 3, "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True),
        (END - 3, "RuntimeError: CUDA driver error: 4294967295", True),
        (100, "RuntimeError: CUDA error: unrecognized error code", False),
        (END - 3, "RuntimeError: CUDA error: device-side assert triggered", False),
    ],
)
def test_hamis_refusal_can_end_in_an_error_that_names_no_cause(second, error, is_refused, tmp_path):
    outcome = diagnose(tmp_path, evidence(pod(mib=8192), log((second, i.hami(9, 8)), error), ROOMY))
    assert (outcome.supported, outcome.json["allocation_failed"]) == ({"SLICE"} if is_refused else set(), is_refused)
    assert NO_SHORTAGE not in outcome.json["summary"]


@pytest.mark.parametrize(("free_gib", "supported"), [(60, {"CARD"}), (8, set())])
def test_a_steady_occupant_counts_if_the_log_and_the_samples_agree(free_gib, supported, tmp_path):
    line = f"Free memory on device ({free_gib}/80 GiB) on startup is less than desired GPU memory utilization"
    outcome = diagnose(tmp_path, evidence(pod(mib=SIZE), log(f"ValueError: {line} (0.9, 72.0 GiB)."), card(20480)))
    assert outcome.supported == supported


def test_a_killed_child_beside_a_full_working_set_leaves_the_limit_open(tmp_path):
    working_set = i.series("container_memory_working_set_bytes", 7.9 * GIB, **i.OURS)
    outcome = diagnose(tmp_path, evidence(pod(i.ended(247)), log(WORDING[Kind.CHILD_KILLED][0]), working_set))
    assert outcome.verdicts["LIMIT"] == "unconfirmed" and "journalctl" in outcome.plan


def test_the_plan_asks_only_for_series_that_are_missing(tmp_path):
    def plan(name, metrics):
        return diagnose(tmp_path / name, evidence(pod(mib=8192), log(CUDA_OOM), metrics)).plan

    xids = i.series("DCGM_FI_DEV_XID_ERRORS", 0, UUID=i.CARD)
    assert "FB_USED" not in plan("memory", ROOMY) and "XID_ERRORS" in plan("memory", ROOMY)
    assert "DCGM" not in plan("both", ROOMY + xids)
    assert "FB_USED" in plan("cut short", card(4000, range(5, 200, 15)))


def test_a_server_that_runs_on_needs_no_samples_after_its_error(tmp_path):
    files = evidence(pod(i.RUNNING, restarted=False), log((100, WORDING[Kind.HOST][0]), (590, PROBES[0])))
    assert "FB_USED" not in diagnose(tmp_path, files | {"metrics.json": card(4000, range(5, 200, 15))}).plan


def test_on_a_node_with_the_agent_the_plan_asks_for_its_series_and_not_hamis(tmp_path):
    node = i.node()
    node["metadata"]["annotations"] = {native.CARDS: native.write_cards((), native.AgentStatus())}
    plan = diagnose(tmp_path, evidence(pod(mib=8192), log(CUDA_OOM), objects=[node])).plan
    assert "aliquot_gpu_memory_used_bytes" in plan and "aliquot_container_gpu_memory_used_bytes" in plan
    assert "hami" not in plan and "vGPU" not in plan


def test_a_refusal_by_the_slice_needs_no_steps_on_the_host_unless_something_was_killed(tmp_path):
    def plan(name, end):
        return diagnose(tmp_path / name, evidence(pod(end, mib=8192, restarted=False), log(i.shim(), CUDA_OOM))).plan

    assert plan("running", i.RUNNING) == ""
    assert "FB_USED" in plan("ended", i.ended()) and "journalctl" not in plan("ended", i.ended())
    assert "journalctl" in plan("killed", i.KILLED)


def on_vendor(resource):
    return pod(card=None, resources={"limits": {resource: "1", "memory": "8Gi"}})


@pytest.mark.parametrize("resource", ["amd.com/gpu", "gpu.intel.com/xe", "habana.ai/gaudi"])
def test_another_vendors_pod_is_not_sent_to_dcgm_or_cleared_by_the_lack_of_xids(resource, tmp_path):
    quiet = i.kernel((-60, "eth0: link up"), (END + 60, "eth0: link up"))
    outcome = diagnose(tmp_path, evidence(on_vendor(resource), log(i.torch()), kernel=quiet))
    assert "dcgm" not in outcome.text.lower() and outcome.verdicts["XID"] == "unconfirmed"
    assert ("gpu_used_vram" in outcome.plan) == (resource == "amd.com/gpu")


@pytest.mark.parametrize("prefix", ["", "amd_"])
def test_the_series_that_the_plan_asks_amds_exporter_for_settle_the_card(prefix, tmp_path):
    def memory(used, **labels):
        labels |= {"serial_number": "692251001124", "hostname": "gpu-1"}
        free = i.series(f"{prefix}gpu_free_vram", SIZE - used, **labels)
        return i.series(f"{prefix}gpu_used_vram", used, **labels) + free

    for ours, other, supported in ((SIZE - 300, 0, {"CARD", "self"}), (0, SIZE - 300, set())):
        metrics = memory(ours, gpu_id="1", **i.OURS) + memory(other, gpu_id="0")
        outcome = diagnose(tmp_path, evidence(on_vendor("amd.com/gpu"), log(i.torch().replace("CUDA", "HIP")), metrics))
        assert outcome.supported == supported and "_vram" not in outcome.plan

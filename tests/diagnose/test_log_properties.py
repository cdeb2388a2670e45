"""No line of a container's or a kernel's log stops a diagnosis."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aliquot.diagnose.logs.signatures import figures, recognise
from tests.support.builders import incidents as i
from tests.support.properties.damage import damaged

FAILURES = (
    i.CUDA_OOM,
    i.torch(),
    i.shim(),
    i.hami(9, 8),
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 1024.00 MiB on device 0: cudaMalloc failed: out of memory",
)
KERNEL_LINES = (
    i.kernel((i.END, i.kill())),
    i.kernel((i.END, i.xid(79))),
    f"[Mon Mar  2 10:09:59 2026] {i.kill('node')}\n",
    "Mar  2 10:09:59 gpu-1 kernel: Task in /kubepods/a killed as a result of limit of /kubepods\n",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("evidence")


@given(damaged(*FAILURES))
def test_a_line_gives_real_sizes_or_none(line):
    sizes = figures(found[1]) if (found := recognise(line)) else {}
    assert all(size >= 0 and math.isfinite(size) for size in sizes.values())


@given(log=damaged(*map(i.log, FAILURES)), kernel=damaged(*KERNEL_LINES), noise=st.binary(max_size=8))
def test_any_logs_give_a_verdict_on_every_cause(folder, log, kernel, noise):
    files = i.evidence(i.pod(mib=8192)) | {"main.log": log.encode() + noise, "dmesg.txt": kernel.encode() + noise}
    verdicts = i.diagnose(folder, files).verdicts
    assert {verdicts[cause] for cause in i.SHORT.values()} <= {"supported", "refuted", "unconfirmed"}

"""The checks. Each returns its figures, or raises Failed with them."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from aliquot.agent.nvml import Device, Nvml
from aliquot.agent.throttle import Throttle
from aliquot.selftest.container import Container
from aliquot.selftest.cuda import OUT, OUT_OF_MEMORY, CudaError
from aliquot.selftest.rig import SLICE_BYTES, Failed, Rig, require
from aliquot.selftest.routes import ROUTES, STEP, Free, plain
from aliquot.selftest.worker import Worker

_PART = SLICE_BYTES // 4
_MOST_UNCOUNTED = 128 << 20
_TOLERANCE = 0.05  # of the card's time
_KERNEL_SECONDS = 0.005


class Result(NamedTuple):
    check: str
    passed: bool
    figures: str


def run_checks(nvml: Nvml, device: Device, seconds: float) -> Iterator[Result]:
    checks: dict[str, Callable[[Rig], str]] = {
        "queries show the slice": _queries,
        **{f"the limit holds for {name}": partial(_route, take) for name, take in ROUTES.items()},
        "processes share one limit": _processes,
        "a neighbour carries on": _neighbour,
        "the shim and NVML agree on memory": _memory_figure,
        "utilisation follows the load": _utilisation,
        "one compute limit holds": partial(_compute, [30]),
        "two compute limits hold": partial(_compute, [30, 70]),
    }
    with TemporaryDirectory(prefix="aliquot-selftest-") as folder:
        rig = Rig(nvml, device, Path(folder), seconds)
        for name, check in checks.items():
            try:
                yield Result(name, True, check(rig))
            except Failed as failure:
                yield Result(name, False, str(failure))


def _mib(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"


def _require_refusal(take: Callable[[Worker, int], Free], worker: Worker, size: int) -> None:
    try:
        take(worker, size)
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
    else:
        raise Failed(f"{_mib(size)} more were given in a slice of {_mib(SLICE_BYTES)}")


def _queries(rig: Rig) -> str:
    with rig.container() as container:
        worker = container.start()
        plain(worker, _PART)
        free, total = worker.call("cuMemGetInfo_v2", OUT, OUT)
        totals = {total, worker.call("cuDeviceTotalMem_v2", OUT, 0)}
        used = {total - free, container.usage().used_bytes}
        for nvml_total, _, nvml_used in worker.ask("nvml_memory", rig.uuid):
            totals.add(nvml_total)
            used.add(nvml_used)
        figures = f"{' or '.join(map(_mib, used))} used of {' or '.join(map(_mib, totals))}"
        return require(totals == {SLICE_BYTES} and len(used) == 1 and min(used) >= _PART, figures)


def _route(take: Callable[[Worker, int], Free], rig: Rig) -> str:
    with rig.container() as container:
        worker = container.start()
        before = container.usage().used_bytes
        free = take(worker, _PART)
        counted = container.usage().used_bytes - before
        _require_refusal(take, worker, SLICE_BYTES + STEP)
        free()
        after = container.usage()
        left = after.used_bytes - before
        figures = f"{_mib(counted)} counted for {_mib(_PART)}, {after.refusals} refused, {_mib(left)} left over"
        return require(_PART <= counted <= _PART + STEP and after.refusals == 1 and left == 0, figures)


def _processes(rig: Rig) -> str:
    with rig.container() as container:
        first, second = container.start(), container.start()
        rest = SLICE_BYTES - container.usage().used_bytes
        plain(first, rest)
        _require_refusal(plain, second, 1)
        first.kill()
        plain(second, rest)
        return f"{_mib(rest)} passed from a killed process to another"


def _neighbour(rig: Rig) -> str:
    with rig.container() as greedy, rig.container() as neighbour:
        worker, other = greedy.start(), neighbour.start()
        plain(worker, SLICE_BYTES - greedy.usage().used_bytes)
        _require_refusal(plain, worker, 1)
        plain(other, SLICE_BYTES - neighbour.usage().used_bytes)
        other.ask("spin", _KERNEL_SECONDS)
        other.ask("synchronize")
        return f"it took {_mib(neighbour.usage().used_bytes)} and ran a kernel"


def _memory_figure(rig: Rig) -> str:
    with rig.container() as container:
        worker = container.start()
        plain(worker, _PART)
        counted, measured = container.usage().used_bytes, (rig.nvml.memory(rig.uuid).by_pid or {}).get(worker.pid)
        if measured is None:
            raise Failed(f"NVML has no figure for process {worker.pid}; in a container, use the host's PID namespace")
        return require(abs(measured - counted) <= _MOST_UNCOUNTED, f"{_mib(counted)} and {_mib(measured)}")


def _load(rig: Rig, throttles: dict[Container, Throttle | None], part: float) -> list[tuple[float, float]]:
    """For each container: the part of the time that its finished kernels add up to, and what NVML read."""
    workers = [container.start() for container in throttles]
    for worker in workers:
        worker.ask("start_work", part, _KERNEL_SECONDS)
    rig.watch(throttles, rig.seconds)
    began, before = time.monotonic(), [worker.ask("worked") for worker in workers]
    readings = rig.watch(throttles, rig.seconds)
    worked = [worker.ask("worked") - earlier for worker, earlier in zip(workers, before, strict=True)]
    elapsed = time.monotonic() - began
    for worker in workers:
        worker.ask("stop_work")
    return [(seconds / elapsed, reading) for seconds, reading in zip(worked, readings, strict=True)]


def _utilisation(rig: Rig) -> str:
    with rig.container() as container:
        [(ran, read)] = _load(rig, {container: None}, 0.6)
        rig.watch({container: None}, 2)
        [idle] = rig.watch({container: None}, 0.5)
        figures = f"{read:.1%} read while it ran {ran:.1%} of the time, and {idle:.1%} once it stopped"
        return require(ran > _TOLERANCE and abs(read - ran) <= _TOLERANCE and idle == 0, figures)


def _compute(limits: Sequence[int], rig: Rig) -> str:
    with rig.container() as first, rig.container() as second:
        pairs = zip((first, second), limits, strict=False)
        shares = _load(rig, {each: Throttle(each.policy_file, each.usage_file, [cores]) for each, cores in pairs}, 1)
    ran = [(cores, share) for cores, (share, _) in zip(limits, shares, strict=True)]
    figures = ", ".join(f"{share:.1%} under a limit of {cores}" for cores, share in ran)
    return require(all(abs(share - cores / 100) <= _TOLERANCE for cores, share in ran), figures)

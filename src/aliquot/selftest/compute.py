"""The checks of utilisation and of compute limits, and the measurement of how NVML credits an idle engine."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from aliquot.agent.compute.pacer import PERIOD_SECONDS
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.selftest.rig import Failed, Found, Rig, Skipped, require
from aliquot.selftest.steps import Step
from aliquot.selftest.worker import Worker

KERNEL_SECONDS = 0.005

_TOLERANCE = 0.05  # of the card's time
_IDLE_SECONDS = 3
_START_SECONDS = 2
_UNEVEN_PART = 0.37  # its batches do not keep step with samples that are 200 or 167 ms apart
_NO_FIGURES = "NVML gives no utilisation for single processes, so compute limits are not enforced"


class _Times(NamedTuple):
    settling: float
    measuring: float


# The card's own figure is exact, and is all a lone container's. Between two, each sample goes to one as by a draw.
_ALONE, _TOGETHER = _Times(8, 8), _Times(15, 60)
_LEAST_TOGETHER_SECONDS = 15  # in less, limits of 30 and 70 cannot be told from equal shares
_LEAST_CREDIT_SECONDS = 6  # in less, a process can be found running in most samples by chance


def compute_checks(seconds: float | None) -> list[Step]:
    """List the checks of compute. `seconds` replaces each load's own times."""
    alone, together = (_Times(seconds, seconds) if seconds else times for times in (_ALONE, _TOGETHER))
    return [
        Step("utilisation follows the load", partial(_utilisation, alone), sum(alone) + _IDLE_SECONDS + _START_SECONDS),
        Step("one compute limit holds", partial(_forced, alone), sum(alone) + _START_SECONDS),
        Step("a compute limit does not bind on an idle card", partial(_unforced, alone), sum(alone) + _START_SECONDS),
        Step("two compute limits hold", partial(_contended, together), sum(together) + _START_SECONDS),
    ]


def idle_credit_measurement(seconds: float | None) -> Step:
    seconds = max(2 * (seconds or _ALONE.measuring), _LEAST_CREDIT_SECONDS)
    return Step(
        "how NVML credits an idle engine", partial(_idle_credit, seconds), seconds + _START_SECONDS, "idle_credit"
    )


class _Load:
    """Containers of one busy process each, which are sampled and throttled as the agent does it."""

    def __init__(self, rig: Rig, workers: Sequence[Worker], throttle: Throttle) -> None:
        self.workers = workers
        self._rig, self._throttle = rig, throttle

    def read(self, seconds: float) -> list[float]:
        """Each container's mean part of the card's time, by NVML."""
        steps = max(round(seconds / PERIOD_SECONDS), 1)
        totals = [0.0] * len(self.workers)
        for _ in range(steps):
            self._rig.sleep(PERIOD_SECONDS)
            self._throttle.step([self._rig.uuid], time.monotonic())
            for number in range(len(totals)):
                if (busy := self._throttle.busy(number)[0]) is None:
                    raise Failed(_NO_FIGURES)
                totals[number] += busy
        return [total / steps for total in totals]

    def measure(self, times: _Times) -> list[tuple[float, float]]:
        """For each container: the part of the time that its finished kernels add up to, and what NVML read."""
        self.read(times.settling)
        before, began = [worker.ask("worked") for worker in self.workers], time.monotonic()
        readings = self.read(times.measuring)
        worked = [worker.ask("worked") - earlier for worker, earlier in zip(self.workers, before, strict=True)]
        elapsed = time.monotonic() - began
        return [(seconds / elapsed, reading) for seconds, reading in zip(worked, readings, strict=True)]


@contextmanager
def _load(rig: Rig, limits: Sequence[int], part: float = 1, always_paced: bool = False) -> Iterator[_Load]:
    owners: dict[int, int] = {}
    throttle, workers = Throttle(rig.nvml, lambda pid, _now: owners.get(pid)), []
    with ExitStack() as stack:
        for number, cores in enumerate(limits):
            container = stack.enter_context(rig.container())
            worker, pid = rig.start_with_pid(container)
            if pid is None:
                raise Failed("NVML does not tell this process from others, so compute limits are not enforced")
            owners[pid] = number
            workers.append(worker)
            files = container.policy_file, container.usage_file
            throttle.add(number, ThrottleSpec((rig.uuid,), (cores,), *files, always_paced=always_paced))
        for worker in workers:
            worker.ask("start_work", part, KERNEL_SECONDS)
        yield _Load(rig, workers, throttle)


def _utilisation(times: _Times, rig: Rig) -> Found:
    with _load(rig, [0], 0.6) as load:
        [(ran, read)] = load.measure(times)
        load.workers[0].ask("stop_work")
        load.read(_IDLE_SECONDS - 0.5)
        [idle] = load.read(0.5)
    figures = f"{read:.1%} read while it ran {ran:.1%} of the time, and {idle:.1%} once it stopped"
    return require(ran > _TOLERANCE and abs(read - ran) <= _TOLERANCE and idle == 0, figures)


def _forced(times: _Times, rig: Rig) -> Found:
    with _load(rig, [30], always_paced=True) as load:
        [(ran, _)] = load.measure(times)
    return require(abs(ran - 0.3) <= _TOLERANCE, f"{ran:.1%} under a limit of 30")


def _unforced(times: _Times, rig: Rig) -> Found:
    with _load(rig, [30]) as load:
        [(ran, _)] = load.measure(times)
    return require(ran > 0.6, f"{ran:.1%} under a limit of 30, with no neighbour")


def _contended(times: _Times, rig: Rig) -> Found:
    if times.measuring < _LEAST_TOGETHER_SECONDS:
        raise Skipped(f"NVML's samples are too few in less than {_LEAST_TOGETHER_SECONDS} s: raise --seconds")
    limits = 30, 70
    with _load(rig, limits) as load:
        ran = [(cores, share) for cores, (share, _) in zip(limits, load.measure(times), strict=True)]
    tolerance = _TOLERANCE * math.sqrt(max(_TOGETHER.measuring / times.measuring, 1))  # the error of a mean of draws
    shares = ", ".join(f"{share:.1%} under a limit of {cores}" for cores, share in ran)
    figures = f"{shares}; {100 * tolerance:.0f} points are allowed over {times.measuring:g} s"
    return require(all(abs(share - cores / 100) <= tolerance for cores, share in ran), figures)


def _idle_credit(seconds: float, rig: Rig) -> Found:
    """A sample has the whole busy time of its period, and names whoever was on the engine at one moment.

    If an idle engine is its last user's, a lone process gets all of the card's busy time. If it is nobody's, it gets
    that of as many samples as find it running.
    """
    with rig.container() as container:
        container.start().ask("start_work", _UNEVEN_PART, KERNEL_SECONDS)
        rig.sleep(1)
        rig.nvml.samples(rig.uuid)
        card: list[float] = []
        readings, credited, began = [], 0.0, time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            rig.sleep(PERIOD_SECONDS)
            if (samples := rig.nvml.samples(rig.uuid)) is None:
                raise Failed(_NO_FIGURES)
            card += samples.busy
            readings.append({"seconds": round(elapsed, 2), "card": samples.busy, "processes": samples.by_pid})
            credited += len(samples.busy) * sum(samples.by_pid.values())
    if not any(card):
        raise Failed(f"NVML showed no use of the card in {len(card)} samples")
    busy, part = sum(card) / len(card), credited / sum(card)
    to_last_user = part > (1 + busy) / 2
    return Found(
        f"to {'its last user' if to_last_user else 'nobody'}: a lone process got {part:.0%} of the busy time "
        f"of a card that was {busy:.0%} busy, in {len(card) / elapsed:.1f} samples a second",
        {
            "to_last_user": to_last_user,
            "credited_part": part,
            "card_busy": busy,
            "samples_per_second": len(card) / elapsed,
            "readings": readings,
        },
    )

"""What the checks run on: one card, containers on it, and the part of the agent that samples and throttles."""

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from aliquot.agent.nvml import Device, Nvml
from aliquot.agent.policy_file import Limit, Policy
from aliquot.agent.throttle import PERIOD_SECONDS, Throttle
from aliquot.model.errors import AliquotError
from aliquot.selftest.container import Container
from aliquot.selftest.cuda import CudaError

SLICE_BYTES = 2 << 30


class Failed(AliquotError):
    """A check does not hold."""


def require(holds: bool, figures: str) -> str:
    """The figures describe the check whether it holds or not."""
    if not holds:
        raise Failed(figures)
    return figures


class Rig:
    def __init__(self, nvml: Nvml, device: Device, folder: Path, seconds: float) -> None:
        self.nvml = nvml
        self.uuid = device.uuid
        self.seconds = seconds  # for a load to settle, and again to be measured
        self._folders = (folder / str(number) for number in itertools.count())

    @contextmanager
    def container(self) -> Iterator[Container]:
        policy = Policy((Limit(self.uuid, SLICE_BYTES),))
        with Container(next(self._folders), policy, {"CUDA_VISIBLE_DEVICES": self.uuid}) as container:
            try:
                yield container
            except (CudaError, AliquotError) as error:
                last_words = [] if isinstance(error, Failed) else container.log()[-1:]
                raise Failed("; ".join([str(error), *last_words])) from None

    def watch(self, throttles: Mapping[Container, Throttle | None], seconds: float) -> list[float]:
        """Samples the card as the agent does. Returns each container's mean part of its time."""
        steps = max(round(seconds / PERIOD_SECONDS), 1)
        totals = dict.fromkeys(throttles, 0.0)
        for _ in range(steps):
            time.sleep(PERIOD_SECONDS)
            if (by_pid := self.nvml.busy_by_pid(self.uuid)) is None:
                raise Failed("NVML gives no utilisation for single processes, so compute limits are not enforced")
            for container, throttle in throttles.items():
                busy = min(sum(by_pid.get(worker.pid, 0) for worker in container.workers), 1)
                totals[container] += busy
                if throttle:
                    throttle.step(time.monotonic(), [busy])
        return [total / steps for total in totals.values()]

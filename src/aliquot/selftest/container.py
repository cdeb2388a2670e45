"""Processes under the shim that share a policy and a usage file, as those of a container do."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from aliquot.agent.containers.policy_file import Policy, write_policy
from aliquot.agent.containers.usage_file import CardUsage, create_usage, read_usage
from aliquot.agent.host.libraries import shim_environment, shim_library
from aliquot.model.errors import AliquotError
from aliquot.selftest.worker import PROGRAM, Worker


class Container:
    def __init__(self, folder: Path, policy: Policy, variables: Mapping[str, str]) -> None:
        folder.mkdir(parents=True)
        self.policy_file, self.usage_file, self.log_file = folder / "policy", folder / "usage", folder / "log"
        self.policy = policy
        shim = folder / shim_library().name
        shim.symlink_to(shim_library())  # its own path may have a space, which the loader cannot take
        self.environment = {**os.environ, **shim_environment(self.policy_file, self.usage_file, shim), **variables}
        self.workers: list[Worker] = []
        write_policy(self.policy_file, policy)
        create_usage(self.usage_file, len(policy.limits))
        self._stack = ExitStack()
        self._log = self._stack.enter_context(self.log_file.open("ab"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self, ordinal: int | None = 0, **variables: str) -> Worker:
        """Start a process, with a context on that card unless it is None."""
        worker = self.run(PROGRAM, **variables)
        if ordinal is not None:
            worker.ask("use", ordinal)
        return worker

    def run(self, command: Sequence[str], **variables: str) -> Worker:
        """Start a program that answers as `programs.serve` does."""
        worker = self._stack.enter_context(Worker({**self.environment, **variables}, self._log, command))
        self.workers.append(worker)
        return worker

    def usage(self, position: int = 0) -> CardUsage:
        if (usage := read_usage(self.usage_file, len(self.policy.limits))) is None:
            raise AliquotError(f"{self.usage_file} is damaged")
        return usage[position]

    def log(self) -> list[str]:
        return self.log_file.read_text(errors="replace").splitlines()

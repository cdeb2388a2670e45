"""A process that uses a GPU as its parent tells it to, over a pipe."""

import ctypes
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, Self

from aliquot.model.errors import AliquotError
from aliquot.selftest.cuda import OUT, Argument, Cuda, CudaError, invoke

_CUDA_12 = 12000


class Program(Cuda):
    """What a worker can be asked to do."""

    def __init__(self) -> None:
        super().__init__()
        self._stop = threading.Event()
        self._working: threading.Thread | None = None

    def call_resolved(self, name: str, *arguments: Argument) -> Any:
        """As CUDA's runtime library finds a function."""
        address, _ = self.call("cuGetProcAddress_v2", name.encode(), OUT, _CUDA_12, 0, OUT)
        return invoke(ctypes.CFUNCTYPE(ctypes.c_int)(address), name, arguments)

    def nvml_memory(self, uuid: str) -> list[tuple[int, int, int]]:
        """Total, free and used, from each of NVML's two calls."""
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        answers = (pynvml.nvmlDeviceGetMemoryInfo(handle, version) for version in (None, pynvml.nvmlMemory_v2))
        return [(memory.total, memory.free, memory.used) for memory in answers]

    def start_work(self, part: float, kernel_seconds: float, ordinal: int = 0) -> None:
        def work() -> None:
            self.use(ordinal)
            self.keep_busy(part, self._stop.is_set, kernel_seconds)

        self._stop.clear()
        self._working = threading.Thread(target=work, daemon=True)
        self._working.start()

    def worked(self) -> float:
        return self.worked_seconds

    def stop_work(self) -> None:
        self._stop.set()
        if self._working:
            self._working.join()


class Worker:
    """The parent's end. What the worker prints goes to `log`."""

    def __init__(self, environment: Mapping[str, str], log: IO[bytes]) -> None:
        command = (sys.executable, "-m", __name__)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def call(self, symbol: str, *arguments: Argument) -> Any:
        return self.ask("call", symbol, *arguments)

    def ask(self, method: str, *arguments: object) -> Any:
        """Runs a method of `Program` there. Raises CudaError as it does."""
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` tells of it
            _write(self._process.stdin, (method, arguments))

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            answer = pickle.load(self._process.stdout)
        except EOFError:
            raise AliquotError(f"the process ended with status {self._process.wait()}") from None
        if isinstance(answer, CudaError):
            raise answer
        return answer


def _write(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a driver may print
    program = Program()
    with suppress(EOFError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                _write(answers, getattr(program, method)(*arguments))
            except CudaError as error:
                _write(answers, error)


if __name__ == "__main__":
    _serve()

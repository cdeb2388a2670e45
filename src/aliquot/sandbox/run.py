"""Runs the whole sandbox until it is interrupted."""

import asyncio
import fcntl
import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from aliquot.cluster.live import context_collections
from aliquot.kube.api import Api, ApiError, connect
from aliquot.kube.credentials import Target
from aliquot.kube.serving import on_stop_signal, wait
from aliquot.manifests import kinds
from aliquot.manifests.queues import queue_definition
from aliquot.model.errors import AliquotError, InputError
from aliquot.sandbox.children import LOOPBACK, Child, free_ports
from aliquot.sandbox.control_plane import ControlPlane, answers
from aliquot.sandbox.keys import write_private
from aliquot.sandbox.kubelet import Kubelet
from aliquot.sandbox.nodes import FLEET, gpu_node
from aliquot.sandbox.programs import install_programs

_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_SERVED_WITHIN_TRIES = 300
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Ready(NamedTuple):
    kubeconfig: Path
    kubectl: Path
    metrics: list[str]


def run_sandbox(folder: Path | None, announce: Callable[[Ready], None]) -> None:
    """With no folder, the state is temporary."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = stack.enter_context(_state_folder(folder))
        programs = install_programs()
        plane = stack.enter_context(ControlPlane(programs, folder / "control-plane"))
        address = f"{LOOPBACK}:{free_ports(1)[0]}"
        command = [
            sys.executable,
            "-m",
            "aliquot",
            "scheduler",
            f"--kubeconfig={plane.kubeconfig}",
            f"--listen={address}",
        ]
        scheduler = Child("scheduler", command, folder)
        stack.callback(scheduler.stop)
        stack.callback(_ignore_stop_signals)  # a second Ctrl-C must not cut the clean-up short
        ready = Ready(folder / "kubeconfig", programs / "kubectl", [f"http://{address}/metrics"])

        def publish() -> None:
            write_private(ready.kubeconfig, plane.kubeconfig.read_bytes())
            write_private(folder / "sandbox.json", json.dumps({"dashboard": None, "metrics": ready.metrics}).encode())
            announce(ready)

        scheduler.wait_until(lambda: answers(f"http://{address}/readyz"))
        asyncio.run(_serve(Target(str(plane.kubeconfig)), [*plane.children, scheduler], publish))


async def _serve(target: Target, children: list[Child], publish: Callable[[], None]) -> None:
    stop = on_stop_signal()
    async with connect(target) as api:
        await _furnish(api)
        kubelet = asyncio.create_task(Kubelet(api).run())
        try:
            publish()
            while not stop.is_set():
                if kubelet.done():
                    kubelet.result()
                for child in children:
                    child.check()
                await wait(stop, 0.5)
        finally:
            kubelet.cancel()


async def _furnish(api: Api) -> None:
    items = [(_DEFINITIONS, queue_definition()), *(("/api/v1/nodes", gpu_node(*node)) for node in FLEET)]
    for path, item in items:
        try:
            await api.request("POST", path, item)
        except ApiError as error:
            if error.status != 409:  # it is there from the last run
                raise
    for _ in range(_SERVED_WITHIN_TRIES):
        if kinds.QUEUE in await context_collections(api):
            return
        await asyncio.sleep(0.1)
    raise AliquotError("the API server does not serve the Queue resource")


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _state_folder(folder: Path | None) -> Iterator[Path]:
    with ExitStack() as stack:
        folder = (folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aliquot-")))).resolve()
        try:
            (folder / "control-plane").mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "control-plane" / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AliquotError(f"{folder}: another sandbox is running there") from None
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}") from None
        # These two say "ready", so they exist only while that is true.
        for name in ("kubeconfig", "sandbox.json"):
            if name == "kubeconfig" and not _is_ours(folder / name):
                raise InputError(
                    f"{folder / name}: not a sandbox's kubeconfig, and would be replaced; use another --dir"
                )
            (folder / name).unlink(missing_ok=True)
            stack.callback((folder / name).unlink, missing_ok=True)
        yield folder


def _is_ours(kubeconfig: Path) -> bool:
    original = kubeconfig.parent / "control-plane" / "admin.kubeconfig"
    return not kubeconfig.exists() or original.exists()

"""Gives each scheduler the same start: a new control plane, on a copy of one prepared store."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aliquot.kube import watch
from aliquot.kube.api import Api, connect
from aliquot.kube.credentials import Target
from aliquot.sandbox.children import LOOPBACK, Child, free_ports
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.programs import install_programs
from aliquot.scheduler.binding.binder import CONCURRENT_BINDS
from tests.support.cluster import Scheduler, path_of
from tests.support.programs.peer import kube_scheduler

T = TypeVar("T")
Object = dict[str, Any]

ALIQUOT, PEER = "Aliquot", "kube-scheduler"
SCHEDULER_NAME = "default-scheduler"  # both answer to it, so both get the very same pods
_QUIET_SHARE = 0.05


class Cluster(NamedTuple):
    """The cluster at the start of a run."""

    name: str
    objects: Callable[[], Iterable[Object]]
    prepare: Callable[["Testbed"], None] = lambda _: None  # before the objects are created


class Testbed(NamedTuple):
    plane: ControlPlane
    folder: Path
    api: Api

    @contextmanager
    def scheduler(self, name: str) -> Iterator[Child]:
        if name == PEER:
            with kube_scheduler(install_programs(), self.folder, self.plane.kubeconfig) as child:
                yield child
        else:
            flags = f"--scheduler-name={SCHEDULER_NAME}", f"--dashboard-address={LOOPBACK}:{free_ports(1)[0]}"
            child = Scheduler(self.folder, self.plane.kubeconfig, *flags).child
            try:
                yield child
            finally:
                child.stop()

    def server_cpu(self) -> float:
        """Of the API server and etcd together."""
        return sum(map(cpu_seconds, self.plane.children))

    async def create(self, item: Object) -> None:
        await self.api.request("POST", path_of(item), item, seconds=120)

    async def listed(self, path: str, selector: str = "") -> list[Object]:
        pages = watch.pages(self.api, watch.Collection(path, selector), size=5000)
        return [json.loads(bytes(item)) async for page in pages for item in page.items or ()]


def run_on(cluster: Cluster, stores: Path, measure: Callable[[Testbed], Awaitable[T]]) -> T:
    store = prepare_store(cluster, stores)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(store, Path(folder, "etcd"))
        return _on_new_plane(Path(folder), measure)


def prepare_store(cluster: Cluster, stores: Path) -> Path:
    async def fill(testbed: Testbed) -> None:
        cluster.prepare(testbed)
        await concurrently(testbed.create, cluster.objects())

    if not (store := stores / cluster.name).exists():
        print(f"Creating {cluster.name}", file=sys.stderr)
        stores.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=stores) as folder:
            _on_new_plane(Path(folder), fill)
            Path(folder, "etcd").rename(store)
    return store


def _on_new_plane(folder: Path, measure: Callable[[Testbed], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with connect(Target(str(plane.kubeconfig))) as api:
            return await measure(Testbed(plane, folder, api))

    with ControlPlane(install_programs(), folder, controllers=False) as plane:
        return asyncio.run(connected())


async def concurrently(do: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await do(item)

    await asyncio.gather(*(work() for _ in range(CONCURRENT_BINDS)))


def cpu_seconds(child: Child) -> float:
    child.check()
    fields = Path(f"/proc/{child.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(child: Child) -> float:
    return int(Path(f"/proc/{child.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def share_of_core(child: Child, seconds: float) -> float:
    before, began = cpu_seconds(child), time.monotonic()
    await asyncio.sleep(seconds)
    return (cpu_seconds(child) - before) / (time.monotonic() - began)


async def until_quiet(child: Child) -> None:
    async with asyncio.timeout(600):
        while await share_of_core(child, 1) > _QUIET_SHARE:
            pass

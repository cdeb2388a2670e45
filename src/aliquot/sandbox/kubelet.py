"""Stands in for the kubelet of every node: it admits bound pods, runs them, and completes their deletion."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence, Set

from msgspec import Raw

from aliquot.agent.kubelet.plugin_api import CallFailed
from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError, pod_path
from aliquot.sandbox.host import Host
from aliquot.sandbox.pod_life import PodLife
from aliquot.sandbox.pod_spec import ContainerSpec, PodSpec, read_pod_spec

log = logging.getLogger(__name__)

_BOUND_PODS = watch.Collection("/api/v1/pods", "spec.nodeName!=")
_CONCURRENT_WRITES = 8
_SETTLE_SECONDS = 0.02  # changes that come together are written together


def _in_creation_order(pods: list[PodSpec]) -> None:
    pods.sort(key=lambda pod: str(pod.meta.creation_timestamp))


def _switched_on() -> asyncio.Event:
    (power := asyncio.Event()).set()
    return power


class Kubelet:
    def __init__(
        self, api: Api, hosts: Sequence[Host], arrange: Callable[[list[PodSpec]], None] = _in_creation_order
    ) -> None:
        """`arrange` orders the pods that are admitted in one batch."""
        self._api = api
        self._hosts = {host.name: host for host in hosts}
        self._arrange = arrange
        self._writes = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._tasks = asyncio.TaskGroup()
        self._active: set[str] = set()  # the UIDs of pods that may hold devices
        self._deleting: set[str] = set()
        self._arrivals: list[PodSpec] = []
        self._arrived = asyncio.Event()
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._admitted: dict[str, tuple[PodSpec, PodLife]] = {}  # the active pods that have been let in
        self._power: dict[str, asyncio.Event] = defaultdict(_switched_on)  # by node

    async def run(self) -> None:
        reflector = watch.Reflector(self._api, _BOUND_PODS, self._changed, self._gone)
        async with self._tasks:
            self._tasks.create_task(reflector.run())
            await reflector.synced.wait()
            while await self._arrived.wait():
                self._arrived.clear()
                batch, self._arrivals = self._arrivals, []
                self._arrange(batch)
                for pod in batch:
                    await self._admit(pod)

    async def admit_again(self) -> None:
        """Do what a kubelet does just after it has started: admit every pod again, and fail those that it cannot.

        Only a container that is running is excused. A finished init container is not.
        """
        for uid, (pod, life) in list(self._admitted.items()):
            if error := await self._allocate(pod, [c for c in pod.containers if not life.is_running(c.name)]):
                self._end(uid)
                await asyncio.wait([self._lives[uid]])
                await self._reject(pod, error)

    def is_on(self, node: str) -> bool:
        return self._power[node].is_set()

    def power_off(self, node: str) -> None:
        """End the node's containers. Until `power_on`, none of its pods is admitted, reported on or deleted."""
        self._power[node].clear()
        for pod, life in self._admitted.values():
            if pod.node == node:
                life.lose_power()

    def power_on(self, node: str) -> None:
        self._power[node].set()

    def fail_programs(self, cards: Set[str]) -> None:
        """Have the programs on these cards exit with an error, as real ones do when a card fails under them."""
        for _, life in self._admitted.values():
            life.fail_programs(cards)

    def _changed(self, raw: Raw) -> None:
        pod = read_pod_spec(raw)
        uid = pod.meta.uid
        if pod.meta.deletion_timestamp:
            if uid not in self._deleting:
                self._deleting.add(uid)
                self._tasks.create_task(self._delete(pod))
        elif pod.finished:
            self._end(uid)
        elif uid not in self._active and uid not in self._lives:
            self._active.add(uid)
            self._arrive(pod)

    def _arrive(self, pod: PodSpec) -> None:
        self._arrivals.append(pod)
        self._arrived.set()

    async def _arrive_with_power(self, pod: PodSpec) -> None:
        await self._power[pod.node].wait()
        self._arrive(pod)

    def _gone(self, uid: str) -> None:
        self._end(uid)
        self._lives.pop(uid, None)
        self._deleting.discard(uid)

    def _end(self, uid: str) -> None:
        self._active.discard(uid)
        self._admitted.pop(uid, None)
        if (life := self._lives.get(uid)) and not life.cancelling():
            life.cancel()

    async def _admit(self, pod: PodSpec) -> None:
        uid = pod.meta.uid
        if not self.is_on(pod.node):
            self._tasks.create_task(self._arrive_with_power(pod))
        elif error := await self._allocate(pod, pod.containers):
            self._lives[uid] = self._tasks.create_task(self._reject(pod, error))
        elif uid in self._active:
            self._lives[uid] = self._tasks.create_task(self._live(pod))

    async def _allocate(self, pod: PodSpec, containers: Sequence[ContainerSpec]) -> CallFailed | None:
        """Give devices to the containers. Returns the error that rejects the pod, if there is one."""
        try:
            for container in containers:
                if (host := self._hosts.get(pod.node)) and pod.meta.uid in self._active:
                    await host.devices.allocate(pod.meta.uid, container.asked, self._active)
        except CallFailed as error:
            return error
        return None

    async def _reject(self, pod: PodSpec, error: CallFailed) -> None:
        status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": f"Pod was rejected: {error}"}
        await self._write_status(pod, status)

    async def _live(self, pod: PodSpec) -> None:
        changed = asyncio.Event()
        life = PodLife(pod, self._hosts.get(pod.node), changed.set, self._power[pod.node])
        self._admitted[pod.meta.uid] = pod, life
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(life.run())
            while changed.is_set() or not running.done():
                await changed.wait()
                await asyncio.sleep(_SETTLE_SECONDS)
                await self._power[pod.node].wait()
                changed.clear()
                if running.done():
                    self._active.discard(pod.meta.uid)  # before the scheduler hears of the room
                await self._write_status(pod, life.status())

    async def _delete(self, pod: PodSpec) -> None:
        meta = pod.meta
        self._end(meta.uid)
        if life := self._lives.get(meta.uid):
            await asyncio.wait([life])
        await self._power[pod.node].wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta.uid}}
        await self._write("DELETE", pod_path(meta.namespace, meta.name), options)

    async def _write_status(self, pod: PodSpec, status: object) -> None:
        path = f"{pod_path(pod.meta.namespace, pod.meta.name)}/status"
        await self._write("PATCH", path, {"metadata": {"uid": pod.meta.uid}, "status": status})

    async def _write(self, method: str, path: str, body: object) -> None:
        async def write() -> None:
            async with self._writes:
                await self._api.request(method, path, body)

        await retried(write, "stand-in kubelet")


async def retried(write: Callable[[], Awaitable[object]], writer: str) -> None:
    """Repeat a write until the API server takes it, or rejects it for good. `writer` begins each line of the log."""
    while True:
        try:
            await write()
            return
        except ApiError as error:
            if not error.is_outdated:  # else the object has gone, or has been replaced
                log.warning("%s: %s", writer, error)
            if error.is_definite and error.status != 429:
                return
            await asyncio.sleep(2)

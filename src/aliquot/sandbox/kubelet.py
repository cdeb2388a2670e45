"""Stands in for the kubelet of every node: it reports pods as started and finished, and runs nothing."""

import asyncio
import logging
import time
from typing import Any

from msgspec import Raw, field

from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError, pod_path
from aliquot.kube.writes import now
from aliquot.manifests import objects
from aliquot.manifests.lenient import decode
from aliquot.manifests.values import decimal

log = logging.getLogger(__name__)

RUN_SECONDS = "SANDBOX_RUN_SECONDS"
_BOUND_PODS = watch.Collection("/api/v1/pods", "spec.nodeName!=")
_CONCURRENT_WRITES = 8


class _Variable(objects.Named):
    value: str = ""


class _Container(objects.Named):
    image: str = ""
    restart_policy: str = ""
    env: list[_Variable] = field(default_factory=list)


class _Spec(objects.Wire):
    containers: list[_Container]
    init_containers: list[_Container] = field(default_factory=list)
    restart_policy: str = ""


class _Pod(objects.Object, kw_only=True):
    spec: _Spec
    status: objects.PodStatus = field(default_factory=objects.PodStatus)


class Kubelet:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._writes = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._tasks = asyncio.TaskGroup()
        self._next_steps: dict[str, asyncio.Task[None]] = {}  # by pod UID
        self._started: dict[str, tuple[float, str]] = {}

    async def run(self) -> None:
        async with self._tasks:
            await watch.Follower(self._api, _BOUND_PODS, self._changed, self._gone).run()

    def _changed(self, raw: Raw) -> None:
        pod = decode(raw, _Pod)
        uid = pod.metadata.uid
        if uid in self._next_steps:
            self._next_steps[uid].cancel()
        self._started.setdefault(uid, (time.monotonic(), now()))
        self._next_steps[uid] = self._tasks.create_task(self._advance(pod))

    def _gone(self, uid: str) -> None:
        self._started.pop(uid, None)
        if task := self._next_steps.pop(uid, None):
            task.cancel()

    async def _advance(self, pod: _Pod) -> None:
        meta = pod.metadata
        path = pod_path(meta.namespace, meta.name)
        started, started_at = self._started[meta.uid]
        identity = {"uid": meta.uid, "resourceVersion": meta.resource_version}
        if meta.deletion_timestamp:
            await self._write("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": meta.uid}})
        elif pod.status.phase == "Pending":
            status = _status(pod, started_at, running=True)
            await self._write("PATCH", f"{path}/status", {"metadata": identity, "status": status})
        elif pod.status.phase == "Running" and (seconds := _run_seconds(pod)) is not None:
            await asyncio.sleep(started + seconds - time.monotonic())
            status = _status(pod, started_at, running=False)
            await self._write("PATCH", f"{path}/status", {"metadata": identity, "status": status})

    async def _write(self, method: str, path: str, body: object) -> None:
        while True:
            try:
                async with self._writes:
                    await self._api.request(method, path, body)
                return
            except ApiError as error:
                if error.status in (404, 409):  # a newer version is on its way through the watch
                    return
                log.warning("stand-in kubelet: %s", error)
                await asyncio.sleep(2)


def _run_seconds(pod: _Pod) -> float | None:
    """A pod that is always restarted never finishes."""
    values = (v.value for container in pod.spec.containers for v in container.env if v.name == RUN_SECONDS)
    seconds = [float(number) for number in map(decimal, values) if number is not None]
    return max(seconds) if seconds and pod.spec.restart_policy != "Always" else None


def _status(pod: _Pod, started_at: str, *, running: bool) -> dict[str, Any]:
    def container_status(container: _Container, runs: bool) -> dict[str, Any]:
        ended = {"exitCode": 0, "reason": "Completed", "startedAt": started_at, "finishedAt": now()}
        state = {"running": {"startedAt": started_at}} if runs else {"terminated": ended}
        names = {"name": container.name, "image": container.image, "imageID": ""}
        return {**names, "ready": runs, "started": runs, "restartCount": 0, "state": state}

    conditions = {"Initialized": True, "ContainersReady": running, "Ready": running}
    return {
        "phase": "Running" if running else "Succeeded",
        "startTime": started_at,
        "conditions": [{"type": k, "status": str(v), "lastTransitionTime": now()} for k, v in conditions.items()],
        "initContainerStatuses": [
            container_status(init, running and init.restart_policy == "Always") for init in pod.spec.init_containers
        ],
        "containerStatuses": [container_status(container, running) for container in pod.spec.containers],
    }

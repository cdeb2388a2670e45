"""One pod on a stand-in node: its containers start in order and restart by its policy, and its status says so."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from aliquot.agent.kubelet.plugin_api import CallFailed
from aliquot.kube.writes import now
from aliquot.sandbox.host import Host
from aliquot.sandbox.pod_spec import ContainerSpec, PodSpec
from aliquot.sandbox.proc_folder import container_cgroup
from aliquot.sandbox.runtime import Bundle, NotCreated, NotRun

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
_START_ERROR = 128
_NOTICE_SECONDS = 1  # until a program finds that its card has failed


class _Ending(NamedTuple):
    status: int
    reason: str


_SUCCEEDED, _FAILED = _Ending(0, "Completed"), _Ending(1, "Error")
_POWER_LOST = _Ending(255, "Unknown")  # as containerd reports it after a reboot


@dataclass
class _Run:
    """A running container, which ends as `ending` says when its time is up."""

    timeout: asyncio.Timeout
    cards: Sequence[str]  # those that its program uses
    ending: _Ending = _SUCCEEDED

    def end(self, ending: _Ending, seconds: float = 0) -> None:
        if not self.timeout.expired():
            self.ending = ending
            self.timeout.reschedule(asyncio.get_running_loop().time() + seconds)


class PodLife:
    """Runs one pod's containers. With no `host`, its node has no agent, and nothing is really run."""

    def __init__(self, pod: PodSpec, host: Host | None, changed: Callable[[], None], power: asyncio.Event) -> None:
        """No container starts unless `power` is set."""
        self.phase = "Pending"
        self._pod = pod
        self._host = host
        self._changed = changed
        self._power = power
        self._runs: dict[str, _Run] = {}
        self._began = now()
        self._states: dict[str, dict[str, Any]] = {}
        self._last_states: dict[str, dict[str, Any]] = {}  # how the run before ended
        self._ids: dict[str, list[str]] = {container.name: [] for container in pod.containers}  # one for each run
        self._started = {container.name: asyncio.Event() for container in pod.containers}
        self._initialized = False

    async def run(self) -> None:
        self._changed()
        async with asyncio.TaskGroup() as tasks:
            lasting: dict[str, asyncio.Task[bool]] = {}
            succeeded = await self._run_all(tasks, lasting)
            for sidecar in lasting.values():
                sidecar.cancel()
        self.phase = "Succeeded" if succeeded else "Failed"
        self._changed()

    def is_running(self, container: str) -> bool:
        return "running" in self._states.get(container, ())

    def lose_power(self) -> None:
        for run in self._runs.values():
            run.end(_POWER_LOST)

    def fail_programs(self, cards: Set[str]) -> None:
        for run in self._runs.values():
            if not cards.isdisjoint(run.cards):
                run.end(_FAILED, _NOTICE_SECONDS)

    def status(self) -> dict[str, Any]:
        containers = self._pod.containers
        ready = all(self.is_running(c.name) for c in containers if not c.asked.phase.transient)
        conditions = {"Initialized": self._initialized, "ContainersReady": ready, "Ready": ready}
        return {
            "phase": self.phase,
            "startTime": self._began,
            "conditions": [{"type": k, "status": str(v), "lastTransitionTime": now()} for k, v in conditions.items()],
            "initContainerStatuses": [self._status_of(c) for c in containers if not c.is_app],
            "containerStatuses": [self._status_of(c) for c in containers if c.is_app],
        }

    async def _run_all(self, tasks: asyncio.TaskGroup, sidecars: dict[str, asyncio.Task[bool]]) -> bool:
        for container in (container for container in self._pod.containers if not container.is_app):
            if not container.asked.phase.transient:
                sidecars[container.name] = tasks.create_task(self._keep_running(container))
                await self._started[container.name].wait()
            elif not await self._keep_running(container):
                return False
        self._initialized = True
        apps = {c.name: tasks.create_task(self._keep_running(c)) for c in self._pod.containers if c.is_app}
        for name in apps:
            await self._started[name].wait()
        self.phase = "Running"
        self._changed()
        return all([await app for app in apps.values()])

    async def _keep_running(self, container: ContainerSpec) -> bool:
        """Run a container until it will not be started again. Returns True if it succeeded."""
        pause, is_sidecar = _FIRST_PAUSE, not (container.is_app or container.asked.phase.transient)
        status: int | None  # None if it was not even created
        while True:
            await self._power.wait()
            try:
                status = await self._run_once(container, await self._create(container))
            except (CallFailed, NotCreated, OSError) as error:
                status = None
                self._set(container, {"waiting": {"reason": "CreateContainerError", "message": str(error)}})
            except NotRun as error:
                status = _START_ERROR
                self._ids[container.name].append(secrets.token_hex(32))
                self._set(
                    container, {"terminated": {"exitCode": status, "reason": "StartError", "message": str(error)}}
                )
                self._started[container.name].set()
            if status == 0 or (status and self._pod.restart_policy == "Never" and not is_sidecar):
                return not status
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _create(self, container: ContainerSpec) -> Bundle | None:
        if container.problem:
            raise NotCreated(container.problem)
        if self._host is None:
            return None
        return self._host.runtime.create(await self._host.devices.pre_start(self._pod.meta.uid, container.asked))

    async def _run_once(self, container: ContainerSpec, bundle: Bundle | None) -> int:
        await self._power.wait()
        meta, started, ending = self._pod.meta, now(), _SUCCEEDED
        self._ids[container.name].append(container_id := secrets.token_hex(32))
        self._set(container, {"running": {"startedAt": started}})
        self._started[container.name].set()
        try:
            async with asyncio.timeout(container.seconds if container.seconds < math.inf else None) as timeout:
                self._runs[container.name] = _Run(timeout, bundle.cards if bundle and container.work else ())
                if self._host and bundle and container.work:
                    name = f"{meta.namespace}_{meta.name[:100]}_{container.name}"
                    cgroup = container_cgroup(meta.uid, container_id)
                    run = self._host.runtime.run(name, cgroup, bundle, container.work, privileged=container.privileged)
                    ending = _FAILED._replace(status=await run or 1)
                else:
                    await asyncio.Event().wait()
        except TimeoutError:
            ending = self._runs[container.name].ending
        finally:
            del self._runs[container.name]
            ended = {"exitCode": ending.status, "reason": ending.reason}
            self._set(container, {"terminated": {**ended, "startedAt": started, "finishedAt": now()}})
        return ending.status

    def _set(self, container: ContainerSpec, state: dict[str, Any]) -> None:
        if (before := self._states.get(container.name, {})) != state:
            if "terminated" in before:
                self._last_states[container.name] = before
            self._states[container.name] = state
            self._changed()

    def _status_of(self, container: ContainerSpec) -> dict[str, Any]:
        ids = self._ids[container.name]
        state = self._states.get(container.name, {"waiting": {"reason": "ContainerCreating"}})
        runs = "running" in state
        status = {"name": container.name, "image": container.image, "imageID": "", "state": state}
        status["lastState"] = self._last_states.get(container.name, {})
        identity = {"containerID": f"containerd://{ids[-1]}"} if ids else {}
        return {**status, **identity, "ready": runs, "started": runs, "restartCount": max(len(ids) - 1, 0)}

"""Injects the card faults and node failures that a node's annotations ask for, and undoes them when those are removed.

The control plane's node lifecycle controller is off, so this also does what that does for a node that is silent.
"""

import asyncio
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from aliquot.agent.cards.faults import XIDS_THAT_NEED_A_RESET
from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError, pod_path
from aliquot.kube.writes import now, record_node_event
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.sandbox.children import Child
from aliquot.sandbox.control_plane import answers
from aliquot.sandbox.host import Host
from aliquot.sandbox.kubelet import Kubelet

log = logging.getLogger(__name__)

_PREFIX = "sandbox.aliquot.io/"
_DOWN = "down"
_XID = re.compile(r"xid(?:-([0-9]{1,2}))?")
_UNREACHABLE = "node.kubernetes.io/unreachable"
_NOTHING, _RESET, _OFF_THE_BUS = 0, 1, 79  # NVML's recovery actions, and the Xid after which it asks for a reboot
_RETRY_SECONDS = 1


class Failures:
    def __init__(self, api: Api, kubelet: Kubelet, agents: Mapping[Host, Child]) -> None:
        self._api = api
        self._kubelet = kubelet
        self._agents = agents
        self._hosts = {host.name: host for host in agents}
        self._asked: dict[str, dict[str, str]] = {}  # each node's annotations, less the prefix
        self._xids: dict[str, int] = {}  # those in force, by the card's UUID
        self._changes: asyncio.Queue[str] = asyncio.Queue()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.Reflector(self._api, watch.NODES, self._changed, lambda _: None).run())
            while name := await self._changes.get():
                try:
                    await self._apply(name)
                except ApiError as error:
                    if error.status != 404:  # else the node has been deleted
                        log.warning("cannot fail or restore node %s: %s", name, error)
                        asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._changes.put_nowait, name)

    def _changed(self, raw: Raw) -> None:
        meta = decode(raw, corev1.Object).metadata
        asked = {key.removeprefix(_PREFIX): text for key, text in meta.annotations.items() if key.startswith(_PREFIX)}
        if asked != self._asked.get(meta.name, {}):
            self._asked[meta.name] = asked
            self._changes.put_nowait(meta.name)

    async def _apply(self, name: str) -> None:
        host, asked = self._hosts.get(name), self._asked[name]
        xids: dict[str, int] = {}
        for key, text in sorted(asked.items()):
            try:
                xids |= _read(key, text, host)
            except ValueError as error:
                message = f"{_PREFIX}{key} is ignored: {error}"
                await record_node_event(self._api, name, "SandboxAnnotationIgnored", message, warning=True)
        if host:
            self._set_xids(host, xids)
        await (self._fail(name, host) if asked.get(_DOWN) == "true" else self._restore(name, host))

    def _set_xids(self, host: Host, xids: Mapping[str, int]) -> None:
        for card in host.cards:
            code = xids.get(card.uuid, 0)
            if code == self._xids.get(card.uuid, 0):
                continue
            self._xids[card.uuid] = code
            host.driver.set_recovery_action(card.uuid, _NOTHING)
            if code:
                host.driver.raise_xid(card.uuid, code)
            if code in XIDS_THAT_NEED_A_RESET:
                if code != _OFF_THE_BUS:
                    host.driver.set_recovery_action(card.uuid, _RESET)
                self._kubelet.fail_programs({card.uuid, *(instance.uuid for instance in card.instances)})

    async def _fail(self, name: str, host: Host | None) -> None:
        self._kubelet.power_off(name)
        if host:
            host.is_down = True
            self._agents[host].process.kill()
            self._agents[host].process.wait()
        if await self._set_ready(name, is_ready=False):
            on_node = watch.Collection("/api/v1/pods", f"spec.nodeName={name}")
            for raw in await watch.items(self._api, on_node):
                meta, unready = decode(raw, corev1.Object).metadata, {"type": "Ready", "status": "False"}
                patch = {"status": {"conditions": [{**unready, "lastTransitionTime": now()}]}}
                with suppress(ApiError):
                    await self._api.request("PATCH", f"{pod_path(meta.namespace, meta.name)}/status", patch)

    async def _restore(self, name: str, host: Host | None) -> None:
        if self._kubelet.is_on(name):
            return
        if host:
            host.is_down = False
            self._agents[host].revive()
            await self._agents[host].until(partial(answers, f"http://{host.address}/readyz"))
        await self._set_ready(name, is_ready=True)
        self._kubelet.power_on(name)

    async def _set_ready(self, name: str, *, is_ready: bool) -> bool:
        """Write the node's condition and taints. Returns False if they were so already."""
        path = f"{watch.NODES.path}/{name}"
        taints: list[dict[str, Any]] = msgspec.json.decode(await self._api.get(path))["spec"].get("taints", [])
        others = [taint for taint in taints if taint["key"] != _UNREACHABLE]
        if not is_ready and others != taints:
            return False
        ours = [{"key": _UNREACHABLE, "effect": effect, "timeAdded": now()} for effect in ("NoSchedule", "NoExecute")]
        status, reason = ("True", "StandIn") if is_ready else ("Unknown", "NodeStatusUnknown")
        condition = {"type": "Ready", "status": status, "reason": reason, "lastTransitionTime": now()}
        await self._api.request("PATCH", f"{path}/status", {"status": {"conditions": [condition]}})
        await self._api.request("PATCH", path, {"spec": {"taints": others if is_ready else others + ours}})
        return True


def _read(key: str, text: str, host: Host | None) -> dict[str, int]:
    """Return the Xid that an annotation gives each card. Raises ValueError if it is not understood."""
    if key == _DOWN:
        if text not in ("true", "false"):
            raise ValueError("its value must be true or false")
        return {}
    if not (named := _XID.fullmatch(key)):
        raise ValueError("the names are xid, xid-INDEX and down")
    if not re.fullmatch(r"[1-9][0-9]{0,2}", text):
        raise ValueError("its value must be an Xid from 1 to 999, such as 79")
    if not host:
        raise ValueError("the node has no stand-in driver")
    if named[1] and int(named[1]) >= len(host.uuids):
        raise ValueError(f"the node's cards are numbered from 0 to {len(host.uuids) - 1}")
    return dict.fromkeys([host.uuids[int(named[1])]] if named[1] else host.uuids, int(text))

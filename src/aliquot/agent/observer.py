"""The agent's process as an observer, which only measures and records: it serves no device and keeps no file."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import web
from msgspec import Raw

from aliquot.agent.cards.faults import Faults
from aliquot.agent.cards.inventory import Inventory
from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.endpoints import Endpoints
from aliquot.agent.grant_check import Cards
from aliquot.agent.hardware import Hardware, Readings, Survey
from aliquot.agent.host.cgroups import Processes
from aliquot.agent.kubelet.plugin_api import CallFailed
from aliquot.agent.kubelet.pod_resources import list_devices, plugin_names, published_names
from aliquot.agent.memory.lender import Lender
from aliquot.agent.metrics import make_page
from aliquot.agent.observed_pods import ObservedPods
from aliquot.agent.pods import readable_pod
from aliquot.agent.settings import Settings
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.agent.usage.idleness import Idleness
from aliquot.kube import watch
from aliquot.kube.api import Api, connect
from aliquot.kube.discovery import served_versions
from aliquot.kube.serving import on_stop_signal, serving, until_one_ends, wait
from aliquot.manifests.api import corev1, kinds, resourcev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import native
from aliquot.manifests.dra.gpus import NVIDIA
from aliquot.manifests.metrics.exposition import Exposition
from aliquot.manifests.readers.observed import Observation, read_observation, write_observation

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.5  # pods that start together cost one write
_LIST_SECONDS = 10  # the kubelet's API has no watch


async def run_observer(settings: Settings, socket: Path) -> None:
    """`socket` is that of the kubelet's PodResources API."""
    stop = on_stop_signal()
    with Nvml() as nvml:
        async with connect(settings.target) as api:
            await _Observer(settings, socket, api, nvml).run(stop)
    log.info("stopped")


class _Observer:
    def __init__(self, settings: Settings, socket: Path, api: Api, nvml: Nvml) -> None:
        self._settings = settings
        self._socket = socket
        self._api = api
        self._changed = asyncio.Event()
        self._surveyed = asyncio.Event()
        self._pods = ObservedPods()
        self._status = StatusWriter(api, settings.node, native.OBSERVED)
        self._cards: Cards = {}
        self._slices: dict[str, dict[str, str]] = {}  # the UUIDs of each ResourceSlice's devices, by its UID
        self._recorded = ""  # the node's annotation
        self._kubelet_problem = ""
        loop, processes = asyncio.get_running_loop(), Processes(settings.proc_root)
        faults = Faults(None, settings.recovery_seconds)
        self._inventory = Inventory(nvml, faults, None, settings.ignored_xids, settings.proc_root)
        self._hardware = Hardware(
            nvml,
            processes,
            self._inventory,
            Lender(nvml, processes, lambda _: None),  # it acts only on containers under the shim
            lambda *found: loop.call_soon_threadsafe(self._cards_surveyed, *found),
            Idleness(settings.idle_seconds),
        )

    async def run(self, stop: asyncio.Event) -> None:
        node = self._settings.node
        pods = watch.Collection("/api/v1/pods", f"spec.nodeName={node}")
        own_node = watch.Collection(watch.NODES.path, f"metadata.name={node}")
        await self._api.check_access(f"{watch.NODES.path}/{node}")
        for collection in (pods, own_node):
            await self._api.check_access(collection.path, {"limit": "1", "fieldSelector": collection.field_selector})
        reflectors = [
            watch.Reflector(self._api, pods, self._pod_changed, self._pod_gone),
            watch.Reflector(self._api, own_node, self._node_changed, lambda _: None),
        ]
        kind = kinds.SLICE
        for version in (await served_versions(self._api, {(kind.group, kind.plural): kind.versions})).values():
            slices = watch.Collection(kind.path(version), f"spec.nodeName={node},spec.driver={NVIDIA}", optional=True)
            reflectors.append(watch.Reflector(self._api, slices, self._slice_changed, self._slice_gone))
        endpoints = Endpoints(self._hardware, self._surveyed, self._page_maker)
        routes = {"/healthz": endpoints.health, "/readyz": self._ready, "/metrics": endpoints.scrape}
        async with serving(routes, self._settings.listen, native.AGENT_PORT) as address:
            log.info("started as an observer", extra={"address": address, "node": node})
            jobs = [*(reflector.run() for reflector in reflectors), self._status.run(), self._observe(reflectors)]
            await until_one_ends([stop.wait(), *jobs])

    async def _observe(self, reflectors: list[watch.Reflector]) -> None:
        for reflector in reflectors:
            await reflector.synced.wait()
        with suppress(Malformed):  # carry on from the observer before this one, in case the kubelet is down
            recorded = read_observation(self._recorded).pods
            self._pods.known = {uid: cards for uid, cards in recorded.items() if uid in self._pods.pods}
        with self._hardware:
            await self._surveyed.wait()
            while True:
                self._changed.clear()
                await self._ask_kubelet()
                self._status.keep_only(self._pods.pods.keys())
                self._hardware.running = self._pods.running_containers(self._cards)
                problems = (self._kubelet_problem,) if self._kubelet_problem else tuple(self._pods.problems)
                known = dict(sorted(self._pods.known.items()))
                self._status.publish_text(write_observation(Observation(tuple(self._cards.values()), known, problems)))
                await wait(self._changed, _LIST_SECONDS)
                await asyncio.sleep(_DEBOUNCE_SECONDS)

    async def _ask_kubelet(self) -> None:
        try:
            listed = await list_devices(self._socket)
        except CallFailed as error:
            if not self._kubelet_problem:
                log.warning("cannot list the pods' devices", extra={"path": str(self._socket), "error": str(error)})
            self._kubelet_problem = f"the kubelet's PodResources API does not answer at {self._socket}"
            return
        self._kubelet_problem = ""
        names = plugin_names(self._cards, self._inventory.minors)
        for published in self._slices.values():
            names |= {name: uuid for name, uuid in published.items() if uuid in self._cards}
        self._pods.learn(listed, names)

    def _cards_surveyed(self, cards: Cards, faults: Mapping[str, str], _: Survey | None) -> None:
        pods_on = partial(self._pods.pods_on, cards=cards)
        self._status.report_faults(faults, pods_on, began="has a fault", ended="has recovered")
        if cards != self._cards:
            self._changed.set()
        self._cards = cards
        self._surveyed.set()

    def _pod_changed(self, raw: Raw) -> None:
        if (pod := readable_pod(raw)) is None:
            return
        if pod != self._pods.pods.get(pod.uid):
            self._pods.pod_changed(pod)
            self._changed.set()

    def _pod_gone(self, uid: str) -> None:
        self._pods.pod_gone(uid)
        self._changed.set()

    def _node_changed(self, raw: Raw) -> None:
        self._recorded = decode(raw, corev1.Object).metadata.annotations.get(native.OBSERVED, "")
        self._status.node_changed(raw)

    def _slice_changed(self, raw: Raw) -> None:
        source = decode(raw, resourcev1.ResourceSlice)
        self._slices[source.metadata.uid] = published_names(source.spec)
        self._changed.set()

    def _slice_gone(self, uid: str) -> None:
        self._slices.pop(uid, None)

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._status.published.is_set():
            return web.Response(status=503, text="the node's cards are not recorded yet\n")
        return web.Response(status=503 if self._kubelet_problem else 200, text=f"{self._kubelet_problem or 'ok'}\n")

    def _page_maker(self, readings: Readings) -> Callable[[], Exposition]:
        return partial(make_page, self._settings.node, readings, {}, (), {}, hami=self._settings.hami_metrics)

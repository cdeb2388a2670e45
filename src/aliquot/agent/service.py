"""The agent's process: its start, its reconcile loop and its HTTP endpoints."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial

from aiohttp import web
from msgspec import Raw

from aliquot.agent.admission import PodAdmission
from aliquot.agent.cards.faults import Faults
from aliquot.agent.cards.inventory import Inventory
from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.cdi import Specs
from aliquot.agent.containers.store import Store, locked
from aliquot.agent.device_plugin.handover import wait_for_bound_pods
from aliquot.agent.device_plugin.plugin import Plugin, device_health
from aliquot.agent.device_plugin.prestart import PreStart
from aliquot.agent.endpoints import Endpoints
from aliquot.agent.grant_check import Cards, Cause, NotStarted
from aliquot.agent.hardware import Hardware, Readings, Survey
from aliquot.agent.host import libraries
from aliquot.agent.host.cgroups import Processes
from aliquot.agent.host.file_events import FileEvents
from aliquot.agent.kubelet.checkpoint import RESOURCES, Checkpoint
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.memory.lender import Lender, Stop
from aliquot.agent.metrics import make_page
from aliquot.agent.node import OwnNode, read_own_node
from aliquot.agent.pods import NodePod, readable_pod
from aliquot.agent.resizer import Resizer
from aliquot.agent.settings import Settings
from aliquot.agent.status.card_state import CardState
from aliquot.agent.status.denied_memory import DeniedMemory
from aliquot.agent.status.idle_marks import IdleMarks
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.agent.usage.idleness import Idleness
from aliquot.kube import watch
from aliquot.kube.api import Api, connect
from aliquot.kube.serving import on_stop_signal, serving, until_one_ends
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.dialects import mig, native
from aliquot.manifests.metrics.exposition import Exposition
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.1  # changes that come together are dealt with together
_REPORT_ONLY = watch.Collection(f"/api/v1/namespaces?labelSelector={native.ENFORCEMENT}%3D{native.REPORT_ONLY}")


async def run_agent(settings: Settings) -> None:
    stop = on_stop_signal()
    with ExitStack() as stack:
        nvml = stack.enter_context(Nvml())
        store = Store(settings.state_folder)
        try:
            stack.enter_context(locked(settings.state_folder))
            store.install(libraries.shim_library(), libraries.preload_hook())
            settings.cdi_folders[-1].mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise AliquotError(f"cannot write {error.filename or settings.state_folder}: {error.strerror}") from None
        if not store.can_run_hook:
            log.warning("an image's own /etc/ld.so.preload will be hidden, since --state-dir is on a noexec mount")
        file_events = stack.enter_context(FileEvents())
        async with connect(settings.target) as api:
            await _Agent(settings, api, nvml, store, file_events).run(stop)
    log.info("stopped")


class _Agent:
    def __init__(self, settings: Settings, api: Api, nvml: Nvml, store: Store, file_events: FileEvents) -> None:
        self._settings = settings
        self._api = api
        self._changed = asyncio.Event()
        self._file_events = file_events
        self._leaving = False
        self._node = OwnNode()
        specs = Specs(settings.cdi_folders, settings.cdi_devices)
        self._checkpoint = Checkpoint(settings.plugin_folder)
        self._admission = PodAdmission(store, specs, self._changed.set)
        self._status = StatusWriter(api, settings.node)
        self._state = CardState(self._admission, self._status)
        self._denied = DeniedMemory(store, self._status.report_denial)
        self._idleness = Idleness(settings.idle_seconds)
        self._idle_marks = IdleMarks(store, self._status.mark_idle)
        self._plugins: dict[str, Plugin] = {}  # by resource
        self._new_plugins: asyncio.Queue[Plugin] = asyncio.Queue()
        self._surveyed = asyncio.Event()
        self._report_only: dict[str, str] = {}  # namespaces, by UID
        loop = asyncio.get_running_loop()
        faults = Faults(settings.state_folder, settings.recovery_seconds)
        processes = Processes(settings.proc_root)
        lender = Lender(
            nvml,
            processes,
            lambda stop: loop.call_soon_threadsafe(self._borrower_stopped, stop),
            settings.grant_wait_seconds,
        )
        self._hardware = Hardware(
            nvml,
            processes,
            Inventory(nvml, faults, specs, settings.ignored_xids, settings.proc_root),
            lender,
            lambda *found: loop.call_soon_threadsafe(self._cards_surveyed, *found),
            self._idleness,
        )
        self._holds = GrantHolds(self._follow_containers, self._hardware.settle)
        self._prestart = PreStart(self._checkpoint, self._admission, self._status, self._holds)
        self._resizer = Resizer(self._admission, self._status, self._holds, self._hardware.read)

    async def run(self, stop: asyncio.Event) -> None:
        node = self._settings.node
        watches: list[tuple[watch.Collection, Callable[[Raw], None], Callable[[str], None]]] = [
            (watch.Collection("/api/v1/pods", f"spec.nodeName={node}"), self._pod_changed, self._admission.pod_gone),
            (watch.Collection(watch.NODES.path, f"metadata.name={node}"), self._node_changed, lambda _: None),
            (_REPORT_ONLY, self._namespace_changed, self._namespace_gone),
        ]
        await self._api.check_access(f"{watch.NODES.path}/{node}")
        for collection, _, _ in watches:
            params = {"limit": "1", "fieldSelector": collection.field_selector}
            await self._api.check_access(collection.path, params)
        reflectors = [watch.Reflector(self._api, *arguments) for arguments in watches]
        endpoints = Endpoints(self._hardware, self._surveyed, self._page_maker)
        routes = {"/healthz": endpoints.health, "/readyz": self._ready, "/metrics": endpoints.scrape}
        async with serving(routes, self._settings.listen, native.AGENT_PORT) as address:
            log.info("started", extra={"address": address, "node": node})
            jobs = [*(reflector.run() for reflector in reflectors), self._status.run(), self._serve(reflectors)]
            await until_one_ends([self._leave(stop), self._file_events.run(), *jobs])

    async def _leave(self, stop: asyncio.Event) -> None:
        """End once the agent has been told to stop, and no pod can still reach the kubelet."""
        await stop.wait()
        self._leaving = True
        self._changed.set()
        if self._plugins and not self._admission.is_server:
            log.info("stopping once the kubelet has admitted the pods that are bound")
            await wait_for_bound_pods(self._status, self._admission, self._checkpoint)

    async def _serve(self, reflectors: list[watch.Reflector]) -> None:
        for reflector in reflectors:
            await reflector.synced.wait()
        # The first survey must know whose pods these are, or their memory would seem to be held outside Kubernetes.
        self._hardware.running = self._admission.running_containers()
        now = time.monotonic()
        self._idleness.restore(self._idle_marks.restore(self._admission.pods, now), now)
        with self._hardware:
            await self._surveyed.wait()
            self._prestart.restore()
            await until_one_ends([self._reconcile(), self._register(), self._resizer.run()])

    async def _register(self) -> None:
        """Run the device plugins once the cards are published: the scheduler trusts them as soon as it sees a slot."""
        await self._status.published.wait()
        try:
            self._file_events.on_entries_changed(self._settings.plugin_folder, self._sockets_changed)
        except OSError as error:
            raise AliquotError(f"cannot watch {self._settings.plugin_folder}: {error.strerror}") from None
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task((await self._new_plugins.get()).run())

    async def _reconcile(self) -> None:
        while True:
            self._changed.clear()
            self._resizer.pods_changed()
            try:
                self._admission.adopt_started(self._checkpoint.latest())
                self._status.keep_only(self._admission.pods.keys())
                self._denied.keep_only(self._admission.pods.keys())
                self._follow_containers()
                self._offer()
                self._publish()
                self._admission.clean_up()
            except OSError as error:
                log.error("cannot keep the node's files", extra={"error": str(error)})
            await self._changed.wait()
            await asyncio.sleep(_DEBOUNCE_SECONDS)

    def _sockets_changed(self) -> None:
        for plugin in self._plugins.values():
            plugin.sockets_changed()

    def _follow_containers(self) -> None:
        """Pass the running containers, and each shim's requests for a measurement, to the hardware thread."""
        running = self._admission.running_containers()._replace(holds=tuple(self._holds.current))
        self._hardware.running = running
        for _, container in running.under_shim():
            if files := container.files:
                with suppress(FileNotFoundError):  # its container gets a new one when it restarts
                    self._file_events.on_write(files.usage, partial(self._hardware.measure_soon, files))

    def _publish(self) -> None:
        """Publish the cards, and whether the node accepts GPU pods.

        The kubelet fails a GPU pod unless the agent is registered. No pod is bound to a remote server.
        """
        registered = all(plugin.is_registered for plugin in self._plugins.values())
        accepting = self._admission.is_server or (registered and not self._leaving)
        self._status.publish(self._state.offered(), native.AgentStatus(accepting, self._state.problems()))

    def _offer(self) -> None:
        """Give each device plugin its devices. A MIG profile whose last instance has gone is served with none."""
        entries = self._checkpoint.latest()
        profiles = sorted({mig.PREFIX + card.profile for card in self._admission.cards.values() if card.profile})
        for resource in (*RESOURCES, *profiles):
            if resource not in self._plugins:
                folder = self._settings.plugin_folder
                self._plugins[resource] = Plugin(resource, folder, self._prestart.start, self._changed.set)
                self._new_plugins.put_nowait(self._plugins[resource])
        for resource, plugin in self._plugins.items():
            cards = [
                card for card in self._admission.cards.values() if resource in (*RESOURCES, mig.PREFIX + card.profile)
            ]
            total, healthy = sum(card.slots for card in cards), sum(card.slots for card in cards if card.healthy)
            ours = (e for e in entries if e.resource == resource and e.pod_uid in self._admission.pods)
            plugin.runtime = self._node.runtime
            plugin.offer(device_health({name for entry in ours for name in entry.ids}, total, healthy))

    def _cards_surveyed(self, cards: Cards, faults: Mapping[str, str], survey: Survey | None) -> None:
        if self._state.update_cards(cards, faults):
            self._changed.set()
        if survey and self._state.update_use(survey, self._hardware.running):
            self._changed.set()
        if survey:
            for pod in self._admission.pods.values():
                self._check_denials(pod)
            # An agent that starts queues these writes ahead of the one that lets the node's marks count again.
            self._idle_marks.update(self._admission.pods, self._admission.admitted, survey.spells, time.monotonic())
            self._surveyed.set()

    def _check_denials(self, pod: NodePod) -> None:
        if grant := self._admission.admitted.get(pod.uid):
            self._denied.check(pod, grant, time.monotonic())

    def _borrower_stopped(self, stop: Stop) -> None:
        if pod := self._admission.pods.get(stop.pod_uid):
            self._status.report_stop(pod, stop)

    def _node_changed(self, raw: Raw) -> None:
        self._status.node_changed(raw)
        if (node := read_own_node(raw)) != self._node:
            self._node, self._admission.is_server = node, node.is_server
            self._changed.set()

    def _pod_changed(self, raw: Raw) -> None:
        if (pod := readable_pod(raw)) is None:
            return
        before = self._admission.pods.get(pod.uid)
        if pod.cdi_problem and not pod.finished and not (before and before.cdi_problem):
            self._status.report_refusal(pod, NotStarted(Cause.CDI_DISABLED, pod.cdi_problem))
        if pod.finished:
            self._check_denials(pod)
        self._admission.pod_changed(pod)

    def _namespace_changed(self, raw: Raw) -> None:
        meta = decode(raw, corev1.Object).metadata
        self._report_only[meta.uid] = meta.name
        self._admission.set_report_only(set(self._report_only.values()))

    def _namespace_gone(self, uid: str) -> None:
        self._report_only.pop(uid, None)
        self._admission.set_report_only(set(self._report_only.values()))

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._status.published.is_set():
            return web.Response(status=503, text="the node's cards are not published yet\n")
        if waiting := [resource for resource, plugin in self._plugins.items() if not plugin.is_registered]:
            return web.Response(status=503, text=f"the kubelet has not taken {' or '.join(waiting)}\n")
        if not self._status.node_accepts_pods:
            return web.Response(status=503, text="the node does not accept GPU pods\n")
        return web.Response(text="ok\n")

    def _page_maker(self, readings: Readings) -> Callable[[], Exposition]:
        settings, refusals = self._settings, dict(self._status.refusals)
        pods = self._admission.pods
        violations = [(pods[each.pod_uid], each) for each in self._state.violations if each.pod_uid in pods]
        stops = {(pods[uid].key, *rest): times for (uid, *rest), times in self._status.stops.items() if uid in pods}
        return partial(make_page, settings.node, readings, refusals, violations, stops, hami=settings.hami_metrics)

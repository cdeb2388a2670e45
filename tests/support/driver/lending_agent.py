"""The agent's parts that lend memory, in a process that a test can kill. The test stands for the cluster."""

import asyncio
import sys
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from aliquot.agent.admission import PodAdmission
from aliquot.agent.cards.faults import Faults
from aliquot.agent.cards.inventory import Inventory
from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.cdi import Specs
from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.hardware import Hardware
from aliquot.agent.host.cgroups import Processes
from aliquot.agent.host.file_events import FileEvents
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.memory.lender import Lender
from aliquot.agent.pods import read_node_pod
from aliquot.selftest.programs.serve import serve


class Agent:
    def __init__(self, folder, wait_seconds, grace_seconds):
        self._folder, self._loop = folder, asyncio.new_event_loop()
        self._store, specs = Store(folder), Specs([folder / "cdi"])
        self._admission = PodAdmission(self._store, specs, lambda: None)
        self._events, nvml, processes = FileEvents().__enter__(), Nvml().__enter__(), Processes(folder / "proc")
        inventory = Inventory(nvml, Faults(folder, 300), specs, (), folder / "proc")
        lender, self._cards = Lender(nvml, processes, self._stopped, wait_seconds, grace_seconds), Future()
        self._hardware = Hardware(nvml, processes, inventory, lender, self._surveyed)
        self._holds = GrantHolds(self._follow, self._hardware.settle)
        threading.Thread(target=self._loop.run_until_complete, args=[self._events.run()], daemon=True).start()

    def begin(self, pods):
        """In the agent's order: it lends before it knows the cards."""
        for raw in pods:
            self._admission.pod_changed(read_node_pod(raw))
        self._follow()
        self._hardware.__enter__()
        self._admission.cards = self._cards.result()
        self._follow()

    def update(self, raw):
        self._admission.pod_changed(read_node_pod(raw))
        self._follow()

    def remove(self, uid):
        self._admission.pod_gone(uid)
        self._follow()

    def set_report_only(self, namespaces):
        self._admission.set_report_only(namespaces)
        self._follow()

    def start(self, raw, knows_loans):
        pod = read_node_pod(raw)
        self._admission.pod_changed(pod)
        self._grant(pod, starting=knows_loans)
        self._with_hold(pod, pod.uid not in self._started(), lambda: None)
        (self._folder / "pods" / pod.uid / "started").touch()

    def resize(self, raw):
        pod = read_node_pod(raw)
        self._with_hold(
            pod,
            pod.granted[0].share > self._admission.admitted[pod.uid].card_uses[0].share,
            partial(self._grant, pod, starting=False),
        )

    def _started(self):
        return {path.parent.name for path in self._folder.glob("pods/*/started")}

    def _grant(self, pod, starting):
        self._admission.admitted[pod.uid] = grant = AdmittedGrant(pod.granted, "")
        self._store.record(pod.uid, grant)
        self._store.write_files(
            self._store.files(pod.uid, "main"), pod.granted, (), report_only=False, starting=starting
        )

    def _with_hold(self, pod, takes_back, action):
        async def hold():
            mib = {use.uuid: use.share.memory_mib * takes_back for use in pod.granted}
            async with self._holds.taken_back(pod.uid, "main", mib, seconds=60):
                action()

        asyncio.run_coroutine_threadsafe(hold(), self._loop).result()

    def _follow(self):
        self._hardware.running = running = self._admission.running_containers()._replace(holds=(*self._holds.current,))
        for _, container in running.under_shim():
            self._events.on_write(container.files.usage, partial(self._hardware.measure_soon, container.files))

    def _surveyed(self, cards, *_):
        if not self._cards.done():
            self._cards.set_result(cards)

    def _stopped(self, stop):
        with (self._folder / "stops").open("a") as stops:
            print(stop.pod_uid, stop.message, file=stops)


if __name__ == "__main__":
    serve(partial(Agent, Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))

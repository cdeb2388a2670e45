"""Containers under the real shim on a stand-in card, with the agent's lending and no cluster."""

import json
import os
import secrets
import sys
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path

from aliquot.agent.containers.policy_file import Limit, Policy, read_loan
from aliquot.agent.containers.usage_file import read_waits
from aliquot.agent.host.libraries import CONTAINER_USAGE
from aliquot.sandbox import proc_folder
from aliquot.sandbox.driver import StandInCard, StandInDriver, card_uuid
from aliquot.selftest.container import Container
from aliquot.selftest.worker import PROGRAM, Worker
from tests.support.builders.objects import GRANTS

MIB = 1 << 20
CARD_MIB = 8000
UUIDS = [card_uuid("lending", index) for index in range(2)]
CARD = UUIDS[0]


class Node(ExitStack):
    def __init__(self, folder, variables=()):
        super().__init__()
        self.folder, self.pods, self.agent = folder, {}, None
        self.driver = StandInDriver.create(
            folder / "driver", [StandInCard(u, "Stand-in", CARD_MIB, 300) for u in UUIDS]
        )
        self.variables = self.driver.environment() | dict(variables)
        self.lock = threading.RLock()  # of the pipe to the agent
        for name in ("pods", "proc", "cdi"):
            (folder / name).mkdir()
        (folder / "stops").touch()
        self._log = self.enter_context((folder / "log").open("ab"))

    def start_agent(self, wait_seconds=120, grace_seconds=0.1):
        program = Path(__file__).with_name("lending_agent.py")
        command = [sys.executable, "-P", *map(str, (program, self.folder, wait_seconds, grace_seconds))]
        with self.lock:
            self.agent = self.enter_context(Worker(os.environ | self.driver.environment(), self._log, command))
            self.ask("begin", [pod.raw() for pod in self.pods.values()])

    def ask(self, *request):
        with self.lock:
            return self.agent.ask(*request)

    def run(self, name, grant, ceiling=0, **options):
        """Start a pod of one container, with one process."""
        with self.lock:
            self.pods[name] = pod = Pod(self, name, grant, ceiling, **options)
            pod.start()
        return pod

    def stops(self):
        """The name of each pod that was stopped, and its event's message."""
        names = {pod.uid: name for name, pod in self.pods.items()}
        lines = (line.split(" ", 1) for line in (self.folder / "stops").read_text().splitlines())
        return [(names.get(uid), message) for uid, message in lines]

    def errors(self):
        return [line for line in (self.folder / "log").read_text().splitlines() if "Traceback" in line]


class Pod:
    """Unless it `knows_loans`, its files are as an agent that does not lend makes them. `is_named` is by its status."""

    def __init__(self, node, name, grant, ceiling, *, cards=(CARD,), knows_loans=True, is_named=True, **variables):
        self.node, self.name, self.grant, self.ceiling, self.cards = node, name, grant, ceiling, cards
        self.uid, self.id, self._knows_loans, self._is_named = str(uuid.uuid4()), None, knows_loans, is_named
        policy = Policy(tuple(Limit(card, grant * MIB) for card in cards), measured=True)
        folder = node.folder / "pods" / self.uid / "main"
        self.container = node.enter_context(Container(folder, policy, node.variables | variables))

    def raw(self):
        given = [{"uuid": c, "memory_mib": self.grant, "cores": 0, "ceiling_mib": self.ceiling} for c in self.cards]
        annotations = {GRANTS: json.dumps({"version": 1, "containers": {"main": given}})}
        status = {"name": "main", "containerID": f"containerd://{self.id}", "state": {"running": {}}}
        pod = {
            "metadata": {"name": self.name, "namespace": self.name, "uid": self.uid, "annotations": annotations},
            "spec": {"nodeName": "gpu", "containers": [{"name": "main"}]},
            "status": {"containerStatuses": [status] if self.id and self._is_named else []},
        }
        return json.dumps(pod).encode()

    def start(self):
        """Start its container, or start it again."""
        self.end()
        with self.node.lock:
            self.id = None
            self.node.ask("start", self.raw(), self._knows_loans)
            self.id = secrets.token_hex(32)
            self.node.ask("update", self.raw())
        self.worker = self.add_process()

    def add_process(self, ordinal=0, command=PROGRAM, **variables):
        worker, root = self.container.run(command, **variables), self.node.folder / "proc"
        proc_folder.enter(root, worker.pid, proc_folder.container_cgroup(self.uid, self.id))
        (mounted := root / f"{worker.pid}/root{CONTAINER_USAGE}").parent.mkdir(parents=True)
        mounted.symlink_to(self.container.usage_file)
        worker.ask("device_count") if ordinal is None else worker.ask("use", ordinal)
        return worker

    def end(self):
        for worker in self.container.workers:
            worker.kill()

    def resize(self, grant):
        with self.node.lock:
            self.grant = grant
            self.node.ask("resize", self.raw())

    def loan(self):
        return read_loan(self.container.policy_file, 0, len(self.cards))

    def waits(self):
        return read_waits(self.container.usage_file, len(self.cards))[0]

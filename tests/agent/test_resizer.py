"""The agent's steps of a resize, on its real files, with a process under the shim on the stand-in driver."""

import asyncio
import json
import os
from types import SimpleNamespace

import pytest

from aliquot.agent import resizer
from aliquot.agent.admission import PodAdmission
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers import cdi
from aliquot.agent.containers.policy_file import read_pace, write_pace
from aliquot.agent.containers.store import Store
from aliquot.agent.containers.usage_file import read_usage
from aliquot.agent.host.libraries import shim_environment, shim_library
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.pods import read_node_pod
from aliquot.model.cards import Card
from aliquot.selftest.cuda import OUT
from aliquot.selftest.worker import Worker
from tests.support.builders.objects import GRANTS, pod, with_meta
from tests.support.driver.gpus import UUIDS, is_refused

MIB, CARD = 1 << 20, UUIDS[0]
SIZE = 1000


class Node:
    """One card with the running pod `p`, which is granted 100 MiB unless it has the card whole."""

    def __init__(self, folder, whole=False):
        (folder / "pods").mkdir()
        self.store, self._folder, self._seen = Store(folder), folder, {}
        self.files = self.store.files("p", "main")
        self.uncounted, self.while_measuring = 0, lambda: None
        self.is_lent = False
        self._asked = {"gpu": 1} if whole else {"mem": 100}
        self.restart()
        self.start("p", *((SIZE, 100) if whole else (100, 0)))

    def restart(self):
        self.admission = PodAdmission(self.store, cdi.Specs([self._folder]), lambda: None)
        self.admission.cards = {CARD: Card(CARD, 0, "T4", SIZE)}
        self.resizer = resizer.Resizer(self.admission, None, GrantHolds(lambda: None, self._settle), self._read)
        for each in self._seen.values():
            self.admission.pod_changed(each)

    def show(self, name, mib, cores=0, **more):
        record = {"version": 1, "containers": {"main": [{"uuid": CARD, "memory_mib": mib, "cores": cores}]}} | more
        built = with_meta(pod(name, on="n", annotations={GRANTS: json.dumps(record)}, **self._asked), uid=name)
        built["status"] = {"containerStatuses": [{"name": "main", "containerID": "cri://1", "state": {"running": {}}}]}
        self._seen[name] = read_node_pod(json.dumps(built).encode())
        self.admission.pod_changed(self._seen[name])

    def start(self, name, mib, cores=0):
        self.show(name, mib, cores)
        self.admission.adopt_started([])
        self.write_files(name)

    def write_files(self, name="p"):
        info = self.admission.gpu_container(self._seen[name], "main", self.admission.admitted[name])
        files = self.store.files(name, "main")
        self.store.write_files(files, info.card_uses, info.whole, report_only=False, starting=False)

    def order(self, mib, cores=0, granted=None, revision="1"):
        cards = {CARD: {"memory_mib": mib, "cores": cores}}
        order = {"id": "", "revision": revision, "container": "main", "cards": cards}
        self.show("p", granted or max(mib, self.admitted()), cores, resize=order)

    def step(self):
        report = asyncio.run(self.resizer.step(self._seen["p"], self._seen["p"].resize))
        return f"{report.state}: {report.message}"

    def admitted(self):
        return self.store.admitted_grants()["p"].card_uses[0].share.memory_mib

    async def _settle(self, uuids):
        return not (uuids and self.is_lent)

    async def _read(self):
        usage = read_usage(self.files.usage, 1)[0]
        container = SimpleNamespace(files=self.files)
        share = SimpleNamespace(
            container=container, position=0, usage=usage, used_bytes=usage.used_bytes + self.uncounted
        )
        self.while_measuring()
        return SimpleNamespace(shares=[share])


@pytest.fixture
def node(request, tmp_path):
    return Node(tmp_path, whole=getattr(request, "param", False))


@pytest.fixture
def program(node, driver, tmp_path):
    environment = os.environ | driver.environment() | shim_environment(*node.files[:2], shim_library())
    with (tmp_path / "log").open("wb") as log, Worker(environment, log) as worker:
        worker.ask("use", 0)
        yield worker


def limit_seen_by(program):
    return program.call("cuMemGetInfo_v2", OUT, OUT)[1] // MIB


def test_a_running_process_can_use_what_it_has_grown_by(node, program):
    assert is_refused(program.ask, "allocate", 200 * MIB)
    node.order(300)
    assert (node.step(), node.admitted(), limit_seen_by(program)) == ("Done: ", 300, 300)
    program.ask("allocate", 200 * MIB)


def test_growth_waits_while_borrowers_hold_the_memory_and_a_shrink_does_not(node, monkeypatch):
    monkeypatch.setattr(resizer, "_TAKE_BACK_SECONDS", 0.01)
    monkeypatch.setattr(resizer, "_RETRY_SECONDS", 600)
    node.is_lent = True
    node.order(300)
    assert (node.step(), node.admitted()) == (f"Waiting: borrowers have yet to give back memory of {CARD}", 100)
    node.order(50, revision="2")
    assert (node.step(), node.admitted()) == ("Done: ", 50)


def test_a_shrink_changes_nothing_until_the_use_fits(node, program):
    held = program.ask("allocate", 60 * MIB)
    node.order(50)
    assert node.step() == f"Waiting: container main held 62 MiB of {CARD}, and shrinks once it fits in 50 MiB"
    assert (node.admitted(), limit_seen_by(program)) == (100, 100)
    program.call("cuMemFree_v2", held)
    node.uncounted = 49 * MIB
    assert "held 51 MiB" in node.step()
    node.uncounted = 48 * MIB
    assert (node.step(), node.admitted()) == ("Done: ", 50)
    assert is_refused(program.ask, "allocate", 60 * MIB)


def test_an_allocation_just_before_the_limit_falls_puts_the_shrink_off(node, program, monkeypatch):
    def write_limit(*arguments, real=resizer.write_limit):
        monkeypatch.setattr(resizer, "write_limit", real)
        program.ask("allocate", 60 * MIB)
        real(*arguments)

    monkeypatch.setattr(resizer, "write_limit", write_limit)
    node.order(50)
    assert (node.step()[:7], node.admitted(), limit_seen_by(program)) == ("Waiting", 100, 100)


def test_an_order_that_is_replaced_while_the_agent_measures_is_dropped(node):
    node.order(50)
    node.while_measuring = lambda: node.order(100, revision="2")
    assert (node.step()[:7], node.admitted()) == ("Waiting", 100)


def test_a_record_that_cannot_be_written_leaves_the_former_limit(node, program, monkeypatch):
    def record(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(node.store, "record", record)
    for mib in (50, 300):
        node.order(mib)
        assert (node.step(), limit_seen_by(program)) == (
            "Waiting: the agent cannot write: No space left on device",
            100,
        )


@pytest.mark.parametrize("node", [True], indirect=True)
def test_a_whole_card_that_shrinks_has_a_limit_also_after_a_restart(node, program):
    node.order(50, cores=100)
    assert (node.step(), limit_seen_by(program)) == ("Done: ", 50)
    node.restart()
    node.write_files()
    assert limit_seen_by(program) == 50
    node.order(SIZE, cores=100, revision="2")
    assert (node.step(), limit_seen_by(program) > SIZE) == ("Done: ", True)


def test_a_refusal_stands_after_a_restart_since_the_scheduler_may_have_acted_on_it(node):
    node.start("other", 800)
    node.order(201)
    refusal = f"Refused: the grant takes 201 MiB of {CARD}, where other pods hold 800 of 1000"
    assert node.step() == refusal
    node.restart()
    node.admission.pod_gone("other")
    assert (node.step(), node.admitted()) == (refusal, 100)


def test_an_order_beyond_the_pods_grant_is_refused(node):
    node.order(300, granted=200)
    assert (node.step(), node.admitted()) == (f"Refused: the pod's grant does not cover that size on {CARD}", 100)


def test_a_container_that_another_plugin_started_is_refused_and_one_not_admitted_waits(node):
    node.order(300)
    node.files.policy.unlink()
    assert "does not run under the shim" in node.step()
    del node.admission.admitted["p"]
    assert node.step() == "Waiting: the pod's GPU containers have not started"


@pytest.mark.parametrize("cores", [0, 100])
def test_a_compute_limit_that_is_lifted_leaves_no_pace_behind(node, cores):
    write_pace(node.files.policy, 0, 5000)
    Throttle(None, None).add("p", ThrottleSpec((CARD,), (cores,), *node.files[:2]))
    assert read_pace(node.files.policy, 0) == 0

"""The spells of containers and the marks of their pods, on a clock that the test moves."""

import json
import time

import pytest

from aliquot.agent.containers.running_containers import NO_CONTAINERS, GpuContainer
from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory
from aliquot.agent.pods import read_node_pod
from aliquot.agent.status.idle_marks import IdleMarks
from aliquot.agent.usage.idleness import Idleness
from aliquot.agent.usage.meter import Meter
from aliquot.manifests.dialects.idle_mark import read_idle_since
from aliquot.model.cards import APP, CardUse, ContainerPhase, Share
from aliquot.model.times import timestamp
from tests.support.builders.objects import container, pod, with_meta

MARK, EPOCH = "aliquot.io/idle-since", 1_800_000_000
INIT = ContainerPhase(0, True)


class Node:
    """One pod, whose containers have a card each, and an agent that surveys it every two seconds."""

    def __init__(self, folder, phases):
        (folder / "pods" / "uid").mkdir(parents=True)
        self.store, self.now, self.mark, self.writes, self.is_cut_off = Store(folder), 0, None, [], False
        self.running, self.launches, self.spec = set(phases), dict.fromkeys(phases, 0), {}
        self.grant = AdmittedGrant(tuple(CardUse(name, Share(100), at, "GPU-0") for name, at in phases.items()), "")
        self.start_agent()

    def pods(self):
        built = with_meta(pod("p", *map(container, self.launches)), uid="uid")
        built["metadata"]["annotations"] = {MARK: self.mark} if self.mark else {}
        built["spec"] |= self.spec
        statuses = [{"name": name, "containerID": f"c://{name}", "state": {"running": {}}} for name in self.running]
        return {"uid": read_node_pod(json.dumps(built | {"status": {"containerStatuses": statuses}}).encode())}

    def start_agent(self):
        self.idleness, self.marks = Idleness(), IdleMarks(self.store, self._write)
        self.idleness.restore(self.marks.restore(self.pods(), self.now), self.now)

    def run(self, seconds, *, launching=(), sampled=(), measured=True, has_shim=True):
        for _ in range(seconds // 2):
            self.now += 2
            self.idleness.keep_only([Origin("uid", name) for name in self.running])
            for name in self.running:
                self.launches[name] += name in launching
                if name in sampled:
                    self.idleness.note_work(Origin("uid", name), 0, self.now)
                counts = (self.launches[name],) if has_shim else None
                self.idleness.observe(Origin("uid", name), [measured], counts, self.now, has_shim=has_shim)
            self.marks.update(self.pods(), {"uid": self.grant}, self.idleness.spells(), self.now)

    def idle_seconds(self):
        return self.idleness.seconds(Origin("uid", "main"), 0, self.now)

    def _write(self, _, text):
        self.writes.append(text)
        self.mark = self.mark if self.is_cut_off else text


@pytest.fixture
def make(tmp_path, monkeypatch):
    def make(**phases):
        nodes.append(Node(tmp_path, phases or {"main": APP}))
        return nodes[0]

    nodes = []
    monkeypatch.setattr(time, "time", lambda: EPOCH + nodes[0].now if nodes else EPOCH)
    return make


def at(seconds):
    return timestamp(EPOCH + seconds)


def test_a_spell_begins_five_minutes_after_the_last_kernel_and_costs_two_writes(make):
    node = make()
    node.run(20, launching=["main"])
    node.run(298)
    assert (node.writes, node.idle_seconds()) == ([], 0)
    node.run(2)
    assert (node.writes, node.idle_seconds()) == ([at(20)], 300)
    node.run(200)
    node.run(100, launching=["main"])
    assert (node.writes, node.idle_seconds()) == ([at(20), None], 0)


def test_a_kernel_that_runs_long_after_its_launch_is_work(make):
    node = make()
    node.run(400, sampled=["main"])
    node.run(300)
    assert node.writes == [at(400)]


def test_a_pod_is_idle_from_the_last_kernel_of_any_container(make):
    node = make(main=APP, other=APP)
    node.run(400, launching=["other"])
    assert (node.writes, node.idle_seconds()) == ([], 398)
    node.run(300)
    assert node.writes == [at(400)]


@pytest.mark.parametrize(("running", "is_marked"), [({"setup"}, False), ({"main"}, True), (set(), False)])
def test_a_pod_is_marked_only_once_its_containers_have_started(make, running, is_marked):
    node = make(setup=INIT, main=APP)
    node.running = running
    node.run(310)
    assert bool(node.writes) == is_marked


def test_with_no_shim_idleness_is_reported_and_not_marked(make):
    node = make()
    node.run(310, has_shim=False)
    assert (node.writes, node.idle_seconds()) == ([], 308)


def test_with_no_figures_from_nvml_nothing_is_known(make):
    node = make()
    node.run(310, measured=False)
    assert (node.writes, node.idle_seconds()) == ([], None)


def test_a_pod_with_a_claim_is_not_marked(make):
    node = make()
    node.spec = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "c"}]}
    node.run(310)
    assert node.writes == []


def test_only_a_long_lapse_in_the_figures_ends_a_spell(make):
    node = make()
    node.run(310)
    node.run(6, measured=False)
    node.run(10)
    assert node.writes == [at(2)]
    node.run(12, measured=False)
    assert node.writes == [at(2), None]


def test_a_kernel_that_ended_while_the_agent_was_frozen_is_not_counted_as_idle_time(make):
    node = make()
    node.run(10, sampled=["main"])
    node.now += 1000
    node.run(300)
    assert node.writes == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("launches", [0, 1])
def test_an_agent_that_was_away_keeps_a_mark_only_if_no_kernel_was_launched(make, restarts, launches):
    node = make()
    node.run(310)
    node.now += 1000
    node.launches["main"] += launches
    if restarts:
        node.start_agent()
    node.run(2)
    assert (node.writes, node.idle_seconds()) == (([at(2), None], 0) if launches else ([at(2)], 1310))


def test_a_new_agent_counts_no_time_before_its_start_for_an_unmarked_pod(make):
    node = make()
    node.run(290)
    node.start_agent()
    node.run(302)
    assert node.writes == [at(292)]


@pytest.mark.parametrize("record", [None, "{", '{"version": 2}', '{"version": 1, "since": 1e99, "launches": {}}'])
def test_a_mark_with_no_readable_record_is_removed(make, record):
    node = make()
    node.run(310)
    path = node.store.idle_record("uid")
    path.write_text(record) if record else path.unlink()
    node.start_agent()
    node.run(2)
    assert node.mark is None


def test_a_record_of_version_1_opens(make):
    node = make()
    node.store.idle_record("uid").write_text('{"version":1,"since":1799999000,"launches":{"main":[7]}}')
    node.mark, node.launches["main"] = at(-1000), 7
    node.start_agent()
    node.run(2)
    assert (node.writes, node.idle_seconds()) == ([], 1002)


def test_a_mark_that_someone_else_wrote_or_changed_is_put_right(make):
    node = make()
    node.mark = at(-9000)
    node.run(2)
    assert node.mark is None
    node.run(340)
    node.mark = at(-9000)
    node.run(2)
    assert node.mark == at(2)


def test_a_mark_that_is_still_on_its_way_is_withdrawn_at_the_next_kernel(make):
    node = make()
    node.is_cut_off = True
    node.run(310)
    node.run(2, launching=["main"])
    assert node.writes == [at(2), None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(at(0), EPOCH), ("2027-01-15t09:00:00.5+01:00", EPOCH + 0.5), ("2027-01-15", None), ("soon", None), ("", None)],
)
def test_the_mark_is_read_as_rfc_3339(text, expected):
    assert read_idle_since({MARK: text}) == expected


@pytest.mark.parametrize(("has_process", "expected"), [(True, None), (False, 300)])
def test_on_a_mig_instance_only_a_container_with_no_process_is_known_to_be_idle(tmp_path, has_process, expected):
    origin, use = Origin("uid", "main"), CardUse("main", Share(100), APP, "MIG-0")
    running = NO_CONTAINERS._replace(by_origin={origin: GpuContainer("default", "p", "main", "", (use,), None, False)})
    memory = CardMemory(0, {origin: 0} if has_process else {}, 0, unplaced=False, origins={})
    meter = Meter(None, Processes(tmp_path), 0)  # NVML has no samples for an instance
    meter.follow(running, {}, 0)
    for now in range(0, 302, 2):
        meter.tick({}, now)
        meter.survey({}, {"MIG-0": memory}, now)
    assert meter.idleness.seconds(origin, 0, 300) == expected

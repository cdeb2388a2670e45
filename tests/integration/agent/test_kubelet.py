"""How the agent learns which container is starting. The test makes the kubelet's calls itself, in any order."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from aliquot.agent.host import libraries
from aliquot.agent.kubelet import plugin_api
from aliquot.agent.kubelet.checkpoint import FILE_NAME
from aliquot.sandbox.device_manager import Given
from aliquot.sandbox.pod_spec import read_pod_spec
from aliquot.sandbox.runtime import NotCreated
from tests.support.builders.objects import GRANTS, HAMI_ALLOCATED, container, pod
from tests.support.cluster import PODS, eventually
from tests.support.rig import LIMIT, MIB, NODE, call


class Steps:
    def __init__(self, rig):
        self.rig = rig
        self.pods = {}

    def bind(self, built, **grants):
        (created,) = self.rig.cluster.create(self.rig.granting(built, **grants) if grants else built)
        self.pods[built["metadata"]["name"]] = read_pod_spec(msgspec.Raw(json.dumps(created)))

    def uid(self, name):
        return self.pods[name].meta.uid

    def allocate(self, name, only=None):
        active = set(map(self.uid, self.pods))
        for each in self.pods[name].containers:
            if only in (None, each.name):
                call(self.rig.devices.allocate(self.uid(name), each.asked, active))

    def ids(self, name, inner="main"):
        return set(self.rig.devices.given[self.uid(name), inner, "nvidia.com/gpu"].ids)

    def pre_start(self, name, inner="main"):
        asked = next(each.asked for each in self.pods[name].containers if each.name == inner)
        return call(self.rig.devices.pre_start(self.uid(name), asked))

    def create(self, allocations):
        """The MiB that the container may take of each card, by index."""
        bundle = self.rig.host.runtime.create(allocations)
        limits = self.rig.limits_in(bundle.mounts[libraries.CONTAINER_POLICY])
        assert sorted(bundle.cards) == sorted(limits)
        return {self.rig.uuids.index(uuid): mib for uuid, mib in limits.items()}

    def start(self, name, inner="main"):
        return self.create(self.pre_start(name, inner))

    def remove(self, name):
        """Waits until the agent has removed its files."""
        self.rig.cluster.delete_pod(name)
        folder = self.rig.state / "pods" / self.pods.pop(name).meta.uid
        eventually(lambda: not folder.exists())


@pytest.fixture
def steps(make_rig):
    rig = make_rig(cards=3)
    rig.start_agent()
    return Steps(rig)


def test_equal_requests_admitted_in_reverse_and_started_at_once_are_not_mixed_up(steps):
    names = [f"pod-{number}" for number in range(6)]
    for number, name in enumerate(names):
        steps.bind(pod(name, gpu=1, mem=1000), main=[(number % 3, 1000 + number, 0)])
    for name in reversed(names):
        steps.allocate(name)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(steps.start, names)) == [{number % 3: 1000 + number} for number in range(6)]


def test_containers_that_share_device_ids_get_their_own_grants(steps):
    for name, count in (("fewer", 1), ("same", 2), ("more", 3)):
        built = pod(name, container(gpu=2), init=[container("init", gpu=count)])
        steps.bind(built, init=[(card, 300, 0) for card in range(count)], main=[(2, 500, 0), (1, 500, 0)])
        steps.allocate(name)
        assert len(steps.ids(name, "init") & steps.ids(name)) == min(count, 2)
        assert steps.start(name, "init") == dict.fromkeys(range(count), 300)
        assert steps.start(name) == {1: 500, 2: 500}

    inits = [container("init", gpu=1), container("side", gpu=1, sidecar=True)]
    built = pod("sidecar", container(gpu=1, slot=1), init=inits)
    steps.bind(built, init=[(0, 100, 0)], side=[(1, 200, 0)], main=[(2, 300, 0)])
    steps.allocate("sidecar")
    assert steps.ids("sidecar", "init") == steps.ids("sidecar", "side") != steps.ids("sidecar")
    assert [steps.start("sidecar", name) for name in ("init", "side", "main")] == [{0: 100}, {1: 200}, {2: 300}]


def test_recycled_ids_and_a_recreated_name_get_nothing_of_the_pod_before(steps):
    steps.bind(pod("db-0", gpu=1), main=[(0, 16000, 100)])
    steps.allocate("db-0")
    ids, old = steps.ids("db-0"), steps.pre_start("db-0")
    assert steps.create(old) == {0: None}
    steps.remove("db-0")
    steps.bind(pod("db-0", gpu=1), main=[(0, 9000, 0)])
    steps.allocate("db-0")
    assert (steps.ids("db-0"), steps.start("db-0")) == (ids, {0: 9000})
    with pytest.raises(NotCreated, match="unresolvable"):
        steps.create(old)


@pytest.mark.parametrize("damage", ["stale", "cut short", "missing"])
def test_a_bad_checkpoint_is_written_again_and_nothing_is_guessed(steps, damage):
    checkpoint = steps.rig.host.plugin_folder / FILE_NAME
    steps.bind(pod("old", gpu=1), main=[(0, 1000, 0)])
    steps.allocate("old")
    assert steps.start("old") == {0: 1000}
    stale = checkpoint.read_bytes()
    steps.remove("old")
    steps.bind(pod("new", gpu=1), main=[(1, 2000, 0)])
    steps.allocate("new")
    assert steps.ids("new") == {"share-0"}
    checkpoint.unlink()
    if damage != "missing":
        checkpoint.write_bytes(stale if damage == "stale" else stale[:40])
    with pytest.raises(NotCreated):  # until the agent has spoken
        steps.create([given.reply for given in steps.rig.devices.given.values()])
    assert steps.start("new") == {1: 2000}


def test_the_agent_or_the_kubelet_may_restart_between_any_two_calls(steps):
    """One pod is left at each point of its start, and then all go on."""
    rig = steps.rig

    def restart_agent():
        rig.kill_agent()
        rig.start_agent()

    def life(name, mib):
        steps.bind(pod(name, container(gpu=1), init=[container("init", gpu=1)]), init=[(0, mib, 0)], main=[(1, mib, 0)])
        yield
        steps.allocate(name, "init")
        yield
        steps.allocate(name)
        for inner, card in (("init", 0), ("main", 1), ("main", 1)):  # the last is a container's restart
            yield
            allocations = steps.pre_start(name, inner)
            yield
            assert steps.create(allocations) == {card: mib}
        yield "done"

    for number, restart in enumerate((restart_agent, rig.restart_kubelet)):
        lives = [life(f"pod-{number}-{calls}", 100 * number + calls) for calls in range(1, 9)]
        for calls, each in enumerate(lives, 1):
            for _ in range(calls):
                next(each)
        restart()
        assert [list(each)[-1] for each in lives] == ["done"] * 8


def test_a_container_whose_start_the_agent_missed_waits_for_it(steps):
    rig = steps.rig
    steps.bind(pod("chat", gpu=1), main=[(2, 4000, 0)])
    steps.allocate("chat")
    rig.kill_agent()
    rig.restart_kubelet()
    allocations = steps.pre_start("chat")  # with no plugin registered, the call is skipped
    with pytest.raises(NotCreated, match="unresolvable"):
        steps.create(allocations)
    rig.start_agent()
    assert steps.create(allocations) == {2: 4000}


def test_the_last_check(steps):
    rig, cluster = steps.rig, steps.rig.cluster

    def refusal(name):
        steps.allocate(name)
        with pytest.raises(plugin_api.CallFailed) as refused:
            steps.pre_start(name)
        with pytest.raises(NotCreated):
            steps.create([given.reply for key, given in rig.devices.given.items() if key[0] == steps.uid(name)])
        assert eventually(lambda: cluster.events(name)) == [("GpuRefused", str(refused.value))]
        return str(refused.value)

    def mark(name):
        return json.loads(cluster.pod(name)["metadata"].get("annotations", {}).get("aliquot.io/refused", "{}")).get(
            "reason"
        )

    steps.bind(pod("first", gpu=1), main=[(0, 10000, 60)])
    steps.allocate("first")
    assert steps.start("first") == {0: 10000}
    # What it was admitted with stands, whatever its annotation says later, also for the next agent.
    edited = rig.granting(pod("first"), main=[(1, 16000, 0)])["metadata"]["annotations"]
    cluster.request("PATCH", f"{PODS}/first", {"metadata": {"annotations": edited}})
    rig.kill_agent()
    rig.start_agent()
    assert steps.start("first") == {0: 10000}

    steps.bind(pod("bare", gpu=1, on=NODE))
    steps.bind(pod("garbled", gpu=1, on=NODE, annotations={GRANTS: '{"version": 2}'}))
    steps.bind(pod("memory", gpu=1), main=[(0, 6001, 0)])
    steps.bind(pod("compute", gpu=1), main=[(0, 100, 41)])
    elsewhere = json.dumps({"version": 1, "containers": {"main": [{"uuid": "GPU-x", "memory_mib": 1, "cores": 0}]}})
    steps.bind(pod("elsewhere", gpu=1, on=NODE, annotations={GRANTS: elsewhere}))
    assert refusal("bare").startswith("NoGrant: container main has no grant")
    assert "has version 2" in refusal("garbled")
    assert (
        refusal("memory")
        == f"Overfill: the grant takes 6001 MiB of {rig.uuids[0]}, where other pods hold 10000 of 16000"
    )
    assert "41% of compute" in refusal("compute")
    assert refusal("elsewhere") == "UnknownCard: the grant names GPU-x, which this node does not offer"
    marks = [None, None, "Overfill", "Overfill", "UnknownCard"]
    eventually(lambda: list(map(mark, ("bare", "garbled", "memory", "compute", "elsewhere"))) == marks)
    assert rig.scrape().one("aliquot_agent_refused_starts_total", reason="Overfill") == 2

    steps.bind(pod("exact", gpu=1), main=[(0, 6000, 40)])
    steps.allocate("exact")
    assert steps.start("exact") == {0: 6000}
    steps.remove("first")
    assert steps.start("memory") == {0: 6001}
    eventually(lambda: mark("memory") is None)


def test_pods_that_hamis_or_nvidias_plugin_started_survive_a_takeover(make_rig):
    steps = Steps(rig := make_rig(cards=3))
    hami = {HAMI_ALLOCATED: f";{rig.uuids[0]},NVIDIA,12000,0:;"}
    steps.bind(pod("hami", container("proxy"), container(gpu=1, mem=12000), on=NODE, annotations=hami))
    steps.bind(pod("nvidia", gpu=1, on=NODE))
    steps.bind(pod("by-index", gpu=1, on=NODE))  # its card cannot be told, yet it may restart
    theirs = plugin_api.Allocation(envs=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "theirs"}])
    for name, device in (("hami", f"{rig.uuids[0]}-4"), ("nvidia", rig.uuids[1]), ("by-index", "2")):
        rig.devices.given[steps.uid(name), "main", "nvidia.com/gpu"] = Given([device], theirs)
        running = {"name": "main", "containerID": f"containerd://{'0' * 64}", "state": {"running": {}}}
        status = {"phase": "Running", "containerStatuses": [running]}
        rig.cluster.request("PATCH", f"{PODS}/{name}/status", {"status": status})
    rig.devices.write_checkpoint()
    rig.start_agent()

    rig.scrape_until(lambda page: page.by("pod", LIMIT) == {"hami": 12000 * MIB, "nvidia": 16000 * MIB})
    for name in ("hami", "nvidia", "by-index"):
        steps.allocate(name)  # a kubelet that admits it again needs its old IDs to be healthy
        assert steps.pre_start(name) == [theirs]
    steps.bind(pod("new", gpu=1), main=[(0, 4001, 0)])
    steps.allocate("new")
    with pytest.raises(plugin_api.CallFailed, match="other pods hold 12000"):
        steps.start("new")

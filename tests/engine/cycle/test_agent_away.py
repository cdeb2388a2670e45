"""A node whose agent is away, as during an upgrade."""

import asyncio

import pytest

from aliquot.cluster.messages.unschedulable import describe
from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.manifests.readers.nodes import read_node
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache import absent_agents
from tests.support.builders.objects import agent_says, labelled_node, node, pod
from tests.support.builders.teams import asking, filling, many, pod_group, queue, running
from tests.support.planning import NOW, inputs_of, plan

WAYS = {
    "leaving": {"accepting": False},
    "gone": {"accepting": False, "advertised": False},
    "killed, or back before the node's status shows it": {"advertised": False},
}


def away(built):
    return agent_says(built, **WAYS["gone"])


def read(built):
    ((_, found),) = inputs_of([built]).of(kinds.NODE)
    return read_node(found.object, [])


class Live:
    """An engine that sees the objects as the scheduler does."""

    def __init__(self, *objects):
        self.engine = Engine(EngineOptions())
        self.devices = load(self.engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=False).devices

    def decide(self, *changed_nodes):
        """The node of each pod that is to be bound, and the pods that are to be evicted."""
        for built in changed_nodes:
            self.devices.set_node(read(built))
        decisions = self.engine.decide(NOW.timestamp())
        evicted = [each.pod.name for each_plan in decisions.eviction_plans for each in each_plan.evictions]
        return {each.pod.name: each.node for each in decisions.placements}, evicted

    def why(self, name):
        why = next(self.engine.view.explain([f"default/{name}"]))
        return f"{why.status.reason}: {describe(why.about, why.status)}"


@pytest.mark.parametrize("way", WAYS)
def test_a_gpu_pod_waits_for_the_agent_and_evicts_nobody(way):
    others = node("b", 16000), running("low", "b-0")
    live = Live(agent_says(node("a", 16000), **WAYS[way]), *others, asking("p", priority=9))
    assert live.decide() == ({}, [])
    assert live.why("p").startswith("GpuAgentNotReady: has room on a, whose agent is restarting")
    assert live.decide(node("a", 16000)) == ({"p": "a"}, [])


def test_pods_that_need_no_agent_are_bound_there_and_others_go_elsewhere():
    on_a = {"nodeSelector": {"kubernetes.io/hostname": "a"}}
    half_full = away(node("a", 16000)), running("old", "a-0", mib=8000)
    live = Live(*half_full, node("b", 16000), pod("cpu", spec=on_a), asking("slice", gpu=1, mem=8000))
    assert live.decide() == ({"cpu": "a", "slice": "b"}, [])


def test_a_pod_that_waits_for_the_agent_takes_room_that_comes_free_elsewhere():
    live = Live(away(node("a", 16000)), node("b", 16000), running("old", "b-0"), asking("p"))
    assert live.decide() == ({}, [])
    live.engine.remove_pod("default/old")
    assert live.decide() == ({"p": "b"}, [])


@pytest.mark.parametrize(
    "objects",
    [
        [filling("a", range(2), "low"), asking("p", priority=9)],
        [filling("a", range(2), "low"), pod_group("g", 2), many(2, "g", group="g", priority=9)],
        [queue("x"), queue("y", 1), filling("a", range(2), "over", "x"), asking("p", "y")],
        [queue("x", 2), filling("a", range(2), "half", "x", mib=8000, gpu=1, owned=True), asking("p", "x")],
    ],
    ids=["preemption", "by a gang", "reclaim", "consolidation"],
)
def test_nobody_is_evicted_from_a_node_that_could_not_start_the_next_pod(objects):
    live = Live(away(node("a", 16000, 16000)), *objects)
    assert live.decide() == ({}, [])
    placed, evicted = live.decide(node("a", 16000, 16000))
    assert evicted and not placed


def test_a_gang_starts_whole_once_the_agent_is_back():
    live = Live(away(node("a", 16000)), node("b", 16000), pod_group("g", 2), many(2, "g", group="g"))
    assert live.decide() == ({}, [])
    assert sorted(live.why(name).partition(",")[0] for name in ("g-0", "g-1")) == [
        "GpuAgentNotReady: has room on a",
        "GpuAgentNotReady: its gang has room on a",
    ]
    placed, evicted = live.decide(node("a", 16000))
    assert (sorted(placed.values()), evicted) == (["a", "b"], [])


@pytest.mark.parametrize("way", WAYS)
def test_shares_stay_as_they_were(way):
    nodes = node("a", 16000, 16000), node("b", 16000, 16000)
    held = filling("a", range(2), "x", "x"), filling("b", range(2), "y", "y")
    live = Live(*nodes, queue("x", 1), queue("y", 1), *held, many(2, "more-x", "x"), many(2, "more-y", "y"))
    assert live.decide() == ({}, [])
    before = live.engine.view.queues()
    assert live.decide(agent_says(nodes[0], **WAYS[way])) == ({}, [])
    assert live.engine.view.queues() == before


def test_a_long_absence_no_longer_keeps_pods_from_preempting(monkeypatch):
    monkeypatch.setattr(absent_agents, "TIMEOUT_SECONDS", 0.01)
    live = Live(node("b", 16000), running("low", "b-0"), asking("p", priority=9), asking("q"))

    async def follow():
        changed = asyncio.Event()
        timed = absent_agents.AbsentAgents(live.devices, changed.set)
        timed.set_node(read(away(node("a", 16000))))
        assert live.decide() == ({}, [])
        await changed.wait()
        assert live.decide() == ({}, ["low"])
        timed.set_node(read(away(node("a", 16000, labels={"changed": "true"}))))
        assert live.decide() == ({}, [])
        assert "1 node whose device plugin cannot serve it" in live.why("q")
        timed.set_node(read(node("a", 16000)))
        assert list(live.decide()[0].values()) == ["a"]

    asyncio.run(follow())


def test_the_last_word_of_an_agent_that_nvidias_plugin_replaced_counts_for_nothing():
    replaced = labelled_node("a", 1)
    replaced["metadata"]["annotations"] = away(node("a", 16000))["metadata"]["annotations"]
    assert Live(replaced, asking("p")).decide() == ({"p": "a"}, [])


def test_plan_supposes_that_the_agent_is_there():
    assert plan(away(node("a", 16000)), asking("p", mem=100)).node("p") == "a"

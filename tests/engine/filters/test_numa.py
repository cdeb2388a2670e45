"""A pod is not sent to a kubelet whose Topology Manager would refuse it."""

import random

import pytest

from aliquot.manifests.api import kinds
from tests.cluster.demand.test_placeholders import wanted
from tests.cluster.plan.test_repack import repack
from tests.cluster.why.test_why import changes, holders, why
from tests.support.builders.objects import bare_node, container, labelled_node, node, pod, with_meta
from tests.support.builders.rules import numa_zones
from tests.support.builders.teams import asking, many, pod_group, queue
from tests.support.planning import plan, plan_of_snapshot
from tests.support.watched import Watched

NODE = labelled_node("a", 4)
ZONE = {"cpu": 16, "gpu": 2, "memory": "64Gi"}
YOUNG = "2100-01-01T00:00:00Z"  # nothing is reserved for such a pod
NIC = "example.com/nic"


def twin(**settings):
    return [NODE, numa_zones("a", ZONE, ZONE, **settings)]


def with_free_cards(*free, **attributes):
    return numa_zones("a", *({"gpu": (2, count)} for count in free), **attributes)


def guaranteed(name="main", cpu=1, memory="1Gi", **rest):
    return container(name, cpu=cpu, memory=memory, **rest)


def low(name, **limits):
    return pod(name, on="a", spec={"priority": 0}, labels={"aliquot.io/queue": "ml"}, **limits)


def test_three_cards_do_not_fit_a_zone_of_two():
    result = plan_of_snapshot(twin(scope="pod"), pod("wide", guaranteed(gpu=3, cpu=4)), pod("narrow", gpu=2))
    assert (list(result.placed), result.warnings) == (["narrow"], [])
    assert plan(twin(), pod("wide", gpu=3)).why("wide") == (
        "NumaAlignment: fits on 1 node, but the kubelet there would refuse it: "
        "3 of nvidia.com/gpu cannot be aligned to the NUMA zones, even when they are idle"
    )
    assert plan(twin(), labelled_node("b", 8), pod("wide", gpu=3)).node("wide") == "b"


TWO_PAIRS = pod("p", container(gpu=2), container("other", gpu=2))
BURSTABLE = {"name": "side", "resources": {"requests": {"cpu": "1"}}}


@pytest.mark.parametrize(
    ("settings", "asks", "fits"),
    [
        ({}, pod("p", guaranteed(cpu=16, memory="64Gi", gpu=2)), True),
        ({}, pod("p", guaranteed(cpu=17)), False),
        ({}, pod("p", guaranteed(memory="65Gi")), False),
        ({}, pod("p", guaranteed(cpu="17500m")), True),  # only whole CPUs are its own
        ({}, pod("p", cpu=17), True),
        ({}, pod("p", guaranteed(cpu=17), BURSTABLE), True),
        ({}, pod("p", guaranteed(gpu=3), BURSTABLE), False),
        ({}, pod("p", guaranteed(cpu=17), spec={"resources": {"limits": {"cpu": 17, "memory": "1Gi"}}}), True),
        ({}, TWO_PAIRS, True),
        ({"scope": "pod"}, TWO_PAIRS, False),
        ({}, pod("p", *(guaranteed(name, cpu=10) for name in "xyz")), False),
        ({}, pod("p", guaranteed(cpu=16), init=[guaranteed("init", cpu=16)]), True),
        ({"scope": "pod"}, pod("p", guaranteed(cpu=16), init=[guaranteed("init", cpu=16)]), True),
        ({"scope": "pod"}, pod("p", guaranteed(cpu=16), init=[guaranteed("side", sidecar=True)]), False),
        ({"policy": "restricted"}, pod("p", gpu=3), True),
        ({"policy": "restricted"}, pod("p", guaranteed(gpu=3, cpu=20, memory="100Gi")), True),
        ({"policy": "restricted"}, pod("p", guaranteed(gpu=3, cpu=4, memory="100Gi")), False),
        ({"policy": "best-effort"}, pod("p", gpu=3), True),
        ({"policy": "none"}, pod("p", gpu=3), True),
    ],
)
def test_policies_scopes_and_classes_of_service(settings, asks, fits):
    result = plan(twin(**settings), asks)
    assert result.node("p") == "a" if fits else result.pending["p"]["reason"] == "NumaAlignment"


@pytest.mark.parametrize("policy", ["single-numa-node", "restricted"])
def test_what_is_free_must_be_in_the_same_zone(policy):
    zones = numa_zones("a", {"cpu": (16, 2), "gpu": 2}, {"cpu": 16, "gpu": (2, 0)}, policy=policy)
    result = plan(NODE, zones, pod("p", guaranteed(cpu=4, gpu=1)), pod("q", guaranteed(cpu=2, gpu=1)))
    assert list(result.placed) == ["q"]
    assert result.why("p").endswith("4 CPU and 1 of nvidia.com/gpu cannot be aligned to what is free in the NUMA zones")


def test_a_container_is_held_to_the_zone_of_the_init_container_whose_cpus_it_reuses():
    cluster = NODE, numa_zones("a", {"cpu": (16, 2)}, {"cpu": 16})
    assert "p" in plan(*cluster, pod("p", guaranteed(cpu=8), init=[guaranteed("init", cpu=1)])).pending
    assert "p" in plan(*cluster, pod("p", guaranteed(cpu=8), init=[guaranteed("init", cpu=3)])).placed


@pytest.mark.parametrize(
    ("old", "fits"),
    [("SingleNUMANodePodLevel", False), ("SingleNUMANodeContainerLevel", True), ("BestEffortPodLevel", True)],
)
def test_the_policy_of_an_older_exporter(old, fits):
    zones = numa_zones("a", ZONE, ZONE) | {"attributes": [], "topologyPolicies": [old]}
    assert ("p" in plan_of_snapshot(NODE, zones, TWO_PAIRS).placed) == fits


def test_cpus_are_not_aligned_without_the_static_cpu_policy():
    zones = numa_zones("a", {"cpu": 0, "gpu": 2}, {"cpu": 0, "gpu": 2})
    assert "p" in plan(NODE, zones, pod("p", guaranteed(cpu=40, gpu=2))).placed


def test_the_agents_devices_have_no_zone():
    zones = numa_zones("a", ZONE, ZONE)
    result = plan(node("a", *[16000] * 4), zones, pod("p", gpu=3), pod("q", guaranteed(cpu=17, gpu=1)))
    assert (list(result.placed), result.pending["q"]["reason"]) == (["p"], "NumaAlignment")
    assert len(plan(NODE, zones, many(8, "slice", gpu=1, mem=1000)).placed) == 8


@pytest.mark.parametrize(
    ("zones", "problem"),
    [
        (numa_zones("a", {"gpu": "many"}), "the zone node-0: nvidia.com/gpu"),
        (numa_zones("a", ZONE, policy="strict"), "topologyManagerPolicy"),
        (numa_zones("a", ZONE, scope="node"), "topologyManagerScope"),
        (numa_zones("a", *[ZONE] * 17), "it lists 17 zones, above the limit of 16"),
    ],
)
def test_a_report_that_cannot_be_read_is_named(zones, problem):
    result = plan(NODE, zones, pod("p", gpu=3))
    (warning,) = result.warnings
    assert f"NodeResourceTopology a: not applied, so its kubelet may refuse a pod: {problem}" in warning
    assert "p" in result.placed


@pytest.mark.parametrize("reported_free", [2, 1])
def test_a_running_pod_counts_once_whether_or_not_the_report_has_it(reported_free):
    result = plan(NODE, with_free_cards(reported_free, 2), pod("old", on="a", gpu=1), pod("p", gpu=2), pod("q", gpu=1))
    assert list(result.placed) == ["p", "q"]


def test_a_pod_that_is_placed_is_not_taken_for_use_that_the_report_shows():
    assert len(plan(NODE, with_free_cards(1, 1), many(4, "p")).placed) == 2


def test_a_gang_counts_its_own_pods():
    cluster = labelled_node("a", 6), numa_zones("a", {"gpu": 3}, {"gpu": 3})
    assert len(plan(*cluster, pod_group("g", 2), many(2, "p", group="g", gpu=2)).placed) == 2
    result = plan(*cluster, pod_group("g", 3), many(3, "p", group="g", gpu=2))
    assert not result.placed
    assert "there is room for 2; then p-2 fits on 1 node, but the kubelet there would refuse it" in result.why("p-0")


def test_nobody_is_evicted_for_a_pod_that_no_zone_could_hold():
    result = plan(twin(), queue("ml", 4), low("x", gpu=2), asking("p", "ml", gpu=3, priority=9))
    assert (result.evicted, list(result.pending)) == ({}, ["p"])


@pytest.mark.parametrize("group", [None, "g"])
def test_such_a_pod_is_no_demand(group):
    waiting = pod_group("g", 1 + bool(group)), many(2, "p", "one", gpu=3, group=group)
    cluster = labelled_node("a", 6), queue("one", 0), queue("other", 0), *waiting, asking("q", "other")
    assert plan(*cluster).queues["one"]["fair_share"] > 0
    assert plan(*cluster, numa_zones("a", *[{"gpu": 2}] * 3)).queues["one"]["fair_share"] == 0


def test_victims_free_a_zone_wherever_they_are():
    cluster = NODE, queue("ml", 4), [low(name, gpu=1) for name in "wxyz"], asking("p", "ml", gpu=2, priority=9)
    assert len(plan(*cluster).evicted) == 2
    assert len(plan(*cluster, with_free_cards(0, 0)).evicted) == 3


def test_one_victim_is_enough_if_its_zone_can_be_told():
    zones = numa_zones("a", {"cpu": (16, 4)}, {"cpu": (16, 8)})
    running = low("twelve", cpu=12, memory="1Gi"), low("eight", cpu=8, memory="1Gi")
    result = plan(NODE, zones, queue("ml", 4), *running, asking("p", "ml", cpu=16, memory="1Gi", priority=9))
    assert len(result.evicted) == 1


def test_the_worst_is_supposed_of_pods_that_span_zones():
    cluster = NODE, queue("ml", 4), with_free_cards(0, 0, policy="restricted"), low("wide", gpu=3), low("x", gpu=1)
    assert list(plan(*cluster, asking("p", "ml", gpu=1, priority=9)).evicted) in (["wide"], ["wide", "x"])
    assert sorted(plan(*cluster, asking("p", "ml", gpu=2, priority=9)).evicted) == ["wide", "x"]


def test_a_nominee_starts_when_its_victim_is_gone_with_no_new_report():
    live = Watched()
    live.set(NODE, queue("ml", 4), with_free_cards(0, 0), low("x", gpu=2), low("y", gpu=2))
    live.set(asking("p", "ml", gpu=2, priority=9))
    assert live.decide() == {}
    (victim,) = live.evicted
    live.set(with_meta(low(victim, gpu=2), deletionTimestamp="2100-01-01T00:00:00Z"))
    assert live.decide() == {}
    live.delete(kinds.POD, victim)
    assert (live.decide(), live.evicted) == ({"p": "a"}, [victim])


@pytest.mark.parametrize(
    "change", [lambda live: live.set(with_free_cards(2, 0)), lambda live: live.delete(kinds.NUMA_TOPOLOGY, "a")]
)
def test_a_new_report_or_its_removal_wakes_a_pod(change):
    live = Watched()
    live.set(with_free_cards(1, 1), NODE, pod("p", gpu=2))
    assert live.decide() == {}
    change(live)
    assert live.decide() == {"p": "a"}


def test_a_zone_is_reserved_for_a_pod_that_has_waited_long():
    live = Watched()
    live.set(NODE, with_free_cards(1, 1), pod("x", on="a", gpu=1), pod("y", on="a", gpu=1))
    live.set(with_meta(pod("p", gpu=2), creationTimestamp="2020-01-01T00:00:00Z"))
    assert live.decide() == {}
    live.delete(kinds.POD, "x")
    live.set(with_free_cards(2, 1), with_meta(pod("small", gpu=1), creationTimestamp=YOUNG))
    assert live.decide() == {"p": "a", "small": "a"}


def test_why_names_who_is_in_the_way():
    answer = why(NODE, with_free_cards(1, 1), pod("x", on="a", gpu=1), pod("y", on="a", gpu=1), pod("p", gpu=2))
    assert (answer["reason"], sorted(holders(answer))) == ("NumaAlignment", ["x", "y"])
    assert any(" end" in change for change in changes(answer))


def test_a_repack_does_not_count_the_pods_that_it_moves_twice():
    result, _ = repack(NODE, with_free_cards(0, 0), pod("x", on="a", gpu=2), pod("y", on="a", gpu=2))
    assert list(result.placed) == ["x", "y"]


def test_a_node_is_asked_for_when_the_zones_are_too_full():
    cluster = node("a", *[16000] * 4), pod("p", guaranteed(cpu=12, gpu=1))
    assert not wanted(*cluster, numa_zones("a", {"cpu": 16}, {"cpu": 16}))
    assert len(wanted(*cluster, numa_zones("a", {"cpu": (16, 8)}, {"cpu": (16, 8)}))) == 1


@pytest.mark.parametrize("created", [YOUNG, "2020-01-01T00:00:00Z"])
@pytest.mark.parametrize("seed", range(15))
def test_a_kubelet_admits_every_pod_while_pods_come_and_go_between_reports(seed, created):
    """The kubelet here gives each pod the lowest zone that has room."""
    chance, live, size = random.Random(seed), Watched(), 6
    waiting, admitted, count = {}, {}, 0  # by name: the amount, and for an admitted pod also its zone

    def free():
        return [size - sum(amount for amount, at in admitted.values() if at == zone) for zone in range(3)]

    def report():
        zones = ({NIC: (size, left)} for left in free())
        live.set(numa_zones("a", *zones, nodeTopologyPodsFingerprint=",".join(admitted)))

    live.set(bare_node("a", room={NIC: 3 * size}))
    report()
    for turn in range(60):
        event = chance.choice(["new", "new", "end", "end", "report"])
        if event == "new":
            waiting[f"p{turn}"] = chance.randint(1, size)
            live.set(with_meta(pod(f"p{turn}", **{NIC: waiting[f"p{turn}"]}), creationTimestamp=created))
        elif event == "end" and admitted:
            del admitted[name := chance.choice(sorted(admitted))]
            live.delete(kinds.POD, name)
        elif event == "report":
            report()
        for name in (placed := live.decide()):
            amount, count = waiting.pop(name), count + 1
            assert amount <= max(free())
            admitted[name] = amount, next(zone for zone, left in enumerate(free()) if left >= amount)
            live.set(pod(name, on="a", **{NIC: amount}))
        if event == "report" and created == YOUNG and not placed:  # with a current report, no pod waits in vain
            assert all(amount > max(free()) for amount in waiting.values())
    assert count > 5

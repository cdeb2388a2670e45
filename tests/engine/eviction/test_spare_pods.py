"""Spare pods go before any job's minimum."""

import pytest

from tests.support.builders.objects import node, owned_by
from tests.support.builders.teams import asking, filling, kai_queue, many, node_with, pod_group, queue, running
from tests.support.planning import plan

EARLIER = "2026-06-01T09:00:00Z"


def job(name, cards, minimum, in_queue="lab", *, on="n", owned=False, **terms):
    pods = filling(on, cards, name, in_queue, group=name, **terms)
    return [pod_group(name, minimum), *(owned_by(pod, "ReplicaSet", name, "apps/v1") if owned else pod for pod in pods)]


def jobs_of(result):
    return sorted(name.rsplit("-", 1)[0] for name in result.evicted)


@pytest.mark.parametrize("owned", [False, True])
@pytest.mark.parametrize("priority", [10, 20])
@pytest.mark.parametrize("rush", [asking("rush", "lab", gpu=2, priority=80), asking("rush", "other", gpu=2)])
def test_two_gangs_each_lose_a_spare_pod(owned, priority, rush):
    gangs = (
        job("alpha", range(3), 2, priority=10, owned=owned),
        job("beta", range(3, 6), 2, priority=priority, owned=owned),
    )
    assert jobs_of(plan(node_with(6), queue("lab"), queue("other", 2), *gangs, rush)) == ["alpha", "beta"]


def test_jobs_whose_minimum_is_one_pod_each_keep_it():
    jobs = job("alpha", range(2), 1), job("beta", range(2, 4), 1, since=EARLIER)
    assert jobs_of(plan(node_with(4), queue("lab"), *jobs, asking("rush", "lab", gpu=2, priority=80))) == [
        "alpha",
        "beta",
    ]


@pytest.mark.parametrize("rush", [asking("rush", "lab", gpu=2, priority=80), asking("rush", "other", gpu=2)])
def test_each_sub_group_loses_its_spare_pod(rush):
    sub_groups = [{"name": name, "minMember": 2} for name in ("read", "write")]
    pods = [
        filling("n", cards, name, "lab", group="pipe", labels={"kai.scheduler/subgroup-name": name})
        for name, cards in (("read", range(3)), ("write", range(3, 6)))
    ]
    teams = kai_queue("lab", 4), kai_queue("other", 2)
    assert jobs_of(plan(node_with(6), *teams, pod_group("pipe", subGroups=sub_groups), *pods, rush)) == [
        "read",
        "write",
    ]


def test_a_spare_pod_goes_before_a_younger_job_on_another_node():
    nodes = node_with(3), node("m", 16000)
    residents = job("gang", range(3), 2, since=EARLIER), running("young", "m-0", "lab")
    assert jobs_of(plan(*nodes, queue("lab"), *residents, asking("rush", "lab", priority=80))) == ["gang"]


def test_a_spare_pod_stays_if_its_replacement_would_only_preempt_another_pod():
    residents = job("gang", range(3), 2, priority=20, owned=True), running("low", "n-3", "lab")
    assert plan(node_with(4), queue("lab"), *residents, asking("rush", "lab", priority=80)).evicted == {
        "low": "preempt"
    }


def test_a_gangs_spare_pod_preempts_a_single_pod_but_stops_no_gang():
    grows = [*job("beta", range(2), 2, priority=20), asking("beta-more", "lab", group="beta", priority=20)]
    assert plan(node_with(4), queue("lab"), grows, job("alpha", range(2, 4), 2, priority=10)).evicted == {}
    assert len(plan(node_with(4), queue("lab"), grows, filling("n", range(2, 4), "low", "lab")).evicted) == 1


@pytest.mark.parametrize(("quota", "evicted"), [(2, 0), (1, 3)])
@pytest.mark.parametrize("want", [[asking("want", "b", gpu=2)], [pod_group("g", 2), *many(2, "want", "b", group="g")]])
def test_reclaim_takes_a_minimum_only_if_the_queue_is_above_its_quota_without_spare_pods(quota, evicted, want):
    result = plan(node_with(3), queue("lab", quota), queue("b", 2), job("ring", range(3), 2), want)
    assert len(result.evicted) == evicted


def test_the_spare_pods_of_every_gang_count_before_a_minimum_is_reclaimed():
    nodes = node_with(3), node("m", *[16000] * 3)
    gangs = job("one", range(3), 2), job("two", range(3), 2, on="m")
    assert plan(*nodes, queue("lab", 4), queue("b", 3), *gangs, asking("want", "b", gpu=3)).evicted == {}


@pytest.mark.parametrize("rush", [asking("rush", "lab", gpu=2, priority=80), many(2, "rush", "lab", priority=80)])
def test_two_gangs_each_lose_a_spare_pod_to_bring_a_job_within_a_limit(rush):
    gangs = job("alpha", range(3), 2), job("beta", range(3, 6), 2, since=EARLIER)
    assert jobs_of(plan(node_with(8), queue("lab", limit=6), *gangs, rush)) == ["alpha", "beta"]


@pytest.mark.parametrize("second_queue", ["x", "y"])
def test_a_gang_whose_spare_pod_went_for_one_job_is_no_cheap_victim_for_the_next(second_queue):
    queues = queue("lab", 0), queue("x", 3), queue("y", 2)
    holders = job("alpha", range(3), 2, since=EARLIER), filling("n", range(3, 6), "single", "lab")
    waiting = asking("first", "x", priority=5), asking("second", second_queue, gpu=2)
    assert jobs_of(plan(node_with(6), *queues, *holders, *waiting)) == ["alpha", "single", "single"]

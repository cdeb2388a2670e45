"""What counts as a queue's demand. Each test reads it from a fair share that nothing else bounds."""

import random

import pytest
from msgspec import structs

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.reserve.idle_nodes import IdleNodes
from aliquot.engine.state.awaited import REPLACEMENT_SECONDS
from aliquot.model.cards import MILLION
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import claim, claiming, dra_node, exactly, gpu_class
from tests.support.builders.objects import node, owned_by, with_meta
from tests.support.builders.rules import apart, near, term
from tests.support.builders.teams import (
    TOPOLOGY,
    asking,
    filling,
    in_sub_groups,
    many,
    namespaced,
    node_with,
    pod_group,
    queue,
    running,
)
from tests.support.planning import NOW, inputs_of, plan

T0 = NOW.timestamp()
ELSEWHERE = {"nodeSelector": {"pool": "other"}}
SPARE = node("spare", *[16000] * 16, unschedulable=True)  # adds to what is divided, and takes no pod


def started(*objects, watching=False):
    engine = Engine(EngineOptions(watching=watching))
    load(engine, inputs_of(objects), NOW, fair_over_time=False)
    return engine


def shares(engine):
    return {summary.queue.name: summary.fair_share[0] / MILLION for summary in engine.view.queues()}


def named(engine, name):
    return next(pod for pod in engine.view.pods.values() if pod.name == name)


def test_a_pod_that_can_never_run_does_not_block_consolidation():
    slices = [running(f"r{at}", f"n-{at}", "a", mib=6000, owned=True) for at in range(2)]
    result = plan(node_with(2), queue("a"), queue("b"), *slices, asking("want", "a"), asking("x", "b", spec=ELSEWHERE))
    assert (list(result.evicted.values()), list(result.placed)) == (["consolidate"], ["want"])


def test_a_pod_that_can_never_run_does_not_block_preemption():
    waiting = [asking("want", "a", gpu=2, priority=50), asking("typo", "b", spec=ELSEWHERE)]
    result = plan(node_with(4), queue("a"), queue("b"), *filling("n", range(3), "r", "a"), *waiting)
    assert (list(result.evicted.values()), list(result.placed)) == (["preempt"], ["want"])
    assert (result.queues["b"]["fair_share"], result.queues["b"]["requested"]) == (0, 1)


def other(**rest):
    return node("other", 16000, labels={"pool": "other"}, **rest)


def gang(count, minimum, **rest):
    return [pod_group("g", minimum, queue="q"), *many(count, "p", group="g", **rest)]


RACK = {"topologyConstraint": {"topology": "dc", "requiredTopologyLevel": "rack"}}
RACKED = [node(f"r{at}", 16000, labels={"zone": "z", "example.com/rack": f"{at // 3}"}) for at in range(5)]
SUB_GROUPS = {"subGroups": [{"name": "a", "minMember": 1}, {"name": "b", "minMember": 2}], "minSubGroup": 1}
APART = {"labels": {"app": "g"}, "spec": apart(term("g"))}
HOSTS = [node(name, 16000, 16000, labels={"kubernetes.io/hostname": name}) for name in "hi"]
CASES = {
    "a pod that fits": ([asking("p", "q", gpu=2)], 2),
    "selector": ([asking("p", "q", spec=ELSEWHERE)], 0),
    "a node for the selector": ([other(), asking("p", "q", spec=ELSEWHERE)], 1),
    "node not ready": ([other(ready=False), asking("p", "q", spec=ELSEWHERE)], 0),
    "taint": ([other(taints=[{"key": "k", "effect": "NoSchedule"}]), asking("p", "q", spec=ELSEWHERE)], 0),
    "model": ([asking("p", "q", annotations={"nvidia.com/use-gputype": "H100"})], 0),
    "memory": ([asking("p", "q", mem=16001)], 0),
    "cards": ([asking("p", "q", gpu=3)], 0),
    "cpu": ([asking("p", "q", cpu=10000)], 0),
    "cards and cpu on different nodes": ([other(room={"cpu": "9000"}), asking("p", "q", gpu=2, cpu=8000)], 0),
    "affinity to no pod": ([*HOSTS, asking("p", "q", spec=near(term("absent")))], 0),
    "limit": ([queue("q", limit=1.5), asking("p", "q", gpu=2)], 0),
    "limit of the parent": ([queue("q", parent="r"), queue("r", limit=1), asking("p", "q", gpu=2)], 0),
    "quota": ([queue("q", 1), asking("p", "q", gpu=2, priority=200)], 0),
    "limit on the only model that it can have": (
        [other(model="H100"), queue("q", models={"H100": {"limit": 0}}), asking("p", "q", spec=ELSEWHERE)],
        0,
    ),
    "namespace": ([namespaced("v1", "ResourceQuota", "r", hard={"limits.nvidia.com/gpumem": 9}), asking("p", "q")], 0),
    "queue with children": ([queue("child", parent="q"), asking("p", "q")], 0),
    "claim": ([gpu_class(), dra_node("d", 2), claim("p", gpu=exactly(count=2)), claiming("p", queue="q")], 2),
    "claim too large": ([gpu_class(), dra_node("d", 2), claim("p", gpu=exactly(count=3)), claiming("p", queue="q")], 0),
    "gang": (gang(2, 2), 2),
    "gang of slices": (gang(8, 8, mem=4000), 2),
    "gang with spare pods": (gang(5, 2), 5),
    "incomplete gang": (gang(1, 2), 0),
    "gang too large": (gang(3, 3), 0),
    "gang of too many slices": (gang(9, 9, mem=4000), 0),
    "gang with too much cpu": ([other(room={"cpu": "1"}), *gang(2, 2, mem=10, cpu=1, spec=ELSEWHERE)], 0),
    "gang beyond the limit": ([queue("q", limit=1), *gang(2, 2)], 0),
    "gang beyond the limit of the only model that it can have": (
        [other(model="H100"), queue("q", models={"H100": {"limit": 0.25}}), *gang(2, 2, mem=4000, spec=ELSEWHERE)],
        0,
    ),
    "spare pod too large": ([*gang(2, 2), asking("z", group="g", gpu=3)], 2),
    "gang in a rack": ([TOPOLOGY, *RACKED, pod_group("g", 3, queue="q", **RACK), *many(3, "p", group="g")], 3),
    "gang beyond a rack": ([TOPOLOGY, *RACKED, pod_group("g", 4, queue="q", **RACK), *many(4, "p", group="g")], 0),
    "gang kept apart": ([*HOSTS, *gang(3, 3, **APART)], 3),
    "gang kept too far apart": ([*HOSTS, *gang(4, 4, **APART)], 0),
    "incomplete sub-group": ([pod_group("g", queue="q", **SUB_GROUPS), *in_sub_groups(a=1, b=1)], 1),
}


@pytest.mark.parametrize("case", CASES)
def test_demand_counts_what_could_run_on_the_idle_cluster(case):
    objects, expected = CASES[case]
    queues = [] if any(each["metadata"]["name"] == "q" for each in objects if "metadata" in each) else [queue("q")]
    busy = [node("n", 16000, 16000, labels={"kubernetes.io/hostname": "n"}), *filling("n", range(2), "outsider")]
    assert shares(started(*busy, SPARE, *queues, *objects))["q"] == expected


def test_demand_follows_nodes_queues_and_the_members_of_a_gang():
    engine = started(other(), node_with(1), queue("q"), *gang(2, 2), asking("solo", "q", spec=ELSEWHERE), SPARE)
    wanted, member, (summary,) = engine.view.node("other"), named(engine, "p-1"), engine.view.queues()
    gpu, *rest = summary.queue.resources
    limited = structs.replace(summary.queue, resources=(structs.replace(gpu, limit=MILLION // 2), *rest))
    for event, argument, expected in [
        (engine.remove_node, "other", 0),
        (engine.set_node, structs.replace(wanted, labels={}), 2),
        (engine.set_node, wanted, 3),
        (engine.remove_pod, member.uid, 1),
        (engine.set_pod, member, 3),
        (engine.set_queues, {"q": limited}, 0),
        (engine.set_queues, {}, None),
        (engine.set_queues, {"q": summary.queue}, 3),
        (engine.set_node, structs.replace(wanted, cordoned=True), 0),
    ]:
        event(argument)
        assert shares(engine).get("q") == expected, (event.__name__, argument)


def test_demand_follows_the_devices_that_are_published():
    wanted = [claim("p", gpu=exactly(count=2)), claiming("p", queue="q")]
    engine = started(gpu_class(), dra_node("d", 2), SPARE, queue("q"), *wanted)
    pool_id = next(iter(engine.view.devices))[:2]
    pool = engine._session.claims.devices.pool(pool_id)
    for published, expected in ((None, 0), (pool, 2), (structs.replace(pool, devices=pool.devices[:1]), 0)):
        engine.set_pools({pool_id: published})
        assert shares(engine) == {"q": expected}


def test_demand_follows_the_pod_that_another_must_be_near():
    engine = started(
        *HOSTS,
        queue("q"),
        asking("p", "q", gpu=2, spec=near(term("db"))),
        asking("db", labels={"app": "db"}),
        watching=True,
    )
    assert shares(engine) == {"q": 0}
    engine.decide(T0)
    assert (named(engine, "p").state, shares(engine)) == (PodState.PENDING, {"q": 2})


def test_other_events_test_no_node_again(monkeypatch):
    pods = [asking(f"p{mib}", "q", mem=mib) for mib in (1000, 2000, 99000)]
    engine = started(node_with(4), node("late", 16000), queue("q"), *pods, *gang(2, 2), running("old", "n-0", "q"))
    before, tested, holds = shares(engine)["q"], [], IdleNodes._holds
    monkeypatch.setattr(IdleNodes, "_holds", lambda *args: tested.append(args[1:]) or holds(*args))
    engine.remove_pod(named(engine, "old").uid)
    engine.set_pod(structs.replace(named(engine, "p1000"), uid="like", name="like"))
    assert (shares(engine)["q"], tested) == (before - 1 + 1 / 16, [])
    engine.set_node(structs.replace(engine.view.node("late"), name="new"))
    assert shares(engine)["q"] == before - 1 + 1 / 16
    assert [shape for shape, _ in tested] == [named(engine, "p99000").shape]


@pytest.mark.parametrize(("size", "expected"), [(16, 4), (17, 0)])
def test_a_plain_gang_is_judged_without_placing_it(monkeypatch, size, expected):
    placed = []
    monkeypatch.setattr(IdleFit, "_place_all", lambda _, job: placed.append(job))
    engine = started(node_with(3), node("m", 16000), SPARE, queue("q"), *gang(size, size, mem=4000))
    assert (shares(engine), placed) == ({"q": expected}, [])


def test_a_pod_whose_test_raises_an_exception_leaves_the_other_shares_right(monkeypatch):
    pod_fits = IdleFit.pod_fits
    monkeypatch.setattr(IdleFit, "pod_fits", lambda self, pod: pod_fits(self, None if pod.name == "bad" else pod))
    pods = [asking("bad", "a"), asking("fits", "b"), asking("large", "b", gpu=9)]
    assert shares(started(node_with(4), queue("a"), queue("b"), *pods)) == {"a": 1, "b": 1}


def random_cluster(rng):
    pools = [{"pool": pool} for pool in "xy"]
    objects = [gpu_class(), dra_node("d", 2), queue("q", rng.randint(0, 2), limit=rng.choice([None, 3]))]
    for name in "abc":
        cards = [rng.choice([16000, 32000])] * rng.randint(1, 3)
        objects.append(node(name, *cards, labels=rng.choice(pools), room={"cpu": rng.choice("48")}))
    jobs = {}
    for name in (f"j{at}" for at in range(8)):
        terms = {"cpu": rng.choice([1, 3, 6]), "priority": rng.choice([0, 0, 200])}
        terms |= rng.choice([{"gpu": 1}, {"gpu": 2}, {"mem": 8000}, {"mem": 20000}, {"gpu": 2, "mem": 8000}])
        terms |= rng.choice([{}, {"spec": {"nodeSelector": rng.choice(pools)}}])
        if (size := rng.choice([0, 1, 1, 2, 4])) > 1:
            members = many(size - (rng.random() < 0.2), name, group=name, **terms)
            jobs[name] = [pod_group(name, size, queue="q"), *members]
        elif size:
            jobs[name] = [asking(name, "q", **terms)]
        else:
            jobs[name] = [claim(name, gpu=exactly(count=rng.randint(1, 3))), claiming(name, queue="q")]
    return objects, jobs


def test_a_job_is_demand_exactly_if_it_runs_when_it_is_alone():
    answers = []
    for seed in range(25):
        rng = random.Random(seed)
        objects, jobs = random_cluster(rng)
        engine = started(*objects, *(each for job in jobs.values() for each in job))
        nodes = {name: engine.view.node(name) for name in "abc"}
        for absent in rng.sample("abc", 2):
            engine.remove_node(absent)
            engine.view.queues()
            present = [each for each in objects if not is_named(each, absent)]
            for name, job in jobs.items():
                pods = [pod for pod in engine.view.pods.values() if pod.name.split("-")[0] == name]
                answers.append(runs := bool(plan(*present, *job).placed))
                assert engine._session.is_demand(engine._session.jobs[pods[0].job_key]) == runs, (seed, name)
            engine.set_node(nodes[absent])
    assert min(answers.count(True), answers.count(False)) > 40


def is_named(item, name):
    return isinstance(item, dict) and item["metadata"]["name"] == name


def after_a_reclaim(owner):
    """An engine that has evicted `old` from b for a pod of a. The share of b is then its demand."""
    old = running("old", "n-0", "b")
    old = owned_by(old, owner, "o", "apps/v1") if owner else old
    engine = started(node_with(1), SPARE, queue("a", 1), queue("b", weight=0), old, asking("new", "a"), watching=True)
    victim = named(engine, "old")
    assert [e.pod.name for each in engine.decide(T0).eviction_plans for e in each.evictions] == ["old"]
    engine.set_queues({each.queue.name: with_weight(each.queue) for each in engine.view.queues()})
    engine.set_pod(structs.replace(victim, state=PodState.TERMINATING, evicted_at=T0, leaves_by=T0 + 1000))
    return engine, victim


def with_weight(team):
    gpu, *rest = team.resources
    return structs.replace(team, resources=(structs.replace(gpu, weight=MILLION), *rest))


def replacement(victim, name):
    return structs.replace(victim.unplaced(), uid=f"{name}+", name=name, created=T0)


@pytest.mark.parametrize("owner", ["ReplicaSet", None])
def test_a_victim_is_not_counted_beside_a_replacement_that_comes_at_once(owner):
    engine, victim = after_a_reclaim(owner)
    assert shares(engine)["b"] == 1
    engine.set_pod(replacement(victim, "again"))
    assert shares(engine)["b"] == 1
    engine.set_pod(structs.replace(victim, state=PodState.TERMINATING, evicted_at=T0, labels={"changed": "yes"}))
    assert shares(engine)["b"] == 1
    engine.remove_pod(victim.uid)
    assert shares(engine)["b"] == 1
    engine.remove_pod("again+")
    assert shares(engine)["b"] == 0


@pytest.mark.parametrize("owner", ["StatefulSet", None])
def test_a_victim_that_is_gone_counts_until_it_is_replaced(owner):
    engine, victim = after_a_reclaim(owner)
    engine.remove_pod(victim.uid)
    engine.decide(T0 + 1)
    assert (shares(engine)["b"], engine.view.queues()[1].requested[0]) == (1, 0)
    assert [pod.name for pod in engine._session.awaited.in_queue("b")] == ["old"]
    engine.set_pod(structs.replace(replacement(victim, "unrelated"), owner="default/Job/else"))
    assert shares(engine)["b"] == 2
    engine.set_pod(replacement(victim, "old"))
    assert (shares(engine)["b"], engine._session.awaited.in_queue("b")) == (2, [])


def test_a_victim_that_is_never_replaced_counts_for_a_while_after_it_is_gone():
    engine, victim = after_a_reclaim(None)
    engine.decide(T0 + 100)
    engine.remove_pod(victim.uid)
    engine.decide(T0 + 101)
    expires = T0 + 101 + REPLACEMENT_SECONDS
    assert engine.view.next_timer == T0 + 120  # the nominee's search, set while the victim was terminating
    engine.decide(T0 + 120)
    assert engine.view.next_timer == expires
    engine.decide(expires - 1)
    assert shares(engine)["b"] == 1
    engine.decide(expires)
    assert shares(engine)["b"] == 0


def test_a_victim_that_is_stuck_is_no_demand():
    engine, victim = after_a_reclaim("StatefulSet")
    engine.decide(T0 + 2000)
    assert (named(engine, "old").state, shares(engine)["b"]) == (PodState.STUCK, 0)
    engine.remove_pod(victim.uid)
    assert shares(engine)["b"] == 0


def evicted(built, reason="EvictionByEvictionAPI"):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
    built["status"]["conditions"] = [condition | {"lastTransitionTime": "2026-06-01T11:59:50Z"}]
    return with_meta(built, deletionTimestamp="2026-06-01T12:00:20Z")


@pytest.mark.parametrize(
    ("reason", "created", "expected"),
    [
        ("EvictionByEvictionAPI", [], 2),
        ("EvictionByEvictionAPI", ["11:59:50"], 2),
        ("EvictionByEvictionAPI", ["11:59:50", "11:59:51", "11:59:52"], 3),
        ("EvictionByEvictionAPI", ["11:59:49"], 3),
        ("TerminationByKubelet", [], 0),
    ],
)
def test_a_new_engine_counts_the_pods_that_it_finds_evicted(reason, created, expected):
    pods = [evicted(pod, reason) for pod in filling("n", range(2), "old", "q")]
    pods += [with_meta(asking(f"p{at}", "q"), creationTimestamp=f"2026-06-01T{t}Z") for at, t in enumerate(created)]
    engine = started(node_with(2), SPARE, queue("q"), *(owned_by(pod, "ReplicaSet", "o", "apps/v1") for pod in pods))
    assert shares(engine) == {"q": expected}


def test_an_evicted_gang_counts_whole_while_its_pods_come_back_one_by_one():
    old = [evicted(pod) for pod in filling("n", range(2), "p", group="g")]
    engine = started(node_with(2), SPARE, queue("q"), pod_group("g", 2, queue="q"), *old)
    engine.remove_pod((first := named(engine, "p-0")).uid)
    engine.set_pod(structs.replace(replacement(first, "p-0"), will_be_recreated=False))
    assert shares(engine) == {"q": 2}
    engine.remove_pod(named(engine, "p-1").uid)
    engine.decide(T0)
    assert shares(engine) == {"q": 2}
    engine.decide(T0 + REPLACEMENT_SECONDS)
    assert shares(engine) == {"q": 0}

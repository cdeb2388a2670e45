"""The view only reads: asking it anything, or editing an answer, changes nothing that the engine later decides."""

import inspect
import random
from collections.abc import Iterator

import pytest
from msgspec import structs

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.engine.view import EngineView
from aliquot.model.cards import Grant
from aliquot.model.pod_constraints import PodSelector
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from aliquot.model.unschedulable import OverLimit
from tests.support.builders.claims import GPU, claim, claiming, dra_node, gpu_class
from tests.support.builders.objects import node, owned_by
from tests.support.builders.teams import asking, pod_group, queue
from tests.support.planning import NOW, inputs_of

QUESTIONS = {name for name in dir(EngineView) if not name.startswith("_")}


def random_objects(rng):
    """More work than fits: slices, whole cards, claims and gangs, in three queues and at three priorities."""
    items = [gpu_class(), dra_node("dra", 2)]
    items += [node(name, *[mib] * rng.randint(2, 3)) for name, mib in (("a", 32000), ("b", 32000), ("late", 16000))]
    items += [queue(name, rng.randint(0, 3), limit=rng.choice([None, None, 3.5])) for name in "xyz"]
    for name in (f"j{at}" for at in range(14)):
        in_queue, terms = rng.choice("xyz"), {"priority": rng.choice([0, 10, 50])}
        if (size := rng.choice([1, 1, 1, 2, 3])) > 1:
            items.append(pod_group(terms.setdefault("group", name), size, queue=in_queue))
        request = rng.choice([{"gpu": 1}, {"gpu": 1}, {"mem": 8000}, {"mem": 12000}, None])
        for member in (f"{name}-{at}" for at in range(size)):
            if request is None:
                items += [claim(member), claiming(member, queue=in_queue, **terms)]
            else:
                items.append(owned_by(asking(member, in_queue, **terms, **request), "ReplicaSet", name, "apps/v1"))
    return items


def decisions_over_time(seed, after_each_event):
    """Play a cluster in which pods arrive and end, a node comes and goes, and Bindings and evictions may fail."""
    rng, engine = random.Random(seed), Engine(EngineOptions(watching=True))
    load(engine, inputs_of(random_objects(rng)), NOW, fair_over_time=False)
    pods, late = engine.view.pods, engine.view.node("late")
    arriving = sorted(pods.values(), key=lambda pod: pod.key, reverse=True)
    for pod in arriving:
        engine.remove_pod(pod.uid)
    now, history, to_confirm, to_end = NOW.timestamp(), [], [], []

    def send(event, *arguments):
        event(*arguments)
        after_each_event(engine.view)

    for _ in range(14):
        now += rng.choice([0.3, 0.3, 20])
        if rng.random() < 0.3:
            send(engine.remove_node, "late") if engine.view.node("late") else send(engine.set_node, late)
        for _ in range(min(rng.randint(1, 4), len(arriving))):
            send(engine.set_pod, arriving.pop())
        history.append(decisions := engine.decide(now, rng.choice([None, None, 2])))
        after_each_event(engine.view)
        reasons = {pod.uid: why.status for why in engine.view.explain(engine.view.waiting) for pod in why.pods}
        history.append((engine.view.version, engine.view.next_timer, engine.view.is_busy(now), reasons))
        for uid in (uid for uid in to_confirm if uid in pods and pods[uid].state is PodState.RUNNING):
            if rng.random() < 0.85 or not engine.bind_failed(uid, now + 1):
                send(engine.set_pod, pods[uid])
        for pod in (pods[uid] for uid in to_end if uid in pods):
            send(engine.remove_pod, pod.uid)
            send(engine.set_pod, structs.replace(pod.unplaced(), uid=f"{pod.uid}+", will_be_recreated=False))
        to_confirm, to_end = [placement.pod.uid for placement in decisions.placements], []
        for plan in decisions.eviction_plans:
            victims = [eviction.pod.uid for eviction in plan.evictions]
            if victims and rng.random() < 0.2:
                send(engine.eviction_failed, plan, (), victims[0], now)
            else:
                to_end += victims
        running = sorted(uid for uid, pod in pods.items() if pod.state is PodState.RUNNING)
        if running and rng.random() < 0.3:
            send(engine.remove_pod, rng.choice(running))
    return history


def ask_everything(view, asked):
    """Call each public method with every argument that it is defined for, and empty each answer that can be emptied."""
    real = [pod for pod in view.pods.values() if not pod.placeholder]
    placed = [pod for pod in real if pod.node and view.node(pod.node)]
    pending = [pod.uid for pod in real if pod.node is None]
    statuses = [(why.pods[0].uid, why.status) for why in view.explain(pending)]
    nodes = [each.name for each in view.nodes()]
    by_parameters = {
        (): [()],
        ("now",): [(NOW.timestamp(),)],
        ("name",): zip(nodes),
        ("node",): zip(nodes),
        ("server",): zip(nodes),
        ("driver",): [(GPU,)],
        ("queue",): zip("xyz"),
        ("pod",): zip(placed),
        ("pod", "now"): zip(placed),
        ("group",): [(pod.job.min_resources,) for pod in real],
        ("job_key",): [(pod.job_key,) for pod in real],
        ("pod", "earlier"): [(pod, placed[:1]) for pod in placed],
        ("groups", "excluded"): [([[pod] for pod in placed if pod.state is PodState.RUNNING], nodes[:1])],
        ("key",): [(key,) for pod in real for key in pod.claims],
        ("uids",): [(view.waiting,)],
        ("uid",): zip(pending),
        ("uid", "status"): statuses,
        ("uid", "detailed"): [(uid, 2) for uid, _ in statuses],
        ("uid", "changed"): [(uid, [pod.unplaced() for pod in placed[::2]]) for uid, _ in statuses],
        ("uid", "container", "grants"): [
            (pod.uid, use.container, {use.container: (Grant(use.uuid, use.share.memory_mib + 1000, use.share.cores),)})
            for pod in placed
            for use in pod.card_uses[:1]
            if pod.state is PodState.RUNNING
        ],
        ("selector", "pod"): [(PodSelector((), frozenset({"default"})), pod) for pod in placed],
    }
    by_parameters = {parameters: list(calls) for parameters, calls in by_parameters.items()}
    by_name = {name: [(pod.uid,) for pod in placed] for name in ("blockers", "likely_allocations")}
    by_name["under_limit"] = [(uid, status) for uid, status in statuses if isinstance(status, OverLimit)]
    for name in sorted(QUESTIONS):
        answers = [member := getattr(view, name)]
        if callable(member):
            calls = by_name[name] if name in by_name else by_parameters[tuple(inspect.signature(member).parameters)]
            answers = [member(*arguments) for arguments in calls]
        for answer in answers:
            asked.add(name)
            empty(answer)


def empty(answer):
    """Clear the lists, sets and dicts that an answer is made of, and check that the rest is no part of the engine."""
    if isinstance(answer, list | tuple | set | dict | Iterator):
        for item in answer.values() if isinstance(answer, dict) else answer:
            empty(item)
        if isinstance(answer, list | set | dict):
            answer.clear()
    else:
        assert not type(answer).__module__.startswith("aliquot.engine")


def test_no_question_changes_a_later_decision():
    asked, reasons = set(), set()
    for seed in range(6):
        undisturbed = decisions_over_time(seed, lambda _: None)
        assert decisions_over_time(seed, lambda view: ask_everything(view, asked)) == undisturbed, f"seed {seed}"
        reasons |= {e.reason for each in undisturbed[::2] for plan in each.eviction_plans for e in plan.evictions}
    assert asked == QUESTIONS
    assert reasons >= {"preempt", "reclaim"}


@pytest.mark.parametrize("name", ["pods", "devices"])
def test_the_mappings_cannot_be_written(name):
    with pytest.raises(TypeError):
        getattr(Engine(EngineOptions()).view, name)["key"] = None


def test_the_queues_figures_are_up_to_date_before_any_decision():
    engine = Engine(EngineOptions())
    objects = [node("a", 32000), node("b", 16000), queue("q", 2), asking("p", "q", mem=8000)]
    load(engine, inputs_of(objects), NOW, fair_over_time=False)

    def requested_and_share():
        (summary,) = engine.view.queues()
        return summary.requested[0], summary.fair_share[0]

    assert requested_and_share() == (500_000, 500_000)
    engine.remove_node("b")
    assert requested_and_share() == requested_and_share() == (250_000, 250_000)

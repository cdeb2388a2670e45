from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.engine.eviction import victims
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import node
from tests.support.builders.teams import asking, filling, kai_queue, many, node_with, pod_group, queue, running
from tests.support.planning import NOW, inputs_of, plan


def test_a_hopeless_gang_is_refused_without_a_victim_search():
    def searches(size):
        items = [
            node_with(4),
            *filling("n", range(4), "old"),
            pod_group("g", size),
            *many(size, "g", group="g", priority=9),
        ]
        engine = Engine(EngineOptions())
        load(engine, inputs_of(items), NOW, fair_over_time=False)
        engine.decide(NOW.timestamp())
        return engine.view.victim_searches

    assert (searches(4), searches(5)) == (1, 0)


def test_queues_that_reclaim_in_turn_search_about_one_node_for_each_victim(monkeypatch):
    searched, real = [], victims._NodeSearch
    monkeypatch.setattr(victims, "_NodeSearch", lambda *given: searched.append(given[-1]) or real(*given))
    items = [node(f"n{at}", *[16000] * 4) for at in range(20)]
    items += [queue(f"owed{at}", 4) for at in range(8)] + [queue("old", 20), queue("young", 28)]
    for at in range(80):  # the youngest pods are the cheapest, and their queue has only 2 cards to give
        since, name = f"2026-06-01T{10 + at // 60}:{at % 60:02}:00Z", "old" if at < 50 else "young"
        items.append(running(f"r{at}", f"n{at % 20}-{at // 20}", name, since=since))
    result = plan(items, *(many(4, f"w{at}", f"owed{at}") for at in range(8)))
    assert len(result.evicted) == 32
    assert len(searched) <= 40


def test_victims_that_one_queue_may_not_take_are_still_there_for_the_next():
    department = kai_queue("d", 1, reclaimMinRuntime="1000h"), kai_queue("sibling", 1, parentQueue="d")
    holder = kai_queue("holder", 0, parentQueue="d", reclaimMinRuntime="0s"), filling("n", range(2), "r", "holder")
    waiting = asking("first", "outsider"), asking("second", "sibling")
    result = plan(node_with(2), *department, *holder, kai_queue("outsider", 1), *waiting)
    assert (list(result.placed), len(result.evicted)) == (["second"], 1)

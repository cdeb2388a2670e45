"""Only the queues above a change are ranked again, which must give the order of ranking them all."""

import random

import pytest

from aliquot.engine.cycle.queue import SchedulingQueue
from aliquot.engine.cycle.queue_order import QueueOrder
from tests.support.builders.teams import filling, many, node_with, queue
from tests.support.planning import plan


def cluster(rng, leaves):
    objects = [node_with(24), *(queue(f"top{at}", 8) for at in range(3))]
    objects += [queue(f"mid{at}", 2, parent=f"top{at % 3}") for at in range(8)]
    for at in range(leaves):
        objects.append(queue(f"q{at}", rng.randrange(3), parent=f"mid{at % 8}"))
        objects += many(rng.randint(1, 3), f"p{at}", f"q{at}", priority=rng.choice([0, 50]))
    return [*objects, *filling("n", range(12), "old", "q0"), *many(2, "free")]


@pytest.mark.parametrize("seed", range(4))
def test_each_choice_is_that_of_a_new_order(monkeypatch, seed):
    choose_next, agreed = SchedulingQueue.choose_next, []

    def compared(self):
        chosen, afresh = choose_next(self), QueueOrder(self._order._quotas)
        for line in list(self._active):
            afresh.set_head(line, self._skip_to_head(line))
        agreed.append(chosen == afresh.first().job)
        return chosen

    monkeypatch.setattr(SchedulingQueue, "choose_next", compared)
    assert plan(cluster(random.Random(seed), 16)).evicted
    assert len(agreed) > 16 and all(agreed)


def test_a_choice_does_not_look_at_every_queue(monkeypatch):
    calls = {"_skip_to_head": 0, "choose_next": 0}

    def count(name):
        real = getattr(SchedulingQueue, name)

        def counted(*given):
            calls[name] += 1
            return real(*given)

        monkeypatch.setattr(SchedulingQueue, name, counted)

    for name in calls:
        count(name)
    plan(cluster(random.Random(1), 80))
    assert 0 < calls["_skip_to_head"] < 4 * calls["choose_next"]

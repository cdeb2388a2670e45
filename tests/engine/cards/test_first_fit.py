"""Fitting containers on many nodes at once must choose exactly what the solver would."""

import random

import pytest

from aliquot.engine.cards import first_fit
from aliquot.model.policy import Policy
from tests.support.builders.objects import container, granted, node, pod
from tests.support.planning import plan


def cluster(rng):
    objects = []
    for at in range(6):
        cards = [{"memory_mib": rng.choice([16000, 24000]), "slots": rng.choice([2, 10])} for _ in range(2 + at % 3)]
        objects.append(node(f"n{at}", *cards))
        for card in rng.sample(range(len(cards)), rng.randrange(len(cards))):
            objects.append(granted(f"r{at}-{card}", f"n{at}-{card}", rng.randrange(1, 12) * 1000, rng.choice([0, 30])))
    requests = [
        {"mem": 2000},
        {"mem": 5000},
        {"mem": 9000},
        {"mem": 5000, "cores": 40},
        {"mem": 1000, "cores": 100},
        {},
    ]
    for at in range(8):
        containers = [container(f"c{n}", gpu=1, **rng.choice(requests)) for n in range(rng.randint(2, 4))]
        objects.append(pod(f"p{at}", *containers))
    return objects


@pytest.mark.parametrize("policy", [Policy.DEFAULT, Policy.SPREAD])
@pytest.mark.parametrize("seed", range(6))
def test_the_plan_is_that_of_the_solver_alone(monkeypatch, seed, policy):
    fitted, real = [], first_fit.first_fits
    monkeypatch.setattr(first_fit, "first_fits", lambda *given: fitted.append(found := real(*given)) or found)
    quick = plan(cluster(random.Random(seed)), policy=policy)
    assert any(len(found.at) for found in fitted)
    monkeypatch.setattr(first_fit, "applies_to", lambda _: False)
    assert vars(quick) == vars(plan(cluster(random.Random(seed)), policy=policy))

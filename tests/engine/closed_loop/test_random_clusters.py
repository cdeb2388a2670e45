"""The seven properties, on seeded random clusters. `python -m bench.closed_loop --story SEED` tells a failure."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from tests.support.builders.objects import node
from tests.support.builders.teams import asking, filling, queue
from tests.support.closed_loop import checker, story
from tests.support.closed_loop.checker import Fault
from tests.support.closed_loop.circles import variant
from tests.support.closed_loop.cluster import Cluster
from tests.support.closed_loop.generate import (
    endless_scenario,
    idle_scenario,
    late_scenario,
    model_scenario,
    random_scenario,
)
from tests.support.closed_loop.scenario import GRACE_SECONDS, NEVER, Restarts, Scenario
from tests.support.closed_loop.scheduler import Scheduler


def figures_of(seeds, make=random_scenario, **changes):
    figures, failures = Counter(), []
    for seed in seeds:
        outcome = story.run(replace(make(seed), **changes))
        figures.update(outcome.figures)
        failures += [f"seed {seed}: {outcome.violation}"] if outcome.violation else []
    assert not failures, "\n".join(failures)
    return figures


def test_random_clusters():
    figures = figures_of(range(400))
    exercised = ["pods that hung", "restarts", "beneficiaries that ran"]
    exercised += [f"evictions: {reason}" for reason in ("reclaim", "preempt", "consolidate", "broken-gang")]
    assert [name for name in exercised if not figures[name]] == []
    assert figures["evictions"] > 200


def test_clusters_whose_victims_take_ten_minutes_to_leave():
    seeds = [*range(120, 170), 589, 639, 666, 693]
    assert figures_of(seeds, lambda seed: random_scenario(seed).with_grace(600))["beneficiaries that ran"] > 20


def test_clusters_whose_victims_hang_again_and_again():
    """These seeds are among the few in which that leads to many evictions, or to a long reservation."""
    assert figures_of([477, 1110, 18788, 19134, 27577, 30243])["pods that hung"] > 10


RARE_CASES = {
    "a reservation does not hide that its holder would take an eviction back": 43520,
    "a victim's replacement does not preempt a beneficiary to get within a limit": 58152,
    "a queue above its share does not override a reservation that has lapsed before": 60692,
    "a new scheduler keeps no place for a moved pod's replacement that runs already": 62776,
    "a gang does not wait for stuck victims for as long again as it has waited": 61089,
    "nor does a single pod, in its second term": 65011,
    "a new scheduler keeps no place for a move that an older pod of the same owner took": 200985,
    "a gang with slices of two cards is packed tightly if it fits no other way": 200119,
}


@pytest.mark.parametrize("case", RARE_CASES)
def test_a_cluster_with_a_rare_case(case):
    assert figures_of([RARE_CASES[case]])["placements"]


LATE_VICTIMS = {
    "a victim's replacement of higher priority does not take the reservation over": (629, random_scenario),
    "a job that keeps evicting in vain takes the reservation from an older one": (827, random_scenario),
    "it keeps the reserved cards although its stuck victims lower its share": (3114, random_scenario),
    "a job that runs briefly each time still backs off": (1127, variant),
}


@pytest.mark.parametrize("case", LATE_VICTIMS)
def test_a_cluster_in_which_most_victims_are_late(case):
    seed, make = LATE_VICTIMS[case]
    assert figures_of([seed], partial(late_scenario, make=make))["pods that hung"] > 2


@pytest.mark.parametrize(("seed", "make"), [(5136, model_scenario), (2384, variant)])
def test_replacements_that_each_evict_once_in_vain_come_to_rest(seed, make, monkeypatch):
    """The back-off must first outgrow the time for which their victims hang, so they pass the usual bound."""
    monkeypatch.setattr(checker, "MOST_EVICTIONS", 8)
    assert figures_of([seed], partial(late_scenario, make=make), patience=4)["pods that hung"] > 2


def test_a_reservation_lapses_if_its_job_is_placed_and_taken_back_in_one_cycle():
    """Otherwise its rests never grow, and it takes the reservation from an older job for ever."""
    assert story.run(late_scenario(5506, model_scenario).drawn_out(4)).violation is None


def test_random_clusters_with_a_restart_after_every_step():
    """Backing off, and the doubling of a reservation's term, are kept in memory. All else follows from the objects."""

    def needs_memory(workload):
        return workload.repeats_until or GRACE_SECONDS < workload.exits_in < NEVER

    seeds = [seed for seed in range(400, 520) if not any(map(needs_memory, random_scenario(seed).workloads))]
    assert figures_of(seeds, restarts=Restarts.ALWAYS)["evictions"] > 50


def test_random_clusters_with_idle_pods():
    """In 11 and 89, a replacement would take a nomination, and with it the victims."""
    assert figures_of([2, 7, 11, 89], idle_scenario)["evictions: idle"] > 20


def test_the_checker_notices_a_short_warning():
    assert story.run(idle_scenario(89), partial(Scheduler, idle_warning=60)).fault is Fault.NOT_IDLE


def test_random_clusters_with_quotas_of_models():
    """In 1337, only the place kept for a moved pod's replacement puts a queue above its quota.

    In 1394, victims hang each time, and their replacements are within their quota.
    """
    figures = figures_of([*range(80, 110), 1337, 1394], model_scenario)
    assert figures["reclaims from within a general quota"] > 0


class _BlindToModels(Scheduler):
    def show(self, source):
        super().show(source | {"spec": source["spec"] | {"models": {}}} if source["kind"] == "Queue" else source)


@pytest.mark.parametrize(
    ("of_h100", "holder", "priority", "fault"),
    [("a", "b", 0, Fault.STARVED), ("b", "b", 0, Fault.QUOTA_TAKEN), ("b", None, 100, Fault.OVERFILLED)],
)
def test_the_checker_notices_a_scheduler_that_ignores_quotas_of_models(of_h100, holder, priority, fault):
    quotas = {name: {"models": {"H100": {"quota": 1}}} if name == of_h100 else {"quota": 1} for name in "ab"}
    objects = [node("n", 16000, model="NVIDIA H100"), *(queue(name, **terms) for name, terms in quotas.items())]
    pods = [*filling("n", [0] if holder else [], "old", holder), asking("new", "a", priority=priority)]
    scenario = Scenario.of([*objects, *pods])
    assert (story.run(scenario).fault, story.run(scenario, _BlindToModels).fault) == (None, fault)


def test_a_cluster_at_which_work_keeps_arriving():
    cluster = Cluster(endless_scenario(0))
    cluster.run(until=lambda: cluster.checker.figures["placements"] >= 2000)
    assert cluster.checker.figures["evictions"] > 0


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_gives_one_history(seed):
    assert story.run(random_scenario(seed)).history == story.run(random_scenario(seed)).history

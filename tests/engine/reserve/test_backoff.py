"""Whose victims count as late, and what a replacement carries on of an evicted job's back-off."""

import pytest
from msgspec import structs

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.engine.reserve.backoff import EvictionBackoff
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import owned_by
from tests.support.builders.teams import asking, filling, node_with, pod_group, running
from tests.support.planning import NOW, inputs_of

START = NOW.timestamp()


class Case:
    """The job of `job` evicts the pods `old-N`. `next` is a pending pod of the same owner."""

    def __init__(self, *others, **terms):
        mine = running("job", "n-0", **terms), asking("next")
        objects = [node_with(6), *filling("n", (1, 2, 3), "old"), *(owned_by(p, "ReplicaSet", "r") for p in mine)]
        engine = Engine(EngineOptions())
        load(engine, inputs_of([*objects, *others]), NOW, fair_over_time=False)
        self.session = engine._session
        self.backoff = EvictionBackoff(self.session)
        self.job, self.next = self.pod("job"), self.pod("next")

    def pod(self, name):
        return self.session.pods[f"default/{name}"]

    def set_state(self, name, state):
        self.session.set_pod(structs.replace(self.pod(name), state=state, evicted_at=START, leaves_by=START))

    def fail(self, victim, times=1):
        self.set_state(victim, PodState.STUCK)
        for _ in range(times):
            self.backoff.evicted_in_vain(self.job.job_key, START, frozenset({self.pod(victim).uid}))

    def start_and_be_evicted(self):
        self.backoff.job_started(self.job.job_key)
        self.set_state("job", PodState.TERMINATING)
        self.backoff.pod_evicted(self.job)

    def carried_on(self):
        """For how many seconds `next` backs off, once it has come."""
        self.backoff.pod_arrived(self.next)
        return max(0, self.backoff.until(self.next.job_key) - START)


@pytest.mark.parametrize(("left", "are_late"), [("old-1", True), ("old-3", False)])
def test_victims_are_late_only_if_one_of_the_jobs_own_has_left(left, are_late):
    case = Case()
    case.set_state("old-3", PodState.STUCK)  # as by a drain
    case.fail("old-1")
    case.session.remove_pod(case.pod(left).uid)
    case.fail("old-2")
    assert bool(case.backoff.awaits_late_victims_until(case.job.job_key)) is are_late


@pytest.mark.parametrize(("failures", "seconds"), [(2, 300), (4, 1200), (8, 3600)])
def test_a_replacement_carries_on_the_back_off_for_an_hour_at_most(failures, seconds):
    case = Case()
    case.fail("old-1", failures)
    case.start_and_be_evicted()
    assert case.carried_on() == seconds


def test_nothing_is_carried_on_if_the_eviction_was_refused():
    case = Case()
    case.fail("old-1", 2)
    case.start_and_be_evicted()
    case.set_state("job", PodState.RUNNING)
    assert case.carried_on() == 0


def test_nor_if_a_gang_lost_only_a_spare_pod():
    case = Case(pod_group("g", 1), running("member", "n-4", group="g"), group="g")
    case.fail("old-1", 2)
    case.start_and_be_evicted()
    assert case.carried_on() == 0

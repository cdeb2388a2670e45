"""Runs a closed loop without the checker, for tests that outlast its patience and judge the events themselves."""

from tests.support.closed_loop import history
from tests.support.closed_loop.cluster import Cluster
from tests.support.closed_loop.scenario import GRACE_SECONDS, Restarts, Scenario


def run(objects, *workloads, seconds, grace=GRACE_SECONDS, restarts=Restarts.NEVER):
    cluster = Cluster(Scenario(tuple(objects), workloads, restarts=restarts).with_grace(grace), [])
    cluster._tell = cluster.history.append
    cluster.checker.changed_at = seconds
    return cluster.run(until=lambda: cluster.time > seconds).history


def starts(events):
    return {event.name: event.time for event in events if isinstance(event, history.Bound)}


def evictions(events):
    return [event.name for event in events if isinstance(event, history.Evicted)]

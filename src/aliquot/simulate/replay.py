"""Gives pods to the engine one at a time, so that no decision can depend on a pod that has not arrived."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aliquot.engine.engine import Engine
from aliquot.model.decisions import Decisions
from aliquot.model.nodes import Node
from aliquot.model.pods import Placement, Pod
from aliquot.model.policy import EngineOptions, Policy
from aliquot.simulate.trace import capacity_milli, requested_milli


@dataclass
class Outcome:
    placements: list[Placement] = field(default_factory=list)
    dropped: int = 0
    # The percent of all GPU asked for and allocated, after each pod.
    curve: list[tuple[float, float]] = field(default_factory=lambda: [(0.0, 0.0)])

    @property
    def demand_percent(self) -> float:
        return self.curve[-1][0]

    @property
    def allocated_percent(self) -> float:
        return self.curve[-1][1]

    def allocated_at(self, demand_percent: float) -> float | None:
        return next((allocated for demand, allocated in self.curve if demand >= demand_percent), None)


def engine_on(nodes: list[Node], options: EngineOptions) -> Engine:
    engine = Engine(options)
    for node in nodes:
        engine.set_node(node)
    return engine


def decide(engine: Engine, now: float) -> Decisions:
    """Run a cycle. An exception for which the engine parked a pod is raised, since the figures would be wrong."""
    decisions = engine.decide(now)
    if errors := engine.take_errors():
        raise errors[0].cause
    return decisions


def replay(nodes: list[Node], pods: Iterable[Pod], policy: Policy) -> Outcome:
    engine = engine_on(nodes, EngineOptions(policy, evictions=False))
    capacity = capacity_milli(nodes)
    outcome = Outcome()
    requested = allocated = 0
    for pod in pods:
        engine.set_pod(pod)
        placements = decide(engine, 0.0).placements
        requested += requested_milli(pod)
        if placements:
            outcome.placements += placements
            allocated += requested_milli(pod)
        else:
            engine.remove_pod(pod.uid)
            outcome.dropped += 1
        outcome.curve.append((100 * requested / capacity, 100 * allocated / capacity))
    return outcome

"""What the scheduler would do with a set of objects."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from aliquot.cluster.wording import describe, plural
from aliquot.engine.backlog import turn
from aliquot.engine.cycle import Engine
from aliquot.engine.ledger import Ledger
from aliquot.manifests import native
from aliquot.manifests.inputs import Inputs
from aliquot.manifests.nodes import read_node
from aliquot.manifests.pods import read_pod
from aliquot.manifests.records import binding_annotations
from aliquot.manifests.workloads import expand_workloads
from aliquot.model.pods import Placement, Pod
from aliquot.model.policy import Policy
from aliquot.model.refusals import Reason


class Waiting(NamedTuple):
    pod: Pod
    reason: Reason
    message: str


@dataclass
class Plan:
    placements: list[Placement]
    pending: list[Waiting]
    ledger: Ledger  # once the plan is carried out

    def as_json(self) -> dict[str, object]:
        return {
            "placements": [
                {
                    "pod": placement.pod.key,
                    "node": placement.node,
                    "containers": native.grants_as_json(placement.grants),
                    "claims": {},
                    "remote_server": None,
                    "annotations": binding_annotations(placement),
                    "after": [],
                }
                for placement in self.placements
            ],
            "evictions": [],
            "pending": [{"pod": pod.key, "reason": reason, "message": text} for pod, reason, text in self.pending],
            "queues": [],
        }


def make_plan(inputs: Inputs, now: datetime, policy: Policy) -> Plan:
    """As if the webhook ran, and the agent on every GPU node."""
    engine = Engine(policy)
    _load_nodes(engine, inputs)
    expand_workloads(inputs)
    _load_pods(engine, inputs, now)
    placements = engine.decide()
    pending = [
        Waiting(pod, refusal.reason, describe(pod, refusal))
        for pods, refusal in engine.refusals(engine.waiting)
        for pod in pods
    ]
    pending.sort(key=lambda waiting: turn(waiting.pod))
    return Plan(placements, pending, engine.ledger)


def _load_nodes(engine: Engine, inputs: Inputs) -> None:
    for name, (node, source, problem) in inputs.nodes.items():
        if problem:
            # What could not be read may be a taint or a cordon, so nothing is placed there.
            inputs.warn(f"{source}: Node {name}: skipped: {problem}")
            continue
        problems: list[str] = []
        engine.set_node(read_node(node, problems, as_if_installed=True))
        for text in problems:
            inputs.warn(f"{source}: Node {name}: {text}")


def _load_pods(engine: Engine, inputs: Inputs, now: datetime) -> None:
    unknown_classes: set[str] = set()
    strays = 0
    for key, (pod, source, problem) in inputs.pods.items():
        if pod.finished:
            continue
        pod.metadata.uid = key  # a UID may be missing, or copied along with the rest of a manifest
        pod.metadata.creation_timestamp = pod.metadata.creation_timestamp or now
        if pod.spec.priority is None:
            pod.spec.priority = inputs.priority(pod.spec.priority_class_name)
        if pod.spec.priority is None:
            unknown_classes.add(pod.spec.priority_class_name)
        problems = [problem] if problem else []
        engine.set_pod(read_pod(pod, problems, as_if_installed=True))
        if pod.spec.node_name:
            strays += pod.spec.node_name not in inputs.nodes
            for text in problems:
                inputs.warn(f"{source}: Pod {key}: counted as far as it can be read: {text}")
    for name in sorted(unknown_classes):
        inputs.warn(f"the PriorityClass {name} is not in the input; its pods have priority 0")
    if strays:
        inputs.warn(f"not counted: {plural(strays, 'pod')} bound to nodes that are not in the input")

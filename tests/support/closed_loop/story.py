"""Runs a scenario to its outcome, shrinks one that fails, and tells what happened in it."""

import traceback
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tests.support.closed_loop import history
from tests.support.closed_loop.books import CARD, Books
from tests.support.closed_loop.checker import Fault, Violation
from tests.support.closed_loop.cluster import Cluster
from tests.support.closed_loop.scenario import GRACE_SECONDS, NEVER, Restarts, Returns
from tests.support.closed_loop.scheduler import Scheduler


class Outcome(NamedTuple):
    violation: Violation | None
    figures: Counter
    history: list
    scheduler: Scheduler

    @property
    def fault(self):
        return self.violation.fault if self.violation else None


def run(scenario, make_scheduler=Scheduler):
    cluster, violation = Cluster(scenario, [], make_scheduler), None
    try:
        cluster.run()
    except Violation as error:
        violation = error
    except Exception:
        violation = Violation(Fault.CRASHED, cluster.time, traceback.format_exc(limit=-6))
    return Outcome(violation, cluster.checker.figures, cluster.history, cluster.scheduler)


def shrink(scenario, fault_of=lambda scenario: run(scenario).fault):
    """Simplify the scenario step by step, for as long as it has the same kind of fault."""
    fault = fault_of(scenario)
    while simpler := next((each for each in _simpler(scenario) if fault_of(each) is fault), None):
        scenario = simpler
    return scenario


def _simpler(scenario):
    workloads, objects = scenario.workloads, scenario.objects
    for at in range(len(workloads)):
        yield replace(scenario, workloads=workloads[:at] + workloads[at + 1 :])
    if scenario.restarts is not Restarts.NEVER:
        yield replace(scenario, restarts=Restarts.NEVER)
    if scenario.deaths:
        yield replace(scenario, deaths=())
    books = Books(objects)
    in_use = {each.pod["metadata"]["labels"].get("aliquot.io/queue") for each in workloads}
    in_use |= {queue.parent for queue in books.queues.values()} | {death.node for death in scenario.deaths}
    in_use |= {each.pod["spec"].get("nodeName") for each in workloads}
    for name in (*books.queues, *(books.nodes if len(books.nodes) > 1 else ())):
        if name not in in_use:
            kept = (each for each in objects if name not in (each["metadata"]["name"], each["spec"].get("nodeName")))
            yield replace(scenario, objects=tuple(kept))
    for at, workload in enumerate(workloads):
        plain = {"replicas": max(workload.replicas - 1, workload.min_member), "exits_in": scenario.grace}
        plain |= {"returns": Returns.AT_ONCE} if "ownerReferences" in workload.pod["metadata"] else {}
        plain |= {"busy_for": NEVER}
        plain |= {} if workload.repeats_until else {"runs_for": NEVER}
        for key, value in plain.items():
            if getattr(workload, key) != value:
                changed = replace(workload, **{key: value})
                yield replace(scenario, workloads=(*workloads[:at], changed, *workloads[at + 1 :]))


def tell(scenario, outcome):
    """The cluster in brief, then what happened up to the fault, and the engine's reasons for the pods that wait."""
    lines = [*_cluster_lines(scenario), *map(_workload_line, scenario.workloads), ""]
    reserved = ()
    for event in outcome.history:
        if not isinstance(event, history.Rested):
            lines += [f"{event.time:7g} s  {text}"] if (text := _event_text(event)) else []
        elif set(event.reserved) != set(reserved):
            reserved = event.reserved
            places = ", ".join(f"{_place(each)} for {each.name}" for each in reserved)
            lines.append(f"{event.time:7g} s  reserved: {places or 'nothing'}")
    if outcome.fault not in (Fault.CRASHED, Fault.RESTLESS):
        lines += [f"waiting: {name}, {reason}" for name, reason in outcome.scheduler.reasons().items()]
    return "\n".join([*lines, "", str(outcome.violation or "No fault")])


def _cluster_lines(scenario):
    books = Books(scenario.objects)
    for node in books.nodes.values():
        sizes = "+".join(map(str, node.cards.values()))
        sizes += " MiB" + (f" of {books.models[next(iter(node.cards))]}" if books.model_rules.divided else "")
        yield f"node {node.name}: {sizes}, {node.cpu // 1000} CPU{', also by claim' * bool(node.devices)}"
    for queue in books.queues.values():
        terms = [
            f"quota {queue.quota / CARD:g}",
            queue.limit < NEVER and f"limit {queue.limit / CARD:g}",
            *(f"{model} quota {quota / CARD:g}" for model, quota in queue.model_quotas.items()),
            *(f"{model} limit {limit / CARD:g}" for model, limit in queue.model_limits.items()),
            queue.weight != 1 and f"weight {queue.weight}",
            queue.priority != 100 and f"priority {queue.priority}",
            queue.parent and f"in {queue.parent}",
        ]
        yield f"{'KAI ' * queue.is_kai}queue {queue.name}: {', '.join(filter(None, terms))}"
    for each in (each for each in scenario.objects if each["kind"] == "Queue" and "idle" in each["spec"]):
        yield f"idle policy of {each['metadata']['name']}: {', '.join(each['spec']['idle'].values())}"
    if scenario.restarts is not Restarts.NEVER:
        yield f"the scheduler restarts {scenario.restarts}"
    if scenario.grace != GRACE_SECONDS:
        yield f"the grace period is {scenario.grace} s"


def _workload_line(workload):
    meta, spec = workload.pod["metadata"], workload.pod["spec"]
    limits = spec["containers"][0]["resources"]["limits"]
    asks = [f"{key.removeprefix('nvidia.com/')}={value}" for key, value in limits.items()]
    if workload.claim:
        asks.append(f"claim={workload.claim['spec']['devices']['requests'][0]['exactly'].get('count', 1)}")
    terms = [
        f"{workload.replicas} x {' '.join(asks)}",
        meta["annotations"].get("nvidia.com/use-gputype") or spec.get("nodeSelector", {}).get("model"),
        meta["labels"].get("aliquot.io/queue", "no queue"),
        spec.get("priority") and f"priority {spec['priority']}",
        workload.group and f"minMember {workload.min_member}",
        meta["ownerReferences"][0]["kind"] if "ownerReferences" in meta else "no owner",
        f"arrives at {workload.arrives:g} s",
        f"runs for {workload.runs_for:g} s" if workload.runs_for < NEVER else "never ends",
        workload.repeats_until and f"repeats until {workload.repeats_until:g} s",
        workload.returns is not Returns.AT_ONCE and f"returns {workload.returns}",
        workload.exits_in != GRACE_SECONDS and f"exits in {workload.exits_in:g} s",
        workload.busy_for < NEVER and f"is busy for {workload.busy_for:g} s, then idle for {workload.idle_for:g} s",
    ]
    return f"{workload.name}: {', '.join(filter(None, terms))}"


def _place(event):
    cards = [uuid.removeprefix("GPU-") for uuid, _, _ in event.grants]
    return " ".join([*cards, *(f"{event.node}/{device}" for device in event.devices)]) or event.node


def _event_text(event):
    match event:
        case history.Created():
            return f"{event.name} arrives" if event.name != event.replica else None
        case history.Bound():
            return f"bind {event.name} to {_place(event)}"
        case history.Evicted():
            return f"EVICT {event.name}: {event.reason}{f' for {event.beneficiary}' * bool(event.beneficiary)}"
        case history.Marked():
            return f"{event.name} {'wakes' if event.since is None else 'is idle'}"
        case history.Warned():
            return f"{event.name} is warned"
        case history.Deleted():
            return f"{event.name} is deleted"
        case history.Gone():
            return f"{event.name} is gone"
        case history.NodeDied():
            return f"{event.node} dies"
        case history.Restarted():
            return "restart"
    return None

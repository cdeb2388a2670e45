"""Answers `aliquot why`: why one pod waits, and what would let it run."""

import difflib
from collections.abc import Iterator
from datetime import datetime

from msgspec import structs

from aliquot.cluster.messages.ceilings import describe_unapplied_ceiling
from aliquot.cluster.messages.decisions import describe_devices
from aliquot.cluster.messages.reasons.servers import describe_server
from aliquot.cluster.messages.units import gpu_figures, model_figures, plural
from aliquot.cluster.messages.unschedulable import describe
from aliquot.cluster.plan.load import is_seen_live, load, ref_of
from aliquot.cluster.sync.state import ClusterState
from aliquot.cluster.usage.not_started import why_not_started
from aliquot.cluster.why.blockers import Blockers, feasible_nodes, held_by, terminating_blockers
from aliquot.cluster.why.candidates import priorities, proposals
from aliquot.cluster.why.output import Answer, Change, Holder, NodeFigures, NodeGroup, QueuePosition, Step
from aliquot.cluster.why.search import Suggestion, find_suggestions
from aliquot.cluster.why.simulate import Outcome, Simulator
from aliquot.engine.engine import Engine
from aliquot.engine.view import EngineView
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.kinds import Ref
from aliquot.manifests.dialects import lupine, native
from aliquot.manifests.offline.inputs import Inputs
from aliquot.manifests.readers.placeholders import NODE_REQUESTED
from aliquot.model.errors import InputError
from aliquot.model.pods import Placement, Pod, PodState
from aliquot.model.policy import EngineOptions
from aliquot.model.queries import FilterResult
from aliquot.model.times import seconds, timestamp
from aliquot.model.unschedulable import CardShortfall, FilterFailure, Reason, ResourceShortfall

_MAX_NAMED = 20
_CLOSEST_NODES = 5


def is_judged_live(inputs: Inputs, ref: Ref) -> bool:
    """Whether the live scheduler has the pod, so that nothing need be supposed."""
    found = inputs.get(ref)
    return found is not None and isinstance(found.object, corev1.Pod) and is_seen_live(found.object)


def explain(
    inputs: Inputs,
    ref: Ref,
    now: datetime,
    options: EngineOptions,
    *,
    fair_over_time: bool = False,
    as_if_installed: bool = True,
) -> Answer:
    """Plan the inputs, and report the pod's state, the nodes' filters, its blockers and the changes that help."""

    def loaded(objects: Inputs, known: dict[str, Pod]) -> ClusterState:
        engine = Engine(options)
        return load(engine, objects, now, fair_over_time=fair_over_time, as_if_installed=as_if_installed, known=known)

    # The agent's annotation names the pod by its UID, which loading replaces.
    found = inputs.get(ref)
    own_uid = found.object.metadata.uid if found else ""
    known: dict[str, Pod] = {}
    state = loaded(inputs, known)
    view, source, uid = state.engine.view, _source(inputs, ref), ref.key
    answer = Answer(uid, "waiting", "", source.spec.scheduler_name or native.DEFAULT_SCHEDULER)
    if source.has_ended:
        return structs.replace(answer, state="finished", message=f"has {source.status.phase.lower()}")
    if node := source.spec.node_name:
        holds = held_by(view, view.pods[uid])
        text = f"is bound to {node}, where it has {holds}" if holds else f"is bound to {node}"
        if refused := why_not_started(view, source, own_uid):
            answer.reason = refused.reason
            text += f"; the node will not start it: {refused.reason}: {refused.message}"
        return structs.replace(answer, state="bound", message=text, node=node)

    conditions = (c.message for c in source.status.conditions if c.type == "PodScheduled" and c.status == "False")
    answer.condition = next(conditions, None) or None
    answer.node_requested = any(
        (c.type, c.reason) == ("PodScheduled", NODE_REQUESTED) for c in source.status.conditions
    )
    eviction_plans = state.engine.decide(seconds(now)).eviction_plans
    pod = view.pods[uid]
    answer.queue = _queue_position(view, pod)
    if pod.node:
        evicted = [each.pod for plan in eviction_plans if plan.job == pod.job_key for each in plan.evictions]
        return _with_a_place(answer, inputs, view, pod, evicted)
    why = next(view.explain([uid]))
    answer.reason, answer.message = why.status.reason.value, describe(why.subject_for(pod), why.status)
    is_readable = pod.blocked is None or pod.blocked.reason in (Reason.GATED, Reason.NO_SLOT, Reason.VENDOR_SLICE)
    results = view.filter_results(uid, _CLOSEST_NODES) if is_readable else []
    answer.nodes = [*_server_groups(view, pod), *_node_groups(view, pod, results)] if is_readable else []
    blockers = Blockers(view, pod, why.status, results)
    _name_holders(answer, inputs, view, blockers.named())
    suggestions = find_suggestions(
        Simulator(inputs, known, state, uid, now, loaded),
        list(proposals(inputs, view, pod, why.status, results)),
        list(priorities(inputs, view, pod)) if why.status.reason.is_about_capacity else [],
        blockers.pools() if pod.blocked is None else [],
        blockers.likeliest() if is_readable else [],
        _other_pending(view, pod),
    )
    answer.changes = [_change(*each) for each in suggestions]
    return answer


def _other_pending(view: EngineView, pod: Pod) -> list[Pod]:
    """List the other pending pods, except those of its gang, which it needs."""
    waiting = (other for other in map(view.pods.__getitem__, view.waiting) if other.node is None)
    is_gang = pod.job.root.is_gang
    return [other for other in waiting if other is not pod and not (is_gang and other.job_key == pod.job_key)]


def _source(inputs: Inputs, ref: Ref) -> corev1.Pod:
    if (found := inputs.get(ref)) and isinstance(found.object, corev1.Pod):
        return found.object
    key, others = ref.key, {other.key: other.name for other, _ in inputs.of(kinds.POD)}
    similar = [other for other, name in others.items() if name.startswith(ref.name)][:3]
    similar = similar or difflib.get_close_matches(key, others, cutoff=0.85)
    hint = f"; did you mean {' or '.join(similar)}?" if similar else ""
    raise InputError(f"there is no pod {key}, or it has failed{hint}")


def _with_a_place(answer: Answer, inputs: Inputs, view: EngineView, pod: Pod, evicted: list[Pod]) -> Answer:
    answer.node = pod.node
    placement = Placement.of(pod)
    parts = f"fits on {pod.node}", *describe_devices(placement), describe_unapplied_ceiling(view, placement)
    answer.state, answer.message = "fits", "; ".join(filter(None, parts))
    if pod.state is PodState.NOMINATED:
        named = {other.uid: (other, text) for other, text in terminating_blockers(view, pod)}
        named |= {other.uid: (view.pods[other.uid], held_by(view, other)) for other in evicted}
        _name_holders(answer, inputs, view, list(named.values()))
        status = next(view.explain([pod.uid])).status
        answer.state, answer.reason, answer.message = "waiting", status.reason.value, describe(pod, status)
        if evicted:
            answer.reason = Reason.WAITING_FOR_ROOM.value
            answer.message = f"has a place on {pod.node}, by evicting {_listed([other.key for other in evicted])}"
    return answer


def _queue_position(view: EngineView, pod: Pod) -> QueuePosition:
    order = view.queue_order(pod.uid)
    at = next((at for at, first in enumerate(order) if first.job_key == pod.job_key), None)
    ahead = [first.job.name if first.job.root.is_gang else first.key for first in order[: min(at or 0, _MAX_NAMED)]]
    summary = next((each for each in view.queues() if each.queue.name == pod.job.queue), None)
    figures = (gpu_figures(summary), model_figures(summary)) if summary else (None, {})
    return QueuePosition(pod.job.queue, pod.priority, None if at is None else at + 1, len(order), ahead, *figures)


def _node_groups(view: EngineView, pod: Pod, results: list[FilterResult]) -> Iterator[NodeGroup]:
    if feasible := feasible_nodes(view, results):
        yield NodeGroup(None, feasible, [])
    local = view.on_its_node(pod.uid)
    for reason, nodes, closest in results:
        yield NodeGroup(reason.value, nodes, [_node_figures(local, failure) for failure in closest])


def _node_figures(pod: Pod, failure: FilterFailure) -> NodeFigures:
    figures = NodeFigures(failure.node, describe(pod, failure))
    is_amount = failure.reason in (Reason.GPU_MEMORY, Reason.GPU_CORES)
    if isinstance(failure, ResourceShortfall) or (isinstance(failure, CardShortfall) and is_amount):
        figures.wanted, figures.available = failure.wanted, failure.available
    return figures


def _server_groups(view: EngineView, pod: Pod) -> list[NodeGroup]:
    if pod.shape.server is None:
        return []
    groups: dict[Reason, NodeGroup] = {}
    held = {name for name, _ in view.holders(lupine.DRIVER)}
    for server in sorted(view.servers(), key=lambda server: server.name):
        if failure := describe_server(pod, server, is_held=server.name in held or view.is_in_local_use(server.name)):
            group = groups.setdefault(failure[0], NodeGroup(failure[0].value, [], []))
            group.nodes.append(server.name)
            if len(group.closest) < _CLOSEST_NODES:
                group.closest.append(NodeFigures(server.name, failure[1]))
    return [groups[reason] for reason in reversed(Reason) if reason in groups]


def _name_holders(answer: Answer, inputs: Inputs, view: EngineView, named: list[tuple[Pod, str]]) -> None:
    answer.holders_total = len(named)
    for pod, holds in sorted(named, key=lambda each: view.idle_since(each[0]) is None)[:_MAX_NAMED]:
        is_bound = bool(_source(inputs, ref_of(pod)).spec.node_name)
        state = "leaving" if pod.state.is_leaving else "running" if is_bound else "placed-first"
        idle_since = None if (since := view.idle_since(pod)) is None else timestamp(since)
        terms = pod.job.queue, pod.priority, pod.job.preemptible
        answer.holders.append(Holder(pod.key, pod.node, holds, *terms, state, idle_since))


def _change(suggestion: Suggestion, outcome: Outcome) -> Change:
    steps = [
        Step(edit.action, edit.text, [f"{r.kind.name}/{r.namespace}/{r.name}".replace("//", "/") for r in edit.refs])
        for edit in suggestion.edits
    ]
    if ended := [pod.key for pod in suggestion.ended]:
        text = f"stop {_listed(ended)}, or wait for {'them' if ended[1:] else 'it'} to end"
        steps.append(Step("end", text, [f"Pod/{key}" for key in ended]))
    if suggestion.in_turn:
        steps.append(Step("wait", "wait its turn, since other waiting pods would take the room first", []))
    return Change("; and ".join(step.message for step in steps), steps, outcome.node or "", outcome.evicted)


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {plural(len(keys) - 5, 'other pod')}" if len(keys) > 5 else "")

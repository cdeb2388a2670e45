"""Puts decisions into words."""

from collections.abc import Callable, Iterator
from itertools import groupby

from aliquot.model.cards import MILLION, WHOLE_CARD, WHOLE_PORTION, Ask
from aliquot.model.decisions import Action, Eviction
from aliquot.model.filters import Operator, Requirement
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.pods import Grants, Placement, Pod
from aliquot.model.refusals import Reason, Refusal

# Each completes "3 nodes ...", for the nodes that an earlier rule ruled out.
_RULED_OUT = {
    Reason.GPU_COUNT: "with too few cards",
    Reason.NODE_SELECTOR: "outside its node selector",
    Reason.NODE_AFFINITY: "outside its node affinity",
    Reason.NODE_NOT_READY: "not ready",
    Reason.NODE_CORDONED: "cordoned",
    Reason.TAINT: "tainted",
    Reason.GPU_MODEL: "with other models",
    Reason.GPU_UUID: "with other card UUIDs",
    Reason.GPU_MODE: "with cards in another mode",
    Reason.GPU_UNHEALTHY: "with unhealthy cards",
    Reason.GPU_CORDONED: "with cordoned cards",
    Reason.GPU_PLUGIN: "whose device plugin cannot serve it",
    Reason.GPU_SIZE_UNKNOWN: "with cards of unknown size",
    Reason.GPU_MEMORY: "short of GPU memory",
    Reason.GPU_CORES: "short of GPU compute",
    Reason.GPU_SLOTS: "out of slots",
    Reason.GPU_EXCLUSIVE: "with too few idle cards",
    Reason.GPU_NUMA: "with the cards on different NUMA nodes",
    Reason.GPU_TOGETHER: "where its containers do not fit together",
    Reason.SEARCH_LIMIT: "where no arrangement was found",
    Reason.CPU: "short of CPU",
    Reason.MEMORY: "short of memory",
    Reason.POD_COUNT: "at the limit of pods",
    Reason.RESOURCE: "short of another resource",
}


def describe(pod: Pod, refusal: Refusal) -> str:
    if text := _about_pod(refusal) or _about_queue(refusal) or _about_gang(pod, refusal):
        return text
    text = _about_nodes(pod, refusal) or _about_cards(pod, refusal)
    if refusal.earlier:
        ruled_out = ", ".join(f"{plural(count, 'node')} {_RULED_OUT[reason]}" for reason, count in refusal.earlier)
        text += f" (ruled out: {ruled_out})"
    if refusal.scope:
        text += f"; {refusal.scope} holds {cards(refusal.held)} of its fair share of {cards(refusal.bound)} cards"
        text += ", and cannot reclaim beyond that"
    return text


def describe_placement(placement: Placement) -> str:
    return "; ".join([f"Assigned {placement.pod.key} to {placement.node}", *describe_grants(placement.grants)])


def describe_grants(grants: Grants) -> Iterator[str]:
    for container, given in grants.items():
        for (memory_mib, cores), alike in groupby(given, lambda grant: (grant.memory_mib, grant.cores)):
            cards = [grant.uuid or ("a card" if grant.index is None else f"card {grant.index}") for grant in alike]
            amount = (f"{memory_mib} MiB" if memory_mib else "all memory") + (f" and {cores}%" if cores else "")
            yield f"{container} gets {amount} of {', '.join(cards)}"


def describe_eviction(eviction: Eviction) -> str:
    victim, other = eviction.pod, eviction.beneficiary
    if other is None:
        return (
            f"Evicted because its gang, {victim.job.name}, stayed at {eviction.has} of the {eviction.due} pods it needs"
        )
    lead = f"Evicted for {other.key}"
    if eviction.action is Action.CONSOLIDATE:
        return f"{lead}, to consolidate free room; a place is kept for its successor on {eviction.moves_to}"
    if eviction.action is Action.PREEMPT:
        return f"{lead}, which preempts it with priority {other.priority} against {victim.priority}"
    figures = f"{eviction.queue} held {cards(eviction.has)} cards against a fair share of {cards(eviction.due)}"
    return f"{lead}, to reclaim what is due to its queue, {other.job.queue}; {figures}"


def cards(millionths: int) -> str:
    return f"{millionths / MILLION:.6f}".rstrip("0").rstrip(".")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _about_pod(refusal: Refusal) -> str | None:
    match refusal.reason:
        case Reason.INVALID | Reason.NO_SLOT | Reason.GROUP_INVALID:
            return refusal.subject
        case Reason.UNSUPPORTED:
            return f"needs {refusal.subject}, which Aliquot does not support yet"
        case Reason.GATED:
            return f"held by {plural(refusal.wanted, 'scheduling gate')}: {refusal.subject}"
        case Reason.TERMINATING:
            return "is being deleted"
    return None


def _about_queue(refusal: Refusal) -> str | None:
    scope, subject = refusal.scope, refusal.subject
    match refusal.reason:
        case Reason.QUEUE_UNKNOWN:
            return f"its queue, {scope}, does not exist"
        case Reason.QUEUE_INVALID:
            return f"its queue, {scope}, {subject}"
        case Reason.QUEUE_LIMIT | Reason.QUEUE_MODEL_LIMIT | Reason.QUEUE_QUOTA | Reason.NAMESPACE_QUOTA:
            show, unit = _QUEUE_UNITS.get(subject, (cards, f" {subject} cards"))
            held, bound, wanted = map(show, (refusal.held, refusal.bound, refusal.wanted))
            who = f"its gang of {refusal.nodes} pods" if refusal.nodes > 1 else "this pod"
            if refusal.reason is Reason.QUEUE_QUOTA:
                firm = "in work that cannot be preempted"
                return f"{scope} holds {held} of its quota of {bound}{unit} {firm}; {who} needs {wanted}"
            if refusal.reason is Reason.NAMESPACE_QUOTA:
                return f"the namespace {scope} holds {held} of its ResourceQuota of {bound}{unit}; {who} needs {wanted}"
            return f"{scope} holds {held} of its limit of {bound}{unit}; {who} needs {wanted}"
    return None


def _about_gang(pod: Pod, refusal: Refusal) -> str | None:
    needs = f"its gang, {refusal.scope}, needs {plural(refusal.wanted, 'pod')} placed together"
    match refusal.reason:
        case Reason.GANG_INCOMPLETE:
            needed = plural(refusal.bound, refusal.subject)
            return f"its gang, {refusal.scope}, has {refusal.held} of the {needed} that it needs"
        case Reason.GANG_DOES_NOT_FIT if refusal.cause:
            return f"{needs}, and there is room for {refusal.available}; then {pod.name} {describe(pod, refusal.cause)}"
        case Reason.TOPOLOGY:
            return f"{needs} within one {refusal.subject}, and the best has room for {refusal.available}"
        case Reason.ROOM_RESERVED:
            return (
                f"the room that it fits in is reserved for the gang {refusal.scope}, of {plural(refusal.wanted, 'pod')}"
            )
        case Reason.WAITING_FOR_ROOM if refusal.wanted:
            names = refusal.subject + (", ..." if refusal.wanted > refusal.subject.count(",") + 1 else "")
            leaving = plural(refusal.wanted, "terminating pod")
            return f"has a place on {refusal.node} when it is freed by {leaving}: {names}"
        case Reason.WAITING_FOR_ROOM:
            return f"has a place on {refusal.node}, and starts when the pods that its job waits for are gone"
        case Reason.SEARCH_LIMIT if refusal.node is None:
            return f"the search for an arrangement of its {len(pod.askers)} GPU containers reached its limit"
    return None


def _about_nodes(pod: Pod, refusal: Refusal) -> str | None:
    nodes, node = plural(refusal.nodes, "node"), refusal.node
    which = f"{nodes}: {node}" if refusal.nodes == 1 else f"{nodes}, such as {node}"
    match refusal.reason:
        case Reason.NO_NODES:
            return "needs a node; the cluster has 0"
        case Reason.NODE_SELECTOR:
            return f"its node selector, {', '.join(map(_requirement, pod.shape.nodes.selector))}, matches 0 of {nodes}"
        case Reason.NODE_AFFINITY:
            terms = (" and ".join(map(_requirement, t.labels + t.fields)) for t in pod.shape.nodes.affinity or ())
            return f"its node affinity, {' or '.join(terms) or 'which is empty'}, matches 0 of {nodes}"
        case Reason.NODE_NOT_READY | Reason.NODE_CORDONED:
            return f"every node it could use is {_RULED_OUT[refusal.reason]}; {which}"
        case Reason.TAINT:
            return f"does not tolerate the taint {refusal.subject}, or another, on {which}"
        case Reason.ANTI_AFFINITY:
            return f"fits on {nodes}, but the anti-affinity of running pods keeps it away"
        case Reason.GPU_PLUGIN:
            return f"the cards of {nodes} cannot serve it: {node} {refusal.subject}"
        case Reason.POD_COUNT:
            return f"needs room for 1 more pod, and there is none on {which}"
        case Reason.CPU | Reason.MEMORY | Reason.RESOURCE:
            resource = refusal.subject
            name = {CPU: "CPU", MEMORY: "of memory"}.get(resource, f"of {resource}")
            text = f"needs {_amount(resource, refusal.wanted)} {name}; "
            text += f"the most free is {_amount(resource, refusal.available)}, on {node}"
            if refusal.largest is not None:
                text += f", and the largest of those nodes has {_amount(resource, refusal.largest)}"
            return text
    return None


def _about_cards(pod: Pod, refusal: Refusal) -> str:
    if refusal.ask is None:
        text = f"its {len(pod.askers)} GPU containers need {refusal.wanted} {refusal.subject} at the same time"
        has = f"{refusal.node} has {refusal.available} free on {plural(refusal.cards_found, 'card')}"
        if refusal.reason is Reason.SEARCH_LIMIT:
            return f"{text}; {has}, but the search for an arrangement reached its limit"
        if refusal.wanted <= refusal.available:
            return f"{text}; {has}, but no arrangement fits their memory, compute and slots together"
        return f"{text}; at best, {has}"
    ask = pod.shape.asks[refusal.ask]
    who = f"{pod.askers[refusal.ask]} " if len(pod.askers) > 1 else ""
    return f"{who}needs {_kind_of_card(pod, ask, refusal) or _room_on_card(ask, refusal)}"


def _kind_of_card(pod: Pod, ask: Ask, refusal: Refusal) -> str | None:
    wish, some = pod.shape.cards, plural(ask.count, "card")
    best = f"the best node, {refusal.node}, has {refusal.cards_found}"
    match refusal.reason:
        case Reason.GPU_COUNT if not refusal.cards_found:
            return f"{some}; 0 of {plural(refusal.nodes, 'node')} have any"
        case Reason.GPU_COUNT:
            return (
                f"{ask.count} distinct cards on one node; the largest node, {refusal.node}, has {refusal.cards_found}"
            )
        case Reason.GPU_MODEL:
            return (
                f"{some} of {_choice('model', wish.models.use, wish.models.avoid)}; {best} among its {refusal.subject}"
            )
        case Reason.GPU_UUID:
            return f"{some} with {_choice('UUID', sorted(wish.use_uuids), sorted(wish.avoid_uuids))}; {best}"
        case Reason.GPU_MODE:
            return f"{some} in {' or '.join(sorted(wish.modes))} mode; {best}"
        case Reason.GPU_UNHEALTHY:
            return f"{plural(ask.count, 'healthy card')}; {best}"
        case Reason.GPU_CORDONED:
            return f"{some} not cordoned; {best}"
        case Reason.GPU_SIZE_UNKNOWN:
            return f"part of {some} whose memory size is known; {best}"
        case Reason.GPU_NUMA:
            return f"{some} with room on one NUMA node; {best}"
        case Reason.GPU_SLOTS:
            return f"a free slot on {some}; {best}, and its next card has all {refusal.wanted} slots in use"
        case Reason.GPU_EXCLUSIVE:
            users = plural(refusal.wanted - refusal.available, "container")
            return f"{some} to itself; {best}, and its next card has {users} on it"
    return None


def _room_on_card(ask: Ask, refusal: Refusal) -> str:
    unit = " MiB" if refusal.reason is Reason.GPU_MEMORY else "%"
    wanted = f"{refusal.wanted}{unit}"
    if refusal.reason is Reason.GPU_CORES:
        wanted = f"{wanted} of compute" if refusal.wanted else "some unpromised compute"
    elif ask.share.portion and ask.share != WHOLE_CARD:
        wanted += f" ({ask.share.portion * MILLION // WHOLE_PORTION / 10_000:g}%)"
    if ask.share == WHOLE_CARD:
        text = f"a whole card ({wanted})" if ask.count == 1 else f"{ask.count} whole cards ({wanted} each)"
    else:
        text = f"{wanted} on one card" if ask.count == 1 else f"{wanted} on each of {ask.count} cards"
    if ask.count == 1:
        text += f"; the most free is {refusal.available}{unit}, on {refusal.node}"
    else:
        text += f"; the best node, {refusal.node}, has {refusal.cards_found}"
        text += f", and its next card has {refusal.available}{unit} free"
    if refusal.largest is not None and refusal.largest < refusal.wanted:
        text += f", and the largest card has {refusal.largest}{unit}"
    return text


def _choice(what: str, use: list[str] | tuple[str, ...], avoid: list[str] | tuple[str, ...]) -> str:
    text = f"{what} {' or '.join(use)}" if use else f"any {what}"
    return f"{text} but not {' or '.join(avoid)}" if avoid else text


def _requirement(requirement: Requirement) -> str:
    if requirement.operator is Operator.IN and len(requirement.values) == 1:
        return f"{requirement.key}={requirement.values[0]}"
    values = f" [{', '.join(requirement.values)}]" if requirement.values else ""
    return f"{requirement.key} {requirement.operator}{values}"


def _amount(resource: str, amount: int) -> str:
    if resource == CPU:
        return f"{amount / 1000:.3f}".rstrip("0").rstrip(".")
    if amount and (resource in (MEMORY, "ephemeral-storage") or resource.startswith("hugepages-")):
        for shift, unit in ((30, "GiB"), (20, "MiB")):
            if amount % (1 << shift) == 0:
                return f"{amount >> shift} {unit}"
        return f"{amount / (1 << 20):.1f} MiB" if amount >> 20 else f"{amount} bytes"
    return str(amount)


_QUEUE_UNITS: dict[str, tuple[Callable[[int], str], str]] = {
    "gpu": (cards, " cards"),
    "cpu": (lambda amount: _amount(CPU, amount), " CPUs"),
    "memory": (lambda amount: _amount(MEMORY, amount), " of memory"),
    "gpu memory": (str, " MiB of GPU memory"),
    "gpu cores": (str, " percent of compute"),
}

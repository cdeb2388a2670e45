"""The messages for placements and evictions."""

from collections.abc import Iterator
from itertools import groupby

from aliquot.cluster.messages.idle import describe_idle_eviction
from aliquot.cluster.messages.units import bare, cards, cards_with_noun, mig_suffix, plural, rounded
from aliquot.model.compaction import KeptNode, Obstacle
from aliquot.model.decisions import Eviction, EvictionReason, Requeue
from aliquot.model.pods import Grants, Placement, Pod

_OBSTACLES = {
    Obstacle.NODE_KEPT: "it is annotated to stay, or is a remote server",
    Obstacle.NODE_CLOSED: "it is cordoned or not ready",
    Obstacle.POD_MOVED: "it takes {pod}, and no pod is moved twice",
    Obstacle.POD_PROTECTED: "{pod} is the last ready replica, or a budget, a minimum runtime or its Job protects it",
    Obstacle.POD_WAITS: "{pod} waits for such cards",
    Obstacle.NO_ROOM: "{pod} fits on no other node that is in use and has its model",
}


def describe_placement(placement: Placement) -> str:
    return "; ".join([f"Assigned {placement.pod.key} to {placement.node}", *describe_devices(placement)])


def describe_devices(placement: Placement) -> Iterator[str]:
    yield from describe_grants(placement.grants)
    if not placement.claims:
        yield from (f"gets {plural(count, 'card')} of {name}" for name, count in placement.pod.shape.other_cards)
    for key, allocation in placement.claims.items():
        devices = ", ".join(result.device.name for result in allocation.results)
        yield f"claim {bare(key)} gets {devices or 'no device'}"
    if server := placement.pod.server:
        yield f"gets the server {server.name}, with {plural(len(server.cards), 'card')}, at {server.endpoint}"


def describe_grants(grants: Grants) -> Iterator[str]:
    for container, granted in grants.items():
        if granted and granted[0].resource:
            yield f"{container} gets {plural(len(granted), 'card')} of {granted[0].resource}"
            continue
        groups = groupby(granted, lambda g: (g.memory_mib, g.cores, g.profile, g.ceiling_mib))
        for (memory_mib, cores, profile, ceiling_mib), alike in groups:
            names = [grant.uuid or ("a card" if grant.index is None else f"card {grant.index}") for grant in alike]
            amount = (f"{memory_mib} MiB" if memory_mib else "all memory") + (f" and {cores}%" if cores else "")
            ceiling = f", with a ceiling of {ceiling_mib} MiB" if ceiling_mib > memory_mib else ""
            yield f"{container} gets {amount} of {', '.join(names)}{mig_suffix(profile)}{ceiling}"


def describe_eviction(eviction: Eviction) -> str:
    cause, owner = _cause(eviction), eviction.pod.suspendable.replace("/", " ")
    if eviction.suspends:
        return f"{cause}; {owner} is suspended until someone resumes it"
    if eviction.requeue is Requeue.SUSPEND:
        return f"{cause}; {owner} is suspended and resumed, so it waits and does not fail"
    return f"{cause}; its Job counts no failure" if eviction.requeue else cause


def _cause(eviction: Eviction) -> str:
    victim, preemptor = eviction.pod, eviction.preemptor
    if eviction.idle:
        return describe_idle_eviction(eviction, eviction.idle)
    if eviction.reason is EvictionReason.COMPACT:
        return f"Evicted to empty the node {victim.node}; a place is kept for its successor on {eviction.moves_to}"
    if preemptor is None:
        members = f"{eviction.running} of the {eviction.min_member} pods it needs"
        return f"Evicted because its gang, {victim.job.name}, stayed at {members}"
    lead = f"Evicted for {preemptor.key}"
    if eviction.reason is EvictionReason.CONSOLIDATE:
        return f"{lead}, to consolidate free room; a place is kept for its successor on {eviction.moves_to}"
    if eviction.reason is EvictionReason.PREEMPT:
        return f"{lead}, which preempts it with priority {preemptor.priority} against {victim.priority}"
    held, due = rounded(eviction.allocated, bound=eviction.entitlement)
    entitlement = f"{'quota' if eviction.by_quota else 'fair share'} of {cards(due)}"
    figures = f"{eviction.queue} held {cards_with_noun(held, eviction.model)} against a {entitlement}"
    return f"{lead}, to reclaim what is due to its queue, {preemptor.job.queue}; {figures}"


def describe_kept_node(kept: KeptNode) -> str:
    """Say why compaction would not empty a node."""
    if kept.pod and kept.obstacle is Obstacle.POD_STAYS:
        return f"{kept.pod.key} {_why_it_stays(kept.pod)}"
    if kept.pod and kept.obstacle is Obstacle.NO_ROOM and not (kept.pod.gpu_containers or kept.pod.claims):
        return f"{kept.pod.key} fits on no other node"
    return _OBSTACLES[kept.obstacle].format(pod=kept.pod and kept.pod.key)


def _why_it_stays(pod: Pod) -> str:
    causes = (
        (not pod.owner, "has no controller"),
        (pod.keeps_node, "is annotated to stay"),
        (pod.job.root.is_gang, "is in a gang"),
        (not pod.job.preemptible, "is not preemptible"),
        (pod.failures_left == 0, "would fail its Job"),
        (bool(pod.remote_containers), "uses a remote server"),
    )
    otherwise = ("shares a claim, or " if pod.claims else "") + "has a replacement that Aliquot cannot count on"
    return next((text for holds, text in causes if holds), otherwise)

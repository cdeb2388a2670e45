"""The messages for a pod that waits on itself, its gang or its queue, whatever the nodes have free."""

from collections.abc import Callable
from functools import partial

from aliquot.cluster.messages.reasons.phrases import MAX_NAMED, agent_away
from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import cards, cards_with_noun, plural, quantity, rounded
from aliquot.model import unschedulable as records
from aliquot.model.jobs import CARDS
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.pods import Pod
from aliquot.model.unschedulable import Reason, Unschedulable

_LIMIT_UNITS: dict[str, tuple[Callable[[int], str], str]] = {
    "gpu": (cards, " cards"),
    "cpu": (lambda amount: quantity(CPU, amount), " CPUs"),
    "memory": (lambda amount: quantity(MEMORY, amount), " of memory"),
    "gpu memory": (str, " MiB of GPU memory"),
    "gpu cores": (str, " percent of compute"),
}


def _over_limit(_: Pod, why: records.OverLimit) -> str:
    show, unit = _LIMIT_UNITS.get(why.resource, (cards, f" {why.resource} cards"))
    amounts = rounded(why.used, why.wanted, bound=why.limit) if show is cards else [why.used, why.wanted, why.limit]
    used, wanted, limit = map(show, amounts)
    limit += unit.removesuffix("s") if limit == "1" else unit
    holds = f"{why.scope} holds {used} of its"
    where = f" in {why.scope}" if why.scope else ""
    text = {
        Reason.QUEUE_QUOTA: f"{holds} quota of {limit} in work that cannot be preempted",
        Reason.MODEL_GUARANTEED: f"other queues' quotas leave {limit}{where} for work "
        f"that cannot be preempted, which holds {used}",
        Reason.NAMESPACE_QUOTA: f"the namespace {holds} ResourceQuota of {limit}",
    }.get(why.reason, f"{holds} limit of {limit}")
    who = f"its gang of {why.pods} pods" if why.pods > 1 else "this pod"
    return f"{text}; {who} needs {wanted}"


def _reserved(_: Pod, why: records.ReservedForJob) -> str:
    holder = f"{why.name}, which has waited long" if why.pods == 1 else f"the gang {why.name}, of {why.pods} pods"
    return f"the room that it fits in is reserved for {holder}"


def _gang_incomplete(_: Pod, why: records.GangIncomplete) -> str:
    needed = plural(why.minimum, "sub-group" if why.counts_sub_groups else "pod")
    return f"its gang, {why.gang}, has {why.members} of the {needed} that it needs"


def _min_resources(_: Pod, why: records.MinResourcesShortfall) -> str:
    show = cards if why.resource == CARDS else partial(quantity, why.resource)
    needed, promised, room = why.wanted, why.promised, why.available
    if why.resource == CARDS:
        needed, promised, room = rounded(needed, promised, bound=room)
    wanted = cards_with_noun(needed) if why.resource == CARDS else f"{show(needed)} of {why.resource}"
    bound = "quota" if why.reason is Reason.QUEUE_QUOTA else "limit"
    place = f"the {bound} of {why.queue}" if why.queue else "the cluster"
    text = f"its PodGroup, {why.group}, needs {wanted} for its minResources; {place} has room for {show(room)}"
    return f"{text}, and groups that have started still need {show(promised)}" if promised else text


def _followers(_: Pod, why: records.FollowersShortfall) -> str:
    place = f"one {why.topology_key} that is open to it" if why.topology_key else "the cluster"
    return (
        f"its gang, {why.gang}, needs {plural(why.cards, 'whole card')} in {place}, with the pods that follow this one"
    )


def _nominated(_: Pod, why: records.Nominated) -> str:
    if why.absent_agent:
        return ("" if why.absent_agent == why.node else "its gang ") + agent_away(why.absent_agent)
    if not why.terminating:
        return f"has a place on {why.node}, and starts when the pods that its job waits for are gone"
    names = ", ".join(why.terminating[:MAX_NAMED]) + (", ..." if why.terminating[MAX_NAMED:] else "")
    return f"has a place on {why.node} when it is freed by {plural(len(why.terminating), 'terminating pod')}: {names}"


def _search_limit(pod: Pod, _: Unschedulable) -> str:
    if pod.claims:
        return "the search for devices for its claims reached its limit"
    return f"the search for an arrangement of its {len(pod.gpu_containers)} GPU containers reached its limit"


# fmt: off
MESSAGES = messages_of(Unschedulable, {
    Reason.TERMINATING: lambda _, why: "is being deleted",
    Reason.SEARCH_LIMIT: _search_limit,
})
MESSAGES |= messages_of(records.PodProblem, dict.fromkeys(
    (Reason.INVALID, Reason.NO_SLOT, Reason.VENDOR_SLICE, Reason.GROUP_INVALID, Reason.CLAIM_NOT_READY,
     Reason.VOLUME_NOT_READY, Reason.SCHEDULER_ERROR, Reason.QUEUE_FORBIDDEN, Reason.QUEUE_REQUIRED),
    lambda _, why: why.problem,
))
MESSAGES |= messages_of(records.Gated, {
    Reason.GATED: lambda _, why: f"held by {plural(len(why.gates), 'scheduling gate')}: {', '.join(why.gates)}",
})
MESSAGES |= messages_of(records.QueueProblem, {
    Reason.QUEUE_UNKNOWN: lambda _, why: f"its queue, {why.queue}, does not exist",
    Reason.QUEUE_INVALID: lambda _, why: f"its queue, {why.queue}, {why.problem}",
})
MESSAGES |= messages_of(records.OverLimit, dict.fromkeys(
    (Reason.QUEUE_LIMIT, Reason.QUEUE_MODEL_LIMIT, Reason.QUEUE_QUOTA, Reason.MODEL_GUARANTEED, Reason.NAMESPACE_QUOTA),
    _over_limit,
))
MESSAGES |= messages_of(records.GangIncomplete, {Reason.GANG_INCOMPLETE: _gang_incomplete})
MESSAGES |= messages_of(records.MinResourcesShortfall, dict.fromkeys(
    (Reason.MIN_RESOURCES, Reason.QUEUE_LIMIT, Reason.QUEUE_QUOTA), _min_resources
))
MESSAGES |= messages_of(records.FollowersShortfall, {Reason.GANG_DOES_NOT_FIT: _followers, Reason.TOPOLOGY: _followers})
MESSAGES |= messages_of(records.ReservedForJob, {Reason.ROOM_RESERVED: _reserved})
MESSAGES |= messages_of(records.Nominated, {Reason.WAITING_FOR_ROOM: _nominated, Reason.AGENT_NOT_READY: _nominated})
# fmt: on

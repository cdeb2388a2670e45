"""Says why a pod waits: the message for its reason, then the nodes that were ruled out and why it evicts nobody."""

from aliquot.cluster.messages.reasons import claims, gpus, jobs, nodes, servers
from aliquot.cluster.messages.reasons.phrases import MAX_NAMED, own_selector
from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import cards, cards_with_noun, first_names, plural, rounded
from aliquot.model import unschedulable as records
from aliquot.model.errors import PodError, Stage
from aliquot.model.pods import Pod
from aliquot.model.times import timestamp
from aliquot.model.unschedulable import FilterFailure, Reason, Unschedulable

IDLE_NOTE = "; idle, and holding what it needs: "

# Each completes "3 nodes ...", for the nodes that an earlier filter rejected.
_RULED_OUT = {
    Reason.GPU_COUNT: "with too few cards",
    Reason.NODE_SELECTOR: "outside its node selector",
    Reason.NODE_AFFINITY: "outside its node affinity",
    Reason.CLAIM_NODE: "out of reach of its allocated claims",
    Reason.VOLUME_DRIVER: "without the CSI driver of its volumes",
    Reason.NODE_FEATURE: "without a feature that it needs",
    Reason.NODE_NOT_READY: "not ready",
    Reason.NODE_CORDONED: "cordoned",
    Reason.TAINT: "tainted",
    Reason.GPU_MODEL: "with other models",
    Reason.GPU_UUID: "with other card UUIDs",
    Reason.GPU_ONLY_BY_CLAIM: "whose cards only a claim can have",
    Reason.GPU_ONLY_REMOTE: "whose cards are only for remote pods",
    Reason.GPU_PROFILE: "without such MIG instances",
    Reason.GPU_MODE: "with cards in another mode",
    Reason.GPU_UNHEALTHY: "with unhealthy cards",
    Reason.GPU_CORDONED: "with cordoned cards",
    Reason.GPU_PLUGIN: "whose device plugin cannot serve it",
    Reason.AGENT_NOT_READY: "whose agent is not ready",
    Reason.GPU_SIZE_UNKNOWN: "with cards of unknown size",
    Reason.GPU_MEMORY: "short of GPU memory",
    Reason.GPU_CORES: "short of GPU compute",
    Reason.GPU_SLOTS: "out of slots",
    Reason.GPU_EXCLUSIVE: "with too few idle cards",
    Reason.GPU_NUMA: "with the cards on different NUMA nodes",
    Reason.GPU_TOGETHER: "where its containers do not fit together",
    Reason.SEARCH_LIMIT: "where no arrangement was found",
    Reason.DEVICE_COUNT: "with too few such devices",
    Reason.DEVICE_POOL: "whose devices are left out, or in an incomplete or invalid pool",
    Reason.DEVICE_TAINT: "with tainted devices",
    Reason.DEVICE_BUSY: "whose devices are in use",
    Reason.DEVICE_TOGETHER: "where its requests cannot be met together",
    Reason.DEVICE_POD_LEVEL: "whose devices need more than its spec.resources leaves",
    Reason.CPU: "short of CPU",
    Reason.MEMORY: "short of memory",
    Reason.POD_COUNT: "at the limit of pods",
    Reason.RESOURCE: "short of another resource",
    Reason.VOLUME_NODE: "out of reach of its volumes",
    Reason.VOLUME_UNAVAILABLE: "with no volume for it",
    Reason.VOLUME_IN_USE: "where its disk is in use",
    Reason.VOLUME_LIMIT: "at the limit of volumes",
    Reason.NUMA_ALIGNMENT: "whose NUMA zones cannot hold it",
    Reason.HOST_PORT: "with its host port taken",
    Reason.POD_AFFINITY: "outside its pod affinity",
    Reason.SPREAD: "outside its topology spread",
    Reason.ANTI_AFFINITY: "barred by anti-affinity",
}


def describe(pod: Pod, why: Unschedulable) -> str:
    """Say why the pod waits. The text reads as a continuation of the pod's name."""
    text = _MESSAGES[type(why), why.reason](pod, why)
    if not isinstance(why, FilterFailure):
        return text
    if why.earlier:
        counts = (f"{plural(count, 'node')} {_ruled_out(pod, reason)}" for reason, count in why.earlier)
        text += f" (ruled out: {', '.join(counts)})"
    if share := why.share:
        held, due = rounded(share.allocated, bound=share.fair_share)
        text += f"; {share.queue} holds {cards(held)} of its fair share of {cards_with_noun(due, share.model)}, "
        text += _protected(share) if share.victims_protected else "and cannot reclaim beyond that"
    if why.stuck:
        text += f"; stuck terminating on {why.node}: {first_names(why.stuck, 1)}"
    if why.backs_off:
        text += "; it evicts nobody for now, since earlier evictions for its workload failed or were in vain"
    if why.held_until:
        text += f"; it evicts nobody until {timestamp(why.held_until)}, since its workload lost a pod that was idle"
    if why.idle:
        text += IDLE_NOTE + first_names(why.idle, MAX_NAMED)
    return text


def describe_or_report(pod: Pod, why: Unschedulable, errors: list[PodError]) -> str:
    """`describe`. If that raises an exception, add it to `errors` and say so."""
    try:
        return describe(pod, why)
    except Exception as error:
        errors.append(PodError.of(pod, Stage.EXPLAINING, error))
        return errors[-1].message


def _ruled_out(pod: Pod, reason: Reason) -> str:
    if reason is Reason.NODE_SELECTOR and pod.remote_containers:
        return f"serving remote GPUs or {_RULED_OUT[reason]}" if own_selector(pod) else "serving remote GPUs"
    return _RULED_OUT[reason]


def _protected(share: records.QueueShare) -> str:
    due = "their quota or share of a model, " if share.has_model_quotas else ""
    due = "their general quota, " if share.model else due
    return (
        f"but what other queues hold beyond theirs would not make room, or is shielded by its priority, {due}"
        "a minimum runtime or a disruption budget"
    )


def _gang_shortfall(pod: Pod, why: records.GangShortfall) -> str:
    needs = f"its gang, {why.gang}, needs {plural(why.wanted, 'pod')} placed together"
    if why.cause is None and why.is_for_sub_groups:
        return f"{needs}, with sub-groups that each stay within one {why.topology_key}; there is room for {why.placed}"
    if why.cause is None:
        return f"{needs} within one {why.topology_key}, and the best has room for {why.placed}"
    lead = f"then {pod.name}" if _has_pod_as_subject(pod, why.cause) else f"then, for {pod.name},"
    return f"{needs}, and there is room for {why.placed}; {lead} {describe(pod, why.cause)}"


def _has_pod_as_subject(pod: Pod, why: Unschedulable) -> bool:
    """Whether the message begins with "needs", "fits" or "does", so that the pod's name can stand right before it."""
    match why:
        case records.CardMismatch():
            return len(pod.gpu_containers) == 1
        case records.ServerShortfall():
            return why.reason is Reason.SERVER_BUSY and not why.is_free
        case records.Conflict():
            return why.reason is not Reason.CLAIM_NODE
        case records.ResourceShortfall() | records.TopologyConflict() | records.VolumeLimit() | records.NumaShortfall():
            return True
    return why.reason in (Reason.NO_NODES, Reason.SERVER_MISSING, Reason.ANTI_AFFINITY, Reason.VOLUME_UNAVAILABLE)


_MESSAGES = jobs.MESSAGES | nodes.MESSAGES | gpus.MESSAGES | claims.MESSAGES | servers.MESSAGES
# A gang's message holds that of the pod that did not fit, so it needs `describe`.
_MESSAGES |= messages_of(
    records.GangShortfall, {Reason.GANG_DOES_NOT_FIT: _gang_shortfall, Reason.TOPOLOGY: _gang_shortfall}
)

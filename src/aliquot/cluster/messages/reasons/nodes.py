"""The messages for Kubernetes' own filters: selectors, taints, resources, affinity, volumes and NUMA zones."""

from aliquot.cluster.messages.reasons.phrases import agent_away, node_count, own_selector, which_nodes
from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import bare, quantity
from aliquot.model import unschedulable as records
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.pods import Pod
from aliquot.model.selectors import DELETED, DRIFTED
from aliquot.model.unschedulable import FilterFailure, Reason


def _fits_but(why: FilterFailure, text: str) -> str:
    return f"fits on {node_count(why)}, but {text}"


def _node_selector(pod: Pod, why: FilterFailure) -> str:
    own = own_selector(pod)
    if not pod.remote_containers:
        return f"its node selector, {own}, matches 0 of {node_count(why)}"
    also = f" and that matches its node selector, {own}" if own else ""
    return f"must itself run on a node that is no Lupine server{also}; that rules out {which_nodes(why)}"


def _node_affinity(pod: Pod, why: FilterFailure) -> str:
    terms = (" and ".join(map(str, term.labels + term.fields)) for term in pod.shape.nodes.affinity or ())
    return f"its node affinity, {' or '.join(terms) or 'which is empty'}, matches 0 of {node_count(why)}"


def _amount_of(resource: str, amount: int) -> str:
    return f"{quantity(resource, amount)} {'CPU' if resource == CPU else f'of {resource}'}"


def _numa(_: Pod, why: records.NumaShortfall) -> str:
    wanted = " and ".join(_amount_of(*each) for each in why.wanted)
    zones = "what is free in the NUMA zones" if why.eviction_could_help else "the NUMA zones, even when they are idle"
    return _fits_but(why, f"the kubelet there would refuse it: {wanted} cannot be aligned to {zones}")


def _resource(_: Pod, why: records.ResourceShortfall) -> str:
    for_devices = f", {quantity(why.resource, why.for_devices)} of that for its devices" if why.for_devices else ""
    text = f"needs {_amount_of(why.resource, why.wanted)}{for_devices}; "
    text += f"the most free is {quantity(why.resource, why.available)}, on {why.node}"
    if why.largest is not None:
        text += f", and the largest of those nodes has {quantity(why.resource, why.largest)}"
    return text


def _spread(_: Pod, why: records.TopologyConflict) -> str:
    if why.max_skew:
        return _fits_but(why, f"there it would pass its maxSkew of {why.max_skew} over {why.key}")
    return _fits_but(why, f"its topology spread needs the node label {why.key}")


def _volume_unavailable(pod: Pod, why: records.Conflict) -> str:
    assert pod.constraints is not None
    claim = next(each for each in pod.constraints.unbound_claims if each.claim == why.name)
    if claim.selected_node:
        return _fits_but(why, f"the volume of its claim {bare(why.name)} is being made on {claim.selected_node}")
    wanted = f"{quantity(MEMORY, claim.size)} of the class {claim.storage_class}"
    return _fits_but(why, f"no volume is free or can be made there for its claim {bare(why.name)}: {wanted}")


# fmt: off
MESSAGES = messages_of(FilterFailure, {
    Reason.NO_NODES: lambda _, why: "needs a node; the cluster has 0",
    Reason.NODE_SELECTOR: _node_selector,
    Reason.NODE_AFFINITY: _node_affinity,
    Reason.VOLUME_NODE: lambda _, why: f"its volumes are out of reach of {node_count(why)}, such as {why.node}",
    Reason.NODE_NOT_READY: lambda _, why: f"every node it could use is not ready; {which_nodes(why)}",
    Reason.NODE_CORDONED: lambda _, why: f"every node it could use is cordoned; {which_nodes(why)}",
    Reason.AGENT_NOT_READY: lambda _, why: agent_away(why.node),
    Reason.ANTI_AFFINITY: lambda _, why: _fits_but(why, "the anti-affinity of running pods keeps it away"),
    Reason.VOLUME_UNAVAILABLE: lambda _, why:
        _fits_but(why, "its volume claims cannot each have a volume of their own there"),
})
MESSAGES |= messages_of(records.Conflict, {
    Reason.TAINT: lambda _, why:
        f"every node it could use is tainted, or is to be replaced by Karpenter; {which_nodes(why)}"
        if why.name.startswith((f"{DRIFTED}:", f"{DELETED}:"))
        else f"does not tolerate the taint {why.name}, or another, on {which_nodes(why)}",
    Reason.CLAIM_NODE: lambda _, why:
        f"its claim {why.name} already has devices, which are out of reach of {which_nodes(why)}",
    Reason.VOLUME_DRIVER: lambda _, why: f"needs the CSI driver {why.name}, which is missing on {which_nodes(why)}",
    Reason.NODE_FEATURE: lambda _, why: f"needs the feature {why.name}, which is not declared by {which_nodes(why)}",
    Reason.DEVICE_POD_LEVEL: lambda _, why:
        f"its devices on {why.node} would take more {why.name} than its spec.resources has beyond its containers' own",
    Reason.HOST_PORT: lambda _, why: _fits_but(why, f"the host port {why.name} is taken"),
    Reason.VOLUME_IN_USE: lambda _, why: _fits_but(why, f"another pod has {why.name}"),
    Reason.VOLUME_UNAVAILABLE: _volume_unavailable,
})
MESSAGES |= messages_of(records.TopologyConflict, {
    Reason.POD_AFFINITY: lambda _, why: _fits_but(why, f"its pod affinity finds no matching pod in the same {why.key}"),
    Reason.ANTI_AFFINITY: lambda _, why:
        _fits_but(why, f"its anti-affinity finds a matching pod in the same {why.key}"),
    Reason.SPREAD: _spread,
})
MESSAGES |= messages_of(records.VolumeLimit, {
    Reason.VOLUME_LIMIT: lambda _, why:
        _fits_but(why, f"{why.driver} can attach no more volumes; a node's limit is {why.limit}"),
})
MESSAGES |= messages_of(records.NumaShortfall, {Reason.NUMA_ALIGNMENT: _numa})
MESSAGES |= messages_of(records.ResourceShortfall, {
    **dict.fromkeys((Reason.CPU, Reason.MEMORY, Reason.RESOURCE), _resource),
    Reason.POD_COUNT: lambda _, why: f"needs room for 1 more pod, and there is none on {which_nodes(why)}",
})
# fmt: on

"""The messages for ResourceClaims that find no devices."""

from aliquot.cluster.messages.reasons.phrases import best_node, node_count
from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import bare, plural
from aliquot.manifests.dra.allocation_status import quantity_text
from aliquot.model import unschedulable as records
from aliquot.model.pods import Pod
from aliquot.model.unschedulable import FilterFailure, Reason


def _claim_needs(pod: Pod, why: records.DeviceShortfall) -> str:
    sub_requests = pod.shape.claims[why.claim].requests[why.request]
    request = sub_requests[why.sub_request]
    count = "all devices" if request.count is None else plural(request.count, "device")
    terms = [f"{quantity_text(amount)} of {name}" for name, amount in request.devices.capacity]
    if request.devices.selectors:
        terms.append("its selectors met")
    subject = f"its {request.resource}" if request.resource else f"its claim {bare(pod.claims[why.claim])}"
    text = f"{subject} needs {count} of the class {request.devices.device_class}"
    text += f" with {' and '.join(terms)}" if terms else ""
    text += "" if request.resource else f" for {request.name}"
    if len(sub_requests) > 1:
        text += f", the nearest of {len(sub_requests)} alternatives"
    if why.reason is Reason.DEVICE_COUNT and not why.matching:
        return f"{text}; 0 of {node_count(why)} have any"
    return f"{text}; {best_node(why, why.matching)}"


def _claims_together(pod: Pod, why: FilterFailure) -> str:
    names = ", ".join(map(bare, pod.resource_claims))
    text = f"each request of its {'claims' if len(pod.resource_claims) > 1 else 'claim'} {names} can be met alone"
    text += f" on {why.node}" if why.node else ""
    if why.reason is Reason.SEARCH_LIMIT:
        return f"{text}, but the search for devices that meet them all reached its limit"
    constraints = dict.fromkeys(
        f"{'distinct' if each.distinct else 'one'} {each.attribute}"
        for spec in pod.shape.claims
        for each in spec.constraints
    )
    text += ", but no set of free devices meets them all"
    text += f" with {' and '.join(constraints)}" if constraints else ""
    return f"{text} beside its own cards" if pod.gpu_containers else text


# fmt: off
MESSAGES = messages_of(records.SelectorFailure, {
    Reason.DEVICE_SELECTOR: lambda pod, why: f"its claim {bare(pod.claims[why.claim])} cannot be tried: {why.error}",
})
MESSAGES |= messages_of(FilterFailure, dict.fromkeys((Reason.DEVICE_TOGETHER, Reason.SEARCH_LIMIT), _claims_together))
MESSAGES |= messages_of(records.DeviceShortfall, {
    Reason.DEVICE_COUNT: _claim_needs,
    Reason.DEVICE_POOL: lambda pod, why: f"{_claim_needs(pod, why)}, but {why.problem}",
    Reason.DEVICE_TAINT: lambda pod, why:
        f"{_claim_needs(pod, why)}, and {why.found} without a taint such as {why.problem}",
    Reason.DEVICE_BUSY: lambda pod, why: f"{_claim_needs(pod, why)}, of which {why.found} free",
})
# fmt: on

"""Puts the outcome of a resize into words."""

from aliquot.cluster.messages.decisions import describe_grants
from aliquot.cluster.messages.units import plural
from aliquot.cluster.messages.unschedulable import describe
from aliquot.model.cards import Grant
from aliquot.model.pods import Pod
from aliquot.model.resize import NoRoomToGrow
from aliquot.model.unschedulable import OverLimit, Reason, Unschedulable


def describe_size(container: str, grants: tuple[Grant, ...]) -> str:
    return "; ".join(describe_grants({container: grants}))


def describe_growth_failure(pod: Pod, container: str, why: NoRoomToGrow | Unschedulable) -> str:
    if isinstance(why, Unschedulable):
        return f"{why.reason}: {describe(pod, why)}{' more' if isinstance(why, OverLimit) else ''}"
    card, asks = why.card, f"{why.reason}: container {container} asks for"
    if why.reason is Reason.GPU_EXCLUSIVE:
        return f"{asks} all the compute of {card.uuid}, which it shares with {plural(why.others.slots, 'container')}"
    if why.reason is Reason.GPU_MEMORY:
        unit, wanted, size = " MiB", why.wanted.memory_mib, card.memory_mib
        others, reserved = why.others.memory_mib, why.reserved.memory_mib
    else:
        unit, wanted, size, others, reserved = "%", why.wanted.cores, card.cores, why.others.cores, why.reserved.cores
    most = f"{asks} {wanted}{unit} of {card.uuid}, and can have at most {max(size - others, 0)}{unit}"
    kept = f", and {reserved}{unit} is reserved for pods that wait" if reserved > 0 else ""
    return f"{most}: the card has {size}{unit}, other containers hold {others - max(reserved, 0)}{unit}{kept}"

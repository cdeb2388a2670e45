"""The messages for containers that find no cards."""

from collections.abc import Sequence

from aliquot.cluster.messages.reasons.phrases import best_node, node_count
from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import plural
from aliquot.manifests.dialects import nvidia
from aliquot.model import unschedulable as records
from aliquot.model.cards import MILLION, WHOLE_CARD, WHOLE_PORTION
from aliquot.model.pods import Pod
from aliquot.model.selectors import CardFilter
from aliquot.model.unschedulable import Reason


def _choice(what: str, use: Sequence[str], avoid: Sequence[str]) -> str:
    text = f"{what} {' or '.join(use)}" if use else f"any {what}"
    return f"{text} but not {' or '.join(avoid)}" if avoid else text


def _container_needs(pod: Pod, why: records.CardMismatch) -> str:
    return f"{pod.gpu_containers[why.request]} needs" if len(pod.gpu_containers) > 1 else "needs"


def _count(pod: Pod, why: records.CardMismatch, noun: str = "card") -> str:
    return plural(pod.shape.gpu_requests[why.request].count, noun)


def _needs(pod: Pod, why: records.CardMismatch, what: str) -> str:
    return f"{_container_needs(pod, why)} {what}; {best_node(why, why.found)}"


def _card_count(pod: Pod, why: records.CardMismatch) -> str:
    needs, count = _container_needs(pod, why), pod.shape.gpu_requests[why.request].count
    resource = pod.shape.cards.resource or (nvidia.GPU if why.models and not why.found else "")
    of = f" of {resource}" if resource else ""
    if not why.found:
        return f"{needs} {plural(count, 'card')}{of}; 0 of {node_count(why)} have any"
    return f"{needs} {count} distinct cards{of} on one node; {best_node(why, why.found, 'largest')}"


def _card_model(pod: Pod, why: records.CardMismatch) -> str:
    wanted = _choice("model", pod.shape.cards.models.use, pod.shape.cards.models.avoid)
    models = ", ".join(sorted({model or "unknown" for model in why.models}))
    return f"{_needs(pod, why, f'{_count(pod, why)} of {wanted}')} among its {models}"


def _card_uuid(pod: Pod, why: records.CardMismatch) -> str:
    wanted = _choice("UUID", sorted(pod.shape.cards.use_uuids), sorted(pod.shape.cards.avoid_uuids))
    return _needs(pod, why, f"{_count(pod, why)} with {wanted}")


def _card_mode(pod: Pod, why: records.CardMismatch) -> str:
    if (modes := pod.shape.cards.modes) == CardFilter().modes:
        return _needs(pod, why, f"{_count(pod, why)} not divided by MIG, or as many instances made in advance")
    return _needs(pod, why, f"{_count(pod, why)} in {' or '.join(sorted(modes))} mode")


def _mig_profile(pod: Pod, why: records.CardShortfall) -> str:
    if profile := pod.shape.gpu_requests[why.request].share.profile:
        noun = "MIG instance" if why.reason is Reason.GPU_PROFILE else "free MIG instance"
        return _needs(pod, why, f"{_count(pod, why, noun)} of the profile {profile}")
    return _needs(pod, why, f"{_count(pod, why)}, or MIG instances as large as the part of a card that it asks for")


def _card_slots(pod: Pod, why: records.CardShortfall) -> str:
    if pod.shape.gpu_requests[why.request].share.profile:
        return _mig_profile(pod, why)
    text = _needs(pod, why, f"a free slot on {_count(pod, why)}")
    return f"{text}, and its next card has all {why.wanted} slots in use"


def _card_capacity(pod: Pod, why: records.CardShortfall) -> str:
    request = pod.shape.gpu_requests[why.request]
    if request.share.profile and why.reason is Reason.GPU_MEMORY:
        return _mig_profile(pod, why)
    if resource := pod.shape.cards.resource:
        return _needs(pod, why, f"{_count(pod, why, 'free card')} of {resource}")
    unit = " MiB" if why.reason is Reason.GPU_MEMORY else "%"
    wanted, is_whole = f"{why.wanted}{unit}", request.share == WHOLE_CARD
    if why.reason is Reason.GPU_CORES:
        wanted = f"{wanted} of compute" if why.wanted else "some unpromised compute"
    elif request.share.portion and not is_whole:
        wanted += f" ({request.share.portion * MILLION // WHOLE_PORTION / 10_000:g}%)"
    if request.count == 1:
        what = f"a whole card ({wanted})" if is_whole else f"{wanted} on one card"
        text = f"{_container_needs(pod, why)} {what}; the most free is {why.available}{unit}, on {why.node}"
    else:
        count = request.count
        what = f"{count} whole cards ({wanted} each)" if is_whole else f"{wanted} on each of {count} cards"
        text = f"{_needs(pod, why, what)}, and its next card has {why.available}{unit} free"
    if why.largest is not None and why.largest < why.wanted:
        text += f", and the largest card has {why.largest}{unit}"
    return text


def _containers_together(pod: Pod, why: records.ContainersShortfall) -> str:
    text = f"its {len(pod.gpu_containers)} GPU containers need {why.wanted} {why.unit} at the same time"
    has = f"{why.node} has {why.available} free on {plural(why.cards, 'card')}"
    if why.reason is Reason.SEARCH_LIMIT:
        return f"{text}; {has}, but the search for an arrangement reached its limit"
    if why.wanted <= why.available:
        return f"{text}; {has}, but no arrangement fits their memory, compute and slots together"
    return f"{text}; at best, {has}"


# fmt: off
MESSAGES = messages_of(records.PluginProblem, {
    Reason.GPU_PLUGIN: lambda _, why:
        f"the cards of {node_count(why)} cannot serve it: {why.node} {why.capability_note}",
})
MESSAGES |= messages_of(records.CardMismatch, {
    Reason.GPU_COUNT: _card_count,
    Reason.GPU_MODEL: _card_model,
    Reason.GPU_UUID: _card_uuid,
    Reason.GPU_MODE: _card_mode,
    Reason.GPU_ONLY_BY_CLAIM: lambda pod, why:
        f"{_container_needs(pod, why)} {_count(pod, why)}; "
        f"{why.node} {why.capability_note or 'has its other cards only through a DRA driver'}",
    Reason.GPU_ONLY_REMOTE: lambda pod, why:
        f"{_container_needs(pod, why)} {_count(pod, why)} on its own node; "
        f"{why.node} is a Lupine server, whose cards are only for remote pods",
    Reason.GPU_UNHEALTHY: lambda pod, why: _needs(pod, why, _count(pod, why, "healthy card")),
    Reason.GPU_CORDONED: lambda pod, why: _needs(pod, why, f"{_count(pod, why)} not cordoned"),
    Reason.GPU_NUMA: lambda pod, why: _needs(pod, why, f"{_count(pod, why)} with room on one NUMA node"),
})
MESSAGES |= messages_of(records.CardShortfall, {
    Reason.GPU_PROFILE: _mig_profile,
    Reason.GPU_MEMORY: _card_capacity,
    Reason.GPU_CORES: _card_capacity,
    Reason.GPU_SLOTS: _card_slots,
    Reason.GPU_SIZE_UNKNOWN: lambda pod, why:
        _needs(pod, why, f"part of {_count(pod, why)} whose memory size is known")
        + ", and a card of unknown size is given only whole",
    Reason.GPU_EXCLUSIVE: lambda pod, why:
        _needs(pod, why, f"{_count(pod, why)} to itself")
        + f", and its next card has {plural(why.wanted - why.available, 'container')} on it",
})
MESSAGES |= messages_of(records.ContainersShortfall, dict.fromkeys(
    (Reason.GPU_TOGETHER, Reason.SEARCH_LIMIT), _containers_together
))
# fmt: on

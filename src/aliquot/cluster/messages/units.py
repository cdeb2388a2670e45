"""Formats amounts and names for messages."""

from collections.abc import Sequence

from aliquot.manifests.jobs.queues import in_units
from aliquot.model.cards import MILLION
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.queues import QueueSummary, Resource


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_names(names: Sequence[str], most: int, total: int = 0) -> str:
    """List the first names, and count the others: "a, b and 3 more". Give `total` if `names` lacks some."""
    more = (total or len(names)) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def bare(key: str) -> str:
    """Strip the namespace from a namespace/name key."""
    return key.partition("/")[2]


def cards(millionths: int) -> str:
    return f"{millionths / MILLION:.6f}".rstrip("0").rstrip(".")


def rounded(*amounts: int, bound: int) -> list[int]:
    """Round amounts of cards, and then their bound, to hundredths. An eighth and what would become 0 stay as they are.

    Nothing is rounded if that would hide by how little the sum of the amounts exceeds the bound.
    """
    exact = [*amounts, bound]
    near = [each if each % (MILLION // 8) == 0 else round(each, -4) or each for each in exact]
    return exact if sum(amounts) > bound and sum(near[:-1]) <= near[-1] else near


def cards_with_noun(millionths: int, model: str = "") -> str:
    return " ".join(filter(None, (cards(millionths), model, "card" if millionths == MILLION else "cards")))


def duration(seconds: float) -> str:
    """Format a duration as a Queue would state it, such as 1h30m. From a minute on, seconds are left out."""
    hours, minutes = divmod(int(seconds) // 60, 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if minutes else "") or f"{int(seconds)}s"


def mig_suffix(profile: str) -> str:
    return f" (MIG {profile})" if profile else ""


def quantity(resource: str, amount: int) -> str:
    if resource == CPU:
        return f"{amount / 1000:.3f}".rstrip("0").rstrip(".")
    if amount and (resource in (MEMORY, "ephemeral-storage") or resource.startswith("hugepages-")):
        for shift, unit in ((30, "GiB"), (20, "MiB")):
            if amount % (1 << shift) == 0:
                return f"{amount >> shift} {unit}"
        return f"{amount / (1 << 20):.1f} MiB" if amount >> 20 else f"{amount} bytes"
    return str(amount)


def gpu_figures(summary: QueueSummary) -> dict[str, float | None]:
    """Return a queue's GPU figures, in cards. None is unlimited."""
    share = summary.queue.resources[Resource.GPU]
    amounts = {
        "quota": share.quota,
        "limit": share.limit,
        "fair_share": summary.fair_share[Resource.GPU],
        "allocated": summary.allocated[Resource.GPU],
        "requested": summary.requested[Resource.GPU],
    }
    return _in_cards(amounts)


def model_figures(summary: QueueSummary) -> dict[str, dict[str, float | None]]:
    """Return a queue's figures for each model, with the keys of `gpu_figures`."""
    return {each.model: _in_cards(dict(zip(each._fields[1:], each[1:], strict=True))) for each in summary.models}


def _in_cards(amounts: dict[str, int | None]) -> dict[str, float | None]:
    return {key: n and in_units(n, MILLION) for key, n in amounts.items()}

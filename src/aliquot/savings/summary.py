"""Puts an estimate into the sentences and tables that the terminal and the page both show."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from aliquot.cluster.messages.units import plural
from aliquot.savings.estimate import Estimate, Totals
from aliquot.savings.sizing import HOUR, Left, Sizing, duration

LARGEST = 10  # of the wastes, that are listed
_NAMED = 20  # of the workloads that are left alone for one cause
_WEEK = 6.5 * 24 * HOUR  # what is written as 7 days
_UNKNOWN = (Left.LITTLE_HISTORY, Left.SHARED_SERIES, Left.UNKNOWN_CARD)  # these may yet be too large
_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_SHORT_NAME = re.compile(r"\b[A-Z]{1,2}[0-9]{1,4}[A-Z]?\b")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def money(estimate: Estimate, amount: float | None) -> str:
    """Write an amount to three figures, which is all that an estimate is good for."""
    if amount is None or estimate.prices is None:
        return "-"
    figure, currency = f"{float(f'{amount:.3g}'):,.0f}", estimate.prices.currency
    return _SIGNS[currency] + figure if currency in _SIGNS else f"{figure} {currency}"


def headline(estimate: Estimate) -> str:
    now, _, after, _ = estimate.cards
    if not now:
        return "No running pod has a GPU, so there is nothing to save."
    short = _SHORT_NAME.search(estimate.models[0].name) if len(estimate.models) == 1 else None
    noun = short[0] if short else "card"
    cards = plural(now, f"{noun} card" if noun.endswith("S") else noun)
    if after == now:
        left = Counter(sizing.left for sizing, _ in estimate.containers())
        if 2 * sum(left[reason] for reason in _UNKNOWN) >= left.total():
            lack = "There is too little history" if max(_UNKNOWN, key=left.__getitem__) is Left.LITTLE_HISTORY else ""
            return f"{lack or 'Too little is known'} to tell whether {cards} could be fewer."
        return f"{cards} {'is' if now == 1 else 'are'} in use, and these pods need no fewer."
    if not (saving := estimate.monthly_saving):
        return f"{cards} could be {after}, which frees {now - after}."
    is_partial = any(model.price is None and model.cards.right_sized < model.cards.now for model in estimate.models)
    return (
        f"{cards} could be {after}, which saves {'at least ' if is_partial else ''}{money(estimate, saving)} a month."
    )


def basis(estimate: Estimate) -> Iterator[str]:
    """Say what the figures rest on."""
    start, end = estimate.period
    containers = list(estimate.containers())
    changed = sum(not sizing.left for sizing, _ in containers)
    if end > start:
        until = f"{datetime.fromtimestamp(end, UTC):%Y-%m-%d %H:%M} UTC"
        yield f"This rests on {duration(end - start)} of history, up to {until}."
        if changed and end - start < _WEEK:
            yield "That is less than a week, so it may miss a peak."
    if changed:
        yield (
            f"{changed} of {plural(len(containers), 'GPU container')} would be guaranteed a little over "
            f"{'its peak' if changed == 1 else 'their peaks'}, and could still borrow up to the old size."
        )
    if count := len(estimate.idle_pods):
        more = estimate.cards.right_sized - estimate.cards.without_idle
        freeing = (
            f"; without {'it' if count == 1 else 'them'}, {plural(more, 'more card')} would be free" if more else ""
        )
        yield f"{plural(count, 'pod')} {'was' if count == 1 else 'were'} idle throughout{freeing}."


def by_model(estimate: Estimate) -> Table:
    rows = [
        [each.name, *map(str, each.cards), money(estimate, each.monthly_saving), _history(each.history_seconds)]
        for each in estimate.models
    ]
    return _table(estimate, ("Model", "Cards now", "Repacked", "Right-sized", "Without idle"), rows)


def by_team(estimate: Estimate) -> Table:
    rows = [
        [team, str(t.pods), *(f"{n:.1f}" for n in (t.granted, t.peak, t.suggested, t.idle)), *_ending(estimate, t)]
        for team, t in estimate.teams()
    ]
    return _table(estimate, ("Team", "Pods", "Cards granted", "At peak", "Suggested", "Idle"), rows)


def largest_wastes(estimate: Estimate) -> Table:
    rows = []
    for sizing, totals in estimate.wastes()[:LARGEST]:
        member = max(sizing.members, key=lambda each: each.granted_mib)
        cards = f"{len(member.cards)} x " if len(member.cards) > 1 else ""
        sizes = (f"{cards}{mib}" for mib in (member.granted_mib, sizing.past.peak_mib, sizing.grant_for(member)))
        idle = "-" if sizing.past.idle_ratio is None else f"{sizing.past.idle_ratio:.0%}"
        rows.append([name_of(sizing), str(totals.pods), *sizes, idle, *_ending(estimate, totals)])
    return _table(estimate, ("Largest wastes", "Pods", "MiB granted", "Peak", "Suggested", "Idle"), rows)


def left_alone(estimate: Estimate) -> Table:
    """List those that keep their size, but for those that use it."""
    by_reason: dict[Left, list[list[str]]] = defaultdict(list)
    for sizing in estimate.sizings:
        if sizing.left and sizing.left is not Left.WELL_SIZED:
            by_reason[sizing.left].append([name_of(sizing), str(len(sizing.members)), sizing.why_left])
    rows = []
    for reason in Left:
        rows += by_reason[reason][:_NAMED]
        if more := by_reason[reason][_NAMED:]:
            rows.append([f"and {len(more)} more", str(sum(int(row[1]) for row in more)), "-o json names them all"])
    return Table(("Left alone", "Pods", "Why"), rows)


def idle_pods(estimate: Estimate) -> Table:
    found = []
    for sizing in estimate.sizings:
        if members := [each for each in sizing.members if each.pod.uid in estimate.idle_pods]:
            seconds = min(estimate.pasts.own[each.key].idle_seconds for each in members)
            found.append((estimate.totals(members).idle, name_of(sizing), len(members), seconds))
    found.sort(key=lambda each: -each[0])
    rows = [[name, str(pods), f"{cards:.1f}", duration(seconds)] for cards, name, pods, seconds in found[:LARGEST]]
    return Table(("Idle throughout", "Pods", "Cards granted", "History"), rows)


def name_of(sizing: Sizing) -> str:
    has_several = len(sizing.members[0].pod.gpu_containers) > 1
    return f"{sizing.owner} ({sizing.container})" if has_several else str(sizing.owner)


def _history(seconds: int) -> str:
    return duration(seconds) if seconds else "none"


def _ending(estimate: Estimate, totals: Totals) -> tuple[str, str]:
    return money(estimate, totals.monthly_saving), _history(totals.history_seconds)


def _table(estimate: Estimate, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Each row ends with its saving, which is shown only with prices, and its history."""
    if estimate.prices:
        return Table((*header, "Saves a month", "History"), rows)
    return Table((*header, "History"), [(*row[:-2], row[-1]) for row in rows])

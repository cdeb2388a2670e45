"""A plan for people: a bar for every card, then the pods that are placed and those that wait."""

import sys
from collections.abc import Iterator, Sequence
from itertools import cycle

from rich.console import Console
from rich.text import Text

from aliquot.cli.common import printable
from aliquot.cluster.plan import Plan, gpu_figures
from aliquot.cluster.units import plural
from aliquot.cluster.wording import describe_eviction, describe_grants
from aliquot.engine.ledger import Account
from aliquot.model.cards import Card, Load, Mode
from aliquot.model.nodes import Node
from aliquot.model.pods import Placement, Pod, State, natural

_BAR = 24
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue")
_UNICODE = (sys.stdout.encoding or "").lower().startswith("utf")
# Neighbours differ in texture as well as colour, so a bar reads in a pipe too.
_FILLS, _FREE = ("█▒▓░", "·") if _UNICODE else ("#=%+", ".")


def print_plan(plan: Plan) -> None:
    console = Console(soft_wrap=True, highlight=False)
    text = Text("\n").join(_lines(plan))
    if console.is_terminal:
        console.print(text)
    else:
        print(text.plain)


def _lines(plan: Plan) -> Iterator[Text]:
    new = {placement.pod.uid for placement in plan.placements}
    evicted = {eviction.pod.uid for eviction in plan.evictions}
    nodes = [(a.node, _holders(a, new, evicted)) for a in plan.ledger.accounts() if a.node and a.node.cards]
    if nodes:
        yield Text.assemble(("CARDS", "bold"), ("  memory and compute promised; + is placed by this plan", "dim"))
        for node, holders in nodes:
            yield from _node(node, holders, new)
        yield Text()
    if plan.queues:
        header = ("QUEUE", "QUOTA", "LIMIT", "FAIR SHARE", "ALLOCATED", "REQUESTED")
        yield from _table(header, [(q.queue.name, *map(_amount, gpu_figures(q).values())) for q in plan.queues])
    if plan.evictions:
        yield from _table(
            ("EVICTED", "REASON", "WHY"), [(e.pod.key, e.action, describe_eviction(e)) for e in plan.evictions]
        )
    if plan.placements:
        yield from _table(("PLACED", "NODE", "CARDS"), [(p.pod.key, p.node, _given(plan, p)) for p in plan.placements])
    if plan.pending:
        yield from _table(("WAITING", "REASON", "WHY"), [(w.pod.key, w.reason, w.message) for w in plan.pending])
    cards = [on_card for _, holders in nodes for on_card in holders]
    summary = f"{plural(len(plan.placements), 'pod')} placed, {len(plan.pending)} waiting"
    summary += f", {len(plan.evictions)} evicted" if plan.evictions else ""
    yield Text(f"{summary}; {sum(map(bool, cards))} of {plural(len(cards), 'card')} in use", "bold")


def _holders(account: Account, new: set[str], evicted: set[str]) -> list[list[tuple[Pod, Load]]]:
    """By card, once the plan is carried out."""
    holders: list[list[tuple[Pod, Load]]] = [[] for _ in account.cards]
    for pod in sorted(account.pods.values(), key=lambda pod: (pod.uid in new, natural(pod.key))):
        if pod.uid not in evicted and pod.state is not State.RESERVED:
            for position, load in account.loads[pod.uid].items():
                holders[position].append((pod, load))
    return holders


def _node(node: Node, holders: list[list[tuple[Pod, Load]]], new: set[str]) -> Iterator[Text]:
    models = ", ".join(dict.fromkeys(card.model or "unknown model" for card in node.cards))
    states = ["not ready"] * (not node.ready) + ["cordoned"] * node.cordoned + [str(taint) for taint in node.taints]
    yield Text.assemble((printable(node.name), "bold"), "  ", (printable("  ".join([models, *states])), "dim"))
    for card, on_card in zip(node.cards, holders, strict=True):
        yield _card(card, on_card, new)


def _amount(cards: float | None) -> str:
    return "none" if cards is None else f"{cards:g}"


def _card(card: Card, holders: list[tuple[Pod, Load]], new: set[str]) -> Text:
    bar, legend = Text(), Text()
    used = Load()
    for (pod, load), fill, colour in zip(holders, cycle(_FILLS), cycle(_COLOURS), strict=False):
        used = used.plus(load)
        end = round(_BAR * used.memory_mib / card.memory_mib) if card.memory_mib else _BAR
        bar.append(fill * (min(max(end, len(bar) + 1), _BAR) - len(bar)), colour)
        legend.append(f"  {fill} ", colour)
        legend.append(("+" if pod.uid in new else "") + printable(pod.key) + " (moved)" * pod.placeholder)
    bar.append(_FREE * (_BAR - len(bar)), "dim")
    overfilled = not used.fits(card)
    flags = {
        "unhealthy": not card.healthy,
        "cordoned": card.cordoned,
        "MIG": card.mode is Mode.MIG,
        "overfilled": overfilled,
    }
    amounts = f" {used.memory_mib:>6}/{card.memory_mib or '?':<6} MiB {used.cores:>3}%"
    warnings = "".join(f"  {flag}" for flag, raised in flags.items() if raised)
    return Text.assemble(f"{card.index:>3} ", bar, amounts, (warnings, "red"), legend)


def _given(plan: Plan, placement: Placement) -> str:
    after = plan.after.get(placement.pod.uid)
    return ("; ".join(describe_grants(placement.grants)) or "none") + (f" after {', '.join(after)}" if after else "")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    """The last column is not padded or cut, so a long reason stays whole."""
    cells = [list(map(printable, row)) for row in [header, *rows]]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header) - 1)]
    for number, (*padded, last) in enumerate(cells):
        yield Text("  ".join([*map(str.ljust, padded, widths), last]), "" if number else "bold")
    yield Text()

"""A plan for people: a bar for every card, then the pods that are placed and those that wait."""

import sys
from collections.abc import Iterator, Sequence
from itertools import cycle

from rich.console import Console
from rich.text import Text

from aliquot.cli.common import printable
from aliquot.cluster.plan import Plan
from aliquot.cluster.wording import describe_grants, plural
from aliquot.engine.ledger import Account
from aliquot.model.cards import Card, Load, Mode
from aliquot.model.nodes import Node
from aliquot.model.pods import Placement, Pod, natural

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
    accounts = [(account.node, account) for account in plan.ledger.accounts() if account.node and account.node.cards]
    if accounts:
        yield Text.assemble(("CARDS", "bold"), ("  memory and compute promised; + is placed by this plan", "dim"))
        for node, account in accounts:
            yield from _node(node, account, new)
        yield Text()
    if plan.placements:
        yield from _table(("PLACED", "NODE", "CARDS"), [(p.pod.key, p.node, _given(p)) for p in plan.placements])
    if plan.pending:
        yield from _table(("WAITING", "REASON", "WHY"), [(w.pod.key, w.reason, w.message) for w in plan.pending])
    cards = [used for _, account in accounts for used in account.used]
    in_use = sum(used.slots > 0 for used in cards)
    summary = f"{plural(len(plan.placements), 'pod')} placed, {len(plan.pending)} waiting"
    yield Text(f"{summary}; {in_use} of {plural(len(cards), 'card')} in use", "bold")


def _node(node: Node, account: Account, new: set[str]) -> Iterator[Text]:
    models = ", ".join(dict.fromkeys(card.model or "unknown model" for card in node.cards))
    states = ["not ready"] * (not node.ready) + ["cordoned"] * node.cordoned + [str(taint) for taint in node.taints]
    yield Text.assemble((printable(node.name), "bold"), "  ", (printable("  ".join([models, *states])), "dim"))
    holders: list[list[tuple[Pod, Load]]] = [[] for _ in node.cards]
    for pod in sorted(account.pods.values(), key=lambda pod: (pod.uid in new, natural(pod.key))):
        for position, load in account.loads[pod.uid].items():
            holders[position].append((pod, load))
    for card, used, on_card in zip(node.cards, account.used, holders, strict=True):
        yield _card(card, used, on_card, new)


def _card(card: Card, used: Load, holders: list[tuple[Pod, Load]], new: set[str]) -> Text:
    bar, legend = Text(), Text()
    memory = 0
    for (pod, load), fill, colour in zip(holders, cycle(_FILLS), cycle(_COLOURS), strict=False):
        memory += load.memory_mib
        end = round(_BAR * memory / card.memory_mib) if card.memory_mib else _BAR
        bar.append(fill * (min(max(end, len(bar) + 1), _BAR) - len(bar)), colour)
        legend.append(f"  {fill} ", colour)
        legend.append(("+" if pod.uid in new else "") + printable(pod.key))
    bar.append(_FREE * (_BAR - len(bar)), "dim")
    overfilled = used.memory_mib > card.memory_mib or used.cores > card.cores or used.slots > card.slots
    flags = {
        "unhealthy": not card.healthy,
        "cordoned": card.cordoned,
        "MIG": card.mode is Mode.MIG,
        "overfilled": overfilled,
    }
    amounts = f" {used.memory_mib:>6}/{card.memory_mib or '?':<6} MiB {used.cores:>3}%"
    warnings = "".join(f"  {flag}" for flag, raised in flags.items() if raised)
    return Text.assemble(f"{card.index:>3} ", bar, amounts, (warnings, "red"), legend)


def _given(placement: Placement) -> str:
    return "; ".join(describe_grants(placement.grants)) or "none"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    """The last column is not padded or cut, so a long reason stays whole."""
    cells = [list(map(printable, row)) for row in [header, *rows]]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header) - 1)]
    for number, (*padded, last) in enumerate(cells):
        yield Text("  ".join([*map(str.ljust, padded, widths), last]), "" if number else "bold")
    yield Text()

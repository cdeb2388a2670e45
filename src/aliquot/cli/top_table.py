"""Prints `top` as tables."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from aliquot.cli.tables import QUEUE_COLUMNS, UNICODE, amount, model_table, print_lines, table
from aliquot.cluster.messages.units import plural
from aliquot.cluster.usage.not_started import NotStarted
from aliquot.cluster.usage.views import CardView, NodeView, QueueView, Slice

_BAR = 20
_USED, _GRANTED, _FREE = "█░·" if UNICODE else "#=."


def print_top(nodes: list[NodeView], queues: list[QueueView], unstarted: list[NotStarted]) -> None:
    print_lines(_lines(nodes, queues, unstarted))


def _lines(nodes: list[NodeView], queues: list[QueueView], unstarted: list[NotStarted]) -> Iterator[Text]:
    cards = [(node, card) for node in nodes for card in node.cards]
    slices = sorted(((each, node, card) for node, card in cards for each in card.slices), key=lambda row: row[0].pod)
    is_elastic = any(each.ceiling_mib for each, _, _ in slices)  # else the columns about borrowing are left out
    if cards:
        yield from _cards_table(cards, is_elastic=is_elastic)
    if slices:
        yield from _slices_table(slices, is_elastic=is_elastic)
    if unstarted:
        header = ("NOT STARTED", "NODE", "REASON", "WHY")
        yield from table(header, [(each.pod, each.node, each.reason, each.message) for each in unstarted])
    if queues:
        yield from table((*QUEUE_COLUMNS, "USED"), list(_queues(queues)))
        yield from model_table((queue.name, queue.models) for queue in queues)
    idle, oversized = (sum(getattr(each, mark) for each, _, _ in slices) for mark in ("idle", "oversized"))
    in_use = sum(bool(card.slices or card.granted_mib) for _, card in cards)
    summary = f"{in_use} of {plural(len(cards), 'card')} in use; {plural(len(slices), 'grant')}"
    borrowing = f", {sum(bool(each.borrowed_mib) for each, _, _ in slices)} borrowing" if is_elastic else ""
    yield Text(f"{summary}, {idle} idle, {oversized} oversized{borrowing}", "bold")


def _cards_table(cards: list[tuple[NodeView, CardView]], *, is_elastic: bool) -> Iterable[Text]:
    rows = []
    for node, card in cards:
        about = node.name, str(card.index), _model(card), _bar(card), str(card.memory_mib or "?")
        borrowing = [card.borrowed_mib] if is_elastic else []
        rows.append((*about, *_figures(card, borrowing, _card_notes(card) + node.flags)))
    header = "NODE", "CARD", "MODEL", f"{_USED} USED {_GRANTED} GRANTED", "SIZE"
    return table((*header, *_headings(["BORROWED"] if is_elastic else [])), rows)


def _slices_table(slices: list[tuple[Slice, NodeView, CardView]], *, is_elastic: bool) -> Iterable[Text]:
    rows = []
    for each, node, card in slices:
        about = each.pod, each.container or "-", each.queue or "-", node.name, str(card.index)
        borrowing = [each.ceiling_mib, each.borrowed_mib] if is_elastic else []
        rows.append((*about, *_figures(each, borrowing, _notes(each))))
    header = "POD", "CONTAINER", "QUEUE", "NODE", "CARD"
    return table((*header, *_headings(["CEILING", "BORROWED"] if is_elastic else [])), rows)


def _headings(of_borrowing: list[str]) -> tuple[str, ...]:
    return "USED MiB", "GRANTED", *of_borrowing, "USED %", "GRANTED", "NOTES"


def _figures(of: CardView | Slice, of_borrowing: list[int | None], notes: list[str]) -> tuple[str, ...]:
    amounts = of.used_mib, of.granted_mib, *of_borrowing, of.used_cores, of.granted_cores or None
    return *("-" if each is None else f"{each:.0f}" for each in amounts), ", ".join(dict.fromkeys(notes))


def _model(card: CardView) -> str:
    return f"{card.model} {card.profile or ''}".strip()


def _card_notes(card: CardView) -> list[str]:
    return [f"{flag} ({card.cause})" if flag in ("unhealthy", "faulty") and card.cause else flag for flag in card.flags]


def _notes(each: Slice) -> list[str]:
    notes = {"idle": each.idle, "oversized": each.oversized, "refused": each.refused, each.by: each.by != "grant"}
    notes[f"shared with {each.shares_with}"] = each.shares_with is not None
    return [note for note, applies in notes.items() if applies]


def _bar(card: CardView) -> str:
    def cells(mib: int) -> int:
        if not card.memory_mib:
            return _BAR if card.slices else 0
        return min(-(-_BAR * mib // card.memory_mib), _BAR)

    used = cells(card.used_mib) if card.used_mib else 0
    return (_USED * used).ljust(cells(card.granted_mib), _GRANTED).ljust(_BAR, _FREE)


def _queues(queues: list[QueueView]) -> Iterator[tuple[str, ...]]:
    depths: dict[str | None, int] = {}
    for queue in queues:
        depths[queue.name] = depth = 0 if queue.problem else depths.get(queue.parent, -1) + 1
        *bounds, used = queue.gpu.values()
        yield "  " * depth + queue.name, *map(amount, bounds), queue.problem or ("-" if used is None else amount(used))

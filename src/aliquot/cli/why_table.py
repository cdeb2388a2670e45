"""Prints the answer of `why` as text and tables."""

from collections.abc import Iterator

from rich.text import Text

from aliquot.cli.common import printable
from aliquot.cli.tables import amount, print_lines, table
from aliquot.cluster.messages.units import first_names, plural
from aliquot.cluster.why.output import Answer, Holder, NodeGroup, QueuePosition
from aliquot.manifests.dialects.native import SCHEDULER_NAME

_MAX_NAMES = 6


def print_answer(answer: Answer) -> None:
    print_lines(_lines(answer))


def _lines(answer: Answer) -> Iterator[Text]:
    summary = f"waits: {answer.reason}: {answer.message}" if answer.reason else answer.message
    yield Text(printable(f"{answer.pod} {summary}"), "bold")
    if answer.condition and (answer.scheduler != SCHEDULER_NAME or answer.state == "fits"):
        yield Text(printable(f"Its scheduler, {answer.scheduler}, last said: {answer.condition}"))
    if answer.node_requested:
        yield Text("The autoscaler has been asked for a node for it. Its events name the placeholder pod.")
    if answer.queue and (answer.queue.name or answer.queue.position):
        yield Text(printable(_queue_position(answer.queue)))
    yield Text()
    if answer.nodes:
        yield from table(("REASON", "NODE", "WHY"), [row for group in answer.nodes for row in _rows(group)])
    if answer.holders:
        notes = {True: "", False: ", non-preemptible"}
        rows = [
            (h.pod, h.node or "", h.queue or "-", f"{h.priority}{notes[h.preemptible]}", _state(h), h.holds)
            for h in answer.holders
        ]
        if more := answer.holders_total - len(rows):
            rows.append((f"and {more} more", "", "", "", "", ""))
        yield from table(("HELD BY", "NODE", "QUEUE", "PRIORITY", "STATE", "HOLDS"), rows)
    if answer.changes:
        yield Text.assemble(("WHAT WOULD LET IT RUN", "bold"), ("  any one, smallest first; each was planned", "dim"))
    elif answer.state == "waiting" and not answer.node:
        yield Text("None of the changes that were tried would let it run.")
    for number, change in enumerate(answer.changes, 1):
        evicts = f", evicting {first_names(change.evicts, _MAX_NAMES)}" if change.evicts else ""
        sentence = change.message[0].upper() + change.message[1:]
        yield Text(printable(f"{number}. {sentence}: runs on {change.node}{evicts}"))


def _state(holder: Holder) -> str:
    return f"idle since {holder.idle_since}" if holder.idle_since and holder.state == "running" else holder.state


def _queue_position(queue: QueuePosition) -> str:
    where = f"in the queue {queue.name}" if queue.name else "outside any queue"
    text = f"It is {where}, with priority {queue.priority}"
    if queue.position:
        text += f": number {queue.position} of {plural(queue.waiting, 'waiting job')}"
    if queue.ahead:
        text += f", behind {first_names(queue.ahead, _MAX_NAMES, (queue.position or 1) - 1)}"
    if queue.gpu:
        text += f". The queue's cards: {_standing(queue.gpu)}"
    for model, figures in queue.models.items():
        text += f". Its {model} cards: {_standing(figures)}"
    return f"{text}."


def _standing(figures: dict[str, float | None]) -> str:
    held, quota, share, limit = (amount(figures[key]) for key in ("allocated", "quota", "fair_share", "limit"))
    return f"{held} held, quota {quota}, fair share {share}, limit {limit}"


def _rows(group: NodeGroup) -> Iterator[tuple[str, str, str]]:
    shown = {each.node for each in group.closest}
    rows = [(each.node, each.message) for each in group.closest]
    rest = [name for name in group.nodes if name not in shown]
    if group.reason is None:
        rows = [(plural(len(rest), "node"), f"there is room for this pod alone on {first_names(rest, _MAX_NAMES)}")]
    elif rest:
        rows.append((f"and {len(rest)} more", first_names(rest, _MAX_NAMES)))
    for at, row in enumerate(rows):
        yield "" if at else group.reason or "none", *row

"""Selects the faults that Aliquot's agent reported for the run's cards, in events of the pod or its node."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from aliquot.diagnose.case.events import LATE_SECONDS, Occurrences, occurrences, why_excluded
from aliquot.diagnose.evidence.findings import Notes, quote
from aliquot.diagnose.evidence.folder import Evidence
from aliquot.diagnose.evidence.incident import Incident
from aliquot.diagnose.evidence.window import when

_FAULT, _RECOVERED = "GpuFault", "GpuRecovered"
_XID = re.compile(r"Xid (\d{1,4})\b")
_SILENT = "it does not answer"


class Fault(NamedTuple):
    uuid: str
    cause: int | str  # an Xid, or the agent's words
    time: float
    evidence: str


def causes_in(text: str) -> list[int | str]:
    """Read the agent's account of why a card is out of service. It is empty if that is no fault."""
    causes: list[int | str] = [*map(int, _XID.findall(text)), *([_SILENT] if _SILENT in text else [])]
    need = re.search(r"the card needs [\w ]{1,60}", text)
    return causes or ([need[0]] if need else [])


def select_faults(evidence: Evidence, incident: Incident, cards: Collection[str], notes: Notes) -> list[Fault]:
    """Each event lists all causes since the card was last in service, so only a cause that is new is dated by it."""
    faults, window = [], incident.window
    known: dict[str, set[int | str]] = defaultdict(set)
    for time, event in sorted(_events(evidence, incident), key=lambda pair: pair[0]):
        uuid, text = event.message.partition(" ")[0], f"Event {event.reason} {when(time)}: {quote(event.message)}"
        if event.reason == _RECOVERED:
            known.pop(uuid, None)
            continue
        new = [cause for cause in causes_in(event.message.partition(": ")[2]) if cause not in known[uuid]]
        is_the_pods = event.subject.kind != "Node" and incident.gpu_containers <= {incident.container}
        if not (uuid in cards if cards else is_the_pods):
            notes.exclude(f"{text}: that card is not known to be this container's.")
            continue
        known[uuid].update(new)
        # A program can die of a fault before the agent has written the event.
        if window and window.contains(time, LATE_SECONDS * incident.failed_by_itself):
            faults += [Fault(uuid, cause, time, text) for cause in new]
        elif new:
            notes.exclude(f"{text}: it is outside the run's window.")
    return faults


def _events(evidence: Evidence, incident: Incident) -> Iterator[tuple[float, Occurrences]]:
    for event in occurrences(evidence):
        if event.reason in (_FAULT, _RECOVERED) and event.times and not why_excluded(event, incident):
            yield event.times[0], event

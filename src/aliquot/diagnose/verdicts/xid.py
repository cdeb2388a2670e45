"""Judges whether there was a GPU fault: an Xid or a fault that the agent reported, on the run's card in its window."""

from collections.abc import Iterator
from itertools import pairwise

from aliquot.diagnose.case.agent_counts import runs_to_now
from aliquot.diagnose.case.agent_faults import causes_in
from aliquot.diagnose.case.case import Case
from aliquot.diagnose.case.gpu_mapping import has_one_card
from aliquot.diagnose.case.telemetry import CardHistory
from aliquot.diagnose.case.vendor import other_vendor
from aliquot.diagnose.evidence.findings import Finding, quote
from aliquot.diagnose.evidence.series import Figure, Sample, Series
from aliquot.diagnose.evidence.window import DECISIVE_SECONDS, Window, unix, when
from aliquot.diagnose.logs.kernel import pci_address
from aliquot.diagnose.logs.signatures import Kind
from aliquot.manifests.dialects import native

_CLEAN_UP = 45  # it follows a kill or another error, and causes nothing
_MEANINGS = {
    **dict.fromkeys((13, 31, 43), "usually the application's own fault"),
    **dict.fromkeys((48, 94, 95), "an ECC error"),
    **dict.fromkeys((63, 64), "row remapping"),
    **dict.fromkeys((119, 120), "a GSP failure"),
    74: "an NVLink error",
    79: "the card fell off the bus",
}


def judge_fault(case: Case) -> Finding:
    finding, window = Finding(), case.incident.window
    if not case.may_use_gpu:
        return finding

    ours = {gpu.card for gpu in case.gpu_mapping.gpus}
    addresses, is_doubtful = _addresses(case, ours), False
    for xid in case.kernel.xids:
        uuid = addresses.get(xid.address) or _only_card(case, ours, addresses)
        if uuid in ours and xid.time is not None and window:
            _add(case, finding, xid.code, uuid, xid.time, quote(xid.text))
            continue
        is_another = bool(ours) and (uuid not in ours if uuid else ours <= set(addresses.values()))
        is_doubtful = is_doubtful or not is_another
        why = "it is on another GPU" if is_another else "its card or its time cannot be tied to this run"
        case.notes.exclude(f"Kernel log: {quote(xid.text)}: {why}.")
    for card in case.telemetry.cards:
        for series in card.of(Figure.LAST_XID, Figure.XID_COUNT):
            changes = list(_changes(series, card, window)) if window else []
            for change in changes:
                _add(case, finding, _code(series, change), card.gpu.card, change.time, f"{series.name} changed.")
            if not changes and (old := next((s for s in reversed(series.samples) if s.value), None)):
                text = f"Xid {_code(series, old)} in {series.name} of {card.gpu.card}"
                case.notes.exclude(f"{text}: the series does not change in the window, so the Xid is old, or later.")
    if vendor := other_vendor(case):
        finding.remarks.append(f"Xids are NVIDIA's. The faults of the devices of {vendor} are not read.")
    for fault in case.faults:
        _add(case, finding, fault.cause, fault.uuid, fault.time, f"{fault.evidence}.")
    is_doubtful = is_doubtful or bool(finding.remarks)
    for uuid in sorted(ours):
        _judge_present_state(case, finding, uuid)
    if case.kernel.covering and not (finding.supports or is_doubtful):
        finding.refutes.append(f"{case.kernel.covering} spans the window, and has no Xid for this container's GPU.")
    if hit := case.log.last(Kind.OTHER, Kind.UNCLEAR):
        finding.remarks.append(f"{quote(hit.text)}: {hit.signature.meaning}.")
    return finding


def _add(case: Case, finding: Finding, cause: int | str, uuid: str, time: float | None, source: str) -> None:
    """Add a fault of the run: an Xid, or the agent's words for another. `time` is None if that is not known."""
    name = _name(cause)
    case.notes.add_moment(time, f"{name} on {uuid}")
    if cause == _CLEAN_UP:
        finding.remarks.append(f"Xid 45 {when(time)} is clean-up after a kill or another error.")
    else:
        clause = f"its card had a GPU fault, {name}" if isinstance(cause, int) else f"its card had a GPU fault: {cause}"
        finding.support(f"{name} on {uuid} {when(time) if time else 'during the run'}: {source}", clause, time)


def _name(cause: int | str) -> str:
    if isinstance(cause, str):
        return f"A fault ({cause})"
    return f"Xid {cause}" + (f" ({_MEANINGS[cause]})" if cause in _MEANINGS else "")


def _judge_present_state(case: Case, finding: Finding, uuid: str) -> None:
    """Judge the card's health and the agent's count of Xids. Neither has a time, so only a live run can be theirs."""
    incident, window = case.incident, case.incident.window
    start = unix(incident.state.started_at)
    is_live = runs_to_now(case.evidence, incident) and bool(window and start and start >= window.start)
    known = {fault.cause for fault in case.faults if fault.uuid == uuid}

    def add(cause: int | str, source: str, why: str) -> None:
        if cause in known:
            return
        known.add(cause)
        if is_live and why:
            _add(case, finding, cause, uuid, None, f"{source}, and {why}.")
        elif cause != _CLEAN_UP:
            finding.remarks.append(f"{_name(cause)} on {uuid}: {source}, but nothing dates it to this run.")

    is_granted = bool(incident.pod and native.GRANTS in incident.pod.metadata.annotations)
    for card in (card for card in incident.node_cards if card.uuid == uuid and not card.healthy):
        for cause in causes_in(card.cause):
            why = "the agent starts no container on such a card" if is_granted else ""
            add(cause, f"the node lists the card as out of service ({quote(card.cause)})", why)
    started = case.agent.started
    for series in case.agent.read(Figure.XID_COUNT, uuid):
        if (count := series.samples[0]).value:
            why = "the run began before that" if start and started and started > start + 1 else ""
            add(_code(series, count), f"the agent has counted {count.value:.0f} since it started {when(started)}", why)


def _addresses(case: Case, ours: set[str]) -> dict[str, str]:
    """Map PCI addresses to UUIDs. Every node has the same addresses, so only this node's series count."""
    return case.kernel.cards | {
        pci_address(series.label("pci_bus_id")): series.uuid
        for series in sorted(case.evidence.series, key=lambda series: series.uuid in ours)
        if series.label("pci_bus_id") and (series.uuid in ours or case.incident.is_node(series.node))
    }


def _only_card(case: Case, ours: set[str], addresses: dict[str, str]) -> str:
    is_unplaced = len(ours) == 1 and not ours & set(addresses.values())
    return next(iter(ours)) if is_unplaced and has_one_card(case.incident) else ""


def _code(series: Series, sample: Sample) -> int:
    label = series.label("xid")
    is_in_label = series.figure is Figure.XID_COUNT and label.isdecimal() and len(label) < 5
    return int(label if is_in_label else sample.value)


def _changes(series: Series, card: CardHistory, window: Window) -> Iterator[Sample]:
    """Yield the samples that date an Xid. The gauge keeps the last one, so only a change or a new series does."""
    for before, after in pairwise(series.samples):
        has_changed = after.value > before.value if series.figure is Figure.XID_COUNT else after.value != before.value
        if has_changed and after.value and window.contains(before.time) and window.contains(after.time):
            yield after
    if not series.samples or not (first := series.samples[0]).value or not window.contains(first.time):
        return
    earlier = [(other, s) for other in card.series for s in other.samples if first.time - s.time >= 1]
    # A series also begins where the query does, and when the exporter gives a card the labels of a new pod.
    was_watched = any(0 < first.time - s.time <= DECISIVE_SECONDS for _, s in earlier)
    xids = [(other, s) for other, s in earlier if other.figure is series.figure]
    was_known = any(s.value and _code(other, s) == _code(series, first) for other, s in xids)
    if was_watched and not was_known and first.time > window.start + DECISIVE_SECONDS:
        yield first

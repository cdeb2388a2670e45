"""Judges a case, and gathers all that is said of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aliquot.diagnose import device_memory, host_memory
from aliquot.diagnose.case import Case, open_case
from aliquot.diagnose.collection_plan import Reach, Step, make_plan
from aliquot.diagnose.evidence import Evidence, Question
from aliquot.diagnose.faults import judge_fault
from aliquot.diagnose.findings import MIB, Finding, Hypothesis, Moment, Verdict, quote, size
from aliquot.diagnose.holders import Holders, judge_holders
from aliquot.diagnose.incident import SIGKILL, STATUS_UNKNOWN
from aliquot.diagnose.pressure import exhausted
from aliquot.diagnose.signatures import Kind
from aliquot.diagnose.slices import framework_cap, judge_slice
from aliquot.diagnose.stops import find_stops, judge_kill
from aliquot.model.times import timestamp

NO_READS = "Only the supplied evidence was used: no reads ran."
_READ_ONLY = "Nothing was changed. Any change to monitoring, workloads or nodes needs the owner's authorization."


@dataclass
class Report:
    case: Case
    summary: str
    findings: dict[Hypothesis, Finding]
    holders: Holders
    timeline: list[Moment]
    plan: list[Step]
    reads: Sequence[str]
    notes: list[str]

    def as_json(self) -> dict[str, object]:
        case, incident, window = self.case, self.case.incident, self.case.incident.window
        hypotheses: dict[str, dict[str, object]] = {
            name.value: {
                "verdict": finding.verdict.value,
                "evidence": finding.supports + finding.refutes + finding.remarks,
                "for": finding.supports,
                "against": finding.refutes,
            }
            for name, finding in self.findings.items()
        }
        hypotheses[Hypothesis.CARD.value]["held_by"] = {
            "self": self.holders.own.value,
            "neighbour": self.holders.neighbour.value,
            "neighbours": [
                {
                    **each.workload._asdict(),
                    "used_mib": round(each.used / MIB),
                    "share_mib": round(each.share / MIB) or None,
                }
                for each in self.holders.neighbours
            ],
        }
        return {
            "summary": self.summary,
            "target": {
                "cluster": case.question.cluster,
                "namespace": incident.namespace,
                "pod": incident.name,
                "container": incident.container or None,
                "node": incident.node or None,
                "gpus": list(dict.fromkeys(gpu.uuid for gpu in case.binding.gpus)),
                "gpus_from": case.binding.method or None,
                "window": {"start": window and timestamp(window.start), "end": window and timestamp(window.end)},
            },
            "reads": list(self.reads),
            "allocation_failed": bool(case.log.failure),
            "hypotheses": hypotheses,
            "timeline": [{"time": timestamp(time), "what": what} for time, what in self.timeline],
            "excluded": case.notebook.excluded,
            "unrecognised": case.unrecognised,
            "plan": [{"command": s.command, "settles": list(map(str, s.settles)), "why": s.why} for s in self.plan],
            "notes": self.notes,
        }


def diagnose(evidence: Evidence, question: Question, reach: Reach, reads: Sequence[str] = ()) -> Report:
    case = open_case(evidence, question)
    stops = find_stops(case)
    limit, node = host_memory.judge_limit_and_node(case, stops)
    slice_limit = judge_slice(case)
    card = device_memory.judge_card(case, slice_limit)
    holders = judge_holders(case, card)
    findings = {
        Hypothesis.LIMIT: limit,
        Hypothesis.NODE: node,
        Hypothesis.CARD: card,
        Hypothesis.SLICE: slice_limit,
        Hypothesis.FRAGMENTATION: device_memory.judge_fragmentation(case),
        Hypothesis.SHM: host_memory.judge_shared_memory(case, stops),
        Hypothesis.KILL: judge_kill(case, stops),
        Hypothesis.FAULT: judge_fault(case),
    }
    holder_is_open = bool(card.supports) and Verdict.SUPPORTED not in (holders.own, holders.neighbour)
    plan = make_plan(case, findings, reach, holder_is_open=holder_is_open)
    problems = evidence.receipt.problems if evidence.receipt else []
    notes = [
        *([] if reads else [NO_READS]),
        *(f"{'A read' if reads else 'When this was saved, a read'} gave nothing: {problem}" for problem in problems),
        *case.notebook.notes,
        *_advice(case, findings),
    ]
    return Report(case, _summary(case, findings), findings, holders, _timeline(case), plan, reads, notes)


def _ending(case: Case) -> str:
    incident = case.incident
    if incident.is_running:
        return "is still running"
    if incident.was_oom_killed:
        return "was OOMKilled"
    if incident.reason == STATUS_UNKNOWN or incident.exit_code is None:
        return "ended in a way that is not on record" if incident.reason or not incident.pod else "shows no ended run"
    return "was killed by SIGKILL (exit 137)" if incident.exit_code == SIGKILL else f"exited with {incident.exit_code}"


def _summary(case: Case, findings: Mapping[Hypothesis, Finding]) -> str:
    incident, log = case.incident, case.log
    supported = {name: finding for name, finding in findings.items() if finding.supports}
    clauses = [finding.clause for finding in sorted(supported.values(), key=lambda each: each.time or case.end + 1)]
    room = " while the card had room" * bool(findings[Hypothesis.CARD].refutes)
    if Hypothesis.SLICE in supported:
        clauses[clauses.index(supported[Hypothesis.SLICE].clause)] += "," * bool(room) + room
    elif framework_cap(case):
        clauses.insert(0, f"the framework's own cap refused an allocation{room}")
    elif log.failure and Hypothesis.CARD not in supported:
        clauses.insert(0, "a device allocation failed, but that the card was exhausted is unconfirmed")
    if not clauses:
        if incident.was_oom_killed or log.last(Kind.HOST):
            clauses.append("host memory ran short, but whose limit was reached is unconfirmed")
        elif incident.exit_code == SIGKILL and incident.reason != STATUS_UNKNOWN:
            clauses.append("the signal is of unknown origin, and no memory shortage was shown")
        else:
            clauses.append("the evidence supports no cause, and no memory shortage was shown")
    elif supported and supported.keys() <= {Hypothesis.KILL, Hypothesis.FAULT} and not log.failure:
        clauses.append("no memory shortage was shown")
    elif log.exists and not log.failure and not {Hypothesis.CARD, Hypothesis.SLICE} & supported.keys():
        clauses.append("no device failure was seen")
    subject = f"Container {incident.container} of " if incident.container else "Pod "
    return f"{subject}{incident.namespace}/{incident.name} {_ending(case)}: {'; '.join(clauses)}."


def _timeline(case: Case) -> list[Moment]:
    incident, window, moments = case.incident, case.incident.window, list(case.notebook.timeline)
    for card in case.telemetry.cards:
        last = [reading for reading in card.readings if reading.time < case.failure_time + 1][-1:]
        peak = max(card.readings, key=lambda reading: reading.used, default=None)
        for reading in sorted({*card.readings[:1], *last, *filter(None, [peak, exhausted(case, card)])}):
            busy = [sample.value for sample in card.busy if 0 <= reading.time - sample.time < 30][-1:]
            active = "".join(f", kernels active {percent:.0f}% of the time" for percent in busy)
            moments.append(
                Moment(reading.time, f"{card.gpu.uuid}: {size(reading.used)} used, {size(reading.free)} free{active}")
            )
    for hit in case.log.final:
        what = "A device allocation failed" if hit is case.log.failure else "Log"
        if hit.time or window:
            moments.append(Moment(hit.time or case.end, f"{what}{' (undated)' * (not hit.time)}: {quote(hit.text)}"))
    if not window:
        return sorted(moments)
    inside = [moment._replace(time=min(moment.time, window.end)) for moment in sorted(moments, key=lambda m: m.time)]
    reason = f", with the reason {incident.reason}" * bool(incident.reason and not incident.was_oom_killed)
    first = "The container started" if incident.is_dated or incident.is_running else "The window opens"
    return [Moment(window.start, first), *inside, Moment(window.end, f"The container {_ending(case)}{reason}")]


def _advice(case: Case, findings: Mapping[Hypothesis, Finding]) -> list[str]:
    lacks_history = not any(card.readings for card in case.telemetry.cards)
    if case.may_use_gpu and lacks_history and findings[Hypothesis.CARD].verdict is Verdict.UNCONFIRMED:
        return [
            "If no store holds the card's history, only a later failure can be confirmed. Recording it is a change to "
            "monitoring, which needs the owner's authorization.",
            _READ_ONLY,
        ]
    return [_READ_ONLY]

"""Turns hardware surveys into the cards to offer, the faults to report, and the limits that are not in force."""

from collections.abc import Mapping

from msgspec import structs

from aliquot.agent.admission import PodAdmission
from aliquot.agent.containers.running_containers import RunningContainers
from aliquot.agent.grant_check import Cards, Cause
from aliquot.agent.hardware import Survey
from aliquot.agent.status.enforcement import Violation, find_violations
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.agent.status.unaccounted_memory import UnaccountedMemory
from aliquot.manifests.dialects.native import Problem
from aliquot.model.cards import Card, CardMode

_MOST_PROBLEMS = 32  # the node's annotation must stay small; the series list them all


class CardState:
    def __init__(self, admission: PodAdmission, status_writer: StatusWriter) -> None:
        self.violations: dict[Violation, str] = {}  # those seen in the last two surveys, with their messages
        self._admission = admission
        self._status = status_writer
        self._cards: Cards = {}
        self._unaccounted = UnaccountedMemory()
        self._last_seen: Mapping[Violation, str] = {}

    def update_cards(self, cards: Cards, faults: Mapping[str, str]) -> bool:
        """Record the cards, and report each fault that began or ended. Returns True if the cards changed."""
        self._status.report_faults(faults, lambda uuid: self._admission.pods_on(uuid, cards))
        changed, self._cards = cards != self._cards, cards
        self._admission.cards = {uuid: card for uuid, card in cards.items() if card.mode is not CardMode.DIVIDED}
        return changed

    def update_use(self, survey: Survey, running: RunningContainers) -> bool:
        """Record the cards' use, and report each new violation. Returns True if what is published changes.

        A violation must be seen twice, since a pod's status and its processes are not seen at the same moment.
        """
        seen, ungranted = find_violations(survey, running, self._admission.pods, self._admission.admitted)
        before, self.violations = self.violations, {key: seen[key] for key in seen.keys() & self._last_seen.keys()}
        self._last_seen = seen
        for violation in self.violations.keys() - before.keys():
            pod = self._admission.pods[violation.pod_uid]
            self._status.report_violation(pod, violation, self.violations[violation])
        outside = {uuid: size + ungranted[uuid] for uuid, size in survey.outside_bytes.items()}
        return self._unaccounted.observe(outside) or self.violations != before

    def offered(self) -> list[Card]:
        """The cards to publish. HAMi records a MIG pod under the parent, so while one runs, no instance is offered."""
        recorded, cause = self._admission.recorded_cards(), "a pod that HAMi placed may be using it"
        return [
            structs.replace(card, healthy=False, cause=card.cause or cause) if card.parent in recorded else card
            for card in self._unaccounted.offered(self._cards)
        ]

    def problems(self) -> tuple[Problem, ...]:
        """The problems to publish on the node, for which `doctor` fails."""
        pods = self._admission.pods
        found = [
            Problem(violation.reason, message, pods[violation.pod_uid].key)
            for violation, message in self.violations.items()
            if violation.pod_uid in pods
        ]
        found += [Problem(Cause.CDI_DISABLED, pod.cdi_problem, pod.key) for pod in pods.values() if pod.cdi_problem]
        return tuple(sorted(found)[:_MOST_PROBLEMS])

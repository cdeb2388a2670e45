"""Finds the limits that are not in force on the node, from what a survey saw on its cards."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from aliquot.agent.containers.running_containers import GpuContainer, RunningContainers
from aliquot.agent.containers.store import AdmittedGrant
from aliquot.agent.hardware import Survey
from aliquot.agent.host.cgroups import Origin
from aliquot.agent.pods import NodePod

# The driver rounds sizes and loads kernels at their first launch, which the shim cannot refuse.
_TOLERATED_BYTES = 64 << 20


class Reason(StrEnum):
    NO_SHIM = "NoShim"
    NO_GRANT = "NoGrant"
    OVER_GRANT = "OverGrant"
    NO_COMPUTE_LIMIT = "NoComputeLimit"


class Violation(NamedTuple):
    reason: Reason
    pod_uid: str
    container: str  # empty until the pod's status names it
    uuid: str


class Findings(NamedTuple):
    messages: dict[Violation, str]  # none has a figure that moves, since each change is a write to the node
    ungranted_bytes: Counter[str]  # by card: what pods that are counted on some card hold beyond their grants


def find_violations(
    survey: Survey, running: RunningContainers, pods: Mapping[str, NodePod], admitted: Mapping[str, AdmittedGrant]
) -> Findings:
    """Check each container that has a process on a card against its grant."""
    found = Findings({}, Counter())
    if running.is_server:  # its cards are used over the network, and limited in the client
        return found
    for uuid, origin, held in _users(survey):
        pod = pods.get(origin.pod_uid)
        if pod is None or pod.is_agent:  # selftest runs in the agent's pod
            continue
        name = next((name for name, known in pod.ids.items() if known == origin.container_id), "")
        container = running.by_origin.get(origin)
        if _lacks_grant(pod, admitted.get(pod.uid), name, uuid):
            messages = {Reason.NO_GRANT: f"uses {uuid}, on which it has no grant"}
            found.ungranted_bytes[uuid] += held if pod.uid in running.counted_pods else 0
        elif container:
            excess = _excess_bytes(container, uuid, held)
            messages = dict(_limit_violations(container, uuid, excess, survey.without_shim.get((origin, uuid))))
            if (origin, uuid) in survey.unpaced:
                messages[Reason.NO_COMPUTE_LIMIT] = (
                    f"has no compute limit, since NVML has no process figures for {uuid}"
                )
            found.ungranted_bytes[uuid] += excess
        else:
            continue
        subject = f"container {name}" if name else "a container"
        for reason, predicate in messages.items():
            found.messages[Violation(reason, pod.uid, name, uuid)] = f"{subject} {predicate}"
    return found


def _users(survey: Survey) -> Iterator[tuple[str, Origin, int]]:
    for uuid, memory in survey.memory.items():
        for origin, held in (memory.by_origin or {}).items():
            yield uuid, origin, held or 0


def _lacks_grant(pod: NodePod, grant: AdmittedGrant | None, name: str, uuid: str) -> bool:
    """Whether the container has no grant on the card.

    The cards of a claim, or of a former plugin that did not name them, are not known, and so may be this one.
    """
    if grant is None or pod.has_claims:
        return not pod.counted
    own = (use for use in grant.card_uses if not name or use.container in (None, name))
    return all(use.uuid != uuid for use in own)


def _excess_bytes(container: GpuContainer, uuid: str, held: int) -> int:
    granted = sum(use.share.memory_mib << 20 for use in container.card_uses if use.uuid == uuid)
    granted = max(granted, container.ceilings.get(uuid, 0) << 20)  # what it borrows is taken back when it is needed
    return held - granted if uuid not in container.whole and held > granted + _TOLERATED_BYTES else 0


def _limit_violations(
    container: GpuContainer, uuid: str, excess: int, program: str | None
) -> Iterator[tuple[Reason, str]]:
    """Yield the ways in which a container escapes its memory limit. A former plugin's is under that plugin's limits.

    `program` is one that runs in it without the shim.
    """
    if container.files is None:
        return
    if program is not None:
        yield Reason.NO_SHIM, f"runs {program} on {uuid} without the shim, so it has no limit"
    elif excess and not container.report_only:
        yield Reason.OVER_GRANT, f"holds more of {uuid} than it was granted"

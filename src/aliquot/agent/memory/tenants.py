"""Reads what each elastic container holds of a card and waits for, and how much of the card is theirs to share.

NVML's figures are the measure. A container's usage file can only keep booked what it was given already, since an
allocation is charged there before NVML shows it, and say what it waits for.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from aliquot.agent.containers.policy_file import Loan, read_loan, read_untracked
from aliquot.agent.containers.running_containers import GpuContainer, RunningContainers
from aliquot.agent.containers.usage_file import read_requests, read_usage
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory
from aliquot.agent.memory.lending import Tenant
from aliquot.agent.memory.untracked import Target


class Member(NamedTuple):
    """A container that runs, or may start, under the shim on the card."""

    origin: Origin  # as its pod's status has it
    container: GpuContainer
    target: Target
    loan: Loan | None  # None if its shim may know no terms


class Elastic(NamedTuple):
    member: Member
    tenant: Tenant
    pids: dict[int, Origin]  # on the card
    untracked: int

    def claimed_now(self) -> int:
        return _claimed(self.member, self.tenant.booked, self.untracked)


class Owner(NamedTuple):
    """A container, and the part of its grant that it is to be given or may take at any moment."""

    is_waiting: bool
    unused: int
    name: str


class Holdings(NamedTuple):
    elastic: dict[Target, Elastic]
    reserved: int  # the grants that are never lent
    reserved_in_use: int
    beyond: int  # what listed processes hold outside those grants and the elastic containers
    owners: list[Owner]


def members_of(running: RunningContainers, uuid: str) -> list[Member]:
    found = []
    for origin, container in running.under_shim():
        for position, use in enumerate(container.card_uses):
            if container.files and use.uuid == uuid and uuid not in container.whole:
                target = Target(container.files, position, len(container.card_uses))
                loan = read_loan(container.files.policy, position, target.cards)
                found.append(Member(origin, container, target, loan))
    return sorted(found, key=lambda member: member.target)


def read_holdings(
    running: RunningContainers, uuid: str, members: list[Member], memory: CardMemory, processes: Processes
) -> Holdings:
    elastic_members = [member for member in members if uuid in member.container.ceilings]
    pids = _pids_by_member(elastic_members, running, memory, processes)
    held = {origin: size or 0 for origin, size in (memory.by_origin or {}).items()}
    elastic, owners = {}, []
    for member in elastic_members:
        own = pids[member.target]
        measured = sum(held.pop(origin, 0) for origin in set(own.values()))
        can_stop = is_measured(memory) and all(map(processes.may_kill, own))
        elastic[member.target] = each = _read_elastic(member, running, uuid, own, measured, can_stop=can_stop)
        container, tenant = member.container, each.tenant
        name = _name(f"{container.namespace}/{container.pod}", container.name)
        owners.append(Owner(bool(tenant.owed and member.loan), tenant.need() - tenant.held, name))

    by_pod: Counter[str] = Counter()
    for origin, size in held.items():
        by_pod[origin.pod_uid] += size
    reserved = in_use = 0
    for fixed in running.fixed_grants.get(uuid, ()):
        holds = [hold for hold in running.holds if hold.pod_uid == fixed.pod_uid and uuid in hold.mib]
        growth = sum(max(h.mib[uuid] - fixed.mib[h.container], 0) for h in holds if h.container in fixed.mib)
        size = (fixed.peak_mib + growth) << 20
        used = min(by_pod[fixed.pod_uid], size)
        by_pod[fixed.pod_uid] -= used
        reserved, in_use = reserved + size, in_use + used
        name = holds[0].container if holds else max(fixed.mib, key=fixed.mib.__getitem__)
        owners.append(Owner(bool(holds), size - used, _name(fixed.pod, name)))
    return Holdings(elastic, reserved, in_use, by_pod.total(), owners)


def is_measured(memory: CardMemory) -> bool:
    return memory.used_bytes is not None and memory.by_origin is not None and None not in memory.by_origin.values()


def _name(pod: str, container: str) -> str:
    return f"{pod} (container {container})" if container else pod


def _pids_by_member(
    members: list[Member], running: RunningContainers, memory: CardMemory, processes: Processes
) -> defaultdict[Target, dict[int, Origin]]:
    """A container that its pod's status does not name yet is found by the usage file that is mounted in it."""
    by_origin = {member.origin: member.target for member in members if member.origin.container_id}
    for pid, origin in memory.origins.items():
        if origin.container_id and origin not in by_origin and origin not in running.by_origin:
            for member in members:
                if member.origin.pod_uid == origin.pod_uid and processes.has_usage_file(pid, member.target.files.usage):
                    by_origin[origin] = member.target
    pids: defaultdict[Target, dict[int, Origin]] = defaultdict(dict)
    for pid, origin in memory.origins.items():
        if origin in by_origin:
            pids[by_origin[origin]][pid] = origin
    return pids


def _read_elastic(
    member: Member, running: RunningContainers, uuid: str, pids: dict[int, Origin], measured: int, *, can_stop: bool
) -> Elastic:
    container, (files, position, cards), loan = member.container, member.target, member.loan
    key = member.origin.pod_uid, container.name
    held_for = max((h.mib.get(uuid, 0) for h in running.holds if (h.pod_uid, h.container) == key), default=0) << 20
    grant = max(container.card_uses[position].share.memory_mib << 20, held_for)
    ceiling = max(container.ceilings[uuid] << 20, grant)
    if loan is None:  # it takes its grant without asking, and can ask for no more
        return Elastic(member, Tenant(grant, ceiling, measured, measured, owed=grant), pids, 0)
    booked = loan.booked if loan.ceiling else grant
    untracked = min(read_untracked(files.policy, position, cards), measured)
    # Requests are read first. One that is withdrawn meanwhile has been charged by then.
    owed, wishes = read_requests(files.usage, cards, position)
    held = max(measured, _claimed(member, booked, untracked))
    if wishes and not (can_stop and (pids or _has_only_contexts(member))):
        wishes = ()  # it could not be taken back, as where NVML shows an MPS server in the container's place
    return Elastic(member, Tenant(grant, ceiling, held, booked, max(owed, held_for - held), wishes), pids, untracked)


def _claimed(member: Member, booked: int, untracked: int) -> int:
    files, position, cards = member.target
    usage = read_usage(files.usage, cards)
    return min(usage[position].used_bytes + untracked, booked) if usage else 0


def _has_only_contexts(member: Member) -> bool:
    """NVML lists a process only once its first context has been made."""
    files, position, cards = member.target
    usage = read_usage(files.usage, cards)
    return usage is not None and usage[position].used_bytes == usage[position].context_bytes

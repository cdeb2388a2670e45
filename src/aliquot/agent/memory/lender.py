"""Applies the lending rule to the node's cards: writes each container's terms, and stops borrowers.

Limits are lowered first, then the shims' counts are read again, and only then are limits raised. A shim adds to its
count before it reads its limit, so one of the two always sees the other. All that must outlast the agent is in the
policy files.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.policy_file import Loan, LoanFlag, write_loan
from aliquot.agent.containers.running_containers import RunningContainers
from aliquot.agent.containers.store import Files
from aliquot.agent.grant_check import Cards
from aliquot.agent.host.cgroups import Origin, Processes
from aliquot.agent.memory.card_memory import CardMemory, read_card_memory
from aliquot.agent.memory.lending import GRACE_SECONDS, Division, Tenant, divide
from aliquot.agent.memory.tenants import Elastic, Holdings, Member, is_measured, members_of, read_holdings
from aliquot.agent.memory.untracked import Target

log = logging.getLogger(__name__)

WAIT_SECONDS = 120  # for an agent that does not answer, by an allocation inside a grant

_RENEWAL_SECONDS = 1  # the shim borrows nothing under terms that are five seconds old
_UNSETTLED_SECONDS = 0.05
_RETURN_SECONDS = 10  # for the driver to free the memory of a process that has ended
_ATTEMPTS = 3
# A borrower can pass its limit a little, as when a pool grows by a step. A neighbour's shim then waits and tries again.
# This much is left unlent beside one that does not know how.
_MARGIN_BYTES = 256 << 20


class Stop(NamedTuple):
    """A borrower that was stopped."""

    pod_uid: str
    container: str
    uuid: str
    message: str


class _Stopped(NamedTuple):
    time: float
    origins: frozenset[Origin]  # a container gets a new one when it restarts


@dataclass
class _CardState:
    due: float = 0
    unlisted: int = 0  # in use, and held by no process that can be found
    beyond: int = 0  # held outside the grants and the elastic containers
    returning: int = 0  # the part of that which containers have left behind
    returning_since: float = 0
    reserved_in_use: int = 0  # of the grants that are never lent
    borrowers: dict[Target, int] = field(default_factory=dict)  # the most that each may hold by now
    recalled: dict[Target, float] = field(default_factory=dict)  # since when


class Lender:
    """One thread at a time may use it. `stopped` is called for each borrower that it stops."""

    def __init__(
        self,
        nvml: Nvml,
        processes: Processes,
        stopped: Callable[[Stop], object],
        wait_seconds: int = WAIT_SECONDS,
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        self._nvml = nvml
        self._processes = processes
        self._report = stopped
        self._wait_seconds = wait_seconds
        self._grace_seconds = grace_seconds
        self._cards: dict[str, _CardState] = {}  # those that have, or have just had, an elastic container
        self._has_looked = False
        self._stopped: dict[Files, _Stopped] = {}

    @property
    def due(self) -> float:
        """When `renew` next has work, on the monotonic clock."""
        return min((state.due for state in self._cards.values()), default=math.inf)

    def renew(self, running: RunningContainers, cards: Cards) -> None:
        """Settle the cards that are due. Call this at `due`, and whenever the containers may have changed."""
        now = time.monotonic()
        self._cards = {uuid: state for uuid, state in self._cards.items() if uuid in cards}
        if not self._has_looked and cards:  # an earlier agent may have left terms that tell of borrowers
            self._has_looked, self._cards = True, {uuid: _CardState() for uuid in cards} | self._cards
        for uuid in running.elastic_cards & cards.keys():
            self._cards.setdefault(uuid, _CardState())
        self.settle(running, cards, [uuid for uuid, state in self._cards.items() if state.due <= now])

    def answer(self, running: RunningContainers, cards: Cards, files: Files) -> None:
        """Settle the cards of the container with these files, whose shim has asked."""
        uses = (use for _, each in running.under_shim() if each.files == files for use in each.card_uses)
        self.settle(running, cards, [use.uuid or "" for use in uses])

    def lends_on(self, running: RunningContainers, uuid: str) -> bool:
        """Any thread may ask."""
        return uuid in running.elastic_cards or uuid in self._cards

    def settle(self, running: RunningContainers, cards: Cards, uuids: Iterable[str]) -> bool:
        """Answer what the containers on these cards wait for. Returns False while borrowers owe memory."""
        settled = True
        for uuid in uuids:
            if uuid in cards and self.lends_on(running, uuid):
                state = self._cards.setdefault(uuid, _CardState())
                state.due = time.monotonic() + _RENEWAL_SECONDS
                try:
                    is_settled = self._settle(running, uuid, cards[uuid].memory_mib << 20, state)
                except Exception:  # one card's trouble must not end the lending on the others
                    log.exception("cannot lend a card's memory", extra={"uuid": uuid})
                    settled = False
                    continue
                if not is_settled:
                    state.due, settled = time.monotonic() + _UNSETTLED_SECONDS, False
                elif uuid not in running.elastic_cards and not state.returning:
                    del self._cards[uuid]
        return settled

    def _settle(self, running: RunningContainers, uuid: str, size: int, state: _CardState) -> bool:
        for _ in range(_ATTEMPTS):
            began, now = time.monotonic_ns(), time.monotonic()
            members = members_of(running, uuid)
            holdings = read_holdings(running, uuid, members, self._read_card(running, uuid, state), self._processes)
            tenants, stuck = self._tenants(holdings.elastic, now)
            _note_use(state, state.unlisted + holdings.beyond + stuck, holdings.reserved_in_use, tenants, now)
            can_retry = {member.origin.pod_uid for member in members if member.loan}
            all_retry = all(m.loan for m in members) and all(
                fixed.pod_uid in can_retry for fixed in running.fixed_grants.get(uuid, ())
            )
            room, margin = size - holdings.reserved - state.beyond, 0 if all_retry else _MARGIN_BYTES
            division = divide(room, tenants, returning=state.returning, margin=margin)
            if _lower_limits(holdings.elastic, division, self._wait_seconds):
                most = {target: max(division.terms[target].booked, each.held) for target, each in tenants.items()}
                state.borrowers = {target: size for target, size in most.items() if size > tenants[target].grant}
                self._write_terms(members, tenants, division, began)
                self._recall(uuid, state, holdings, division, now)
                return not division.short
        return False

    def _read_card(self, running: RunningContainers, uuid: str, state: _CardState) -> CardMemory:
        """NVML gives a card's total and its processes in two calls, so their difference counts once it repeats."""
        last = state.unlisted
        for _ in range(_ATTEMPTS):
            memory = read_card_memory(self._nvml, self._processes, running, uuid, time.monotonic())
            if not is_measured(memory):
                break
            listed = sum(filter(None, (memory.by_origin or {}).values()))
            before, last = last, max((memory.used_bytes or 0) - listed, 0)
            if last == before:
                state.unlisted = last
                break
        return memory

    def _tenants(self, elastic: Mapping[Target, Elastic], now: float) -> tuple[dict[Target, Tenant], int]:
        """Also returns what is held by containers that were stopped and do not end. Nobody waits for those."""
        tenants, stuck = {}, 0
        for target, each in elastic.items():
            stopped = self._stopped.get(target.files)
            if stopped is None or stopped.origins.isdisjoint(each.pids.values()):
                tenants[target] = each.tenant
            elif now - stopped.time < _RETURN_SECONDS:
                tenants[target] = each.tenant._replace(owed=0, wishes=(), is_leaving=True)
            else:
                stuck += each.tenant.held
        return tenants, stuck

    def _write_terms(
        self, members: list[Member], tenants: Mapping[Target, Tenant], division: Division[Target], began: int
    ) -> None:
        on_card = LoanFlag.CARD_IS_SHORT if division.short else LoanFlag(0)
        if division.short or any(max(division.terms[t].limit, e.held) > e.grant for t, e in tenants.items()):
            on_card |= LoanFlag.CARD_HAS_BORROWERS
        for _, _, target, before in members:
            if before is None:
                continue
            loan = Loan(began=began, flags=on_card, wait_seconds=self._wait_seconds)
            if tenant := tenants.get(target):
                flags = on_card
                if division.short and tenant.borrowed:
                    flags |= LoanFlag.IS_RECALLED
                if target in division.victims:
                    flags |= LoanFlag.IS_VICTIM
                limit, booked, reach = division.terms[target]
                loan = loan._replace(ceiling=tenant.ceiling, limit=limit, booked=booked, reach=reach, flags=flags)
            _write(target, loan)

    def _recall(self, uuid: str, state: _CardState, holdings: Holdings, division: Division[Target], now: float) -> None:
        """Stop the victims that have had their time to trim."""
        borrowers = [target for target, each in holdings.elastic.items() if division.short and each.tenant.borrowed]
        state.recalled = {target: state.recalled.get(target, now) for target in borrowers}
        for target in division.victims:
            if now - state.recalled[target] >= self._grace_seconds:
                state.recalled[target] = now
                self._stop(uuid, holdings.elastic[target], holdings, division.short, now)

    def _stop(self, uuid: str, victim: Elastic, holdings: Holdings, short: int, now: float) -> None:
        origin, container, target, _ = victim.member
        origins = frozenset(victim.pids.values()) or frozenset([origin])
        if self._processes.kill(origins):
            self._stopped = {files: each for files, each in self._stopped.items() if files.policy.exists()}
            self._stopped[target.files] = _Stopped(now, origins)
            owner = max((o for o in holdings.owners if o.unused), default=None)
            message = (
                f"container {container.name} was stopped: it held {_mib(victim.tenant.held)} MiB of {uuid} with a "
                f"grant of {_mib(victim.tenant.grant)} MiB, and {owner.name if owner else 'another container'} needed "
                f"{_mib(short)} MiB back for its own grant"
            )
            self._report(Stop(origin.pod_uid, container.name, uuid, message))


def _note_use(state: _CardState, beyond: int, in_use: int, tenants: Mapping[Target, Tenant], now: float) -> None:
    """Record `beyond`. If it rises just as a borrower ends, that is the borrower's memory, and will come back.

    The same goes for a fall of `in_use`, the use of the grants that are never lent. Those are set aside whole, so what
    their processes leave behind counts twice, and a borrower would be stopped for it.
    """
    ended = (size for target, size in state.borrowers.items() if target not in tenants or not tenants[target].borrowed)
    left = max(state.reserved_in_use - in_use, 0) if state.borrowers else 0
    if change := min(beyond - state.beyond, sum(ended) + left):
        state.returning = max(state.returning + change, 0)
        state.returning_since = now if change > 0 else state.returning_since
    if now - state.returning_since >= _RETURN_SECONDS:
        state.returning = 0
    state.beyond, state.reserved_in_use = beyond, in_use


def _lower_limits(elastic: Mapping[Target, Elastic], division: Division[Target], wait_seconds: int) -> bool:
    """Write the limits that fall. Returns False if a container took more meanwhile than the division leaves it."""
    lowered = []
    for target, terms in division.terms.items():
        each, loan = elastic[target], elastic[target].member.loan
        if loan and terms.limit < (loan.limit if loan.ceiling else each.tenant.grant):
            loan = loan._replace(ceiling=each.tenant.ceiling, booked=each.tenant.booked, wait_seconds=wait_seconds)
            _write(target, loan._replace(limit=terms.limit))
            lowered.append((each, terms))
    return all(each.claimed_now() <= terms.booked for each, terms in lowered)


def _write(target: Target, loan: Loan) -> None:
    with suppress(FileNotFoundError):  # the pod has gone
        write_loan(target.files.policy, target.position, target.cards, loan)


def _mib(size: int) -> int:
    return -(-size >> 20)

"""The rule that divides a card's memory among its elastic containers, and chooses the borrowers that must give it back.

It has no I/O and no clock. Amounts are in bytes. docs/limits.md describes how the agent and the shim apply it.
"""

from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

GRACE_SECONDS = 3  # from when borrowers are asked to trim until the victims are stopped

# The driver takes some memory in calls that the shim cannot make wait, as when it loads code at its first use.
# So a running container has part of its unused grant kept free: this much when memory is lent,
KEPT_BYTES = 256 << 20
# and this much at the cost of a borrower. With one figure, every byte of growth on a full card would stop one.
LEAST_KEPT_BYTES = 64 << 20

_HEADROOM_BYTES = 64 << 20  # lent beyond a borrower's use, so that it does not ask for each small allocation

Key = TypeVar("Key", bound=Hashable)


class Tenant(NamedTuple):
    """An elastic container on one card."""

    grant: int
    ceiling: int
    held: int
    booked: int = 0  # as the last division had it
    owed: int = 0  # what it waits for inside its grant, on top of `held`
    wishes: tuple[int, ...] = ()  # allocations that it waits for, and that would pass its grant
    is_leaving: bool = False  # it has been stopped, and its memory is about to be free

    @property
    def borrowed(self) -> int:
        return max(self.held - self.grant, 0)

    def need(self, kept: int = LEAST_KEPT_BYTES) -> int:
        """What it holds, with what it must be given at once."""
        wanted = self.held + self.owed
        return max(self.held, min(wanted + kept, self.grant)) if wanted else 0


class Terms(NamedTuple):
    limit: int  # what it may hold without asking. It is below the grant while some of that is lent
    booked: int  # what is counted as given to it: its limit, or more that it was given and still holds
    reach: int  # the most that it would be given if it asked


class Division(NamedTuple, Generic[Key]):
    terms: Mapping[Key, Terms]
    short: int = 0  # what borrowers must give back. Until they have, nothing is lent
    victims: tuple[Key, ...] = ()  # those to stop if it is still short after GRACE_SECONDS


def divide(room: int, tenants: Mapping[Key, Tenant], *, returning: int = 0, margin: int = 0) -> Division[Key]:
    """Divide `room`: the card's size, less the grants that are never lent and all memory held outside a grant.

    Grants come first, then wishes, each met whole or not at all. Ties go by the order of `tenants`.
    `returning` is memory outside `room` that an ended process has left and the driver has yet to free.
    `margin` is a part of `room` that is not lent.
    """
    free = room - sum(tenant.need() for tenant in tenants.values())
    # Memory that is missing for another cause, such as a process of the host, is nothing to wait for.
    short = min(-free, returning + sum(tenant.borrowed for tenant in tenants.values()))
    if short > 0:
        victims = _victims(tenants, -free - returning)
        return Division(_while_short(room, tenants, victims), short, victims)
    return Division(_with_loans(room, tenants, margin, may_restore_all=not returning))


def _victims(tenants: Mapping[Key, Tenant], missing: int) -> tuple[Key, ...]:
    """The borrowers that are furthest over. Before them goes one that caused the shortage with memory never lent."""
    missing -= sum(tenant.held for tenant in tenants.values() if tenant.is_leaving)

    def blame(key: Key) -> tuple[bool, int]:
        tenant = tenants[key]
        return tenant.held - max(tenant.booked, tenant.grant) >= missing, tenant.borrowed

    victims = []
    for key in sorted(tenants, key=blame, reverse=True):
        if missing > 0 and tenants[key].borrowed and not tenants[key].is_leaving:
            victims.append(key)
            missing -= tenants[key].held
    return tuple(victims)


def _while_short(room: int, tenants: Mapping[Key, Tenant], victims: tuple[Key, ...]) -> dict[Key, Terms]:
    """Nobody may grow, but for the owners whose need fits already. What a victim frees, it cannot take again."""
    spare, terms = room - sum(tenant.held for tenant in tenants.values()), {}
    for key, tenant in sorted(tenants.items(), key=lambda item: item[1].need() - item[1].held):
        booked = min(tenant.held, max(tenant.booked, tenant.grant))
        if 0 < (more := tenant.need() - tenant.held) <= spare:
            booked, spare = tenant.need(), spare - more
        limit = min(booked, tenant.grant if key in victims else tenant.ceiling)
        terms[key] = Terms(limit, booked, max(limit, tenant.grant))
    return terms


def _with_loans(room: int, tenants: Mapping[Key, Tenant], margin: int, *, may_restore_all: bool) -> dict[Key, Terms]:
    levels = {key: tenant.need(KEPT_BYTES) for key, tenant in tenants.items()}
    lendable = room - margin - sum(levels.values())
    for key, tenant in tenants.items():
        wanted = tenant.held + tenant.owed
        for wish in sorted(tenant.wishes):
            more = max(wanted + wish - levels[key], 0)
            if wanted + wish <= tenant.ceiling and more <= lendable:
                wanted, levels[key], lendable = wanted + wish, levels[key] + more, lendable - more
    reach = {key: max(min(levels[key] + max(lendable, 0), each.ceiling), each.grant) for key, each in tenants.items()}
    borrowers = [key for key, tenant in tenants.items() if levels[key] > tenant.grant]
    if not borrowers and may_restore_all:
        return {key: Terms(tenant.grant, tenant.grant, reach[key]) for key, tenant in tenants.items()}

    booked = {key: levels[key] if key in borrowers else tenant.need() for key, tenant in tenants.items()}
    _top_up(booked, {key: min(levels[key] + _HEADROOM_BYTES, tenants[key].ceiling) for key in borrowers}, lendable)
    # What is left goes back to its owners, so that they need no agent to use it. Those that run come first.
    _top_up(booked, levels, room - sum(booked.values()))
    owners = sorted(tenants, key=lambda key: not levels[key])
    _top_up(booked, {key: tenants[key].grant for key in owners}, room - sum(booked.values()))
    return {key: Terms(min(booked[key], tenant.ceiling), booked[key], reach[key]) for key, tenant in tenants.items()}


def _top_up(amounts: dict[Key, int], targets: Mapping[Key, int], spare: int) -> None:
    """Raise each amount towards its target, in order, by `spare` in all."""
    for key, target in targets.items():
        more = max(min(target - amounts[key], spare), 0)
        amounts[key] += more
        spare -= more

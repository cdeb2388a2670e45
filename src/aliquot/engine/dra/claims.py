"""Tracks which claims hold which devices, and which pod each claim is charged to.

A claim holds its devices once, however many pods use it. Like the ledger this has two views: `actual` is what is held
at this moment, and `soon` what will be once the terminating pods are gone and the nominated ones run.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from aliquot.engine.dra.counters import Counters, DeviceUse, unpublished_use, use_of
from aliquot.engine.dra.devices import DeviceIndex
from aliquot.model.claims import Allocation, Claim, DeviceFilter
from aliquot.model.devices import Pool, PoolId
from aliquot.model.pods import Pod, PodState, natural_sort_key

_TEMPORARY = (PodState.RESERVED, PodState.STUCK, PodState.TERMINATING)
_PAYS_FIRST = (PodState.RUNNING, PodState.NOMINATED, PodState.MOVED, *_TEMPORARY)


class ClaimInfo:
    """One claim, with its pods and its devices."""

    __slots__ = ("actual", "allocation", "key", "observed", "payer", "pending", "placed", "soon", "uses")

    def __init__(self, key: str) -> None:
        self.key = key
        self.observed: Claim | None = None
        self.placed: dict[str, Pod] = {}
        self.pending: dict[str, Pod] = {}
        self.allocation: Allocation | None = None  # the API server's, or else the one that the engine chose
        self.uses: tuple[DeviceUse, ...] = ()
        self.actual = self.soon = False
        self.payer: Pod | None = None  # while it is not allocated, the pod in whose demand it counts

    @property
    def costs(self) -> tuple[tuple[str, int], ...]:
        return tuple(cost for use in self.uses for cost in use.costs)

    @property
    def is_shared(self) -> bool:
        """Whether it can get devices other than by the placement of one pending pod."""
        return self.observed is not None or len(self.placed) + len(self.pending) > 1

    @property
    def is_attached(self) -> bool:
        return any(use.device is not None and use.device.node is None for use in self.uses)

    @property
    def outlasts_its_pods(self) -> bool:
        observed = self.observed
        if observed is None:
            return False
        is_unused = not (observed.consumers or self.placed)  # allocated in advance: no pod's end will clear it
        return is_unused or not observed.deallocates or any(uid in self.pending for uid in observed.consumers)

    def add_pod(self, pod: Pod) -> None:
        (self.pending if pod.node is None else self.placed)[pod.uid] = pod

    def remove_pod(self, uid: str) -> None:
        self.placed.pop(uid, None)
        self.pending.pop(uid, None)

    def stays_without(self, absent: Collection[str]) -> bool:
        """Whether it stays allocated once the terminating and the `absent` pods are gone."""
        staying = (pod.state is not PodState.TERMINATING and uid not in absent for uid, pod in self.placed.items())
        return any(staying) or self.outlasts_its_pods


class Change(NamedTuple):
    """A changed claim, and what the caller must update because of it."""

    claim: ClaimInfo
    payers: list[Pod]  # whose charge may differ
    locations: set[str | None]  # where devices were taken or freed


class ClaimTracker:
    """Every claim that is allocated or that a pod uses, and the counters of their devices."""

    def __init__(self) -> None:
        self.devices = DeviceIndex()
        self.actual = Counters()
        self.soon = Counters()
        self.in_one_view = 0  # the number of allocated devices that only one of the two has
        self.by_key: dict[str, ClaimInfo] = {}
        self.attached: dict[str, ClaimInfo] = {}  # those with a device that is attached over the network
        self.attached_version = 0
        self.shared: dict[str, ClaimInfo] = {}  # those that several placed pods use
        self.never_freed: set[str] = set()  # the claims that stay allocated when their pods end
        self.servers_in_local_use: set[str] = set()  # a pod on the server itself has one of its cards
        self._by_pool: dict[PoolId, Counter[str]] = {}

    def of(self, pod: Pod) -> Iterator[ClaimInfo]:
        return filter(None, map(self.by_key.get, pod.claims))

    def allocation(self, key: str) -> Allocation | None:
        return self.by_key[key].allocation if key in self.by_key else None

    def free_servers(self, device_filter: DeviceFilter, views: Sequence[Counters]) -> list[DeviceUse]:
        """Return the remote GPU servers that match and are free in every view, smallest first."""
        uses = self.devices.matches(device_filter, None).usable
        usable = (use for use in uses if use.id.name not in self.servers_in_local_use)
        return [use for use in usable if all(counters.has_room(use) for counters in views)]

    def set_local_use(self, server: str, is_used: bool) -> None:
        if is_used != (server in self.servers_in_local_use):
            self.servers_in_local_use ^= {server}
            self.attached_version += 1

    def pods_using_driver(self, driver: str) -> Iterator[tuple[PoolId, Pod]]:
        """Yield the placed pods that have a device of this driver, published or not."""
        for pool_id, keys in self._by_pool.items():
            if pool_id[0] == driver:
                yield from ((pool_id, pod) for key in keys for pod in self.by_key[key].placed.values())

    def attached_pods(self) -> Iterator[Pod]:
        """Return the placed pods with network-attached devices, which pods on other nodes may want."""
        return (pod for claim in self.attached.values() for pod in claim.placed.values())

    def is_freed_with(self, pod: Pod) -> bool:
        """Whether all the pod's claims are freed when it ends."""
        return not any(claim.stays_without((pod.uid,)) for claim in self.of(pod))

    def overdrawn_counters(self, pod: Pod) -> set[Hashable]:
        """Return the counters that are reserved for the pod's claims and that other claims still hold."""
        counters = Counters(self.actual)
        uses = [use for claim in self.of(pod) if not claim.actual for use in claim.uses]
        for use in uses:
            counters.add(use, 1)
        return {counter for use in uses for counter in counters.overdrawn(use)}

    def counters_without(self, absent: Collection[str], claims: Iterable[ClaimInfo]) -> Counters:
        """Return the view `soon` as it would be if the `absent` pods were gone."""
        counters = Counters(self.soon)
        for claim in claims:
            if claim.soon and not claim.stays_without(absent):
                for use in claim.uses:
                    counters.add(use, -1)
        return counters

    def set_claim(self, key: str, observed: Claim | None) -> Change:
        claim = self._get_or_add(key)
        claim.observed = observed
        return self._update(claim)

    def set_pool(self, pool_id: PoolId, pool: Pool | None) -> tuple[set[str | None], list[Change]]:
        locations = self.devices.set_pool(pool_id, pool)
        self.attached_version += None in locations
        claims = [self.by_key[key] for key in self._by_pool.get(pool_id, ())]
        return locations, [self._update(claim, devices_changed=True) for claim in claims]

    def replace(self, before: Pod | None, after: Pod | None) -> list[Change]:
        """Add, change or remove a pod that uses claims."""
        touched: dict[str, ClaimInfo] = {}
        if before is not None:
            for claim in self.of(before):
                touched[claim.key] = claim
                claim.remove_pod(before.uid)
        if after is not None and after.state is not PodState.SUCCEEDED:
            for key in after.claims:
                touched[key] = claim = self._get_or_add(key)
                claim.add_pod(after)
        return [self._update(claim, added=after) for claim in touched.values()]

    def discard(self, pod: Pod) -> list[Change]:
        """Remove a pod that `replace` may have half recorded."""
        claims = [self.by_key[key] for key in dict.fromkeys(pod.claims) if key in self.by_key]
        for claim in claims:
            claim.remove_pod(pod.uid)
        return list(map(self._update, claims))

    def _get_or_add(self, key: str) -> ClaimInfo:
        if key not in self.by_key:
            self.by_key[key] = ClaimInfo(key)
        return self.by_key[key]

    def _update(self, claim: ClaimInfo, *, devices_changed: bool = False, added: Pod | None = None) -> Change:
        """Derive the claim's allocation, its presence in each view and its payer from its pods."""
        pods = sorted(claim.placed.values(), key=_payer_order)
        chosen = next(filter(None, (pod.allocations.get(claim.key) for pod in pods)), None)
        allocation = claim.observed.allocation if claim.observed else chosen
        actual = claim.observed is not None or any(not pod.state.is_reservation for pod in pods)
        soon = claim.stays_without(())
        (self.never_freed.add if claim.outlasts_its_pods else self.never_freed.discard)(claim.key)
        self.shared.pop(claim.key, None)
        if len(pods) > 1:
            self.shared[claim.key] = claim
        locations: set[str | None] = set()
        if devices_changed or (allocation, actual, soon) != (claim.allocation, claim.actual, claim.soon):
            locations |= self._count(claim, -1)
            if devices_changed or allocation != claim.allocation:
                claim.allocation, claim.uses = allocation, self._uses(allocation) if allocation else ()
            claim.actual, claim.soon = actual, soon
            locations |= self._count(claim, 1)
            self.attached_version += None in locations
        payers = [claim.payer]
        if allocation is None:
            claim.payer = _first_pending(claim, added)
        else:
            claim.payer = pods[0] if pods and (pods[0].state is not PodState.TERMINATING or not soon) else None
        if not (claim.observed or claim.placed or claim.pending):
            del self.by_key[claim.key]
        return Change(claim, list(filter(None, [*payers, claim.payer])), locations)

    def _uses(self, allocation: Allocation) -> tuple[DeviceUse, ...]:
        devices = self.devices.devices
        return tuple(
            use_of(devices[result.device], result.consumed, result.counters)
            if result.device in devices
            else unpublished_use(result)
            for result in allocation.results
            if not result.admin
        )

    def _count(self, claim: ClaimInfo, times: int) -> set[str | None]:
        locations = set()
        for use in claim.uses:
            for counters, counts in ((self.actual, claim.actual), (self.soon, claim.soon)):
                if counts:
                    counters.add(use, times)
            self.in_one_view += times * (claim.actual != claim.soon)
            pool_id = use.id[:2]
            keys = self._by_pool.setdefault(pool_id, Counter())
            keys[claim.key] += times
            if not keys[claim.key]:
                del keys[claim.key]
            if not keys:
                del self._by_pool[pool_id]
            if use.device is not None:
                locations.add(use.device.node)
            if use.device and use.device.has_counters:  # they may span nodes
                locations.update(self.devices.locations_of(pool_id))
        if times < 0:
            self.attached.pop(claim.key, None)
        elif claim.is_attached:
            self.attached[claim.key] = claim
        return locations


def _payer_order(pod: Pod) -> tuple[object, ...]:
    """Sort a claim's pods by who pays. A non-preemptible pod comes first, as the devices then cannot be reclaimed."""
    is_temporary = pod.state in _TEMPORARY
    return is_temporary, pod.job.preemptible, _PAYS_FIRST.index(pod.state), pod.started, pod.uid


def _first_pending(claim: ClaimInfo, added: Pod | None) -> Pod | None:
    """Return the pending pod that pays. Thousands may wait for one claim, so they are not all compared each time."""
    before, pods = claim.payer, claim.pending
    if before is not None and pods.get(before.uid) is before:
        candidates = [before, added] if added and added.uid in pods else [before]
    else:
        candidates = list(pods.values())
    unblocked = (pod for pod in candidates if pod.blocked is None)
    return min(unblocked, key=lambda pod: (-pod.priority, pod.created, natural_sort_key(pod.key)), default=None)

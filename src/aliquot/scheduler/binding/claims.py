"""Allocates and reserves a placement's ResourceClaims, and then passes the pod on to be bound."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from aliquot.kube import writes
from aliquot.kube.api import ApiError
from aliquot.kube.serving import wait
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.api.resourcev1 import ResourceClaim
from aliquot.manifests.dra import node_resources
from aliquot.manifests.dra.allocation_status import DeviceFailed, Json, unmet_conditions, write_allocation
from aliquot.manifests.dra.claims import FINALIZER, sub_requests
from aliquot.manifests.dra.extended_resources import ExtendedResourceClaim
from aliquot.model.claims import Allocation
from aliquot.model.times import seconds
from aliquot.scheduler.binding.binder import PreBindFailed
from aliquot.scheduler.binding.claim_writer import ClaimWriter, Write
from aliquot.scheduler.binding.unreserve import ClaimUnreserver
from aliquot.scheduler.cache.assume_cache import PendingPod
from aliquot.scheduler.context import Context
from aliquot.scheduler.status.nominations import nominate_while_waiting
from aliquot.scheduler.status.pods import PodStatusWriter

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 1.0  # while devices are awaited: for the deadline, the pod, and other claims


class _Superseded(Exception):
    """The pod has changed or gone, and is no longer assumed."""


def _not_kept(what: str, gate: str) -> PreBindFailed:
    return PreBindFailed(f"the API server does not keep {what} in the pod's status; that needs the feature gate {gate}")


class ClaimPreBinder:
    def __init__(
        self, context: Context, pod_status: PodStatusWriter, writer: ClaimWriter, unreserver: ClaimUnreserver
    ) -> None:
        self.busy = 0  # pods whose claims are being written
        self._context = context
        self._cache = context.cache
        self._pod_status = pod_status
        self._writer = writer
        self._unreserver = unreserver
        self._devices = context.cache.state.devices
        self._timeout = context.settings.wait_seconds

    def submit(self, pending: PendingPod, bind: Callable[[PendingPod], None], tasks: asyncio.TaskGroup) -> None:
        """Start writing the claims. Call it right after the decision, while they are those that it was made on."""
        assert pending.assumed is not None
        extended_claim = self._devices.stand_in(pending.assumed)
        had_extended_claim = pending.extended_claim or pending.ref.uid in self._devices.extended_claims
        has_record = self._cache.state.claims_of(pending.ref.uid).requests.recorded
        if not (pending.assumed.claims or extended_claim or had_extended_claim or has_record):
            bind(pending)
            return
        unmade = pending.assumed.pod.unmade_claim
        uids = {key: self._devices.claims[key].metadata.uid for key in pending.assumed.claims if key != unmade}
        self.busy += 1
        tasks.create_task(self._pre_bind(pending, uids, extended_claim, bind))

    async def _pre_bind(
        self,
        pending: PendingPod,
        uids: dict[str, str],
        extended_claim: ExtendedResourceClaim | None,
        bind: Callable[[PendingPod], None],
    ) -> None:
        try:
            try:
                is_ready = await self._write(pending, uids, extended_claim)
            finally:
                self.busy -= 1
                self._cache.changed.set()
            if is_ready:
                await self._await_devices(pending, uids)
                self._check(pending, uids)
                bind(pending)
        except _Superseded:
            return  # whatever was written is joined by the pod's next placement, or unreserved
        except (PreBindFailed, DeviceFailed, ApiError) as error:
            log.warning("claims not written", extra={"pod": pending.pod.key, "error": str(error)})
            with suppress(ApiError):  # the unreserver's next sync finds what is left
                await self._unreserver.unreserve(pending, lambda: self._cache.is_current(pending))
            self._cache.fail(pending, str(error))
        except Exception as error:
            self._cache.park(pending, error)

    async def _write(
        self, pending: PendingPod, uids: dict[str, str], extended_claim: ExtendedResourceClaim | None
    ) -> bool:
        """Write the claims. Returns False if that changed the pod, which is then placed again first, to join them."""
        assert pending.assumed is not None
        pod = pending.assumed.pod
        leftover = self._devices.extended_claims.get(pod.uid)
        if leftover is not None and leftover not in uids:
            await self._unreserver.discard(leftover, lambda: self._cache.is_current(pending))
        if extended_claim is not None:
            key = f"{pod.namespace}/{extended_claim.name}"
            await self._writer.change(key, partial(self._extended_claim_step, pending, extended_claim))
            self._check(pending, {key: ""})
        names_old_claim = pending.extended_claim and f"{pod.namespace}/{pending.extended_claim}" not in uids
        if extended_claim is not None or names_old_claim:
            named = extended_claim.pod_status if extended_claim else None
            status = {"extendedResourceClaimStatus": named}
            stored = await self._write_pod_status(pending, status, fence=bool(pending.extended_claim))
            if named and stored and not stored.status.extended_resource_claim_status:
                raise _not_kept("the claim for its extended resources", "DRAExtendedResource")
            return False
        for key, uid in uids.items():
            self._check(pending, uids)
            await self._writer.change(key, partial(self._reserve_step, pending, key, uid, pod.allocations[key]))
        self._check(pending, uids)
        return await self._record_node_resources(pending, {key.partition("/")[2]: pod.allocations[key] for key in uids})

    async def _record_node_resources(self, pending: PendingPod, allocations: dict[str, Allocation]) -> bool:
        """Have the pod's status say what its devices take of its node. Returns True if it says so already."""
        references, devices = self._cache.state.claims_of(pending.ref.uid), self._cache.engine.view.devices
        wanted = node_resources.write_status(references.requests.containers, references.users, allocations, devices)
        if references.requests.has_recorded(wanted):
            return True
        stored = await self._write_pod_status(pending, wanted)
        if stored and not node_resources.PodRequests.of(stored).has_recorded(wanted):
            raise _not_kept("what its devices take of the node", "DRANodeAllocatableResources")
        return False

    def _check(self, pending: PendingPod, uids: dict[str, str]) -> None:
        """Raise if the placement is out of date, or if another claim has one of its devices.

        The API server lets two claims hold one device. Ours gives way, since its pod has not started.
        """
        if not self._cache.is_current(pending):
            raise _Superseded
        if key := next(filter(self._cache.engine.view.is_contested, uids), None):
            raise PreBindFailed(f"a device of the claim {key} was given to another claim as well; ours is withdrawn")

    def _extended_claim_step(
        self, pending: PendingPod, extended_claim: ExtendedResourceClaim, claim: ResourceClaim | None
    ) -> Write | None:
        self._check(pending, {})
        if claim is None:
            return Write("POST", extended_claim.manifest)
        key = f"{pending.ref.namespace}/{extended_claim.name}"
        if self._devices.extended_claims.get(pending.ref.uid) != key:
            raise PreBindFailed(f"the claim {key} exists, and was not made for this pod")
        return self._reserve_step(pending, key, claim.metadata.uid, extended_claim.allocation, claim)

    def _reserve_step(
        self, pending: PendingPod, key: str, uid: str, allocation: Allocation, claim: ResourceClaim | None
    ) -> Write | None:
        self._check(pending, {})
        if claim is None or claim.metadata.uid != uid or claim.metadata.deletion_timestamp:
            raise PreBindFailed(f"the claim {key} was deleted")
        status: Json = {}
        ours = self._consumer(pending, key)
        if claim.status.allocation is not None:
            has = {(result.driver, result.pool, result.device) for result in claim.status.allocation.devices.results}
            if has != {result.device for result in allocation.results}:
                raise PreBindFailed(f"the claim {key} was allocated by another scheduler")
            if any(consumer.uid in (pending.ref.uid, ours["uid"]) for consumer in claim.status.reserved_for):
                return None
        elif FINALIZER not in claim.metadata.finalizers:
            return Write("PATCH", {"metadata": {"finalizers": [*claim.metadata.finalizers, FINALIZER]}})
        else:
            devices = self._cache.engine.view.devices
            requests = {name for request in claim.spec.devices.requests for name in sub_requests(request)}
            if gone := [r.device for r in allocation.results if r.device not in devices or r.request not in requests]:
                raise PreBindFailed(f"the device {gone[0]} is no longer offered")
            status["allocation"] = write_allocation(claim, allocation, devices, self._devices.classes, writes.now())
        status["reservedFor"] = [*msgspec.to_builtins(claim.status.reserved_for), ours]
        return Write("PATCH", {"status": status}, "/status")

    def _consumer(self, pending: PendingPod, key: str) -> dict[str, str]:
        """Who the claim is reserved for: the pod, or its PodGroup if that has the claim too."""
        if key not in pending.pod.group_claims:
            return {"resource": "pods", "name": pending.ref.name, "uid": pending.ref.uid}
        if (membership := self._cache.state.membership_of(pending.ref.uid)) is None:
            raise PreBindFailed(f"the PodGroup that has the claim {key} was deleted")
        ref, uid = membership.group.ref, membership.group.uid
        return {"apiGroup": ref.kind.group, "resource": ref.kind.plural, "name": ref.name, "uid": uid}

    async def _write_pod_status(
        self, pending: PendingPod, status: Mapping[str, object], *, fence: bool = False
    ) -> corev1.Pod | None:
        """Return the pod as stored. Without `fence`, one whose fields are dropped keeps its version and backoff."""
        self._context.check_may_write()
        try:
            return decode(await writes.record_claims(self._context.api, pending.ref, status, fence=fence), corev1.Pod)
        except ApiError as error:
            if not error.is_outdated:  # or else another version of the pod is on its way
                raise
            return None

    async def _await_devices(self, pending: PendingPod, uids: dict[str, str]) -> None:
        """Wait until the binding conditions of every allocated device are met."""
        started, reported = time.time(), False
        for key, uid in uids.items():
            while True:
                self._check(pending, uids)
                claim = self._devices.claims.get(key)
                if claim is None or claim.metadata.uid != uid or claim.status.allocation is None:
                    raise PreBindFailed(f"the claim {key} lost its devices")
                if not (unmet := ", ".join(unmet_conditions(claim))):
                    break
                since = claim.status.allocation.allocation_timestamp
                if time.time() > (seconds(since) if since else started) + self._timeout:
                    raise PreBindFailed(f"the claim {key} still lacked {unmet} after {self._timeout:g} seconds")
                if not reported:
                    if await nominate_while_waiting(self._context, pending):
                        raise _Superseded
                    reported = True
                    self._pod_status.notify(pending.ref, "BindingConditionsPending", f"Waiting for {unmet}")
                await wait(self._cache.next_change(key), _RECHECK_SECONDS)

"""Binds a placement's PersistentVolumeClaims, and waits for them without delaying any other pod."""

import asyncio
import logging
import time
from collections.abc import Callable

from aliquot.kube.api import ApiError
from aliquot.kube.serving import wait
from aliquot.manifests.api import kinds
from aliquot.manifests.core import volumes
from aliquot.model.selectors import matches_node_terms
from aliquot.scheduler.binding.binder import PreBindFailed
from aliquot.scheduler.cache.assume_cache import PendingPod
from aliquot.scheduler.context import Context
from aliquot.scheduler.status.nominations import nominate_while_waiting
from aliquot.scheduler.status.pods import PodStatusWriter

log = logging.getLogger(__name__)

_LEAST_GAP_SECONDS = 0.1
_CONCURRENT_WRITES = 16


class VolumeBinder:
    def __init__(self, context: Context, pod_status: PodStatusWriter) -> None:
        self._context = context
        self._cache = context.cache
        self._pod_status = pod_status
        self._known = context.cache.state.volumes
        self._timeout = context.settings.wait_seconds
        self._writes = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._next_sync = asyncio.Event()

    async def sync(self) -> None:
        """Have every pod that waits for its volumes check them again now, and then pause, to bound that work."""
        self._next_sync.set()
        self._next_sync = asyncio.Event()
        await asyncio.sleep(_LEAST_GAP_SECONDS)

    def submit(self, pending: PendingPod, then: Callable[[PendingPod], None], tasks: asyncio.TaskGroup) -> None:
        assert pending.assumed is not None
        if pending.assumed.pod.volumes:
            tasks.create_task(self._pre_bind(pending, pending.assumed.node, pending.assumed.pod.volumes, then))
        else:
            then(pending)

    async def _pre_bind(
        self, pending: PendingPod, node: str, chosen: dict[str, str], then: Callable[[PendingPod], None]
    ) -> None:
        deadline = time.monotonic() + self._timeout
        written_over: dict[str, str] = {}  # by claim: the version of the object that was last written for it
        try:
            if await nominate_while_waiting(self._context, pending):
                return
            self._pod_status.notify(pending.ref, "WaitingForVolumes", f"Waiting on {node} for {', '.join(chosen)}")
            while self._cache.is_current(pending):
                next_sync = self._next_sync
                waiting = [
                    key for key, name in chosen.items() if not await self._bind_claim(key, name, node, written_over)
                ]
                if not waiting and self._cache.is_current(pending):
                    then(pending)
                    return
                if waiting and time.monotonic() > deadline:
                    raise PreBindFailed(f"the volume claim {waiting[0]} was not bound within {self._timeout:g} seconds")
                await wait(next_sync, deadline - time.monotonic())
        except (PreBindFailed, ApiError) as error:
            log.warning("volumes not bound", extra={"pod": pending.pod.key, "error": str(error)})
            self._cache.fail(pending, str(error))
        except Exception as error:
            self._cache.park(pending, error)

    async def _bind_claim(self, key: str, name: str, node: str, written_over: dict[str, str]) -> bool:
        """Make the next write that the claim needs. Returns True once it is bound.

        `name` is its volume, or empty for one that is to be provisioned.
        """
        claim = self._known.claims.get(key)
        if claim is None or claim.metadata.deletion_timestamp:
            raise PreBindFailed(f"the volume claim {key} was deleted")
        meta = claim.metadata
        if claim.spec.volume_name:
            return self._is_accessible(claim.spec.volume_name, node) and volumes.is_bound(claim)
        if not name:
            selected = meta.annotations.get(volumes.SELECTED_NODE)
            was_cleared = not selected and written_over.get(key, meta.resource_version) != meta.resource_version
            if was_cleared or selected not in (None, node):
                raise PreBindFailed(f"the volume of the claim {key} could not be made on {node}")
            if selected:
                written_over.setdefault(key, "")
            elif key not in written_over:
                path = f"/api/v1/namespaces/{meta.namespace}/{kinds.VOLUME_CLAIM.plural}/{meta.name}"
                if await self._patch(path, meta.resource_version, {volumes.SELECTED_NODE: node}, {}):
                    written_over[key] = meta.resource_version
            return False
        volume = self._known.volumes.get(name)
        owner = volume.spec.claim_ref if volume else None
        if volume is None or (owner and ((owner.namespace, owner.name) != (meta.namespace, meta.name))):
            raise PreBindFailed(f"the volume {name} is gone, or was given to another claim")
        if not (owner and owner.uid) and written_over.get(key) != volume.metadata.resource_version:
            reference = {"apiVersion": "v1", "kind": kinds.VOLUME_CLAIM.name}
            reference |= {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid}
            annotations = {} if owner else {volumes.BOUND_BY_CONTROLLER: "yes"}
            written_over[key] = version = volume.metadata.resource_version
            path = f"{kinds.VOLUME.path('v1')}/{name}"
            await self._patch(path, version, annotations, {"spec": {"claimRef": reference}})
        return False

    def _is_accessible(self, name: str, node_name: str) -> bool:
        """Whether the volume has been seen. Raises PreBindFailed if its node affinity excludes the node."""
        volume, node = self._known.volumes.get(name), self._cache.engine.view.node(node_name)
        if volume is None:
            return False
        affinities = volumes.read_volume(volume, None).node_affinity
        if node is None or not all(matches_node_terms(terms, node.name, node.labels) for terms in affinities):
            raise PreBindFailed(f"the volume {name} is out of reach of {node_name}")
        return True

    async def _patch(self, path: str, version: str, annotations: dict[str, str], rest: dict[str, object]) -> bool:
        """Patch this version of an object. Returns False if the object has changed meanwhile."""
        patch = {"metadata": {"resourceVersion": version, "annotations": annotations}} | rest
        async with self._writes:
            self._context.check_may_write()
            try:
                await self._context.api.request("PATCH", path, patch)
            except ApiError as error:
                if not error.is_outdated:
                    raise
                return False
        return True

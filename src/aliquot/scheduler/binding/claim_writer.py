"""Changes ResourceClaims, one write at a time for each.

Every write names the version that the watch last showed, and the next waits until the watch shows a newer one. So a
conflict needs no handling of its own, and once a change is done the engine has seen every write that came before it.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

from aliquot.kube.api import NO_ANSWER, ApiError
from aliquot.kube.serving import wait
from aliquot.kube.watch import version_of
from aliquot.kube.writes import BIND_SECONDS, FENCE
from aliquot.manifests.api import kinds
from aliquot.manifests.api.resourcev1 import ResourceClaim
from aliquot.manifests.dra.allocation_status import Json
from aliquot.scheduler.context import Context

_MOST_WRITES = 12  # for one change
_CONCURRENT_WRITES = 32
_INVALID = 422


class Write(NamedTuple):
    method: str
    body: Json
    subresource: str = ""


Step = Callable[[ResourceClaim | None], Write | None]  # the next write that the claim needs, if any


class ClaimWriter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.cache
        self._claims = context.cache.state.devices.claims
        self._writes = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._written_over: dict[str, str] = {}  # the version that the last write named, until another is seen

    async def change(self, key: str, step: Step) -> None:
        """Make the writes that `step` asks for, until it asks for none. Raises ApiError, and whatever `step` raises."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            for _ in range(_MOST_WRITES):
                is_settled = await self._catch_up(key)
                async with self._writes:
                    if (write := (step if is_settled else _fence_step)(self._claims.get(key))) is None:
                        return
                    await self._send(key, write)
        raise ApiError(NO_ANSWER, f"the claim {key} was not written in {_MOST_WRITES} tries")

    async def fence(self, key: str) -> None:
        """Move the claim past its present version, so that a write that is still on its way can no longer land."""
        old = self._version(key)
        await self.change(key, lambda claim: _fence_step(claim) if self._version(key) == old else None)

    def _version(self, key: str) -> str:
        return self._claims[key].metadata.resource_version if key in self._claims else ""

    async def _catch_up(self, key: str) -> bool:
        """Wait for the watch to show the last write to the claim. Returns False if that write may yet land."""
        old = self._written_over.get(key)
        if self._version(key) == old:
            # By then the API server has abandoned a write that it has not carried out, if that has reached it.
            await wait(self._cache.next_change(key), BIND_SECONDS + 1)
        if self._version(key) == old and await self._stored_version(key) != old == self._version(key):
            raise ApiError(NO_ANSWER, f"the watch of ResourceClaims has not shown the last write to {key}")
        if old and self._version(key) == old:
            return False
        self._written_over.pop(key, None)
        self._context.in_doubt.resolve(key)
        return True

    async def _stored_version(self, key: str) -> str:
        try:
            return version_of(await self._context.api.get(_path(key), seconds=BIND_SECONDS))
        except ApiError as error:
            if error.status != 404:
                raise
            return ""

    async def _send(self, key: str, write: Write) -> None:
        self._context.check_may_write()
        path, body = _path(key) + write.subresource, write.body
        if write.method == "POST":
            path = path.rpartition("/")[0]
        else:
            known = {"uid": self._claims[key].metadata.uid, "resourceVersion": self._version(key)}
            meta = body.get("metadata")
            named = known | meta if isinstance(meta, dict) else known
            body = {"preconditions": known} if write.method == "DELETE" else body | {"metadata": named}
        was_unsettled = key in self._written_over
        self._written_over[key] = self._version(key)
        try:
            with self._context.in_doubt.sending(key):
                await self._request(write.method, path, body)
        except ApiError as error:
            if error.is_definite and not error.is_outdated:
                if not was_unsettled:
                    del self._written_over[key]
                raise

    async def _request(self, method: str, path: str, body: Json) -> None:
        limit, seconds = {"timeout": f"{BIND_SECONDS}s"}, BIND_SECONDS + 1
        try:
            await self._context.api.request(method, path, body, params=limit, seconds=seconds)
        except ApiError as error:
            if method != "PATCH" or error.status != _INVALID or "field is immutable" not in str(error):
                raise
            from aliquot.kube.verbatim import patch_claim  # few clusters need protobuf loaded

            await patch_claim(self._context.api, path, body, limit, seconds)


def _fence_step(claim: ResourceClaim | None) -> Write | None:
    if claim is None:
        return None
    return Write("PATCH", {"metadata": {"annotations": {FENCE: claim.metadata.resource_version}}})


def _path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/apis/{kinds.CLAIM.group}/v1/namespaces/{namespace}/{kinds.CLAIM.plural}/{name}"

"""Keeps up with one collection: a paged list, then a watch, and a new list when the watch has expired."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from aliquot.kube.api import NO_ANSWER, Api, ApiError, Silence
from aliquot.kube.turns import in_turns

log = logging.getLogger(__name__)

_PAGE = 500
_GONE = 410
_WATCH_SECONDS = 240
_SILENT_SECONDS = 150  # the connection may be dead; but a collection that nothing changes may get no bookmarks either
_MAX_BACKOFF = 8.0


class Collection(NamedTuple):
    path: str
    field_selector: str = ""
    optional: bool = False  # if it is missing or forbidden, carry on without it


NODES = Collection("/api/v1/nodes")
PODS = Collection("/api/v1/pods", "status.phase!=Failed")  # one that succeeded still counts toward its gang


class _Meta(Struct, rename="camel"):
    uid: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Head(Struct):
    metadata: _Meta = msgspec.field(default_factory=_Meta)
    code: int = 0  # these two are set on the Status of an ERROR event
    message: str = ""


class Page(Struct):
    metadata: _Meta
    items: list[Raw] | None


class _Event(Struct):
    type: str
    object: Raw


_decode_head = msgspec.json.Decoder(_Head).decode
_decode_event = msgspec.json.Decoder(_Event).decode


def version_of(reply: bytes) -> str:
    """Return the resourceVersion of the object that a request returned."""
    try:
        return _decode_head(reply).metadata.resource_version
    except msgspec.DecodeError as error:
        raise ApiError(NO_ANSWER, f"not a Kubernetes object: {error}") from None


async def pages(api: Api, collection: Collection, size: int = _PAGE) -> AsyncIterator[Page]:
    """List a collection in pages. No resourceVersion is sent, so the list shows every write that was done before it."""
    params = {"limit": str(size), "fieldSelector": collection.field_selector}
    while True:
        try:
            page = msgspec.json.decode(await api.get(collection.path, params), type=Page)
        except msgspec.DecodeError as error:
            raise ApiError(NO_ANSWER, f"GET {collection.path}: not a Kubernetes list: {error}") from None
        yield page
        if not page.metadata.next_page:
            return
        params["continue"] = page.metadata.next_page


async def items(api: Api, collection: Collection) -> list[Raw]:
    return [item async for page in pages(api, collection) for item in page.items or ()]


class Reflector:
    """Lists and watches a collection, as client-go's Reflector does.

    It calls `changed` with each version of an object, oldest first, and `gone` with the UID of one that left.
    """

    def __init__(
        self, api: Api, collection: Collection, changed: Callable[[Raw], None], gone: Callable[[str], None]
    ) -> None:
        self.synced = asyncio.Event()
        self._api = api
        self._collection = collection
        self._changed = changed
        self._gone = gone
        self._known: set[str] = set()
        self._version = ""

    async def run(self) -> None:
        backoff = 0.1
        while True:
            before = self._version
            try:
                await (self._watch() if self._version else self._list())
            except Silence:  # if the server is gone, the next watch says so
                backoff = 0.1
                continue
            except (ApiError, msgspec.DecodeError) as error:
                if isinstance(error, ApiError) and error.status == _GONE:
                    self._version = ""
                if isinstance(error, ApiError) and error.status in (403, 404) and self._collection.optional:
                    self._version = ""
                    self.synced.set()
                log.warning("watch interrupted", extra={"path": self._collection.path, "error": str(error)})
            if self._version and self._version != before:
                backoff = 0.1
            else:
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, _MAX_BACKOFF)

    def forget_all(self) -> None:
        while self._known:
            self._gone(self._known.pop())

    async def _list(self) -> None:
        """Each page is asked for before the last is read, so that the server prepares it meanwhile."""
        listed, paged = set(), pages(self._api, self._collection)
        following = asyncio.ensure_future(anext(paged))
        try:
            while True:
                page = await following
                if page.metadata.next_page:
                    following = asyncio.ensure_future(anext(paged))
                async for item in in_turns(page.items or ()):
                    uid = _decode_head(item).metadata.uid
                    listed.add(uid)
                    self._known.add(uid)
                    self._changed(item)
                if not page.metadata.next_page:
                    break
        finally:
            following.cancel()
        for uid in self._known - listed:
            self._gone(uid)
        self._known = listed
        self._version = page.metadata.resource_version
        self.synced.set()

    async def _watch(self) -> None:
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_SECONDS + random.randrange(_WATCH_SECONDS)),
            "fieldSelector": self._collection.field_selector,
        }
        async with aclosing(self._api.stream(self._collection.path, params, silent_seconds=_SILENT_SECONDS)) as chunks:
            rest = b""
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(_decode_event(line))

    def _apply(self, event: _Event) -> None:
        head = _decode_head(event.object)
        if event.type == "ERROR":
            # Whatever the server objects to, a new list gets past it.
            raise ApiError(_GONE, f"{head.code} {head.message}")
        if event.type == "DELETED":
            self._known.discard(head.metadata.uid)
            self._gone(head.metadata.uid)
        elif event.type != "BOOKMARK":
            self._known.add(head.metadata.uid)
            self._changed(event.object)
        self._version = head.metadata.resource_version

"""Notes when each pod is seen bound, and checks afterwards that the binds were right.

It watches in protobuf, as kube-scheduler does. The API server encodes an event once for all the watchers of a format,
so being watched costs the peer no more than it costs Aliquot.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aliquot.kube import watch
from aliquot.kube.api import PROTOBUF, Api
from aliquot.kube.protobuf import message_classes
from bench.live.testbed import Object, Testbed
from tests.support.builders.objects import GRANTS
from tests.support.cluster import PODS

CARDS = 8
CARD_MIB = 81000
_BOUND = "spec.nodeName!="
_LONGEST_STALL = 120
_MAGIC = b"k8s\0"
_CLASSES = message_classes(
    {
        "Event": {"type": (1, "string"), "object": (2, "Wrapped")},
        "Wrapped": {"raw": (1, "bytes")},
        "Envelope": {"pod": (2, "Pod")},
        "Pod": {"metadata": (1, "Meta")},
        "Meta": {"name": (1, "string"), "version": (6, "string")},
    }
)


class BindingWatcher:
    def __init__(self, version: str) -> None:
        self.bound_at: dict[str, float] = {}
        self._version = version
        self._rest = b""
        self._changed = asyncio.Event()

    async def until(self, count: int) -> None:
        while len(self.bound_at) < count:
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), _LONGEST_STALL)
            except TimeoutError:
                sys.exit(f"only {len(self.bound_at)} of {count} pods were bound")

    async def follow(self, api: Api) -> None:
        while True:
            self._rest = b""
            params = {"watch": "true", "fieldSelector": _BOUND, "resourceVersion": self._version}
            async for chunk in api.stream(PODS, params, silent_seconds=3600, media_type=PROTOBUF):
                self._take(self._rest + chunk)

    def _take(self, frames: bytes) -> None:
        """Each frame is an event, after four bytes that give its length."""
        now, at = time.monotonic(), 0
        while (end := at + 4 + int.from_bytes(frames[at : at + 4])) <= len(frames):
            event, at = _CLASSES["Event"].FromString(frames[at + 4 : end]), end
            if event.type == "ERROR":
                sys.exit(f"the watch failed: {event.object.raw!r}")
            meta = _CLASSES["Envelope"].FromString(event.object.raw.removeprefix(_MAGIC)).pod.metadata
            self._version = meta.version
            self.bound_at.setdefault(meta.name, now)
        self._rest = frames[at:]
        self._changed.set()


@asynccontextmanager
async def watch_bindings(api: Api) -> AsyncIterator[BindingWatcher]:
    page = await anext(watch.pages(api, watch.Collection(PODS), size=1))
    watcher = BindingWatcher(page.metadata.resource_version)
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(watcher.follow(api))
        yield watcher
        following.cancel()


async def seconds_to_bind(testbed: Testbed, watcher: BindingWatcher, pod: Object) -> float:
    """Create a pod, and time it until it is seen bound. No other pod may be bound meanwhile."""
    began, count = time.monotonic(), len(watcher.bound_at)
    await testbed.create(pod)
    await watcher.until(count + 1)
    return watcher.bound_at[pod["metadata"]["name"]] - began


async def check(testbed: Testbed, bound: int, *, granted: bool) -> None:
    """Check that so many pods are bound, and that no node is overfull, nor any card if they were `granted` cards."""
    pods = await testbed.listed(PODS, _BOUND)
    if len(pods) != bound:
        sys.exit(f"{len(pods)} pods are bound, not {bound}")
    on_node, on_card = Counter[str](), Counter[str]()
    for pod in pods:
        node, limits = pod["spec"]["nodeName"], pod["spec"]["containers"][0]["resources"]["limits"]
        asked = [int(limits.get("nvidia.com/gpumem", CARD_MIB))] * int(limits["nvidia.com/gpu"])
        on_node[node] += sum(asked)
        if granted:
            grants = json.loads(pod["metadata"]["annotations"][GRANTS])["containers"]["main"]
            if [grant["memory_mib"] for grant in grants if grant["uuid"].startswith(f"GPU-{node}-")] != asked:
                sys.exit(f"{pod['metadata']['name']} asked for {asked} on {node}, and was granted {grants}")
            on_card.update({grant["uuid"]: grant["memory_mib"] for grant in grants})
    if max(on_node.values()) > CARDS * CARD_MIB or max(on_card.values(), default=0) > CARD_MIB:
        sys.exit(f"overfull: {on_node.most_common(1)}, {on_card.most_common(1)}")

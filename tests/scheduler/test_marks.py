"""The look at the running pods' marks."""

import asyncio
import json
from types import SimpleNamespace

from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.disruption.marks import PodMarker
from aliquot.scheduler.status import pods
from tests.support.builders.objects import granted, node, with_meta


def test_other_work_goes_on_while_a_new_leader_looks_at_every_pod(monkeypatch):
    cache, done = AssumeCache(Engine(EngineOptions()), frozenset({"aliquot"})), []
    cache.object_changed(kinds.NODE, json.dumps(with_meta(node("a", 16000), uid="a")).encode())
    for name in "xyz":
        cache.pod_changed(json.dumps(with_meta(granted(name, "a-0", 1000), uid=name)).encode())
    marker = PodMarker(SimpleNamespace(cache=cache, queue=SimpleNamespace(add=lambda _, uid: done.append(uid))))
    monkeypatch.setattr(pods, "_STRETCH_SECONDS", -1)

    async def other_work():
        done.append("other")

    async def both():
        await asyncio.gather(marker.sync(), other_work())

    asyncio.run(both())
    assert (sorted(done), done[1]) == (["other", "x", "y", "z"], "other")

"""Gives objects to a scheduler's cache, as its watches would."""

import json

from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.manifests.readers import known_kinds
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from tests.support.builders.objects import with_meta


def cache_of(objects):
    cache = AssumeCache(Engine(EngineOptions()), frozenset({"aliquot"}))
    deliver(cache, *objects)
    return cache


def deliver(cache, *objects, version="1"):
    """Each object's UID is its name."""
    for item in objects:
        raw = json.dumps(with_meta(item, uid=item["metadata"]["name"], resourceVersion=version)).encode()
        kind = known_kinds.find(item["apiVersion"], item["kind"])
        cache.pod_changed(raw) if kind is kinds.POD else cache.object_changed(kind, raw)
    cache.catch_up()

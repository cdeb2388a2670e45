"""Feeds the scheduler's cache as its watches would, for objects that the tests' API server is too old to store."""

import json

from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.manifests.readers import known_kinds
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from tests.support.builders.objects import with_meta


class Watched:
    def __init__(self):
        self.cache = AssumeCache(Engine(EngineOptions()), frozenset({"aliquot"}))
        self.evicted = []
        self._version = 0

    def set(self, *objects):
        for each in objects:
            kind = known_kinds.find(each["apiVersion"], each["kind"])
            self._version += 1
            uid = f"{kind.name}/{each['metadata']['name']}"
            raw = json.dumps(with_meta(each, uid=uid, resourceVersion=str(self._version))).encode()
            if kind is kinds.POD:
                self.cache.pod_changed(raw)
            else:
                self.cache.object_changed(kind, raw)

    def delete(self, kind, name):
        (self.cache.pod_gone if kind is kinds.POD else self.cache.object_gone)(f"{kind.name}/{name}")

    def decide(self):
        """Run a cycle, and return the node of each pod that it places."""
        self.cache.catch_up()
        _, decisions = self.cache.decide(100)
        self.evicted += [each.pod.name for plan in decisions.eviction_plans for each in plan.evictions]
        return {placement.pod.name: placement.node for placement in decisions.placements}

"""A pod that changes between its placement and its Binding, on the real cache and engine."""

import json

import pytest
from msgspec import Raw

from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from tests.support.builders.objects import node, pod, with_meta


@pytest.fixture
def cache():
    """One card, on which `first` is assumed."""
    cache = AssumeCache(Engine(EngineOptions(reserve_after=0)), frozenset({"aliquot"}))
    cache.object_changed(kinds.NODE, raw(node("n", 16000)))
    cache.pod_changed(raw(pod("first", gpu=1)))
    assert decide(cache) == ["first"]
    return cache


def raw(item, version="1"):
    item = with_meta(item, uid=item["metadata"]["name"], resourceVersion=version)
    return Raw(json.dumps(item | {"spec": item.get("spec", {}) | {"schedulerName": "aliquot"}}))


def decide(cache):
    cache.catch_up()
    return [pending.pod.name for pending in cache.decide(16)[0]]


def test_it_keeps_its_card_from_a_job_that_has_reserved_it_since(cache):
    cache.pod_changed(raw(pod("also", gpu=1)))
    assert decide(cache) == []
    assert [each.pods[0].name for each in cache.engine.view.reservations()] == ["also"]
    cache.pod_changed(raw(pod("first", gpu=1), version="2"))
    assert decide(cache) == ["first"]


def test_it_gives_the_card_up_if_it_no_longer_accepts_the_node(cache):
    cache.pod_changed(raw(pod("also", gpu=1)))
    cache.pod_changed(raw(pod("first", gpu=1, spec={"nodeSelector": {"zone": "b"}}), version="2"))
    assert decide(cache) == ["also"]

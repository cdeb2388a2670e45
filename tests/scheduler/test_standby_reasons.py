"""What a standby's dashboard says of waiting pods, beside the leader's."""

import asyncio
import json
import time

from aliquot.manifests.dialects import native
from aliquot.model.pods import Grant, Nomination
from aliquot.scheduler.dashboard.data import collect_data
from tests.support.builders.objects import granted, node, with_meta
from tests.support.builders.teams import asking, queue, running
from tests.support.caches import cache_of, deliver


def reported(built, message):
    return built | {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}}


def shown(cache, *, leads=False):
    cache.decide(100) if leads else cache.engine.follow(time.time())
    data = json.loads(asyncio.run(collect_data(cache, None, [], leads=leads)).plain)
    return [f"{row['reason']}: {row['message']}" for row in data["waiting"]], data["queues"]


def test_it_has_the_leaders_figures_and_fair_shares():
    objects = [node("a", 16000), queue("x", 0.5), queue("y", 0.5), running("kept", "a-0", "y", mib=7000)]
    objects += [
        running("ends", "a-0", "y", mib=1000),
        reported(asking("waits", "x", gpu=1, mem=15000), "GpuMemory: old"),
    ]
    leader, standby = cache_of(objects), cache_of(objects)
    for free in (8000, 9000):
        reasons, queues = shown(standby)
        assert (reasons, queues) == shown(leader, leads=True)
        assert f"the most free is {free} MiB" in reasons[0]
        assert "x holds 0 of its fair share of 0.5" in reasons[0]
        for cache in (leader, standby):
            cache.pod_gone("ends")


def test_it_keeps_a_reason_that_only_the_leader_can_know():
    message = "RoomReserved: the room that it fits in is reserved for default/old, which has waited long"
    assert shown(cache_of([node("a", 16000), reported(asking("small", gpu=1, mem=100), message)]))[0] == [message]


def test_it_follows_a_nomination_that_comes_and_goes():
    victim = with_meta(granted("victim", "a-0", 9000), deletionTimestamp="2100-01-01T00:00:00Z")
    standby = cache_of([node("a", 16000), victim, asking("urgent", gpu=1, mem=9000)])
    shown(standby)
    record = Nomination("a", {"main": (Grant("GPU-a-0", 9000, 0),)}, time.time() + 600)
    nominated = asking("urgent", gpu=1, mem=9000, annotations={native.NOMINATION: native.write_nomination(record)})
    nominated = reported(nominated, "WaitingForRoom: old")
    nominated["status"]["nominatedNodeName"] = "a"
    deliver(standby, nominated, version="2")
    assert "default/victim" in shown(standby)[0][0]
    deliver(standby, reported(asking("urgent", gpu=1, mem=9000), "GpuMemory: old"), version="3")
    assert "the most free is 7000 MiB" in shown(standby)[0][0]

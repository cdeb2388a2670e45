"""Small clusters in which evictions could go round for ever, or serve nobody, once the victims come back."""

import json
import random

from tests.support.builders.objects import GRANTS, node, owned_by, with_meta
from tests.support.builders.teams import STARTED, asking, kai_queue, queue
from tests.support.closed_loop.scenario import Restarts, Returns, Scenario

CARD = 80000
JUST_NOW = "2026-06-01T12:00:00Z"


def own_queue(name, quota, parent=None):
    return queue(name, quota, **({"parent": parent} if parent else {}))


def their_queue(name, quota, parent=None):
    return kai_queue(name, quota, **({"parentQueue": parent} if parent else {}))


def nodes(*counts):
    return [node(f"n{at}", *[CARD] * count, room={"cpu": 128}) for at, count in enumerate(counts)]


def replicas(name, in_queue, *places, since=STARTED, priority=0, **request):
    """A ReplicaSet's pods. Each runs on the cards that its place names, or waits if that is None."""
    pods = []
    for at, place in enumerate(places):
        built = asking(f"{name}-{at}", in_queue, priority=priority, **{"gpu": 1} | request)
        if place:
            mib, cores = request.get("mem", CARD), 0 if "mem" in request else 100
            grants = [{"uuid": f"GPU-{card}", "memory_mib": mib, "cores": cores} for card in place.split()]
            built["metadata"]["annotations"] = {GRANTS: json.dumps({"version": 1, "containers": {"main": grants}})}
            built["spec"]["nodeName"] = place.partition("-")[0]
            built["status"] = {"phase": "Running", "startTime": since}
        pods.append(owned_by(with_meta(built, creationTimestamp=since), "ReplicaSet", name))
    return pods


def preemption_undone_by_a_reclaim(make_queue):
    """If `urgent` preempts both `batch` pods, the queue a can reclaim the card that it was to get."""
    return [
        *nodes(2),
        make_queue("a", 1),
        make_queue("b", 0.5),
        *replicas("batch", "b", None, None, mem=40000, cpu=1),
        *replicas("serve", "a", None, None, None, mem=48000, cpu=1),
        *replicas("urgent", "b", None, priority=50, mem=48000, cpu=1),
    ]


def shares_that_shift_while_a_victim_is_away(make_queue):
    return [
        *nodes(4, 2, 1),
        make_queue("d0", 3.5),
        make_queue("d1", 0.5),
        make_queue("q0", 0.5, "d1"),
        make_queue("q1", 0.5, "d0"),
        make_queue("q2", 3, "d0"),
        *replicas("w0", "q0", "n2-0", "n0-0", mem=48000),
        *replicas("w2", "q0", "n0-1", None, mem=48000),
        *replicas("w5", "q1", "n2-0", "n2-0", "n0-0", "n0-0", "n0-1", mem=16000),
        *replicas("w7", "q2", "n1-0 n1-1", "n0-2 n0-3", gpu=2),
        *replicas("w1", "q1", None, mem=24000, since=JUST_NOW),
    ]


def reclaim_by_share_undone_by_quota(make_queue):
    """d0 can reclaim because d1 is above its share, and then d1 because d0 is above its quota."""
    return [
        *nodes(2, 2),
        make_queue("d0", 1),
        make_queue("d1", 2),
        make_queue("q0", 1, "d1"),
        make_queue("q1", 1, "d1"),
        make_queue("q2", 1, "d0"),
        *replicas("w0", "q0", "n0-0", "n1-0", mem=48000),
        *replicas("w1", "q0", None, gpu=2),
        *replicas("w3", "q0", "n0-0", mem=20000, cpu=70),
        *replicas("w4", "q2", None, "n1-1", cpu=70),
        *replicas("w2", "q0", None, None, None, None, mem=20000, since=JUST_NOW),
    ]


def preemption_whose_card_another_queue_takes(make_queue):
    return [
        *nodes(2, 1),
        make_queue("q0", 0),
        make_queue("q3", 2),
        *replicas("w0", "q0", "n1-0", "n0-1", mem=60000),
        *replicas("w3", "q3", "n0-0", mem=60000),
        *replicas("w1", "q3", None, None, mem=40000, since=JUST_NOW),
        *replicas("w4", "q3", None, None, priority=50, mem=60000, since=JUST_NOW),
    ]


def reclaim_followed_by_a_small_pod_of_its_queue(make_queue):
    """`small` takes its queue above its quota, which must not expose `large` to its victim's replacement."""
    return [
        *nodes(2, 2),
        make_queue("a", 2),
        make_queue("b", 1.5),
        *replicas("old", "b", "n0-0", "n0-1", "n1-0", mem=48000),
        *replicas("large", "a", None, gpu=2, since=JUST_NOW),
        *replicas("small", "a", None, mem=24000, since=JUST_NOW),
    ]


CLUSTERS = [
    preemption_undone_by_a_reclaim,
    shares_that_shift_while_a_victim_is_away,
    reclaim_by_share_undone_by_quota,
    preemption_whose_card_another_queue_takes,
    reclaim_followed_by_a_small_pod_of_its_queue,
]


def variant(seed):
    """One of the clusters, with some quotas, kinds of queue, priorities and waiting slices changed."""
    rng = random.Random(seed)
    kinds = rng.choice([[own_queue], [their_queue], [own_queue, their_queue]])

    def make_queue(name, quota, parent=None):
        return rng.choice(kinds)(name, max(quota + rng.choice([-0.5, 0, 0, 0, 0.25, 0.5]), 0), parent)

    objects = rng.choice(CLUSTERS)(make_queue)
    for spec in (each["spec"] for each in objects if each["kind"] == "Pod"):
        limits = spec["containers"][0]["resources"]["limits"]
        if rng.random() < 0.15:
            spec["priority"] = rng.choice([0, 10, 50])
        if "nodeName" not in spec and "nvidia.com/gpumem" in limits and rng.random() < 0.25:
            limits["nvidia.com/gpumem"] = str(rng.choice([16000, 24000, 40000, 48000, 60000]))
    returns = rng.choice([Returns.AT_ONCE, Returns.LATE, Returns.BACKING_OFF])
    return Scenario.of(objects, rng.choice([Restarts.NEVER, Restarts.ALWAYS]), returns=returns)

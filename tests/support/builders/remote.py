"""Builders for Lupine servers and their pods, and for nodes with MIG instances."""

import json

from tests.support.builders.objects import A100, GRANTS, bare_node, container, node, pod
from tests.support.builders.teams import STARTED

ENDPOINT = "hami.io/lupine-endpoint"
RECORD = "hami.io/remote-gpu-devices-allocated"


def server(name, *cards, port="", address="192.0.2.1", labels=None, **rest):
    built = node(name, *cards, labels={"hami.io/lupine-server": port} | (labels or {}), **rest)
    built["status"]["addresses"] = [{"type": "InternalIP", "address": address}] * bool(address)
    return built


def remote(name="main", count=1, mib=None, **rest):
    """A container."""
    limits = {"nvidia.com/remote-gpu": count} | ({"nvidia.com/remote-gpu-memory": mib} if mib else {})
    return container(name, **limits, **rest)


def client(name, count=1, mib=None, *, queue=None, priority=None, group=None, annotations=None, **rest):
    annotations = (annotations or {}) | ({"pod-group-name": group} if group else {})
    labels, spec = {"aliquot.io/queue": queue} if queue else {}, {} if priority is None else {"priority": priority}
    return pod(name, remote("main", count, mib), labels=labels, annotations=annotations, spec=spec, **rest)


def using(name, held, on="client", **rest):
    record = json.dumps({"version": 1, "containers": {}, "remote_server": held})
    return client(name, on=on, annotations={GRANTS: record}, **rest) | {"status": {"startTime": STARTED}}


SIZES = {"1g.10gb": 10000, "2g.20gb": 20000, "3g.40gb": 40000, "7g.80gb": 79000}


def divided(name, index, *profiles, **card):
    """A card of 80000 MiB, for `node`."""
    instances = [
        {"uuid": f"MIG-{name}-{index}-{at}", "profile": profile, "memory_mib": SIZES[profile]}
        for at, profile in enumerate(profiles)
    ]
    return {"memory_mib": 80000, "instances": instances} | card


def mig_node(name, *cards):
    """Run by the agent."""
    profiles = [each["profile"] for card in cards if isinstance(card, dict) for each in card["instances"]]
    return node(name, *cards, room={f"nvidia.com/mig-{profile}": profiles.count(profile) for profile in profiles})


def plugin_mig_node(name, room, **labels):
    """Run by NVIDIA's plugin."""
    labels = {
        f"nvidia.com/{key}": str(value) for key, value in ({"gpu.product": A100.replace(" ", "-")} | labels).items()
    }
    return bare_node(name, labels=labels, room={f"nvidia.com/{key}": count for key, count in room.items()})

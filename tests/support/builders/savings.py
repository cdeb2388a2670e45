"""Builds pods with a history of GPU use, and runs `savings` on them."""

import json
from collections import Counter

from tests.support.builders.objects import owned_by, pod, with_meta
from tests.support.in_process import run
from tests.support.planning import NOW

END = int(NOW.timestamp())
HOUR = 3600


def used(name, mib, busy=10, *, hours=6, ago=0, container="main", uuid=None, namespace="default"):
    """DCGM's two series of one card, with a sample every five minutes. A list of values repeats."""
    labels = {"UUID": uuid or f"GPU-of-{name}", "namespace": namespace, "pod": name, "container": container}
    times = range(END - int((ago + hours) * HOUR) + 300, END - ago * HOUR + 1, 300)
    figures = {"DCGM_FI_DEV_FB_USED": mib, "DCGM_FI_DEV_GPU_UTIL": busy}
    cycles = {key: each if isinstance(each, list) else [each] for key, each in figures.items() if each is not None}
    return [
        {"metric": labels | {"__name__": key}, "values": [[t, str(cycle[t // 300 % len(cycle)])] for t in times]}
        for key, cycle in cycles.items()
    ]


def whole(name, on="a", **rest):
    """Running with one whole card, as kube-scheduler leaves it."""
    return pod(name, on=on, **({"gpu": 1} | rest))


def replica(deployment, suffix, built=None):
    name = f"{deployment}-5d8f7c9b6"
    built = with_meta(built or whole(""), name=f"{name}-{suffix}", labels={"pod-template-hash": "5d8f7c9b6"})
    return owned_by(built, "ReplicaSet", name)


def flat(items):
    return [each for item in items for each in (flat(item) if isinstance(item, list) else [item])]


def run_savings(folder, items, *flags):
    """`items` are objects and series, in lists of any depth."""
    items = flat(items)
    (folder / "cluster.json").write_text(json.dumps({"kind": "List", "items": [e for e in items if "kind" in e]}))
    result = [each for each in items if "metric" in each]
    reply = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    (folder / "history.json").write_text(json.dumps(reply))
    done = run("savings", folder / "cluster.json", folder / "history.json", "--now", NOW.isoformat(), *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Savings:
    """The JSON of an estimate. A container goes by its pod's name, followed by its own unless that is `main`."""

    def __init__(self, folder, items, *flags):
        self.json = json.loads(run_savings(folder, items, "-o", "json", *flags))
        self.containers = {
            f"{each['pod'].removeprefix('default/')}/{each['container']}".removesuffix("/main"): each
            for each in self.json["containers"]
        }
        self.placed = {each["pod"].removeprefix("default/"): each for each in self.json["placements"]}
        self.left = {name: left["reason"] for name, each in self.containers.items() if (left := each["left_alone"])}
        self.sizes = {name: (each["suggested_mib"], each["ceiling_mib"]) for name, each in self.containers.items()}

    @property
    def cards(self):
        """Now, repacked, right-sized and without idle pods, for the only model."""
        (model,) = self.json["models"]
        return tuple(model["cards"].values())

    def on_cards(self, amount):
        """Add up `amount(pod, grant)` on each card."""
        totals = Counter()
        for name, placed in self.placed.items():
            for grant in flat(list(placed["containers"].values())):
                totals[placed["node"], grant["uuid"], grant.get("index")] += amount(name, grant)
        return totals

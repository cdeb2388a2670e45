"""The cards that recorded GPU use needs with hard limits and with ceilings, and what each choice costs the pods.

Usage: ALIQUOT_USAGE=FOLDER python -m bench.elastic [--seeds N]
"""

import argparse
import json
import math
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from aliquot.agent.memory.lending import GRACE_SECONDS, Tenant, divide
from aliquot.cluster.plan.plan import make_plan
from aliquot.manifests.dialects import hami, native, nvidia
from aliquot.manifests.files.documents import Document
from aliquot.manifests.offline.inputs import Inputs
from aliquot.model.cards import Grant
from aliquot.model.policy import EngineOptions, Policy
from bench.report import Figures, middle, print_table, verdict

Use = Mapping[str, Sequence[int]]  # by NAMESPACE/POD, the MiB at each sample; 0 where the pod has none


class Sizing(NamedTuple):
    mib: Callable[[list[int]], float] | None  # from a pod's sorted earlier samples; None keeps its whole card
    has_ceiling: bool = False


WHOLE, PEAK, PEAK_PLUS_15 = "Whole cards", "Limit at the peak", "Limit at the peak plus 15%"
ELASTIC = "Grant at the peak, ceiling `card`"
SIZINGS = {
    WHOLE: Sizing(None),
    PEAK_PLUS_15: Sizing(lambda samples: samples[-1] * 1.15),
    PEAK: Sizing(max),
    ELASTIC: Sizing(max, has_ceiling=True),
    "Grant at the 95th percentile, ceiling `card`": Sizing(lambda s: s[len(s) * 95 // 100], has_ceiling=True),
    "Grant at the median, ceiling `card`": Sizing(lambda s: s[len(s) // 2], has_ceiling=True),
}


@dataclass
class Outcome:
    """Each list has a pod's name once for every sample at which that happened to it."""

    borrowed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    waited: list[str] = field(default_factory=list)  # for GRACE_SECONDS, inside its grant


class SharedCard:
    """One card's pods under the agent's rule. A borrower never trims, since a trace does not tell what is idle."""

    def __init__(self, size_mib: int, grants: Mapping[str, Grant], outcome: Outcome) -> None:
        self._fixed = {name: grant.memory_mib for name, grant in grants.items() if not grant.ceiling_mib}
        self._room = (size_mib - sum(self._fixed.values())) << 20
        self._tenants = {
            name: Tenant(grant.memory_mib << 20, grant.ceiling_mib << 20, held=0)
            for name, grant in grants.items()
            if grant.ceiling_mib
        }
        self._outcome = outcome

    def step(self, wanted_mib: Mapping[str, int]) -> None:
        """Bring each pod to the use of one sample, as far as it is allowed. One that is stopped is back by the next."""
        outcome = self._outcome
        outcome.refused += [name for name, mib in self._fixed.items() if wanted_mib[name] > mib]
        wanted = {name: wanted_mib[name] << 20 for name in self._tenants}
        asking = {name: _asking(tenant, wanted[name]) for name, tenant in self._tenants.items()}
        while (division := divide(self._room, asking)).short:
            assert division.victims, "memory is missing, and no borrower is to give it back"
            limits = {name: terms.limit for name, terms in division.terms.items()}
            outcome.waited += [name for name, t in asking.items() if t.owed and t.held + t.owed > limits[name]]
            outcome.stopped += division.victims
            for name in division.victims:
                wanted[name], asking[name] = 0, _asking(asking[name], 0)
        for name, tenant in asking.items():
            limit, booked, _ = division.terms[name]
            held = tenant.held + tenant.owed
            assert not tenant.owed or held <= limit, f"{name} is refused memory inside its grant"
            if tenant.wishes and wanted[name] > limit:
                outcome.refused.append(name)
            else:
                held = wanted[name]
            outcome.borrowed += [name] * (held > tenant.grant)
            self._tenants[name] = Tenant(tenant.grant, tenant.ceiling, held, booked)
        assert sum(tenant.held for tenant in self._tenants.values()) <= self._room, "the card is overfilled"


def _asking(tenant: Tenant, wanted: int) -> Tenant:
    """The tenant once it has freed what it no longer uses, and asked for what it lacks."""
    held = min(tenant.held, wanted)
    owed = max(min(wanted, tenant.grant) - held, 0)
    return tenant._replace(held=held, owed=owed, wishes=(wanted - held - owed,) if wanted > held + owed else ())


def read_use(path: Path) -> Use:
    """Read the memory in a Prometheus reply. A sample that is missing during a pod's life repeats the one before."""
    results = json.loads(path.read_bytes())["data"]["result"]
    series = {
        f"{each['metric']['namespace']}/{each['metric']['pod']}": dict(each["values"])
        for each in results
        if each["metric"]["__name__"] == "DCGM_FI_DEV_FB_USED"
    }
    times = sorted({time for values in series.values() for time in values})
    use: dict[str, list[int]] = {}
    for name, values in series.items():
        use[name], mib, last = [], 0, max(values)
        for time in times:
            mib = math.ceil(float(values.get(time, mib))) if time <= last else 0
            use[name].append(mib)
    return use


def _sized(pod: dict[str, Any], samples: list[int], sizing: Sizing, rank: int) -> dict[str, Any]:
    """The pod as its author would now write it. One with no samples keeps its whole card."""
    limits, annotations = {nvidia.GPU: "1"}, {}
    if samples and sizing.mib:
        limits[hami.MEMORY] = str(math.ceil(sizing.mib(samples)))
        annotations = {native.CEILING: "card"} if sizing.has_ceiling else {}
    meta = {key: pod["metadata"][key] for key in ("name", "namespace")}
    meta |= {"annotations": annotations, "creationTimestamp": datetime.fromtimestamp(rank, UTC).isoformat()}
    spec = {"containers": [{"name": "main", "resources": {"limits": limits}}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}


def run(objects: list[dict[str, Any]], use: Use, sizing: Sizing, policy: Policy, seed: int) -> Figures:
    """Size the pods by the first half of their use, plan them in a random order, and replay the second half."""
    length = len(next(iter(use.values())))
    pods = [each for each in objects if each["kind"] == "Pod"]
    sized = [each for each in objects if each["kind"] == "Node"]
    for rank, pod in enumerate(random.Random(seed).sample(pods, len(pods))):
        earlier = use["{namespace}/{name}".format_map(pod["metadata"])][: length // 2]
        sized.append(_sized(pod, sorted(filter(None, earlier)), sizing, rank))
    inputs = Inputs(lambda text: print(f"warning: {text}", file=sys.stderr))
    inputs.add(Document("cluster.json", each["apiVersion"], each["kind"], each) for each in sized)
    plan = make_plan(inputs, datetime.fromtimestamp(len(pods), UTC), EngineOptions(policy, evictions=False))
    assert not plan.pending, plan.pending[0].message

    on_card: defaultdict[str | None, dict[str, Grant]] = defaultdict(dict)
    for placement in plan.placements:
        (grant,) = placement.grants["main"]
        on_card[grant.uuid][placement.pod.key] = grant
    sizes = {card.uuid: card.memory_mib for node in plan.view.nodes() for card in node.cards}
    outcome = Outcome()
    for uuid, grants in on_card.items():
        card = SharedCard(sizes[uuid], grants, outcome)
        for at in range(length // 2, length):
            card.step({name: use[name][at] for name in grants})
    return {
        "Cards": len(on_card),
        "Pods that fail": len({*outcome.refused, *outcome.stopped}),
        "Pods that borrow": len(set(outcome.borrowed)),
        "Samples refused": len(outcome.refused),
        "Borrowers stopped": len(outcome.stopped),
        "Owners' waits in all, s": len(outcome.waited) * GRACE_SECONDS,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(1, parser.parse_args().seeds + 1)
    if "ALIQUOT_USAGE" not in os.environ:
        print("skipped: ALIQUOT_USAGE is not set; docs/elastic.md says what its folder holds")
        return 0
    folder = Path(os.environ["ALIQUOT_USAGE"])
    objects, use = json.loads((folder / "cluster.json").read_bytes())["items"], read_use(folder / "history.json")
    met = []
    for policy in (Policy.BINPACK, Policy.DEFAULT):
        rows = {name: [run(objects, use, sizing, policy, seed) for seed in seeds] for name, sizing in SIZINGS.items()}
        print_table(f"{len(use)} pods, `{policy}`", rows)
        cards, fail = ({name: middle(runs, key) for name, runs in rows.items()} for key in ("Cards", "Pods that fail"))
        met += [
            verdict("Ceilings take no more cards than limits at the peak", cards[ELASTIC] <= cards[PEAK]),
            verdict("Fewer pods fail than with limits at the peak plus 15%", fail[ELASTIC] < fail[PEAK_PLUS_15]),
        ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())

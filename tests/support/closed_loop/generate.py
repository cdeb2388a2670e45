"""Seeded random scenarios. Most are small and contended, because that is where circles of evictions are found."""

import itertools
import json
import random
from collections import Counter
from dataclasses import replace

from tests.support.builders import claims
from tests.support.builders.objects import A100, node, owned_by, pod, with_meta
from tests.support.builders.teams import kai_queue, pod_group, queue
from tests.support.closed_loop.books import Books
from tests.support.closed_loop.scenario import GRACE_SECONDS, NEVER, NodeDeath, Restarts, Returns, Scenario, Workload

STREAM_SECONDS = 7200
_NODE_CPU = 16


def random_scenario(seed):
    rng = random.Random(seed)
    has_stream = rng.random() < 0.08
    count = rng.choice([1, 1, 2] if has_stream else [1, 1, 1, 2, 2, 2, 3, 3, 3, 5])
    sizes = [2, 2, 4] if has_stream and count == 1 else [1, 2, 2] if has_stream else [1, 2, 2, 4]
    counts = [rng.choice(sizes) for _ in range(count)]
    if counts == [1] and rng.random() < 0.8:
        counts = [2]
    cards = sum(counts)
    nodes, has_claims = _nodes(rng, counts)
    queues, leaves = _queues(rng, cards)
    mix = _Mix(rng, leaves, has_claims, max(counts))
    if has_stream:
        workloads = [mix.stream("s", cards), mix.large("big", 60)]
        workloads += [mix.workload(f"w{at}", rng.choice([0, 300])) for at in range(rng.randint(0, 2))]
    else:
        # The first workloads fill the cluster, so that the later ones must evict. Some come while victims terminate.
        times, workloads = rng.choice([[300], [300, 300, 600], [300, 600, 900], [5, 20, 40, 300]]), []
        while sum(map(_rough_cards, workloads)) < cards and len(workloads) < 6:
            workloads.append(mix.workload(f"w{len(workloads)}", 0, is_early=True))
        for _ in range(rng.randint(1, 4)):
            workloads.append(mix.workload(f"w{len(workloads)}", rng.choice(times)))
    deaths = ()
    if count > 1 and rng.random() < 0.15:
        deaths = (NodeDeath(f"n{rng.randrange(count)}", rng.choice([100, 310, 600]), rng.choice([600, NEVER])),)
    restarts = rng.choices(list(Restarts), [85, 15, 0])[0]
    return Scenario((*nodes, *queues), tuple(sorted(workloads, key=lambda each: each.arrives)), deaths, restarts)


def idle_scenario(seed):
    """The seed's cluster, with pods that become idle and with idle policies. Those choices have their own stream."""
    scenario, rng = random_scenario(seed), random.Random(f"idle {seed}")

    def with_policy(each):
        if not (each["apiVersion"].startswith("aliquot.io") and rng.random() < 0.7):
            return each
        action = rng.choice([*["WhenNeeded"] * 4, "Always", "Always", "Never"])
        return each | {"spec": each["spec"] | {"idle": {"after": f"{rng.choice([60, 900, 1800])}s", "action": action}}}

    def idling(each):
        times = {"busy_for": rng.choice([0, 60, 900]), "idle_for": rng.choice([400, 1000, 2000, NEVER, NEVER])}
        return replace(each, **times) if rng.random() < 0.6 else each

    objects, workloads = tuple(map(with_policy, scenario.objects)), tuple(map(idling, scenario.workloads))
    return replace(scenario, objects=objects, workloads=workloads)


def late_scenario(seed, make=random_scenario):
    """The seed's cluster with no restarts, in which the pods of most workloads hang for 15 minutes at each eviction."""
    scenario, rng = make(seed), random.Random(seed)
    workloads = tuple(replace(each, exits_in=900) if rng.random() < 0.6 else each for each in scenario.workloads)
    return replace(scenario, workloads=workloads, restarts=Restarts.NEVER)


def model_scenario(seed):
    """The seed's cluster, with models of card, and with quotas and limits of them. Those have their own stream."""
    scenario, rng = random_scenario(seed), random.Random(f"models {seed}")
    books = Books(scenario.objects)
    names = rng.sample(["H100", "T4", "L4"], rng.choice([2, 2, 2, 3]))
    models = {name: names[at % len(names)] for at, name in enumerate(books.nodes)}
    cards = Counter(models[node.name] for node in books.nodes.values() for _ in node.cards)
    divided, parents = [each for each in cards if rng.random() < 0.8], {queue.parent for queue in books.queues.values()}

    def on_models(each):
        name = each["spec"].get("nodeName") or each["metadata"]["name"]
        if each["kind"] in ("Node", "ResourceSlice"):
            each = json.loads(json.dumps(each).replace(A100, f"NVIDIA {models[name]}"))
            return with_meta(each, labels=each["metadata"].get("labels", {}) | {"model": models[name]})
        if not each["apiVersion"].startswith("aliquot.io"):
            return each
        terms = {}
        for model in (model for model in divided if rng.random() < (0.2 if name in parents else 0.55)):
            terms[model] = {"quota": rng.randint(0, 2 * cards[model]) / 2}
            if rng.random() < 0.15:
                terms[model]["limit"] = terms[model]["quota"] + rng.choice([0, 0.5, 1])
        return each | {"spec": each["spec"] | {"models": terms}}

    def choosing(each):
        model, built = rng.choice(list(cards)), each.pod
        if rng.random() < 0.5:
            return each
        if each.claim or rng.random() < 0.3:
            return replace(each, pod=built | {"spec": built["spec"] | {"nodeSelector": {"model": model}}})
        if "nvidia.com/gpu" in built["spec"]["containers"][0]["resources"]["limits"]:
            built = with_meta(built, annotations=built["metadata"]["annotations"] | {"nvidia.com/use-gputype": model})
        return replace(each, pod=built)

    objects, workloads = tuple(map(on_models, scenario.objects)), tuple(map(choosing, scenario.workloads))
    return replace(scenario, objects=objects, workloads=workloads)


def endless_scenario(seed):
    """One cluster of 32 cards at which workloads arrive for ever. Each is deleted in the end, and no pod hangs on."""
    rng = random.Random(seed)
    nodes, _ = _nodes(rng, [8] * 4, claims_chance=1)
    queues = [queue("d0", 14), queue("q0", 8, parent="d0"), queue("q1", 6, limit=12, parent="d0")]
    queues += [queue("q2", 6, weight=2), kai_queue("q3", 4)]
    mix = _Mix(rng, ["q0", "q1", "q2", "q3"], has_claims=True, widest=2)
    mix.claims, mix.slices, mix.cpu, mix.gangs, mix.hangs = 0.05, 0.8, 0.03, 0.1, 0.005
    mix.services, mix.no_queue, mix.priorities, mix.returns = 0.1, 0.05, [0] * 12 + [50] * 7 + [100], list(Returns)

    def workloads():
        time = 0
        for at in itertools.count():
            # Most workloads find room. Now and then many come together, and contend for it.
            time += rng.choice([0, 0, 0, 20] if at % 400 < 15 else [0, 0, 600, 1200])
            workload = mix.workload(f"w{at}", time)
            replicas, exits_in = workload.replicas * rng.choice([1, 2, 2]), min(workload.exits_in, 900)
            yield replace(workload, replicas=replicas, deleted_after=1800, exits_in=exits_in)

    return Scenario((*nodes, *queues), workloads())


def _rough_cards(workload):
    limits = workload.pod["spec"]["containers"][0]["resources"]["limits"]
    return (
        workload.replicas * int(limits.get("nvidia.com/gpu", 1)) * int(limits.get("nvidia.com/gpumem", 70000)) / 70000
    )


def _nodes(rng, counts, claims_chance=0.15):
    """Nodes with so many cards, and whether a DRA driver also publishes some of them."""
    sizes = [80000] if rng.random() < 0.7 else [40000, 80000]
    has_claims = rng.random() < claims_chance
    objects = [claims.gpu_class()] if has_claims else []
    for at, count in enumerate(counts):
        name, size = f"n{at}", rng.choice(sizes)
        objects.append(node(name, *[size] * count, room={"cpu": _NODE_CPU}))
        if has_claims and (at == 0 or rng.random() < 0.7):
            objects.append(claims.resource_slice(name, *(claims.gpu(name, i, f"{size}Mi") for i in range(count))))
    return objects, has_claims


def _queues(rng, cards):
    """A tree of queues of one kind or both, and the names of its leaves."""
    if rng.random() < 0.05:
        return [], []
    kai_chance, has_extras = rng.choice([0, 0, 0, 1, 1, 0.5]), rng.random() < 0.5
    leaves = [f"q{at}" for at in range(rng.choice([1, 2, 2, 2, 2, 3, 3, 3, 4]))]
    departments = [f"d{at}" for at in range(rng.choice([0, 0, 0, 1, 2, 2]))]
    parents = {leaf: rng.choice([*departments, *departments, None]) for leaf in leaves}
    parents |= {name: None for name in departments if name in parents.values()}
    if "d0" in parents and "d1" in parents and rng.random() < 0.15:
        parents["d1"] = "d0"
    quotas = {leaf: rng.randint(0, max(2, 3 * cards // len(leaves))) / 2 for leaf in leaves}
    if rng.random() < 0.5:  # the quotas add up to the cluster, or nearly
        halves = rng.choices(leaves, k=2 * cards - rng.choice([0, 0, 1, 2]))
        quotas = {leaf: halves.count(leaf) / 2 for leaf in leaves}
    for name in reversed(departments):
        below = sum(quotas[child] for child, parent in parents.items() if parent == name)
        quotas[name] = below if rng.random() < 0.7 else rng.randint(0, 2 * cards) / 2
    built = []
    for name, parent in parents.items():
        weight, limit, spec = 1, None, {}
        if has_extras:
            weight = rng.choice([1, 1, 1, 2, 3, 0])
            limit = quotas[name] + rng.choice([0, 0.5, 1, 2]) if rng.random() < 0.3 else None
            spec = {"priority": 200} if rng.random() < 0.15 else {}
        if rng.random() < kai_chance:
            spec |= {"parentQueue": parent} if parent else {}
            built.append(kai_queue(name, quotas[name], weight, limit=-1 if limit is None else limit, **spec))
        else:
            spec |= {"parent": parent} if parent else {}
            built.append(queue(name, quotas[name], limit=limit, weight=weight, **spec))
    return built, leaves


class _Mix:
    """The kinds of workload in one cluster. Each cluster has only some of the features, so that they meet often."""

    def __init__(self, rng, leaves, has_claims, widest):
        self.rng, self.leaves = rng, leaves
        self.borrowers = rng.sample(leaves, (len(leaves) + 1) // 2)  # the queues of most early workloads
        self.widths = [1, 1, 1, 1, 2, 2, 4] if widest == 4 or rng.random() < 0.1 else [1, 1, widest]
        self.claims = 0.35 * has_claims
        self.slices = rng.choice([0, 0.6, 0.6, 0.9, 0.9, 0.9])
        self.cpu = rng.choice([0, 0, 0.4])
        self.gangs = rng.choice([0, 0, 0.4])
        self.hangs = rng.choice([0, 0, 0, 0, 0.4])
        self.services = rng.choice([1, 1, 1, 1, 0.7, 0.3])
        self.no_queue = rng.choice([0, 0, 0, 0.25]) if leaves else 1
        self.priorities = rng.choice([[0], [0, 0, 50], [0, 0, 50], [0, 10, 50, 100], [-10, 0, 0, 50]])
        self.returns = rng.choice([[Returns.AT_ONCE], [Returns.AT_ONCE], [Returns.LATE], list(Returns)])

    def workload(self, name, arrives, *, is_early=False):
        rng = self.rng
        replicas, group = rng.choice([1, 1, 2, 2, 3, 4]), None
        if rng.random() < self.gangs:
            replicas = rng.randint(2, 4)
            group = pod_group(name, rng.choice([replicas, rng.randint(1, replicas)]))
        limits, claim = self._request()
        priority, leaves = rng.choice(self.priorities), None
        if is_early and rng.random() < 0.7:
            priority, leaves = min(priority, rng.choice(self.priorities)), self.borrowers
        built = self._pod(name, limits, priority, group, leaves)
        returns, is_service = rng.choice(self.returns), rng.random() < self.services
        if returns is not Returns.NEVER or rng.random() < 0.5:
            service = "ReplicaSet" if returns is not Returns.LATE or rng.random() < 0.5 else "StatefulSet"
            built = owned_by(built, service if is_service and rng.random() < 0.85 else "Job", name)
        return Workload(
            built,
            replicas,
            claim,
            group,
            arrives,
            runs_for=NEVER if is_service else rng.choice([120, 600, 1200]),
            returns=returns,
            exits_in=rng.choice([900, NEVER]) if rng.random() < self.hangs else rng.choice([2, *[GRACE_SECONDS] * 3]),
        )

    def stream(self, name, cards):
        """Small jobs that keep every card busy, with one or two more always waiting."""
        limits, per_card = self.rng.choice([({"gpu": 1}, 1), ({"gpu": 1}, 1), ({"gpu": 1, "percent": 50}, 2)])
        built = owned_by(self._pod(name, limits, 0, None), "Job", name)
        replicas = cards * per_card + self.rng.randint(1, 2)
        return Workload(built, replicas, runs_for=1200, repeats_until=STREAM_SECONDS)

    def large(self, name, arrives):
        """A job that needs two cards at once."""
        group = pod_group(name, 2) if self.rng.random() < 0.4 else None
        count = 1 if group else 2
        claim = self._claim(count) if self.rng.random() < self.claims else None
        built = owned_by(self._pod(name, {} if claim else {"gpu": count}, 0, group), "Job", name)
        return Workload(built, 2 if group else 1, claim, group, arrives, runs_for=600)

    def _request(self):
        rng = self.rng
        cpu = {"cpu": rng.choice([4, 9, 9])} if rng.random() < self.cpu else {}
        if cpu and rng.random() < 0.15:
            return cpu, None
        if rng.random() < self.claims:
            return cpu, self._claim(rng.choice([1, 1, 2]))
        if rng.random() >= self.slices:
            return cpu | {"gpu": rng.choice(self.widths)}, None
        memory = {"mem": rng.choice([16000, 20000, 24000, 40000, 40000, 48000, 48000, 60000])}
        if rng.random() < 0.1:
            memory = {"percent": rng.choice([25, 50, 60])}
        cores = {"cores": rng.choice([30, 60])} if rng.random() < 0.1 else {}
        return cpu | memory | cores | {"gpu": 2 if rng.random() < 0.07 else 1}, None

    def _claim(self, count):
        return claims.claim("gpu", card=claims.exactly(count=count))

    def _pod(self, name, limits, priority, group, leaves=None):
        has_queue = self.rng.random() >= self.no_queue
        labels = {"aliquot.io/queue": self.rng.choice(leaves or self.leaves)} if has_queue else {}
        annotations = {"pod-group-name": name} if group else {}
        return pod(name, labels=labels, annotations=annotations, spec={"priority": priority}, **limits)

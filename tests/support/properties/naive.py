"""A slow, separate statement of the ledger's rules, for the engine to be checked against.

It shares no code with the product, and tries every assignment of containers to cards.
"""

import json
from itertools import combinations, product


def cards_of(node):
    return json.loads(node["metadata"]["annotations"]["aliquot.io/cards"])["cards"]


def gpu_request(container):
    """(cards, MiB as a function of the card's size, cores), or None."""
    limits = {key.removeprefix("nvidia.com/"): int(value) for key, value in container["resources"]["limits"].items()}
    if not limits.keys() & {"gpu", "gpumem", "gpumem-percentage", "gpucores"}:
        return None
    percent = limits.get("gpumem-percentage", 100)
    whole = "gpumem" not in limits and percent == 100
    cores = limits.get("gpucores", 100 if whole else 0)
    return limits.get("gpu", 1), lambda size: limits.get("gpumem") or size * percent // 100, cores


def all_containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def moments(pod):
    """Each set of containers that run at the same time."""
    sidecars = []
    for init in pod["spec"].get("initContainers", []):
        if init.get("restartPolicy") == "Always":
            sidecars.append(init)
        else:
            yield [*sidecars, init]
    yield sidecars + pod["spec"]["containers"]


def on_card(pod, assignment, card):
    """For each moment, the (MiB, cores) of each of the pod's containers on the card."""
    return [
        [
            (gpu_request(c)[1](card["memory_mib"]), gpu_request(c)[2])
            for c in moment
            if card["uuid"] in assignment.get(c["name"], ())
        ]
        for moment in moments(pod)
    ]


def held(residents, card):
    """(MiB, cores, containers) that pods hold on the card, each at its peak."""
    peaks = [
        (
            max(sum(mib for mib, _ in users) for users in times),
            max(sum(cores for _, cores in users) for users in times),
            max(map(len, times)),
        )
        for times in (on_card(pod, assignment, card) for pod, assignment in residents)
    ]
    return tuple(sum(peak[figure] for peak in peaks) for figure in range(3))


def cpu(pod):
    return max(sum(int(c["resources"]["limits"].get("cpu", 0)) for c in moment) for moment in moments(pod))


def allowed(node, residents, pod, assignment):
    """Whether the pod may take these cards, given as UUIDs by container name."""
    notes = pod["metadata"]["annotations"]
    if cpu(pod) + sum(cpu(other) for other, _ in residents) > int(node["status"]["allocatable"]["cpu"]):
        return False
    cards = {card["uuid"]: card for card in cards_of(node)}
    for container in all_containers(pod):
        mine = assignment.get(container["name"], ())
        if len(set(mine) & cards.keys()) != (gpu_request(container) or [0])[0]:
            return False
        if notes.get("nvidia.com/numa-bind") and len({cards[uuid]["numa"] for uuid in mine}) > 1:
            return False
    for card in cards.values():
        mib, cores, others = held(residents, card)
        for users in filter(None, on_card(pod, assignment, card)):
            alone = notes.get("hami.io/gpu-scheduler-policy") == "mutex" or any(c == 100 for _, c in users)
            if (
                not card["healthy"]
                or notes.get("nvidia.com/use-gputype", card["model"]) != card["model"]
                or mib + sum(m for m, _ in users) > card["memory_mib"]
                or cores + sum(c for _, c in users) > 100
                or cores == 100
                or others + len(users) > card["slots"]
                or (alone and others + len(users) > 1)
            ):
                return False
    return True


def fits(node, residents, pod):
    gpu_containers = [container for container in all_containers(pod) if gpu_request(container)]
    uuids = [card["uuid"] for card in cards_of(node)]
    return any(
        allowed(
            node,
            residents,
            pod,
            {container["name"]: mine for container, mine in zip(gpu_containers, choice, strict=True)},
        )
        for choice in product(*(combinations(uuids, gpu_request(container)[0]) for container in gpu_containers))
    )

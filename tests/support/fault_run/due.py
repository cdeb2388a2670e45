"""What the scheduler and the agents have yet to do, by the checker's books. Without faults, it must come to nothing."""

from tests.support.fault_run.books import (
    GANG,
    GANG_SIZE,
    RESIZE,
    asks,
    claims_of,
    devices_of,
    is_leaving,
    is_server,
    limits,
    name_of,
    node_of,
    notes,
    record,
    volume_claims_of,
)

REAL_AGENT = "example.com/real-agent"  # a node's label


def due(books):
    """Names, by what is due for them."""
    waiting = [pod for pod in books.pods.values() if not node_of(pod)]
    holders, nodes = books.holders(), books.objects["Node"]
    served = [pod for pod in holders if REAL_AGENT in nodes[node_of(pod)]["metadata"]["labels"]]
    found = {
        "partly bound": books.partly_bound,
        "fit but wait": [name_of(pod) for pod in waiting if _fits(books, pod)],
        "not running": [name_of(p) for p in holders if p.get("status", {}).get("phase") != "Running" or is_leaving(p)],
        "resize not answered": [name_of(pod) for pod in holders if RESIZE in notes(pod)],
        "resize not finished": [name_of(pod) for pod in served if "resize" in record(pod)],
        "placeholders for nobody": [] if waiting else books.objects["Placeholder"],
    }
    return {what: sorted(names) for what, names in found.items() if names}


def _fits(books, pod):
    if "remote-gpu" in limits(pod):
        servers = {name for name, node in books.objects["Node"].items() if is_server(node)}
        return bool(servers - books.held_servers().keys())
    if claims_of(pod):
        taken = {device for each in books.holders() for device in _devices(books, each)}
        offered = sum(len(each["spec"]["devices"]) for each in books.objects["ResourceSlice"].values())
        return bool(_devices(books, pod)) or len(taken) < offered
    if GANG not in notes(pod):
        return _have_cards(books, [pod])
    gang = books.gangs()[notes(pod)[GANG]]
    return len(gang) >= int(notes(pod)[GANG_SIZE]) and _have_cards(books, [each for each in gang if not node_of(each)])


def _devices(books, pod):
    return {device for name in claims_of(pod) for device in devices_of(books.objects["ResourceClaim"].get(name, {}))}


def _nodes_for(books, pod):
    selected = pod["spec"].get("nodeSelector", {}).items()
    with_volumes = set(filter(None, map(books.node_of_volume, volume_claims_of(pod))))
    return [
        name
        for name, node in books.objects["Node"].items()
        if selected <= node["metadata"]["labels"].items() and with_volumes <= {name} and not is_server(node)
    ]


def _have_cards(books, pods):
    """A gang's pods are alike, so if they fit at all, they fit one by one on the first card with room."""
    memory, cores, users = books.held()
    for pod in pods:
        count, mib, percent = asks(pod)
        for cards in map(books.cards.get, _nodes_for(books, pod)):
            roomy = [
                uuid
                for uuid, size in cards.items()
                if memory[uuid] + (mib or size) <= size and cores[uuid] + max(percent, 1) <= 100 and users[uuid] < 32
            ]
            if len(roomy) >= count:
                for uuid in roomy[:count]:
                    memory[uuid] += mib or cards[uuid]
                    cores[uuid] += percent
                    users[uuid] += 1
                break
        else:
            return False
    return True

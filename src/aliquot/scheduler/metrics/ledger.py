"""The ledger as Prometheus series."""

from collections.abc import Iterator, Sequence

from aliquot.cluster.messages.units import gpu_figures, model_figures
from aliquot.engine.view import EngineView
from aliquot.kube.turns import in_turns
from aliquot.manifests.dialects import lupine
from aliquot.manifests.metrics import hami, hami_scheduler, kai, remote
from aliquot.manifests.metrics.exposition import Exposition, column, values
from aliquot.manifests.metrics.hami_scheduler import NodeLoads
from aliquot.model.cards import ALL_CORES, CardMode
from aliquot.model.pods import Pod
from aliquot.model.queues import Amounts, QueueSummary

_NODES_PER_STEP = 32
_QUEUE_MEANINGS = {
    "quota": "Cards that the queue is guaranteed.",
    "limit": "The most cards that the queue may hold.",
    "fair_share": "Cards that are the queue's fair share.",
    "allocated": "Cards that the queue holds.",
    "requested": "Cards that the queue holds or waits for.",
}


async def ledger_page(view: EngineView | None, *, with_hami: bool) -> Exposition:
    """Read the ledger in short steps, between which it may change. All of one node's series are of one moment."""
    page = Exposition()
    if with_hami:
        hami.add_build_info(page)
    if view is None:
        return page
    async for nodes in in_turns(_node_batches(view)):
        _add_cards(page, nodes)
        if with_hami:
            hami_scheduler.add_nodes(page, nodes)
    usage = view.past_usage()
    async for figures in in_turns(view.queues()):
        _add_queue(page, figures, usage.get(figures.queue.name))
    holders: dict[str, list[Pod]] = {}
    for name, pod in view.holders(lupine.DRIVER):
        if not pod.state.is_reservation:
            holders.setdefault(name, []).append(pod)
    async for server, in_local_use in in_turns([(each, view.is_in_local_use(each.name)) for each in view.servers()]):
        remote.add_server(page, server, holders.get(server.name, ()), in_local_use=in_local_use, hami=with_hami)
    async for quota, load in in_turns(view.namespace_quotas() if with_hami else ()):
        hami_scheduler.add_quota(page, quota, load)
    return page


def _node_batches(view: EngineView) -> Iterator[list[NodeLoads]]:
    names = [node.name for node in view.nodes() if node.cards]
    for start in range(0, len(names), _NODES_PER_STEP):
        yield [
            NodeLoads(
                node.name,
                node.cards,
                view.actual_loads(node.name),
                [each for each in view.loads_on(node.name) if each[1] and not each[0].state.is_reservation],
            )
            for node in map(view.node, names[start : start + _NODES_PER_STEP])
            if node and not view.is_server(node.name)
        ]


def _add_cards(page: Exposition, nodes: Sequence[NodeLoads]) -> None:
    rows = [
        (node.name, card, load)
        for node in nodes
        for card, load in zip(node.cards, node.used, strict=True)
        if load.slots or card.mode is not CardMode.DIVIDED  # else its instances stand for it
    ]
    labels = {
        "node": column([node for node, _, _ in rows]),
        "index": column([str(card.index) for _, card, _ in rows]),
        "uuid": column([card.uuid or "" for _, card, _ in rows]),
        "model": column([card.model for _, card, _ in rows]),
    }
    offered = values([card.memory_mib << 20 or None for _, card, _ in rows])
    granted = values([load.memory_mib << 20 if card.memory_mib else None for _, card, load in rows])
    compute = values([load.cores / ALL_CORES for _, _, load in rows])
    containers = values([load.slots for _, _, load in rows])
    page.add_all("aliquot_gpu_memory_offered_bytes", "Memory that can be granted.", labels, offered)
    page.add_all("aliquot_gpu_memory_granted_bytes", "Memory that is granted.", labels, granted)
    page.add_all("aliquot_gpu_compute_granted_ratio", "Compute that is granted.", labels, compute)
    page.add_all("aliquot_gpu_granted_containers", "Containers that have part of the card.", labels, containers)


def _add_queue(page: Exposition, figures: QueueSummary, usage: Amounts | None) -> None:
    name = figures.queue.name
    for key, cards in gpu_figures(figures).items():
        page.add(f"aliquot_queue_gpu_{key}_cards", _QUEUE_MEANINGS[key], {"queue": name}, cards)
    for model, of_model in model_figures(figures).items():
        for key, cards in of_model.items():
            meaning = f"{_QUEUE_MEANINGS[key]} Of one model."
            page.add(f"aliquot_queue_model_{key}_cards", meaning, {"queue": name, "model": model}, cards)
    kai.add_queue(page, figures, usage)

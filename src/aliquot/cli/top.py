"""aliquot top"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from aliquot.cli.common import (
    ContextOption,
    FairOverTimeOption,
    Format,
    GpuDriverOption,
    KubeconfigOption,
    OutputOption,
    print_json,
)
from aliquot.cli.reading import read_inputs, warn
from aliquot.model.policy import GPU_DRIVERS, Options

if TYPE_CHECKING:
    from aliquot.cluster.overview import NodeView, QueueView


def top(
    output: OutputOption = Format.TABLE,
    fair_over_time: FairOverTimeOption = False,
    gpu_driver: GpuDriverOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Cards, containers and queues: what is promised beside what is used."""
    import asyncio

    from aliquot.cluster.loading import load
    from aliquot.cluster.overview import view_nodes, view_queues
    from aliquot.cluster.readings import Readings, read_agents
    from aliquot.engine.engine import Engine
    from aliquot.kube.api import connect
    from aliquot.kube.credentials import Target

    inputs, _ = read_inputs(None, None, kubeconfig, context, live=True)
    engine = Engine(Options(gpu_drivers=tuple(gpu_driver or GPU_DRIVERS)))
    load(engine, inputs, datetime.now(UTC), fair_over_time=fair_over_time, as_it_is=True)

    async def measure() -> Readings:
        async with connect(Target(kubeconfig, context)) as api:
            return await read_agents(api, [a.node for a in engine.ledger.accounts() if a.node], through_api=True)

    readings = asyncio.run(measure())
    nodes = list(view_nodes(engine, readings))
    queues = view_queues(engine, nodes)
    if output is Format.JSON:
        print_json(_as_json(nodes, queues))
    else:
        from aliquot.cli.top_table import print_top

        print_top(nodes, queues)
    if readings.problem:
        warn(readings.problem)


def _as_json(nodes: "list[NodeView]", queues: "list[QueueView]") -> dict[str, object]:
    from msgspec import to_builtins

    cards, containers = [], []
    for node in nodes:
        for card in node.cards:
            fields = {"node": node.name} | to_builtins(card)
            fields["flags"] = list(dict.fromkeys(card.flags + node.flags))
            place = {key: fields[key] for key in ("node", "index", "uuid")}
            containers += [each | place for each in fields.pop("slices")]
            cards.append(fields)
    return {"cards": cards, "containers": containers, "queues": to_builtins(queues)}

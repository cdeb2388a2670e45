"""What a replay leaves behind: its figures, its placements and its plot."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aliquot.model.errors import InputError
from aliquot.model.nodes import Node
from aliquot.model.policy import Policy
from aliquot.simulate.replay import Outcome

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_destinations(plot: Path | None, placements: Path | None, inputs: list[Path]) -> None:
    """Before the replay, so that a typo does not cost a run."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"{plot}: a plot's name must end in {', '.join(_PLOT_SUFFIXES)}")
    for path in filter(None, (plot, placements)):
        if not path.parent.is_dir():
            raise InputError(f"{path}: no such folder")
        if path.resolve() in [source.resolve() for source in inputs]:
            raise InputError(f"{path}: is also an input, and would be overwritten")


def summary(outcome: Outcome, nodes: list[Node], policy: Policy) -> dict[str, Any]:
    at_full_demand = outcome.allocated_at(100)
    return {
        "policy": policy.value,
        "nodes": len(nodes),
        "cards": sum(len(node.cards) for node in nodes),
        "placed": len(outcome.placements),
        "dropped": outcome.dropped,
        "demand_percent": round(outcome.demand_percent, 4),
        "allocated_percent": round(outcome.allocated_percent, 4),
        "allocated_percent_at_100": None if at_full_demand is None else round(at_full_demand, 4),
    }


def as_text(figures: dict[str, Any]) -> str:
    lines = [
        f"Cluster    {figures['nodes']} nodes, {figures['cards']} cards",
        f"Policy     {figures['policy']}",
        f"Pods       {figures['placed']} placed, {figures['dropped']} dropped",
        f"Allocated  {figures['allocated_percent']:.2f}% of all GPU at {figures['demand_percent']:.0f}% demand",
    ]
    if figures["allocated_percent_at_100"] is not None and round(figures["demand_percent"]) > 100:
        lines.append(f"           {figures['allocated_percent_at_100']:.2f}% at 100% demand")
    return "\n".join(lines)


def write_placements(outcome: Outcome, path: Path) -> None:
    with _writing(path), path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(("name", "node", "cards"))
        for placement in outcome.placements:
            cards = sorted(grant.index or 0 for grants in placement.grants.values() for grant in grants)
            writer.writerow((_inert(placement.pod.name), _inert(placement.node), "|".join(map(str, cards))))


def draw(outcome: Outcome, policy: Policy, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    end = max(outcome.demand_percent, 1)
    axes.plot([0, min(end, 100), end], [0, min(end, 100), min(end, 100)], "--", color="grey", label="nothing stranded")
    axes.plot(*zip(*outcome.curve, strict=True), label=f"{policy.value}: {outcome.allocated_percent:.2f}%")
    axes.set(xlabel="GPU asked for, % of the cluster", ylabel="GPU allocated, %", xlim=(0, end), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with _writing(path):
        figure.savefig(path, dpi=150)


def _inert(cell: str) -> str:
    """A spreadsheet would run such a name as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None

"""Prints figures as a median, with the least and the most of the runs."""

from collections.abc import Mapping, Sequence
from statistics import median

Figures = dict[str, float]  # of one run, by heading
Runs = Sequence[Figures]


def middle(runs: Runs, heading: str) -> float:
    return median(run[heading] for run in runs)


def print_table(title: str, rows: Mapping[str, Runs]) -> None:
    headings = list(next(iter(rows.values()))[0])
    print(f"\n| {title} | {' | '.join(headings)} |\n" + "| --- " * (len(headings) + 1) + "|")
    for name, runs in rows.items():
        cells = (spread([run[heading] for run in runs if heading in run]) for heading in headings)
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def verdict(claim: str, met: bool) -> bool:
    print(f"{claim}: {'met' if met else 'MISSED'}.", flush=True)
    return met


def spread(values: Sequence[float], digits: int | None = None) -> str:
    if not values:
        return ""
    if digits is None:
        digits = 0 if median(values) >= 100 or isinstance(values[0], int) else 1
    centre, least, most = (f"{value:,.{digits}f}" for value in (median(values), min(values), max(values)))
    return centre if least == most else f"{centre} ({least} to {most})"

"""The domains of a topology in which a gang, or a sub-group of one, may be placed."""

from collections.abc import Iterator

import numpy as np

from aliquot.engine.columns import Ints, Mask
from aliquot.engine.crew import Crew
from aliquot.engine.ledger import Ledger
from aliquot.model.jobs import Level, Part
from aliquot.model.pods import State


class Topology:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._version = -1
        self._levels: dict[Level, Ints] = {}

    def domains(self, crew: Crew, part: Part, allowed: Mask | None, gpu: int | None) -> Iterator[Mask | None]:
        """Best first. With `gpu` the pods must fit as things are, so a domain with less free is passed over."""
        # A mere preference is not worth evicting for.
        for level in part.preferred if gpu is not None else ():
            yield from self._of_level(crew, part, level, self._within_required(crew, part, allowed), gpu)
        if part.required:
            yield from self._of_level(crew, part, part.required, allowed, gpu)
        else:
            yield allowed

    def _within_required(self, crew: Crew, part: Part, allowed: Mask | None) -> Mask | None:
        if not part.required:
            return allowed
        numbers = self._numbers(part.required)
        taken = self._taken(crew, part, numbers)
        inside: Mask = np.isin(numbers, taken) if taken else numbers >= 0
        return inside if allowed is None else inside & allowed

    def _of_level(self, crew: Crew, part: Part, level: Level, allowed: Mask | None, gpu: int | None) -> Iterator[Mask]:
        columns = self._ledger.soon
        numbers = self._numbers(level)
        rows = ((numbers >= 0) if allowed is None else (numbers >= 0) & allowed).nonzero()[0]
        free = np.bincount(numbers[rows], columns.cards(rows).free_share().sum(axis=1))
        choices = self._taken(crew, part, numbers) or np.unique(numbers[rows]).tolist()
        choices = [number for number in choices if 0 <= number < len(free) and free[number] >= (gpu or 0)]
        # The tightest domain leaves the roomy ones whole; but the roomiest needs the fewest evictions.
        for number in sorted(choices, key=lambda number: -free[number] if gpu is None else free[number]):
            yield numbers == number if allowed is None else (numbers == number) & allowed

    def _taken(self, crew: Crew, part: Part, numbers: Ints) -> list[int]:
        """The domains that its placed pods are in."""
        nodes = {pod.node for pod in crew.members(part, State.RUNNING, State.NOMINATED, State.RESERVED) if pod.node}
        return sorted({int(numbers[self._ledger.account(name).row]) for name in nodes if self._ledger.node(name)})

    def _numbers(self, level: Level) -> Ints:
        """By row, the domain's place in order of name, or -1 for a node that lacks one of the labels."""
        if self._version != self._ledger.nodes_version:
            self._version, self._levels = self._ledger.nodes_version, {}
        if level not in self._levels:
            names = [
                tuple(node.labels[key] for key in level) if node and node.labels.keys() >= set(level) else ()
                for node in self._ledger.now.nodes
            ]
            places = {name: place for place, name in enumerate(sorted(set(names) - {()}))}
            self._levels[level] = np.array([places.get(name, -1) for name in names], np.int64)
        return self._levels[level]

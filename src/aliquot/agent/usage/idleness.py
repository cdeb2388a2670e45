"""Tells for how long each container has run no kernel on each of its cards.

The shim's count of launches shows kernels that are too short for NVML's samples, and the samples show a kernel or graph
that runs long after its launch. Time in which the agent could have missed a kernel counts as work.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from aliquot.agent.host.cgroups import Origin
from aliquot.manifests.dialects.idle_mark import QUIET_SECONDS

UNSEEN_SECONDS = 10  # a shorter lapse in NVML's figures, or in the agent's own work, ends no spell


class Spell(NamedTuple):
    """A container under the shim that is idle on all its cards."""

    since: float  # on the monotonic clock
    launches: tuple[int, ...]  # the shim's counts, which have not changed since


class _Quiet:
    def __init__(self, cards: int, since: float, seen: float, launches: tuple[int, ...] | None) -> None:
        self.since = [since] * cards  # it has run no kernel after this
        self.seen = [seen] * cards  # when NVML last had figures for it
        self.launches = launches


class Idleness:
    """Belongs to the hardware thread once that has started."""

    def __init__(self, after_seconds: float = QUIET_SECONDS) -> None:
        self._after_seconds = after_seconds
        self._quiet: dict[Origin, _Quiet] = {}

    def restore(self, spells: Mapping[Origin, Spell], now: float) -> None:
        """Carry on the spells of the agent before this one. Each ends at the first `observe` if its counts differ."""
        self._quiet = {origin: _Quiet(len(s.launches), s.since, now, s.launches) for origin, s in spells.items()}

    def keep_only(self, origins: Collection[Origin]) -> None:
        self._quiet = {origin: quiet for origin, quiet in self._quiet.items() if origin in origins}

    def note_work(self, origin: Origin, position: int, now: float) -> None:
        if (quiet := self._quiet.get(origin)) and position < len(quiet.since):
            quiet.since[position] = now

    def observe(
        self, origin: Origin, measured: Sequence[bool], launches: tuple[int, ...] | None, now: float, *, has_shim: bool
    ) -> None:
        """Note on which cards NVML has figures for the container, and the shim's counts if they can be read."""
        quiet = self._quiet.get(origin)
        if quiet is None or len(quiet.since) != len(measured):
            quiet = self._quiet[origin] = _Quiet(len(measured), now, -math.inf, launches)
        for position, is_measured in enumerate(measured):
            is_count_same = bool(launches and quiet.launches and launches[position] == quiet.launches[position])
            # After a lapse, only a container that was idle before it is known to have had no long kernel running.
            is_continued = is_measured and is_count_same and self._is_idle(quiet, position)
            has_lapsed = now - quiet.seen[position] > UNSEEN_SECONDS
            if (has_shim and not is_count_same) or (has_lapsed and not is_continued):
                quiet.since[position] = now
            if is_measured:
                quiet.seen[position] = now
        quiet.launches = launches

    def seconds(self, origin: Origin, position: int, now: float) -> float | None:
        """The time since the container's last kernel on a card if it is idle there, else 0. None if it is not known."""
        quiet = self._quiet.get(origin)
        if quiet is None or now - quiet.seen[position] > UNSEEN_SECONDS:
            return None
        return now - quiet.since[position] if self._is_idle(quiet, position) else 0

    def spells(self) -> dict[Origin, Spell]:
        return {
            origin: Spell(max(quiet.since), quiet.launches)
            for origin, quiet in self._quiet.items()
            if quiet.launches and all(self._is_idle(quiet, position) for position in range(len(quiet.since)))
        }

    def _is_idle(self, quiet: _Quiet, position: int) -> bool:
        return quiet.seen[position] - quiet.since[position] >= self._after_seconds

"""Marks the node's idle pods with `aliquot.io/idle-since`, and removes the mark at a pod's next kernel.

A spell costs one write at each end. It is also recorded on the node with the shim's counts of launches, from which the
next agent can tell whether the pod has run a kernel in between.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.host.cgroups import Origin
from aliquot.agent.host.files import VERSION, Versioned, read_versioned, write_whole
from aliquot.agent.pods import NodePod
from aliquot.agent.usage.idleness import Spell
from aliquot.model.errors import AliquotError
from aliquot.model.times import timestamp

log = logging.getLogger(__name__)

_REWRITE_SECONDS = 30  # how long the watch may take to show a write


class _Record(Versioned, frozen=True):
    since: int  # the mark, in Unix seconds
    launches: dict[str, tuple[int, ...]]  # by the container's ID


class _Marked(NamedTuple):
    since: float  # on the monotonic clock, by which one spell is told from the next
    text: str


class IdleMarks:
    """`write` queues the write of a pod's mark, or its removal, in place of any that is queued for that pod."""

    def __init__(self, store: Store, write: Callable[[NodePod, str | None], None]) -> None:
        self._store = store
        self._write = write
        self._marked: dict[str, _Marked] = {}  # by pod UID
        self._written: dict[str, tuple[str | None, float]] = {}  # the last write to each pod, and when it was queued

    def restore(self, pods: Mapping[str, NodePod], now: float) -> dict[Origin, Spell]:
        """Read the spells of the pods that the agent before this one left marked."""
        spells: dict[Origin, Spell] = {}
        for pod in pods.values():
            try:
                record = read_versioned(self._store.idle_record(pod.uid), _Record) if pod.idle_mark else None
                if record is None or timestamp(record.since) != pod.idle_mark:
                    continue
            except (AliquotError, ValueError, OverflowError, OSError) as error:
                log.warning("record ignored", extra={"pod": pod.key, "error": str(error)})
                continue
            since = now - (time.time() - record.since)
            self._marked[pod.uid] = _Marked(since, timestamp(record.since))
            spells |= {Origin(pod.uid, known): Spell(since, counts) for known, counts in record.launches.items()}
        return spells

    def update(
        self,
        pods: Mapping[str, NodePod],
        admitted: Mapping[str, AdmittedGrant],
        spells: Mapping[Origin, Spell],
        now: float,
    ) -> None:
        """Bring each pod's mark in line with a survey. A mark that the agent cannot account for is removed."""
        before, self._marked = self._marked, {}
        self._written = {uid: written for uid, written in self._written.items() if uid in pods}
        for uid, pod in pods.items():
            if own := _spells_if_idle(pod, admitted.get(uid), spells):
                since = max(spell.since for spell in own.values())
                is_same = uid in before and before[uid].since == since
                self._marked[uid] = before[uid] if is_same else self._begin(pod, own, since, now)
            wanted = self._marked[uid].text if own else None
            written, written_at = self._written.get(uid, (pod.idle_mark, -math.inf))
            if wanted != written or (wanted != pod.idle_mark and now - written_at > _REWRITE_SECONDS):
                self._written[uid] = wanted, now
                self._write(pod, wanted)

    def _begin(self, pod: NodePod, spells: Mapping[str, Spell], since: float, now: float) -> _Marked:
        launches = {known: spell.launches for known, spell in spells.items()}
        record = _Record(VERSION, math.ceil(time.time() - (now - since)), launches)
        try:
            write_whole(self._store.idle_record(pod.uid), msgspec.json.encode(record))
        except OSError as error:  # the next agent will then remove the mark
            log.warning("cannot record an idle pod", extra={"pod": pod.key, "error": str(error)})
        return _Marked(since, timestamp(record.since))


def _spells_if_idle(pod: NodePod, grant: AdmittedGrant | None, spells: Mapping[Origin, Spell]) -> dict[str, Spell]:
    """The spells of the pod's GPU containers by their IDs, or none unless each runs under the shim and is idle.

    An init container counts only while it runs. The shim does not see what a pod does on the cards of a claim.
    """
    if grant is None or pod.has_claims:
        return {}
    names = {use.container for use in grant.card_uses if not use.phase.transient or use.container in pod.running}
    origins = [Origin(pod.uid, pod.ids.get(name or "", "")) for name in names]
    if not (names <= pod.running and all(origin in spells for origin in origins)):
        return {}
    return {origin.container_id: spells[origin] for origin in origins}

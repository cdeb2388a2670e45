"""Chooses among the first jobs of the queues, by how much of its entitlement each queue and its ancestors have."""

import math
from collections.abc import Hashable
from itertools import chain, count

from msgspec import Struct

from aliquot.engine.quota.quotas import Quotas, within
from aliquot.model.queues import Amounts, Resource

SortKey = tuple[object, ...]
_Bound = tuple[int, int | None, int | None]  # a resource with its quota and entitlement, of which one is set
_OUTSIDE_QUEUES: SortKey = (False, 2)  # after the queues that are within their entitlement, and before the others
_URGENT = "\0urgent"  # stands for a queue's name


class QueuedJob(Struct, frozen=True, gc=False):
    sort_key: SortKey  # within its queue; unique
    job: str
    queue: str | None
    equivalence_key: Hashable
    demand: Amounts
    urgent: bool  # it goes before all queues
    model_demands: tuple[tuple[str, int], ...] = ()  # for each model that its queue has a quota of

    @property
    def line(self) -> str | None:
        """The name under which it waits: its queue's, unless it is urgent."""
        return _URGENT if self.urgent else self.queue


class QueueOrder:
    """Each queue puts forward one job to its parent. Only the queues above a change are ranked again."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._heads: dict[str | None, QueuedJob] = {}  # by `QueuedJob.line`
        self._outdated: set[str | None] = set()
        self._shares_version = -1  # which also changes with the tree
        self._offers: dict[str | None, dict[str | None, tuple[SortKey, SortKey, QueuedJob]]] = {}  # by parent and child
        self._bounds: dict[str, list[_Bound]] = {}  # by queue

    def set_head(self, line: str | None, head: QueuedJob | None) -> None:
        if head is None:
            self._heads.pop(line, None)
        else:
            self._heads[line] = head
        self._outdated.add(line)

    def first(self) -> QueuedJob:
        if _URGENT in self._heads or len(self._heads) == 1:
            return self._heads.get(_URGENT) or next(iter(self._heads.values()))
        quotas = self._quotas
        if self._shares_version != quotas.shares_version:
            self._shares_version, self._offers, self._outdated = quotas.shares_version, {None: {}}, set(self._heads)
            self._bounds.clear()
        paths = []
        for line in self._outdated | quotas.recharged:
            if path := quotas.tree.path(line):
                paths.append(path)
            elif head := self._heads.get(line):
                self._offers[None][line] = _OUTSIDE_QUEUES, head.sort_key, head
            else:
                self._offers[None].pop(line, None)
        self._outdated.clear()
        quotas.recharged.clear()
        for name in paths[0] if len(paths) == 1 else sorted(set(chain(*paths)), key=self._depth, reverse=True):
            self._put_forward(name)
        return min(self._offers[None].values())[-1]

    def _depth(self, name: str) -> int:
        return len(self._quotas.tree.paths[name])

    def _put_forward(self, name: str) -> None:
        """Offer the queue's own first job to its parent, or else the best of its children's."""
        siblings = self._offers.setdefault(self._quotas.tree.queues[name].parent, {})
        children = self._offers.get(name)
        if head := self._heads.get(name) or (min(children.values())[-1] if children else None):
            siblings[name] = self._rank(name, head), (), head
        else:
            siblings.pop(name, None)

    def _rank(self, name: str, head: QueuedJob) -> SortKey:
        """The queue's place among its siblings, with its next job added. Lower goes first."""
        quotas = self._quotas
        queue, usage = quotas.tree.queues[name], quotas.usage_by_queue[name]
        above_entitlement = above_quota = False
        ratio_after = ratio_now = 0.0  # of allocation to entitlement, for the resource where that is largest
        if (bounds := self._bounds.get(name)) is None:
            each = zip(count(), quotas.quota(name), quotas.entitlement(name))
            bounds = self._bounds[name] = [bound for bound in each if bound[1:] != (None, None)]
        for resource, quota, entitlement in bounds:
            if after := (allocated := usage.allocated(resource)) + head.demand[resource]:
                above_quota |= quota is not None and after > quota
                if entitlement is not None:
                    above_entitlement |= after > entitlement
                    ratio_after = max(ratio_after, after / entitlement if entitlement else math.inf)
                    ratio_now = max(ratio_now, allocated and (allocated / entitlement if entitlement else math.inf))
        standing = above_entitlement, int(above_quota)
        for model, gpu in head.model_demands:  # it goes where it could reclaim
            if (division := quotas.models.get(model)) and division.has_quota(name):
                held = [division.allocated(name)[Resource.GPU] + gpu]
                if within(held, division.entitlement(name)[:1]):
                    standing = min(standing, (False, -1 if within(held, division.quota(name)[:1]) else 1))
        return *standing, -queue.priority, ratio_after, ratio_now, queue.created, name

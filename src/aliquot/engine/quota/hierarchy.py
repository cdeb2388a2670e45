"""Builds the tree of queues. An invalid queue makes its descendants invalid, and no other queue."""

from collections.abc import Mapping
from functools import lru_cache

from aliquot.model.queues import IdleAction, IdlePolicy, Queue
from aliquot.model.unschedulable import QueueProblem, Reason, Unschedulable


class QueueTree:
    def __init__(self, queues: Mapping[str, Queue]) -> None:
        self.queues = queues
        self.children: dict[str | None, list[str]] = {None: []}  # valid queues only; None is the root
        self.paths: dict[str, tuple[str, ...]] = {}  # from each valid queue up to the root; parents are listed first
        by_parent: dict[str | None, list[str]] = {}
        for name in sorted(queues):
            by_parent.setdefault(queues[name].parent, []).append(name)
        self._parents = by_parent.keys()
        self.has_min_runtimes = any(queue.preempt_min_runtime or queue.reclaim_min_runtime for queue in queues.values())
        self.has_rounding = any(queue.rounds_share for queue in queues.values())
        others = (share for queue in queues.values() for share in queue.resources[1:])
        self.divides_more_than_gpu = any(share.is_set or share.quota is not None for share in others)
        reached: list[str | None] = [None]
        for parent in reached:
            valid = self.children[parent] = [name for name in by_parent.get(parent, ()) if not queues[name].problem]
            for name in valid:
                self.paths[name] = (name, *self.path(parent))
            reached += valid
        self.idle_policies: dict[str | None, IdlePolicy] = {}  # of each queue that has one, or inherits one
        for name in self.paths:
            policy = queues[name].idle or self.idle_policies.get(queues[name].parent)
            if policy and policy.action is not IdleAction.NEVER:
                self.idle_policies[name] = policy
        self.stops_idle_pods = any(policy.action is IdleAction.ALWAYS for policy in self.idle_policies.values())

    def path(self, name: str | None) -> tuple[str, ...]:
        return self.paths.get(name, ()) if name else ()

    def subtree(self, name: str) -> list[str]:
        """Return a valid queue and its descendants."""
        names = [name]
        for each in names:
            names += self.children[each]
        return names

    def min_runtime(self, name: str | None) -> float:
        """Return the seconds for which the queue's jobs are safe from preemption, as the nearest setting has them."""
        settings = (self.queues[each].preempt_min_runtime for each in self.path(name))
        return next((seconds for seconds in settings if seconds is not None), 0.0)

    def forbidding_ceilings(self, name: str | None) -> str | None:
        """Return the nearest of the queue and its ancestors that has the setting, if it forbids ceilings."""
        deciding = next((each for each in self.path(name) if self.queues[each].allows_ceilings is not None), None)
        return deciding if deciding and not self.queues[deciding].allows_ceilings else None

    def unschedulable(self, name: str | None) -> Unschedulable | None:
        """Return why the queue can run no pod, if that is so."""
        if name is None or (name in self.paths and name not in self._parents):
            return None
        if name not in self.queues:
            return QueueProblem(Reason.QUEUE_UNKNOWN, name)
        problem = self.problem(name) or "has child queues, and only a leaf runs pods"
        return QueueProblem(Reason.QUEUE_INVALID, name, problem)

    def problem(self, name: str) -> str:
        """Return why the queue is invalid, to follow its name in a sentence, or "" if it is valid."""
        if name in self.paths:
            return ""
        seen: dict[str, None] = {}
        queue = self.queues[name]
        while queue.name not in seen:
            seen[queue.name] = None
            lead = "" if queue.name == name else f"is under {queue.name}, which "
            if queue.problem:
                return f"{lead}is invalid: {queue.problem}"
            if queue.parent is None or queue.parent not in self.queues:
                return f"{lead}names the parent {queue.parent}, which does not exist"
            queue = self.queues[queue.parent]
        return f"has a cycle of parents: {' > '.join([*seen, queue.name])}"

    def diverging_ancestors(self, one: str, other: str) -> tuple[str, str]:
        """Return the two ancestors just below the point where the paths of two leaves split."""
        return _diverging(self.paths[one], self.paths[other])


@lru_cache(maxsize=4096)
def _diverging(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, str]:
    return next(pair for pair in zip(reversed(one), reversed(other), strict=False) if pair[0] != pair[1])

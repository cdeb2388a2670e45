"""Keeps each victim in its queue's demand until it is replaced, so that an eviction does not shift the fair shares."""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter

from msgspec import structs

from aliquot.engine.quota.quotas import Quotas
from aliquot.model.pods import TERMINATING, Pod, PodState

REPLACEMENT_SECONDS = 120.0  # how long a replacement is awaited once its victim is gone


class AwaitedVictims:
    """The victims that have no replacement yet: the pods marked `will_be_recreated`, and those of them that are gone.

    A ReplicaSet makes the replacement while the victim terminates, and a StatefulSet only once it is gone.
    """

    def __init__(self, quotas: Quotas, pods: Mapping[str, Pod], set_pod: Callable[[Pod], object]) -> None:
        self._quotas = quotas
        self._pods = pods
        self._set_pod = set_pod
        self._by_queue: dict[str | None, dict[str, Pod]] = {}
        self._by_owner: dict[tuple[str, str], dict[str, Pod]] = {}  # by namespace and owner, which may be empty
        self._gone: dict[str, tuple[Pod, float]] = {}  # with when it expires, in that order; infinite until `expire`
        self._found: set[str] = set()  # first seen as evicted, so their replacements may be known already

    @property
    def next_expiry(self) -> float | None:
        return next((expires for _, expires in self._gone.values() if expires < math.inf), None)

    def queues(self) -> list[str]:
        return [leaf for leaf, victims in self._by_queue.items() if leaf and victims]

    def in_queue(self, leaf: str | None) -> list[Pod]:
        """The queue's victims. One that is gone is given as it was last seen."""
        return list(self._by_queue.get(leaf, {}).values())

    def count(self, victim: Pod, times: int) -> None:
        """Add a pod that is marked `will_be_recreated`, or with -1 remove it."""
        if victim.job.queue is None or victim.uid in self._gone:  # a paused search still has the pods that are gone
            return
        owner = victim.namespace, victim.owner
        if times > 0:
            self._by_queue.setdefault(victim.job.queue, {})[victim.uid] = victim
            self._by_owner.setdefault(owner, {})[victim.uid] = victim
        else:
            del self._by_queue[victim.job.queue][victim.uid], self._by_owner[owner][victim.uid]
            if not self._by_owner[owner]:
                del self._by_owner[owner]

    def observe(self, before: Pod | None, pod: Pod) -> Pod:
        """Take note of a pod that the API server shows, and return it marked if it is a victim that is awaited."""
        if pod.uid in self._gone:
            self._release(self._gone[pod.uid][0])
        if pod.state is not TERMINATING:
            if self._by_owner and (before is None or before.blocked):
                self._match(pod, lambda victim: victim.uid not in self._found)
            return pod
        if before is not None and before.state is TERMINATING:
            return structs.replace(pod, will_be_recreated=before.will_be_recreated)
        if pod.evicted_at is None or pod.job.queue is None or not pod.evictable:
            return pod
        self._found.add(pod.uid)
        return structs.replace(pod, will_be_recreated=True)

    def outlive(self, pod: Pod) -> None:
        """If a pod that is about to be removed is awaited, keep its demand."""
        if pod.will_be_recreated and pod.job.queue in self._quotas.usage_by_queue:
            charge = structs.replace(self._quotas.charges[pod.uid], state=PodState.SUCCEEDED)
            self._quotas.charge(_charge_key(pod), charge)
            self._set_pod(structs.replace(pod, will_be_recreated=False))
            self.count(pod, 1)
            self._gone[pod.uid] = pod, math.inf

    def match_found(self) -> None:
        """Release the victims that were found evicted, and whose replacements were created since."""
        if not self._found:
            return
        found, self._found = self._found, set()
        victims = [victim for each in self._by_owner.values() for victim in each.values() if victim.uid in found]
        since = min((victim.evicted_at or 0.0 for victim in victims), default=math.inf)

        def match(pod: Pod) -> None:
            self._match(pod, lambda victim: victim.uid in found and (victim.evicted_at or 0.0) <= pod.created)

        recent = (pod for pod in self._pods.values() if pod.created >= since)
        for pod in sorted(recent, key=attrgetter("created", "name")):
            match(pod)

    def expire(self, now: float) -> bool:
        """Start the wait for the victims that have just gone, end those that are over, and return whether any was."""
        for uid, (victim, expires) in reversed(self._gone.items()):
            if expires < math.inf:
                break
            self._gone[uid] = victim, now + REPLACEMENT_SECONDS
        count = len(self._gone)
        while self._gone and (oldest := next(iter(self._gone.values())))[1] <= now:
            self._release(oldest[0])
        return len(self._gone) < count

    def _match(self, pod: Pod, may_replace: Callable[[Pod], bool]) -> None:
        """Release the victim that a new pod replaces: one of its name, else one like it, else any of its owner's."""
        if pod.blocked or pod.placeholder or pod.state.is_leaving or pod.state is PodState.SUCCEEDED:
            return
        victims = self._by_owner.get((pod.namespace, pod.owner), {}).values()
        for candidates in (
            (victim for victim in victims if victim.name == pod.name),
            (victim for victim in victims if victim.shape == pod.shape and (pod.owner or victim.labels == pod.labels)),
            victims if pod.owner else (),
        ):
            if (victim := next(filter(may_replace, candidates), None)) is not None:
                self._release(victim)
                return

    def _release(self, victim: Pod) -> None:
        if self._gone.pop(victim.uid, None):
            self.count(victim, -1)
            self._quotas.charge(_charge_key(victim), None)
        else:
            self._set_pod(structs.replace(victim, will_be_recreated=False))


def _charge_key(victim: Pod) -> str:
    return f"victim {victim.uid}"

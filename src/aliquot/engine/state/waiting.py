"""Indexes the pending pods of each queue, so that its waiting jobs can be listed without those that are alike."""

from collections.abc import Callable, Hashable

from aliquot.model.pods import Pod


class WaitingIndex:
    def __init__(self) -> None:
        self._by_queue: dict[str, dict[Hashable, set[str]]] = {}

    def count(self, pod: Pod, times: int, gang: str) -> None:
        """Add a pending pod, or with -1 remove it. `gang` is the key of its job, if that is a gang, and else empty."""
        if pod.job.queue is None or pod.blocked is not None:
            return
        kinds = self._by_queue.setdefault(pod.job.queue, {})
        kind = gang or (pod.shape, pod.priority, pod.job.preemptible, pod.namespace)
        if times > 0:
            kinds.setdefault(kind, set()).add(pod.uid)
            return
        (uids := kinds[kind]).remove(pod.uid)
        if not uids:
            del kinds[kind]
        if not kinds:
            del self._by_queue[pod.job.queue]

    def queues(self) -> list[str]:
        return sorted(self._by_queue)

    def one_of_each_kind(self, queue: str, counts: Callable[[str], bool] | None = None) -> list[str]:
        """The UID of one pending pod that `counts` of each gang, and of each kind of pod outside gangs."""
        kinds = self._by_queue.get(queue, {}).values()
        if counts is None:
            return sorted(map(min, kinds))
        return sorted(uid for uids in kinds if (uid := next(filter(counts, sorted(uids)), None)))

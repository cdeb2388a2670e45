"""Works out a pod's job: its gang, its queue, its priority and how far it may be disturbed."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from msgspec import structs

from aliquot.manifests.api import kinds
from aliquot.manifests.api.kinds import Kind, Lister
from aliquot.manifests.api.values import Malformed, duration
from aliquot.manifests.core import kueue_keys
from aliquot.manifests.core.queue_labels import QUEUE_KEYS, VOLCANO_QUEUE, named_queue
from aliquot.manifests.jobs import marks, queue_access
from aliquot.manifests.jobs.owner_chain import SKIP_GROUPING, OwnerChain, is_pinned, traits_of
from aliquot.manifests.jobs.pod_refs import PodRefs, granted_queue
from aliquot.manifests.workloads import kueue_group
from aliquot.manifests.workloads.adapter import GroupInfo, Keys
from aliquot.manifests.workloads.registry import is_leader
from aliquot.model.jobs import Job
from aliquot.model.pods import LEADER_RANK, Pod, PodState
from aliquot.model.selectors import WHOLE_NUMBER
from aliquot.model.times import seconds
from aliquot.model.unschedulable import PodProblem, Reason

PREEMPTIBILITY = "kai.scheduler/preemptibility"
PREEMPTIBLE = {"preemptible": True, "non-preemptible": False}
TASK_PRIORITY = "kai.scheduler/task-priority"
_GRACE, _DELAY = DURATIONS = ("kai.scheduler/staleness-grace-period", "kai.scheduler/preemption-delay")
# The keys that take effect on an owner or a PodGroup of any kind, and on any pod.
OWNER_KEYS = Keys(
    (*QUEUE_KEYS, PREEMPTIBILITY, "priorityClassName", kueue_keys.QUEUE, kueue_keys.PRIORITY_CLASS),
    (*DURATIONS, SKIP_GROUPING, VOLCANO_QUEUE),
)
POD_KEYS = Keys(
    (*OWNER_KEYS.labels, TASK_PRIORITY, *kueue_group.KEYS.labels),
    (*OWNER_KEYS.annotations, *kueue_group.KEYS.annotations),
)

_DEFAULT_QUEUES = ("default", "default-queue")
_NON_PREEMPTIBLE_PRIORITY = 100  # and above, by default


def with_job(
    pod: Pod, refs: PodRefs, lister: Lister, *, compacting: bool = False, requires_queue: bool = False
) -> tuple[Pod, Kind | None]:
    """Return the pod with its job, and the kind of an owner or namespace that has not been seen.

    Compaction moves pods in any queue or none, so with `compacting` every service keeps its last ready replica.
    """
    resolver = _JobResolver(pod, refs, lister)
    return resolver.resolve(compacting, requires_queue and pod.uses_gpu), resolver.unseen


def queue_refusal(pod: Pod, refs: PodRefs, lister: Lister, *, required: bool) -> queue_access.Refusal | None:
    """Why the pod could not start now in the queue that it names. If one is `required`, also for having none."""
    return _JobResolver(pod, refs, lister).named_queue(required)[1]


class _JobResolver:
    """Takes each setting from the first that has it: the PodGroup, the owners from the top down, the pod."""

    def __init__(self, pod: Pod, refs: PodRefs, lister: Lister) -> None:
        self._pod = pod
        self._refs = refs
        self._lister = lister
        self._owners = OwnerChain(pod, refs, lister)
        self._infos = [*self._owners.infos, GroupInfo(pod.labels, refs.annotations)]
        self.unseen = self._owners.unseen

    def named_queue(self, required: bool) -> tuple[str | None, queue_access.Refusal | None]:
        if (queue := self._queue()) is None:
            return None, queue_access.QUEUE_REQUIRED if required else None
        refused = queue_access.refusal(queue, self._pod.namespace, self._lister)
        if refused and not refused.is_certain:
            self.unseen = self.unseen or kinds.NAMESPACE
        return queue, refused

    def resolve(self, compacting: bool, needs_queue: bool) -> Pod:
        pod, refs, owners, job = self._pod, self._refs, self._owners, self._owners.job
        queue, refused = self.named_queue(needs_queue)
        if refused and pod.state is PodState.PENDING:
            pod = structs.replace(pod, blocked=pod.blocked or refused.why)
        elif refused and refused.is_certain:  # a label or a selector has changed, or another scheduler started it
            queue = granted_queue(refs.grants)
        elif queue and refs.grants and pod.node and not self._lister(kinds.LEAF_QUEUE, queue):  # no limit would hold
            queue = granted_queue(refs.grants) or queue
        priority = self._priority(queue)
        declared = self._first(lambda info: info.preemptibility or info.labels.get(PREEMPTIBILITY))
        may_borrow = (
            owners.local_queue is not None and owners.local_queue.queue == queue
        )  # at any priority, as in Kueue
        preemptible = PREEMPTIBLE.get(declared or "", not queue or may_borrow or priority < _NON_PREEMPTIBLE_PRIORITY)
        grace = self._seconds(lambda info: info.grace_seconds, _GRACE)
        delay = self._seconds(lambda info: info.preemption_delay, _DELAY) or 0.0
        evicted = self._time("kai.scheduler/last-eviction-timestamp") if delay > 0 else None
        may_preempt = refs.may_preempt and (not owners.groups or all(group.may_preempt for group in owners.groups))
        job = structs.replace(
            job,
            queue=queue,
            preemptible=preemptible,
            may_preempt=may_preempt,
            last_start=self._time("kai.scheduler/last-start-timestamp"),
            stale_since=self._time("kai.scheduler/stale-podgroup-timestamp"),
            grace_seconds=job.grace_seconds if grace is None else None if grace < 0 else grace,
            evicts_from=max(job.created or pod.created, evicted or 0.0) + delay if delay > 0 else 0.0,
        )
        if job.key and not job.root.is_gang:  # siblings are one job only where their terms are equal
            terms = queue or "", priority, preemptible, may_preempt, job.evicts_from
            job = structs.replace(job, key="/".join(map(str, (job.key, *terms))))
        owner, service = refs.owner, owners.service
        task_priority = pod.labels.get(TASK_PRIORITY, "")
        authors_marks, pinned = marks.authors(refs.annotations), is_pinned(owner)
        stays = marks.is_marked_to_stay(authors_marks)
        # A member that another scheduler bound must not keep its gang from being evicted whole.
        goes_with_gang = owners.is_in_kueue_group or (bool(owners.groups) and job.root.is_gang and not pod.uses_gpu)
        answers_to_queue = refs.ours or refs.takes_default_queue or goes_with_gang
        is_in_reach = pod.evictable and not pinned and (answers_to_queue or queue is None)
        is_invalid = owners.problem and pod.state is PodState.PENDING
        return structs.replace(
            pod,
            job=_interned(job),
            sub_group=owners.sub_group,
            priority=priority,
            rank=(LEADER_RANK if is_leader(pod.labels) else 0)
            + (_task_priority(task_priority) if task_priority else 0),
            blocked=pod.blocked or (PodProblem(Reason.GROUP_INVALID, owners.problem) if is_invalid else None),
            owner=f"{pod.namespace}/{owner.kind}/{owner.name}" if owner else "",
            evictable=is_in_reach and preemptible,
            follows_idle_policy=is_in_reach,
            stays=stays,
            movable=pod.movable and refs.ours and owners.would_be_recreated and not stays,
            # Karpenter would keep an otherwise empty node for a DaemonSet's marked pod.
            marks=() if pinned or pod.placeholder else marks.left_to_aliquot(authors_marks),
            is_foreign=not refs.ours,
            is_pinned=pinned,
            keeps_node=compacting and (owner is None or stays),
            is_service=owner is not None and traits_of(owner.kind).is_service,
            service=service if service and (compacting or (queue and self._lister(kinds.QUEUE, queue))) else "",
            failures_left=owners.failures_left,
            suspendable=owners.suspendable,
        )

    def _queue(self) -> str | None:
        named = self._first(lambda info: info.queue or named_queue(info.labels))
        local = self._owners.local_queue
        if not named and local and self._owners.kueue_label:
            return local.queue
        for info in () if named else self._infos:
            if info.annotations and (of_volcano := self._volcano_queue(info)):
                return of_volcano
        if named or not self._refs.takes_default_queue:
            return named or None
        if project := self._first(lambda info: info.labels.get("project")):
            pool = self._pod.labels.get("kai.scheduler/node-pool")
            if self._lister(kinds.KAI_QUEUE, name := f"{project}-{pool}" if pool else project):
                return name
        namespace = self._lister(kinds.NAMESPACE, self._pod.namespace)
        if namespace is None:
            self.unseen = self.unseen or kinds.NAMESPACE
        elif (
            named := named_queue(namespace.labels)
            or named_queue(namespace.annotations)
            or self._volcano_queue(namespace)
        ):
            return named
        if local:
            return local.queue
        for name in _DEFAULT_QUEUES:
            if self._lister(kinds.QUEUE, name) or self._lister(kinds.KAI_QUEUE, name):
                return name
        return None

    def _first(self, setting: Callable[[GroupInfo], str | None]) -> str | None:
        for info in self._infos:
            if value := setting(info):
                return value
        return None

    def _volcano_queue(self, info: GroupInfo) -> str | None:
        name = info.annotations.get(VOLCANO_QUEUE)
        return name if name and self._lister(kinds.QUEUE, name) else None

    def _priority(self, queue: str | None) -> int:
        if local := self._owners.local_queue:
            of_kueue = self._first(lambda info: info.labels.get(kueue_keys.PRIORITY_CLASS))
            if of_kueue in local.terms.priority_classes:
                return local.terms.priority_classes[of_kueue]
        for group in self._owners.groups:
            if group.priority not in (None, self._pod.priority):
                return group.priority or 0
        named = self._first(lambda info: info.priority_class or info.labels.get("priorityClassName"))
        if named and (value := self._lister(kinds.PRIORITY_CLASS, named)) is not None:
            return int(value)
        has_own = not named and (self._refs.priority_class or self._pod.priority)
        if not has_own and queue and not self._lister(kinds.QUEUE, queue) and self._lister(kinds.KAI_QUEUE, queue):
            default = traits_of(self._owners.top_kind).kai_priority_class
            if (value := self._lister(kinds.PRIORITY_CLASS, default)) is not None:
                return int(value)
        return self._pod.priority

    def _seconds(self, in_spec: Callable[[GroupInfo], float | None], key: str) -> float | None:
        """Read a duration from a spec or an annotation. As in KAI, an annotation that is no duration is ignored."""
        for info in self._infos:
            if in_spec(info) is not None:
                return in_spec(info)
            if text := info.annotations.get(key):
                with suppress(Malformed):
                    return duration(key, text)
        return None

    def _time(self, key: str) -> float | None:
        if text := self._first(lambda info: info.annotations.get(key)):
            with suppress(ValueError):
                return seconds(datetime.fromisoformat(text))
        return None


def _task_priority(text: str) -> int:
    return max(min(int(text), LEADER_RANK // 4), -LEADER_RANK // 4) if WHOLE_NUMBER.fullmatch(text) else 0


@lru_cache(maxsize=4096)
def _interned(job: Job) -> Job:
    return job

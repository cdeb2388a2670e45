"""Works out a pod's job: its gang, its queue, its priority and how far it may be disturbed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from aliquot.manifests import groups, kinds, lupine, objects, owners
from aliquot.manifests.catalog import Catalog
from aliquot.manifests.dra.pod_claims import References, with_claims
from aliquot.manifests.groups import Constraint, Source
from aliquot.manifests.kinds import Kind
from aliquot.manifests.pod_volumes import Mounts, with_volumes
from aliquot.manifests.values import Malformed, duration
from aliquot.model.filters import WHOLE_NUMBER
from aliquot.model.jobs import DEFAULT_GRACE_SECONDS, Job, Level, Part
from aliquot.model.pods import LEADER_RANK, Pod, State
from aliquot.model.refusals import Reason, Refusal
from aliquot.model.times import seconds

_DEFAULT_QUEUES = ("default", "default-queue")
_FIRM_PRIORITY = 100
_KIND_CLASSES = {"Deployment": "inference", "Notebook": "build"}  # KAI's; any other kind's is `train`
_SERVICES = ("ReplicaSet", "StatefulSet", "DaemonSet", "Deployment", "Node")
_RECREATING = ("ReplicaSet", "Deployment", "StatefulSet", "ReplicationController", "Job")
_PINNED = ("DaemonSet", "Node")  # their pods would only come back to the same node
_MOST_OWNERS = 8
_NOTE_PREFIXES = ("kai.scheduler/", "pod-group-name", "scheduling.", "volcano.sh/", lupine.ENDPOINT)


T = TypeVar("T")


class Hints(NamedTuple):
    """What a pod itself says of its job, its claims and its volumes, beyond its labels."""

    annotations: dict[str, str]
    owner: objects.Owner | None
    priority_class: str
    may_preempt: bool
    ours: bool  # its successor would be ours to place
    claims: References | None
    mounts: Mounts | None

    @classmethod
    def of(cls, source: objects.Pod, *, ours: bool) -> "Hints":
        notes = {key: value for key, value in source.metadata.annotations.items() if key.startswith(_NOTE_PREFIXES)}
        may_preempt = source.spec.preemption_policy != "Never"
        has_claims = source.spec.resource_claims or source.status.extended_resource_claim_status
        claims = References.of(source) if has_claims else None
        return cls(
            notes,
            source.metadata.controller,
            source.spec.priority_class_name,
            may_preempt,
            ours,
            claims,
            Mounts.of(source),
        )


class _Link(NamedTuple):
    """One owner in the chain above a pod."""

    kind: Kind | None
    kind_name: str
    name: str
    source: Source | None


def assign(pod: Pod, hints: Hints, catalog: Catalog) -> tuple[Pod, Kind | None]:
    """The pod with its job, claims and volumes; and the kind of an owner or namespace that has not been seen."""
    catalog.forget(pod.uid)
    if hints.claims is not None:
        pod = with_claims(pod, hints.claims, lambda kind, name: catalog.look(pod.uid, kind, pod.namespace, name))
    if hints.mounts is not None:
        pod = with_volumes(pod, hints.mounts, lambda kind, name: catalog.look(pod.uid, kind, pod.namespace, name))
    reading = _Reading(pod, hints, partial(catalog.look, pod.uid))
    return reading.assigned(), reading.unseen


class _Reading:
    def __init__(self, pod: Pod, hints: Hints, look: Callable[[Kind, str, str], Any]) -> None:
        self.unseen: Kind | None = None
        self._pod = pod
        self._hints = hints
        self._look = look
        self._problem = ""
        self._chain = self._owners()  # nearest first
        self._group: Source | None = None
        self._job, self._part = self._gang() if hints.ours else (Job(), "")
        # Most distant first: that is the order in which they have their say.
        self._above = [source for source in (self._group, *(link.source for link in reversed(self._chain))) if source]
        self._sources = [*self._above, Source(pod.labels, hints.annotations)]

    def assigned(self) -> Pod:
        pod, hints, job = self._pod, self._hints, self._job
        queue = self._queue()
        priority = self._priority(queue)
        wish = _first(s.preemptibility or s.labels.get("kai.scheduler/preemptibility", "") for s in self._sources)
        preemptible = {"preemptible": True, "non-preemptible": False}.get(
            wish or "", not queue or priority < _FIRM_PRIORITY
        )
        grace = self._seconds(lambda source: source.grace, "staleness-grace-period")
        delay = self._seconds(lambda source: source.delay, "preemption-delay") or 0.0
        since = max(job.created or pod.created, self._time("last-eviction-timestamp") or 0.0)
        job = structs.replace(
            job,
            queue=queue,
            preemptible=preemptible,
            may_preempt=hints.may_preempt,
            last_start=self._time("last-start-timestamp"),
            short_since=self._time("stale-podgroup-timestamp"),
            grace_seconds=DEFAULT_GRACE_SECONDS if grace is None else None if grace < 0 else grace,
            evicts_from=since + delay if delay > 0 else 0.0,
        )
        owner = hints.owner
        pinned = owner is not None and owner.kind in _PINNED
        task_priority = pod.labels.get("kai.scheduler/task-priority", "")
        problem = Refusal(Reason.GROUP_INVALID, self._problem) if self._problem and pod.state is State.WAITING else None
        return structs.replace(
            pod,
            job=_interned(job),
            part=self._part,
            priority=priority,
            rank=LEADER_RANK * owners.is_leader(pod.labels) + _small_number(task_priority),
            blocked=pod.blocked or problem,
            owner=f"{pod.namespace}/{owner.kind}/{owner.name}" if owner else "",
            evictable=preemptible and not pinned and (hints.ours or queue is None),
            movable=pod.movable and hints.ours and self._would_be_recreated(),
            endless=owner is not None and owner.kind in _SERVICES,
        )

    def _find(self, kind: Kind, name: str) -> Any:
        return self._look(kind, self._pod.namespace, name)

    def _would_be_recreated(self) -> bool:
        owner = self._chain[0] if self._chain and self._hints.owner else None
        return owner is not None and owner.kind_name in _RECREATING and (owner.source or Source()).survives_eviction

    def _owners(self) -> list[_Link]:
        chain: list[_Link] = []
        owner, labels = self._hints.owner, self._pod.labels
        while owner is not None and len(chain) < _MOST_OWNERS:
            kind = kinds.find(owner.api_version, owner.kind)
            chain.append(self._link(kind if kind in kinds.OWNERS else None, owner.kind, owner.name))
            owner = chain[-1].source.owner if chain[-1].source else None
        # These are also named by a label, which bridges an owner in between that is not at hand.
        for kind, key in ((kinds.LEADER_WORKER_SET, owners.LEADER_WORKER_NAME), (kinds.JOB_SET, owners.JOB_SET_NAME)):
            if key in labels and all(link.kind is not kind for link in chain):
                chain.append(self._link(kind, kind.name, labels[key]))
        if chain and chain[-1].kind is kinds.REPLICA_SET and not chain[-1].source and "pod-template-hash" in labels:
            chain.append(self._link(kinds.DEPLOYMENT, "Deployment", chain[-1].name.rpartition("-")[0]))
        return chain

    def _link(self, kind: Kind | None, kind_name: str, name: str) -> _Link:
        source = self._find(kind, name) if kind else None
        if kind and source is None:
            self.unseen = kind
        return _Link(kind, kind_name, name, source)

    def _gang(self) -> tuple[Job, str]:
        try:
            return self._from_group() or self._from_owners() or (Job(), "")
        except Malformed as error:
            self._problem = str(error)
            return Job(), ""

    def _from_group(self) -> tuple[Job, str] | None:
        labels, notes = self._pod.labels, self._hints.annotations
        if (named := groups.named_group(labels, notes)) is None:
            return None
        kind, name = named
        self._group = self._find(kind, name)
        if self._group is None:
            if kind is kinds.KAI_GROUP and name.startswith("pg-") and self._chain:
                return None  # KAI made that group from the owner, and so can we
            raise Malformed(f"its PodGroup, {name} ({kind.group}), does not exist")
        job = self._job_of(kind.name, f"{kind.group}/{name}", name, self._group, self._group.constraints)
        return job, groups.part_in_group(kind, job.root, labels, notes)

    def _from_owners(self) -> tuple[Job, str] | None:
        chain, labels = self._chain, self._pod.labels
        notes = [self._hints.annotations, *(link.source.annotations for link in chain if link.source)]
        if not chain or any(note.get("kai.scheduler/skip-podgrouper") == "true" for note in notes):
            return None
        constraints = _first(link.source.constraints for link in reversed(chain) if link.source) or {}
        # The nearest owner that is more than a Job decides: a JobSet over its Jobs, a RayCluster under its RayJob.
        makers = [link for link in chain if link.source and (link.source.root or link.source.problem)]
        link = next((link for link in makers if link.kind is not kinds.JOB), makers[0] if makers else chain[-1])
        if link.kind in (kinds.DEPLOYMENT, kinds.REPLICA_SET) and not constraints:
            return None
        name = link.name
        if link.kind is kinds.LEADER_WORKER_SET:
            name += f"-group-{labels.get(owners.LEADER_WORKER_GROUP, '0')}"
        job = self._job_of(link.kind_name, f"{link.kind_name}/{name}", name, link.source or Source(), constraints)
        part = owners.part_under(link.kind, job.root, labels) if link.kind else ""
        return None if part is None else (job, part)

    def _job_of(self, kind_name: str, key: str, name: str, source: Source, constraints: dict[str, Constraint]) -> Job:
        namespace = self._pod.namespace
        try:
            if source.problem:
                raise Malformed(source.problem)
            levels = {
                part: groups.domains(c, self._find(kinds.TOPOLOGY, c.topology)) for part, c in constraints.items()
            }
        except Malformed as error:
            raise Malformed(f"its {kind_name}, {name}, is invalid: {error}") from None
        root = _constrained(source.root or Part(), tuple(levels.items()))
        return Job(f"{namespace}/{key}", f"{namespace}/{name}", root=root, created=source.created)

    def _queue(self) -> str | None:
        named = _first(source.queue or groups.named_queue(source.labels) for source in self._sources)
        if named or not self._hints.ours:
            return named or None
        if project := _first(source.labels.get("project") for source in self._sources):
            pool = self._pod.labels.get("kai.scheduler/node-pool")
            if self._find(kinds.KAI_QUEUE, name := f"{project}-{pool}" if pool else project):
                return name
        namespace = self._find(kinds.NAMESPACE, self._pod.namespace)
        if namespace is None:
            self.unseen = self.unseen or kinds.NAMESPACE
        elif named := _first(map(groups.named_queue, (namespace.labels, namespace.annotations))):
            return named
        return _first(
            name for name in _DEFAULT_QUEUES if self._find(kinds.QUEUE, name) or self._find(kinds.KAI_QUEUE, name)
        )

    def _priority(self, queue: str | None) -> int:
        named = _first(source.priority_class or source.labels.get("priorityClassName") for source in self._sources)
        if named and (value := self._find(kinds.PRIORITY_CLASS, named)) is not None:
            return int(value)
        has_own = not named and (self._hints.priority_class or self._pod.priority)
        if not has_own and queue and not self._find(kinds.QUEUE, queue) and self._find(kinds.KAI_QUEUE, queue):
            default = _KIND_CLASSES.get(self._chain[-1].kind_name if self._chain else "", "train")
            if (value := self._find(kinds.PRIORITY_CLASS, default)) is not None:
                return int(value)
        return self._pod.priority

    def _seconds(self, in_spec: Callable[[Source], float | None], note: str) -> float | None:
        """As in KAI, an annotation that is no duration is passed over."""
        for source in self._sources:
            if in_spec(source) is not None:
                return in_spec(source)
            if text := source.annotations.get(f"kai.scheduler/{note}"):
                with suppress(Malformed):
                    return duration(note, text)
        return None

    def _time(self, note: str) -> float | None:
        if text := _first(source.annotations.get(f"kai.scheduler/{note}") for source in self._sources):
            with suppress(ValueError):
                return seconds(datetime.fromisoformat(text))
        return None


def _first(values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)


def _small_number(text: str) -> int:
    return max(min(int(text), LEADER_RANK // 4), -LEADER_RANK // 4) if WHOLE_NUMBER.fullmatch(text) else 0


@lru_cache(maxsize=1024)
def _constrained(part: Part, levels: tuple[tuple[str, tuple[Level, tuple[Level, ...]]], ...]) -> Part:
    if not levels:
        return part
    required, preferred = dict(levels).get(part.name, ((), ()))
    parts = tuple(_constrained(child, levels) for child in part.parts)
    return structs.replace(part, required=required, preferred=preferred, parts=parts)


@lru_cache(maxsize=4096)
def _interned(job: Job) -> Job:
    return job

"""Caches the objects that pods refer to, and tracks which pods must be read again when one changes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from aliquot.manifests.api import corev1, kinds, resourcev1, scheduling, schedulingv1, storagev1
from aliquot.manifests.api.kinds import Kind, Ref
from aliquot.manifests.core import volumes
from aliquot.manifests.dra import claims
from aliquot.manifests.jobs.group_info import read_group_info
from aliquot.manifests.jobs.group_trees import GroupTrees, read_inline_groups
from aliquot.manifests.jobs.local_queues import LocalQueues
from aliquot.manifests.jobs.queue_access import QueueSelectors

_Key = tuple[Kind, str, str]  # equal to a `Ref`, and quicker to make


class Listers:
    """Holds a summary of each object that is no pod or node. A lookup makes the pod that asked depend on it."""

    def __init__(self) -> None:
        self.group_trees = GroupTrees()  # a PodGroup's summary comes from its whole tree, in `take_stale`
        self.queue_selectors = QueueSelectors()  # likewise
        self._stale: set[str] = set()  # UIDs of pods that depend on an object that has since changed
        self._local_queues = LocalQueues()
        self._entries: dict[_Key, Any] = {}
        self._dependents: defaultdict[_Key, set[str]] = defaultdict(set)
        self._dependencies: defaultdict[str, list[_Key]] = defaultdict(list)

    def put(self, kind: Kind, source: corev1.Object, problem: str | None) -> None:
        ref = Ref(kind, source.metadata.namespace, source.metadata.name)
        if isinstance(source, scheduling.Queue | scheduling.KaiQueue):
            self.queue_selectors.set_queue(ref, source)
        elif kind is kinds.NAMESPACE:
            self._store(ref._replace(kind=kinds.NAMESPACE_LABELS), source.metadata.labels)
        if isinstance(source, schedulingv1.Group):
            self.group_trees.put(ref, source, problem)
        else:
            self._store(ref, _summarize(kind, source, problem))
        if isinstance(source, scheduling.Queue):
            self._set_local_queues(ref.name, source.spec.kueue)

    def choose_owner(self, kind: Kind, *, is_read: bool) -> None:
        self._store(Ref(kinds.OWNER_CHOICE, "", f"{kind.name}.{kind.group}"), is_read)

    def remove(self, ref: Ref) -> None:
        if ref.kind in (kinds.QUEUE, kinds.KAI_QUEUE):
            self.queue_selectors.set_queue(ref, None)
        elif ref.kind is kinds.NAMESPACE:
            self._store(ref._replace(kind=kinds.NAMESPACE_LABELS), None)
        if ref in self.group_trees.groups:
            self.group_trees.remove(ref)
        else:
            self._store(ref, None)
        if ref.kind is kinds.QUEUE:
            self._set_local_queues(ref.name, None)

    def peek(self, ref: Ref) -> Any:
        """`get`, for a caller that is no pod."""
        return self._entries.get(ref)

    def dependents(self, ref: Ref) -> set[str]:
        return self._dependents.get(ref, set())

    def get(self, uid: str, namespace: str, kind: Kind, name: str) -> Any:
        """Return the object's summary, mostly a `GroupInfo`, or None. Records that the pod `uid` depends on it."""
        if kind is kinds.LOCAL_QUEUE and not self._local_queues:  # every pod asks, so nothing is recorded until then
            return None
        key = kind, namespace if kind.namespaced else "", name
        self._dependents[key].add(uid)
        self._dependencies[uid].append(key)
        return self._entries.get(key)

    def forget(self, uid: str) -> None:
        self._stale.discard(uid)
        for key in self._dependencies.pop(uid, ()):
            (dependents := self._dependents[key]).discard(uid)
            if not dependents:
                del self._dependents[key]

    def refresh(self) -> None:
        """Bring up to date the summaries that come from several objects."""
        for ref, entry in chain(self.group_trees.take_changes(), self.queue_selectors.take_changes()):
            self._store(ref, entry)

    def take_stale(self) -> Iterator[str]:
        self.refresh()
        while self._stale:
            yield self._stale.pop()

    def _set_local_queues(self, queue: str, terms: scheduling.QueueKueue | None) -> None:
        had_none = not self._local_queues
        for ref, entry in self._local_queues.set_queue(queue, terms):
            self._store(ref, entry)
        if had_none and self._local_queues:
            self._stale |= self._dependencies.keys()

    def _store(self, ref: Ref, entry: object) -> None:
        if self._entries.get(ref) != entry:
            self._stale |= self._dependents.get(ref, set())
            if entry is None:
                del self._entries[ref]
            else:
                self._entries[ref] = entry


def _summarize(kind: Kind, source: corev1.Object, problem: str | None) -> object:
    match source:
        case corev1.PriorityClass():
            return source.value
        case scheduling.Topology():
            return tuple((level.node_label, level.alias) for level in source.spec.levels)
        case scheduling.Queue() | scheduling.KaiQueue() | resourcev1.ResourceClaimTemplate():
            return True
        case schedulingv1.Workload():
            return read_inline_groups(source, problem)
        case resourcev1.ResourceClaim():
            return claims.read_claim(source, problem)
        case resourcev1.DeviceClass():
            return claims.read_class(source, problem)
        case corev1.PersistentVolumeClaim():
            return volumes.read_claim(source, problem)
        case storagev1.PersistentVolume():
            return volumes.read_volume(source, problem)
        case storagev1.StorageClass():
            return volumes.read_class(source)
        case storagev1.CsiDriver():
            return source.spec.prevent_pod_scheduling_if_missing
        case _ if kind in (*kinds.DRA, *kinds.STORAGE, *kinds.OF_A_NODE):
            return None
    return read_group_info(kind, source, problem)

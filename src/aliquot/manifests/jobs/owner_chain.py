"""Finds a pod's owners and its PodGroup, and the gang that they put it in."""

from typing import NamedTuple

from msgspec import structs

from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.kinds import Kind, Lister
from aliquot.manifests.api.values import Malformed, first
from aliquot.manifests.core import kueue_keys
from aliquot.manifests.core.queue_labels import named_queue
from aliquot.manifests.jobs import local_queues
from aliquot.manifests.jobs.group_trees import Group
from aliquot.manifests.jobs.pod_refs import PodRefs
from aliquot.manifests.jobs.scheduling_group import GroupRef, combined, find_membership
from aliquot.manifests.jobs.topology_levels import with_levels
from aliquot.manifests.workloads import apps, batch, kueue_group, pod_groups, spark
from aliquot.manifests.workloads.adapter import Constraint, GroupInfo, WorkloadAdapter
from aliquot.manifests.workloads.registry import ADAPTER_OF, OWNERS
from aliquot.model.jobs import DEFAULT_GRACE_SECONDS, Job, SubGroup
from aliquot.model.pods import Pod

SKIP_GROUPING = "kai.scheduler/skip-podgrouper"
MAX_OWNERS = 8

_OWNERS = kinds.by_name(OWNERS)
_INDIRECT_OWNERS = {
    label: kind for kind in OWNERS if ADAPTER_OF[kind].owns_indirectly for label in ADAPTER_OF[kind].name_labels
}
_NO_ADAPTER = WorkloadAdapter(())
# By the kind's name alone, so that another project's StatefulSet, say, is taken to behave like Kubernetes' own.
_ADAPTERS_BY_NAME = {kind.name: ADAPTER_OF[kind] for kind in reversed(OWNERS)} | {
    "ReplicationController": WorkloadAdapter((), recreates_pods=True),
    "DaemonSet": WorkloadAdapter((), is_service=True),
    "Node": WorkloadAdapter((), is_service=True),
}


def traits_of(kind_name: str) -> WorkloadAdapter:
    """The adapter whose flags apply to an owner of this kind, even one that Aliquot does not read."""
    return _ADAPTERS_BY_NAME.get(kind_name, _NO_ADAPTER)


def is_pinned(owner: corev1.Owner | None) -> bool:
    """Whether the pod is a DaemonSet's or a static pod, which would only come back to the same node."""
    return owner is not None and owner.kind in ("DaemonSet", "Node")


def may_speak_as_owner(pod: corev1.Meta) -> bool:
    """Whether a pod sets anything for the pods that it may own: it names a queue, or is a Spark driver."""
    return bool(pod.labels) and bool(
        spark.is_driver(pod.labels) or named_queue(pod.labels) or kueue_keys.QUEUE in pod.labels
    )


class _Owner(NamedTuple):
    kind: Kind | None  # None for a kind that has no adapter
    kind_name: str
    name: str
    info: GroupInfo | None


class OwnerChain:
    """Follows a pod's controller references upward, and works out its `job` and `sub_group`."""

    def __init__(self, pod: Pod, refs: PodRefs, lister: Lister) -> None:
        self.unseen: Kind | None = None  # the kind of an owner that has not been seen
        self.problem = ""
        self._pod = pod
        self._refs = refs
        self._lister = lister
        self._unread: corev1.Owner | None = None
        self._chain = self._find_owners()  # nearest first
        self._group: GroupInfo | None = None
        self.is_in_kueue_group = False
        self.kueue_label = self._kueue_label()
        self.local_queue = self._local_queue()
        self.groups: tuple[Group, ...] = ()  # those of Kubernetes' own, from the root of their tree
        self.job, self.sub_group = Job(), ""
        try:
            if gang := (self._gang_of_group() or self._gang_of_owners()) if refs.ours else None:
                self.job, self.sub_group = gang  # a running pod stays in this one if its other group is missing
            is_grouped = kueue_keys.GROUP_NAME in pod.labels or kueue_keys.GROUP_NAME in refs.annotations
            if is_grouped and not (gang and gang[0].root.is_gang):
                gang = self._gang_of_kueue() or gang
                self.job, self.sub_group = gang or (self.job, "")
            if refs.scheduling_group and (gang := self._in_scheduling_group(refs.scheduling_group, gang)):
                self.job, self.sub_group = gang
        except Malformed as error:
            self.problem = str(error)

    @property
    def infos(self) -> list[GroupInfo]:
        """The PodGroup, then the owners from the most distant. That is their order of precedence."""
        infos = [info for info in (self._group, *(owner.info for owner in reversed(self._chain))) if info]
        return [*(group.info for group in self.groups), *infos] if self.groups else infos

    @property
    def unread(self) -> corev1.Owner | None:
        """The topmost owner, if the scheduler does not read its kind."""
        return self._unread if self._unread and self._unread.kind == self.top_kind else None

    @property
    def top_kind(self) -> str:
        return self._chain[-1].kind_name if self._chain else ""

    @property
    def would_be_recreated(self) -> bool:
        owner = self._refs.owner
        return owner is not None and traits_of(owner.kind).recreates_pods and self.failures_left != 0

    @property
    def failures_left(self) -> int | None:
        """How many of its pods may be evicted before the pod's controller fails. None is any number."""
        info = self._chain[0].info if self._chain else None
        return batch.failures_left(info, self._refs.annotations) if info else None

    @property
    def suspendable(self) -> str:
        """The kind and name of the topmost owner that has a field to suspend it, if Aliquot may set that."""
        for owner in reversed(self._chain):
            if owner.kind and ADAPTER_OF[owner.kind].suspend_field:
                if kueue_keys.is_managed(self._pod.labels):  # Kueue alone suspends and resumes what it has admitted
                    return ""
                return f"{owner.kind_name}/{owner.name}" if owner.info and owner.info.can_suspend else ""
        return ""

    @property
    def service(self) -> str:
        """The pod's StatefulSet or Deployment, if that or its ReplicaSet has been seen."""
        for owner in self._chain[:2]:
            if owner.kind in (apps.DEPLOYMENT, apps.STATEFUL_SET) and (owner.info or self._chain[0].info):
                return f"{self._pod.namespace}/{owner.kind_name}/{owner.name}"
        return ""

    def _kueue_label(self) -> str:
        for owner in reversed(self._chain):
            if owner.info and (name := owner.info.labels.get(kueue_keys.QUEUE)):
                return name
        return self._pod.labels.get(kueue_keys.QUEUE, "")

    def _local_queue(self) -> local_queues.LocalQueue | None:
        if self.kueue_label:
            return local_queues.find(self.kueue_label, self._pod.labels, self._lister)
        return self._lister(kinds.LOCAL_QUEUE, local_queues.DEFAULT) if self._refs.takes_default_queue else None

    def _find_owners(self) -> list[_Owner]:
        chain: list[_Owner] = []
        labels = self._pod.labels
        if owner := self._refs.owner:
            self._climb(chain, self._resolve(owner))
            if chain[-1].kind is apps.REPLICA_SET and not chain[-1].info and "pod-template-hash" in labels:
                self._climb(chain, self._look_up(apps.DEPLOYMENT, chain[-1].name.rpartition("-")[0]))
        elif labels and spark.is_driver(labels):  # it is in one job with the executors that it owns
            chain.append(self._owner_pod(self._pod.name))
        if labels:
            for label, kind in _INDIRECT_OWNERS.items():
                if label in labels and all(each.kind is not kind for each in chain):
                    self._climb(chain, self._look_up(kind, labels[label]))
        return chain

    def _climb(self, chain: list[_Owner], owner: _Owner) -> None:
        """Add an owner to the chain, and then its owners."""
        chain.append(owner)
        while (info := chain[-1].info) and info.owner and len(chain) < MAX_OWNERS:
            chain.append(self._resolve(info.owner))

    def _resolve(self, owner: corev1.Owner) -> _Owner:
        group = owner.api_version.rpartition("/")[0]
        if kind := _OWNERS.get((group, owner.kind)):
            return self._look_up(kind, owner.name)
        if not group and owner.kind == kinds.POD.name:
            return self._owner_pod(owner.name)
        kind = kinds.other_owner(owner.kind, group)
        info = self._lister(kind, owner.name) or self._lister(kind._replace(namespaced=False), owner.name)
        if info is None and self._choice(kind):
            self.unseen = kind
        elif info is None and owner.kind != kinds.NODE.name:
            self._unread = owner
        return _Owner(None, owner.kind, owner.name, info)

    def _owner_pod(self, name: str) -> _Owner:
        return _Owner(None, kinds.POD.name, name, self._lister(kinds.POD, name))

    def _choice(self, kind: Kind) -> bool | None:
        """Whether the scheduler has been told to read owners of this kind, or not to."""
        is_read: bool | None = self._lister(kinds.OWNER_CHOICE, f"{kind.name}.{kind.group}")
        return is_read

    def _look_up(self, kind: Kind, name: str) -> _Owner:
        info = self._lister(kind, name)
        if info is None and kind.custom and self._choice(kind) is False:
            self._unread = corev1.Owner(f"{kind.group}/{kind.versions[0]}", kind.name, name)
        elif info is None:
            self.unseen = kind
        return _Owner(kind, kind.name, name, info)

    def _in_scheduling_group(self, ref: GroupRef, otherwise: tuple[Job, str] | None) -> tuple[Job, str] | None:
        """A pod that another scheduler bound is a member too, or its group's next pods would never be enough."""
        if self._lister(ref.kind, ref.name) is None:
            self.unseen = ref.kind
        membership = find_membership(ref, self._lister)
        self.groups, self.problem = membership.path, membership.problem or self.problem
        gang = combined(membership, otherwise, of_owners=self._group is None)
        return gang if gang is None or self._refs.ours else (structs.replace(gang[0], grace_seconds=None), gang[1])

    def _gang_of_kueue(self) -> tuple[Job, str] | None:
        """A pod that another scheduler bound is a member too. As in Kueue, a group that loses a pod runs on."""
        if not (name := kueue_group.group_name(self._pod.labels, self._refs.annotations)):
            return None
        try:
            info, sub_group = kueue_group.read_group(self._pod.labels, self._refs.annotations)
        except Malformed as error:
            info, sub_group = GroupInfo(problem=str(error)), ""
        job = self._make_job("pod group", f"{kueue_keys.GROUP}/{name}", name, info, info.constraints)
        self.is_in_kueue_group = True
        return structs.replace(job, grace_seconds=None), sub_group

    def _gang_of_group(self) -> tuple[Job, str] | None:
        if self._refs.group is None:
            return None
        kind, name = self._refs.group
        self._group = self._lister(kind, name)
        if self._group is None:
            if kind is pod_groups.KAI_GROUP and name.startswith("pg-") and self._chain:
                return None  # KAI made that group from the owner, and so can we
            raise Malformed(f"its {kind.name}, {name} ({kind.group}), does not exist")
        job = self._make_job(kind.name, f"{kind.group}/{name}", name, self._group, self._group.constraints)
        return self._with_owners_topology(job, self._sub_group(ADAPTER_OF[kind], job.root), self._group)

    def _with_owners_topology(self, job: Job, sub_group: str, group: GroupInfo) -> tuple[Job, str]:
        """Give a PodGroup that has no topology that of the pod's owners. Raises Malformed."""
        infos = (owner.info for owner in self._chain if owner.info)
        is_constrained = any(info.constraints or (info.root and info.root.has_topology) for info in infos)
        if job.root.has_topology or not is_constrained or (gang := self._gang_of_owners()) is None:
            return job, sub_group
        theirs = gang[0].root
        is_by_parts = any(child.has_topology for child in theirs.sub_groups)
        if group.owner and (is_by_parts or theirs.has_followers):  # the workload's controller made it for this gang
            root, sub_group = structs.replace(theirs, min_member=max(theirs.min_member, job.root.min_member)), gang[1]
        elif is_by_parts:
            raise Malformed(f"the topology of the parts of {gang[0].name} cannot be combined with its PodGroup")
        else:
            root = structs.replace(job.root, required=theirs.required, preferred=theirs.preferred)
        return structs.replace(job, root=root), sub_group

    def _gang_of_owners(self) -> tuple[Job, str] | None:
        chain = self._chain
        annotations = [self._refs.annotations, *(owner.info.annotations for owner in chain if owner.info)]
        if not chain or any(each.get(SKIP_GROUPING) == "true" for each in annotations):
            return None
        # The nearest owner that is more than a Job decides: a JobSet over its Jobs, a RayCluster under its RayJob.
        gangs = [owner for owner in chain if owner.info and (owner.info.root or owner.info.problem)]
        owner = next((owner for owner in gangs if owner.kind is not batch.JOB), gangs[0] if gangs else chain[-1])
        adapter = ADAPTER_OF[owner.kind] if owner.kind else _NO_ADAPTER
        # A Job or a StatefulSet beneath the gang's owner holds only a part of the gang, so it cannot constrain it all.
        above = chain[chain.index(owner) :] if gangs else chain
        whole = first(each.info.constraints.get("") for each in reversed(above) if each.info)
        constraints = (owner.info.constraints if owner.info else {}) | ({"": whole} if whole else {})
        if adapter.independent_pods and not constraints:
            return None
        name = owner.name + adapter.gang_suffix(self._pod.labels)
        key = f"{owner.kind_name}/{name}"
        if owner.kind and owner.kind is not _OWNERS["", owner.kind_name]:  # as Volcano's Job beside Kubernetes' own
            key = f"{owner.kind.group}/{key}"
        job = self._make_job(owner.kind_name, key, name, owner.info or GroupInfo(), constraints)
        is_for_kueue = self.local_queue and not kueue_keys.is_managed(self._pod.labels)
        if is_for_kueue and owner.info and (pods := owner.info.admitted_together) > 1:
            job = structs.replace(job, root=structs.replace(job.root, min_member=pods), grace_seconds=None)
        sub_group = self._sub_group(adapter, job.root)
        return None if job.root.sub_groups and sub_group not in job.root.leaf_names else (job, sub_group)

    def _sub_group(self, adapter: WorkloadAdapter, root: SubGroup) -> str:
        return adapter.sub_group_of(root, self._pod.labels, self._refs.annotations) if root.sub_groups else ""

    def _make_job(
        self, kind_name: str, key: str, name: str, info: GroupInfo, constraints: dict[str, Constraint]
    ) -> Job:
        try:
            if info.problem:
                raise Malformed(info.problem)
            of_kueue = self.local_queue.terms.topologies.values() if self.local_queue else ()
            root = with_levels(info.root or SubGroup(), constraints, self._lister, of_kueue)
        except Malformed as error:
            raise Malformed(f"its {kind_name}, {name}, is invalid: {error}") from None
        if info.hold:
            self.problem = f"its {kind_name}, {name}, {info.hold}"
        namespace = self._pod.namespace
        return Job(
            f"{namespace}/{key}",
            f"{namespace}/{name}",
            root=root,
            created=info.created,
            grace_seconds=None if info.hold else DEFAULT_GRACE_SECONDS,
            min_resources=info.min_resources,
        )

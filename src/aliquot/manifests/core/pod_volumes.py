"""Finds the volumes that a pod mounts, and says why it must wait if one cannot be used."""

from typing import NamedTuple

from msgspec import structs

from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.kinds import Lister
from aliquot.manifests.core.pod_affinity import interned
from aliquot.manifests.core.volumes import (
    NodeTerms,
    StorageClassInfo,
    VolumeClaimInfo,
    VolumeInfo,
    inline_attachments,
    inline_exclusive_uses,
)
from aliquot.model.pod_constraints import ExclusiveUse, PodConstraints
from aliquot.model.pods import Pod, PodState
from aliquot.model.unschedulable import PodProblem, Reason
from aliquot.model.volumes import Attachment, UnboundClaim


class Mounts(NamedTuple):
    """The volumes in a pod's spec that limit where it can run."""

    claims: dict[str, bool]  # by name: whether it must have been made for this pod
    exclusive_uses: tuple[ExclusiveUse, ...]
    attachments: tuple[Attachment, ...]

    @classmethod
    def of(cls, source: corev1.Pod) -> "Mounts | None":
        claims = {}
        exclusive_uses: list[ExclusiveUse] = []
        attachments: list[Attachment] = []
        for volume in source.spec.volumes:
            if volume.persistent_volume_claim:
                claims[volume.persistent_volume_claim.claim_name] = False
            elif volume.ephemeral:
                claims[ephemeral_name(source, volume)] = True
            elif not volume.projected:  # as the token that nearly every pod has
                exclusive_uses += inline_exclusive_uses(volume)
                attachments += inline_attachments(volume)
        if not (claims or exclusive_uses or attachments):
            return None
        return cls(claims, tuple(exclusive_uses), tuple(attachments))


def ephemeral_name(pod: corev1.Pod, volume: corev1.Volume) -> str:
    return f"{pod.metadata.name}-{volume.name}"


class _NotReady(Exception):
    """Its text completes "its volume claim NAME ..."."""


def with_volumes(pod: Pod, mounts: Mounts, lister: Lister) -> Pod:
    """Add the constraints of the pod's volumes. A pending pod with a claim that cannot be used is blocked."""
    resolver = _VolumeResolver(pod, lister, mounts)
    blocked = None
    for name, is_own in mounts.claims.items():
        try:
            resolver.add(name, is_own=is_own)
        except _NotReady as cause:
            blocked = blocked or PodProblem(Reason.VOLUME_NOT_READY, f"its volume claim {name} {cause}")
    constraints, shape, is_pending = pod.constraints or PodConstraints(), pod.shape, pod.state is PodState.PENDING
    unbound = sorted(resolver.unbound_claims, key=lambda request: (request.size, request.claim))
    constraints = structs.replace(
        constraints,
        exclusive_uses=(*constraints.exclusive_uses, *resolver.exclusive_uses),
        attachments=tuple(dict.fromkeys(resolver.attachments)),
        unbound_claims=tuple(unbound) if is_pending else (),
    )
    drivers = {driver for driver, _ in resolver.attachments}
    required = tuple(sorted(driver for driver in drivers if lister(kinds.CSI_DRIVER, driver)))
    if resolver.node_affinity or required:
        nodes = structs.replace(shape.nodes, volumes=tuple(resolver.node_affinity), csi_drivers=required)
        shape = structs.replace(shape, nodes=nodes)
    return structs.replace(
        pod,
        shape=shape,
        constraints=interned(constraints),
        blocked=pod.blocked or (blocked if is_pending else None),
        movable=pod.movable and blocked is None and not resolver.unbound_claims,
    )


class _VolumeResolver:
    def __init__(self, pod: Pod, lister: Lister, mounts: Mounts) -> None:
        self.exclusive_uses = list(mounts.exclusive_uses)
        self.attachments = list(mounts.attachments)
        self.node_affinity: list[NodeTerms] = []
        self.unbound_claims: list[UnboundClaim] = []
        self._pod = pod
        self._lister = lister

    def add(self, name: str, *, is_own: bool) -> None:
        """Add one claim. What a bound pod holds through it is recorded before _NotReady is raised."""
        claim: VolumeClaimInfo | None = self._lister(kinds.VOLUME_CLAIM, name)
        if claim is None:
            raise _NotReady("has not been made yet" if is_own else "does not exist")
        request = claim.request
        volume: VolumeInfo | None = self._lister(kinds.VOLUME, claim.volume) if claim.volume else None
        info: StorageClassInfo | None = None if volume else self._lister(kinds.STORAGE_CLASS, request.storage_class)
        if "ReadWriteOncePod" in request.access_modes:
            self.exclusive_uses.append(ExclusiveUse(f"the ReadWriteOncePod claim {request.claim}", cluster_wide=True))
        if driver := volume.driver if volume else info.driver if info else "":
            self.attachments.append((driver, claim.volume if volume else request.claim))
        if claim.problem or (is_own and claim.owner != self._pod.uid):
            raise _NotReady(claim.problem or "was not made for this pod")
        if claim.is_bound:
            if volume is None or volume.problem:
                problem = f"cannot be read: {volume.problem}" if volume else "does not exist"
                raise _NotReady(f"is bound to {claim.volume}, which {problem}")
            self.node_affinity += volume.node_affinity
        elif info and info.waits_for_pod and not claim.volume:
            self.unbound_claims.append(request)
        elif info is None and request.storage_class and not claim.volume:
            raise _NotReady(f"names the StorageClass {request.storage_class}, which does not exist")
        else:
            raise _NotReady("is not bound to a volume yet")

"""A pod of this node, as far as the agent cares."""

from msgspec import Raw, Struct, field

from aliquot.manifests import native, objects
from aliquot.manifests.containers import Container, read_containers
from aliquot.manifests.lenient import decode
from aliquot.manifests.pods import read_pod
from aliquot.manifests.values import Malformed
from aliquot.model.cards import Hold


class _State(objects.Wire):
    running: objects.Wire | None = None


class _ContainerStatus(objects.Named):
    container_id: str = field(default="", name="containerID")
    state: _State = field(default_factory=_State)


class _Status(objects.Wire):
    container_statuses: list[_ContainerStatus] = field(default_factory=list)
    init_container_statuses: list[_ContainerStatus] = field(default_factory=list)


class _Statuses(objects.Wire):
    status: _Status = field(default_factory=_Status)


class NodePod(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    created: float
    finished: bool
    containers: tuple[Container, ...]
    granted: tuple[Hold, ...]  # only what a record says, never what the pod asks for
    problem: str  # why its record cannot be read
    queue: str
    counted: bool  # the scheduler counts it on some card, by a record, a request or a claim
    marked: bool  # as refused
    ids: dict[str, str]  # the runtime's ID of each container that has been created, by name
    running: frozenset[str]

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def read_node_pod(raw: Raw) -> NodePod:
    source, status = decode(raw, objects.Pod), decode(raw, _Statuses).status
    annotations = source.metadata.annotations
    statuses = status.init_container_statuses + status.container_statuses
    pod = read_pod(source, [], as_if_installed=False)
    containers = read_containers(source.spec, [])
    granted, queue, problem = [], "", ""
    if native.GRANTS in annotations:
        try:
            grants = native.read_grants(annotations[native.GRANTS])
            granted = [
                Hold(c.name, g.share, c.span, g.uuid, g.index) for c in containers for g in grants.get(c.name, ())
            ]
            queue = native.read_granted_queue(annotations[native.GRANTS]) or ""
        except Malformed as error:
            problem = str(error)
    return NodePod(
        pod.uid,
        pod.namespace,
        pod.name,
        pod.created,
        finished=source.status.phase in ("Succeeded", "Failed"),
        containers=tuple(containers),
        # Failing our own record, only HAMi's names cards outside a group.
        granted=tuple(granted or (hold for hold in pod.holds if hold.uuid and hold.group is None)),
        problem=problem,
        queue=queue,
        counted=bool(pod.holds or source.spec.resource_claims),
        marked=native.read_refused(annotations, pod.uid) is not None,
        ids={s.name: s.container_id.rpartition("/")[2] for s in statuses if s.container_id},
        running=frozenset(s.name for s in statuses if s.state.running is not None),
    )

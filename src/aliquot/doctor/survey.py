"""The nodes and pods of a cluster, as far as its installation shows in them."""

import re
from dataclasses import dataclass
from typing import Self

from msgspec import field

from aliquot.kube import watch
from aliquot.kube.api import Api
from aliquot.manifests import native, objects
from aliquot.manifests.lenient import decode

AGENT_LABEL = "aliquot.io/agent"


class _Container(objects.Named):
    image: str = ""
    args: list[str] = field(default_factory=list)


class _HostPath(objects.Wire):
    path: str = ""


class _Volume(objects.Wire):
    host_path: _HostPath = field(default_factory=_HostPath)


class _Spec(objects.Wire):
    node_name: str = ""
    service_account_name: str = "default"
    containers: list[_Container] = field(default_factory=list)
    volumes: list[_Volume] = field(default_factory=list)


class _Waiting(objects.Wire):
    message: str = ""


class _State(objects.Wire):
    waiting: _Waiting = field(default_factory=_Waiting)


class _ContainerStatus(objects.Wire):
    state: _State = field(default_factory=_State)


class _PodStatus(objects.Wire):
    phase: str = ""
    conditions: list[objects.Condition] = field(default_factory=list)
    container_statuses: list[_ContainerStatus] = field(default_factory=list)
    init_container_statuses: list[_ContainerStatus] = field(default_factory=list)


class Pod(objects.Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def is_ready(self) -> bool:
        return any((each.type, each.status) == ("Ready", "True") for each in self.status.conditions)

    @property
    def waits_for(self) -> str:
        statuses = self.status.init_container_statuses + self.status.container_statuses
        return " ".join(each.state.waiting.message for each in statuses)


class _NodeInfo(objects.Wire):
    container_runtime_version: str = ""
    kubelet_version: str = ""


class _NodeStatus(objects.Wire):
    allocatable: dict[str, objects.Quantity] = field(default_factory=dict)
    node_info: _NodeInfo = field(default_factory=_NodeInfo)


class Node(objects.Object):
    status: _NodeStatus = field(default_factory=_NodeStatus)

    def offers(self, resource: str) -> bool:
        return str(self.status.allocatable.get(resource, 0)) != "0"


@dataclass(frozen=True, slots=True)
class Survey:
    nodes: list[Node]
    pods: list[Pod]  # but for those that have succeeded or failed

    @classmethod
    async def of(cls, api: Api) -> Self:
        nodes = [decode(raw, Node) async for page in watch.pages(api, watch.NODES) for raw in page.items or ()]
        pods = [decode(raw, Pod) async for page in watch.pages(api, watch.PODS) for raw in page.items or ()]
        return cls(nodes, [pod for pod in pods if pod.status.phase != "Succeeded"])

    def own(self, component: str) -> list[Pod]:
        labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": component}
        staying = (pod for pod in self.pods if not pod.metadata.deletion_timestamp)
        return [pod for pod in staying if labels.items() <= pod.metadata.labels.items()]

    @property
    def agent_nodes(self) -> dict[str, Node]:
        """Those where the agent runs, or should."""
        wanted = (n for n in self.nodes if n.metadata.labels.get(AGENT_LABEL) == "true" or n.offers(native.SLOT))
        return {node.metadata.name: node for node in wanted}


def release(text: str) -> tuple[int, int] | None:
    """The major and minor number in a text such as `containerd://1.7.2-k3s1`."""
    found = re.search(r"([0-9]{1,4})\.([0-9]{1,4})", text)
    return (int(found[1]), int(found[2])) if found else None

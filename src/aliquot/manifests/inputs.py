"""Sorts objects by kind, and fills in what the API server would have."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from aliquot.manifests import objects
from aliquot.manifests.documents import Document, Warn
from aliquot.manifests.lenient import convert

DEFAULT_NAMESPACE = "default"
_WORKLOADS = {"Deployment": "apps", "ReplicaSet": "apps", "StatefulSet": "apps", "Job": "batch"}
_KINDS = {kind.lower(): kind for kind in ("Node", "Pod", "PriorityClass", *_WORKLOADS)}
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}

T = TypeVar("T", bound=objects.Object)


def _plain(kind: str) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", kind))).lower()


class Found(NamedTuple, Generic[T]):
    object: T
    source: str
    problem: str | None = None


@dataclass
class Inputs:
    """Of two objects with one name, the later wins."""

    warn: Warn
    nodes: dict[str, Found[objects.Node]] = field(default_factory=dict)
    pods: dict[str, Found[objects.Pod]] = field(default_factory=dict)
    priority_classes: dict[str, Found[objects.PriorityClass]] = field(default_factory=dict)
    workloads: dict[str, dict[str, Found[objects.Workload]]] = field(default_factory=dict)  # by kind

    def add(self, documents: Iterable[Document]) -> None:
        for document in documents:
            # Other projects reuse these kinds' names, so the group must agree where it is given.
            group = document.api_version.rpartition("/")[0]
            match document.kind:
                case "Node" if not group:
                    self._keep(self.nodes, document, objects.Node, namespaced=False)
                case "Pod" if not group:
                    self._keep(self.pods, document, objects.Pod, namespaced=True)
                case "PriorityClass" if group in ("", "scheduling.k8s.io"):
                    self._keep(self.priority_classes, document, objects.PriorityClass, namespaced=False)
                case kind if kind in _WORKLOADS and group in ("", _WORKLOADS[kind]):
                    self._keep(self.workloads.setdefault(kind, {}), document, objects.Workload, namespaced=True)
                case kind if (meant := _KINDS.get(_plain(kind), kind)) != kind:
                    self.warn(f"{document.source}: skipped an object of kind {kind!r}; it is spelt {meant}")

    def priority(self, class_name: str) -> int | None:
        """None if there is no such class."""
        if not class_name:
            return min((c.object.value for c in self.priority_classes.values() if c.object.global_default), default=0)
        found = self.priority_classes.get(class_name)
        return found.object.value if found else _SYSTEM_PRIORITIES.get(class_name)

    def _keep(self, shelf: dict[str, Found[T]], document: Document, kind: type[T], *, namespaced: bool) -> None:
        item, problem = convert(document.body, kind)
        meta = item.metadata
        meta.namespace = meta.namespace or DEFAULT_NAMESPACE if namespaced else ""
        prefix = f"{meta.namespace}/" if namespaced else ""
        if not meta.name and meta.generate_name:
            number = 0
            while f"{prefix}{meta.generate_name}{number}" in shelf:
                number += 1
            meta.name = f"{meta.generate_name}{number}"
        if meta.name:
            shelf[prefix + meta.name] = Found(item, document.source, problem)
        else:
            self.warn(f"{document.source}: skipped a {document.kind}: {problem or 'it has no metadata.name'}")

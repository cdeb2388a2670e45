"""Finds a pod's workload, queue and labels: from objects, or for a pod that is gone, from kube-state-metrics."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from aliquot.history.labels import Labels, first_of
from aliquot.history.records import Period
from aliquot.history.store import Store
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import convert
from aliquot.manifests.core.queue_labels import QUEUE_KEYS
from aliquot.manifests.files.documents import Document
from aliquot.manifests.jobs.owner_chain import MAX_OWNERS
from aliquot.manifests.workloads.registry import OWNERS

_OWNER_SERIES = {"Pod": "pod", "ReplicaSet": "replicaset", "Job": "job_name"}
_KINDS = {kind.name.lower(): kind.name for kind in OWNERS}  # Azure's store may answer in lower case
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"  # the characters of the names that Kubernetes generates
_OF_DEPLOYMENT = {
    "Pod": re.compile(rf"(.+)-{_RANDOM}{{8,10}}-{_RANDOM}{{5}}"),
    "ReplicaSet": re.compile(rf"(.+)-{_RANDOM}{{6,10}}"),
}


class Name(NamedTuple):
    namespace: str
    kind: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


class Owners:
    def __init__(self, documents: Iterable[Document]) -> None:
        self._owners: dict[Name, Name | None] = {}
        self._labels: dict[Name, dict[str, str]] = {}
        for document in documents:
            meta = convert(document.body, corev1.Object)[0].metadata
            namespace = "" if document.kind == "Namespace" else meta.namespace or "default"
            name = Name(namespace, document.kind, meta.name)
            labels = meta.labels if namespace else {**meta.annotations, **meta.labels}
            self._labels[name] = {_as_series_label(key): value for key, value in labels.items()}
            owner = meta.controller
            self._owners[name] = Name(namespace, owner.kind, owner.name) if owner else None

    def read_owners(self, store: Store, period: Period, pods: Collection[Name]) -> None:
        wanted = set(pods)
        for kind, label in _OWNER_SERIES.items():
            wanted |= {owner for name in wanted if (owner := self._owners.get(name))}
            if all(name.kind != kind or name in self._owners for name in wanted):
                continue
            found: dict[Name, list[Name]] = {}
            for labels in store.labels(f"kube_{kind.lower()}_owner", period):
                if (name := _subject(labels, kind, label)) in wanted:
                    written = labels.get("owner_kind", "<none>")
                    owner = Name(name.namespace, _KINDS.get(written, written), labels.get("owner_name", ""))
                    owns = owner.kind != "<none>" and labels.get("owner_is_controller") != "false"
                    found.setdefault(name, []).extend([owner] if owns else [])
            for name, owners in found.items():
                self._owners.setdefault(name, min(owners, default=None))

    def read_labels(self, store: Store, period: Period, pods: Collection[Name]) -> None:
        namespaces = {Name("", "Namespace", pod.namespace) for pod in pods}
        for kind, names in (("Pod", pods), ("Namespace", namespaces)):
            if wanted := set(names) - self._labels.keys():
                found = store.labels(f"kube_{kind.lower()}_labels", period)
                named = ((_subject(labels, kind, kind.lower()), labels) for labels in found)
                for name, pairs in sorted((name, sorted(labels.items())) for name, labels in named if name in wanted):
                    self._labels.setdefault(name, {}).update(pairs)

    def workload(self, pod: Name) -> Name:
        """The topmost owner that is known, or the pod itself."""
        return self._chain(pod)[-1]

    def label(self, pod: Name, key: str) -> str:
        """The label's value on the pod, else on its nearest owner, else on its namespace."""
        return self._first_label(self._chain(pod), [key])

    def queue(self, pod: Name) -> str:
        return self._first_label(self._chain(pod)[::-1], QUEUE_KEYS)

    def _first_label(self, names: list[Name], keys: Iterable[str]) -> str:
        spelt = [_as_series_label(key) for key in keys]
        names = [*names, Name("", "Namespace", names[0].namespace)]
        return next(filter(None, (first_of(self._labels.get(name, {}), *spelt) for name in names)), "")

    def _chain(self, pod: Name) -> list[Name]:
        chain = [pod]
        while len(chain) <= MAX_OWNERS and (owner := self._owner(chain[-1])):
            chain.append(owner)
        return chain

    def _owner(self, name: Name) -> Name | None:
        if name in self._owners:
            return self._owners[name]
        generated = _OF_DEPLOYMENT[name.kind].fullmatch(name.name) if name.kind in _OF_DEPLOYMENT else None
        return Name(name.namespace, "Deployment", generated[1]) if generated else None


def _subject(labels: Labels, kind: str, label: str) -> Name:
    namespace = "" if kind == "Namespace" else first_of(labels, "exported_namespace", "namespace")
    return Name(namespace, kind, first_of(labels, f"exported_{label}", label))


def _as_series_label(key: str) -> str:
    """Spell a label's key as kube-state-metrics does."""
    return "label_" + re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"[^A-Za-z0-9_]", "_", key)).lower()

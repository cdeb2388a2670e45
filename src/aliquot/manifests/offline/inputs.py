"""Sorts objects by kind, and fills in what the API server would have."""

import unicodedata
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from msgspec import structs

from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.api.kinds import Kind, Ref
from aliquot.manifests.files import error_hints
from aliquot.manifests.files.documents import Document, Warn
from aliquot.manifests.imports.projects import PROJECTS
from aliquot.manifests.offline.candidates import Candidate, Name, read_candidate
from aliquot.manifests.offline.ignored_fields import ignored_parts
from aliquot.manifests.offline.snapshot import read_header
from aliquot.manifests.readers import known_kinds, placeholders
from aliquot.manifests.workloads.registry import OWNERS, TEMPLATES, pod_sets
from aliquot.model.errors import InputError

DEFAULT_NAMESPACE = "default"
_SPELLINGS = {kind.name.lower(): kind.name for kind in known_kinds.ALL}
_SETS_CHECKED = 1000  # of a workload's sets of pods, for an unrendered template
_RESHAPED = (kinds.SLICE, kinds.CLAIM, kinds.CLAIM_TEMPLATE)  # their fields moved after v1beta1


class SourcedObject(NamedTuple):
    object: corev1.Object
    source: str
    problem: str | None = None


class Inputs:
    """The objects of a plan, by kind. Of two with one name, the later wins."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self.warnings: list[str] = []
        self.found: dict[Kind, dict[Ref, SourcedObject]] = {kind: {} for kind in known_kinds.ALL}
        self.pod_uids: dict[str, str] = {}  # as written, by key; loading gives each pod its key as its UID
        self.candidates: dict[Name, Candidate] = {}
        self.other_owners: dict[Ref, corev1.Object] = {}  # the metadata of the objects of unknown kinds
        self.to_import: list[Document] = []  # Kueue's and Volcano's queues, until they are made Queues
        self.taken_at: datetime | None = None  # of the last snapshot among them
        self.is_expanded = False  # the workloads' pods have been added
        # The workloads and templates whose pods are in the plan, or of which the expansion has warned.
        self.accounted: set[Ref] = set()

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self._warn(text)

    def copy(self) -> "Inputs":
        """Make a shallow copy that can be loaded again without repeating any warning."""
        other = Inputs(lambda _: None)
        other.found = {kind: dict(objects) for kind, objects in self.found.items()}
        other.is_expanded, other.accounted = self.is_expanded, self.accounted
        other.other_owners, other.pod_uids = self.other_owners, self.pod_uids
        other.to_import = self.to_import
        return other

    def add(self, documents: Iterable[Document]) -> None:
        for document in documents:
            name = ""
            if kind := known_kinds.find(document.api_version, document.kind):
                name = self._keep(kind, document)
            elif any(project.reads(document) for project in PROJECTS.values()):
                self.to_import.append(document)
                continue
            elif taken_at := read_header(document):
                self.taken_at = taken_at
            elif (meant := _SPELLINGS.get(_plain(document.kind), document.kind)) != document.kind:
                self.warn(f"{document.place}: skipped an object of kind {document.kind!r}; it is spelt {meant}")
                continue
            for text in ignored_parts(kind, document):
                self.warn(f"{document.place}: {text}")
            if kind is None or kind in OWNERS or kind in TEMPLATES:
                self._note(kind, document, name)

    def of(self, *wanted: Kind) -> Iterator[tuple[Ref, SourcedObject]]:
        for kind in wanted:
            yield from self.found[kind].items()

    def nodes(self) -> list[corev1.Node]:
        return [found.object for _, found in self.of(kinds.NODE) if isinstance(found.object, corev1.Node)]

    def get(self, ref: Ref) -> SourcedObject | None:
        return self.found[ref.kind].get(ref)

    def _note(self, kind: Kind | None, document: Document, name: str) -> None:
        if candidate := read_candidate(kind, document):
            meta = candidate.object.metadata
            if kind is None:  # with no namespace, it may be of the whole cluster
                group = document.api_version.rpartition("/")[0]
                ref = Ref(
                    kinds.other_owner(document.kind, group, namespaced=bool(meta.namespace)), meta.namespace, meta.name
                )
                self.other_owners[ref] = corev1.Object(structs.replace(meta))
            meta.namespace = meta.namespace or DEFAULT_NAMESPACE
            name = name or meta.name or f"{meta.generate_name}{len(self.candidates)}"
            self.candidates[Name.of(document.api_version, document.kind, meta.namespace, name)] = candidate

    def _keep(self, kind: Kind, document: Document) -> str:
        """Keep an object of a known kind, and return the name that it has or is given."""
        item, problem = convert(document.body, kind.api_type)
        if problem and kind is kinds.QUEUE:  # scheduling reads only its spec, so a bad status must stop no pod
            problem = convert(document.body | {"status": None}, kind.api_type)[1]
        if _has_other_fields(kind, document.api_version):
            problem = f"it is written for {document.api_version}, and Aliquot reads {kind.group}/{kind.versions[0]}"
        if isinstance(item, corev1.Pod) and item.spec.scheduler_name == placeholders.SCHEDULER_NAME:
            return ""  # it stands for pods that are in the input themselves
        meta, objects = item.metadata, self.found[kind]
        meta.namespace = meta.namespace or DEFAULT_NAMESPACE if kind.namespaced else ""
        if document.line and any(map(error_hints.is_unrendered, _braceless(kind, item))):
            raise InputError(f"{document.place}: this {document.kind} is {error_hints.TEMPLATE}")
        if not meta.name and meta.generate_name:
            number = 0
            while Ref(kind, meta.namespace, f"{meta.generate_name}{number}") in objects:
                number += 1
            meta.name = f"{meta.generate_name}{number}"
        if meta.name:
            objects[Ref(kind, meta.namespace, meta.name)] = SourcedObject(item, document.place, problem)
            if kind is kinds.POD:
                self.pod_uids[f"{meta.namespace}/{meta.name}"] = meta.uid
        else:
            self.warn(f"{document.place}: skipped a {document.kind}: {problem or 'it has no metadata.name'}")
        return meta.name


def _has_other_fields(kind: Kind, api_version: str) -> bool:
    """Whether this version must not be read as the known one. Most kinds keep their fields; a later Queue may not."""
    group, _, version = api_version.rpartition("/")
    if kind is kinds.QUEUE:
        return bool(group and version) and version not in kind.versions  # one listed from a cluster names none
    return kind in _RESHAPED and version.endswith(("alpha3", "beta1"))


def _braceless(kind: Kind, item: corev1.Object) -> Iterator[object]:
    """Yield the fields in which the API server accepts no brace, where one shows an unrendered template."""
    yield from (item.metadata.name, item.metadata.namespace)
    sets = islice(pod_sets(kind, item), _SETS_CHECKED)
    specs = [item.spec] if isinstance(item, corev1.Pod) else [each.template.spec for each in sets]
    for container in (container for spec in specs for container in spec.containers):
        yield container.name
        yield from container.resources.limits.values()


def _plain(kind: str) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", kind))).lower()

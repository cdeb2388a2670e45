"""Warns of GPU resources, annotations and labels that are misspelt, misplaced or not applied."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import lru_cache

from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.core.queue_labels import VOLCANO_QUEUE
from aliquot.manifests.dialects import mig, nvidia, registry
from aliquot.manifests.offline.inputs import Inputs
from aliquot.manifests.offline.tally import Tally
from aliquot.manifests.readers import known_kinds, unapplied
from aliquot.manifests.readers.unapplied import ANNOTATION, LABEL
from aliquot.manifests.workloads.registry import OWNERS

RESOURCE = "resource"

# Names that Aliquot reads, by where they belong.
NAMES = {
    RESOURCE: sorted(resource.name for resource in registry.RESOURCES if not resource.name.endswith("*")),
    ANNOTATION: sorted(key for place, key in unapplied.APPLIED_SOMEWHERE if place == ANNOTATION),
    LABEL: [
        *(label for dialect in registry.DIALECTS for label in dialect.labels),
        *sorted(key for place, key in unapplied.APPLIED_SOMEWHERE if place == LABEL),
    ],
}
_PLACES = {name: place for place, names in NAMES.items() for name in names}
_TOP_LEVEL_DOMAIN = re.compile(r"\.(?:com|io|ai|org)$")
_DOMAINS = {name.rpartition("/")[0] for name in _PLACES} - {""}
_DOMAINS |= {_TOP_LEVEL_DOMAIN.sub("", domain) for domain in _DOMAINS}
# Real names that are close to those: cards passed through, integrated or time-sliced, and other makers' devices.
_ALSO_REAL = re.compile(
    r"[a-fh-z]pu|nvidia\.com/(?:[ipv]gpu|gpu\.mode|gpu\.shared|gpu-?[0-9]+)|kai\.scheduler/segment-.*"
    r"|hami\.io/(?:remote-gpu|vgpu-node|(?:no-)?use-(?!gpu)\w+-uuid|(?!v?gpu-)[\w-]+-devices-allocated)"
)
_MIG = re.compile(r"mig[-._]?([0-9])g[-._]?([0-9]{1,4})gi?b?")
_SHORT_FORMS = (
    ("memory", "mem"),
    ("percentage", "percent"),
    ("cores", "core"),
    ("vgpumem", "gpumem"),
    ("vgpuc", "gpuc"),
)
_MAX_LENGTH = 80


def warn_of_names(inputs: Inputs) -> None:
    """Warn once of each name that is doubtful or not applied, however many objects have it."""
    nodes = inputs.nodes()
    advertised = {name for node in nodes for name in (*node.status.capacity, *node.status.allocatable)}
    tally = Tally()
    on_pods: set[tuple[str, str]] = set()
    for ref, (item, source, _) in inputs.of(*known_kinds.ALL):
        judged = (
            unapplied.on_pod(item)
            if isinstance(item, corev1.Pod)
            else unapplied.on_object(ref.kind, ref.kind.name, item)
        )
        texts = {(place, key): text for place, key, text in judged}
        for place, names in _names(ref.kind, item):
            for name in names:
                if (advice := advise(place, name)) and not (place == RESOURCE and name in advertised):
                    texts[place, name] = advice
        if ref.kind is kinds.POD:
            on_pods.update(texts)
        elif ref.kind in OWNERS and not item.metadata.owner_references:  # it may have no pod now
            judged = unapplied.on_pod_templates(ref.kind, item)
            texts = {(place, key): text for place, key, text in judged if (place, key) not in on_pods} | texts
        for text in texts.values():
            tally.add(f"{source}: {ref.kind.name} {ref.name}", text)
    for (_, kind_name, _, name), each in inputs.candidates.items():
        if each.kind is None:
            for _, _, text in unapplied.on_object(None, kind_name, each.object):
                tally.add(f"{each.source}: {kind_name} {name}", text)
    tally.warn(inputs.warn)


def _names(kind: kinds.Kind, item: corev1.Object) -> Iterator[tuple[str, Iterable[str]]]:
    # A namespace may name its queue in either place.
    annotations = item.metadata.annotations
    yield (
        (LABEL, [key for key in annotations if key != VOLCANO_QUEUE])
        if kind is kinds.NAMESPACE
        else (ANNOTATION, annotations)
    )
    if not isinstance(item, corev1.Pod):
        yield LABEL, item.metadata.labels
        return
    yield LABEL, item.metadata.labels | item.spec.node_selector
    containers = item.spec.all_containers
    yield RESOURCE, {name: None for c in containers for name in (*c.resources.limits, *c.resources.requests)}


@lru_cache(maxsize=4096)
def advise(place: str, name: str) -> str | None:
    """The warning for a name that is used as a resource, annotation or label, if it deserves one."""
    if name in NAMES[place] or len(name) > _MAX_LENGTH or _ALSO_REAL.fullmatch(name):
        return None
    if place == LABEL and name in (nvidia.GPU, "gpu-memory"):  # people mark their nodes so
        return None
    meant = _nearest(place, name)
    if name in _PLACES and not (meant and place == RESOURCE):
        return unapplied.misplaced(name, place, _PLACES[name])
    return meant and f"the {place} {name!r} is not known; did you mean {meant}?"


def _nearest(place: str, name: str) -> str | None:
    """The known name that this one probably misspells."""
    domain, _, tail = name.strip().lower().replace("\\", "/").rpartition("/")
    stem = _TOP_LEVEL_DOMAIN.sub("", domain)
    if domain and all(_edit_count(written, ours) > 1 for written in (domain, stem) for ours in _DOMAINS):
        return None  # other vendors copy these names, as in amd.com/gpu
    if place == RESOURCE and (profile := _MIG.fullmatch(tail)):
        spelt = f"{mig.PREFIX}{profile[1]}g.{profile[2]}gb"
        return spelt if spelt != name else None
    scores = {}
    for known in NAMES[place]:
        known_domain, _, known_tail = known.rpartition("/")
        # With no domain, `queue` or `gpu.count` may be anyone's, so only a name that lacks just its slash is close.
        whole = not domain and place != RESOURCE and "use-gpu" not in known
        edits = min(_distance(tail, known), _MAX_LENGTH if whole else _distance(tail, known_tail))
        if edits <= 1 + (len(known_tail) > 12):
            scores[known] = (edits, -SequenceMatcher(None, domain, known_domain).ratio())
    return min(scores, key=scores.__getitem__, default=None)


def _distance(one: str, other: str) -> int:
    return min(_edit_count(_plain(one), _plain(other)), _edit_count(_short(one), _short(other)))


@lru_cache(maxsize=256)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


@lru_cache(maxsize=256)
def _short(name: str) -> str:
    name = _plain(name)
    for long, short in _SHORT_FORMS:
        name = name.replace(long, short)
    return name


def _edit_count(one: str, other: str) -> int:
    """About how many characters must change. Letters that are only out of order count as one."""
    if abs(len(one) - len(other)) > 2 or len(set(one) - set(other)) > 2:
        return _MAX_LENGTH
    if one != other and sorted(one) == sorted(other):
        return 1
    steps = SequenceMatcher(None, one, other).get_opcodes()
    return sum(max(end - start, other_end - at) for step, start, end, at, other_end in steps if step != "equal")

"""The marks: pod annotations that keep Cluster Autoscaler and Karpenter from draining the pod's node.

Aliquot writes those that the pod's author has not set, and lists them in an annotation of its own.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from aliquot.manifests.api.values import Malformed, duration
from aliquot.manifests.dialects import native

DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_VALUES = {_SAFE_TO_EVICT: "false", DO_NOT_DISRUPT: "true"}
_ALL = tuple(_VALUES)
KEYS = (*_ALL, native.MARKS)


def own(annotations: Mapping[str, str]) -> tuple[str, ...]:
    """The keys of the marks that Aliquot wrote, and whose values nobody has changed since."""
    if not (listed := _listed(annotations)):
        return ()
    return tuple([key for key, value in _VALUES.items() if key in listed and annotations.get(key) == value])


def authors(annotations: Mapping[str, str]) -> dict[str, str]:
    """The marks that the pod's author set, whatever their values."""
    ours = own(annotations)
    return {key: annotations[key] for key in _VALUES if key in annotations and key not in ours}


def left_to_aliquot(of_author: Mapping[str, str]) -> tuple[str, ...]:
    """The keys of the marks that are not among the `authors`."""
    return tuple(key for key in _VALUES if key not in of_author) if of_author else _ALL


def is_marked_to_stay(of_author: Mapping[str, str]) -> bool:
    """Whether the `authors` marks tell an autoscaler not to move the pod."""
    return of_author.get(DO_NOT_DISRUPT, "false") != "false" or of_author.get(_SAFE_TO_EVICT) == "false"


def holds_karpenter(annotations: Mapping[str, str], age: float) -> bool:
    """Whether Karpenter would wait for the pod by its author's mark: `true`, or a duration that is not yet over."""
    value = authors(annotations).get(DO_NOT_DISRUPT)
    with suppress(Malformed):
        return value is not None and (value == "true" or age < duration(DO_NOT_DISRUPT, value))
    return False


def written(keys: Collection[str]) -> dict[str, str]:
    """These marks, with the annotation that says that they are Aliquot's."""
    return {key: _VALUES[key] for key in keys} | {native.MARKS: native.write_marks(keys)} if keys else {}


def changes(annotations: Mapping[str, str], keys: Collection[str]) -> dict[str, str | None]:
    """The patch after which exactly these marks are Aliquot's. None removes an annotation."""
    stale = own(annotations) + (() if _listed(annotations) is None else (native.MARKS,))
    wanted: dict[str, str | None] = {**dict.fromkeys(stale), **written(keys)}
    return {key: value for key, value in wanted.items() if annotations.get(key) != value}


def _listed(annotations: Mapping[str, str]) -> tuple[str, ...] | None:
    """The keys that Aliquot's annotation lists. None if it is absent, or cannot be read."""
    try:
        return native.read_marks(annotations[native.MARKS]) if native.MARKS in annotations else None
    except Malformed:
        return None

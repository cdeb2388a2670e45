"""Reads a pod's node selector, node affinity and tolerations, and label selectors in general."""

from collections.abc import Mapping

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.core.features import needed_features
from aliquot.model.selectors import (
    NODE_NAME_FIELD,
    WHOLE_NUMBER,
    NodeFilter,
    NodeTerm,
    Operator,
    Requirement,
    Selector,
    Toleration,
)


def node_filter(spec: corev1.PodSpec) -> NodeFilter:
    affinity = spec.affinity.node_affinity if spec.affinity else None
    return NodeFilter(
        _equals(spec.node_selector) if spec.node_selector else (),
        node_terms(affinity.required) if affinity else None,
        tuple(map(read_toleration, spec.tolerations)),
        preferred=tuple(map(_preference, affinity.preferred)) if affinity else (),
        features=needed_features(spec),
    )


def node_terms(selector: corev1.NodeSelector | None) -> tuple[NodeTerm, ...] | None:
    return None if selector is None else tuple(map(_node_term, selector.node_selector_terms))


def label_selector(selector: corev1.LabelSelector) -> Selector:
    return _equals(selector.match_labels) + tuple(map(_requirement, selector.match_expressions))


def _equals(labels: Mapping[str, str]) -> Selector:
    return tuple(Requirement(key, Operator.IN, (value,)) for key, value in sorted(labels.items()))


def _preference(written: corev1.NodePreference) -> tuple[int, NodeTerm]:
    return min(max(written.weight, 0), 100), _node_term(written.preference)


def _node_term(term: corev1.NodeSelectorTerm) -> NodeTerm:
    for expression in term.match_fields:
        if expression.key != NODE_NAME_FIELD:
            raise Malformed.value("the key in matchFields", expression.key, NODE_NAME_FIELD)
    return NodeTerm(tuple(map(_requirement, term.match_expressions)), tuple(map(_requirement, term.match_fields)))


def _requirement(expression: corev1.Expression) -> Requirement:
    key, values = expression.key, tuple(expression.values)
    try:
        operator = Operator(expression.operator)
    except ValueError:
        raise Malformed.value(f"the operator on {key}", expression.operator, "one of " + ", ".join(Operator)) from None
    if operator in (Operator.GREATER, Operator.LESS) and (len(values) != 1 or not WHOLE_NUMBER.fullmatch(values[0])):
        raise Malformed.value(f"the value of {operator} on {key}", ", ".join(values), "one whole number")
    if operator in (Operator.IN, Operator.NOT_IN) and not values:
        raise Malformed(f"{operator} on {key} needs at least one value")
    return Requirement(key, operator, values)


def read_toleration(toleration: corev1.Toleration, *, any_key: bool = False) -> Toleration:
    """Read a toleration. With `any_key`, as for a device, it may leave the key out, and cannot compare numbers."""
    compares = toleration.operator in ("Gt", "Lt") and not any_key
    if not compares and toleration.operator not in ("", "Equal", "Exists"):
        known = "Equal or Exists" if any_key else "Equal, Exists, Gt or Lt"
        raise Malformed.value("a toleration's operator", toleration.operator, known)
    if not (toleration.key or any_key) and toleration.operator != "Exists":
        raise Malformed("a toleration with no key needs the operator Exists")
    value = None if toleration.operator == "Exists" else toleration.value
    return Toleration(toleration.key, value, toleration.effect, Operator(toleration.operator) if compares else None)

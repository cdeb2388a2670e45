"""Kubernetes' own placement rules on a pod: compiled where Aliquot evaluates them, and named where it does not."""

from collections.abc import Mapping

from msgspec import structs

from aliquot.manifests import objects
from aliquot.manifests.values import Malformed
from aliquot.model.filters import (
    NODE_NAME_FIELD,
    WHOLE_NUMBER,
    NodeFilter,
    NodeTerm,
    Operator,
    Repulsion,
    Requirement,
    Selector,
    Toleration,
)

_VOLUME_SOURCES = [field for field in structs.fields(objects.Volume) if field.name != "name"]


def node_filter(spec: objects.PodSpec) -> NodeFilter:
    affinity = spec.affinity.node_affinity.required if spec.affinity and spec.affinity.node_affinity else None
    return NodeFilter(_equals(spec.node_selector), node_terms(affinity), tuple(map(read_toleration, spec.tolerations)))


def node_terms(selector: objects.NodeSelector | None) -> tuple[NodeTerm, ...] | None:
    return None if selector is None else tuple(map(_node_term, selector.node_selector_terms))


def label_selector(selector: objects.LabelSelector) -> Selector:
    return _equals(selector.match_labels) + tuple(map(_requirement, selector.match_expressions))


def repulsions(spec: objects.PodSpec, namespace: str) -> tuple[Repulsion, ...]:
    """Namespaces' labels are not read, so a term with a namespace selector is taken to cover them all."""
    if not (spec.affinity and spec.affinity.pod_anti_affinity):
        return ()
    return tuple(
        Repulsion(
            label_selector(term.label_selector),
            frozenset(term.namespaces or [namespace]) if term.namespace_selector is None else None,
            term.topology_key,
        )
        for term in spec.affinity.pod_anti_affinity.required
        if term.label_selector is not None
    )


def unsupported_rule(spec: objects.PodSpec) -> str | None:
    """The first hard constraint that Aliquot cannot evaluate."""
    affinity = spec.affinity or objects.Affinity()
    if affinity.pod_affinity and affinity.pod_affinity.required:
        return "required pod affinity (podAffinity)"
    if affinity.pod_anti_affinity and affinity.pod_anti_affinity.required:
        return "required pod anti-affinity (podAntiAffinity)"
    if any(spread.when_unsatisfiable != "ScheduleAnyway" for spread in spec.topology_spread_constraints):
        return "topology spread with DoNotSchedule (topologySpreadConstraints)"
    for container in spec.containers + [init for init in spec.init_containers if init.restart_policy == "Always"]:
        for port in container.ports:
            if number := port.host_port or (spec.host_network and port.container_port):
                return f"host port {number} (hostPort)"
    for volume in spec.volumes:
        for source in _VOLUME_SOURCES:
            if getattr(volume, source.name) is not None:
                return f"the volume {volume.name} ({source.encode_name})"
    return None


def _equals(labels: Mapping[str, str]) -> Selector:
    return tuple(Requirement(key, Operator.IN, (value,)) for key, value in sorted(labels.items()))


def _node_term(term: objects.NodeSelectorTerm) -> NodeTerm:
    for expression in term.match_fields:
        if expression.key != NODE_NAME_FIELD:
            raise Malformed.value("the key in matchFields", expression.key, NODE_NAME_FIELD)
    return NodeTerm(tuple(map(_requirement, term.match_expressions)), tuple(map(_requirement, term.match_fields)))


def _requirement(expression: objects.Expression) -> Requirement:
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


def read_toleration(toleration: objects.Toleration, *, any_key: bool = False) -> Toleration:
    """With `any_key`, as for a device, it may leave the key out whatever its operator."""
    if toleration.operator not in ("", "Equal", "Exists"):
        raise Malformed.value("a toleration's operator", toleration.operator, "Equal or Exists")
    if not (toleration.key or any_key) and toleration.operator != "Exists":
        raise Malformed("a toleration with no key needs the operator Exists")
    return Toleration(toleration.key, None if toleration.operator == "Exists" else toleration.value, toleration.effect)

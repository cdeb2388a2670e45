"""Chooses, for a waiting pod, the imagined nodes that it may be packed onto."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from aliquot.cluster.demand.shapes import NodeShape, NodeShapes, digest
from aliquot.engine.engine import Engine
from aliquot.manifests.dialects import native, nvidia
from aliquot.manifests.readers.node_pools import POOL_LABEL
from aliquot.manifests.readers.nodes import with_agent
from aliquot.model.cards import MAX_CARDS_PER_NODE, Card, CardKind, suits
from aliquot.model.jobs import Job, SubGroup
from aliquot.model.nodes import CPU, HOSTNAME, INSTANCE_TYPE, MEMORY, PODS, Node, PluginCapability
from aliquot.model.pods import Pod, Shape
from aliquot.model.policy import EngineOptions
from aliquot.model.selectors import ModelFilter, NodeFilter, Operator, Requirement, Selector, selects
from aliquot.model.unschedulable import Reason

GUESS = "guess"  # in place of a shape's family
_SMALL_CARD_MIB = 16 << 10
_LARGEST_CARD_MIB = 288 << 10
_AMPLE = 1 << 50
OF_CARDS = (nvidia.GPU, native.SLOT)  # the resources that the agent advertises
# For this long after Karpenter's first node of a type, others for the same guesses may be on their way.
_GUESSES_LAST_SECONDS = 120
_ABOUT_THE_POOL = (Reason.NODE_SELECTOR, Reason.NODE_AFFINITY, Reason.VOLUME_NODE, Reason.TAINT)


def is_stated(pod: Pod) -> bool:
    """Whether placeholders stand for the pod. Autoscalers judge the others rightly, such as those with claims."""
    requests = pod.shape.gpu_requests
    # A placeholder asks for an extended resource by its name, whether a device plugin or a claim will serve it.
    has_claims = any(
        not (spec.mappings and all(each.unless_advertised for (each,) in spec.requests)) for spec in pod.shape.claims
    )
    return bool(requests) and not has_claims and not all(request.share.profile for request in requests)


def card_resource(pod: Pod) -> str:
    """The resource by which a placeholder asks for the pod's cards."""
    return pod.shape.cards.resource or nvidia.GPU


def needs_certain_cards(shape: Shape) -> bool:
    """Whether the size or the model of the cards matters to the pod, and not only their number."""
    is_sized = any(request.share.memory_mib or request.share.profile for request in shape.gpu_requests)
    return is_sized or shape.cards.models != ModelFilter()


def topology_keys(pod: Pod) -> set[str]:
    """The labels, other than the hostname, by which the pod's place depends on that of other pods."""
    keys = set(_required_levels(pod.job.root))
    if rules := pod.constraints:
        keys |= {term.key for term in (*rules.affinity, *rules.anti_affinity)} | {each.key for each in rules.spreads}
    return keys - {HOSTNAME}


def _required_levels(group: SubGroup) -> Iterator[str]:
    yield from group.required
    for child in group.sub_groups:
        yield from _required_levels(child)


class Pool(NamedTuple):
    """Imagined nodes that are all alike. Pods share a node only if they have its pool in common."""

    name: str
    node: Node
    shape: NodeShape | None  # None for a guess
    too_small: tuple[NodeShape, ...] = ()  # for a guess: the known shapes that the pod would accept, and does not fit

    @property
    def family(self) -> str:
        return self.shape.family if self.shape else GUESS


@dataclass(slots=True)
class History:
    """What has come of asking for a node for one pod."""

    planned_on: str = ""  # the family that was last asked for. A node of it may be on its way
    refused: dict[str, float] = field(default_factory=dict)  # when the autoscaler said that it adds none, by family


class PoolChooser:
    """Asks an engine that has one idle node of each shape where a pod fits. It serves one round of packing."""

    def __init__(self, shapes: NodeShapes, histories: Mapping[str, History], now: float) -> None:
        self._shapes = shapes.all
        self._addable = shapes.given or self._shapes
        self._given_resources = {card.resource for shape in shapes.given for card in shape.node.cards}
        self._histories = histories
        self._engine = Engine(EngineOptions(evictions=False))
        self._fits: dict[object, tuple[list[Pool], tuple[NodeShape, ...]]] = {}
        self._guesses_last = any(
            POOL_LABEL in shape.node.labels and now - shape.first_seen < _GUESSES_LAST_SECONDS for shape in self._shapes
        )

    def pools_for(self, pod: Pod) -> list[Pool]:
        """Return the pools whose idle node holds the pod, best first: the smallest cards, and then the most."""
        if not is_stated(pod):
            return []
        key = pod.shape, pod.numa_requests, frozenset(topology_keys(pod))
        if key not in self._fits:
            self._fits[key] = self._probe(pod)
        pools, too_small = self._fits[key]
        history = self._histories.get(pod.uid) or History()
        left = [pool for pool in pools if pool.shape and not self._is_refused(pool.shape, history)]
        keeps_guess = history.planned_on == GUESS and self._guesses_last and not needs_certain_cards(pod.shape)
        if left and not keeps_guess:
            return sorted(left, key=lambda pool: pool.family != history.planned_on)
        # A node that came in vain and has no type could not be ruled out, so it would come again and again.
        came_in_vain = any(INSTANCE_TYPE not in s.node.labels and s.last_created > pod.created for s in too_small)
        if not pools and (came_in_vain or pod.shape.cards.resource in self._given_resources):
            return []
        return [_guess(pod, pools, too_small, is_alone=GUESS in history.refused)]

    def _is_refused(self, shape: NodeShape, history: History) -> bool:
        """Whether the autoscaler has refused the shape's family, and has added no node of it since."""
        if (when := history.refused.get(shape.family)) is None:
            return False
        return all(other.last_created < when for other in self._shapes if other.family == shape.family)

    def _probe(self, pod: Pod) -> tuple[list[Pool], tuple[NodeShape, ...]]:
        nodes = {shape: _supposing(shape.node, pod) if shape.is_given else shape.node for shape in self._shapes}
        for node in nodes.values():
            self._engine.set_node(node)
        self._engine.set_pod(structs.replace(pod, job=Job(), constraints=None))
        failures = {node: each.reason for each in self._engine.view.filter_results(pod.uid, 0) for node in each.nodes}
        self._engine.remove_pod(pod.uid)
        fitting = [shape for shape in self._addable if shape.name not in failures]
        fitting.sort(key=lambda s: (max(card.memory_mib for card in s.node.cards), -s.card_count, s.family, s.name))
        pools = [Pool(digest(s.name, sorted(nodes[s].labels.items())), nodes[s], s) for s in fitting]
        types_that_fit = {s.node.labels.get(INSTANCE_TYPE) for s in self._shapes if s.name not in failures}
        of_vendor = (s for s in self._shapes if any(c.resource == pod.shape.cards.resource for c in s.node.cards))
        too_small = (s for s in of_vendor if failures.get(s.name, Reason.TAINT) not in _ABOUT_THE_POOL)
        return pools, tuple(s for s in too_small if s.node.labels.get(INSTANCE_TYPE) not in types_that_fit)


def _guess(pod: Pod, known: list[Pool], too_small: tuple[NodeShape, ...], *, is_alone: bool) -> Pool:
    """A pool of nodes with just the cards that the pod needs, and room for anything else.

    With `is_alone`, only pods of one shape share it, so that a pod which no node can hold keeps no other waiting.
    """
    shape, requests, resource = pod.shape, pod.shape.gpu_requests, pod.shape.cards.resource
    kinds = (kind for pool in known if pool.shape for kind in sorted(pool.shape.kinds) if kind.memory_mib)
    usable = (
        k
        for k in kinds
        if k.resource == resource and not k.profile and all(suits(request.share, k) for request in requests)
    )
    # With the largest card there is, no slice is charged more than it will be, and none asks for more cards.
    mib = _LARGEST_CARD_MIB if any(request.share.memory_mib for request in requests) else _SMALL_CARD_MIB
    kind = next(usable, CardKind(mib, next(iter(shape.cards.models.use), "?"), 0))
    count = min(sum(request.count for request in requests), MAX_CARDS_PER_NODE)
    cards = tuple(Card(f"new-{at}", at, kind.model, kind.memory_mib, resource=resource) for at in range(count))
    node = with_agent(_supposing(Node("", {}, cards, capability=PluginCapability.NONE), pod))
    nodes = structs.replace(shape.nodes, preferred=())
    others = sorted(name for name, _ in shape.resources if "/" in name and name not in OF_CARDS)
    own = (shape.resources, requests) if is_alone else others
    name = digest(kind.memory_mib, kind.model, count, nodes, shape.cards.models, own, sorted(topology_keys(pod)))
    return Pool(name, node, None, too_small)


def _supposing(node: Node, pod: Pod) -> Node:
    """The node with the labels and resources that the pod needs, where it is not known which the node has."""
    labels = _supposed_labels(node.labels, pod.shape.nodes)
    labels = dict.fromkeys(topology_keys(pod), "any") | labels
    lacking = (name for name, _ in pod.shape.resources if name not in OF_CARDS)
    room = dict.fromkeys((CPU, MEMORY, PODS, "ephemeral-storage", *lacking), _AMPLE)
    return structs.replace(node, labels=labels, allocatable=room | node.allocatable)


def _supposed_labels(labels: dict[str, str], wanted: NodeFilter) -> dict[str, str]:
    labels = _satisfying(labels, wanted.selector)
    for terms in filter(None, (wanted.affinity, *wanted.volumes)):
        tries = ((term, _satisfying(labels, term.labels)) for term in terms)
        labels = next((tried for term, tried in tries if term.matches("", tried)), labels)
    return labels


def _satisfying(labels: dict[str, str], selector: Selector) -> dict[str, str]:
    labels = dict(labels)
    for each in selector:
        if each.key not in labels and each.key != HOSTNAME:
            on_key = tuple(other for other in selector if other.key == each.key)
            tries = ({each.key: value} for value in _values_to_try(each))
            labels |= next((label for label in tries if selects(on_key, label)), {})
    return labels


def _values_to_try(requirement: Requirement) -> tuple[str, ...]:
    match requirement.operator:
        case Operator.IN:
            return requirement.values
        case Operator.EXISTS:
            return ("any",)
        case Operator.GREATER | Operator.LESS:
            return tuple(str(int(requirement.values[0]) + step) for step in (1, -1))
    return ()

"""Reads a Node into the model. It never raises: a node whose cards cannot be read offers none, and says why."""

from collections import Counter
from collections.abc import Mapping

from msgspec import structs

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import Malformed, comma_list
from aliquot.manifests.core.containers import read_amounts
from aliquot.manifests.dialects import hami_annotations, lupine, mig, native, nvidia
from aliquot.manifests.dialects.registry import DIALECTS, find_resource
from aliquot.manifests.jobs.marks import DO_NOT_DISRUPT
from aliquot.manifests.readers.observed import with_observation
from aliquot.manifests.readers.shared_nodes import with_sharing
from aliquot.model.cards import MAX_CARD_MIB, MAX_CARDS_PER_NODE, Card, CardMode
from aliquot.model.nodes import PODS, Node, PluginCapability, is_device
from aliquot.model.pods import natural_sort_key
from aliquot.model.selectors import DELETED, DRIFTED, Taint
from aliquot.model.times import seconds

KEEPING_ANNOTATIONS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", DO_NOT_DISRUPT)
AUTOSCALER_TAINT = "ToBeDeletedByClusterAutoscaler"  # its value is the time at which it was added
KARPENTER_TAINT = "karpenter.sh/disrupted"
_KUBELET_DEFAULT_PODS = 110


def is_out_of_service(taint: Taint) -> bool:
    """Whether the taint says that its node is failing or being removed, and not whom the node is for."""
    is_leaving = taint.key in (AUTOSCALER_TAINT, KARPENTER_TAINT, DELETED, DRIFTED)
    return is_leaving or taint.key.startswith("node.kubernetes.io/")


def read_node(source: corev1.Node, problems: list[str]) -> Node:
    """Read a node, and append to `problems` what is wrong with it."""
    meta, status = source.metadata, source.status
    allocatable = read_amounts(status.allocatable or status.capacity, "status.allocatable", problems)
    allocatable.setdefault(PODS, _KUBELET_DEFAULT_PODS)
    try:
        cards = _cards(meta, allocatable)
        if mig.is_partitioned(allocatable) and not any(card.profile for card in cards):
            parent = next((card for card in cards if card.mode is CardMode.DIVIDED), None)
            cards = mig.with_advertised(cards, parent or nvidia.labelled_card(meta.labels), meta.labels, allocatable)
        capability, note = _capability(meta.annotations, allocatable, cards)
        has_agent = _has_agent(meta, allocatable, cards)
        accepting = not has_agent or _is_accepting(meta.annotations, allocatable, cards)
    except Malformed as error:
        problems.append(f"its cards take no pod: {error}")
        cards, capability, note = (), PluginCapability.NONE, f"has cards that cannot be read: {error}"
        has_agent, accepting = False, True
    taints = [Taint(each.key, each.value, each.effect) for each in source.spec.taints]
    taints += [Taint(DELETED)] if meta.deletion_timestamp else []  # a finalizer keeps it while it is drained
    node = Node(
        meta.name,
        allocatable,
        cards,
        meta.labels,
        tuple(taint for taint in taints if taint.effect != "PreferNoSchedule"),
        ready=all(condition.status.lower() == "true" for condition in status.conditions if condition.type == "Ready"),
        cordoned=source.spec.unschedulable,
        capability=capability,
        capability_note=note,
        soft_taints=tuple(taint for taint in taints if taint.effect == "PreferNoSchedule"),
        endpoint=lupine.read_endpoint(source),
        has_agent=has_agent,
        features=frozenset(status.declared_features) or None,
        unhealthy_devices=_unhealthy_devices(status, allocatable),
        is_kept=any(meta.annotations.get(key) == "true" for key in KEEPING_ANNOTATIONS),
        created=seconds(meta.creation_timestamp) if meta.creation_timestamp else 0.0,
    )
    node = with_sharing(node if accepting else _awaiting_agent(node), meta.annotations)
    return with_observation(node, text, problems) if (text := meta.annotations.get(native.OBSERVED)) else node


def read_live_node(source: corev1.Node, problems: list[str]) -> Node:
    """`read_node`, for a node that is no file's. One that awaits both its kubelet and its agent is not ready.

    An autoscaler's provider may create it with its instance type's resources, which read as NVIDIA's plugin's.
    """
    node, meta = read_node(source, problems), source.metadata
    if node.sharing:
        problems.append(f"it {node.sharing}")
    awaits_agent = meta.labels.get(native.AGENT_LABEL) == "true" and native.CARDS not in meta.annotations
    return structs.replace(node, ready=False) if awaits_agent and not source.status.conditions else node


def with_agent(node: Node) -> Node:
    """The node as it would be if the agent ran there."""
    if (
        not node.has_nvidia_cards
        or node.has_foreign_shares
        or (node.capability is PluginCapability.SLICES and node.accepting)
    ):
        return node
    allocatable = {**agents_devices(node.cards), **node.allocatable}
    allocatable[nvidia.GPU] = allocatable[native.SLOT] = sum(card.slots for card in node.cards)
    return structs.replace(
        node, allocatable=allocatable, capability=PluginCapability.SLICES, capability_note="", accepting=True
    )


def _unhealthy_devices(status: corev1.NodeStatus, allocatable: Mapping[str, int]) -> dict[str, int]:
    written = {name: value for name, value in status.capacity.items() if is_device(name) and not find_resource(name)}
    capacity = read_amounts(written, "status.capacity", [])
    return {name: count - allocatable[name] for name, count in capacity.items() if count > allocatable.get(name, count)}


def _awaiting_agent(node: Node) -> Node:
    """The node as it will be once its agent is back, but closed to pods. The kubelet may advertise no device now."""
    lacking = {name: count for name, count in agents_devices(node.cards).items() if not node.allocatable.get(name)}
    allocatable = node.allocatable | lacking
    return structs.replace(
        node, allocatable=allocatable, capability=PluginCapability.SLICES, capability_note="", accepting=False
    )


def _is_accepting(annotations: Mapping[str, str], allocatable: Mapping[str, int], cards: tuple[Card, ...]) -> bool:
    """Whether the node's agent says that it takes pods, and the kubelet advertises its devices.

    An agent that is killed says nothing, and one that has registered may say so before the node's status shows it.
    """
    if native.CARDS in annotations and not native.read_agent_status(annotations[native.CARDS]).accepting:
        return False
    in_service = any(card.healthy and card.slots and card.mode is not CardMode.DIVIDED for card in cards)
    return not in_service or bool(allocatable.get(nvidia.GPU) and allocatable.get(native.SLOT))


def agents_devices(cards: tuple[Card, ...]) -> dict[str, int]:
    """Count the devices that an agent advertises for these cards, by resource."""
    slots = sum(card.slots for card in cards)
    instances = Counter(mig.PREFIX + card.profile for card in cards if card.profile)
    return {**instances, nvidia.GPU: slots, native.SLOT: slots}


def _has_agent(meta: corev1.Meta, allocatable: Mapping[str, int], cards: tuple[Card, ...]) -> bool:
    """Whether the agent serves the kubelet, or did so last. Its annotation stays when another plugin takes over."""
    if not cards or lupine.SERVER_LABEL in meta.labels:
        return False
    if allocatable.get(native.SLOT):
        return True
    devices = allocatable.get(nvidia.GPU, 0)
    if devices > len(cards):  # the agent registers one resource after another, and HAMi too has several for a card
        return native.CARDS in meta.annotations and hami_annotations.REGISTER not in meta.annotations
    return native.CARDS in meta.annotations and not (devices or mig.is_partitioned(allocatable))


def _cards(meta: corev1.Meta, allocatable: Mapping[str, int]) -> tuple[Card, ...]:
    """Read the cards in the first dialect that describes them."""
    for dialect in DIALECTS:
        key = dialect.cards_annotation
        if not dialect.read_cards or (key and key not in meta.annotations):
            continue
        if (cards := dialect.read_cards(meta, allocatable)) is not None:
            return _with_node_annotations(_checked(key, cards), meta.annotations) if key else cards
    return ()


def _with_node_annotations(cards: list[Card], annotations: Mapping[str, str]) -> tuple[Card, ...]:
    """Sort the cards, and apply HAMi's cordons and link scores, which name them by UUID."""
    cordoned = comma_list(annotations.get(hami_annotations.CORDON, ""))
    links = hami_annotations.link_scores(annotations.get(hami_annotations.SCORES, ""))
    if len({card.index for card in cards}) < len(cards):
        cards = sorted(cards, key=lambda card: (card.profile, natural_sort_key(card.uuid or "")))
    cards = sorted(cards, key=lambda card: card.index)
    return tuple(
        structs.replace(
            card,
            links=card.links or links.get(card.uuid or "", ()),
            cordoned=card.uuid in cordoned or card.parent in cordoned,
            slots=card.slots if card.memory_mib else min(card.slots, 1),
        )
        for card in cards
    )


def _checked(key: str, cards: tuple[Card, ...]) -> list[Card]:
    if len(cards) > MAX_CARDS_PER_NODE:
        raise Malformed(f"{key} lists {len(cards)} cards, above the limit of {MAX_CARDS_PER_NODE}")
    if len({card.uuid for card in cards if card.uuid}) < len(cards):
        raise Malformed(f"each card in {key} needs a UUID of its own")
    for card in cards:
        if not all(0 <= n <= MAX_CARD_MIB for n in (card.memory_mib, card.cores, card.slots, abs(card.numa))):
            raise Malformed(f"{key}: a number of the card {card.uuid} is not from 0 to {MAX_CARD_MIB}")
    return list(cards)


def _capability(
    annotations: Mapping[str, str], allocatable: Mapping[str, int], cards: tuple[Card, ...]
) -> tuple[PluginCapability, str]:
    """Tell what the node's plugin can give, and why not more, from its resources. Annotations outlive their writers."""
    if not cards:
        return PluginCapability.NONE, ""
    if allocatable.get(native.SLOT):
        return PluginCapability.SLICES, ""
    devices = allocatable.get(nvidia.GPU, 0)
    if not (devices or mig.is_partitioned(allocatable)):
        return PluginCapability.NONE, f"has no device plugin that advertises {nvidia.GPU} or {native.SLOT}"
    # HAMi's plugin advertises several devices a card, unless it was told not to split them.
    physical = [card for card in cards if not card.profile]
    has_hami_count = devices > len(physical) or all(card.slots == 1 for card in physical)
    if hami_annotations.REGISTER in annotations and has_hami_count:
        return PluginCapability.NONE, "is still run by HAMi's device plugin, and takes no new GPU pod"
    return PluginCapability.WHOLE_CARDS, "runs NVIDIA's device plugin, which gives only whole cards of its own choice"

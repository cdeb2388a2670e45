"""Aliquot's own stored formats: a node's cards, and a pod's annotations. docs/formats.md describes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.core.containers import Container
from aliquot.manifests.dialects.dialect import Dialect, Requests, Resource, with_unrecorded
from aliquot.manifests.dialects.mig import instance_of
from aliquot.model.cards import APP, DEFAULT_SLOTS, MAX_CARD_MIB, Card, CardMode, CardUse, Grant, MigPlacement
from aliquot.model.pods import Grants, Move, Nomination, Placement
from aliquot.model.times import seconds, timestamp

CARDS = "aliquot.io/cards"
CEILING = "aliquot.io/gpumem-ceiling"  # written by a pod's author
CHARGED = "aliquot.io/charged"  # the queue of a pod that has cards and no grant
GRANTS = "aliquot.io/grants"
IDLE_SINCE = "aliquot.io/idle-since"  # idle_mark.py reads it
NOMINATION = "aliquot.io/nomination"
OBSERVED = "aliquot.io/observed"  # a node's annotation, from its observer
REFUSED = "aliquot.io/refused"
MARKS = "aliquot.io/marks"
REQUEUED = "aliquot.io/requeued"  # on a workload that the scheduler is to resume, or a pod that it is about to evict
RESIZE = "aliquot.io/resize"  # written by a user
RESIZE_STATUS = "aliquot.io/resize-status"
RESIZE_REPORT = "aliquot.io/resize-report"
ENFORCEMENT = "aliquot.io/enforcement"  # a namespace's label
REPORT_ONLY = "report-only"
SLOT = "aliquot.io/slot"
AGENT_LABEL = "aliquot.io/agent"  # "true" on the nodes that the agent is to run on
OBSERVER_LABEL = "aliquot.io/observer"  # likewise for the observer, by default
OPT_OUT_LABELS = ("aliquot.io/webhook", "hami.io/webhook")  # of a pod or namespace that the webhook skips
OPT_OUT = "ignore"
SANDBOX_AGENT_PORT = "aliquot.io/sandbox-agent-port"  # a node's label
AGENT_PORT = 9394
SCHEDULER_NAME = "aliquot"
DEFAULT_SCHEDULER = "default-scheduler"
# Their GPU pods are made with a node, or must start without the webhook. The chart has the same default.
EXEMPT_NAMESPACES = ("gpu-operator", "nvidia-gpu-operator", "kai-resource-reservation")
# The path that a runtime names when it fails to start a GPU container because it has ignored the CDI device.
CDI_DISABLED_PATH = "/.aliquot/needs-CDI-enabled-in-the-container-runtime"
PRELOAD_LIST = "/etc/ld.so.preload"  # the agent mounts its own there in each GPU container
VERSION = 1

_Amount = Annotated[int, Meta(ge=0, le=MAX_CARD_MIB)]


def component_labels(component: str) -> dict[str, str]:
    """The labels that the chart gives to the pods of a component, such as `agent`."""
    return {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": component}


class Versioned(Struct):
    version: int


class _Instance(Struct, omit_defaults=True):
    uuid: str
    profile: str
    memory_mib: int
    healthy: bool = True
    cause: str = ""
    site: MigPlacement | None = None


class _Card(Struct, omit_defaults=True):
    uuid: str
    index: int
    model: str
    memory_mib: int
    slots: int = DEFAULT_SLOTS
    numa: int = 0
    healthy: bool = True
    cause: str = ""
    links: tuple[tuple[str, int], ...] = ()
    instances: list[_Instance] | None = None  # a list, if only an empty one, where the card is in MIG mode


class Problem(Struct, frozen=True, order=True):
    """A limit that is not in force on a node."""

    reason: str
    message: str
    pod: str = ""  # NAMESPACE/NAME


class AgentStatus(Struct, frozen=True):
    """The status that a node's agent publishes with its cards."""

    accepting: bool = True  # false while the agent is leaving, or the kubelet has not yet taken its devices
    problems: tuple[Problem, ...] = ()


class _Cards(Versioned, omit_defaults=True):
    cards: list[_Card]
    accepting: bool = True
    problems: tuple[Problem, ...] = ()


class _Grant(Struct, omit_defaults=True):
    uuid: str | None
    memory_mib: _Amount
    cores: _Amount
    index: int | None = None
    profile: str = ""
    ceiling_mib: _Amount = 0
    resource: str = ""


class _Grants(Versioned):
    containers: dict[str, list[_Grant]]


class _GrantContext(Versioned):
    queue: str | None = None
    remote_server: str | None = None
    moved: bool = False
    resized: bool = False


class Refused(NamedTuple):
    """Why the agent will not start a pod where it is bound."""

    reason: str
    message: str


class _Refused(Versioned):
    uid: str
    reason: str
    message: str


class _Marks(Versioned):
    keys: tuple[str, ...]


class _Move(Struct):
    uid: str
    owner: str
    node: str
    containers: dict[str, list[_Grant]]
    resources: dict[str, Annotated[int, Meta(ge=0, le=1 << 60)]]


class _Nomination(Versioned):
    node: str
    containers: dict[str, list[_Grant]]
    expires: datetime
    moves: list[_Move] = []


_Format = TypeVar("_Format", bound=Versioned)


def check_version(key: str, version: int) -> None:
    if version != VERSION:
        raise Malformed(f"{key} has version {version}, and this Aliquot reads version {VERSION}")


def decode_stored(key: str, text: str, kind: type[_Format]) -> _Format:
    try:
        try:
            stored = msgspec.json.decode(text, type=kind)
        except msgspec.ValidationError:  # another version is the likelier cause
            check_version(key, msgspec.json.decode(text, type=Versioned).version)
            raise
        check_version(key, stored.version)
        return stored
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Malformed(f"{key}: {error}") from None


def read_cards(text: str, key: str = CARDS) -> tuple[Card, ...]:
    """Decode a node's cards. Each card in MIG mode is followed by its instances."""
    cards: list[Card] = []
    listed = decode_stored(key, text, _Cards).cards
    for stored, card in zip(listed, msgspec.convert(listed, list[Card], from_attributes=True), strict=True):
        cards.append(card if stored.instances is None else msgspec.structs.replace(card, mode=CardMode.DIVIDED))
        for each in stored.instances or ():
            if not each.profile:
                raise Malformed(f"{key}: each instance of {card.uuid} needs a profile")
            instance = instance_of(card, each.uuid, each.profile, each.memory_mib, each.site, healthy=each.healthy)
            cards.append(msgspec.structs.replace(instance, cause=each.cause or card.cause))
    return tuple(cards)


def read_agent_status(text: str) -> AgentStatus:
    stored = decode_stored(CARDS, text, _Cards)
    return AgentStatus(stored.accepting, stored.problems)


def write_cards(cards: Sequence[Card], status: AgentStatus = AgentStatus()) -> str:  # noqa: B008 - it is frozen
    stored = []
    for card in (card for card in cards if card.mode is not CardMode.MIG):
        stored.append(entry := msgspec.convert(card, _Card, from_attributes=True))
        if card.mode is CardMode.DIVIDED:
            instances = [each for each in cards if each.parent == card.uuid]
            entry.instances = msgspec.convert(instances, list[_Instance], from_attributes=True)
    return msgspec.json.encode(_Cards(VERSION, stored, status.accepting, status.problems)).decode()


def read_grants(text: str) -> Grants:
    return _as_grants(decode_stored(GRANTS, text, _Grants).containers)


def _as_grants(containers: dict[str, list[_Grant]]) -> Grants:
    return {container: tuple(map(_as_grant, given)) for container, given in containers.items()}


def _as_grant(g: _Grant) -> Grant:
    return Grant(g.uuid, g.memory_mib, g.cores, g.index, g.profile, g.ceiling_mib, g.resource)


def _stored(grants: Grants) -> dict[str, list[_Grant]]:
    return {
        container: [_Grant(g.uuid, g.memory_mib, g.cores, g.index, g.profile, g.ceiling_mib, g.resource) for g in given]
        for container, given in grants.items()
    }


def grants_as_json(grants: Grants) -> dict[str, object]:
    return dict(msgspec.to_builtins(_stored(grants)))


def write_grants(grants: Grants, queue: str | None = None, server: str | None = None, *, moved: bool = False) -> str:
    context = {key: value for key, value in {"queue": queue, "remote_server": server, "moved": moved}.items() if value}
    return msgspec.json.encode({"version": VERSION, "containers": _stored(grants), **context}).decode()


def write_charged(queue: str) -> str:
    """Encode the queue as a grant does, so that `read_granted_queue` reads either."""
    return msgspec.json.encode({"version": VERSION, "queue": queue}).decode()


def read_granted_server(text: str) -> str | None:
    return decode_stored(GRANTS, text, _GrantContext).remote_server


def read_granted_queue(text: str) -> str | None:
    return decode_stored(GRANTS, text, _GrantContext).queue


def was_moved(annotations: Mapping[str, str]) -> bool:
    """Whether the grant says that the pod replaces one that compaction evicted."""
    return _grant_says(annotations, "moved")


def was_resized(annotations: Mapping[str, str]) -> bool:
    """Whether the scheduler has accepted a resize of the pod, so that its spec may no longer say what it needs."""
    return _grant_says(annotations, "resized")


def _grant_says(annotations: Mapping[str, str], field: str) -> bool:
    text = annotations.get(GRANTS, "")
    try:
        return field in text and getattr(decode_stored(GRANTS, text, _GrantContext), field)
    except Malformed:
        return False


def read_refused(annotations: Mapping[str, str], uid: str) -> Refused | None:
    """Read the agent's refusal. One that is unreadable, or was copied from a pod with another UID, is ignored."""
    try:
        stored = decode_stored(REFUSED, annotations[REFUSED], _Refused) if REFUSED in annotations else None
    except Malformed:
        return None
    return Refused(stored.reason, stored.message) if stored and stored.uid == uid else None


def write_refused(refused: Refused, uid: str) -> str:
    return msgspec.json.encode(_Refused(VERSION, uid, *refused)).decode()


@lru_cache(maxsize=16)
def read_marks(text: str) -> tuple[str, ...]:
    """Decode the keys of the autoscalers' annotations that Aliquot wrote on a pod."""
    return decode_stored(MARKS, text, _Marks).keys


def write_marks(keys: Iterable[str]) -> str:
    return msgspec.json.encode(_Marks(VERSION, tuple(keys))).decode()


def write_requeued() -> str:
    return msgspec.json.encode(Versioned(VERSION)).decode()


_OPTIONAL: dict[str, Callable[[str], object]] = {
    REFUSED: partial(decode_stored, REFUSED, kind=_Refused),
    NOMINATION: partial(decode_stored, NOMINATION, kind=_Nomination),
    MARKS: read_marks,
    RESIZE_REPORT: partial(decode_stored, RESIZE_REPORT, kind=Versioned),
}


def unreadable_annotations(annotations: Mapping[str, str]) -> list[str]:
    """A warning for each refusal, nomination, list of marks or report that cannot be read. It counts as absent."""
    causes = []
    for key, read in _OPTIONAL.items():
        if text := annotations.get(key):
            try:
                read(text)
            except Malformed as error:
                causes.append(f"{error}; it counts as absent")
    return causes


def read_nomination(text: str) -> Nomination:
    stored = decode_stored(NOMINATION, text, _Nomination)
    moves = tuple(
        Move(move.uid, move.owner, move.node, _as_grants(move.containers), tuple(sorted(move.resources.items())))
        for move in stored.moves
    )
    return Nomination(stored.node, _as_grants(stored.containers), seconds(stored.expires), moves)


def write_nomination(nomination: Nomination) -> str:
    moves = [_Move(m.uid, m.owner, m.node, _stored(m.grants), dict(m.resources)) for m in nomination.moves]
    expires = datetime.fromisoformat(timestamp(nomination.expires))
    stored = _Nomination(VERSION, nomination.node, _stored(nomination.grants), expires, moves)
    return msgspec.json.encode(stored).decode()


def _read_allocation(meta: corev1.Meta, containers: Sequence[Container], requests: Requests) -> list[CardUse]:
    phases = {container.name: container.phase for container in containers}
    uses = [
        CardUse(name, grant.share, phases.get(name, APP), grant.uuid, grant.index, ceiling_mib=grant.ceiling_mib)
        for name, grants in read_grants(meta.annotations[GRANTS]).items()
        for grant in grants
    ]
    return with_unrecorded(uses, requests) if uses else []


def _write_allocation(placement: Placement) -> dict[str, str]:
    pod, server = placement.pod, placement.pod.server
    if not (placement.grants or server or pod.stale_record or pod.was_moved):
        return {}
    return {GRANTS: write_grants(placement.grants, pod.job.queue, server.name if server else None, moved=pod.was_moved)}


DIALECT = Dialect(
    resources=(Resource(SLOT, asks=False, advertised=True, as_amount=None),),
    labels=(ENFORCEMENT,),
    read_allocation=_read_allocation,
    write_allocation=_write_allocation,
    allocation_annotation=GRANTS,
    written_annotations=(CHARGED, NOMINATION, REFUSED, MARKS, REQUEUED, RESIZE_STATUS, RESIZE_REPORT, IDLE_SINCE),
    read_cards=lambda meta, allocatable: read_cards(meta.annotations[CARDS]),
    cards_annotation=CARDS,
)

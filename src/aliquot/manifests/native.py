"""Aliquot's own stored formats: a node's cards and a pod's grants. docs/formats.md describes them."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from aliquot.manifests.values import Malformed
from aliquot.model.cards import DEFAULT_SLOTS, MAX_CARD_MIB, Card, Grant
from aliquot.model.pods import Grants

CARDS = "aliquot.io/cards"
GRANTS = "aliquot.io/grants"
SLOT = "aliquot.io/slot"
SCHEDULER_NAME = "aliquot"
VERSION = 1

_Amount = Annotated[int, Meta(ge=0, le=MAX_CARD_MIB)]


class _Versioned(Struct):
    version: int


class _Card(Struct, omit_defaults=True):
    uuid: str
    index: int
    model: str
    memory_mib: int
    slots: int = DEFAULT_SLOTS
    numa: int = 0
    healthy: bool = True


class _Cards(_Versioned):
    cards: list[_Card]


class _Grant(Struct, omit_defaults=True):
    uuid: str | None
    memory_mib: _Amount
    cores: _Amount
    index: int | None = None


class _Grants(_Versioned):
    containers: dict[str, list[_Grant]]


_Format = TypeVar("_Format", bound=_Versioned)


def _decode(key: str, text: str, kind: type[_Format]) -> _Format:
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise Malformed(f"{key} has version {version}, and this Aliquot reads version {VERSION}")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Malformed(f"{key}: {error}") from None


def read_cards(text: str) -> tuple[Card, ...]:
    return tuple(Card(**msgspec.structs.asdict(card)) for card in _decode(CARDS, text, _Cards).cards)


def write_cards(cards: Sequence[Card]) -> str:
    stored = msgspec.convert(cards, list[_Card], from_attributes=True)
    return msgspec.json.encode(_Cards(VERSION, stored)).decode()


def read_grants(text: str) -> Grants:
    containers = _decode(GRANTS, text, _Grants).containers
    return msgspec.convert(containers, dict[str, tuple[Grant, ...]], from_attributes=True)


def grants_as_json(grants: Grants) -> dict[str, list[dict[str, object]]]:
    return {
        container: [msgspec.to_builtins(_Grant(g.uuid, g.memory_mib, g.cores, g.index)) for g in given]
        for container, given in grants.items()
    }


def write_grants(grants: Grants) -> str:
    return msgspec.json.encode({"version": VERSION, "containers": grants_as_json(grants)}).decode()

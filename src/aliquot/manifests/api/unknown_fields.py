"""Finds the fields of an object that Aliquot does not know, in the parts where ignoring one could give a wrong result.

Such a part has a type that derives from `Checked`. Decoding lists in its `unknown_fields` the path of each field, at
any depth below it, that its type lacks. A `Checked` type inside another keeps its own list. Any type may name the
fields that are known and need no reading in a class variable `unread`, as they are spelt in JSON.
"""

from collections.abc import Sequence
from functools import cache
from types import GenericAlias
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from aliquot.manifests.api.corev1 import ApiStruct

_KEY = "unknownFields"
_MOST_LISTED = 8
_LONGEST_NAME = 100


class Checked(ApiStruct):
    unknown_fields: Sequence[str] = ()  # a snapshot keeps these names in place of the fields


def describe_unknown(fields: Sequence[str]) -> str:
    """Name unknown fields, for a sentence such as "its device gpu-0 has ..."."""
    return f"the field{'s' if len(fields) > 1 else ''} {', '.join(fields)}, which Aliquot does not know"


def with_unknown_fields(document: Any, kind: type) -> Any:
    """Return a parsed document with `unknownFields` added to each `Checked` part that has any. It is not changed."""
    if is_checked(kind):
        try:
            msgspec.convert(document, _strict_type(kind))  # many times as fast as looking for them
        except msgspec.ValidationError:
            return _marked(document, _schema(kind), "", None)
    return document


def is_checked(kind: type) -> bool:
    """Whether the type is `Checked`, or holds one that is."""
    return (schema := _schema(kind)) is not None and schema.leads_to_checked


class _Schema(NamedTuple):
    """A struct, list or mapping that is or holds a struct. Any other type has None."""

    fields: "dict[str, _Schema | None] | None"  # of a struct
    item: "_Schema | None"  # of a list or a mapping
    checked: bool
    leads_to_checked: bool


@cache
def _schema(kind: type) -> _Schema | None:
    return _schema_of(inspect.type_info(kind), ())


def _schema_of(kind: inspect.Type, outer: tuple[type, ...]) -> _Schema | None:
    match kind:
        case inspect.UnionType():
            return next(filter(None, (_schema_of(option, outer) for option in kind.types)), None)
        case inspect.ListType(item_type=inner) | inspect.DictType(value_type=inner):
            item = _schema_of(inner, outer)
            return item and _Schema(None, item, False, item.leads_to_checked)
        case inspect.StructType(cls=cls) if cls not in outer:
            fields = {field.encode_name: _schema_of(field.type, (*outer, cls)) for field in kind.fields}
            checked = issubclass(cls, Checked)
            leads = checked or any(each.leads_to_checked for each in fields.values() if each)
            return _Schema(dict.fromkeys(getattr(cls, "unread", ())) | fields, None, checked, leads)
    return None


@cache
def _strict_type(kind: type) -> Any:
    """Return a type that accepts a document only if `_marked` would find nothing in it."""
    return _strict_type_of(_schema(kind), is_inside=False)


def _strict_type_of(schema: _Schema | None, *, is_inside: bool) -> Any:
    if schema is None or not (schema.leads_to_checked or is_inside):
        return Any
    if schema.fields is None:
        item = _strict_type_of(schema.item, is_inside=is_inside)
        return GenericAlias(list, item) | GenericAlias(dict, (str, item)) | None
    is_inside |= schema.checked
    names = {f"field{at}": key for at, key in enumerate(schema.fields)}
    fields = [(name, _strict_type_of(schema.fields[key], is_inside=is_inside), None) for name, key in names.items()]
    return msgspec.defstruct("Strict", fields, rename=names, forbid_unknown_fields=is_inside, gc=False) | None


def _marked(value: Any, schema: _Schema | None, path: str, found: list[str] | None) -> Any:
    """`found` gathers the unknown fields for the nearest `Checked` part, in which `path` is the value's place."""
    if schema is None or not (schema.leads_to_checked or found is not None):
        return value
    if isinstance(value, list):
        return [_marked(item, schema.item, f"{path}[{at}]", found) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if schema.fields is None:
        return {key: _marked(item, schema.item, f"{path}.{key}", found) for key, item in value.items()}
    if schema.checked:
        path, found = "", []
    marked = {}
    for key, item in value.items():
        inner = schema.fields.get(key)
        marked[key] = item if inner is None else _marked(item, inner, f"{path}.{key}", found)
        if found is not None and item is not None and key not in schema.fields:
            found.append(f"{path}.{key}"[1 : _LONGEST_NAME + 1])
    if schema.checked and found:
        marked[_KEY] = sorted(found)[:_MOST_LISTED]
    return marked

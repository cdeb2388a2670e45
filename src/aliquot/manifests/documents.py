"""Finds the Kubernetes objects in files, folders and standard input."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import ryaml

from aliquot.manifests.text import STDIN, label, line_at, read_text
from aliquot.model.errors import InputError

MAX_OBJECTS = 2_000_000
MAX_NESTING = 1000
_MAX_LIST_NESTING = 8
_SUFFIXES = (".yaml", ".yml", ".json")
# The YAML parser takes quadratic time on deep brackets, so they are refused before it sees them.
_DEEP_BRACKETS = re.compile(rf"(?:[\[{{][^\[\]{{}}]{{0,64}}+){{{MAX_NESTING}}}")
_TEMPLATE = re.compile(r"^[^#'\"\n]*?\{\{", re.MULTILINE)

Warn = Callable[[str], None]


class Document(NamedTuple):
    source: str
    api_version: str
    kind: str
    body: dict[Any, Any]


def read_documents(paths: Sequence[str], warn: Warn) -> Iterator[Document]:
    """Every object, in order. A List stands for its items."""
    count = 0
    for path in paths:
        for file in _files(path):
            source = label(file)
            before = count
            for number, parsed in enumerate(_parse(source, read_text(file)), 1):
                place = f"{source}: document {number}"
                for document in _objects(place, source, parsed, ("", ""), 0):
                    count += 1
                    if count > MAX_OBJECTS:
                        raise InputError(f"{place}: more than the limit of {MAX_OBJECTS} objects")
                    if document.kind:
                        yield document
                    elif document.body:
                        warn(f"{place}: skipped, because it has no kind")
            if count == before:
                warn(f"{source}: is empty")


def _files(path: str) -> list[str]:
    if path == STDIN or not Path(path).is_dir():
        return [path]

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    found = []
    for folder, folders, names in os.walk(path, onerror=unreadable):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES) and name[0] != "."]
    if not found:
        raise InputError(f"{path}: no .yaml, .yml or .json file in this folder")
    return [str(file) for file in sorted(found)]


def _parse(source: str, text: str) -> list[Any]:
    if deep := _DEEP_BRACKETS.search(text):
        raise InputError(f"{source}: line {line_at(text, deep.start())}: nested deeper than the limit of {MAX_NESTING}")
    if re.match(r"\s*[\[{]", text):
        for decode in (_one_json_value, msgspec.json.Decoder().decode_lines):
            try:
                return decode(text)
            except RecursionError:
                raise InputError(f"{source}: nested deeper than the limit of {MAX_NESTING}") from None
            except msgspec.MsgspecError:
                continue  # it may be YAML in flow style; if not, the YAML parser names the line
    try:
        return ryaml.loads_all(text)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {_describe(error, text)}") from None


def _one_json_value(text: str, /) -> list[Any]:
    return [msgspec.json.decode(text)]


def _describe(error: Exception, text: str) -> str:
    cause = re.sub(r"^\w+ error: ", "", " ".join(str(error).split()))
    if at := re.match(r"line ([0-9]+) ", cause):
        line = "".join(text.split("\n", int(at[1]))[int(at[1]) - 1 : int(at[1])])
        if line.lstrip(" ").startswith("\t"):
            return f"line {at[1]}: indented with a tab, where YAML needs spaces"
        if line.startswith("```"):
            return f"line {at[1]}: a Markdown fence; remove it"
    template = _TEMPLATE.search(text)
    if template and (not cause.startswith("line ") or cause.startswith(f"line {line_at(text, template.end())} ")):
        return f"line {line_at(text, template.end())}: an unrendered template; render it first, as with `helm template`"
    return cause


def _objects(place: str, source: str, parsed: Any, default: tuple[str, str], depth: int) -> Iterator[Document]:
    """`default` is the API version and kind of the items of a typed list, which need not repeat them."""
    if depth > _MAX_LIST_NESTING:
        raise InputError(f"{place}: Lists nested deeper than the limit of {_MAX_LIST_NESTING}")
    if parsed is None:
        parsed, default = {}, ("", "")
    if isinstance(parsed, list):
        parsed = {"kind": "List", "items": parsed}
    if not isinstance(parsed, dict):
        found = " ".join(str(parsed)[:60].split())
        raise InputError(f"{place}: expected a Kubernetes object, found {found!r}; from kubectl, use -o yaml")
    api_version, kind = (
        value if isinstance(value := parsed.get(key), str) else fallback
        for key, fallback in zip(("apiVersion", "kind"), default, strict=True)
    )
    items = parsed.get("items")
    if isinstance(items, list) and (kind.endswith("List") or not kind):
        typed = (api_version, kind.removesuffix("List")) if kind != "List" else ("", "")
        for item in items or [None]:
            yield from _objects(place, source, item, typed, depth + 1)
    else:
        yield Document(source, api_version, kind, parsed)

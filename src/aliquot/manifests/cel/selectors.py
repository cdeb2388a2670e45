"""CEL selectors and derived attributes, compiled once, and evaluated once for devices that are alike to them."""

import re
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from cel_expr_python import cel

from aliquot.manifests.api.values import Malformed
from aliquot.manifests.cel.cost import Size, device_size, max_steps
from aliquot.manifests.cel.library import environment, quantity_value, semver_value
from aliquot.manifests.cel.rewrite import translate
from aliquot.model.claims import OnCostly, SelectorError
from aliquot.model.devices import Attribute, Device, Scalar, qualified

MAX_LENGTH = 10 * 1024
MAX_STEPS = 1_000_000
_COSTLY_STEPS = 100_000  # on one device. Above that the engine also limits the steps over all devices
_MAX_CACHED = 4096

# A device's driver, whether it is shareable, and those of its attributes and capacities that a selector reads.
_Inputs = tuple[str, bool, tuple[tuple[str, Attribute], ...], tuple[tuple[str, int], ...]]

_PLAIN_LOOKUP = re.compile(
    r"""\bdevice\.(?:driver|allowMultipleAllocations|(attributes|capacity)\[['"]([^'"\\]*)['"]\]\.\??(\w+)\b(?!\s*\())"""
)


@lru_cache(maxsize=1024)
def compile_selector(text: str) -> "Selector":
    return Selector(text)


@lru_cache(maxsize=1024)
def compile_attribute(text: str) -> "DerivedAttribute":
    return DerivedAttribute(text)


class _Expression:
    """A compiled expression over a device. Making one raises Malformed, and evaluating it raises SelectorError."""

    _noun = "expression"

    def __init__(self, text: str) -> None:
        self._text = text
        self._quoted = repr(" ".join(text.split())[:120])
        if len(text) > MAX_LENGTH:
            raise Malformed(f"{self} is longer than the limit of {MAX_LENGTH} characters")
        try:
            self._program = environment().compile(translate(text))
            self._steps = max_steps(self._program.serialize())
        except (RuntimeError, TypeError) as error:
            raise Malformed(f"{self} does not compile: {_cause(error)}") from None
        if self._steps > MAX_STEPS:
            raise Malformed(f"{self} costs too much: above the limit of {MAX_STEPS} steps")
        self._steps_by_size: dict[Size, int] = {}
        self._results: dict[Hashable, tuple[int, Attribute | str | None]] = {}  # with its steps; text is an error
        self._reads_any_field = re.search(r"\bdevice\b", _PLAIN_LOOKUP.sub("", text)) is not None
        lookups = set(_PLAIN_LOOKUP.findall(text))
        self._attributes = tuple(f"{domain}/{name}" for table, domain, name in lookups if table == "attributes")
        self._capacities = [f"{domain}/{name}" for table, domain, name in lookups if table == "capacity"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return f"the {self._noun} {self._quoted}"

    def _result(self, device: Device, on_costly: OnCostly | None) -> Attribute | None:
        """The expression's value, or None if that is of a type that no attribute has."""
        names = tuple(device.attributes) if self._reads_any_field else self._attributes
        sizes = self._capacities_of(device) if self._capacities or self._reads_any_field else ()
        key = device.id.driver, device.shareable, names, sizes, *map(device.attributes.get, names)
        known = self._results.get(key)
        steps = known[0] if known else self._steps_on(_inputs(device, names, sizes))
        if _COSTLY_STEPS < steps <= MAX_STEPS and on_costly:
            on_costly(self, device, key, steps)
        if known is None:
            if len(self._results) >= _MAX_CACHED:
                self._results.clear()
            too_costly = steps > MAX_STEPS and f"costs too much: above the limit of {MAX_STEPS} steps"
            self._results[key] = known = steps, too_costly or self._evaluate(*_inputs(device, names, sizes))
        if isinstance(result := known[1], str):
            raise SelectorError(f"{self} {result}")
        return result

    def _steps_on(self, inputs: _Inputs) -> int:
        """Bound the steps on one device. With a list attribute that may be above the bound found when compiling."""
        driver, _, attributes, capacities = inputs
        values = [value for _, (_, value) in attributes]
        has_lists = any(isinstance(value, tuple) for value in values)
        if self._steps <= _COSTLY_STEPS and not has_lists:
            return self._steps
        size = device_size([name for name, _ in (*attributes, *capacities)], [driver, *values])
        if size not in self._steps_by_size:
            self._steps_by_size[size] = max_steps(self._program.serialize(), size)
        return self._steps_by_size[size] if has_lists else min(self._steps_by_size[size], self._steps)

    def _capacities_of(self, device: Device) -> tuple[tuple[str, int], ...]:
        every = [(qualified(device.id.driver, name), each.value) for name, each in device.capacity.items()]
        return tuple(every if self._reads_any_field else [entry for entry in every if entry[0] in self._capacities])

    def _evaluate(
        self,
        driver: str,
        shareable: bool,
        attributes: tuple[tuple[str, Attribute], ...],
        capacities: tuple[tuple[str, int], ...],
    ) -> Attribute | str | None:
        try:
            values = {name: _as_cel(*attribute) for name, attribute in attributes}
            view = {
                "driver": driver,
                "allowMultipleAllocations": shareable,
                "attributes": _by_domain(values),
                "capacity": _by_domain({name: quantity_value(amount) for name, amount in capacities}),
            }
            result = self._program.eval(data={"device": view})
        except (RuntimeError, ValueError) as error:
            return f"fails: {_cause(error)}"
        if result.type() == cel.Type.ERROR:
            return f"fails: {_cause(result.value())}"
        return _as_attribute(result)


class Selector(_Expression):
    _noun = "selector"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        if (kind := self._program.return_type()) not in (cel.Type.BOOL, cel.Type.DYN):
            raise Malformed(f"{self} must give true or false, not {kind.name().lower()}")

    def matches(self, device: Device, on_costly: OnCostly | None = None) -> bool:
        result = self._result(device, on_costly)
        if result is None or not isinstance(result[1], bool):
            raise SelectorError(f"{self} gives neither true nor false")
        return result[1]


class DerivedAttribute(_Expression):
    _noun = "derived attribute"

    def value(self, device: Device, on_costly: OnCostly | None = None) -> Attribute:
        if (result := self._result(device, on_costly)) is None:
            raise SelectorError(f"{self} gives no string, int, bool or version, nor a list of one of those")
        return result


def _inputs(device: Device, names: tuple[str, ...], capacities: tuple[tuple[str, int], ...]) -> _Inputs:
    attributes = tuple((name, device.attributes[name]) for name in names if name in device.attributes)
    return device.id.driver, device.shareable, attributes, capacities


def _as_cel(kind: str, value: Scalar | tuple[Scalar, ...]) -> object:
    if isinstance(value, tuple):
        return [_as_cel(kind, each) for each in value]
    return semver_value(str(value)) if kind == "version" else value


def _as_attribute(result: cel.Value) -> Attribute | None:
    if result.type() == cel.Type.UINT:
        return None
    value = result.plain_value()
    if not isinstance(value, list):
        return _as_scalar(value)
    items = list(filter(None, map(_as_scalar, value)))
    if len(items) < len(value) or len({kind for kind, _ in items}) > 1:
        return None
    return items[0][0] if items else "string", tuple(item for _, item in items)


def _as_scalar(value: object) -> tuple[str, Scalar] | None:
    match value:
        case bool():
            return "bool", value
        case int():
            return "int", value
        case str():
            return "string", value
        case {"semver": str(version)}:
            return "version", version
    return None


def _by_domain(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    domains: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        domain, _, short = name.partition("/")
        domains.setdefault(domain, {})[short] = value
    return domains


def _cause(error: object) -> str:
    """The runtime's message without its status code, or its position, which refers to the translated text."""
    line = str(error).partition("\n")[0]
    return re.sub(r"^(?:[A-Z_]+: )+(?:<input>:[-0-9:]+ )?| \[[A-Z_]+\]$| \(in container ''\)", "", line)[:200]

"""Selectors in which a name stays a name."""

import json
import math
import re
from collections.abc import Iterable, Mapping

from aliquot.diagnose.times import Window

_MARGIN_SECONDS = 300
_LONGEST_SECONDS = 6 * 3600


def equals(label: str, value: str) -> str:
    return f"{label}={json.dumps(value, ensure_ascii=False)}"


def one_of(label: str, values: Iterable[str], suffix: str = "") -> str:
    """`suffix` is a regular expression."""
    choices = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in values)
    return f"{label}=~{json.dumps(f'({choices}){suffix}' if suffix else choices, ensure_ascii=False)}"


def selector(metrics: Iterable[str], matchers: Iterable[str], cluster: Mapping[str, str]) -> str:
    every = [one_of("__name__", metrics), *matchers, *(equals(label, value) for label, value in cluster.items())]
    return f"{{{','.join(every)}}}"


def around(window: Window) -> tuple[str, float]:
    """The range and the time of a query for true samples. A range query would repeat old ones, and hide a gap."""
    length = math.ceil(min(window.end - window.start, _LONGEST_SECONDS)) + 2 * _MARGIN_SECONDS
    return f"[{length}s]", math.ceil(window.end) + _MARGIN_SECONDS

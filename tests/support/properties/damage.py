"""Text for a parser to fail on. Random text is refused at its first character, so most of this is nearly right."""

import re

from hypothesis import strategies as st

_SCRAPS = st.text(max_size=3) | st.sampled_from(
    [
        *" \t\n\0,:;=-.\"'[]{}#&*!|\\/",
        *("", "-1", "0", "13", "1e999", "nan", "null", "true", "²", "٣", "9" * 19, "9" * 30, "9" * 5000, "[" * 2000),
    ]
)


def _spliced(text, edits):
    words = re.findall(r"[0-9]+|[^\W0-9]+|.", text, re.DOTALL)
    numbers = [at for at, word in enumerate(words) if word.isdigit()]
    for at, at_number, replaced, scrap in edits:
        at = numbers[at % len(numbers)] if at_number and numbers else at % len(words)
        words[at] = scrap if replaced else scrap + words[at]
    return "".join(words)


def damaged(*samples):
    edits = st.lists(st.tuples(st.integers(0, 999), st.booleans(), st.booleans(), _SCRAPS), min_size=1, max_size=3)
    spliced = st.builds(_spliced, st.sampled_from(samples), edits)
    cut = st.builds(lambda text, at: text[: at % len(text)], st.sampled_from(samples), st.integers(0, 9999))
    return st.sampled_from([spliced] * 6 + [cut, st.text()]).flatmap(lambda chosen: chosen)

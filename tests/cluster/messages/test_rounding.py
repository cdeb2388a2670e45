import pytest

from tests.support.builders.objects import node
from tests.support.builders.teams import asking, queue, running
from tests.support.planning import plan


@pytest.mark.parametrize(
    ("held_mib", "wanted_mib", "message"),
    [
        (7049, 9001, "holds 0.44 of its limit of 0.75 cards; this pod needs 0.56"),
        (10000, 4000, "holds 0.625 of its limit of 0.75 cards; this pod needs 0.25"),
        (8000, 4001, "holds 0.5 of its limit of 0.75 cards; this pod needs 0.250062"),
        (12000, 16, "holds 0.75 of its limit of 0.75 cards; this pod needs 0.001"),
    ],
)
def test_cards_are_rounded_unless_the_pod_would_then_seem_to_fit(held_mib, wanted_mib, message):
    pods = running("first", "a-0", "q", mib=held_mib), asking("second", "q", mem=wanted_mib)
    assert plan(node("a", 16000, 16000), queue("q", limit=0.75), *pods).why("second") == f"QueueLimit: q {message}"

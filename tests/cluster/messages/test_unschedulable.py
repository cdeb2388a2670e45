import pytest

from aliquot.cluster.messages.unschedulable import _MESSAGES
from aliquot.model.unschedulable import Reason, Unschedulable
from tests.support.builders.objects import container, node, pod
from tests.support.builders.teams import pod_group, queue
from tests.support.planning import plan


def with_subclasses(record):
    return {record}.union(*map(with_subclasses, record.__subclasses__()))


def test_every_reason_and_every_record_has_a_message():
    assert {reason for _, reason in _MESSAGES} == set(Reason)
    assert {record for record, _ in _MESSAGES} == with_subclasses(Unschedulable)


@pytest.mark.parametrize(
    ("containers", "cause"),
    [
        ([container(gpu=1)], "then g-1 needs a whole card"),
        ([container("main", gpu=1), container("other", gpu=1)], "then, for g-1, main needs a whole card"),
        ([container("needs-a", gpu=1), container("needs-b", gpu=1)], "then, for g-1, needs-a needs a whole card"),
    ],
)
def test_the_cause_of_a_gang_reads_as_a_sentence_whatever_its_containers_are_called(containers, cause):
    members = [pod(f"g-{at}", *containers, annotations={"pod-group-name": "g"}) for at in range(2)]
    result = plan(node("n", *[16000] * len(containers)), queue("q", 8), pod_group("g", 2, queue="q"), *members)
    assert f"there is room for 1; {cause}" in result.why("g-0")

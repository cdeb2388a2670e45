"""The annotations that keep autoscalers from draining a pod's node."""

import json

import pytest

from aliquot.manifests.jobs import marks
from tests.support.builders.objects import (
    DO_NOT_DISRUPT,
    MARKED,
    MARKS,
    SAFE_TO_EVICT,
    labelled_node,
    node,
    owned_by,
    pod,
)
from tests.support.planning import plan


def marks_of(*objects):
    return {key: text for key, text in plan(*objects).placed["p"]["annotations"].items() if key in MARKED}


@pytest.mark.parametrize(
    "asking",
    [{"gpu": 1}, {"gpu": 1, "mem": 4000}, {"cores": 10}, {"annotations": {"gpu-fraction": "0.25"}}],
    ids=["whole", "slice", "compute", "fraction"],
)
def test_a_binding_marks_a_pod_that_gets_a_card(asking):
    assert marks_of(node("a", 16000), pod("p", **asking)) == MARKED


def test_a_card_from_nvidias_plugin_counts():
    assert marks_of(labelled_node("a", 1), pod("p", gpu=1)) == MARKED


def test_a_pod_with_no_card_and_a_daemon_sets_pod_get_none():
    assert marks_of(node("a", 16000), pod("p", cpu=1)) == {}
    assert marks_of(node("a", 16000), owned_by(pod("p", gpu=1), "DaemonSet", "probe")) == {}


@pytest.mark.parametrize("value", ["true", "false", "1h"])
def test_a_key_that_the_author_set_is_left_alone(value):
    written = marks_of(node("a", 16000), pod("p", gpu=1, annotations={DO_NOT_DISRUPT: value}))
    assert json.loads(written.pop(MARKS)) == {"version": 1, "keys": [SAFE_TO_EVICT]}
    assert written == {SAFE_TO_EVICT: "false"}


def test_marks_that_were_copied_from_a_running_pod_stay_aliquots():
    assert marks_of(node("a", 16000), pod("p", gpu=1, annotations=MARKED)) == MARKED


def test_a_mark_whose_value_was_changed_is_the_authors_from_then_on():
    changed = MARKED | {DO_NOT_DISRUPT: "1h"}
    patch = marks.changes(changed, marks.left_to_aliquot(marks.authors(changed)))
    assert marks.authors(changed | patch | {DO_NOT_DISRUPT: "true"}) == {DO_NOT_DISRUPT: "true"}
    assert marks.changes(changed, ()) == {SAFE_TO_EVICT: None, MARKS: None}


@pytest.mark.parametrize("record", ['{"version": 2, "keys": []}', "[", '{"version": 1, "keys": 3}'])
def test_with_an_unreadable_list_the_marks_are_the_authors_and_nothing_is_removed(record):
    annotations = MARKED | {MARKS: record}
    assert (marks.is_marked_to_stay(marks.authors(annotations)), marks.changes(annotations, ())) == (True, {})

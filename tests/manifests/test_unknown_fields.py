"""Unknown fields are listed on the nearest `Checked` part, and nowhere else."""

# ruff: noqa: RUF012

import copy
from typing import Any, ClassVar

import msgspec

from aliquot.manifests.api import corev1
from aliquot.manifests.api.corev1 import ApiStruct
from aliquot.manifests.api.decode import convert, decode
from aliquot.manifests.api.unknown_fields import Checked, describe_unknown, is_checked


class Leaf(ApiStruct):
    unread: ClassVar = ("timeAdded",)
    size: int = 0
    opaque: Any = None


class Part(Checked):
    by_name: dict[str, Leaf] = {}
    leaves: list[Leaf] = []


class Spec(Checked):
    parts: list[Part] = []
    leaf: Leaf | None = None


class Whole(ApiStruct):
    spec: Spec


def test_each_unknown_field_is_listed_on_the_nearest_checked_part() -> None:
    known = {"size": "3", "timeAdded": "now", "opaque": {"any": 1}, "absent": None}
    parts = [{"leaves": [known]}, {"byName": {"a": {"new": {}}}, "leaves": [known, {"newer": 0}]}]
    document = {"status": {"other": 1}, "spec": {"parts": parts, "leaf": {"sise": 1}}}
    before = copy.deepcopy(document)
    for whole in (convert(document, Whole)[0], decode(msgspec.json.encode(document), Whole)):
        assert whole.spec.unknown_fields == ["leaf.sise"]
        assert [part.unknown_fields for part in whole.spec.parts] == [(), ["byName.a.new", "leaves[1].newer"]]
        assert whole.spec.parts[0].leaves[0].size == 3
    assert document == before


def test_the_list_is_bounded() -> None:
    whole, _ = convert({"spec": {f"{at}{'x' * 5000}": 1 for at in range(500)}}, Whole)
    assert 100 < len(describe_unknown(whole.spec.unknown_fields)) < 1000


def test_pods_and_nodes_are_decoded_without_the_search() -> None:
    assert is_checked(Whole)
    assert not (is_checked(corev1.Pod) or is_checked(corev1.Node))

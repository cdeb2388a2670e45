"""Quota by model: what is reclaimed for it, what it protects, and how it is shown."""

import json

import pytest

from tests.support.builders import claims
from tests.support.builders.objects import GRANTS, node
from tests.support.builders.remote import divided, mig_node
from tests.support.builders.teams import asking, filling, many, pod_group, queue, running
from tests.support.builders.vendors import amd_node, on_amd
from tests.support.planning import plan, run

H100, T4 = "NVIDIA H100 80GB HBM3", "Tesla T4"
ON_H100 = {"annotations": {"nvidia.com/use-gputype": "H100"}}
ON_T4 = {"annotations": {"nvidia.com/use-gputype": "T4"}}


def fleet(h100=4, t4=4):
    return [node("h", *[16000] * h100, model=H100, labels={"pool": "h"}), node("t", *[16000] * t4, model=T4)]


def with_h100(name, of_h100, quota=None, **spec):
    return queue(name, quota, models={"H100": {"quota": of_h100}}, **spec)


def victims(result):
    return sorted(each["pod"].removeprefix("default/") for each in result.json["evictions"])


def nodes_of(result):
    return sorted(result.node(name) for name in result.placed)


def figures(result, name):
    return next(each for each in result.json["queues"] if each["name"] == name)


@pytest.mark.parametrize("wish", [ON_H100, {"spec": {"nodeSelector": {"pool": "h"}}}, {}])
def test_a_team_that_holds_many_t4s_gets_h100s_from_a_queue_within_its_general_quota(wish):
    held = filling("t", range(8), "a", "a"), filling("h", range(4), "b", "b")
    result = plan(fleet(4, 8), with_h100("a", 2, 2), queue("b", 4), *held, many(4, "new", "a", **wish))
    assert nodes_of(result) == ["h", "h"]
    assert [name[0] for name in victims(result)] == ["b", "b"]
    assert "b held 4 H100 cards against a fair share of 1" in result.json["evictions"][0]["message"]
    assert "their general quota" in result.why("new-3")


def test_a_quota_of_h100s_reclaims_no_t4():
    held = filling("t", range(4), "b", "b")
    result = plan(fleet(), with_h100("a", 4), queue("b", 4), held, asking("new", "a", **ON_T4))
    assert (victims(result), list(result.pending)) == ([], ["new"])


def test_a_queue_within_its_general_quota_takes_nothing_of_a_models_quota():
    held = filling("h", range(4), "a", "a")
    result = plan(fleet(), with_h100("a", 3), queue("b", 8), held, many(4, "new", "b", **ON_H100))
    assert (nodes_of(result), len(victims(result))) == (["h"], 1)
    assert "quota or share of a model" in result.why("new-3")


@pytest.mark.parametrize(("weight", "gets"), [(1, 4), (2, 5)])
def test_the_surplus_of_a_model_is_shared_by_weight_whatever_else_a_queue_holds(weight, gets):
    held = filling("t", range(16), "a", "a"), filling("h", range(8), "b", "b")
    teams = with_h100("a", 1, weight=weight), with_h100("b", 1)
    result = plan(fleet(8, 16), *teams, *held, many(8, "new", "a", **ON_H100))
    assert nodes_of(result) == ["h"] * gets
    assert f"a holds {gets} of its fair share of {gets} H100 cards, and cannot reclaim" in result.why("new-7")


def test_a_models_quota_holds_through_a_parent_that_states_none():
    teams = queue("d"), with_h100("a", 2, parent="d"), queue("e", 8), queue("b", 8, parent="e")
    result = plan(fleet(), *teams, filling("h", range(4), "b", "b"), many(4, "new", "a", **ON_H100))
    assert nodes_of(result) == ["h", "h"]
    assert figures(result, "d")["models"]["H100"]["quota"] == 2


@pytest.mark.parametrize("own", [{}, {"H100": {"quota": 3}}])
def test_a_parents_quota_serves_its_children_and_bounds_theirs(own):
    teams = with_h100("d", 1), queue("a", parent="d", models=own), queue("b", 8)
    result = plan(fleet(), *teams, filling("h", range(4), "b", "b"), many(4, "new", "a", **ON_H100))
    assert nodes_of(result) == ["h"]


def test_two_names_of_one_model_protect_each_other():
    teams = with_h100("a", 4), queue("b", models={"h100 80gb": {"quota": 3}})
    result = plan(fleet(), *teams, filling("h", range(4), "b", "b"), many(4, "new", "a", **ON_H100))
    assert nodes_of(result) == ["h"]


def test_a_models_limit_stops_a_reclaim():
    teams = queue("a", models={"H100": {"quota": 3, "limit": 1}}), queue("b", 8)
    result = plan(fleet(), *teams, filling("h", range(4), "b", "b"), many(2, "new", "a", **ON_H100))
    assert (len(victims(result)), result.pending["new-1"]["reason"]) == (1, "QueueModelLimit")


def test_slices_count_as_their_part_of_the_card():
    held = filling("h", range(4), "b", "b")
    result = plan(fleet(), with_h100("a", 1), queue("b", 8), held, many(6, "new", "a", mem=4000, **ON_H100))
    assert (nodes_of(result), len(victims(result))) == (["h"] * 4, 1)


def test_a_mig_instance_counts_as_its_part_of_its_parent():
    cards = mig_node("m", divided("m", 0, "3g.40gb", "3g.40gb"))
    record = {"main": [{"uuid": "MIG-m-0-0", "memory_mib": 40000, "cores": 0, "profile": "3g.40gb"}]}
    held = [running(f"b-{at}", "m-0", "b") for at in range(2)]
    for at, each in enumerate(held):
        grants = json.loads(each["metadata"]["annotations"][GRANTS]) | {"containers": record}
        each["metadata"]["annotations"][GRANTS] = json.dumps(grants).replace("m-0-0", f"m-0-{at}")
    teams = queue("a", models={"A100": {"quota": 0.5}}), queue("b", 8)
    result = plan(cards, *teams, held, many(2, "new", "a", mem=4000))
    assert (len(result.placed), len(victims(result))) == (1, 1)


def test_another_vendors_model_is_reclaimed():
    held = [on_amd(f"b-{at}", "b", on="amd") for at in range(2)]
    teams = queue("a", models={"MI300X": {"quota": 1}}), queue("b", 8)
    result = plan(fleet(), amd_node("amd", 2), *teams, held, on_amd("new-0", "a"), on_amd("new-1", "a"))
    assert (nodes_of(result), len(victims(result))) == (["amd"], 1)


def test_a_claim_is_reclaimed_for():
    devices = claims.resource_slice("h", *(claims.gpu("h", at, "16000Mi", productName=H100) for at in range(2)))
    new = [claims.wanting(f"new-{at}", "a", card=claims.exactly()) for at in range(2)]
    teams = with_h100("a", 1), queue("b", 8)
    result = plan(fleet(2)[0], claims.gpu_class(), devices, *teams, filling("h", range(2), "b", "b"), *new)
    assert (nodes_of(result), len(victims(result))) == (["h"], 1)


@pytest.mark.parametrize(("quota", "placed"), [(2, 0), (3, 3)])
def test_a_gang_reclaims_only_if_all_of_it_is_within_the_quota(quota, placed):
    gang = pod_group("g", 3), many(3, "new", "a", group="g", **ON_H100)
    result = plan(fleet(), with_h100("a", quota), queue("b", 8), filling("h", range(4), "b", "b"), *gang)
    assert len(result.placed) == len(victims(result)) == placed


def test_a_pod_that_accepts_several_models_takes_a_free_card_before_it_reclaims():
    result = plan(fleet(), with_h100("a", 4), queue("b", 8), filling("h", range(4), "b", "b"), asking("new", "a"))
    assert (nodes_of(result), victims(result)) == (["t"], [])


@pytest.mark.parametrize(("guaranteed", "free"), [("H100", "t"), ("T4", "h")])
def test_a_pod_that_accepts_several_models_keeps_off_those_that_others_are_guaranteed(guaranteed, free):
    result = plan(fleet(), queue("a", models={guaranteed: {"quota": 2}}), queue("b", 8), many(4, "new", "b"))
    assert nodes_of(result) == [free] * 4


def test_free_cards_go_first_to_the_queue_that_has_a_quota_of_them():
    pods = many(4, "b", "b", **ON_H100), many(4, "a", "a", **ON_H100)
    result = plan(fleet(), with_h100("a", 3), queue("b", 8, priority=200), *pods, evictions=False)
    assert sorted(result.placed) == ["a-0", "a-1", "a-2", "b-0"]


def test_a_pod_that_could_never_get_the_model_is_no_demand_for_it():
    elsewhere = many(4, "c", "c", **ON_T4), many(4, "d", "c", gpu=9)
    result = plan(fleet(), with_h100("a", 1), queue("c"), many(8, "a", "a", **ON_H100), *elsewhere)
    of_a = {"quota": 1, "limit": None, "fair_share": 4, "allocated": 4, "requested": 8}
    assert (figures(result, "a")["models"], "models" in figures(result, "c")) == ({"H100": of_a}, False)


class TestNonPreemptiblePods:
    @pytest.mark.parametrize("general", [0, 8])
    def test_they_run_within_the_models_quota_and_not_beyond(self, general):
        result = plan(fleet(), with_h100("a", 2, general), many(3, "new", "a", priority=100, **ON_H100))
        assert nodes_of(result) == ["h", "h"]
        assert result.why("new-2").startswith("QueueQuota: a holds 2 of its quota of 2 H100 cards in work that cannot")

    def test_a_models_quota_does_not_cover_other_models(self):
        result = plan(fleet(), with_h100("a", 3, 1), many(2, "new", "a", priority=100, **ON_T4))
        assert (nodes_of(result), result.pending["new-1"]["reason"]) == (["t"], "QueueQuota")

    def test_those_of_all_other_queues_together_leave_what_is_guaranteed(self):
        pods = (asking(name, name, priority=100, **ON_H100) for name in "bcd")
        result = plan(fleet(), with_h100("a", 2), *(queue(name, 4) for name in "bcd"), *pods)
        assert result.why("d") == (
            "ModelGuaranteed: other queues' quotas leave 2 H100 cards for work that cannot be preempted, "
            "which holds 2; this pod needs 1"
        )

    def test_they_leave_what_a_sibling_is_guaranteed_of_their_parents_quota(self):
        teams = with_h100("d", 3, 8), with_h100("a", 2, parent="d"), queue("b", 4, parent="d")
        assert nodes_of(plan(fleet(), *teams, many(2, "new", "b", priority=100, **ON_H100))) == ["h"]


@pytest.mark.parametrize(
    ("models", "problem"),
    [
        ({"H100": {"quota": -1}}, "spec.models.H100.quota"),
        ({"": {"quota": 1}}, "a quota with no model's name"),
        ({"H100": {"quota": 1}, "h100": {"quota": 2}}, "two quotas of one model: H100 and h100"),
        ({f"M{at}": {"quota": 1} for at in range(65)}, "has 65 quotas; the most is 64"),
    ],
)
def test_a_bad_quota_stops_only_its_queue(models, problem):
    result = plan(fleet(), queue("a", models=models), with_h100("b", 1), asking("a", "a"), asking("b", "b"))
    assert (list(result.placed), problem in result.why("a")) == (["b"], True)


def test_a_quota_of_a_model_that_no_card_has_draws_a_warning():
    result = plan(fleet(), queue("a", models={"H10": {"quota": 1}, "T4": {"quota": 1}}))
    assert result.warnings == ["the queue a has a quota of the model H10, and no card's model has that in its name"]


def test_plan_and_why_print_the_figures_by_model(tmp_path):
    teams = queue("a", models={"H100": {"quota": 2}, "T4": {"limit": 3}}), queue("b", 8)
    pods = [*filling("h", range(4), "b", "b"), running("old", "t-0", "a"), asking("new", "a", gpu=4, **ON_H100)]
    (path := tmp_path / "all.json").write_text(json.dumps({"kind": "List", "items": [*fleet(), *teams, *pods]}))
    rows = [line.split() for line in run("plan", path).stdout.splitlines()]
    assert ["a", "H100", "2", "none", "3", "0", "4"] in rows
    assert ["a", "T4", "0", "3", "-", "1", "-"] in rows
    assert "Its H100 cards: 0 held, quota 2, fair share 3, limit none" in run("why", "default/new", path).stdout

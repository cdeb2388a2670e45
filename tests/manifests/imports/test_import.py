"""`aliquot import`, and the same conversion in `plan`."""

import json
from collections import Counter

import pytest
import yaml
from click.testing import CliRunner

from aliquot.cli.main import app
from aliquot.model.errors import InputError
from tests.support.builders.kueue import (
    GPU,
    QUEUE,
    cluster_queue,
    cohort,
    flavor,
    local_queue,
    queued_job,
    quota,
    workload_priority,
)
from tests.support.builders.objects import node, pod, with_meta, workload
from tests.support.builders.teams import many, namespaced, node_with, queue
from tests.support.builders.vendors import AMD, MI300X, amd_node, on_amd
from tests.support.planning import plan

VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def invoke(project, *objects):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return CliRunner().invoke(app, ["import", project, "-"], input=text)


def imported(*objects, project="kueue"):
    """The Queues that are printed, and what is said beside them."""
    result = invoke(project, *objects)
    assert result.exit_code == 0, result.exception
    return list(yaml.safe_load_all(result.stdout)), result.stderr


def specs(*objects, project="kueue"):
    queues, said = imported(*objects, project=project)
    return {each["metadata"]["name"]: each["spec"] for each in queues}, said


def admitted(objects, wanted, resource=GPU):
    """How many pods of each ClusterQueue run on a roomy node, when each asks for one of the resource."""
    objects = [*objects, flavor(), *(local_queue(f"to-{name}", name) for name in wanted)]
    pods = [
        pod(f"{name}-{at}", labels={QUEUE: f"to-{name}"}, **{resource: 1})
        for name, count in wanted.items()
        for at in range(count)
    ]
    after_import, direct = (plan(node_with(40), pods, each).placed for each in (imported(*objects)[0], objects))
    assert after_import.keys() == direct.keys()
    return dict(Counter(name.partition("-")[0] for name in direct))


def pair(first, second, resource):
    return [cluster_queue("a", first, "ab", resource), cluster_queue("b", second, "ab", resource)]


# The amounts are those of the examples in Kueue's manual, which has them for CPUs.
@pytest.mark.parametrize("resource", [GPU, "cpu"])
@pytest.mark.parametrize(
    ("first", "second", "wanted", "expected"),
    [
        (9, 12, {"a": 25}, {"a": 21}),
        (9, 12, {"a": 25, "b": 25}, {"a": 9, "b": 12}),
        (quota(9, borrows=1), 12, {"a": 25}, {"a": 10}),
        (quota(9, borrows=1), 12, {"b": 25}, {"b": 21}),
        (9, quota(12, lends=1), {"a": 25}, {"a": 10}),
        (9, quota(12, lends=1), {"b": 25}, {"b": 21}),
        (9, quota(12, lends=1), {"a": 25, "b": 11}, {"a": 10, "b": 11}),
    ],
)
def test_two_queues_in_a_cohort_admit_what_kueue_does(first, second, wanted, expected, resource):
    assert admitted(pair(first, second, resource), wanted, resource) == expected


def test_a_queue_in_no_cohort_borrows_nothing():
    assert admitted([cluster_queue("a", 9), cluster_queue("b", 12)], {"a": 25}) == {"a": 9}


def test_a_queue_admits_the_quotas_of_all_its_flavors():
    objects = [flavor("spot"), flavor("steady"), cluster_queue("a", {"spot": 9, "steady": 18}, resource="cpu")]
    assert admitted(objects, {"a": 30}, "cpu") == {"a": 27}


def test_a_queue_borrows_only_the_flavors_that_it_lists():
    objects = [flavor("spot"), cluster_queue("a", 2, "ab"), cluster_queue("b", {"any": 3, "spot": 9}, "ab")]
    assert admitted(objects, {"a": 25}) == {"a": 5}


def test_names_that_kubernetes_would_not_read_as_text_are_quoted():
    printed = invoke("kueue", cluster_queue("n", 1, "1e3")).stdout
    assert "name: 'n'" in printed and "parent: '1e3'" in printed


def test_a_cohorts_own_quota_is_for_the_members_that_list_the_resource():
    objects = [cohort("all", 12), cluster_queue("a", 0, "all"), cluster_queue("b", 4, "all", "cpu")]
    assert admitted(objects, {"a": 25}) == {"a": 12}
    assert admitted(objects, {"b": 25}) == {}


def test_cohorts_share_their_parents_quota_by_weight_and_within_their_own_limits():
    def tree(of_big=None):
        big = cohort("big", of_big, parentName="top", fairSharing={"weight": "0.75"})
        small = cohort("small", parentName="top", fairSharing={"weight": "250m"})
        return [cohort("top", 16), big, small, cluster_queue("a", 0, "big"), cluster_queue("b", 0, "small")]

    assert admitted(tree(), {"a": 25, "b": 25}) == {"a": 12, "b": 4}
    assert admitted(tree(quota(2, borrows=3)), {"a": 25}) == {"a": 5}
    assert admitted(tree(quota(2, lends=1)), {"b": 25}) == {"b": 17}


def test_a_job_is_admitted_whole_or_not_at_all():
    objects = node_with(8), flavor(), cluster_queue("a", 2), local_queue("team", "a")
    job = queued_job("j", "team", 3, suspend=True)
    assert plan(*objects, job).placed == {}
    assert len(plan(*objects, with_meta(job, annotations={"kueue.x-k8s.io/job-min-parallelism": "2"})).placed) == 2


@pytest.mark.parametrize("key", ["nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "pool"])
def test_flavors_become_quotas_by_model(key):
    models = {"t": "Tesla-T4", "h": "NVIDIA-H100-80GB-HBM3", "l": "NVIDIA-L4"}
    nodes = [node(name, *[16000] * 4, model=model, labels={key: model}) for name, model in models.items()]
    flavors = [flavor(name, {key: models[name]}) for name in "th"]
    teams = [cluster_queue("a", {"t": 2, "h": quota(1, borrows=1)}, "ab"), cluster_queue("b", {"h": 3}, "ab")]
    queues, _ = imported(*nodes, *flavors, *teams, local_queue("a", "a"), local_queue("b", "b"))
    assert queues[1]["spec"]["models"] == {
        "H100 80GB HBM3": {"quota": 1, "limit": 2},
        "L4": {"limit": 0},
        "Tesla T4": {"quota": 2, "limit": 2},
    }
    for team, expected in (("a", {"t": 2, "h": 2}), ("b", {"h": 4})):
        result = plan(nodes, queues, many(9, "p", labels={QUEUE: team}))
        assert Counter(map(result.node, result.placed)) == expected


def test_a_queue_gets_only_the_cards_of_the_vendors_that_it_covers():
    objects = [node_with(4), amd_node("amd", 4), flavor(), cluster_queue("a", 3, resource=AMD), cluster_queue("b", 2)]
    for team, expected in (("a", {"amd": 3}), ("b", {"n": 2})):
        result = plan(objects, many(4, "p", team), [on_amd(f"q-{at}", team) for at in range(4)])
        assert Counter(map(result.node, result.placed)) == expected
    found, said = specs(volcano("v", capability={AMD: 2}), project="volcano")
    assert found["v"]["gpu"]["limit"] == 2 and "the cards of all vendors share its quota and limit" in said


def test_a_flavor_of_any_nvidia_card_adds_nothing_to_the_limit_of_another_vendors_model():
    both = cluster_queue("a", {"mi": 2}, resource=AMD)
    both["spec"]["resourceGroups"] += cluster_queue("a", {"any": 5})["spec"]["resourceGroups"]
    found, _ = specs(flavor("mi", MI300X), flavor("any"), both)
    assert found["a"]["models"] == {"MI300X": {"quota": 2, "limit": 2}}


def test_a_name_that_the_cluster_would_refuse_is_noted():
    _, said = specs(flavor(), cluster_queue("a", 1, cohortName="My Org"))
    assert "the cluster will refuse the name 'My Org'" in said and "the name 'a'" not in said


def test_a_selector_keeps_out_other_namespaces_and_none_keeps_out_all():
    only = {"matchLabels": {"kubernetes.io/metadata.name": "ours"}}
    teams = cluster_queue("a", 4, namespaceSelector=only), cluster_queue("b", 4, namespaceSelector=None)
    pods = [many(1, team, team, namespace=namespace)[0] for team in "ab" for namespace in ("ours", "theirs")]
    assert list(plan(node_with(4), imported(*teams)[0], pods).placed) == ["ours/a-0"]


def test_without_nodes_a_model_is_read_from_the_label_and_the_rest_is_said():
    flavors = flavor("t", {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"}), flavor("s", {"spot": "true"})
    found, said = specs(*flavors, cluster_queue("a", {"t": 2}), cluster_queue("b", {"s": 3, "t": 1}))
    assert found["a"]["models"] == {"T4": {"quota": 2, "limit": 2}}
    assert found["b"] == {"gpu": {"quota": 4, "limit": 4}, "models": {"T4": {"quota": 1, "limit": 4}}}
    assert "ResourceFlavor s: its nodeLabels are not added to pods" in said
    assert "ClusterQueue b: its flavors' quotas are added up" in said
    assert "ClusterQueue a: no node is in the input" in said


def test_the_earlier_version_and_every_converted_field():
    selector = {"matchExpressions": [{"key": "team", "operator": "Exists"}]}
    policy = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}
    built = cluster_queue("a", 2, namespaceSelector=selector, preemption=policy, fairSharing={"weight": 2})
    resources = built["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    resources += [{"name": "cpu"} | quota("1500m"), {"name": "memory"} | quota("36Gi")]
    built |= {"apiVersion": "kueue.x-k8s.io/v1beta1", "spec": built["spec"] | {"cohort": "a"}}
    found, said = specs(built, flavor(), local_queue("x", "a", "one"), workload_priority("high", 900))
    assert list(found) == ["a-cohort", "a"]
    assert found["a"] == {
        "parent": "a-cohort",
        "gpu": {"quota": 2, "limit": 2, "weight": 2},
        "cpu": {"quota": "1500m", "limit": "1500m", "weight": 2},
        "memory": {"quota": "36Gi", "limit": "36Gi", "weight": 2},
        "namespaceSelector": selector,
        "kueue": {"localQueues": ["one/x"], "priorityClasses": {"high": 900}},
    }
    assert "warning" not in said


@pytest.mark.parametrize(
    ("built", "text"),
    [
        (cluster_queue("q", 1, queueingStrategy="StrictFIFO"), "spec.queueingStrategy (StrictFIFO) has no equivalent"),
        (cluster_queue("q", 1, ofNextYear={"a": 1}), "spec.ofNextYear has no equivalent"),
        (cluster_queue("q", 1, flavorFungibility={"whenCanBorrow": "TryNextFlavor"}), "spec.flavorFungibility has no"),
        (cluster_queue("q", 1, "all"), "preemption.reclaimWithinCohort is Never"),
        (cluster_queue("q", quota(2, lends=1), "all"), "a lendingLimit"),
        (cluster_queue("q", 5, resource="pods"), "pods is not counted"),
        (cluster_queue("q", 1, namespaceSelector=None), "it has no namespaceSelector"),
        (cluster_queue("q", 1, stopPolicy="Hold"), "its stopPolicy is Hold"),
        (cluster_queue("q", {"gone": 1}), "its ResourceFlavor gone is missing"),
        (cluster_queue("q", "lots"), "skipped: nominalQuota of nvidia.com/gpu in the flavor any must be a quantity"),
        (cluster_queue("q", 1) | {"spec": []}, "skipped: spec must be a mapping"),
        (cohort("q", parentName="q"), "skipped: its parents form a cycle"),
        (flavor("q", tolerations=[{"key": "spot"}]), "spec.tolerations has no equivalent"),
        (local_queue("q", "gone"), "skipped: its ClusterQueue, gone, is not imported"),
        (flavor("q") | {"kind": "AdmissionCheck"}, "this kind has no equivalent"),
    ],
)
def test_what_has_no_equivalent_is_listed_and_stops_nothing_else(built, text):
    found, said = specs(flavor(), cluster_queue("good", 1), built)
    assert f"q: {text}" in said
    assert found["good"]["gpu"] == {"quota": 1, "limit": 1}


def test_a_stopped_queue_runs_and_lends_nothing():
    objects = [cluster_queue("a", 2, "ab"), cluster_queue("b", 3, "ab", stopPolicy="Hold")]
    assert admitted(objects, {"a": 9, "b": 9}) == {"a": 2}


def test_mig_instances_count_as_parts_of_cards():
    assert specs(cluster_queue("a", 14, resource="nvidia.com/mig-1g.5gb"))[0]["a"]["gpu"] == {"quota": 2, "limit": 2}


def test_an_input_with_no_queue_is_an_error():
    result = invoke("volcano", cluster_queue("a", 1))
    assert isinstance(result.exception, InputError) and "no Queue of Volcano" in str(result.exception)
    assert not result.stdout


def volcano(name, **spec):
    return {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def test_volcanos_tree():
    found, said = specs(
        volcano("root"),
        volcano("org", parent="root", capability={GPU: 8, "cpu": 0}, priority=5),
        volcano("a", parent="org", deserved={GPU: "2", "cpu": 8}, guarantee={"resource": {GPU: 3}}),
        volcano("b", parent="org", deserved={GPU: 1}, weight=2, reclaimable=False),
        volcano("bad", capability={GPU: "-1"}),
        project="volcano",
    )
    assert found == {
        "org": {"priority": 105, "gpu": {"quota": 4, "limit": 8}},
        "a": {"parent": "org", "gpu": {"quota": 3}, "cpu": {"quota": "8"}},
        "b": {"parent": "org", "gpu": {"quota": 1, "weight": 2}, "cpu": {"weight": 2}, "memory": {"weight": 2}},
    }
    for text in ("a: its guarantee is not kept idle", "b: spec.reclaimable (False)", "bad: skipped: spec.capability"):
        assert text in said


def test_a_capability_of_volcanos_binds_however_the_queue_is_named():
    team, named = volcano("team", weight=1, capability={GPU: "2"}), {VOLCANO_QUEUE: "team"}
    deployment = workload("Deployment", "m", pod("", gpu=1, annotations=named), replicas=3)
    group = namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", "g", minMember=1, queue="team")
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "annotations": named}}
    in_group = many(3, "p", annotations={"scheduling.k8s.io/group-name": "g"})
    for pods in ([deployment], [group, *in_group], [namespace, *many(3, "p")]):
        result = plan(node_with(4), team, pods)
        assert len(result.placed) == 2 and [each["reason"] for each in result.pending.values()] == ["QueueLimit"]
        assert result.warnings == ["test: Queue team: planned as if `aliquot import volcano` had made a Queue of it"]
    alone = plan(node_with(4), deployment)
    assert len(alone.placed) == 3
    assert alone.warnings == [f"test: Pod m-0 and 2 more: {VOLCANO_QUEUE} names team, and it is in no queue"]


def test_in_a_plan_a_queue_of_the_same_name_wins():
    result = plan(node_with(4), cluster_queue("a", 1), queue("a", limit=3), many(4, "p", "a"))
    assert len(result.placed) == 3
    assert result.warnings == ["test: ClusterQueue a: it is not planned, as a Queue of the same name is in the input"]

"""Kubernetes' own Workload, PodGroup and CompositePodGroup, through `plan`."""

import json

import pytest

from aliquot.cluster.sync.state import ClusterState
from aliquot.cluster.why.explain import explain
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.files.documents import Document
from aliquot.manifests.jobs import group_trees
from aliquot.manifests.offline.snapshot import write_snapshot
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import allocated, claim, claiming, dra_node, gpu_class, started, template, wanting
from tests.support.builders.groups import ALL, API, composite, group, joined, within
from tests.support.builders.objects import node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, filling, many, namespaced, node_with, pod_group, priority_class, queue
from tests.support.planning import NOW, inputs_of, plan

ALPHA_2 = "scheduling.k8s.io/v1alpha2"
URGENT = asking("urgent", priority=50)
GANG = {"schedulingPolicy": {"gang": {}}}


def racks(*sizes):
    return [node(f"r{at}", *[16000] * size, labels={"rack": f"r{at}"}) for at, size in enumerate(sizes)]


def members(name, count, **rest):
    return joined(name, *many(count, name, **rest))


def holding(name, cards, **rest):
    return joined(name, *filling("n", cards, name, **rest))


def nodes_of(result, stem=""):
    return {entry["node"] for name, entry in result.placed.items() if name.startswith(stem)}


@pytest.mark.parametrize("version", ["v1beta1", "v1alpha3", "v1alpha2"])
@pytest.mark.parametrize(("cards", "placed"), [(2, 0), (3, 3), (4, 4)])
def test_a_gang_is_placed_whole_or_not_at_all(version, cards, placed):
    result = plan(node_with(cards), group("g", 3, api=f"scheduling.k8s.io/{version}"), members("g", 4))
    assert (len(result.placed), result.warnings) == (placed, [])


def test_a_pod_waits_for_its_group_and_for_enough_of_its_siblings():
    missing = plan(node_with(2), pod_group("g", 1), members("g", 1)).why("g-0")
    assert missing == "PodGroupInvalid: its PodGroup, g (scheduling.k8s.io), does not exist"
    assert plan(node_with(2), group("g", 2), members("g", 1)).pending["g-0"]["reason"] == "GangIncomplete"
    assert "names no PodGroup" in plan(node_with(1), asking("p", spec={"schedulingGroup": {}})).why("p")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"spread": "wide"}, "the field spread, which Aliquot does not know"),
        ({"schedulingPolicy": {"gang": {"minCount": 1, "maxCount": 2}}}, "schedulingPolicy.gang.maxCount"),
        ({"schedulingPolicy": {"basic": {"desiredCount": 2}}}, "schedulingPolicy.basic.desiredCount"),
        ({"schedulingConstraints": {"topology": [{"key": "a", "mode": "Preferred"}]}}, "topology[0].mode"),
        ({"disruptionMode": {"some": {}}}, "disruptionMode.some"),
        ({"disruptionMode": "Half"}, "disruptionMode"),
        ({"disruptionMode": {}}, "exactly one of single and all"),
        ({"schedulingPolicy": {}}, "exactly one of basic and gang"),
        ({"schedulingPolicy": {"gang": {}}}, "a minCount of 1 or more"),
        ({"schedulingPolicy": {"gang": {"minCount": "many"}}}, "minCount must be a whole number"),
        ({"schedulingPolicy": {"gang": {"minGroupCount": 1}}}, "takes minCount, not minGroupCount"),
        ({"schedulingConstraints": {"topology": [{"key": "a"}, {"key": "b"}]}}, "takes one entry"),
    ],
)
def test_a_group_that_cannot_be_read_holds_only_its_own_pods(spec, cause):
    result = plan(node_with(2), group("g", 1, **spec), members("g", 1), group("fine"), members("fine", 1))
    assert result.why("g-0").startswith("PodGroupInvalid: its PodGroup, g, is invalid: ")
    assert (cause in result.why("g-0"), list(result.placed)) == (True, ["fine-0"])


def test_the_fields_that_controllers_write_are_known():
    written = {"workloadRef": {"workloadName": "w", "templateName": "t"}, "podGroupTemplateRef": {"workload": {}}}
    built = with_meta(group("g", 1, priority=0, **ALL, **written), labels=None)
    assert list(plan(node_with(1), built, members("g", 1)).placed) == ["g-0"]


@pytest.mark.parametrize("minimum", [None, 2])
def test_a_group_stays_in_one_domain(minimum):
    built = [group("g", minimum, **within("rack")), members("g", 2)]
    assert len(plan(racks(1, 1), *built).placed) == (1 if minimum is None else 0)
    result = plan(racks(1, 2, 3), *built)
    assert (len(result.placed), nodes_of(result)) == (2, {"r1"})


def test_a_node_with_no_value_is_in_no_domain():
    nodes = [node("bare", 16000), node("empty", 16000, labels={"rack": ""})]
    assert not plan(nodes, group("g", 1, **within("rack")), members("g", 1)).placed


@pytest.mark.parametrize(
    ("built", "evicted"),
    [
        (group("g", 3), 1),
        (group("g", 3, disruptionMode={"single": {}}), 1),
        (group("g", 3, api=ALPHA_2, disruptionMode="Pod"), 1),
        (group("g", 3, **ALL), 3),
        (group("g", 1, **ALL), 3),
        (group("g", **ALL), 3),
        (group("g", 2, api=ALPHA_2, disruptionMode="PodGroup"), 3),
    ],
)
def test_the_disruption_mode_says_how_many_are_preempted(built, evicted):
    result = plan(node_with(3), built, holding("g", range(3)), URGENT)
    assert (len(result.evicted), list(result.placed)) == (evicted, ["urgent"])


def test_a_cheaper_victim_spares_a_group_that_goes_whole():
    result = plan(node_with(3), group("g", 1, **ALL), holding("g", range(2)), filling("n", [2], "alone"), URGENT)
    assert list(result.evicted) == ["alone-2"]


@pytest.mark.parametrize(("mode", "evicted"), [({}, 1), (ALL, 2)])
def test_the_disruption_mode_holds_for_reclaim(mode, evicted):
    held = holding("g", range(2), in_queue="a")
    result = plan(node_with(2), queue("a"), queue("b", 1), group("g", 2, **mode), held, asking("p", "b"))
    assert list(result.evicted.values()) == ["reclaim"] * evicted


def scheduled_at(built, generation, now):
    condition = {"type": "PodGroupInitiallyScheduled", "status": "True", "observedGeneration": generation}
    return with_meta(built, generation=now) | {"status": {"conditions": [condition]}}


@pytest.mark.parametrize(
    ("built", "evicted"),
    [
        (group("g", 3), 0),
        (group("g", 3, **ALL), 2),
        (scheduled_at(group("g", 3, **ALL), 2, now=2), 2),
        (scheduled_at(group("g", 3, **ALL), 1, now=2), 0),
        (group("g", 3, spread="wide", **ALL), 0),
    ],
    ids=["single", "all", "lost a pod", "its minimum was raised", "unreadable"],
)
def test_a_gang_below_its_minimum_is_evicted_only_if_it_goes_whole(built, evicted):
    assert list(plan(node_with(2), built, holding("g", range(2))).evicted.values()) == ["broken-gang"] * evicted


def test_pods_that_another_scheduler_bound_count_toward_the_minimum_and_are_not_evicted_as_broken():
    state = ClusterState(Engine(EngineOptions()))
    state.set_object(kinds.POD_GROUP, convert(group("g", 2, **ALL), kinds.POD_GROUP.api_type)[0])
    list(state.flush())
    source = convert(holding("g", [0])[0], corev1.Pod)[0]
    ours, theirs = (state.resolve(*state.read(source, [], ours=each))[0].job for each in (True, False))
    assert (theirs.key, theirs.root.min_member) == (ours.key, 2)
    assert (ours.grace_seconds, theirs.grace_seconds) == (60, None)


def test_a_launcher_that_another_scheduler_bound_does_not_keep_its_gang_from_being_reclaimed(monkeypatch):
    monkeypatch.setattr("aliquot.cluster.plan.load.is_routed_with_its_group", lambda _: False)  # the webhook missed it
    terms = {"labels": {"aliquot.io/queue": "a"}}
    launcher = joined("g", pod("launcher", cpu=1, on="n", spec={"schedulerName": "default-scheduler"}, **terms))
    gang = group("g", 3, **ALL), launcher, holding("g", [0, 1], **terms)
    result = plan(node_with(2), queue("a"), queue("b", 2), *gang, asking("due", "b"))
    assert result.evicted == dict.fromkeys(("launcher", "g-0", "g-1"), "reclaim")


def test_a_launcher_with_no_gpu_is_in_its_workers_gang():
    plain = {"schedulerName": "default-scheduler"}
    worker = joined("g", pod("worker", gpu=1, spec=plain))
    assert not plan(node_with(1), group("g", 2), worker, joined("g", pod("launcher", cpu=100, spec=plain))).placed
    assert len(plan(node_with(1), group("g", 2), worker, joined("g", pod("launcher", cpu=1, spec=plain))).placed) == 2
    assert plan(node_with(1), group("g", 2), worker, joined("g", pod("launcher", cpu=1, on="n", spec=plain))).placed


@pytest.mark.parametrize(
    ("terms", "own", "preempts"),
    [
        ({"priorityClassName": "high"}, None, True),
        ({"priority": 50}, None, True),
        ({"priority": 0}, 50, True),
        ({"priority": 0, "priorityClassName": "zero"}, 50, False),
        ({"priority": 50, "preemptionPolicy": "Never"}, None, False),
        ({"priorityClassName": "patient"}, None, False),
    ],
)
def test_a_groups_priority_and_preemption_policy_are_its_pods(terms, own, preempts):
    classes = [priority_class("high", 50), priority_class("patient", 50) | {"preemptionPolicy": "Never"}]
    held = filling("n", [0], "low", priority=10)
    assert (
        bool(plan(node_with(1), classes, held, group("g", **terms), members("g", 1, priority=own)).evicted) is preempts
    )


def test_a_groups_labels_name_its_queue_and_an_unknown_class_is_warned_of():
    built = with_meta(group("g", priorityClassName="gone"), labels={"aliquot.io/queue": "ml"})
    result = plan(node_with(2), queue("ml", 1, limit=1), built, members("g", 2))
    assert (len(result.placed), "its PriorityClass gone is not in the input" in result.warnings[0]) == (1, True)


def annotated_job(count, annotations, **spec):
    built = workload(
        "Job", "train", asking("", spec={"schedulingGroup": {"podGroupName": "g"}}), parallelism=count, **spec
    )
    return with_meta(built, annotations=annotations)


def test_basic_keeps_the_gang_of_the_owner_or_of_another_pod_group():
    job = annotated_job(3, {"kai.scheduler/batch-min-member": "3"})
    assert not plan(node_with(2), group("g"), job).placed
    assert not plan(racks(2, 2), group("g", **within("rack")), job).placed
    assert nodes_of(plan(racks(2, 3), group("g", **within("rack")), job)) == {"r1"}
    assert not plan(node_with(2), group("g"), pod_group("kai", 3), members("g", 3, group="kai")).placed
    assert len(plan(node_with(2), group("g", 2), job).placed) == 2
    assert len(plan(node_with(2), group("g"), members("g", 3)).placed) == 2


def test_running_pods_stay_in_their_owners_gang_if_their_group_is_not_in_the_input():
    pods = [owned_by(each, "Job", "train") for each in holding("g", [0, 1])]
    assert len(plan(node_with(2), annotated_job(2, {"kai.scheduler/batch-min-member": "2"}), pods, URGENT).evicted) == 2


def test_an_owners_topology_holds_beside_a_gang_or_holds_its_pods():
    job = annotated_job(2, {"kai.scheduler/topology-required-placement": "rack"})
    assert not plan(racks(1, 1), group("g", 2), job).placed
    assert nodes_of(plan(racks(1, 2), group("g", 2), job)) == {"r1"}
    assert "cannot be combined" in plan(racks(2), composite("top", 1), group("g", 2, parent="top"), job).why("train-0")


def tree(minimum, **terms):
    groups = [[group(name, 2, parent="top"), *members(name, 2)] for name in "ab"]
    return [composite("top", minimum, **terms), *groups[0], *groups[1]]


@pytest.mark.parametrize(("minimum", "cards", "placed"), [(2, 3, 0), (2, 4, 4), (1, 3, 2), (None, 3, 2), (3, 8, 0)])
def test_a_composite_needs_so_many_whole_groups(minimum, cards, placed):
    assert len(plan(node_with(cards), tree(minimum)).placed) == placed


def test_topologies_nest():
    nodes = [
        node(f"{zone}{at}", *[16000] * size, labels={"zone": zone, "rack": f"{zone}{at}"})
        for zone, sizes in {"x": (3, 1), "y": (2, 2, 1)}.items()
        for at, size in enumerate(sizes)
    ]
    groups = [group(name, 2, parent="top", **within("rack")) for name in "ab"]
    result = plan(nodes, composite("top", 2, **within("zone")), groups, members("a", 2), members("b", 2))
    assert sorted(map(sorted, (nodes_of(result, "a"), nodes_of(result, "b")))) == [["y0"], ["y1"]]


@pytest.mark.parametrize(("top", "child", "evicted"), [({}, {}, 1), ({}, ALL, 2), (ALL, ALL, 4), (ALL, {}, 4)])
def test_each_level_of_a_tree_has_its_disruption_mode(top, child, evicted):
    groups = [composite("top", 2, **top), *(group(name, 2, parent="top", **child) for name in "ab")]
    result = plan(node_with(4), groups, holding("a", [0, 1]), holding("b", [2, 3]), URGENT)
    assert (len(result.evicted), len({name[0] for name in result.evicted})) == (evicted, (evicted + 1) // 2)


def chain(depth):
    above = [composite(f"c{at}", 1, parent=f"c{at + 1}" if at + 2 < depth else None) for at in range(depth - 1)]
    return [group("g", 1, parent="c0"), *above]


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        (chain(5), None),
        ([group("g", 1, parent="g"), composite("g", 1)], None),
        (chain(6), "deeper than the limit of 5"),
        ([group("g", 1, parent="loop"), composite("loop", 1, parent="loop")], "a cycle"),
        ([group("g", 1, parent="gone")], "its CompositePodGroup, gone, does not exist"),
        ([group("g", 1, parent="top"), composite("top", spread=1)], "its CompositePodGroup, top, is invalid"),
        ([group("g", 1, parent="top"), composite("top", 1), group("bad", 0, parent="top")], "its PodGroup, bad,"),
        ([group("g", 1, parent="top"), composite("top"), group("bad", 0, parent="top")], None),
        ([composite("top", 1), *(group(name, 1, parent="top") for name in "ghijkl")], "7 groups, above the limit of 6"),
    ],
)
def test_a_bad_tree_holds_its_pods(monkeypatch, groups, cause):
    monkeypatch.setattr(group_trees, "MAX_GROUPS", 6)
    result = plan(node_with(1), groups, members("g", 1))
    assert cause in result.why("g-0") if cause else list(result.placed) == ["g-0"]


def test_a_tree_follows_each_change():
    state = ClusterState(Engine(EngineOptions()))
    read = state.read(convert(members("a", 1)[0], corev1.Pod)[0], [], ours=True)
    assert state.resolve(*read)[1] is kinds.POD_GROUP

    def after(built=None, removed=None):
        if built:
            kind = kinds.POD_GROUP if built["kind"] == "PodGroup" else kinds.COMPOSITE_GROUP
            state.set_object(kind, convert(built, kind.api_type)[0])
        else:
            state.remove_object(kinds.Ref(removed[0], "default", removed[1]))
        return [(sorted(pod.job.root.leaf_names), bool(pod.blocked)) for pod, _ in state.flush()]

    assert after(group("a", 1, parent="top")) == [([""], True)]
    assert after(composite("top", 2)) == [(["a"], False)]
    assert after(group("b", 1, parent="top")) == [(["a", "b"], False)]
    assert after(group("b", 1, parent="top")) == after(group("elsewhere", 1)) == []
    assert after(removed=(kinds.POD_GROUP, "b")) == [(["a"], False)]
    assert after(removed=(kinds.COMPOSITE_GROUP, "top")) == [([""], True)]
    assert after(group("a", 1)) == [([""], False)]
    assert after(removed=(kinds.POD_GROUP, "a")) == [([""], True)]


def test_a_workload_of_the_first_alpha_has_a_gang_for_each_replica_key():
    def referring(count, stem, inline, **key):
        return many(count, stem, spec={"workloadRef": {"name": "w", "podGroup": inline} | key})

    policies = {"workers": {"gang": {"minCount": 2}}, "driver": {"basic": {}}, "odd": {"elastic": {}}}
    inline = [{"name": name, "policy": policy} for name, policy in policies.items()]
    pods = [*(referring(2, key, "workers", podGroupReplicaKey=key) for key in "ab"), referring(1, "d", "driver")]
    built = namespaced("scheduling.k8s.io/v1alpha1", "Workload", "w", podGroups=inline)
    result = plan(node_with(4), built, *pods, referring(1, "odd", "odd"), referring(1, "typo", "worker"))
    assert sorted(result.placed) == ["a-0", "a-1", "d-0"]
    assert "policy.elastic" in result.why("odd-0")
    assert "its Workload, w, has no pod group worker" in result.why("typo-0")
    assert "its Workload, w (scheduling.k8s.io), does not exist" in plan(node_with(4), *pods).why("d-0")


def asking_for(kind, scheduling, count=3):
    """A workload of this kind, whose pods are one group."""
    size = "replicas" if kind == "Deployment" else "parallelism"
    built = workload(
        "Job" if size == "parallelism" else kind, "train", asking(""), scheduling=scheduling, **{size: count}
    )
    job = {"spec": built["spec"]}
    if kind == "JobSet":
        return namespaced("jobset.x-k8s.io/v1alpha2", kind, "train", replicatedJobs=[{"name": "w", "template": job}])
    return namespaced("batch/v1", kind, "train", schedule="@daily", jobTemplate=job) if kind == "CronJob" else built


@pytest.mark.parametrize("kind", ["Job", "Deployment", "JobSet", "CronJob"])
def test_a_workload_asks_for_its_group(kind):
    def placed(nodes, scheduling):
        result = plan(nodes, asking_for(kind, scheduling))
        assert len(result.placed) + len(result.pending) == 3
        return len(result.placed)

    assert placed([node_with(2)], GANG) == 0
    assert placed([node_with(3)], GANG) == 3
    assert placed([node_with(2)], {"schedulingPolicy": {"gang": {"minCount": 2}}}) == 2
    assert placed(racks(2, 2), GANG | within("rack")) == 0
    assert placed([node_with(3)], GANG | {"spread": "wide"}) == 0


def test_a_workloads_running_pods_are_in_the_group_that_it_asks_for():
    job = [asking_for("Job", ALL, 2), *(owned_by(each, "Job", "train") for each in filling("n", [0, 1], "train"))]
    assert len(plan(node_with(2), job, URGENT).evicted) == 2
    replica_set = owned_by(workload("ReplicaSet", "train-x", asking(""), replicas=2), "Deployment", "train")
    pods = [owned_by(each, "ReplicaSet", "train-x") for each in filling("n", [0, 1], "train")]
    assert len(plan(node_with(2), asking_for("Deployment", GANG | ALL, 2), replica_set, pods, URGENT).evicted) == 2


def test_a_job_takes_its_group_from_a_template_of_a_workload():
    def job(name):
        keys = {"workload-name": "w", "group-template-name": "t", "parent-compositepodgroup": "top"}
        annotations = {f"scheduling.k8s.io/{key}": value for key, value in keys.items()}
        return with_meta(workload("Job", name, asking(""), parallelism=2), annotations=annotations)

    templates = [{"name": "t", "schedulingPolicy": {"gang": {"minCount": 2}}}]
    jobs, built = (
        [composite("top", 2), job("a"), job("b")],
        namespaced(API, "Workload", "w", podGroupTemplates=templates),
    )
    assert [len(plan(node_with(cards), built, jobs).placed) for cards in (3, 4)] == [0, 4]
    assert plan(node_with(4), built, jobs).warnings == []
    assert "the template 't' of the Workload 'w'" in plan(node_with(4), jobs).why("a-0")


SHARED = {"resourceClaims": [{"name": "one", "resourceClaimTemplateName": "one"}]}


def test_a_groups_template_makes_one_claim_for_more_pods_than_a_claim_can_name():
    cluster = [gpu_class(), *dra_node("d", 3, room={"pods": 300}), template("one"), group("g", **SHARED)]
    result = plan(cluster, joined("g", *(claiming(f"p-{at}", templates=["one"]) for at in range(260))))
    assert (len(result.placed), {name for entry in result.placed.values() for name in entry["claims"]}) == (
        260,
        {"default/g-one"},
    )


def test_only_an_equal_entry_shares_the_groups_claim():
    cluster = [gpu_class(), *dra_node("d", 3), template("one"), template("other"), group("g", **SHARED)]
    renamed = claiming("renamed", spec={"resourceClaims": [{"name": "mine", "resourceClaimTemplateName": "one"}]})
    result = plan(
        cluster, joined("g", claiming("same", templates=["one"]), renamed, claiming("o", templates=["other"]))
    )
    assert len({device for name in result.placed for device in result.devices(name)}) == 3


@pytest.mark.parametrize("is_recorded", [True, False])
def test_no_pod_is_evicted_for_a_claim_that_its_group_would_keep(is_recorded):
    held = allocated(claim("c"), "d", "gpu-0")
    held["status"]["reservedFor"] = [{"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g"}]
    built = group("g", resourceClaims=[{"name": "c", "resourceClaimName": "c"}])
    member = joined("g", started(claiming("member", "c", on="d")))
    urgent = wanting("urgent", terms={"priority": 50})
    result = plan(gpu_class(), dra_node("d", 1), held if is_recorded else claim("c"), built, member, urgent)
    assert (result.evicted, list(result.pending)) == ({}, ["urgent"])


def test_a_snapshot_keeps_groups():
    objects = [*racks(1, 4, 2), *tree(2, **within("rack")), group("odd", 1, spread=1), *members("odd", 1)]
    objects += [group("loose"), *members("loose", 1), asking_for("Job", GANG)]
    documents = (Document("test", item["apiVersion"], item["kind"], item) for item in objects)
    whole = plan(objects)
    assert (len(whole.placed), "spread" in whole.why("odd-0")) == (5, True)
    assert plan(json.loads(b"".join(write_snapshot(documents, NOW)))["items"]).json == whole.json


def test_why_suggests_a_lower_minimum():
    inputs = inputs_of([node_with(2), group("g", 3), members("g", 3)])
    answer = explain(inputs, kinds.Ref(kinds.POD, "default", "g-0"), NOW, EngineOptions(), as_if_installed=True)
    assert "lower minCount of g from 3 to 2" in [change.message for change in answer.changes]

"""Which placeholders a cluster's waiting pods come to."""

import json
import random
from collections import Counter

import pytest
from msgspec import structs

from aliquot.cluster.demand.later_pods import with_later_pods
from aliquot.cluster.demand.packing import MOST_NODES, Packer
from aliquot.cluster.demand.placeholders import awaiting, match, pod_to_label, requests_for
from aliquot.cluster.demand.pools import GUESS, History, PoolChooser
from aliquot.cluster.demand.shapes import NodeShapes, is_starting
from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import decode
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import lupine
from aliquot.manifests.readers.node_shapes import read_node_shape
from aliquot.manifests.readers.nodes import read_node
from aliquot.manifests.readers.placeholders import CARDS_IN_USE, placeholder_pod, read_placeholder
from aliquot.model.nodes import INSTANCE_TYPE
from aliquot.model.pods import PodState
from aliquot.model.policy import EngineOptions
from tests.support.builders.objects import bare_node, labelled_node, node, owned_by, pod, with_meta
from tests.support.builders.remote import server
from tests.support.builders.teams import TOPOLOGY, asking, filling, many, namespaced, pod_group, queue, running
from tests.support.builders.vendors import AMD, amd_node, on_amd
from tests.support.planning import NOW, inputs_of, plan

GPU = "nvidia.com/gpu"
CLOCK = NOW.timestamp()


def typed(name, instance_type, cards, mib=16000, labels=None, **rest):
    return node(name, *[mib] * cards, labels={INSTANCE_TYPE: instance_type} | (labels or {}), **rest)


def full(name="a", instance_type="eight", cards=8, mib=16000, in_queue=None, **rest):
    pods = filling(name, range(cards), f"on-{name}", in_queue, mib=mib)
    return [typed(name, instance_type, cards, mib, **rest), *pods]


def quarters(count, *terms, **rest):
    return many(count, "quarter", *terms, percent=25, **rest)


def shape(instance_type, cards, mib, **rest):
    given = {"instanceType": instance_type, "cards": cards, "model": "m", "cardMiB": mib, "cpu": 32, "memory": "64Gi"}
    return read_node_shape("shape", json.dumps(given | rest))


def written(placeholder, name="p"):
    return read_placeholder(decode(json.dumps(placeholder_pod(placeholder, name)).encode(), corev1.Pod))


def decided(*objects, as_if_installed=True):
    engine = Engine(EngineOptions(evictions=False))
    load(engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=as_if_installed)
    engine.decide(CLOCK)
    return engine.view


class Rounds:
    """One scheduler, which is shown one cluster after another."""

    def __init__(self, *given):
        self.shapes = NodeShapes(given)
        self.histories = {}
        self._packer = Packer(self.shapes)

    def __call__(self, *objects, displaced=(), **options):
        view = decided(*objects, **options)
        self.shapes.learn(view, CLOCK)
        waiting = [each for each in view.pods.values() if each.state is PodState.PENDING and not each.blocked]
        leaving = {f"default/{name}": view.pods[f"default/{name}"] for name in displaced}
        steps = self._packer.pack(
            view, with_later_pods(view, waiting), leaving, PoolChooser(self.shapes, self.histories, CLOCK)
        )
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return list(requests_for(end.value, self.shapes, view))

    def refuse(self, request):
        for each in request.pods:
            self.histories.setdefault(each.uid, History()).refused |= dict.fromkeys(request.families, CLOCK)


def wanted(*objects):
    return Rounds()(*objects)


def cards(requests):
    return sorted((each.placeholder.requests[GPU] for each in requests), reverse=True)


def accepted(request, *types, **labels):
    return [each for each in types if request.placeholder.accepts("new", {INSTANCE_TYPE: each} | labels)]


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        (quarters(20), [5]),
        ([pod(f"p-{at}", annotations={"gpu-fraction": "0.25"}) for at in range(40)], [8, 2]),
        (many(20, "slice", mem=8000), [8, 2]),
        (many(9, "whole"), [8, 1]),
        (many(3, "wide", gpu=5), [5, 5, 5]),
        (many(4, "hungry", cpu=30), [2, 2]),
        ([], []),
    ],
)
def test_there_is_one_placeholder_for_each_node_that_is_needed(waiting, expected):
    assert cards(wanted(full(), waiting)) == expected


@pytest.mark.parametrize(("driver", "limit", "expected"), [(1, None, [8, 4]), (0, None, [8, 4]), (1, 11, [])])
def test_nodes_are_asked_for_all_of_a_groups_min_resources(driver, limit, expected):
    group = namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", "g", minResources={GPU: 12}, queue="q")
    member = {"annotations": {"scheduling.k8s.io/group-name": "g"}, "spec": {"schedulerName": "aliquot"}}
    assert cards(wanted(full(), queue("q", limit=limit), group, pod("driver", gpu=driver, **member))) == expected


def test_nodes_are_asked_for_the_followers_of_a_leader():
    prefix = "leaderworkerset.sigs.k8s.io"
    group = {"size": 3, "workerTemplate": {"spec": asking("", gpu=8)["spec"]}}
    owner = namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", leaderWorkerTemplate=group)
    owner = with_meta(owner, annotations={f"{prefix}/exclusive-topology": "pool"})
    leader = asking("w-0", gpu=8, labels={f"{prefix}/name": "w", f"{prefix}/worker-index": "0"})
    assert cards(wanted(full(labels={"pool": "x"}), owner, leader)) == [8, 8, 8]


def test_a_placeholder_keeps_a_toleration_that_compares():
    toleration = {"key": "sla", "operator": "Gt", "value": "900", "effect": "NoSchedule"}
    cluster = full(taints=[{"key": "sla", "value": "950", "effect": "NoSchedule"}])
    (request,) = wanted(cluster, asking("p", gpu=1, spec={"tolerations": [toleration]}))
    assert placeholder_pod(request.placeholder, "p")["spec"]["tolerations"] == [toleration]


def test_a_placeholder_has_its_pods_sums_selectors_and_tolerations():
    taint = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    one = {"nodeSelector": {"pool": "ml"}, "tolerations": [{"key": "gpu", "operator": "Exists"}, {"key": "own"}]}
    by_name = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["x"]}
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["z"]}, by_name]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    other = {"tolerations": [taint], "affinity": {"nodeAffinity": required}}
    (request,) = wanted(
        full(labels={"pool": "ml", "zone": "z"}, taints=[taint]),
        asking("one", gpu=4, cpu=2, memory="1Gi", spec=one),
        asking("other", gpu=4, cpu="500m", memory="2Gi", spec=other),
    )
    spec = placeholder_pod(request.placeholder, "p")["spec"]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "2500m", "memory": str(3 << 30), GPU: "8"}
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"pool": "ml"}, [taint | {"operator": "Equal"}])
    assert "hostname" not in json.dumps(spec["affinity"]["nodeAffinity"])  # Karpenter would ignore the pod
    assert accepted(request, "eight", "unseen", pool="ml", zone="z") == ["eight"]
    assert not accepted(request, "eight", pool="ml", zone="other")


def test_a_slice_brings_the_smallest_known_card_that_holds_it():
    cluster = full("s", "small", 1), full("l", "large", 4, 80000)
    (large,) = wanted(*cluster, asking("p", mem=40000))
    (small,) = wanted(*cluster, asking("p", mem=4000))
    assert accepted(large, "small", "large", "unseen") == ["large"]
    assert accepted(small, "small", "large", "unseen") == ["small"]


def test_part_of_a_node_of_any_cards_may_be_of_any_type_that_has_enough():
    (request,) = wanted(full("s", "small", 1), full(), asking("p", gpu=2))
    assert accepted(request, "small", "eight", "unseen") == ["eight", "unseen"]


def test_a_shape_is_remembered_and_loses_what_only_one_node_had():
    rounds = Rounds()
    agent = owned_by(pod("agent", on="a", cpu=10), "DaemonSet", "agent")
    draining = [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]
    sick = node("a", *[16000] * 7, {"healthy": False}, taints=draining, unschedulable=True)
    assert rounds(sick, agent) == []
    assert cards(rounds(many(9, "p"))) == [8, 1]
    assert cards(rounds(many(2, "p", cpu=30))) == [1, 1]


def test_with_no_shape_whole_cards_and_fractions_are_asked_for_card_by_card():
    requests = wanted(quarters(20, cpu=8), asking("wide", gpu=4))
    assert cards(requests) == [4, 1, 1, 1, 1, 1]
    assert {each.placeholder.requests.get("cpu") for each in requests} == {8000, None}
    terms = placeholder_pod(requests[0].placeholder, "p")["spec"]["affinity"]["podAntiAffinity"]
    assert [each["labelSelector"]["matchLabels"] for each in next(iter(terms.values()))] == [{CARDS_IN_USE: "true"}]


def test_slices_that_no_known_card_holds_bring_one_node_of_another_type():
    (request,) = wanted(full("s", "small", 1), many(50, "p", mem=40000))
    assert cards([request]) == [1]
    assert accepted(request, "small", "unseen") == ["unseen"]
    assert not accepted(request, "unseen", **{"nvidia.com/gpu.memory": "39999"})
    assert accepted(request, "unseen", **{"nvidia.com/gpu.memory": "40000"})


def test_a_useless_node_that_has_no_type_is_not_asked_for_again():
    waiting = with_meta(asking("p", mem=40000), creationTimestamp="2026-06-01T11:00:00Z")
    old, new = (with_meta(node("a", 16000), creationTimestamp=f"2026-06-01T{hour}:30:00Z") for hour in (10, 11))
    assert (cards(wanted(old, waiting)), cards(wanted(new, waiting))) == ([1], [])


@pytest.mark.parametrize(
    "waiting",
    [
        asking("p", mem=1_000_000),
        asking("p", spec={"nodeSelector": {"kubernetes.io/hostname": "a"}}),
        asking("p", annotations={"nvidia.com/use-gpuuuid": "GPU-a-0"}),
        asking("p", "no-such-queue"),
        asking("p", spec={"schedulingGates": [{"name": "wait"}]}),
        pod("no-gpu", cpu=100),
    ],
    ids=["no such card", "one node", "one card", "no queue", "gated", "no GPU"],
)
def test_a_pod_that_no_new_node_helps_brings_none_and_stops_no_other(waiting):
    (request,) = wanted(full(), waiting, asking("sound"))
    assert [each.name for each in request.pods] == ["sound"]


def test_slices_are_kept_to_the_agents_pools_where_there_are_others():
    (request,) = Rounds()(labelled_node("whole", 8), asking("p", gpu=1, mem=1000), as_if_installed=False)
    assert not accepted(request, "any")
    assert accepted(request, "any", **{"aliquot.io/agent": "true"})


def test_a_remote_server_is_no_shape_and_takes_no_placeholder():
    (request,) = wanted(server("s", 16000, 16000), asking("p"))
    assert request.family == GUESS
    assert accepted(request, "any")
    assert not accepted(request, "any", **{lupine.SERVER_LABEL: ""})


def test_given_shapes_are_the_only_ones():
    rounds = Rounds(shape("two", 2, 40000))
    in_zone = {"nodeSelector": {"zone": "z"}}
    requests = rounds(full(), many(3, "p", mem=30000), asking("huge", mem=50000), asking("z", gpu=1, spec=in_zone))
    assert cards(requests) == [2, 1, 1]
    assert {tuple(accepted(each, "two", "eight", "unseen", zone="z")) for each in requests} == {("two",)}


@pytest.mark.parametrize(
    ("text", "problem"),
    [("{", "truncated"), ('{"instanceType": "a"}', "`cards`"), ('{"gpus": 1}', "unknown field `gpus`")],
)
def test_a_bad_shape_is_named(text, problem):
    with pytest.raises(Malformed, match=f"the shape: .*{problem}"):
        read_node_shape("the shape", text)


def test_only_the_pods_within_a_limit_count_and_the_most_urgent_first():
    waiting = *many(20, "p", "q"), asking("urgent", "q", priority=5)
    requests = wanted(queue("q", 0, limit=11), full(in_queue="q"), *waiting)
    assert [[each.name for each in request.pods] for request in requests] == [["urgent", "p-0", "p-1"]]
    assert wanted(queue("q", 0, limit=8), full(in_queue="q"), *waiting) == []


def test_a_pod_is_charged_by_the_shape_that_would_hold_it():
    waiting = queue("q", 0, limit=1), many(9, "p", "q", mem=20000)
    (request,) = Rounds(shape("large", 8, 80000))(*waiting)
    assert len(request.pods) == 4
    # On a larger card it would be within the limit, but none is known.
    assert wanted(queue("q", 0, limit=0.4), full(), asking("p", "q", mem=8000)) == []


def test_a_gang_is_asked_for_whole_or_not_at_all():
    members = many(3, "m", "q", group="g", gpu=8)
    assert cards(wanted(queue("q", 0, limit=24), full(), pod_group("g", 3, queue="q"), members)) == [8, 8, 8]
    assert wanted(queue("q", 0, limit=23), full(), pod_group("g", 3, queue="q"), members) == []
    assert wanted(queue("q", 0, limit=99), full(), pod_group("g", 4, queue="q"), members) == []


def test_a_gang_uses_the_room_that_there_is_and_holds_its_idle_nodes():
    gang = pod_group("g", 5), many(5, "m", group="g", gpu=4)
    half_used = typed("a", "eight", 8), filling("a", range(4), "on-a")
    assert cards(wanted(*half_used, *gang)) == [8, 8]
    # One of the two fits on the idle node, so the autoscaler adds one.
    assert cards(wanted(*half_used, typed("idle", "eight", 8), *gang)) == [8, 8]


def test_a_gang_of_one_zone_is_asked_for_in_one_zone():
    group = pod_group("g", 2, topologyConstraint={"topology": "dc", "requiredTopologyLevel": "zone"})
    zones = full("a", labels={"zone": "x"}), full("b", labels={"zone": "y"})
    requests = wanted(TOPOLOGY, *zones, group, many(2, "m", group="g", gpu=8))
    allowed = {tuple(zone for zone in "xy" if accepted(each, "eight", zone=zone)) for each in requests}
    assert len(requests) == 2
    assert allowed in ({("x",)}, {("y",)})


def test_pods_that_keep_apart_bring_a_node_each():
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    assert cards(wanted(full(), quarters(3, labels={"app": "x"}, spec=apart))) == [1, 1, 1]


def test_pods_of_a_node_that_is_to_go_bring_its_replacement_and_are_charged_once():
    cluster = queue("q", 0, limit=3), typed("a", "eight", 8), filling("a", range(3), "on-a", "q")
    assert cards(Rounds()(*cluster, displaced=["on-a-0", "on-a-1", "on-a-2"])) == [3]


def test_after_a_refusal_other_shapes_are_tried_and_at_last_each_sort_of_pod_alone():
    rounds, families = Rounds(), []
    cluster = full(), full("b", "two", 2), many(4, "p"), asking("vast", cpu=60)
    for expected in ([5], [2, 2, 1], [1] * 5, [1] * 5):
        requests = rounds(*cluster)
        assert cards(requests) == expected
        families.append({each.family for each in requests})
        for each in requests:
            rounds.refuse(each)
    assert families[2] == families[3] == {GUESS}


def test_a_refusal_is_forgotten_when_such_a_node_comes():
    rounds = Rounds()
    rounds.refuse(*rounds(full(), many(8, "p")))
    new, *pods = full("b")
    assert cards(rounds(full(), with_meta(new, creationTimestamp="2026-06-01T12:01:00Z"), pods, many(8, "p"))) == [8]


def test_pods_stay_with_the_shape_that_is_on_its_way():
    rounds = Rounds()
    (request,) = rounds(full("l", "large", 8, 80000), many(4, "p"))
    rounds.histories = {each.uid: History(request.family) for each in request.pods}
    assert cards(rounds(full("l", "large", 8, 80000), full("s", "small", 1), many(4, "p"))) == [4]


def test_a_placeholder_stays_while_its_pods_come_and_go():
    rounds = Rounds()
    existing = [written(each.placeholder, f"p{at}") for at, each in enumerate(rounds(full(), many(10, "p")))]
    assert match(rounds(full(), many(10, "other")), existing) == existing
    assert match(rounds(full(), many(13, "p")), existing) == existing
    assert match(rounds(full(), many(17, "p")), existing) == [*existing, None]
    assert match(rounds(full(), many(2, "p")), existing) == existing[1:]
    assert match(rounds(full(), many(2, "p", gpu=8)), existing) == [existing[0], None]


def test_a_node_without_its_cards_yet_serves_one_placeholder_or_all_guesses():
    built = bare_node("new", labels={INSTANCE_TYPE: "eight", "aliquot.io/agent": "true"})
    new = structs.replace(read_node(decode(json.dumps(built).encode(), corev1.Node), []), created=CLOCK - 60)
    assert is_starting(new, CLOCK)
    assert not is_starting(new, CLOCK + 600)
    assert awaiting(wanted(full(), many(16, "p")), [new]) == {0}
    assert awaiting(wanted(full(instance_type="other"), many(16, "p")), [new]) == set()
    assert awaiting(wanted(many(3, "p")), [new]) == {0, 1, 2}


def test_one_pod_of_each_used_node_is_labelled_and_never_a_daemon_sets():
    view = decided(
        [typed(name, "t", 2) for name in "abcd"],
        running("only", "a-0"),
        running("has-it", "b-0", labels={CARDS_IN_USE: "true"}),
        running("beside", "b-1"),
        owned_by(running("daemon", "c-0"), "DaemonSet", "d"),
        pod("no-gpu", on="d", cpu=1),
    )
    assert [chosen.name for each in view.nodes() if (chosen := pod_to_label(view, each))] == ["only"]


def test_the_number_of_placeholders_is_bounded():
    assert len(wanted(full(cards=1), many(MOST_NODES + 20, "p"))) == MOST_NODES


def test_commands_do_not_see_placeholders():
    (request,) = wanted(full(), asking("p"))
    assert list(plan(full(), asking("p"), placeholder_pod(request.placeholder, "node-1")).pending) == ["p"]


@pytest.mark.parametrize("seed", range(8))
def test_the_nodes_asked_for_hold_their_pods_and_a_kept_mirror_answers_as_a_new_one(seed):
    chance, rounds = random.Random(seed), Rounds()
    sizes = [{"gpu": 1}, {"gpu": 3}, {"percent": 25}, {"mem": 5000}, {"mem": 12000, "cpu": 20}]
    for _ in range(3):
        waiting = [asking(f"p-{at}", **chance.choice(sizes)) for at in range(chance.randrange(1, 40))]
        cluster = [full(name) for name in chance.sample("abc", chance.randint(1, 3))]
        requests = rounds(*cluster, waiting)
        assert [each.placeholder for each in requests] == [each.placeholder for each in wanted(*cluster, waiting)]
        assert sorted(p.name for each in requests for p in each.pods) == sorted(p["metadata"]["name"] for p in waiting)
        for each in requests:
            on_card = Counter()
            for grant in (grant for p in each.pods for grant in p.grants["main"]):
                on_card[grant.uuid] += grant.memory_mib
            assert max(on_card.values()) <= 16000
            assert len(on_card) == each.placeholder.requests[GPU] <= 8
            assert each.placeholder.requests.get("cpu", 0) == sum(p.shape.cpu_milli for p in each.pods) <= 64000


@pytest.mark.parametrize("known", [[], [amd_node("m", 4), on_amd("old", count=4, on="m")]], ids=["guess", "seen"])
def test_a_placeholder_asks_for_its_pods_own_vendor(known):
    requests = wanted(full(), *known, queue("q", limit=6), [on_amd(f"p-{at}", "q", 2) for at in range(5)], asking("n"))
    asked = [(name, n) for each in requests for name, n in each.placeholder.requests.items()]
    assert sorted(asked) == [*([(AMD, 2), (AMD, 4)] if known else [(AMD, 2)] * 3), (GPU, 1)]


@pytest.mark.parametrize(("given", "expected"), [({"resource": AMD}, [{AMD: 2}]), ({}, [{AMD: 1}] * 2)])
def test_shapes_that_are_given_speak_only_for_their_own_vendors(given, expected):
    requests = Rounds(shape("eight", 8, 16000, **given))(on_amd("p"), on_amd("q"))
    assert [each.placeholder.requests for each in requests] == expected

"""Pod affinity, topology spread, host ports, preferences and what else a pod's neighbours decide."""

import json
from collections import Counter

import pytest

from aliquot.engine.filters import affinity_index
from tests.support.builders.claims import label_in
from tests.support.builders.objects import bare_node, container, granted, node, owned_by, pod, with_meta
from tests.support.builders.rules import HOST, PREFERRED, ZONE, apart, listening, near, spread, term
from tests.support.builders.teams import asking, many, pod_group, queue, running
from tests.support.planning import plan

FLEET = [node(name, 16000, 16000, labels={ZONE: zone}) for name, zone in zip("abc", "xxy", strict=True)]
DB, WEB = {"app": "db"}, {"app": "web"}


def nodes(result):
    return sorted(map(result.node, result.placed))


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def test_affinity_follows_a_running_pod_into_its_domain():
    db = pod("db", on="b", labels=DB)
    assert nodes(plan(FLEET, db, many(3, "p", spec=near(term("db"))))) == ["b", "b"]
    assert nodes(plan(FLEET, db, many(6, "p", spec=near(term("db", ZONE))))) == ["a", "a", "b", "b"]
    assert plan(FLEET, pod("p", spec=near(term("db")))).why("p") == (
        f"PodAffinity: fits on 3 nodes, but its pod affinity finds no matching pod in the same {HOST}"
    )


def test_the_first_of_a_group_goes_anywhere_and_the_rest_follow():
    assert nodes(plan(FLEET, many(3, "p", labels=DB, spec=near(term("db"))))) == ["a", "a"]


def test_one_pod_must_match_all_the_terms():
    pods = [pod("db", on="c", labels=DB), pod("web", on="c", labels=WEB)]
    assert not plan(FLEET, pods, pod("p", spec=near(term("db"), term("web")))).placed


def test_a_pod_is_placed_once_the_one_that_it_needs_has_been_in_the_same_cycle():
    follower = pod("a-follower", spec=near(term("db")) | {"priority": 10})
    result = plan(FLEET, follower, pod("db", labels=DB, spec={"nodeSelector": {HOST: "c"}}))
    assert nodes(result) == ["c", "c"]


@pytest.mark.parametrize(("key", "placed"), [(HOST, ["a", "b", "c"]), (ZONE, ["a", "c"]), ("absent", list("aabb"))])
def test_anti_affinity_holds_within_one_cycle(key, placed):
    assert nodes(plan(FLEET, many(4, "p", labels=DB, spec=apart(term("db", key))))) == placed


def test_pods_are_counted_again_after_their_selector_has_left_the_cache(monkeypatch):
    monkeypatch.setattr(affinity_index, "_SPARE_SELECTORS", 1)
    turns = enumerate(["db", "web"] * 4)
    result = plan(FLEET, [pod(f"p-{at}", labels={"app": app}, spec=apart(term(app))) for at, app in turns])
    assert nodes(result) == ["a", "a", "b", "b", "c", "c"]
    assert "its anti-affinity finds a matching pod" in result.why("p-6")


def test_a_placed_pods_anti_affinity_keeps_later_pods_away():
    result = plan(FLEET[0], pod("a-loner", spec=apart(term("db"))), pod("db", labels=DB))
    assert result.why("db") == "PodAntiAffinity: fits on 1 node, but the anti-affinity of running pods keeps it away"


@pytest.mark.parametrize(
    ("fields", "is_barred"),
    [
        ({}, False),
        ({"namespaces": ["other"]}, True),
        ({"namespaceSelector": {}}, True),
        ({"namespaceSelector": {"matchLabels": {"team": "ml"}}}, True),
        ({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "other"}}}, True),
        ({"namespaceSelector": {"matchLabels": {"team": "web"}}}, False),
        ({"namespaceSelector": {}, "matchLabelKeys": ["version"]}, False),
        ({"namespaceSelector": {}, "mismatchLabelKeys": ["version"]}, True),
        ({"namespaceSelector": {}, "matchLabelKeys": ["absent"]}, True),
        ({"namespaceSelector": {}, "labelSelector": None}, False),
    ],
)
def test_which_pods_a_term_means(fields, is_barred):
    old = pod("db", on="a", labels=DB | {"version": "1"}, namespace="other")
    new = pod("p", labels={"version": "2"}, spec=apart(term("db", **fields)))
    assert bool(plan(FLEET[0], namespace("other", team="ml"), old, new).pending) == is_barred


def test_spread_evens_out_and_resumes_as_other_domains_fill():
    result = plan(FLEET, many(6, "p", labels=WEB, spec=spread("web")))
    assert Counter("y" if name == "c" else "x" for name in nodes(result)) == {"x": 3, "y": 2}
    assert result.why("p-5").startswith(
        f"TopologySpread: fits on 1 node, but there it would pass its maxSkew of 1 over {ZONE}"
    )


TAINTED = node("t", 16000, labels={ZONE: "z"}, taints=[{"key": "k", "effect": "NoSchedule"}])


@pytest.mark.parametrize(
    ("extra", "spec", "placed"),
    [
        ([], spread("web", skew=2), 6),
        ([], spread("web", minDomains=3), 2),
        ([], spread("db"), 6),
        ([], spread("web") | {"nodeSelector": {ZONE: "x"}}, 4),
        ([], spread("web", nodeAffinityPolicy="Ignore") | {"nodeSelector": {ZONE: "x"}}, 1),
        ([TAINTED], spread("web"), 2),
        ([TAINTED], spread("web", nodeTaintsPolicy="Honor"), 5),
        ([node("unzoned", 16000)], spread("web"), 5),
        ([pod(f"old-{at}", on="c", labels=WEB) for at in range(3)], spread("web", matchLabelKeys=["version"]), 5),
        ([pod(f"old-{at}", on="c", labels=WEB) for at in range(3)], spread("web"), 6),
    ],
)
def test_every_field_of_a_spread(extra, spec, placed):
    assert len(plan(FLEET, extra, many(6, "p", labels=WEB | {"version": "2"}, spec=spec)).placed) == placed


@pytest.mark.parametrize(
    ("theirs", "ours", "clash"),
    [
        ({}, {}, True),
        ({}, {"protocol": "UDP"}, False),
        ({"hostIP": "192.0.2.1"}, {"hostIP": "192.0.2.2"}, False),
        ({"hostIP": "192.0.2.1"}, {"hostIP": "0.0.0.0"}, True),
        ({"protocol": "TCP"}, {"hostIP": "192.0.2.1"}, True),
        ({}, {"hostPort": 0}, False),
    ],
)
def test_host_ports(theirs, ours, clash):
    result = plan(FLEET[0], listening(pod("a"), 80, **theirs), listening(pod("b"), 80, **ours))
    assert [result.why(name) for name in result.pending] == [
        "HostPort: fits on 1 node, but the host port 80/TCP is taken"
    ] * clash


def test_on_the_hosts_network_every_port_is_a_host_port():
    on_host = listening(pod("old", on="a", spec={"hostNetwork": True}), 80, hostPort=0)
    assert nodes(plan(FLEET[:2], on_host, listening(pod("p"), 80))) == ["b"]


def preferring(weight, zone):
    preference = {"weight": weight, "preference": label_in(ZONE, zone)["nodeSelectorTerms"][0]}
    return {"affinity": {"nodeAffinity": {PREFERRED: [preference]}}}


def preferred_term(kind):
    return {"affinity": {kind: {PREFERRED: [{"weight": 5, "podAffinityTerm": term("db")}]}}}


@pytest.mark.parametrize(
    ("spec", "chosen"),
    [
        ({}, "b"),
        (preferring(1, "y"), "c"),
        (preferred_term("podAntiAffinity"), "a"),
        (spread("db", when="ScheduleAnyway"), "c"),
    ],
)
def test_a_preference_outranks_packing(spec, chosen):
    assert plan(FLEET, granted("db", "b-0", 16000, labels=DB), asking("p", labels=DB, spec=spec)).node("p") == chosen


def test_a_preference_gives_way_when_its_nodes_are_full():
    db = pod("db", on="c", labels=DB)
    assert nodes(plan(FLEET, db, many(3, "p", spec=preferred_term("podAffinity")))) == ["a", "c", "c"]


def test_a_soft_taint_outranks_a_preference_unless_it_is_tolerated():
    shy = node("c", 16000, labels={ZONE: "y"}, taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    assert nodes(plan(FLEET[0], shy, many(2, "p", spec=preferring(100, "y")))) == ["a", "a"]
    assert nodes(plan(FLEET[0], shy, asking("p", spec={"tolerations": [{"operator": "Exists"}]}))) == ["c"]


def gang(count, **rest):
    return [pod_group("g", count), *many(count, "g", group="g", **rest)]


def test_a_gang_keeps_its_own_anti_affinity():
    assert nodes(plan(FLEET, gang(3, labels=DB, spec=apart(term("db"))))) == ["a", "b", "c"]
    assert "its anti-affinity finds a matching pod" in plan(FLEET, gang(4, labels=DB, spec=apart(term("db")))).why(
        "g-0"
    )


def test_a_gang_that_keeps_together_finds_the_domain_that_holds_it():
    cluster = [*FLEET, granted("old", "c-0", 16000)]
    assert nodes(plan(cluster, gang(3, labels=DB, spec=near(term("db", ZONE))))) == ["a", "a", "b"]


def test_workers_that_must_be_near_their_leader_are_placed_after_it():
    members = [
        pod_group("g", 3),
        *many(2, "a-worker", group="g", spec=near(term("db"))),
        asking("leader", group="g", gpu=0, labels=DB),
    ]
    assert nodes(plan(FLEET, members)) == ["a", "a", "a"]


URGENT = {"priority": 50}


@pytest.mark.parametrize(
    ("victim", "spec", "port"),
    [
        (running("in-the-way", "a-1", mib=1000, labels=DB), apart(term("db")), 0),
        (running("in-the-way", "a-1", mib=1000, spec=apart(term("web"))), {}, 0),
        (listening(running("in-the-way", "a-1", mib=1000), 80), {}, 80),
        (running("in-the-way", "a-1", mib=1000, labels=WEB), spread("web", minDomains=2), 0),
    ],
    ids=["own anti-affinity", "theirs", "port", "spread"],
)
def test_the_pod_that_is_in_the_way_is_the_one_evicted(victim, spec, port):
    newcomer = listening(asking("p", mem=1000, labels=WEB, spec=spec | URGENT), port)
    result = plan(FLEET[0], running("bystander", "a-0", mib=1000), victim, newcomer)
    assert (result.evicted, result.placed["p"]["after"]) == ({"in-the-way": "preempt"}, ["default/in-the-way"])


def test_nobody_is_evicted_where_a_rule_would_still_keep_the_pod_away():
    full = [running(f"old-{at}", f"a-{at}") for at in range(2)]
    important = pod("db", on="b", labels=DB, spec={"priority": 99})
    assert plan(FLEET[:2], full, important, asking("p", gpu=2, spec=apart(term("db", ZONE)) | URGENT)).evicted == {}
    assert plan(FLEET[0], full, asking("p", spec=near(term("db")) | URGENT)).evicted == {}


def test_the_pod_that_it_must_be_near_is_not_the_one_evicted():
    old = [running("db", "a-0", labels=DB, since="2026-06-01T11:59:00Z"), running("other", "a-1")]
    assert plan(FLEET[0], old, asking("p", spec=near(term("db")) | URGENT)).evicted == {"other": "preempt"}


def test_a_pod_is_not_moved_to_where_its_own_rules_bar_it():
    def scattered(**rest):
        return [
            owned_by(running(f"on-{name}", f"{name}-0", "q", labels=DB, **rest), "ReplicaSet", "db") for name in "ab"
        ]

    cluster = [*FLEET[:2], queue("q", 4), asking("p", "q", gpu=2)]
    assert list(plan(cluster, scattered()).evicted.values()) == ["consolidate"]
    assert plan(cluster, scattered(spec=apart(term("db")))).evicted == {}


@pytest.mark.parametrize(
    ("wanted", "actual", "condition", "fits"),
    [(1, 3, None, False), (3, 1, "Deferred", False), (3, 1, "Infeasible", True), (1, 1, None, True)],
)
def test_a_pod_that_is_being_resized_takes_the_larger_size(wanted, actual, condition, fits):
    status = {"containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": actual}}}]}
    status["conditions"] = [{"type": "PodResizePending", "status": "True", "reason": condition}] * bool(condition)
    assert (
        bool(
            plan(
                bare_node("a", room={"cpu": 4}), pod("old", cpu=wanted, on="a") | {"status": status}, pod("p", cpu=2)
            ).placed
        )
        == fits
    )


def test_a_pod_that_another_scheduler_nominated_goes_first_and_there():
    nominee = with_meta(asking("nominee", gpu=2), creationTimestamp="2026-06-01T11:00:00Z") | {
        "status": {"nominatedNodeName": "b"}
    }
    older = with_meta(
        asking("older", gpu=2, spec={"nodeSelector": {HOST: "b"}}), creationTimestamp="2026-06-01T10:00:00Z"
    )
    result = plan(FLEET, nominee, older)
    assert (result.node("nominee"), list(result.pending)) == ("b", ["older"])


def scored(*pairs):
    scores = {f"GPU-a-{at}": {} for at in range(6)}
    for one, other in pairs:
        scores[f"GPU-a-{one}"][f"GPU-a-{other}"] = scores[f"GPU-a-{other}"][f"GPU-a-{one}"] = 100
    return {"hami.io/node-nvidia-score": json.dumps([{"uuid": uuid, "score": peers} for uuid, peers in scores.items()])}


def test_several_cards_are_those_with_the_best_links():
    host = node("a", *[16000] * 6, annotations=scored((0, 3), (1, 4), (2, 5)))
    result = plan(host, granted("old", "a-3", 16000), pod("p", container("x", gpu=2), container("y", gpu=1)))
    assert result.cards("p", "x") in (["a-1", "a-4"], ["a-2", "a-5"])
    assert plan(node("a", 16000, 16000, annotations={"hami.io/node-nvidia-score": "["}), pod("p", gpu=2)).placed


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (near(term("db", "")), "needs a topologyKey"),
        (spread("db", skew=0), "a maxSkew of 1 or more"),
        (spread("db", when="Sometimes"), "whenUnsatisfiable must be"),
        (apart(*[term("db")] * 300), "above the limit of 256"),
    ],
)
def test_a_malformed_rule_stops_only_its_pod(spec, words):
    result = plan(FLEET, pod("p", spec=spec), pod("q"))
    assert (list(result.placed), result.pending["p"]["reason"], words in result.why("p")) == (
        ["q"],
        "InvalidRequest",
        True,
    )

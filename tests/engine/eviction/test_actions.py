import json

import pytest

from tests.support.builders.objects import node, owned_by, with_meta, workload
from tests.support.builders.teams import STARTED, asking, budget, filling, kai_queue, many, pod_group, queue, running
from tests.support.planning import NOW, plan

EIGHT = node("n", *[16000] * 8)
ONE, TWO = node("n", 16000), node("n", 16000, 16000)


def test_reclaim_up_to_the_fair_share():
    result = plan(EIGHT, queue("a", 1), queue("b", 1), *filling("n", range(8), "a", "a"), *many(8, "b", "b"))
    assert (list(result.evicted.values()), len(result.placed)) == (["reclaim"] * 4, 4)
    assert {e["for"]: [e["pod"]] for e in result.json["evictions"]} == {
        p["pod"]: p["after"] for p in result.placed.values()
    }
    assert result.why("b-4").endswith("b holds 4 of its fair share of 4 cards, and cannot reclaim beyond that")
    assert [gpu["allocated"] for gpu in result.queues.values()] == [4, 4]


def test_reclaim_of_slices_takes_only_what_is_needed():
    slices = [running(f"a-{at}", "n-0", "a", mib=4000) for at in range(4)]
    assert len(plan(ONE, queue("a", 0.25), queue("b", 0.75), *slices, asking("b", "b", mem=7000)).evicted) == 2


@pytest.mark.parametrize(
    ("borrower", "terms", "evicted"),
    [
        (queue("a"), {}, True),
        (queue("a", 1), {}, False),
        (queue("a"), {"priority": 100}, False),
        (queue("a"), {"priority": 100, "labels": {"kai.scheduler/preemptibility": "preemptible"}}, True),
        (queue("a"), {"labels": {"kai.scheduler/preemptibility": "non-preemptible"}}, False),
        (queue("a", minRuntime="10m"), {}, False),
        (queue("a", minRuntime="4m"), {}, True),
        (
            queue("a", minRuntime="4m"),
            {"annotations": {"kai.scheduler/last-start-timestamp": "2026-06-01T11:59:00Z"}},
            False,
        ),
        (kai_queue("a", reclaimMinRuntime="1h"), {}, False),
        (kai_queue("a", preemptMinRuntime="1h"), {}, True),
    ],
)
def test_what_shields_a_pod_from_reclaim(borrower, terms, evicted):
    assert (
        bool(plan(ONE, borrower, queue("b", 1), running("old", "n-0", "a", **terms), asking("p", "b")).evicted)
        == evicted
    )


def test_a_kai_queues_reclaim_runtime_is_looked_up_from_where_the_paths_split():
    def evicts(leaf, claimant):
        tree = [kai_queue("x", 1), kai_queue("y", 1), leaf, kai_queue("b", 1, parentQueue=claimant)]
        tree[0]["spec"]["resources"]["gpu"]["quota"] = int(claimant == "x")
        return bool(plan(ONE, *tree, running("old", "n-0", "a"), asking("p", "b")).evicted)

    kais = kai_queue("a", parentQueue="x", reclaimMinRuntime="1h")
    assert (evicts(kais, "x"), evicts(kais, "y")) == (False, True)
    assert not evicts(queue("a", parent="x", minRuntime="1h"), "y")


def test_a_pod_in_no_queue_neither_reclaims_nor_is_reclaimed():
    assert not plan(ONE, queue("b", 1), running("old", "n-0", priority=0), asking("p", "b", priority=50)).evicted
    assert not plan(ONE, queue("a"), running("old", "n-0", "a"), asking("p", priority=50)).evicted


def test_reclaim_between_siblings_for_their_parents_limit():
    tree = [queue("top", 2, limit=2), queue("a", 1, parent="top"), queue("b", 1, parent="top")]
    result = plan(EIGHT, *tree, *filling("n", range(2), "a", "a"), asking("p", "b"))
    assert (list(result.evicted.values()), len(result.placed["p"]["after"])) == (["reclaim"], 1)


def test_preempt_on_a_shared_card_reprieves_a_pod_whose_eviction_gains_nothing():
    residents = [running("low", "n-0", mib=12000, priority=10), running("tiny", "n-0", mib=2000, priority=5)]
    result = plan(ONE, *residents, asking("high", mem=12000, priority=90))
    assert (result.evicted, result.placed["high"]["after"]) == ({"low": "preempt"}, ["default/low"])


def test_no_eviction_that_cannot_help():
    cluster = [node(name, *[16000] * 4) for name in "ab"]
    for name in "ab":
        cluster += filling(name, (0, 1), f"high-{name}", priority=90) + filling(
            name, (2, 3), f"low-{name}", priority=10
        )
    result = plan(*cluster, asking("wide", gpu=4, priority=90))
    assert (result.evicted, list(result.pending)) == ({}, ["wide"])


@pytest.mark.parametrize("on_separate_nodes", [False, True])
def test_lower_priority_goes_first_and_then_less_work(on_separate_nodes):
    cards = ["a-0", "b-0", "c-0"] if on_separate_nodes else ["a-0", "a-1", "a-2"]
    cluster = [node(name, 16000) for name in "abc"] if on_separate_nodes else [node("a", *[16000] * 3)]
    cluster += [
        running("low-old", cards[0], priority=1, since="2026-06-01T01:00:00Z"),
        running("low-young", cards[1], priority=1, since="2026-06-01T11:00:00Z"),
        running("mid-youngest", cards[2], priority=2),
    ]
    assert list(plan(*cluster, *many(3, "p", priority=9)).evicted) == ["low-young", "low-old", "mid-youngest"]


def test_work_lost_is_summed_over_the_victims():
    cluster = [TWO, running("one", "n-0", since="2026-06-01T11:00:00Z")]
    cluster += [running(f"half-{at}", "n-1", mib=8000, since="2026-06-01T10:30:00Z") for at in range(2)]
    assert list(plan(*cluster, asking("p", priority=9)).evicted) == ["one"]


@pytest.mark.parametrize(
    ("waiting", "options"),
    [
        (asking("p", "q", priority=5), {}),
        (asking("p", "q", priority=9, spec={"preemptionPolicy": "Never"}), {}),
        (asking("p", "q", priority=9, annotations={"kai.scheduler/preemption-delay": "1m"}), {}),
        (asking("p", "q", priority=100), {}),
        (asking("p", "q", priority=9), {"evictions": False}),
    ],
)
def test_when_a_pod_does_not_preempt(waiting, options):
    cluster = [ONE, queue("q"), running("old", "n-0", "q", priority=5)]
    assert plan(*cluster, asking("p", "q", priority=9)).evicted
    assert not plan(*cluster, waiting, **options).evicted


def test_a_queue_at_its_limit_preempts_its_own_lower_work():
    result = plan(EIGHT, queue("q", limit=2), *filling("n", range(2), "old", "q"), asking("p", "q", priority=9))
    assert (list(result.evicted.values()), result.queues["q"]["allocated"]) == (["preempt"], 2)


def test_what_one_victim_frees_serves_several_pods():
    result = plan(ONE, running("old", "n-0"), *many(4, "p", percent=25, priority=9))
    assert [entry["after"] for entry in result.placed.values()] == [["default/old"]] * 4


def test_room_reclaimed_for_one_pod_goes_to_a_higher_one_of_its_queue():
    # The higher pod may cause no eviction yet, so only the lower one may reclaim.
    cluster = [ONE, queue("a", 0.25), queue("b", 0.75), running("old", "n-0", "a")]
    high = asking("high", "b", percent=75, priority=9, annotations={"kai.scheduler/preemption-delay": "1m"})
    result = plan(*cluster, asking("low", "b", percent=75), high)
    assert (list(result.placed), list(result.pending)) == (["high"], ["low"])
    assert [(e["pod"], e["for"]) for e in result.json["evictions"]] == [("default/old", "default/high")]


def test_nothing_is_evicted_while_a_terminating_pod_is_about_to_make_room():
    leaving = with_meta(running("leaving", "n-0"), deletionTimestamp=NOW.isoformat())
    result = plan(TWO, leaving, running("old", "n-1"), asking("p", priority=9))
    assert result.evicted == {}
    assert result.why("p") == "WaitingForRoom: has a place on n when it is freed by 1 terminating pod: default/leaving"


def test_a_gang_goes_whole_and_an_elastic_job_loses_its_extra_pods_first():
    def evicted(minimum, wanted, **spec):
        members = filling("n", range(4), "g", "q", group="g")
        cluster = [node("n", *[16000] * 4), queue("q", **spec), pod_group("g", minimum), *members]
        return sorted(plan(*cluster, asking("p", "q", gpu=wanted, priority=9)).evicted)

    assert len(evicted(4, 1)) == len(evicted(2, 3)) == 4
    assert evicted(2, 2) == evicted(2, 2, minRuntime="1h") == ["g-2", "g-3"]
    assert evicted(2, 3, minRuntime="1h") == []


def test_a_single_pod_is_taken_before_a_gang_of_its_priority():
    cluster = [
        node("n", *[16000] * 3),
        pod_group("g", 2),
        *filling("n", (0, 1), "g", group="g"),
        running("single", "n-2"),
    ]
    assert list(plan(*cluster, asking("p", priority=9)).evicted) == ["single"]
    assert sorted(plan(*cluster, pod_group("w", 2), *many(2, "w", group="w", priority=9)).evicted) == ["g-0", "g-1"]


def test_nothing_is_evicted_for_a_gang_that_would_still_not_fit():
    cluster = [TWO, running("low", "n-0"), running("high", "n-1", priority=50), pod_group("g", 2)]
    assert not plan(*cluster, *many(2, "g", group="g", priority=9)).evicted


@pytest.mark.parametrize(
    ("terms", "count"),
    [
        (budget("b", {"app": "db"}, minAvailable=2), 0),
        (budget("b", {"app": "db"}, minAvailable="50%"), 1),
        (budget("b", {"app": "db"}, maxUnavailable=2), 2),
        (budget("b", {"app": "db"}, maxUnavailable=2) | {"status": {"disruptionsAllowed": 0}}, 0),
        (budget("b", {"app": "db"}, maxUnavailable=1) | {"status": {"disruptionsAllowed": 0, "expectedPods": 0}}, 1),
        (budget("b", {"app": "db"}, maxUnavailable="some"), 0),
        (budget("b", {"app": "web"}, minAvailable=2), 2),
    ],
)
def test_disruption_budgets_hold(terms, count):
    cluster = [TWO, terms, *filling("n", range(2), "db", labels={"app": "db"})]
    assert len(plan(*cluster, *many(2, "p", priority=9)).evicted) == count
    assert len(plan(*cluster, pod_group("g", 2), *many(2, "p", priority=9, group="g")).evicted) == 2 * (count == 2)


def test_a_budget_turns_the_search_to_another_victim():
    residents = [running("db", "n-0", labels={"app": "db"}), running("other", "n-1", priority=5)]
    assert list(plan(TWO, budget("b", {"app": "db"}, minAvailable=1), *residents, asking("p", priority=9)).evicted) == [
        "other"
    ]


def halves(**terms):
    return [
        node("a", 16000),
        node("b", 16000),
        *(running(f"half-{at}", f"{at}-0", "q", mib=8000, **terms) for at in "ab"),
    ]


def test_consolidate_to_free_a_card():
    result = plan(queue("q", 2), *halves(owned=True), asking("whole", "q"), asking("z-late", "q", mem=8000))
    assert (result.evicted, result.node("whole")) == ({"half-a": "consolidate"}, "a")
    assert list(result.pending) == ["z-late"]  # the other half of b is kept for the moved pod's successor


def test_consolidate_to_free_a_node():
    cluster = [node(name, 16000, 16000) for name in "ab"] + [
        running(f"old-{at}", f"{at}-0", "q", owned=True) for at in "ab"
    ]
    assert list(plan(queue("q", 4), *cluster, asking("wide", "q", gpu=2, priority=100)).evicted.values()) == [
        "consolidate"
    ]


@pytest.mark.parametrize(
    ("team", "terms"),
    [
        (queue("q", 2), {}),
        (queue("q", 2), {"owned": True, "priority": 100}),
        (queue("q", 2, minRuntime="1h"), {"owned": True}),
        (queue("q", 2), {"owned": True, "annotations": {"hami.io/gpu-scheduler-policy": "mutex"}}),
        (queue("q", 2), {"owned": True, "spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}}),
    ],
)
def test_pods_that_are_not_moved(team, terms):
    assert not plan(team, *halves(**terms), asking("whole", "q")).evicted


@pytest.mark.parametrize(
    ("kind", "spec", "moved"),
    [
        ("Job", {}, True),
        ("Job", {"backoffLimit": 0}, False),
        (
            "Job",
            {
                "backoffLimit": 0,
                "podFailurePolicy": {
                    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
                },
            },
            True,
        ),
        ("Workflow", {}, False),
    ],
)
def test_only_a_pod_that_will_be_recreated_is_moved(kind, spec, moved):
    cluster = [owned_by(item, kind, "owner") if item["kind"] == "Pod" else item for item in halves()]
    owner = workload(kind, "owner", asking(""), **spec)
    assert bool(plan(queue("q", 2), owner, *cluster, asking("whole", "q")).evicted) == moved


def test_three_jobs_do_not_pass_one_place_around_for_ever():
    # Each may evict the next: small by its quota, large by priority, and other by its fair share.
    leaving = with_meta(running("leaving", "n-0"), deletionTimestamp=NOW.isoformat())
    held = [running("a-0", "n-1", "a", mib=8000, priority=100), running("b-0", "n-2", "b", priority=100)]
    filler = running("outside", "n-1", mib=8000)
    waiting = [asking("small", "a", mem=8000), asking("large", "a", priority=50), asking("other", "b")]
    result = plan(node("n", *[16000] * 3), queue("a", 1, weight=0), queue("b", 1), leaving, *held, filler, *waiting)
    assert [name for name, entry in result.pending.items() if entry["reason"] == "WaitingForRoom"] == ["small"]


@pytest.mark.parametrize("kind", [queue, kai_queue])
def test_two_queues_do_not_reclaim_from_each_other_by_turns(kind):
    # The shares are 1.5 and 0.5. Rounded, they are 2 and 0, but that alone is no reason to evict.
    residents = [running("a-old", "n-0", "a", owned=True), running("b-old", "n-1", "b", mib=4000, owned=True)]
    waiting = [asking("a-new", "a"), asking("b-new", "b", mem=8000)]
    assert plan(TWO, kind("a", 1), kind("b"), *residents, *waiting).evicted == {}


def test_a_later_jobs_victims_reprieve_an_earlier_jobs():
    gang = [running(f"g-{at}", f"n-{card}", mib=8000, group="g", priority=1) for at, card in enumerate((0, 1, 1))]
    cluster = [TWO, pod_group("g", 3), *gang, running("low", "n-0", mib=8000)]
    result = plan(*cluster, *many(2, "w", mem=8000, priority=9))
    assert (sorted(result.evicted), len(result.placed)) == (["g-0", "g-1", "g-2"], 2)


def test_a_queue_does_not_preempt_its_way_into_anothers_share():
    residents = [running(f"b-{at}", f"n-{at}", "b", mib=8000) for at in range(2)]
    cluster = [TWO, queue("a", 1), queue("b", 1), *residents, asking("wide", "b", gpu=2, priority=10)]
    assert len(plan(*cluster).evicted) == 2
    assert not plan(*cluster, asking("a-0", "a")).evicted


def test_nobody_is_evicted_to_make_room_for_a_reservation():
    residents = [running(f"low-{at}", f"n-{at // 2}", "q", mib=8000, priority=50 * (at == 0)) for at in range(4)]
    members = [
        with_meta(p, creationTimestamp="2026-06-01T11:00:00Z") for p in many(3, "g", "q", group="g", priority=50)
    ]
    gang = [pod_group("g", 3), *members]
    result = plan(EIGHT, queue("q", 3, limit=3), *residents, *gang, asking("small", "q", mem=8000, priority=50))
    assert (result.evicted, result.pending["small"]["reason"]) == ({}, "RoomReserved")


def test_a_queue_has_no_claim_to_cpu_that_it_has_no_quota_of():
    cluster = [TWO, queue("a", 1), *filling("n", range(2), "a", "a", cpu=30), asking("p", "b", gpu=0, cpu=20)]
    assert not plan(*cluster, queue("b")).evicted
    assert len(plan(*cluster, queue("b", cpu={"quota": 20})).evicted) == 1


def test_a_pod_that_is_within_its_share_is_told_that_the_victims_are_shielded():
    result = plan(ONE, queue("a", minRuntime="1h"), queue("b", 1), running("old", "n-0", "a"), asking("p", "b"))
    assert "b holds 0 of its fair share of 1 card, but what other queues hold" in result.why("p")


def test_a_daemon_sets_pod_is_no_victim():
    assert not plan(ONE, owned_by(running("d", "n-0"), "DaemonSet", "d", "apps/v1"), asking("p", priority=9)).evicted


@pytest.mark.parametrize(("grace", "evicted"), [("", True), ("10m", False), ("-1s", False)])
def test_a_stale_gang_is_evicted_after_its_grace(grace, evicted):
    cluster = [
        TWO,
        pod_group("g", 3, stalenessGracePeriod=grace),
        *filling("n", range(2), "g", group="g", priority=200),
    ]
    result = plan(*cluster, asking("p"))
    assert result.evicted == dict.fromkeys(["g-0", "g-1"] * evicted, "broken-gang")
    assert ("p" in result.placed) == evicted
    assert not plan(*cluster, evictions=False).evicted


def test_a_gang_that_can_be_mended_or_is_finishing_is_not_stale():
    cluster = [TWO, pod_group("g", 2), running("g-0", "n-0", group="g")]
    late = with_meta(asking("g-1", group="g"), creationTimestamp="2026-06-01T11:00:00Z")
    assert list(plan(*cluster, late, with_meta(asking("older"), creationTimestamp="2026-01-01T00:00:00Z")).placed) == [
        "g-1"
    ]
    assert not plan(*cluster, running("g-1", "n-1", group="g") | {"status": {"phase": "Succeeded"}}).evicted


def test_a_gang_is_not_preempted_for_room_that_its_last_pod_has_only_just_taken():
    gang = [pod_group("g", 3, stalenessGracePeriod="10m"), *filling("n", range(2), "g", group="g")]
    last = with_meta(asking("g-2", group="g", gpu=2), creationTimestamp=STARTED)
    result = plan(node("n", *[16000] * 4), *gang, last, asking("p", priority=50))
    assert (result.evicted, list(result.placed), result.placed["p"]["after"]) == ({}, ["p"], [])
    assert result.why("g-2").startswith("Gpu")


def test_a_nominee_loses_its_room_when_its_queue_breaks():
    grants = {"main": [{"uuid": "GPU-n-0", "memory_mib": 16000, "cores": 100}]}
    record = {"version": 1, "node": "n", "containers": grants, "expires": "2026-06-01T12:05:00Z"}
    nominee = asking("p", "a", annotations={"aliquot.io/nomination": json.dumps(record)})
    cluster = [ONE, nominee | {"status": {"nominatedNodeName": "n"}}, asking("other", priority=0)]
    assert list(plan(*cluster, queue("a", 1)).placed) == ["p"]
    result = plan(*cluster, queue("a", 1, parent="gone"))
    assert (list(result.placed), result.pending["p"]["reason"]) == (["other"], "QueueInvalid")


@pytest.mark.parametrize(
    ("ages", "chosen"),
    [
        ({"a": [1, 1, 9], "b": [4, 4, 2]}, "b"),  # the node with the cheapest victim is not the cheapest
        ({"a": [5, 5, 5], "b": [9, 5]}, "b"),  # a card that is free already needs no victim
        ({"a": [2, 2, 2], "b": [7]}, "a"),
    ],
)
def test_a_wide_pod_goes_where_least_work_is_lost_in_all(ages, chosen):
    victims = [
        running(f"{name}{at}", f"{name}-{at}", since=f"2026-06-01T11:{60 - minutes}:00Z")
        for name, each in ages.items()
        for at, minutes in enumerate(each)
    ]
    result = plan(*(node(name, *[16000] * 3) for name in ages), *victims, asking("p", gpu=3, priority=9))
    assert (result.node("p"), len(result.evicted)) == (chosen, len(ages[chosen]))

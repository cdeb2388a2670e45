import pytest

from tests.support.builders.objects import node, owned_by, pod, workload
from tests.support.builders.teams import asking, filling, kai_queue, many, namespaced, priority_class, queue, running
from tests.support.planning import plan


def fleet(cards):
    return [node(f"n{at}", 16000, 16000) for at in range(cards // 2)]


def demand(**pods):
    return [item for name, count in pods.items() for item in many(count, name, name)]


@pytest.mark.parametrize(
    ("cards", "queues", "pods", "shares"),
    [
        (
            20,
            [kai_queue("a", 4, 1), kai_queue("b", 4, 2), kai_queue("c", 6, 1)],
            demand(a=20, b=20, c=2),
            {"a": 7, "b": 11, "c": 2},
        ),
        (
            16,
            [kai_queue("p", 2, limit=6, priority=200), kai_queue("q", 2), kai_queue("r", 2)],
            demand(p=10, q=10, r=10),
            {"p": 6, "q": 5, "r": 5},
        ),
        (
            32,
            [
                *(
                    kai_queue("x", 12, 1),
                    kai_queue("x1", 4, 1, parentQueue="x"),
                    kai_queue("x2", 4, 2, parentQueue="x"),
                ),
                *(kai_queue("y", 8, 3), kai_queue("y1", 8, 1, parentQueue="y"), kai_queue("y2", 0, 1, parentQueue="y")),
            ],
            demand(x1=20, x2=14, y1=3, y2=11),
            {"x": 18, "x1": 7, "x2": 11, "y": 14, "y1": 3, "y2": 11},
        ),
        (
            10,
            [*(kai_queue(name, priority=200) for name in "abc"), kai_queue("l")],
            demand(a=10, b=10, c=10, l=10),
            {"a": 3, "b": 3, "c": 3, "l": 1},
        ),
    ],
)
def test_worked_examples_of_fair_share(cards, queues, pods, shares):
    figures = plan(*fleet(cards), *queues, *pods).queues
    assert {name: gpu["fair_share"] for name, gpu in figures.items()} == shares
    assert {name: gpu["allocated"] for name, gpu in figures.items()} == shares


def test_fairness_over_time_is_optional():
    queues = [
        queue(name) | {"status": {"usage": {"version": 1, "gpu": used}}} for name, used in (("a", 0.75), ("b", 0.25))
    ]
    for over_time, shares in ((True, [4, 12]), (False, [8, 8])):
        figures = plan(*fleet(16), *queues, *demand(a=16, b=16), fair_over_time=over_time).queues
        assert [gpu["fair_share"] for gpu in figures.values()] == shares


def test_quotas_are_not_scaled_and_outsiders_are_not_divided():
    assert [
        q["fair_share"] for q in plan(*fleet(10), queue("a", 8), queue("b", 8), *demand(a=8, b=8)).queues.values()
    ] == [8, 8]
    assert plan(*fleet(4), queue("a"), *demand(a=8), running("outsider", "n0-0")).queues["a"]["fair_share"] == 3


def test_a_queue_with_no_share_still_uses_idle_cards():
    gpu = plan(*fleet(2), queue("a", weight=0), *demand(a=3)).queues["a"]
    assert gpu == {"quota": 0, "limit": None, "fair_share": 0, "allocated": 2, "requested": 3}


def test_a_quota_is_filled_exactly():
    old = running("old", "n0-0", "q", mib=1600, priority=125)
    new = [
        pod(name, labels={"kai.scheduler/queue": "q"}, annotations={"gpu-fraction": "0.2"}, spec={"priority": 125})
        for name in ("new", "over")
    ]
    result = plan(*fleet(2), kai_queue("q", 0.3), old, *new)
    assert list(result.placed) == ["new"]
    assert result.why("over") == (
        "QueueQuota: q holds 0.3 of its quota of 0.3 cards in work that cannot be preempted; this pod needs 0.2"
    )


@pytest.mark.parametrize(
    ("queues", "wanted", "why"),
    [
        ([queue("q", limit=1)], {}, "QueueLimit: q holds 0.5 of its limit of 1 card; this pod needs 1"),
        (
            [queue("q", limit=1)],
            {"mem": 100, "cores": 60},
            "QueueLimit: q holds 0.5 of its limit of 1 card; this pod needs 0.6",
        ),
        (
            [queue("q", parent="top"), queue("top", limit=1)],
            {},
            "QueueLimit: top holds 0.5 of its limit of 1 card; this pod needs 1",
        ),
        (
            [queue("q", cpu={"limit": "1500m"})],
            {"cpu": 2},
            "QueueLimit: q holds 0 of its limit of 1.5 CPUs; this pod needs 2",
        ),
        (
            [queue("q", memory={"limit": "1Gi"})],
            {"memory": "2Gi"},
            "QueueLimit: q holds 0 of its limit of 1 GiB of memory; this pod needs 2 GiB",
        ),
        (
            [kai_queue("q", resources={"gpu": {"limit": -1}})],
            {"cpu": 1},
            "QueueLimit: q holds 0 of its limit of 0 CPUs; this pod needs 1",
        ),
        (
            [queue("q", models={"A100": {"limit": 1}})],
            {},
            "QueueModelLimit: q holds 0.5 of its limit of 1 A100 card; this pod needs 1",
        ),
        (
            [
                queue("q"),
                *(namespaced("v1", "ResourceQuota", n, hard={"limits.nvidia.com/gpumem": n}) for n in ("20k", "64Gi")),
            ],
            {},
            "NamespaceQuota: the namespace default holds 8000 of its ResourceQuota of 20000 MiB of GPU memory; "
            "this pod needs 16000",
        ),
        (
            [queue("q"), namespaced("v1", "ResourceQuota", "none", hard={"limits.nvidia.com/gpucores": 0})],
            {},
            "NamespaceQuota: the namespace default holds 0 of its ResourceQuota of 0 percent of compute; "
            "this pod needs 100",
        ),
    ],
)
def test_limits_name_the_queue_the_rule_and_the_numbers(queues, wanted, why):
    assert plan(*fleet(2), *queues, running("old", "n0-0", "q", mib=8000), asking("p", "q", **wanted)).why("p") == why


def test_cpu_and_memory_bind_only_when_set():
    non_preemptible = asking("p", "q", priority=200, cpu=8, memory="8Gi")
    assert "p" in plan(*fleet(2), queue("q", 1, cpu={"limit": 400}), non_preemptible).placed


def test_a_limit_is_checked_on_the_card_chosen():
    cards = [node("small", 16000, model="T4"), node("large", 80000, model="H100")]
    assert plan(*cards, queue("q", limit=0.25), asking("p", "q", mem=16000)).node("p") == "large"
    result = plan(*cards, queue("q", models={"H100": {"limit": 0}}), *many(2, "p", "q"))
    assert (result.node("p-0"), result.pending["p-1"]["reason"]) == ("small", "QueueModelLimit")
    assert plan(*cards, queue("q", limit=0), asking("p", "q", mem=8000)).queues["q"]["requested"] == 0.5


@pytest.mark.parametrize(
    ("queues", "why"),
    [
        ([], "QueueUnknown: its queue, q, does not exist"),
        ([queue("q", parent="gone")], "QueueInvalid: its queue, q, names the parent gone, which does not exist"),
        (
            [queue("q", parent="r"), queue("r", parent="q")],
            "QueueInvalid: its queue, q, has a cycle of parents: q > r > q",
        ),
        (
            [queue("q", -1)],
            "QueueInvalid: its queue, q, is invalid: spec.gpu.quota must be between 0 and 1Ei, not '-1'",
        ),
        ([kai_queue("q", -2)], "spec.resources.gpu.quota must be a number of 0 or more, or -1"),
        ([queue("q", parent="r"), queue("r", minRuntime="soon")], "is under r, which is invalid: spec.minRuntime"),
        ([queue("q", gpu="lots")], "spec.gpu must be a mapping"),
        ([queue("q"), queue("r", parent="q")], "has child queues"),
    ],
)
def test_a_broken_queue_affects_only_its_own_pods(queues, why):
    result = plan(
        *fleet(2), *queues, queue("sound"), asking("bad", "q"), asking("good", "sound"), running("old", "n0-0", "q")
    )
    assert why in result.why("bad")
    assert (list(result.placed), result.evicted) == (["good"], {})


def test_queues_nest_to_any_depth():
    chain = [queue("q0", limit=1), *(queue(f"q{at}", parent=f"q{at - 1}") for at in range(1, 1500))]
    assert "q0 holds 1 of its limit" in plan(*fleet(2), *chain, *many(2, "p", "q1499")).why("p-1")


def test_where_a_pods_queue_is_named():
    def queue_of(*items):
        figures = plan(
            *fleet(2), *(queue(name) for name in ("group", "owner", "own", "space", "default")), *items
        ).queues
        return [name for name, gpu in figures.items() if gpu["allocated"]]

    space = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": "default", "labels": {"aliquot.io/queue": "space"}},
    }
    job = workload("Job", "j", pod(""))
    job["metadata"]["labels"] = {"kai.scheduler/queue": "owner"}
    group = namespaced("scheduling.run.ai/v2alpha2", "PodGroup", "g", queue="group")
    assert queue_of(asking("p")) == ["default"]
    assert queue_of(space, asking("p")) == ["space"]
    assert queue_of(space, asking("p", "own")) == ["own"]
    assert queue_of(job, owned_by(asking("p", "own"), "Job", "j")) == ["owner"]
    assert queue_of(job, group, owned_by(asking("p", "own", group="g"), "Job", "j")) == ["group"]


def test_another_schedulers_cpu_pods_stay_out_of_the_default_queue():
    system = pod("dns", cpu=64, on="n0", spec={"schedulerName": "default-scheduler"})
    assert "p" in plan(*fleet(4), queue("default", cpu={"limit": 1}), system, asking("p", cpu=1)).placed


@pytest.mark.parametrize(
    ("team", "classes", "placed"),
    [
        (kai_queue("q"), [priority_class("inference", 125)], False),
        (kai_queue("q"), [], True),
        (queue("q"), [priority_class("inference", 125)], True),
    ],
)
def test_kais_priority_by_kind_applies_only_in_its_queues_and_if_the_class_exists(team, classes, placed):
    assert bool(plan(*fleet(2), team, *classes, workload("Deployment", "web", asking("", "q"))).placed) == placed


def test_slices_are_divided_like_whole_cards():
    result = plan(
        *fleet(2), queue("a", 0.5), queue("b", 1.5), *many(8, "a", "a", percent=25), *many(8, "b", "b", percent=25)
    )
    assert [gpu["allocated"] for gpu in result.queues.values()] == [0.5, 1.5]


def test_unhealthy_cards_and_unready_nodes_are_no_supply():
    cards = [node("a", 16000, {"healthy": False}), node("b", 16000, ready=False)]
    assert plan(*cards, queue("q"), *filling("a", [0], "old", "q"), *many(4, "p", "q")).queues["q"]["fair_share"] == 1

"""Random teams, gangs and slices, with the outcome checked by plain arithmetic on the objects."""

import json
from collections import Counter
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builders.objects import GRANTS, node, owned_by, with_meta
from tests.support.builders.teams import STARTED, asking, pod_group, queue
from tests.support.planning import plan
from tests.support.properties import naive

SIZE = 16000
quick = settings(max_examples=settings().max_examples // 2)  # each example is several plans
_requests = st.sampled_from(
    [{"gpu": 1}] * 3 + [{"gpu": 2}, {"mem": 4000}, {"mem": 8000}, {"mem": 8000}, {"mem": 12000}]
)
_jobs = st.fixed_dictionaries(
    {
        "queue": st.sampled_from(["a", "a", "b", "b", "c", None]),
        "priority": st.sampled_from([0, 0, 10, 50, 100]),
        "request": _requests,
        "size": st.sampled_from([(1, 1)] * 4 + [(2, 2), (3, 3), (2, 3)]),  # its minimum, and its pods
        "owned": st.booleans(),
    }
)


@st.composite
def clusters(draw):
    """A cluster that an earlier plan filled, and new jobs."""
    nodes = [node(f"n{at}", *[SIZE] * draw(st.integers(1, 4))) for at in range(draw(st.integers(1, 3)))]
    limits = st.sampled_from([None, None, 2, 3.5])
    teams = [queue(name, draw(st.integers(0, 3)), limit=draw(limits), weight=draw(st.integers(1, 2))) for name in "abc"]
    if draw(st.booleans()):
        teams[0]["spec"]["parent"] = teams[1]["spec"]["parent"] = "top"
        teams.append(queue("top", draw(st.integers(0, 5)), limit=draw(st.sampled_from([None, 4]))))
    old, new = (
        [
            item
            for at, job in enumerate(draw(st.lists(_jobs, min_size=least, max_size=most)))
            for item in _job(f"{age}{at}", job)
        ]
        for age, least, most in (("old", 3, 10), ("new", 1, 4))
    )
    settled = carried_out([*nodes, *teams, *old], plan(*nodes, *teams, *old))
    return [item for item in settled if item["kind"] != "Pod" or item["spec"].get("nodeName")] + new


def _job(name, job):
    minimum, count = job["size"]
    if count > 1:
        yield pod_group(name, minimum)
    for at in range(count):
        built = asking(
            f"{name}-{at}", job["queue"], priority=job["priority"], group=name * (count > 1), **job["request"]
        )
        yield owned_by(built, "ReplicaSet", name, "apps/v1") if job["owned"] else built


def name_of(item):
    return item["metadata"]["name"]


def carried_out(items, result):
    after = []
    for item in items:
        if item["kind"] == "Pod" and (placed := result.placed.get(name_of(item))):
            item = with_meta(item, annotations=item["metadata"]["annotations"] | placed["annotations"])
            item |= {"spec": item["spec"] | {"nodeName": placed["node"]}, "status": {"startTime": STARTED}}
        if item["kind"] != "Pod" or name_of(item) not in result.evicted:
            after.append(item)
    return after


def bound_pods(items):
    return [item for item in items if item["kind"] == "Pod" and item["spec"].get("nodeName")]


def grants_of(pod):
    return json.loads(pod["metadata"]["annotations"][GRANTS])["containers"]["main"]


def faults(items):
    """Every card that is overfilled, and every limit, or quota for non-preemptible work, that is exceeded."""
    specs = {name_of(item): item["spec"] for item in items if item["kind"] == "Queue"}
    cards, allocated, non_preemptible = Counter(), Counter(), Counter()
    for pod in bound_pods(items):
        for grant in grants_of(pod):
            cards[grant["uuid"]] += grant["memory_mib"]
            team = pod["metadata"]["labels"].get("aliquot.io/queue")
            while team:
                allocated[team] += Fraction(grant["memory_mib"], SIZE)
                non_preemptible[team] += Fraction(grant["memory_mib"], SIZE) * (pod["spec"]["priority"] >= 100)
                team = specs[team].get("parent")
    return (
        [uuid for uuid, mib in cards.items() if mib > SIZE]
        + [team for team, spec in specs.items() if allocated[team] > spec["gpu"].get("limit", 99)]
        + [team for team, spec in specs.items() if non_preemptible[team] > spec["gpu"]["quota"]]
    )


def stale_gangs(items):
    sizes = Counter(pod["metadata"]["annotations"].get("pod-group-name") for pod in bound_pods(items))
    return [name_of(g) for g in items if g["kind"] == "PodGroup" and 0 < sizes[name_of(g)] < g["spec"]["minMember"]]


@quick
@given(clusters())
def test_no_limit_is_exceeded_and_a_gang_runs_whole_or_not_at_all(items):
    result = plan(*items)
    after = carried_out(items, result)
    assert (faults(after), stale_gangs(after)) == ([], [])
    assert not result.placed.keys() & (result.evicted.keys() | result.pending.keys())
    # Those that need wait for nobody can start before any victim has gone.
    at_once = {name: entry for name, entry in result.placed.items() if not entry["after"]}
    result.placed, result.evicted = at_once, {}
    assert faults(carried_out(items, result)) == []


@quick
@given(clusters())
def test_every_eviction_is_needed_and_allowed(items):
    result = plan(*items)
    pods = {name_of(item): item for item in items if item["kind"] == "Pod"}
    after = carried_out(items, result)
    successors = "consolidate" in result.evicted.values()
    for eviction in result.json["evictions"]:
        victim, winner = (pods[eviction[key].removeprefix("default/")] for key in ("pod", "for"))
        teams = [pod["metadata"]["labels"].get("aliquot.io/queue") for pod in (victim, winner)]
        assert name_of(winner) in result.placed
        assert teams[0] is None or victim["spec"]["priority"] < 100
        if eviction["reason"] == "preempt":
            assert teams[0] == teams[1]
            assert victim["spec"]["priority"] < winner["spec"]["priority"]
        else:
            assert None not in teams
            assert teams[0] != teams[1] if eviction["reason"] == "reclaim" else victim["metadata"]["ownerReferences"]
        # Put it back, with its gang if it cannot run alone: something must break.
        group = victim["metadata"]["annotations"].get("pod-group-name")
        back = [victim]
        if stale_gangs([*after, victim]):
            back = [
                pods[name]
                for name in result.evicted
                if pods[name]["metadata"]["annotations"].get("pod-group-name") == group
            ]
        assert faults(after + back) or successors


@quick
@given(clusters())
def test_carrying_a_plan_out_and_planning_again_evicts_nothing_more(items):
    result = plan(*items)
    # A moved pod's successor takes the place that is kept for it, which this does not model.
    if "consolidate" not in result.evicted.values():
        assert plan(*carried_out(items, result)).evicted == {}


@quick
@given(clusters(), st.randoms())
def test_the_order_of_objects_changes_nothing(items, chance):
    assert plan(*items).json == plan(*chance.sample(items, len(items))).json


@quick
@given(clusters())
def test_a_moved_pod_has_somewhere_to_go(items):
    result = plan(*items)
    used = Counter()
    for pod in bound_pods(carried_out(items, result)):
        used.update({grant["uuid"]: grant["memory_mib"] for grant in grants_of(pod)})
    for name in (name for name, reason in result.evicted.items() if reason == "consolidate"):
        moved = next(item for item in items if item["kind"] == "Pod" and name_of(item) == name)
        wanted = grants_of(moved)
        assert any(
            sum(SIZE - used[card["uuid"]] >= wanted[0]["memory_mib"] for card in naive.cards_of(host)) >= len(wanted)
            for host in items
            if host["kind"] == "Node"
        )

"""The fields that DRA has gained since Kubernetes 1.34, and those that it has yet to gain."""

import json
import random
from itertools import combinations, permutations

import pytest

from aliquot.manifests.files.documents import Document
from aliquot.manifests.offline.snapshot import write_snapshot
from tests.support.builders.claims import (
    GPU,
    allocated,
    claim,
    claiming,
    consuming,
    counter_set,
    device,
    device_class,
    either,
    exactly,
    resource_slice,
    started,
    wanting,
)
from tests.support.builders.objects import bare_node
from tests.support.builders.teams import queue
from tests.support.planning import NOW, plan

MINE = f"device.attributes['{GPU}']"
SAME = [{"matchAttribute": f"{GPU}/numa"}]
APART = [{"distinctAttribute": f"{GPU}/numa"}]


def cluster(*devices, node=None, **spec):
    return [device_class(GPU), node or bare_node("d"), resource_slice("d", *devices, **spec)]


def numas(*values):
    return cluster(*(device(f"d{at}", numa={"ints": v} if isinstance(v, list) else v) for at, v in enumerate(values)))


def chosen(result, name="p"):
    return [each.partition(":")[2] for each in result.devices(name)] if name in result.placed else None


@pytest.mark.parametrize(
    ("values", "constraints", "count", "expected"),
    [
        ([[0]], (), 1, ["d0"]),
        ([[0, 1], [2], 1], SAME, 2, ["d0", "d2"]),
        ([[0, 1], [1, 2], [0, 2]], SAME, 3, None),  # each pair has a value in common, but not all three
        ([[0, 1], [1, 2], [0, 2], [2]], SAME, 3, ["d1", "d2", "d3"]),
        ([[1], "1", True], SAME, 2, None),
        ([[0, 1], [1, 2], 2], APART, 2, ["d0", "d2"]),
        ([[0, 1], [1, 2]], APART, 2, None),
    ],
)
def test_constraints_take_an_attribute_as_a_set(values, constraints, count, expected):
    result = plan(numas(*values), wanting("p", constraints=constraints, card=exactly(count=count)))
    assert (chosen(result), result.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("value", "test", "matches"),
    [
        ("Hopper", "includes('Hopper')", True),
        ("Hopper", "includes('Hop')", False),
        ({"strings": ["a", "b"]}, "includes('b')", True),
        ({"ints": [1, 2]}, "includes(3)", False),
        ({"ints": [1, 2]}, "includes(true)", False),
        ({"bools": [False]}, "includes(false)", True),
        ({"versions": ["1.2.3", "2.0.0"]}, "includes(semver('2.0.0'))", True),
        ({"version": "1.2.3"}, "includes(semver('1.2.3'))", True),
        ({"versions": ["1.2.3", "2.0.0"]}, "exists(v, v.major() == 2)", True),
        ({"ints": [4, 5]}, "size() == 2", True),
    ],
)
def test_selectors_read_lists(value, test, matches):
    result = plan(cluster(device("d0", x=value)), wanting("p", card=exactly(f"{MINE}.x.{test}")))
    assert chosen(result) == ["d0"] if matches else result.why("p").startswith("DeviceCount")


def test_the_cost_of_a_selector_counts_the_items_of_a_list():
    doubled = f"cel.bind(v0, {MINE}.x[0], "
    doubled += "".join(f"cel.bind(v{n + 1}, v{n} + v{n}, " for n in range(24)) + "v24 != ''" + ")" * 25
    result = plan(cluster(device("d0", x={"strings": ["a" * 64]})), wanting("p", card=exactly(doubled)))
    assert "costs too much" in result.why("p")


def deriving(expression, name="derived/zone", **fields):
    return exactly(derivedAttributes=[{"name": name, "expression": expression}], **fields)


@pytest.mark.parametrize(
    ("name", "expression", "expected"),
    [
        ("derived/zone", f"{MINE}.numa / 2", ["d1", "d2"]),
        ("derived/zone", f"[{MINE}.numa, {MINE}.numa + 1]", ["d1", "d2"]),
        ("derived/zone", f"semver(string({MINE}.numa / 2) + '.0.0')", ["d1", "d2"]),
        (f"{GPU}/numa", f"{MINE}.numa % 2 == 1", ["d0", "d1"]),  # it hides the device's own
    ],
)
def test_a_constraint_sees_a_derived_attribute(name, expression, expected):
    asked = wanting("p", constraints=[{"matchAttribute": name}], card=deriving(expression, name, count=2))
    assert chosen(plan(numas(0, 2, 3), asked)) == expected


def test_each_request_derives_an_attribute_in_its_own_way():
    first, second = deriving(f"{MINE}.numa"), deriving(f"{MINE}.numa == 9 ? 3 : -1")
    asked = wanting("p", constraints=[{"matchAttribute": "derived/zone"}], a=first, b=second)
    assert plan(numas(1, 2, 3, 9), asked).devices("p") == ["a:d2", "b:d3"]


@pytest.mark.parametrize(
    ("expression", "reason", "text"),
    [
        (f"{MINE}.absent", "DeviceSelector", "the derived attribute"),
        ("1.5", "DeviceSelector", "gives no string, int, bool or version"),
        ("[dyn(1), dyn('a')]", "DeviceSelector", "gives no string, int, bool or version"),
        ("1 +", "InvalidRequest", "does not compile"),
    ],
)
def test_a_derived_attribute_that_fails_holds_its_pod(expression, reason, text):
    asked = wanting("p", constraints=[{"matchAttribute": "derived/zone"}], card=deriving(expression))
    why = plan(numas(0), asked).why("p")
    assert why.startswith(reason)
    assert text in why


FROM_REQUEST = consuming("card", memory={"valueFrom": {"capacityName": "memory"}})


def shared_counter(fields=FROM_REQUEST, capacity=None, **policy):
    total = {"value": "40Gi"} | ({"consumptionPolicy": policy} if policy else {})
    parts = [device(f"d{at}", capacity, fields) for at in range(3)]
    return [*cluster(*parts, sharedCounters=[counter_set("card", memory=total)]), queue("q")]


def sized(name, memory):
    return wanting(name, "q", card=exactly(capacity={"requests": {"memory": memory}}))


@pytest.mark.parametrize("capacity", [None, {"memory": "40Gi"}])
def test_a_counter_takes_its_amount_from_the_request(capacity):
    result = plan(shared_counter(capacity=capacity), sized("a", "30Gi"), sized("b", "30Gi"), sized("c", "10Gi"))
    assert (list(result.placed), result.pending["b"]["reason"]) == (["a", "c"], "DeviceBusy")
    assert result.placed["a"]["claims"]["default/a"][0]["consumed_counters"] == {"card": {"memory": "30Gi"}}
    assert plan(shared_counter(capacity=capacity), sized("a", "30Gi")).queues["q"]["allocated"] == 0.75


def test_each_share_of_one_device_takes_from_the_counter():
    part = device("d0", None, FROM_REQUEST | {"allowMultipleAllocations": True})
    objects = cluster(part, sharedCounters=[counter_set("card", memory="40Gi")])
    assert list(plan(objects, queue("q"), *(sized(name, "15Gi") for name in "abc")).placed) == ["a", "b"]


def test_a_recorded_amount_stays_taken():
    recorded = [{"counterSet": "card", "counters": {"memory": "30Gi"}}]
    old = [allocated(claim("old"), "d", "d0", to=["old"], consumedCounters=recorded), started(claiming("old", on="d"))]
    assert list(plan(shared_counter(), old, sized("a", "11Gi"), sized("b", "10Gi")).placed) == ["b"]


def test_a_counters_policy_rounds_and_refuses():
    policy = {"default": "10Gi", "validRange": {"min": "10Gi", "step": "10Gi", "max": "20Gi"}}
    result = plan(shared_counter(**policy), sized("a", "11Gi"), sized("b", "21Gi"), wanting("c"))
    taken = {name: next(iter(each["claims"].values()))[0]["consumed_counters"] for name, each in result.placed.items()}
    assert taken == {"a": {"card": {"memory": "20Gi"}}, "c": {"card": {"memory": "10Gi"}}}
    assert list(plan(shared_counter(), wanting("all", "q"), sized("b", "1Gi")).placed) == ["all"]
    fixed = consuming("card", memory="11Gi")
    assert len(plan(shared_counter(fixed, **policy), *map(wanting, "abc")).placed) == 2


def in_groups(*groups):
    uses = [consuming("card", memory="1Gi")["consumesCounters"][0] | {"compatibilityGroups": each} for each in groups]
    parts = [device(f"d{at}", None, {"consumesCounters": [use]}) for at, use in enumerate(uses)]
    return cluster(*parts, sharedCounters=[counter_set("card", memory="40Gi")])


@pytest.mark.parametrize(
    ("groups", "most"),
    [
        ([["mig"], ["vgpu"]], 1),
        ([["mig"], []], 1),
        ([[], [], ["mig"]], 2),
        ([["a", "b"], ["b", "c"], ["a", "c"]], 2),
        ([["a", "b"], ["b", "c"], ["b"]], 3),
    ],
)
def test_the_devices_on_a_counter_set_share_a_compatibility_group(groups, most):
    assert len(plan(in_groups(*groups), *map(wanting, "abc")).placed) == most
    assert len(chosen(plan(in_groups(*groups), wanting("p", card=exactly(count=most))))) == most
    assert chosen(plan(in_groups(*groups), wanting("p", card=exactly(count=most + 1)))) is None


def test_a_pod_is_preempted_for_a_device_of_another_group():
    objects = in_groups(["mig"], ["vgpu"])
    objects[2]["spec"]["devices"][1]["attributes"] = {"wanted": {"bool": True}}
    old = [allocated(claim("old"), "d", "d0", to=["old"]), started(claiming("old", on="d", queue="q", priority=1))]
    new = wanting("p", "q", terms={"priority": 50}, card=exactly(f"has({MINE}.wanted)"))
    result = plan(objects, queue("q"), old, new)
    assert (chosen(result), result.placed["p"]["after"]) == (["d1"], ["default/old"])


def test_the_search_agrees_with_trying_every_choice():
    outcomes = set()
    for seed in range(120):
        rng = random.Random(seed)
        zones = [set(rng.sample(range(4), rng.randint(1, 2))) for _ in range(5)]
        groups = [set(rng.sample("abc", rng.randint(1, 2))) if seed % 2 else set() for _ in zones]
        gib = [rng.choice([0, 20, 30]) for _ in zones]
        devices = []
        for at, zone in enumerate(zones):
            fields = {"nodeAllocatableResources": {"memory": {"overhead": {"perPod": f"{gib[at]}Gi"}}}}
            uses = [{"counterSet": "card", "compatibilityGroups": sorted(groups[at])}] if groups[at] else []
            devices.append(device(f"d{at}", None, fields | {"consumesCounters": uses}, numa={"ints": sorted(zone)}))
        is_distinct = rng.random() < 0.3
        shifted = deriving(f"{MINE}.numa.map(n, n + 1)", f"{GPU}/numa")
        valid = set()
        for picks in permutations(range(5), 3):
            sets = [zones[picks[0]], zones[picks[1]], {n + 1 for n in zones[picks[2]]}]
            holds = not any(a & b for a, b in combinations(sets, 2)) if is_distinct else set.intersection(*sets)
            are_compatible = not groups[0] or set.intersection(*(groups[at] for at in picks))
            if holds and are_compatible and sum(gib[at] for at in picks) <= 64:
                valid.add(tuple(f"d{at}" for at in picks))
        objects = cluster(*devices, node=bare_node("d", room={"memory": "64Gi"}), sharedCounters=[counter_set("card")])
        found = chosen(
            plan(objects, wanting("p", constraints=APART if is_distinct else SAME, a=exactly(count=2), b=shifted))
        )
        assert tuple(found) in valid if found else not valid, seed
        outcomes.add(bool(found))
    assert outcomes == {True, False}


@pytest.mark.parametrize("features", [[], ["Other"], ["DRAOptionalNodeOperations"]])
def test_skipped_operations_need_a_node_that_declares_them(features):
    node = bare_node("d")
    node["status"]["declaredFeatures"] = features
    result = plan(cluster(device("d0"), node=node, skipNodeOperations=["*"]), wanting("p"))
    if "DRAOptionalNodeOperations" in features:
        assert chosen(result) == ["d0"]
    else:
        assert "needs the feature DRAOptionalNodeOperations, which d does not declare" in result.why("p")


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (device("odd", None, {"powerBudget": {"watts": 3}}), "powerBudget"),
        (device("odd", numa={"floats": [0.5]}), "attributes.numa.floats"),
        (device("odd", None, consuming("card", memory={"share": 5})), "consumesCounters[0].counters.memory.share"),
        (device("odd", None, consuming("newer", memory="1")), "counter set newer has the field burst"),
    ],
)
def test_a_device_with_an_unknown_field_is_left_out_alone(odd, named):
    sets = [counter_set("card", memory="40Gi"), counter_set("newer", memory="40Gi") | {"burst": True}]
    objects = cluster(odd, device("plain", numa=0), sharedCounters=sets)
    result = plan(objects, wanting("a", card=exactly(f"{MINE}.numa == 0")), wanting("b", card=exactly(count=2)))
    assert (chosen(result, "a"), result.pending["b"]["reason"]) == (["plain"], "DevicePool")
    (warning,) = result.warnings
    assert all(named in text and f"{GPU}/d/odd is left out" in text for text in (warning, result.why("b")))
    assert chosen(plan(objects, wanting("p", card=exactly(allocationMode="All")))) is None


def test_an_unknown_field_of_a_slice_leaves_out_only_its_devices():
    objects = [*cluster(device("odd"), count=2, lease="1h"), resource_slice("d", device("plain"), name="two", count=2)]
    result = plan(objects, wanting("a"), wanting("b"))
    assert (chosen(result, "a"), list(result.pending)) == (["plain"], ["b"])
    assert "has the field lease, which Aliquot does not know" in result.warnings[0]


def test_fields_that_need_no_reading_leave_nothing_out():
    taint = {"key": "k", "effect": "None", "timeAdded": "2026-01-01T00:00:00Z"}
    objects = cluster(device("d0", None, {"taints": [taint]}), partitionTypeAttribute=f"{GPU}/profile")
    result = plan(objects, wanting("p", card=exactly(allocationMode="ExactCount")))
    assert (chosen(result), result.warnings) == (["d0"], [])


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        (wanting("p", card=exactly(maxLatency="1ms")), "devices.requests[0].exactly.maxLatency"),
        (wanting("p", card=either(a=exactly(), b=exactly(cuont=2))), "devices.requests[0].firstAvailable[1].cuont"),
        (wanting("p", constraints=[{"cel": {"expression": "true"}}]), "devices.constraints[0].cel"),
        ([device_class("newer", "true", quota=1), *wanting("p", card=exactly(of="newer"))], "quota"),
    ],
)
def test_an_unknown_field_of_a_claim_or_its_class_holds_the_pod_also_in_a_snapshot(asked, named):
    objects = [*numas(0, 0), *asked, *wanting("other")]
    documents = [Document("test", each["apiVersion"], each["kind"], each) for each in objects]
    snapshot = json.loads(b"".join(write_snapshot(documents, NOW)))["items"]
    for result in (plan(objects), plan(snapshot)):
        assert (list(result.placed), result.pending["p"]["reason"]) == (["other"], "InvalidRequest")
        assert f"has the field {named}, which Aliquot does not know" in result.why("p")

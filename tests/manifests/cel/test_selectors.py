"""CEL, as Kubernetes has it for devices."""

import pytest

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.cel.cost import max_steps
from aliquot.manifests.cel.library import environment
from aliquot.manifests.cel.rewrite import translate
from aliquot.manifests.cel.selectors import MAX_STEPS
from aliquot.model.policy import EngineOptions
from aliquot.model.times import seconds
from tests.support.builders.claims import (
    GPU,
    device,
    device_class,
    dra_node,
    exactly,
    gpu,
    gpu_class,
    resource_slice,
    wanting,
)
from tests.support.builders.objects import bare_node
from tests.support.planning import NOW, inputs_of, plan

MINE = "device.attributes['x.io']"
MEMORY = "device.capacity['x.io'].memory"
CARD = device(
    "one",
    {"memory": "40Gi", "y.io/lanes": "1500m"},
    model="Fast-90",
    cores=108,
    ecc=True,
    firmware={"version": "8.2.0-rc.2+b7"},
    **{"y.io/root": "pci0"},
)


def tried(expression):
    cluster = [bare_node("a"), resource_slice("a", CARD, driver="x.io"), device_class("x.io")]
    return plan(cluster, wanting("p", card=exactly(expression, of="x.io")))


@pytest.mark.parametrize(
    "expression",
    [
        "device.driver == 'x.io' && !device.allowMultipleAllocations",
        f"{MINE}.model.startsWith('Fast') && {MINE}.cores >= 100 && {MINE}.ecc",
        f"{MINE}['model'].lowerAscii().matches('^fast-[0-9]+$')",
        "device.attributes['y.io'].root == 'pci0' && device.attributes[device.driver].cores == 108",
        "device.attributes['unknown.io'].size() == 0 && !has(device.capacity['unknown.io'].memory)",
        "!('unknown.io' in device.attributes) || device.attributes['unknown.io'].flag",
        f"has({MINE}.ecc) && !has({MINE}.absent) && 'cores' in {MINE} && {MINE}.?absent.orValue(7) == 7",
        f"cel.bind(a, {MINE}, a.cores > 8 && a.model != 'device.attributes[')",
        f"{MINE}.exists(name, name == 'ecc') && {MINE}.all(name, value, name != 'cores' || value == 108)",
        "[5, 6].existsOne(at, value, at == 1 && value == 6) // a comment with ( and '",
        f"{MEMORY}.compareTo(quantity('40Gi')) == 0 && {MEMORY} == quantity('40960Mi')",
        f"{MEMORY}.isGreaterThan(quantity('40G')) && {MEMORY}.isLessThan(quantity('0.5Ti'))",
        f"{MEMORY}.sub(quantity('39Gi')).add(1).asInteger() == 1073741825 && sign({MEMORY}.sub(quantity('1Ti'))) < 0",
        "cel.bind(q, device.capacity['y.io'].lanes, !q.isInteger() && q.asApproximateFloat() == 1.5)",
        "isQuantity('-1e3') && !isQuantity('1GB')",
        f"{MINE}.firmware.major() == 8 && {MINE}.firmware.minor() == 2 && {MINE}.firmware.patch() == 0",
        f"{MINE}.firmware.isLessThan(semver('8.2.0')) && {MINE}.firmware.isLessThan(semver('8.2.0-rc.10'))",
        f"{MINE}.firmware == semver('8.2.0-rc.2') && semver('10.0.0').compareTo(semver('9.9.9')) == 1",
        "!isSemver('v1.2') && isSemver('v1.2', true) && semver('v01.2', true) == semver('1.2.0')",
        f"{MINE}.model.find('[0-9]+') == '90' && 'a1b22'.findAll('[0-9]+') == ['1', '22']",
        f"{MINE}.model.split('-')[1] == '90' && {MINE}.model.indexOf('-') == 4 && 'aXaX'.lastIndexOf('X', 2) == 1",
        "[1, 2, 2].isSorted() && [1, 2].sum() == 3 && [3, 1].min() == 1 && ['a', 'b', 'a'].lastIndexOf('a') == 2",
        "sets.contains([1, 2], [2]) && sets.intersects([1], [1, 3]) && !sets.equivalent([1], [1, 2])",
        " || ".join(f"{MINE}.model == 'Fast-{number}'" for number in range(100)),
    ],
    ids=lambda expression: expression[:70],
)
def test_a_true_selector_matches_and_its_negation_does_not(expression):
    assert tried(expression).devices("p") == ["card:one"]
    assert tried(f"!({expression}\n)").why("p").startswith("DeviceCount: ")


DOUBLINGS = "".join(f"cel.bind(s{n + 1}, s{n} + s{n} + s{n} + s{n} + s{n} + s{n}, " for n in range(13))


@pytest.mark.parametrize(
    ("expression", "reason", "words"),
    [
        ("device.driver ==", "InvalidRequest", "does not compile: Syntax error"),
        ("gpu.memory > 5", "InvalidRequest", "does not compile: undeclared reference to 'gpu"),
        ("1 + 1", "InvalidRequest", "must give true or false, not int"),
        ("(" * 4000 + "true" + ")" * 4000, "InvalidRequest", "does not compile"),
        ("true" + " " * 11_000, "InvalidRequest", "longer than the limit of 10240"),
        (f"cel.bind(s0, 'abcd', {DOUBLINGS}s13 == ''{')' * 14}", "InvalidRequest", "costs too much"),
        ("lists.range(2000000000).size() > 0", "InvalidRequest", "costs too much"),
        ("'aaaaaaaa'" + ".replace('a', 'aaaaaaaa')" * 10 + " == ''", "InvalidRequest", "costs too much"),
        ("lists.range(200).all(a, lists.range(200).all(b, a + b >= 0))", "DeviceSelector", "fails: "),
        (f"{MINE}.absent == 1", "DeviceSelector", 'fails: Key not found in map : "absent"'),
        (f"{MEMORY} > quantity('1Gi')", "DeviceSelector", "fails: No matching overloads"),
        (f"{MEMORY}.compareTo(semver('1.0.0')) > 0", "DeviceSelector", "not a quantity"),
        (f"quantity({MINE}.model).isInteger()", "DeviceSelector", "must be a quantity"),
        (f"{MINE}.model.find('(') == ''", "DeviceSelector", "fails: "),
        (f"{MINE}.cores", "DeviceSelector", "gives neither true nor false"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_selector_stops_only_its_own_pod(expression, reason, words):
    cluster = [bare_node("a"), resource_slice("a", CARD, driver="x.io"), device_class("x.io")]
    result = plan(
        cluster, wanting("bad", card=exactly(expression, of="x.io")), wanting("good", card=exactly(of="x.io"))
    )
    assert list(result.placed) == ["good"]
    assert result.why("bad").startswith(f"{reason}: its claim bad")
    assert words in result.why("bad")


@pytest.mark.parametrize(
    "text",
    [
        "quantity('1').quantity",
        "quantity('1').add(1)['quantity']",
        "semver('1.0.0').?semver.value()",
        "quantity('1').map(key, key)[0]",
        f"{MEMORY}.quantity",
        f"{MINE}.version.semver",
        f"dyn([{MEMORY}, [[['a']]]])[0].quantity",
        f"[[{MEMORY}]].flatten()[0].quantity",
        f"[dyn([['a']]), dyn('{'a' * 40}')].flatten()[1]",
    ],
)
def test_a_text_has_its_length_in_the_bound_wherever_it_is_taken_from(text):
    doublings = "".join(f"cel.bind(s{n + 1}, s{n} + s{n}, " for n in range(24))
    program = environment().compile(translate(f"cel.bind(s0, {text}, {doublings}s24 == ''{')' * 25}"))
    assert max_steps(program.serialize()) > MAX_STEPS


def test_a_failing_selector_is_not_a_no_even_where_another_node_would_do():
    lacking = resource_slice("a", device("plain"), driver="x.io")
    cluster = [bare_node("a"), bare_node("b"), lacking, resource_slice("b", CARD, driver="x.io"), device_class("x.io")]
    card = exactly(f"{MINE}.ecc", of="x.io")
    pinned = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "b"}}}
    result = plan(cluster, wanting("anywhere", card=card), wanting("pinned", card=card, terms=pinned))
    assert "on the device x.io/a/plain" in result.why("anywhere")
    assert result.node("pinned") == "b"


def test_a_class_shields_a_selector_from_the_devices_of_other_drivers():
    other = resource_slice("a", CARD, driver="x.io")
    result = plan(
        dra_node("a", 1), other, gpu_class(), wanting("p", card=exactly(f"device.attributes['{GPU}'].uuid != ''"))
    )
    assert result.devices("p") == ["card:gpu-0"]


def test_a_bad_class_is_named():
    result = plan(dra_node("a", 1), device_class(GPU, "device."), wanting("p"))
    assert result.why("p").startswith(f"InvalidRequest: its claim p names the DeviceClass {GPU}, where the selector")


def test_a_costly_selector_has_a_step_limit_over_all_its_devices():
    dear = f"lists.range(90).all(a, lists.range(90).all(b, device.attributes['{GPU}'].uuid != string(a + b)))"
    result = plan(dra_node("a", 128), dra_node("b", 128), gpu_class(), wanting("p", card=exactly(dear)), wanting("q"))
    assert "costs too much" in result.why("p")
    assert list(result.placed) == ["q"]


@pytest.mark.parametrize(
    "expression",
    [
        f"lists.range(2500).all(n, device.attributes['{GPU}'].uuid != string(n))",
        # This would be costly on a device with as many attributes as the API allows.
        "device.attributes.exists(d, device.attributes[d].exists(k, k.lowerAscii().split('.').exists(p, p == 'uuid')))",
    ],
)
def test_a_selector_works_on_any_number_of_devices(expression):
    nodes = [each for at in range(5) for each in dra_node(f"n{at}", 128)]
    assert list(plan(nodes, gpu_class(), wanting("p", card=exactly(expression))).placed) == ["p"]


def test_devices_that_are_gone_do_not_count_against_a_costly_selector():
    dear = f"lists.range(99).all(a, lists.range(99).all(b, device.attributes['{GPU}'].uuid != string(a + b)) || true)"
    objects = inputs_of([gpu_class(), bare_node("a"), wanting("p", card=exactly(dear, count=2))])
    state = load(Engine(EngineOptions()), objects, NOW, fair_over_time=False)
    for generation in range(4):  # each costs about half the limit
        cards = [gpu("a", at, uuid=f"GPU-{generation}-{at}") for at in range(50)]
        state.set_object(kinds.SLICE, convert(resource_slice("a", *cards), kinds.SLICE.api_type)[0])
        list(state.flush())
        as_read = state.engine.view.pods["default/p"].unplaced()
        state.engine.set_pod(as_read)
        assert len(state.engine.decide(seconds(NOW)).placements) == 1

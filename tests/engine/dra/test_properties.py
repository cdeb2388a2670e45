"""Random devices and claims, checked by brute force and by plain arithmetic on the objects."""

import json
from collections import Counter
from itertools import chain, combinations_with_replacement, product

from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.cluster.sync.state import ClusterState
from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.api.kinds import Ref
from aliquot.manifests.jobs.pod_refs import PodRefs
from aliquot.manifests.readers import known_kinds
from aliquot.manifests.readers.nodes import read_node
from aliquot.manifests.readers.pods import read_pod
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import (
    NIC,
    allocated,
    claim,
    claiming,
    consuming,
    counter_set,
    device,
    device_class,
    dra_node,
    either,
    exactly,
    gpu_class,
    resource_slice,
    started,
    wanting,
)
from tests.support.builders.objects import GRANTS, bare_node, node, owned_by, with_meta
from tests.support.builders.teams import asking, pod_group, queue
from tests.support.planning import plan

quick = settings(max_examples=settings().max_examples // 2)
UNITS, RATE = 5, 4

_devices = st.fixed_dictionaries(
    {
        "kind": st.integers(0, 1),
        "numa": st.integers(0, 2),
        "units": st.integers(0, 3),
        "shareable": st.sampled_from([False, False, True]),
        "tainted": st.sampled_from([False] * 5 + [True]),
    }
)
_wishes = st.fixed_dictionaries(
    {"kind": st.sampled_from([None, 0, 1]), "count": st.integers(1, 2), "rate": st.integers(1, RATE)}
)


def _is_a_solution(devices, picks, rule):
    """`picks` pairs a request with the position of a device."""
    used = {at for _, at in picks}
    rates = Counter()
    for wanted, at in picks:
        rates[at] += wanted["rate"] if devices[at]["shareable"] else RATE
    numas = [devices[at]["numa"] for _, at in picks]
    return (
        all(wanted["kind"] in (None, devices[at]["kind"]) and not devices[at]["tainted"] for wanted, at in picks)
        and max(rates.values()) <= RATE
        and sum(devices[at]["units"] for at in used) <= UNITS
        and len(set(numas)) == {None: len(set(numas)), "matchAttribute": 1, "distinctAttribute": len(numas)}[rule]
    )


@given(
    st.lists(_devices, min_size=2, max_size=5),
    st.lists(st.lists(_wishes, min_size=1, max_size=2), min_size=1, max_size=3),
    st.sampled_from([None, None, "matchAttribute", "distinctAttribute"]),
)
def test_a_claim_fits_exactly_when_some_choice_of_devices_does(devices, requests, rule):
    def published(at, each):
        fields = consuming("c", units=each["units"]) | {"allowMultipleAllocations": each["shareable"]}
        fields["taints"] = [{"key": "t", "effect": "NoSchedule"}] * each["tainted"]
        return device(str(at), {"rate": RATE}, fields, kind=each["kind"], numa=each["numa"])

    def written(each):
        terms = [f"device.attributes['{NIC}'].kind == {each['kind']}"] * (each["kind"] is not None)
        return exactly(*terms, of=NIC, count=each["count"], capacity={"requests": {"rate": each["rate"]}})

    def choices(request):
        for each in request:
            for some in combinations_with_replacement(range(len(devices)), each["count"]):
                yield [(each, at) for at in some]

    ports = map(published, range(len(devices)), devices)
    ports = resource_slice("a", *ports, driver=NIC, sharedCounters=[counter_set("c", units=UNITS)])
    asked = {f"r{at}": either(**{str(n): written(w) for n, w in enumerate(each)}) for at, each in enumerate(requests)}
    constraints = [{rule: f"{NIC}/numa"}] if rule else []
    result = plan(bare_node("a"), ports, device_class(NIC), wanting("p", constraints=constraints, **asked))
    solutions = (list(chain(*picks)) for picks in product(*map(choices, requests)))
    assert bool(result.placed) == any(_is_a_solution(devices, picks, rule) for picks in solutions)
    if result.placed:
        numbers = [[int(digit) for digit in entry if digit.isdigit()] for entry in result.devices("p")]
        assert _is_a_solution(devices, [(requests[r][rank], at) for r, rank, at in numbers], rule)


_jobs = st.fixed_dictionaries(
    {
        "queue": st.sampled_from(["a", "a", "b", "b", None]),
        "priority": st.sampled_from([0, 0, 10, 50, 100]),
        "how": st.sampled_from(["own", "own", "own", "shared", "whole", "slice"]),
        "cards": st.sampled_from([1, 1, 2]),
        "pods": st.sampled_from([1, 1, 2]),
        "gang": st.booleans(),
        "owned": st.booleans(),
    }
)


def name_of(item):
    return item["metadata"]["name"]


def _job(name, job):
    group = name * (job["gang"] and job["pods"] > 1)
    terms = {"priority": job["priority"], "group": group}
    yield from [pod_group(name, job["pods"])] * bool(group)
    for own in (f"{name}-{at}" for at in range(job["pods"])):
        if job["how"] in ("own", "shared"):
            used = own if job["how"] == "own" else f"{name}-0"
            yield from [claim(own, card=exactly(count=job["cards"]))] * (used == own)
            built = claiming(own, used, queue=job["queue"], **terms)
        else:
            built = asking(
                own, job["queue"], **terms, **({"gpu": job["cards"]} if job["how"] == "whole" else {"mem": 8192})
            )
        yield owned_by(built, "ReplicaSet", name) if job["owned"] else built


@st.composite
def clusters(draw):
    """A cluster that an earlier plan filled, and new jobs. Each node has a DRA driver, the agent, or both."""
    items = [
        gpu_class(),
        *(queue(name, draw(st.integers(0, 3)), limit=draw(st.sampled_from([None, 2, 3.5]))) for name in "ab"),
    ]
    for name in "xyz"[: draw(st.integers(1, 3))]:
        count, served = draw(st.integers(1, 4)), draw(st.sampled_from(["dra", "dra", "agent", "both", "both"]))
        bare, published = dra_node(name, count)
        items += [bare if served == "dra" else node(name, *[16384] * count), *[published] * (served != "agent")]
    old, new = (
        [
            item
            for at, job in enumerate(draw(st.lists(_jobs, min_size=least, max_size=most)))
            for item in _job(f"{age}{at}", job)
        ]
        for age, least, most in (("old", 2, 8), ("new", 1, 3))
    )
    settled = carried_out(items + old, plan(items, old))
    return [item for item in settled if item["kind"] != "Pod" or item["spec"].get("nodeName")] + new


def claims_of(pod):
    return [entry["resourceClaimName"] for entry in pod["spec"].get("resourceClaims", [])]


def bound_pods(items):
    return [item for item in items if item["kind"] == "Pod" and item["spec"].get("nodeName")]


def carried_out(items, result):
    pods = []
    for item in (item for item in items if item["kind"] == "Pod" and name_of(item) not in result.evicted):
        if placed := result.placed.get(name_of(item)):
            item = with_meta(item, annotations=item["metadata"]["annotations"] | placed["annotations"])
            item = started(item | {"spec": item["spec"] | {"nodeName": placed["node"]}})
        pods.append(item)
    given = {key: results for placed in result.placed.values() for key, results in placed["claims"].items()}
    claims = []
    for item in (item for item in items if item["kind"] == "ResourceClaim"):
        users = [name_of(pod) for pod in bound_pods(pods) if name_of(item) in claims_of(pod)]
        results = users and (
            given.get(f"default/{name_of(item)}") or item["status"]["allocation"]["devices"]["results"]
        )
        held = results and allocated(item, results[0]["pool"], *(each["device"] for each in results), to=users)
        claims.append(held or item | {"status": {}})
    return [item for item in items if item["kind"] not in ("Pod", "ResourceClaim")] + claims + pods


def allocations_of(items):
    """MiB by card, and cards by queue. A claim counts once."""
    claims = {name_of(item): item for item in items if item["kind"] == "ResourceClaim"}
    cards, held = Counter(), Counter()
    for pod in bound_pods(items):
        grants = json.loads(pod["metadata"]["annotations"].get(GRANTS, '{"containers": {"main": []}}'))
        taken = [(grant["uuid"], grant["memory_mib"]) for grant in grants["containers"]["main"]]
        for each in filter(None, (claims.pop(name, None) for name in claims_of(pod))):
            results = each["status"]["allocation"]["devices"]["results"]
            assert {result["pool"] for result in results} == {pod["spec"]["nodeName"]}
            taken += [(f"GPU-{result['pool']}-{result['device'][-1]}", 16384) for result in results]
        for card, mib in taken:
            cards[card] += mib
            held[pod["metadata"]["labels"].get("aliquot.io/queue")] += mib / 16384
    return cards, held


def violations(items):
    cards, held = allocations_of(items)
    limits = {name_of(item): item["spec"]["gpu"].get("limit", 99) for item in items if item["kind"] == "Queue"}
    return [card for card, mib in cards.items() if mib > 16384] + [name for name in limits if held[name] > limits[name]]


@quick
@given(clusters())
def test_no_card_or_limit_is_overdrawn_and_queues_are_charged_what_they_hold(items):
    result = plan(items)
    after = carried_out(items, result)
    assert violations(after) == []
    assert {name: figures["allocated"] for name, figures in result.queues.items()} == {
        name: allocations_of(after)[1][name] for name in "ab"
    }
    sizes = Counter(pod["metadata"]["annotations"].get("pod-group-name") for pod in bound_pods(after))
    assert all(size == 2 for group, size in sizes.items() if group)
    assert all(eviction["for"].removeprefix("default/") in result.placed for eviction in result.json["evictions"])
    # Those that need wait for nobody can start before any victim has gone.
    result.placed, result.evicted = {name: entry for name, entry in result.placed.items() if not entry["after"]}, {}
    assert violations(carried_out(items, result)) == []


@quick
@given(clusters(), st.randoms())
def test_the_order_of_objects_changes_nothing(items, chance):
    assert plan(items).json == plan(chance.sample(items, len(items))).json


def _feed(state, item, *, gone=False):
    kind = known_kinds.find(item["apiVersion"], item["kind"])
    source = convert(item, kind.api_type)[0]
    source.metadata.uid = name_of(item)
    for consumer in source.status.reserved_for if kind is kinds.CLAIM else ():
        consumer.uid = consumer.name
    if kind is kinds.POD and gone:
        state.remove_pod(name_of(item))
    elif kind is kinds.POD:
        state.set_pod(state.resolve(read_pod(source, [], as_if_installed=True), PodRefs.of(source, ours=True))[0])
    elif kind is kinds.NODE:
        state.devices.remove_node(name_of(item)) if gone else state.devices.set_node(read_node(source, []))
    else:
        state.remove_object(Ref(kind, source.metadata.namespace, name_of(item))) if gone else state.set_object(
            kind, source
        )
    for pod, _ in state.flush():
        state.set_pod(pod)


@quick
@given(clusters(), st.randoms())
def test_the_ledger_depends_only_on_what_is_there_now(items, chance):
    def state_after(events):
        state = ClusterState(Engine(EngineOptions()))
        for item, gone in events:
            _feed(state, item, gone=gone)
        engine = state.engine
        figures, loads = engine.view.queues(), [list(info.now()[1]) for info in engine._session.ledger.node_infos()]
        engine.refresh_weights()
        return figures, loads, engine.decide(0.0)

    churn = [(item, gone) for gone in (False, True, False) for item in chance.sample(items, len(items))]
    assert state_after(churn) == state_after((item, False) for item in items)

"""Remote GPUs: which server a pod gets, what that costs, and why it gets none."""

import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders.claims import claim, claiming, device_class, dra_node, exactly, gpu_class, wanting
from tests.support.builders.objects import GRANTS, MARKED, bare_node, container, granted, node, owned_by, pod
from tests.support.builders.remote import ENDPOINT, RECORD, client, remote, server, using
from tests.support.builders.teams import asking, pod_group, queue
from tests.support.planning import plan

CLIENT = bare_node("client")
SMALL, LARGE = server("small", 16000), server("large", 48000, 48000, port="15000", address="192.0.2.2")


def servers(result):
    return {name: entry["remote_server"] for name, entry in result.placed.items()}


@pytest.mark.parametrize(
    "containers", list(permutations([remote("light", 1, 1000), container("proxy"), remote("heavy", 2, 40000)]))
)
def test_the_server_fits_every_container_in_any_order(containers):
    placed = plan(CLIENT, SMALL, LARGE, pod("p", *containers)).placed["p"]
    assert (placed["node"], placed["remote_server"], placed["containers"], placed["claims"]) == (
        "client",
        "large",
        {},
        {},
    )
    cards = "large/GPU-large-0,RemoteGPU,48000,100:large/GPU-large-1,RemoteGPU,48000,100:"
    assert placed["annotations"] == MARKED | {
        ENDPOINT: "192.0.2.2:15000",
        RECORD: "".join(";" if each["name"] == "proxy" else f"{cards};" for each in containers),
        GRANTS: '{"version":1,"containers":{},"remote_server":"large"}',
    }


def test_a_message_names_no_node_selector_but_the_pods_own():
    tainted = bare_node("client") | {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}
    result = plan(tainted, SMALL, client("plain"), pod("choosy", remote(), spec={"nodeSelector": {"zone": "a"}}))
    assert result.why("plain").endswith("(ruled out: 1 node serving remote GPUs)")
    assert "no Lupine server and that matches its node selector, zone=a; that" in result.why("choosy")


def test_count_and_memory_belong_together():
    asking_twice = pod("p", remote("main", 2, 10000), init=[remote("load", 1, 70000)])
    assert servers(plan(CLIENT, server("mixed", 80000, 16000), asking_twice)) == {"p": "mixed"}


def test_each_pod_gets_a_server_of_its_own_smallest_first():
    result = plan(CLIENT, LARGE, SMALL, *(client(f"p{at}") for at in range(3)))
    assert servers(result) == {"p0": "small", "p1": "large"}
    assert result.why("p2") == "ServerBusy: needs a remote server to itself; all 2 servers that would do are held"


_asks = st.tuples(st.integers(1, 3), st.sampled_from([None, 10000, 30000, 70000]))
_cards = st.fixed_dictionaries(
    {"memory_mib": st.sampled_from([16000, 40000, 80000]), "healthy": st.sampled_from([True] * 5 + [False])}
)


@given(
    st.lists(st.lists(_cards, min_size=1, max_size=4), min_size=1, max_size=4),
    st.lists(_asks, min_size=1, max_size=4),
    st.randoms(),
)
def test_the_choice_is_that_of_brute_force_whatever_the_order_and_kind_of_containers(fleet, requests, chance):
    sizes = [[card["memory_mib"] for card in cards if card["healthy"]] for cards in fleet]

    def serves(healthy, count, mib):
        return any(min(some) >= (mib or 0) for some in permutations(healthy, count))

    able = [
        (len(healthy), f"s{at}")
        for at, healthy in enumerate(sizes)
        if all(serves(healthy, *request) for request in requests)
    ]
    for _ in range(3):
        kinds = {"app": [container("proxy")], "init": [], "sidecar": []}
        for at, request in chance.sample(list(enumerate(requests)), len(requests)):
            kind = chance.choice(sorted(kinds))
            kinds[kind].append(remote(f"c{at}", *request, sidecar=kind == "sidecar"))
        inits = chance.sample(kinds["init"] + kinds["sidecar"], len(kinds["init"] + kinds["sidecar"]))
        result = plan(
            CLIENT, *(server(f"s{at}", *cards) for at, cards in enumerate(fleet)), pod("p", *kinds["app"], init=inits)
        )
        assert servers(result) == ({"p": min(able)[1]} if able else {})


HEAVY = pod("p", remote("light"), remote("heavy", 2, 40000))


@pytest.mark.parametrize(
    ("objects", "why"),
    [
        ([], "ServerMissing: needs a remote server; 0 nodes have the label hami.io/lupine-server"),
        ([SMALL], "ServerSize: heavy needs 2 cards of 40000 MiB; the best free server, small, has 0"),
        (
            [SMALL, LARGE, using("old", "large")],
            "ServerBusy: heavy needs 2 cards of 40000 MiB; the best free server, small, has 0 "
            "(the 1 server that would do is held)",
        ),
        ([SMALL, using("old", "small")], "ServerSize: heavy needs 2 cards of 40000 MiB; the best server, small, has 0"),
        ([server("s", 48000, 48000, ready=False)], "are such: s is not ready"),
        ([server("s", 48000, 48000, address=None)], "are such: s has no InternalIP address"),
        ([server("s", 48000, 48000, unschedulable=True)], "are such: s is cordoned"),
        ([server("s", 48000, {"memory_mib": 48000, "healthy": False})], "the best free server, s, has 1"),
        ([LARGE, granted("local", "large-0", 1000)], "the 1 server that would do is held"),
    ],
)
def test_the_message_names_the_container_and_the_numbers(objects, why):
    assert plan(CLIENT, objects, HEAVY).why("p").endswith(why)


def test_the_pod_runs_on_no_server_and_no_local_pod_gets_a_servers_card():
    published = [gpu_class(), dra_node("large", 2)[1], *wanting("claimer")]
    result = plan(LARGE, published, client("p"), pod("local", gpu=1), pod("plain"))
    assert list(result.placed) == ["plain"]
    assert "must itself run on a node that is no Lupine server; that rules out 1 node: large" in result.why("p")
    assert result.why("local").startswith("GpuOnlyRemote: needs 1 card on its own node; large is a Lupine server")


def test_no_dra_claim_can_have_a_server():
    assert not plan(CLIENT, LARGE, device_class("any", "true"), wanting("p", x=exactly(of="any"))).placed


@pytest.mark.parametrize(
    ("port", "address", "endpoint"),
    [
        ("", "192.0.2.1", "192.0.2.1:14833"),
        ("true", "192.0.2.1", "192.0.2.1:14833"),
        ("70000", "2001:db8::1", "[2001:db8::1]:14833"),
    ],
)
def test_the_port_defaults(port, address, endpoint):
    assert (
        plan(CLIENT, server("s", 1, port=port, address=address), client("p")).placed["p"]["annotations"][ENDPOINT]
        == endpoint
    )


@pytest.mark.parametrize(
    "annotations",
    [
        {RECORD: ";small/GPU-small-0,RemoteGPU,16000,100:;"},
        {"hami.io/remote-gpu-devices-to-allocate": "small/GPU-small-0,RemoteGPU,16000,100:;"},
        {ENDPOINT: "192.0.2.1:14833"},
        {GRANTS: "{", RECORD: "small/GPU-small-0,RemoteGPU,16000,100:;"},
    ],
)
def test_a_server_that_hami_allocated_is_held_until_its_pod_has_finished(annotations):
    def chosen(old):
        return servers(plan(CLIENT, SMALL, LARGE, old, client("p")))["p"]

    old = client("old", on="client", annotations=annotations)
    assert chosen(old) == "large"
    assert chosen(old | {"metadata": old["metadata"] | {"deletionTimestamp": "2026-06-01T12:00:30Z"}}) == "large"
    assert chosen(old | {"status": {"phase": "Succeeded"}}) == "small"
    assert chosen(pod("never-asked", on="client", annotations=annotations)) == "small"


def test_annotations_narrow_the_choice():
    fleet = [CLIENT, server("t4", 16000, model="Tesla T4"), server("near", 16000, 16000, labels={"zone": "a"})]
    assert servers(plan(fleet, client("p", annotations={"nvidia.com/use-gputype": "A100"}))) == {"p": "near"}
    assert servers(plan(fleet, client("p", annotations={"hami.io/remote-server": "zone=a"}))) == {"p": "near"}
    assert plan(fleet, client("p", annotations={"hami.io/remote-server": "a,b"})).why("p").startswith("InvalidRequest")


def test_no_count_asks_for_nothing_and_bytes_are_understood():
    result = plan(CLIENT, SMALL, LARGE, client("none", 0, 9000), client("bytes", 1, "20Gi"), pod("both", remote(gpu=1)))
    assert servers(result) == {"none": None, "bytes": "large"}
    assert "asks for both a local and a remote GPU" in result.why("both")


def test_a_pod_may_have_a_server_beside_a_claim():
    both = claiming("p")
    both["spec"]["containers"].append(remote("far"))
    result = plan(gpu_class(), dra_node("d", 1), LARGE, claim("p"), both)
    assert (servers(result), result.devices("p")) == ({"p": "large"}, ["card:gpu-0"])


def test_a_server_costs_all_its_cards():
    result = plan(CLIENT, SMALL, LARGE, queue("q", limit=2), client("a", mib=20000, queue="q"), client("b", queue="q"))
    assert result.queues["q"] == {"quota": 0, "limit": 2, "fair_share": 2, "allocated": 2, "requested": 3}
    assert result.why("b") == "QueueLimit: q holds 2 of its limit of 2 cards; this pod needs 1"
    assert json.loads(result.placed["a"]["annotations"][GRANTS])["queue"] == "q"


def test_a_limit_is_checked_on_the_server_that_is_free():
    result = plan(CLIENT, SMALL, LARGE, queue("q", limit=1), using("old", "small"), client("p", queue="q"))
    assert result.why("p") == "QueueLimit: q holds 0 of its limit of 1 card; this pod needs 2"


def test_a_limit_on_a_model_counts_each_card_of_a_mixed_server():
    fleet = [CLIENT, server("mixed", {"model": "H100"}, 16000), server("plain", 16000, 16000, 16000)]
    assert servers(plan(fleet, queue("q", models={"H100": {"limit": 0}}), client("p", queue="q"))) == {"p": "plain"}
    assert servers(plan(fleet, queue("q", models={"H100": {"limit": 1}}), client("p", queue="q"))) == {"p": "mixed"}


def test_a_gang_gets_all_its_servers_or_none():
    def gang(size):
        return [pod_group("g", size), *(client(f"g-{at}", group="g") for at in range(size))]

    assert len(plan(CLIENT, SMALL, LARGE, gang(2)).placed) == 2
    result = plan(CLIENT, SMALL, LARGE, gang(3))
    assert (result.placed, result.pending["g-0"]["reason"]) == ({}, "GangDoesNotFit")


@pytest.mark.parametrize(
    ("terms", "reason"), [({"queue": "b"}, "reclaim"), ({"queue": "a", "priority": 50}, "preempt")]
)
def test_only_the_holder_of_a_server_that_would_do_is_evicted(terms, reason):
    cluster = [CLIENT, bare_node("other"), SMALL, LARGE, queue("a", 1), queue("b", 2)]
    old = [using("on-small", "small", queue="a"), using("on-large", "large", on="other", queue="a")]
    result = plan(cluster, old, client("p", 2, **terms))
    assert (result.evicted, servers(result), result.placed["p"]["after"]) == (
        {"on-large": reason},
        {"p": "large"},
        ["default/on-large"],
    )


def test_a_local_pod_evicts_no_remote_one():
    cluster = [node("client", 16000), LARGE, queue("a"), queue("b", 3), granted("local", "client-0", 16000)]
    assert plan(cluster, using("old", "large", queue="a"), asking("p", "b")).evicted == {}


def test_a_pod_is_moved_off_a_server_that_is_larger_than_it_needs():
    old = owned_by(using("old", "large", queue="a"), "ReplicaSet", "web")
    assert plan(CLIENT, SMALL, LARGE, queue("a", 3), old, client("p", 2, queue="a")).evicted == {"old": "consolidate"}

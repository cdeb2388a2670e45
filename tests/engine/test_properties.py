import copy
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aliquot.engine.engine import Engine
from aliquot.engine.scoring import fragmentation, scores
from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import convert
from aliquot.manifests.readers.allocations import binding_annotations
from aliquot.manifests.readers.nodes import read_node, with_agent
from aliquot.manifests.readers.pods import read_pod
from aliquot.model.policy import EngineOptions, Policy
from tests.support.builders.objects import with_meta
from tests.support.planning import plan
from tests.support.properties import naive, strategies

policies = st.sampled_from(list(Policy))


def by_name(items):
    return {item["metadata"]["name"]: item for item in items}


@given(strategies.clusters(), policies)
def test_no_card_is_overfilled_and_a_pod_waits_only_if_it_fits_nowhere(cluster, policy):
    nodes, pods = map(by_name, cluster)
    result = plan(*cluster[0], *cluster[1], policy=policy)
    assert sorted([*result.placed, *result.pending]) == sorted(pods)
    residents = {name: [] for name in nodes}
    for name, pod in pods.items():  # the order in which they are tried
        if name in result.pending:
            assert not any(naive.fits(nodes[at], residents[at], pod) for at in nodes), result.why(name)
            assert any(char.isdigit() for char in result.why(name))
            continue
        at, given_cards = result.node(name), result.placed[name]["containers"]
        assignment = {container: [grant["uuid"] for grant in grants] for container, grants in given_cards.items()}
        assert naive.allowed(nodes[at], residents[at], pod, assignment)
        residents[at].append((pod, assignment))
        sizes = {card["uuid"]: card["memory_mib"] for card in naive.cards_of(nodes[at])}
        for container in filter(naive.gpu_request, naive.all_containers(pod)):
            _, memory, cores = naive.gpu_request(container)
            for uuid, mib, given_cores in result.grants(name, container["name"]):
                assert (mib, given_cores) == (memory(sizes[uuid]), cores)


@given(strategies.clusters(), policies, st.randoms())
def test_the_order_of_objects_and_of_app_containers_changes_nothing(cluster, policy, chance):
    items = cluster[0] + cluster[1]
    shuffled = copy.deepcopy(items)
    chance.shuffle(shuffled)
    for item in shuffled:
        chance.shuffle(item["spec"].get("containers", []))
    first, second = plan(*items, policy=policy), plan(*shuffled, policy=policy)
    assert first.pending == second.pending
    for name, placed in first.placed.items():
        assert (placed["node"], placed["containers"]) == (second.node(name), second.placed[name]["containers"])


@given(strategies.clusters())
def test_the_short_cuts_for_a_few_changed_nodes_change_nothing(cluster):
    with patch.object(scores, "_FEW", 0), patch.object(fragmentation, "_FEW_CANDIDATES", 0):
        in_bulk = plan(*cluster[0], *cluster[1]).json
    assert plan(*cluster[0], *cluster[1]).json == in_bulk


def as_node(built):
    return with_agent(read_node(convert(built, corev1.Node)[0], []))


def as_pod(built):
    return read_pod(convert(with_meta(built, uid=built["metadata"]["name"]), corev1.Pod)[0], [], as_if_installed=True)


def bound(built, node, annotations=None):
    built = with_meta(built, annotations=built["metadata"]["annotations"] | (annotations or {}))
    return built | {"spec": built["spec"] | {"nodeName": node}}


def books(engine):
    columns = engine._session.ledger.now
    return {
        account.node.name: (
            account.loads,
            account.now()[1],
            {  # kinds are numbered as they are first seen
                name: figure[0, : len(account.now()[1])].tolist()
                for name, figure in columns.cards(np.array([account.row]))._asdict().items()
                if name != "kind"
            },
            {resource: columns.free(resource)[account.row] for resource in account.node.allocatable},
        )
        for account in engine._session.ledger.node_infos()
    }


node_names = st.sampled_from(["n0", "n1", "n2"])
pod_names = st.sampled_from([f"p{at}" for at in range(8)])
events = st.one_of(
    st.tuples(st.just("node"), node_names.flatmap(strategies.nodes)),
    st.tuples(st.just("pod"), pod_names.flatmap(strategies.pods)),
    st.tuples(st.just("pod"), pod_names.flatmap(strategies.pods)),
    st.tuples(st.just("pod"), st.builds(bound, pod_names.flatmap(strategies.pods), node_names)),
    st.tuples(st.just("node gone"), node_names),
    st.tuples(st.just("pod gone"), pod_names),
    st.tuples(st.just("decide"), st.integers(1, 4)),
)


@given(strategies.nodes("n0"), st.lists(events, min_size=8, max_size=30), strategies.pods("last"), policies)
def test_state_kept_by_events_equals_state_rebuilt_from_nothing(first_node, history, last_pod, policy):
    kept, nodes, pods = Engine(EngineOptions(policy)), {}, {}
    for kind, what in [("node", first_node), *history, ("pod", last_pod)]:
        if kind == "node":
            nodes[what["metadata"]["name"]] = what
            kept.set_node(as_node(what))
        elif kind == "pod":
            pods[what["metadata"]["name"]] = what
            kept.set_pod(as_pod(what))
        elif kind == "node gone":
            nodes.pop(what, None)
            kept.remove_node(what)
        elif kind == "pod gone":
            pods.pop(what, None)
            kept.remove_pod(what)
        else:
            # The kept engine is never told of its own Bindings; the rebuilt one reads them from the annotations.
            for placement in kept.decide(0, what).placements:
                name = placement.pod.name
                pods[name] = bound(pods[name], placement.node, binding_annotations(placement))
    rebuilt = Engine(EngineOptions(policy))
    for name in sorted(pods, reverse=True):
        rebuilt.set_pod(as_pod(pods[name]))
    for name in sorted(nodes, reverse=True):
        rebuilt.set_node(as_node(nodes[name]))
    assert books(kept) == books(rebuilt)
    kept.refresh_weights()
    assert kept.decide(0) == rebuilt.decide(0)
    assert sorted(kept.view.waiting) == sorted(rebuilt.view.waiting)

"""The scheduler's steps of a resize, on its real cache and engine. The tests act as the API server and the agent."""

import copy
import itertools
import json
import random

import pytest
from msgspec import Raw

from aliquot.engine.engine import Engine
from aliquot.manifests.readers import known_kinds
from aliquot.manifests.readers.allocations import binding_annotations
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.resize.steps import next_step
from tests.support.builders.objects import (
    GRANTS,
    HAMI_ALLOCATED,
    container,
    granted,
    hami_node,
    labelled_node,
    node,
    pod,
    with_meta,
)
from tests.support.builders.teams import asking, namespaced, queue, running

REQUEST, STATUS, REPORT = "aliquot.io/resize", "aliquot.io/resize-status", "aliquot.io/resize-report"
CARD = "GPU-n-0"


class World:
    def __init__(self, *objects):
        self.objects, self._versions = {}, itertools.count(1)
        self.restart()
        self.add(*objects)

    def restart(self):
        self.cache = AssumeCache(Engine(EngineOptions(evictions=False)), frozenset({"aliquot"}))
        for item in self.objects.values():
            self._show(item)

    def add(self, *objects):
        for item in copy.deepcopy(objects):
            name = item["metadata"]["name"]
            item["metadata"] |= {"uid": name, "resourceVersion": str(next(self._versions))}
            self.objects[name] = item
            self._show(item)

    def annotate(self, name, changes):
        annotations = self.annotations(name) | changes
        self.add(with_meta(self.objects[name], annotations={k: v for k, v in annotations.items() if v is not None}))

    def annotations(self, name):
        return self.objects[name]["metadata"]["annotations"]

    def decide(self, name):
        """The next step, with its growth assumed."""
        self.cache.catch_up()
        if name not in self.cache.resizing:
            return None
        ref, annotations = self.cache.resizing[name]
        step = next_step(self.cache.engine.view, name, ref.version, annotations)
        if step and step.grown:
            self.cache.state.assume_grant(name, step.grown, takes_default_queue=False)
        return step

    def answer(self, name):
        self.annotate(name, self.decide(name).annotations)
        status = json.loads(self.annotations(name)[STATUS])
        return f"{status['state']}: {status['message']}"

    def request(self, name, **fields):
        self.annotate(name, {REQUEST: json.dumps({"version": 1} | fields)})

    def ask(self, name, **fields):
        self.request(name, **fields)
        return self.answer(name)

    def order(self, name):
        return json.loads(self.annotations(name)[GRANTS]).get("resize")

    def report(self, name, state="Done", **fields):
        order = self.order(name)
        report = {"version": 1, "revision": order["revision"], "state": state, "message": "", "cards": order["cards"]}
        self.annotate(name, {REPORT: json.dumps(report | fields)})

    def size(self, name, of="main"):
        (card,) = json.loads(self.annotations(name)[GRANTS])["containers"][of]
        return card["memory_mib"], card["cores"]

    def load(self):
        return self.cache.engine.view.actual_loads("n")[0][:2]

    def schedule(self):
        """Bind what fits, and return the names."""
        self.cache.catch_up()
        assumed, _ = self.cache.decide(100)
        for pending in assumed:
            item = self.objects[pending.ref.name]
            item["spec"]["nodeName"] = pending.assumed.node
            self.annotate(pending.ref.name, binding_annotations(pending.assumed))
        return [pending.ref.name for pending in assumed]

    def edits(self):
        return [keys for _, keys in self.cache.edits.take()]

    def _show(self, item):
        raw = Raw(json.dumps(item).encode())
        if item["kind"] == "Pod":
            self.cache.pod_changed(raw)
        else:
            self.cache.object_changed(known_kinds.find(item["apiVersion"], item["kind"]), raw)


def beside_another(*more, **rest):
    return World(node("n", 16000), granted("p", "n-0", 4000, 20, **rest), granted("other", "n-0", 6000, 30), *more)


def with_record(built, **containers):
    built["metadata"]["annotations"][GRANTS] = json.dumps({"version": 1, "containers": containers})
    return built


def on_card(mib, uuid=CARD, **fields):
    return {"uuid": uuid, "memory_mib": mib, "cores": 0} | fields


def test_the_ledger_holds_the_larger_of_each_amount_until_the_agent_confirms():
    world = beside_another(pod("next", gpu=1, mem=7000))
    assert world.ask("p", id="a", memory_mib=3000, cores=50).startswith("Waiting")
    assert (world.size("p"), world.load(), REQUEST in world.annotations("p")) == ((4000, 50), (10000, 80), False)
    world.report("p", "Waiting")
    assert (world.decide("p"), world.schedule()) == (None, [])
    world.report("p")
    assert world.answer("p") == f"Done: main gets 3000 MiB and 50% of {CARD}"
    assert (world.size("p"), world.order("p"), world.schedule()) == ((3000, 50), None, ["next"])
    assert world.annotations("p")[HAMI_ALLOCATED] == f"{CARD},NVIDIA,3000,50:;"
    assert world.annotations("p").keys() == {GRANTS, HAMI_ALLOCATED, STATUS}
    assert (json.loads(world.annotations("p")[STATUS])["id"], world.edits()) == ("a", [])


def test_growth_is_counted_before_it_is_written_and_until_the_pod_changes():
    world = beside_another()
    world.request("p", memory_mib=10000)
    world.decide("p")
    world.cache.pod_changed(Raw(json.dumps(world.objects["p"]).encode()))  # as when the pods are listed again
    assert "at most 6000 MiB" in world.ask("other", memory_mib=6001)
    world.annotate("p", {REQUEST: None})
    assert (world.load(), world.edits()) == ((10000, 50), [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"memory_mib": 10001},
            f"GpuMemory: container main asks for 10001 MiB of {CARD}, and can have at most 10000 MiB: "
            "the card has 16000 MiB, other containers hold 6000 MiB",
        ),
        ({"cores": 71}, f"GpuCores: container main asks for 71% of {CARD}, and can have at most 70%"),
        ({"container": "side", "cores": 1}, "container side has no grant; name one of: main"),
        ({}, "neither memory_mib nor cores"),
        ({"memory": 5000, "cores": 1}, "unknown field `memory`"),
        ({"memory_mib": 0}, ">= 1"),
        ({"cores": 101}, "<= 100"),
        ({"cores": 1, "version": 2}, "has version 2"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(fields, cause):
    world = beside_another()
    answer = world.ask("p", id="mine", **fields)
    assert answer.startswith("Refused") and cause in answer
    assert (world.size("p"), world.order("p"), world.load()) == ((4000, 20), None, (10000, 50))
    assert (json.loads(world.annotations("p")[STATUS])["id"], world.decide("p")) == ("mine", None)


@pytest.mark.parametrize("text", ["", "8Gi", "[" * 100_000, '{"version": 1, "id": 5}'], ids=len)
def test_an_unreadable_request_is_answered(text):
    world = beside_another()
    world.annotate("p", {REQUEST: text})
    assert world.answer("p").startswith("Refused: aliquot.io/resize: ")


def test_growth_may_fill_the_card_and_all_the_compute_needs_it_alone():
    assert beside_another().ask("p", memory_mib=10000, cores=70).startswith("Waiting")
    world = World(node("n", 16000), granted("p", "n-0", 4000))
    assert world.ask("p", cores=100).startswith("Waiting")
    world = World(node("n", 16000), granted("p", "n-0", 4000), granted("other", "n-0", 100))
    assert world.ask("p", cores=100).endswith("which it shares with 1 container")


def test_a_terminating_pod_and_a_nomination_keep_their_room():
    leaving = with_meta(granted("leaving", "n-0", 5000), deletionTimestamp="2100-01-01T00:00:00Z")
    world = beside_another(leaving)
    assert "at most 5000 MiB" in world.ask("p", memory_mib=5001)
    assert world.ask("leaving", memory_mib=100) == "Refused: the pod is terminating"
    kept = {"version": 1, "node": "n", "containers": {"main": [on_card(5500)]}, "expires": "2100-01-01T00:00:00Z"}
    nominee = pod("nominee", gpu=1, mem=5500, annotations={"aliquot.io/nomination": json.dumps(kept)})
    world.add(nominee | {"status": {"nominatedNodeName": "n"}})
    assert world.ask("p", memory_mib=5000).endswith("hold 11000 MiB, and 500 MiB is reserved for pods that wait")
    assert world.ask("p", memory_mib=4500).startswith("Waiting")


@pytest.mark.parametrize(
    ("limits", "priority", "cause"),
    [
        ([queue("ml", limit=0.5)], 0, "ml holds 0.25 of its limit of 0.5 cards; this pod needs 0.250062 more"),
        ([queue("ml", parent="all"), queue("all", limit=0.5)], 0, "all holds 0.25 of its limit"),
        ([queue("ml", 0.5)], 100, "of its quota of 0.5 cards in work that cannot be preempted"),
        (
            [queue("ml"), namespaced("v1", "ResourceQuota", "q", hard={"limits.nvidia.com/gpumem": "8000"})],
            0,
            "holds 4000 of its ResourceQuota of 8000 MiB of GPU memory; this pod needs 4001 more",
        ),
    ],
)
def test_growth_stays_within_the_limits_of_the_queue_and_the_namespace(limits, priority, cause):
    world = World(node("n", 16000), *limits, running("p", "n-0", "ml", mib=4000, priority=priority))
    assert cause in world.ask("p", memory_mib=8001)
    assert world.ask("p", memory_mib=8000).startswith("Waiting")
    world.add(asking("next", "ml", mem=100, priority=priority))
    assert world.schedule() == []


def test_only_what_grows_is_checked():
    world = World(node("n", 3000), queue("ml", limit=0.1), running("p", "n-0", "ml", mib=4000))
    assert world.ask("p", memory_mib=3500, cores=10).startswith("Waiting")
    world = World(node("n", {"healthy": False}), granted("p", "n-0", 4000))
    assert world.ask("p", memory_mib=4001) == f"Refused: {CARD} is out of service"
    assert world.ask("p", memory_mib=3999).startswith("Waiting")


def test_each_card_of_a_container_must_have_room():
    both = with_record(pod("p", on="n", gpu=2, mem=4000), main=[on_card(4000), on_card(4000, "GPU-n-1")])
    world = World(node("n", 16000, 16000), both, granted("other", "n-1", 10000))
    assert "of GPU-n-1, and can have at most 6000 MiB" in world.ask("p", memory_mib=7000)
    assert world.ask("p", memory_mib=6000).startswith(f"Waiting: main gets 6000 MiB of {CARD}, GPU-n-1")


def test_a_pods_other_containers_count_as_they_do_for_a_placement():
    built = pod("p", container(mem=4000), container("side", mem=2000), init=[container("warm", mem=15000)], on="n")
    world = World(
        node("n", 16000), with_record(built, warm=[on_card(15000)], main=[on_card(4000)], side=[on_card(2000)])
    )
    assert "several containers have a grant; name one of: warm, main, side" in world.ask("p", memory_mib=5000)
    assert "at most 14000 MiB" in world.ask("p", container="main", memory_mib=14001)
    assert world.ask("p", container="main", memory_mib=14000).startswith("Waiting")
    assert "container main is still being resized" in world.ask("p", container="side", memory_mib=100)
    world.report("p")
    assert (world.answer("p")[:4], world.size("p"), world.size("p", "side")) == ("Done", (14000, 0), (2000, 0))


def test_a_request_amends_the_one_in_progress_and_a_report_of_that_one_frees_nothing():
    world = beside_another()
    world.ask("p", memory_mib=1000, cores=10)
    first = world.order("p")
    world.ask("p", memory_mib=4000)
    assert world.order("p")["cards"] == {CARD: {"memory_mib": 4000, "cores": 10}}
    world.report("p", revision=first["revision"], cards=first["cards"])
    assert (world.decide("p"), world.size("p")) == (None, (4000, 20))


def test_a_report_lowers_the_grant_to_what_the_agent_has_and_never_raises_it():
    world = beside_another()
    world.ask("p", memory_mib=9000)
    world.report("p", "Refused", message="no room", cards={CARD: {"memory_mib": 4000, "cores": 90}})
    assert (world.answer("p"), world.size("p")) == ("Refused: the agent on n refused: no room", (4000, 20))


def test_the_size_that_it_has_needs_no_agent():
    world = beside_another()
    assert (world.ask("p", memory_mib=4000)[:4], world.order("p")) == ("Done", None)


def test_the_rest_of_the_grant_is_kept():
    record = {"version": 1, "containers": {"main": [on_card(4000, ceiling_mib=9000, later=1)]}, "moved": True}
    world = World(node("n", 16000), pod("p", on="n", mem=4000, annotations={GRANTS: json.dumps(record)}))
    world.ask("p", memory_mib=9500)
    world.report("p")
    assert world.answer("p") == f"Done: main gets 9500 MiB of {CARD}"  # a ceiling below the grant is not named
    record["containers"]["main"][0]["memory_mib"] = 9500
    assert json.loads(world.annotations("p")[GRANTS]) == record | {"resized": True}


def test_a_pod_is_not_to_be_moved_once_a_resize_of_it_is_accepted():
    world = World(node("n", 16000), running("p", "n-0", mib=4000, owned=True, slot=1))

    def is_movable():
        return world.cache.engine.view.pods["p"].movable

    assert (world.ask("p", memory_mib=16001)[:7], is_movable()) == ("Refused", True)
    assert (world.ask("p", memory_mib=3000)[:7], is_movable()) == ("Waiting", False)
    world.report("p")
    assert (world.answer("p")[:4], is_movable()) == ("Done", False)
    world.restart()
    assert not is_movable()


def test_a_whole_card_that_shrinks_is_told_that_it_keeps_its_compute():
    world = World(node("n", 16000), running("p", "n-0"))
    world.ask("p", memory_mib=4000)
    world.report("p")
    assert world.answer("p").endswith("while it has all the compute")


@pytest.mark.parametrize(
    ("its_node", "built", "cause"),
    [
        (node("n", 16000), pod("p", on="n"), "the pod has no GPU"),
        (node("n", 16000), pod("p", on="n", gpu=1), "has no aliquot.io/grants"),
        (node("n", 0), granted("p", "n-0", 0, 100), "is unknown"),
        (node("n", 16000), with_record(pod("p", on="n", gpu=1), main=[on_card(16000, None)]), "another device plugin"),
        (node("n", 16000), with_record(pod("p", on="n", gpu=1), main=[on_card(9, profile="1g.5gb")]), "MIG instance"),
        (labelled_node("n", 1), granted("p", "n-0", 4000), "agent does not serve n"),
        (hami_node("n"), granted("p", "n-0", 4000), "agent does not serve n"),
    ],
)
def test_what_cannot_be_resized_is_refused(its_node, built, cause):
    answer = World(its_node, built).ask("p", memory_mib=100)
    assert answer.startswith("Refused") and cause in answer


def test_an_edit_that_has_no_effect_is_noticed_once():
    world = beside_another(pod("new", annotations={"gpu-memory": "100"}, slot=1), annotations={"team": "a"})
    world.annotate("new", {"gpu-memory": "200"})
    assert (world.schedule(), world.edits()) == (["new"], [])
    world.annotate("new", {"gpu-memory": "300", "nvidia.com/use-gputype": "T4"})
    world.annotate("new", {"team": "b"})
    world.annotate("new", {"nvidia.com/use-gputype": None})
    world.annotate("p", {"aliquot.io/gpumem-ceiling": "card"})
    world.annotate("p", {GRANTS: world.annotations("other")[GRANTS]})
    assert world.edits() == [
        ["gpu-memory", "nvidia.com/use-gputype"],
        ["nvidia.com/use-gputype"],
        ["aliquot.io/gpumem-ceiling"],
        ["the record of its cards"],
    ]
    world.restart()
    assert world.edits() == []


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_events_promises_a_card_too_much_or_less_than_the_agent_allows(seed):
    """Writes are lost or late, the scheduler restarts, and the agent acts on an order that has been replaced."""
    chance, names = random.Random(seed), ["a", "b", "c"]
    world = World(node("n", 16000), *(granted(name, "n-0", 3000, 10) for name in names))
    enforced, unsent, unread = dict.fromkeys(names, (3000, 10)), {}, {name: [] for name in names}
    done = 0
    for turn in range(250):
        name, action = chance.choice(names), chance.random()
        version = world.objects[name]["metadata"]["resourceVersion"]
        if action < 0.15:
            world.request(name, memory_mib=chance.randrange(1, 10) * 1000, cores=chance.randrange(6) * 10)
        elif action < 0.45 and unsent.get(name, [None])[0] != version:
            unsent[name] = version, world.decide(name)
        elif action < 0.75 and name in unsent and unsent[name][0] == version and (step := unsent.pop(name)[1]):
            world.annotate(name, step.annotations)
            unread[name] += [world.order(name)] * bool(step.status.state == "Waiting")
            done += step.status.state == "Done"
        elif 0.75 < action < 0.92 and unread[name]:
            order = unread[name].pop(0)
            enforced[name] = order["cards"][CARD]["memory_mib"], order["cards"][CARD]["cores"]
            report = {"version": 1, "state": "Done", "message": "", "revision": order["revision"]}
            world.annotate(name, {REPORT: json.dumps(report | {"cards": order["cards"]})})
        elif 0.92 < action < 0.95:
            world.add(pod(f"new-{turn}", gpu=1, mem=1000))
        elif action > 0.97:
            unsent.clear()
            world.restart()
        world.schedule()
        sizes = {
            key: world.size(key) for key, item in world.objects.items() if GRANTS in item["metadata"]["annotations"]
        }
        memory, cores = map(sum, zip(*sizes.values(), strict=True))
        assert memory <= 16000 and cores <= 100
        assert all(a <= b for key in names for a, b in zip(enforced[key], sizes[key], strict=True))
    assert done

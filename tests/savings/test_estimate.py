"""The packing behind the figures, and the figures by model and team."""

import random

import pytest

from tests.support.builders.objects import granted, labelled_node, node
from tests.support.builders.savings import replica, used, whole
from tests.support.builders.teams import pod_group, queue
from tests.support.builders.vendors import amd_node, on_amd


def test_the_four_figures_of_a_model(savings):
    pods = [granted(f"p{at}", f"a-{at}", 8000) for at in range(8)]
    history = [used(f"p{at}", [1000, 3500], 10 * (at < 4)) for at in range(8)]
    found = savings(node("a", *[16000] * 8), pods, history)
    assert found.cards == (8, 4, 2, 1)
    assert found.json["models"][0]["monthly_saving"] is None
    assert len(found.placed) == 8


def test_another_vendors_cards_are_left_out(savings):
    found = savings(node("a", 16000), granted("p", "a-0", 8000), used("p", 1000), amd_node("m", 8), on_amd("q", on="m"))
    assert ([each["cards"]["right_sized"] for each in found.json["models"]], list(found.containers)) == ([1], ["p"])


def test_pods_keep_their_model_and_the_saving_is_divided_among_teams(savings, tmp_path):
    (prices := tmp_path / "prices.yaml").write_text("currency: EUR\nperCardHour: {H100: 4.10}")
    nodes = labelled_node("h", 4, mib=80000, model="NVIDIA-H100-80GB-HBM3"), labelled_node("t", 2)
    pods = [whole(f"h{at}", "h", labels={"aliquot.io/queue": "ml"} if at else {}) for at in range(4)]
    pods += [whole("t0", "t", namespace="lab"), whole("t1", "t", namespace="lab")]
    history = [used(each["metadata"]["name"], 2000, namespace=each["metadata"]["namespace"]) for each in pods]
    found = savings(*nodes, queue("ml", limit=1), pods, history, flags=["--prices", prices])
    assert [(m["cards"]["right_sized"], m["monthly_saving"]) for m in found.json["models"]] == [(1, 8979), (1, None)]
    assert {name: each["node"] for name, each in found.placed.items()}["lab/t0"] == "t"
    teams = [(each["team"], each["pods"], each["monthly_saving"]) for each in found.json["teams"]]
    assert teams == [("ml", 3, 6734.25), ("default", 1, 2244.75), ("lab", 2, None)]
    assert found.json["summary"] == "6 cards could be 2, which saves at least €8,980 a month."
    assert found.json["warnings"] == ["--prices has no price for Tesla T4, so its saving is left out"]


def test_busy_pods_are_kept_apart_by_grants_that_the_scheduler_will_honour(savings):
    pods = [replica("busy", letter * 5) for letter in "bcdf"]
    found = savings(labelled_node("a", 4), pods, [used(each["metadata"]["name"], 1000, 40) for each in pods])
    assert found.cards == (4, 4, 2, 2)
    assert set(found.sizes.values()) == {(6400, 16000)}  # three would not fit on a card


def test_a_busy_pod_shares_with_a_large_quiet_one(savings):
    uses = {"busy1": (1000, 70), "busy2": (1000, 70), "large1": ([1, 11000], 5), "large2": ([1, 11000], 5)}
    found = savings(labelled_node("a", 4), [[whole(name), used(name, *use)] for name, use in uses.items()])
    assert list(found.on_cards(lambda name, _: uses[name][1]).values()) == [75, 75]
    assert max(found.on_cards(lambda _, grant: grant["memory_mib"]).values()) <= 16000


def test_a_pod_that_would_find_no_place_stays_and_still_counts(savings):
    cordoned = labelled_node("a", 1) | {"spec": {"unschedulable": True}}
    pinned = whole("x", spec={"nodeSelector": {"kubernetes.io/hostname": "a"}})
    pods = [pinned, whole("y", "b"), whole("z", "b")]
    found = savings(cordoned, labelled_node("b", 2), pods, [used(name, 2000) for name in "xyz"])
    assert found.cards == (3, 3, 2, 2)
    assert {name: each["node"] for name, each in found.placed.items()} == {"x": "a", "y": "b", "z": "b"}
    assert found.json["warnings"][0].endswith("1 pod, such as default/x")


def test_a_gang_is_idle_only_as_a_whole(savings):
    pods = [whole(name, annotations={"pod-group-name": "g"}) for name in "xy"]
    items = [labelled_node("a", 2), pod_group("g", 2), pods, used("x", [1, 9000], 0)]
    assert savings(items, used("y", [1, 9000], 5)).cards == (2, 2, 2, 2)
    assert savings(items, used("y", [1, 9000], 0)).cards == (2, 2, 2, 0)


@pytest.mark.parametrize("seed", range(8))
def test_every_packing_holds_all_pods_within_memory_and_utilisation(savings, seed):
    draw = random.Random(seed)
    nodes = [node(name, *[16000] * 4) for name in "abc"]
    pods, history, busy = [], [], {}
    for card in (f"{name}-{at}" for name in "abc" for at in range(4)):
        sharers = draw.randint(0, 2)
        for name in (f"p{card}-{at}" for at in range(sharers)):
            pods.append(granted(name, card, 16000 // sharers, 100 * (sharers == 1)))
            busy[name] = draw.randint(0, 100 // sharers)
            history.append(used(name, [500, draw.randint(500, 16000 // sharers)], busy[name], hours=2))
    found = savings(nodes, pods, history)
    memory = found.on_cards(lambda _, grant: grant["memory_mib"])
    assert found.placed.keys() == busy.keys()
    assert max(memory.values()) <= 16000
    assert max(found.on_cards(lambda name, _: busy[name]).values()) <= 100
    now, repacked, right_sized, without_idle = found.cards
    assert now >= max(repacked, right_sized) and len(memory) == right_sized >= without_idle
    for name, each in found.containers.items():
        assert each["peak_mib"] <= each["suggested_mib"] <= each["granted_mib"] == each["ceiling_mib"]
        assert found.placed[name]["containers"]["main"][0]["memory_mib"] == each["suggested_mib"]

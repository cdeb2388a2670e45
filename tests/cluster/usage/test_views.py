import json

import msgspec
import pytest

from aliquot.cli.top_table import print_top
from aliquot.cluster.plan.load import load
from aliquot.cluster.usage.scrape import AgentSamples, parse_page
from aliquot.cluster.usage.views import view_nodes
from aliquot.engine.engine import Engine
from aliquot.model.policy import EngineOptions
from tests.support.builders.claims import allocated, claim, claiming, dra_node, gpu_class
from tests.support.builders.objects import GRANTS, agent_says, bare_node, granted, node, pod
from tests.support.builders.remote import divided, mig_node, server, using
from tests.support.builders.vendors import amd_node, on_amd
from tests.support.planning import NOW, inputs_of


def nodes(*objects, page=""):
    engine = Engine(EngineOptions())
    load(engine, inputs_of(objects), NOW, fair_over_time=False, as_if_installed=False)
    return list(view_nodes(engine.view, AgentSamples({"a": parse_page(page)}, {})))


def cards(*objects, page=""):
    return {view.name: msgspec.to_builtins(view.cards) for view in nodes(*objects, page=page)}


def series(pod, card=0, **values):
    labels = f'container="main",namespace="default",pod="{pod}",uuid="GPU-a-{card}"'
    return "".join(f"aliquot_container_gpu_{name}{{{labels}}} {value}\n" for name, value in values.items())


def holding(name, *cards, **grant):
    given = [{"uuid": f"GPU-a-{card}", "memory_mib": 4000, "cores": 0, **grant} for card in cards]
    annotations = {GRANTS: json.dumps({"version": 1, "containers": {"main": given}})}
    return pod(name, gpu=len(cards), mem=4000, on="a", annotations=annotations)


def test_a_shared_claim_is_drawn_once_a_server_whole_and_mig_by_instance():
    sharers = [claiming(name, "c", on="d") for name in "xy"]
    found = cards(
        *(dra_node("d", 1), gpu_class(), allocated(claim("c"), "d", "gpu-0", to="xy"), sharers),
        *(server("s", 16000, 16000), bare_node("client"), using("far", "s")),
        mig_node("m", divided("m", 0, "1g.10gb", "2g.20gb")),
    )
    assert [(each["by"], each["granted_mib"]) for each in found["d"][0]["slices"]] == [("claim", 16384), ("claim", 0)]
    sharing = [(each["claim"], each["shares_with"]) for each in found["d"][0]["slices"]]
    assert sharing == [("default/c", None), ("default/c", "default/x")]
    assert [(card["granted_mib"], card["slices"][0]["pod"]) for card in found["s"]] == [(16000, "default/far")] * 2
    assert [(card["profile"], card["share"]) for card in found["m"]] == [("1g.10gb", 0.125), ("2g.20gb", 0.25)]


def test_a_card_is_free_only_if_it_can_take_a_pod():
    def tainted(name, key):
        return node(name, 16000, taints=[{"key": key, "effect": "NoSchedule"}])

    found = cards(
        *(node("a", 16000, 16000, {"healthy": False}), granted("p", "a-0", 100), amd_node("amd", 2)),
        *(on_amd("q", on="amd"), dra_node("dra", 1), gpu_class(), server("server", 16000)),
        *(node("cordoned", 16000, unschedulable=True), node("unready", 16000, ready=False)),
        *(agent_says(node("away", 16000), accepting=False), tainted("pool", "nvidia.com/gpu")),
        *(tainted("leaving", "karpenter.sh/disrupted"), tainted("full-disk", "node.kubernetes.io/disk-pressure")),
    )
    free = {name: [card["index"] for card in each if card["free"]] for name, each in found.items()}
    expected = {"a": [1], "amd": [1], "dra": [0], "server": [0], "pool": [0]}
    assert (len(free), {name: each for name, each in free.items() if each}) == (10, expected)


def test_the_marks():
    def lines(name, mib, busy, idle):
        labels = f'container="main",namespace="default",pod="{name}"'
        yield f'aliquot_container_gpu_memory_used_bytes{{{labels},uuid="GPU-a-0"}} {mib << 20}'
        yield f'aliquot_container_gpu_utilization_ratio{{{labels},uuid="GPU-a-0"}} {busy}'
        yield f'aliquot_container_gpu_idle_seconds{{{labels},uuid="GPU-a-0"}} {idle}'

    use = {"pausing": (2000, 0, 0), "stopped": (1999, 0, 300), "small": (1, 0.5, 0), "junk": (2000, "NaN", "NaN")}
    pods = [granted(name, "a-0", 1000 if name == "small" else 4000) for name in use]
    page = "\n".join(line for name, figures in use.items() for line in lines(name, *figures))
    slices = cards(node("a", 16000), pods, page=page)["a"][0]["slices"]
    marked = {each["pod"]: (each["idle"], each["oversized"]) for each in slices if each["idle"] or each["oversized"]}
    assert (len(slices), marked) == (4, {"default/stopped": (True, True)})


@pytest.mark.parametrize(
    ("counter", "refused"),
    [
        ("memory_refusals_total", True),
        ("memory_driver_refusals_total", True),
        ("memory_failed_waits_total", True),
        ("memory_overruns_total", False),
        ("borrower_stops_total", False),
    ],
)
def test_a_container_that_needed_more_on_one_card_is_oversized_on_none(counter, refused):
    page = "".join(
        series(name, card, memory_used_bytes=2 << 20, **{counter: int(name == "needy" and card == 0)})
        for name in ("content", "needy")
        for card in (0, 1)
    )
    found = cards(node("a", 16000, 16000), holding("content", 0, 1), holding("needy", 0, 1), page=page)["a"]
    marks = [(each["oversized"], each["refused"]) for card in found for each in card["slices"]]
    assert marks == [(True, False), (False, refused), (True, False), (False, False)]


def test_grant_ceiling_use_and_what_is_borrowed(capsys):
    page = f'aliquot_gpu_memory_used_bytes{{uuid="GPU-a-0"}} {12000 << 20}\n'
    page += series("borrower", memory_used_bytes=9000 << 20, memory_borrowed_bytes=5000 << 20)
    page += series("fixed", memory_used_bytes=3000 << 20, memory_refusals_total=1)
    # A resize can take a grant past its ceiling.
    pods = holding("borrower", 0, ceiling_mib=12000), holding("fixed", 0, ceiling_mib=3500)
    objects = node("a", 16000, 16000), *pods, holding("unmeasured", 1, ceiling_mib=16000)
    found = cards(*objects, page=page)["a"]
    assert [card["borrowed_mib"] for card in found] == [5000, None]
    amounts = [(each["ceiling_mib"], each["borrowed_mib"]) for card in found for each in card["slices"]]
    assert amounts == [(12000, 5000), (None, None), (16000, None)]

    print_top(nodes(*objects, page=page), [], [])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1].endswith("16000 12000 8000 5000 - -")
    assert lines[4].endswith("USED MiB GRANTED CEILING BORROWED USED % GRANTED NOTES")
    assert [line.partition(" a ")[2] for line in lines[5:8]] == [
        "0 9000 4000 12000 5000 - -",
        "0 3000 4000 - - - - refused",
        "1 - 4000 16000 - - -",
    ]
    assert lines[-1].endswith("0 oversized, 1 borrowing")
    print_top(nodes(node("a", 16000), holding("fixed", 0), page=page), [], [])
    assert "borrow" not in capsys.readouterr().out.lower()

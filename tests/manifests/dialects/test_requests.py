"""What each way of asking is given."""

import json

import pytest

from tests.support.builders.objects import GRANTS, HAMI_ALLOCATED, container, granted, node, pod
from tests.support.planning import plan


@pytest.mark.parametrize(
    ("limits", "mib", "cores"),
    [
        ({"gpu": 1}, 81000, 100),
        ({"gpu": 1, "mem": 3000}, 3000, 0),
        ({"mem": 3000}, 3000, 0),
        ({"cores": 30}, 81000, 30),
        ({"percent": 100}, 81000, 100),
        ({"percent": 10}, 8100, 0),
        ({"gpu": 1, "mem": 0}, 81000, 0),
        ({"gpu": 1, "cores": 0}, 81000, 0),
        ({"mem": 3000, "cores": 100}, 3000, 100),
        ({"mem": 3000, "cores": 250}, 3000, 100),
        ({"mem": 3000, "percent": 50}, 3000, 0),
        ({"mem": "16k"}, 16000, 0),
        ({"mem": "16Gi"}, 16384, 0),
        ({"mem": "1.5Gi"}, 1536, 0),
        ({"mem": "16G"}, 15259, 0),
    ],
)
def test_hami_resources(limits, mib, cores):
    assert plan(node("a", 81000), pod("p", **limits)).grants("p") == [("GPU-a-0", mib, cores)]


@pytest.mark.parametrize("limits", [{}, {"gpu": 0, "mem": 3000}, {"nvidia.com/priority": 1}])
def test_pods_that_ask_for_no_card(limits):
    placed = plan(node("a", 16000), pod("p", **limits)).placed["p"]
    assert (placed["containers"], placed["annotations"]) == ({}, {})


def test_a_request_counts_where_there_is_no_limit():
    asking = pod("p", {"name": "main", "resources": {"requests": {"nvidia.com/gpumem": 500}}})
    assert plan(node("a", 16000), asking).grants("p") == [("GPU-a-0", 500, 0)]


@pytest.mark.parametrize(
    ("annotations", "grants"),
    [
        ({"gpu-fraction": "0.5"}, [("GPU-a-0", 23034, 0)]),
        ({"gpu-fraction": ".3"}, [("GPU-a-0", 13820, 0)]),
        ({"gpu-fraction": "1e-9"}, [("GPU-a-0", 1, 0)]),
        ({"gpu-memory": "2000"}, [("GPU-a-0", 2000, 0)]),
        ({"gpu-memory": "9", "gpu-fraction-num-devices": "2"}, [("GPU-a-0", 9, 0), ("GPU-a-1", 9, 0)]),
    ],
)
def test_kai_fractions(annotations, grants):
    assert plan(node("a", 46068, 46068), pod("p", annotations=annotations)).grants("p") == grants


@pytest.mark.parametrize(("named", "gets_it"), [(None, "first"), ("second", "second"), ("setup", "setup")])
def test_a_fraction_goes_to_the_named_container_or_the_first_app(named, gets_it):
    annotations = {"gpu-fraction": "0.5"} | ({"gpu-fraction-container-name": named} if named else {})
    asking = pod("p", container("first"), container("second"), init=[container("setup")], annotations=annotations)
    assert list(plan(node("a", 16000), asking).placed["p"]["containers"]) == [gets_it]


def test_the_card_goes_to_the_container_that_asked_not_the_proxy_before_it():
    llama = container("llamacpp", gpu=1, mem=8000, cores=30)
    placed = plan(node("a", 24000), pod("chat", container("linkerd-proxy"), llama, container("mesh-agent"))).placed[
        "chat"
    ]
    expected = {"llamacpp": [{"uuid": "GPU-a-0", "memory_mib": 8000, "cores": 30}]}
    assert placed["containers"] == expected
    assert json.loads(placed["annotations"][GRANTS]) == {"version": 1, "containers": expected}
    assert placed["annotations"][HAMI_ALLOCATED] == ";GPU-a-0,NVIDIA,8000,30:;;"


def test_hami_record_lists_init_containers_first():
    placed = plan(node("a", 16000), pod("p", container(mem=100), init=[container("setup")])).placed["p"]
    assert placed["annotations"][HAMI_ALLOCATED] == ";GPU-a-0,NVIDIA,100,0:;"


def test_a_binding_overwrites_a_record_copied_from_another_pod():
    copied = granted("p", "a-0", 9000)["metadata"]["annotations"]
    annotations = plan(node("a", 16000), pod("p", annotations=copied)).placed["p"]["annotations"]
    assert json.loads(annotations[GRANTS])["containers"] == {}
    assert annotations[HAMI_ALLOCATED] == ";"


@pytest.mark.parametrize(
    ("annotations", "limits", "named"),
    [
        *(
            ({"gpu-fraction": text}, {}, "gpu-fraction")
            for text in ("half", "1", "0", "-0.5", "NaN", "500m", "", "1/2")
        ),
        ({"gpu-memory": "2Gi"}, {}, "gpu-memory"),
        ({"gpu-memory": "0"}, {}, "gpu-memory"),
        ({"gpu-memory": "10", "gpu-fraction": "0.5"}, {}, "together"),
        ({"gpu-fraction": "0.5"}, {"gpu": 1}, "nvidia.com/gpu"),
        ({"gpu-fraction": "0.5"}, {"mem": 100}, "both"),
        ({"gpu-fraction-num-devices": "2"}, {}, "gpu-fraction-num-devices"),
        ({"gpu-fraction": "0.5", "gpu-fraction-container-name": "nobody"}, {}, "nobody"),
        ({}, {"percent": 101}, "gpumem-percentage"),
        ({}, {"gpu": "0.5"}, "whole number"),
        ({}, {"mem": "8GB"}, "nvidia.com/gpumem"),
        ({}, {"mem": -1}, "nvidia.com/gpumem"),
        ({}, {"cpu": "1e99"}, "cpu"),
        ({"hami.io/gpu-scheduler-policy": "binpak"}, {"gpu": 1}, "binpak"),
        ({"hami.io/node-scheduler-policy": "tight"}, {"gpu": 1}, "binpack, spread"),
        ({"hami.io/device-scoring-weights": "slot=1,core=1"}, {"gpu": 1}, "device-scoring-weights"),
        ({"nvidia.com/numa-bind": "yes"}, {"gpu": 1}, "numa-bind"),
        ({"nvidia.com/vgpu-mode": "turbo"}, {"gpu": 1}, "vgpu-mode"),
    ],
)
def test_a_malformed_request_stops_only_its_own_pod(annotations, limits, named):
    good = pod("good", annotations={"gpu-fraction": "0.5"})
    result = plan(node("a", 16000), pod("bad", annotations=annotations, **limits), good)
    assert result.pending["bad"]["reason"] == "InvalidRequest"
    assert named in result.why("bad")
    assert result.grants("good") == [("GPU-a-0", 8000, 0)]


@pytest.mark.parametrize(
    ("name", "model", "matches"),
    [
        ("h20", "NVIDIA H20", True),
        ("h20", "NVIDIA H200", False),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A10", "NVIDIA A10G", True),
        ("a100 sxm4", "NVIDIA A100-SXM4-80GB", True),
        ("Tesla-T4", "NVIDIA-Tesla T4", True),
        ("100", "NVIDIA A100", True),
        ("00", "NVIDIA A100", False),
        ("A.00", "NVIDIA A100", False),
        (" L4 , A100 ", "NVIDIA A100", True),
    ],
)
def test_model_names(name, model, matches):
    use = pod("use", mem=1, annotations={"nvidia.com/use-gputype": name})
    avoid = pod("avoid", mem=1, annotations={"nvidia.com/nouse-gputype": name})
    assert list(plan(node("a", 16000, model=model), use, avoid).placed) == ["use" if matches else "avoid"]


def test_an_h20_pod_waits_rather_than_take_an_h200():
    pods = [pod(f"p-{n}", gpu=1, annotations={"nvidia.com/use-gputype": "h20"}) for n in range(2)]
    result = plan(node("a", 141000, model="NVIDIA H200"), node("b", 96000, model="NVIDIA H20"), *pods)
    assert (result.node("p-0"), list(result.pending)) == ("b", ["p-1"])


def test_uuids_choose_cards_and_exclusion_wins():
    annotations = {"nvidia.com/use-gpuuuid": "GPU-a-1, GPU-a-2", "nvidia.com/nouse-gpuuuid": "GPU-a-1"}
    assert plan(node("a", 16000, 16000, 16000), pod("p", mem=1, annotations=annotations)).cards("p") == ["a-2"]


def test_blank_annotations_constrain_nothing():
    keys = (
        "nvidia.com/use-gputype",
        "nvidia.com/nouse-gpuuuid",
        "nvidia.com/vgpu-mode",
        "hami.io/gpu-scheduler-policy",
    )
    assert "p" in plan(node("a", 16000), pod("p", mem=1, annotations=dict.fromkeys(keys, " "))).placed

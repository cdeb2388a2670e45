"""A limit holds, or the container does not start, or Aliquot says that it does not hold."""

import pytest

from aliquot.manifests.dialects import native
from tests.node.checks import NOT_ENFORCED, REFUSED, doctor_says, scrape_until
from tests.node.pods import OPTED_OUT, SHIM, pod, sleeping, until, working
from tests.node.rig.toolkit import UUIDS
from tests.support.builders.objects import GRANTS
from tests.support.programs.release import namespace

EVERY_CARD = {"NVIDIA_VISIBLE_DEVICES": "all"}  # as in most CUDA images
UNDER_NVIDIA = {"runtimeClassName": "nvidia"}
WITHOUT_PRELOAD = """
import ctypes, os, sys
while ctypes.CDLL(None).umount(b"/etc/ld.so.preload") == 0:
    pass
os.execv(sys.executable, [sys.executable, "/workload.py", *sys.argv[1:]])
"""


@pytest.fixture
def set_cdi(node):
    def set_to(value):
        node.machine.run(f"sed -i '/^enable_cdi/s/=.*/= {value}/' /etc/containerd/config.toml")
        node.machine.run("systemctl restart containerd")

    yield set_to
    set_to("true")


def test_with_cdi_off_a_gpu_container_does_not_start(node, pods, set_cdi):
    set_cdi("false")
    pods.create(pod("chat", working(does={"takes": 13600}, env=EVERY_CARD, gpu=1, mem=1000), spec=UNDER_NVIDIA))
    pods.event("chat", "Failed", native.CDI_DISABLED_PATH)
    pods.event("chat", "GpuRefused", "CdiDisabled")
    assert "running" not in pods.status("chat")["state"]
    assert node.machine.driver(f"sum(map(driver.used_bytes, {UUIDS}))") == "0"
    assert doctor_says(node, "CDI") == 1


def test_a_pod_that_asks_for_no_gpu_sees_none(pods):
    pods.start(pod("web", working(env=EVERY_CARD), spec=UNDER_NVIDIA))
    seen = pods.report("web")
    assert (seen["cards"], seen["devices"]) == ([], [])


@pytest.fixture
def frozen_webhook(node):
    """It takes connections and never answers, which is slower for the API server than a webhook that is gone."""
    with node.machine.frozen("webhook"):
        yield


def test_while_the_webhook_is_down_only_gpu_pods_are_refused(pods, frozen_webhook):
    pods.start(pod("web", sleeping()))
    with pytest.raises(AssertionError, match="failed calling webhook"):
        pods.create(pod("chat", sleeping(gpu=1, mem=1000)))


def test_a_pod_that_uses_a_card_with_no_grant_is_reported(node, pods):
    pods.start(pod("stray", working(does={"takes": 100}, env=EVERY_CARD), labels=OPTED_OUT, spec=UNDER_NVIDIA))
    assert pods.report("stray")["cards"] == list(UUIDS)
    pods.event("stray", "GpuLimitNotEnforced", "NoGrant")
    scrape_until(node, lambda page: page.by("uuid", NOT_ENFORCED, pod="stray") == dict.fromkeys(UUIDS, 1))
    assert doctor_says(node, "default/stray") == 1


def test_a_gpu_process_without_the_shim_is_reported(node, pods):
    unmounting = {"command": ["python", "-c", WITHOUT_PRELOAD], "securityContext": {"privileged": True}}
    own_card = {"CUDA_VISIBLE_DEVICES": UUIDS[0]}
    pods.start(pod("bare", working(does={"takes": 500}, env=own_card, fields=unmounting, gpu=1, mem=1000), card=0))
    assert SHIM not in pods.report("bare")["libraries"]
    pods.event("bare", "GpuLimitNotEnforced", "NoShim")
    scrape_until(node, lambda page: page.by("pod", NOT_ENFORCED, reason="NoShim") == {"bare": 1})
    assert doctor_says(node, "default/bare") == 1

    pods.delete("bare")
    until(lambda: node.aliquot("doctor")[0] == 0)


def test_a_pod_that_waits_for_a_grant_holds_no_card(node, pods):
    node.cluster.request("POST", "/api/v1/namespaces", namespace("gpu-operator"), allow=[409])
    pods.start(*(pod(f"slice-{card}", sleeping(gpu=1, mem=3000), card=card) for card in (0, 1)))
    pods.create(
        pod("validator", sleeping(gpu=1), namespace="gpu-operator", on="gpu"),
        pod("opted-out", sleeping(gpu=1), labels=OPTED_OUT),
    )
    pods.event("validator", "GpuRefused", "NoGrant")
    pods.event("opted-out", "GpuNotGranted", "no card of gpu has room")

    cards = node.aliquot("top")[1]["cards"]
    assert [(card["granted_mib"], "overfilled" in card["flags"]) for card in cards] == [(3000, False)] * 2
    why = node.aliquot("why", "gpu-operator/validator")[1]
    assert "grant" in why["message"]
    doctor_says(node, "gpu-operator/validator", statuses=("warning", "failed"))
    pods.start(pod("large", sleeping(gpu=1, mem=13000), card=0))

    # Outside the exempt namespaces, a pod that gets no card does not stay.
    pods.event("opted-out", "SentBack", "schedulerName: aliquot")
    pods.delete("slice-1")
    until(lambda: GRANTS in pods.get("validator")["metadata"].get("annotations", {}))
    until(lambda: "running" in pods.status("validator")["state"])
    until(lambda: "opted-out" not in node.cluster.pods())


@pytest.fixture
def state_on_overlayfs(node):
    node.machine.run("""
        cd /srv && mkdir -p lower upper work state
        mountpoint -q state || mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay state
    """)
    node.helm("upgrade", "--set=agent.stateDir=/srv/state")
    node.wait_until_ready()
    yield "/srv/state"
    node.helm("upgrade")


def test_processes_share_one_limit_when_the_state_is_on_overlayfs(state_on_overlayfs, node, pods):
    pods.start(pod("train", working(does={"takes": 800, "workers": 3}, gpu=1, mem=1000)))
    assert sorted(each["errors"] for each in pods.reports("train", count=3)) == [[], REFUSED, REFUSED]
    assert node.machine.run(f"stat --file-system --format=%T {state_on_overlayfs}/pods/*/main/usage") == "overlayfs\n"

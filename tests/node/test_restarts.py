"""What an upgrade, a restart of the kubelet and a reboot do to GPU pods."""

import time

from tests.node.checks import REFUSED, scrape_until
from tests.node.pods import pod, sleeping, until, with_gpu_init, working
from tests.node.restarts import ADMISSION_ERROR, restart_kubelet, wait_for_admission
from tests.node.rig.machine import PATIENCE
from tests.node.rig.node import is_ready
from tests.support.builders.objects import workload
from tests.support.rig import MIB, USED


def test_an_upgrade_of_the_agent_fails_no_pod(node, pods):
    pods.start(pod("before", working(does={"takes": 1000}, gpu=1, mem=1000)))
    old = node.agent()["metadata"]["uid"]
    node.helm("upgrade", "--set=agent.resources.requests.cpu=51m")
    arrived, deadline = [], time.monotonic() + PATIENCE
    while not any(each["metadata"]["uid"] != old and is_ready(each) for each in node.own_pods("agent")):
        assert time.monotonic() < deadline
        arrived.append(f"during-{len(arrived)}")
        pods.create(pod(arrived[-1], sleeping(gpu=1, mem=100)))
        time.sleep(2 * len(arrived))  # most arrive as the old agent leaves

    assert len(arrived) > 1
    pods.wait_until_running(*arrived)
    assert pods.is_undisturbed("before")
    scrape_until(node, lambda page: page.one(USED, pod="before") == 1000 * MIB)


def test_a_kubelet_restart_leaves_running_containers_alone(node, pods):
    pods.start(pod("before", working(does={"takes": 1000}, gpu=1, mem=1000)))
    restart_kubelet(node)
    node.wait_until_ready()
    pods.start(pod("after", working(does={"takes": 2000}, gpu=1, mem=2000)))
    scrape_until(node, lambda page: page.by("pod", USED) == {"before": 1000 * MIB, "after": 2000 * MIB})
    assert pods.is_undisturbed("before")


def test_a_restarted_kubelet_that_is_ahead_of_the_agent_fails_only_pods_with_a_finished_gpu_container(node, pods):
    """The kubelet admits each pod again, and excuses only running containers. race.py measures how often it wins."""
    pods.start(with_gpu_init("prepared"), pod("plain", sleeping(gpu=1, mem=1000)))
    with node.machine.frozen("agent"):
        node.machine.run("systemctl restart kubelet")
        wait_for_admission(node)
    until(lambda: pods.get("prepared")["status"].get("reason") == ADMISSION_ERROR)
    node.wait_until_ready()
    until(lambda: pods.is_undisturbed("plain"))
    until(lambda: sum(card["granted_mib"] for card in node.aliquot("top")[1]["cards"]) == 1000)


def test_a_reboot_fails_gpu_pods_and_their_controller_replaces_them(node, pods):
    """The kubelet admits its pods before the agent, which is one of them, can register."""
    labels = {"app": "serve"}
    template = pod("serve", working(does={"takes": 1001}, gpu=1, mem=1000), labels=labels)
    deployment = workload("Deployment", "serve", template, selector={"matchLabels": labels})
    deployment["metadata"]["namespace"] = "default"
    pods.create(deployment)
    pods.start(pod("bare", sleeping(gpu=1, mem=1000)), pod("no-gpu", sleeping()))

    def replicas():
        return {name: each for name, each in node.cluster.pods().items() if name.startswith("serve-")}

    (first,) = until(lambda: [name for name, each in replicas().items() if is_ready(each)])
    node.machine.reboot()
    until(lambda: pods.get("bare")["status"].get("reason") == ADMISSION_ERROR, PATIENCE)
    (second,) = until(lambda: [name for name, each in replicas().items() if is_ready(each) and name != first], PATIENCE)

    assert pods.report(second)["errors"] == REFUSED
    outcomes = {name: each["status"].get("reason") for name, each in replicas().items()}
    assert outcomes == {first: ADMISSION_ERROR, second: None}
    assert "running" in pods.status("no-gpu")["state"]

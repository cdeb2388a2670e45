"""What becomes of pods when the agent is replaced, the kubelet restarts, or the node reboots."""

import signal
import time

from tests.support.builders.objects import pod
from tests.support.cluster import eventually
from tests.support.rig import working


def outcomes(rig):
    return {name: each["status"].get("reason", each["status"]["phase"]) for name, each in rig.cluster.pods().items()}


def with_and_without_an_init_container(rig):
    main, init = working(takes=100, gpu=1), working("warm", takes=100, seconds=0.2, gpu=1)
    rig.cluster.create(
        rig.granting(pod("plain", main), main=[(0, 100, 0)]),
        rig.granting(pod("with-init", main, init=[init]), warm=[(0, 100, 0)], main=[(0, 100, 0)]),
    )
    eventually(lambda: set(outcomes(rig).values()) == {"Running"})


def test_an_agent_that_is_leaving_waits_for_a_bound_pod_to_be_admitted(make_rig):
    rig = make_rig()
    rig.start_agent()
    rig.cluster.create(rig.granting(pod("bound", gpu=1), main=[(0, 100, 0)]))
    rig.agent.process.send_signal(signal.SIGTERM)
    eventually(lambda: rig.published().get("accepting") is False)
    time.sleep(9)  # longer than it stays for Bindings that are on their way
    rig.start_kubelet()
    assert rig.agent.process.wait(60) == 0
    assert [container for _, container, _ in rig.devices.given] == ["main"]


def test_a_kubelet_restart_fails_no_pod_if_the_agent_registers_first(rig):
    with_and_without_an_init_container(rig)
    rig.restart_kubelet()
    assert outcomes(rig) == {"plain": "Running", "with-init": "Running"}


def test_a_kubelet_restart_with_no_agent_fails_the_pods_with_a_gpu_container_that_is_not_running(rig):
    with_and_without_an_init_container(rig)
    rig.kill_agent()
    rig.restart_kubelet()
    assert outcomes(rig) == {"plain": "Running", "with-init": "UnexpectedAdmissionError"}


def test_a_reboot_fails_every_gpu_pod_and_the_node_then_takes_new_ones(rig):
    """The agent is a pod too, so it registers only after the kubelet has admitted the others."""
    with_and_without_an_init_container(rig)
    rig.stop_kubelet()
    rig.kill_agent()
    rig.restart_kubelet()
    rig.start_kubelet()
    eventually(lambda: set(outcomes(rig).values()) == {"UnexpectedAdmissionError"})
    rig.start_agent()
    rig.cluster.create(rig.granting(pod("again", working(takes=100, gpu=1)), main=[(0, 16000, 0)]))
    rig.wait_for_use(again=100)
    eventually(lambda: len(list((rig.state / "pods").iterdir())) == 1)

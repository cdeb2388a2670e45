"""`aliquot resize` with the real scheduler, agent and shim, on the sandbox's stand-in node."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from aliquot.agent.host.libraries import shim_environment, shim_library
from aliquot.sandbox import proc_folder
from aliquot.selftest.cuda import CudaError
from aliquot.selftest.worker import Worker
from tests.support.builders.ceilings import elastic
from tests.support.builders.objects import GRANTS, pod
from tests.support.cluster import PODS, eventually
from tests.support.planning import command, run
from tests.support.rig import LIMIT, MIB, working

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent is for Linux")


@pytest.fixture
def rig(make_rig):
    """One card of 16000 MiB."""
    rig = make_rig(cards=1)
    rig.start_agent()
    rig.start_kubelet()
    return rig


@pytest.fixture
def begin(cluster):
    """Start a resize, and give a function that waits for its exit status and all that it printed."""
    started = []

    def begin(*arguments):
        line = command("resize", *arguments, "--kubeconfig", cluster.kubeconfig)
        started.append(process := subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return lambda: (process.wait(120), process.stdout.read())

    yield begin
    for process in started:
        with process:
            process.kill()


def record(cluster, name):
    return json.loads(cluster.pod(name)["metadata"]["annotations"][GRANTS])


def limit(rig, name):
    return rig.limits_in(rig.files(name) / "policy")[rig.uuids[0]]


def event(cluster, name, reason):
    return eventually(lambda: [text for found, text in cluster.events(name) if found == reason])[0]


def test_a_slice_grows_and_shrinks_once_its_use_fits(rig, start_scheduler, begin):
    cluster, card = rig.cluster, rig.uuids[0]
    start_scheduler(cluster)
    cluster.create(
        pod("chat", working(takes=6000, workers=2, gpu=1, mem=7000, cores=20)), pod("other", gpu=1, mem=4000)
    )
    rig.wait_for_use(chat=6000, other=0)

    grown = run("resize", "default/chat", "--memory=10Gi", "--cores=40", "-ojson", "--kubeconfig", cluster.kubeconfig)
    assert json.loads(grown.stdout) == {
        "pod": "default/chat",
        "container": "main",
        "state": "Done",
        "message": f"main gets 10240 MiB and 40% of {card}",
        "cards": [{"uuid": card, "memory_mib": 10240, "cores": 40}],
    }
    assert (grown.returncode, limit(rig, "chat")) == (0, 10240)
    rig.scrape_until(lambda page: page.by("pod", LIMIT)["chat"] == 10240 * MIB)
    assert "10240 MiB" in event(cluster, "chat", "GpuResized")

    status, printed = begin("chat", "--memory=12001")()
    assert (status, "can have at most 12000 MiB" in printed) == (1, True)
    assert "12001 MiB" in event(cluster, "chat", "GpuResizeRefused")

    shrinking = begin("chat", "--memory=3500")
    cluster.create(pod("next", working(takes=8500, gpu=1, mem=8500)))
    assert "held 6000 MiB" in event(cluster, "chat", "GpuResizeWaiting")
    cluster.condition("next", "GpuMemory")
    assert limit(rig, "chat") == 10240
    os.kill(rig.pids("chat")[-1], signal.SIGKILL)  # one of its two workers
    assert shrinking()[0] == 0
    rig.wait_for_use(chat=3000, other=0, next=8500)
    assert (limit(rig, "chat"), rig.is_undisturbed("chat")) == (3500, True)

    cluster.request("PATCH", f"{PODS}/chat", {"metadata": {"annotations": {"gpu-memory": "9000"}}})
    assert event(cluster, "chat", "GpuAnnotationIgnored").startswith("the edit of gpu-memory has no effect")
    assert [reason for reason, _ in cluster.events("chat")].count("GpuAnnotationIgnored") == 1
    cluster.create(pod("huge", gpu=2))
    assert "has no node yet" in begin("huge", "--cores=1")()[1]


def test_growth_takes_borrowed_memory_back_and_a_borrower_can_make_its_own_safe(rig, start_scheduler, begin):
    cluster = rig.cluster
    start_scheduler(cluster)
    cluster.create(
        elastic(pod("safe", working(takes=3000, gpu=1, mem=1000)), 3500),
        elastic(pod("greedy", working(takes=8000, gpu=1, mem=1000), spec={"restartPolicy": "Never"})),
        pod("owner", working(takes=100, gpu=1, mem=1000)),
    )
    rig.wait_for_use(safe=3000, greedy=8000, owner=100)

    def can_take(name, mib):
        """Whether one more process of the container can allocate that much."""
        files = rig.files(name)
        variables = shim_environment(files / "policy", files / "usage", shim_library())
        with Worker(os.environ | rig.driver.environment() | variables, sys.stderr) as worker:
            proc_folder.enter(rig.host.runtime.proc_root, worker.pid, rig.cgroup(name))
            with suppress(CudaError):
                worker.ask("use", 0)  # its context takes memory too
                return bool(worker.ask("allocate", mib * MIB))
            return False

    assert begin("safe", "--memory=4000")()[0] == 0  # past its ceiling
    assert (can_take("safe", 990), can_take("safe", 1010), rig.is_undisturbed("greedy")) == (True, False, True)
    assert begin("safe", "--memory=3000")()[0] == 0  # and below it again
    eventually(lambda: can_take("safe", 490))
    assert not can_take("safe", 510)

    assert begin("owner", "--memory=12000")()[0] == 0
    assert (can_take("owner", 11890), rig.driver.denials(rig.uuids[0]), rig.is_undisturbed("safe")) == (True, 0, True)
    assert "default/owner (container main)" in event(cluster, "greedy", "GpuBorrowerStopped")


def test_a_resize_outlives_the_scheduler_and_the_agent_at_each_step(rig, proxy, start_scheduler, begin):
    cluster = rig.cluster
    cluster.create(rig.granting(pod("chat", working(takes=1000, gpu=1, mem=4000)), main=[(0, 4000, 0)]))
    rig.wait_for_use(chat=1000)
    rig.kill_agent()

    # The first scheduler is killed while its answer is on the way, and the second once it has answered.
    first = start_scheduler(proxy, "--lease-seconds=3")
    eventually(lambda: "aliquot.io/marks" in cluster.pod("chat")["metadata"]["annotations"])
    answer = proxy.inject(f"PATCH {PODS}/chat", hold=True, status=500)
    growing = begin("chat", "--memory=12000")
    assert answer.reached.wait(60)
    first.child.stop(patience=0)
    second = start_scheduler(cluster, "--lease-seconds=3")
    eventually(lambda: "resize" in record(cluster, "chat"))
    second.child.stop(patience=0)
    assert (cluster.promised_mib().total(), limit(rig, "chat")) == (12000, 4000)

    # The agent is killed once it has applied it, and its report is lost.
    report = proxy.inject(f"PATCH {PODS}/chat", status=500, times=1000)
    rig.start_agent(kubeconfig=proxy.kubeconfig)
    assert report.reached.wait(60)
    rig.kill_agent()
    rig.start_agent()

    cluster.create(pod("next", gpu=1, mem=4001))
    start_scheduler(cluster, "--lease-seconds=3")
    assert growing()[0] == 0
    cluster.condition("next", "GpuMemory")
    assert (limit(rig, "chat"), "resize" in record(cluster, "chat"), rig.is_undisturbed("chat")) == (12000, False, True)

    status, printed = begin("chat", "--memory=999", "--timeout=1s")()
    assert (status, "The request stands" in printed) == (1, True)
    event(cluster, "chat", "GpuResizeWaiting")
    assert (begin("chat", "--memory=12000")()[0], "resize" in record(cluster, "chat")) == (0, False)

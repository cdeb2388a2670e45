"""The mark of idle pods, from the real agent and real processes. A process that is stopped launches no kernel."""

import os
import signal
import sys

from aliquot.agent.host import libraries
from aliquot.cluster.usage.still_idle import why_not_idle
from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.model.nodes import Node
from aliquot.sandbox.children import Child
from tests.support.builders.objects import pod
from tests.support.cluster import eventually
from tests.support.rig import BUSY, NODE, call, working

MARK, FLAG = "aliquot.io/idle-since", "--idle-seconds=2"
ONE_LONG_KERNEL = """
import os, pathlib, sys
from aliquot.sandbox import proc_folder
from aliquot.selftest.cuda import Cuda
proc_folder.enter(pathlib.Path(sys.argv[1]), os.getpid(), sys.argv[2])
cuda = Cuda()
cuda.use(0)
cuda.spin(600)
cuda.synchronize()
"""


def start_one_long_kernel(rig, name, card):
    """Run it under the shim, as a process of that pod's container."""
    command = [sys.executable, "-c", ONE_LONG_KERNEL, str(rig.host.runtime.proc_root), rig.cgroup(name)]
    files = rig.files(name)
    shim = libraries.shim_environment(files / "policy", files / "usage", libraries.shim_library())
    environment = os.environ | rig.driver.environment(visible=[rig.uuids[card]]) | shim
    return Child("long", command, rig.host.folder, environment)


def test_the_mark_follows_kernels_also_across_a_killed_agent(make_rig, request):
    def marks():
        annotations = {name: each["metadata"]["annotations"] for name, each in rig.cluster.pods().items()}
        return {name: each[MARK] for name, each in annotations.items() if MARK in each}

    def send(name, number):
        for pid in rig.pids(name):
            os.kill(pid, number)

    async def ask(name, *at_least):
        node = Node(NODE, {}, (), rig.node()["metadata"]["labels"])
        async with connect(Target(str(rig.cluster.kubeconfig))) as api:
            return await why_not_idle(api, node, f"default/{name}", *at_least)

    rig = make_rig()
    rig.start_agent(FLAG)
    rig.start_kubelet()
    busy = {"quiet": None, "busy": 30, "wakes": 30, "escapes": None}
    pods = (pod(name, working(takes=100, busy=percent, gpu=1)) for name, percent in busy.items())
    rig.cluster.create(*(rig.granting(each, main=[(0, 1000, 0)]) for each in pods))
    rig.cluster.create(rig.granting(pod("long", working(takes=100, gpu=1)), main=[(1, 1000, 0)]))
    rig.wait_for_use(**dict.fromkeys([*busy, "long"], 100))
    request.addfinalizer(start_one_long_kernel(rig, "long", card=1).stop)
    rig.scrape_until(lambda page: all(page.by("pod", BUSY).get(name) for name in ("wakes", "busy", "long")))
    send("wakes", signal.SIGSTOP)
    eventually(lambda: marks().keys() == {"quiet", "wakes", "escapes"})
    assert call(ask("quiet")) is None
    assert "no longer" in call(ask("busy"))
    assert "no longer" in call(ask("quiet", 3600))
    with rig.unshimmed(0, 100, cgroup=rig.cgroup("escapes")):
        eventually(lambda: "escapes" not in marks())
        rig.delete("escapes")
    assert marks().keys() == {"quiet", "wakes"}
    untouched = rig.cluster.pod("quiet")["metadata"]

    rig.kill_agent()
    send("wakes", signal.SIGCONT)
    assert "cannot confirm" in call(ask("wakes"))
    assert "wakes" in marks()
    rig.start_agent(FLAG)  # it returns once the node accepts pods again
    assert marks().keys() == {"quiet"}
    assert rig.cluster.pod("quiet")["metadata"] == untouched

"""Borrowing and resizing with the real scheduler, agent and shim, on the sandbox's stand-in node."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from aliquot.agent.host.libraries import shim_environment, shim_library
from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import pod
from tests.support.cluster import eventually
from tests.support.elastic_cases import CASES, ELASTIC, NO_RESTART, QUEUE, can_allocate, event, wait_for
from tests.support.planning import run
from tests.support.rig import USED, working

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent is for Linux")

JOIN_CONTAINER = """
import atexit, os, pathlib, shutil, sys
from aliquot.sandbox import proc_folder
proc_folder.enter(pathlib.Path(sys.argv[1]), os.getpid(), sys.argv[2])
atexit.register(shutil.rmtree, f"{sys.argv[1]}/{os.getpid()}")
"""


class Site:
    def __init__(self, rig, start_scheduler, folder):
        self.cluster, self.card, self.create, self.until = rig.cluster, rig.uuids[0], rig.cluster.create, eventually
        self.scrape_until, self.status, self.is_undisturbed = rig.scrape_until, rig.status, rig.is_undisturbed
        self.log = folder / "main.log"  # of the processes that `run_python` starts
        self._rig, self._shim = rig, folder / shim_library().name
        self._shim.symlink_to(shim_library())  # its own path may have a space, which the loader cannot take
        self._start_scheduler = lambda **options: start_scheduler(rig.cluster, "--lease-seconds=5", **options)
        self._scheduler = self._start_scheduler()

    def pod(self, name, mib, *, takes, workers=0, annotations=None, **rest):
        main = working(takes=takes * max(workers, 1), workers=workers or None, gpu=1, mem=mib)
        return pod(name, main, annotations={"nvidia.com/use-gpuuuid": self.card} | (annotations or {}), **rest)

    def start(self, *pods):
        for each in self.create(*pods):
            eventually(lambda each=each: "running" in self.status(each["metadata"]["name"])["state"])

    def aliquot(self, *arguments):
        done = run(*arguments, "--output=json", f"--kubeconfig={self.cluster.kubeconfig}")
        print(done.stderr)
        return done.returncode, json.loads(done.stdout)

    def run_python(self, name, script):
        """As `kubectl exec` would."""
        rig, files = self._rig, self._rig.files(name)
        variables = rig.driver.environment([self.card]) | shim_environment(
            files / "policy", files / "usage", self._shim
        )
        command = [sys.executable, "-c", JOIN_CONTAINER + script, rig.host.runtime.proc_root, rig.cgroup(name)]
        with self.log.open("a") as log:
            return subprocess.check_output(command, env=os.environ | variables, stderr=log, text=True, timeout=120)

    def kill_a_worker(self, name):
        """The container's first process leads its group."""
        os.kill(next(pid for pid in self._rig.pids(name) if os.getpgid(pid) != pid), signal.SIGKILL)

    @contextmanager
    def agent_frozen(self):
        self._rig.agent.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._rig.agent.process.send_signal(signal.SIGCONT)

    def kill_scheduler(self):
        self._scheduler.child.stop(patience=0)
        self._scheduler = self._start_scheduler(role=None)


@pytest.fixture
def site(rig, start_scheduler, tmp_path):
    rig.cluster.define(queue_definition())
    rig.cluster.create(QUEUE)
    return Site(rig, start_scheduler, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_in_the_sandbox(case, site, rig):
    case(site)
    assert rig.driver.denials(site.card) == 0


def test_a_wait_that_outlasts_the_agent_is_told_though_the_pod_has_finished_by_its_return(site, rig, tmp_path):
    rig.kill_agent()
    rig.start_agent("--grant-wait-seconds=1")
    site.start(site.pod("owner", 8000, takes=100, annotations=ELASTIC, spec=NO_RESTART))
    site.start(site.pod("spiky", 2000, takes=14000, annotations=ELASTIC))
    wait_for(site, USED, owner=100, spiky=14000)
    [first] = rig.pids("owner")
    rig.kill_agent()
    assert not can_allocate(site, "owner", 7890)
    os.kill(first, signal.SIGUSR1)  # it ends as if by an error of its own
    eventually(lambda: site.cluster.pod("owner")["status"]["phase"] == "Failed")
    rig.start_agent()
    assert "once so far: the request was inside its grant of 8000 MiB" in event(site, "owner", "GpuMemoryNotReturned")

    (evidence := tmp_path / "evidence").mkdir()
    (evidence / "pod.json").write_text(json.dumps(site.cluster.pod("owner")))
    site.log.rename(evidence / "main.log")
    report = json.loads(run("diagnose", "default/owner", "--evidence", evidence, "--output=json").stdout)
    assert [name for name, each in report["hypotheses"].items() if each["verdict"] == "supported"] == ["memory_lent"]

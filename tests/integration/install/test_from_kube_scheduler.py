"""The commands of docs/from-kube-scheduler.md, forward and back, beside a real kube-scheduler."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import ryaml

from tests.support.builders.objects import GRANTS, labelled_node, owned_by, pod, workload
from tests.support.cluster import PODS, eventually
from tests.support.planning import run
from tests.support.programs.peer import kube_scheduler
from tests.support.programs.release import Release, helm
from tests.support.rig import NODE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent is for Linux")

GUIDE = (Path(__file__).parents[3] / "docs" / "from-kube-scheduler.md").read_text()
PLAIN = {"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 0}
PLUGIN = "nvidia-device-plugin-daemonset"


def test_each_step_does_what_it_says_and_can_be_undone(programs, tmp_path):
    blocks = iter(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL))

    def next_commands():
        """Run the page's next block, and return what its last command printed."""
        for line in re.split(r"\n(?! )", next(blocks).replace("TEAM", "default").replace("NODE", "old").strip()):
            program, *arguments = [*shlex.split(line), f"--kubeconfig={cluster.kubeconfig}"]
            if program == "aliquot":
                done = run(*arguments)
            else:
                done = subprocess.run([programs / program, *arguments], capture_output=True, text=True, timeout=60)
            assert done.returncode == 0, (line, done.stdout, done.stderr)
        return done.stdout

    def scheduler_of(name):
        """Of a new whole-card pod, once it is bound to the plugin's node."""
        cluster.create(owned_by(pod(name, gpu=1, spec=PLAIN), "Team", "ml", "example.com/v1"))
        assert eventually(lambda: cluster.pod(name)["spec"].get("nodeName")) == "old"
        return cluster.pod(name)["spec"]["schedulerName"]

    def daemons():
        pods = cluster.request("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Dold")["items"]
        owners = (
            each["metadata"]["ownerReferences"][0] for each in pods if "deletionTimestamp" not in each["metadata"]
        )
        return {owner["name"] for owner in owners if owner["kind"] == "DaemonSet"}

    with Release(programs, tmp_path) as release:
        values = tmp_path / "values.json"
        values.write_text(json.dumps(ryaml.loads(re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1])))
        release.start("-f", values)
        cluster = release.cluster
        cluster.request("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"unschedulable": True}})  # it holds Aliquot's pods
        old = labelled_node("old", 4)
        old["metadata"]["labels"]["kubernetes.io/os"] = "linux"
        cluster.create(old)
        release.enter_context(kube_scheduler(programs, tmp_path, cluster.kubeconfig))
        template = pod("", labels={"name": PLUGIN}, spec=PLAIN | {"nodeSelector": {"nvidia.com/gpu.count": "4"}})
        plugin = workload("DaemonSet", PLUGIN, template, selector={"matchLabels": {"name": PLUGIN}})
        cluster.request("POST", "/apis/apps/v1/namespaces/kube-system/daemonsets", plugin)
        assert scheduler_of("before") == "default-scheduler"
        next_commands()

        eventually(lambda: all(each["status"]["phase"] == "Running" for each in release.pods()))
        assert "is sent to Aliquot" in " ".join(next_commands().split())
        assert scheduler_of("moved") == "aliquot"
        assert GRANTS not in cluster.pod("before")["metadata"].get("annotations", {})
        next_commands()
        eventually(
            lambda: "aliquot" not in str(cluster.request("POST", f"{PODS}?dryRun=All", pod("p", gpu=1, spec=PLAIN)))
        )
        assert scheduler_of("moved-back") == "default-scheduler"

        next_commands()
        eventually(lambda: daemons() == {PLUGIN})
        next_commands()
        eventually(lambda: daemons() == {"aliquot-agent"})
        assert not cluster.pods()
        next_commands()
        next_commands()
        eventually(lambda: daemons() == {PLUGIN})
        next_commands()
        assert next(blocks, None) is None

        removed = helm(tmp_path, "uninstall", "gpus", "--namespace=aliquot", f"--kubeconfig={cluster.kubeconfig}")
        assert removed.returncode == 0, removed.stderr
        assert scheduler_of("after") == "default-scheduler"

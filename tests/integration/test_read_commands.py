"""snapshot, why and top on a real API server."""

import json
import os
import random

import pytest
import ryaml
from prometheus_client import CollectorRegistry

from aliquot.cluster.usage.scrape import read_agents
from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.kube.serving import metrics_page, serving
from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.claims import claim, claiming, dra_node, gpu_class
from tests.support.builders.objects import container, granted, labelled_node, node, pod
from tests.support.builders.teams import queue
from tests.support.cluster import PODS
from tests.support.planning import run
from tests.support.rig import call, working

SECRET = "hunter2"


def printed(cluster, *arguments):
    done = run(*arguments, "-o", "json", "--kubeconfig", cluster.kubeconfig)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_snapshot_plans_as_its_cluster_does_and_holds_no_secret(cluster, tmp_path):
    cluster.define(queue_definition())
    telling = container(mem=4000) | {"env": [{"name": "TOKEN", "value": SECRET}], "command": [SECRET], "args": [SECRET]}
    notes = {"kubectl.kubernetes.io/last-applied-configuration": SECRET, "nvidia.com/use-gputype": "A100"}
    config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": {"token": SECRET}}}]
    term = {"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}  # an empty selector is not an absent one
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    cluster.create(
        node("a", 16000), *dra_node("d", 1), gpu_class(), queue("default", limit=4), claim("c", config=config)
    )
    cluster.create(granted("old", "a-0", 9000, gpu=1), pod("new", telling, annotations=notes), claiming("c"))
    cluster.create(pod("shy", mem=1, spec=apart), pod("half", annotations={"gpu-fraction": "0.5"}))
    cluster.request("PATCH", f"{PODS}/old/status", {"status": {"conditions": [{"type": "Ready", "message": SECRET}]}})

    file = tmp_path / "cluster.json"
    file.touch(0o600)
    assert run("snapshot", file, "--kubeconfig", cluster.kubeconfig).returncode == 0
    assert SECRET not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    planned = printed(cluster, "plan", file)
    assert planned == printed(cluster, "plan", "--live")
    assert [len(planned[key]) for key in ("placements", "pending", "queues")] == [2, 2, 1]
    drained = printed(cluster, "plan", "--live", "--drain", "a")
    assert drained == printed(cluster, "plan", file, "--drain", "a")
    assert [each["pod"] for each in drained["drain"]["no_place"]] == ["default/old"]
    failed = run("snapshot", tmp_path / "no" / "such.json", "--kubeconfig", cluster.kubeconfig)
    assert (failed.returncode, "No such file" in failed.stderr) == (2, True)


def test_why_needs_only_to_read_and_sees_what_the_scheduler_sees(cluster, tmp_path):
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    rules = [{"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list"]}]
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "looker"},
        "subjects": [{"kind": "User", "name": "system:serviceaccount:default:looker"}],
    }
    named = {"metadata": {"name": "looker"}}
    cluster.request("POST", f"{rbac}/clusterroles", named | {"rules": rules}, allow=[409])
    cluster.request("POST", f"{rbac}/clusterrolebindings", named | binding, allow=[409])
    cluster.request("POST", "/api/v1/namespaces/default/serviceaccounts", named, allow=[409])
    token = cluster.request("POST", "/api/v1/namespaces/default/serviceaccounts/looker/token", {"spec": {}})
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(cluster.kubeconfig.read_text().replace(cluster.plane.token, token["status"]["token"]))
    cluster.create(labelled_node("a", 1), pod("ours", gpu=1, mem=100))
    cluster.create(pod("kais", annotations={"gpu-fraction": "0.5"}, spec={"schedulerName": "kai-scheduler"}))

    ours, kais = (run("why", name, "-o", "json", "--kubeconfig", kubeconfig) for name in ("ours", "default/kais"))
    assert "403" in ours.stderr  # for the kinds that it can do without
    assert json.loads(ours.stdout)["reason"] == "GpuPlugin"
    assert (json.loads(kais.stdout)["state"], "as if" in kais.stderr) == ("fits", True)
    assert ["is kai-scheduler, which has said nothing" in each.stderr for each in (ours, kais)] == [False, True]


def test_a_kubeconfig_that_acts_as_another_user_has_only_that_users_rights(cluster, tmp_path):
    def top_as(group):
        config = ryaml.loads(cluster.kubeconfig.read_text())
        acting = {"as": "guest", "as-uid": "7", "as-groups": [group, "guests"], "as-user-extra": {"a.io/b": ["c"]}}
        config["users"][0]["user"] |= acting
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return run("top", "--kubeconfig", tmp_path / "kubeconfig")

    refused = top_as("visitors")
    assert (refused.returncode, 'User "guest" cannot list' in refused.stderr) == (1, True)
    assert top_as("system:masters").returncode == 0


def test_top_sets_use_beside_grants(make_rig):
    rig = make_rig()
    rig.start_agent("--idle-seconds=3")
    rig.start_kubelet()
    rig.cluster.define(queue_definition())
    both = working("llama", takes=3000, busy=40, gpu=1, mem=4000), working("spare", takes=500, gpu=1, mem=8000)
    built = rig.granting(pod("chat", *both), llama=[(0, 4000, 0)], spare=[(0, 8000, 0)])
    rig.cluster.create(queue("default", 1), built, labelled_node("plain", 1), pod("whole", gpu=1, on="plain"))
    busy = "aliquot_container_gpu_utilization_ratio"
    rig.scrape_until(lambda page: page.by("container", busy) == pytest.approx({"llama": 0.4, "spare": 0}, abs=0.05))
    rig.scrape_until(lambda page: page.one("aliquot_gpu_memory_used_bytes", uuid=rig.uuids[0]) == 3500 << 20)
    rig.scrape_until(lambda page: page.by("container", "aliquot_container_gpu_idle_seconds").get("spare"))

    top = printed(rig.cluster, "top")
    fields = ("granted_mib", "used_mib", "idle", "oversized")
    assert {each["container"]: [each[key] for key in fields] for each in top["containers"]} == {
        "llama": [4000, 3000, False, False],
        "spare": [8000, 500, True, True],
        "main": [16000, None, False, False],
    }
    assert [(card["granted_mib"], card["used_mib"]) for card in top["cards"]] == [(12000, 3500), (0, 0), (16000, None)]
    assert top["queues"][0]["gpu"]["used"] == pytest.approx(0.4, abs=0.15)

    rig.kill_agent()
    done = run("top", "--kubeconfig", rig.cluster.kubeconfig, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "use is not known on gpu" in done.stderr) == (0, True)
    assert "===============....." in done.stdout


def test_agents_are_found_by_their_pods(cluster):
    address = f"127.{random.randrange(1, 255)}.{random.randrange(256)}.1"  # the port is fixed, so the address is free
    cluster.start_agent_pod("agent", on="a", address=address)
    cluster.start_agent_pod("copy", on="b", address=address, privileged=False)

    parts = [b'aliquot_gpu_memory_used_bytes{model="a \\"b\\"",uuid="GPU-1"} 1.048576e+09\n']

    async def page(request):
        return await metrics_page(request, parts, CollectorRegistry())

    async def read():
        async with serving({"/metrics": page}, (address, 9394), 0), connect(Target(str(cluster.kubeconfig))) as api:
            of_one = [await read_agents(api, [], through_api=False, only_on=name) for name in ("", "a", "b")]
            return [*of_one, await read_agents(api, [], through_api=True)]

    direct, on_a, on_b, proxied = call(read())
    assert (on_a, on_b) == (direct, ({}, {}))
    assert (list(direct.by_node), direct.by_node["a"]["GPU-1"]["", ""].bytes) == (["a"], 1000 << 20)
    # The request reaches the pod's proxy, which will not dial loopback.
    assert "address not allowed" in proxied.problem
    parts += [b"#" * (1 << 20)] * 16
    assert call(read())[0].failures == {"a": "its page is larger than 16 MiB"}

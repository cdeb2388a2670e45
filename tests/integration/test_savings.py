"""`savings` on a real API server and Prometheus, and its patches."""

import json
import os
import subprocess

from tests.support.builders.objects import container, labelled_node, owned_by, pod, with_meta, workload
from tests.support.builders.savings import flat, used
from tests.support.builders.teams import namespaced
from tests.support.in_process import planned, run
from tests.support.planning import NOW
from tests.support.programs.history import empty_prometheus, remote_write

BOTH_SIDES = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "9000"}
TEMPLATES = {
    "2-cards": pod("", gpu=2),  # first by age and name, as the estimate places the largest first
    "whole": pod("", container(gpu=1), container("proxy", cpu=1)),
    "percent": pod("", gpu=1, percent=100),
    "cores": pod("", gpu=1, cores=100),
    "requests": pod("", container() | {"resources": {"limits": BOTH_SIDES, "requests": BOTH_SIDES}}),
    "fraction": pod("", annotations={"gpu-fraction": "0.5"}),
    "memory": pod("", annotations={"gpu-memory": "9000"}),
    "stateful": pod("", gpu=1),
    "cron": pod("", gpu=1, spec={"restartPolicy": "Never"}),
    "ray": pod("", container(gpu=1), container("proxy", cpu=1)),
}


def owner(name):
    template = with_meta(TEMPLATES[name], labels={"app": name})
    built = workload("StatefulSet" if name == "stateful" else "Deployment", name, template)
    only = {"template": built["spec"]["template"]}
    if name == "cron":
        return namespaced("batch/v1", "CronJob", name, schedule="0 0 * * *", jobTemplate={"spec": only})
    if name == "ray":
        plain = {"template": {"spec": pod("", cpu=1)["spec"]}}
        groups = [each | {"groupName": f"g{at}", "replicas": 1} for at, each in enumerate([plain, only])]
        return namespaced("ray.io/v1", "RayCluster", name, headGroupSpec=plain, workerGroupSpecs=groups)
    return built | {"spec": only | {"selector": {"matchLabels": {"app": name}}}}


def test_the_patches_apply_and_give_the_planned_grants_on_the_planned_cards(cluster, programs, tmp_path, request):
    def kubectl(*arguments, **options):
        flags = ["--kubeconfig", cluster.kubeconfig, "--cache-dir", tmp_path]
        return subprocess.check_output([programs / "kubectl", *flags, *arguments], text=True, timeout=150, **options)

    definition = cluster.define_loosely("ray.io/v1", "RayCluster")
    owners, node = {name: owner(name) for name in TEMPLATES}, labelled_node("a", 12)
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(owners.values())})
    request.addfinalizer(lambda: cluster.request("DELETE", definition))
    request.addfinalizer(lambda: kubectl("delete", "--wait=false", "-f", "-", input=listed))
    kubectl("apply", "-f", "-", input=listed)
    pods = [with_meta(each, name=f"{name}-0") for name, each in TEMPLATES.items()]
    pods = [owned_by(p, o["kind"], name, o["apiVersion"]) for p, (name, o) in zip(pods, owners.items(), strict=True)]
    cluster.create(node)
    cluster.start(*(each | {"spec": each["spec"] | {"nodeName": "a"}} for each in pods))
    series = flat([used(f"{name}-0", [1000, 3000]) for name in TEMPLATES])
    (history := tmp_path / "history.json").write_text(json.dumps({"data": {"result": series}}))

    def savings(*flags):
        done = run("savings", "--kubeconfig", cluster.kubeconfig, "--now", NOW.isoformat(), "--since=1d", *flags)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with empty_prometheus(tmp_path) as url:
        remote_write(url, series)
        estimate = json.loads(savings("--prometheus", url, "-o", "json"))
    assert estimate == json.loads(savings("--live", history, "-o", "json"))
    assert [each["left_alone"] for each in estimate["containers"]] == [None] * len(TEMPLATES)
    shell, path = ["sh", "-es", "--", f"--cache-dir={tmp_path}"], {"PATH": f"{programs}:{os.environ['PATH']}"}
    ran = subprocess.run(
        shell, input=savings("--live", history, "-o", "patch"), env=os.environ | path, capture_output=True, text=True
    )
    assert (ran.stderr, ran.stdout.count(" patched\n")) == ("", len(TEMPLATES))

    patched = json.loads(kubectl("get", "-o", "json", "-f", "-", input=listed))["items"]
    groups = patched[-1]["spec"]["workerGroupSpecs"]
    assert [[c["image"] for c in each["template"]["spec"]["containers"]] for each in groups] == [["app"], ["app"] * 2]
    for each in patched:
        del each["metadata"]["uid"]  # so that the CronJob is planned between its runs
    plan = planned("-", "--policy", "binpack", input=json.dumps({"kind": "List", "items": [node, *patched]}))

    def sizes(placements):
        by_pod = ((each["pod"], each["containers"].get("main", ())) for each in placements)
        return sorted(
            (p[:11], g["memory_mib"], g["cores"], g.get("ceiling_mib")) for p, grants in by_pod for g in grants
        )

    assert sizes(plan.json["placements"]) == sizes(estimate["placements"])
    cards = {grant["index"] for each in plan.placed.values() for grant in each["containers"].get("main", ())}
    assert len(cards) == estimate["models"][0]["cards"]["right_sized"] == 3

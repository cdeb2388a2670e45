"""The real Kueue admits, and Aliquot places."""

import json
import random
from collections import Counter

import pytest
import yaml

from tests.support.builders.kueue import API, GPU, QUEUE, cluster_queue, cohort, flavor, local_queue, quota, topology
from tests.support.builders.objects import GRANTS, node, pod, with_meta, workload
from tests.support.cluster import PODS
from tests.support.planning import plan, run
from tests.support.programs.cloud import deployment, running_cloud
from tests.support.programs.real_kueue import Kueue, documented_settings

PLAIN = {"schedulerName": "default-scheduler", "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
IN_MAIN = {QUEUE: "main"}
FRACTION = {"gpu-fraction": "0.25"}
JOBS = "/apis/batch/v1/namespaces/default/jobs"


@pytest.fixture(scope="module")
def installed(programs, tmp_path_factory):
    kueue = Kueue()
    with running_cloud(programs, tmp_path_factory.mktemp("kueue")) as cloud:
        cloud.create(*(node(name, 16000, 16000, labels={"aliquot.io/agent": "true"}) for name in "ab"))
        for name in "ab":
            cloud.request("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        cloud.start_scheduler()
        kueue.install(cloud)
        kueue.start({})
        cloud.create(flavor(), cluster_queue("gpus", 3), local_queue("main", "gpus"))
        yield cloud, kueue


@pytest.fixture
def cloud(installed):
    cloud, _ = installed
    yield cloud
    for path in ("/apis/apps/v1/namespaces/default/deployments", JOBS, PODS):
        cloud.request("DELETE", f"{path}?propagationPolicy=Background")
    cloud.until(lambda: not cloud.pods() and not waiting(cloud))


@pytest.fixture
def kueue(installed):
    return installed[1]


def job(name, pods=1, labels=IN_MAIN, **rest):
    built = workload("Job", name, pod("", spec=PLAIN, **rest), parallelism=pods, completions=pods)
    return with_meta(built, namespace="default", labels=labels)


def waiting(cloud):
    """Why Kueue has not admitted each workload, by its owner's name."""
    return {
        each["metadata"]["ownerReferences"][0]["name"]: condition["message"]
        for each in cloud.request("GET", f"/apis/{API}/namespaces/default/workloads")["items"]
        for condition in each.get("status", {}).get("conditions", ())
        if (condition["type"], condition["status"]) == ("QuotaReserved", "False")
    }


def granted(cloud):
    """The MiB of each running pod, by the first part of its name."""
    pods = cloud.pods()
    grants = (
        (name, json.loads(pods[name]["metadata"]["annotations"][GRANTS])) for name in cloud.running() if name in pods
    )
    return sorted((name.partition("-")[0], grant["containers"]["main"][0]["memory_mib"]) for name, grant in grants)


def doctor(cloud):
    checks = json.loads(run("doctor", "-o", "json", "--kubeconfig", cloud.kubeconfig).stdout)["checks"]
    return "\n".join(f"{each['status']}: {each['message']}" for each in checks if each["check"] == "kueue")


def test_with_its_defaults_it_admits_whole_cards_and_no_slice(cloud):
    fraction = pod("fraction", annotations=FRACTION, labels=IN_MAIN, spec=PLAIN)
    cloud.create(job("whole", gpu=1), job("slice", gpu=1, mem=3000), fraction)
    cloud.until(lambda: "nvidia.com/gpumem unavailable" in waiting(cloud).get("slice", ""))
    cloud.until(lambda: "aliquot.io/slot unavailable" in waiting(cloud).get("fraction", ""))
    cloud.until(lambda: granted(cloud) == [("whole", 16000)])
    assert doctor(cloud).startswith("failed: Kueue admits no slice with aliquot.io/slot, nvidia.com/gpucores")


@pytest.mark.parametrize("settings", [None, {"resources": {"quotaCheckStrategy": "IgnoreUndeclared"}}])
def test_with_the_documented_settings_it_admits_slices_within_its_quota(cloud, kueue, settings):
    kueue.start(settings or documented_settings())
    service = with_meta(deployment("service", 1, percent=50), labels=IN_MAIN)
    fraction = pod("fraction", annotations=FRACTION, labels=IN_MAIN, spec=PLAIN)
    cloud.create(job("whole", gpu=1), job("slices", 2, gpu=1, mem=3000, cores=20), fraction, service)
    slices = [("fraction", 4000), ("service", 8000), ("slices", 3000), ("slices", 3000)]
    cloud.until(lambda: granted(cloud) == [*slices, ("whole", 16000)])
    assert doctor(cloud).startswith("ok: ")

    cloud.create(job("next", gpu=1))  # each slice with nvidia.com/gpu counts as a card
    cloud.until(lambda: "insufficient unused quota for nvidia.com/gpu" in waiting(cloud).get("next", ""))
    cloud.request("DELETE", f"{JOBS}/whole?propagationPolicy=Background")
    cloud.until(lambda: granted(cloud) == sorted([*slices, ("next", 16000)]))


def cohort_trees():
    """The examples of Kueue's manual, and random trees. In each, only the ClusterQueue `N-a` has workloads."""
    pairs = [(9, 12), (quota(9, borrows=1), 12), (12, quota(9, borrows=1)), (9, quota(12, lends=1))]
    pairs += [({"any": 9, "spot": 12}, 1), (2, {"any": 3, "spot": 9})]
    for at, (first, second) in enumerate(pairs):
        yield [cluster_queue(f"{at}-a", first, f"{at}-ab"), cluster_queue(f"{at}-b", second, f"{at}-ab")]
    yield [cohort("6-all", 12), cluster_queue("6-a", 0, "6-all")]
    rng = random.Random(1)

    def terms():
        nominal = rng.randint(0, 4)
        return quota(nominal, borrows=rng.choice([None, None, 2, 5]), lends=rng.choice([None, rng.randint(0, nominal)]))

    for at in range(7, 19):
        middle = [cohort(f"{at}-{side}", terms(), parentName=f"{at}-top") for side in ("left", "right")]
        parents = {"a": "left", "b": "left", "c": "right"}
        leaves = [cluster_queue(f"{at}-{name}", terms(), f"{at}-{side}") for name, side in parents.items()]
        yield [cohort(f"{at}-top", rng.randint(0, 3)), *middle, *leaves]


def test_its_queues_once_imported_admit_as_many_workloads(cloud):
    trees, path = list(cohort_trees()), f"/apis/{API}/namespaces/default/workloads"
    names = [f"{at}-a" for at in range(len(trees))]
    cloud.create(flavor("spot"), *(each for tree in trees for each in tree), *(local_queue(n, n) for n in names))
    queues = list(yaml.safe_load_all(run("import", "kueue", "--kubeconfig", cloud.kubeconfig).stdout))
    expected = {}
    for name in names:
        pods = [pod(f"p-{at}", gpu=1, labels={QUEUE: name}) for at in range(24)]
        expected[name] = len(plan(node("n", *[16000] * 24), queues, pods).placed)
    assert [expected[name] for name in names[:7]] == [21, 10, 21, 10, 22, 5, 12]
    spec = {"containers": [{"name": "main", "image": "app", "resources": {"requests": {GPU: 1}, "limits": {GPU: 1}}}]}
    for name, count in expected.items():
        for _ in range(count + 1):
            asks = {"queueName": name, "podSets": [{"name": "main", "count": 1, "template": {"spec": spec}}]}
            cloud.request(
                "POST", path, {"apiVersion": API, "kind": "Workload", "metadata": {"generateName": "w-"}, "spec": asks}
            )

    def verdicts():
        found = Counter(
            (each["spec"]["queueName"], condition["status"])
            for each in cloud.request("GET", path)["items"]
            for condition in each.get("status", {}).get("conditions", ())
            if condition["type"] == "QuotaReserved"
        )
        return found.total() == sum(expected.values()) + len(names) and found

    cloud.until(lambda: (found := verdicts()) and all(found[name, "True"] >= expected[name] for name in names))
    assert {name: verdicts()[name, "True"] for name in names} == expected
    cloud.request("DELETE", path)


def test_with_a_topology_it_pins_pods_to_a_full_node_and_admits_no_gpumem(cloud, kueue):
    kueue.start(documented_settings())
    cloud.create(
        topology("hosts", "kubernetes.io/hostname"),
        flavor("racked", {"aliquot.io/agent": "true"}, topologyName="hosts"),
        cluster_queue("racked", {"racked": 8}),
        local_queue("racked", "racked"),
    )
    in_racked = {QUEUE: "racked"}
    cloud.create(job("whole", 3, in_racked, gpu=1), job("slice", 1, in_racked, gpu=1, mem=3000))
    cloud.until(lambda: "nvidia.com/gpumem" in waiting(cloud).get("slice", ""))

    def pinned():
        return [each["spec"].get("nodeSelector", {}).get("kubernetes.io/hostname") for each in cloud.pods().values()]

    cloud.until(lambda: pinned() in (["a"] * 3, ["b"] * 3))
    cloud.until(lambda: len(cloud.running()) == 2)
    assert doctor(cloud).startswith("failed: the ResourceFlavor racked has a topology and covers the agent's a, b")


def test_when_it_manages_everything_it_holds_a_pod_that_names_no_queue(cloud, kueue):
    kueue.start(documented_settings() | {"manageJobsWithoutQueueName": True})
    made = cloud.request(
        "POST", f"{PODS}?dryRun=All", pod("placeholder", spec={"schedulerName": "aliquot-placeholder"})
    )
    assert {"name": "kueue.x-k8s.io/admission"} in made["spec"]["schedulingGates"]

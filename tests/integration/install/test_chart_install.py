"""The chart on a real control plane: nothing of Aliquot's runs as the administrator here."""

import base64
import json
import re
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import pytest
import ryaml

from aliquot.admission.certificates import self_signed
from aliquot.sandbox.claim_nodes import claim_objects
from tests.support.builders.claims import claiming, exactly, template
from tests.support.builders.groups import STAND_IN, STAND_IN_GROUP, define_groups, group
from tests.support.builders.objects import (
    GRANTS,
    HAMI_ALLOCATED,
    bare_node,
    container,
    owned_by,
    pod,
    with_meta,
    workload,
)
from tests.support.builders.remote import remote
from tests.support.builders.teams import namespaced, priority_class, queue
from tests.support.cluster import CLAIMS, PODS, Cluster, eventually, path_of
from tests.support.placeholders import PLACEHOLDERS, placeholders, wait_until_asking
from tests.support.planning import run
from tests.support.programs.release import CHART, EVERYTHING, HOME, REGISTRATION, Release, helm, namespace
from tests.support.rig import NODE, working

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent is for Linux")

PLAIN = {"schedulerName": "default-scheduler"}
RBAC = "/apis/rbac.authorization.k8s.io/v1"
EVENTS = "/api/v1/namespaces/default/events"
HOST = "aliquot-webhook.aliquot.svc"
FORGED = json.dumps({"version": 1, "containers": {"main": [{"uuid": "GPU-1", "memory_mib": 16000, "cores": 100}]}})
TRACKING = "batch.kubernetes.io/job-tracking"
OPT_OUT = {"hami.io/webhook": "ignore"}


@pytest.fixture(scope="module")
def installed_release(programs, tmp_path_factory):
    with Release(programs, tmp_path_factory.mktemp("release")) as release:
        release.start("--set=takeover={hami-scheduler,kai-scheduler}")
        release.cluster.create(namespace("gpu-operator"), namespace("opted-out", OPT_OUT))
        runtime = {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.1.0"}}}
        release.cluster.request("PATCH", f"/api/v1/nodes/{NODE}/status", runtime)
        eventually(lambda: all(each["status"]["phase"] == "Running" for each in release.pods()))
        yield release


@pytest.fixture
def release(installed_release):
    yield installed_release
    installed_release.cluster.request("DELETE", f"{PODS}?gracePeriodSeconds=0")
    assert "forbidden" not in installed_release.logs().replace("QueueForbidden", "").lower()


def signed_in(release, token):
    plane = release.cluster.plane
    return Cluster(SimpleNamespace(**vars(plane) | {"token": token}))


def refusal(client, method, path, body):
    """Why a dry run is refused; nothing if it is not."""
    return client.request(method, f"{path}?dryRun=All", body, allow=[400, 403, 500]).get("message", "")


def noting(key, value, where="annotations"):
    return {"metadata": {where: {key: value}}}


def wait_until_running(cluster, *names, path=PODS):
    eventually(lambda: all(cluster.request("GET", f"{path}/{name}")["status"]["phase"] == "Running" for name in names))


def doctor(release, kubeconfig=None):
    """What it finds wrong, by check."""
    done = run("doctor", "-o", "json", "--kubeconfig", kubeconfig or release.cluster.kubeconfig)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == any(each["status"] == "failed" for each in checks)
    found = {}
    for each in (each for each in checks if each["status"] != "ok"):
        found[each["check"]] = f"{found.get(each['check'], '')}\n{each['status']}: {each['message']}".strip()
    return found


def is_hidden(release, built):
    (made,) = release.cluster.request("POST", f"{path_of(built)}?dryRun=All", built)["spec"]["containers"]
    return made.get("env") == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def event(kind, name, reason="GpuFault", component="aliquot"):
    subject = {"kind": kind, "name": name} | ({} if kind == "Node" else {"namespace": "default"})
    return {"metadata": {"name": "e"}, "involvedObject": subject, "reason": reason, "source": {"component": component}}


def test_pods_written_for_hami_and_for_kai_run_unchanged(release):
    cluster, rig = release.cluster, release.rig
    cluster.create(queue("ml", 1))
    copied = {GRANTS: FORGED, HAMI_ALLOCATED: "GPU-1,NVIDIA,16000,100:;"}
    rig.kubectl_create(
        pod("hami", container("proxy"), working(takes=900, mem=1000), annotations=copied, spec=PLAIN),
        pod("named", working(takes=1900, gpu=1, mem=2000, cores=30), spec={"schedulerName": "hami-scheduler"}),
        pod(
            "kai",
            working(takes=3900),
            annotations={"gpu-fraction": "0.25"},
            labels={"kai.scheduler/queue": "ml"},
            spec={"schedulerName": "kai-scheduler"},
        ),
        pod("launcher", cpu=1, spec={"schedulerName": "kai-scheduler"}),
    )
    rig.wait_for_use(hami=900, named=1900, kai=3900)
    wait_until_running(cluster, "launcher")
    assert [cluster.grants(name)["main"][0]["memory_mib"] for name in ("hami", "named", "kai")] == [1000, 2000, 4000]
    assert cluster.pod("hami")["spec"]["containers"][0]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    status = "/apis/aliquot.io/v1alpha1/queues/ml"
    eventually(lambda: cluster.request("GET", status).get("status", {}).get("gpu", {}).get("allocated") == 0.25)


def test_the_scheduler_may_preempt_allocate_claims_and_grant_in_an_exempt_namespace(release):
    cluster = release.cluster
    cluster.create(priority_class("high", 10), pod("low", gpu=2, spec=PLAIN))
    wait_until_running(cluster, "low")
    urgent = pod("", gpu=1, spec=PLAIN | {"priorityClassName": "high", "restartPolicy": "Never"})
    urgent["spec"]["containers"] = [working(seconds=0.2, gpu=1)]
    job = workload("Job", "urgent", urgent)
    cluster.request("POST", "/apis/batch/v1/namespaces/default/jobs", job)
    eventually(
        lambda: cluster.request("GET", "/apis/batch/v1/namespaces/default/jobs/urgent")["status"].get("succeeded")
    )
    assert "low" not in cluster.pods()

    for path, item in claim_objects():
        cluster.request("POST", path, item)
    claimer = claiming("claimer", templates=["one"])
    claimer["spec"] |= PLAIN
    cluster.create(
        template("one", card=exactly()), claimer, pod("validator", on=NODE, gpu=1, namespace="gpu-operator", spec=PLAIN)
    )
    wait_until_running(cluster, "claimer")
    wait_until_running(cluster, "validator", path="/api/v1/namespaces/gpu-operator/pods")
    cluster.request("DELETE", "/api/v1/namespaces/gpu-operator/pods?gracePeriodSeconds=0")

    scheduler, (name,) = signed_in(release, release.token("aliquot-scheduler")), cluster.claims()
    for path in (f"{CLAIMS}/{name}", f"{PODS}/claimer"):
        assert not refusal(scheduler, "PATCH", path, noting("aliquot.io/fence", "1"))
    others = [{"metadata": {"finalizers": ["a.io/b"]}}, {"metadata": {"ownerReferences": None}}]
    for body in (noting("aliquot.io/other", "1"), noting("a", "b", "labels"), *others):
        assert "only a claim's status" in refusal(scheduler, "PATCH", f"{CLAIMS}/{name}", body)


def test_the_lease_and_the_scheduler_have_their_own_priority_and_fairness(release):
    def dispatched():
        plane = release.cluster.plane
        request = urllib.request.Request(f"{plane.server}/metrics", headers={"Authorization": f"Bearer {plane.token}"})
        with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=plane.certificate)) as reply:
            text = reply.read().decode()
        series = r'dispatched_requests_total\{flow_schema="(aliquot[^"]*)",priority_level="([^"]*)"\} (\d+)'
        return {(schema, level): int(count) for schema, level, count in re.findall(series, text)}

    before = dispatched()
    assert before.keys() == {("aliquot-leader-election", "leader-election"), ("aliquot-scheduler", "workload-high")}
    eventually(lambda: all(count > before[flow] for flow, count in dispatched().items()))


def test_a_pod_that_asks_for_no_gpu_sees_none_unless_it_serves_the_node(release):
    assert is_hidden(release, pod("cpu", spec=PLAIN))
    assert not is_hidden(release, owned_by(pod("exporter", spec=PLAIN), "DaemonSet", "dcgm-exporter"))
    for name in ("gpu-operator", "kube-system", "opted-out"):
        assert not is_hidden(release, pod("cpu", namespace=name, spec=PLAIN))
    for name in ("default", "kube-system"):
        assert is_hidden(release, pod("zero", gpu=0, namespace=name, spec=PLAIN))


def test_with_hiding_off_the_doctor_warns_and_a_pod_that_asks_for_zero_still_sees_none(release):
    release.helm("upgrade", "--set=webhook.hideGpusEverywhere=false")
    try:
        eventually(lambda: not is_hidden(release, pod("cpu", spec=PLAIN)))
        assert is_hidden(release, pod("zero", gpu=0, spec=PLAIN))
        assert doctor(release)["hiding"].startswith("warning: a pod in the namespace default that asks for no GPU can")
    finally:
        release.helm("upgrade")


def test_a_malformed_request_is_rejected_at_kubectl(release, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        release.rig.kubectl_create(pod("typo", annotations={"gpu-fraction": "50%"}, spec=PLAIN))
    assert "gpu-fraction must be a number above 0 and below 1, not '50%'" in capfd.readouterr().err


def test_a_queue_is_refused_at_kubectl_to_other_namespaces_and_what_gets_past_waits(release, capfd):
    cluster, ours = release.cluster, {"aliquot.io/queue": "vision"}
    cause = "QueueForbidden: its queue, vision, is only for namespaces with team=vision; default is not one"
    cluster.create(queue("vision", 1, namespaceSelector={"matchLabels": {"team": "vision"}}))
    eventually(lambda: cause in refusal(cluster, "POST", PODS, pod("p", gpu=1, labels=ours, spec=PLAIN)))
    job = workload("Job", "train", pod("", gpu=1, labels=ours, spec=PLAIN | {"restartPolicy": "Never"}))
    with pytest.raises(subprocess.CalledProcessError):
        release.rig.kubectl_create(job)
    assert cause in capfd.readouterr().err

    cluster.create(pod("edited", cpu=1, spec=PLAIN), pod("past", gpu=1, labels=ours | OPT_OUT))
    assert cause in refusal(cluster, "PATCH", f"{PODS}/edited", {"metadata": {"labels": ours}})
    assert cluster.condition("past", "QueueForbidden")["message"] == cause

    cluster.request("PATCH", "/api/v1/namespaces/default", noting("team", "vision", "labels"))
    eventually(lambda: not refusal(cluster, "POST", PODS, pod("p", gpu=1, labels=ours, spec=PLAIN)))
    assert cluster.grants("past")
    cluster.request("PATCH", "/api/v1/namespaces/default", noting("team", None, "labels"))
    cluster.request("DELETE", "/apis/aliquot.io/v1alpha1/queues/vision")


def test_what_is_not_applied_is_a_warning_at_kubectl(release, capfd):
    gated = PLAIN | {"schedulingGates": [{"name": "example.com/wait"}]}
    release.rig.kubectl_create(pod("queued", gpu=1, labels={"kueue.x-k8s.io/max-exec-time-seconds": "q"}, spec=gated))
    assert "Warning: Aliquot does not apply the label kueue.x-k8s.io/max-exec-time-seconds" in capfd.readouterr().err
    template = pod("", gpu=1, labels={"app": "web"}, spec=PLAIN)
    web = workload("Deployment", "misplaced", template, replicas=0, selector={"matchLabels": {"app": "web"}})
    web["metadata"]["annotations"] = {"nvidia.com/use-gputype": "A100"}
    release.rig.kubectl_create(web)
    assert "Warning: the annotation nvidia.com/use-gputype is not applied on this Deployment" in capfd.readouterr().err
    release.cluster.request("DELETE", f"{PODS}/queued")


def test_only_aliquot_writes_the_records_that_it_trusts(release):
    admin, node, running = release.cluster, f"/api/v1/nodes/{NODE}", f"{PODS}/running"
    admin.create(
        pod("running", annotations={"gpu-fraction": "0.5"}), pod("unbound", gpu=1, spec={"schedulerName": "other"})
    )
    admin.create(bare_node("other", unschedulable=True), pod("elsewhere", on="other"))
    admin.request("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "user"}})
    rules = [{"apiGroups": [""], "resources": ["pods", "pods/status", "nodes"], "verbs": ["create", "patch"]}]
    admin.request("POST", f"{RBAC}/clusterroles", {"metadata": {"name": "user"}, "rules": rules})
    subjects = [{"kind": "ServiceAccount", "name": "user", "namespace": "default"}]
    binding = {"metadata": {"name": "user"}, "roleRef": {"kind": "ClusterRole", "name": "user"}, "subjects": subjects}
    admin.request("POST", f"{RBAC}/clusterrolebindings", binding)
    user = signed_in(release, release.token("user", path="/api/v1/namespaces/default"))
    agent = signed_in(release, release.token("aliquot-agent", *release.pods("agent")))
    scheduler = signed_in(release, release.token("aliquot-scheduler"))
    wait_until_running(admin, "running")
    forged_binding = {"metadata": {"name": "unbound", "annotations": {GRANTS: FORGED}}, "target": {"name": NODE}}
    new_image = {"spec": {"containers": admin.pod("running")["spec"]["containers"]}}
    new_image["spec"]["containers"][0]["image"] = "other"
    record, refused, cards = (
        noting(HAMI_ALLOCATED, ";"),
        noting("aliquot.io/refused", "{}"),
        noting("aliquot.io/cards", "{}"),
    )
    since = {"aliquot.io/idle-since": "2026-01-01T00:00:00Z"}
    idle = {"metadata": {"annotations": since}}
    idle_binding = {"metadata": {"name": "unbound", "annotations": since}, "target": {"name": NODE}}
    cases = [
        *((who, "PATCH", running, idle, "Only Aliquot's agent") for who in (user, admin, scheduler)),
        *((who, "PATCH", f"{running}/status", idle, "Only Aliquot's agent") for who in (user, scheduler)),
        (scheduler, "POST", f"{PODS}/unbound/binding", idle_binding, "Only Aliquot's agent"),
        (user, "POST", PODS, pod("p", gpu=1, labels=OPT_OUT, annotations=since), "Only Aliquot's agent"),
        (agent, "PATCH", f"{PODS}/elsewhere", idle, "only to its own node"),
        (agent, "PATCH", running, idle, ""),
        (user, "POST", PODS, pod("from-a-copy", gpu=1, annotations=since), ""),  # the webhook drops it
        (admin, "PATCH", running, noting(GRANTS, FORGED), "Only Aliquot's scheduler"),
        (user, "PATCH", running, noting(GRANTS, None), "Only Aliquot's scheduler"),
        (user, "PATCH", f"{running}/status", noting(GRANTS, FORGED), "Only Aliquot's scheduler"),
        (user, "PATCH", f"{PODS}/unbound", noting("aliquot.io/nomination", "{}"), "Only Aliquot's scheduler"),
        (user, "PATCH", f"{PODS}/unbound", noting("aliquot.io/charged", "{}"), "Only Aliquot's scheduler"),
        (user, "POST", PODS, pod("p", gpu=1, labels=OPT_OUT, annotations={GRANTS: FORGED}), "Only Aliquot's scheduler"),
        (admin, "POST", f"{PODS}/unbound/binding", forged_binding, "Only Aliquot's scheduler"),
        (admin, "POST", "/api/v1/namespaces/default/bindings", forged_binding, "Only Aliquot's scheduler"),
        (agent, "PATCH", running, noting(GRANTS, FORGED), "is forbidden"),
        (user, "PATCH", running, refused, "Only Aliquot's agent"),
        (user, "PATCH", f"{PODS}/unbound", record, "Only a scheduler"),
        (user, "PATCH", f"{PODS}/unbound", noting("runai-gpu-group", "g", "labels"), "Only a scheduler"),
        (admin, "PATCH", running, record, "Only a scheduler"),
        (user, "PATCH", running, noting("gpu-fraction", "0.9"), "cannot change once it is bound"),
        (user, "PATCH", running, noting("aliquot.io/gpumem-ceiling", "card"), "cannot change once it is bound"),
        (user, "PATCH", running, noting("aliquot.io/resize-status", "{}"), "Only Aliquot's scheduler"),
        (user, "PATCH", running, noting("aliquot.io/resize-report", "{}"), "Only Aliquot's agent"),
        (agent, "PATCH", running, noting("aliquot.io/resize", "{}"), "only its own annotations"),
        (user, "POST", PODS, pod("p", on=NODE, gpu=1, labels=OPT_OUT), "spec.nodeName"),
        (user, "PATCH", node, cards, "Only Aliquot's agent"),
        (user, "PATCH", node, noting("aliquot.io/observed", "{}"), "Only Aliquot's observer"),
        (agent, "PATCH", "/api/v1/nodes/other", cards, "only to its own node"),
        (agent, "PATCH", f"{PODS}/elsewhere", refused, "only to its own node"),
        (agent, "PATCH", node, noting("pool", "x", "labels"), "only its own annotations"),
        (scheduler, "PATCH", running, new_image, "only its own annotations"),
        (scheduler, "PATCH", running, noting("owner", "x"), "only its own annotations"),
        (agent, "PATCH", running, noting("karpenter.sh/do-not-disrupt", "1h"), "only its own annotations"),
        (agent, "POST", EVENTS, event("Node", "other"), "only its own events"),
        (agent, "POST", EVENTS, event("Secret", "s"), "only its own events"),
        (agent, "POST", EVENTS, event("Pod", "running", reason="Killing"), "only its own events"),
        (agent, "POST", EVENTS, event("Node", NODE, component="kubelet"), "only its own events"),
        (agent, "PATCH", f"{EVENTS}/e", noting("a", "b"), "is forbidden"),
        # And these go through.
        (agent, "POST", EVENTS, event("Node", NODE), ""),
        (agent, "POST", EVENTS, event("Pod", "running", reason="GpuLimitNotEnforced"), ""),
        (user, "PATCH", running, noting("team", "ml"), ""),
        (user, "PATCH", running, new_image, ""),
        (user, "POST", PODS, pod("p", on=NODE, gpu=0), ""),
        (user, "PATCH", node, noting("aliquot.io/cards", None), ""),
        (admin, "PATCH", f"{PODS}/unbound", record, ""),
        (agent, "PATCH", running, refused, ""),
        (agent, "PATCH", node, cards, ""),
        (scheduler, "PATCH", running, noting("karpenter.sh/do-not-disrupt", None), ""),
        (scheduler, "PATCH", running, noting("cluster-autoscaler.kubernetes.io/safe-to-evict", None), ""),
    ]
    for client, method, path, body, cause in cases:
        message = refusal(client, method, path, body)
        assert cause in message and bool(cause) == bool(message), (method, path, body, message)


def test_the_observer_may_write_only_its_record_of_its_own_node(release):
    admin, node, record = release.cluster, f"/api/v1/nodes/{NODE}", noting("aliquot.io/observed", "{}")
    flags = "--namespace=aliquot", "--set=observer.enabled=true", "--show-only=templates/observer.yaml"
    parts = {each["kind"]: each for each in ryaml.loads_all(helm(release.folder, "template", CHART, *flags).stdout)}
    daemon_set = parts.pop("DaemonSet")
    admin.request("POST", f"{path_of(daemon_set)}?dryRun=All&fieldValidation=Strict", daemon_set)
    admin.request("POST", f"{HOME}/serviceaccounts", parts["ServiceAccount"])
    admin.request("POST", f"{RBAC}/clusterroles", parts["ClusterRole"])
    admin.request("POST", f"{RBAC}/clusterrolebindings", parts["ClusterRoleBinding"])
    admin.create(bare_node("unobserved", unschedulable=True), pod("running", on=NODE))
    own = admin.request(
        "POST",
        f"{HOME}/pods",
        pod("observer", namespace="aliquot", on=NODE, spec={"serviceAccountName": "aliquot-observer"}),
    )
    observer = signed_in(release, release.token("aliquot-observer", own))
    cases = [
        ("PATCH", node, record, ""),
        ("POST", EVENTS, event("Node", NODE), ""),
        ("PATCH", "/api/v1/nodes/unobserved", record, "on its own node"),
        ("PATCH", node, noting("team", "ml"), "only aliquot.io/observed"),
        ("PATCH", node, noting("pool", "x", "labels"), "only aliquot.io/observed"),
        ("PATCH", node, {"spec": {"unschedulable": True}}, "only aliquot.io/observed"),
        ("PATCH", f"{PODS}/running", noting("aliquot.io/idle-since", "2026-06-01T12:00:00Z"), "cannot patch"),
        ("POST", EVENTS, event("Pod", "running", reason="Killing"), "only its own events"),
    ]
    try:
        eventually(lambda: not refusal(observer, "PATCH", node, record))
        for method, path, body, cause in cases:
            message = refusal(observer, method, path, body)
            assert cause in message and bool(cause) == bool(message), (method, path, body, message)
    finally:
        admin.request("DELETE", f"{HOME}/pods/observer?gracePeriodSeconds=0")
        admin.request("DELETE", "/api/v1/nodes/unobserved")


def test_a_user_who_may_only_patch_a_pod_resizes_it_within_its_queues_limit(release, tmp_path):
    admin, roles = release.cluster, f"{RBAC}/namespaces/default"
    admin.create(queue("small", limit=0.5), pod("chat", gpu=1, mem=4000, labels={"aliquot.io/queue": "small"}))
    named = {"metadata": {"name": "resizer"}}
    admin.request("POST", "/api/v1/namespaces/default/serviceaccounts", named)
    rule = {"apiGroups": [""], "resources": ["pods"], "resourceNames": ["chat"], "verbs": ["patch"]}
    admin.request("POST", f"{roles}/roles", named | {"rules": [rule]})
    subjects = [{"kind": "ServiceAccount", "name": "resizer", "namespace": "default"}]
    binding = {"roleRef": {"kind": "Role", "name": "resizer"}, "subjects": subjects}
    admin.request("POST", f"{roles}/rolebindings", named | binding)
    config = json.loads(admin.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": release.token("resizer", path="/api/v1/namespaces/default")}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    wait_until_running(admin, "chat")

    within, beyond = (
        run("resize", "chat", "--memory", mib, "--kubeconfig", tmp_path / "kubeconfig") for mib in (8000, 9600)
    )
    assert (within.returncode, beyond.returncode) == (0, 1), within.stderr
    assert "small holds 0.5 of its limit of 0.5 cards; this pod needs 0.1 more" in beyond.stderr
    assert release.rig.limits_in(release.rig.files("chat") / "policy") == {
        admin.grants("chat")["main"][0]["uuid"]: 8000
    }


def test_the_scheduler_may_write_only_its_conditions_of_a_pod_group(release):
    admin, scheduler = release.cluster, signed_in(release, release.token("aliquot-scheduler"))
    define_groups(admin)
    admin.create(built := group("g", 1, api=STAND_IN))
    policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    for folder, name in (
        *((f"{policies}{ending}", "aliquot-group-status") for ending in ("ies", "ybindings")),
        *((f"{RBAC}/clusterrole{ending}", "aliquot-scheduler") for ending in ("s", "bindings")),
    ):  # copies of the chart's, for the API group that the kinds have here
        copy = json.loads(
            json.dumps(admin.request("GET", f"{folder}/{name}")).replace("scheduling.k8s.io", STAND_IN_GROUP)
        )
        for part, key in (("spec", "policyName"), ("roleRef", "name")):
            if key in copy.get(part, {}):
                copy[part][key] = "stand-in"
        admin.request("POST", folder, copy | {"metadata": {"name": "stand-in"}})
    path = f"{path_of(built)}/g"
    ours, theirs = ({"type": name, "status": "True"} for name in ("PodGroupInitiallyScheduled", "example.com/Checked"))
    claims = {"resourceClaimStatuses": [{"name": "a", "resourceClaimName": "b"}]}

    def refused(**status):
        return refusal(scheduler, "PATCH", f"{path}/status", {"status": status})

    eventually(lambda: "only the scheduler's conditions" in refused(**claims))
    assert not refused(conditions=[ours])
    assert "only the scheduler's conditions" in refused(conditions=[ours, theirs])
    admin.request("PATCH", f"{path}/status", {"status": claims | {"conditions": [theirs]}})
    assert not refused(conditions=[theirs | {"message": "", "observedGeneration": 0}, ours])
    assert "only the scheduler's conditions" in refused(conditions=[ours])
    assert "only the scheduler's conditions" in refused(resourceClaimStatuses=None)
    assert "cannot patch" in refusal(scheduler, "PATCH", path, {"spec": {"priority": 1}})
    admin.request("DELETE", f"{RBAC}/clusterrolebindings/stand-in")


def test_the_scheduler_may_only_suspend_a_workload_and_resume_what_it_has_requeued(release):
    admin, scheduler = release.cluster, signed_in(release, release.token("aliquot-scheduler"))
    sources = [
        with_meta(
            workload("Job", "runs", pod("", spec={"restartPolicy": "Never"}), parallelism=0), namespace="default"
        ),
        namespaced("kubeflow.org/v1", "PyTorchJob", "torch", runPolicy={"backoffLimit": 1}),
        namespaced("kubeflow.org/v1", "TFJob", "bare"),
        namespaced("kubeflow.org/v1", "Notebook", "lab"),
        with_meta(
            namespaced("kubeflow.org/v1", "JAXJob", "queued", runPolicy={"suspend": True}),
            labels={"kueue.x-k8s.io/queue-name": "none"},
        ),
    ]
    definitions = [admin.define_loosely(each["apiVersion"], each["kind"]) for each in sources[1:]]
    admin.create(*sources, with_meta(pod("victim", spec={"schedulerName": "other"}), finalizers=[TRACKING, "a.io/b"]))
    job, torch, bare, lab, queued = (f"{path_of(each)}/{each['metadata']['name']}" for each in sources)
    admin.request("PATCH", torch, {"spec": {"runPolicy": {"suspend": True}}})
    requeued, stopped = noting("aliquot.io/requeued", '{"version":1}'), "kubeflow-resource-stopped"
    only, resumes = "only the field that suspends", "may resume only"
    cases = [
        (job, {"spec": {"suspend": True}} | requeued, ""),
        (job, {"spec": {"suspend": True, "parallelism": 2}}, only),
        (job, noting("a", "b"), only),
        (job, noting("a", "b", "labels"), only),
        (job, {"metadata": {"finalizers": ["a.io/b"]}}, only),
        (torch, {"spec": {"runPolicy": {"suspend": False}}}, resumes),
        (torch, requeued, resumes),
        (queued, {"spec": {"runPolicy": {"suspend": False}}}, ""),
        (torch, {"spec": {"runPolicy": {"backoffLimit": None}}}, only),
        (bare, {"spec": {"runPolicy": {"suspend": True}}}, ""),
        (bare, {"spec": {"runPolicy": {"suspend": True, "backoffLimit": 9}}}, only),
        (bare, {"spec": {"suspend": True}}, only),
        (lab, noting(stopped, "2026-06-01T12:00:00Z"), ""),
        (lab, {"spec": {"suspend": True}}, only),
        (f"{PODS}/victim", {"metadata": {"finalizers": ["a.io/b"]}}, ""),
        (f"{PODS}/victim", {"metadata": {"finalizers": [TRACKING]}}, "only its own annotations"),
    ]
    for path, body, cause in cases:
        message = refusal(scheduler, "PATCH", path, body)
        assert cause in message and bool(cause) == bool(message), (path, body, message)
    admin.request("PATCH", queued, {"spec": {"runPolicy": {"suspend": True, "backoffLimit": 1}}})
    assert resumes in refusal(scheduler, "PATCH", queued, {"spec": {"runPolicy": {"suspend": False}}})
    admin.request("PATCH", lab, noting(stopped, "yes"))
    assert only in refusal(scheduler, "PATCH", lab, noting(stopped, None))

    scheduler.request("PATCH", f"{job}?fieldManager=aliquot-scheduler", {"spec": {"suspend": True}} | requeued)
    eventually(lambda: not admin.request("GET", job)["spec"]["suspend"])
    admin.request("PATCH", f"{PODS}/victim", {"metadata": {"finalizers": None}})
    for path in (job, *definitions):
        admin.request("DELETE", path)


def test_the_scheduler_states_demand_with_its_own_rights_and_may_create_no_other_pod(release):
    admin, scheduler = release.cluster, signed_in(release, release.token("aliquot-scheduler"))
    updated = {"cluster-autoscaler.kubernetes.io/last-updated": time.strftime("%Y-%m-%d %H:%M:%S %z %Z")}
    status = "/api/v1/namespaces/kube-system/configmaps"
    admin.request("POST", status, {"metadata": {"name": "cluster-autoscaler-status", "annotations": updated}})
    admin.create(*(pod(f"whole-{at}", gpu=2, spec=PLAIN) for at in range(2)))
    ((name, made),) = wait_until_asking(admin, [2]).items()
    assert any("aliquot.io/cards-in-use" in each["metadata"].get("labels", {}) for each in admin.bound().values())

    def like_it(**spec):
        return {"metadata": {"name": "other"}, "spec": made["spec"] | spec}

    cases = [
        ("POST", PLACEHOLDERS, like_it(), ""),
        ("POST", PODS, like_it(), "cannot create"),
        ("POST", PLACEHOLDERS, like_it(schedulerName="aliquot"), "only placeholder pods"),
        ("POST", PLACEHOLDERS, like_it(volumes=[{"name": "v", "emptyDir": {}}]), "only placeholder pods"),
        ("POST", PLACEHOLDERS, like_it(containers=[made["spec"]["containers"][0] | {"image": "app"}]), "only placeh"),
        ("POST", PLACEHOLDERS, like_it(hostPID=True), "PodSecurity"),
        ("POST", f"{PLACEHOLDERS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": NODE}}, "not bind"),
        ("DELETE", f"{PODS}/whole-0", None, "cannot delete"),
        ("PATCH", f"{PODS}/whole-0", noting("app", "other", "labels"), "only its own"),
        ("GET", status, None, "cannot list"),
    ]
    for method, path, body, cause in cases:
        message = refusal(scheduler, method, path, body)
        assert cause in message and bool(cause) == bool(message), (method, path, body, message)
    admin.request("DELETE", f"{status}/cluster-autoscaler-status")
    eventually(lambda: not placeholders(admin))


def test_while_the_webhook_is_down_only_its_own_pods_wait(release):
    cluster = release.cluster
    for child in release.webhooks.values():
        child.stop()
        assert child.process.returncode == 0
    try:
        claimer = claiming("claim", templates=["one"])
        for built in (
            pod("whole", gpu=1, spec=PLAIN),
            pod("init", init=[container("warm", cores=10)], spec={"schedulerName": "kai-scheduler"}),
            pod("fraction", annotations={"gpu-memory": "100"}),
            pod("mig", container(**{"nvidia.com/mig-1g.10gb": 1})),
            pod("remote", remote()),
            claimer,
        ):
            assert "failed calling webhook" in refusal(cluster, "POST", PODS, built), built
        for built in (
            pod("cpu", {"name": "main", "image": "app"}, spec=PLAIN),
            pod("zero", gpu=0, spec=PLAIN),
            pod("rival", gpu=1, spec={"schedulerName": "volcano"}),
            pod("label", gpu=1, labels={"aliquot.io/webhook": "ignore"}),
            pod("namespace", gpu=1, namespace="opted-out"),
            pod("exempt", gpu=1, namespace="gpu-operator"),
        ):
            assert refusal(cluster, "POST", path_of(built), built) == ""
        assert doctor(release)["webhook"].startswith("failed: no GPU pod can be created")
    finally:
        release.start_webhooks()
        release.wait_for_webhook()


def test_the_certificate_outlives_an_upgrade_and_is_renewed_in_time(release):
    cluster, secret = release.cluster, f"{HOME}/secrets/aliquot-webhook"

    def bundle():
        return cluster.request("GET", REGISTRATION)["webhooks"][0]["clientConfig"].get("caBundle", "")

    def served():
        """By each replica, checked as the API server does."""
        context, found = ssl.create_default_context(cadata=base64.b64decode(bundle()).decode()), set()
        for address, child in release.webhooks.items():
            child.wait_until(lambda child=child: '"started"' in child.log.read_text().rpartition('"stopped"')[2])
            with context.wrap_socket(socket.create_connection(address), server_hostname=HOST) as connection:
                found.add(connection.getpeercert(binary_form=True))
        return found

    before, first = (bundle(), cluster.request("GET", secret)["data"]), served()
    assert len(first) == 1
    release.helm(
        "upgrade", "--set=webhook.namespaceExpressions[0].key=old,webhook.namespaceExpressions[0].operator=DoesNotExist"
    )
    assert (bundle(), cluster.request("GET", secret)["data"]) == before

    ageing = self_signed("old", [HOST], days=30)
    data = {"tls.crt": ageing.certificate, "tls.key": ageing.key, "ca.crt": ageing.certificate}
    cluster.request("PATCH", secret, {"data": {key: base64.b64encode(text).decode() for key, text in data.items()}})
    eventually(lambda: bundle() != before[0] and release.logs().count("certificate changed") == 2)
    assert len(served() - first) == 1
    assert ageing.certificate in base64.b64decode(bundle())
    release.wait_for_webhook()


def test_the_api_server_accepts_the_optional_parts_that_it_knows(release):
    (release.folder / "values.json").write_text(json.dumps(EVERYTHING))
    rendered = helm(
        release.folder, "template", CHART, "--namespace=default", "-f", release.folder / "values.json"
    ).stdout
    kinds = {"Deployment", "DaemonSet", "ConfigMap", "MutatingWebhookConfiguration", "ValidatingAdmissionPolicy"}
    items = [each for each in ryaml.loads_all(rendered) if each and each["kind"] in kinds]
    assert {each["kind"] for each in items} == kinds
    for item in items:
        item["metadata"]["name"] += "-trial"
        release.cluster.request(
            "POST", f"{path_of(item).replace('policys', 'policies')}?dryRun=All&fieldValidation=Strict", item
        )


def test_the_doctor_finds_what_is_wrong(release):
    cluster, role = release.cluster, f"{RBAC}/clusterroles/aliquot-scheduler"
    assert doctor(release) == {}

    rules = cluster.request("GET", role)["rules"]
    mount = {"volumes": [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]}
    cluster.create(pod("nvidia-device-plugin-daemonset-x", on=NODE, spec=mount))
    cluster.request("PATCH", role, {"rules": [rule for rule in rules if rule["apiGroups"] != ["ray.io"]]})
    try:
        found = doctor(release)
    finally:
        cluster.request("PATCH", role, {"rules": rules})
    assert found.keys() == {"permissions", "rivals"}
    assert "failed: aliquot/aliquot-scheduler may not get rayclusters (ray.io)" in found["permissions"]
    assert "list rayclusters (ray.io)" in found["permissions"]
    assert "default/nvidia-device-plugin-daemonset-x on gpu" in found["rivals"]


def test_the_doctor_names_what_does_not_fit_an_autoscaler_or_another_scheduler(release):
    cluster, pools = release.cluster, "/apis/karpenter.sh/v1/nodepools"
    definition = cluster.define_loosely("karpenter.sh/v1", "NodePool", scope="Cluster")
    spec = {"template": {"metadata": {"labels": {"aliquot.io/agent": "true"}}}, "limits": {"nvidia.com/gpu": 8}}
    cluster.request(
        "POST", pools, {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "gpu"}, "spec": spec}
    )
    cluster.create(pod("theirs", gpu=1, namespace="opted-out", spec=PLAIN))
    try:
        found = doctor(release)
    finally:
        cluster.request("DELETE", "/api/v1/namespaces/opted-out/pods?gracePeriodSeconds=0")
        cluster.request("DELETE", definition)
        eventually(lambda: cluster.request("GET", definition, allow=[404]).get("code") == 404)
    assert found.keys() == {"autoscaler", "exclusions", "rivals"}
    assert "warning: the NodePool gpu limits nvidia.com/gpu to 8" in found["autoscaler"]
    assert "failed" not in found["autoscaler"]
    assert (
        "by the label hami.io/webhook=ignore, kube-scheduler may put the GPU pods of opted-out" in found["exclusions"]
    )
    assert "opted-out/theirs (not placed yet)" in found["rivals"]


def test_from_the_agents_pod_the_doctor_checks_the_nodes_and_says_what_it_may_not(release):
    found = doctor(release, release.kubeconfig_of(*release.pods("agent")))
    lacks = "warning: not checked: system:serviceaccount:aliquot:aliquot-agent may not"
    assert found == {
        "scheduler": f"{lacks} list leases",
        "webhook": f"{lacks} create pods",
        "hiding": f"{lacks} create pods",
        "policies": f"{lacks} list validatingadmissionpolicybindings",
        "permissions": f"{lacks} create subjectaccessreviews",
        "exclusions": f"{lacks} list mutatingwebhookconfigurations",
        "autoscaler": f"{lacks} list configmaps",
    }


def test_the_doctor_fails_while_a_limit_is_not_in_force(release):
    cluster, rig = release.cluster, release.rig
    cluster.create(pod("static", gpu=1, mem=1000, spec=PLAIN))
    wait_until_running(cluster, "static")
    card = rig.uuids.index(cluster.grants("static")["main"][0]["uuid"])
    with rig.unshimmed(card, 500, cgroup=rig.cgroup("static")):
        eventually(lambda: "GpuLimitNotEnforced" in dict(cluster.events("static")) and rig.published().get("problems"))
        assert doctor(release)["limits"].startswith(f"failed: default/static on {NODE}: NoShim: container main runs")
    eventually(lambda: not rig.published().get("problems"))
    assert doctor(release) == {}


# The last two leave the release without a card, and without its agent.


def test_a_fault_reaches_the_events_the_doctor_and_top(release):
    cluster, rig = release.cluster, release.rig
    cluster.create(pod("hit", gpu=1, spec=PLAIN))
    wait_until_running(cluster, "hit")
    uuid = cluster.grants("hit")["main"][0]["uuid"]
    rig.driver.raise_xid(uuid, 79)
    for name in (NODE, "hit"):
        eventually(lambda name=name: [text for why, text in cluster.events(name) if why == "GpuFault" and "79" in text])
    eventually(lambda: not all(card.get("healthy", True) for card in rig.cards()))
    assert doctor(release)["cards"].startswith(f"warning: out of service on {NODE}: {uuid}: Xid 79")
    assert "unhealthy (Xid 79" in run("top", "--kubeconfig", cluster.kubeconfig).stdout


def test_the_doctor_says_why_the_agent_has_no_pod(release):
    cluster, classes = release.cluster, "/apis/node.k8s.io/v1/runtimeclasses"
    daemon_set = "/apis/apps/v1/namespaces/aliquot/daemonsets/aliquot-agent"

    def select(value):
        cluster.request("PATCH", daemon_set, {"spec": {"template": {"spec": {"nodeSelector": {"pool": value}}}}})

    cluster.request("DELETE", f"{classes}/nvidia")
    eventually(lambda: "RuntimeClass" in refusal(cluster, "POST", PODS, pod("p", spec={"runtimeClassName": "nvidia"})))
    cluster.create(bare_node("new", labels={"aliquot.io/agent": "true"}))
    assert "failed: the agent has no pod on new: the RuntimeClass nvidia does not exist" in doctor(release)["agents"]
    as_agent = doctor(release, release.kubeconfig_of(*release.pods("agent")))["agents"]
    assert "failed: the agent has no pod on new: see" in as_agent and "may not list daemonsets" in as_agent

    enforce = noting("pod-security.kubernetes.io/enforce", "baseline", "labels")
    cluster.request("PATCH", HOME, enforce)
    cluster.request("POST", classes, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    eventually(lambda: "violates PodSecurity" in doctor(release)["agents"])

    select("gpus")
    assert "its DaemonSet selects only nodes with the label pool=gpus" in doctor(release)["agents"]

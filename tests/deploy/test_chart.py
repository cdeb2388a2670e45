"""What the chart renders. tests/integration/install/test_chart_install.py installs it."""

import json
import shutil
import subprocess
from itertools import product

import pytest
import ryaml
from cel_expr_python import cel
from cel_expr_python.ext import ext_optional

from aliquot.admission.registration import registration
from aliquot.agent.device_plugin import handover
from aliquot.cli.main import app
from aliquot.cluster.live.autoscalers import STATUS_CONFIG_MAP
from aliquot.manifests.admission.mutate import admit
from aliquot.manifests.dialects.native import EXEMPT_NAMESPACES
from aliquot.manifests.dialects.registry import ALLOCATION_ANNOTATIONS, REQUEST_ANNOTATIONS, RESOURCES
from aliquot.manifests.readers import known_kinds
from aliquot.manifests.readers.node_shapes import read_node_shape
from aliquot.manifests.readers.placeholders import NAMESPACE, placeholder_namespace
from aliquot.manifests.vendors.registry import VENDORS
from aliquot.manifests.workloads.registry import ADAPTER_OF, SUSPENDABLE
from aliquot.model.policy import ACCELERATORS
from tests.support.builders.objects import container, owned_by, pod
from tests.support.programs.release import CHART, EVERYTHING, helm


@pytest.fixture
def template(tmp_path):
    def template(values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return helm(
            tmp_path, "template", CHART, "--namespace=gpus", "--kube-version=1.30.0", "-f", tmp_path / "values.json"
        )

    return template


def by_name(done):
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in ryaml.loads_all(done.stdout) if each}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_it_renders_the_same_each_time_and_each_command_takes_its_flags(template, values):
    first = template(values)
    assert template(values).stdout == first.stdout
    workloads = [each for (kind, _), each in by_name(first).items() if kind in ("Deployment", "DaemonSet")]
    assert len(workloads) == 3
    for workload in workloads:
        container = workload["spec"]["template"]["spec"]["containers"][0]
        _, name = container["command"]
        app.commands[name].make_context(name, container["args"] + ["--node=n"] * (name == "agent"))


@pytest.mark.parametrize("agent", [{}, {"driverRoot": "/opt/driver"}], ids=["runtime class", "driver root"])
def test_the_observer_can_write_nothing_on_the_host_and_keeps_off_the_agents_nodes(template, agent):
    rendered = by_name(
        template({"observer": {"enabled": True}, "agent": agent, "monitoring": {"serviceMonitors": True}})
    )
    spec = rendered["DaemonSet", "aliquot-observer"]["spec"]["template"]["spec"]
    (main,) = spec["containers"]
    assert app.commands["agent"].make_context("agent", [*main["args"], "--node=n"]).params["observe"]
    on_host = {volume["name"] for volume in spec["volumes"] if "hostPath" in volume}
    assert {mount["name"] for mount in main["volumeMounts"] if mount.get("readOnly")} == on_host
    assert main["securityContext"].get("privileged", False) is bool(agent)
    assert spec["nodeSelector"] == {"aliquot.io/observer": "true"}
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchExpressions"] == [{"key": "aliquot.io/agent", "operator": "NotIn", "values": ["true"]}]
    assert ("ServiceMonitor", "aliquot-observer") in rendered


def test_the_sandbox_registers_the_webhook_on_the_same_terms(template):
    charted = by_name(template({"takeover": ["a"]}))["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"]
    assert registration(charted[0]["clientConfig"], ["a"], EXEMPT_NAMESPACES)["webhooks"] == charted


def is_gpu_pod(built, expression="gpu-pod.cel"):
    environment = cel.NewEnv(variables={"object": cel.Type.DYN}, extensions=[ext_optional.ExtOptional()])
    return environment.compile((CHART / "files" / expression).read_text()).eval(data={"object": built}).value()


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource.name)
def test_the_webhook_matches_exactly_the_resources_that_ask_for_a_gpu(resource):
    limits = {resource.name.replace("*", "any"): 1}
    assert is_gpu_pod(pod("p", **limits)) is resource.asks
    assert is_gpu_pod(pod("p", init=[container("setup", **limits)])) is resource.asks


def test_the_webhook_matches_the_implicit_resource_of_a_device_class():
    assert is_gpu_pod(pod("p", **{"deviceclass.resource.kubernetes.io/any": 1})) is True


@pytest.mark.parametrize(("name", "count", "is_routed"), [("card", 1, True), ("card", 0, False), ("nic", 1, False)])
def test_a_chosen_extended_resource_is_matched_and_routed(template, name, count, is_routed):
    rendered = by_name(template({"webhook": {"extendedResources": ["example.com/card"]}}))
    built = pod("p", spec={"schedulerName": "default-scheduler"}, **{f"example.com/{name}": count})
    condition = rendered["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"][0]["matchConditions"][1]
    environment = cel.NewEnv(variables={"object": cel.Type.DYN}, extensions=[ext_optional.ExtOptional()])
    assert environment.compile(condition["expression"]).eval(data={"object": built}).value() is is_routed
    flags = rendered["Deployment", "aliquot-webhook"]["spec"]["template"]["spec"]["containers"][0]["args"]
    chosen = frozenset(app.commands["webhook"].make_context("webhook", flags).params["extended_resource"])
    mutation = admit(built, frozenset({"default-scheduler"}), "", hide_everywhere=True, extended=chosen)
    assert mutation.is_routed is is_routed
    assert ("env" not in mutation.pod["spec"]["containers"][0]) is is_routed


@pytest.mark.parametrize("key", REQUEST_ANNOTATIONS)
def test_the_webhook_matches_each_annotation_that_asks_for_a_gpu(key):
    assert is_gpu_pod(pod("p", annotations={key: "1"})) is True


def in_group(name):
    return pod("p", spec={"schedulerName": "default-scheduler", "schedulingGroup": {"podGroupName": name}})


@pytest.mark.parametrize(
    ("built", "is_routed"),
    [
        (pod("p"), False),
        (in_group("train"), True),
        (pod("p", spec={"workloadRef": {"name": "w", "podGroup": "g"}}), True),
        (owned_by(in_group("launcher-and-workers"), "Job", "launcher"), True),
        (owned_by(in_group("backup-5c7d-backup-pgt-0-6f8b"), "Job", "backup"), False),
        (owned_by(in_group("train-5c7d-train-pgt-0-6f8b"), "Job", "launcher"), True),
        (owned_by(in_group("backup-5c7d-backup-pgt-0-6f8b"), "ReplicaSet", "backup"), True),
    ],
)
def test_a_pod_with_no_gpu_is_matched_and_routed_if_its_group_may_have_other_pods(built, is_routed):
    assert is_gpu_pod(built, "group-pod.cel") is is_routed
    assert admit(built, frozenset({"default-scheduler", "aliquot"}), "", hide_everywhere=False).is_routed is is_routed


def test_a_policy_guards_each_annotation_that_records_an_allocation(template):
    validations = by_name(template({}))["ValidatingAdmissionPolicy", "aliquot-pod-records"]["spec"]["validations"]
    guarded = {key for key in ALLOCATION_ANNOTATIONS for each in validations if f"'{key}'" in each["expression"]}
    assert guarded == ALLOCATION_ANNOTATIONS


def test_it_may_patch_just_the_workloads_that_it_suspends_and_a_policy_holds_each(template):
    fields = ryaml.loads((CHART / "files/suspend-fields.yaml").read_text())
    assert fields == {kind.resource: list(ADAPTER_OF[kind].suspend_field.path) for kind in SUSPENDABLE.values()}
    rendered = by_name(template({"ownerKinds": {"rayjobs.ray.io": False, "rollouts.argoproj.io": True}}))

    def named(rules):
        return {f"{plural}.{group}" for rule in rules for group in rule["apiGroups"] for plural in rule["resources"]}

    rights = rendered["ClusterRole", "aliquot-scheduler"]["rules"]
    assert named(rule for rule in rights if rule["verbs"] == ["get", "patch"]) == fields.keys() - {"rayjobs.ray.io"}
    policy = rendered["ValidatingAdmissionPolicy", "aliquot-suspend"]
    assert named(policy["spec"]["matchConstraints"]["resourceRules"]) == fields.keys()


def test_owner_kinds_change_the_rights_and_the_flags_together(template):
    def read(chosen):
        rendered = by_name(template({"ownerKinds": chosen}))
        rules = (
            rule for rule in rendered["ClusterRole", "aliquot-scheduler"]["rules"] if rule["verbs"] == ["list", "watch"]
        )
        flags = rendered["Deployment", "aliquot-scheduler"]["spec"]["template"]["spec"]["containers"][0]["args"]
        params = app.commands["scheduler"].make_context("scheduler", flags).params
        rights = {f"{plural}.{group}" for rule in rules for group in rule["apiGroups"] for plural in rule["resources"]}
        return rights, params["owner_kind"], params["ignore_owner_kind"]

    added, removed = "rollouts.argoproj.io", "workflows.argoproj.io"
    usual = read({})[0]
    assert removed in usual
    assert read({added: True, removed: False, "other.example.com": False}) == (
        usual - {removed} | {added},
        (added,),
        (removed,),
    )


def test_the_scheduler_may_watch_exactly_the_kinds_that_it_reads(template):
    rules = by_name(template({}))["ClusterRole", "aliquot-scheduler"]["rules"]
    watching = [rule for rule in rules if {"list", "watch"} <= set(rule["verbs"])]
    allowed = {(group, plural) for rule in watching for group in rule["apiGroups"] for plural in rule["resources"]}
    assert allowed == {(kind.group, kind.plural) for kind in known_kinds.WATCHED} | {("", "configmaps")}
    assert [rule["resourceNames"] for rule in rules if "configmaps" in rule["resources"]] == [[STATUS_CONFIG_MAP]]


@pytest.mark.parametrize(("values", "hides"), [({}, True), ({"webhook": {"hideGpusEverywhere": False}}, False)])
def test_cards_are_hidden_by_default_by_a_webhook_that_fails_open(template, values, hides):
    rendered = by_name(template(values))
    webhooks = rendered["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"]
    assert [each["failurePolicy"] for each in webhooks] == ["Fail", "Ignore"]
    flags = rendered["Deployment", "aliquot-webhook"]["spec"]["template"]["spec"]["containers"][0]["args"]
    assert app.commands["webhook"].make_context("webhook", flags).params["hide_gpus_everywhere"] == hides
    assert app.commands["webhook"].make_context("webhook", []).params["hide_gpus_everywhere"]


def test_placeholders_get_a_restricted_namespace_of_their_own_and_the_scheduler_its_shapes(template):
    rendered = by_name(template(EVERYTHING))
    assert (
        placeholder_namespace("")["metadata"]["labels"].items()
        <= rendered["Namespace", NAMESPACE]["metadata"]["labels"].items()
    )
    flags = rendered["Deployment", "aliquot-scheduler"]["spec"]["template"]["spec"]["containers"][0]["args"]
    given = app.commands["scheduler"].make_context("scheduler", flags).params
    assert (given["demand"], given["demand_namespace"]) == ("on", NAMESPACE)
    assert [len(read_node_shape("", each).cards) for each in given["node_shape"]] == [8]
    assert "a namespace of its own" in template({"demand": {"namespace": "gpus"}}).stderr


def agent_pod(done):
    return by_name(done)["DaemonSet", "aliquot-agent"]["spec"]["template"]


def host_paths(spec):
    """By where the agent sees each."""
    paths = {each["name"]: each.get("hostPath", {}).get("path") for each in spec["volumes"]}
    return {mount["mountPath"]: paths[mount["name"]] for mount in spec["containers"][0]["volumeMounts"]}


def variables(spec):
    return {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}


def test_by_default_the_agent_gets_cuda_from_nvidias_runtime_and_time_to_leave(template):
    spec = agent_pod(template({}))["spec"]
    assert spec["runtimeClassName"] == "nvidia"
    assert spec["terminationGracePeriodSeconds"] >= handover._MOST_SECONDS + 10
    assert variables(spec)["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    assert "initContainers" not in spec


@pytest.mark.parametrize(
    ("name", "root"), [("gke", "/home/kubernetes/bin/nvidia"), ("gpu-operator", "/run/nvidia/driver")]
)
def test_the_value_files_need_no_runtime_class_and_make_a_cdi_spec_that_a_reboot_removes(template, name, root):
    spec = agent_pod(template(ryaml.loads((CHART.parent / "values" / f"{name}.yaml").read_text())))["spec"]
    assert "runtimeClassName" not in spec and "NVIDIA_VISIBLE_DEVICES" not in variables(spec)
    link, generate = (each["command"] for each in spec["initContainers"])
    assert (host_paths(spec)[link[-2]], variables(spec)["LD_LIBRARY_PATH"]) == (root, link[-1])
    assert {f"--driver-root={root}", "--output=/var/run/cdi/nvidia.yaml"} <= set(generate)


@pytest.mark.parametrize("layout", ["lib64", "usr/lib/x86_64-linux-gnu"])
def test_only_the_drivers_libraries_are_linked_once_they_are_there(template, tmp_path, layout):
    folder, links = tmp_path / "root" / layout, tmp_path / "links"
    links.mkdir()
    command = agent_pod(template({"agent": {"driverRoot": "/driver"}}))["spec"]["initContainers"][0]["command"]
    assert "$$" not in command[2] and "$(" not in command[2], "the kubelet would expand these"
    driver = {"libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"}
    with subprocess.Popen([*command[:-2], tmp_path / "root", links], stdout=subprocess.PIPE, text=True) as linking:
        try:
            assert linking.stdout.readline().startswith("waiting for")
            folder.mkdir(parents=True)
            for name in (*driver, "libc.so.6"):
                (folder / name).touch()
            assert linking.wait(30) == 0
        finally:
            linking.kill()
    assert {link.resolve() for link in links.iterdir()} == {folder / name for name in driver}


@pytest.mark.parametrize(
    ("agent", "folder"),
    [
        ({}, "/var/lib/kubelet/device-plugins"),
        ({"kubeletDir": "/data/kubelet"}, "/data/kubelet/device-plugins"),
        ({"devicePluginDir": "/plugins"}, "/plugins"),
    ],
)
def test_the_plugin_folder_can_be_named(template, agent, folder):
    assert host_paths(agent_pod(template({"agent": agent}))["spec"])["/var/lib/kubelet/device-plugins"] == folder


def test_a_quota_covers_each_critical_priority_class_in_use(template):
    def covered(values):
        quota = by_name(template(values)).get(("ResourceQuota", "aliquot-critical-pods"))
        return quota and quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"]

    own = {"priorityClassName": "own"}
    assert covered({}) == ["system-cluster-critical", "system-node-critical"]
    assert covered({"agent": own}) == ["system-cluster-critical"]
    assert covered(dict.fromkeys(("scheduler", "webhook", "agent"), own)) is None


def test_the_optional_parts(template):
    rendered = by_name(template(EVERYTHING))
    assert ("Secret", "aliquot-webhook") not in rendered
    assert {verb for rule in rendered["ClusterRole", "aliquot-webhook"]["rules"] for verb in rule["verbs"]} == {
        "list",
        "watch",
    }
    volumes = rendered["Deployment", "aliquot-webhook"]["spec"]["template"]["spec"]["volumes"]
    certificate = rendered["Certificate", "aliquot-webhook"]["spec"]
    assert (certificate["secretName"], certificate["dnsNames"]) == (
        volumes[1]["secret"]["secretName"],
        ["aliquot-webhook.gpus.svc"],
    )
    agent = rendered["DaemonSet", "aliquot-agent"]["spec"]["template"]
    assert (agent["metadata"]["annotations"], host_paths(agent["spec"])["/tools"]) == ({"team": "ml"}, "/opt/tools")
    for name in ("alerts", "recording-rules"):
        rule = rendered["PrometheusRule", f"aliquot-{name}"]
        assert rule["spec"] == ryaml.loads((CHART / "files" / f"{name}.yaml").read_text())
        assert rule["metadata"]["labels"]["release"] == "1"
    dashboard = rendered["ConfigMap", "aliquot-dashboard"]
    assert json.loads(dashboard["data"]["aliquot.json"]) == json.loads((CHART / "files" / "dashboard.json").read_text())
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_a_monitoring_label_replaces_the_charts_own(template):
    labels = {"app.kubernetes.io/instance": "prometheus", "grafana_dashboard": "gpus"}
    monitoring = {"serviceMonitors": True, "grafanaDashboard": True, "labels": labels}
    done = template({"monitoring": monitoring})
    for key in (("ServiceMonitor", "aliquot-agent"), ("ConfigMap", "aliquot-dashboard")):
        assert labels.items() < by_name(done)[key]["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [{}, {"requireQueue": True}])
def test_the_scheduler_and_the_webhook_require_a_queue_together(template, values):
    objects = by_name(template(values))
    specs = (objects["Deployment", f"aliquot-{name}"]["spec"]["template"]["spec"] for name in ("scheduler", "webhook"))
    assert ["--require-queue" in spec["containers"][0]["args"] for spec in specs] == [bool(values)] * 2


def test_compaction_is_off_unless_it_is_asked_for(template):
    for values, is_on in (({}, False), ({"scheduler": {"compact": True}}, True)):
        spec = by_name(template(values))["Deployment", "aliquot-scheduler"]["spec"]["template"]["spec"]
        assert ("--compact" in spec["containers"][0]["args"]) == is_on


def test_the_first_releases_values_give_the_same_objects(template, tmp_path):
    """`helm upgrade --reuse-values` puts the installed release's values in place of the chart's own."""
    released = json.loads((CHART.parents[1] / "tests/compatibility/v1/surface.json").read_text())["chart"]
    values = {
        key: value if key in released else {name: each for name, each in value.items() if f"{key}.{name}" in released}
        for key, value in ryaml.loads((CHART / "values.yaml").read_text()).items()
        if any(name.partition(".")[0] == key for name in released)
    }
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(values))
    reused = helm(tmp_path, "template", chart, "--namespace=gpus", "--kube-version=1.30.0")
    assert by_name(reused) == by_name(template({}))


@pytest.mark.parametrize(("mode", "flag"), [(False, "off"), (True, "on"), ("off", "off"), ("auto", "auto")])
def test_a_bare_on_or_off_is_a_demand_mode(template, mode, flag):
    spec = by_name(template({"demand": {"mode": mode}}))["Deployment", "aliquot-scheduler"]["spec"]["template"]["spec"]
    assert f"--demand={flag}" in spec["containers"][0]["args"]


def test_a_value_may_be_null(template):
    """Which is how a user takes a default out."""
    own = dict.fromkeys(("extraArgs", "resources", "priorityClassName", "nodeSelector", "tolerations"))
    values = dict.fromkeys(("scheduler", "webhook", "agent"), own) | dict.fromkeys(("takeover", "exemptNamespaces"))
    rendered = by_name(template(values | {"monitoring": {"grafanaDashboard": True, "labels": None}}))
    assert "tolerations" not in rendered["DaemonSet", "aliquot-agent"]["spec"]["template"]["spec"]
    assert rendered["ConfigMap", "aliquot-dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"


@pytest.mark.parametrize(
    ("values", "place"),
    [
        ({"takeOver": ["kai-scheduler"]}, "takeOver"),
        ({"takeover": "kai-scheduler"}, "takeover"),
        ({"takeover": ["default-scheduler"]}, "takeover"),
        ({"exemptNamespaces": ["a' || true"]}, "exemptNamespaces"),
        ({"agent": {"stateDir": "relative"}}, "stateDir"),
        ({"agent": {"driverRoot": "relative"}}, "driverRoot"),
        ({"agent": {"cdiDevices": ["gdrcopy"]}}, "cdiDevices"),
        ({"agent": {"kubeletDir": None}}, "kubeletDir"),
        ({"image": {"repository": None}}, "repository"),
        ({"ownerKinds": {"*.example.com": True}}, "*.example.com"),
        ({"ownerKinds": {"secrets": True}}, "secrets"),
    ],
)
def test_a_wrong_value_is_refused(template, values, place):
    done = template(values)
    assert done.returncode == 1
    assert "schema" in done.stderr and place in done.stderr


@pytest.mark.parametrize("chosen", [None, ["example.com/npu", "aws.amazon.com/neuron"], []], ids=str)
def test_the_api_server_the_webhook_and_the_scheduler_agree_on_the_accelerators(template, chosen):
    rendered = by_name(template({} if chosen is None else {"accelerators": chosen}))
    expected = ACCELERATORS if chosen is None else tuple(chosen)
    for name in ("scheduler", "webhook"):
        flags = rendered["Deployment", f"aliquot-{name}"]["spec"]["template"]["spec"]["containers"][0]["args"]
        assert app.commands[name].make_context(name, flags).params["accelerators"] == expected
    condition = rendered["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"][0]["matchConditions"][1]
    environment = cel.NewEnv(variables={"object": cel.Type.DYN}, extensions=[ext_optional.ExtOptional()])
    matches = environment.compile(condition["expression"])
    others = ["example.com/npu", "amd.com/nic", "gpu.intel.com/i915_monitoring", "huawei.com/Ascend310P-4c.3cpu"]
    others += ["amd.com/cpx_nps4", "gpu.intel.com/memory.max", "huawei.com/Ascend910B-memory", "huawei.com/npu-core"]
    others += ["aws.amazon.com/neuroncore", "aws.amazon.com/neurondevice"]
    for name, count in product((*ACCELERATORS, *others), (0, 1)):
        built = pod("p", spec={"schedulerName": "default-scheduler"}, **{name: count})
        mutation = admit(built, frozenset({"default-scheduler"}), "", hide_everywhere=True, accelerators=expected)
        assert matches.eval(data={"object": built}).value() is mutation.is_routed, name
    assert all(vendor.slices in condition["expression"] for vendor in VENDORS if expected)

"""What the chart renders. tests/live/test_release.py installs it."""

import json

import pytest
import ryaml

from aliquot.admission.registration import registration
from aliquot.cli.main import app
from aliquot.manifests.native import EXEMPT_NAMESPACES
from tests.support.release import CHART, EVERYTHING, helm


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


def test_the_sandbox_registers_the_webhook_on_the_same_terms(template):
    (charted,) = by_name(template({"takeover": ["a"]}))["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"]
    assert registration(charted["clientConfig"], ["a"], EXEMPT_NAMESPACES)["webhooks"] == [charted]


def test_the_optional_parts(template):
    rendered = by_name(template(EVERYTHING))
    assert ("Secret", "aliquot-webhook") not in rendered
    assert ("ClusterRole", "aliquot-webhook") not in rendered
    volumes = rendered["Deployment", "aliquot-webhook"]["spec"]["template"]["spec"]["volumes"]
    certificate = rendered["Certificate", "aliquot-webhook"]["spec"]
    assert (certificate["secretName"], certificate["dnsNames"]) == (
        volumes[1]["secret"]["secretName"],
        ["aliquot-webhook.gpus.svc"],
    )
    webhooks = rendered["MutatingWebhookConfiguration", "aliquot-webhook"]["webhooks"]
    assert [each["failurePolicy"] for each in webhooks] == ["Fail", "Ignore"]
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
        ({"agent": {"kubeletDir": None}}, "kubeletDir"),
        ({"image": {"repository": None}}, "repository"),
    ],
)
def test_a_wrong_value_is_refused(template, values, place):
    done = template(values)
    assert done.returncode == 1
    assert "schema" in done.stderr and place in done.stderr

"""The Grafana dashboard, the alerts and the chargeback queries, checked by Prometheus and promtool."""

import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import ryaml

from aliquot.sandbox.children import Child
from tests.support.builders.objects import CEILING, pod
from tests.support.builders.teams import queue
from tests.support.cluster import eventually
from tests.support.planning import command
from tests.support.programs import debian
from tests.support.programs.conda import installed
from tests.support.rig import working
from tests.support.scrape import get

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy" / "chart" / "files" / "alerts.yaml"
GRAFANA = json.loads(ALERTS.with_name("dashboard.json").read_text())
RULES = {rule["alert"]: rule for group in ryaml.loads(ALERTS.read_text())["groups"] for rule in group["rules"]}
REPORTS = re.findall(r"```promql\n(.*?)```", (ROOT / "docs" / "chargeback.md").read_text(), re.DOTALL)

CARD, QUEUE = '{node="n",uuid="u",index="0"}', '{queue="ml"}'
WEBHOOK = 'apiserver_admission_webhook_rejection_count{name="pods.aliquot.io",error_type="calling_webhook_error"}'
DRIVER_REFUSALS = 'aliquot_container_gpu_memory_driver_refusals_total{pod="p"}'
FAILED_WAITS = 'aliquot_container_gpu_memory_failed_waits_total{pod="p"}'
# A series, how it goes when all is well, and the alert that fires if it goes otherwise. A step is a minute.
COURSES = [
    ("aliquot_scheduler_leader", "1x70", "AliquotNoLeader", "0x70"),
    (WEBHOOK, "3x70", "AliquotWebhookUnreachable", "3+1x70"),
    (f"aliquot_gpu_healthy{CARD}", "1x70", "AliquotAgentDown", "1x10 stale"),
    (f"aliquot_gpu_healthy{CARD}", "1x70", "AliquotCardUnhealthy", "1x62 0x4 1x3"),  # out for five minutes
    ('aliquot_gpu_limit_not_enforced{pod="p",reason="NoShim"}', "1 stale", "AliquotLimitNotEnforced", "1x70"),
    (DRIVER_REFUSALS, "1x70", "AliquotOutOfMemoryInsideGrant", "1x60 2x9"),
    (DRIVER_REFUSALS, "1x70", "AliquotOutOfMemoryInsideGrant", "_x60 1x9"),
    (FAILED_WAITS, "1x70", "AliquotLentMemoryNotReturned", "0x20 stale _x38 1x9"),
    (FAILED_WAITS, "1x70", "AliquotLentMemoryNotReturned", "_x60 1x9"),
    ('aliquot_container_gpu_borrower_stops_total{pod="p"}', "1x70", "AliquotBorrowerStopped", "0x60 1x9"),
    (f"aliquot_gpu_memory_granted_bytes{CARD}", "100x70", "AliquotCardOverfilled", "101x70"),
    ('aliquot_scheduler_binds_total{outcome="refused"}', "0+1x70", "AliquotBindsFailing", "0+9x70"),
    ('aliquot_scheduler_pending_pods{reason="NotTried"}', "5x70", "AliquotSchedulerBehind", "500x70"),
    ('aliquot_agent_refused_starts_total{reason="NoGrant"}', "2x70", "AliquotStartsRefused", "2+1x70"),
    (f"aliquot_queue_gpu_allocated_cards{QUEUE}", "3.5x70", "AliquotQueueStarved", "2x70"),
    ('aliquot_container_gpu_memory_refusals_total{pod="p"}', "1x70", "AliquotSliceExhausted", "1x60 2x9"),
]
WELL = {series: well for series, well, _, _ in COURSES} | {
    f"aliquot_gpu_granted_containers{CARD}": "1x70",
    f"aliquot_gpu_memory_offered_bytes{CARD}": "100x70",
    'aliquot_scheduler_binds_total{outcome="bound"}': "0+20x70",
    f"aliquot_queue_gpu_fair_share_cards{QUEUE}": "4x70",
}


@pytest.fixture
def promtool():
    program = installed(debian.promtool)
    return lambda *arguments, **options: subprocess.run(
        [program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120, **options
    )


def expecting(courses, interval, at, samples_by_query):
    return {
        "interval": interval,
        "input_series": [{"series": series, "values": values} for series, values in courses.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": at, "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()]}
            for query, samples in samples_by_query.items()
        ],
    }


def test_each_alert_fires_on_its_own_fault_alone(promtool, tmp_path):
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [expecting(WELL, "1m", "65m", {firing: {}})]
    for series, _, alert, ill in COURSES:
        tests.append(expecting(WELL | {series: ill}, "1m", "65m", {firing: {f'{{alertname="{alert}"}}': 1}}))
    assert {alert for _, _, alert, _ in COURSES} == RULES.keys()
    assert all(f"`{alert}`" in (ROOT / "docs" / "monitoring.md").read_text() for alert in RULES)
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    for done in (promtool("check", "rules", ALERTS), promtool("test", "rules", tmp_path / "tests.yaml")):
        assert done.returncode == 0, done.stdout


def test_an_old_refusal_by_the_driver_is_no_alert_when_the_agent_has_a_new_address(promtool, tmp_path):
    before, after = (DRIVER_REFUSALS.replace("{", f'{{instance="{name}",') for name in ("old", "new"))
    courses = {before: "1x40 stale", after: "_x42 1x20"}
    alert = 'count(ALERTS{alertname="AliquotOutOfMemoryInsideGrant"})'
    tests = [expecting(courses, "1m", at, {alert: {}}) for at in ("45m", "56m")]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    done = promtool("test", "rules", tmp_path / "tests.yaml")
    assert done.returncode == 0, done.stdout


def test_the_dashboard_calls_no_container_oversized_that_was_refused_or_borrows(promtool, tmp_path):
    [panel] = (each for each in GRAFANA["panels"] if each["title"].startswith("Oversized"))
    query = panel["targets"][0]["expr"].replace("$namespace", ".*").replace("$__range", "5m")
    courses = {
        f'aliquot_container_gpu_memory_{name}{{pod="{pod}"}}': f"{value}x5"
        for pod, values in {"large": (8, 1, 0), "refused": (8, 1, 1), "borrower": (8, 9, 0)}.items()
        for name, value in zip(("limit_bytes", "used_bytes", "refusals_total"), values, strict=True)
    }
    tests = [expecting(courses, "1m", "4m", {query: {'{pod="large"}': 7}})]
    (tmp_path / "tests.yaml").write_text(json.dumps({"tests": tests}))
    done = promtool("test", "rules", tmp_path / "tests.yaml")
    assert done.returncode == 0, done.stdout


def test_dcgms_series_are_joined_to_each_container_on_the_card(promtool, tmp_path):
    """The agent is scraped with and without `honor_labels`, and DCGM's series carry its exporter's own pod."""
    agent, exporter = 'job="a",instance="i"', 'namespace="gpu-operator",pod="dcgm-x",container="exporter"'
    clashing = 'namespace="aliquot",pod="agent-x",container="agent",exported_namespace="ml",exported_container="main"'
    limit = "aliquot_container_gpu_memory_limit_bytes"
    rules = ALERTS.with_name("recording-rules.yaml")
    names = re.findall(r"record: aliquot:container:(\w+)", rules.read_text())
    courses = {
        **{f'aliquot_gpu_healthy{{{agent},node="n",uuid="{uuid}"}}': "1x5" for uuid in ("u", "idle", "MIG-1")},
        f'aliquot_gpu_mig_instance_info{{{agent},uuid="MIG-1",parent="m"}}': "1x5",
        f'{limit}{{{agent},uuid="u",namespace="ml",pod="chat",container="main"}}': "100x5",
        f'{limit}{{{agent},uuid="u",{clashing},exported_pod="train"}}': "100x5",
        f'{limit}{{{agent},uuid="MIG-1",namespace="ml",pod="small",container="main"}}': "100x5",
        **{f'{name}{{{exporter},UUID="{uuid}"}}': "70x5" for name in names for uuid in ("u", "idle", "m")},
    }
    joined = [f'{{UUID="u",namespace="ml",pod="{name}",container="main"}}' for name in ("chat", "train")]
    queries = {f"aliquot:container:{name} + 0": dict.fromkeys(joined, 70) for name in names}
    queries["aliquot:container_gpu:dcgm_labels + 0"] = dict.fromkeys(joined, 1)
    assert "DCGM_FI_DEV_GPU_UTIL" in names
    tests = {"rule_files": [str(rules)], "tests": [expecting(courses, "1m", "4m", queries)]}
    (tmp_path / "tests.yaml").write_text(json.dumps(tests))
    done = promtool("test", "rules", tmp_path / "tests.yaml")
    assert done.returncode == 0, done.stdout


def test_a_month_is_charged_across_an_agents_restart(promtool, tmp_path):
    """Two cards for 30 days, a quarter used. The agent restarts half way, and its counters with it."""
    labels = '{namespace="lab",queue="ml",model="T4"}'
    courses = {
        f"aliquot_gpu_granted_seconds_total{labels}": "0+600x4319 600+600x4320",
        f"aliquot_gpu_used_seconds_total{labels}": "0+150x4319 150+150x4320",
        f"aliquot_queue_gpu_allocated_cards{QUEUE}": "3x8640",
    }
    expected = [{labels: 1440}, {labels: 360}, {QUEUE: 25}, {QUEUE: 216}]
    cases = zip(REPORTS, (1, 1, 100, 0.1), expected, strict=True)  # Prometheus 2 samples both ends of a range
    queries = {f"round({scale} * ({query}))": samples for query, scale, samples in cases}
    (tmp_path / "tests.yaml").write_text(
        json.dumps({"evaluation_interval": "1d", "tests": [expecting(courses, "5m", "30d", queries)]})
    )
    done = promtool("test", "rules", tmp_path / "tests.yaml")
    assert done.returncode == 0, done.stdout


def test_prometheus_scrapes_the_sandbox_and_every_query_returns_data(programs, promtool, start_prometheus, tmp_path):
    state = tmp_path / "state"

    def create(*items):
        flags = ["--kubeconfig", state / "kubeconfig", "--cache-dir", tmp_path / "cache", "--validate=false"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        subprocess.run([programs / "kubectl", "create", "-f", "-", *flags], input=listed, text=True, check=True)

    sandbox = Child("sandbox", command("sandbox", "--dir", state, "--idle-seconds=3"), tmp_path)
    try:
        sandbox.wait_until((state / "sandbox.json").exists)
        pages = json.loads((state / "sandbox.json").read_text())["metrics"]
        targets = [urlsplit(url).netloc for url in pages]
        query = start_prometheus({"job_name": "any", "static_configs": [{"targets": targets}]}, rules=[ALERTS])
        eventually(lambda: [series["value"][1] for series in query("up")] == ["1"] * len(pages))
        busy, idle = working(takes=3000, busy=40, gpu=1, mem=4000, cores=80), working(takes=500, gpu=1, mem=8000)
        create(queue("default", 1), pod("busy", busy), pod("idle", idle), pod("huge", gpu=1, mem=900000))
        create(pod("spiky", working(takes=2000, gpu=1, mem=1000), annotations={CEILING: "card"}))

        variables = {"$__rate_interval": "5m", "$__range": "5m"}
        variables |= {f"${v['name']}": v["allValue"] for v in GRAFANA["templating"]["list"] if "allValue" in v}
        queries = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", ())]
        queries = [re.sub(r"\$\w+", lambda name: variables[name[0]], each) for each in queries]
        for variable in (v for v in GRAFANA["templating"]["list"] if v["type"] == "query"):
            series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            queries.append(f'{series}{{{label}!=""}}')
        queries += REPORTS[:3]
        assert len(queries) > 25

        def all_answer():
            queries[:] = [each for each in queries if not any(math.isfinite(float(s["value"][1])) for s in query(each))]
            return not queries

        try:
            eventually(all_answer)
        finally:
            print("without data:", *queries, sep="\n")
        for name in set(re.findall(r"aliquot_\w+", " ".join(rule["expr"] for rule in RULES.values()))):
            assert query(name) or name == "aliquot_gpu_limit_not_enforced", name  # that one exists only with a fault

        for page in map(get, pages):
            # HAMi's and KAI's names are theirs, and some break the rules of style. Nothing else may.
            done = promtool("check", "metrics", input=page)
            assert done.returncode in (0, 3) and "error" not in done.stdout, done.stdout
            own = "".join(re.findall(r"^(?:# \w+ )?(?:aliquot|process)_.*\n", page, re.MULTILINE))
            assert ("aliquot_" in own, promtool("check", "metrics", input=own).returncode) == (True, 0)
    finally:
        sandbox.stop(patience=20)

"""`aliquot report` agrees with sums done by hand."""

import csv
import json
from itertools import pairwise

import pytest

from aliquot.chargeback.owners import Owners
from aliquot.chargeback.report import Row, make_report
from aliquot.history.prices import Prices
from aliquot.history.records import Period
from aliquot.manifests.files.documents import Document
from tests.support.builders.usage import H100, HOUR, MIB, START, agent, counter, dcgm, hours, reply, saved, series
from tests.support.planning import run

PRICES = Prices("USD", {"H100": 4})
PERIOD = ["--since", "2026-06-01", "--until", "2026-06-01T01:00:00Z"]


def report(results, by="namespace", period=None, objects=(), warn=pytest.fail):
    owners = Owners(Document("test", "v1", each["kind"], each) for each in objects)
    return make_report(saved(results), period or hours(1), by, owners, PRICES, warn)


def granted(*arguments, **options):
    return {row.name: row.granted_card_hours for row in report(*arguments, **options).rows}


def steady(kind, cards, begin=-30, **more):
    return counter(kind, lambda time: 10**6 + cards * time, begin=begin, **more)


def test_a_reset_loses_nothing_that_was_scraped():
    def two_cards(time):
        return 10**6 + 2 * time if time <= 1800 else 2 * (time - 1800)

    results = [counter("granted", two_cards, begin=-30), counter("used", lambda time: two_cards(time) / 4, begin=-30)]
    assert report(results, "queue").rows == [Row("vision", 2, 0.5, 1.5, 8, 6)]


def test_adjacent_periods_add_up():
    results = [steady("granted", 3, every=45, begin=-45)]
    parts = [granted(results, period=Period(*ends))["ml"] for ends in pairwise([START, START + 1000, START + HOUR])]
    assert sum(parts) == 3 and parts[0] == pytest.approx(3 * 990 / HOUR)


def test_agents_add_up_and_copies_do_not():
    copies = [steady("granted", 1, prometheus_replica="a", end=1800), steady("granted", 1, prometheus_replica="b")]
    assert granted([*copies, steady("granted", 2, instance="n2")]) == {"ml": 3}


def test_a_new_counter_began_at_zero_but_one_under_new_labels_did_not():
    replaced = [steady("granted", 1, end=1800), counter("granted", lambda time: time - 1800, begin=1800, pod="new")]
    relabelled = steady("granted", 1, begin=1770, queue="speech", instance="n2")
    assert granted([*replaced, relabelled], "queue") == {"vision": 1, "speech": 0.5}


def test_use_that_is_not_measured_is_not_called_idle():
    results = [steady("granted", 1), steady("used", 0.5), steady("granted", 2, queue="mig")]
    result = report(results, "queue")
    assert result.rows[0] == Row("mig", 2, None, None, 8, None) and result.total == Row("", 3, 0.5, 0.5, 12, 2)


def test_cards_without_an_agent_are_added_to_the_counters_and_no_card_counts_twice():
    ours = [steady("granted", 0.25), *agent("chat", 1000, 0.1, 20_000), *dcgm("chat", 1000, 10)]
    assert granted([*ours, *dcgm("train", 1000, 10, "GPU-b", "lab")]) == {"lab": 1, "ml": 0.25}
    assert granted([steady("granted", 0.25), *dcgm("chat", 1000, 10)]) == {"ml": 0.25}


def test_a_whole_card_is_charged_from_its_first_sample_to_its_last():
    results = dcgm("job", 1000, 25, begin=420, end=2220) + dcgm("short", 1, 0, begin=2220, end=2310)
    rows = report(results, "workload").rows
    assert rows == [Row("ml/Pod/job", 0.5, 0.125, 0.375, 2, 1.5), Row("ml/Pod/short", 0.025, 0, 0.025, 0.1, 0.1)]


def test_a_short_pod_is_timed_by_the_scrape_interval_of_the_others():
    results = dcgm("long", 1, 0, every=15) + dcgm("short", 1, 0, "GPU-b", begin=600, end=780, every=15)
    assert granted(results, "workload") == {"ml/Pod/long": 1, "ml/Pod/short": 0.05}


def test_a_slice_costs_the_larger_of_its_memory_and_its_compute():
    results = agent("a", 1, 0.1, 20_000) + agent("b", 1, 0.6, 8000, cores=50) + dcgm("other-name", 2, 70)
    assert report(results, "workload").rows == [
        Row("ml/Pod/b", 0.5, 0.6, 0, 2, 0),
        Row("ml/Pod/a", 0.25, 0.1, 0.15, 1, 0.6),
    ]


def test_hamis_slices():
    labels = {"namespace": "ml", "pod": "chat", "container": "main", "device_uuid": "GPU-a"}
    results = [
        series("hami_vgpu_memory_used_bytes", MIB, **labels),
        series("hami_vgpu_memory_limit_bytes", 40_000 * MIB, **labels),
        series("hami_container_device_utilization_ratio", 20, **labels),
        series("hami_gpu_memory_limit_bytes", 80_000 * MIB, device_uuid="GPU-a", device_type=f"NVIDIA-{H100}"),
    ]
    assert report(results).rows == [Row("ml", 0.5, 0.2, 0.3, 2, 1.2)]
    warnings = []
    assert granted(results[:3], warn=warnings.append) == {"ml": 1}
    assert "size of 1 of the shared cards" in warnings[0] and "no price" in warnings[1]


def test_time_sliced_pods_divide_their_card_and_a_mig_instance_costs_its_part():
    results = dcgm("a", 1, 50) + dcgm("b", 1, 50, begin=1800) + dcgm("c", 1, 0, "GPU-b", GPU_I_PROFILE="2g.20gb")
    assert granted(results, "workload") == {"ml/Pod/a": 0.75, "ml/Pod/b": 0.25, "ml/Pod/c": round(2 / 7, 4)}
    assert report(results).total.used_card_hours == 0.5


def test_owners_and_labels_come_from_objects_and_for_gone_pods_from_series_and_names():
    def made(kind, name, owner=None, **labels):
        owners = [{"kind": owner[0], "name": owner[1], "controller": True}] if owner else []
        return {
            "kind": kind,
            "metadata": {"name": name, "namespace": "ml", "ownerReferences": owners, "labels": labels},
        }

    names = ("db-0", "nightly-1-abcde", "web-7d9f8b6c5d-x2k4q", "web-7d9f8b6c5d-zzzzz", "mine")
    results = [each for at, name in enumerate(names) for each in dcgm(name, 1, 0, f"GPU-{at}")]
    results += [
        series("kube_pod_owner", 1, namespace="ml", pod=names[1], owner_kind="job", owner_name="nightly-1"),
        series("kube_pod_owner", 1, namespace="ml", pod="mine", owner_kind="<none>", owner_name="<none>"),
        series("kube_job_owner", 1, namespace="ml", job_name="nightly-1", owner_kind="CronJob", owner_name="nightly"),
        series("kube_pod_labels", 1, namespace="ml", pod=names[1], label_example_com_cost_center="batch"),
    ]
    objects = [
        made("Pod", "db-0", ("StatefulSet", "db"), **{"example.com/costCenter": "data", "aliquot.io/queue": "own"}),
        made("StatefulSet", "db", **{"aliquot.io/queue": "top"}),
        made("Deployment", "web", **{"example.com/costCenter": "site"}),
        made("Namespace", "ml", **{"kai.scheduler/queue": "team"}),
    ]
    workloads = {"ml/Deployment/web": 2, "ml/CronJob/nightly": 1, "ml/Pod/mine": 1, "ml/StatefulSet/db": 1}
    assert granted(results, "workload", objects=objects) == workloads
    assert granted(results, "queue", objects=objects) == {"team": 4, "top": 1}
    warnings = []
    by_label = granted(results, "label:example.com/costCenter", objects=objects, warn=warnings.append)
    assert by_label == {"site": 2, "": 1, "batch": 1, "data": 1} and "--metric-labels-allowlist" in warnings[0]


def test_a_cost_that_lacks_a_price_is_left_out_and_missing_history_is_named():
    warnings = []
    results = dcgm("a", 1, 0, begin=2 * HOUR, end=3 * HOUR)
    results += dcgm("b", 1, 0, "GPU-b", "lab", begin=2 * HOUR, end=3 * HOUR, modelName="Tesla T4")
    result = report(results, period=hours(3), warn=warnings.append)
    assert [row.cost for row in (*result.rows, result.total)] == [None, 4, None]
    assert "2 of the 3 hours" in warnings[0] and "2026-06-01T02:00:00Z" in warnings[0] and "Tesla T4" in warnings[1]


def test_the_three_outputs(tmp_path):
    results = [
        steady("granted", 2, queue="=cmd()"),
        steady("used", 0.5, queue="=cmd()"),
        steady("granted", 1, queue=""),
    ]
    (tmp_path / "history.json").write_text(reply(results))
    (tmp_path / "prices.yaml").write_text("currency: EUR\nperCardHour: {H100: 1000}\n")
    flags = ["report", "history.json", *PERIOD, "--by", "queue", "--prices", "prices.yaml", "-o"]
    table, as_json, as_csv = (run(*flags, output, cwd=tmp_path).stdout for output in ("table", "json", "csv"))
    assert table.splitlines()[1:] == [
        "QUEUE    GRANTED  USED  IDLE  COST (EUR)  IDLE COST",
        "=cmd()      2.00  0.50  1.50    2,000.00   1,500.00",
        "(none)      1.00     -     -    1,000.00          -",
        "(total)     3.00  0.50  1.50    3,000.00   1,500.00",
    ]
    parsed = json.loads(as_json)
    assert (parsed["currency"], parsed["total"]["cost"], parsed["rows"][1]["used_card_hours"]) == ("EUR", 3000, None)
    assert list(csv.reader(as_csv.splitlines())) == [
        ["queue", "granted_card_hours", "used_card_hours", "idle_card_hours", "cost", "idle_cost", "currency"],
        ["'=cmd()", "2.0", "0.5", "1.5", "2000.0", "1500.0", "EUR"],
        ["", "1.0", "", "", "1000.0", "", "EUR"],
    ]


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (PERIOD, 2, "give --prometheus URL, or files"),
        (["-", *PERIOD, "--by", "team"], 2, "--by must be"),
        (["-", "--since", "1d", "--until", "2d"], 2, "must be before"),
        (["-", "--since", "2020-01-01", "--until", "2020-02-01"], 1, "no series of DCGM's exporter"),
    ],
)
def test_errors(flags, status, cause):
    done = run("report", *flags, input=reply(dcgm("chat", 1, 0)))
    assert done.returncode == status and cause in done.stderr

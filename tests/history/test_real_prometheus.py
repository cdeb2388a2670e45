"""A real Prometheus gives what its saved replies give, also under the rules of Google's and Azure's services."""

import json
import random
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from aliquot.chargeback.counters import from_counters
from aliquot.history import options
from aliquot.history.live import connected
from aliquot.history.metrics import CHARGES, USAGE
from aliquot.history.records import Period
from aliquot.history.usage import read_history
from aliquot.model.errors import AliquotError
from aliquot.model.times import timestamp
from aliquot.sandbox.keys import write_loopback_certificate
from tests.support.builders.objects import labelled_node, pod
from tests.support.builders.usage import HOUR, START, agent, counter, dcgm, reply, saved, series
from tests.support.planning import run
from tests.support.programs.history import empty_prometheus, managed, remote_write, serving

END = 26 * HOUR
PERIOD = Period(START + 420, START + END - 600 + 60)  # its first step is short, and samples lie on the steps' ends
RANDOM = random.Random(21)
RESETS = (2 * HOUR - 480, 9 * HOUR, 9 * HOUR + 120, 25 * HOUR)  # the first is between the period's two days


def since_reset(time):
    return 2 * (time - max(reset for reset in (-5000, *RESETS) if reset < time))


def noise(most):
    return lambda _: RANDOM.randrange(most)


HISTORY = [
    counter("granted", since_reset, end=END, every=60, queue='a"b\\'),
    counter("used", lambda time: since_reset(time) / 4, end=END, every=60, queue='a"b\\'),
    counter("granted", lambda time: time - HOUR, begin=HOUR, end=5 * HOUR, every=60, instance="n2"),
    *dcgm("chat", noise(9000), noise(100), end=END, every=60),
    *dcgm("chat", noise(9000), noise(100), end=3 * HOUR, every=57, prometheus_replica="b"),
    *dcgm("job-x", noise(9000), noise(100), "GPU-b", begin=HOUR + 90, end=2 * HOUR, GPU_I_PROFILE="1g.10gb"),
    *agent("slice", 1000, 0.25, 20_000, "GPU-c", "lab", begin=HOUR, end=5 * HOUR, every=60),
    *(each for at in range(6) for each in dcgm(f"web-{at}", noise(9000), 0, f"GPU-{at}", end=END, every=300)),
    series("kube_pod_owner", 1, end=2 * HOUR, namespace="ml", pod="job-x", owner_kind="Job", owner_name="job"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    tls = folder / "site.crt", folder / "site.key"
    write_loopback_certificate(*tls)
    with empty_prometheus(folder, "--query.max-samples=1500") as url:  # too few for a day of all the pods
        remote_write(url, HISTORY)
        yield SimpleNamespace(url=url, tls=tls)


@contextmanager
def store_at(site, answer, warn=pytest.fail):
    with serving(answer, *site.tls) as port:
        server = options.prometheus(f"https://127.0.0.1:{port}", None, site.tls[0], ())
        with connected(server, {}, warn, lambda *_: None) as store:
            yield store


def test_the_history_is_that_of_the_saved_replies(site):
    shown = []
    server = options.prometheus(site.url, None, None, ())
    with connected(server, {}, pytest.fail, lambda *progress: shown.append(progress)) as store:
        live = read_history(store, PERIOD, (*USAGE, *CHARGES))
    expected = read_history(saved(HISTORY), PERIOD, (*USAGE, *CHARGES))
    assert len(live.containers) == 9 and (live.cards, live.with_agent) == (expected.cards, expected.with_agent)
    np.testing.assert_equal(live.containers, expected.containers)
    assert shown[0][:2] == ("usage", 0) and 0 < shown[1][1] < shown[1][2]


def test_counters_agree_with_plain_arithmetic_across_resets(site):
    def plainly(result):
        values = [float(value) for time, value in result["values"] if PERIOD.start <= time <= PERIOD.end]
        return sum(new - old if new >= old else new for old, new in pairwise(values))

    with connected(options.prometheus(site.url, None, None, ()), {}, pytest.fail, lambda *_: None) as store:
        charges = from_counters(store, PERIOD)
    assert [(each.granted, each.used) for each in charges] == [tuple(map(plainly, HISTORY[:2])), (4 * HOUR, None)]
    assert charges == from_counters(saved(HISTORY), PERIOD)
    assert charges[0].granted == 2 * (PERIOD.end - PERIOD.start)


@pytest.mark.parametrize(
    ("service", "by", "name"), [("google", "workload", "ml/Job/job"), ("azure", "namespace", "ml")]
)
def test_a_managed_service_gives_the_report_of_the_saved_replies(site, tmp_path, service, by, name):
    (path := tmp_path / "history.json").write_text(reply(HISTORY))
    (prices := tmp_path / "prices.yaml").write_text("perCardHour: {H100: 4}")
    # A service may not tell whether a range includes its start, so here no sample lies on one.
    period = ["--since", timestamp(START + 7), "--until", timestamp(START + 10 * HOUR + 7)]
    flags = ["report", *period, "--by", by, "--prices", prices, "-o", "json"]
    with serving(managed(site.url, service), *site.tls) as port:
        live = run(*flags, "--prometheus", f"https://127.0.0.1:{port}", "--prometheus-ca", site.tls[0])
    assert (live.returncode, live.stderr) == (0, "")
    rows, expected = (json.loads(done.stdout)["rows"] for done in (live, run(*flags, path)))
    assert rows == expected and next(row for row in rows if row["name"] == name)["cost"] > 0


@pytest.mark.parametrize("service", ["google", "azure"])
def test_a_managed_service_gives_the_savings_of_the_saved_replies(site, tmp_path, service):
    pods = [pod(name, on="a", namespace="ml", gpu=1) for name in ("chat", "web-0")]
    (cluster := tmp_path / "cluster.json").write_text(json.dumps([labelled_node("a", 2, mib=40000), *pods]))
    (path := tmp_path / "history.json").write_text(reply(HISTORY))
    flags = ["savings", cluster, "--since", "4h", "--now", timestamp(START + 4 * HOUR + 7), "-o", "json"]
    with serving(managed(site.url, service), *site.tls) as port:
        live = run(*flags, "--prometheus", f"https://127.0.0.1:{port}", "--prometheus-ca", site.tls[0])
    assert live.stdout == run(*flags, path).stdout
    assert json.loads(live.stdout)["summary"] == "2 T4s could be 1, which frees 1."


def test_a_throttled_query_is_sent_again_and_a_warning_is_shown_once(site, monkeypatch):
    monkeypatch.setattr("aliquot.history.live._FIRST_WAIT", 0)
    seen, warnings = set(), []

    def answer(path, headers):
        if path not in seen:
            seen.add(path)
            return 429, b"slow down"
        body = managed(site.url, "google")(path, headers)[1]
        return 200, json.dumps(json.loads(body) | {"warnings": ["partial response"]}).encode()

    with store_at(site, answer, warnings.append) as store:
        assert {labels["pod"] for labels in store.labels("kube_pod_owner", PERIOD)} == {"job-x"}
    assert warnings == ["Prometheus warned: partial response"]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (403, b'{"error": {"code": 403, "message": "no role"}}', r"denied \(403 no role\)"),
        (200, b"<html>Sign in</html>", "not a whole reply of Prometheus"),
        (200, b"{}", "not a reply of Prometheus"),
        (422, b'{"status": "error", "error": "would load too many samples"}', "too many samples"),
    ],
)
def test_a_failed_query_gives_no_partial_history(site, status, body, cause):
    with pytest.raises(AliquotError, match=cause) as raised, store_at(site, lambda *_: (status, body)) as store:
        read_history(store, PERIOD)
    assert raised.value.exit_status == 1

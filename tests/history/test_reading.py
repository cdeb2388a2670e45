"""One history is made of saved replies, whichever exporters they are from."""

import json

import numpy as np
import pytest

from aliquot.history.files import SavedReplies
from aliquot.history.labels import Workload
from aliquot.history.options import moment
from aliquot.history.prices import read_prices
from aliquot.history.records import CardFacts, Period
from aliquot.history.usage import read_history
from aliquot.manifests.files.documents import read_documents
from aliquot.model.errors import InputError
from tests.support.builders.objects import pod
from tests.support.builders.usage import H100, HOUR, MIB, START, agent, dcgm, hours, reply, saved, series

CHAT = Workload("ml", "chat", "main")


def only(results, length=1):
    [[usage]] = read_history(saved(results), hours(length)).containers.values()
    return usage


def test_a_step_has_the_peak_and_the_mean_of_the_samples_up_to_its_end():
    usage = only(dcgm("chat", lambda time: 9000 if time == 300 else 1000, lambda time: 50 * (time == 330)))
    assert (usage.workload, usage.uuid, usage.first, usage.seconds.sum()) == (CHAT, "GPU-a", 0, HOUR)
    assert usage.memory_mib.tolist() == [9000] + [1000] * 11
    assert usage.busy.tolist() == pytest.approx([0, 0.05] + [0] * 10)


def test_copies_from_replicas_fill_each_others_gaps_and_count_once():
    usage = only(dcgm("chat", 1000, 20, end=2400, replica="a") + dcgm("chat", 1000, 20, begin=1200, replica="b"))
    assert usage.memory_mib.tolist() == [1000] * 12 and usage.busy.tolist() == pytest.approx([0.2] * 12)


def test_a_containers_own_series_are_preferred_to_its_cards_for_the_time_that_they_exist():
    labels = {"podnamespace": "ml", "podname": "chat", "ctrname": "main", "deviceuuid": "GPU-a"}
    hami = series("vGPU_device_memory_usage_in_bytes", 2000 * MIB, begin=1200, **labels)
    usage = only([*dcgm("chat", 9000, 90), hami, *agent("chat", 1000, 0.1, 4000, begin=2400)])
    assert usage.memory_mib.tolist() == [9000] * 4 + [2000] * 4 + [1000] * 4
    assert usage.of_card.tolist() == [True] * 4 + [False] * 8
    assert usage.granted_mib[-1] == 4000 and np.isnan(usage.granted_mib[0])


def test_a_name_that_is_used_again_on_another_card_has_a_usage_for_each():
    results = dcgm("chat", 1000, 0, end=600) + dcgm("chat", 2000, 0, "GPU-b", begin=3000)
    usages = read_history(saved(results), hours(1)).containers[CHAT]
    assert [(each.uuid, each.steps) for each in usages] == [("GPU-a", slice(0, 2)), ("GPU-b", slice(10, 12))]


def test_a_gap_stays_a_gap_but_sparse_samples_stand_for_the_time_between_them():
    assert only(dcgm("chat", 1, 0, end=900) + dcgm("chat", 1, 0, begin=2700)).seconds.sum() == 1800
    sparse = only(dcgm("chat", lambda time: time, 0, end=5 * HOUR, every=HOUR), 5)
    assert sparse.memory_mib.tolist() == [hour * HOUR for hour in range(1, 6) for _ in range(12)]


def test_a_mig_instance_has_its_profile_and_the_profilers_utilisation():
    memory = dcgm("chat", 1000, 0, GPU_I_ID="3", GPU_I_PROFILE="1g.10gb")[0]
    labels = {key: value for key, value in memory["metric"].items() if key != "__name__"}
    usage = only([memory, series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.5, **labels)])
    assert (usage.profile, usage.busy[0]) == ("1g.10gb", 0.5)


def test_a_free_card_has_a_size_and_no_container():
    used = dcgm("", lambda time: time, 0)[0]
    free = series("DCGM_FI_DEV_FB_FREE", lambda time: 81000 - time, UUID="GPU-a")
    history = read_history(saved([used, free]), hours(1))
    assert (history.containers, history.cards) == ({}, {"GPU-a": CardFacts("n", H100, 81000)})


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", 2**63])
def test_a_value_that_is_no_measurement_is_a_gap(value):
    usage = only(dcgm("chat", lambda time: value if 300 < time <= 600 else 1000, 0))
    assert np.isnan(usage.memory_mib).tolist() == [False, True] + [False] * 10


def test_several_clusters_need_a_selector():
    results = dcgm("chat", 1000, 0, cluster="prod") + dcgm("chat", 9000, 0, cluster="lab")
    with pytest.raises(InputError, match=r"several clusters \(lab, prod\).*--cluster-selector"):
        read_history(saved(results), hours(1))
    history = read_history(saved(results, selector={"cluster": "prod"}), hours(1))
    assert history.containers[CHAT][0].memory_mib.max() == 1000


def test_replies_are_told_from_objects_and_may_overlap(tmp_path):
    early, late = dcgm("chat", 1000, 10, end=2400), dcgm("chat", 1000, 10, begin=1200)
    (tmp_path / "a.json").write_text(json.dumps(json.loads(reply(early)), indent=2, sort_keys=True), "utf-16")
    (tmp_path / "b.json").write_text("\n".join(reply([each]) for each in late))
    (tmp_path / "c.json").write_text(json.dumps(pod("chat")))
    store = SavedReplies(pytest.fail)
    assert [each.kind for each in read_documents([str(tmp_path)], pytest.fail, store.take)] == ["Pod"]
    assert store.latest() == START + HOUR
    assert read_history(store, hours(1)).containers[CHAT][0].seconds.sum() == HOUR


@pytest.mark.parametrize("values", [[[START, "many"]], [[START * 1000, "1"]], [[START]], "none", [[START, "1", "2"]]])
def test_one_bad_series_is_named_and_stops_no_other(values):
    warnings = []
    bad = dcgm("bad", 1, 0)[0] | {"values": values}
    history = read_history(saved([bad, {"metric": {}}, *dcgm("chat", 1, 0)], warnings.append), hours(1))
    assert list(history.containers) == [CHAT]
    assert "no __name__" in warnings[0] and "'bad'" in warnings[1] and len(warnings) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [(reply(dcgm("chat", 1, 0))[:-9], "truncated"), ('{"status": "error", "error": "too slow"}', "too slow")],
)
def test_a_reply_that_is_cut_off_or_an_error_is_refused(text, cause):
    with pytest.raises(InputError, match=f"history.json: .*{cause}"):
        SavedReplies(pytest.fail).take("history.json", bytearray(text.encode()))


@pytest.mark.parametrize(("days", "step"), [(0.001, 300), (14, 300), (31.3, 900), (700, 15000)])
def test_the_days_of_a_period_cover_each_step_once(days, step):
    period = Period(START, START + round(days * 86400))
    ends = [period.start, *(day.end for day in period.days())]
    assert period.step == step and ends[-1] == period.end and ends[:-1] == [day.start for day in period.days()]
    assert all(period.end_of(period.index_at(end)) == end for end in ends[1:])


def test_a_time_may_be_given_in_days_and_weeks():
    ages = [START - moment("--since", text, START) for text in ("14d", "1w1d12h", "1.5d", "2026-05-31")]
    assert ages == [each * 86400 for each in (14, 8.5, 1.5, 1)]


def test_a_model_has_the_price_of_the_longest_name_that_matches(tmp_path):
    (path := tmp_path / "prices.yaml").write_text("perCardHour: {A10: 1, H100: 4.10, H100 NVL: 5, 4090: 0.5}")
    prices = read_prices(str(path), pytest.fail)
    models = (H100, "NVIDIA-H100-NVL", "NVIDIA A100", "GeForce RTX 4090")
    assert (prices.currency, [prices.of(model) for model in models]) == ("USD", [4.1, 5, None, 0.5])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("perCardHour: {H100: $4}", "perCardHour.H100 must be a number"),
        ("perCardHour: {H100: -1}", "0 or more"),
        ("perHour: {H100: 4}", "'perHour' is not known"),
        ("currency: USD", "perCardHour must give"),
        ("# none\n", "one table"),
    ],
)
def test_bad_prices_are_refused(tmp_path, text, cause):
    (path := tmp_path / "prices.yaml").write_text(text)
    with pytest.raises(InputError, match=f"prices.yaml: .*{cause}"):
        read_prices(str(path), lambda _: None)

"""Whole incidents, and the properties that hold for all of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builders import incidents as i
from tests.support.builders.incidents import END, GIB, SIZE, diagnose
from tests.support.builders.oom_scenarios import LOW_MEMORY, PROBE, SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, tmp_path):
    files, supported, refuted, words = SCENARIOS[name]
    outcome = diagnose(tmp_path, files)
    assert (outcome.supported, outcome.refuted) == (set(supported.split()), set(refuted.split()))
    assert [phrase for phrase in words if phrase not in outcome.text] == []
    assert "19400" not in outcome.text
    assert (outcome.json["reads"], outcome.json["unrecognised"]) == ([], [])
    times = [moment["time"] for moment in outcome.json["timeline"]]
    assert times == sorted(times)


def alarming_series(seconds, uuid, **labels):
    dcgm = {"UUID": uuid, **labels}
    return [
        *i.card(SIZE - 1, seconds, uuid, **labels),
        *i.series("DCGM_FI_DEV_XID_ERRORS", lambda second: 79 * (second > seconds[2]), seconds, **dcgm),
        *i.share(8, 8, seconds, uuid, **labels),
        *i.series(
            "aliquot_container_gpu_memory_refusals_total",
            lambda s: s - seconds[0],
            seconds,
            uuid=uuid,
            **i.OURS | labels,
        ),
    ]


def alarming_events(second, **subject):
    return [i.event("Killing", PROBE, second, **subject), i.event("Evicted", LOW_MEMORY, second, None, **subject)]


def another_gpu(second):
    metrics = alarming_series(range(5, END, 15), i.OTHER_CARD, pod="other")
    return {"metrics": metrics, "kernel": i.kernel((second, i.xid(79, "0000:86:00")))}


def another_pod(second):
    usage = i.series("container_memory_working_set_bytes", 64 * GIB, **i.OURS | {"pod": "other"})
    other = i.pod(i.OOM_KILLED, limit=None, meta={"name": "other", "uid": i.OTHER_UID})
    objects = [
        other,
        *alarming_events(second, name="other", uid=i.OTHER_UID),
        *alarming_events(second, uid=i.OTHER_UID),
    ]
    return {"metrics": usage, "objects": objects, "kernel": i.kernel((second, i.kill("node", i.OTHER_UID, "d" * 64)))}


def another_cluster(_):
    return {"metrics": alarming_series(range(5, END, 15), i.CARD, cluster="staging")}


def another_time(second, side):
    then = END + 60 + second if side > 0 else -400 - second
    return {
        "metrics": alarming_series(range(then, then + 300, 15), i.CARD),
        "objects": alarming_events(then),
        "kernel": i.kernel((then, i.kill("node")), (then, i.xid(79))),
        "log": i.log((then, i.shim()), (then, i.torch(cached="9.00 GiB"))).split("\n", 1)[1],
    }


seconds = st.integers(1, END)
foreign = st.one_of(
    *(st.builds(kind, seconds) for kind in (another_gpu, another_pod, another_cluster)),
    st.builds(another_time, seconds, st.sampled_from([-1, 1])),
)


@settings(max_examples=120)
@given(st.sampled_from(list(SCENARIOS)), st.lists(foreign, min_size=1, max_size=3))
def test_evidence_of_another_gpu_pod_cluster_or_time_changes_no_verdict(tmp_path_factory, name, strangers):
    files, supported, refuted, _ = SCENARIOS[name]
    files = dict(files)
    for at, stranger in enumerate(strangers):
        files[f"metrics-{at}.json"] = stranger["metrics"]
        files[f"objects-{at}.json"] = {"kind": "List", "items": stranger.get("objects", [])}
        files[f"kernel-{at}.txt"] = stranger.get("kernel", "")
        files["main.log"] = "".join(
            sorted((files.get("main.log", "") + stranger.get("log", "")).splitlines(True), key=lambda line: line[:20])
        )
    outcome = diagnose(tmp_path_factory.mktemp("case"), files, selector={"cluster": "prod"})
    assert (outcome.supported, outcome.refuted) == (set(supported.split()), set(refuted.split()))
    assert outcome.excluded


LINES = [i.CUDA_OOM, i.torch(), i.torch(total="8.00 GiB", held="3.00 GiB"), i.shim(), i.hami(9, 8), "step 9 loss 0.1"]
SERIES = [
    i.card(i.filling()),
    i.card(lambda second: SIZE - 100 if second > 560 else 4000),
    i.card(4000),
    i.share(3, 8),
    i.share(8, 8),
    i.share(70, 20, pod="hog"),
    i.series("aliquot_container_gpu_memory_refusals_total", lambda second: second // 570, uuid=i.CARD, **i.OURS),
    i.series("DCGM_FI_DEV_XID_ERRORS", lambda second: 79 * (second > 400), UUID=i.CARD),
    i.series("DCGM_FI_DEV_XID_ERRORS", 31, UUID=i.CARD, err_code="31"),
    i.series("container_memory_working_set_bytes", 8 * GIB, **i.OURS),
]
mixed = st.builds(
    i.evidence,
    st.builds(
        i.pod,
        st.sampled_from([i.ended(), i.KILLED, i.OOM_KILLED]),
        limit=st.sampled_from(["8Gi", None]),
        mib=st.sampled_from([None, 8192, SIZE]),
    ),
    st.lists(st.tuples(st.sampled_from([300, 540, END - 2]), st.sampled_from(LINES)), max_size=3).map(
        lambda lines: i.log(*sorted(lines))
    ),
    st.lists(st.sampled_from(SERIES), max_size=4, unique_by=lambda group: str(group[0]["metric"])).map(
        lambda groups: [series for group in groups for series in group]
    ),
    st.lists(st.tuples(st.sampled_from([350, END]), st.sampled_from([i.kill(), i.kill("node"), i.xid(79)]))).map(
        lambda lines: i.kernel(*lines)
    ),
)


@settings(max_examples=150)
@given(st.sampled_from([files for files, *_ in SCENARIOS.values()]) | mixed)
def test_removing_a_log_or_a_series_never_confirms_what_was_unconfirmed(tmp_path_factory, files):
    def diagnosed(kept):
        return diagnose(tmp_path_factory.mktemp("case"), kept)

    whole, metrics = diagnosed(files), files.get("metrics.json", [])
    poorer = [{name: files[name] for name in files if name != log} for log in ("main.log", "dmesg.txt") if log in files]
    poorer += [files | {"metrics.json": metrics[:at] + metrics[at + 1 :]} for at in range(len(metrics))]
    for less in poorer:
        gained = diagnosed(less).supported - whole.supported - whole.refuted
        assert gained <= {"self", "neighbour"} and not (gained and "CARD" not in whole.supported)

"""Containers with a ceiling. Each has a grant of 8 GiB, and may borrow up to 32."""

import pytest

from tests.support.builders import incidents as i
from tests.support.builders.incidents import (
    CARD,
    CUDA_OOM,
    END,
    GIB,
    KILLED,
    OOM_KILLED,
    diagnose,
    event,
    evidence,
    log,
)

YES, NO, OPEN = "supported", "refuted", "unconfirmed"
STOPPED = (
    f"container main was stopped: it held 20480 MiB of {CARD} with a grant of 8192 MiB, and lab/serve "
    "(container model) needed 3000 MiB back for its own grant"
)
WAITED = f"aliquot: GPU memory within the limit, not returned in time: request={GIB} used={GIB} limit={8 * GIB}"
WAITED += f" card={CARD} call=cuMemAlloc_v2"
BEYOND_THE_END = range(5, END + 60, 15)


def elastic(end=None, **options):
    return i.pod(end, mib=8192, ceiling=32768, **options)


def stopped(second=END, message=STOPPED, **subject):
    return [event("GpuBorrowerStopped", message, second, container=None, **subject)]


def ours(name, value, seconds=range(5, END, 15)):
    return i.series(f"aliquot_container_gpu_{name}", value, seconds, uuid=CARD, **i.OURS)


def counter(name, rise):
    return ours(name, lambda second: 2 + (second > rise), BEYOND_THE_END)


def holding(gib):
    return ours("memory_used_bytes", gib * GIB) + ours("memory_limit_bytes", 8 * GIB) + i.card(gib * 1024)


def refused(used, request, limit):
    figures = f"request={request * GIB} used={used * GIB} limit={limit * GIB}"
    return f"aliquot: GPU memory refused: {figures} card={CARD} call=cuMemAlloc_v2"


def torch(held, request):
    return log(i.torch(f"{request}.00 GiB", total="32.00 GiB", held=f"{held}.00 GiB"))


# fmt: off
CASES = {
    "a stopped borrower": (
        evidence(elastic(KILLED), log(), objects=stopped()), {"KILL": YES},
        "to take back borrowed GPU memory (it held 20480 MiB",
    ),
    "its event comes late": (evidence(elastic(KILLED), objects=stopped(END + 25)), {"KILL": YES}, "lab/serve"),
    "its parent exits first": (evidence(elastic(), objects=stopped()), {"KILL": YES}, "3000 MiB back"),
    "the event is of the run before": (evidence(elastic(KILLED), objects=stopped(2)), {"KILL": OPEN}, "unknown origin"),
    "the event is of the run after": (evidence(elastic(), objects=stopped(END + 20)), {"KILL": NO}, "no cause"),
    "the event is of another container": (
        evidence(elastic(KILLED), objects=stopped(message=STOPPED.replace("main", "proxy"))), {"KILL": OPEN}, "unknown",
    ),
    "the kernel was first": (evidence(elastic(OOM_KILLED), objects=stopped()), {"KILL": NO, "LIMIT": YES}, "OOMKilled"),
    "the event has expired, and the count rose": (
        evidence(elastic(KILLED), metrics=counter("borrower_stops_total", END)), {"KILL": YES}, "take back borrowed",
    ),
    "the count rose while the run went on": (
        evidence(elastic(KILLED), metrics=counter("borrower_stops_total", END - 40)), {"KILL": OPEN}, "unknown origin",
    ),
    "a wait that failed": (
        evidence(elastic(), log(WAITED, CUDA_OOM), holding(1)), {"LENT": YES, "SLICE": NO},
        "1: an allocation inside its grant waited for lent memory, which the agent did not take back in time.",
    ),
    "a wait that it survived": (
        evidence(elastic(KILLED), log((100, WAITED), (200, "step 7 loss 0.2"))), {"LENT": OPEN}, "unknown origin",
    ),
    "a wait that only the count shows": (
        evidence(elastic(), None, counter("memory_failed_waits_total", END - 5)), {"LENT": YES}, "lent memory",
    ),
    "a refusal after a wait": (
        evidence(elastic(), log(WAITED, refused(8, 30, 32)), counter("memory_failed_waits_total", END - 5)),
        {"LENT": OPEN, "SLICE": YES}, "it reached its ceiling, 32 GiB",
    ),
    "a loan that was refused": (
        evidence(elastic(), log(refused(10, 4, 12), CUDA_OOM)), {"SLICE": YES, "LENT": OPEN},
        "it could borrow no more past its grant of 8 GiB, under a ceiling of 32 GiB",
    ),
    "use past the grant is no sign of a missing limit": (
        evidence(elastic(), log(CUDA_OOM), holding(20)), {"SLICE": OPEN}, "a device allocation failed",
    ),
    "a request that needed a loan": (evidence(elastic(), torch(7, 2), holding(7)), {"SLICE": OPEN}, "unconfirmed"),
    "a request past the ceiling": (evidence(elastic(), torch(31, 2), holding(31)), {"SLICE": YES}, "its ceiling"),
    "a request inside the grant": (evidence(elastic(), torch(3, 2), holding(3)), {"SLICE": NO}, "unconfirmed"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_the_verdicts_and_the_summary(name, tmp_path):
    i.check(tmp_path, *CASES[name])


def test_a_stopped_borrower_is_not_told_that_no_memory_was_short(tmp_path):
    assert diagnose(tmp_path, evidence(elastic(KILLED), objects=stopped())).json["summary"].endswith("own grant).")


def test_a_killed_borrower_with_no_record_of_a_stop_gets_a_note(tmp_path):
    outcome = diagnose(tmp_path, evidence(elastic(KILLED), metrics=holding(20)))
    assert (outcome.supported, "on a grant of 8 GiB. The agent kills a borrower" in outcome.text) == (set(), True)


def test_a_deleted_pod_has_its_ceiling_from_the_series_and_its_stop_from_the_event(tmp_path):
    metrics = holding(20) + ours("memory_ceiling_bytes", 32 * GIB)
    window = {"since": i.START, "until": i.START + END + 300}
    assert diagnose(tmp_path / "a", evidence(None, torch(20, 13), metrics), **window).supported == {"SLICE"}
    assert diagnose(tmp_path / "b", evidence(None, torch(20, 2), metrics), **window).verdicts["SLICE"] == OPEN
    assert diagnose(tmp_path / "c", evidence(None, None, metrics, objects=stopped()), **window).supported == {"KILL"}


def test_the_event_of_a_refusal_is_in_the_timeline_and_is_no_stop(tmp_path):
    told = event("GpuMemoryRefused", "container main was refused memory", END - 1, container=None)
    outcome = diagnose(tmp_path, evidence(elastic(), objects=[told]))
    assert (outcome.supported, outcome.verdicts["KILL"]) == (set(), NO)
    assert any("GpuMemoryRefused" in moment["what"] for moment in outcome.json["timeline"])
    assert "was refused memory" in outcome.json["hypotheses"]["slice_limit"]["evidence"][0]

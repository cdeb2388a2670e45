"""The replay of recorded use counts what happens to each pod."""

import json

from aliquot.model.cards import Grant
from aliquot.model.policy import Policy
from bench.elastic import ELASTIC, PEAK, SIZINGS, Outcome, SharedCard, read_use, run
from tests.support.builders.objects import node, pod


def replay(grants, *samples):
    outcome = Outcome()
    card = SharedCard(16000, grants, outcome)
    for sample in samples:
        card.step(dict(zip(grants, sample, strict=True)))
    return outcome


def grant(mib, ceiling_mib=16000):
    return Grant("GPU-a", mib, 0, ceiling_mib=ceiling_mib)


def test_an_owner_that_returns_waits_and_its_borrower_is_stopped_and_then_refused():
    outcome = replay({"borrower": grant(8000), "owner": grant(8000)}, (12000, 1000), (12000, 8000), (12000, 8000))
    assert outcome == Outcome(borrowed=["borrower"], refused=["borrower"], stopped=["borrower"], waited=["owner"])


def test_a_pod_with_no_ceiling_neither_lends_nor_borrows():
    outcome = replay({"elastic": grant(4000), "fixed": grant(8000, 0)}, (7000, 0), (9000, 0), (0, 8001))
    assert outcome == Outcome(borrowed=["elastic"] * 2, refused=["elastic", "fixed"])


def test_pods_are_sized_by_the_first_half_and_judged_on_the_second(tmp_path):
    samples = {"grows": {0: 4000, 1: 5000, 2: 7000, 3: 7000}, "gap": {0: 6000, 2: 2000}, "new": {3: 9000}}
    metric = {"__name__": "DCGM_FI_DEV_FB_USED", "namespace": "default"}
    result = [
        {"metric": metric | {"pod": name}, "values": [[time, str(mib)] for time, mib in values.items()]}
        for name, values in samples.items()
    ]
    (path := tmp_path / "history.json").write_text(json.dumps({"data": {"result": result}}))
    use = read_use(path)
    assert (use["default/gap"], use["default/new"]) == ([6000, 6000, 2000, 0], [0, 0, 0, 9000])
    objects = [node("a", 16000, 16000, 16000), *(pod(name, gpu=1) for name in samples)]
    limited, elastic = (run(objects, use, SIZINGS[name], Policy.BINPACK, 1) for name in (PEAK, ELASTIC))
    assert (limited["Cards"], limited["Pods that fail"], limited["Samples refused"]) == (2, 1, 2)
    assert (elastic["Cards"], elastic["Pods that fail"], elastic["Pods that borrow"]) == (2, 0, 1)

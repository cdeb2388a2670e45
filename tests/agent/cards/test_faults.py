import json

import pytest

from aliquot.agent.cards.faults import Faults
from tests.support.agent import CARDS


def test_a_card_that_fails_again_stays_out_longer(tmp_path):
    faults = Faults(tmp_path, 100)
    faults.mark(CARDS["GPU-0"], "Xid 48", now=0)
    faults.mark(CARDS["GPU-0"], "Xid 48", now=50)
    assert [faults.recover("GPU-0", now) for now in (149, 150)] == [False, True]
    faults.mark(CARDS["GPU-0"], "Xid 48", now=200)
    faults = Faults(tmp_path, 100)
    assert [faults.recover("GPU-0", now) for now in (399, 400)] == [False, True]


def test_a_card_that_has_had_its_reset_still_has_a_cause_while_it_waits(tmp_path):
    """No agent saw the Xid, so the driver's word was the only cause."""
    faults = Faults(tmp_path, 100)
    faults.mark(CARDS["GPU-0"], "", now=0, needs="a reset")
    faults.clear_need("GPU-0")
    assert faults.causes() == {"GPU-0": "it needed a reset, and now waits for --recovery-seconds"}


@pytest.mark.parametrize("edit", [{"boot_id": "an earlier one"}, {"version": 2}, {"cards": 3}])
def test_marks_from_another_boot_or_that_cannot_be_read_are_dropped(tmp_path, edit):
    Faults(tmp_path, 100).mark(CARDS["GPU-0"], "Xid 48", now=0)
    path = tmp_path / "faults.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    assert not Faults(tmp_path, 100).is_out("GPU-0")

"""The checks of borrowing and resizing pass on the stand-in, and each fails for the fault that it is to find."""

import pytest

from aliquot.agent.containers.policy_file import LoanFlag, write_loan
from aliquot.agent.memory import lender, lending
from aliquot.selftest import elastic
from aliquot.selftest.steps import run_steps
from tests.support.driver.gpus import MIB, UUIDS


@pytest.fixture
def run(driver, nvml, monkeypatch):
    """Runs the checks that have this text in their names."""
    for name, value in driver.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(elastic, "GRACE_SECONDS", 0)
    return lambda text="": list(run_steps([step for step in elastic.elastic_checks() if text in step.name], UUIDS[0]))


def test_they_pass_beside_another_program_and_keep_to_their_part_of_the_card(run, driver, new_container):
    other = new_container({0: 5000 * MIB}).start()
    other.ask("allocate", 4000 * MIB)
    results = run()
    assert [result.outcome for result in results] == ["ok"] * 5, results
    assert results[3].figures.endswith("to 0 MiB")
    assert driver.peak_bytes(UUIDS[0]) <= (4002 + 6144) * MIB
    other.ask("allocate", MIB)


@pytest.mark.parametrize("name", ["no ceiling", "is stopped"])
def test_memory_that_is_given_twice_fails_a_check(name, run, monkeypatch):
    monkeypatch.setattr(lender, "divide", lambda room, *given, **named: lending.divide(9 * room, *given, **named))
    [result] = run(name)
    assert (result.outcome, "past the limit" in result.figures or "are in use" in result.figures) == ("failed", True)


def test_a_pool_that_is_not_trimmed_fails_its_check(run, monkeypatch):
    def without_recall(*place_and_loan):
        *place, loan = place_and_loan
        write_loan(*place, loan._replace(flags=loan.flags & ~LoanFlag.IS_RECALLED))

    monkeypatch.setattr(lender, "write_loan", without_recall)
    monkeypatch.setattr(elastic, "_TRIM_SECONDS", 0.2)
    [result] = run("idle pool")
    assert (result.outcome, result.figures.endswith("since it was stopped")) == ("failed", True)


@pytest.mark.parametrize(
    ("module", "writer", "name"), [(lender, "write_loan", "up to"), (elastic, "write_limit", "grows")]
)
def test_a_limit_that_does_not_move_fails_a_check(module, writer, name, run, monkeypatch):
    monkeypatch.setattr(module, writer, lambda *_: None)
    [result] = run(name)
    assert (result.outcome, "GPU memory refused" in result.figures) == ("failed", True)

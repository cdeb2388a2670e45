import json
import os
import subprocess
import sys

import pytest

from aliquot.sandbox.driver import StandInDriver
from tests.support.gpus import UUIDS


def selftest(variables, *flags):
    command = [sys.executable, "-m", "aliquot", "selftest", *flags]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_every_check_passes_on_the_stand_in(driver):
    done = selftest(driver.environment(), "--card=1", "--seconds=3", "--output=json")
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (done.returncode, report["uuid"], report["driver"], len(report["checks"])) == (0, UUIDS[1], "stand-in", 16)
    assert driver.peak_bytes(UUIDS[0]) == 0


def test_checks_that_do_not_hold_fail_with_their_cause(driver):
    driver.set_wsl(UUIDS[0], True)
    driver.fail(UUIDS[0], "cuMemAllocManaged", 801)
    done = selftest(driver.environment())
    assert "FAILED  the limit holds for managed memory: cuMemAllocManaged returned error 801\n" in done.stdout
    assert "FAILED  two compute limits hold: NVML gives no utilisation" in done.stdout
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: 5 of 16 checks failed")


@pytest.mark.parametrize("has_driver", [False, True])
def test_with_no_gpu_it_says_so_and_fails(has_driver, tmp_path):
    variables = StandInDriver.create(tmp_path, []).environment()
    done = selftest(variables if has_driver else variables | {"ALIQUOT_STAND_IN": os.devnull})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: no GPU")


@pytest.mark.parametrize(("flag", "message"), [("--card=9", "there is no card 9"), ("--seconds=0", "must be from 1")])
def test_bad_usage_names_the_flag(flag, message, driver):
    done = selftest(driver.environment(), flag)
    assert done.returncode == 2
    assert message in done.stderr

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.compute import throttle
from aliquot.agent.containers.policy_file import write_measurement
from aliquot.agent.memory import untracked
from aliquot.sandbox.driver import CONTEXT_BYTES, StandInDriver
from aliquot.selftest import compute, container, frameworks, measurements, memory
from aliquot.selftest.frameworks import Framework, check_framework
from aliquot.selftest.rig import Rig
from aliquot.selftest.steps import Step, allowance, run_steps
from shim.build import SOURCES, build_library
from tests.support.driver.gpus import MIB, UUIDS
from tests.support.driver.virtual_clock import run_on_virtual_clock

FRAMEWORKS = Path(__file__).parent / "frameworks"
INTERPRETERS = {sys.executable: frozenset({"torch"})}


def selftest(variables, *flags):
    command = [sys.executable, "-m", "aliquot", "selftest", *flags]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)


def python_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def run(driver, nvml, monkeypatch):
    """Runs steps in this process, on the first card."""
    for name, value in (driver.environment() | {"PYTHONPATH": python_path(FRAMEWORKS)}).items():
        monkeypatch.setenv(name, value)
    return lambda *steps, seconds=600: list(run_steps(steps, UUIDS[0], time.monotonic() + seconds))


@pytest.fixture
def broken_shim(monkeypatch):
    monkeypatch.setattr(container, "shim_environment", lambda *_: {"LD_PRELOAD": ""})


def check(name, seconds=None):
    [step] = (step for step in [*memory.memory_checks(), *compute.compute_checks(seconds)] if name in step.name)
    return step


def framework(name, seconds=4):
    described = Framework(name, ("torch",), ("on_the_driver", name))
    return Step(name, partial(check_framework, described, INTERPRETERS), seconds)


def test_the_whole_report_on_the_stand_in(driver, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libnvrtc is missing\\nSee the manual')")
    path = os.pathsep.join(map(str, [FRAMEWORKS, Path(sys.executable).parent]))
    variables = driver.environment() | {"PYTHONPATH": python_path(tmp_path), "PATH": path}
    done = selftest(variables, "--card=1", "--seconds=3", "--frameworks", "--output=json")
    report = json.loads(done.stdout)
    assert (report["uuid"], report["driver"], len(report["checks"])) == (UUIDS[1], "580.142", 24)
    assert driver.peak_bytes(UUIDS[0]) == 0

    [failed] = (check for check in report["checks"] if not check["passed"])
    assert (failed["check"], failed["stderr"][0]) == ("CuPy", "Traceback (most recent call last):")
    assert failed["figures"].endswith("status 1; ImportError: libnvrtc is missing; without the shim it fails too")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: 1 of 24 checks failed")

    skipped = {each["check"] for each in report["skipped"]}
    assert skipped > {"PyTorch", "PyTorch with forked workers", "JAX", "Triton", "two compute limits hold"}
    assert skipped.isdisjoint(check["check"] for check in report["checks"])

    found = report["measurements"]
    assert (found["context"]["bytes"], found["context"]["charged_bytes"]) == (CONTEXT_BYTES, CONTEXT_BYTES)
    assert found["untracked"]["module_bytes"] == 256 * MIB
    assert found["untracked"]["stack_bytes"] == 3072 * found["context"]["threads"]
    assert found["untracked"]["graph_bytes_per_kernel"] > 0
    assert (found["idle_credit"]["to_last_user"], found["checkpoint"]["works"]) == (False, False)
    for line in "ok      nvidia-smi: it shows", "skipped JAX: it needs jax", "found   the size of a context: 2 MiB":
        assert f"\n{line}" in done.stderr


def test_checks_that_do_not_hold_fail_with_their_cause(driver):
    driver.set_wsl(UUIDS[0], True)
    driver.fail(UUIDS[0], "cuMemAllocManaged", 801)
    done = selftest(driver.environment())
    assert "FAILED  the limit holds for managed memory: cuMemAllocManaged returned error 801\n" in done.stdout
    assert "FAILED  two compute limits hold: NVML gives no utilisation" in done.stdout
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: 7 of 19 checks failed")


def check_two_limits(_driver, folder):
    """The check's figures. It raises Failed if it does not hold."""
    with Nvml():
        rig = Rig(UUIDS[0], folder / "containers")
        rig.sleep = lambda seconds: seconds and time.sleep(seconds)  # the virtual clock cannot see an event's wait
        return check("two compute limits", 15).run(rig).figures


def test_two_compute_limits_hold_in_the_shortest_time_allowed(tmp_path):
    figures = run_on_virtual_clock(check_two_limits, 2, tmp_path)
    assert figures.endswith("10 points are allowed over 15 s")


def test_an_idle_engine_that_is_its_last_users_is_told_apart(run, driver):
    driver.set_idle_credit(to_last_user=True)
    [result] = run(compute.idle_credit_measurement(1))
    assert result.values["to_last_user"] is True


@pytest.mark.parametrize("name", ["one compute limit", "two compute limits"])
def test_a_limit_that_is_not_paced_fails_its_check(name, run, monkeypatch):
    monkeypatch.setattr(throttle, "write_pace", lambda *_: None)
    monkeypatch.setattr(compute, "_TOGETHER", compute._Times(1, 1))
    monkeypatch.setattr(compute, "_LEAST_TOGETHER_SECONDS", 1)
    [result] = run(check(name, 1))
    assert result.outcome == "failed"
    assert float(result.figures.partition("% under a limit of 30")[0]) > 40


def test_no_managed_memory_is_asked_of_a_card_that_lacks_it(run, driver, new_container):
    new_container({0: 16000 * MIB}).start().ask("allocate", 13500 * MIB)
    driver.fail(UUIDS[0], "cuMemAllocManaged", 801)
    [result] = run(check("managed"))
    assert result[1:3] == ("failed", "not tried: it asks for 2592 MiB, and the card has 2494 MiB free")


def test_a_shim_that_does_nothing_fails_every_check_of_memory(run, broken_shim, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, [FRAMEWORKS, Path(sys.executable).parent])))
    nvidia_smi, *_ = frameworks.framework_checks(INTERPRETERS)
    *others, sound = run(*memory.memory_checks(), nvidia_smi, framework("Sound"))
    assert [(result.outcome, result.stderr) for result in [*others, sound]] == [("failed", [])] * 16
    assert sound.figures.startswith("it does not see the slice; the shim counted no launch; it passed the limit; ")


def test_untracked_memory_that_is_not_counted_fails_its_checks(run, monkeypatch):
    monkeypatch.setattr(untracked, "write_measurement", lambda *given: write_measurement(*given[:3], 0, given[4]))
    code, sound = run(check("code and graphs"), framework("Sound"))
    assert (code.outcome, sound.outcome) == ("failed", "failed")
    assert "; 2046 MiB shown as free where 1" in code.figures
    assert sound.figures.startswith("it passed the limit; 1.0 sees")


def test_a_framework_is_held_to_its_slice_with_its_code(run):
    [result] = run(framework("Sound"))
    assert result.outcome == "ok", result.figures
    sizes = [result.values[f"{name}_bytes"] // MIB for name in ("untracked", "taken", "held")]
    assert sizes == [300, 5632, 5632 + 300 + 2]


def test_a_frameworks_faults_are_told(run, monkeypatch):
    monkeypatch.setenv("TF_FORCE_UNIFIED_MEMORY", "1")
    wrong, timid, only_cpu, settings = run(*map(framework, ["Wrong", "Timid", "OnlyCpu", "Settings"]))
    assert (wrong.outcome, timid.outcome, only_cpu.outcome) == ("failed", "failed", "skipped")
    assert wrong.figures.startswith("its result is off by inf%; 1.0 sees")
    assert timid.figures.startswith("it was refused with half of the slice free; it was not the shim that refused it")
    assert settings.values["version"] == "unset"


def test_the_cost_is_of_processes_with_and_without_the_shim(run, monkeypatch):
    monkeypatch.setattr(frameworks, "_TIMED", Framework("Sound", ("torch",), ("on_the_driver", "Sound")))
    [result] = run(frameworks.cost_measurement(INTERPRETERS))
    assert result.figures.startswith("1100 us with the shim and 1000 us without (+10.0%), for 3 launches")


def test_a_check_that_hangs_or_crashes_stops_no_other_and_leaves_nothing(run, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pid"))
    [hung] = run(framework("Hung", 10), seconds=10)  # time for Python to start, on a busy machine too
    crashed, after = run(framework("Crashing"), check("queries"))
    assert (*hung[1:3], hung.stderr[0]) == ("failed", "it had not ended after 8 s", "waiting for a lock")
    assert crashed[1:3] == ("failed", "the process was ended by signal 6; double free; without the shim it works")
    for result in hung, crashed:
        assert re.search(r"on_the_driver.py.+ in work", "".join(result.stderr))
    assert (after.outcome, driver.used_bytes(UUIDS[0])) == ("ok", 0)
    worker = Path("/proc", (tmp_path / "pid").read_text(), "status")
    assert not worker.exists() or "zombie" in worker.read_text()


def test_a_check_that_hangs_in_this_process_is_left_behind(run):
    stuck, after = run(Step("stuck", lambda _: time.sleep(30), 0.1), check("queries")._replace(seconds=9), seconds=9)
    assert (stuck.outcome, after.outcome) == ("failed", "ok")


def test_it_ends_in_time_if_nvml_hangs_as_it_starts(driver):
    script = """
import sys, time, pynvml, aliquot.cli.main
sys.modules["aliquot.cli.selftest"]._FRAMEWORKS_SECONDS = -3
pynvml.nvmlInit = lambda: time.sleep(600)
aliquot.cli.main.main()
"""
    done = subprocess.run([sys.executable, "-c", script, "selftest", "--frameworks"], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"error: out of time: NVIDIA's driver does not answer\n")


def test_a_broken_python3_on_the_path_is_left_out_with_a_warning(tmp_path, monkeypatch):
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    warnings = []
    assert list(frameworks.find_interpreters([], warnings.append)) == [sys.executable]
    assert warnings == [f"{tmp_path}/python3 does not run as Python 3.9 or later does, so its frameworks are left out"]


@pytest.mark.parametrize("seed", range(5))
def test_if_every_step_hangs_each_still_has_its_usual_time_before_the_deadline(seed):
    usual, left = random.Random(seed).choices([4, 15, 25, 80], [8, 3, 2, 1], k=12), 470
    assert sum(usual) < left
    for number, seconds in enumerate(usual):
        allowed = allowance(left, usual[number:])
        assert seconds <= allowed <= left
        left -= allowed


def test_where_nvmls_pids_are_not_ours_it_measures_and_says_so(run, monkeypatch):
    def with_other_pids(method):
        def changed(*arguments):
            answer = method(*arguments)
            return answer._replace(by_pid={pid + 2**22: value for pid, value in answer.by_pid.items()})

        return changed

    monkeypatch.setattr(Nvml, "memory", with_other_pids(Nvml.memory))
    monkeypatch.setattr(Nvml, "samples", with_other_pids(Nvml.samples))
    results = run(check("agree on memory"), check("code and graphs"), check("utilisation", 2))
    assert [result.outcome for result in results] == ["ok"] * 3, results
    assert results[0].figures.startswith("514 MiB and 514 MiB (by the card's whole use, since NVML does not list our")


@pytest.fixture(scope="module")
def driver_with_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return build_library("stand-in/libcuda.so.1", folder, [SOURCES / "tests/checkpoint.c"]).parent


@pytest.mark.parametrize(
    ("fault", "figures"),
    [
        ("", "it works: suspended in"),
        ("refuses", "it does not work: cuCheckpointProcessCheckpoint returned error 801"),
        ("damages", "it does not work: the process's memory had changed"),
    ],
)
def test_whether_a_process_can_be_suspended(fault, figures, run, driver_with_checkpoints, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_with_checkpoints))
    monkeypatch.setenv("CHECKPOINT_FAULT", fault)
    [result] = run(measurements.CHECKPOINT)
    assert (result.outcome, result.values["works"]) == ("ok", not fault)
    assert result.figures.startswith(figures)


@pytest.mark.parametrize("has_driver", [False, True])
def test_with_no_gpu_it_says_so_and_fails(has_driver, tmp_path):
    variables = StandInDriver.create(tmp_path, []).environment()
    done = selftest(variables if has_driver else variables | {"ALIQUOT_STAND_IN": os.devnull})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: no GPU")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--card=9", "there is no card 9"),
        ("--seconds=0", "must be from 1"),
        ("--python=python3", "--python needs --frameworks"),
        ("--frameworks --python=/no/such", "--python: cannot run /no/such: No such file"),
        ("--frameworks --python=true", "--python: true does not run as Python"),
        ("--frameworks --seconds=60", "--seconds 60 is too long for the 8 minutes"),
    ],
)
def test_bad_usage_names_the_flag(flags, message, driver):
    done = selftest(driver.environment(), *flags.split())
    assert done.returncode == 2
    assert message in done.stderr

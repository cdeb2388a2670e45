"""A container's processes share its limit, however they begin and end."""

import fcntl
import os
import signal
import struct
import subprocess
from contextlib import contextmanager

import pytest

from aliquot.agent.containers.policy_file import NO_LIMIT
from aliquot.agent.containers.usage_file import SLOTS
from aliquot.model.errors import AliquotError
from aliquot.sandbox.driver import CONTEXT_BYTES, StandInDriver
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT
from tests.support.driver.gpus import CARDS, LIMIT, MIB, ROOM, UUIDS, error_of, is_refused, run


@pytest.fixture(params=["tmp_path", "overlay"])
def state_folder(request):
    return request.getfixturevalue(request.param)


@contextmanager
def lingering(program, scenario, container):
    with (
        container.log_file.open("ab") as log,
        subprocess.Popen(
            [program, scenario], env=container.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        assert process.stdout.readline() == b"ready\n", container.log()[-30:]
        yield process


def test_racing_threads_end_with_nothing_charged(program, new_container, either_build):
    container = new_container(**either_build)
    run([program, "racing_threads"], container.environment)
    assert container.usage().refusals > 100


def test_racing_processes_never_exceed_the_limit(program, new_container, driver, either_build):
    container = new_container(**either_build)
    with lingering(program, "racing_processes", container) as process:
        assert container.usage().used_bytes == 4 * CONTEXT_BYTES
    assert process.returncode == 0
    assert LIMIT - 16 * MIB < driver.peak_bytes(UUIDS[0]) <= LIMIT
    assert container.usage().refusals == len(container.log()) > 100


@pytest.mark.parametrize("scenario", ["fork_under_load", "raw_clone"])
def test_a_child_leaves_its_parents_count_alone(scenario, program, new_container, either_build):
    container = new_container(**either_build)
    done = run([program, scenario], container.environment)
    assert all("refused" in line for line in done.stderr.splitlines())


@pytest.mark.parametrize("scenario", ["killed_parent", "exec"])
def test_memory_comes_back_though_a_process_lives_on(scenario, program, container):
    with lingering(program, scenario, container) as process:
        if scenario == "killed_parent":
            assert process.wait() == -signal.SIGKILL
        assert container.usage().used_bytes == 0
        routes.plain(container.start(), ROOM)


def test_closing_every_descriptor_frees_nothing(program, container):
    with lingering(program, "closed_descriptors", container):
        assert container.start().call("cuMemGetInfo_v2", OUT, OUT) == (ROOM - 110 * MIB - CONTEXT_BYTES, LIMIT)


def test_a_process_that_closed_every_descriptor_spoils_no_other_count_or_file(program, container):
    with lingering(program, "reused_descriptors", container) as process:
        routes.plain(container.start(), 7 * MIB)  # on overlayfs, in the slot that the first has lost
        assert int(process.communicate()[0]) == 7 * MIB + 2 * CONTEXT_BYTES
    assert container.usage().used_bytes == 7 * MIB + CONTEXT_BYTES


def test_live_processes_share_one_limit(container):
    first, second, third = (container.start() for _ in range(3))
    routes.plain(first, ROOM - 2 * CONTEXT_BYTES)
    assert is_refused(routes.plain, second, 1)
    assert is_refused(routes.plain, third, 1)
    assert container.usage().used_bytes == LIMIT


def test_the_stand_in_tells_live_processes_from_dead_ones(new_container, state_folder):
    driver = StandInDriver.create(state_folder / "another", CARDS[:1])
    worker = new_container(**driver.environment()).start()
    assert driver.used_bytes(UUIDS[0]) == CONTEXT_BYTES
    worker.kill()
    assert driver.used_bytes(UUIDS[0]) == 0


def test_a_process_killed_inside_an_allocation_leaves_nothing(container, worker, driver):
    victim = container.start()
    driver.fail(UUIDS[0], "cuMemAlloc_v2", -signal.SIGKILL)
    with pytest.raises(AliquotError, match="ended by signal 9"):
        routes.plain(victim, ROOM // 2)
    driver.fail(UUIDS[0], "cuMemAlloc_v2", 0)
    routes.plain(worker, ROOM)
    assert (container.usage().used_bytes, container.usage().refusals) == (LIMIT, 0)


def test_a_process_stopped_inside_an_allocation_keeps_its_bytes_and_holds_up_nobody(container, worker, driver):
    stopped = container.start()
    driver.fail(UUIDS[0], "cuMemAlloc_v2", -signal.SIGSTOP)
    stopped.send("allocate", ROOM // 2)
    os.waitpid(stopped.pid, os.WUNTRACED)
    driver.fail(UUIDS[0], "cuMemAlloc_v2", 0)
    routes.plain(worker, ROOM // 2 - CONTEXT_BYTES)
    assert is_refused(routes.plain, worker, 1)
    os.kill(stopped.pid, signal.SIGCONT)
    stopped.receive()
    assert container.usage().used_bytes == driver.used_bytes(UUIDS[0]) == LIMIT


def test_with_every_slot_taken_nothing_runs_uncounted(container):
    worker = container.start(None)
    with container.usage_file.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, SLOTS, 0))
        assert error_of(worker.ask, "use", 0) == 800
        assert "every slot is taken" in container.log()[0]
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_UNLCK, 0, SLOTS - 1, 1, 0))
        worker.ask("use", 0)
        assert container.usage().used_bytes == CONTEXT_BYTES


def test_with_every_slot_taken_a_card_of_its_own_still_gives_memory(new_container, driver):
    container = new_container({0: NO_LIMIT})
    with container.usage_file.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, SLOTS, 0))
        routes.plain(container.start(), LIMIT)
    assert driver.used_bytes(UUIDS[0]) == LIMIT + CONTEXT_BYTES

"""Limits follow a card's UUID, and a container sees its slice as the card."""

import pytest

from aliquot.agent.containers.policy_file import NO_LIMIT, Limit, Policy, write_policy
from aliquot.sandbox.driver import CONTEXT_BYTES
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT
from shim.build import build_library
from tests.support.driver.gpus import LIMIT, MIB, ROOM, UUIDS, error_of, is_refused

LIMITS = {0: 100 * MIB, 1: 200 * MIB}
NOT_PERMITTED = 800


@pytest.mark.parametrize(
    ("visible", "cards"),
    [("0,1", [0, 1]), ("1", [1]), ("1,0", [1, 0]), (UUIDS[1], [1]), (f"{UUIDS[1][:12]},0", [1, 0])],
    ids=["in-order", "second", "swapped", "uuid", "prefix"],
)
def test_each_card_keeps_its_limit_whatever_its_number(visible, cards, new_container):
    container = new_container(LIMITS)
    worker = container.start(None, CUDA_VISIBLE_DEVICES=visible)
    for ordinal, card in enumerate(cards):
        limit = LIMITS[card]
        worker.ask("use", ordinal)
        routes.plain(worker, limit - CONTEXT_BYTES - 10)
        assert is_refused(routes.plain, worker, 11)
        assert worker.call("cuMemGetInfo_v2", OUT, OUT) == worker.call("cuMemGetInfo", OUT, OUT) == (10, limit)
        assert (
            worker.call("cuDeviceTotalMem_v2", OUT, ordinal) == worker.call("cuDeviceTotalMem", OUT, ordinal) == limit
        )
        assert worker.ask("nvml_memory", UUIDS[card]) == [(limit, 10, limit - 10)] * 2
        assert container.usage(card).used_bytes == limit - 10


def test_nvml_shows_the_slice_to_a_process_that_cannot_start_cuda(container, worker):
    watcher = container.start(None, CUDA_VISIBLE_DEVICES="")
    assert watcher.ask("nvml_memory", UUIDS[0]) == [(LIMIT, ROOM, CONTEXT_BYTES)] * 2
    assert error_of(watcher.ask, "use", 0) == 100


@pytest.mark.parametrize("is_primary", [True, False])
def test_memory_is_charged_where_it_lies_and_not_to_the_current_card(is_primary, new_container):
    container = new_container(LIMITS)
    worker = container.start(1 if is_primary else 0)
    if not is_primary:
        worker.call("cuCtxCreate_v2", OUT, 0, 1)
    stream = worker.call("cuStreamCreate", OUT, 0)
    worker.ask("use", 0)
    worker.call("cuMemAllocAsync", OUT, 32 * MIB, stream)
    worker.call("cuMemCreate", OUT, 2 * MIB, routes.placement(1), 0)
    worker.call("cuMemAllocFromPoolAsync", OUT, 64 * MIB, worker.call("cuMemPoolCreate", OUT, routes.placement(1)), 0)
    worker.ask("spin", 0, stream)
    assert [container.usage(card).used_bytes - CONTEXT_BYTES for card in LIMITS] == [0, 98 * MIB]
    assert [container.usage(card).launches for card in LIMITS] == [0, 1]


def test_a_slice_is_never_larger_or_emptier_than_the_card(new_container):
    routes.plain(new_container({0: 16000 * MIB}).start(), 15000 * MIB)
    worker = new_container({0: 99000 * MIB}).start()
    free = 1000 * MIB - 2 * CONTEXT_BYTES
    assert worker.call("cuMemGetInfo_v2", OUT, OUT) == (free, 16000 * MIB)
    assert worker.call("cuMemGetInfo", OUT, OUT) == (free, 2**32 - 1)


def test_a_card_of_its_own_is_counted_and_shown_as_it_is_and_nothing_is_refused(new_container, driver):
    container = new_container({0: NO_LIMIT, 1: LIMIT})
    worker, bare = container.start(), container.start(None, LD_PRELOAD="")
    routes.managed(worker, 64000 * MIB)
    routes.plain(worker, 1000 * MIB)
    assert is_refused(routes.plain, worker, 2**64 - 1)  # by the driver
    assert container.usage() == (65000 * MIB + CONTEXT_BYTES, CONTEXT_BYTES, 0, 0, 0, 0)
    assert worker.call("cuMemGetInfo_v2", OUT, OUT) == (15000 * MIB - CONTEXT_BYTES, 16000 * MIB)
    assert worker.ask("nvml_memory", UUIDS[0]) == bare.ask("nvml_memory", UUIDS[0])
    assert container.log() == []
    worker.ask("use", 1)
    assert is_refused(routes.managed, worker, LIMIT)


def test_a_card_that_was_not_granted_gives_nothing_and_is_told_of_once(container, worker, driver):
    assert error_of(worker.ask, "use", 1) == NOT_PERMITTED
    assert error_of(worker.call, "cuMemCreate", OUT, 2 * MIB, routes.placement(1), 0) == NOT_PERMITTED
    assert driver.peak_bytes(UUIDS[1]) == 0
    assert sum("a GPU that was not granted" in line for line in container.log()) == 1


@pytest.mark.parametrize("name", ["policy", "usage"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file or directory"),
        (lambda path: path.write_bytes(b""), "it is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "it is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\1", b"\2", 1)), "its format is of another version"),
    ],
    ids=["missing", "empty", "short", "newer"],
)
def test_with_an_unusable_file_nothing_is_given(name, damage, cause, container):
    path = getattr(container, f"{name}_file")
    damage(path)
    assert error_of(container.start) == NOT_PERMITTED
    assert container.log()[0] == f"aliquot: cannot use the {name} file {path}: {cause}"


def test_a_pod_cannot_name_a_policy_of_its_own(container, tmp_path):
    shim = build_library("libaliquot.so", tmp_path, [f'-DCONTAINER_FOLDER="{container.policy_file.parent}"'])
    write_policy(tmp_path / "generous", Policy((Limit(UUIDS[0], 9 * LIMIT),), report_only=True))
    worker = container.start(LD_PRELOAD=str(shim), ALIQUOT_POLICY_FILE=str(tmp_path / "generous"))
    assert is_refused(routes.plain, worker, ROOM + 1)
    routes.plain(worker, ROOM)

"""A container can do anything to its usage file, and harms only itself."""

import os
import random
import struct
from types import SimpleNamespace

import pytest

from aliquot.agent.cards.nvml import Samples
from aliquot.agent.compute.throttle import Throttle, ThrottleSpec
from aliquot.agent.containers.policy_file import Limit, Policy, read_pace, write_pace, write_policy
from aliquot.agent.containers.usage_file import CardUsage, create_usage, read_launches, read_usage
from aliquot.model.errors import AliquotError
from aliquot.selftest import routes
from aliquot.selftest.cuda import CudaError
from tests.support.driver.gpus import LIMIT, ROOM, UUIDS


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def replace_with(make):
    return lambda path: (path.rename(path.with_name("moved")), make(path))


DAMAGE = {
    "missing": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, 200),
    "random": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "newer": lambda path: overwrite(path, 8, b"\2"),
    "more-cards": lambda path: overwrite(path, 12, b"\xff" * 4),
    "more-slots": lambda path: overwrite(path, 16, b"\xff" * 4),
    "absurd-count": lambda path: overwrite(path, 64, b"\xff" * 64),
    "symlink": replace_with(lambda path: path.symlink_to("moved")),
    "fifo": replace_with(os.mkfifo),
    "folder": replace_with(os.mkdir),
}


@pytest.fixture
def usage(tmp_path):
    create_usage(tmp_path / "usage", 1)
    return tmp_path / "usage"


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_has_no_figures_and_leaves_the_pace_as_it_was(damage, usage, tmp_path):
    policy = tmp_path / "policy"
    write_policy(policy, Policy((Limit(UUIDS[0], LIMIT),)))
    write_pace(policy, 0, 5000)
    throttle = Throttle(SimpleNamespace(samples=lambda _: Samples([1], {1: 1})), lambda pid, _: pid)
    throttle.add(1, ThrottleSpec((UUIDS[0],), (30,), policy, usage))
    throttle.step(UUIDS[:1], 0)
    assert read_usage(usage, 1) == (CardUsage(0, 0, 0, 0, 0),)
    damage(usage)
    for now in (20, 21, 22):  # with a sound file the limit would be lifted, since no other container wants the card
        throttle.step(UUIDS[:1], now)
    assert (read_usage(usage, 1), read_launches(usage, 1), read_pace(policy, 0)) == (None, None, 5000)


def test_no_more_of_a_huge_file_is_read(usage):
    os.truncate(usage, 1 << 40)
    assert read_usage(usage, 1) == (CardUsage(0, 0, 0, 0, 0),)


def test_an_absurd_size_in_a_live_slot_is_no_figure(container, worker):
    overwrite(container.usage_file, 128, struct.pack("Q", 2**63))
    assert read_usage(container.usage_file, 1) is None


def test_scribbling_crashes_nothing_and_spares_the_neighbour(new_container, either_build):
    container, neighbour = new_container(**either_build), new_container()
    worker, chance = container.start(), random.Random(1)
    routes.plain(neighbour.start(), ROOM)
    for _ in range(200):
        overwrite(container.usage_file, chance.randrange(16, 200), chance.randbytes(chance.randint(1, 16)))
        try:
            chance.choice([routes.plain, routes.default_pool])(worker, 1000)()
        except CudaError as error:
            assert error.code == 2
        worker.ask("spin", 0)
        assert all(figure < 2**56 for card in read_usage(container.usage_file, 1) or () for figure in card)
    assert neighbour.usage().used_bytes == LIMIT


def test_rewriting_a_policy_keeps_its_file_and_the_pace_of_the_same_card(tmp_path):
    path = tmp_path / "policy"
    write_policy(path, Policy((Limit(UUIDS[0], 1), Limit(UUIDS[1], 1))))
    inode = path.stat().st_ino
    for position in (0, 1):
        write_pace(path, position, 77)
    write_policy(path, Policy((Limit(UUIDS[0], 2), Limit(UUIDS[2], 1)), report_only=True))
    assert (path.stat().st_ino, read_pace(path, 0), read_pace(path, 1)) == (inode, 77, 0)
    with pytest.raises(AliquotError, match="'GPU-1a' is not the UUID of a GPU"):
        write_policy(path, Policy((Limit("GPU-1a", 1),)))

import json
import struct

import pytest

from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.pods import read_node_pod
from aliquot.agent.status.denied_memory import REPEAT_SECONDS, DeniedMemory
from aliquot.model.cards import CardUse, Share
from tests.support.builders.objects import pod, with_meta
from tests.support.driver.gpus import UUIDS

POD = read_node_pod(json.dumps(with_meta(pod("chat"), uid="uid")).encode())
GRANT = AdmittedGrant(
    (CardUse("main", Share(1000), uuid=UUIDS[0]), CardUse("main", Share(1000), uuid=UUIDS[1], ceiling_mib=3000)), ""
)
# Of the first card's counts in the usage file.
REFUSALS, DRIVER_REFUSALS, SECOND_CARD = 80, 96, 64


@pytest.fixture
def usage(tmp_path):
    store = Store(tmp_path)
    (tmp_path / "pods").mkdir(exist_ok=True)
    store.record("uid", GRANT)
    store.write_files(files := store.files("uid", "main"), GRANT.card_uses, (), report_only=False, starting=True)
    return files.usage


@pytest.fixture
def check(tmp_path):
    """Gives the events of one check."""
    events = []
    denied = DeniedMemory(Store(tmp_path), lambda _, *event: events.append(event))
    return lambda now=0: events.clear() or denied.check(POD, GRANT, now) or list(events)


def count(usage, offset, times):
    with usage.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<Q", times))


def test_each_cause_on_each_card_has_its_event(usage, check):
    assert check() == []
    for offset in REFUSALS, DRIVER_REFUSALS, REFUSALS + SECOND_CARD:
        count(usage, offset, 1)
    count(usage, usage.read_bytes().index(b"ALQWAITS") + 32, 2)
    first, second = (f"container main has been denied memory on {uuid}" for uuid in UUIDS[:2])
    grant = "its grant of 1000 MiB"
    assert check() == [
        ("GpuMemoryRefused", f"{first} once so far: it asked for more than {grant}"),
        (
            "GpuMemoryRefused",
            f"{first} once so far: the request was inside {grant}, but the driver had no memory for it",
        ),
        (
            "GpuMemoryNotReturned",
            f"{first} 2 times so far: the request was inside {grant}, but memory that had been lent was not taken "
            "back in time",
        ),
        (
            "GpuMemoryRefused",
            f"{second} once so far: it asked for more than it could borrow beyond {grant}, up to its ceiling of "
            "3000 MiB",
        ),
    ]


def test_an_event_is_repeated_seldom_and_only_for_a_new_refusal(usage, check):
    count(usage, REFUSALS, 1)
    assert (len(check(0)), check(REPEAT_SECONDS)) == (1, [])
    count(usage, REFUSALS, 2)
    assert len(check(REPEAT_SECONDS)) == 1
    count(usage, REFUSALS, 9000)
    assert check(2 * REPEAT_SECONDS - 1) == []
    assert "9000 times" in check(2 * REPEAT_SECONDS)[0][1]


def test_a_damaged_or_missing_file_gives_no_event(usage, check):
    usage.write_bytes(b"\xff" * usage.stat().st_size)
    assert check() == []
    usage.unlink()
    assert check() == []

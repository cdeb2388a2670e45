"""The checks of borrowing, of taking memory back, and of resizing a running container."""

import struct
from collections.abc import Callable

from aliquot.agent.containers.policy_file import write_limit
from aliquot.agent.containers.usage_file import read_waits
from aliquot.agent.memory.lending import GRACE_SECONDS
from aliquot.selftest.cuda import OUT
from aliquot.selftest.lending import LentCard, Running
from aliquot.selftest.memory import require_refusal
from aliquot.selftest.rig import SLICE_BYTES, Failed, Found, Rig, mib, require
from aliquot.selftest.routes import STEP, Free, default_pool, plain
from aliquot.selftest.steps import Step
from aliquot.selftest.worker import Worker

_GIB = 1 << 30
_ROOM = 6 * _GIB
_OWNERS_GRANT = _ROOM - SLICE_BYTES
_BORROWERS_USE = 9 * _GIB // 2
_TRIM_SECONDS = 20  # longer than the agent's grace, since it is the trim that is checked and not the machine's speed
_RELEASE_THRESHOLD = 4


def elastic_checks() -> list[Step]:
    return [
        Step("a container borrows up to its ceiling", _ceiling),
        Step("nothing is borrowed from a container with no ceiling", _fixed_neighbour, seconds=3),
        Step("a borrower's idle pool goes back to its owner", _trim, seconds=3),
        Step("a borrower is stopped for the owner", _stop, seconds=3 + GRACE_SECONDS),
        Step("a running container grows and shrinks", _resize),
    ]


def _shown_size(worker: Worker) -> int:
    return int(worker.call("cuMemGetInfo_v2", OUT, OUT)[1])


def _fill(card: LentCard, running: Running, total: int, take: Callable[[Worker, int], Free] = plain) -> Free:
    """Allocate until the container holds `total`, or up to two steps less."""
    held = max(card.held(running), running.container.usage().used_bytes)
    return take(running.worker, (total - held - 1) // STEP * STEP - STEP)


def _ceiling(rig: Rig) -> Found:
    ceiling = 2 * SLICE_BYTES
    with LentCard(rig, _ROOM, GRACE_SECONDS) as card:
        borrower = card.run("borrower", SLICE_BYTES, ceiling)
        shown = _shown_size(borrower.worker)
        _fill(card, borrower, ceiling)
        require_refusal(plain, borrower.worker, 3 * STEP)
        held = card.held(borrower)
        figures = f"it holds {mib(held)} on a grant of {mib(SLICE_BYTES)}, and sees a card of {mib(shown)}"
        return require(shown == ceiling and SLICE_BYTES < held <= ceiling, figures)


def _fixed_neighbour(rig: Rig) -> Found:
    half = _ROOM // 2
    with LentCard(rig, _ROOM, GRACE_SECONDS) as card:
        neighbour, borrower = card.run("neighbour", half), card.run("borrower", SLICE_BYTES, _ROOM)
        _fill(card, borrower, half - STEP)
        require_refusal(plain, borrower.worker, 4 * STEP)
        _fill(card, neighbour, half)
        figures = f"the borrower holds {mib(card.held(borrower))}, and its neighbour {mib(card.held(neighbour))}"
        return require(not card.stops and card.used() <= _ROOM, f"{figures}, of {mib(_ROOM)}")


def _trim(rig: Rig) -> Found:
    with LentCard(rig, _ROOM, _TRIM_SECONDS) as card:
        owner, borrower = card.run("owner", _OWNERS_GRANT, _ROOM), card.run("borrower", SLICE_BYTES, _ROOM)
        pool = borrower.worker.call("cuDeviceGetDefaultMemPool", OUT, 0)
        borrower.worker.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, struct.pack("q", -1))
        borrower.worker.ask("start_work", 0.1, 0.005)
        _fill(card, borrower, _BORROWERS_USE, default_pool)()
        figures = _take_back(card, owner, borrower)
        if card.stops:
            raise Failed(f"{figures}, since it was stopped")
        borrower.worker.ask("stop_work")
        return Found(f"{figures}, and runs on")


def _stop(rig: Rig) -> Found:
    with LentCard(rig, _ROOM, GRACE_SECONDS) as card:
        owner, borrower = card.run("owner", _OWNERS_GRANT, _ROOM), card.run("borrower", SLICE_BYTES, _ROOM)
        _fill(card, borrower, _BORROWERS_USE)
        figures = _take_back(card, owner, borrower)
        return require([stop.pod_uid for stop in card.stops] == ["borrower"], figures)


def _take_back(card: LentCard, owner: Running, borrower: Running) -> str:
    """Have the owner fill its grant, which does not fit beside what the borrower holds. Returns the figures."""
    before = card.held(borrower)
    require(before > _ROOM - _OWNERS_GRANT + _GIB, f"the borrower holds only {mib(before)}")
    _fill(card, owner, _OWNERS_GRANT)
    waited = sum(each.seconds for each in read_waits(owner.container.usage_file, 1) or ())
    figures = f"the owner waited {waited:.2f} s for {mib(card.held(owner))}"
    figures += f"; the borrower went from {mib(before)} to {mib(card.held(borrower))}"
    used = card.used()
    require(used <= _ROOM, f"{figures}; {mib(used)} are in use, of {mib(_ROOM)}")
    return figures


def _resize(rig: Rig) -> Found:
    sizes = SLICE_BYTES, 2 * SLICE_BYTES, SLICE_BYTES
    with rig.container(sizes[0]) as container:
        worker, shown = container.start(), []
        for size in sizes:
            write_limit(container.policy_file, 0, size)
            shown.append(_shown_size(worker))
            free = plain(worker, size - container.usage().used_bytes)
            require_refusal(plain, worker, 1)
            free()
        return require(tuple(shown) == sizes, f"one process saw and filled {', then '.join(map(mib, shown))}")

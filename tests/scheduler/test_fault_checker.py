"""The fault run's checker sees what it is for."""

import json

import pytest

from tests.support.builders.claims import allocated, claim, claiming, holding
from tests.support.builders.objects import granted, node, pod, with_meta
from tests.support.builders.remote import server, using
from tests.support.builders.rules import bound, mounting
from tests.support.fault_run.books import GANG, GANG_SIZE, LAST_RESIZE, PLACEHOLDERS, RESIZE, Books
from tests.support.fault_run.due import due

HELD = granted("p", "a-0", 9000, gpu=1)


def books_of(*writes):
    books = Books(limits_in_force=lambda pod: {"GPU-a-0": 9000})
    for item in (node("a", 16000, 16000), node("client"), server("s", 16000), *writes):
        books.see(item)
    return books


def resized(mib, *, card="a-0", **records):
    """`HELD`, with another grant and these annotations."""
    notes = {f"aliquot.io/resize-{key}": json.dumps(value) for key, value in records.items()}
    return granted("p", card, mib, gpu=1, annotations=notes) | {"spec": HELD["spec"]}


def requesting(mib):
    request = json.dumps({"id": LAST_RESIZE, "memory_mib": mib, "cores": 0})
    return with_meta(HELD, annotations=HELD["metadata"]["annotations"] | {RESIZE: request})


def event(reason):
    return {"kind": "Event", "metadata": {"name": "e"}, "reason": reason, "involvedObject": {"name": "p"}}


DONE = {"id": LAST_RESIZE, "state": "Done"}
LEAVING = with_meta(HELD, deletionTimestamp="now")
IDLE = with_meta(HELD, annotations=HELD["metadata"]["annotations"] | {"aliquot.io/idle-since": "then"})
STOPPED = {"status": {"containerStatuses": [{"state": {"terminated": {"exitCode": 137}}}]}}
VIOLATIONS = {
    "GPU-a-0 is overfilled: 16001 MiB, 0%": [HELD, granted("more", "a-0", 7001, gpu=1)],
    "GPU-a-0 is overfilled: 2 MiB, 102%": [granted(name, "a-0", 1, 51, gpu=1) for name in "pq"],
    "p was not granted what it asked for": [pod("p", on="a", gpu=1)],
    "the cards of p changed": [HELD, resized(9000, card="a-1")],
    "the grant of p changed to what nobody asked for": [HELD, resized(9001)],
    "the grant of p shrank before its agent agreed": [HELD, requesting(10), resized(10)],
    "the limit of p is not its grant": [HELD, requesting(9001), resized(9001, status=DONE)],
    "p was not resized as it asked": [HELD, requesting(9001), resized(9000, status=DONE)],
    "the agent had to refuse p": [granted("p", "a-0", 1, gpu=1, annotations={"aliquot.io/refused": "{}"})],
    "the container of p was stopped": [HELD | STOPPED],
    "p is bound without the devices of its claim": [*holding("p", "a", "gpu-0"), claim("p")],
    "q is bound without the devices of its claim": [allocated(claim("q"), "b", "x", to=["q"]), claiming("q", on="a")],
    "gpu-0 of a is used through 2 claims": [*holding("p", "a", "gpu-0"), *holding("q", "a", "gpu-0")],
    "the server s is held by 2 pods": [using("p", "s"), using("q", "s")],
    "p was bound without its volume": [*bound("v", on="b"), granted("p", "a-0", 1, gpu=1, spec=mounting("v"))],
    "the placeholder p was bound": [pod("p", on="a", namespace=PLACEHOLDERS)],
    "p was evicted as idle with no warning": [IDLE, LEAVING, event("Idle")],
    "p was evicted as idle, and was not": [HELD, event("IdleWarning"), LEAVING, event("Idle")],
}


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_a_broken_rule_is_a_violation(violation):
    assert books_of(*VIOLATIONS[violation]).violations == {violation}


def test_a_pod_that_fits_and_the_rest_of_a_gang_are_due():
    full, gang = granted("full", "a-1", 16000, gpu=1), {GANG: "g", GANG_SIZE: "2"}
    waiting = [pod(f"w{mib}", gpu=1, mem=mib, cores=0) for mib in (7000, 7001)]
    assert due(books_of(HELD, full, *waiting))["fit but wait"] == ["w7000"]
    halves = granted("g0", "a-0", 9000, gpu=1, annotations=gang), pod("g1", gpu=1, annotations=gang)
    assert due(books_of(*halves))["partly bound"] == ["g"]

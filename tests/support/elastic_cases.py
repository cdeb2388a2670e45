"""The cases of borrowing and resizing, which run both in the sandbox and on the emulated node.

Each takes a `site`: tests/integration/test_elastic.py and tests/node/test_elastic.py have one each. All its pods are
on one card of 16000 MiB. QUEUE exists there. Its `pod` builds one whose process, or each worker, `takes` that many MiB.
"""

import json

from tests.support.builders.objects import CEILING, GRANTS
from tests.support.builders.teams import queue
from tests.support.rig import LIMIT, MIB, USED

BORROWED = "aliquot_container_gpu_memory_borrowed_bytes"
WAITS = "aliquot_container_gpu_memory_waits_total"
ELASTIC = {CEILING: "card"}
NO_RESTART = {"restartPolicy": "Never"}
QUEUE = queue("resizing", limit=0.75)
_ALLOCATE = """
from aliquot.selftest.cuda import Cuda, CudaError
cuda = Cuda()
cuda.use(0)
try:
    cuda.allocate({} << 20)
    print("given")
except CudaError as error:
    print("error", error.code)
"""


def can_allocate(site, name, mib):
    """Whether a further process in the pod's container is given this much."""
    answer = site.run_python(name, _ALLOCATE.format(mib)).strip()
    assert answer in ("given", "error 2"), answer
    return answer == "given"


def event(site, name, reason):
    return site.until(lambda: [text for found, text in site.cluster.events(name) if found == reason])[0]


def wait_for(site, series, **mib_by_pod):
    return site.scrape_until(lambda page: all(page.one(series, pod=k) == mib * MIB for k, mib in mib_by_pod.items()))


def _in_top(site, name, *fields):
    [row] = (each for each in site.aliquot("top")[1]["containers"] if each["pod"] == f"default/{name}")
    return [row[field] for field in fields]


def _is_settled_at(site, name, mib):
    """Whether the scheduler has recorded this size, with no resize in progress."""
    record = json.loads(site.cluster.pod(name)["metadata"]["annotations"][GRANTS])
    return "resize" not in record and record["containers"]["main"][0]["memory_mib"] == mib


def a_borrower_passes_its_grant_and_a_new_pod_gets_all_of_that_memory(site):
    site.start(site.pod("fixed", 4000, takes=100), site.pod("spiky", 2000, takes=11000, annotations=ELASTIC))
    assert wait_for(site, USED, fixed=100, spiky=11000).by("pod", BORROWED) == {"spiky": 9000 * MIB}
    amounts = "granted_mib", "ceiling_mib", "used_mib", "borrowed_mib"
    site.until(lambda: _in_top(site, "spiky", *amounts) == [2000, 16000, 11000, 9000])

    site.start(site.pod("new", 10000, takes=10000))
    wait_for(site, USED, new=10000)
    figures = f"it held 11000 MiB of {site.card} with a grant of 2000 MiB, and default/new (container main) needed"
    assert figures in event(site, "spiky", "GpuBorrowerStopped")

    # It starts again, and there is now nothing to borrow.
    assert "more than it could borrow beyond its grant of 2000 MiB" in event(site, "spiky", "GpuMemoryRefused")
    site.until(lambda: _in_top(site, "spiky", "used_mib", "refused", "oversized") == [2, True, False])
    assert site.status("spiky")["lastState"]["terminated"]["exitCode"] == 137
    report = site.aliquot("diagnose", "default/spiky")[1]
    assert (report["hypotheses"]["other_kill"]["verdict"], figures in report["summary"]) == ("supported", True)

    assert can_allocate(site, "fixed", 3890)
    assert (site.is_undisturbed("fixed"), site.is_undisturbed("new")) == (True, True)


def an_owner_waits_while_what_it_had_lent_is_taken_back(site):
    site.start(site.pod("owner", 8000, takes=100, annotations=ELASTIC))
    site.start(site.pod("job", 2000, takes=14000, annotations=ELASTIC, spec=NO_RESTART))
    wait_for(site, USED, owner=100, job=14000)

    assert can_allocate(site, "owner", 7890)
    assert "default/owner (container main) needed" in event(site, "job", "GpuBorrowerStopped")
    site.until(lambda: site.cluster.pod("job")["status"]["phase"] == "Failed")
    site.scrape_until(lambda page: page.one(WAITS, pod="owner"))
    assert site.is_undisturbed("owner")


def a_slice_grows_within_its_card_and_its_queue_and_shrinks_once_its_use_fits(site):
    chat = site.pod("chat", 7000, takes=3000, workers=2, labels={"aliquot.io/queue": "resizing"})
    site.start(chat, site.pod("other", 2000, takes=100))
    wait_for(site, USED, chat=6000, other=100)
    assert not can_allocate(site, "chat", 3990)

    code, outcome = site.aliquot("resize", "default/chat", "--memory=10000")
    assert (code, outcome["state"]) == (0, "Done")
    assert can_allocate(site, "chat", 3990)

    code, outcome = site.aliquot("resize", "default/other", "--memory=6001")
    assert (code, f"6001 MiB of {site.card}, and can have at most 6000 MiB" in outcome["message"]) == (1, True)
    code, outcome = site.aliquot("resize", "default/chat", "--memory=14000")
    assert (code, "resizing holds 0.625 of its limit of 0.75" in outcome["message"]) == (1, True), outcome

    assert site.aliquot("resize", "default/chat", "--memory=3500", "--timeout=1s")[1]["state"] == "Waiting"
    assert "held 6000 MiB" in event(site, "chat", "GpuResizeWaiting")
    wait_for(site, LIMIT, chat=10000, other=2000)
    site.kill_a_worker("chat")
    site.until(lambda: _is_settled_at(site, "chat", 3500))
    assert not can_allocate(site, "chat", 510)
    assert (site.is_undisturbed("chat"), site.is_undisturbed("other")) == (True, True)


def a_resize_is_completed_after_the_scheduler_is_killed_in_the_middle(site):
    site.start(site.pod("chat", 4000, takes=1000))
    wait_for(site, USED, chat=1000)
    with site.agent_frozen():
        assert site.aliquot("resize", "default/chat", "--memory=12000", "--timeout=1s")[1]["state"] == "Waiting"
        site.until(lambda: site.cluster.grants("chat")["main"][0]["memory_mib"] == 12000)
        site.kill_scheduler()
        assert not _is_settled_at(site, "chat", 12000)
    site.create(site.pod("next", 4001, takes=100))

    site.until(lambda: _is_settled_at(site, "chat", 12000))
    site.cluster.condition("next", "the most free is 4000 MiB")
    assert (can_allocate(site, "chat", 10990), site.is_undisturbed("chat")) == (True, True)


CASES = (
    a_borrower_passes_its_grant_and_a_new_pod_gets_all_of_that_memory,
    an_owner_waits_while_what_it_had_lent_is_taken_back,
    a_slice_grows_within_its_card_and_its_queue_and_shrinks_once_its_use_fits,
    a_resize_is_completed_after_the_scheduler_is_killed_in_the_middle,
)

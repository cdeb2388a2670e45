"""The whole agent around a borrower: what it publishes, and what it does after a restart."""

import json

from tests.support.builders.objects import GRANTS, pod
from tests.support.cluster import eventually
from tests.support.rig import MIB, working

SERIES = "aliquot_container_gpu_"


def granted(rig, name, grant, *, takes, ceiling=0):
    built = rig.granting(pod(name, working(takes=takes, gpu=1)), main=[(0, grant, 0)])
    grants = json.loads(built["metadata"]["annotations"][GRANTS])
    grants["containers"]["main"][0]["ceiling_mib"] = ceiling
    built["metadata"]["annotations"][GRANTS] = json.dumps(grants)
    return built


def test_borrowed_memory_stays_on_offer_and_a_restarted_agent_takes_it_back_for_a_new_pod(rig):
    rig.cluster.create(granted(rig, "fixed", 4000, takes=100), granted(rig, "spiky", 2000, takes=11000, ceiling=16000))
    page = rig.wait_for_use(fixed=100, spiky=11000)
    assert page.by("pod", f"{SERIES}memory_borrowed_bytes") == {"spiky": 9000 * MIB}
    assert page.by("pod", f"{SERIES}memory_ceiling_bytes") == {"spiky": 16000 * MIB}
    assert page.by("pod", f"{SERIES}borrower_stops_total") == {"spiky": 0}

    rig.kill_agent()
    rig.start_agent()
    with rig.unshimmed(1, 640):  # once this is published, the surveys that would find the borrower have run
        eventually(lambda: rig.cards()[1]["memory_mib"] < 16000)
    assert (rig.cards()[0]["memory_mib"], rig.published().get("problems")) == (16000, None)
    assert rig.is_undisturbed("spiky")

    rig.cluster.create(granted(rig, "new", 10000, takes=10000))
    rig.scrape_until(lambda page: page.one(f"{SERIES}memory_used_bytes", pod="new") == 10000 * MIB)
    message = (
        f"container main was stopped: it held 11000 MiB of {rig.uuids[0]} with a grant of 2000 MiB, and default/new "
        "(container main) needed 9000 MiB back for its own grant"
    )
    assert eventually(lambda: dict(rig.cluster.events("spiky")).get("GpuBorrowerStopped")) == message
    assert rig.scrape().one(f"{SERIES}borrower_stops_total", pod="spiky") == 1
    assert (rig.driver.denials(rig.uuids[0]), rig.log("new"), rig.is_undisturbed("fixed")) == (0, "", True)

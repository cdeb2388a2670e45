"""What Aliquot's agent says, in its events and in one reading of its metrics. There is no log and no history."""

import json

import pytest

from aliquot.agent.containers.usage_file import Denials
from aliquot.agent.status.denied_memory import REPEAT_SECONDS, _causes
from aliquot.model.cards import CardUse, Share
from tests.support.builders import incidents as i
from tests.support.builders.incidents import (
    CARD,
    END,
    KILLED,
    OTHER_CARD,
    RUNNING,
    START,
    at,
    diagnose,
    ended,
    evidence,
)

YES, NO, OPEN = "supported", "refuted", "unconfirmed"
BY_SHIM, BY_DRIVER, BY_TIMEOUT = _causes(CardUse("main", Share(4000)), Denials())
REFUSALS, XIDS = "aliquot_container_gpu_memory_refusals_total", "aliquot_gpu_xid_errors_total"
OFF_THE_BUS = "Xid 79; the card needs a reboot"
LONG = 3 * REPEAT_SECONDS


def pod(state, last=None, restarts=None):
    status = i.status_of("main", state, last) | ({} if restarts is None else {"restartCount": restarts})
    return i.pod(mib=4000, status={"containerStatuses": [status]})


def running_again(second):
    return {"running": {"startedAt": at(second)}}


LIVE, FAILED = pod(RUNNING), pod(ended())
SECOND_RUN = pod(ended(), ended(start=-90, end=-30))
LIVE_SECOND_RUN = pod(RUNNING, ended(0, "Completed", start=-90, end=-30))


def denied(second, times=1, cause=BY_SHIM, card=CARD, container="main"):
    *_, reason, why = cause
    count = "once" if times == 1 else f"{times} times"
    message = f"container {container} has been denied memory on {card} {count} so far: {why}"
    return i.event(reason, message, second, container=None)


def fault(second, cause=OFF_THE_BUS, card=CARD, **subject):
    return i.event("GpuFault", f"{card} is out of service: {cause}", second, container=None, **subject)


def of_node(event, name="gpu-1"):
    return event | {"involvedObject": {"kind": "Node", "name": name, "uid": name}}


def recovered(second):
    return of_node(i.event("GpuRecovered", f"{CARD} is back in service", second))


def node(cause):
    card = {"uuid": CARD, "index": 0, "model": "A100", "memory_mib": 81000, "healthy": False, "cause": cause}
    listed = {"aliquot.io/cards": json.dumps({"version": 1, "cards": [card]})}
    return i.node() | {"metadata": {"name": "gpu-1", "annotations": listed}}


def case(subject, *objects, refusals=None, xid=None, started=-9000, uid=i.UID, log=None):
    """The cluster was read at END."""
    samples = [{"name": "process_start_time_seconds", "labels": {}, "value": START + started}]
    samples += [{"name": REFUSALS, "labels": {**i.OURS, "uuid": CARD}, "value": refusals}] * (refusals is not None)
    samples += [{"name": XIDS, "labels": {"uuid": CARD, "xid": str(xid)}, "value": 1}] * bool(xid)
    reading = {"time": START + END + 3, "pod_uid": uid, "container": "main", "samples": samples}
    record = {"format": "aliquot-diagnose", "version": 1, "question": {"namespace": "ml", "pod": "chat"}}
    return evidence(subject, log, objects=objects, record=record | {"time": START + END, "agent": reading})


# fmt: off
CASES = {
    "a live run's count": (case(LIVE, refusals=1), {"SLICE": YES, "CARD": OPEN}, "limit of its slice, 4000 MiB"),
    "a live run's event": (case(LIVE, denied(20)), {"SLICE": YES}, "limit of its slice"),
    "an event in the first second": (case(LIVE, denied(0)), {"SLICE": YES}, "limit of its slice"),
    "a count of nothing": (case(LIVE, refusals=0), {"SLICE": OPEN}, "no memory shortage"),
    "another pod's count": (case(LIVE, refusals=1, uid=i.OTHER_UID), {"SLICE": OPEN}, "no memory shortage"),
    "another container's event": (case(LIVE, denied(20, container="proxy")), {"SLICE": OPEN}, "no memory shortage"),
    "another card's event": (case(LIVE, denied(20, card=OTHER_CARD)), {"SLICE": OPEN}, "no cause"),
    "a count that an earlier run may have left": (case(LIVE_SECOND_RUN, refusals=1), {"SLICE": OPEN}, "not tied"),
    "a count that rose in a later run": (case(LIVE_SECOND_RUN, denied(20), refusals=2), {"SLICE": YES}, "its slice"),
    "a refusal just before the failure": (case(FAILED, denied(END + 2)), {"SLICE": YES}, "exited with 1: it reached"),
    "the same, waiting to restart": (
        case(pod({"waiting": {}}, ended(), restarts=0), denied(END + 2)), {"SLICE": YES}, "its slice",
    ),
    "the same, restarted": (case(pod(running_again(END + 9), ended()), denied(END)), {"SLICE": YES}, "its slice"),
    "a refusal of the next run": (
        case(pod(running_again(END + 1), ended()), denied(END + 3), refusals=1), {"SLICE": OPEN}, "not tied",
    ),
    "a refusal long before the failure": (case(FAILED, denied(20)), {"SLICE": OPEN}, "not tied"),
    "an event of a later run": (case(SECOND_RUN, denied(END)), {"SLICE": OPEN}, "not tied"),
    "a restarted agent repeats its event": (case(FAILED, denied(20), denied(END)), {"SLICE": OPEN}, "not tied"),
    "an event that was held back": (
        case(pod(ended(end=LONG)), denied(LONG - REPEAT_SECONDS - 2), denied(LONG, 2)), {"SLICE": OPEN}, "not tied",
    ),
    "a new refusal, long after the last": (
        case(pod(ended(end=LONG)), denied(20), denied(LONG, 2)), {"SLICE": YES}, "its slice",
    ),
    "a refusal before a kill": (case(pod(KILLED), denied(END - 5)), {"SLICE": OPEN}, "not shown to be why"),
    "a refusal before a reboot": (
        case(pod(ended(255, "Unknown")), denied(END - 5)), {"SLICE": OPEN, "KILL": OPEN}, "not on record",
    ),
    "a refusal that it survived": (
        case(FAILED, denied(END - 30), log=i.log((END - 31, i.shim()), (END - 20, "step 7 loss 0.2"))),
        {"SLICE": OPEN}, "not shown to be fatal",
    ),
    "the driver's refusal": (
        case(FAILED, denied(END, cause=BY_DRIVER)), {"SLICE": OPEN, "CARD": OPEN}, "the driver refused",
    ),
    "a failed wait": (case(FAILED, denied(END, cause=BY_TIMEOUT)), {"LENT": YES, "SLICE": OPEN}, "lent memory"),
    "the pod's fault event": (case(FAILED, fault(END + 1)), {"XID": YES, "KILL": NO}, "Xid 79 (the card fell off"),
    "the node's fault event": (case(LIVE, of_node(fault(90))), {"XID": YES}, "Xid 79"),
    "a card that does not answer": (case(FAILED, fault(END, "it does not answer")), {"XID": YES}, "does not answer"),
    "another card's fault": (case(FAILED, of_node(fault(END, card=OTHER_CARD))), {"XID": OPEN}, "no cause"),
    "another node's event": (case(FAILED, of_node(fault(END), "gpu-2")), {"XID": OPEN}, "no cause"),
    "a fault after the kill": (case(pod(KILLED), fault(END + 2)), {"XID": OPEN}, "unknown origin"),
    "an old fault that is told again": (case(FAILED, of_node(fault(-50)), fault(90)), {"XID": OPEN}, "no cause"),
    "a further fault": (case(FAILED, of_node(fault(-50, "Xid 48")), fault(90, "Xid 48, Xid 79")), {"XID": YES}, "79"),
    "the same fault after a recovery": (
        case(FAILED, of_node(fault(-500)), recovered(-50), fault(90)), {"XID": YES}, "Xid 79",
    ),
    "a live run on a card that is out": (case(LIVE, node(OFF_THE_BUS)), {"XID": YES}, "Xid 79"),
    "a dead run's card is out now": (case(FAILED, node(OFF_THE_BUS)), {"XID": OPEN}, "no cause"),
    "a card that is out for no fault": (case(LIVE, node("it has no CDI device")), {"XID": OPEN}, "no cause"),
    "an Xid since the agent started, in the run": (case(LIVE, xid=31, started=50), {"XID": YES}, "Xid 31"),
    "an Xid since the agent started, before it": (case(LIVE, xid=31), {"XID": OPEN}, "no cause"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_the_verdicts_and_the_summary(name, tmp_path):
    i.check(tmp_path, *CASES[name])


@pytest.mark.parametrize("window", [(100, END), (0, 100)])
def test_the_state_now_says_nothing_of_a_part_of_the_run(window, tmp_path):
    since, until = (START + second for second in window)
    assert diagnose(tmp_path, case(LIVE, node(OFF_THE_BUS), refusals=1), since=since, until=until).supported == set()


def test_a_count_that_decides_nothing_is_shown(tmp_path):
    text = diagnose(tmp_path, case(LIVE_SECOND_RUN, refusals=3, xid=31)).text
    assert "stood at 3" in text and "nothing dates it" in text and "no allocation is seen to be refused" not in text


def test_after_a_fault_the_plan_asks_only_for_the_log_unless_memory_was_short(tmp_path):
    assert diagnose(tmp_path / "a", case(FAILED, fault(END))).plan.split()[-2:] == [">", "main.log"]
    assert diagnose(tmp_path / "b", case(FAILED, fault(END), log=i.log())).plan == ""
    assert "DCGM" in diagnose(tmp_path / "c", case(FAILED, fault(END), log=i.log(i.CUDA_OOM))).plan


@pytest.mark.parametrize("exporters", [[], [i.exporter(args=["-a", ":9400"])]])
def test_beside_an_agent_that_was_read_the_plan_names_dcgm_only_if_it_runs(exporters, tmp_path):
    plan = diagnose(tmp_path, case(FAILED, *exporters, refusals=0, log=i.log(i.CUDA_OOM))).plan
    assert "aliquot_gpu_memory_used_bytes" in plan and ("DCGM" in plan) == bool(exporters)

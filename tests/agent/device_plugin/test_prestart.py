import asyncio
import json

import pytest

from aliquot.agent.admission import PodAdmission
from aliquot.agent.containers import cdi
from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.device_plugin import prestart
from aliquot.agent.grant_check import Cause
from aliquot.agent.kubelet.checkpoint import Checkpoint
from aliquot.agent.kubelet.plugin_api import CallFailed
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.pods import read_node_pod
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.model.cards import CardUse, Share
from tests.support.agent import write_checkpoint
from tests.support.builders.objects import container, pod


def test_ids_that_no_pod_of_the_node_holds_start_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(prestart, "TIMEOUT_SECONDS", 0.1)
    write_checkpoint(tmp_path)
    (tmp_path / "pods").mkdir()
    admission, refreshes = PodAdmission(Store(tmp_path), cdi.Specs([tmp_path]), lambda: None), []
    start = prestart.PreStart(Checkpoint(tmp_path), admission, StatusWriter(None, "gpu"), holds=None).start
    with pytest.raises(CallFailed, match="no pod of this node holds a, b"):
        asyncio.run(start("nvidia.com/gpu", frozenset("ab"), lambda: refreshes.append(1)))
    assert refreshes


def test_a_container_does_not_start_while_borrowers_hold_its_grant(tmp_path, monkeypatch):
    monkeypatch.setattr(prestart, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(prestart, "_LEAST_SECONDS_TO_TAKE_BACK", 0.1)
    write_checkpoint(tmp_path)
    (tmp_path / "pods").mkdir()
    admission, status = PodAdmission(Store(tmp_path), cdi.Specs([tmp_path]), lambda: None), StatusWriter(None, "gpu")
    built = pod("new", container("c", gpu=1))
    built["metadata"]["uid"] = "u"
    admission.pod_changed(read_node_pod(json.dumps(built).encode()))
    admission.admitted["u"] = AdmittedGrant((CardUse("c", Share(4000), uuid="GPU-0"),), "")
    monkeypatch.setattr(admission, "prepare", lambda *_, **__: None)
    seen = []

    async def never_settled(_):
        return False

    holds = GrantHolds(lambda: seen.append(list(holds.current)), never_settled)
    start = prestart.PreStart(Checkpoint(tmp_path), admission, status, holds).start
    with pytest.raises(CallFailed, match="MemoryBorrowed: borrowers have yet to give back memory of GPU-0"):
        asyncio.run(start("nvidia.com/gpu", frozenset("ab"), lambda: None))
    assert seen == [[("u", "c", {"GPU-0": 4000})], []]
    assert status.refusals[Cause.BORROWED] == 1

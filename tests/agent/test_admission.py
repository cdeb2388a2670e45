import json

from aliquot.agent.admission import PodAdmission
from aliquot.agent.containers import cdi
from aliquot.agent.containers.store import Store
from aliquot.agent.kubelet.checkpoint import Checkpoint
from aliquot.agent.pods import read_node_pod
from aliquot.manifests.dialects.mig import instance_of
from aliquot.model.cards import CardUse, Share
from tests.support.agent import CARDS, write_checkpoint
from tests.support.builders.objects import container, pod


def test_an_instance_that_nvidias_plugin_gave_is_counted_where_it_is(tmp_path):
    resource = "nvidia.com/mig-1g.4gb"
    write_checkpoint(tmp_path, ResourceName=resource, DeviceIDs=["MIG-b"], AllocResp="")
    (tmp_path / "pods").mkdir()
    admission = PodAdmission(Store(tmp_path), cdi.Specs([tmp_path]), lambda: None)
    admission.cards = {uuid: instance_of(CARDS["GPU-0"], uuid, "1g.4gb", 4000) for uuid in ("MIG-a", "MIG-b")}
    running = pod("p", container("c", **{resource: 1}), on="gpu")
    running["metadata"]["uid"] = "u"
    running["status"] = {"containerStatuses": [{"name": "c", "containerID": "cri://1", "state": {"running": {}}}]}
    admission.pod_changed(read_node_pod(json.dumps(running).encode()))
    admission.adopt_started(Checkpoint(tmp_path).read())
    assert admission.admitted["u"].card_uses == (CardUse("c", Share(4000), uuid="MIG-b"),)
    assert list(admission.running_containers().granted.values()) == [0.25]

import json

import pytest

from aliquot.agent.containers import cdi
from aliquot.model.errors import AliquotError
from tests.support.agent import CARDS, TOKEN


def test_a_spec_carries_nvidias_edits_for_the_granted_cards_alone(tmp_path):
    hook = {"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook", "fromTheFuture": 1}
    devices = [{"name": uuid, "containerEdits": {"deviceNodes": [{"path": f"/dev/{uuid}"}]}} for uuid in CARDS]
    nvidia = {"cdiVersion": "0.7.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": {"hooks": [hook]}}
    (tmp_path / "nvidia.json").write_text(json.dumps(nvidia))
    (tmp_path / "broken.yaml").write_text("{[")
    (tmp_path / "binary.json").write_bytes(b"\xff\0")
    specs, mount = cdi.Specs([tmp_path / "absent", tmp_path]), {"hostPath": "/outside", "containerPath": "/inside"}
    specs.write("u", "main", [TOKEN], ["GPU-2", "GPU-0"], {"mounts": [mount]})
    assert json.loads((tmp_path / "aliquot_u_main.json").read_text()) == {
        "cdiVersion": "0.7.0",
        "kind": "aliquot.io/share",
        "devices": [{"name": TOKEN, "containerEdits": {"env": [f"ALIQUOT_TOKEN={TOKEN}"]}}],
        "containerEdits": {
            "hooks": [hook],
            "deviceNodes": [{"path": "/dev/GPU-2"}, {"path": "/dev/GPU-0"}],
            "mounts": [mount],
        },
    }
    with pytest.raises(AliquotError, match=r"nvidia.com/gpu=GPU-9; make one with `nvidia-ctk cdi generate`"):
        specs.write("u", "main", [TOKEN], ["GPU-9"], {})

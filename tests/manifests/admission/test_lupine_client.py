"""What a remote pod's containers are given."""

import os
import subprocess
import sys

import pytest

from aliquot.manifests.admission.lupine_client import FOLDER, with_remote_client
from aliquot.manifests.api.values import Malformed
from aliquot.sandbox.driver import StandInCard, StandInDriver, card_uuid
from tests.support.builders.objects import bare_node, container, pod
from tests.support.builders.remote import RECORD, remote, server
from tests.support.planning import plan, run

ALLOCATE = """
from aliquot.selftest.cuda import Cuda, CudaError
cuda = Cuda()
for card in range(cuda.device_count()):
    cuda.use(card)
    for mib in (900, 200):
        try:
            cuda.allocate(mib << 20)
            print("given", end=" ")
        except CudaError as error:
            print(error.code, end=" ")
"""


def variables(built):
    return {
        each["name"]: each.get("value") or each["valueFrom"]["fieldRef"]["fieldPath"] for each in built.get("env", [])
    }


def test_only_containers_that_ask_are_changed_and_only_a_limit_brings_the_shim():
    own = [{"name": "LUPINE_SERVER", "value": "elsewhere"}, {"name": "LD_PRELOAD", "value": "/own.so"}]
    before = pod("p", container("proxy"), remote("capped", 1, 1000) | {"env": own}, init=[remote("free")])
    after = with_remote_client(before, "aliquot:1")
    (proxy, capped), (installer, free) = after["spec"]["containers"], after["spec"]["initContainers"]
    assert proxy == container("proxy")
    assert variables(free) == {
        "LUPINE_SERVER": "metadata.annotations['hami.io/lupine-endpoint']",
        "LUPINE_WORKLOAD_ID": "metadata.uid",
    }
    assert variables(capped).items() > (variables(free) | {"LD_PRELOAD": f"{FOLDER}/libaliquot.so:/own.so"}).items()
    assert (installer["image"], installer["command"][2:]) == ("aliquot:1", [FOLDER, "capped=1000"])
    assert before["spec"]["containers"][1]["env"] == own
    assert with_remote_client(after, "aliquot:1") == after
    assert "initContainers" not in with_remote_client(pod("p", remote()), "aliquot:1")["spec"]
    assert with_remote_client(pod("p", gpu=1), "aliquot:1") == pod("p", gpu=1)


def test_a_preload_that_cannot_be_read_is_refused():
    hidden = {"name": "LD_PRELOAD", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}
    with pytest.raises(Malformed, match="container main sets LD_PRELOAD through valueFrom"):
        with_remote_client(pod("p", remote(mib=1000) | {"env": [hidden]}), "aliquot:1")


@pytest.mark.skipif(sys.platform != "linux", reason="the shim is for Linux")
def test_the_init_container_puts_the_limit_in_force_on_every_card_of_the_server(tmp_path):
    cards = [StandInCard(card_uuid("s", at), "A100", 16000) for at in range(2)]
    changed = with_remote_client(pod("p", remote(mib=1000)), "aliquot:1")
    placed = plan(bare_node("client"), server("s", *({"uuid": card.uuid} for card in cards)), changed).placed["p"]
    (installer,), (main,) = changed["spec"]["initContainers"], changed["spec"]["containers"]
    (name,) = variables(installer)
    command = [word.replace(FOLDER, str(tmp_path)) for word in installer["command"][1:]]
    assert "was not given a server" in run(*command).stderr
    assert run(*command, env=os.environ | {name: placed["annotations"][RECORD]}).returncode == 0

    (tmp_path / "driver").mkdir()
    environment = os.environ | StandInDriver.create(tmp_path / "driver", cards).environment()
    environment |= {key: value.replace(FOLDER, str(tmp_path)) for key, value in variables(main).items()}
    printed = subprocess.run([sys.executable, "-c", ALLOCATE], env=environment, capture_output=True, text=True)
    assert printed.stdout.split() == ["given", "2"] * 2, printed.stderr

import pytest

from aliquot.agent.kubelet.checkpoint import Checkpoint, Entry
from aliquot.model.errors import AliquotError
from tests.support.agent import TOKEN, write_checkpoint


@pytest.mark.parametrize(
    "fields", [{}, {"DeviceIDs": ["b", "a"]}, {"DeviceIDs": {"0": ["a"], "1": ["b"]}}, {"FromTheFuture": 1}]
)
def test_each_form_of_the_checkpoint_is_read(tmp_path, fields):
    write_checkpoint(tmp_path, **fields)
    assert Checkpoint(tmp_path).read() == (Entry("u", "c", "nvidia.com/gpu", frozenset("ab"), TOKEN),)


def test_a_checkpoint_of_another_form_is_an_error(tmp_path):
    write_checkpoint(tmp_path, DeviceIDs="a,b")
    with pytest.raises(AliquotError, match=r"kubelet_internal_checkpoint: .*PodDeviceEntries\[0\].DeviceIDs"):
        Checkpoint(tmp_path).read()

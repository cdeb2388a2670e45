import json

import pytest

from aliquot.agent.pods import read_node_pod
from aliquot.manifests.dialects.native import CDI_DISABLED_PATH
from tests.support.builders.objects import pod


@pytest.mark.parametrize(("reason", "lacks_cdi"), [("StartError", True), ("Error", False), ("OOMKilled", False)])
def test_a_container_that_ran_and_printed_its_mounts_does_not_show_that_cdi_is_off(reason, lacks_cdi):
    """Under FallbackToLogsOnError the end of its log is its message, and `df` lists the guard's folder."""
    stop = {"terminated": {"reason": reason, "message": f"64K 0 64K 0% {CDI_DISABLED_PATH}"}}
    built = pod("p", gpu=1) | {"status": {"containerStatuses": [{"name": "main", "lastState": stop}]}}
    assert bool(read_node_pod(json.dumps(built).encode()).cdi_problem) == lacks_cdi

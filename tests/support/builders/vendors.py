"""Builders for the nodes and pods of vendors other than NVIDIA."""

from tests.support.builders.objects import bare_node, pod
from tests.support.builders.teams import STARTED, asking

AMD = "amd.com/gpu"
MI300X = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"}


def amd_node(name, count, labels=MI300X):
    return bare_node(name, labels=labels, room={AMD: count})


def on_amd(name, in_queue=None, count=1, **rest):
    """A pod that asks for AMD's cards. With `on` it runs, as if it had been bound before they were counted."""
    built = asking(name, in_queue, **rest)
    built["spec"]["containers"] = pod(name, **{AMD: count})["spec"]["containers"]
    return built | {"status": {"phase": "Running", "startTime": STARTED}} if "on" in rest else built

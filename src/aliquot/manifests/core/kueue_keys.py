"""The labels and annotations that Kueue reads on a workload, and those with which it marks what it admits."""

from collections.abc import Mapping

GROUP = "kueue.x-k8s.io"

QUEUE = f"{GROUP}/queue-name"
PRIORITY_CLASS = f"{GROUP}/priority-class"
MIN_PARALLELISM = f"{GROUP}/job-min-parallelism"

GROUP_NAME = f"{GROUP}/pod-group-name"
GROUP_SIZE = f"{GROUP}/pod-group-total-count"
FAST_ADMISSION = f"{GROUP}/pod-group-fast-admission"
SUSPENDING_PARENT = f"{GROUP}/pod-suspending-parent"

REQUIRED_TOPOLOGY = f"{GROUP}/podset-required-topology"
PREFERRED_TOPOLOGY = f"{GROUP}/podset-preferred-topology"
POD_SET_GROUP = f"{GROUP}/podset-group-name"
TOPOLOGY_KEYS = (REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, POD_SET_GROUP, f"{GROUP}/podset-unconstrained-topology")
SLICE_TOPOLOGY = f"{GROUP}/podset-slice-required-topology"
SLICE_SIZE = f"{GROUP}/podset-slice-size"

_POD_SET = f"{GROUP}/podset"
_MANAGED = f"{GROUP}/managed"


def is_managed(labels: Mapping[str, str]) -> bool:
    """Whether a running Kueue has marked the pod, or the pod template, that has these labels."""
    return _POD_SET in labels or _MANAGED in labels

"""The labels that name the queue of a pod, a workload or a claim."""

from collections.abc import Mapping

QUEUE_KEYS = ("aliquot.io/queue", "kai.scheduler/queue")
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"  # an annotation, which counts if a Queue has that name


def named_queue(labels: Mapping[str, str]) -> str | None:
    for key in QUEUE_KEYS:
        if name := labels.get(key):
            return name
    return None

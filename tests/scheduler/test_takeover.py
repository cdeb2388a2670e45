"""Which waiting pods a new leader fences, where they are too many to fence all."""

from aliquot.model.jobs import Job
from aliquot.model.pods import Pod, Shape
from aliquot.scheduler.binding.takeover import next_in_line


def waiting(name, created, *, cpu=1, queue=None, priority=0):
    shape = Shape(resources=(("cpu", cpu),))
    return Pod(name, "default", name, shape, priority=priority, created=created, job=Job(queue=queue))


def test_a_long_line_of_like_pods_crowds_out_no_other_queue_or_shape():
    backlog = [waiting(f"old-{at}", at) for at in range(100)]
    others = [waiting("small", 200, cpu=2), waiting("theirs", 201, queue="q"), waiting("urgent", 202, priority=5)]
    assert [pod.name for pod in next_in_line(backlog + others, 5)] == ["urgent", "small", "theirs", "old-0", "old-1"]

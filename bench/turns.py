"""The engine alone on the clusters of `bench.live turns`. Its clock is CPU time, so a loaded machine will do.

Usage: python -m bench.turns [SHAPE...]
"""

import gc
import heapq
import math
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count

from msgspec import structs

from aliquot.model.pods import PodState
from aliquot.scheduler.loop import JOBS_PER_CYCLE, STEPS_PER_CYCLE
from bench.live.long_searches import SHAPES, Shape, ending_order
from bench.live.testbed import Object
from bench.live.turns import PROBES_PER_SECOND, SECONDS, figures_of, meets_target
from bench.report import Figures, print_table
from tests.support.builders.objects import with_meta
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW

_WRITES_PER_SECOND = 200
_EXIT_SECONDS = 5  # of a victim


def _stored(item: Object) -> Object:
    return with_meta(item, uid=item["metadata"]["name"], creationTimestamp=NOW.strftime("%Y-%m-%dT%H:%M:%SZ"))


def measure(shape: Shape) -> Figures:
    """The waiting pods arrive, and the victims are seen to terminate and to leave, at the pace of an API server."""
    scheduler = Scheduler(map(_stored, shape.standing + shape.running))
    engine, start = scheduler.engine, NOW.timestamp()
    scheduler.decide(start)
    agenda: list[tuple[float, int, Callable[[], None]]] = []
    serial = count()

    def expect(first: float, per_second: float, events: Iterable[Callable[[], None]]) -> None:
        for at, event in enumerate(events):
            heapq.heappush(agenda, (first + at / per_second, next(serial), event))

    due = {f"probe-{at}": at / PROBES_PER_SECOND for at in range(SECONDS * PROBES_PER_SECOND)}
    expect(0, PROBES_PER_SECOND, (partial(scheduler.show, _stored(shape.probe(name))) for name in due))
    expect(0, _WRITES_PER_SECOND, (partial(scheduler.show, _stored(pod)) for pod in shape.waiting))
    expect(1, 1, (partial(scheduler.remove, _stored(pod)) for pod in ending_order(shape)[:SECONDS]))
    clock, longest, busy, waits, placed = 0.0, 0.0, 0.0, list[float](), 0
    gc.freeze()  # the objects are not the scheduler's
    while due:
        if not engine.view.is_busy(start + clock):
            if not agenda:
                sys.exit(f"{len(due)} small pods were never placed")
            clock = max(clock, min(agenda[0][0], (engine.view.next_timer or math.inf) - start))
        began = time.process_time()
        while agenda and agenda[0][0] <= clock:
            heapq.heappop(agenda)[-1]()
        decisions = engine.decide(start + clock, JOBS_PER_CYCLE, STEPS_PER_CYCLE)
        spent = time.process_time() - began
        clock, longest, busy = clock + spent, max(longest, spent), busy + spent
        victims = [each.pod for plan in decisions.eviction_plans for each in plan.evictions]
        leaving = (structs.replace(pod, state=PodState.TERMINATING, leaves_by=start + SECONDS) for pod in victims)
        expect(clock, _WRITES_PER_SECOND, (partial(engine.set_pod, pod) for pod in leaving))
        expect(clock + _EXIT_SECONDS, _WRITES_PER_SECOND, (partial(engine.remove_pod, pod.uid) for pod in victims))
        expect(clock, _WRITES_PER_SECOND, (partial(engine.set_pod, each.pod) for each in decisions.placements))
        for uid in (each.pod.uid for each in decisions.placements):
            if uid in due:
                waits.append(clock - due.pop(uid))
            else:
                placed += 1
    engine.close()
    return figures_of(waits) | {"Longest cycle, ms": 1000 * longest, "Its CPU, s": busy, "Waiting pods placed": placed}


def main() -> int:
    if unknown := set(sys.argv[1:]) - SHAPES.keys():
        sys.exit(f"{', '.join(sorted(unknown))}: choose among {', '.join(SHAPES)}")
    gc.set_threshold(20_000)  # as the command line does
    chosen = {name: SHAPES[name] for name in sys.argv[1:] or SHAPES}
    rows = {f"{name}, {nodes} nodes": [measure(build(nodes))] for name, (build, nodes) in chosen.items()}
    print_table("A new pod beside long searches, in CPU time", rows)
    return not meets_target(rows)


if __name__ == "__main__":
    sys.exit(main())

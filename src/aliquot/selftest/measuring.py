"""Measures a container's untracked memory with the agent's code: from time to time, and whenever its shim asks."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from aliquot.agent.containers.store import Files
from aliquot.agent.host.file_events import FileEvents
from aliquot.agent.memory.untracked import Target, measure
from aliquot.selftest.container import Container

_SURVEY_SECONDS = 2


@contextmanager
def measuring(container: Container, held_bytes: Callable[[], int | None]) -> Iterator[None]:
    """Keep measuring the container. Another thread calls `held_bytes` for what the driver holds for it."""
    target = Target(Files(container.policy_file, container.usage_file), position=0, cards=1)
    stop = asyncio.Event()

    def measure_now() -> None:
        measure([target], lambda: {} if (held := held_bytes()) is None else {target: held})

    async def serve(events: FileEvents) -> None:
        answering, stopping = asyncio.create_task(events.run()), asyncio.create_task(stop.wait())
        while not stop.is_set():
            measure_now()
            await asyncio.wait([stopping], timeout=_SURVEY_SECONDS)
        answering.cancel()
        await asyncio.wait([answering])

    with FileEvents() as events, closing(asyncio.new_event_loop()) as loop:
        events.on_write(container.usage_file, measure_now)
        thread = threading.Thread(target=loop.run_until_complete, args=[serve(events)], daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

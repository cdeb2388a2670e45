"""Shares the event loop between a long piece of work and all else."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")
_SHORTEST_TURN, _LONGEST_TURN = 0.001, 0.01


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items, and let all other tasks run every millisecond. If those take longer, so does the next turn."""
    ends = time.monotonic() + _SHORTEST_TURN
    for item in items:
        yield item
        if (paused := time.monotonic()) >= ends:
            await asyncio.sleep(0)
            now = time.monotonic()
            ends = now + min(max(now - paused, _SHORTEST_TURN), _LONGEST_TURN)

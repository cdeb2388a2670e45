"""Has borrowed memory taken back for a container that is about to start or to grow."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager

from aliquot.agent.containers.running_containers import Hold

_PAUSE_SECONDS = 0.05


class GrantHolds:
    """`changed` passes `current` and the node's containers to the lender at once.

    `settle` has the lender look at those cards, and returns False while borrowers owe memory.
    """

    def __init__(self, changed: Callable[[], None], settle: Callable[[Collection[str]], Awaitable[bool]]) -> None:
        self.current: list[Hold] = []
        self._changed = changed
        self._settle = settle

    @asynccontextmanager
    async def taken_back(
        self, pod_uid: str, container: str, mib: Mapping[str, int], seconds: float
    ) -> AsyncIterator[None]:
        """Enter once the container can have that much of each card, and lend none of it until the block ends.

        Raises TimeoutError if borrowers still hold it after `seconds`.
        """
        hold = Hold(pod_uid, container, mib)
        self.current.append(hold)
        try:
            self._changed()
            async with asyncio.timeout(seconds):
                while not await self._settle(mib.keys()):  # noqa: ASYNC110 - nothing tells when the driver has freed memory
                    await asyncio.sleep(_PAUSE_SECONDS)
            yield
        finally:
            self.current.remove(hold)
            self._changed()

"""Limits the work of the selectors that are so costly on each device that they could hold up every other pod."""

from collections.abc import Hashable, Mapping

from aliquot.engine.capacity.cache import Cache
from aliquot.model.claims import DeviceExpression, SelectorError
from aliquot.model.devices import Device, DeviceId

_MAX_TOTAL_STEPS = 20_000_000
_MAX_SELECTORS = 1024


class CostlySelectors:
    """Counts each selector's costly evaluations: once for devices that are alike to it, and only while they exist."""

    def __init__(self, devices: Mapping[DeviceId, Device]) -> None:
        self._devices = devices
        self._spent = Cache[DeviceExpression, dict[Hashable, tuple[int, Device]]](_MAX_SELECTORS)

    def charge(self, selector: DeviceExpression, device: Device, inputs: Hashable, steps: int) -> None:
        """Count one evaluation of a selector or derived attribute. Raises SelectorError if it has spent too much."""
        spent = self._spent.get(selector) or self._spent.put(selector, {})
        if inputs not in spent:
            for key in [key for key, (_, seen) in spent.items() if self._devices.get(seen.id) is not seen]:
                del spent[key]
            if steps + sum(earlier for earlier, _ in spent.values()) > _MAX_TOTAL_STEPS:
                cost = f"{steps} steps a device, and above the limit of {_MAX_TOTAL_STEPS} for all devices"
                raise SelectorError(f"{selector} costs too much: {cost}")
        spent[inputs] = steps, device

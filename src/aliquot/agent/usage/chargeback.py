"""Running totals of card-seconds, by who pays for them."""

from collections.abc import Mapping

from aliquot.agent.containers.running_containers import Account

_KEPT_SECONDS = 3600  # after an account's last pod, so that its final totals are scraped


class Chargeback:
    def __init__(self) -> None:
        self.granted: dict[Account, float] = {}
        self.used: dict[Account, float] = {}  # lacks an account whose use has never been measured
        self._active: dict[Account, float] = {}

    def add(self, granted: Mapping[Account, float], used: Mapping[Account, float], now: float) -> None:
        for totals, amounts in ((self.granted, granted), (self.used, used)):
            for account, seconds in amounts.items():
                totals[account] = totals.get(account, 0) + seconds
                self._active[account] = now
        for account in [account for account, time in self._active.items() if now - time > _KEPT_SECONDS]:
            for table in (self.granted, self.used, self._active):
                table.pop(account, None)

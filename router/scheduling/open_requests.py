"""How many requests one class has open, and whose they are."""

from collections import Counter

LIGHT_RATIO = 3
NEWCOMERS_SHARE = 1 / 8  # A tenant with this share of the places cannot take the last such share.


class OpenRequests:
    def __init__(self) -> None:
        self.total = 0
        self.by_tenant: Counter[str] = Counter()
        self._sum_of_squares = 0

    def has_place(self, tenant: str, places: int) -> bool:
        kept = int(NEWCOMERS_SHARE * places)
        is_heavy = self.by_tenant[tenant] >= kept
        return self.total < (places - kept if is_heavy else places)

    def is_light(self, tenant: str) -> bool:
        """True if the tenant of a typical open request has several times as many open."""
        typical = self._sum_of_squares / max(self.total, 1)
        return typical >= LIGHT_RATIO * (self.by_tenant[tenant] + 1)

    def count(self, tenant: str, change: int) -> None:
        before = self.by_tenant.pop(tenant, 0)
        if after := before + change:
            self.by_tenant[tenant] = after
        self.total += change
        self._sum_of_squares += after**2 - before**2

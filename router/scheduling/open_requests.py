"""How many requests one class has open, and whose they are."""

from collections import Counter

# This share of `max_requests` is kept for tenants that have fewer than that many open.
NEWCOMERS_SHARE = 1 / 8


class OpenRequests:
    def __init__(self) -> None:
        self.total = 0
        self.by_tenant: Counter[str] = Counter()

    def has_place(self, tenant: str, places: int) -> bool:
        kept = int(NEWCOMERS_SHARE * places)
        is_heavy = self.by_tenant[tenant] >= kept
        return self.total < (places - kept if is_heavy else places)

    def count(self, tenant: str, change: int) -> None:
        if after := self.by_tenant.pop(tenant, 0) + change:
            self.by_tenant[tenant] = after
        self.total += change

"""Divides a class between its tenants by virtual token counters: the least served goes first.

A tenant's counter grows by the tokens computed for it, over its weight. No counter lags the
highest by more than a window, so a quiet tenant cannot save up, and may then be forgotten.
"""

WINDOW_TOKENS = 2048
# Tenants this close to the floor are all light. They tie, and their deadlines decide.
LIGHT_TOKENS = 512
LEAK = 1 / 256  # This share of each charge raises the floor, so that one-time tenants fade too.
TIDY_ABOVE_TENANTS = 1024


class Fairness:
    """The token counters of one class's tenants."""

    def __init__(self) -> None:
        self._counters: dict[str, float] = {}
        self._floor = 0.0
        self._tidy_above = TIDY_ABOVE_TENANTS

    def rank(self, tenant: str) -> float:
        """How much the tenant has been served lately, in tokens. Lower goes first."""
        return max(self._counters.get(tenant, 0.0) - self._floor, LIGHT_TOKENS)

    def is_light(self, tenant: str) -> bool:
        return self.rank(tenant) == LIGHT_TOKENS

    def charge(self, tenant: str, tokens: int, weight: float) -> None:
        cost = tokens / weight
        counter = max(self._counters.get(tenant, 0.0), self._floor)
        self._counters[tenant] = counter + cost
        # The floor follows the counter before the charge, or one long document would wipe out
        # the other tenants' credit.
        self._floor = max(self._floor + cost * LEAK, counter - WINDOW_TOKENS)
        if len(self._counters) > self._tidy_above:
            self._counters = {name: c for name, c in self._counters.items() if c > self._floor}
            self._tidy_above = len(self._counters) + TIDY_ABOVE_TENANTS

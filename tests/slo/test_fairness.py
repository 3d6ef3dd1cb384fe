from collections import Counter

import pytest

from hotstage.slo.fairness import Fairness


def serve(fairness, weights, turns, tokens=50):
    served = Counter()
    for _ in range(turns):
        tenant = min(weights, key=fairness.rank)
        fairness.charge(tenant, tokens, weights[tenant])
        served[tenant] += 1
    return served


@pytest.mark.parametrize("tokens", [50, 8000])
def test_busy_tenants_are_served_by_their_weights(tokens):
    served = serve(Fairness(), {"a": 1, "b": 3}, turns=4000, tokens=tokens)
    assert served["b"] / served["a"] == pytest.approx(3, rel=0.05)


def test_a_quiet_tenant_goes_first_but_has_not_saved_up():
    fairness = Fairness()
    serve(fairness, {"old": 1}, turns=10_000)
    assert fairness.rank("new") < fairness.rank("old")
    assert serve(fairness, {"old": 1, "new": 1}, turns=1000)["old"] > 450


def test_tenants_who_came_once_are_forgotten():
    fairness = Fairness()
    for number in range(50_000):
        fairness.charge(str(number), 100, weight=1)
    assert len(fairness._counters) < 3000

"""What the router asks of the autoscaler, and how a pool's size follows."""

import pytest

from hotstage.router.control.events import Ticked
from hotstage.slo.autoscaling import Scaler
from hotstage.tools.sim.cluster import SimCluster
from hotstage.tools.sim.scripted import NoopEngine
from hotstage.tools.sim.worker import QUICK
from tests.support.scenarios import prompt
from tests.support.timed import policy


def cluster_with(text, kv_blocks=4096):
    return SimCluster(policy=policy(text), make_engine=lambda role: NoopEngine(kv_blocks))


def steady_demand(cluster, rate, prompt_tokens, output_tokens):
    """Each request is cancelled at once: it is arrivals that count."""
    for second in range(200):
        for number in range(rate):
            ids = prompt(prompt_tokens, second * rate + number)
            cluster.cancel(cluster.submit(ids, max_tokens=output_tokens))
        cluster.run_for(1)
        cluster.dispatch(Ticked())
    cluster.run_until_idle()
    return {w.id.partition("-")[0]: w.core.demand for w in cluster.fabric.workers.values()}


def test_decode_demand_is_residency_over_what_a_worker_holds_at_the_target():
    cluster = cluster_with("classes: {interactive: {slo: {tpot: 20ms}}}")
    tpot_budget_s = 0.95 * 0.02
    resident, each_holds = 10 * 100 * tpot_budget_s, (tpot_budget_s - QUICK.step_s) / QUICK.token_s
    demand = steady_demand(cluster, rate=10, prompt_tokens=10, output_tokens=100)
    assert demand["decode"] == pytest.approx(resident / each_holds / 0.8, rel=0.05)
    assert demand["prefill"] < 0.1


def test_a_small_kv_pool_or_long_prompts_each_raise_their_own_pools_demand():
    def demand(prompt_tokens, kv_blocks):
        cluster = cluster_with("classes: {interactive: {slo: {tpot: 20ms}}}", kv_blocks)
        return steady_demand(cluster, 2, prompt_tokens, output_tokens=100)

    usual, long_prompts, small_pool = demand(100, 4096), demand(1000, 4096), demand(100, 32)
    assert long_prompts["prefill"] == pytest.approx(10 * usual["prefill"], rel=0.05)
    assert small_pool["decode"] > 5 * usual["decode"]


@pytest.mark.parametrize(("completion", "needs_more"), [("1h", False), ("10s", True)])
def test_a_backlog_adds_workers_only_when_its_deadline_needs_them(completion, needs_more):
    batch = f"{{slo: {{completion: {completion}}}, on_overload: queue}}"
    cluster = cluster_with(f"classes: {{batch: {batch}}}")
    cluster.dispatch(Ticked())
    for first in range(100):
        cluster.submit(prompt(1000, first), max_tokens=10, route="batch")
    cluster.run_for(0.1)
    cluster.dispatch(Ticked())
    assert (cluster.router.dispatcher.demand.workers["prefill"] > 1) == needs_more


def test_a_pool_grows_at_once_and_shrinks_to_the_most_that_it_lately_needed():
    scaler, size, sizes = Scaler(least=1, most=4, downscale_delay_s=10), 1, []
    for now, demand in [(0, 0.2), (1, 9), (5, 2.5), (10, 0), (12, 0), (14, None), (23, 0), (25, 0)]:
        sizes.append(size := scaler.size(demand, size, now))
    assert sizes == [1, 4, 4, 4, 3, 3, 3, 1]

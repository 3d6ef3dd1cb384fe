"""`adaptive` splits when that pays, and leaves no worker idle while work waits."""

from dataclasses import replace

import pytest

from hotstage.router.scheduling.forecast import Forecaster
from hotstage.tools.sim import clock
from hotstage.tools.sim.worker import QUICK
from tests.support.scenarios import finish, lanes, prompt
from tests.support.timed import ask, chat_policy, flood, stop, two_workers, wait_for
from tests.support.toy import ToyCluster


def test_a_calm_cluster_splits():
    cluster = two_workers(chat_policy())
    for route in ("interactive", "batch"):
        wait_for(cluster, caller := ask(cluster, route=route))
        assert (caller.record.path, caller.record.workers) == ("split", ["prefill-0", "decode-1"])


@pytest.mark.parametrize("route", ["batch", "interactive"])
@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(500, 4), (8, 150)])
def test_a_lopsided_load_keeps_both_workers_busy(route, prompt_tokens, max_tokens):
    def run(placement):
        cluster = two_workers(chat_policy(interactive="on_overload: queue"), placement)
        wait_for(cluster, *flood(cluster, 60, prompt_tokens, max_tokens, route))
        workers = cluster.prefill + cluster.decode
        return cluster.clock.now, min(worker.busy_s for worker in workers) / cluster.clock.now

    (adaptive_s, least_busy), (split_s, least_busy_if_split) = run("adaptive"), run("split")
    assert least_busy > 0.8 > 0.3 > least_busy_if_split
    assert adaptive_s < 0.65 * split_s


def test_a_worker_that_slows_is_given_less_of_a_backlog():
    cluster = two_workers(chat_policy(), "colocated")
    backlog = flood(cluster, 100, max_tokens=5)
    for _ in range(12):  # Streams that leave one worker little time for anything else.
        ask(cluster, 2, 400)
    wait_for(cluster, *backlog)
    ends = {caller.record.workers[0]: caller.times[-1] for caller in backlog}
    assert abs(ends["prefill-0"] - ends["decode-1"]) < 2.5
    stop(cluster)


def test_over_a_slow_link_it_stops_splitting_and_later_tries_again(monkeypatch):
    cluster = two_workers(chat_policy())
    monkeypatch.setattr(clock, "LINK_DELAY_S", (0.1, 0.11))
    paths = []
    for _ in range(6):
        wait_for(cluster, caller := ask(cluster))
        paths.append(caller.record.path)
    assert paths == ["split"] * 3 + ["colocated"] * 3

    cluster.run_for(61)
    wait_for(cluster, caller := ask(cluster))
    assert caller.record.path == "split"


def test_the_phases_of_a_request_add_up_and_say_where_its_time_went():
    cluster = two_workers(chat_policy(interactive="on_overload: queue"), "split")
    first, second = ask(cluster, 200, 30), ask(cluster, 200, 30)
    wait_for(cluster, first, second)
    timings = second.record.timings
    assert timings.queue_s == pytest.approx(0.4, abs=0.12)
    assert timings.prefill_s == pytest.approx(0.5, abs=0.12)
    assert 0 <= timings.transfer_s < 0.01
    phases = timings.queue_s + timings.prefill_s + timings.transfer_s + timings.decode_s
    assert phases == pytest.approx(second.times[-1] - second.request.arrived_at)


def test_a_large_fleet_shares_its_load_and_finds_cached_prompts_among_a_few(monkeypatch):
    forecasts, forecast = [], Forecaster.forecast
    monkeypatch.setattr(Forecaster, "forecast", lambda *a: forecasts.append(a) or forecast(*a))
    cluster = two_workers(chat_policy(), "split", prefill=40, decode=40)
    chats = flood(cluster, 40, prompt_tokens=100, max_tokens=4, route="interactive")
    wait_for(cluster, *chats)
    assert len(forecasts) < 20 * len(chats)
    assert all(not chat.record.missed for chat in chats)

    wait_for(cluster, again := cluster.submit(chats[7].request.prompt_ids))
    assert again.tokens[0].cached_tokens == 96
    wait_for(cluster, *flood(cluster, 200, prompt_tokens=100, max_tokens=2))
    assert all(worker.steps for worker in cluster.prefill)


def test_kv_stays_on_its_host_until_the_decoder_there_is_clearly_the_slower():
    costs = replace(QUICK, token_s=0.0005)
    cluster = ToyCluster(decode=2, hardware=costs, policy=lanes())
    far, near = cluster.decode
    cluster.router.workers[far.id].identity.host = "elsewhere"
    for first in range(12):
        cluster.submit(prompt(10, first), max_tokens=200)
        cluster.run_for(0.05)
        assert bool(far.steps) <= (first >= 3)
    finish(cluster)
    assert max(len(step.spans) for step in near.steps) > max(len(step.spans) for step in far.steps)


def test_in_a_large_fleet_a_follow_up_finds_the_worker_that_has_its_chat():
    cluster = ToyCluster(prefill=0, decode=40, placement="colocated")
    firsts = [cluster.submit(prompt(32) + prompt(100, 100 * chat)) for chat in range(1, 6)]
    cluster.run_until_idle()
    seconds = [cluster.submit([*one.request.prompt_ids, *one.token_ids, 1]) for one in firsts]
    finish(cluster)
    assert [one.record.workers for one in seconds] == [one.record.workers for one in firsts]
    assert all(one.tokens[0].cached_tokens == 128 for one in seconds)


def test_where_a_step_is_mostly_fixed_cost_no_stream_sits_on_a_prefill_worker():
    gpu = replace(QUICK, step_s=0.026, token_s=0.0001)
    cluster = ToyCluster(placement="adaptive", hardware=gpu)
    callers = []
    for first in range(8):
        callers.append(cluster.submit(prompt(100, first), max_tokens=60))
        cluster.run_for(0.2)
    finish(cluster)
    assert {caller.record.workers[-1] for caller in callers} == {"decode-1"}


def test_there_a_stream_that_will_be_late_anyway_is_not_mixed_with_prompts():
    gpu = replace(QUICK, step_s=0.026, token_s=0.0001)
    policy = chat_policy("{ttft: 300ms, tpot: 33ms}", "on_overload: queue")
    cluster = two_workers(policy, hardware=gpu)
    wait_for(cluster, *(burst := flood(cluster, 40, 1000, 20, route="interactive")))
    late = [caller.record for caller in burst if "ttft" in caller.record.missed]
    assert len(late) > 20
    assert {record.path for record in late} == {"split"}

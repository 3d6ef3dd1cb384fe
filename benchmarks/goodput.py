"""`python -m benchmarks goodput`: requests served within their targets, on the real cluster."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from benchmarks.table import print_table
from benchmarks.trial import RealCluster, Setting, real_cluster, run_simulated
from hotstage.config.policy.types import Slo
from hotstage.progress import announce
from hotstage.slo.step_time import StepCosts
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.mixes import CHAT, HEAVY_TAILED, MIXES, Mix
from hotstage.tools.plan.sources import BETWEEN_READINGS_S, READINGS, measure_profile

Experiment = Literal["tuning", "overload", "tenants", "prediction"]

GRID = [
    Setting(max_batch_size=size, max_batch_tokens=tokens, knows_targets=knows_targets)
    for size, tokens, knows_targets in itertools.product(
        (8, 16, 32, 64), (32, 64, 128, 512), (True, False)
    )
]
TUNING_LOAD = 0.9
OVERLOADS = (0.75, 1.0, 1.5, 3.0)
# Before stretching. Calls during the warm-up are not counted.
WARM_UP_S, REAL_S, SIMULATED_S = 3.0, 14.0, 30.0
BELOW_THE_KNEE, SATURATING = 0.5, 1.5
SIMULATIONS = 5  # For each load, since the noise of the steps moves a percentile by a tenth.


@dataclass(frozen=True, slots=True, kw_only=True)
class Bench:
    cluster: RealCluster
    costs: StepCosts
    slo: Slo
    slow: float

    def calls(self, mix: Mix, load: float, seconds: float, seed: int) -> list[Call]:
        rate = load * mix.capacity(self.costs, self.cluster.workers)
        return mix.calls(rate, (WARM_UP_S + seconds) * self.slow, seed)

    def counted(self, replies: list[Reply]) -> list[Reply]:
        return [reply for reply in replies if reply.call.at_s >= WARM_UP_S * self.slow]

    def good(self, replies: list[Reply]) -> list[Call]:
        return [reply.call for reply in self.counted(replies) if reply.is_good(self.slo)]


def report(experiment: Experiment, slow: float) -> None:
    slo = Slo(
        ttft_s=0.4 * slow, ttft_per_1k_tokens_s=slow, tpot_s=0.033 * slow, max_gap_s=0.25 * slow
    )
    experiments = {
        "tuning": _tuning,
        "overload": _overload,
        "tenants": _tenants,
        "prediction": _prediction,
    }
    with real_cluster() as cluster:
        experiments[experiment](_warmed_up(cluster, slo, slow))


def _warmed_up(cluster: RealCluster, slo: Slo, slow: float) -> Bench:
    announce("Letting the workers learn their step times")
    rate = HEAVY_TAILED.capacity(cluster.step_costs(), cluster.workers)
    calls = HEAVY_TAILED.calls(rate, WARM_UP_S + READINGS * BETWEEN_READINGS_S, seed=0)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(cluster.run, Setting(), slo, calls)
        time.sleep(WARM_UP_S)
        profile = measure_profile(cluster.url)
        load.result()
    return Bench(cluster=cluster, costs=profile.workers[0].costs, slo=slo, slow=slow)


def _tuning(bench: Bench) -> None:
    rows = []
    for name, mix in MIXES.items():
        announce(f"Searching the grid for {name}")
        calls = bench.calls(mix, TUNING_LOAD, SIMULATED_S, seed=1)
        simulated = {
            setting: len(bench.good(run_simulated(setting, bench.slo, calls, bench.costs)))
            for setting in (Setting(), *GRID)
        }
        winners = [
            max((s for s in GRID if s.knows_targets == knows), key=simulated.__getitem__)
            for knows in (True, False)
        ]
        real_calls = bench.calls(mix, TUNING_LOAD, REAL_S, seed=2)
        for setting in (Setting(), *winners):
            announce(f"Running {name} with {setting}")
            replies = bench.cluster.run(setting, bench.slo, real_calls)
            real = f"{len(bench.good(replies))} of {len(bench.counted(replies))}"
            rows.append([name, str(setting), str(simulated[setting]), real])
    title = f"Good requests at {TUNING_LOAD:.0%} of capacity: auto, and the grid's best"
    print_table(title, ["mix", "sequences x tokens", "simulated", "real"], rows)


def _overload(bench: Bench) -> None:
    rows = []
    seconds = REAL_S * bench.slow
    for load in OVERLOADS:
        announce(f"Offering {load:g}x capacity")
        calls = bench.calls(HEAVY_TAILED, load, REAL_S, seed=3)
        replies = bench.cluster.run(Setting(), bench.slo, calls)
        counted, good = bench.counted(replies), bench.good(replies)
        refused = sum(not reply.token_times for reply in counted)
        tokens = sum(call.prompt_tokens + call.output_tokens for call in good)
        counts = (len(counted), refused, len(counted) - refused - len(good), len(good))
        rows.append([f"{load:g}x", *map(str, counts), f"{tokens / seconds:.0f}"])
    columns = ["load", "sent", "refused", "late", "good", "good tokens/s"]
    print_table(f"The heavy-tailed mix for {seconds:.0f} s", columns, rows)


def _tenants(bench: Bench) -> None:
    flood = [replace(call, tenant="flood") for call in bench.calls(CHAT, 3.0, REAL_S, seed=4)]
    rows = []
    for label, tenant in (("a tenant of its own", "light"), ("the flood's tenant", "flood")):
        announce(f"Sending the light traffic as {label}")
        light = [replace(call, tenant=tenant) for call in bench.calls(CHAT, 0.15, REAL_S, seed=5)]
        replies = bench.cluster.run(Setting(), bench.slo, light + flood)
        parts = (replies[: len(light)], replies[len(light) :])
        rows.append([label, *(f"{len(bench.good(r))} of {len(bench.counted(r))}" for r in parts)])
    title = "Good requests, with light traffic at 0.15x capacity and a flood at 3x"
    print_table(title, ["the light traffic is", "light", "flood"], rows)


def _prediction(bench: Bench) -> None:
    rows = []
    for name, load in itertools.product(("chat", "documents"), (SATURATING, BELOW_THE_KNEE)):
        # Afresh, so that the step times are recent, and not learned from this mix.
        bench = _warmed_up(bench.cluster, bench.slo, bench.slow)
        announce(f"Running {name} at {load:g}x capacity")
        calls = bench.calls(MIXES[name], load, REAL_S, seed=6)
        figures = _capacity if load == SATURATING else _latencies
        real = figures(bench, bench.cluster.run(Setting(), bench.slo, calls))
        simulations = [
            figures(bench, run_simulated(Setting(), bench.slo, calls, bench.costs, seed))
            for seed in range(SIMULATIONS)
        ]
        for figure, value in real.items():
            simulated = statistics.fmean(simulation[figure] for simulation in simulations)
            error = f"{simulated / value - 1:+.0%}"
            rows.append([name, figure, f"{value:.3g}", f"{simulated:.3g}", error])
    title = "The simulator against the real cluster"
    print_table(title, ["mix", "figure", "real", "simulated", "error"], rows)


def _capacity(bench: Bench, replies: list[Reply]) -> dict[str, float]:
    return {"good requests/s": len(bench.good(replies)) / (REAL_S * bench.slow)}


def _latencies(bench: Bench, replies: list[Reply]) -> dict[str, float]:
    served = [reply for reply in bench.counted(replies) if reply.is_served]
    return {
        f"{name}, p95": float(np.percentile([getattr(reply, name) for reply in served], 95))
        for name in ("ttft_s", "tpot_s", "completion_s")
    }

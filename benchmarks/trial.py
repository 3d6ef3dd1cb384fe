"""One setting under one load, on a real cluster or in the simulator."""

import asyncio
import contextlib
import itertools
import json
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.clusters import cpu_cluster
from benchmarks.scripted import load_scripted_engine, replay_scripted
from hotstage.config.policy.load import parse_config
from hotstage.config.policy.types import Slo
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.slo.step_time import StepCosts
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.plan.sources import profile_of
from hotstage.tools.sim.cluster import SimCluster
from hotstage.tools.sim.scripted import NoopEngine
from hotstage.tools.sim.traffic import simulate

RELOAD_TIMEOUT_S = 30.0
SIMULATED_KV_BLOCKS = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """How the interactive class is configured. None is `auto`."""

    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    knows_targets: bool = True  # If not, the limits alone size the steps, and nobody is refused.

    def __str__(self) -> str:
        if self == Setting():
            return "auto"
        targets = "as caps" if self.knows_targets else "no targets"
        return f"{self.max_batch_size} x {self.max_batch_tokens}, {targets}"

    def policy_file(self, slo: Slo, marker: str = "marker") -> str:
        targets = {
            "ttft": f"{slo.ttft_s:f}s",
            "ttft_per_1k_tokens": f"{slo.ttft_per_1k_tokens_s:f}s",
            "tpot": f"{slo.tpot_s:f}s",
            "max_gap": f"{slo.max_gap_s:f}s",
        }
        interactive = {
            "slo": targets if self.knows_targets else "none",
            "batching": {
                "max_batch_size": self.max_batch_size or "auto",
                "max_batch_tokens": self.max_batch_tokens or "auto",
            },
        }
        return json.dumps({"classes": {"interactive": interactive}, "routes": [{"name": marker}]})


def run_simulated(
    setting: Setting, slo: Slo, calls: list[Call], costs: StepCosts, seed: int = 0
) -> list[Reply]:
    cluster = SimCluster(
        placement="adaptive",
        policy=parse_config(setting.policy_file(slo).encode(), Path("policy.json")).policy,
        hardware=costs,
        make_engine=lambda role: NoopEngine(SIMULATED_KV_BLOCKS),
        seed=seed,
    )
    return simulate(cluster, calls)


class RealCluster:
    """The default cluster. Settings change by edits of its policy file."""

    workers = 2

    def __init__(self, url: str, policy_file: Path) -> None:
        self.url = url
        self._policy_file = policy_file
        self._edits = itertools.count()

    def run(self, setting: Setting, slo: Slo, calls: list[Call]) -> list[Reply]:
        marker = f"edit-{next(self._edits)}"  # A route that shows when the edit is in force.
        self._policy_file.write_text(setting.policy_file(slo, marker))
        give_up_at = time.monotonic() + RELOAD_TIMEOUT_S
        while (status := self._status())["routes"][0]["name"] != marker:
            if time.monotonic() > give_up_at:
                raise SetupError(f"The cluster did not take a setting: {status['refused_edit']}")
            time.sleep(0.2)
        return asyncio.run(replay_scripted(self.url, calls))

    def step_costs(self) -> StepCosts:
        """The step-time model that the workers have learned so far."""
        return profile_of([self._status()], self.url).workers[0].costs

    def _status(self) -> Any:
        with urllib.request.urlopen(f"{self.url}/status", timeout=RELOAD_TIMEOUT_S) as response:
            return json.load(response)


@contextlib.contextmanager
def real_cluster() -> Iterator[RealCluster]:
    with cpu_cluster(Options(), {}, load_scripted_engine) as cluster:
        yield RealCluster(*cluster)

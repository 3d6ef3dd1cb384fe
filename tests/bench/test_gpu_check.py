"""`make gpu-check`, rehearsed on the CPU."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.needs import module

ABSENT = ["fastapi", "llguidance", "orjson", "psutil", "pydantic", "ray", "redis", "ruamel"]


def gpu_check(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "hotstage.bench.gpu", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_every_phase_passes_without_the_server_stack(tmp_path):
    module("triton")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))"
    )
    out = tmp_path / "results" / "check.json"
    done = gpu_check("--rehearse", "--out", out, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads(out.read_text())
    assert report["gpu"] is None
    assert " ".join(report["phases"]) == "kernels model engine serving shortcuts tcp ranks"
    figures = {f["name"]: f["value"] for p in report["phases"].values() for f in p["figures"]}
    assert figures["hand-off by shm, GB/s"] > 0
    assert figures["hand-off by tcp, GB/s"] > 0
    assert figures["split, backlog, tokens/s"] > 0


def test_without_a_gpu_it_says_so():
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "No CUDA GPU" in done.stderr


async def test_a_wrong_result_a_crash_or_a_hang_fails_only_its_own_phase(tmp_path, monkeypatch):
    module("triton")
    from hotstage.bench.gpu import check
    from hotstage.bench.gpu.findings import Check, Figure
    from hotstage.bench.gpu.processes import in_child
    from hotstage.bench.gpu.scale import REHEARSAL

    async def wrong(scale):
        yield Check("error", float("nan"), at_most=0.1)

    async def crashing(scale):
        yield await in_child(os._exit, 1)

    async def hanging(scale):
        yield Figure("before", 1)
        await asyncio.Event().wait()

    async def slow(scale):
        yield Figure("speed", 1, at_least=2)

    phases = {run.__name__: check.Phase(run, 60) for run in (wrong, crashing, hanging, slow)}
    monkeypatch.setattr(check, "PHASES", phases | {"hanging": check.Phase(hanging, 0.01)})
    assert not await check.run_check(REHEARSAL, list(phases), tmp_path / "out.json")

    results = json.loads((tmp_path / "out.json").read_text())["phases"]
    assert [result["passed"] for result in results.values()] == [False, False, False, True]
    assert "died" in results["crashing"]["error"]
    assert results["hanging"]["figures"][0]["name"] == "before"

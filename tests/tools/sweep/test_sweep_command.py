"""The command, against a real cluster with a tiny model."""

import asyncio
import csv
import json
import signal
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from hotstage.errors import SetupError
from hotstage.tools.sweep.options import SweepOptions
from hotstage.tools.sweep.run import Sweep
from tests.support.local import local_cluster
from tests.support.server import HOTSTAGE

NAME = "=<script>$x$"
POLICY = (
    "routes: [{name: voice, slo: {ttft: 20s, ttft_per_1k_tokens: 1s, tpot: 9s, max_gap: none}}]"
)


@pytest.fixture
async def cluster(tiny, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    async with local_cluster(
        tiny, config=tmp_path / "policy.yaml", amend=lambda s: replace(s, served_name=NAME)
    ) as cluster:
        yield cluster


@pytest.fixture
def options(cluster, tmp_path):
    return SweepOptions(
        urls=[cluster.url],
        out=tmp_path / "out",
        axis="concurrency",
        loads=[1, 4],
        seconds=1,
        route="voice",
        scale_lengths=0.1,
    )


async def start(cluster, tmp_path, *flags):
    flags = ["--url", cluster.url, "--scale-lengths", "0.1", "--seconds", "1", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs ignore Ctrl-C, and would pass that on.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*HOTSTAGE, "sweep", *flags]
    return await asyncio.create_subprocess_exec(
        *command, cwd=tmp_path, preexec_fn=heed_ctrl_c, **pipes
    )


async def test_two_servers_are_swept_to_the_routes_targets_and_reported(options, capsys):
    urls = [options.urls[0], options.urls[0].removeprefix("http://") + "/v1/"]
    assert not await Sweep(replace(options, urls=urls, backlog=1, price=2)).run()

    saved = json.loads((options.out / "sweep.json").read_text())
    assert saved["method"]["targets"] == {
        "ttft_s": 20,
        "ttft_per_1k_tokens_s": 1,
        "tpot_s": 9,
        "percentile": 95,
    }
    for curve in saved["curves"]:
        for point in curve["points"]:
            assert (point["good_share"], point["error"]) == (1, "")
            assert point["load"] / 4 < point["resident"] < point["load"] + 0.01
            assert point["backlog_tokens_per_s"] > 0
            assert point["ttft_target_s"] > 20
            assert 0 < point["peak_kv_share"] < 1
            assert point["cost_per_million_output_tokens"] > point["cost_per_million_tokens"]
    rows = list(csv.DictReader((options.out / "sweep.csv").open()))
    assert [row["model"] for row in rows] == [f"'{NAME}"] * 4
    page = (options.out / "report.html").read_text()
    assert page.count("<svg") == 2
    assert "target for these prompts" in page
    assert "<script" not in page
    assert "&lt;script&gt;$x$" in page
    assert "support no change to the policy file" in capsys.readouterr().out


async def test_a_regression_exits_with_3_and_another_method_is_not_compared(
    cluster, options, tmp_path
):
    await Sweep(replace(options, axis="rate", loads=[5])).run()
    saved = json.loads((options.out / "sweep.json").read_text())
    [point] = saved["curves"][0]["points"]
    assert point["requests"] == 5
    point["output_tokens_per_s"] *= 100
    (options.out / "sweep.json").write_text(json.dumps(saved))

    process = await start(
        cluster, tmp_path, "--rates", "5", "--route", "voice", "--baseline", "out"
    )
    output, _ = await process.communicate()
    assert process.returncode == 3
    assert b"a regression" in output
    with pytest.raises(SetupError, match="baseline's axis was rate"):
        await Sweep(replace(options, baseline=options.out)).run()


async def test_ctrl_c_keeps_the_points_so_far(cluster, tmp_path):
    process = await start(cluster, tmp_path)
    await process.stderr.readuntil(b"concurrency 1:")
    process.send_signal(signal.SIGINT)
    _, errors = await process.communicate()
    assert (process.returncode, b"Traceback" in errors) == (130, False)
    saved = json.loads((tmp_path / "sweep" / "sweep.json").read_text())
    assert saved["curves"][0]["points"][0]["load"] == 1


async def test_what_cannot_be_swept_is_refused_with_its_cause(options, unused_tcp_port, tmp_path):
    (tmp_path / "new.json").write_text('{"version": 2}')
    cases = {
        "Cannot connect": {"urls": [f"127.0.0.1:{unused_tcp_port}"]},
        "no password": {"urls": ["http://me:secret@127.0.0.1"]},
        "is no URL": {"urls": ["ftp://127.0.0.1"]},
        "has no route vice": {"route": "vice"},
        "--scale-lengths": {"scale_lengths": 100},
        "Cannot write": {"out": tmp_path / "policy.yaml"},
        "another version": {"baseline": tmp_path / "new.json"},
        "no time for so many": {"quick": True, "seconds": None, "loads": list(range(1, 99))},
    }
    for message, changes in cases.items():
        with pytest.raises(SetupError, match=message):
            await Sweep(replace(options, **changes)).run()


async def test_the_grpc_port_is_swept_through_the_same_route(cluster, options, tmp_path):
    url = f"grpc://{cluster.grpc_address}"
    await Sweep(replace(options, urls=[url], loads=[2], config=tmp_path / "policy.yaml")).run()
    (curve,) = json.loads((options.out / "sweep.json").read_text())["curves"]
    assert curve["points"][0]["output_tokens_per_s"] > 0
    assert curve["points"][0]["failed"] == 0
    assert b'outcome="length",path="split",route="voice"' in cluster.router.metrics.render()

    with pytest.raises(SetupError, match="another"):
        await Sweep(replace(options, urls=[url], route="batch", model="another")).run()

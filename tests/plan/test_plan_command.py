import csv
import json

import pytest
from typer.testing import CliRunner

from hotstage.cli.main import app
from hotstage.errors import SetupError
from hotstage.policy.load import parse_policy

STEP_TIME = {"step_s": 0.02, "token_s": 0.001}
PROFILE = {
    "version": 1,
    "name": "<b>mine</b>",
    "source": "estimated",
    "kv_bytes_per_token": 1000,
    "workers": [{"tensor_parallel": 1, "kv_tokens": 20_000, "step_time": STEP_TIME}],
}
POLICY = "classes: {interactive: {slo: {ttft: 1s, tpot: 100ms}}}"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """On a trace whose prompts alone would keep two workers busy."""
    monkeypatch.chdir(tmp_path)
    rows = [{"timestamp": 200 * n, "input_length": 400, "output_length": 6} for n in range(40)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    (tmp_path / "policy.yaml").write_text(POLICY)

    def plan(*flags):
        files = ["--trace", "trace.jsonl", "--profile", "profile.json", "--config", "policy.yaml"]
        result = CliRunner().invoke(app, ["plan", *files, *flags], catch_exceptions=False)
        return json.loads((tmp_path / "plan" / "plan.json").read_text()), result.output

    return plan


def test_the_fleet_that_it_finds_meets_the_targets_and_one_worker_fewer_does_not(plan):
    result, _ = plan("--placement", "colocated")
    (answer,) = result["answers"]
    assert answer["good_share"] >= 0.95
    assert answer["gpus"] == 3
    fewer, output = plan("--placement", "colocated", "--decode", "2")
    assert fewer["answers"][0]["good_share"] < 0.95
    assert "misses the targets" in output


def test_with_a_backlog_it_compares_four_layouts_and_prices_them(plan, tmp_path):
    result, output = plan("--backlog", "4", "--price", "3.6")
    answers = {answer["layout"]: answer for answer in result["answers"]}
    assert answers.keys() == {"colocated", "siloed", "split", "adaptive"}
    assert all(answer["backlog_done"] == 4 for answer in answers.values())
    assert answers["siloed"]["fleet"] == "3 interactive x1 + 1 batch x1"
    for answer in answers.values():
        hours = answer["gpu_hours_per_million_tokens"]
        assert answer["cost_per_million_tokens"] == pytest.approx(3.6 * hours)
    assert "Splitting" in output

    page = (tmp_path / "plan" / "report.html").read_text()
    assert "&lt;b&gt;mine" in page
    assert "estimated from a data sheet, not measured" in page
    with (tmp_path / "plan" / "plan.csv").open(encoding="utf-8-sig") as file:
        assert {row["layout"] for row in csv.DictReader(file)} == answers.keys()


def test_targets_that_no_fleet_can_meet_get_some_that_one_could(plan, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY.replace("100ms", "5ms"))
    with pytest.raises(SetupError, match="No fleet"):
        plan()
    assert "Targets that leave this hardware room" in (tmp_path / "plan/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--profile", "h900"], "h900 is no profile"),
        (["--route", "voice"], "No route is named voice"),
        (["--tensor-parallel", "4"], "only these degrees"),
        (["--decode", "0"], "needs a worker"),
        (["--busiest", "soon"], "--busiest"),
    ],
)
def test_a_bad_flag_is_explained(plan, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(*flags)


def test_a_rate_and_a_duration_alone_give_littles_law():
    result = CliRunner().invoke(app, ["plan", "--rate", "20", "--duration", "6s"])
    assert "keep 120 resident" in result.output


def test_an_autoscaled_fleet_gives_back_what_a_lull_does_not_need(plan, tmp_path):
    lull = [{"timestamp": 10_000 * n, "input_length": 400, "output_length": 6} for n in range(90)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lull)))
    result, output = plan("--decode", "1", "--max-decode", "4")
    (answer,) = result["answers"]
    assert (answer["good_share"], answer["gpus"]) == (1, 4)
    assert answer["mean_gpus"] == pytest.approx(2, abs=0.05)  # Four for the first third, then one.
    assert "on average" in output


def test_what_it_says_to_run_is_a_policy_with_the_targets_that_it_assumed(plan, tmp_path):
    files = ["--trace", "trace.jsonl", "--profile", "profile.json"]
    output = CliRunner().invoke(app, ["plan", *files, "--placement", "colocated"]).output
    result = json.loads((tmp_path / "plan" / "plan.json").read_text())
    lines = output.partition("in the policy file:")[2].partition("Then")[0]
    slo = parse_policy(lines.encode(), tmp_path / "policy.yaml").classes["interactive"].slo
    assert slo.stated() == pytest.approx(result["targets"]["interactive"])
    assert slo.ttft_per_1k_tokens_s > 0
    assert f"prefill.workers=0,decode.workers={result['answers'][0]['gpus']}" in output

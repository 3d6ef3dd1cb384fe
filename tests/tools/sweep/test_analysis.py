from dataclasses import replace

import pytest

from hotstage.config.policy.types import Route, Slo
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.figures import resident
from hotstage.tools.sweep.advice import policy_lines
from hotstage.tools.sweep.analysis import find_knee, is_steady, judge
from hotstage.tools.sweep.baseline import compare
from hotstage.tools.sweep.result import Curve
from hotstage.tools.sweep.summary import Alone, summarise
from hotstage.tools.sweep.trial import Recording
from hotstage.tools.sweep.workload import Workload
from tests.support.timed import policy

SLO = Slo(ttft_s=2, tpot_s=1.5)


def answered(at_s, ttft_s=1.0, tpot_s=1.0):
    times = [at_s + ttft_s + index * tpot_s for index in range(6)]
    return Reply(
        call=Call(at_s=at_s, prompt_tokens=10, output_tokens=6),
        token_times=times,
        prompt_tokens=10,
        output_tokens=6,
        ended_at_s=times[-1],
        ending="finished",
    )


def point_of(replies, statuses=(), slo=SLO):
    recording = Recording(
        start_s=10, end_s=20, replies=replies, backlog=[], statuses=statuses, generator_delay_s=0
    )
    return summarise(recording, 20, slo, Alone(prompt_token_s=0.05, tpot_s=0.5), price=3.6)


STEADY = [answered(index / 20 + 0.001) for index in range(600)]  # 20 a second, of 6 s each.
POINT = point_of(STEADY)


def curve_of(throughputs, axis="concurrency", **last_changes):
    points = [replace(POINT, load=load, output_tokens_per_s=rate) for load, rate in throughputs]
    points[-1] = replace(points[-1], **last_changes)
    return Curve(url="a", model="m", decoders=2, points=points, verdict=judge(points, axis, SLO))


BENT = [(1, 7.8), (16, 46.6), (32, 50.8)]


@pytest.mark.parametrize(
    ("curve", "knee"),
    [
        (BENT, 16),
        ([(1, 10), (4, 38), (8, 70), (16, 100), (32, 108), (64, 90)], 16),
        ([(1, 10), (4, 38), (8, 39), (16, 100), (32, 108)], 16),
        ([(1, 10), (4, 10.5), (8, 10)], 1),
        ([(1, 10), (4, 38), (8, 70)], None),
        ([(1, 10)], None),
    ],
    ids=["bent", "collapsing", "one poor point", "flat", "rising", "single"],
)
def test_the_knee_is_where_more_load_stops_paying(curve, knee):
    index = find_knee(curve)
    assert (None if index is None else curve[index][0]) == knee


def test_a_point_has_the_figures_that_its_replies_imply():
    assert resident(20, 6) == 120
    assert (POINT.resident, POINT.resident_by_littles_law) == pytest.approx((120, 120))
    assert (POINT.requests_per_s, POINT.goodput_per_s, POINT.good_share) == (20, 20, 1)
    assert (POINT.output_tokens_per_s, POINT.tokens_per_s) == (120, 320)
    assert (POINT.ttft_p99_s, POINT.tpot_p95_s, POINT.slowdown) == pytest.approx((1, 1, 2))
    assert POINT.cost_per_million_output_tokens == pytest.approx(1000 / 120)
    assert POINT.too_few_samples == []
    assert is_steady(POINT)


def test_refusals_are_misses_and_thin_percentiles_are_flagged():
    refusal = replace(answered(15), token_times=[], ending="refused", error="busy")
    point = point_of([answered(11)] * 30 + [refusal] * 10)
    assert (point.good_share, point.refused, point.error) == (0.75, 10, "busy")
    assert point.too_few_samples == ["ttft_p99_s"]


def test_a_growing_queue_fails_littles_law():
    assert not is_steady(point_of([answered(at / 10, ttft_s=at / 10) for at in range(300)]))


def test_kv_use_and_preemptions_come_from_the_status():
    def status(used, preemptions):
        worker = {"kv_blocks_used": used, "kv_blocks_total": 100, "preemptions": preemptions}
        return {"workers": [{"id": "w"} | worker]}

    point = point_of(STEADY, [status(10, 5), status(95, 6), status(40, 8)])
    assert (point.peak_kv_share, point.preemptions) == (0.95, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"missed": {"ttft": 90, "tpot": 3}}, "queueing"),
        ({"refused": 90}, "queueing"),
        ({"missed": {"ttft": 3, "tpot": 90}}, "step time"),
        ({"missed": {"ttft": 90}, "resident": 0.9}, "step time"),
        ({"missed": {"ttft": 90}, "preemptions": 4}, "KV memory"),
        ({"failed": 90}, "errors"),
    ],
)
def test_it_says_what_broke_first(changes, cause):
    verdict = curve_of(BENT, good_share=0.5, **changes).verdict
    assert (verdict.knee, verdict.recommended, verdict.broke_at) == (16, 12, 32)
    assert verdict.broke_first == cause


def test_a_rate_that_only_lengthens_the_queue_is_past_the_knee():
    curve = curve_of([(5, 50), (10, 100), (20, 130)], "rate", completion_p50_s=60)
    assert (curve.verdict.knee, curve.verdict.recommended) == (10, 8)


OWN_ROUTE = Route(name="interactive", slo=SLO)
VOICE = Route(name="voice", slo=SLO)


def pasted(lines, under):
    """The policy, with the lines added to the route or class that `under` ends with."""
    return policy("\n    ".join([under, *lines]))


def test_a_class_that_has_no_other_route_gets_limits():
    lines = policy_lines(curve_of(BENT, good_share=0.5), "concurrency", OWN_ROUTE, [OWN_ROUTE])
    limits = pasted(lines, "classes:\n  interactive:").classes["interactive"]
    assert (limits.batching.max_batch_size, limits.max_requests) == (8, 16)
    assert limits.on_overload == "refuse"


def test_pasting_keeps_a_routes_other_keys_and_leaves_its_class_alone():
    before = "routes:\n  - name: voice\n    match: {stream: true}\n    max_output_tokens: 9"
    curve, routes = curve_of(BENT, good_share=0.5), [VOICE, OWN_ROUTE]
    after = pasted(policy_lines(curve, "concurrency", VOICE, routes), before)
    assert after.routes == (replace(policy(before).routes[0], on_overload="refuse"),)
    assert after.classes == policy(before).classes
    assert not policy_lines(curve, "concurrency", OWN_ROUTE, routes)
    assert not policy_lines(curve, "concurrency", replace(VOICE, on_overload="demote"), routes)


@pytest.mark.parametrize("thin", [{"requests": 19}, {"cut_off": 190}])
@pytest.mark.parametrize("good_shares", [(1, 1, 0.5), (0, 0, 0)])
def test_too_few_requests_give_no_advice(thin, good_shares):
    points = [
        replace(point, good_share=good_share, ttft_p95_s=4, **thin)
        for point, good_share in zip(curve_of(BENT).points, good_shares, strict=True)
    ]
    curve = replace(curve_of(BENT), points=points, verdict=judge(points, "concurrency", SLO))
    assert curve.verdict.recommended is None
    assert not policy_lines(curve, "concurrency", OWN_ROUTE, [OWN_ROUTE])


def test_targets_that_no_load_met_are_loosened():
    curve = curve_of([(1, 7.8)], good_share=0, ttft_p95_s=4)
    assert policy_lines(curve, "concurrency", OWN_ROUTE, [OWN_ROUTE]) == ["slo:", "  ttft: 5s"]


def test_a_first_token_within_its_prompts_allowance_is_not_loosened():
    slo = Slo(ttft_s=0.5, ttft_per_1k_tokens_s=100, tpot_s=0.5)
    point = point_of(STEADY, slo=slo)
    assert (point.ttft_p95_s, point.ttft_target_s) == pytest.approx((1, 1.5))
    curve = replace(curve_of(BENT), points=[point], verdict=judge([point], "concurrency", slo))
    route = replace(VOICE, slo=slo)
    assert policy_lines(curve, "concurrency", route, [route]) == ["slo:", "  tpot: 1.3s"]


@pytest.mark.parametrize(
    ("later", "knee", "is_regression"),
    [
        ([(1, 7.5), (16, 45), (32, 49)], "has not moved", False),
        ([(1, 7.8), (16, 9), (32, 9)], "from 16 to 1", True),
        ([(1, 46), (16, 47), (32, 51)], "from 16 to 1", False),
        ([(1, 7.8), (16, 47), (32, 90)], "from 16 to beyond the sweep", False),
    ],
)
def test_only_a_loss_is_a_regression(later, knee, is_regression):
    change = compare(curve_of(BENT), curve_of(later))
    assert knee in change.sentences[0]
    assert change.is_regression == is_regression


@pytest.mark.parametrize("has_own_times", [True, False])
def test_arrivals_have_the_rate_and_a_trace_keeps_its_bursts(has_own_times):
    calls = [Call(at_s=at_s, prompt_tokens=5, output_tokens=5) for at_s in (0, 0, 0, 30)]
    workload = Workload(name="", calls=calls, backlog=[], has_own_times=has_own_times)
    times = [call.at_s for call in workload.arrivals(rate=2, phases_s=[1, 3])]
    assert len(times) == 8
    assert (times == [0, 0, 0, 1.5, 2, 2, 2, 3.5]) == has_own_times

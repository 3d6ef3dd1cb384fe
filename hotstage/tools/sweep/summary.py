"""Turns a recording into a point."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from hotstage.config.policy.types import Slo
from hotstage.router.observability.targets import enforced_target_s
from hotstage.tools.load.calls import Reply
from hotstage.tools.load.figures import cost_per_million, has_enough_samples, percentile, resident
from hotstage.tools.sweep.result import Point
from hotstage.tools.sweep.trial import Recording

PERCENTILES = {"ttft": (50, 95, 99), "tpot": (50, 95), "max_gap": (95,), "completion": (50, 95)}


@dataclass(frozen=True, slots=True)
class Alone:
    """The speed of one request that has the server to itself."""

    prompt_token_s: float
    tpot_s: float

    @classmethod
    def of(cls, replies: list[Reply]) -> Self:
        prompt_tokens = sum(reply.prompt_tokens for reply in replies)
        later_tokens = sum(reply.output_tokens - 1 for reply in replies)
        streaming_s = sum(reply.token_times[-1] - reply.token_times[0] for reply in replies)
        prompt_s = sum(reply.ttft_s for reply in replies)
        return cls(prompt_s / max(prompt_tokens, 1), streaming_s / max(later_tokens, 1))

    def slowdowns(self, replies: list[Reply]) -> list[float]:
        """Each reply's time over what it would have taken alone, if that speed is known."""
        return [
            reply.completion_s / alone_s
            for reply in replies
            if (alone_s := self._completion_s(reply)) > 0
        ]

    def _completion_s(self, reply: Reply) -> float:
        later_tokens = max(reply.output_tokens - 1, 0)
        return reply.prompt_tokens * self.prompt_token_s + later_tokens * self.tpot_s


def summarise(
    recording: Recording, load: float, slo: Slo, alone: Alone, price: float | None
) -> Point:
    counted, seconds = recording.counted, recording.seconds
    served = [reply for reply in counted if reply.is_served]
    finished = [reply for reply in recording.replies if reply.ending == "finished"]
    ended_within = [reply for reply in finished if recording.holds(reply.ended_at_s)]
    good = sum(reply.is_good(slo) for reply in counted)
    endings = Counter(reply.ending for reply in counted)
    errors = Counter(reply.error for reply in (*counted, *recording.backlog) if reply.error)
    prompt_rate, output_rate = _token_rates(recording.replies, recording)
    backlog_prompt_rate, backlog_output_rate = _token_rates(recording.backlog, recording)
    backlog_rate = backlog_prompt_rate + backlog_output_rate
    mean_completion_s = statistics.fmean([reply.completion_s for reply in ended_within] or [0])
    return Point(
        load=load,
        requests=len(counted),
        refused=endings["refused"],
        failed=endings["failed"],
        cut_off=endings["cut off"],
        good_share=good / len(counted) if counted else None,
        missed=dict(Counter(target for reply in served for target in reply.missed(slo))),
        requests_per_s=len(ended_within) / seconds,
        goodput_per_s=good / seconds,
        output_tokens_per_s=output_rate,
        tokens_per_s=prompt_rate + output_rate,
        backlog_tokens_per_s=backlog_rate,
        **_latencies(served),
        ttft_target_s=_first_token_target_s(served, slo),
        worst_gap_s=max((reply.max_gap_s for reply in served), default=None),
        slowdown=percentile(alone.slowdowns(served), 50),
        resident=_mean_open(recording),
        resident_by_littles_law=resident(len(ended_within) / seconds, mean_completion_s),
        **_memory(recording.statuses),
        cost_per_million_tokens=cost_per_million(price, prompt_rate + output_rate + backlog_rate),
        cost_per_million_output_tokens=cost_per_million(price, output_rate + backlog_output_rate),
        generator_delay_s=recording.generator_delay_s,
        error=max(errors, key=errors.__getitem__, default=""),
    )


def _latencies(served: list[Reply]) -> dict[str, Any]:
    streams = [reply for reply in served if len(reply.token_times) > 1]
    samples = {
        "ttft": [reply.ttft_s for reply in served],
        "tpot": [reply.tpot_s for reply in streams],
        "max_gap": [reply.max_gap_s for reply in streams],
        "completion": [reply.completion_s for reply in served],
    }
    fields: dict[str, Any] = {"too_few_samples": []}
    for name, ranks in PERCENTILES.items():
        for rank in ranks:
            fields[f"{name}_p{rank}_s"] = percentile(samples[name], rank)
            if not has_enough_samples(len(samples[name]), rank):
                fields["too_few_samples"].append(f"{name}_p{rank}_s")
    return fields


def _first_token_target_s(served: list[Reply], slo: Slo) -> float | None:
    if not served or slo.ttft_s == math.inf:
        return None
    targets_s = [slo.first_token_s(reply.prompt_tokens) for reply in served]
    return enforced_target_s([reply.ttft_s for reply in served], targets_s, 95)


def _token_rates(replies: list[Reply], recording: Recording) -> tuple[float, float]:
    """Prompt and output tokens a second. A prompt counts when its first token comes."""
    prompt_tokens = output_tokens = 0.0
    for reply in replies:
        if times := reply.token_times:
            prompt_tokens += reply.prompt_tokens * recording.holds(times[0])
            output_tokens += reply.output_tokens * sum(map(recording.holds, times)) / len(times)
    return prompt_tokens / recording.seconds, output_tokens / recording.seconds


def _mean_open(recording: Recording) -> float:
    overlaps_s = (
        min(reply.ended_at_s, recording.end_s) - max(reply.call.at_s, recording.start_s)
        for reply in recording.replies
        if reply.is_served
    )
    return sum(max(overlap_s, 0) for overlap_s in overlaps_s) / recording.seconds


def _memory(statuses: list[dict[str, Any]]) -> dict[str, Any]:
    workers = [worker for status in statuses for worker in status["workers"]]
    at_start = {worker["id"]: worker["preemptions"] for worker in reversed(workers)}
    at_end = {worker["id"]: worker["preemptions"] for worker in workers}
    shares = (worker["kv_blocks_used"] / worker["kv_blocks_total"] for worker in workers)
    return {
        "peak_kv_share": max(shares, default=None),
        "preemptions": sum(at_end.values()) - sum(at_start.values()) if workers else None,
    }

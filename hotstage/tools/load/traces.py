"""Recorded traffic: Azure's and Mooncake's public traces, and Hotstage's own request log."""

import bisect
import statistics
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hotstage.config.policy.types import INTERACTIVE, Policy
from hotstage.errors import SetupError
from hotstage.router.observability.request_log import FORMAT_VERSION
from hotstage.router.scheduling.outcome import FINISHED
from hotstage.tools.load import columns
from hotstage.tools.load.calls import Call
from hotstage.tools.load.prefixes import with_shared_prefixes
from hotstage.tools.load.rows import (
    FileRow,
    RowError,
    is_json,
    json_rows,
    plain_name,
    read_text,
    table_rows,
)

MOONCAKE_PART_TOKENS = 512
MAX_TOKENS = 10_000_000


class Format(NamedTuple):
    """A trace format, as the names of its columns."""

    time: str
    prompt: str
    output: str


AZURE = Format("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE = Format("timestamp", "input_length", "output_length")
REQUEST_LOG = Format("arrived_at", "prompt_tokens", "output_tokens")
FORMATS = (AZURE, MOONCAKE, REQUEST_LOG)


def read_trace(path: Path, policy: Policy) -> list[Call]:
    """A trace's calls in order of arrival, the first at time 0."""
    text = read_text(path)
    if is_json(text):
        rows = json_rows(text, path)
    else:
        rows = table_rows(text, path, lambda names: _format_with(names) is not None)
    layout = _format_with({name for row in rows for name in row.cells})
    if layout is None:
        known = " or ".join(f"({', '.join(layout)})" for layout in FORMATS)
        raise SetupError(f"{path} has no requests with the fields {known}. Check the names.")
    try:
        calls = _calls(rows, layout)
        if layout is REQUEST_LOG:
            calls = _as_logged(calls, rows, policy)
    except RowError as error:
        raise SetupError(f"{path}, {error}") from None
    if not calls:
        raise SetupError(f"{path} has no request that got a whole answer. Log some first.")
    return starting_at_zero(sorted(calls, key=lambda call: call.at_s))


def starting_at_zero(calls: list[Call]) -> list[Call]:
    return [replace(call, at_s=round(call.at_s - calls[0].at_s, 6)) for call in calls]


def span_s(calls: list[Call]) -> float:
    """The time that the calls cover, plus one mean gap, so that their count over it is the rate."""
    return calls[-1].at_s * len(calls) / max(len(calls) - 1, 1)


def at_rate(calls: list[Call], rate: float) -> list[Call]:
    """The calls at this mean rate. Time is stretched evenly, so bursts keep their shape."""
    if calls[-1].at_s == 0:
        raise SetupError("The trace's requests all have one time, so it has no rate to scale.")
    stretch = len(calls) / span_s(calls) / rate
    return [replace(call, at_s=call.at_s * stretch) for call in calls]


def with_lengths_scaled(calls: list[Call], factor: float) -> list[Call]:
    def scaled(tokens: int) -> int:
        return max(round(tokens * factor), 1)

    return [
        replace(
            call,
            prompt_tokens=scaled(call.prompt_tokens),
            output_tokens=scaled(call.output_tokens),
            part_tokens=scaled(call.part_tokens),
        )
        for call in calls
    ]


def busiest(calls: list[Call], seconds: float, max_context: int | None = None) -> list[Call]:
    """The calls of the `seconds` with the most tokens. Those beyond the context do not count."""
    context = max_context or MAX_TOKENS
    times = [call.at_s for call in calls]
    tokens_before = [0]
    for call in calls:
        tokens = min(call.prompt_tokens + call.output_tokens, context)
        tokens_before.append(tokens_before[-1] + (tokens if call.prompt_tokens < context else 0))
    ends = [bisect.bisect_left(times, time + seconds) for time in times]
    first = max(range(len(calls)), key=lambda i: tokens_before[ends[i]] - tokens_before[i])
    return starting_at_zero(calls[first : ends[first]])


def _format_with(names: Collection[str]) -> Format | None:
    return next((f for f in FORMATS if all(plain_name(name) in names for name in f)), None)


def _calls(rows: list[FileRow], layout: Format) -> list[Call]:
    read_times = columns.milliseconds if layout is MOONCAKE else columns.dates
    times = read_times(rows, layout.time)
    prompts = columns.whole_numbers(rows, layout.prompt)
    outputs = columns.whole_numbers(rows, layout.output)
    calls = []
    for row, at_s, prompt_tokens, output_tokens in zip(rows, times, prompts, outputs, strict=True):
        if prompt_tokens + output_tokens > MAX_TOKENS:
            raise RowError(row, f"a request of over {MAX_TOKENS:,} tokens. Check its lengths.")
        call = Call(
            at_s=at_s,
            prompt_tokens=max(prompt_tokens, 1),
            output_tokens=max(output_tokens, 1),
            sends_max_tokens=False,
            part_ids=_part_ids(row),
            part_tokens=MOONCAKE_PART_TOKENS,
        )
        calls.append(call)
    return calls


def _part_ids(row: FileRow) -> tuple[int, ...]:
    listed = str(row.cells.get("hashids") or "").strip("[]").replace(",", " ").split()
    if not all(part_id.isdecimal() for part_id in listed):
        raise RowError(row, "hash_ids must be a list of whole numbers, such as [0, 1, 2].")
    return tuple(map(int, listed))


def _as_logged(calls: list[Call], rows: list[FileRow], policy: Policy) -> list[Call]:
    """Adds the log's routes and tenants. A refused or cut-off answer gets the usual length."""
    routes = [route.name for route in policy.all_routes()]
    outcomes = [str(row.cells.get("outcome", FINISHED[0])).lower() for row in rows]
    logged_tokens = columns.whole_numbers(rows, REQUEST_LOG.output)
    answered = [n for n, end in zip(logged_tokens, outcomes, strict=True) if n and end in FINISHED]
    if not answered:
        return []
    usual_tokens = statistics.median_low(answered)
    logged, cached_tokens = [], []
    for call, row, outcome, tokens in zip(calls, rows, outcomes, logged_tokens, strict=True):
        if str(row.cells.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise RowError(
                row, f"this is not version {FORMAT_VERSION} of the log. Update Hotstage."
            )
        if row.cells.get("embedded_inputs") or (outcome in FINISHED and tokens == 0):
            continue  # An embedding.
        names = (str(row.cells.get(field)).lower() for field in ("route", "class"))
        logged_call = replace(
            call,
            output_tokens=tokens if outcome in FINISHED else max(tokens, usual_tokens),
            route=next((name for name in names if name in routes), INTERACTIVE),
            tenant=str(row.cells.get("tenant") or call.tenant),
        )
        logged.append(logged_call)
        cached_tokens.append(_cached_tokens(row))
    return with_shared_prefixes(logged, cached_tokens)


def _cached_tokens(row: FileRow) -> int:
    """A line's cached tokens, or 0 in a log from an earlier release."""
    if row.cells.get("cachedtokens") in (None, ""):
        return 0
    return columns.whole_numbers([row], "cached_tokens")[0]

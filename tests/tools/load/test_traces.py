import json

import pytest

from hotstage.config.policy.types import Policy, Route
from hotstage.errors import SetupError
from hotstage.tools.load.made_up import made_up_prompt
from hotstage.tools.load.prompts import read_prompts
from hotstage.tools.load.traces import at_rate, busiest, read_trace, span_s, with_lengths_scaled
from tests.support.needs import data_file

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2023-11-16 23:59:58.5000000,374,44\n2023-11-17 00:00:01.0000000,1020,1000\n"


@pytest.fixture
def read(tmp_path):
    def read(content, reader=lambda path: read_trace(path, Policy(routes=(Route(name="voice"),)))):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


def shapes(calls):
    return [(call.at_s, call.prompt_tokens, call.output_tokens) for call in calls]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").lower(),
        "Chat traffic, November\n\n" + CLEAN.replace("\n", "\n,,\n"),
        "sep=;\nTime Stamp;Context tokens;generated_tokens\n"
        "16.11.2023 23:59:58,5;374;44\n17.11.2023 00:00:01,0;1.020;1.000\n",
        HEADER + '11/16/23 11:59:58.5 PM,374.00,44\n11/17/23 12:00:01 AM,"1,020","1,000"\n',
        HEADER + "2023-11-17T01:00:01+01:00,1020.000,1000\n2023-11-16T23:59:58.5Z,374.000,44\n",
        '{"timestamp": 1000, "input_length": 374, "output_length": 44}\n\n'
        '{"timestamp": 3500.0, "input_length": "1020", "output_length": 1000}',
    ],
    ids=["clean", "windows", "tabs", "title", "german", "american", "unsorted", "mooncake"],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert shapes(read(content)) == [(0, 374, 44), (2.5, 1020, 1000)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "15:46.7,374,44", "line 2: TIMESTAMP '15:46.7' lacks its date or its seconds"),
        (HEADER + "11/16/2023 18:15,374,44", "lacks its date or its seconds"),
        (HEADER + "45246.76095,374,44", "lacks its date or its seconds"),
        (HEADER + "1/2/2024 23:59:59,1,1\n2/2/2024 0:00:01,1,1", "line 3: .* could be the month"),
        (CLEAN.replace("374", "37.4"), "line 2: ContextTokens is '37.4'"),
        (CLEAN.replace("374", "-1"), "line 2: ContextTokens is '-1'"),
        (CLEAN.replace(",44", ","), "line 2: GeneratedTokens is missing"),
        (CLEAN.replace("1020", "1,020"), "line 3: it has more cells than the header"),
        (CLEAN.replace("Context", "Prompt"), "no requests with the fields"),
        (CLEAN.encode("utf-16"), "not text in UTF-8"),
        ('{"timestamp": 0, "input_length"', "line 1: not a whole JSON object"),
        ("", "no requests"),
    ],
)
def test_a_trace_that_cannot_be_trusted_names_the_cause(read, content, message):
    with pytest.raises(SetupError, match=message):
        read(content)


def test_the_request_log_keeps_its_routes_and_the_demand_that_was_refused(read):
    def line(second, route, traffic_class, outcome, output_tokens):
        fields = {"version": 1, "arrived_at": f"2026-01-01T00:00:0{second}.000+00:00"}
        fields |= {"route": route, "class": traffic_class, "tenant": "acme", "outcome": outcome}
        return json.dumps(fields | {"prompt_tokens": 9, "output_tokens": output_tokens})

    lines = [
        line(2, "voice", "interactive", "stop", 30),
        line(1, "removed", "batch", "refused", 0),
        line(3, "batch", "batch", "stop", 0),
    ]
    calls = read("\n".join(lines))
    assert shapes(calls) == [(0, 9, 30), (1, 9, 30)]
    assert [(call.route, call.tenant) for call in calls] == [("batch", "acme"), ("voice", "acme")]
    with pytest.raises(SetupError, match="not version 1"):
        read(lines[0].replace('"version": 1', '"version": 2'))


def test_the_public_traces_have_their_published_sizes():
    azure = read_trace(data_file("traces/AzureLLMInferenceTrace_conv.csv"), Policy())
    assert (len(azure), round(azure[-1].at_s / 60, 1)) == (19_366, 58.4)
    peak = busiest(azure, 600)
    assert peak[-1].at_s < 600
    assert len(peak) > 1.2 * 600 * len(azure) / span_s(azure)
    mooncake = read_trace(data_file("traces/mooncake_synthetic_trace.jsonl"), Policy())
    assert (len(mooncake), max(call.prompt_tokens for call in mooncake)) == (3993, 191_378)


def test_scaling_keeps_a_traces_shape_and_its_shared_prefixes(read):
    rows = [(0, [7, 8]), (1000, [7, 9]), (4000, [1, 2])]
    lines = [
        json.dumps({"timestamp": at, "input_length": 1024, "output_length": 8, "hash_ids": ids})
        for at, ids in rows
    ]
    calls = with_lengths_scaled(at_rate(read("\n".join(lines)), rate=1), 1 / 16)
    assert shapes(calls) == [(0, 64, 1), (0.5, 64, 1), (2, 64, 1)]
    first, second, third = (made_up_prompt(call, 64, range(100), "salt") for call in calls)
    assert first[:32] == second[:32] != third[:32]
    assert first[32:] != second[32:]
    assert made_up_prompt(calls[0], 64, range(100), "another")[:32] != first[:32]


def test_prompts_come_as_text_or_messages(read):
    system = {"role": "system", "content": "Be brief."}
    lines = [{"Prompt": "Hi", "max_tokens": 5}, {"messages": [system]}, {"turns": ["A", "B"]}]
    calls = read("\n".join(map(json.dumps, lines)), read_prompts)
    seen = [(call.messages[0]["content"], call.output_tokens) for call in calls]
    assert seen == [("Hi", 5), ("Be brief.", 64), ("A", 64)]
    with pytest.raises(SetupError, match="line 1: it has no prompt"):
        read('{"text": "Hi"}', read_prompts)

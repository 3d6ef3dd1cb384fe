import pytest

from benchmarks import peers
from hotstage.errors import SetupError
from hotstage.tools.load.calls import Call, Reply


def reply(token_times, output_tokens):
    return Reply(
        call=Call(at_s=0, prompt_tokens=1, output_tokens=output_tokens),
        token_times=token_times,
        prompt_tokens=1,
        output_tokens=output_tokens,
        ended_at_s=token_times[-1],
        ending="finished",
    )


def test_a_decode_rate_counts_only_the_time_when_every_sequence_decodes():
    early, late_and_in_pairs = reply([0, 1, 2, 3, 4], 5), reply([2, 3, 4, 9], 8)
    assert peers.rate_while_all_decode([early, late_and_in_pairs]) == 1 + 2


def test_a_peer_that_takes_sequences_in_turn_gets_no_figure():
    with pytest.raises(SetupError, match="more slots"):
        peers.rate_while_all_decode([reply([0, 1], 2), reply([2, 3], 2)])

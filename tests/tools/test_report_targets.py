from hotstage.config.policy.types import Slo
from hotstage.tools.report.targets import in_words


def test_a_routes_targets_are_put_in_words():
    sentence = in_words("voice", Slo(ttft_s=0.2, completion_s=5))
    assert sentence == "The route voice needs 95% of requests within {ttft: 200ms, completion: 5s}."


def test_a_route_without_targets_needs_only_answers():
    sentence = in_words("bulk", Slo())
    assert sentence == "The route bulk needs 95% of requests answered, and has no targets."

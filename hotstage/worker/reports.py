"""A worker's news for its routers, gathered into one report for each."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

from hotstage.protos.worker_pb2 import Activity, Costs, Identity, Load, Meeting, Report, Token
from hotstage.scheduler.sequence import Sequence
from hotstage.slo.step_time import StepCosts
from hotstage.step import Sample
from hotstage.worker.events import Tell

ACTIVITY_INTERVAL_S = 0.5  # Of steps.


class Reports:
    def __init__(self) -> None:
        self._routers: set[int] = set()
        self._unsent: defaultdict[int, Report] = defaultdict(Report)
        self._told_load = Load()
        self._told_costs: StepCosts | None = None
        self._told_busy_s = 0.0

    def about(self, sequence: Sequence) -> Report:
        return self._unsent[sequence.router]

    def introduce(self, router: int, identity: Identity, proven_producers: Iterable[str]) -> None:
        self._routers.add(router)
        meetings = [Meeting(producer_id=producer_id) for producer_id in sorted(proven_producers)]
        self._unsent[router] = Report(identity=identity, meetings=meetings)
        self._told_costs = None

    def add_meeting(self, meeting: Meeting) -> None:
        for router in self._routers:
            self._unsent[router].meetings.append(meeting)

    def forget(self, router: int) -> None:
        self._routers.remove(router)
        self._unsent.pop(router, None)

    def add_token(self, sequence: Sequence, sample: Sample, finish_reason: str, now: float) -> None:
        """The sample is the sequence's last token."""
        position = len(sequence.token_ids) - 1 - sequence.prompt_tokens
        token = self.about(sequence).tokens.add(
            request_id=sequence.key.request_id,
            attempt=sequence.key.attempt,
            position=position,
            id=sample.token_id,
            finish_reason=finish_reason,
        )
        if position == 0 and sequence.first_step_at is not None:
            token.prefill_s = now - sequence.first_step_at
            token.cached_tokens = sequence.cached_tokens
        if sample.logprob is not None:
            _note_logprobs(token, sample)
        if sequence.scores is not None:
            for score in sequence.scores:
                _note_logprobs(token.prompt.add(id=score.token_id), score)
            sequence.scores = None

    def send(self, load: Load, costs: StepCosts, activity: Activity) -> list[Tell]:
        """Every router hears of a change in the worker's state; only its own, of a request."""
        for_all = Report()
        if costs is not self._told_costs:
            for_all.costs.CopyFrom(Costs(**asdict(costs)))
        untold_s = activity.busy_s - self._told_busy_s
        if untold_s > (ACTIVITY_INTERVAL_S if load.running else 0):
            for_all.activity.CopyFrom(activity)
            self._told_busy_s = activity.busy_s
        concerns_all = for_all.ByteSize() or load != self._told_load
        for_all.load.CopyFrom(load)
        tells = []
        for router in sorted(self._routers if concerns_all else self._unsent):
            self._unsent[router].MergeFrom(for_all)
            tells.append(Tell(router, self._unsent[router]))
        self._told_load, self._told_costs = load, costs
        self._unsent.clear()
        return tells


def _note_logprobs(token: Token, sample: Sample) -> None:
    token.logprob = sample.logprob or 0.0
    token.top_ids.extend(sample.top_ids)
    token.top_logprobs.extend(sample.top_logprobs)

"""A worker's logic: `handle(event, now)` returns actions, and does no I/O.

Both roles run this same core. What a worker does with a request is set by its `Run` message:
compute the prompt and offer the KV, pull the KV and decode, or do it all.
"""

import math
from collections import defaultdict
from dataclasses import asdict

from hotstage.core.blocks import BlockPool, blocks_for
from hotstage.core.sequence import Key, Sequence, Stage
from hotstage.core.step import Sample
from hotstage.core.step_time import StepTimeModel
from hotstage.kv_transfer.handoff import (
    Holder,
    PullFailed,
    PullSucceeded,
    ReadEnded,
    ReadRequested,
    Receiver,
)
from hotstage.kv_transfer.layout import KVLayout
from hotstage.protos.worker_pb2 import (
    Address,
    Command,
    Costs,
    Identity,
    Proceed,
    Report,
    Run,
    Token,
)
from hotstage.worker.events import (
    Action,
    Commanded,
    Compile,
    Compiled,
    CompileFailed,
    Event,
    LayersStored,
    RouterJoined,
    RouterLeft,
    StepDone,
    Submit,
    Tell,
    WakeAt,
    Woken,
)
from hotstage.worker.flight import Flight
from hotstage.worker.scheduler import Scheduler

# Sending layers early costs a wake-up on both sides, which less KV than this does not repay.
MIN_SEND_BYTES = 1 << 20


class WorkerCore:
    def __init__(
        self,
        *,
        identity: Identity,
        address: Address,
        model: StepTimeModel,
        layout: KVLayout,
        kv_blocks: int,
        draft_cost: float = 0.0,
    ) -> None:
        self.pool = BlockPool(kv_blocks)
        self.scheduler = Scheduler(self.pool, model, draft_cost)
        self.holder = Holder(address, layout, self.pool)
        self.receiver = Receiver(self.pool)
        self._identity = identity
        self._layout = layout
        self._model = model
        self._routers: set[int] = set()
        self._reported_load = self.scheduler.load()
        self._reported_costs = model.costs
        self._wake_at = math.inf
        self._must_report = False
        self._actions: list[Action] = []
        self._reports: defaultdict[int, Report] = defaultdict(Report)  # Unsent, by router.

    def handle(self, event: Event, now: float) -> list[Action]:
        # News that nobody waits for rides along with the report at the end of the step.
        self._must_report = isinstance(event, StepDone) or not self.scheduler.in_flight
        self._apply(event, now)
        self._start_work(now)
        if self._must_report:
            self._send_reports()
        actions, self._actions = self._actions, []
        return actions

    def _apply(self, event: Event, now: float) -> None:
        match event:
            case StepDone(samples):
                self._layers_stored(self._layout.layers)
                for sequence, sample in self.scheduler.collect(samples, now):
                    if sample is None:
                        progress = self._reports[sequence.router].progress
                        progress.add(**sequence.key._asdict(), tokens=sequence.computed)
                    else:
                        self._take(sequence, sample, now)
            case LayersStored(layers):
                self._layers_stored(layers)
            case Commanded(router, command):
                self._obey(command, router, now)
            case Compiled() | CompileFailed():
                self._compile_ended(event)
            case ReadRequested(read_id, request):
                self._actions += self.holder.begin_read(read_id, request)
            case ReadEnded(read_id):
                self.holder.end_read(read_id)
            case PullSucceeded() | PullFailed():
                self._pull_ended(event, now)
            case RouterJoined(router):
                self._routers.add(router)
                costs = Costs(**asdict(self._model.costs))
                self._reports[router] = Report(identity=self._identity, costs=costs)
                self._must_report = True
            case RouterLeft(router):
                self._routers.remove(router)
                self._reports.pop(router, None)
                self._drop_work_of(router)
            case Woken():
                self._wake_at = math.inf

    def _obey(self, command: Command, router: int, now: float) -> None:
        match command.WhichOneof("kind"):
            case "run":
                self._accept(command.run, router, now)
            case "proceed":
                self._proceed(command.proceed, now)
            case "cancel":
                self._drop(Key.of(command.cancel))
            case "configure":
                self.scheduler.configure(command.configure)

    def _accept(self, run: Run, router: int, now: float) -> None:
        sequence = Sequence(run, router, now)
        if objection := self.scheduler.objection(sequence):
            self._report_failure(sequence, objection)
            return
        self.scheduler.add(sequence)
        if sequence.steering and sequence.steering.grammar:
            output_ids = list(run.output_ids)
            self._actions.append(Compile(sequence.key, sequence.steering.grammar, output_ids))

    def _report_failure(
        self, sequence: Sequence, reason: str, *, is_grammars_fault: bool = False
    ) -> None:
        self._reports[sequence.router].failures.add(
            **sequence.key._asdict(), reason=reason, is_grammars_fault=is_grammars_fault
        )
        self._must_report = True

    def _compile_ended(self, outcome: Compiled | CompileFailed) -> None:
        sequence = self.scheduler.sequences.get(outcome.key)
        if sequence is None or sequence.steering is None:
            return  # It was cancelled.
        if isinstance(outcome, CompileFailed):
            self._report_failure(sequence, f"its grammar was not compiled: {outcome.reason}")
            self._drop(sequence.key)
        else:
            sequence.steering.matcher = outcome.matcher

    def _proceed(self, proceed: Proceed, now: float) -> None:
        if sequence := self.scheduler.sequences.get(Key.of(proceed)):
            sequence.append(proceed.token_id, now)
            self._commit_if_ready(sequence, now)

    def _pull_ended(self, outcome: PullSucceeded | PullFailed, now: float) -> None:
        self.receiver.end(outcome.key)
        sequence = self.scheduler.sequences.get(outcome.key)
        if sequence is None:
            return  # It was cancelled.
        if isinstance(outcome, PullFailed):
            self._report_failure(sequence, f"its KV did not arrive: {outcome.reason}")
            self.scheduler.end(sequence)
        else:
            sequence.stage = Stage.PULLED
            sequence.transport, sequence.moving_s = outcome.transport, outcome.moving_s
            self._commit_if_ready(sequence, now)

    def _commit_if_ready(self, sequence: Sequence, now: float) -> None:
        """It takes both the KV and the token after it, which may come in either order."""
        if sequence.stage is not Stage.PULLED or sequence.source is None:
            return
        pulled = sequence.source.tokens
        if len(sequence.token_ids) > pulled:
            blocks = blocks_for(pulled) - sequence.published_blocks
            sequence.stage = Stage.RUNNING
            sequence.computed = pulled
            sequence.publish_to(self.pool)
            first_token_at = sequence.ticket.last_token_at
            self._reports[sequence.router].commits.add(
                **sequence.key._asdict(),
                size_bytes=self._layout.size_bytes(blocks),
                transport=sequence.transport,
                moving_s=sequence.moving_s,
                delay_s=now - first_token_at,
                copy_s=now - max(first_token_at, sequence.admitted_at),
            )

    def _take(self, sequence: Sequence, sample: Sample, now: float) -> None:
        if sequence.steering and (error := sequence.steering.errors.get(len(sequence.token_ids))):
            self._report_failure(sequence, error, is_grammars_fault=True)
            self.scheduler.end(sequence)
            return
        position = len(sequence.token_ids) - sequence.prompt_tokens
        finish_reason = sequence.append(sample.token_id, now)
        token = self._reports[sequence.router].tokens.add(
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
        if finish_reason or sequence.hand_off:
            self.scheduler.end(sequence)

    def _layers_stored(self, layers: int) -> None:
        if not self.holder.leases:
            return
        for sequence, span in self.scheduler.in_flight[0].spans:
            if sequence.hand_off and span.sampling is not None:
                self._actions += self.holder.layers_stored(sequence.key, layers)

    def _drop(self, key: Key) -> None:
        if sequence := self.scheduler.sequences.get(key):
            self.scheduler.end(sequence)
        self._actions += self.holder.withdraw(key)
        self._actions += self.receiver.stop(key)

    def _drop_work_of(self, router: int) -> None:
        owners = {key: lease.router for key, lease in self.holder.leases.items()}
        owners |= {key: sequence.router for key, sequence in self.scheduler.sequences.items()}
        for key, owner in owners.items():
            if owner == router:
                self._drop(key)

    def _start_work(self, now: float) -> None:
        while True:
            for sequence in self.scheduler.admit(now):
                if sequence.source is not None:
                    cached = sequence.published_blocks
                    blocks = sequence.blocks[cached : blocks_for(sequence.source.tokens)]
                    self._actions += self.receiver.start(sequence.source, blocks)
            flight = self.scheduler.next_step(now)
            if flight is None:
                break
            self._submit(flight)
        if self.scheduler.due_at < self._wake_at:
            self._wake_at = self.scheduler.due_at
            self._actions.append(WakeAt(self._wake_at))

    def _submit(self, flight: Flight) -> None:
        most_blocks = 0
        for sequence, span in flight.spans:
            completes_prompt = sequence.hand_off and span.sampling is not None
            if completes_prompt and sequence.final_length < sequence.max_length:
                offer = self.holder.offer(
                    sequence.key, sequence.router, sequence.computed, sequence.blocks
                )
                self._reports[sequence.router].offers.append(offer)
                self._must_report = True
                most_blocks = max(most_blocks, len(sequence.blocks))
        layer_bytes = most_blocks * self._layout.block_bytes
        layers_per_report = math.ceil(MIN_SEND_BYTES / layer_bytes) if layer_bytes else 0
        self._actions.append(Submit(flight.step(layers_per_report)))

    def _send_reports(self) -> None:
        load = self.scheduler.load()
        if self._model.costs is not self._reported_costs:
            self._reported_costs = self._model.costs
            for router in self._routers:
                self._reports[router].costs.CopyFrom(Costs(**asdict(self._model.costs)))
        audience = self._routers if load != self._reported_load else self._reports.keys()
        for router in sorted(audience):
            self._reports[router].load.CopyFrom(load)
            self._actions.append(Tell(router, self._reports[router]))
        self._reported_load = load
        self._reports.clear()


def _note_logprobs(token: Token, sample: Sample) -> None:
    token.logprob = sample.logprob or 0.0
    token.top_ids.extend(sample.top_ids)
    token.top_logprobs.extend(sample.top_logprobs)

"""A worker's logic: `handle(event, now)` returns actions, and does no I/O.

Both roles run this same core. What a worker does with a request is set by its `Run` message:
compute the prompt and offer the KV, pull the KV and decode, or do it all.
"""

import math
from collections import defaultdict

from hotstage.core.blocks import BlockPool, blocks_for
from hotstage.core.sequence import Key, Sequence, Stage
from hotstage.core.step import Sample, Step
from hotstage.kv_transfer.handoff import (
    Holder,
    PullFailed,
    PullSucceeded,
    ReadEnded,
    ReadRequested,
    Receiver,
)
from hotstage.kv_transfer.layout import KVLayout
from hotstage.policy.types import Batching
from hotstage.protos.worker_pb2 import Address, Command, Identity, Proceed, Report, Run
from hotstage.worker.events import (
    Action,
    Commanded,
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
from hotstage.worker.scheduler import Scheduled, Scheduler

# Sending layers early costs a wake-up on both sides, which less KV than this does not repay.
MIN_SEND_BYTES = 1 << 20


class WorkerCore:
    def __init__(
        self,
        *,
        identity: Identity,
        address: Address,
        classes: dict[str, Batching],
        layout: KVLayout,
        kv_blocks: int,
    ) -> None:
        self.pool = BlockPool(kv_blocks)
        self.scheduler = Scheduler(classes, self.pool)
        self.holder = Holder(address, layout, self.pool)
        self.receiver = Receiver(self.pool)
        self._identity = identity
        self._layout = layout
        self._routers: set[int] = set()
        self._reported_load = self.scheduler.load()
        self._wake_at = math.inf
        self._actions: list[Action] = []
        self._reports: defaultdict[int, Report] = defaultdict(Report)  # Unsent, by router.

    def handle(self, event: Event, now: float) -> list[Action]:
        was_stepping = bool(self.scheduler.in_flight)
        self._apply(event, now)
        self._start_work(now)
        # News that nobody waits for rides along with the report at the end of the step.
        if not was_stepping or isinstance(event, StepDone) or self._has_urgent_news():
            self._send_reports()
        actions, self._actions = self._actions, []
        return actions

    def _apply(self, event: Event, now: float) -> None:
        match event:
            case StepDone(samples):
                self._layers_stored(self._layout.layers)
                for sequence, sample in self.scheduler.collect(samples):
                    self._take(sequence, sample)
            case LayersStored(layers):
                self._layers_stored(layers)
            case Commanded(router, command):
                self._obey(command, router, now)
            case ReadRequested(read_id, request):
                self._actions += self.holder.begin_read(read_id, request)
            case ReadEnded(read_id):
                self.holder.end_read(read_id)
            case PullSucceeded() | PullFailed():
                self._pull_ended(event)
            case RouterJoined(router):
                self._routers.add(router)
                self._reports[router].identity.CopyFrom(self._identity)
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
                self._proceed(command.proceed)
            case "cancel":
                self._drop(Key.of(command.cancel))

    def _accept(self, run: Run, router: int, now: float) -> None:
        sequence = Sequence(run, router, now)
        if objection := self.scheduler.objection(sequence):
            self._reports[router].failures.add(**sequence.key._asdict(), reason=objection)
        else:
            self.scheduler.add(sequence)

    def _proceed(self, proceed: Proceed) -> None:
        if sequence := self.scheduler.sequences.get(Key.of(proceed)):
            sequence.token_ids.append(proceed.token_id)
            self._commit_if_ready(sequence)

    def _pull_ended(self, outcome: PullSucceeded | PullFailed) -> None:
        self.receiver.end(outcome.key)
        sequence = self.scheduler.sequences.get(outcome.key)
        if sequence is None:
            return  # It was cancelled.
        if isinstance(outcome, PullFailed):
            reason = f"its KV did not arrive: {outcome.reason}"
            self._reports[sequence.router].failures.add(**outcome.key._asdict(), reason=reason)
            self.scheduler.end(sequence)
        else:
            sequence.stage = Stage.PULLED
            sequence.transport = outcome.transport
            self._commit_if_ready(sequence)

    def _commit_if_ready(self, sequence: Sequence) -> None:
        """It takes both the KV and the token after it, which may come in either order."""
        if sequence.stage is not Stage.PULLED or sequence.source is None:
            return
        pulled = sequence.source.tokens
        if len(sequence.token_ids) > pulled:
            sequence.stage = Stage.RUNNING
            sequence.computed = pulled
            self._reports[sequence.router].commits.add(
                **sequence.key._asdict(),
                size_bytes=self._layout.size_bytes(blocks_for(pulled)),
                transport=sequence.transport,
            )

    def _take(self, sequence: Sequence, sample: Sample) -> None:
        position = len(sequence.token_ids) - sequence.prompt_tokens
        finish_reason = sequence.append(sample.token_id)
        token = self._reports[sequence.router].tokens.add(
            request_id=sequence.key.request_id,
            attempt=sequence.key.attempt,
            position=position,
            id=sample.token_id,
            finish_reason=finish_reason,
        )
        if sample.logprob is not None:
            token.logprob = sample.logprob
            token.top_ids.extend(sample.top_ids)
            token.top_logprobs.extend(sample.top_logprobs)
        if finish_reason or sequence.hand_off:
            self.scheduler.end(sequence)

    def _layers_stored(self, layers: int) -> None:
        if not self.holder.leases:
            return
        for sequence, span in self.scheduler.in_flight[0]:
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
            for sequence in self.scheduler.admit():
                if sequence.source is not None:
                    blocks = sequence.blocks[: blocks_for(sequence.source.tokens)]
                    self._actions += self.receiver.start(sequence.source, blocks)
            scheduled = self.scheduler.next_step(now)
            if not scheduled:
                break
            self._submit(scheduled)
        if self.scheduler.due_at < self._wake_at:
            self._wake_at = self.scheduler.due_at
            self._actions.append(WakeAt(self._wake_at))

    def _submit(self, scheduled: Scheduled) -> None:
        most_blocks = 0
        for sequence, span in scheduled:
            completes_prompt = sequence.hand_off and span.sampling is not None
            if completes_prompt and sequence.final_length < sequence.max_length:
                offer = self.holder.offer(
                    sequence.key, sequence.router, sequence.computed, sequence.blocks
                )
                self._reports[sequence.router].offers.append(offer)
                most_blocks = max(most_blocks, len(sequence.blocks))
        layer_bytes = most_blocks * self._layout.block_bytes
        layers_per_report = math.ceil(MIN_SEND_BYTES / layer_bytes) if layer_bytes else 0
        step = Step(spans=[span for _, span in scheduled], layers_per_report=layers_per_report)
        self._actions.append(Submit(step))

    def _has_urgent_news(self) -> bool:
        reports = self._reports.values()
        return any(r.offers or r.failures or r.HasField("identity") for r in reports)

    def _send_reports(self) -> None:
        load = self.scheduler.load()
        audience = self._routers if load != self._reported_load else self._reports.keys()
        for router in sorted(audience):
            self._reports[router].load.CopyFrom(load)
            self._actions.append(Tell(router, self._reports[router]))
        self._reported_load = load
        self._reports.clear()

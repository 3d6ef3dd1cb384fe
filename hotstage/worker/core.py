"""A worker's logic: `handle(event, now)` returns actions, and does no I/O.

Both roles run this same core. What a worker does with a request is set by its `Run` message:
compute the prompt and offer the KV, pull the KV and decode, or do it all.
"""

import math

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.kv_cache.spec import KVFootprint, reusable_tokens
from hotstage.kv_transfer.handoff import (
    Consumer,
    MeetPeer,
    PeerMet,
    Producer,
    PullFailed,
    PullSucceeded,
    ReadEnded,
    ReadRequested,
)
from hotstage.kv_transfer.layout import KVLayout
from hotstage.protos.worker_pb2 import (
    Address,
    Command,
    Commit,
    Identity,
    Meeting,
    Proceed,
    Run,
    Share,
)
from hotstage.scheduler.in_flight import InFlightBatch
from hotstage.scheduler.scheduler import Scheduler
from hotstage.scheduler.sequence import Key, Sequence, Stage
from hotstage.slo.step_time import StepTimeModel
from hotstage.step import Sample
from hotstage.worker.events import (
    Action,
    Commanded,
    Compile,
    Compiled,
    CompileFailed,
    Event,
    LayersStored,
    Leaving,
    RouterJoined,
    RouterLeft,
    StepDone,
    Submit,
    WakeAt,
    Woken,
)
from hotstage.worker.reports import Reports

# Sending layers early costs a wake-up on both sides, which less KV than this does not repay.
MIN_SEND_BYTES = 1 << 20


class WorkerCore:
    def __init__(
        self,
        *,
        identity: Identity,
        model: StepTimeModel,
        layout: KVLayout,
        kv_blocks: int,
        draft_cost: float = 0.0,
    ) -> None:
        self.cache = KVCacheManager(KVFootprint(layout.windows), kv_blocks)
        self.scheduler = Scheduler(self.cache, model, draft_cost)
        self.producer = Producer(identity.kv_address, layout, self.cache)
        self.consumer = Consumer(self.cache)
        self._identity = identity
        self._layout = layout
        self._model = model
        self._is_draining = self._is_leaving = False
        self._demands: dict[int, float] = {}  # By router.
        self._wake_at = math.inf
        self._must_report = False
        self._actions: list[Action] = []
        self._reports = Reports()

    @property
    def demand(self) -> float | None:
        """How many workers its pool needs, by all the routers that have said."""
        return sum(self._demands.values()) if self._demands else None

    @property
    def is_empty(self) -> bool:
        return not (self.scheduler.sequences or self.cache.used_blocks)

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
                        progress = self._reports.about(sequence).progress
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
                self._actions += self.producer.begin_read(read_id, request)
            case ReadEnded(read_id):
                self.producer.end_read(read_id)
            case PullSucceeded() | PullFailed():
                self._pull_ended(event, now)
            case PeerMet(meeting):
                self._note_meeting(meeting)
            case RouterJoined(router):
                self._reports.introduce(router, self._identity, self.consumer.proven_producers)
                self._must_report = True
            case RouterLeft(router):
                self._reports.forget(router)
                self._demands.pop(router, None)
                self._drop_work_of(router)
            case Leaving():
                self._is_leaving = self._must_report = True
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
            case "share":
                self._share(command.share)
            case "drain":
                self._is_draining, self._must_report = command.drain, True
            case "demand":
                self._demands[router] = command.demand
            case "meet":
                self._meet(command.meet)

    def _meet(self, producer: Address) -> None:
        if producer.worker_id in self.consumer.proven_producers:
            self._note_meeting(Meeting(producer_id=producer.worker_id))
        else:
            self._actions.append(MeetPeer(producer))

    def _note_meeting(self, meeting: Meeting) -> None:
        self.consumer.note(meeting)
        self._reports.add_meeting(meeting)
        self._must_report = True

    def _accept(self, run: Run, router: int, now: float) -> None:
        sequence = Sequence(run, router, now)
        if objection := self.scheduler.objection(sequence):
            self._report_failure(sequence, objection)
            return
        self.scheduler.add(sequence)
        if sequence.processors and sequence.processors.grammar:
            output_ids = list(run.output_ids)
            self._actions.append(Compile(sequence.key, sequence.processors.grammar, output_ids))

    def _report_failure(
        self, sequence: Sequence, reason: str, *, is_grammars_fault: bool = False
    ) -> None:
        self._reports.about(sequence).failures.add(
            **sequence.key._asdict(), reason=reason, is_grammars_fault=is_grammars_fault
        )
        self._must_report = True

    def _compile_ended(self, outcome: Compiled | CompileFailed) -> None:
        sequence = self.scheduler.sequences.get(outcome.key)
        if sequence is None or sequence.processors is None:
            return  # It was cancelled.
        if isinstance(outcome, CompileFailed):
            self._report_failure(sequence, f"its grammar was not compiled: {outcome.reason}")
            self._drop(sequence.key)
        else:
            sequence.processors.matcher = outcome.matcher

    def _proceed(self, proceed: Proceed, now: float) -> None:
        if sequence := self.scheduler.sequences.get(Key.of(proceed)):
            sequence.append(proceed.token_id, now)
            self._commit_if_ready(sequence, now)

    def _pull_ended(self, outcome: PullSucceeded | PullFailed, now: float) -> None:
        manifest = self.consumer.end(outcome.key)
        sequence = self.scheduler.sequences.get(outcome.key)
        if sequence is None:
            return  # It was cancelled.
        if isinstance(outcome, PullFailed):
            self._report_failure(sequence, f"its KV did not arrive: {outcome.reason}")
            self.scheduler.end(sequence)
        else:
            sequence.stage = Stage.PULLED
            sequence.commit = Commit(
                **sequence.key._asdict(),
                size_bytes=self._layout.size_bytes(len(manifest)),
                transport=outcome.transport,
                moving_s=outcome.moving_s,
                is_fallback=outcome.is_fallback,
            )
            self._commit_if_ready(sequence, now)

    def _commit_if_ready(self, sequence: Sequence, now: float) -> None:
        """It takes both the KV and the token after it, which may come in either order."""
        commit = sequence.commit
        if commit is None or sequence.source is None:
            return
        pulled = sequence.source.tokens
        if len(sequence.token_ids) > pulled or sequence.only_pull:
            sequence.stage = Stage.PULLED if sequence.only_pull else Stage.RUNNING
            self._must_report |= sequence.only_pull
            sequence.computed = pulled
            self.cache.commit(sequence.table, pulled)
            first_token_at = sequence.deadlines.last_token_at
            commit.delay_s = now - first_token_at
            commit.copy_s = now - max(first_token_at, sequence.admitted_at)
            self._reports.about(sequence).commits.append(commit)

    def _take(self, sequence: Sequence, sample: Sample, now: float) -> None:
        if sequence.processors and (
            error := sequence.processors.errors.get(len(sequence.token_ids))
        ):
            self._report_failure(sequence, error, is_grammars_fault=True)
            self.scheduler.end(sequence)
            return
        finish_reason = sequence.append(sample.token_id, now)
        self._reports.add_token(sequence, sample, finish_reason, now)
        if finish_reason or sequence.hand_off:
            self.scheduler.end(sequence)
        elif sequence.share_as:
            self._offer_whole_blocks(sequence, sequence.share_as)

    def _share(self, share: Share) -> None:
        if sequence := self.scheduler.sequences.get(Key.of(share)):
            key = Key(share.request_id, share.offer_attempt)
            if sequence.stage is Stage.WAITING:
                self._offer_nothing(sequence, key)
            else:
                sequence.share_as = key

    def _offer_whole_blocks(self, sequence: Sequence, key: Key) -> None:
        """Just after a token, the KV of all before it is stored. No step writes a whole block."""
        sequence.share_as = None
        tokens = reusable_tokens(len(sequence.token_ids))
        if not tokens:
            self._offer_nothing(sequence, key)
            return
        offer = self.producer.offer(key, sequence.router, sequence.table, tokens)
        self._actions += self.producer.layers_stored(key, self._layout.layers)
        self._reports.about(sequence).offers.append(offer)

    def _offer_nothing(self, sequence: Sequence, key: Key) -> None:
        self._reports.about(sequence).offers.add(**key._asdict(), tokens=0)
        self._must_report = True

    def _layers_stored(self, layers: int) -> None:
        if not self.producer.leases:
            return
        for sequence, span in self.scheduler.in_flight[0].spans:
            if sequence.hand_off and span.sampling is not None:
                self._actions += self.producer.layers_stored(sequence.key, layers)

    def _drop(self, key: Key) -> None:
        if sequence := self.scheduler.sequences.get(key):
            self.scheduler.end(sequence)
        self._actions += self.producer.withdraw(key)
        self._actions += self.consumer.stop(key)

    def _drop_work_of(self, router: int) -> None:
        owners = {key: lease.router for key, lease in self.producer.leases.items()}
        owners |= {key: sequence.router for key, sequence in self.scheduler.sequences.items()}
        for key, owner in owners.items():
            if owner == router:
                self._drop(key)

    def _start_work(self, now: float) -> None:
        while True:
            for sequence in self.scheduler.admit(now):
                if sequence.source is not None:
                    self._actions += self.consumer.start(sequence.source, sequence.table)
            flight = self.scheduler.next_step(now)
            if flight is None:
                break
            self._submit(flight)
        if self.scheduler.due_at < self._wake_at:
            self._wake_at = self.scheduler.due_at
            self._actions.append(WakeAt(self._wake_at))

    def _submit(self, flight: InFlightBatch) -> None:
        most_blocks = 0
        for sequence, span in flight.spans:
            completes_prompt = sequence.hand_off and span.sampling is not None
            if completes_prompt and sequence.final_length < sequence.max_length:
                offer = self.producer.offer(
                    sequence.key, sequence.router, sequence.table, sequence.computed
                )
                self._reports.about(sequence).offers.append(offer)
                self._must_report = True
                most_blocks = max(most_blocks, len(self.producer.leases[sequence.key].manifest))
        layer_bytes = most_blocks * self._layout.block_bytes
        layers_per_report = math.ceil(MIN_SEND_BYTES / layer_bytes) if layer_bytes else 0
        if flight.on_trial:
            self._send_reports()  # First, since the step may be the end of this worker.
        self._actions.append(Submit(flight.step(layers_per_report)))

    def _send_reports(self) -> None:
        load = self.scheduler.load()
        load.draining = self._is_draining or self._is_leaving
        self._actions += self._reports.send(load, self._model.costs, self.scheduler.activity)

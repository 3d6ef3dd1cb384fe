"""The router's logic: `handle(event, now)` returns actions, and does no I/O.

A split request goes like this:

    router ── Run(hand_off) ─▶ prefill
    router ◀─ Offer ────────── prefill     the prompt's last step is under way
    router ── Run(source) ───▶ decode      which starts to pull the KV
    router ◀─ first Token ──── prefill
    router ── Proceed ───────▶ decode      unless that token ended the request
    router ◀─ Commit, Tokens ─ decode

The router keeps every token so far. If any of this fails, it starts a new attempt from those
tokens on a single worker.
"""

from collections import Counter
from dataclasses import dataclass, field

from hotstage.policy.types import DECODE, PREFILL, Placement
from hotstage.protos.worker_pb2 import Cancel, Command, Commit, Offer, Proceed, Report, Run, Token
from hotstage.router.events import (
    Abandoned,
    Action,
    Event,
    Failed,
    Output,
    Reported,
    Send,
    Submitted,
    Warn,
    WorkerLost,
)
from hotstage.router.ledger import WorkerRecord, best_for_decode, best_for_prefill
from hotstage.router.request import ApiError, Request

MAX_ATTEMPTS = 3


@dataclass(slots=True)
class Entry:
    request: Request
    output_ids: list[int] = field(default_factory=list)
    attempt: int = 0
    holder: WorkerRecord | None = None  # Computes the prompt, and holds its KV until the commit.
    decoder: WorkerRecord | None = None


class RouterCore:
    def __init__(self, placement: Placement) -> None:
        self.workers: dict[str, WorkerRecord] = {}
        self.entries: dict[str, Entry] = {}
        self.transfers: Counter[str] = Counter()  # By transport.
        self.transfer_bytes: Counter[str] = Counter()
        self._placement = placement
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Reported(worker_id, report):
                self._read(worker_id, report)
            case Submitted(request):
                self.entries[request.id] = Entry(request)
                self._start(self.entries[request.id])
            case Abandoned(request_id):
                if entry := self.entries.get(request_id):
                    self._end(entry)
            case WorkerLost(worker_id):
                self._lose(self.workers.pop(worker_id))
        actions, self._actions = self._actions, []
        return actions

    def _read(self, worker_id: str, report: Report) -> None:
        if report.HasField("identity"):
            self.workers[worker_id] = WorkerRecord(report.identity, report.load)
        worker = self.workers[worker_id]
        worker.load = report.load
        for offer in report.offers:
            if entry := self._current(offer.request_id, offer.attempt):
                self._place_decode(entry, offer)
        for commit in report.commits:
            self._note_commit(commit)
        for token in report.tokens:
            entry = self._current(token.request_id, token.attempt)
            if entry and token.position == len(entry.output_ids):
                self._take(entry, token, worker)
        for failure in report.failures:
            if entry := self._current(failure.request_id, failure.attempt):
                reason = f"{worker_id} dropped it: {failure.reason}"
                self._actions.append(Warn(f"Request {failure.request_id}: {reason}"))
                self._retry(entry, reason)

    def _current(self, request_id: str, attempt: int) -> Entry | None:
        """Late news of an ended request or an earlier attempt is normal, and ignored."""
        entry = self.entries.get(request_id)
        return entry if entry and entry.attempt == attempt else None

    def _start(self, entry: Entry) -> None:
        everyone = list(self.workers.values())
        prefillers, decoders = self.pool(PREFILL), self.pool(DECODE)
        is_split = self._placement == "split"
        if not everyone:
            self._fail(entry, "No worker is running. Try again when /health answers 200.")
        elif is_split and prefillers and decoders and entry.attempt == 0:
            entry.holder = best_for_prefill(prefillers)
            self._run(entry, entry.holder)
        else:
            entry.decoder = best_for_decode(decoders if is_split and decoders else everyone)
            self._run(entry, entry.decoder)

    def _place_decode(self, entry: Entry, offer: Offer) -> None:
        if decoders := self.pool(DECODE):
            entry.decoder = best_for_decode(decoders)
            self._run(entry, entry.decoder, source=offer)
        else:
            self._retry(entry, "no decode worker is running")

    def _run(self, entry: Entry, worker: WorkerRecord, source: Offer | None = None) -> None:
        request = entry.request
        run = Run(
            request_id=request.id,
            attempt=entry.attempt,
            traffic_class=request.traffic_class,
            prompt_ids=request.prompt_ids,
            output_ids=entry.output_ids,
            max_tokens=request.max_tokens,
            stop_ids=request.stop_ids,
            sampling=request.sampling,
            hand_off=worker is entry.holder,
            source=source,
        )
        worker.place(request.id, len(request.prompt_ids) + len(entry.output_ids))
        self._send(worker, Command(run=run))

    def _take(self, entry: Entry, token: Token, worker: WorkerRecord) -> None:
        request, finish_reason = entry.request, token.finish_reason
        entry.output_ids.append(token.id)
        text = "" if finish_reason == "stop" else request.text.push(token.id)
        if finish_reason and not request.text.stopped:
            text += request.text.flush()
        if request.text.stopped:
            finish_reason = "stop"
        self._actions.append(Output(request.id, token, text, finish_reason))

        if finish_reason:
            if token.finish_reason and worker is entry.decoder:
                worker.unplace(request.id)  # It has ended the request itself.
                entry.decoder = None
            self._end(entry)
        elif worker is entry.holder and entry.decoder:
            worker.unplace(request.id)
            proceed = Proceed(request_id=request.id, attempt=entry.attempt, token_id=token.id)
            self._send(entry.decoder, Command(proceed=proceed))

    def _note_commit(self, commit: Commit) -> None:
        self.transfers[commit.transport] += 1
        self.transfer_bytes[commit.transport] += commit.size_bytes
        if entry := self._current(commit.request_id, commit.attempt):
            entry.holder = None

    def _lose(self, worker: WorkerRecord) -> None:
        stranded = [e for e in self.entries.values() if worker in (e.holder, e.decoder)]
        self._actions.append(Warn(f"Lost {worker.identity.id}; requests to move: {len(stranded)}"))
        for entry in stranded:
            self._retry(entry, f"{worker.identity.id} was lost")

    def _retry(self, entry: Entry, reason: str) -> None:
        self._withdraw(entry)
        entry.attempt += 1
        if entry.attempt < MAX_ATTEMPTS:
            self._start(entry)
        else:
            self._fail(entry, f"The request failed {MAX_ATTEMPTS} times. The last time, {reason}.")

    def _fail(self, entry: Entry, message: str) -> None:
        error = ApiError(message, status=503, code="unavailable")
        self._actions.append(Failed(entry.request.id, error))
        self._end(entry)

    def _end(self, entry: Entry) -> None:
        self._withdraw(entry)
        del self.entries[entry.request.id]

    def _withdraw(self, entry: Entry) -> None:
        """Cancel this attempt wherever it may still be."""
        cancel = Cancel(request_id=entry.request.id, attempt=entry.attempt)
        for worker in (entry.decoder, entry.holder):
            if worker and worker.identity.id in self.workers:
                worker.unplace(entry.request.id)
                self._send(worker, Command(cancel=cancel))
        entry.decoder = entry.holder = None

    def pool(self, role: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.identity.role == role]

    def _send(self, worker: WorkerRecord, command: Command) -> None:
        self._actions.append(Send(worker.identity.id, command))

"""Carries out the plans: moves sequences between queues, and gives them blocks and steps.

Up to two steps are in flight, so that the engine never waits for a plan. A sequence's blocks
are therefore freed only after the last step that uses them has been collected.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.protos.worker_pb2 import Activity, Configure, Load
from hotstage.scheduler.drafts import Guess, Speculator
from hotstage.scheduler.in_flight import InFlightBatch
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.plan import Plan, plan_step
from hotstage.scheduler.preemption import Admit, Evict, choose_victim, next_move
from hotstage.scheduler.priority import Conditions
from hotstage.scheduler.sequence import Key, Sequence, Stage
from hotstage.slo.fairness import Fairness
from hotstage.slo.step_time import StepTimeModel, Work
from hotstage.speculation.proposers import DraftModel
from hotstage.step import Sample, Span

MAX_STEPS_IN_FLIGHT = 2
MAX_WAITING = 16_384
PLANNING_S = 0.003  # A long step's successor is planned this long before it should end.


class Scheduler:
    def __init__(self, cache: KVCacheManager, model: StepTimeModel, draft_cost: float) -> None:
        self.sequences: dict[Key, Sequence] = {}
        self.in_flight: deque[InFlightBatch] = deque()
        self.due_at = math.inf  # When to plan again, even if nothing happens.
        self.activity = Activity()
        self._suspects: list[Sequence] = []  # Those on trial.
        self._last_was_trial = False
        self._cache = cache
        self._model = model
        self._draft_cost = draft_cost
        self._rules = Configure()
        self._lanes: dict[str, Lane] = {}
        self._by_urgency: list[Lane] = []
        self._last_step_s = 0.0
        self._preemptions = self._guesses = self._right_guesses = 0
        self._wants_to_preempt = False

    def configure(self, rules: Configure) -> None:
        if rules == self._rules:
            return
        earlier, self._lanes, self._rules = self._lanes, {}, rules
        for lane_rules in rules.lanes:
            name = lane_rules.traffic_class
            fairness = earlier[name].fairness if name in earlier else Fairness()
            self._lanes[name] = Lane(lane_rules, fairness)
        self._by_urgency = list(self._lanes.values())
        for sequence in self.sequences.values():
            self._lane_of(sequence).add(sequence)

    def load(self) -> Load:
        running = sum(len(lane.admitted) for lane in self._by_urgency)
        return Load(
            running=running,
            waiting=len(self.sequences) - running,
            kv_blocks_used=self._cache.used_blocks,
            kv_blocks_total=self._cache.total_blocks,
            preemptions=self._preemptions,
            guesses=self._guesses,
            right_guesses=self._right_guesses,
            on_trial=self.in_flight[0].on_trial if self.in_flight else "",
        )

    def objection(self, sequence: Sequence) -> str | None:
        """Why this worker cannot take the sequence, if it cannot."""
        if self._lane_of(sequence).waiting >= MAX_WAITING:
            return f"its queue for {sequence.traffic_class} is full"
        blocks, total = self._cache.blocks_to_finish(sequence.table), self._cache.total_blocks
        if blocks > total:
            return f"the request needs {blocks} KV blocks of {total}"
        return None

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        if sequence.is_on_trial:
            self._suspects.append(sequence)
        sequence.match_prefix(self._cache)
        lane = self._lane_of(sequence)
        lane.add(sequence)
        lane.note_arrival(sequence.arrived_at)

    def end(self, sequence: Sequence) -> None:
        self._lane_of(sequence).remove(sequence)
        del self.sequences[sequence.key]
        sequence.stage = Stage.ENDED
        if sequence.spans_in_flight == 0:
            self._cache.free(sequence.table)

    def admit(self, now: float) -> Iterator[Sequence]:
        """Give blocks to those whose turn it is."""
        self._wants_to_preempt = False
        admitted: set[Sequence] = set()
        while any(lane.waiting for lane in self._by_urgency):
            match next_move(self._by_urgency, self._cache, self._conditions(now)):
                case Admit(sequence):
                    is_pull = sequence.source is not None
                    self._move(sequence, Stage.PULLING if is_pull else Stage.RUNNING)
                    sequence.computed = self._cache.allocate(sequence.table)
                    sequence.admitted_at = now
                    admitted.add(sequence)
                    yield sequence
                case Evict(victims) if admitted.intersection(victims):
                    return  # Where blocks are shared, an eviction can undo its own reason.
                case Evict(victims):
                    self._wants_to_preempt = any(victim.spans_in_flight for victim in victims)
                    if self._wants_to_preempt:
                        return
                    for victim in victims:
                        self._preempt(victim, now)
                case None:
                    return

    def next_step(self, now: float) -> InFlightBatch | None:
        """The step to submit now, if there is one."""
        self.due_at = math.inf
        self._suspects = [s for s in self._suspects if s.is_on_trial and s.stage is not Stage.ENDED]
        while self.sequences:
            if (planning_at := self._planning_at()) > now:
                self.due_at = planning_at
                break
            plan = self._plan(now)
            if plan.due_at > now:
                self.due_at = plan.due_at
                break
            if self._blocks_to_grow(plan) <= self._cache.free_blocks:
                self.in_flight.append(self._schedule(plan, now))
                return self.in_flight[-1]
            if self.in_flight:
                break  # That step may free blocks, and it may be reading a victim's.
            self._preempt(choose_victim(self._by_urgency), now)
        return None

    def collect(
        self, samples: list[Sample], now: float
    ) -> Iterator[tuple[Sequence, Sample | None]]:
        """Retire the oldest step. Yields what it did for each sequence that has not ended."""
        flight = self.in_flight.popleft()
        self._last_step_s = now - flight.began_at
        self._learn_from(flight)
        if self.in_flight:
            self.in_flight[0].began_at = now
        remaining = iter(samples)
        for sequence, span in flight.spans:
            sequence.spans_in_flight -= 1
            sample = None
            if span.scored_ids and sequence.scores is not None:
                sequence.scores[span.start :] = [next(remaining) for _ in span.scored_ids]
            if span.sampling is not None:
                sequence.pending_tokens -= not span.is_draft
                sample = next(remaining)
            if sequence.stage is Stage.ENDED:
                if sequence.spans_in_flight == 0:
                    self._cache.free(sequence.table)
            elif not span.is_draft or self._keep_if_right(sequence, span):
                self._cache.commit(sequence.table, sequence.computed)
                self._cache.slide(sequence.table, span.end)
                yield sequence, sample

    def _learn_from(self, flight: InFlightBatch) -> None:
        work, activity = Work.of_step(flight.step(), self._draft_cost), self.activity
        self._model.observe(work, self._last_step_s)
        activity.steps += 1
        activity.sequences += sum(not span.is_draft for _, span in flight.spans)
        activity.tokens += round(work.tokens)
        activity.context_tokens += round(work.context)
        activity.busy_s += self._last_step_s
        activity.predicted_s += flight.predicted_s

    def _plan(self, now: float) -> Plan:
        """A sequence on trial has every other step to itself."""
        conditions = self._conditions(now)
        plan = plan_step(self._by_urgency, conditions)
        suspect = next((s for s in self._suspects if s.tokens_to_compute), None)
        if suspect is None or (self._last_was_trial and plan.due_at <= now):
            return plan
        trial = plan_step(self._by_urgency, replace(conditions, on_trial=suspect))
        return replace(trial, due_at=now)

    def _keep_if_right(self, sequence: Sequence, guess: Span) -> bool:
        """The sample before it has been appended, unless that followed a wrong guess too."""
        self._guesses += 1
        if len(sequence.token_ids) != guess.end:
            return False
        is_right = sequence.token_ids[-1] == guess.token_ids[0]
        if isinstance(sequence.proposer, DraftModel):
            sequence.proposer.chance.note(is_right)
        sequence.computed += is_right
        self._right_guesses += is_right
        return is_right

    def _lane_of(self, sequence: Sequence) -> Lane:
        """A class that an edit has removed finishes in the least urgent lane."""
        return self._lanes.get(sequence.traffic_class) or self._by_urgency[-1]

    def _conditions(self, now: float) -> Conditions:
        busy_until = max((f.began_at + f.predicted_s for f in self.in_flight), default=now)
        return Conditions(
            start=max(now, busy_until),
            costs=self._model.costs,
            fill_s=self._model.costs.fill_s(self._rules.responsive_step_s),
            last_step_s=self._last_step_s,
            scheduling=self._rules.scheduling,
        )

    def _planning_at(self) -> float:
        """When the next step may be planned."""
        if not self.in_flight:
            return -math.inf
        if len(self.in_flight) >= MAX_STEPS_IN_FLIGHT or self._wants_to_preempt:
            return math.inf
        flight = self.in_flight[0]
        if self._suspects or flight.on_trial:
            return math.inf  # A crash must point to one step.
        if flight.has_guesses:
            return math.inf  # Nobody knows yet where its sequences will be.
        if flight.predicted_s < self._model.costs.wasteful_s and not flight.has_prompts:
            return -math.inf
        # Any sooner, and a newcomer would have to wait for two long steps.
        return flight.began_at + flight.predicted_s - PLANNING_S

    def _blocks_to_grow(self, plan: Plan) -> int:
        return sum(self._cache.blocks_to_grow(c.sequence.table, c.end) for c in plan.growing)

    def _schedule(self, plan: Plan, now: float) -> InFlightBatch:
        for chunk in plan.growing:
            self._cache.grow(chunk.sequence.table, chunk.end)
        self._account_for(plan)

        guesses = self._guess(plan)
        flight = InFlightBatch(plan.seconds + sum(guess.seconds for guess in guesses.values()), now)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            if sequence.first_step_at is None:
                sequence.first_step_at, sequence.cached_tokens = now, sequence.computed
            flight.add(chunk, guesses.get(sequence))
            self._cache.commit(sequence.table, sequence.computed)
        self._last_was_trial = bool(flight.on_trial)
        return flight

    def _guess(self, plan: Plan) -> dict[Sequence, Guess]:
        """Only in a step of decodes: otherwise its spare time is better spent on prompts."""
        if not any(chunk.sequence.proposer for chunk in plan.chunks):
            return {}
        if not all(chunk.tokens == 1 and chunk.is_sampled for chunk in plan.chunks):
            return {}
        costs = self._model.costs
        speculator = Speculator(
            plan.chunks, plan.seconds, plan.spare_s, self._cache, costs, self._draft_cost
        )
        guesses = {}
        for share in plan.shares:
            for sequence in (chunk.sequence for chunk in share.chunks):
                guess = guesses[sequence] = speculator.guess(sequence, share.tokens_left)
                share.tokens_left -= len(guess.token_ids)
                self._cache.grow(sequence.table, sequence.computed + 1 + len(guess.token_ids))
        return guesses

    def _account_for(self, plan: Plan) -> None:
        own_s = {share.lane: share.seconds for share in plan.shares}
        scale = plan.seconds / max(sum(own_s.values()), 1e-12)  # Lanes share the fixed cost.
        for lane in self._by_urgency:
            lane.note_step(plan.seconds, scale * own_s.get(lane, 0.0))
        for share in plan.shares:
            share.lane.note_overdue(
                scale * share.seconds,
                scale * share.overdue_s,
                is_left_waiting=share.leaves_overdue_waiting,
            )
            for chunk in share.chunks:
                deadlines = chunk.sequence.deadlines
                share.lane.fairness.charge(deadlines.tenant, chunk.tokens, deadlines.weight)

    def _preempt(self, sequence: Sequence, now: float) -> None:
        """Give up its blocks. Those that are evicted meanwhile are computed again later."""
        self._cache.free(sequence.table)
        sequence.source = None
        sequence.match_prefix(self._cache)
        if isinstance(sequence.proposer, DraftModel):
            sequence.proposer.computed = 0
        self._move(sequence, Stage.WAITING)
        self._lane_of(sequence).preempted_at = now
        self._preemptions += 1

    def _move(self, sequence: Sequence, stage: Stage) -> None:
        lane = self._lane_of(sequence)
        lane.remove(sequence)
        sequence.stage = stage
        lane.add(sequence)

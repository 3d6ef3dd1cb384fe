"""Decides which requests are taken, and when and where each one starts.

A request with a deadline near goes to a worker at once. The others wait here, in their class's
order, until a worker is about to run out of prompts.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hotstage.config.policy.types import BATCH, DECODE, Placement, Policy, Tenant
from hotstage.router.scheduling.admission import Gate, Refusal, out_of_reach
from hotstage.router.scheduling.backlog import Backlog, urgency
from hotstage.router.scheduling.forecast import Forecaster, Outlook
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.lengths import OutputLengths
from hotstage.router.scheduling.open_requests import OpenRequests
from hotstage.router.scheduling.placement import Path, best_decoder, choose_path
from hotstage.router.scheduling.request import Request
from hotstage.router.scheduling.request_state import RequestState
from hotstage.router.scheduling.rules import Rules
from hotstage.router.scheduling.shortlist import PrefixIndex, Shortlist
from hotstage.slo.deadlines import Urgency
from hotstage.slo.step_time import StepCosts

STEPS_IN_HAND = 3  # A worker with this many steps' worth of a class's prompts has enough.


@dataclass(frozen=True, slots=True)
class ClassState:
    backlog: Backlog
    open: OpenRequests = field(default_factory=OpenRequests)
    gate: Gate = field(default_factory=Gate)


@dataclass(frozen=True, slots=True)
class Verdict:
    refusal: Refusal | None = None
    # That it was judged on, if any. In a large pool, a second look would draw other workers.
    path: Path | None = None


class Dispatcher:
    def __init__(
        self, policy: Policy, placement: Placement, workers: dict[str, WorkerRecord]
    ) -> None:
        self.lengths = OutputLengths()
        self.classes: dict[str, ClassState] = {}  # Including those that edits removed.
        self.paused: frozenset[str] = frozenset()  # Classes whose waiting requests stay waiting.
        self._placement = placement
        self._workers = workers
        self._families: dict[str, list[RequestState]] = {}
        self._landmarks = PrefixIndex()
        self.follow(policy)
        self.note_workers_changed()

    def note_workers_changed(self) -> None:
        serving = [worker for worker in self._workers.values() if not worker.load.draining]
        self.can_serve = bool(serving)
        # Draining workers are the last resort of requests that have been taken already.
        self._shortlist = Shortlist(serving or self._workers.values(), self._landmarks)

    def note_cached(self, state: RequestState, worker: WorkerRecord) -> None:
        self._shortlist.note(state.computed_prefix(), worker)

    def may_place_on(self, worker: WorkerRecord) -> bool:
        return worker in self._shortlist

    def follow(self, policy: Policy) -> None:
        self.rules = Rules(policy)
        self.unreachable: Counter[tuple[str, str]] = Counter()  # Requests, by route and target.
        for name, traffic_class in policy.classes.items():
            order = traffic_class.batching.order
            self.classes.setdefault(name, ClassState(Backlog(order))).backlog.reorder(order)

    def enter(self, request: Request) -> RequestState:
        weight = self._weight_of(request.tenant)
        state = RequestState(
            request, weight, self.lengths.expect(request), self._cache_scope(request)
        )
        state.look_in(self._shortlist)
        return state

    def admit(self, state: RequestState, now: float, first: RequestState | None = None) -> Verdict:
        """If it is taken, perhaps demoted, it counts as open until `close`.

        The `first` request of a call was judged for the rest, which need only a place.
        """
        if first:
            state.serve_by(first.route)
        if self._workers and state.prompt_amount().prompts_s(self._typical_costs()) > state.ttft_s:
            # It will be overdue from the start, and so holds up no prompt that can be on time.
            state.group = state.group._replace(ttft_s=math.inf)
        verdict = self._judge(state, now)
        if verdict.refusal and state.route.on_overload == "demote" and not first:
            state.serve_by(self.rules.policy.class_route(BATCH))
            verdict = self._judge(state, now)
        if verdict.refusal is None:
            open_requests, tenant = self._class_of(state).open, state.request.tenant
            if tenant not in open_requests.by_tenant:
                state.group = state.group._replace(tenant=None, weight=1.0)
            open_requests.count(tenant, 1)
            if family := state.request.family:
                self._families.setdefault(family, []).append(state)
        return verdict

    def close(self, state: RequestState) -> None:
        of_class = self._class_of(state)
        of_class.backlog.drop(state)
        of_class.open.count(state.request.tenant, -1)
        if family := state.request.family:
            self._families[family].remove(state)
            if not self._families[family]:
                del self._families[family]

    def charge(self, traffic_class: str, tenant: str, tokens: int) -> None:
        """For work that another router has served."""
        if of_class := self.classes.get(traffic_class):
            of_class.backlog.fairness.charge(tenant, tokens, self._weight_of(tenant))

    def newly_unreachable(self, state: RequestState, path: Path) -> dict[str, float]:
        """Counts the targets that this hardware cannot meet; returns those not seen before."""
        targets, route = out_of_reach(state, path), state.route.name
        self.unreachable.update((route, target) for target in targets)
        return {t: seconds for t, seconds in targets.items() if self.unreachable[route, t] == 1}

    def hold_if_it_can_wait(self, state: RequestState, now: float) -> bool:
        can_wait = state.route.traffic_class in self.paused or self._can_wait(state, now)
        if can_wait:
            self._class_of(state).backlog.hold(state, now)
        return can_wait

    def releases(self, now: float) -> Iterator[tuple[RequestState, Path]]:
        """The held requests that can start. Each must be placed before the next is asked for."""
        waiting = [name for name, of_class in self.classes.items() if of_class.backlog.queue]
        for name in sorted(waiting, key=self.rules.rank):
            if name in self.paused:
                continue
            backlog = self.classes[name].backlog
            while backlog.queue and (in_need := self._in_need_of_prompts(name)):
                state = backlog.first(self._typical_costs(), now)
                outlooks = self._outlooks(state, besides=in_need)
                takers = _takers(outlooks, in_need, name)
                path = choose_path(state, outlooks, takers, self._placement, now)
                if path is None:
                    break
                backlog.release(state, self._typical_costs(), now)
                yield state, path

    def path_now(self, state: RequestState, now: float) -> Path:
        outlooks = self._outlooks(state)
        path = choose_path(state, outlooks, outlooks, self._placement, now)
        assert path is not None
        return path

    def decoder_for(self, state: RequestState, producer: WorkerRecord) -> WorkerRecord | None:
        decoders = [w for w in self._candidates(state) if w.identity.role == DECODE]
        return self._best_decoder(
            state, producer, [w for w in decoders if w.can_pull_from(producer)]
        )

    def destination_of(self, state: RequestState, producer: WorkerRecord) -> WorkerRecord | None:
        """Where a request goes on, once its KV is there. None if no worker can take that KV."""
        workers = [worker for worker in self._candidates(state) if worker.can_pull_from(producer)]
        decoders = [worker for worker in workers if worker.identity.role == DECODE]
        keeps_to_roles = self._placement == "split" and decoders
        return self._best_decoder(state, producer, decoders if keeps_to_roles else workers)

    def _best_decoder(
        self, state: RequestState, producer: WorkerRecord, workers: list[WorkerRecord]
    ) -> WorkerRecord | None:
        outlooks = list(map(self._forecaster(state).outlook, workers))
        return best_decoder(outlooks, producer).worker if outlooks else None

    def _weight_of(self, tenant: str) -> float:
        return self.rules.policy.tenants.get(tenant, Tenant()).weight

    def _cache_scope(self, request: Request) -> str:
        sharing = self.rules.policy.workers.prefix_cache
        if sharing == "none":
            return f"request {request.family or request.id}"
        if request.cache_salt:
            return f"salt {request.cache_salt!r} of {request.tenant}"
        return "shared" if sharing == "shared" else f"tenant {request.tenant}"

    def _judge(self, state: RequestState, now: float) -> Verdict:
        of_class, name, tenant = (
            self._class_of(state),
            state.route.traffic_class,
            state.request.tenant,
        )
        if not of_class.open.has_place(tenant, self.rules.of(name).max_requests):
            reason = f"{of_class.open.total} {name} requests are open already"
            return Verdict(Refusal(reason, retry_after_s=1))
        if state.route.on_overload == "queue" or state.request.first_id:
            return Verdict()
        if not self._workers:  # It waits for a replacement, and there is nothing to forecast on.
            return Verdict()
        waited_s = now - state.request.arrived_at
        if self._can_wait(state, now):
            ahead = self._forecaster(state).prompts_ahead(of_class.backlog.waiting)
            waited_s += of_class.backlog.wait_s(ahead, self._typical_costs(), len(self._workers))
        path, is_light = self.path_now(state, now), of_class.open.is_light(tenant)
        return Verdict(of_class.gate.judge(state, path, waited_s, now, is_light=is_light), path)

    def _in_need_of_prompts(self, traffic_class: str) -> list[WorkerRecord]:
        def has_enough(worker: WorkerRecord) -> bool:
            queued_s = worker.prompts.of_class(traffic_class).prompts_s(worker.costs)
            return queued_s >= STEPS_IN_HAND * worker.costs.fill_s(self.rules.responsive_step_s)

        return [worker for worker in self._shortlist.draw() if not has_enough(worker)]

    def _can_wait(self, state: RequestState, now: float) -> bool:
        if state.has_token_targets:
            return False
        return urgency(state, self._typical_costs(), now) is Urgency.RELAXED

    def _outlooks(self, state: RequestState, besides: Iterable[WorkerRecord] = ()) -> list[Outlook]:
        return list(map(self._forecaster(state).outlook, self._candidates(state, besides)))

    def _candidates(
        self, state: RequestState, besides: Iterable[WorkerRecord] = ()
    ) -> list[WorkerRecord]:
        for relative in self._families.get(state.request.family, ()):
            if relative.decoder and relative.decoder in self._shortlist:
                return [relative.decoder]
        producers = (worker for worker in state.cached if worker in self._shortlist)
        return self._shortlist.draw([*besides, *producers])

    def _forecaster(self, state: RequestState) -> Forecaster:
        return Forecaster(state, self.rules, self._class_of(state).open.by_tenant)

    def _typical_costs(self) -> StepCosts:
        return next(iter(self._workers.values())).costs

    def _class_of(self, state: RequestState) -> ClassState:
        return self.classes[state.route.traffic_class]


def _takers(outlooks: list[Outlook], in_need: list[WorkerRecord], name: str) -> list[Outlook]:
    """A worker that has a good batch of answers takes no more work than the others have."""
    least_backlog_s = min(outlook.backlog_s for outlook in outlooks)
    takers = []
    for outlook in outlooks:
        worker, costs = outlook.worker, outlook.worker.costs
        has_batch = worker.decodes.of_class(name).each_step_s(costs) > costs.efficient_s
        if worker in in_need and not (has_batch and outlook.backlog_s > least_backlog_s):
            takers.append(outlook)
    return takers

"""Sorts a lane's sequences by how urgently each needs the next step."""

import math
from collections import Counter
from dataclasses import dataclass, field

from hotstage.scheduler.chunks import is_late_in_chunks, turn_of
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.sequence import Sequence
from hotstage.slo.deadlines import Urgency
from hotstage.slo.step_time import StepCosts

PRESSED, OVERDUE, RELAXED = Urgency
DUE_WITHIN_STEPS = 2  # A stream with more slack than this many full steps can sit one out.


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """All that planning depends on besides the lanes."""

    start: float  # When the step would begin.
    costs: StepCosts
    fill_s: float  # The longest that a step may be for the sake of work that is not due.
    last_step_s: float
    scheduling: str
    on_trial: Sequence | None = None  # It has the step to itself.


@dataclass(slots=True)
class Ready:
    """The sequences that could step. The lists are by urgency, and each is in its order."""

    decodes: list[list[Sequence]] = field(default_factory=lambda: [[], [], []])
    prompts: list[list[Sequence]] = field(default_factory=lambda: [[], [], []])
    overdue: list[Sequence] = field(default_factory=list)  # Whichever list they are in.
    least_slack_s: float = math.inf  # Of the streams that are not due.


def triage(lane: Lane, conditions: Conditions, *, leads: bool) -> Ready:
    """A lane leads if no more urgent one has work."""
    ready = _by_urgency(lane, conditions)
    has_rivals = bool(ready.prompts[PRESSED]) or not leads
    _put_back_streams_with_slack(ready, conditions, has_rivals=has_rivals)
    if ready.overdue and (lane.owed_to_overdue_s > 0 or _is_swamped(lane, ready, conditions)):
        _put_overdue_first(lane, ready)
    _clear_the_way_for_light_tenants(lane, ready, conditions)

    if conditions.scheduling == "prefill-first" and any(ready.prompts):
        return Ready(prompts=ready.prompts, overdue=ready.prompts[OVERDUE])
    if conditions.scheduling == "decode-first" and any(ready.decodes):
        ready.prompts, ready.overdue = [[], [], []], ready.decodes[OVERDUE]
    return ready


def _by_urgency(lane: Lane, conditions: Conditions) -> Ready:
    start, on_trial, ready = conditions.start, conditions.on_trial, Ready()
    for sequence in lane.admitted:
        tokens = sequence.tokens_to_compute
        sits_out = sequence is not on_trial if on_trial else sequence.is_on_trial
        if tokens == 0 or sits_out:
            continue
        is_decode = tokens == 1 and sequence.deadlines.tokens + sequence.pending_tokens > 0
        lists = ready.decodes if is_decode else ready.prompts
        lists[sequence.urgency(start, conditions.costs)].append(sequence)

    # The late take turns. The others keep their places, so a crowd makes only the newest late.
    ready.decodes[OVERDUE].sort(key=lambda s: (s.pending_tokens, s.deadlines.last_token_at))
    for sequences in ready.decodes:
        sequences.sort(key=lambda s: lane.fairness.rank(s.deadlines.tenant))
    for sequences in ready.prompts:
        sequences.sort(key=lambda s: turn_of(s, lane.rules.order, lane.fairness, start))
    ready.overdue = ready.decodes[OVERDUE] + ready.prompts[OVERDUE]
    return ready


def _put_back_streams_with_slack(ready: Ready, conditions: Conditions, *, has_rivals: bool) -> None:
    """Behind the due streams, and behind whatever else is urgent."""
    due, ahead = [], []
    for sequence in ready.decodes[PRESSED]:
        slack_s = sequence.slack_s(conditions.start)
        if slack_s > DUE_WITHIN_STEPS * conditions.fill_s:
            ahead.append(sequence)
            ready.least_slack_s = min(ready.least_slack_s, slack_s)
        else:
            due.append(sequence)
    if has_rivals:
        ready.decodes[PRESSED] = due
        ready.decodes[RELAXED][:0] = ahead
    else:
        ready.decodes[PRESSED] = due + ahead
        ready.least_slack_s = math.inf


def _is_swamped(lane: Lane, ready: Ready, conditions: Conditions) -> bool:
    """Most of the class is late or waiting, while a few streams keep the steps wastefully small."""
    timely = ready.decodes[PRESSED]
    is_outnumbered = lane.waiting + len(ready.overdue) > len(timely) + 1
    return is_outnumbered and any(
        s.deadlines.tpot_budget_s < conditions.costs.wasteful_s for s in timely
    )


def _put_overdue_first(lane: Lane, ready: Ready) -> None:
    """Ahead of the timely, except those of a tenant that has been served less."""
    rank = lane.fairness.rank
    least_rank = min(rank(sequence.deadlines.tenant) for sequence in ready.overdue)
    for lists in (ready.decodes, ready.prompts):
        lists[OVERDUE] += [s for s in lists[PRESSED] if rank(s.deadlines.tenant) >= least_rank]
        lists[PRESSED] = [s for s in lists[PRESSED] if rank(s.deadlines.tenant) < least_rank]


def _clear_the_way_for_light_tenants(lane: Lane, ready: Ready, conditions: Conditions) -> None:
    """A flood's answers wait for a light tenant's prompt that cannot afford to wait for them."""
    if not (ready.prompts[PRESSED] and ready.decodes[PRESSED]):
        return
    prompt, fill_s = ready.prompts[PRESSED][0], conditions.fill_s
    if is_late_in_chunks(prompt, conditions.costs, conditions.start + 2 * fill_s, fill_s):
        hogs = hogs_against(prompt, lane)
        due = ready.decodes[PRESSED]
        ready.decodes[RELAXED][:0] = [s for s in due if s.deadlines.tenant in hogs]
        ready.decodes[PRESSED] = [s for s in due if s.deadlines.tenant not in hogs]


def hogs_against(sequence: Sequence, lane: Lane) -> set[str]:
    """If its tenant is light, the tenants that have both had more and hold more of the lane."""
    is_light, tenant = lane.fairness.is_light, sequence.deadlines.tenant
    if not is_light(tenant):
        return set()
    held = Counter(other.deadlines.tenant for other in lane.admitted if other is not sequence)
    return {name for name, count in held.items() if count > held[tenant] + 1 and not is_light(name)}

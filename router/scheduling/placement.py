"""Chooses the workers that compute a request's prompt and its answer.

A prefill worker may hand a request to a decode worker, and never the other way round: two workers
that waited for each other's blocks could deadlock. Choices that share a prompt's KV stay together
on one worker.
"""

from dataclasses import dataclass

from hotstage.config.policy.types import DECODE, PREFILL, Placement
from hotstage.router.scheduling.forecast import Outlook
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.request_state import RequestState

COMFORTABLE = 0.7  # `adaptive` splits as long as that takes no more of any target than this,
WORTH_MIXING = 0.8  # or unless one worker would cut the strain to this part.
HOBBLED = 0.7  # Of a prefill worker's speed. Below that, it hosts no stream that a decoder can.
FAR_AWAY = 1.2  # KV leaves its host only for a decoder whose steps are this much shorter.


@dataclass(frozen=True, slots=True)
class Path:
    prefill: Outlook
    decode: Outlook
    copy_s: float = 0.0

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode

    def forecasts(self, state: RequestState, waited_s: float) -> dict[str, tuple[float, float]]:
        """For each thing that could make the request or its neighbours late: (expected, limit)."""
        slo, decode = state.route.slo, self.decode
        first_token_s = waited_s + self.prefill.first_token_s
        answer_s = self.copy_s + (state.expected_tokens - 1) * decode.step_s
        forecasts = {
            "ttft": (first_token_s, state.ttft_s),
            "completion": (first_token_s + answer_s, slo.completion_s),
        }
        if state.has_token_targets and state.request.max_tokens > 1:
            forecasts["tpot"] = (decode.step_s, decode.tpot_budget_s)
            forecasts["max_gap"] = (self.copy_s + decode.step_s, slo.max_gap_s)
            forecasts["room"] = (decode.fullness, 1.0)
        return forecasts

    def strain(self, state: RequestState, waited_s: float) -> float:
        """Above 1, a target is missed."""
        return max(expected / limit for expected, limit in self.forecasts(state, waited_s).values())

    def makespan_s(self, state: RequestState) -> float:
        """When the busier of its workers would be through with its work, this request included."""
        prefill, decode = self.prefill, self.decode
        own_prompt_s = state.prompt_amount(prefill.worker).prompts_s(prefill.worker.costs)
        own_answer_s = state.decode_amount().answers_s(decode.worker.costs)
        if not self.is_split:
            return prefill.backlog_s + own_prompt_s + own_answer_s
        return max(prefill.backlog_s + own_prompt_s, decode.backlog_s + own_answer_s + self.copy_s)


def choose_path(
    state: RequestState,
    outlooks: list[Outlook],
    takers: list[Outlook],
    placement: Placement,
    now: float,
) -> Path | None:
    """Only `takers` may compute the prompt. None if the placement allows none of them to."""
    decoders = _of_role(DECODE, outlooks)
    has_both_pools = bool(decoders and _of_role(PREFILL, outlooks))
    can_move = state.attempt == 0 and not state.request.family
    can_split = placement != "colocated" and has_both_pools and can_move

    split = None
    if can_split and (prefillers := _of_role(PREFILL, takers)):
        prefill = min(prefillers, key=lambda outlook: (outlook.first_token_s, outlook.queued_s))
        if peers := [one for one in decoders if one.worker.can_pull_from(prefill.worker)]:
            decode = best_decoder(peers, prefill.worker)
            split = Path(prefill, decode, decode.worker.copy_s(state.length, now))
        else:
            can_split = False
    if placement == "split" and can_split:
        return split

    hosts = _of_role(DECODE, takers) if placement == "split" and decoders else takers
    if split and split.decode.has_room:
        hosts = [host for host in hosts if _is_decoder(host) or not _would_hobble(state, host)]
    paths = [Path(host, host) for host in hosts]
    waited_s = now - state.request.arrived_at
    if split and (follow_up := _on_the_last_turns_decoder(paths, split, state, waited_s)):
        return follow_up
    if split and split.copy_s <= max(split.prefill.first_token_s, split.decode.fill_s):
        if _is_plainly_good(split, state, waited_s):
            return split
        paths.insert(0, split)
    best = min(paths, key=lambda path: _cost(path, state, waited_s), default=None)
    if split and best and _mixes_in_vain(best, state, waited_s):
        return split
    return best


def best_decoder(decoders: list[Outlook], producer: WorkerRecord) -> Outlook:
    def cost(decoder: Outlook) -> tuple[bool, bool, float]:
        is_far = decoder.worker.identity.host != producer.identity.host
        step_s = decoder.step_s * (FAR_AWAY if is_far else 1)
        return decoder.fullness > 1, decoder.step_s > decoder.tpot_budget_s, step_s

    return min(decoders, key=cost)


def _of_role(role: str, outlooks: list[Outlook]) -> list[Outlook]:
    return [outlook for outlook in outlooks if outlook.worker.identity.role == role]


def _is_decoder(outlook: Outlook) -> bool:
    return outlook.worker.identity.role == DECODE


def _would_hobble(state: RequestState, host: Outlook) -> bool:
    """A stream keeps its worker's steps short. If their fixed cost is high, prompts then crawl."""
    fixed_s = host.worker.costs.step_s
    useful, useful_without = 1 - fixed_s / host.tpot_budget_s, 1 - fixed_s / host.fill_s
    return state.is_paced and useful < HOBBLED * useful_without


def _mixes_in_vain(path: Path, state: RequestState, waited_s: float) -> bool:
    """A crawling prompt costs the fleet capacity, which only a timely request is worth."""
    if path.is_split or not _would_hobble(state, path.prefill):
        return False
    return path.strain(state, waited_s) > 1


def _on_the_last_turns_decoder(
    paths: list[Path], split: Path, state: RequestState, waited_s: float
) -> Path | None:
    """Only a decode worker has the KV of a chat's last answer, and it hands nothing off."""
    on_prefiller = state.cached.get(split.prefill.worker, 0)
    producers = [path for path in paths if state.cached.get(path.prefill.worker, 0) > on_prefiller]
    best = min(producers, key=lambda path: path.prefill.first_token_s, default=None)
    if best is None or best.strain(state, waited_s) > COMFORTABLE:
        return None
    is_sooner = best.prefill.first_token_s <= WORTH_MIXING * split.prefill.first_token_s
    return best if is_sooner else None


def _is_plainly_good(split: Path, state: RequestState, waited_s: float) -> bool:
    prefill, decode = split.prefill, split.decode
    if decode.is_idle:
        return prefill.queued_s <= prefill.fill_s  # It must not idle while prompts queue.
    return state.is_paced and split.strain(state, waited_s) <= COMFORTABLE


def _cost(path: Path, state: RequestState, waited_s: float) -> tuple[bool, float]:
    """A stream that can be on time goes where it has most slack. All else evens out the work."""
    strain = path.strain(state, waited_s)
    if strain <= 1 and state.is_paced:
        return False, strain * (WORTH_MIXING if path.is_split else 1)
    return strain > 1, path.makespan_s(state)

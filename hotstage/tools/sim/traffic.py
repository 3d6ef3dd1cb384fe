"""Replays open-loop traffic in a `SimCluster`."""

from hotstage.protos.worker_pb2 import Sampling
from hotstage.router.scheduling.outcome import FINISHED
from hotstage.tools.load.calls import Call, Ending, Reply
from hotstage.tools.sim.cluster import Caller, SimCluster
from hotstage.tools.sim.scripted import NoopEngine, scripted_prompt

MAX_CONTEXT = 8192


def simulate(cluster: SimCluster, calls: list[Call]) -> list[Reply]:
    """Returns a reply for each call. The cluster's engines must be `NoopEngine`s."""
    began_at = cluster.clock.now
    callers = {}
    for index, call in sorted(enumerate(calls), key=lambda pair: pair[1].at_s):
        cluster.run_for(began_at + call.at_s - cluster.clock.now)
        callers[index] = submit(cluster, call, MAX_CONTEXT)
    cluster.run_until_idle()
    cluster.assert_no_leaks()
    return [reply_of(call, callers[index], began_at) for index, call in enumerate(calls)]


def submit(cluster: SimCluster, call: Call, max_context: int) -> Caller:
    unstated_tokens = max(max_context - call.prompt_tokens, call.output_tokens)
    return cluster.submit(
        scripted_prompt(call, salt=""),
        max_tokens=call.output_tokens if call.sends_max_tokens else unstated_tokens,
        route=call.route,
        tenant=call.tenant,
        stop_ids=(NoopEngine.eos_id,),
        sampling=Sampling(seed=call.prompt_tokens + call.output_tokens),
    )


def reply_of(call: Call, caller: Caller, began_at: float) -> Reply:
    endings: dict[str, Ending] = dict.fromkeys(FINISHED, "finished")
    endings |= {"refused": "refused", "failed": "failed"}
    times = [time - began_at for time in caller.times]
    return Reply(
        call=call,
        token_times=times,
        prompt_tokens=call.prompt_tokens,
        output_tokens=len(times),
        ended_at_s=times[-1] if times else call.at_s,
        ending=endings.get(caller.outcome, "cut off"),
        error=str(caller.error or ""),
    )

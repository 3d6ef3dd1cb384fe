"""Whichever rank finds that a worker cannot start, its message is the one that comes out."""

import asyncio

import pytest

from hotstage.errors import SetupError
from hotstage.worker.followers import Followers

CAUSE = SetupError("The cause. The cure.")
ECHO = ConnectionError("the peer sent no memory")
NEVER = 3600


async def end(after_s, error=None):
    await asyncio.sleep(after_s)
    if error:
        raise error
    return "the engine"


async def start(leader, *followers):
    tasks = [asyncio.create_task(end(*rank)) for rank in (leader, *followers)]
    try:
        return await Followers(tasks[1:]).beside(tasks[0])
    finally:
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize(
    "endings",
    [
        [(0, CAUSE)],
        [(NEVER,), (NEVER,), (0, CAUSE)],
        [(0, ECHO), (0.01, ECHO), (0.02, CAUSE)],
        [(0.02, CAUSE), (0,), (0, ECHO)],
    ],
)
async def test_a_setup_error_comes_out_whole_even_if_it_ends_other_ranks_first(endings):
    with pytest.raises(SetupError) as raised:
        await start(*endings)
    assert raised.value is CAUSE


async def test_any_other_failure_names_its_rank(monkeypatch):
    monkeypatch.setattr("hotstage.worker.followers.CAUSE_TIMEOUT_S", 0.01)
    assert await start((0,), (NEVER,)) == "the engine"
    with pytest.raises(RuntimeError, match="Rank 2 of this worker has ended: no card"):
        await start((NEVER,), (NEVER,), (0, OSError("no card")))
    with pytest.raises(OSError, match="no card"):
        await start((0, OSError("no card")), (NEVER,))

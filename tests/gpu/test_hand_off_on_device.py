"""KV that leaves a stand-in card through pinned memory. Mapped pools are tested with `serve`."""

import pytest

from hotstage.kv_transfer.handoff import PullSucceeded
from tests.support.pairs import KEY, open_pair

pytest.importorskip("triton")
from tests.support.cuda.streams import Event


async def test_every_piece_arrives_over_tcp(cuda):
    async with open_pair("tcp", "cuda", on_gpu=True) as pair:
        for transport in pair.transports:
            transport.piece_bytes = 2048
        pair.store(6)
        pair.pull()
        assert isinstance(await pair.outcome, PullSucceeded)
        assert pair.layers_copied() == 6


@pytest.mark.parametrize("cuda", [0], indirect=True)
async def test_a_copy_that_is_sent_before_it_is_done_fails_the_proof(cuda, monkeypatch):
    async with open_pair("tcp", "cuda", on_gpu=True) as pair:
        monkeypatch.setattr(Event, "synchronize", lambda event: None)
        pair.pull()
        assert "a known pattern arrived changed" in await pair.failure()
        pair.producer.withdraw(KEY)

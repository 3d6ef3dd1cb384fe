"""The sender and the puller over real sockets and real shared memory."""

import asyncio

import numpy as np
import pytest

from hotstage import net
from hotstage.core.blocks import BlockPool
from hotstage.core.sequence import Key
from hotstage.kv_transfer import pieces, sender
from hotstage.kv_transfer.handoff import (
    Holder,
    PullFailed,
    PullSucceeded,
    ReadRequested,
    SendLayers,
    StartPull,
    StopPull,
)
from hotstage.kv_transfer.layout import KVLayout
from hotstage.kv_transfer.puller import Puller
from hotstage.kv_transfer.sender import Sender
from hotstage.kv_transfer.shm import SharedKV
from hotstage.protos.worker_pb2 import Address
from tests.support.local import until

LAYOUT = KVLayout(layers=6, block_bytes=1024, contents="random bytes")
KEY = Key("request", 0)
TARGET = [9, 2, 5, 11, 7]


class Pair:
    """A holder with five blocks on offer, and a receiver."""

    def __init__(self, transport):
        self.transport = transport
        self.source, self.target = SharedKV.create(LAYOUT, 12), SharedKV.create(LAYOUT, 12)
        self.source.data[:] = np.random.default_rng(0).integers(1, 256, self.source.data.shape)
        self.pool = BlockPool(12)
        self.sender = Sender(self.source, self.on_holder_event)
        self.outcome = asyncio.get_running_loop().create_future()
        self.puller = Puller(self.target, self.outcome.set_result)

    def open(self, address):
        self.holder = Holder(address, LAYOUT, self.pool)
        self.blocks = self.pool.allocate(5)[::-1]
        self.offer = self.holder.offer(KEY, router=0, tokens=70, blocks=self.blocks)
        self.pool.release(self.blocks)  # Only the lease holds them now.

    def on_holder_event(self, event):
        if isinstance(event, ReadRequested):
            self.perform(self.holder.begin_read(event.read_id, event.request))
        else:
            self.holder.end_read(event.read_id)

    def perform(self, actions):
        for action in actions:
            (self.sender.send if isinstance(action, SendLayers) else self.sender.stop)(action)

    def store(self, layers):
        self.perform(self.holder.layers_stored(KEY, layers))

    def pull(self):
        self.puller.start(StartPull(self.offer, TARGET))

    def layers_copied(self):
        same = self.target.data[:, TARGET] == self.source.data[:, self.blocks]
        return int(same.all(axis=(1, 2)).sum())

    async def failure(self):
        outcome = await self.outcome
        assert isinstance(outcome, PullFailed)
        return outcome.reason


@pytest.fixture(params=["shm", "tcp"])
async def pair(request, monkeypatch):
    monkeypatch.setattr(sender, "HEARTBEAT_S", 0.01)
    pair = Pair(request.param)
    server = await asyncio.start_server(pair.sender.accept, "127.0.0.1", 0)
    async with pair.source.shared() as path:
        # A socket that is not there is what a holder on another host looks like.
        pool_socket = path if request.param == "shm" else f"{path}-elsewhere"
        port = server.sockets[0].getsockname()[1]
        pair.open(Address(worker_id="holder", host="127.0.0.1", port=port, pool_socket=pool_socket))
        yield pair
        await until(lambda: pair.pool.used == 0)
    server.close()


@pytest.mark.parametrize("piece_bytes", [1, 2048, 11_000, 1 << 20])
async def test_the_offered_blocks_arrive_and_no_others_are_touched(pair, piece_bytes, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_PIECE_BYTES", piece_bytes)
    pair.store(6)
    pair.pull()
    assert await pair.outcome == PullSucceeded(KEY, pair.transport)
    assert pair.layers_copied() == 6
    assert not np.delete(pair.target.data, TARGET, axis=1).any()


async def test_each_layer_is_copied_once_it_is_stored_and_no_sooner(pair):
    pair.pull()
    for layers in (1, 4):
        pair.store(layers)
        await until(lambda layers=layers: pair.layers_copied() >= layers)
        await asyncio.sleep(0.03)
        assert pair.layers_copied() == layers
    assert not pair.outcome.done()
    pair.store(6)
    assert isinstance(await pair.outcome, PullSucceeded)


async def test_corrupt_bytes_fail_the_checksum_and_are_not_written(pair, monkeypatch):
    def checksum_then_corrupt(piece, data):
        checksum = pieces.checksum(piece, data)
        data[0, 0, 0] ^= 1
        pair.source.data[0, pair.blocks[0], 0] ^= 1
        return checksum

    monkeypatch.setattr(sender, "checksum", checksum_then_corrupt)
    pair.store(6)
    pair.pull()
    assert await pair.failure() == "layer 0 failed its checksum"
    assert not pair.target.data.any()


async def test_a_piece_sent_twice_is_refused(pair):
    pair.pull()
    pair.store(2)
    await until(lambda: pair.layers_copied() == 2)
    pair.sender.send(SendLayers(read_id=0, layers=range(2), blocks=pair.blocks))
    assert await pair.failure() == "a piece is repeated or out of range"


async def test_a_lease_withdrawn_mid_copy_is_never_confirmed(pair):
    pair.pull()
    pair.store(3)
    await until(lambda: pair.layers_copied() == 3)
    pair.perform(pair.holder.withdraw(KEY))
    assert pair.pool.used == 5
    assert await pair.failure() == "the request was cancelled"


async def test_a_receiver_that_gives_up_ends_the_lease(pair):
    pair.pull()
    pair.store(3)
    await until(lambda: pair.layers_copied() == 3)
    pair.puller.stop(StopPull(KEY))
    assert await pair.failure() == "the pull was stopped"


async def test_an_offer_from_an_earlier_incarnation_is_refused(pair):
    pair.offer = type(pair.offer).FromString(pair.offer.SerializeToString())
    pair.offer.holder.worker_id = "an earlier holder"
    pair.pull()
    assert await pair.failure() == "the lease has ended"
    pair.holder.withdraw(KEY)


async def test_another_layout_is_refused_with_the_cure(pair):
    other = SharedKV.create(KVLayout(layers=6, block_bytes=1024, contents="another model"), 12)
    Puller(other, pair.outcome.set_result).start(StartPull(pair.offer, TARGET))
    assert "same model, back end and dtype" in await pair.failure()
    pair.holder.withdraw(KEY)


async def test_a_silent_holder_is_given_up_on(pair, monkeypatch):
    monkeypatch.setattr(net, "SILENCE_LIMIT_S", 0.3)
    monkeypatch.setattr(sender, "HEARTBEAT_S", 0.6)
    pair.pull()
    assert await pair.failure() == "the peer was silent for 0.3 s"


async def test_heartbeats_keep_a_pull_alive_through_a_long_step(pair, monkeypatch):
    monkeypatch.setattr(net, "SILENCE_LIMIT_S", 0.5)
    pair.pull()
    await asyncio.sleep(1.0)
    pair.store(6)
    assert isinstance(await pair.outcome, PullSucceeded)


@pytest.mark.parametrize("nonsense", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2\xff\xff"])
async def test_nonsense_on_the_port_harms_no_lease(pair, nonsense):
    reader, writer = await asyncio.open_connection("127.0.0.1", pair.offer.holder.port)
    writer.write(nonsense)
    assert await reader.read() == b""
    writer.close()
    pair.store(6)
    pair.pull()
    assert isinstance(await pair.outcome, PullSucceeded)

"""One pull's connection: what the producer and the consumer do, over simulated links."""

from collections.abc import Callable
from dataclasses import dataclass

from hotstage.kv_transfer.handoff import (
    HandoffEvent,
    PullFailed,
    PullSucceeded,
    ReadEnded,
    ReadRequested,
    SendLayers,
    StartPull,
)
from hotstage.kv_transfer.layout import Bytes, KVMemory
from hotstage.scheduler.sequence import AttemptKey
from hotstage.tools.sim.clock import Clock, Link


@dataclass(slots=True)
class End:
    kv: KVMemory
    notify: Callable[[HandoffEvent], None]
    inbound: Link
    is_open: bool = True


class SimTransfer:
    def __init__(self, clock: Clock, read_id: int, order: StartPull, producer: End, consumer: End):
        self.key = AttemptKey.of(order.offer)
        self.producer, self.consumer = producer, consumer
        self._clock = clock
        self._began_at = clock.now
        self._read_id = read_id
        self._blocks = order.manifest.block_ids
        request = order.request(consumer.kv.layout, "sim")
        producer.inbound.send(lambda: self._tell_producer(ReadRequested(read_id, request)))

    def send(self, order: SendLayers, takes_s: float) -> None:
        layers = slice(order.layers.start, order.layers.stop)
        data = self.producer.kv.read(layers, order.manifest.block_ids)
        self.consumer.inbound.send(lambda: self._receive(layers, data), takes_s)

    def stop_read(self, reason: str) -> None:
        self._clock.call_at(self._clock.now, self._close_read)
        self.consumer.inbound.send(lambda: self._close_pull(PullFailed(self.key, reason)))

    def stop_pull(self) -> None:
        stopped = PullFailed(self.key, "the pull was stopped")
        self._clock.call_at(self._clock.now, lambda: self._close_pull(stopped))
        self.producer.inbound.send(self._close_read)

    def _receive(self, layers: slice, data: Bytes) -> None:
        if self.consumer.is_open:
            self.consumer.kv.write(layers, self._blocks, data)
            if layers.stop == self.consumer.kv.layout.layers:
                self.producer.inbound.send(self._confirm)

    def _confirm(self) -> None:
        if self.producer.is_open:
            succeeded = PullSucceeded(self.key, "sim", self._clock.now - self._began_at)
            self.consumer.inbound.send(lambda: self._close_pull(succeeded))
            self._close_read()

    def _tell_producer(self, event: HandoffEvent) -> None:
        if self.producer.is_open:
            self.producer.notify(event)

    def _close_read(self) -> None:
        self._tell_producer(ReadEnded(self._read_id))
        self.producer.is_open = False

    def _close_pull(self, outcome: PullSucceeded | PullFailed) -> None:
        if self.consumer.is_open:
            self.consumer.is_open = False
            self.consumer.notify(outcome)

"""Reading a pull's connection. Every wait has a deadline, which a heartbeat renews."""

from hotstage.net import Connection, PeerError, deadline
from hotstage.protos.transfer_pb2 import Frame


class RefusalError(PeerError):
    """The producer refused a pull or a transport. The message is its reason."""


class MismatchError(PeerError):
    """These two workers can exchange no KV, by any transport."""


async def expect(connection: Connection, *kinds: str, timeout_s: float | None = None) -> Frame:
    """Returns the next frame other than a heartbeat, which must be of one of these kinds."""
    while True:
        async with deadline(timeout_s):
            frame = await connection.receive(Frame)
        received = frame.WhichOneof("kind")
        if received in kinds:
            return frame
        if received == "refusal":
            raise RefusalError(frame.refusal)
        if received == "mismatch":
            raise MismatchError(frame.mismatch)
        if received is not None:
            raise PeerError(f"expected a {' or '.join(kinds)} frame and got a {received} frame")

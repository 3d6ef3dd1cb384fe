"""Reading a pull's connection. Every wait has a deadline, which a heartbeat renews."""

from hotstage.net import Connection, PeerError, deadline
from hotstage.protos.worker_pb2 import Frame


async def expect(connection: Connection, kind: str) -> Frame:
    """The next frame other than a heartbeat, which must be of this kind."""
    while True:
        async with deadline():
            frame = await connection.receive(Frame)
        received = frame.WhichOneof("kind")
        if received == kind:
            return frame
        if received == "refusal":
            raise PeerError(frame.refusal)
        if received is not None:
            raise PeerError(f"expected a {kind} frame and got a {received} frame")

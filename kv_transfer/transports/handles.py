"""Passes a pool's handle to another process on this host, through a Unix socket."""

import socket

from hotstage.kv_transfer.layout import Handle
from hotstage.protos.transfer_pb2 import Export

MAX_SHARDS = 64
MAX_EXPORT_BYTES = 1 << 16


def send_handle(connection: socket.socket, handle: Handle) -> None:
    socket.send_fds(connection, [handle.export.SerializeToString()], handle.descriptors)


def receive_handle(connection: socket.socket) -> Handle:
    export, descriptors, _, _ = socket.recv_fds(connection, MAX_EXPORT_BYTES, MAX_SHARDS)
    if not export:
        raise ConnectionError("the peer sent no memory")
    return Handle(Export.FromString(export), descriptors)

"""Messages to and from saltern: msgpack, with its length in front."""

import socket
import struct

LENGTH = struct.Struct(">I")


def send(connection: socket.socket, packed: bytes) -> None:
    connection.sendall(LENGTH.pack(len(packed)) + packed)


def receive(connection: socket.socket) -> bytes | None:
    """Returns None if the other end has closed."""
    header = receive_exactly(connection, LENGTH.size)
    return header and receive_exactly(connection, *LENGTH.unpack(header))


def receive_exactly(connection: socket.socket, size: int) -> bytes | None:
    received = b""
    while len(received) < size:
        part = connection.recv(size - len(received), socket.MSG_WAITALL)
        if not part:
            return None
        received += part
    return received

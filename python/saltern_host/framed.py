"""Messages to and from saltern: msgpack, with its length in front."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

LENGTH = struct.Struct(">I")
# A process that a plug-in forks must not keep these open, or their other ends would not see this one die.
PRIVATE: list[socket.socket] = []


def close_private() -> None:
    while PRIVATE:
        PRIVATE.pop().close()


os.register_at_fork(after_in_child=close_private)


@contextlib.contextmanager
def closed_in_children(connection: socket.socket) -> Iterator[None]:
    connection.set_inheritable(False)
    PRIVATE.append(connection)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            PRIVATE.remove(connection)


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

"""The forks that do the pieces of one pillar after another.

A fork costs more than the pieces of most pillars. So while pillars keep coming, the host keeps spare forks. One goes on
to the next pillar only if `leftovers.py` shows it to be clean. A pillar that finds no spare gets a fork of its own.
"""

import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from .leftovers import Leftovers
from .site import Site

# A spare tells the host that it is ready for a pillar, or that it has ended too soon to be worth its start.
READY = b"r"
WASTED = b"w"
WORTHWHILE_PILLARS = 5
# After a spare was wasted, this many pillars pass before the next is started.
PILLARS_WITHOUT_SPARE = 100
START_SECONDS = 60
IDLE_SECONDS = 30
# A spare ends after this many pillars, whatever it may leak outside Python.
MAX_PILLARS = 1000
MAX_CALL = 128 << 10
# Python 3.10 keeps a frame for each function that it has run, so no process would be clean.
CAN_BE_CLEAN = sys.version_info >= (3, 11)


class Spares:
    """The host's side."""

    def __init__(self) -> None:
        self.channels: list[socket.socket] = []
        self.starting: socket.socket | None = None
        self.version: object = None
        self.pillars_to_pass = 0
        self.last_miss = -math.inf
        os.register_at_fork(after_in_child=self.dismiss)

    def hand_over(self, version: object, connection: socket.socket, call: bytes) -> bool:
        """Returns whether a spare has taken the call. The spares of another `version` of the host end."""
        if version != self.version:
            self.dismiss()
            self.version = version
            self.pillars_to_pass = 0
        return any(self.offer(channel, connection, call) for channel in list(self.channels))

    def offer(self, channel: socket.socket, connection: socket.socket, call: bytes) -> bool:
        word = b""
        try:
            word = channel.recv(1)
        except BlockingIOError:
            return False
        except OSError:
            pass
        if word == WASTED or (channel is self.starting and word != READY):
            self.pillars_to_pass = PILLARS_WITHOUT_SPARE
        if channel is self.starting:
            self.starting = None

        if word == READY and len(call) <= MAX_CALL:
            # The spare may just have tired of waiting.
            with contextlib.suppress(OSError):
                socket.send_fds(channel, [call], [connection.fileno()])
                return True
        self.channels.remove(channel)
        channel.close()
        return False

    def new_channel(self) -> socket.socket | None:
        """Call this when a pillar has found no spare. If one is worth starting, returns its end of a channel."""
        was_alone = time.monotonic() - self.last_miss > IDLE_SECONDS
        self.last_miss = time.monotonic()
        if self.pillars_to_pass:
            self.pillars_to_pass -= 1
            return None
        if was_alone or self.starting:
            return None
        self.starting, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.starting.setblocking(False)
        self.channels.append(self.starting)
        return theirs

    def dismiss(self) -> None:
        self.starting = None
        while self.channels:
            self.channels.pop().close()


class Spare:
    """The fork's side."""

    def __init__(self, site: Site, channel: socket.socket) -> None:
        # No call waits for this start, so nothing else would end it if a library hangs.
        signal.alarm(START_SECONDS)
        self.channel = channel
        self.libraries = site.libraries
        self.libraries.import_for_spare()
        self.leftovers = Leftovers(site.opts)
        self.served = 0
        self.is_ready = True
        signal.alarm(0)
        self.tell(READY)

    def next_call(self) -> tuple[socket.socket, bytes] | None:
        """Waits for the next pillar. Returns None if this process is to end."""
        if not self.is_ready:
            return None
        self.is_ready = False
        self.served += 1
        self.channel.settimeout(IDLE_SECONDS)
        try:
            call, descriptors, _, _ = socket.recv_fds(self.channel, MAX_CALL, 1)
        except TimeoutError:
            # From here on the host cannot send, and what it has just sent can still be read.
            self.channel.shutdown(socket.SHUT_RD)
            call, descriptors, _, _ = socket.recv_fds(self.channel, MAX_CALL, 1)
        return (socket.socket(fileno=descriptors[0]), call) if descriptors else None

    def run(self, pillar: Callable[[], object]) -> None:
        """Tells the host before the master is answered, so that the next pillar finds this process."""
        is_clean = self.leftovers.is_clean_after(lambda: self.libraries.report_after(pillar))
        self.is_ready = is_clean and not self.libraries.has_reported and self.served < MAX_PILLARS
        if self.is_ready:
            self.tell(READY)
        elif self.served < WORTHWHILE_PILLARS:
            self.tell(WASTED)

    def tell(self, word: bytes) -> None:
        # The host may have dismissed this spare.
        with contextlib.suppress(OSError):
            self.channel.send(word)

"""The forks that have done the pieces of a pillar, and wait for another.

A fork costs more than the pieces of most pillars. So a process goes on to the next pillar if `leftovers.py` shows it to
be clean. In any doubt it ends, and the host forks anew.
"""

import contextlib
import os
import socket

from .leftovers import Leftovers
from .libraries import Libraries

# A fork tells the host that it is clean, or that one of its first pillars has left something.
CLEAN = b"c"
UNCLEAN = b"u"
IDLE_SECONDS = 5
# A process ends after this many pillars, whatever it may leak outside Python.
MAX_PILLARS = 1000
MAX_CALL = 128 << 10
# The test makes a process's start slow. If one fails it within this many pillars, some forks skip it and serve once.
UNPROFITABLE_PILLARS = 5
FORKS_WITHOUT_TEST = 50


class Spares:
    """The host's side."""

    def __init__(self) -> None:
        self.channels: list[socket.socket] = []
        self.version: object = None
        self.tests_to_skip = 0
        os.register_at_fork(after_in_child=self.dismiss)

    def hand_over(self, version: object, connection: socket.socket, call: bytes) -> bool:
        """Returns whether a fork has taken the call. Forks of another `version` of the host end."""
        if version != self.version:
            self.dismiss()
            self.version = version
            self.tests_to_skip = 0

        for channel in list(self.channels):
            try:
                word = channel.recv(1)
                if word == CLEAN and len(call) <= MAX_CALL:
                    socket.send_fds(channel, [call], [connection.fileno()])
                    return True
                if word == UNCLEAN:
                    self.tests_to_skip = FORKS_WITHOUT_TEST
            except BlockingIOError:
                continue
            except OSError:
                pass
            self.channels.remove(channel)
            channel.close()
        return False

    def new_channel(self) -> socket.socket | None:
        """Returns the end for the next fork, unless that is to serve only once."""
        if self.tests_to_skip:
            self.tests_to_skip -= 1
            return None
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        self.channels.append(ours)
        return theirs

    def dismiss(self) -> None:
        while self.channels:
            self.channels.pop().close()


class Spare:
    """The fork's side. Each pillar is done inside `with`."""

    def __init__(self, channel: socket.socket | None, libraries: Libraries) -> None:
        """Without a channel to the host, the fork serves only once."""
        self.channel = channel
        self.libraries = libraries
        self.leftovers = Leftovers() if channel else None
        self.pillars_left = MAX_PILLARS
        self.is_clean = False

    def __enter__(self) -> None:
        self.pillars_left -= 1
        self.is_clean = False
        if self.leftovers:
            self.leftovers.watch()

    def __exit__(self, error: object, _value: object, _traceback: object) -> None:
        """Tells the host before the master is answered, so that the next pillar finds this process."""
        # A fork that has had to import a library ends. The next one gets it from the host.
        if self.libraries.report() or error or not self.pillars_left:
            return
        if not (self.leftovers and self.channel):
            return
        self.is_clean = not self.leftovers.exist()
        if self.is_clean or MAX_PILLARS - self.pillars_left <= UNPROFITABLE_PILLARS:
            # The host may have dismissed this fork.
            with contextlib.suppress(OSError):
                self.channel.send(CLEAN if self.is_clean else UNCLEAN)

    def next_call(self) -> tuple[socket.socket, bytes] | None:
        """Waits for the next pillar. Returns None if this process is to end."""
        if not (self.is_clean and self.channel):
            return None
        self.channel.settimeout(IDLE_SECONDS)
        try:
            call, descriptors, _, _ = socket.recv_fds(self.channel, MAX_CALL, 1)
        except TimeoutError:
            # From here on the host cannot send, and what it has just sent can still be read.
            self.channel.shutdown(socket.SHUT_RD)
            call, descriptors, _, _ = socket.recv_fds(self.channel, MAX_CALL, 1)
        return (socket.socket(fileno=descriptors[0]), call) if descriptors else None

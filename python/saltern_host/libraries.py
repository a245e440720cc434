"""Imports in the host what its forks have had to import, so that later forks need not.

A stock worker imports a plug-in's libraries once. Here, each fork would pay for them again. Only installed libraries
count: a site's own modules are never kept, so an edit of one counts at once.
"""

import contextlib
import importlib
import os
import socket
import sys
import sysconfig

INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
MAX_REPORT = 60_000


class Libraries:
    def __init__(self) -> None:
        self.inbox, self.outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.inbox.setblocking(False)
        self.outbox.setblocking(False)
        self.learnt: list[str] = []
        self.installed_at = installation_times()
        self.count_at_fork = 0

    def import_reported(self) -> None:
        """The host calls this before it forks."""
        if self.learnt and installation_times() != self.installed_at:
            for name in self.learnt:
                sys.modules.pop(name, None)
            self.learnt.clear()

        with contextlib.suppress(BlockingIOError):
            while names := self.inbox.recv(MAX_REPORT).decode().split():
                self.import_all(names)
        self.count_at_fork = len(sys.modules)

    def import_all(self, names: list[str]) -> None:
        if not self.learnt:
            self.installed_at = installation_times()
        known = set(sys.modules)
        for name in names:
            # A fork that needs a library which fails here tries for itself, and reports the cause.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        self.learnt.extend(name for name in sys.modules if name not in known)

    def report(self) -> None:
        """A fork calls this at its end."""
        if len(sys.modules) == self.count_at_fork:
            return
        names = [name for name in list(sys.modules)[self.count_at_fork :] if is_library(name)]
        report = " ".join(names).encode()[:MAX_REPORT]
        if report:
            with contextlib.suppress(OSError):
                self.outbox.send(report)


def is_library(name: str) -> bool:
    """What Salt's loader has loaded belongs to that loader, and so to one minion."""
    path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
    return path.startswith(INSTALLED) and not name.startswith("salt.loaded")


def installation_times() -> list[int]:
    """Installing or upgrading a package changes the directory that holds it."""
    return [os.stat(path).st_mtime_ns for path in INSTALLED if os.path.isdir(path)]

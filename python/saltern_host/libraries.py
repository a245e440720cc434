"""Imports in the host what its forks have had to import, so that later forks need not.

A stock worker imports a plug-in's libraries once. Here, each fork would pay for them again. Only installed libraries
count: a site's own modules are never kept, so an edit of one counts at once.
"""

import contextlib
import importlib
import itertools
import logging
import os
import socket
import sys
import sysconfig
from typing import Any

INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
MAX_REPORT = 60_000
LOADED = "salt.loaded."
LOGGERS = logging.root.manager.loggerDict


class Libraries:
    def __init__(self) -> None:
        self.inbox, self.outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.inbox.setblocking(False)
        self.outbox.setblocking(False)
        self.learnt: list[str] = []
        self.installed_at = installation_times()
        # This rises whenever the host has learnt or forgotten something.
        self.version = 0
        self.modules_at_fork = 0
        self.loggers_at_fork = 0

    def import_reported(self) -> None:
        """The host calls this before it forks."""
        if self.learnt and installation_times() != self.installed_at:
            for name in self.learnt:
                sys.modules.pop(name, None)
            self.learnt.clear()
            self.version += 1

        with contextlib.suppress(BlockingIOError):
            while names := self.inbox.recv(MAX_REPORT).decode(errors="ignore").split():
                self.import_all(names)
        self.modules_at_fork = len(sys.modules)
        self.loggers_at_fork = len(LOGGERS)

    def import_all(self, names: list[str]) -> None:
        if not self.learnt:
            self.installed_at = installation_times()
        known = set(sys.modules)
        loggers = len(LOGGERS)
        for name in names:
            # A fork that needs a library which fails here tries for itself, and reports the cause.
            with contextlib.suppress(Exception):
                (logging.getLogger if name.startswith(LOADED) else importlib.import_module)(name)
        self.learnt.extend(name for name in sys.modules if name not in known)
        if len(sys.modules) > len(known) or len(LOGGERS) > loggers:
            self.version += 1

    def report(self) -> bool:
        """A fork calls this after a pillar. Returns whether it had anything to report."""
        libraries = [name for name in added_to(sys.modules, self.modules_at_fork) if is_library(name)]
        # The logger of a plug-in outlives the plug-in, so the host makes that too.
        loggers = [name for name in added_to(LOGGERS, self.loggers_at_fork) if name in sys.modules]
        report = " ".join(libraries + [name for name in loggers if name.startswith(LOADED)])
        if report:
            with contextlib.suppress(OSError):
                self.outbox.send(report.encode()[:MAX_REPORT])
        return bool(report)


def added_to(entries: dict[str, Any], size_before: int) -> list[str]:
    """Returns the last keys, without touching the others: in a fork, that would copy their pages."""
    return list(itertools.islice(reversed(entries), max(len(entries) - size_before, 0)))[::-1]


def is_library(name: str) -> bool:
    """What Salt's loader has loaded belongs to that loader, and so to one minion."""
    path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
    return path.startswith(INSTALLED) and not name.startswith(LOADED)


def installation_times() -> list[int]:
    """Installing or upgrading a package changes the directory that holds it."""
    return [os.stat(path).st_mtime_ns for path in INSTALLED if os.path.isdir(path)]

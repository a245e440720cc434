"""Imports ahead of time the libraries that pillars have needed.

A fork reports what it has had to import. The host imports that if it is all Python's or Salt's. Any other library may
make a connection, a thread or a seed as it loads, which forks must not share, so each spare imports it for itself. A
site's own modules are never kept, so an edit of one counts at once.
"""

import contextlib
import importlib
import itertools
import json
import logging
import os
import site
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterable
from typing import Any

# Salt's own packages keep what `salt-pip` installs in `extras-3.N`.
EXTRAS = [path for path in sys.path if os.path.basename(path).startswith("extras-")]
INSTALLED = tuple(path + os.sep for path in (sysconfig.get_path("stdlib"), *site.getsitepackages(), *EXTRAS))
SHARED_PACKAGES = {"salt", *sys.stdlib_module_names}
MAX_NAMES = 1000
MAX_REPORT = 128 << 10
LOADED = "salt.loaded."
LOGGERS = logging.root.manager.loggerDict


class Libraries:
    def __init__(self) -> None:
        self.inbox, self.outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.inbox.setblocking(False)
        self.outbox.setblocking(False)
        # These are kept in the order of their first import.
        self.for_spares: dict[str, None] = {}
        self.has_reported = False

    def learn(self) -> object:
        """The host calls this before it forks. What it returns changes if a spare would now start differently."""
        with contextlib.suppress(BlockingIOError):
            while report := self.inbox.recv(MAX_REPORT):
                self.take_report(**json.loads(report))
        installed_at = installation_times() if self.for_spares else None
        return len(sys.modules), len(LOGGERS), len(self.for_spares), installed_at

    def take_report(self, libraries: list[str], loggers: list[str]) -> None:
        for name in loggers:
            logging.getLogger(name)
        if all(name.partition(".")[0] in SHARED_PACKAGES for name in libraries):
            import_all(libraries)
        else:
            self.for_spares.update(dict.fromkeys(libraries))

    def import_for_spare(self) -> None:
        import_all(self.for_spares)

    def report_after(self, pillar: Callable[[], object]) -> None:
        modules_before = len(sys.modules)
        loggers_before = len(LOGGERS)
        pillar()

        libraries = [name for name in added_to(sys.modules, modules_before) if is_library(name)]
        # The logger of a plug-in outlives the plug-in, so the host makes that too.
        loggers = [name for name in added_to(LOGGERS, loggers_before) if name in sys.modules and not is_library(name)]
        if libraries or loggers:
            self.has_reported = True
            report = json.dumps({"libraries": libraries[-MAX_NAMES:], "loggers": loggers[-MAX_NAMES:]}).encode()
            if len(report) <= MAX_REPORT:
                with contextlib.suppress(OSError):
                    self.outbox.send(report)


def import_all(names: Iterable[str]) -> None:
    for name in names:
        # A pillar that needs a library which fails here tries for itself, and reports the cause.
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def added_to(entries: dict[str, Any], size_before: int) -> list[str]:
    """Returns the last keys, without touching the others: in a fork, that would copy their pages."""
    return list(itertools.islice(reversed(entries), max(len(entries) - size_before, 0)))[::-1]


def file_of(name: str) -> str:
    return getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""


def is_library(name: str) -> bool:
    """What Salt's loader has loaded belongs to that loader, and so to one minion."""
    return file_of(name).startswith(INSTALLED) and not name.startswith(LOADED)


def forget_own_modules(modules_before: int) -> None:
    """Has each fork import anew those of the latest modules that are the site's own."""
    for name in added_to(sys.modules, modules_before):
        is_salts_plugin = name.startswith(LOADED + "int.")
        if file_of(name) and not is_library(name) and not is_salts_plugin:
            del sys.modules[name]


def installation_times() -> list[int]:
    """Installing or upgrading a package changes the directory that holds it."""
    return [os.stat(path).st_mtime_ns for path in INSTALLED if os.path.isdir(path)]

"""Finds out whether a pillar has left anything behind in its process.

No object that a pillar makes may outlive it. For a process's first pillars, which also fill Python's caches, that is
shown by tracing each allocation. Tracing is slow, so after those the blocks of memory are counted. Every older object
is kept alive, so a new one cannot hide in the count by taking the place of another.

What changes without a new object is compared: the globals of every library, the settings, and the process's state.
"""

import array
import gc
import importlib
import itertools
import locale
import logging
import os
import random
import re
import socket
import sys
import threading
import tracemalloc
import urllib.parse
from collections.abc import Callable
from typing import Any

import salt.utils.decorators

from . import blank, framed
from .data import Data, fingerprint

log = logging.getLogger(__name__)

TRACED_PILLARS = 2
# What survives from these files is a cache of code or of types, or the room of a list that has been put back.
BOOKKEEPING = (
    "<frozen importlib.",
    "<frozen abc>",
    "/abc.py",
    tracemalloc.__file__,
    blank.__file__,
    framed.__file__,
    __file__,
)
# Python 3.13 has renamed this.
clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class Leftovers:
    def __init__(self, opts: Data) -> None:
        """A fork makes this before it has heard of any minion."""
        # Python counts these calls, and a number above 256 takes a block.
        for _ in range(257):
            importlib.invalidate_caches()

        self.opts = opts
        self.table_sizes = table_sizes()
        self.pillars_to_trace = TRACED_PILLARS
        self.modules = set(sys.modules)
        sys.path_importer_cache.clear()
        self.globals = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        self.globals_at_first = gc.get_referents(*self.globals)
        self.state_at_first: list[Any] = []
        self.kept_alive = all_objects()
        gc.freeze()
        # Each pillar ends with a collection, so one of a usual size needs no other.
        gc.set_threshold(100_000)

    def is_clean_after(self, pillar: Callable[[], object]) -> bool:
        # Salt's `random.rand_int` takes a seed, from which the next pillar's numbers would follow.
        random.seed()
        # This is first taken during a call, because that has an open file.
        self.state_at_first = self.state_at_first or self.state()
        if self.pillars_to_trace:
            self.pillars_to_trace -= 1
            cause = self.trace(pillar)
        else:
            cause = self.count(pillar)

        if not cause and gc.get_referents(*self.globals) != self.globals_at_first:
            cause = "a library's global has changed"
        if not cause and self.state() != self.state_at_first:
            cause = "the settings or the state of the process have changed"
        if cause:
            log.debug("a pillar's process is not used again, because %s", cause)
        return not cause

    def trace(self, pillar: Callable[[], object]) -> str | None:
        tracemalloc.start()
        pillar()
        self.tidy()
        traces = tracemalloc.take_snapshot().traces
        tracemalloc.stop()

        files = {trace.traceback[0].filename for trace in traces if trace.size not in self.table_sizes}
        foreign = sorted(file for file in files if not any(part in file for part in BOOKKEEPING))
        return f"objects are left from {', '.join(foreign)}" if foreign else None

    def count(self, pillar: Callable[[], object]) -> str | None:
        # A number in a variable would take a block itself.
        blocks = array.array("q", [0, 0])
        self.tidy()
        blocks[0] = sys.getallocatedblocks()
        pillar()
        self.tidy()
        blocks[1] = sys.getallocatedblocks()
        return "objects are left" if blocks[1] != blocks[0] else None

    def tidy(self) -> None:
        """Drops the modules that a pillar has loaded, the caches that it has filled, and what only refers to itself."""
        while next(reversed(sys.modules)) not in self.modules:
            sys.modules.popitem()
        sys.path_importer_cache.clear()
        re.purge()
        urllib.parse.clear_cache()  # type: ignore[attr-defined]
        logging.root.setLevel(logging.root.level)
        salt.utils.decorators.Depends.dependency_dict.clear()
        clear_type_cache()
        gc.collect()

    def state(self) -> list[Any]:
        umask = os.umask(0o077)
        os.umask(umask)
        return [
            fingerprint(self.opts),
            dict(os.environb),
            os.getcwd(),
            umask,
            os.getresuid(),
            os.getresgid(),
            len(os.listdir("/proc/self/fd")),
            threading.active_count(),
            list(sys.path),
            locale.setlocale(locale.LC_ALL),
            socket.getdefaulttimeout(),
        ]


def as_file_name(path: str) -> str:
    """Returns a copy that may survive, because the tracing keeps the name of each file whose code it has seen."""
    return "".join(path)


def table_sizes() -> set[int]:
    """A dict from which as much has been removed as was added may still have moved to a table of one of these sizes."""
    numbers = range(1 << 16)
    tables = (dict.fromkeys(keys[: 1 << power]) for keys in (numbers, list(map(str, numbers))) for power in range(17))
    return {sys.getsizeof(table) - sys.getsizeof({}) for table in tables}


def all_objects() -> list[Any]:
    """The collector lists neither plain values nor the dicts that hold only those."""
    gc.unfreeze()
    listed = gc.get_objects()
    inside = gc.get_referents(*listed)
    dicts = {id(held): held for held in inside if type(held) is dict}.values()
    return [listed, inside, gc.get_referents(*dicts), list(itertools.chain.from_iterable(dicts))]

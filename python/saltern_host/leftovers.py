"""Finds out whether a pillar has left anything behind in its process.

During a process's first pillars, every allocation is traced, and none may survive. Tracing is slow, so after those it
is enough that the process holds no more blocks of memory than before. After every pillar, the globals of every library
and the state of the process must be as they were.
"""

import gc
import importlib
import logging
import os
import random
import re
import sys
import threading
import tracemalloc
import urllib.parse
from typing import Any

import salt.utils.decorators

from . import blank, framed

log = logging.getLogger(__name__)

# The count of blocks is steady only from the end of the second pillar.
TRACED_PILLARS = 2
# What survives from these files is a cache of code or of types, or the room of a list that has been put back.
BOOKKEEPING = ("<frozen importlib.", "<frozen abc>", "/abc.py", blank.__file__, framed.__file__, __file__)
# A dict from which as much has been removed as was added may still have moved to a new table, of one of these sizes.
TABLE_SIZES = {
    sys.getsizeof(dict.fromkeys(map(kind, range(1 << power)))) - sys.getsizeof({})
    for kind in (str, int)
    for power in range(18)
}
# Python counts these calls, and a number above 256 takes a block. That would look like a leftover in some later pillar.
for _ in range(257):
    importlib.invalidate_caches()


class Leftovers:
    def __init__(self) -> None:
        """A fork makes this before its first pillar."""
        self.modules = set(sys.modules)
        self.finders = set(sys.path_importer_cache)
        self.globals = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        self.globals_at_first = [dict(names) for names in self.globals]
        self.state: list[Any] = []
        self.blocks = sys.getallocatedblocks()
        self.pillars_to_trace = TRACED_PILLARS
        gc.freeze()
        # Each pillar ends with a collection, so one of a usual size needs no other.
        gc.set_threshold(100_000)

    def watch(self) -> None:
        """Call this before each pillar."""
        # Salt's `random.rand_int` takes a seed, from which the next pillar's numbers would follow.
        random.seed()
        self.state = process_state()
        if self.pillars_to_trace:
            self.pillars_to_trace -= 1
            tracemalloc.start()

    def exist(self) -> bool:
        """Drops the modules that the pillar has loaded, and looks at what is left."""
        drop_added(sys.modules, self.modules)
        drop_added(sys.path_importer_cache, self.finders)
        collect()
        was_traced = tracemalloc.is_tracing()
        if was_traced and has_survivors():
            return True
        if self.globals != self.globals_at_first or process_state() != self.state:
            log.debug("a pillar's process is not used again, because a global or the process has changed")
            return True

        collect()
        before = self.blocks
        self.blocks = sys.getallocatedblocks()
        return self.blocks > before and not was_traced


def as_file_name(path: str) -> str:
    """Returns a copy that may survive, because the tracing keeps the name of each file whose code it has seen."""
    return "".join(path)


def process_state() -> list[Any]:
    umask = os.umask(0o077)
    os.umask(umask)
    descriptors = len(os.listdir("/proc/self/fd"))
    return [umask, os.getcwd(), os.getresuid(), os.getresgid(), threading.active_count(), descriptors, list(sys.path)]


def drop_added(entries: dict[str, Any], known: set[str]) -> None:
    for name in entries.keys() - known:
        del entries[name]


def collect() -> None:
    """Empties the caches that every pillar fills, and frees what only refers to itself."""
    re.purge()
    urllib.parse.clear_cache()  # type: ignore[attr-defined]
    logging.root.setLevel(logging.root.level)
    salt.utils.decorators.Depends.dependency_dict.clear()
    sys._clear_type_cache()
    gc.collect()


def has_survivors() -> bool:
    traces = tracemalloc.take_snapshot().traces
    tracemalloc.stop()
    files = {trace.traceback[0].filename for trace in traces if trace.size not in TABLE_SIZES}
    foreign = sorted(file for file in files if not any(part in file for part in (*BOOKKEEPING, tracemalloc.__file__)))
    if foreign:
        log.debug("a pillar's process is not used again, because of what is left from %s", ", ".join(foreign))
    return bool(foreign)

"""Keeps a `cache` other than `localfs` the same as the minions' data in `cachedir`, from which saltern serves.

An entry that the master has marked as changed goes to the external cache. For any other entry the external cache is
right, so what a runner clears there is cleared here. The marks are files, and outlast an outage of either side.
"""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import salt.cache

from .site import Data, Site

log = logging.getLogger(__name__)
PROBE = ("saltern", "probe")
# A cache that lacks this entry has lost its data, or has never had ours. No runner has cleared it.
FILLED = ("saltern", "filled")
# No entry has this time, so one that is noted with it is read at the next check.
UNREAD = -1
POLL_SECONDS = 0.1
CHECK_SECONDS = 60
# A cache tells the time of an entry in whole seconds.
TIME_MARGIN = 2
# A mark is in one of these directories. An entry that the cache has refused is tried again at each check.
STAGES = ("changed", "storing", "refused")


class Entry(NamedTuple):
    """`kind` is `data` or `mine` in the layout of 3006, and `grains`, `pillar` or `mine` in that of 3008."""

    kind: str
    name: str


class Keeper:
    def __init__(self, opts: Data, is_3006: bool) -> None:
        self.is_3006 = is_3006
        self.kinds = ("data", "mine") if is_3006 else ("grains", "pillar", "mine")
        self.external = salt.cache.Cache(opts)
        self.local = salt.cache.Cache({**opts, "cache": "localfs"})
        # A cache's clock may be behind, so a time that has changed counts even if it is old.
        self.times: dict[Entry, Any] = {}
        self.cachedir = Path(opts["cachedir"])
        self.accepted_keys = Path(opts["pki_dir"], "minions")
        self.dir = self.cachedir / "saltern/cache/v1"
        for kind in self.kinds:
            for stage in STAGES:
                (self.dir / stage / kind).mkdir(mode=0o700, parents=True, exist_ok=True)

        # This file's time is that of the last check. Another cache has another file.
        settings = sorted((key, str(value)) for key, value in opts.items() if key.split(".")[0] in cache_keys(opts))
        self.checked = self.dir / f"checked-{hashlib.sha256(str((is_3006, settings)).encode()).hexdigest()}"

    def place(self, entry: Entry) -> tuple[str, str]:
        """Returns the bank and the key."""
        return (f"minions/{entry.name}", entry.kind) if self.is_3006 else entry

    def path(self, entry: Entry) -> Path:
        bank, key = self.place(entry)
        return self.cachedir / bank / f"{key}.p"

    def mark(self, stage: str, entry: Entry) -> Path:
        return self.dir / stage / entry.kind / entry.name

    def marked(self, stage: str) -> list[Entry]:
        return [Entry(kind, name) for kind in self.kinds for name in os.listdir(self.dir / stage / kind)]

    def move_marks(self, source: str, destination: str) -> None:
        for entry in self.marked(source):
            self.mark(source, entry).replace(self.mark(destination, entry))

    def is_marked(self, entry: Entry) -> bool:
        return any(self.mark(stage, entry).exists() for stage in STAGES)

    def store_changes(self) -> None:
        """A mark is moved before its file is read, so a later change gets a mark of its own."""
        self.move_marks("changed", "storing")
        for entry in self.marked("storing"):
            try:
                self.push_twice(entry)
            except Exception as error:
                # One entry that a working cache refuses, as for its size, must not hold up the others.
                self.ensure_working()
                log.error("the cache refuses the %s of %s: %s", entry.kind, entry.name, error)
                self.mark("storing", entry).replace(self.mark("refused", entry))
            else:
                self.mark("refused", entry).unlink(missing_ok=True)
                self.mark("storing", entry).unlink()

    def ensure_working(self) -> None:
        """Raises an exception if the cache is down, or full."""
        self.external.store(*PROBE, {})
        self.external.flush(*PROBE)

    def push_twice(self, entry: Entry) -> None:
        """The cache may have come back since the first try failed."""
        try:
            self.push(entry)
        except Exception:
            self.ensure_working()
            self.push(entry)

    def push(self, entry: Entry) -> None:
        if self.path(entry).exists():
            self.external.store(*self.place(entry), self.local.fetch(*self.place(entry)))
        elif self.is_3006 and not (self.accepted_keys / entry.name).exists():
            # Salt takes each bank under `minions` for a minion.
            self.external.flush(f"minions/{entry.name}")
        else:
            self.external.flush(*self.place(entry))

    def entries(self) -> Iterator[Entry]:
        """Yields what each accepted minion may have, and its pillars of other environments."""
        accepted = {name for name in os.listdir(self.accepted_keys) if not name.startswith(".")}
        for name in accepted:
            yield from (Entry(kind, name) for kind in self.kinds)
        if not self.is_3006:
            names = (path.stem for path in self.cachedir.glob("pillar/*:*.p"))
            yield from (Entry("pillar", name) for name in names if name not in accepted)

    def check(self) -> None:
        """Takes what has changed in the external cache. If that is new or emptied, the newer side wins."""
        began = time.time()
        last = self.checked.stat().st_mtime if self.checked.exists() else None
        if last is not None and not self.external.contains(*FILLED):
            log.warning("the cache has lost its data, and is being filled again")
            last = None
        next_store = began
        self.move_marks("refused", "changed")
        for entry in self.entries():
            try:
                self.check_entry(entry, last)
            except Exception as error:
                self.ensure_working()
                log.error("cannot take the %s of %s from the cache: %s", entry.kind, entry.name, error)
                self.times[entry] = UNREAD
            if time.time() > next_store:
                self.store_changes()
                next_store = time.time() + POLL_SECONDS

        self.store_changes()
        if last is None:
            self.external.store(*FILLED, {"version": 1})
        for other in self.dir.glob("checked-*"):
            if other != self.checked:
                other.unlink()
        self.checked.touch()
        os.utime(self.checked, (began, began))

    def check_entry(self, entry: Entry, last: float | None) -> None:
        path = self.path(entry)
        written = modified(path)
        updated = self.updated(entry)
        if last is None and written is not None and (updated is None or updated <= written):
            self.mark("changed", entry).touch()
            return
        is_as_before = self.times.get(entry, updated) == updated
        self.times[entry] = updated
        is_old = last is not None and updated is not None and updated < last - TIME_MARGIN
        if written is not None and is_old and is_as_before:
            return

        value = None if updated is None else self.external.fetch(*self.place(entry))
        is_same = written is not None and updated is not None and value == self.local.fetch(*self.place(entry))
        # The master may have written the file meanwhile.
        if is_same or self.is_marked(entry) or modified(path) != written:
            return
        if updated is None:
            # The cache may have been emptied during this check.
            if written is not None and self.external.contains(*FILLED):
                path.unlink(missing_ok=True)
        else:
            self.local.store(*self.place(entry), value)
            # The masters of a cluster keep the newest version, and this one may be old.
            os.utime(path, (updated, updated))

    def updated(self, entry: Entry) -> Any:
        """Returns None if there is no such entry. In a cache that keeps no times, each counts as new."""
        if not self.external.contains(*self.place(entry)):
            return None
        has_times = f"{self.external.driver}.updated" in self.external.modules
        return (has_times and self.external.updated(*self.place(entry))) or time.time()


def cache_keys(opts: Data) -> tuple[str, ...]:
    """Returns the first words of the settings that say where the cache is."""
    return ("cache", opts["cache"])


def modified(path: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime
    return None


def keep_cache(site: Site, is_3006: bool) -> NoReturn:
    """Ends with an error while the cache is down. The master shows that, and starts it again."""
    keeper = Keeper(site.opts, is_3006)
    request = keeper.dir / "check"
    next_check = time.monotonic()
    while True:
        keeper.store_changes()
        if request.exists() or time.monotonic() >= next_check:
            request.unlink(missing_ok=True)
            keeper.check()
            site.note(None)
            next_check = time.monotonic() + CHECK_SECONDS
        time.sleep(POLL_SECONDS)

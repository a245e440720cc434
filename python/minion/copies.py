"""Copies of a service's files, by which a turn is undone."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import shutil
import signal
from collections.abc import Iterator

JOURNAL = "journal.json"
JOURNAL_VERSION = 1


def copy(source: str, destination: str) -> None:
    """Copy a file or a link, with its owner and mode. A rename puts it in place, even over a running program."""
    draft = f"{destination}.saltern-draft"
    stat = os.lstat(source)
    _remove(draft)
    if not os.path.islink(source):
        # The draft is private until it has the mode of its source.
        os.close(os.open(draft, os.O_CREAT, 0o600))
    shutil.copy2(source, draft, follow_symlinks=False)
    os.lchown(draft, stat.st_uid, stat.st_gid)
    if not os.path.islink(source):
        _sync(draft)

    os.replace(draft, destination)
    _sync(os.path.dirname(destination))


@contextlib.contextmanager
def provisional(directory: str, paths: list[str]) -> Iterator[None]:
    """Undo what the block does to `paths`, unless it runs to its end. The caller holds the service's lock.

    If this process is killed, a guard undoes it at once. If the guard dies too, the journal in `directory` is left
    for `undo`.
    """
    undo(directory)
    _write_journal(directory, paths)
    guard_pipe = None
    try:
        guard_pipe = _start_guard(directory)
        yield
        _remove_journal(directory)
    finally:
        try:
            undo(directory)
        finally:
            if guard_pipe is not None:
                os.close(guard_pipe)


def undo(directory: str) -> None:
    """Put back the files of a `provisional` block that did not end. It is safe to repeat."""
    journal = os.path.join(directory, JOURNAL)
    if os.path.exists(journal):
        with open(journal) as file:
            earlier = json.load(file)["files"]
        for path, name in earlier.items():
            if name is None:
                _remove(path)
            elif not _is_same(os.path.join(directory, name), path):
                copy(os.path.join(directory, name), path)
        _remove_journal(directory)
    shutil.rmtree(directory, ignore_errors=True)


def _write_journal(directory: str, paths: list[str]) -> None:
    """Copy the files, and write the journal last, so that it names only whole copies."""
    os.mkdir(directory, 0o700)
    earlier: dict[str, str | None] = {}
    # Salt writes through a link.
    for number, path in enumerate(map(os.path.realpath, paths)):
        if os.path.isfile(path):
            copy(path, os.path.join(directory, str(number)))
            earlier[path] = str(number)
        elif not os.path.exists(path):
            earlier[path] = None

    draft = os.path.join(directory, "draft")
    with open(draft, "w") as file:
        json.dump({"version": JOURNAL_VERSION, "files": earlier}, file)
    _sync(draft)
    os.replace(draft, os.path.join(directory, JOURNAL))
    _sync(directory)
    _sync(os.path.dirname(directory))


def _remove_journal(directory: str) -> None:
    os.remove(os.path.join(directory, JOURNAL))
    _sync(directory)


def _start_guard(directory: str) -> int:
    """Start a process that calls `undo` when the returned descriptor is closed. It shares the caller's lock."""
    read_end, guard_pipe = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            # Salt and systemd end a job by signalling its process group, its children or its whole unit.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
            os.setsid()
            os.close(guard_pipe)
            if os.fork() == 0:
                os.read(read_end, 1)
                undo(directory)
        finally:
            os._exit(0)
    os.close(read_end)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return guard_pipe


def _is_same(first: str, second: str) -> bool:
    if not os.path.isfile(second):
        return False
    attributes = {(stat.st_mode, stat.st_uid, stat.st_gid) for stat in map(os.stat, (first, second))}
    filecmp.clear_cache()
    return len(attributes) == 1 and filecmp.cmp(first, second, shallow=False)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.remove(path)
        _sync(os.path.dirname(path))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Loads Salt once, and forks for each call.

The master sends one socket for each call over standard input. A call lives no longer than the master holds its end of
that socket, and whatever it leaks or breaks goes with its process. Only the forks of `spares.py` serve more than one
call.
"""

import contextlib
import fcntl
import functools
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import salt.payload

from . import (
    background,
    caches,
    checks,
    files,
    framed,
    git,
    logins,
    logs,
    pieces,
    pillar,
    reactions,
    returners,
    runners,
    spares,
)
from .site import Site

# The master calls each handler by its name, and passes arguments by their names.
HANDLERS: dict[str, Callable[..., Any]] = {
    handler.__name__: handler
    for handler in (
        caches.keep_cache,
        checks.load_plugins,
        checks.look_up,
        checks.master_id,
        files.hosted_file,
        files.hosted_links,
        files.hosted_list,
        files.update_files,
        git.make_git_copies,
        logins.authenticate,
        logins.get_token,
        logins.mk_token,
        pieces.pillar_pieces,
        pillar.pillar,
        pillar.tops,
        reactions.react,
        reactions.render_reaction,
        runners.peer_publish,
        runners.peer_run,
        runners.runner,
        runners.wheel,
        background.engine,
        background.process,
        background.scheduled,
        background.scheduler,
        background.tidy,
        returners.store,
    )
}
# With this byte, the master asks the host to build what a call needs before it forks.
PREPARE = b"p"
# These handlers work even while the settings lack their `sdb://` values.
CHECKS = (checks.load_plugins, checks.look_up, checks.master_id)

# This runs a call's handler, and may watch what that does.
Run = Callable[[Callable[[], Any]], Any]


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    framed.send(connection, salt.payload.dumps(message, use_bin_type=True))


def unpack(packed: bytes | None) -> Any:
    return salt.payload.loads(packed, encoding="utf-8")


def die_with(connection: socket.socket) -> None:
    """Has the kernel kill this process group when the other end closes. No stuck plug-in can prevent that."""
    os.setpgid(0, 0)
    fcntl.fcntl(connection, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)


def run_handler(site: Site, connection: socket.socket, call: dict[str, Any]) -> Any:
    logs.set_level(call["log_level"])
    # A sync may have brought modules to a directory that was not there when Salt was loaded.
    importlib.invalidate_caches()

    handler = HANDLERS[call["name"]]
    if site.sdb_error and handler not in CHECKS:
        site = Site(site.directory)
        if site.sdb_error:
            raise LookupError(f"the `sdb://` values cannot be looked up: {site.sdb_error}")

    before = site.note
    site.note = lambda note: send(connection, {"note": note})
    try:
        return handler(site, **call["arguments"])
    finally:
        site.note = before


def just_run(handler: Callable[[], Any]) -> Any:
    return handler()


def serve_call(site: Site, connection: socket.socket, packed: bytes | None = None, run: Run = just_run) -> None:
    """Serves one call. `packed` is its first message, if the host has read that already."""
    with connection, framed.closed_in_children(connection):
        call = unpack(packed or framed.receive(connection))
        die_with(connection)
        send(connection, {"pid": os.getpid()})
        try:
            result = run(functools.partial(run_handler, site, connection, call))
            outcome = salt.payload.dumps({"result": result}, use_bin_type=True)
        except BaseException as error:
            outcome = salt.payload.dumps({"error": logs.describe(error)}, use_bin_type=True)
        # This undoes `die_with`, so that no signal can cut the answer short.
        fcntl.fcntl(connection, fcntl.F_SETFL, 0)
        framed.send(connection, outcome)


def serve_as_spare(site: Site, channel: socket.socket) -> None:
    spare = spares.Spare(site, channel)
    while call := spare.next_call():
        serve_call(site, *call, spare.run)


def in_fork(work: Callable[[], None]) -> None:
    if os.fork():
        return
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        work()
    finally:
        os._exit(0)


def start_pillar(site: Site, forks: spares.Spares, connection: socket.socket, may_reuse: bool) -> None:
    """Builds the loaders for a call, which says nothing of its minion, and finds it a process."""
    packed = framed.receive(connection)
    if not packed:
        return
    # The fork meets the same failure, and can report it.
    with contextlib.suppress(Exception):
        if not site.sdb_error:
            site.compilers.prepare(**unpack(packed)["arguments"])
    version = (site.compilers.version, site.libraries.learn())
    if forks.hand_over(version, connection, packed):
        return

    in_fork(functools.partial(serve_call, site, connection, packed, site.libraries.report_after))
    connection.close()
    if may_reuse and (channel := forks.new_channel()):
        with channel:
            in_fork(functools.partial(serve_as_spare, site, channel))


def serve(directory: str) -> None:
    """Loads Salt, and forks for each socket that the master sends, until the master closes its end."""
    # The master's blocked signals are inherited, and plug-ins expect none.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    logs.send_to_master()
    control = socket.socket(fileno=sys.stdin.fileno())
    try:
        site = Site(directory)
    except Exception as error:
        send(control, {"error": logs.describe(error)})
        return
    logs.set_granular_levels(site.opts["log_granular_levels"] or {})
    os.chdir("/")
    send(control, {"pid": os.getpid()})

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    forks = spares.Spares()
    may_reuse = spares.CAN_BE_CLEAN and (site.opts.get("saltern") or {}).get("python_reuse", True)
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            break
        with socket.socket(fileno=descriptors[0]) as connection:
            if order == PREPARE:
                start_pillar(site, forks, connection, may_reuse)
            else:
                in_fork(functools.partial(serve_call, site, connection))

    # This ends the spares, and any helper that a library has started and that waits for the host's end.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    # With SIGCHLD ignored, `wait` blocks until the last call has ended, and then fails.
    with contextlib.suppress(ChildProcessError):
        os.wait()
    os._exit(0)

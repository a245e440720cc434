"""Loads Salt once, and forks for each call.

The master sends one socket for each call over standard input. A call lives no longer than the master holds its end of
that socket, and whatever it leaks or breaks goes with its process.
"""

import contextlib
import fcntl
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import salt.payload

from . import background, checks, framed, git, logins, logs, pieces, pillar, reactions, returners, runners
from .site import Site

# The master calls each handler by its name, and passes arguments by their names.
HANDLERS: dict[str, Callable[..., Any]] = {
    handler.__name__: handler
    for handler in (
        checks.load_plugins,
        checks.look_up,
        checks.master_id,
        git.make_git_copies,
        logins.authenticate,
        logins.get_token,
        logins.mk_token,
        pieces.pillar_pieces,
        pillar.pillar,
        pillar.tops,
        reactions.react,
        reactions.render_reaction,
        runners.peer_run,
        runners.runner,
        runners.wheel,
        background.engine,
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


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    framed.send(connection, salt.payload.dumps(message, use_bin_type=True))


def receive(connection: socket.socket) -> Any:
    return salt.payload.loads(framed.receive(connection), encoding="utf-8")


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

    site.note = lambda note: send(connection, {"note": note})
    return handler(site, **call["arguments"])


def serve_call(site: Site, connection: socket.socket, call: dict[str, Any] | None) -> NoReturn:
    """Serves one call in a forked process, and then ends the process."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        connection.set_inheritable(False)
        os.register_at_fork(after_in_child=connection.close)

        call = call or receive(connection)
        die_with(connection)
        send(connection, {"pid": os.getpid()})
        try:
            outcome = {"result": run_handler(site, connection, call)}
            # A result that cannot be packed is reported as an error.
            salt.payload.dumps(outcome, use_bin_type=True)
        except BaseException as error:
            outcome = {"error": logs.describe(error)}

        # This undoes `die_with`, so that no signal can cut the answer short.
        fcntl.fcntl(connection, fcntl.F_SETFL, 0)
        send(connection, outcome)
    finally:
        os._exit(0)


def prepare(site: Site, connection: socket.socket) -> dict[str, Any] | None:
    """Reads a call for the pieces of a pillar, and builds its loaders. Such a call says nothing of its minion."""
    call = None
    # The fork meets the same failure, and can report it.
    with contextlib.suppress(Exception):
        call = receive(connection)
        if not site.sdb_error:
            site.compilers.prepare(**call["arguments"])
        site.libraries.import_reported()
    return call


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
    os.chdir("/")
    send(control, {"pid": os.getpid()})

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            break
        with socket.socket(fileno=descriptors[0]) as connection:
            call = prepare(site, connection) if order == PREPARE else None
            if os.fork() == 0:
                serve_call(site, connection, call)

    # With SIGCHLD ignored, `wait` blocks until the last call has ended, and then fails.
    with contextlib.suppress(ChildProcessError):
        os.wait()

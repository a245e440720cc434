"""The commands and the health probes of a service's definition."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import urllib.request
from typing import Any

from salt.exceptions import CommandExecutionError

PROBE_TIMEOUT = 5
MAX_OUTPUT = 1 << 20


def run(label: str, command: str, timeout: float, path: str | None = None) -> None:
    """Run a command. If it fails, raise an error with its output, which is not masked and may hold secrets.

    With a `path`, the command runs as the `check_cmd` of `file.managed` does: without a shell, and with the path as
    its last argument.
    """
    arguments = ["/bin/sh", "-c", command] if path is None else [*shlex.split(command), path]
    # The output goes to a file, because a daemon that the command starts would hold a pipe open.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            process = subprocess.Popen(arguments, start_new_session=True, cwd="/", **streams)
        except OSError as error:
            raise CommandExecutionError(f"{label} cannot start {arguments[0]}: {error.strerror}") from None
        try:
            code = process.wait(max(timeout, 0.1))
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise CommandExecutionError(f"{label} did not end in time") from None

        if code != 0:
            output.seek(0)
            lines = [line.strip() for line in output.read(MAX_OUTPUT).splitlines()]
            raise CommandExecutionError(f"{label} exited with {code}. {' | '.join(filter(None, lines))}".strip())


def probe(health: dict[str, Any]) -> None:
    """Raise an error unless each check in `health` passes."""
    if "http" in health:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(health["http"], None, PROBE_TIMEOUT).close()
    if "tcp" in health:
        host, _, port = str(health["tcp"]).rpartition(":")
        socket.create_connection((host.strip("[]") or "127.0.0.1", int(port)), PROBE_TIMEOUT).close()
    if "command" in health:
        run("the command", str(health["command"]), PROBE_TIMEOUT)

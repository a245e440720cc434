"""What a rollout asks of systemd about a service's unit."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import time
from typing import Any

import salt.utils.systemd
from salt.exceptions import CommandExecutionError

__salt__: dict[str, Any]

# A program that replaces itself at a reload has this many seconds to do so.
RE_EXEC_TIME = 5


def files(unit: str) -> list[str]:
    """Return the paths of the unit's file and its drop-ins."""
    named = re.findall(r"^# (/.+)$", _systemctl("cat", "--", unit), re.MULTILINE)
    return [path for path in named if os.path.isfile(path)]


def digest(unit: str) -> str:
    """Return a digest of the unit's file and its drop-ins."""
    return hashlib.sha256(_systemctl("cat", "--", unit).encode()).hexdigest()


def started_after(unit: str, paths: list[str], not_before: float = 0) -> bool:
    """Whether the unit is active, and started after `not_before` and after the last change to each of `paths`."""
    shown = _properties(unit)
    if shown.get("ActiveState") != "active" or shown.get("NeedDaemonReload") != "no":
        return False
    booted = time.time() - time.monotonic()
    started = booted + int(shown.get("ExecMainStartTimestampMonotonic", 0)) / 1e6
    return started > max([not_before, *(os.stat(path).st_ctime for path in paths)])


def crashes(unit: str) -> str:
    """Return how often systemd has restarted the unit by itself. Raise an error unless the unit is running."""
    if not __salt__["service.status"](unit):
        raise CommandExecutionError(f"{unit} is not running")
    return _properties(unit).get("NRestarts", "")


def enable(unit: str) -> None:
    """Enable the unit if it is disabled, so that it starts with the machine."""
    if _systemctl("is-enabled", "--", unit).strip() == "disabled" and not __salt__["service.enable"](unit):
        raise CommandExecutionError(f"cannot enable {unit}")


def restart(unit: str) -> None:
    """Stop the unit if it runs, and start it."""
    if not __salt__["service.restart"](unit):
        raise CommandExecutionError(f"{unit} did not restart")


def reload(unit: str, signal: str | None, watched: list[str]) -> bool:
    """Reload the unit, or send its main process a signal. Return False if only a restart can bring it up to date.

    That is so if the unit is stopped, or if its program is one of `watched` and keeps running after it was replaced.
    """
    if not __salt__["service.status"](unit):
        return False
    if signal is None:
        if not __salt__["service.reload"](unit):
            raise CommandExecutionError(f"{unit} did not reload")
    elif __salt__["cmd.retcode"](["systemctl", "kill", "--kill-who=main", f"--signal={signal}", "--", unit]):
        raise CommandExecutionError(f"cannot send {signal} to {unit}")

    # The kernel adds this suffix to the name of a running program whose file is gone.
    replaced = {f"{os.path.realpath(path)} (deleted)" for path in watched}
    deadline = time.monotonic() + RE_EXEC_TIME
    while _program(unit) in replaced:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def _program(unit: str) -> str | None:
    try:
        return os.readlink(f"/proc/{_properties(unit).get('MainPID', 0)}/exe")
    except OSError:
        return None


def _properties(unit: str) -> dict[str, str]:
    lines = (line.partition("=") for line in _systemctl("show", "--", unit).splitlines())
    return {name: value for name, _, value in lines}


def _systemctl(*arguments: str) -> str:
    if not salt.utils.systemd.booted():
        return ""
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True, timeout=60).stdout

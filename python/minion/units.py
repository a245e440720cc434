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

# A program that replaces itself at a reload has this long to do so.
RE_EXEC_TIME = 5


def files(unit: str) -> list[str]:
    """The unit's file and its drop-ins."""
    named = re.findall(r"^# (/.+)$", _systemctl("cat", "--", unit), re.MULTILINE)
    return [path for path in named if os.path.isfile(path)]


def digest(unit: str) -> str:
    """Stands for the unit's file and its drop-ins."""
    return hashlib.sha256(_systemctl("cat", "--", unit).encode()).hexdigest()


def started_after(unit: str, paths: list[str], not_before: float = 0) -> bool:
    """Whether the unit is active, and started after that time and after these files were last written."""
    shown = _properties(unit)
    if shown.get("ActiveState") != "active" or shown.get("NeedDaemonReload") != "no":
        return False
    started = time.time() - time.monotonic() + int(shown.get("ExecMainStartTimestampMonotonic", 0)) / 1e6
    return started > max([not_before, *(os.stat(path).st_ctime for path in paths)])


def crashes(unit: str) -> str:
    """How often systemd has started the unit again by itself. Raise an error unless it is running."""
    if not __salt__["service.status"](unit):
        raise CommandExecutionError(f"{unit} is not running")
    return _properties(unit).get("NRestarts", "")


def enable(unit: str) -> None:
    """Have the unit start with the machine, if it can and does not."""
    if _systemctl("is-enabled", "--", unit).strip() == "disabled" and not __salt__["service.enable"](unit):
        raise CommandExecutionError(f"cannot enable {unit}")


def restart(unit: str) -> None:
    """Stop the unit if it runs, and start it."""
    if not __salt__["service.restart"](unit):
        raise CommandExecutionError(f"{unit} did not restart")


def reload(unit: str, signal: str | None, watched: list[str]) -> bool:
    """Reload the unit, or send its main process a signal. False if that cannot bring it up to date.

    It cannot if the unit is stopped, or if its program is one of `watched`, has been replaced, and runs on.
    """
    if not __salt__["service.status"](unit):
        return False
    if signal is None:
        if not __salt__["service.reload"](unit):
            raise CommandExecutionError(f"{unit} did not reload")
    elif __salt__["cmd.retcode"](["systemctl", "kill", "--kill-who=main", f"--signal={signal}", "--", unit]):
        raise CommandExecutionError(f"cannot send {signal} to {unit}")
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
    return dict(line.partition("=")[::2] for line in _systemctl("show", "--", unit).splitlines())


def _systemctl(*arguments: str) -> str:
    if not salt.utils.systemd.booted():
        return ""
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True, timeout=60).stdout

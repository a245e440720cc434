"""The function of a `saltern rollout run`, which runs at most once in a turn."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import salt.minion
from salt.exceptions import CommandExecutionError

__context__: dict[str, Any]
__salt__: dict[str, Any]

# These functions may end the minion before they return, so an interruption is no failure.
RESTARTING_FUNCTIONS = ("system.reboot", "system.shutdown", "minion.restart", "service.restart")


def run(
    job: dict[str, Any], token: str, record: dict[str, Any], save: Callable[..., None], deadline: float
) -> dict[str, Any] | None:
    """Return the turn's answer if the job has failed, or None if only the member's health is left to check.

    `job` has the fields of a publication, because some functions, such as `cmd.run`, behave differently without
    them. `save` changes `record`, and stores it.
    """
    function = job["fun"]
    if record.get("began") != token:
        if function not in __salt__:
            return {"outcome": "failed", "reason": f"there is no function {function}", "untouched": True}
        save(began=token, result=None, failure=None, unfinished_in=_boot_id(), began_in=_system_start())
        __context__["retcode"] = 0
        arguments, named = salt.minion.load_args_and_kwargs(__salt__[function], job["arg"], job)
        result = __salt__[function](*arguments, **named)
        failure = _failure(function, result)
        save(result=json.loads(json.dumps(result, default=str)), failure=failure, unfinished_in=None)
    elif record["unfinished_in"] == _boot_id() and function not in RESTARTING_FUNCTIONS:
        raise CommandExecutionError(f"{function} was interrupted, and its result is unknown")

    if record.get("failure"):
        return {"outcome": "failed", "reason": record["failure"], "return": record["result"]}
    if function == "system.reboot" and record.get("began_in") == _system_start():
        # The function returns while the machine is still up and healthy. The reboot ends this wait,
        # and the master then asks again.
        time.sleep(max(deadline - time.monotonic(), 0))
        raise CommandExecutionError("the machine has not rebooted by its deadline")
    return None


def _failure(function: str, result: Any) -> str | None:
    fields = result if isinstance(result, dict) else {}
    if fields.get("__no_return__"):
        return f"{function} was only queued behind another state run"
    reports_failure = result is False or not all(fields.get(key, True) for key in ("result", "success"))
    if __context__["retcode"] or reports_failure:
        return f"{function} failed"
    return None


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()


def _system_start() -> str:
    """Identify this start of the system.

    A container that reboots may keep its host's boot id, but its first process has a new start time.
    """
    with contextlib.suppress(OSError), open("/proc/1/stat") as file:
        fields_after_name = file.read().rpartition(")")[2].split()
        start_time = fields_after_name[19]
        return _boot_id() + start_time
    return _boot_id()

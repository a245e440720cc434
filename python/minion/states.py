"""Reload the minion in the middle of a state run."""

from __future__ import annotations

from typing import Any

__opts__: dict[str, Any]
__salt__: dict[str, Any]


def __virtual__() -> bool:
    return "saltern.reload" in __salt__


def reloaded(name: str) -> dict[str, Any]:
    """Have the running minion use what its configuration files say now."""
    if __opts__["test"]:
        return {"name": name, "result": None, "changes": {}, "comment": "The minion would reload"}
    report = __salt__["saltern.reload"]()
    notes = report["errors"] + [f"`{key}` needs a restart of the minion" for key in report["needs_restart"]]
    return {
        "name": name,
        "result": report["result"] != "rejected",
        "changes": {"reloaded": report["changed"]} if report["changed"] else {},
        "comment": "\n".join([report["result"], *notes]),
    }

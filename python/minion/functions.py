"""Reload this minion, or tell a saltern master that it is leaving."""

from __future__ import annotations

import os
import time
from typing import Any

import salt.channel.client
import salt.config
import salt.minion
import salt.utils.event
import salt.version
from salt.exceptions import CommandExecutionError

__context__: dict[str, Any]
__opts__: dict[str, Any]
__salt__: dict[str, Any]

KNOWN_SERIES = (3006, 3008)
# A machine that is shutting down must not wait long for a master.
SHORT_TIMEOUTS = {"auth_timeout": 5, "auth_tries": 1, "master_tries": 1, "retry_dns": 0, "file_client": "remote"}


def __virtual__() -> bool | tuple[bool, str]:
    if salt.version.__saltstack_version__.major in KNOWN_SERIES:
        return True
    return False, "saltern does not know this Salt"


def reload(timeout: float = 60) -> dict[str, Any]:
    """Apply the configuration files to the running minion, and say what changed.

    CLI Example:

    .. code-block:: bash

        salt-call --local saltern.reload
    """
    request = {"id": os.urandom(8).hex(), "caller_updates_mine": __opts__.get("__cli") == "salt-minion"}
    with salt.utils.event.get_event("minion", opts=__opts__, listen=True) as bus:
        is_sent = bus.connect_pub(timeout=5) and bus.fire_event(request, "saltern/reload")
        reply = is_sent and bus.get_event(tag=f"saltern/reloaded/{request['id']}", wait=timeout)
    if not reply:
        raise CommandExecutionError("The minion does not answer. Is it running, and has `saltutil.sync_all` been run?")

    report: dict[str, Any] = reply["report"]
    if report["result"] == "rejected":
        __context__["retcode"] = 1
    elif request["caller_updates_mine"] and any(key.startswith("mine_") for key in report["changed"]):
        # The mine is updated here, before this function returns, so that whatever comes next can
        # count on it.
        settings = salt.config.minion_config(__opts__["conf_file"], minion_id=__opts__["id"])
        functions = {**(settings.get("mine_functions") or {}), **__salt__["pillar.get"]("mine_functions", {})}
        if functions and settings["mine_enabled"]:
            __salt__["mine.update"](mine_functions=functions)
    return report


def leave(duration: str | int | None = None, reason: str = "", permanent: bool = False) -> bool:
    """Announce that this minion is about to go: for `duration`, such as 10m, or for good.

    CLI Example:

    .. code-block:: bash

        salt-call --local saltern.leave duration=10m reason=reboot
    """
    announcement = {"for": duration, "reason": str(reason), "permanent": permanent, "announced": time.time()}
    masters = __opts__["master"] if isinstance(__opts__["master"], list) else [__opts__["master"]]

    refusals = []
    for master in masters:
        opts = {**__opts__, **SHORT_TIMEOUTS, "master": master}
        try:
            opts.update(salt.minion.prep_ip_port(opts))
            opts.update(salt.minion.resolve_dns(opts))
            with salt.channel.client.ReqChannel.factory(opts) as channel:
                reply = channel.send({"cmd": "_saltern_leave", "id": opts["id"], **announcement}, tries=1, timeout=5)
        except Exception as error:
            reply = str(error)
        if reply is not True:
            refusals.append(f"{master}: {reply or 'it is not saltern'}")

    if len(refusals) == len(masters):
        raise CommandExecutionError("No master took the announcement. " + "; ".join(refusals))
    return True

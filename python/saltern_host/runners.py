"""Runner and wheel functions. The master has decided that the caller may run them."""

import os
from typing import Any

import salt.daemons.masterapi
import salt.runner
import salt.wheel

from .site import Data, Site


def job_identity(kind: str, jid: str, user: str) -> Data:
    """Returns the fields that make Salt run a function under the master's jid, as this user."""
    return {"__jid__": jid, "__tag__": f"salt/{kind}/{jid}", "__user__": user}


def runner(site: Site, function: str, low: Data, jid: str, user: str) -> None:
    """Runs a runner function. Salt sends its result to the event bus and the job cache."""
    with salt.runner.RunnerClient(site.opts) as client:
        client.low(function, {**low, **job_identity("run", jid, user)}, print_event=False)


def wheel(site: Site, function: str, low: Data, jid: str, user: str) -> Data:
    with salt.wheel.WheelClient(wheel_opts(site, function)) as client:
        done = client.low(function, {**low, **job_identity("wheel", jid, user)}, print_event=False, full_return=True)
    return {"return": done["return"], "success": done["success"], "user": user}


def wheel_opts(site: Site, function: str) -> Data:
    """The functions that edit the configuration must edit the real files, not this generation's copy."""
    if function.startswith("config."):
        return {**site.opts, "conf_file": os.path.join(site.opts["config_dir"], "master")}
    return site.opts


def peer_run(site: Site, load: Data) -> Any:
    return salt.daemons.masterapi.RemoteFuncs({**site.opts, "quiet": True}).minion_runner(load)

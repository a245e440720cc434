"""Runner and wheel functions. The master has decided that the caller may run them."""

import os
import time
from typing import Any

import salt.client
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


def peer_publish(
    site: Site, peer: str, rights: list[Any], job: Data, minions: list[str], seconds: int, is_full: bool
) -> Data:
    """Publishes a peer's job, and returns the results that come in time."""
    results: Data = {}
    with salt.client.get_local_client(mopts=site.opts) as client:
        returner = job.get("ret") or ""
        started = client.run_job(
            minions, job["fun"], job["arg"], "list", returner, listen=True, id=peer, auth_list=rights
        )
        deadline = time.monotonic() + seconds
        while started and len(results) < len(minions) and (left := deadline - time.monotonic()) > 0:
            if returned := client.event.get_event(wait=left, tag=f"salt/job/{started['jid']}/ret/"):
                full = {"id": returned["id"], "jid": started["jid"], "ret": returned["return"]}
                results[returned["id"]] = full if is_full else full["ret"]
    return {**results, "__jid__": started.get("jid")} if is_full else results

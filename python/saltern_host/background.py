"""The calls that no request starts: engines, the schedule, and housekeeping."""

import time
from typing import Any, NoReturn

import salt.daemons.masterapi
import salt.loader
import salt.payload
import salt.runner
import salt.utils.schedule

from .checks import find_class
from .site import Data, Site


def engine(site: Site, module: str, position: int) -> None:
    """Runs one engine. Its options come from Salt's `opts`, in which `sdb://` values have been looked up."""
    entries = site.opts["engines"]
    if isinstance(entries, dict):
        entries = [{name: options} for name, options in entries.items()]
    entry = entries[position]
    options = dict(next(iter(entry.values())) or {}) if isinstance(entry, dict) else {}
    options.pop("engine_module", None)

    utils = salt.loader.utils(site.opts)
    functions = salt.loader.minion_mods(site.opts, utils=utils)
    runners = salt.loader.runner(site.opts, utils=utils)
    engines = salt.loader.engines(site.opts, functions, runners, utils)
    engines[f"{module}.start"](**options)


def process(site: Site, name: str) -> None:
    """Runs one class of `ext_processes`, in this call's own process."""
    find_class(name)(site.opts).run()


def new_schedule(site: Site) -> Any:
    functions = salt.runner.RunnerClient({**site.opts, "quiet": True}).functions_dict()
    return salt.utils.schedule.Schedule(site.opts, functions, returners=salt.loader.returners(site.opts, {}))


def scheduler(site: Site) -> NoReturn:
    """Tells the master when a job is due. The master runs it, so that it gets the settings of that moment."""

    def report(function: str, data: Data, jid: str | None = None) -> None:
        if not data.get("dry_run"):
            call = {"function": function, "job": salt.payload.dumps(data, use_bin_type=True), "jid": jid}
            site.note({"name": data["name"], "maxrunning": data.get("maxrunning", 1), "call": call})

    schedule = new_schedule(site)
    schedule._run_job = report
    while True:
        schedule.eval()
        time.sleep(1 - time.time() % 1)


def scheduled(site: Site, function: str, job: bytes, jid: str | None) -> None:
    """Runs one job that `scheduler` has reported."""
    new_schedule(site).handle_func(False, function, salt.payload.loads(job, encoding="utf-8"), jid)


def tidy(site: Site) -> None:
    """Removes expired tokens, and old jobs from an external job cache."""
    if site.opts["external_auth"]:
        salt.daemons.masterapi.clean_expired_tokens(site.opts)
    if site.opts["master_job_cache"] != "local_cache":
        salt.daemons.masterapi.clean_old_jobs(site.opts)

"""Hands events, jobs and returns to a returner."""

import functools
import time
from collections.abc import Callable
from typing import Any

import salt.payload
import salt.utils.jid

from .logs import logged_errors
from .site import Data, Site

# A call ends after this long, so that the master can tell a slow store from a stuck one.
SLICE_SECONDS = 1


def failure_of(action: Callable[[], Any]) -> str | None:
    """Runs `action`, and returns the first error that it logs or raises."""
    with logged_errors() as errors:
        try:
            action()
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            errors.append(f"{type(error).__name__}: {first_line}")
    return errors[0] if errors else None


def store(site: Site, returner: str, events: list[bytes], jobs: list[bytes]) -> Data:
    """Returns how many records are `done`, how many of those were `refused`, and the `error` if the store is down."""
    functions = site.minion.returners
    began = time.monotonic()

    def call(name: str, *arguments: Any, **named: Any) -> Any:
        return functions[f"{returner}.{name}"](*arguments, **named)

    def save_events(bodies: list[bytes]) -> None:
        parts = [body.partition(b"\n\n") for body in bodies]
        call("event_return", [{"tag": tag.decode(), "data": unpack(data)} for tag, _, data in parts])

    def save_job(packed: bytes) -> None:
        record = unpack(packed)
        if "syndic" in record:
            if f"{returner}.save_minions" in functions:
                call("save_minions", record["jid"], record["minions"], syndic_id=record["syndic"])
            return

        load = record["load"]
        if f"{returner}.prep_jid" in functions:
            call("prep_jid", nocache=False, passed_jid=load["jid"])
        # A publication has its minions, and a return does not.
        if "minions" in record:
            call("save_load", load["jid"], load, minions=record["minions"])
            return

        if not call("get_load", load["jid"]):
            call("save_load", load["jid"], load)
        call("returner", load)
        if site.opts["job_cache_store_endtime"] and f"{returner}.update_endtime" in functions:
            call("update_endtime", load["jid"], salt.utils.jid.jid_to_time(salt.utils.jid.gen_jid(site.opts)))

    def probe() -> Any:
        return call("get_load", "0" * 20) if f"{returner}.get_load" in functions else call("event_return", [])

    if events and failure_of(lambda: save_events(events)) is None:
        return {"done": len(events), "refused": 0}

    # Records go one at a time from here, so that a bad one can be told from the others.
    steps = [functools.partial(save_events, [body]) for body in events]
    steps += [functools.partial(save_job, packed) for packed in jobs]
    done = 0
    refused = 0
    for step in steps:
        if failure_of(step):
            if error := failure_of(probe):
                return {"done": done, "refused": refused, "error": error}
            # The store is up. A record that it will not take must not hold back the rest.
            if failure_of(step) is not None:
                refused += 1
        done += 1
        if time.monotonic() - began > SLICE_SECONDS:
            break
    return {"done": done, "refused": refused}


def unpack(packed: bytes) -> Any:
    return salt.payload.loads(packed, encoding="utf-8")

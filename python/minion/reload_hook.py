"""Lets a running salt-minion reload its configuration.

saltern serves this one file as a grain and as a log handler, though it is neither. Those are the kinds that the
minion's own process loads: grains after a sync, and log handlers at every start, even with `grains_cache`.
"""

from __future__ import annotations

import _thread
import copy
import gc
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

import salt._logging.impl
import salt.config
import salt.minion
import salt.utils.event
import salt.utils.immutabletypes
import salt.utils.yaml
import salt.version

__opts__: dict[str, Any]

log = logging.getLogger(__name__)

KNOWN_SERIES = (3006, 3008)
REQUEST = "saltern/reload"
MINE_JOB = "__mine_interval"
MINE_SETTINGS = {"mine_enabled", "mine_functions", "mine_interval", "mine_return_job"}
LOG_SETTINGS = {"log_level": ("-l", "--log-level"), "log_level_logfile": ("--log-file-level",)}
# These settings take effect without a restart. So do those that Salt does not know, which belong to
# returners and other modules.
LIVE = {"beacons", "return", *MINE_SETTINGS, *LOG_SETTINGS}
NOT_COMPARED = {"grains", "schedule", "include", "default_include", "conf_file"}
# This stands for a missing key, because None is a value too. Unlike a new object, `...` stays the
# same when Salt loads this file again.
ABSENT: Any = ...
TYPES: dict[str, Any] = {
    "beacons": dict,
    "grains": dict,
    "mine_functions": (dict, list),
    "mine_interval": (int, float),
    "return": (str, list),
    "schedule": dict,
}


def __virtual__() -> tuple[bool, str]:
    if salt.version.__saltstack_version__.major in KNOWN_SERIES and __opts__.get("__cli") == "salt-minion":
        try:
            install(__opts__)
        except Exception:
            log.warning("This minion cannot reload its configuration", exc_info=True)
    return False, "it only installs saltern's reload"


class RejectedError(Exception):
    """The files cannot be used, so the old settings stay."""


class Memory:
    """The state that outlives this module, which Salt loads again at each refresh.

    After a sync, the instance may be from an earlier release of this file, so its attributes keep their names.
    """

    def __init__(self, opts: Any) -> None:
        self.opts = {key: opts[key] for key in opts if key not in ("grains", "pillar")}
        # These two are Salt's own functions, which the hooks wrap.
        self.handle_event = salt.minion.Minion.handle_event
        self.read_file = salt.config._read_conf_file
        # This has the content of each file at the last reading that succeeded.
        self.last_good: dict[str, Any] = {}
        self.keys_written: set[str] = set()
        self.schedule: dict[str, Any] = {}
        self.applied: dict[str, Any] = {}
        # The id and the plan of the latest request are kept, because the connection to each master gets the request.
        self.latest: tuple[str, dict[str, Any]] = ("", {})


def is_minion_process() -> bool:
    return multiprocessing.current_process().name in ("MainProcess", "MinionKeepAlive")


def fire(opts: Any, tag: str, data: dict[str, Any]) -> None:
    with salt.utils.event.get_event("minion", opts=opts, listen=False) as bus:
        bus.fire_event(data, tag)


def install(opts: Any) -> None:
    memory = getattr(salt.minion.Minion, "saltern_memory", None)
    if not is_minion_process():
        # A highstate has synced this file, and has refilled the grains cache before the minion
        # could load it.
        if memory is None and opts.get("grains_cache"):
            fire(opts, "module_refresh", {"force_refresh": True})
        return
    if memory is None:
        memory = salt.minion.Minion.saltern_memory = Memory(opts)
        try:
            memory.schedule = read_settings(memory)[0]["schedule"]
        except RejectedError as error:
            log.warning("%s", error)

    def handle_event(minion: Any, package: bytes) -> Any:
        if package.startswith(f"{REQUEST}\n\n".encode()):
            return handle_reload(minion, memory, salt.utils.event.SaltEvent.unpack(package)[1])
        return memory.handle_event(minion, package)

    def read_file(path: str) -> Any:
        """Fall back on the last good content, because Salt reads the files at each refresh and ends on an error."""
        try:
            return memory.read_file(path)
        except Exception:
            if path not in memory.last_good:
                raise
            return copy.deepcopy(memory.last_good[path])

    def on_hangup(*_: Any) -> None:
        if is_minion_process():
            _thread.start_new_thread(fire, (memory.opts, REQUEST, {"id": os.urandom(8).hex()}))

    salt.minion.Minion.handle_event = handle_event
    salt.minion.MinionManager.reload = on_hangup
    salt.config._read_conf_file = read_file
    # With --disable-keepalive, nothing calls `MinionManager.reload`, so the signal needs a handler.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, signal.SIG_IGN):
        signal.signal(signal.SIGHUP, on_hangup)


def check_file(path: str) -> None:
    """Reject a bad file. The error says where and why, but quotes nothing, because the line may hold a password."""
    try:
        with open(path, encoding="utf-8") as file:
            settings = salt.utils.yaml.safe_load(file) or {}
    except salt.utils.yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        problem = getattr(error, "problem", "this is not YAML")
        raise RejectedError(f"{path}:{line}: {problem}") from None
    except (OSError, UnicodeError) as error:
        raise RejectedError(f"{path}: {getattr(error, 'strerror', 'it is not UTF-8; save it as that')}") from None

    if not isinstance(settings, dict):
        raise RejectedError(f"{path}: it must be a map of settings")
    for key, value in settings.items():
        has_wrong_type = not isinstance(value, TYPES.get(key, object))
        is_unknown_level = key in LOG_SETTINGS and str(value).lower() not in salt._logging.impl.LOG_LEVELS
        if value is not None and (has_wrong_type or is_unknown_level):
            raise RejectedError(f"{path}: `{key}` cannot have this value; see Salt's documentation of it")


def read_settings(memory: Memory) -> tuple[dict[str, Any], set[str]]:
    """Return the settings that a start would give, and every key that the files have ever set.

    Salt would skip a broken file, so each file is checked first.
    """
    files: dict[str, Any] = {}

    def read_strictly(path: str) -> Any:
        # Salt's copy of the running schedule would shadow each edit.
        if os.path.basename(path) == "_schedule.conf":
            return {}
        check_file(path)
        files[path] = memory.read_file(path)
        return copy.deepcopy(files[path])

    main = memory.opts["conf_file"]
    if main in memory.last_good:
        check_file(main)
    usual_reader = salt.config._read_conf_file
    salt.config._read_conf_file = read_strictly
    try:
        settings = salt.config.minion_config(main, minion_id=memory.opts["id"])
    except RejectedError:
        raise
    except (Exception, SystemExit) as error:
        raise RejectedError(f"{main}: Salt cannot use these settings ({type(error).__name__})") from None
    finally:
        salt.config._read_conf_file = usual_reader

    settings["schedule"] = settings.get("schedule") or {}
    memory.last_good = files
    memory.keys_written.update(key for written in files.values() for key in written)
    return settings, memory.keys_written


async def handle_reload(minion: Any, memory: Memory, request: dict[str, Any]) -> None:
    try:
        if memory.latest[0] != request["id"]:
            memory.latest = (request["id"], plan(memory))
        report = await apply(minion, memory.latest[1], request)
    except RejectedError as error:
        log.error("The reload is rejected, and the old settings stay: %s", error)
        report = {"result": "rejected", "changed": [], "needs_restart": [], "errors": [str(error)]}

    fire(minion.opts, f"saltern/reloaded/{request['id']}", {"report": report})
    if minion.connected:
        await minion._fire_master_main(report, f"salt/minion/{minion.opts['id']}/reload")


def plan(memory: Memory) -> dict[str, Any]:
    """Read the files, and work out which changes can be applied and which need a restart."""
    settings, written = read_settings(memory)
    manager = next(found for found in gc.get_objects() if type(found) is salt.minion.MinionManager)

    # A level from the command line wins over the files.
    on_command_line = {key for key, flags in LOG_SETTINGS.items() if any(word.startswith(flags) for word in sys.argv)}
    compared = written - NOT_COMPARED - on_command_line
    before = {key: memory.applied.get(key, manager.opts.get(key, ABSENT)) for key in compared}
    different = {key for key, value in before.items() if not is_same(settings.get(key, ABSENT), value)}
    known = {*salt.config.VALID_OPTS, *salt.config.DEFAULT_MINION_OPTS}
    live = {key: settings.get(key, ABSENT) for key in different if key in LIVE or key not in known}

    schedules = memory.schedule, settings["schedule"]
    memory.applied.update(live)
    memory.schedule = settings["schedule"]
    return {"live": live, "needs_restart": sorted(different - set(live)), "schedules": schedules}


async def apply(minion: Any, planned: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    opts = minion.opts
    live = planned["live"]
    mined_before = mine_functions(minion)
    grains_before = comparable_grains(opts["grains"])

    for key, value in live.items():
        if value is ABSENT:
            opts.pop(key, None)
        elif value is None and key == "beacons":
            opts[key] = {}
        else:
            opts[key] = copy.deepcopy(value)
    changed_jobs = apply_schedule(minion.schedule, *planned["schedules"])
    changed = [*live, *(f"schedule.{name}" for name in changed_jobs)]
    if LOG_SETTINGS.keys() & live.keys():
        apply_log_levels(opts)

    minion.module_refresh(force_refresh=True)
    grains = comparable_grains(opts["grains"])
    differing = {name for name in {*grains_before, *grains} if grains_before.get(name) != grains.get(name)}
    changed += [f"grains.{name}" for name in differing]
    if differing:
        # The master learns the new grains from a pillar request.
        await minion.pillar_refresh(clean_cache=True)

    if MINE_SETTINGS & live.keys():
        apply_mine(minion, mined_before, run_now=not request.get("caller_updates_mine"))
    result = "applied" if changed else "unchanged"
    return {"result": result, "changed": sorted(changed), "needs_restart": planned["needs_restart"], "errors": []}


def mine_functions(minion: Any) -> set[str]:
    return set(minion.functions["config.merge"]("mine_functions", {}) or ())


def comparable_grains(grains: Any) -> dict[str, str]:
    """Hide what the grains cache changes: it turns tuples into lists, and has the `pid` of whoever filled it."""
    return {name: canonical(value) for name, value in grains.items() if name != "pid"}


def is_same(first: Any, second: Any) -> bool:
    """Python's own comparison takes 0 for false and 1 for true, at any depth."""
    return canonical(first) == canonical(second)


def canonical(value: Any) -> str:
    """Return a text that is equal for equal data, whatever its order of keys and its kinds of sequence."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {canonical(inner)}" for key, inner in value.items())) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(canonical, value)) + "]"
    return repr(value)


def apply_schedule(schedule: Any, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the names of the jobs that changed. The others keep their timers, and those added at run time stay."""
    running = schedule.opts["schedule"]

    def runs_as_written(name: str) -> bool:
        job = new[name]
        current = running.get(name, ABSENT)
        if isinstance(job, dict) and isinstance(current, dict):
            return is_same(old.get(name), job) and all(is_same(current.get(key), job[key]) for key in job)
        return is_same(current, job)

    changed = [name for name in old if name not in new] + [name for name in new if not runs_as_written(name)]
    for name in changed:
        running.pop(name, None)
        if name in new:
            running[name] = copy.deepcopy(new[name])
    if changed:
        schedule.persist()
    return changed


def apply_mine(minion: Any, mined_before: set[str], run_now: bool) -> None:
    opts = minion.opts
    for function in mined_before - mine_functions(minion):
        fire(opts, "_minion_mine", {"cmd": "_mine_delete", "id": opts["id"], "fun": function})
    if not opts["mine_enabled"]:
        minion.schedule.delete_job(MINE_JOB)
        return
    job = {"function": "mine.update", "minutes": opts["mine_interval"], "maxrunning": 2, "jid_include": True}
    minion.schedule.add_job({MINE_JOB: {**job, "run_on_start": run_now, "return_job": opts["mine_return_job"]}})


def apply_log_levels(opts: Any) -> None:
    logs = salt._logging.impl
    levels = {"log_level": opts["log_level"], "log_level_logfile": opts["log_level_logfile"] or opts["log_level"]}
    for handler, level in zip((logs.get_console_handler(), logs.get_logfile_handler()), levels.values()):
        if handler is not None:
            handler.setLevel(logs.get_logging_level_from_string(level))

    # Each job sets up its logging again from these options.
    for_jobs = {**logs.get_logging_options_dict(), **levels}
    logs.set_logging_options_dict.__options_dict__ = salt.utils.immutabletypes.ImmutableDict(for_jobs)
    logs.set_lowest_log_level_by_opts(for_jobs)
    logging.root.setLevel(logs.get_lowest_log_level())

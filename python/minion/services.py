"""This minion's part in saltern's rollouts. The master calls these; people use `saltern rollout`.

A restart is owed for as long as the record of what the service last started with differs from what it should have.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, Dict

import salt.fileclient
import salt.minion
import salt.pillar
import salt.state
import salt.utils.atomicfile
import salt.utils.state
import salt.utils.systemd
import salt.utils.templates
import salt.version

__context__: dict[str, Any]
__grains__: Any
__opts__: dict[str, Any]
__pillar__: Any
__salt__: dict[str, Any]

Data = Dict[str, Any]

KNOWN_SERIES = (3006, 3008)
RECORD_VERSION = 1
PROBE_INTERVAL = 0.25
PROBE_TIMEOUT = 5
# These may end the minion before they return, and mean to.
RESTARTING_FUNCTIONS = ("system.reboot", "system.shutdown", "minion.restart", "service.restart")


def __virtual__() -> bool | tuple[bool, str]:
    return salt.version.__saltstack_version__.major in KNOWN_SERIES or (False, "saltern does not know this Salt")


class _FailedError(Exception):
    pass


def check(name: str, definition: Data, diff: bool = False) -> Data:
    """Say whether this member is owed a turn, and change nothing of the service's."""
    service = _Service(name)
    try:
        with service.rendered(definition) as wanted:
            service.adopt(wanted)
            report: Data = {"outcome": "current", "revision": wanted.revision, "reason": service.debt(wanted)}
            if report["reason"]:
                report.update(
                    outcome="owed", diffs=wanted.diffs(service.record.get("secret_lines", [])) if diff else {}
                )
    except Exception as error:
        report = {"outcome": "broken", "reason": _first_line(error)}
    __context__["retcode"] = 0
    return {**report, "sources": service.sources}


def turn(name: str, definition: Data, token: str, revision: str, timing: Data, **published: Any) -> Data:
    """Bring this member up to date. Asked again with the same token, it repeats its answer and nothing else."""
    service = _Service(name)
    service.publication = {key[len("__pub_") :]: value for key, value in published.items() if key.startswith("__pub_")}
    with open(service.path("lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return {"outcome": "busy"}
        service.load()
        if service.record.get("answered") != token:
            time.sleep(timing["delay"])
            service.deadline = time.monotonic() + timing["healthy_deadline"]
            try:
                answer = service.take_turn(definition, token, revision, timing)
            except Exception as error:
                answer = {"outcome": "failed", "reason": _first_line(error)}
            service.save(answered=token, answer=json.loads(json.dumps(answer, default=str)))
    __context__["retcode"] = 0
    return dict(service.record["answer"])


def _first_line(text: Any) -> str:
    """What follows is often the lines of a template, which may hold secrets."""
    lines = [line.strip() for line in str(text).splitlines() if line.strip()]
    return " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])[:500] or type(text).__name__


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def _file_digest(path: str) -> str | None:
    return str(__salt__["file.get_hash"](path, "sha256")) if os.path.isfile(path) else None


def _succeeded(results: Any) -> list[Data]:
    if not isinstance(results, dict):
        raise _FailedError(_first_line("\n".join(map(str, results)) if isinstance(results, list) else results))
    for key, result in results.items():
        if result["result"] is False:
            raise _FailedError(f"{key.split('_|-')[1]}: {_first_line(result['comment'])}")
    return list(results.values())


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()


def _systemctl(*arguments: str) -> str:
    if not salt.utils.systemd.booted():
        return ""
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True, timeout=60).stdout


def _run_command(command: str, timeout: float) -> None:
    """Its output goes to a file, since a daemon that it starts would hold a pipe open."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams: Data = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, shell=True, start_new_session=True, cwd="/", **streams)
        try:
            code = process.wait(max(timeout, 0.1))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, 9)
            raise _FailedError("the command did not end in time") from None
        if code != 0:
            output.seek(0)
            raise _FailedError(f"the command exited with {code}. {output.readline(200).strip()}".strip())


class _Wanted:
    """A definition as it is for this minion, with its templates rendered into `staging`."""

    def __init__(self, definition: Data, staging: str, sources: dict[str, Any]) -> None:
        opts = __opts__
        pillar = salt.pillar.get_pillar(
            opts, dict(__grains__), opts["id"], opts["saltenv"], pillarenv=opts["pillarenv"]
        )
        self.pillar = pillar.compile_pillar()
        if "_errors" in self.pillar:
            raise _FailedError(f"its pillar does not render: {self.pillar['_errors'][0]}")
        __pillar__.clear()
        __pillar__.update(self.pillar)
        self.saltenv = definition.get("saltenv") or "base"
        self.definition = self._render(definition)
        self.unit: str | None = self.definition.get("unit")
        self.templates: list[Data] = self.definition.get("templates") or []
        self.staged = {each["destination"]: os.path.join(staging, str(n)) for n, each in enumerate(self.templates)}
        for each in self.templates:
            options = {"source": each["source"], "template": "jinja", "context": each.get("context")}
            self._manage(each["source"], self.staged[each["destination"]], options)

        sources_before, self.pending_states = set(sources), []
        if self.definition.get("state"):
            self.pending_states = [each["name"] for each in self.run_state(test=True) if each["result"] is None]
        of_state = sorted((path, found) for path, found in sources.items() if path not in sources_before)
        fixed = _digest([self.definition, [_file_digest(path) for path in self.staged.values()], of_state])
        # A pillar may differ each time that it is fetched, so a turn is not held to that part.
        self.revision = f"{fixed}-{_digest(self.pillar) if self.definition.get('state') else ''}"

    def _render(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: inner if key == "job" else self._render(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._render(item) for item in value]
        if not isinstance(value, str) or "{" not in value:
            return value
        names = {"grains": __grains__, "pillar": __pillar__, "salt": __salt__, "opts": __opts__}
        done = salt.utils.templates.JINJA(value, from_str=True, to_str=True, saltenv=self.saltenv, **names)
        if not done["result"]:
            raise _FailedError(f"the definition does not render: {done['data']}")
        return done["data"]

    def _manage(self, label: str, path: str, options: Data) -> None:
        options = {"name": path, "makedirs": True, "show_changes": False, **options}
        arguments = [{key: value} for key, value in options.items() if value is not None]
        high = {label: {"file": ["managed", *arguments], "__env__": self.saltenv, "__sls__": "saltern"}}
        opts = {**salt.utils.state.get_sls_opts(__opts__), "test": False}
        state = salt.state.State(opts, initial_pillar=self.pillar)
        try:
            _succeeded(state.call_high(high))
        finally:
            state.file_client.destroy()

    def run_state(self, test: bool) -> list[Data]:
        waiting = {"concurrent": True} if test else {"queue": True}
        return _succeeded(__salt__["state.sls"](self.definition["state"], saltenv=self.saltenv, test=test, **waiting))

    def write(self) -> None:
        for each in self.templates:
            options = {key: each.get(key) for key in ("user", "group", "mode")}
            self._manage(
                each["destination"], each["destination"], {"source": self.staged[each["destination"]], **options}
            )

    def has_wrong_attributes(self, template: Data) -> bool:
        stats = __salt__["file.stats"](template["destination"])
        for key, number in (("user", "uid"), ("group", "gid"), ("mode", "mode")):
            spellings = {str(stats[name]).lstrip("0") for name in (key, number)}
            if template.get(key) is not None and str(template[key]).lstrip("0") not in spellings:
                return True
        return False

    def paths(self) -> list[str]:
        """All that the service reads as it starts, as far as we are told."""
        paths = [*self.staged]
        for pattern in self.definition.get("watch") or []:
            for found in glob.glob(pattern):
                inside = (os.path.join(root, name) for root, _, names in os.walk(found) for name in names)
                paths += inside if os.path.isdir(found) else [found]
        if self.unit:
            paths += filter(os.path.isfile, re.findall(r"^# (/.+)$", _systemctl("cat", "--", self.unit), re.MULTILINE))
        return sorted(set(paths))

    def inputs(self) -> dict[str, str | None]:
        return {path: _file_digest(self.staged.get(path, path)) for path in self.paths()}

    def unwritten(self) -> list[str]:
        return [path for path, staged in self.staged.items() if _file_digest(path) != _file_digest(staged)]

    def diffs(self, once_secret: list[str]) -> dict[str, str]:
        hidden = {each["destination"] for each in self.templates if each.get("show_changes") is False}
        masked = __salt__["saltern_diff.masked"]
        return {
            path: "(not shown)" if path in hidden else masked(path, self.staged[path], once_secret)
            for path in self.unwritten()
        }


class _Service:
    def __init__(self, name: str) -> None:
        self.directory = os.path.join(__opts__["cachedir"], "saltern", "services", os.path.basename(name))
        os.makedirs(self.directory, mode=0o700, exist_ok=True)
        self.sources: dict[str, Any] = {}
        self.publication: Data = {}
        self.deadline = 0.0
        self.record: Data = {}
        self.load()

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def load(self) -> None:
        try:
            with open(self.path("record.json")) as file:
                self.record = json.load(file)
        except FileNotFoundError:
            self.record = {}
        except ValueError:
            # Nothing is known of what it started with, so a restart is owed.
            os.replace(self.path("record.json"), self.path("record.damaged"))
            self.save(started_with=None)

    def save(self, **changes: Any) -> None:
        self.record.update(changes, version=RECORD_VERSION)
        with salt.utils.atomicfile.atomic_open(self.path("record.json"), "w") as file:
            json.dump(self.record, file)
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def rendered(self, definition: Data) -> Iterator[_Wanted]:
        """Also notes each file that Salt fetches for it, which the master then watches."""
        client_class: Any = salt.fileclient.RemoteClient
        hash_file = client_class.hash_file

        def noting(client: Any, path: str, saltenv: str = "base") -> Any:
            found = hash_file(client, path, saltenv)
            if path.startswith("salt://"):
                name = path if "?saltenv=" in path else f"{path}?saltenv={saltenv}"
                self.sources[name] = found["hsum"] if found else None
            return found

        with tempfile.TemporaryDirectory(dir=self.directory) as staging:
            client_class.hash_file = noting
            try:
                wanted = _Wanted(definition, staging, self.sources)
            finally:
                client_class.hash_file = hash_file
            yield wanted

    def adopt(self, wanted: _Wanted) -> None:
        """A unit that we have never seen need not restart if it started after its files were written."""
        if "started_with" not in self.record and not wanted.unwritten() and self.started_on_its_files(wanted, 0):
            self.confirm(wanted)

    def started_on_its_files(self, wanted: _Wanted, not_before: float) -> bool:
        shown = wanted.unit and _systemctl("show", "--", wanted.unit)
        unit = dict(line.partition("=")[::2] for line in (shown or "").splitlines())
        if unit.get("ActiveState") != "active" or unit.get("NeedDaemonReload") != "no":
            return False
        started = time.time() - time.monotonic() + int(unit["ExecMainStartTimestampMonotonic"]) / 1e6
        return started > max([not_before, *(os.stat(path).st_ctime for path in wanted.paths())])

    def debt(self, wanted: _Wanted) -> str:
        started_with, inputs = self.record.get("started_with"), wanted.inputs()
        if started_with is None:
            return "it is not known to run on its files"
        differing = {path for path in {*inputs, *started_with} if inputs.get(path) != started_with.get(path)}
        differing.update(wanted.unwritten())
        differing.update(
            each["destination"] for each in wanted.templates if not differing and wanted.has_wrong_attributes(each)
        )
        if differing or wanted.pending_states:
            return "changed: " + ", ".join(map(str, [*sorted(differing), *wanted.pending_states][:5]))
        return "" if self.record.get("is_confirmed") else "its health is not confirmed"

    def take_turn(self, definition: Data, token: str, revision: str, timing: Data) -> Data:
        with self.rendered(definition) as wanted:
            if "job" in definition:
                return self.run_job(wanted, token, timing)
            if wanted.revision.partition("-")[0] != revision.partition("-")[0]:
                return {"outcome": "stale"}
            if "started_with" not in self.record:
                self.keep_files(wanted)
                self.save(started_with=None)
            try:
                has_acted = self.update(wanted)
                self.wait_for_health(wanted, timing["min_healthy_time"])
            except Exception as error:
                self.save(started_with=None)
                failure = {"outcome": "failed", "reason": _first_line(error)}
                return {**failure, **self.revert(wanted, timing)} if timing["auto_revert"] else failure
            self.confirm(wanted)
            return {"outcome": "healthy", "reason": "restarted" if has_acted else "no restart was needed"}

    def update(self, wanted: _Wanted) -> bool:
        began = time.time()
        if wanted.definition.get("state"):
            wanted.run_state(test=False)
        if wanted.unwritten():
            # Whatever is there now, it may have been started on that.
            self.save(started_with=None)
        wanted.write()
        inputs = wanted.inputs()
        # Its state may have restarted it.
        must_act = inputs != self.record["started_with"] and not self.started_on_its_files(wanted, began)
        if wanted.unit and _systemctl("is-enabled", "--", wanted.unit).strip() == "disabled":
            __salt__["service.enable"](wanted.unit)
        if must_act:
            self.save(started_with=None)
            self.act(wanted)
        self.save(started_with=inputs, is_confirmed=False)
        return must_act

    def act(self, wanted: _Wanted) -> None:
        unit, mode = wanted.unit, wanted.definition.get("change_mode") or "restart"
        if unit and "service.systemctl_reload" in __salt__:
            __salt__["service.systemctl_reload"]()
        if mode == "noop":
            return
        if wanted.definition.get("command"):
            _run_command(wanted.definition["command"], self.deadline - time.monotonic())
        elif mode == "signal" and __salt__["service.status"](unit):
            name = wanted.definition.get("change_signal") or "SIGHUP"
            if __salt__["cmd.retcode"](["systemctl", "kill", "--kill-who=main", f"--signal={name}", "--", unit]):
                raise _FailedError(f"cannot send {name} to {unit}")
        elif not __salt__[
            "service.reload" if mode == "reload" and __salt__["service.status"](unit) else "service.restart"
        ](unit):
            raise _FailedError(f"{unit} did not {mode}")

    def probe(self, wanted: _Wanted) -> None:
        health = wanted.definition.get("health") or {}
        if (
            wanted.unit
            and wanted.definition.get("change_mode") != "noop"
            and not __salt__["service.status"](wanted.unit)
        ):
            raise _FailedError(f"{wanted.unit} is not running")
        if "http" in health:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                health["http"], None, PROBE_TIMEOUT
            ).close()
        if "tcp" in health:
            host, _, port = str(health["tcp"]).rpartition(":")
            socket.create_connection((host.strip("[]") or "127.0.0.1", int(port)), PROBE_TIMEOUT).close()
        if "command" in health:
            _run_command(health["command"], PROBE_TIMEOUT)

    def wait_for_health(self, wanted: _Wanted, min_healthy_time: float) -> None:
        healthy_since, complaint = None, "it did not stay healthy for long enough"
        while time.monotonic() < self.deadline:
            try:
                self.probe(wanted)
                healthy_since = healthy_since or time.monotonic()
                if time.monotonic() >= healthy_since + min_healthy_time:
                    return
            except Exception as error:
                healthy_since, complaint = None, _first_line(error)
            time.sleep(PROBE_INTERVAL)
        raise _FailedError(f"not healthy by its deadline: {complaint}")

    def confirm(self, wanted: _Wanted) -> None:
        inputs = self.record.get("started_with") or wanted.inputs()
        self.keep_files(wanted)
        secret_lines = __salt__["saltern_diff.secret_lines"](list(wanted.staged.values()))
        self.save(started_with=inputs, is_confirmed=True, secret_lines=secret_lines)

    def keep_files(self, wanted: _Wanted) -> None:
        """Copies are named by their content, so the record names a whole set or the one before."""
        kept = {path: _file_digest(path) for path in wanted.paths()}
        os.makedirs(self.path("kept"), exist_ok=True)
        names = {path: _digest([path, digest]) for path, digest in kept.items() if digest}
        for path, name in names.items():
            if not os.path.lexists(self.path(f"kept/{name}")):
                _copy(path, self.path(f"kept/{name}"))
        self.save(kept=names)
        for name in set(os.listdir(self.path("kept"))) - set(names.values()):
            os.remove(self.path(f"kept/{name}"))

    def revert(self, wanted: _Wanted, timing: Data) -> Data:
        kept = self.record.get("kept")
        if not kept:
            return {}
        try:
            for path in set(wanted.staged) - set(kept):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
            for path, name in kept.items():
                if _digest([path, _file_digest(path)]) != name:
                    _copy(self.path(f"kept/{name}"), path)
            self.deadline = time.monotonic() + timing["healthy_deadline"]
            self.act(wanted)
            self.wait_for_health(wanted, 0)
        except Exception as error:
            return {"revert_error": _first_line(error)}
        self.save(started_with={path: _file_digest(path) for path in wanted.paths() if path in kept}, is_confirmed=True)
        return {"reverted": True}

    def run_job(self, wanted: _Wanted, token: str, timing: Data) -> Data:
        """At most once: after a job that reboots the machine, only its health is left to see to."""
        job = wanted.definition["job"]
        if self.record.get("began") != token:
            if job["fun"] not in __salt__:
                return {"outcome": "failed", "reason": f"there is no function {job['fun']}", "untouched": True}
            self.save(began=token, result=None, unfinished_in=_boot_id())
            __context__["retcode"] = 0
            # Some functions, such as `cmd.run`, behave differently when they were published.
            publication = {**self.publication, **job}
            arguments, named = salt.minion.load_args_and_kwargs(__salt__[job["fun"]], job["arg"], publication)
            result = __salt__[job["fun"]](*arguments, **named)
            self.save(result=json.loads(json.dumps(result, default=str)), unfinished_in=None)
            has_failed = isinstance(result, dict) and not all(result.get(key, True) for key in ("result", "success"))
            if __context__["retcode"] or has_failed:
                return {"outcome": "failed", "reason": f"{job['fun']} failed", "return": result}
        elif self.record["unfinished_in"] == _boot_id() and job["fun"] not in RESTARTING_FUNCTIONS:
            raise _FailedError(f"{job['fun']} was interrupted, and its result is unknown")
        self.wait_for_health(wanted, timing["min_healthy_time"])
        return {"outcome": "healthy", "reason": "done", "return": self.record["result"]}


def _copy(source: str, destination: str) -> None:
    """By rename, so that it works for a program that is running."""
    draft, found = f"{destination}.saltern-draft", os.lstat(source)
    with contextlib.suppress(FileNotFoundError):
        os.remove(draft)
    if not os.path.islink(source):
        os.close(os.open(draft, os.O_CREAT, 0o600))
    shutil.copy2(source, draft, follow_symlinks=False)
    os.lchown(draft, found.st_uid, found.st_gid)
    os.replace(draft, destination)

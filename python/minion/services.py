"""This minion's part in saltern's rollouts. The master calls these; people use `saltern rollout`.

A restart is owed for as long as the files that the service last started with differ from those that it should have.

Each service has a `record.json`, whose fields are a stored format:

- `started_with`: the digest of each file that the service runs on, or None if that is not known.
- `is_confirmed`: whether the service has been seen healthy on those files.
- `unit_digest`: the digest of the unit files that it started with.
- `passed`, `passed_files`: the digests of the check commands, and of the templates, that last passed.
- `kept`: the name of the copy of each file that last worked, for a revert.
- `secret_lines`: the digests of the lines to mask in a later diff.
- `answered`, `answer`: the token and the result of the last turn.

`saltern_job` adds fields of its own.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import tempfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Dict

import salt.utils.atomicfile
import salt.version
from salt.exceptions import CommandExecutionError

# Salt's modules cannot import each other. They call each other through `__salt__`.
if TYPE_CHECKING:
    from wanted import Wanted

__context__: dict[str, Any]
__opts__: dict[str, Any]
__salt__: dict[str, Any]

Data = Dict[str, Any]

KNOWN_SERIES = (3006, 3008)
RECORD_VERSION = 1
PROBE_INTERVAL = 0.25
MAX_REASON = 800


def __virtual__() -> bool | tuple[bool, str]:
    if salt.version.__saltstack_version__.major in KNOWN_SERIES:
        return True
    return False, "saltern does not know this Salt"


class _CheckFailedError(Exception):
    """The files have failed `check` or a `check_cmd`. The templates are as they were, and the service was not told."""


def check(name: str, definition: Data, diff: bool = False) -> Data:
    """Say whether this member is owed a turn. The only change to its files is to undo a turn that was cut short."""
    service = _Service(name)
    try:
        if os.path.exists(service.path("undo")):
            with contextlib.suppress(BlockingIOError), service.locked():
                service.undo()
        with service.rendered(definition) as wanted:
            service.adopt(wanted)
            report: Data = {"outcome": "current", "revision": wanted.revision, "reason": service.why_owed(wanted)}
            if report["reason"]:
                report["outcome"] = "owed"
                report["diffs"] = wanted.diffs(service.record.get("secret_lines", [])) if diff else {}
    except Exception as error:
        report = {"outcome": "broken", "reason": _reason(error)}
    __context__["retcode"] = 0
    return {**report, "sources": service.sources}


def turn(name: str, definition: Data, token: str, revision: str, timing: Data, **published: Any) -> Data:
    """Bring this member up to date. A second call with the same token only repeats the first answer."""
    service = _Service(name)
    service.publication = {key[len("__pub_") :]: value for key, value in published.items() if key.startswith("__pub_")}
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(service.locked())
        except BlockingIOError:
            return {"outcome": "busy"}
        if service.record.get("answered") != token:
            service.deadline = time.monotonic() + timing["delay"] + timing["healthy_deadline"]
            try:
                service.undo()
                time.sleep(timing["delay"])
                answer = service.take_turn(definition, token, revision, timing)
            except Exception as error:
                answer = {"outcome": "failed", "reason": _reason(error)}
            service.save(answered=token, answer=json.loads(json.dumps(answer, default=str)))
    __context__["retcode"] = 0
    return dict(service.record["answer"])


# The master uses these names for a definition with `check` or `check_cmd`. An older extension would
# ignore those commands, but it lacks these names, so it fails instead.
check_v2 = check
turn_v2 = turn


def _first_line(text: Any) -> str:
    """Return the first line, and the second too if the first only announces it.

    The lines after those are often from a template, and may hold secrets.
    """
    lines = [line.strip() for line in str(text).splitlines() if line.strip()]
    if not lines:
        return type(text).__name__
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def _reason(error: Exception, wanted: Wanted | None = None) -> str:
    """Describe an error for the master.

    The text is masked before it is cut, so that no half of a secret is left. It is cut in the middle, because a
    program's verdict often comes last.
    """
    if isinstance(error, KeyError) and str(error).startswith("'saltern_"):
        return f"its extension lacks {error}; have `saltutil.sync_modules` bring it every `saltern_*` module"

    templates = wanted.templates if wanted else []
    staged = wanted.staged if wanted else {}
    text = str(__salt__["saltern_diff.masked_words"](_first_line(error), templates, staged))
    half = MAX_REASON // 2
    return text if len(text) <= MAX_REASON else f"{text[:half]} ... {text[-half:]}"


class _Service:
    """One service on this minion, with its record and its kept files."""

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
            # Nothing is known of what the service started with, so a restart is owed.
            os.replace(self.path("record.json"), self.path("record.damaged"))
            self.save(started_with=None)

    def save(self, **changes: Any) -> None:
        self.record.update(changes, version=RECORD_VERSION)
        with salt.utils.atomicfile.atomic_open(self.path("record.json"), "w") as file:
            json.dump(self.record, file)
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the service's lock. Raise `BlockingIOError` if a turn is under way."""
        with open(self.path("lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.load()
            yield

    def undo(self) -> None:
        """Put back the templates of a turn that died before they had passed their checks."""
        __salt__["saltern_copy.undo"](self.path("undo"))

    @contextlib.contextmanager
    def rendered(self, definition: Data) -> Iterator[Wanted]:
        with tempfile.TemporaryDirectory(dir=self.directory) as staging:
            yield __salt__["saltern_wanted.render"](definition, staging, self.sources)

    def adopt(self, wanted: Wanted) -> None:
        """Confirm a unit that has no record, if it started after its files were written. It needs no restart."""
        if "started_with" not in self.record and not wanted.unwritten() and self.started_on_its_files(wanted, 0):
            self.confirm(wanted)

    def started_on_its_files(self, wanted: Wanted, not_before: float) -> bool:
        return bool(wanted.unit and __salt__["saltern_unit.started_after"](wanted.unit, wanted.paths(), not_before))

    def why_owed(self, wanted: Wanted) -> str:
        """Return why this member is owed a turn, or an empty text if it is not."""
        started_with = self.record.get("started_with")
        inputs = wanted.inputs()
        if started_with is None:
            return "there is no record of which files the service started with"

        differing = {path for path in {*inputs, *started_with} if inputs.get(path) != started_with.get(path)}
        differing.update(wanted.unwritten())
        # Attributes are compared only while nothing else differs, since a file may be missing otherwise.
        for template in wanted.templates:
            if not differing and wanted.has_wrong_attributes(template):
                differing.add(template["destination"])
        if differing or wanted.pending_states:
            changed = [*sorted(differing), *wanted.pending_states]
            return "changed: " + ", ".join(map(str, changed[:5]))

        if self.has_new_checks(wanted):
            return "its files have yet to pass their checks"
        return "" if self.record.get("is_confirmed") else "its health is not confirmed"

    def has_new_checks(self, wanted: Wanted) -> bool:
        return wanted.checks() not in (None, self.record.get("passed"))

    def take_turn(self, definition: Data, token: str, revision: str, timing: Data) -> Data:
        with self.rendered(definition) as wanted:
            if "job" in definition:
                return self.run_job(wanted, token, timing)
            # The part after `-` stands for the pillar, which may differ each time that it is fetched.
            if wanted.revision.partition("-")[0] != revision.partition("-")[0]:
                return {"outcome": "stale"}
            if "started_with" not in self.record:
                self.keep_files(wanted)
                self.save(started_with=None)
            started_with = self.record["started_with"]
            try:
                reason = self.update(wanted)
                self.wait_for_health(wanted, timing["min_healthy_time"])
            except _CheckFailedError as error:
                failure = {"outcome": "failed", "reason": _reason(error, wanted)}
                return {**failure, **self.recover_from_failed_check(wanted, started_with, timing)}
            except Exception as error:
                self.save(started_with=None)
                failure = {"outcome": "failed", "reason": _reason(error, wanted)}
                if timing["auto_revert"]:
                    failure.update(self.revert(wanted, timing))
                return failure
            self.confirm(wanted)
            return {"outcome": "healthy", "reason": reason}

    def update(self, wanted: Wanted) -> str:
        """Apply the state, write the templates, and restart the service if it needs that. Return what was done."""
        began = time.time()
        if wanted.definition.get("state"):
            # Salt's own queue would return at once, and leave the state to a job that nobody waits for.
            while __salt__["state.running"]() and time.monotonic() < self.deadline:
                time.sleep(1)
            wanted.run_state(test=False)
        if wanted.unwritten():
            # The service may have been started on whatever is on disk, so the record cannot be trusted.
            self.save(started_with=None)
        if wanted.checks():
            self.write_checked(wanted)
        else:
            for template in wanted.templates:
                wanted.write(template, template["destination"])

        inputs = wanted.inputs()
        # The state may have restarted the service already.
        needs_change = inputs != self.record["started_with"] and not self.started_on_its_files(wanted, began)
        if wanted.unit:
            __salt__["saltern_unit.enable"](wanted.unit)
        done = "no restart was needed"
        if needs_change:
            self.save(started_with=None)
            done = self.apply_change_mode(wanted)

        passed_files = {path: inputs[path] for path in wanted.staged}
        self.save(started_with=inputs, is_confirmed=False, passed=wanted.checks(), passed_files=passed_files)
        return done

    def write_checked(self, wanted: Wanted) -> None:
        """Write the templates, and keep them only if all pass. They go in order, so one may include an earlier one."""
        passed = {} if self.has_new_checks(wanted) else self.record.get("passed_files", {})
        # A state may have installed the new file already, unchecked.
        due = [path for path, digest in wanted.inputs().items() if passed.get(path) != digest]
        trials = {
            template["destination"]: wanted.trial_path(template)
            for template in wanted.templates
            if template.get("check_cmd") and template["destination"] in due
        }
        with __salt__["saltern_copy.provisional"](self.path("undo"), [*wanted.staged, *trials.values()]):
            for template in wanted.templates:
                if template["destination"] in trials:
                    self.run_check_cmd(wanted, template, trials[template["destination"]])
                wanted.write(template, template["destination"])
            self.run_check(wanted)

    def run_check_cmd(self, wanted: Wanted, template: Data, trial: str) -> None:
        destination = template["destination"]
        os.makedirs(os.path.dirname(trial), exist_ok=True)
        os.close(os.open(trial, os.O_CREAT | os.O_EXCL, 0o600))
        # As in `file.managed`, the copy has the owner and mode that the file will have.
        if os.path.isfile(destination):
            __salt__["saltern_copy.copy"](os.path.realpath(destination), trial)
        wanted.write(template, trial)
        try:
            __salt__["saltern_command.run"]("check_cmd", template["check_cmd"], self.time_left(), trial)
        except Exception as error:
            raise _CheckFailedError(f"{destination}: {str(error).replace(trial, destination)}") from None
        os.remove(trial)

    def run_check(self, wanted: Wanted) -> None:
        try:
            if wanted.definition.get("check"):
                __salt__["saltern_command.run"]("check", wanted.definition["check"], self.time_left())
        except Exception as error:
            raise _CheckFailedError(str(error)) from None

    def recover_from_failed_check(self, wanted: Wanted, started_with: Data | None, timing: Data) -> Data:
        """Deal with what is left after a failed check.

        The templates have been put back. But the service's state may also have changed a watched file, or restarted
        the service.
        """
        self.deadline = time.monotonic() + timing["healthy_deadline"]
        kept = self.record.get("kept") or {}
        if timing["auto_revert"] and any(wanted.copy_name(path) != name for path, name in kept.items()):
            try:
                self.run_check(wanted)
            except _CheckFailedError:
                self.save(started_with=None)
                return self.revert(wanted, timing)

        if wanted.on_disk() == started_with:
            self.save(started_with=started_with)
        try:
            self.probe(wanted)
        except Exception:
            return {}
        return {"untouched": True}

    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def apply_change_mode(self, wanted: Wanted) -> str:
        """Restart, reload or signal the service, as its `change_mode` says. Return what was done."""
        unit = wanted.unit
        mode = wanted.definition.get("change_mode") or "restart"
        may_reload = mode in ("reload", "signal") and unit and self.runs_on_its_unit_files(unit)
        if unit and "service.systemctl_reload" in __salt__:
            __salt__["service.systemctl_reload"]()

        if mode == "noop":
            return "no restart was needed"
        if wanted.definition.get("command"):
            __salt__["saltern_command.run"]("the command", str(wanted.definition["command"]), self.time_left())
            return {"reload": "reloaded", "signal": "signalled"}.get(mode, "restarted")

        signal = (wanted.definition.get("change_signal") or "SIGHUP") if mode == "signal" else None
        if may_reload and __salt__["saltern_unit.reload"](unit, signal, wanted.paths()):
            return "signalled" if signal else "reloaded"
        self.save(unit_digest="")
        __salt__["saltern_unit.restart"](unit)
        return "restarted"

    def runs_on_its_unit_files(self, unit: str) -> bool:
        """Whether the unit's files are those that it started with. Only a start puts a change to them into effect."""
        if "unit_digest" in self.record:
            return bool(self.record["unit_digest"] == __salt__["saltern_unit.digest"](unit))
        return bool(__salt__["saltern_unit.started_after"](unit, __salt__["saltern_unit.files"](unit)))

    def probe(self, wanted: Wanted) -> str:
        """Raise an error unless the service is healthy. The result differs after each crash of its unit."""
        has_unit = wanted.unit and wanted.definition.get("change_mode") != "noop"
        crashes = str(__salt__["saltern_unit.crashes"](wanted.unit)) if has_unit else ""
        __salt__["saltern_command.probe"](wanted.definition.get("health") or {})
        return crashes

    def wait_for_health(self, wanted: Wanted, min_healthy_time: float) -> None:
        healthy_since = None
        crashes_before = None
        last_failure = "it did not stay healthy for long enough"
        while self.time_left() > 0:
            try:
                crashes = self.probe(wanted)
                if healthy_since is None or crashes != crashes_before:
                    healthy_since = time.monotonic()
                crashes_before = crashes
                if time.monotonic() >= healthy_since + min_healthy_time:
                    return
            except Exception as error:
                healthy_since = None
                last_failure = _first_line(error)
            time.sleep(PROBE_INTERVAL)
        raise CommandExecutionError(f"not healthy by its deadline: {last_failure}")

    def confirm(self, wanted: Wanted) -> None:
        """Record that the service is healthy on its files, and keep copies of them."""
        inputs = self.record.get("started_with") or wanted.inputs()
        self.keep_files(wanted)
        secret_lines = __salt__["saltern_diff.secret_lines"](list(wanted.staged.values()))
        self.save(started_with=inputs, is_confirmed=True, secret_lines=secret_lines, unit_digest=wanted.unit_digest())

    def keep_files(self, wanted: Wanted) -> None:
        """Copy the service's files. Copies are named by their content, so the record always names a whole set."""
        os.makedirs(self.path("kept"), exist_ok=True)
        names = {path: wanted.copy_name(path) for path in wanted.paths() if os.path.isfile(path)}
        for path, name in names.items():
            copy = self.path(f"kept/{name}")
            if os.path.islink(copy) or not os.path.exists(copy):
                __salt__["saltern_copy.copy"](wanted.written_at(path), copy)

        self.save(kept=names)
        for name in set(os.listdir(self.path("kept"))) - set(names.values()):
            os.remove(self.path(f"kept/{name}"))

    def revert(self, wanted: Wanted, timing: Data) -> Data:
        """Put the kept files back, and restart the service on them. Return the fields to add to the answer."""
        kept = self.record.get("kept")
        if not kept:
            return {}
        try:
            for path in set(wanted.staged) - set(kept):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
            for path, name in kept.items():
                copy = self.path(f"kept/{name}")
                if wanted.copy_name(path) != name:
                    destination = path if os.path.islink(copy) else wanted.written_at(path)
                    __salt__["saltern_copy.copy"](copy, destination)
            self.deadline = time.monotonic() + timing["healthy_deadline"]
            self.run_check(wanted)
            self.apply_change_mode(wanted)
            self.wait_for_health(wanted, 0)
        except Exception as error:
            return {"revert_error": _reason(error, wanted)}

        started_with = {path: digest for path, digest in wanted.on_disk().items() if path in kept}
        self.save(started_with=started_with, is_confirmed=True, unit_digest=wanted.unit_digest())
        return {"reverted": True}

    def run_job(self, wanted: Wanted, token: str, timing: Data) -> Data:
        job = {**self.publication, **wanted.definition["job"]}
        failure: Data | None = __salt__["saltern_job.run"](job, token, self.record, self.save, self.deadline)
        if failure:
            return failure
        self.wait_for_health(wanted, timing["min_healthy_time"])
        return {"outcome": "healthy", "reason": "done", "return": self.record["result"]}

"""What a service should have on this minion: its definition and templates, rendered."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import tempfile
from typing import Any, Dict

import salt.fileclient
import salt.pillar
import salt.state
import salt.utils.state
import salt.utils.templates
from salt.exceptions import CommandExecutionError

__grains__: Any
__opts__: dict[str, Any]
__pillar__: Any
__salt__: dict[str, Any]

Data = Dict[str, Any]


def render(definition: Data, staging: str, sources: dict[str, Any]) -> Wanted:
    """Render a service for this minion.

    Each file that Salt fetches and each directory that it lists is recorded in `sources`, for the master to watch.
    """
    client_class: Any = salt.fileclient.RemoteClient
    hash_file = client_class.hash_file
    file_list = client_class.file_list

    def recording_hash_file(client: Any, path: str, saltenv: str = "base") -> Any:
        found = hash_file(client, path, saltenv)
        if path.startswith("salt://"):
            name = path if "?saltenv=" in path else f"{path}?saltenv={saltenv}"
            sources[name] = found["hsum"] if found else None
        return found

    def recording_file_list(client: Any, saltenv: str = "base", prefix: str = "") -> Any:
        found = file_list(client, saltenv, prefix)
        directory = prefix.strip("/") + "/"
        # Salt lists the whole environment for every state run, which says nothing of this service.
        if directory != "/":
            names = "\n".join(sorted(name for name in found or () if name.startswith(directory)))
            sources[f"salt://{directory}?saltenv={saltenv}"] = hashlib.sha256(names.encode()).hexdigest()
        return found

    client_class.hash_file = recording_hash_file
    client_class.file_list = recording_file_list
    try:
        return Wanted(definition, staging, sources)
    finally:
        client_class.hash_file = hash_file
        client_class.file_list = file_list


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def _file_digest(path: str) -> str | None:
    return str(__salt__["file.get_hash"](path, "sha256")) if os.path.isfile(path) else None


def _succeeded(results: Any) -> list[Data]:
    """Return the results of a state run, or raise its first failure."""
    if not isinstance(results, dict):
        raise CommandExecutionError("\n".join(map(str, results)) if isinstance(results, list) else str(results))
    for key, result in results.items():
        if result["result"] is False:
            raise CommandExecutionError(f"{key.split('_|-')[1]}: {result['comment']}")
    return list(results.values())


class Wanted:
    """A definition as it is for this minion, with its templates rendered into `staging`.

    During a sync, the module that uses this class may be from another release, so its public names never change.
    """

    def __init__(self, definition: Data, staging: str, sources: dict[str, Any]) -> None:
        opts = __opts__
        pillar = salt.pillar.get_pillar(
            opts, dict(__grains__), opts["id"], opts["saltenv"], pillarenv=opts["pillarenv"]
        )
        self.pillar = pillar.compile_pillar()
        if "_errors" in self.pillar:
            raise CommandExecutionError(f"its pillar does not render: {self.pillar['_errors'][0]}")
        __pillar__.clear()
        __pillar__.update(self.pillar)

        self.saltenv = definition.get("saltenv") or "base"
        self.definition = self._render(definition)
        self.unit: str | None = self.definition.get("unit")
        self.templates: list[Data] = self.definition.get("templates") or []

        # This maps the destination of each template to its rendered file.
        self.staged = {
            template["destination"]: os.path.join(staging, str(index)) for index, template in enumerate(self.templates)
        }
        for template in self.templates:
            options = {"source": template["source"], "template": "jinja", "context": template.get("context")}
            self._manage(template["source"], self.staged[template["destination"]], options)

        sources_before_state = set(sources)
        self.pending_states = []
        if self.definition.get("state"):
            self.pending_states = [state["name"] for state in self.run_state(test=True) if state["result"] is None]
        self.revision = self._revision(sources, sources_before_state)

    def _revision(self, sources: dict[str, Any], sources_before_state: set[str]) -> str:
        """Return two digests joined by `-`: one of the definition and its files, and one of the pillar.

        A pillar may differ each time that it is fetched, so a turn compares only the first digest.
        """
        # A directory counts by the files that were fetched from it.
        files = {path: digest for path, digest in sources.items() if "/?saltenv=" not in path}
        state_files = sorted((path, digest) for path, digest in files.items() if path not in sources_before_state)
        template_digests = [_file_digest(path) for path in self.staged.values()]
        files_digest = _digest([self.definition, template_digests, state_files])
        pillar_digest = _digest(self.pillar) if self.definition.get("state") else ""
        return f"{files_digest}-{pillar_digest}"

    def _render(self, value: Any) -> Any:
        """Render the Jinja in each text of a definition, except in its `job`."""
        if isinstance(value, dict):
            return {key: inner if key == "job" else self._render(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._render(item) for item in value]
        if not isinstance(value, str) or "{" not in value:
            return value

        names = {"grains": __grains__, "pillar": __pillar__, "salt": __salt__, "opts": __opts__}
        done = salt.utils.templates.JINJA(value, from_str=True, to_str=True, saltenv=self.saltenv, **names)
        if not done["result"]:
            raise CommandExecutionError(f"the definition does not render: {done['data']}")
        return done["data"]

    def _manage(self, label: str, path: str, options: Data) -> None:
        """Run `file.managed` for `path`. A failure is reported under `label`."""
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
        options = {"saltenv": self.saltenv, "test": test, "concurrent": test, "queue": False}
        return _succeeded(__salt__["state.sls"](self.definition["state"], **options))

    def write(self, template: Data, path: str) -> None:
        options = {key: template.get(key) for key in ("user", "group", "mode")}
        self._manage(template["destination"], path, {"source": self.staged[template["destination"]], **options})

    def checks(self) -> str | None:
        """Return a digest of `check` and each `check_cmd`, or None if there is no such command."""
        commands = [self.definition.get("check"), *(template.get("check_cmd") for template in self.templates)]
        return _digest(commands) if any(commands) else None

    def trial_path(self, template: Data) -> str:
        """Return a new path at which a template can be written for its `check_cmd`."""
        directory = template.get("tmp_dir") or tempfile.gettempdir()
        return os.path.join(directory, f".saltern-{os.urandom(8).hex()}{template.get('tmp_ext') or ''}")

    def has_wrong_attributes(self, template: Data) -> bool:
        """Whether the file on disk has another user, group or mode than the template asks for."""
        stats = __salt__["file.stats"](template["destination"])
        for key, number in (("user", "uid"), ("group", "gid"), ("mode", "mode")):
            spellings = {str(stats[name]).lstrip("0") for name in (key, number)}
            if template.get(key) is not None and str(template[key]).lstrip("0") not in spellings:
                return True
        return False

    def paths(self) -> list[str]:
        """Return every file that the service reads as it starts, as far as the definition and systemd tell."""
        paths = [*self.staged]
        for pattern in self.definition.get("watch") or []:
            for found in glob.glob(pattern):
                if os.path.isdir(found):
                    paths += [os.path.join(root, name) for root, _, names in os.walk(found) for name in names]
                else:
                    paths.append(found)
        if self.unit:
            paths += __salt__["saltern_unit.files"](self.unit)
        return sorted(set(paths))

    def inputs(self) -> dict[str, str | None]:
        """Return the digest that each of `paths` will have once the templates are written."""
        return {path: _file_digest(self.staged.get(path, path)) for path in self.paths()}

    def on_disk(self) -> dict[str, str | None]:
        """Return the digest that each of `paths` has at this moment."""
        return {path: _file_digest(path) for path in self.paths()}

    def copy_name(self, path: str) -> str:
        """Return the name for a kept copy of `path`, which is a digest of the path and its content."""
        return _digest([path, _file_digest(path)])

    def written_at(self, path: str) -> str:
        """Return the file behind `path`. Salt writes a template through a link; a watched link is its own file."""
        return os.path.realpath(path) if path in self.staged else path

    def unit_digest(self) -> str:
        return str(__salt__["saltern_unit.digest"](self.unit)) if self.unit else ""

    def unwritten(self) -> list[str]:
        """Return the destinations whose content differs from the rendered template."""
        return [path for path, staged in self.staged.items() if _file_digest(path) != _file_digest(staged)]

    def diffs(self, once_secret: list[str]) -> dict[str, str]:
        hidden = {template["destination"] for template in self.templates if template.get("show_changes") is False}
        masked = __salt__["saltern_diff.masked"]
        return {
            path: "(not shown)" if path in hidden else masked(path, self.staged[path], once_secret)
            for path in self.unwritten()
        }

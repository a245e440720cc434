"""The pieces of one pillar that saltern does not render itself. `render/src/pieces.rs` is the other side.

All of them run in one process, on one set of loaders, so they share globals and `__context__` as they would in Salt.
`spares.py` sees to it that they share nothing with any other pillar.
"""

import collections
import contextlib
import copy
import functools
import io
import os
import socket
import struct
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import jinja2.filters
import msgpack
import salt.config
import salt.payload
import salt.pillar
import salt.template
import salt.utils.url
from salt.utils.decorators.jinja import JinjaFilter

from . import framed, logs
from .data import Export, RefusalError, StandIns, changed_lists, fingerprint, lists_in
from .journal import Journal
from .leftovers import as_file_name
from .logs import logged_errors
from .pillar import GpgWatch
from .site import Data, Site

WORKER_DEADLINE = 5
CREDENTIALS = struct.Struct("3i")
# saltern's own templates can read these of Salt's settings, and all that are the site's own.
SHARED_SETTINGS = ("id", "saltenv", "pillarenv", "cachedir", "pki_dir", "root_dir", "interface", "file_roots")


def pillar_pieces(site: Site, saltenv: str | None, pillarenv: str | None, git: list[list[Data]]) -> None:
    """Answers one worker until it hangs up."""
    with accept_worker(site) as worker, site.compilers.temporary as temporary, logged_errors() as logged:
        temporary.enter_context(framed.closed_in_children(worker))
        # Salt 3008 masks the values of a pillar, except while it compiles one.
        if secret := sys.modules.get("salt.utils.secret"):
            temporary.callback(secret.mask_pillar.reset, secret.mask_pillar.set(False))

        session = Session(site, (saltenv, pillarenv), [tree for entry in git for tree in entry])
        while packed := framed.receive(worker):
            try:
                answer = msgpack.packb({**session.answer(packed), "logged": logged})
            except RefusalError as refusal:
                answer = msgpack.packb({"refused": str(refusal), "logged": logged})
            except Exception as error:
                answer = msgpack.packb({"error": logs.describe(error), "logged": logged}, unicode_errors="replace")
            logged.clear()
            framed.send(worker, answer)


def accept_worker(site: Site) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        # The kernel chooses an abstract name, which needs no file and has no limit on its path.
        listener.bind("")
        listener.listen()
        listener.settimeout(WORKER_DEADLINE)
        site.note(listener.getsockname()[1:])
        while True:
            worker, _ = listener.accept()
            _, user, _ = CREDENTIALS.unpack(worker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
            if user == os.geteuid():
                return worker
            worker.close()


class Session:
    """The first message introduces the minion, and each later one asks for a piece."""

    def __init__(self, site: Site, environments: tuple[str | None, str | None], git: list[Data]) -> None:
        self.site = site
        self.environments = environments
        self.git = git
        self.stand_ins = StandIns()
        self.introduction: Data = {}
        self.trees: dict[int, Tree] = {}

    def answer(self, packed: bytes) -> Data:
        if not self.introduction:
            self.introduction = salt.payload.loads(packed, encoding="utf-8")
            self.tree(0)
            return {}

        is_file = msgpack.unpackb(packed, strict_map_key=False)["kind"] == "file"
        # Salt's YAML makes ordered dicts of an include's `defaults`.
        request = self.stand_ins.unpack(packed, collections.OrderedDict if is_file else None)
        tree = self.tree(request.pop("tree"))
        tree.enter_file(request.pop("file"))
        pieces: dict[str, Callable[..., Data]] = {
            "call": tree.call,
            "filter": tree.filter,
            "file": tree.file,
            "ext_pillar": tree.ext_pillar,
        }
        return pieces[request.pop("kind")](**request)

    def tree(self, number: int) -> "Tree":
        if number not in self.trees:
            minion = self.introduction["minion"]
            new_grains = functools.partial(self.stand_ins.unpack, self.introduction["grains"])
            tree = self.git[number - 1] if number else None
            compiler = self.site.compilers.for_minion(minion, new_grains, self.environments, tree)
            if tree is None:
                self.site.compilers.read_one_release(compiler, self.introduction["releases"])
            extra = self.introduction["extra_minion_data"]
            compiler.extra_minion_data = extra if isinstance(extra, dict) else {}
            self.trees[number] = Tree(compiler, new_grains, self.stand_ins)
        return self.trees[number]


class Tree:
    """`pillar_roots`, or one tree of git_pillar. Salt has a compiler for each."""

    def __init__(self, compiler: Any, new_grains: Callable[[], Data], stand_ins: StandIns) -> None:
        self.compiler = compiler
        self.new_grains = new_grains
        self.stand_ins = stand_ins
        self.file_number = 0
        self.journal = Journal()
        # The pillar that the latest external pillar was given, and that as saltern has it.
        self.pillar: Any = None
        self.known_pillar = b""

    def enter_file(self, number: int) -> None:
        if number != self.file_number:
            self.file_number = number
            self.journal = Journal()

    def call(self, name: str, positional: list[Any], named: Data) -> Data:
        functions = self.compiler.functions
        if name not in functions:
            raise LookupError(functions.missing_fun_string(name))
        function = functions[name]
        with self.journal.recording(functions._dict, name):
            return self.returned(function(*positional, **named))

    def filter(self, name: str, positional: list[Any], named: Data) -> Data:
        """A filter may need the environment that Salt gives Jinja, so it runs in a template."""
        results: list[Any] = []
        variables = {"keep": results.append, "value": positional[0], "rest": positional[1:], "named": named}
        template = io.StringIO(f"{{% do keep(value | {name}(*rest, **named)) %}}")
        filters = JinjaFilter.salt_jinja_filters
        with self.journal.recording(filters if name in filters else jinja2.filters.FILTERS, name):
            self.compiler.rend["jinja"](template, _pillar_rend=True, **variables)
        return self.returned(results[0])

    def returned(self, result: Any) -> Data:
        export = Export(result, stand_ins=None)
        if self.has_diverged():
            return {"unusable": "it has changed `grains` or `pillar`", "diverged": True}
        if self.journal.has_changed_known:
            return {"unusable": "it has changed a list or a dict that the template holds"}
        if not export.is_exact:
            return {"unusable": "its result is more than plain data"}
        return {"value": export.value, "ordered": export.is_ordered}

    def file(self, name: str, environment: str, sls: str, defaults: Data, is_secret: bool) -> Data:
        compiler = self.compiler
        path = compiler.client.cache_file(salt.utils.url.create(name), environment)
        if not path:
            raise FileNotFoundError("the file has gone")
        renderers = [compiler.opts[key] for key in ("renderer", "renderer_blacklist", "renderer_whitelist")]

        settings_before = self.shared_settings()
        defaults_before = fingerprint(defaults)
        with self.journal.replaying(), GpgWatch() as gpg, logs.withheld() if is_secret else contextlib.nullcontext():
            data = salt.template.compile_template(
                as_file_name(path), compiler.rend, *renderers, environment, sls, _pillar_rend=True, **defaults
            )
        return {
            "data": self.document(data),
            "diverged": self.has_diverged() or self.shared_settings() != settings_before,
            "added": self.document(getattr(compiler, "pillar_data", None)),
            "changed_defaults": fingerprint(defaults) != defaults_before,
            "undecrypted": gpg.has_failed,
        }

    def ext_pillar(self, name: str, position: int, pillar: Data | None, from_files: Data | None) -> Data:
        compiler = self.compiler
        if pillar:
            self.take_pillar(pillar, from_files)
        if name not in compiler.ext_pillars:
            return {"missing": True}

        # Salt runs this one entry, and reports its failure in its own words. It is given nothing to merge.
        results: list[Any] = []
        only_this = types.SimpleNamespace(
            ext=None,
            # In Salt 3008, the arguments inside would be those of the master's own settings.
            opts={"ext_pillar": [copy.deepcopy(compiler.opts["ext_pillar"][position])]},
            pillar_override={},
            ext_pillars=compiler.ext_pillars,
            _external_pillar_data=lambda *arguments: results.append(compiler._external_pillar_data(*arguments)),
        )
        shown_before = self.separately_shown()
        _, errors = salt.pillar.Pillar.ext_pillar(only_this, self.pillar)
        if self.separately_shown() != shown_before:
            raise RefusalError("it changes `__pillar__`")

        answer = {"errors": errors, "data": self.document(results[0] if results else None)}
        if (now := fingerprint(self.pillar)) != self.known_pillar or self.stand_ins.objects:
            self.check_no_alias_has_changed()
            self.known_pillar = now
            answer["changed"] = Export(self.pillar, self.stand_ins).document()
        return answer

    def separately_shown(self) -> bytes | None:
        """Returns Salt 3008's `__pillar__`, once that is no longer the dict that an external pillar is given."""
        shown = getattr(self.compiler, "pillar_data", self.pillar)
        return None if shown is self.pillar else fingerprint(shown)

    def check_no_alias_has_changed(self) -> None:
        """In Salt, two equal lists may be one, by a YAML alias. saltern has sent two."""
        before = self.stand_ins.unpack(self.known_pillar)
        changed = list(changed_lists(before, self.pillar))
        lists = list(lists_in(before)) if changed else []
        if any(lists.count(one) > 1 for one in changed):
            raise RefusalError("it changes a list that may have an alias")

    def take_pillar(self, pillar: Data, from_files: Data | None) -> None:
        is_first = self.pillar is None
        self.pillar = self.stand_ins.load(pillar)
        self.known_pillar = pillar["packed"]
        # Salt 3008 shows the pillar of the files as `__pillar__`, and passes on that very dict.
        shown = getattr(self.compiler, "pillar_data", None)
        if is_first and shown is not None:
            shown.update(self.stand_ins.load(from_files) if from_files else self.pillar)
            self.compiler._update_loader_packs()
            if not from_files:
                self.pillar = shown

    def document(self, data: Any) -> Data | None:
        if not data:
            return None
        # Whatever else it is, saltern only needs to know that it is no dict.
        return Export(data if isinstance(data, Mapping) else True, self.stand_ins).document()

    def has_diverged(self) -> bool:
        """Whether templates no longer see the grains and the empty pillar that saltern gives its own."""
        packs = (self.compiler.rend._dict.pack, self.compiler.functions.pack)
        return any(unwrapped(pack["__grains__"]) != self.grains or unwrapped(pack["__pillar__"]) for pack in packs)

    def shared_settings(self) -> bytes:
        opts = self.compiler.rend["jinja"].__globals__["__opts__"]
        own = [key for key in opts if key not in salt.config.DEFAULT_MASTER_OPTS and key not in ("grains", "pillar")]
        return repr([(key, opts.get(key)) for key in (*SHARED_SETTINGS, *sorted(own, key=str))]).encode()

    @functools.cached_property
    def grains(self) -> Data:
        return self.new_grains()


def unwrapped(view: Any) -> Any:
    """Returns the dict behind one of Salt's views, through which each lookup is slow."""
    if type(view) is dict:
        return view
    return view._dict() if hasattr(view, "_dict") else getattr(view, "_target", view)

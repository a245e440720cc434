"""Reactions that only Salt can render, or run."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import jinja2.compiler
import jinja2.environment
import jinja2.nodes
import jinja2.sandbox
import markupsafe
import salt.template
import salt.utils.reactor

from .logs import logged_errors
from .runners import job_identity, wheel_opts
from .site import Data, Site

QUOTING_FILTERS = ("json", "tojson", "yaml", "yaml_dquote", "yaml_encode", "yaml_squote")
ESCAPING_FILTERS = ("e", "escape", "forceescape")
LOADING_FILTERS = ("load_json", "load_yaml")
PRINT_FILTER = "saltern_print"

# A rendered text in pieces. The template's own text is in strings, and each thing that it printed
# is a dict.
Parts = list[Any]


def render_reaction(site: Site, path: str, tag: str, data: Data) -> Data:
    """Renders a reaction, and records which parts of its text Jinja printed, for the master to check."""
    opts = site.opts
    renderers = site.minion.rend
    recorder = Recorder()
    recorder.install()
    reactions = salt.template.compile_template(
        path, renderers, opts["renderer"], opts["renderer_blacklist"], opts["renderer_whitelist"], tag=tag, data=data
    )
    return {"reactions": reactions, "parts": recorder.parts, "loaded": recorder.loaded}


class Printed(str):
    """The text of one `{{ }}`, on its way into the output."""

    parts: Parts

    def __str__(self) -> str:
        return self


class Escaped(markupsafe.Markup):  # type: ignore[misc]
    """Text that is safe in HTML, which does not make it safe in YAML."""


class CodeGenerator(jinja2.compiler.CodeGenerator):  # type: ignore[misc]
    """Jinja does not finalize what a `filter` block gives, so each gets one more filter that does."""

    def visit_Template(self, node: Any, frame: Any = None) -> None:
        for block in list(node.find_all(jinja2.nodes.FilterBlock)):
            block.filter = jinja2.nodes.Filter(block.filter, PRINT_FILTER, [], [], None, None, lineno=block.lineno)
        super().visit_Template(node, frame)


class Recorder:
    """Hooks into Jinja, to tell a template's own text from what it prints."""

    def __init__(self) -> None:
        self.parts: Parts = []
        # This has each block that the template loaded as YAML or JSON, with the value that it gave.
        self.loaded: list[Data] = []
        # This has the output of macros and `set` blocks, by `id`. Each text is held, so that no
        # other can reuse its `id`.
        self.blocks: dict[int, tuple[str, Parts]] = {}

    def install(self) -> None:
        """Watches every template from here on. The patch ends with this call's process."""
        environment_class: Any = jinja2.sandbox.SandboxedEnvironment
        from_string = environment_class.from_string

        def watched(environment: Any, source: str, *arguments: Any, **named: Any) -> Any:
            self.watch(environment)
            template = from_string(environment, source, *arguments, **named)

            def render(*arguments: Any, **named: Any) -> str:
                chunks = list(template.generate(*arguments, **named))
                # Jinja drops the last newline, and Salt puts it back.
                self.parts = self.parts_of([*chunks, "\n" if source.endswith("\n") else ""])
                return "".join(chunks)

            template.render = render
            return template

        environment_class.from_string = watched

    def watch(self, environment: Any) -> None:
        finalize = environment.finalize or (lambda value: value)
        environment.finalize = lambda value: self.printed(finalize(value))
        environment.concat = self.join
        environment.code_generator_class = CodeGenerator

        filters = environment.filters
        filters[PRINT_FILTER] = self.printed
        filters.update({name: marking(filters[name], markupsafe.Markup) for name in QUOTING_FILTERS})
        filters.update({name: marking(filters[name], Escaped) for name in ESCAPING_FILTERS})
        filters.update({name: self.recording(filters[name]) for name in LOADING_FILTERS})

    def printed(self, value: Any) -> Printed:
        text = Printed(value)
        is_quoted = isinstance(value, markupsafe.Markup) and not isinstance(value, Escaped)
        # The slice is a plain `str`, which msgpack can pack.
        part: Data = {"text": text[:], "quoted": is_quoted}
        if isinstance(value, (dict, list)):
            # With a key that JSON cannot hold, the whole is judged as text.
            with contextlib.suppress(TypeError):
                part["data"] = json.loads(json.dumps(value, default=str))
        text.parts = self.blocks[id(value)][1] if id(value) in self.blocks else [part]
        return text

    def join(self, chunks: Iterable[str]) -> str:
        chunks = list(chunks)
        text = "".join(chunks)
        # Python shares shorter strings, so their identity proves nothing.
        if len(text) > 1:
            self.blocks[id(text)] = (text, self.parts_of(chunks))
        return text

    def parts_of(self, chunks: Iterable[str]) -> Parts:
        parts: Parts = []
        for chunk in chunks:
            if isinstance(chunk, Printed):
                parts.extend(chunk.parts)
            elif id(chunk) in self.blocks:
                parts.extend(self.blocks[id(chunk)][1])
            else:
                parts.append(chunk)
        return parts

    def recording(self, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps a `load_*` filter, so that a block with printed text in it is recorded."""

        def load_and_record(source: Any) -> Any:
            is_module = isinstance(source, jinja2.environment.TemplateModule)
            chunks = source._body_stream if is_module else [source]
            value = load(source)
            parts = self.parts_of(chunks)
            if any(isinstance(part, dict) for part in parts):
                self.loaded.append({"value": copy.deepcopy(value), "parts": parts})
            return value

        return load_and_record


def marking(quote: Callable[..., Any], kind: type[str]) -> Callable[..., Any]:
    """Wraps a filter, so that its output has the type `kind`."""
    return functools.wraps(quote)(lambda *arguments, **named: kind(quote(*arguments, **named)))


def react(site: Site, low: Data, jid: str) -> None:
    """Runs a runner or wheel reaction."""

    class InThisProcess:
        """Takes the place of the reactor's thread pool, so that the function ends before this process does."""

        # Once the function has run, its failure is reported in its own event.
        has_run = False

        @staticmethod
        def fire_async(run: Callable[..., Any], args: tuple[str, Data]) -> None:
            function, options = args
            InThisProcess.has_run = True
            kind = "run" if low["state"] == "runner" else "wheel"
            run(function, {**options, **job_identity(kind, jid, "Reactor")}, print_event=False)

    wrapper = salt.utils.reactor.ReactWrap({**wheel_opts(site, low["fun"]), "reactor_worker_threads": 1})
    wrapper.pool = InThisProcess
    with logged_errors() as errors:
        wrapper.run(low)
    if errors and not InThisProcess.has_run:
        raise RuntimeError(errors[0])

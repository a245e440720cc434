"""Reactions that only Salt can render, or run."""

import functools
from collections.abc import Callable
from typing import Any

import jinja2.sandbox
import markupsafe
import salt.template
import salt.utils.reactor

from .runners import identity, wheel_opts
from .site import Data, Site, logged_errors

QUOTING_FILTERS = ("json", "tojson", "yaml", "yaml_dquote", "yaml_encode", "yaml_squote")


def render_reaction(site: Site, path: str, tag: str, data: Data) -> Data:
    """Also lists what Jinja printed, and whether it was quoted, for the master to judge."""
    opts, renderers, record = site.opts, site.minion.rend, record_printing()
    reactions = salt.template.compile_template(
        path, renderers, opts["renderer"], opts["renderer_blacklist"], opts["renderer_whitelist"], tag=tag, data=data
    )
    return {"reactions": reactions, **record}


def record_printing() -> Data:
    record: Data = {"printed": [], "text": ""}
    environment_class: Any = jinja2.sandbox.SandboxedEnvironment
    from_string = environment_class.from_string

    def note(value: Any) -> Any:
        record["printed"].append({"text": str(value), "quoted": isinstance(value, markupsafe.Markup)})
        return value

    def marking(quote: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(quote)(lambda *arguments, **named: markupsafe.Markup(quote(*arguments, **named)))

    def watched(environment: Any, *arguments: Any, **named: Any) -> Any:
        environment.finalize = note
        environment.filters.update({name: marking(environment.filters[name]) for name in QUOTING_FILTERS})
        template = from_string(environment, *arguments, **named)
        render = template.render

        def render_and_keep(*arguments: Any, **named: Any) -> Any:
            record["text"] = render(*arguments, **named)
            return record["text"]

        template.render = render_and_keep
        return template

    environment_class.from_string = watched
    return record


def react(site: Site, low: Data, jid: str) -> None:
    class InThisProcess:
        # From then on, a failure is reported in the function's own event.
        has_run = False

        @staticmethod
        def fire_async(run: Callable[..., Any], args: tuple[str, Data]) -> None:
            (function, options), InThisProcess.has_run = args, True
            kind = "run" if low["state"] == "runner" else "wheel"
            run(function, {**options, **identity(kind, jid, "Reactor")}, print_event=False)

    wrapper = salt.utils.reactor.ReactWrap({**wheel_opts(site, low["fun"]), "reactor_worker_threads": 1})
    wrapper.pool = InThisProcess
    with logged_errors() as errors:
        wrapper.run(low)
    if errors and not InThisProcess.has_run:
        raise RuntimeError(errors[0])

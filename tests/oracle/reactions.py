"""Renders and compiles reactions with stock Salt's own code.

Reads a JSON list of questions on standard input, and writes a JSON list of answers.
"""

import json
import logging
import pathlib
import sys
import types

import jinja2.sandbox
import salt.config
import salt.loader
import salt.state
import salt.utils.reactor

sys.dont_write_bytecode = True
sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "python"))


def calls(site, files):
    """Returns the first argument of each call that Salt's reactor would make, in its order."""
    reactor = salt.utils.reactor.Reactor.__new__(salt.utils.reactor.Reactor)
    salt.state.Compiler.__init__(reactor, site.opts, site.minion.rend)
    return [chunk["arg"][0] for chunk in reactor.reactions("app/up", {}, files)]


def rendered(site, path, data):
    """Returns what the plug-in host answers, or nothing if Salt cannot render the file."""
    from saltern_host.reactions import render_reaction

    environment = jinja2.sandbox.SandboxedEnvironment
    from_string = environment.from_string
    try:
        return json.loads(json.dumps(render_reaction(site, path, "app/up", data), allow_nan=False))
    except Exception:
        return None
    finally:
        environment.from_string = from_string


def main():
    logging.disable(logging.CRITICAL)
    opts = {**salt.config.master_config(f"{sys.argv[1]}/master"), "file_client": "local"}
    site = types.SimpleNamespace(opts=opts, minion=types.SimpleNamespace(rend=salt.loader.render(opts, {})))
    askable = {"calls": calls, "rendered": rendered}
    json.dump([askable[question.pop("ask")](site, **question) for question in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    main()

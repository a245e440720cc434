"""Answers with stock Salt's own code, for the differential tests.

Reads a JSON list of questions on standard input, and writes a JSON list of answers.
"""

import json
import logging
import math
import pathlib
import runpy
import sys

import salt.config
import salt.daemons.masterapi
import salt.fileserver
import salt.loader
import salt.minion
import salt.pillar
import salt.utils.data
import salt.utils.gitfs
import salt.utils.minions
import salt.utils.yaml
import salt.version


def plain(value):
    """Returns what a minion would receive, with keys as Python prints them."""
    if hasattr(value, "items"):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    return value


def config(directory, keys):
    opts = salt.config.master_config(f"{directory}/master")
    return {key: plain(opts.get(key)) for key in keys}


def pillar(directory, minion, grains, saltenv=None, **options):
    opts = salt.config.master_config(f"{directory}/master")
    for remotes in salt.daemons.masterapi.init_git_pillar(opts):
        remotes.fetch_remotes()
    grains = {**grains, "id": minion}
    return plain(salt.pillar.Pillar(opts, grains, minion, saltenv, **options).compile_pillar())


def files(directory, requests):
    salt.utils.gitfs.GitFS.instance_map.clear()
    server = salt.fileserver.Fileserver(salt.config.master_config(f"{directory}/master"))
    server.init()
    server.update()
    return [plain(getattr(server, command.lstrip("_"))(load)) for command, load in requests]


def answering(minions, nodegroups, targets):
    """Returns, for each target, the minions that would take a job that the stock `salt` sends to it."""
    found = [[] for _ in targets]
    for minion in minions:
        opts = {**salt.config.minion_config(None, minion_id=False), **minion, "nodegroups": nodegroups}
        matchers = salt.loader.matchers(opts)
        for ids, (kind, target) in zip(found, targets, strict=True):
            if kind == "nodegroup":
                kind = "compound"
                target = salt.utils.minions.nodegroup_comp(target, nodegroups)
            if matchers[f"{kind}_match.match"](target):
                ids.append(minion["id"])
    return found


def extension_on(series):
    """Returns what the minion extension does when it finds itself in another series of Salt."""
    salt.version.__saltstack_version__ = salt.version.SaltStackVersion(series)
    sources = pathlib.Path(__file__).parents[2] / "python/minion"
    verdicts = [
        runpy.run_path(str(sources / name), {"__opts__": {"__cli": "salt-minion"}})["__virtual__"]()
        for name in ("reload_hook.py", "functions.py")
    ]
    return {"hooked": hasattr(salt.minion.Minion, "saltern_memory"), "functions": verdicts[1] is True}


def yaml(text):
    try:
        return {"value": plain(salt.utils.yaml.safe_load(text))}
    except (salt.utils.yaml.YAMLError, ValueError, IndexError):
        return {"error": True}


def main():
    logging.disable(logging.CRITICAL)
    askable = {function.__name__: function for function in (config, pillar, files, answering, extension_on, yaml)}
    answers = [askable[question.pop("ask")](**question) for question in json.load(sys.stdin)]
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()

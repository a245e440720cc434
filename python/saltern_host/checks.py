"""What must be known of a configuration before it is applied."""

import functools
from typing import Any

import salt.loader
import salt.utils.sdb

from .site import Site


def load_plugins(site: Site, wanted: list[tuple[str, str]]) -> dict[int, str]:
    """Why each function of some kind cannot be loaded, by its place in `wanted`."""
    opts = site.opts
    utils = salt.loader.utils(opts)
    functions = salt.loader.minion_mods(opts, utils=utils)

    @functools.cache
    def loader(kind: str) -> Any:
        return {
            "auth": lambda: salt.loader.auth(opts),
            "engine": lambda: salt.loader.engines(opts, functions, loader("runner"), utils),
            "pillar": lambda: salt.loader.pillars(opts, functions),
            "returner": lambda: salt.loader.returners(opts, functions),
            "runner": lambda: salt.loader.runner(opts, utils=utils),
            "top": lambda: salt.loader.tops(opts),
        }[kind]()

    faults = {}
    for index, (kind, name) in enumerate(wanted):
        # So that the master can name a plug-in that ends this process.
        site.note(index)
        if name not in loader(kind):
            # Pillars and tops come in a wrapper around their loader.
            modules = loader(kind)._dict if kind in ("pillar", "top") else loader(kind)
            reason = modules.missing_modules.get(name.partition(".")[0])
            lacking = f"neither Salt nor {opts['extension_modules']} has it, or it lacks a library"
            faults[index] = str(reason or lacking)
    return faults


def look_up(site: Site, references: list[str]) -> dict[str, Any]:
    return {reference: salt.utils.sdb.sdb_get(reference, site.opts) for reference in references}

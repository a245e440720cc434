"""Checks that plug-ins load. Salt goes on without a plug-in that does not, and that must not pass for success."""

import importlib
from typing import Any

import salt.loader
import salt.utils.sdb

from .site import Data, Site


class Loaders:
    """Salt's loaders, each built when it is first needed."""

    def __init__(self, opts: Data) -> None:
        self.opts = opts
        self.built: dict[str, Any] = {}

    def get(self, kind: str) -> Any:
        if kind not in self.built:
            self.built[kind] = self.build(kind)
        return self.built[kind]

    def build(self, kind: str) -> Any:
        opts = self.opts
        get = self.get
        return {
            "auth": lambda: salt.loader.auth(opts),
            "cache": lambda: salt.loader.cache(opts),
            "engine": lambda: salt.loader.engines(opts, get("module"), get("runner"), get("utils")),
            "fileserver": lambda: salt.loader.fileserver(opts, opts["fileserver_backend"]),
            "module": lambda: salt.loader.minion_mods(opts, utils=get("utils")),
            "pillar": lambda: salt.loader.pillars(opts, get("module")),
            "returner": lambda: salt.loader.returners(opts, get("module")),
            "runner": lambda: salt.loader.runner(opts, utils=get("utils")),
            "sdb": lambda: salt.loader.sdb(opts, utils=get("utils")),
            "top": lambda: salt.loader.tops(opts),
            "utils": lambda: salt.loader.utils(opts),
        }[kind]()

    def fault(self, kind: str, name: str) -> str | None:
        """Returns why this function cannot be loaded, or None if it can."""
        if kind == "class":
            return class_fault(name)
        loader = self.get(kind)
        if name in loader:
            return None

        # Pillars and tops come in a wrapper around their loader.
        modules = loader._dict if kind in ("pillar", "top") else loader
        reason = modules.missing_modules.get(name.partition(".")[0])
        usual_reason = (
            f"neither Salt nor {self.opts['extension_modules']} has it, or it lacks a library; "
            "`salt-run saltutil.sync_all` fetches those on the file server"
        )
        return str(reason or usual_reason)


def find_class(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def class_fault(name: str) -> str | None:
    try:
        find_class(name)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def load_plugins(site: Site, wanted: list[tuple[str, str]]) -> str:
    """Tries to load each plug-in, and returns the directory of the site's own plug-ins.

    Each outcome is sent at once as a note, so that the master can name a plug-in that ends this process.
    """
    loaders = Loaders(site.opts)
    for kind, name in wanted:
        site.note(loaders.fault(kind, name))
    return str(site.opts["extension_modules"])


def look_up(site: Site, references: list[str], drivers: list[str | None]) -> Data:
    """Returns the `values` of `sdb://` references, and the `faults` of those whose driver does not load."""
    loaders = Loaders(site.opts)
    found: Data = {"values": {}, "faults": {}}
    for reference, driver in zip(references, drivers, strict=True):
        fault = driver and loaders.fault("sdb", driver)
        if fault:
            found["values"][reference] = None
            found["faults"][reference] = f"cannot load `{driver}`: {fault}"
        else:
            found["values"][reference] = salt.utils.sdb.sdb_get(reference, site.opts)
    return found


def compile_or_flag_missing(compiler: Any) -> Any:
    """Compiles a pillar. If an external pillar does not load, the result gets `_errors`, so that no state runs."""
    pillar = compiler.compile_pillar()
    excluded = compiler.opts.get("exclude_ext_pillar") or []
    for entry in compiler.opts.get("ext_pillar") or []:
        for source in entry:
            if source not in excluded and source not in compiler.ext_pillars:
                pillar.setdefault("_errors", []).append(f"The master cannot load the external pillar '{source}'")
    return pillar


def require_login_plugins(auth: Any, credentials: Data) -> None:
    """Without the plug-in that gives or narrows an access list, Salt would fall back on the one in the settings."""
    login = auth.get_tok(credentials["token"]) if "token" in credentials else credentials
    system = login.get("eauth")
    needed = [f"{system}.auth"] if system in auth.opts["external_auth"] else []
    if auth.opts["eauth_acl_module"]:
        needed.append(f"{auth.opts['eauth_acl_module']}.acl")
    for name in needed:
        if name not in auth.auth:
            raise LookupError(f"cannot load `{name}`")


def master_id(site: Site) -> str:
    return str(site.opts["id"])

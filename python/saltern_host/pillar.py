"""Whole pillars and tops, compiled by Salt."""

import collections
import functools
import logging
import os
from typing import Any

import salt.loader
import salt.pillar
import salt.utils.cache
import salt.utils.dictupdate
import salt.version

from .checks import compile_or_flag_missing
from .compilers import pillar_opts
from .logs import logged_errors
from .site import Data, Site

log = logging.getLogger(__name__)
GPG_LOG = logging.getLogger("salt.loaded.int.render.gpg")


def pillar(site: Site, minion: str, grains: Data, options: Data, git: list[list[Data]], cache: str) -> Data:
    """Compiles one minion's pillar. `cache` is `use`, `renew` or `avoid`."""
    opts = pillar_opts(site.opts)

    def compile_afresh() -> Any:
        with site.compilers.temporary:
            use_checkouts(site, opts, options["saltenv"], git)
            compiler = salt.pillar.Pillar(opts, grains, minion, **options)
            use_one_release(site, compiler)
            return compile_or_flag_missing(compiler)

    def compile_or_reuse() -> Any:
        if cache == "avoid" or not opts["pillar_cache"] or opts["pillar_cache_backend"] != "disk":
            return compile_afresh()

        disk_cache = open_cache(opts, minion, renew=cache == "renew")
        environment = options["pillarenv"]
        pillars = disk_cache[minion] if minion in disk_cache else {}  # noqa: SIM401 - only `in` looks at the age
        if environment not in pillars or was_cleared(opts, minion, options):
            pillars[environment] = compile_afresh()
            if "_errors" not in pillars[environment]:
                disk_cache[minion] = pillars
        return pillars[environment]

    with logged_errors() as errors, GpgWatch() as gpg:
        compiled = compile_or_reuse()
    return {"pillar": compiled, "errors": errors, "undecrypted": gpg.has_failed}


class GpgWatch(logging.Filter):
    """Notices a value that gpg cannot decrypt, for which Salt may only log a warning."""

    def __init__(self) -> None:
        super().__init__()
        self.has_failed = False

    def __enter__(self) -> "GpgWatch":
        GPG_LOG.setLevel(min(GPG_LOG.getEffectiveLevel(), logging.WARNING))
        GPG_LOG.addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        GPG_LOG.setLevel(logging.NOTSET)
        GPG_LOG.filters.clear()

    def filter(self, record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Could not decrypt"):
            self.has_failed = True
        return logging.getLogger().isEnabledFor(record.levelno)


def open_cache(opts: Data, minion: str, renew: bool) -> Any:
    """Uses 3006's layout on both series, because 3008 shares its file with the targeting data that saltern writes."""
    directory = os.path.join(opts["cachedir"], "pillar_cache")
    os.makedirs(directory, mode=0o700, exist_ok=True)
    path = os.path.join(directory, minion)
    disk_cache = salt.utils.cache.CacheFactory.factory("disk", opts["pillar_cache_ttl"], minion_cache_path=path)
    if renew:
        disk_cache.clear()
    return disk_cache


def was_cleared(opts: Data, minion: str, options: Data) -> bool:
    """Whether 3008's runner `pillar.clear_pillar_cache` has removed the shared file of this environment."""
    if salt.version.__saltstack_version__.major == 3006 or not opts["minion_data_cache"]:
        return False
    by_default = options["saltenv"] if opts.get("pillarenv_from_saltenv") else opts.get("pillarenv")
    pillarenv = options["pillarenv"] or by_default
    key = f"{minion}:{pillarenv}" if pillarenv else minion
    return not os.path.exists(os.path.join(opts["cachedir"], "pillar", f"{key}.p"))


def use_one_release(site: Site, compiler: Any) -> None:
    """Follows each link to a root once, so that swapping it meanwhile cannot mix two releases."""
    roots = [root for roots in compiler.opts["pillar_roots"].values() for root in roots]
    releases = {root: real for root in roots if (real := os.path.realpath(root)) != root}
    if releases:
        site.compilers.read_one_release(compiler, releases)
        compiler.avail = {environment: compiler.client.list_states(environment) for environment in compiler.avail}


def use_checkouts(site: Site, opts: Data, saltenv: str | None, git: list[list[Data]]) -> None:
    """Makes the `git` pillar read saltern's checkouts, so that both renderers see the same commits."""
    entries = iter(git)
    load_pillars = salt.loader.pillars

    def from_checkouts(grains: Data, minion: str, _pillar: Data, *_remotes: Any) -> Data:
        merged: Data = {}
        for tree in next(entries):
            part = site.compilers.build_for_tree(opts, saltenv, tree, minion, grains).compile_pillar(ext=False)
            strategy = opts["pillar_source_merging_strategy"]
            merged = salt.utils.dictupdate.merge(merged, part, strategy, merge_lists=opts["pillar_merge_lists"])
        return merged

    def pillars(loader_opts: Data, *arguments: Any, **named: Any) -> Any:
        # These are the grains that Salt gives external pillars. Only 3008 lets a template's change
        # show in them.
        replaced = {"git": functools.partial(from_checkouts, loader_opts["grains"])}
        return collections.ChainMap(replaced, load_pillars(loader_opts, *arguments, **named))

    if git:
        salt.loader.pillars = pillars


def tops(site: Site, minion_opts: Data) -> Data:
    """Merges what each of `master_tops` assigns to a minion."""
    loaded = salt.loader.tops(site.opts)
    merged: Data = {}
    for name in site.opts["master_tops"]:
        if name not in loaded:
            raise LookupError(f"cannot load the top `{name}`")
        try:
            found = loaded[name](opts=minion_opts, grains=minion_opts["grains"])
            merged = salt.utils.dictupdate.merge(merged, found, merge_lists=True)
        except Exception as error:
            log.error("the top %s failed for %s: %s", name, minion_opts["id"], error)
    return merged

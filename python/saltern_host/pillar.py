"""Pillars and tops, compiled by Salt."""

import collections
import copy
import functools
import logging
import os
import tempfile
from typing import Any

import salt.cache
import salt.loader
import salt.pillar
import salt.utils.cache
import salt.utils.dictupdate
import salt.version

from .checks import compile_whole
from .site import Data, Site, logged_errors

log = logging.getLogger(__name__)


def pillar(site: Site, minion: str, grains: Data, options: Data, git: list[list[Data]], cache: str) -> Data:
    """`cache` is `use`, `renew` or `avoid`."""
    # This keeps 3008's own kind of dict, which decides what the parts of a pillar share.
    opts = copy.deepcopy(site.opts)
    # Otherwise Salt would fetch every gitfs remote for each pillar.
    opts["__fs_update"] = True

    def compile_afresh() -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            use_checkouts(opts, git, scratch)
            return compile_whole(salt.pillar.Pillar(opts, grains, minion, **options))

    def compile_or_recall() -> Any:
        if cache == "avoid" or not opts["pillar_cache"] or opts["pillar_cache_backend"] != "disk":
            return compile_afresh()
        kept = open_cache(opts, minion, renew=cache == "renew")
        environment = options["pillarenv"]
        pillars = kept[minion] if minion in kept else {}  # noqa: SIM401 - only `in` looks at the age
        if environment not in pillars or was_cleared(opts, minion, options):
            pillars[environment] = compile_afresh()
            if "_errors" not in pillars[environment]:
                kept[minion] = pillars
        return pillars[environment]

    gpg = GpgWatch()
    with logged_errors() as errors:
        return {"pillar": compile_or_recall(), "errors": errors, "undecrypted": gpg.has_failed}


class GpgWatch(logging.Filter):
    """Notices a value that gpg cannot decrypt, for which Salt may only log a warning."""

    def __init__(self) -> None:
        super().__init__()
        self.has_failed = False
        logger = logging.getLogger("salt.loaded.int.render.gpg")
        logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        self.has_failed |= str(record.msg).startswith("Could not decrypt")
        return logging.getLogger().isEnabledFor(record.levelno)


def open_cache(opts: Data, minion: str, renew: bool) -> Any:
    """In 3006's layout on both series: 3008 shares its file with the data for targeting, which saltern writes."""
    directory = os.path.join(opts["cachedir"], "pillar_cache")
    os.makedirs(directory, mode=0o700, exist_ok=True)
    path = os.path.join(directory, minion)
    kept = salt.utils.cache.CacheFactory.factory("disk", opts["pillar_cache_ttl"], minion_cache_path=path)
    if renew:
        kept.clear()
    return kept


def was_cleared(opts: Data, minion: str, options: Data) -> bool:
    """The `pillar.clear_pillar_cache` runner of 3008 removes the shared file of one environment."""
    if salt.version.__saltstack_version__.major == 3006 or not opts["minion_data_cache"]:
        return False
    by_default = options["saltenv"] if opts.get("pillarenv_from_saltenv") else opts.get("pillarenv")
    pillarenv = options["pillarenv"] or by_default
    return not salt.cache.factory(opts).contains("pillar", f"{minion}:{pillarenv}" if pillarenv else minion)


def use_checkouts(opts: Data, git: list[list[Data]], scratch: str) -> None:
    """Makes the `git` pillar read saltern's checkouts, so that both renderers see the same commits."""
    entries = iter(git)
    load_pillars = salt.loader.pillars

    def mounted(directory: str, mountpoint: str) -> str:
        if not mountpoint:
            return directory
        root = tempfile.mkdtemp(dir=scratch)
        link = os.path.join(root, mountpoint.rstrip("/"))
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(directory, link)
        return root

    def from_checkouts(grains: Data, minion: str, _pillar: Data, *_remotes: Any) -> Data:
        merged: Data = {}
        for tree in next(entries):
            roots = {tree["environment"]: [mounted(*root) for root in tree["roots"]]}
            own = {**opts, "pillar_roots": roots, "pillarenv": tree["pillarenv"], "__git_pillar": True}
            part = salt.pillar.Pillar(own, grains, minion, tree["environment"]).compile_pillar(ext=False)
            strategy = opts["pillar_source_merging_strategy"]
            merged = salt.utils.dictupdate.merge(merged, part, strategy, merge_lists=opts["pillar_merge_lists"])
        return merged

    def pillars(given: Data, *arguments: Any, **named: Any) -> Any:
        # With the grains that Salt gives external pillars: only 3008 lets a template's change show in them.
        own = {"git": functools.partial(from_checkouts, given["grains"])}
        return collections.ChainMap(own, load_pillars(given, *arguments, **named))

    if git:
        salt.loader.pillars = pillars


def tops(site: Site, minion_opts: Data) -> Data:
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

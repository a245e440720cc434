"""Salt's pillar compilers: the blank ones that the host keeps, and those of one pillar."""

import contextlib
import copy
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import salt.pillar
import salt.utils.jinja

from .blank import Blank
from .data import Data

MAX_KEPT = 16


class Compilers:
    def __init__(self, opts: Data) -> None:
        self.opts = opts
        # The blank compilers, by the environments and the git tree that they are for.
        self.kept: dict[str, Blank] = {}
        # This rises whenever `kept` has a new one.
        self.version = 0
        # Closing this undoes all that has been done for one pillar.
        self.temporary = contextlib.ExitStack()

    def prepare(self, saltenv: str | None, pillarenv: str | None, git: list[list[Data]]) -> None:
        """The host calls this before it forks."""
        # Salt loads the modules of `providers` as it builds its loaders.
        if self.opts.get("providers"):
            return
        # A tree with a mountpoint needs a directory of links, which lasts only as long as a fork.
        trees = [tree for entry in git for tree in entry if not any(point for _, point in tree["roots"])]
        for tree in [None, *trees][:MAX_KEPT]:
            key = repr((saltenv, pillarenv, tree))
            blank = self.kept.pop(key, None)
            if not blank or not blank.is_current():
                self.collect(blank)
                blank = self.new_blank(functools.partial(self.build, saltenv, pillarenv, tree))
            self.kept[key] = blank
        while len(self.kept) > MAX_KEPT:
            self.collect(self.kept.pop(next(iter(self.kept))))

    def new_blank(self, build: Callable[[str, Data], Any]) -> Blank:
        self.version += 1
        modules = len(sys.modules)
        blank = Blank(build)
        if len(sys.modules) <= modules:
            return blank
        # The first build imports much, and each pillar would have to check all of that for changes.
        self.collect(blank)
        return Blank(build)

    def collect(self, discarded: Blank | None) -> None:
        """Loaders refer to themselves, so only the collector frees them."""
        if discarded:
            discarded.__dict__.clear()
            gc.unfreeze()
            gc.collect()

    def for_minion(
        self,
        minion: str,
        new_grains: Callable[[], Data],
        environments: tuple[str | None, str | None],
        tree: Data | None,
    ) -> Any:
        """Returns a compiler of `pillar_roots` or of one git tree. Only a fork may call this."""
        key = repr((*environments, tree))
        # Two git trees can be the same, and each needs loaders of its own.
        if (blank := self.kept.get(key)) and not blank.is_bound:
            self.temporary.callback(blank.restore)
            return blank.bind(minion, new_grains)
        return self.build(*environments, tree, minion, new_grains())

    def build(self, saltenv: str | None, pillarenv: str | None, tree: Data | None, minion: str, grains: Data) -> Any:
        opts = pillar_opts(self.opts)
        if tree is None:
            return salt.pillar.Pillar(opts, grains, minion, saltenv, pillarenv=pillarenv)
        return self.build_for_tree(opts, saltenv, tree, minion, grains)

    def build_for_tree(self, opts: Data, saltenv: str | None, tree: Data, minion: str, grains: Data) -> Any:
        """Returns a compiler like that of Salt's `git` pillar, which reads saltern's checkouts."""
        own = {
            "pillar_roots": {tree["environment"]: [self.mounted(*root) for root in tree["roots"]]},
            "saltenv": opts.get("saltenv") if saltenv is None else saltenv,
            "pillarenv": tree["pillarenv"],
            "minion_id": minion,
            "__git_pillar": True,
        }
        return salt.pillar.Pillar({**opts, **own}, grains, minion, tree["environment"])

    def mounted(self, directory: str, mountpoint: str) -> str:
        if not mountpoint:
            return directory
        root = self.temporary.enter_context(tempfile.TemporaryDirectory())
        link = os.path.join(root, mountpoint.rstrip("/"))
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(directory, link)
        return root

    def read_one_release(self, compiler: Any, releases: dict[str, str]) -> None:
        """Has Salt read files from the directory in `releases` for each root. `opts` still names the root."""
        if not releases:
            return

        def real(roots: list[str]) -> list[str]:
            return [releases.get(root, root) for root in roots]

        roots = {environment: real(roots) for environment, roots in compiler.opts["pillar_roots"].items()}
        compiler.client.opts = {**compiler.client.opts, "pillar_roots": roots}
        loader_class = salt.utils.jinja.SaltCacheLoader
        initialize = loader_class.__init__

        def initialize_in_release(loader: Any, *arguments: Any, **named: Any) -> None:
            initialize(loader, *arguments, **named)
            loader.searchpath = real(loader.searchpath)

        loader_class.__init__ = initialize_in_release
        self.temporary.callback(setattr, loader_class, "__init__", initialize)


def pillar_opts(master_opts: Data) -> Data:
    # A deep copy keeps 3008's own kind of dict, which decides what the parts of a pillar share.
    opts = copy.deepcopy(master_opts)
    # Otherwise Salt would fetch every gitfs remote for each pillar.
    opts["__fs_update"] = True
    return opts

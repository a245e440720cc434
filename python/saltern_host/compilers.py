"""Salt's pillar compilers, built ahead of time for no minion.

Nearly all the time of a pillar in Salt goes into building its loaders. So the host builds them once, with markers in
the place of the id and the grains, and with no module loaded. A fork puts its minion in the place of the markers. The
host itself never learns of a minion.
"""

import contextlib
import copy
import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import salt.pillar
import salt.utils.jinja

Data = dict[str, Any]

MAX_KEPT = 16
# File times are coarse, so a directory this fresh could change again and keep its time.
SETTLING_NANOS = 50_000_000
MARKER_GRAIN = "saltern_marker"


class Blank:
    """A compiler that can be given its minion once."""

    def __init__(self, build: Callable[[str, Data], Any]) -> None:
        began = time.time_ns()
        # What exists already is out of the search for the markers, and stays shared with the forks.
        gc.freeze()
        marker_id = f"saltern-marker-{began}"
        self.compiler = build(marker_id, {MARKER_GRAIN: []})
        # Salt has loaded the default renderers to check them. A loaded module holds its last loader's `__opts__`.
        self.compiler.rend._dict.clear()

        dicts = find_dicts()
        self.id_places = [(held, key) for held in dicts for key, value in dict.items(held) if value is marker_id]
        self.grain_places = [held for held in dicts if dict.__contains__(held, MARKER_GRAIN)]

        loaders = (self.compiler.functions, self.compiler.rend._dict, self.compiler.ext_pillars._dict)
        utils = self.compiler.functions.pack["__utils__"]
        self.directories = sorted({path for loader in (*loaders, utils) for path in loader.module_dirs})
        self.times = modification_times(self.directories)
        self.has_settled = max(self.times) < began - SETTLING_NANOS
        gc.freeze()

    def is_current(self) -> bool:
        """Whether the loaders' lists of files still hold. The files themselves are read by the fork."""
        return self.has_settled and modification_times(self.directories) == self.times

    def bind(self, minion: str, new_grains: Callable[[], Data]) -> Any:
        self.compiler.minion_id = minion
        for held, key in self.id_places:
            dict.__setitem__(held, key, minion)

        # The places that share a marker are views of one copy of the grains.
        markers = [dict.pop(held, MARKER_GRAIN) for held in self.grain_places]
        copies: dict[int, Data] = {}
        for held, marker in zip(self.grain_places, markers, strict=True):
            if id(marker) not in copies:
                copies[id(marker)] = new_grains()
            dict.update(held, copies[id(marker)])
        return self.compiler


class Compilers:
    """The blank compilers of the host, by the environments and git trees that they are for."""

    def __init__(self, opts: Data) -> None:
        self.opts = opts
        self.kept: dict[str, Blank] = {}
        # A fork closes this at its end.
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
                blank = Blank(functools.partial(self.build, saltenv, pillarenv, tree))
            self.kept[key] = blank
        while len(self.kept) > MAX_KEPT:
            self.collect(self.kept.pop(next(iter(self.kept))))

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
        if blank := self.kept.pop(repr((*environments, tree)), None):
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


def pillar_opts(master_opts: Data) -> Data:
    # A deep copy keeps 3008's own kind of dict, which decides what the parts of a pillar share.
    opts = copy.deepcopy(master_opts)
    # Otherwise Salt would fetch every gitfs remote for each pillar.
    opts["__fs_update"] = True
    return opts


def read_one_release(compiler: Any, releases: dict[str, str]) -> None:
    """Has Salt read files from the directory in `releases` for each root. `opts` still names the root."""
    if not releases:
        return

    def real(roots: list[str]) -> list[str]:
        return [releases.get(root, root) for root in roots]

    roots = {environment: real(roots) for environment, roots in compiler.opts["pillar_roots"].items()}
    compiler.client.opts = {**compiler.client.opts, "pillar_roots": roots}
    initialize = salt.utils.jinja.SaltCacheLoader.__init__

    def initialize_in_release(loader: Any, *arguments: Any, **named: Any) -> None:
        initialize(loader, *arguments, **named)
        loader.searchpath = real(loader.searchpath)

    salt.utils.jinja.SaltCacheLoader.__init__ = initialize_in_release


def find_dicts() -> list[dict[Any, Any]]:
    """Returns the dicts made since `gc.freeze`. The collector does not list those that hold only plain values."""
    listed = gc.get_objects()
    inside = [held for held in gc.get_referents(*listed) if not gc.is_tracked(held)]
    # `isinstance` would ask a proxy for its class, and some of Salt's then load a module.
    return list({id(held): held for held in listed + inside if issubclass(type(held), dict)}.values())


def modification_times(directories: list[str]) -> list[int]:
    times = []
    for path in directories:
        try:
            times.append(os.stat(path).st_ctime_ns)
        except OSError:
            times.append(0)
    return times

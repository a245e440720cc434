"""A pillar compiler of Salt's that is built for no minion.

Nearly all the time of a pillar in Salt goes into building its loaders. So the host builds them once, with markers in
the place of the id and the grains, and with no module loaded. A fork puts its minion in the place of the markers. The
host itself never learns of a minion.
"""

import collections
import functools
import gc
import io
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from salt.utils.decorators.jinja import JinjaFilter

from .data import Data

# File times are coarse, so a directory this fresh could change again and keep its time.
SETTLING_NANOS = 50_000_000
MARKER_GRAIN = "saltern_marker"
RENDERER_MODULES = ("salt.loaded.int.render.", "salt.loaded.ext.render.")
# Salt's views are subclasses of these. Their own storage is read and written, past their overrides.
CONTAINERS = (collections.OrderedDict, dict, list, set)


class Blank:
    def __init__(self, build: Callable[[str, Data], Any]) -> None:
        """`build` makes a compiler for an id and its grains."""
        began = time.time_ns()
        # What exists already is out of the search below, and stays shared with the forks.
        gc.freeze()
        marker_id = f"saltern-marker-{began}"
        compiler = build(marker_id, {MARKER_GRAIN: []})
        warm_up_jinja(compiler)
        unload_renderers(compiler)

        attributes = find_attributes()
        # This object gets no attribute before the search, which would otherwise find its `__dict__` too.
        self.containers = find_containers()
        self.compiler = compiler
        self.is_bound = False
        self.attributes = [(held, dict(held)) for held in attributes]
        self.contents = {kind: [copy_of(held, kind) for held in found] for kind, found in self.containers.items()}
        dicts = [*self.containers[collections.OrderedDict], *self.containers[dict]]
        self.id_places = [(held, key) for held in dicts for key, value in dict.items(held) if value is marker_id]

        # The places that share a marker are views of one copy of the grains. Salt 3006 makes a dozen copies. Those that
        # are no plug-in's `__grains__` form one group here.
        loaders = (self.compiler.functions, self.compiler.rend._dict, self.compiler.ext_pillars._dict)
        of_plugins = {id(dict.get(loader.pack["__grains__"], MARKER_GRAIN)) for loader in loaders}
        markers = [(held, id(dict.get(held, MARKER_GRAIN))) for held in dicts if dict.__contains__(held, MARKER_GRAIN)]
        self.grain_places = [(held, marker if marker in of_plugins else 0) for held, marker in markers]

        utils = self.compiler.functions.pack["__utils__"]
        self.directories = sorted({path for loader in (*loaders, utils) for path in loader.module_dirs})
        self.times = change_times(self.directories)
        self.has_settled = max(self.times) < began - SETTLING_NANOS
        gc.freeze()

    def is_current(self) -> bool:
        """Whether the loaders' lists of files still hold. The files themselves are read by the fork."""
        return self.has_settled and change_times(self.directories) == self.times

    def bind(self, minion: str, new_grains: Callable[[], Data]) -> Any:
        self.is_bound = True
        for held, key in self.id_places:
            dict.__setitem__(held, key, minion)

        copies: dict[int, Data] = {}
        for held, group in self.grain_places:
            if group not in copies:
                copies[group] = new_grains()
            dict.__delitem__(held, MARKER_GRAIN)
            dict.update(held, copies[group])
        return self.compiler

    def restore(self) -> None:
        """Puts back all that the loaders held before `bind`: their settings, their context, and no module."""
        self.is_bound = False
        for kind, found in self.containers.items():
            contents = self.contents[kind]
            for index in itertools.compress(itertools.count(), map(kind.__ne__, found, contents)):
                kind.clear(found[index])
                (kind.extend if kind is list else kind.update)(found[index], contents[index])
        # An attribute may have been replaced by an equal value.
        for held, content in self.attributes:
            held.update(content)


def warm_up_jinja(compiler: Any) -> None:
    """Has Jinja and Python make what they make at a first use. Otherwise each fork would, and would seem unclean."""
    if "jinja" in compiler.rend:
        compiler.rend["jinja"](io.StringIO("{{ 'text' }}"), sls="blank", _pillar_rend=True)
    for function in JinjaFilter.salt_jinja_filters.values():
        functools.wraps(function)(lambda: None)


def unload_renderers(compiler: Any) -> None:
    """Salt has loaded the default renderers to check them, and a loaded module holds its last loader's `__opts__`."""
    compiler.rend._dict.clear()
    for name in [name for name in sys.modules if name.startswith(RENDERER_MODULES)]:
        del sys.modules[name]
    gc.collect()


def find_attributes() -> list[Data]:
    """Returns the `__dict__` of each of Salt's objects made since `gc.freeze`. Until now, some had none."""
    objects = [held for held in gc.get_objects() if str(type(held).__module__).startswith("salt.")]
    found = [object.__getattribute__(held, "__dict__") for held in objects if type(held).__dictoffset__]
    return [held for held in found if type(held) is dict]


def find_containers() -> dict[Any, list[Any]]:
    """Returns the containers made since `gc.freeze`, by their kinds."""
    listed = gc.get_objects()
    # The collector does not list a dict that holds only plain values.
    inside = [held for held in gc.get_referents(*listed) if type(held) is dict and not gc.is_tracked(held)]
    found: dict[Any, list[Any]] = {kind: [] for kind in CONTAINERS}
    for held in {id(held): held for held in listed + inside}.values():
        # `isinstance` would ask a proxy for its class, and some of Salt's then load a module.
        if kind := next((kind for kind in CONTAINERS if issubclass(type(held), kind)), None):
            found[kind].append(held)
    return found


def copy_of(held: Any, kind: Any) -> Any:
    return kind(kind.items(held)) if issubclass(kind, dict) else kind.copy(held)


def change_times(directories: list[str]) -> list[int]:
    times = []
    for path in directories:
        try:
            times.append(os.stat(path).st_ctime_ns)
        except OSError:
            times.append(0)
    return times

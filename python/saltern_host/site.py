"""One generation's settings, as Salt reads them."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import salt.config
import salt.fileserver
import salt.minion

from .compilers import Compilers
from .data import Data as Data
from .libraries import Libraries, forget_own_modules

# These modules are imported before the first fork, so that no call pays for them.
SHARED_MODULES = ("salt.auth", "salt.pillar", "salt.runner", "salt.utils.reactor", "salt.utils.templates", "salt.wheel")
# A git hook that runs `saltern check` has these variables. They would point Salt's git commands at
# the hook's repository.
HOOK_VARIABLES = ("GIT_COMMON_DIR", "GIT_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE")
NATIVE_BACKENDS = ("git", "gitfs", "roots")


class Site:
    """Salt's `opts`, and what every call shares."""

    def __init__(self, directory: str) -> None:
        for variable in ("SALT_MASTER_CONFIG", "SALT_CONFIG_DIR", *HOOK_VARIABLES):
            os.environ.pop(variable, None)

        self.directory = directory
        # If the `sdb://` values in `opts` could not be looked up, this says why.
        self.sdb_error: str | None = None
        try:
            self.opts: Data = salt.config.master_config(os.path.join(directory, "master"))
        except KeyError as error:
            self.sdb_error = f"cannot load {error}"
            self.opts = read_without_secrets(os.path.join(directory, "master"))

        # Salt 3006 has neither the setting nor the module.
        if self.opts.get("use_os_truststore") and importlib.util.find_spec("salt.utils.ostruststore"):
            importlib.import_module("salt.utils.ostruststore").apply_if_enabled(self.opts)
        # A handler calls this to send the master an interim message.
        self.note: Callable[[Any], None] = lambda _: None

        self.compilers = Compilers(self.opts)
        self.libraries = Libraries()

        for module in SHARED_MODULES:
            importlib.import_module(module)
        opts = self.opts
        has_returners = opts["event_return"] or opts["ext_job_cache"] or opts["master_job_cache"] != "local_cache"
        if has_returners:
            # Returners are called often, so their loader is built before the first fork.
            modules_before = len(sys.modules)
            _ = self.minion
            forget_own_modules(modules_before)
        if self.file_backends:
            self.load_file_backends()

    def load_file_backends(self) -> None:
        """Spares each call the loading. If one does not load now, each call tries again."""
        modules_before = len(sys.modules)
        try:
            for backend in self.file_backends:
                _ = self.file_server.servers[f"{backend}.envs"]
        except Exception:
            vars(self).pop("file_server", None)
        forget_own_modules(modules_before)

    @property
    def file_backends(self) -> list[str]:
        return [name for name in self.opts["fileserver_backend"] if name not in NATIVE_BACKENDS]

    @functools.cached_property
    def file_server(self) -> Any:
        """Salt's file server, with only the backends that are plug-ins."""
        server = salt.fileserver.Fileserver({**self.opts, "fileserver_backend": self.file_backends})
        server.init()
        return server

    @functools.cached_property
    def minion(self) -> Any:
        """The master's own grains, functions, returners and renderers."""
        return salt.minion.MasterMinion({**self.opts, "__fs_update": True}, states=False)


def read_without_secrets(path: str) -> Any:
    apply_sdb = salt.config.apply_sdb
    salt.config.apply_sdb = lambda opts: opts
    try:
        return salt.config.master_config(path)
    finally:
        salt.config.apply_sdb = apply_sdb

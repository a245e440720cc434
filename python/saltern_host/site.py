"""One generation's settings, as Salt reads them."""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import salt.config
import salt.minion

Data = dict[str, Any]

# Imported before the first fork, so that no call pays for them.
SHARED_MODULES = ("salt.auth", "salt.pillar", "salt.runner", "salt.utils.reactor", "salt.utils.templates", "salt.wheel")


class Site:
    def __init__(self, directory: str) -> None:
        for variable in ("SALT_MASTER_CONFIG", "SALT_CONFIG_DIR"):
            os.environ.pop(variable, None)
        self.opts: Data = salt.config.master_config(os.path.join(directory, "master"))
        # Tells the master something before a call has ended.
        self.note: Callable[[Any], None] = lambda _: None
        for module in SHARED_MODULES:
            importlib.import_module(module)
        if self.opts["event_return"] or self.opts["ext_job_cache"] or self.opts["master_job_cache"] != "local_cache":
            _ = self.minion

    @functools.cached_property
    def minion(self) -> Any:
        """The master's own grains, functions, returners and renderers."""
        return salt.minion.MasterMinion({**self.opts, "__fs_update": True}, states=False)


@contextlib.contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Many plug-ins log a failure and return as if all were well."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            cause = f": {record.exc_info[1]}" if record.exc_info and record.exc_info[1] else ""
            messages.append((record.getMessage().partition("\n")[0] + cause).partition("\n")[0])

    collector = Collector(logging.ERROR)
    logging.getLogger().addHandler(collector)
    try:
        yield messages
    finally:
        logging.getLogger().removeHandler(collector)

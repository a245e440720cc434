"""Salt's log records, as single lines for the master's log.

Salt follows a message with the lines of the file that failed, which may hold secrets. So only the first line of a
message is kept, together with its cause.
"""

import contextlib
import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterator

import salt._logging

# These are the master's names for the levels, with the most severe first.
LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO, "DEBUG": logging.DEBUG, "TRACE": 5}
# Each part of a line is cut to this length, because the master would cut off the end, where the
# cause is.
MAX_PART = 1000
# This matches the last frame of a traceback, and the following line, which names the exception.
LAST_FRAME = re.compile(r'^  File "(.*)", line (\d+).*\n(?:(?: {4}|  \[).*\n)*(?! )(.*)', re.MULTILINE)


def headline(text: str) -> str:
    """Returns the first line, and the second too if the first only announces it."""
    first, _, rest = text.partition("\n")
    second = rest.partition("\n")[0]
    if first.rstrip().endswith(":") and not second.startswith(("Traceback", "  File")):
        first = f"{first.rstrip()} {second}".rstrip()
    return first[:MAX_PART]


def causes(text: str) -> list[str]:
    """Returns the exception and the place of each traceback in `text`, with the latest first."""
    found = [f"{error[:MAX_PART]} at {file}:{line}".strip() for file, line, error in LAST_FRAME.findall(text)]
    return found[::-1]


def describe(error: BaseException) -> str:
    """Names the exception, where it was raised, and the exceptions that led to it."""
    chain = causes("".join(traceback.format_exception(error)))
    return ", after ".join(chain) or f"{type(error).__name__}: {headline(str(error))}"


def one_line(record: logging.LogRecord) -> str:
    message = record.getMessage()
    # Salt's debug lines announce whole files with a colon, so they never keep their second line.
    line = headline(message) if record.levelno >= logging.WARNING else message.partition("\n")[0][:MAX_PART]

    found = causes(message)
    error = None
    if record.exc_info:
        error = record.exc_info[1]
    elif found:
        # Salt sometimes logs the frames of the exception that it is handling, without the exception.
        error = sys.exc_info()[1]
    cause = describe(error) if error else ", after ".join(found)
    return f"{line} ({cause})" if cause else line


class LineFormatter(logging.Formatter):
    """Writes one line for a record, with the master's name for its level in front."""

    def format(self, record: logging.LogRecord) -> str:
        label = next((name for name, level in LEVELS.items() if record.levelno >= level), "TRACE")
        return f"{label} {one_line(record)}"


class Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.messages is not None:
            self.messages.append(one_line(record))


# There is only one, and it stays in place, so that collecting leaves nothing behind in a process.
COLLECTOR = Collector()


@contextlib.contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Collects the errors that are logged, because many plug-ins log a failure and return as if all were well."""
    logging.getLogger().addHandler(COLLECTOR)
    COLLECTOR.messages = []
    try:
        yield COLLECTOR.messages
    finally:
        COLLECTOR.messages = None


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """Drops all that is logged meanwhile, because it may quote a decrypted file."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    handlers = list(logging.getLogger().handlers)
    for handler in handlers:
        handler.addFilter(drop)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(drop)


def log_uncaught(failure: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("a thread of a plug-in failed", exc_info=failure.exc_value)


def send_to_master() -> None:
    to_master = logging.StreamHandler()
    to_master.setFormatter(LineFormatter())
    logging.basicConfig(handlers=[to_master, COLLECTOR], level=logging.WARNING, force=True)
    threading.excepthook = log_uncaught


def set_level(name: str) -> None:
    """Errors are recorded even when the log is off, because they decide some results."""
    logging.getLogger().setLevel(LEVELS.get(name, logging.ERROR))


def set_granular_levels(levels: dict[str, str]) -> None:
    """Keeps a logger's lesser records from the master's log. Its errors still decide results."""
    lowest = {name: salt._logging.LOG_LEVELS.get(level.lower(), logging.WARNING) for name, level in levels.items()}

    def is_wanted(record: logging.LogRecord) -> bool:
        name = record.name
        while name and name not in lowest:
            name = name.rpartition(".")[0]
        return bool(record.levelno >= lowest.get(name, 0))

    for handler in logging.getLogger().handlers:
        if lowest and handler is not COLLECTOR:
            handler.addFilter(is_wanted)

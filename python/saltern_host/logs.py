"""Salt's log records, as single lines for the master's log.

Salt follows a message with the lines of the file that failed, which may hold secrets. So only the first line of a
message is kept, together with its cause.
"""

import logging
import re
import sys
import threading
import traceback

# The master's names for the levels, from the most severe.
LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO, "DEBUG": logging.DEBUG, "TRACE": 5}
# The master cuts a long line at its end, which is where the cause is.
MAX_PART = 1000
# The last frame of a traceback, and the line that follows it, which names the exception.
LAST_FRAME = re.compile(r'^  File "(.*)", line (\d+).*\n(?:(?: {4}|  \[).*\n)*(?! )(.*)', re.MULTILINE)


def headline(text: str) -> str:
    """The first line, and the second too if the first only announces it."""
    first, _, rest = text.partition("\n")
    second = rest.partition("\n")[0]
    if first.rstrip().endswith(":") and not second.startswith(("Traceback", "  File")):
        first = f"{first.rstrip()} {second}".rstrip()
    return first[:MAX_PART]


def causes(text: str) -> list[str]:
    """What each traceback in `text` ends with, and where. The one that was raised last comes first."""
    found = [f"{error[:MAX_PART]} at {file}:{line}".strip() for file, line, error in LAST_FRAME.findall(text)]
    return found[::-1]


def describe(error: BaseException) -> str:
    """The exception, where it was raised, and those that led to it."""
    chain = causes("".join(traceback.format_exception(error)))
    return ", after ".join(chain) or f"{type(error).__name__}: {headline(str(error))}"


def one_line(record: logging.LogRecord) -> str:
    message = record.getMessage()
    # Salt's debug lines announce whole files with a colon.
    line = headline(message) if record.levelno >= logging.WARNING else message.partition("\n")[0][:MAX_PART]
    found = causes(message)
    # Salt sometimes logs the frames of the exception that it is handling, without the exception.
    error = record.exc_info[1] if record.exc_info else sys.exc_info()[1] if found else None
    cause = describe(error) if error else ", after ".join(found)
    return f"{line} ({cause})" if cause else line


class Labelled(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = next((name for name, level in LEVELS.items() if record.levelno >= level), "TRACE")
        return f"{label} {one_line(record)}"


def log_uncaught(failure: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("a thread of a plug-in failed", exc_info=failure.exc_value)


def send_to_master() -> None:
    to_master = logging.StreamHandler()
    to_master.setFormatter(Labelled())
    logging.basicConfig(handlers=[to_master], level=logging.WARNING, force=True)
    threading.excepthook = log_uncaught


def set_level(name: str) -> None:
    """Errors are recorded even when the log is off, because they decide some results."""
    logging.getLogger().setLevel(LEVELS.get(name, logging.ERROR))

"""Keeps a function from running twice for one place in a template.

saltern may find out halfway through a file that Python must render it. The calls that it has made by then are not
repeated: the template gets their recorded results, and its lists and dicts get the changes that the calls made.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from .data import fingerprint

Function = Callable[..., Any]
Table = MutableMapping[str, Function]
CONTAINERS = (dict, collections.OrderedDict, list)


@dataclasses.dataclass
class Entry:
    table: Table
    name: str
    arguments: bytes
    # The lists and dicts in the arguments, as the call found them.
    given: list[Any]
    # Each list and dict that the call has changed or made, with its content just after the call.
    contents: list[tuple[Any, Any]]
    result: Any


class Journal:
    """The calls of one file."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # By address: each list and dict of which saltern has a copy, and its content at that time.
        self.known: dict[int, tuple[Any, Any]] = {}
        # Whether a call has changed one of those.
        self.has_changed_known = False
        # By address: the template's own list or dict, for each one that saltern has sent.
        self.twins: dict[int, Any] = {}

    def recording(self, table: Table, name: str) -> contextlib.AbstractContextManager[None]:
        return replaced(table, name, functools.partial(self.record, table, name))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for table, name in {
                (id(entry.table), entry.name): (entry.table, entry.name) for entry in self.entries
            }.values():
                stack.enter_context(replaced(table, name, functools.partial(self.replay, name)))
            yield

    def record(self, table: Table, name: str, function: Function, positional: Any, named: Any) -> Any:
        arguments = fingerprint([positional, named])
        given = containers([*positional, *named.values()])
        self.remember(given)
        result = function(*positional, **named)

        changed = [container for container, content in self.known.values() if container != content]
        self.has_changed_known |= bool(changed)
        made = [container for container in containers([result, *changed]) if id(container) not in self.known]
        self.entries.append(Entry(table, name, arguments, given, self.remember(changed + made), result))
        return result

    def remember(self, found: list[Any]) -> list[tuple[Any, Any]]:
        contents = [(container, container.copy()) for container in found]
        self.known.update((id(container), (container, content)) for container, content in contents)
        return contents

    def replay(self, name: str, function: Function, positional: Any, named: Any) -> Any:
        wanted = (name, fingerprint([positional, named]))
        index = next((at for at, entry in enumerate(self.entries) if (entry.name, entry.arguments) == wanted), None)
        if index is None:
            return function(*positional, **named)

        entry = self.entries.pop(index)
        given = containers([*positional, *named.values()])
        if len(given) == len(entry.given):
            self.twins.update(zip(map(id, entry.given), given, strict=True))
        for container, content in entry.contents:
            target = self.twin(container)
            if isinstance(target, list):
                target[:] = map(self.twin, content)
            else:
                target.clear()
                target.update((key, self.twin(value)) for key, value in content.items())
        return self.twin(entry.result)

    def twin(self, value: Any) -> Any:
        return self.twins.get(id(value), value)


@contextlib.contextmanager
def replaced(table: Table, name: str, call: Callable[[Function, Any, Any], Any]) -> Iterator[None]:
    """Has `call` make the calls of one function, if the table has that."""
    if name not in table:
        yield
        return
    function = table[name]

    @functools.wraps(function)
    def wrapper(*positional: Any, **named: Any) -> Any:
        return call(function, positional, named)

    table[name] = wrapper
    try:
        yield
    finally:
        table[name] = function


def containers(values: list[Any]) -> list[Any]:
    """Returns each list and dict in `values` once, in an order that depends only on their shape."""
    found = {}
    while values:
        value = values.pop()
        if type(value) in CONTAINERS and id(value) not in found:
            found[id(value)] = value
            values.extend(value if isinstance(value, list) else value.values())
    return list(found.values())

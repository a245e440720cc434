"""Python's objects, as the plain data that saltern's renderer works on."""

import collections
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import salt.payload

Data = dict[str, Any]

# This msgpack extension stands for an object that is not plain data. `render/src/pieces.rs` has its format.
STAND_IN = 99
NUMBER = struct.Struct(">I")
PLAIN_SCALARS = (type(None), bool, float, str)
PLAIN_INTEGERS = range(-(2**63), 2**64)


class RefusalError(Exception):
    """saltern cannot go on with what a piece has done, so Salt must compile the whole pillar."""


class StandIns:
    """The objects of one pillar that saltern cannot hold, such as tuples, dates and bytes."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[tuple[type, bytes], int] = {}

    def add(self, value: Any) -> msgpack.ExtType:
        """Equal objects get equal stand-ins, because a merge of lists compares them."""
        try:
            packed = salt.payload.dumps(value, use_bin_type=True)
        except TypeError:
            raise RefusalError(f"it gives a `{type(value).__name__}`, which cannot be sent to a minion") from None
        number = self.numbers.setdefault((type(value), packed), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
        return msgpack.ExtType(STAND_IN, NUMBER.pack(number) + packed)

    def unpack(self, packed: bytes, dict_class: Any = None) -> Any:
        return msgpack.unpackb(packed, strict_map_key=False, ext_hook=self.look_up, object_pairs_hook=dict_class)

    def look_up(self, code: int, content: bytes) -> Any:
        if code == STAND_IN:
            return self.objects[NUMBER.unpack_from(content)[0]]
        return salt.payload.loads(msgpack.packb(msgpack.ExtType(code, content)))

    def load(self, document: Data) -> Any:
        """Builds what saltern has sent, with one dict wherever YAML's aliases have one."""
        # Salt's YAML makes ordered dicts, and Salt merges them into a plain one.
        value = dict(self.unpack(document["packed"], collections.OrderedDict))
        return share(value, iter(document["identities"]), []) if document["identities"] else value


class Export:
    """A plain copy of a value."""

    def __init__(self, value: Any, stand_ins: StandIns | None) -> None:
        """Without `stand_ins`, the copy is of use only if it `is_exact`."""
        self.stand_ins = stand_ins
        self.has_stand_ins = False
        # Whether a template could not tell the copy from the value, apart from `is_ordered`.
        self.is_exact = True
        self.is_ordered = False
        # These are the `identities` of saltern's `SharedDocument`.
        self.identities: list[int] = []
        self.copies: dict[int, tuple[int, Any, Any]] = {}
        self.value = self.copy(value)

    def document(self) -> Data:
        has_repeats = len(self.identities) > len(self.copies)
        identities = self.identities if has_repeats else []
        return {"value": self.value, "identities": identities, "stand_ins": self.has_stand_ins}

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN_SCALARS or (kind is int and value in PLAIN_INTEGERS):
            return value
        if isinstance(value, list):
            self.is_exact &= kind is list
            return [self.copy(item) for item in value]
        if isinstance(value, Mapping):
            return self.copy_mapping(value)

        self.is_exact = False
        if isinstance(value, str):
            return str.__str__(value)
        self.has_stand_ins = True
        return self.stand_ins.add(value) if self.stand_ins else None

    def copy_mapping(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        if id(mapping) in self.copies:
            identity, _, copied = self.copies[id(mapping)]
            self.identities.append(identity)
            self.is_exact = False
            return copied  # type: ignore[no-any-return]

        self.is_ordered |= type(mapping) is collections.OrderedDict
        self.is_exact &= type(mapping) in (dict, collections.OrderedDict)
        copied = {}
        self.identities.append(len(self.copies))
        # The mapping is kept, so that no other can get its address.
        self.copies[id(mapping)] = (len(self.copies), mapping, copied)
        for key, inner in mapping.items():
            copied[self.copy(key)] = self.copy(inner)
        return copied


def share(value: Any, identities: Iterator[int], dicts: list[Any]) -> Any:
    """Puts the first dict of each identity in the place of its copies."""
    if isinstance(value, list):
        return [share(item, identities, dicts) for item in value]
    if not isinstance(value, dict):
        return value
    identity = next(identities)
    if identity == len(dicts):
        dicts.append(value)
        for key, inner in value.items():
            value[key] = share(inner, identities, dicts)
    return dicts[identity]


def changed_lists(before: Any, after: Any) -> Iterator[list[Any]]:
    """Returns each list of `before` that is different at the same place in `after`."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from changed_lists(before[key], after[key])
    elif isinstance(before, list) and isinstance(after, list) and before != after:
        yield before
        for pair in zip(before, after, strict=False):
            yield from changed_lists(*pair)


def lists_in(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, list):
        yield value
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from lists_in(inner)


def fingerprint(value: Any) -> bytes:
    """Returns bytes that differ if the plain data in two values does."""
    return bytes(msgpack.packb(value, default=lambda other: type(other).__name__, unicode_errors="surrogatepass"))

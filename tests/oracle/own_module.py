"""A site's own execution module, for pillar files to call."""

import collections

calls = 0


def echo(*positional, **named):
    return {"positional": list(positional), "named": named}


def kind(value):
    return type(value).__name__


def surroundings():
    settings = {key: __opts__.get(key) for key in ("id", "minion_id", "saltenv", "pillarenv", "site_word")}
    seen = {"grains": dict(__grains__), "pillar": dict(__pillar__), "settings": settings}
    return {**seen, "through_salt": __salt__["grains.get"]("id"), "in_opts": __opts__["grains"]["id"]}


def count(*_):
    global calls
    calls += 1
    __context__["calls"] = __context__.get("calls", 0) + 1
    return [calls, __context__["calls"]]


def collect(item):
    __context__.setdefault("items", []).append(item)
    return __context__["items"]


def change(data):
    data["inner"].append(count())
    return data


def ordered():
    return collections.OrderedDict(z=1, a=2)


def odd():
    return (1, b"two")


def fail():
    raise ValueError("no")

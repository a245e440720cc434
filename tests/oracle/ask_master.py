"""What the stock master says to a request, by its own handlers with only their last step taken out.

Reads a JSON list of questions on standard input, and writes a JSON list of answers.
"""

import asyncio
import copy
import functools
import inspect
import json
import logging
import sys
from unittest import mock

import salt.auth
import salt.cache
import salt.config
import salt.daemons.masterapi
import salt.master
import salt.minion
import salt.utils.args
import salt.utils.minions
import salt.utils.yaml


def takes_anything(*args, **kwargs):
    pass


def bare(kind, **parts):
    """Makes an instance that has opened no socket."""
    instance = object.__new__(type(kind.__name__, (kind,), {"__del__": lambda _: None}))
    vars(instance).update(parts)
    return instance


class Master:
    def __init__(self, opts):
        self.opts = opts
        self.checker = salt.utils.minions.CkMinions(opts)
        # The fleet does not change, and 3008 is slow to list it.
        check = functools.cache(self.checker.check_minions)
        self.checker.check_minions = lambda target, kind, *_, **__: check(target, kind)
        self.loop = asyncio.new_event_loop()
        auth = salt.auth.LoadAuth(opts, self.checker)
        # A user's token is their name, and gets them their list in `publisher_acl`.
        auth.authenticate_token = lambda load: {"name": load["token"]}
        auth.get_auth_list = lambda load, token: opts["publisher_acl"][token["name"]]
        is_async = inspect.iscoroutinefunction(salt.master.ClearFuncs.publish)
        self.clear = bare(
            salt.master.ClearFuncs,
            opts=opts,
            key={opts["user"]: "secret"},
            ckminions=self.checker,
            loadauth=auth,
            event=mock.Mock(),
            mminion=mock.MagicMock(),
            wheel_=mock.Mock(call_func=lambda *_, **__: {"return": None, "success": True}),
            _prep_jid=lambda *_: "1",
            _send_pub=mock.AsyncMock() if is_async else mock.Mock(),
        )
        self.remote = bare(
            salt.daemons.masterapi.RemoteFuncs,
            opts=opts,
            ckminions=self.checker,
            cache=salt.cache.factory(opts),
            local=mock.Mock(cmd_async=lambda **_: "1"),
        )

    def handle(self, load):
        command = load["cmd"]
        handler = getattr(self.clear if hasattr(self.clear, command) else self.remote, command)
        try:
            reply = handler(copy.deepcopy(load))
            return self.loop.run_until_complete(reply) if inspect.iscoroutine(reply) else reply
        except Exception:
            return None

    def grants_as_called(self, load):
        """Returns whether Salt would also grant each function by itself, with the arguments that it really gets."""
        try:
            return all(is_grant(self.handle(call)) for call in plain_calls(copy.deepcopy(load)))
        except Exception:
            return False


def is_grant(reply):
    return bool(reply) and "error" not in reply


def plain_calls(load):
    """Yields a request for each function of `load`, with its arguments as the function would receive them."""
    if load["cmd"] in ("runner", "wheel"):
        low = load.get("kwarg", {}) if load["cmd"] == "runner" else load
        if "arg" in low and "kwarg" in low:
            called = {"arg": list(low["arg"]), "kwarg": dict(low["kwarg"])}
        else:
            called = {"arg": [], "kwarg": salt.utils.args.format_call(takes_anything, low)["kwargs"]}
        yield {**load, "kwarg": called}
    elif load["cmd"] in ("publish", "minion_pub"):
        functions = load["fun"]
        lists = load["arg"]
        if load["cmd"] == "minion_pub" and "," in functions:
            functions = functions.split(",")
            lists = [words.split() for words in lists]
        is_parsed = load["cmd"] == "minion_pub" and isinstance(functions, str)
        if isinstance(functions, str):
            functions = [functions]
            lists = [lists]
        for index, function in enumerate(functions):
            yield {**load, "fun": function, "arg": lists[index]}
            arguments = salt.utils.args.parse_input(lists[index]) if is_parsed else lists[index]
            positional, named = salt.minion.load_args_and_kwargs(takes_anything, arguments)
            yield {**load, "fun": function, "arg": [*positional, {**named, "__kwarg__": True}]}


def access(directory, settings, requests):
    """`settings` and each request are YAML, since JSON has only text for keys."""
    opts = {**salt.config.master_config(f"{directory}/master"), **salt.utils.yaml.safe_load(settings)}
    master = Master(opts)
    runner = mock.Mock(asynchronous=lambda *_, **__: {"jid": "1"}, run=lambda: {"ran": True})
    with mock.patch("salt.runner.RunnerClient", lambda _: runner), mock.patch("salt.runner.Runner", lambda _: runner):
        answers = []
        for load in map(salt.utils.yaml.safe_load, requests):
            reply = master.handle(load)
            is_granted = is_grant(reply)
            error = reply.get("error") if isinstance(reply, dict) else None
            answers.append({"granted": is_granted and master.grants_as_called(load), "error": error})
        return answers


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    json.dump([access(**question) for question in json.load(sys.stdin)], sys.stdout)

"""Runs parts of the minion extension on stand-ins, for what no test can do to a real machine, such as a reboot."""

import itertools
import pathlib
import runpy
import tempfile
import time
import types

SOURCES = pathlib.Path(__file__).parents[2] / "python/minion"


def load(name, **dunders):
    return types.SimpleNamespace(**runpy.run_path(str(SOURCES / name), dunders))


def complaint(function, *arguments):
    """Calls a function that must fail, and returns the text of its error."""
    try:
        function(*arguments)
    except Exception as error:
        return str(error)
    raise AssertionError("it succeeded")


def jobs():
    calls = []
    functions = {
        "system.reboot": lambda: calls.append("reboot"),
        "service.restart": lambda: False,
        "state.apply": lambda: {"result": True, "queued": True, "__no_return__": True},
    }
    module = load("jobs.py", __salt__=functions, __context__={})
    record = {}

    def run(function):
        return module.run({"fun": function, "arg": []}, function, record, record.update, time.monotonic())

    # The second time is a turn that is asked again after its process has died.
    for _ in range(2):
        assert run("service.restart")["reason"] == "service.restart failed"
    assert "only queued" in run("state.apply")["reason"]
    assert "has not rebooted" in complaint(run, "system.reboot")
    record["began_in"] = "the boot before"
    assert run("system.reboot") is None
    assert calls == ["reboot"]


def crash_loop(directory):
    crashes = itertools.count()
    functions = {"saltern_unit.crashes": lambda unit: next(crashes), "saltern_command.probe": lambda health: None}
    service = load("services.py", __salt__=functions, __opts__={"cachedir": directory})._Service("app")
    service.deadline = time.monotonic() + 0.6
    wanted = types.SimpleNamespace(unit="app", definition={})
    assert "did not stay healthy" in complaint(service.wait_for_health, wanted, 0.2)


def other_state_run(directory):
    running = [[], ["state.highstate is running"]]

    def run_state(test):
        raise RuntimeError(f"applied with {running} left")

    functions = {"state.running": running.pop}
    service = load("services.py", __salt__=functions, __opts__={"cachedir": directory})._Service("app")
    service.deadline = time.monotonic() + 60
    wanted = types.SimpleNamespace(definition={"state": "app"}, run_state=run_state)
    assert complaint(service.update, wanted) == "applied with [] left"


def half_synced(directory):
    module = load("services.py", __salt__={}, __opts__={"cachedir": directory}, __context__={})
    assert "lacks 'saltern_wanted.render'" in module.check("app", {})["reason"]


def masks(directory):
    path = pathlib.Path(directory, "app.conf")
    path.write_text("# pass the scripts to the server\nrequirepass s3cr3t-word;\nlisten eighty\n")
    module = load("diffs.py", __pillar__={"token": "12", "name": "shop"})
    template = {"destination": str(path), "context": {"api_key": "abcdef"}}

    def masked(text, **more):
        return module.masked_words(text, [{**template, **more}], {str(path): str(path)}).replace(module.MASK, "*")

    assert masked('server shop: bad "s3cr3t-word", 12, abcdef at 120') == 'server shop: bad "*", *, * at 120'
    assert masked("cannot load key: db://a:b@c?password=d") == "cannot load key: db://*@c?password=*"
    assert masked("invalid port eighty") == "invalid port eighty"
    assert masked("invalid port eighty", show_changes=False) == "invalid port *"


def commands():
    run = load("commands.py").run
    assert complaint(run, "check", "echo one; echo two >&2; exit 3", 60) == "check exited with 3. one | two"
    assert "did not end in time" in complaint(run, "check", "sleep 60", 0)
    assert "cannot start /no/such" in complaint(run, "check_cmd", "/no/such -t", 60, "/a file")


def names_that_other_releases_call():
    names = "checks copy_name diffs has_wrong_attributes inputs on_disk paths run_state trial_path unit_digest"
    wanted = load("wanted.py").Wanted
    assert [name for name in [*names.split(), "unwritten", "write", "written_at"] if not hasattr(wanted, name)] == []


with tempfile.TemporaryDirectory() as scratch:
    jobs()
    crash_loop(scratch)
    other_state_run(scratch)
    half_synced(scratch)
    masks(scratch)
    commands()
    names_that_other_releases_call()
print("all hold")

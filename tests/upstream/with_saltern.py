"""The pytest plug-in with which Salt's tests start saltern in place of salt-master."""

import sys
from pathlib import Path

import pytest
import salt.version
from saltfactories.daemons.master import SaltMaster
from saltfactories.utils import cli_scripts

HERE = Path(__file__).parent
# It is missing in a run on the stock master.
SALTERN = HERE / "saltern"


def entries(name):
    return [line for line in (HERE / name).read_text().splitlines() if line and not line.startswith("#")]


SERIES = salt.version.__saltstack_version__.major
LEFT_OUT = tuple(line.split()[1] for line in entries("tests.txt") if line.split()[0] in ("-", f"-{SERIES}"))
EXPECTED_TO_FAIL = tuple(entries("expected.txt"))
phases = []


def pytest_configure():
    # Salt's PAM module resolves the link of a virtual environment, and then finds no Salt to import.
    pam_python = HERE / "pam-python"
    pam_python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    pam_python.chmod(0o755)
    write_config = SaltMaster.write_config

    def write_adapted_config(config):
        config["auth.pam.python"] = str(pam_python)
        if SALTERN.exists():
            # saltern refuses a circular nodegroup, and every test shares this configuration.
            config.get("nodegroups", {}).pop("nodegroup_loop_a", None)
            config.get("nodegroups", {}).pop("nodegroup_loop_b", None)
        return write_config(config)

    SaltMaster.write_config = staticmethod(write_adapted_config)
    if SALTERN.exists():
        script = f"os.execv({str(SALTERN)!r}, ['saltern', 'master', *sys.argv[1:]])"
        cli_scripts.SCRIPT_TEMPLATES["salt-master"] = script


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.nodeid.startswith(LEFT_OUT)]


def pytest_runtest_logreport(report):
    """Writes one line for each test. A failure in its set-up, its tear-down or a subtest is its own."""
    phases.append(report)
    if report.when != "teardown":
        return
    failures = [phase for phase in phases if phase.failed]
    if failures:
        outcome = "expected" if report.nodeid.startswith(EXPECTED_TO_FAIL) else "failed"
    else:
        outcome = "skipped" if any(phase.skipped for phase in phases) else "passed"
    seconds = round(sum(phase.duration for phase in phases))
    with (HERE / "results.tsv").open("a") as results:
        print(outcome, report.nodeid, seconds, sep="\t", file=results)
    with (HERE / "failures.log").open("a") as log:
        log.writelines(f"==== {phase.nodeid} ({phase.when})\n{phase.longreprtext}\n\n" for phase in failures)
    phases.clear()

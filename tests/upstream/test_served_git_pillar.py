"""Salt's git_pillar tests call its module directly, on repositories in a container. Here a master serves the pillar."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import tests.integration.pillar.test_git_pillar as salts
import yaml
from pytestshellutils.utils.ports import get_unused_localhost_port
from salt.utils.gitfs import failhard
from with_saltern import SALTERN


@pytest.fixture(scope="class")
def webserver_pillar_tests_prep(request, salt_master, salt_minion, tmp_path_factory):
    """Takes the place of Salt's fixture of this name."""
    repositories = tmp_path_factory.mktemp("repositories")
    request.cls.repo_dir = str(repositories)
    request.cls.ext_opts = {
        "url": f"file://{repositories}/repo.git",
        "url_extra_repo": f"file://{repositories}/extra_repo.git",
    }


class ServedBySaltern:
    def get_pillar(self, ext_pillar_conf):
        if not SALTERN.exists():
            return super().get_pillar(ext_pillar_conf)
        with tempfile.TemporaryDirectory() as root:
            settings = yaml.safe_load(ext_pillar_conf.format(cachedir="cache", extmods="extmods", **self.ext_opts))
            settings.update(
                root_dir=root,
                interface="127.0.0.1",
                publish_port=get_unused_localhost_port(),
                ret_port=get_unused_localhost_port(),
                pillar_roots={},
            )
            Path(root, "master").write_text(yaml.safe_dump(settings))
            return served_pillar(root)


def served_pillar(root):
    def ask(*arguments):
        return subprocess.run([SALTERN, *arguments, "-c", root, "--json"], capture_output=True, check=False)

    # Where Salt's module refuses to load, it is `check` that refuses.
    if any("cannot load git_pillar" in error["message"] for error in json.loads(ask("check").stdout)["errors"]):
        failhard("git_pillar")
    with subprocess.Popen([SALTERN, "master", "-c", root]) as master:
        try:
            while ask("status").returncode != 0:
                assert master.poll() is None, "the master did not start"
                time.sleep(0.1)
            return json.loads(ask("pillar", "show", "minion").stdout)["pillar"]
        finally:
            master.terminate()


class TestGitPython(ServedBySaltern, salts.TestGitPythonHTTP):
    pass


class TestPygit2(ServedBySaltern, salts.TestPygit2HTTP):
    pass

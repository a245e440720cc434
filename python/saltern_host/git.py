"""Salt's own copies of the git remotes. Salt makes them here, and the master fills them."""

import logging
from collections.abc import Iterator
from typing import Any

import salt.utils.gitfs
from salt.fileserver import gitfs
from salt.pillar import git_pillar

from .logs import logged_errors
from .site import Data, Site

INSTALL_ADVICE = "install pygit2 or GitPython for Salt's Python, as with `salt-pip install pygit2`"


def make_git_copies(site: Site) -> list[Data]:
    """Makes the copies, and returns each reason for which Salt cannot read a remote, with its setting."""
    # Salt's messages name whole URLs with their passwords, so none is logged. The master masks the
    # passwords in what is returned.
    logging.getLogger().handlers = [logging.NullHandler()]

    remote_lists = [("gitfs_remotes", site.opts["gitfs_remotes"])]
    remote_lists += [("ext_pillar", entry["git"]) for entry in site.opts["ext_pillar"] if "git" in entry]
    return [
        {"setting": setting, "cause": cause}
        for setting, remotes in remote_lists
        if remotes
        for cause in faults_of(site.opts, setting, remotes)
    ]


def faults_of(opts: Data, setting: str, remotes: list[Any]) -> Iterator[str]:
    for remote in remotes:
        url = next(iter(remote)) if isinstance(remote, dict) else remote
        if not salt.utils.gitfs.GitBase.validate_remote(url):
            yield f"Salt takes {url} for no URL; write a path as `file:///path`"

    with logged_errors() as errors:
        try:
            copies = open_gitfs(opts, remotes) if setting == "gitfs_remotes" else open_git_pillar(opts, remotes)
        except Exception as error:
            cause = errors[0] if errors else f"{type(error).__name__}: {error}"
            has_library = salt.utils.gitfs.PYGIT2_VERSION or salt.utils.gitfs.GITPYTHON_VERSION
            yield cause if has_library else f"{cause.rstrip('.')}; {INSTALL_ADVICE}"
            return

    if setting == "ext_pillar" and any(copy.gitdir == copy.get_cachedir() for copy in copies.remotes):
        yield f"Salt's provider `{copies.provider}` checks out no files for a pillar; {INSTALL_ADVICE}"


def open_gitfs(opts: Data, remotes: list[Any]) -> Any:
    return salt.utils.gitfs.GitFS(opts, remotes, gitfs.PER_REMOTE_OVERRIDES, gitfs.PER_REMOTE_ONLY)


def open_git_pillar(opts: Data, remotes: list[Any]) -> Any:
    return salt.utils.gitfs.GitPillar(
        opts, remotes, git_pillar.PER_REMOTE_OVERRIDES, git_pillar.PER_REMOTE_ONLY, git_pillar.GLOBAL_ONLY
    )

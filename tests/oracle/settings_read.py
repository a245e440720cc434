"""Finds the settings that stock Salt reads on a master, in its tables and by a search of its source.

Prints `all` of them as JSON, and those that the `daemon` itself reads.
"""

import json
import pathlib
import re

import salt
import salt.config

# These modules run in the daemon itself.
DAEMON = """
    auth/__init__.py channel/server.py cli/daemons.py daemons/masterapi.py engines/__init__.py fileserver/__init__.py
    fileserver/roots.py master.py pillar/__init__.py utils/gitfs.py utils/job.py utils/minions.py utils/reactor.py
"""
# These are the commands that share its files, and libraries. Other plug-ins read keys of their own choosing.
OTHERS = """
    _logging/*.py cache/__init__.py cache/localfs*.py cache/mmap*.py client/__init__.py client/mixins.py client/ssh/*.py
    cluster/**/*.py config/__init__.py crypt.py fileclient.py fileserver/*.py key.py loader/*.py log_handlers/*.py
    netapi/__init__.py output/*.py renderers/*.py roster/*.py runner.py spm/**/*.py template.py thorium/__init__.py
    transport/*.py utils/batch_manager.py utils/cache.py utils/event.py utils/extmods.py utils/http.py utils/jinja.py
    utils/master.py utils/resource_registry.py utils/schedule.py utils/templates.py utils/verify.py wheel/*.py
"""
READING = re.compile(r"""(?:\bopts|__opts__|self\.config)(?:\[|\.get\()\s*["']([a-z][\w.]*\w)["'](?!\]\s*=[^=])""")
LOADER_TAG = re.compile(r"""\btag="(\w+)",""")
# Salt puts these names together, or reads them under another name than `opts`.
UNSEARCHABLE = "cluster_port git_pillar_provider gitfs_provider rosters winrepo_provider"
# Salt keeps these in `opts` as it runs: flags of its commands, and its own state.
NOT_SETTINGS = """
    arg argv assume_yes async auth_trb backend cache_life caller cert conf_dir configure_console_logger
    configure_ext_handlers configure_file_logger configure_granular_levels detect_mode doc eauth force fun gen_keys
    gen_keys_dir hash_id include_accepted include_all include_denied include_rejected jid list_hosts local_masters
    log_file_key master_ip master_uri match match_dict mktoken no_parse pillar pool_index pool_name pool_worker_count
    preserve_minions profiles progress proxy proxymodule quiet raw_shell refresh_cache refresh_grains_cache
    resource_type salt_ssh_recursion_depth secrets selected_target_option skip_grains ssh_cli_tgt ssh_grains static
    subproxy tgt token verbose workers_ipc_name yes
"""
SOURCE = pathlib.Path(salt.__file__).parent


def read_in(patterns):
    paths = [path for pattern in patterns.split() for path in SOURCE.glob(pattern)]
    return {key for path in paths for key in READING.findall(path.read_text())} - set(NOT_SETTINGS.split())


def known_keys():
    config = salt.config
    tables = {*config.VALID_OPTS, *config.DEFAULT_MASTER_OPTS, *config.DEFAULT_API_OPTS, *config.DEFAULT_SPM_OPTS}
    directories = {f"{tag}_dirs" for tag in LOADER_TAG.findall((SOURCE / "loader/__init__.py").read_text())}
    return sorted(tables | directories | read_in(DAEMON + OTHERS) | set(UNSEARCHABLE.split()))


if __name__ == "__main__":
    print(json.dumps({"all": known_keys(), "daemon": sorted(read_in(DAEMON))}))

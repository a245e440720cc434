//! The table of settings.
//!
//! A row is `name: Type = "default", Live or Restart;`, and its comment is its description in
//! `docs/settings.md`. A row ends in `Pillar` if a change of it can alter a minion's pillar or
//! nodegroups, even if only because a template can read it from `opts`. Only after such a change
//! does a reload look for the minions whose pillar it should refresh.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use saltern_common::crypto::{HashType, Secret, Signing};
use saltern_common::regex::{NamePattern, Regex};
use saltern_common::target::Nodegroups;
use saltern_common::{Map, Series, Value};

use super::{
    Applies, Backend, Bounded, Declaration, Hours, Interface, Invalid, JinjaOptions, LogFormat,
    LogLevel, LogTarget, MergeStrategy, Port, Roots, Seconds, Setting, is_pillar_mark, settings,
};
use crate::acl::{Blacklist, FunctionsByMinion, PeerAcl, PublisherAcl};
use crate::availability::Availability;
use crate::cluster::ClusterSettings;
use crate::git::Remotes;
use crate::http::HttpSettings;
use crate::plugins::Plugins;
use crate::reactor::ReactorMap;
use crate::services::Services;

settings! {
    /// One generation of the configuration. It never changes; a reload makes another.
    pub struct Config {
        /// The user that the master runs as, if it is started as root. If unset, it stays the user
        /// that started it.
        user: Option<String> = "null", Restart;
        /// A directory that is put in front of the master's own paths, such as `pki_dir`,
        /// `cachedir` and `log_file`. It is not put in front of `file_roots` or `pillar_roots`.
        root_dir: PathBuf = "/", Restart;
        /// The directory of the master's keys and the minions' keys.
        pki_dir: PathBuf = "/etc/salt/pki/master", Restart;
        /// The directory of the job cache, cached minion data and saltern's own state.
        cachedir: PathBuf = "/var/cache/salt/master", Restart;
        /// The directory of the event bus sockets and the control socket. As in Salt,
        /// `cachedir/.salt-unix` is used instead if this path is more than 10 characters longer
        /// than `cachedir`.
        sock_dir: PathBuf = "/var/run/salt/master", Restart;
        /// The directory in which the `queue` runner keeps its queues. The master creates it when
        /// it starts.
        sqlite_queue_dir: PathBuf = "/var/cache/salt/master/queues", Live;
        /// When the master starts, make `pki_dir` private to its owner if its mode is more open
        /// than 0750.
        verify_env: bool = "true", Live;
        /// The file that holds the master's process id while it runs.
        pidfile: PathBuf = "/var/run/salt-master.pid", Live;
        /// The number of worker processes that answer requests.
        worker_threads: Bounded<1, 256> = "5", Live;
        /// The limit on open files that the master asks for. It gets no more than the system's hard
        /// limit.
        max_open_files: Bounded<0, 1_000_000_000> = "100000", Live;

        /// The address that the master listens on.
        interface: Interface = "0.0.0.0", Live, Pillar;
        /// Listen on IPv6 as well as IPv4, if `interface` is 0.0.0.0.
        ipv6: bool = "false", Live;
        /// The port on which minions receive jobs.
        publish_port: Port = "4505", Live, Pillar;
        /// The port to which minions send requests and returns.
        ret_port: Port = "4506", Live, Pillar;
        /// The number of new connections that may wait to be accepted.
        zmq_backlog: Bounded<1, 1_000_000> = "1000", Live;
        /// Send a job that is targeted by glob, regex or list only to the minions that match. The
        /// minions must set `zmq_filtering` too.
        zmq_filtering: bool = "false", Live;
        /// Turn on TCP keepalive for new connections.
        tcp_keepalive: bool = "true", Live;
        /// The seconds of silence before the first keepalive probe. -1 uses the system's default.
        tcp_keepalive_idle: Bounded<-1, 32767> = "300", Live;
        /// The seconds between keepalive probes. -1 uses the system's default.
        tcp_keepalive_intvl: Bounded<-1, 32767> = "-1", Live;
        /// The number of unanswered keepalive probes after which a connection is dropped. -1 uses
        /// the system's default.
        tcp_keepalive_cnt: Bounded<-1, 127> = "-1", Live;

        /// The lowest level of message that is logged to standard error.
        log_level: LogLevel = "warning", Live;
        /// The file to log to. If the file is moved or deleted, the master starts a new one.
        log_file: Option<LogTarget> = "/var/log/salt/master", Live;
        /// The directory of `log_file`, if that is not an absolute path.
        log_dir: Option<PathBuf> = "null", Live;
        /// The lowest level of message that is logged to `log_file`. If unset, `log_level` is used.
        log_level_logfile: Option<LogLevel> = "null", Live;

        /// Accept the key of every new minion.
        auto_accept: bool = "false", Live;
        /// Accept every key, even if it replaces an accepted or rejected one. This is never safe on
        /// a real network.
        open_mode: bool = "false", Live;
        /// A file of minion ids, globs or regexes. A new key is accepted if its id matches one.
        autosign_file: Option<PathBuf> = "null", Live;
        /// A file of minion ids, globs or regexes. A new key is rejected if its id matches one,
        /// even if another setting would accept it. Only `open_mode` overrides this.
        autoreject_file: Option<PathBuf> = "null", Live;
        /// A directory of files that are named after grains. A new key is accepted if the minion's
        /// value for a grain is listed in that grain's file.
        autosign_grains_dir: Option<PathBuf> = "null", Live;
        /// The number of minutes for which a file in `minions_autosign` gets a key accepted. 0
        /// means for ever.
        autosign_timeout: Bounded<0, 100_000_000> = "120", Live;
        /// Trust an autosign file that its group can write to, if the master is in that group.
        permissive_pki_access: bool = "false", Live;
        /// Fire a `salt/auth` event each time a minion authenticates.
        auth_events: bool = "true", Live;
        /// Add the minion's `autosign_grains` to each `salt/auth` event whose `act` is in this
        /// list, such as `[pend]`.
        auth_events_autosign_grains: Vec<String> = "[]", Live;
        /// Let a minion delete its own key.
        allow_minion_key_revoke: bool = "true", Live;
        /// Keep a minion's cached grains, pillar and mine when its key is deleted.
        preserve_minion_cache: bool = "false", Live;
        /// Rotate the AES key that encrypts jobs whenever a minion's key is deleted.
        rotate_aes_key: bool = "true", Live;
        /// The seconds between rotations of the AES key and the session keys. 0 turns these
        /// rotations off.
        publish_session: Seconds = "86400", Live;
        /// Ping every minion after the AES key is rotated, so that all of them fetch the new key at
        /// once.
        ping_on_rotate: bool = "false", Live;
        /// The size of the master's RSA key in bits, if the master has to create one.
        keysize: Bounded<2048, 16384> = "2048", Live;
        /// The passphrase of `master.pem`. The master reads that key only when it starts.
        key_pass: Option<Secret> = "null", Live;
        /// Send minions a signature of the master's public key. Minions that set
        /// `verify_master_pubkey_sign` need it.
        master_sign_pubkey: bool = "false", Live;
        /// The name of the signing key for `master_sign_pubkey`, in `pki_dir`. The key is created
        /// if it is missing.
        master_sign_key_name: String = "master_sign", Live;
        /// The passphrase of the signing key that `master_sign_key_name` names.
        signing_key_pass: Option<Secret> = "null", Live;
        /// For `master_sign_pubkey`, read the signature from a file, so that the signing key need
        /// not be on the master.
        master_use_pubkey_signature: bool = "false", Live;
        /// The name of the signature file for `master_use_pubkey_signature`, in `pki_dir`. If
        /// unset, the one file whose name ends in `_pubkey_signature` is used.
        master_pubkey_signature: Option<String> = "null", Live;
        /// Refuse a request whose timestamp is more than this many seconds old. 0 means no limit.
        /// The minions' clocks must agree with the master's.
        request_server_ttl: Seconds = "0", Live;
        /// Sign each job with the master's key.
        sign_pub_messages: bool = "true", Live;
        /// The algorithm with which jobs are signed.
        publish_signing_algorithm: Signing = "PKCS1v15-SHA1", Live;
        /// Drop a return that the minion has not signed.
        require_minion_sign_messages: bool = "false", Live;
        /// Drop a return whose signature is wrong. Otherwise the wrong signature is only logged.
        drop_messages_signature_fail: bool = "false", Live;

        /// The functions that other users of this machine may run, and on which minions.
        publisher_acl: PublisherAcl = "{}", Live;
        /// The `users` who may not run any job, and the `modules` that nobody may run.
        publisher_acl_blacklist: Blacklist = "{}", Live;
        /// Apply `publisher_acl` also to users who run `salt` through sudo.
        sudo_acl: bool = "false", Live;
        /// The functions that minions may run on other minions, by a regex of the caller's id.
        peer: PeerAcl = "{}", Live;
        /// The mine functions that minions may read, by a regex of the reader's id.
        mine_get: FunctionsByMinion = "{'.*': ['.*']}", Live;
        /// The external pillars that a minion may ask for with `pillar.ext`. `git` is never run on
        /// demand.
        on_demand_ext_pillar: Vec<String> = "[libvirt, virtkey]", Live, Pillar;

        /// Fire `salt/presence/present` every minute, and `salt/presence/change` when a minion
        /// comes or goes.
        presence_events: bool = "false", Live;
        /// Named groups of minions, each given as a compound target or a list of ids.
        nodegroups: Nodegroups = "{}", Live, Pillar;
        /// Store returns in the job cache.
        job_cache: bool = "true", Live;
        /// Store the time of each job's last return in the job cache.
        job_cache_store_endtime: bool = "false", Live;
        /// The seconds for which a job stays in the job cache. 0 means for ever.
        keep_jobs_seconds: Seconds = "86400", Live;
        /// The older form of `keep_jobs_seconds`, in hours. It is used only if `keep_jobs_seconds`
        /// has its default.
        keep_jobs: Hours = "24", Live;
        /// Cache each minion's grains and pillar. The master needs them to tell which minions a
        /// grain or pillar target matches.
        minion_data_cache: bool = "true", Live;
        /// Fire an event when a minion's cached data is refreshed.
        minion_data_cache_events: bool = "true", Live;
        /// Store mine data even if `minion_data_cache` is off.
        enforce_mine_cache: bool = "false", Live;
        /// The most bytes of data in an event. In a larger event, the largest values are replaced
        /// by `VALUE_TRIMMED`.
        max_event_size: Bounded<1024, 60_000_000> = "1048576", Live;
        /// Send jobs to [syndics](syndics.md) too, even if no minion of this master matches.
        order_masters: bool = "false", Live;
        /// The number of minions that may be connected. Further ones cannot sign in. 0 is no limit.
        max_minions: Bounded<0, 10_000_000> = "0", Live;
        /// A name for this master that is sent with each job, for minions that have several
        /// masters.
        master_id: Option<String> = "null", Live;
        /// The seconds that `saltern run` waits for returns before it asks the silent minions
        /// whether they are still working.
        timeout: Seconds = "5", Live;
        /// The seconds that `saltern run` waits for minions to say whether they are still working.
        gather_job_timeout: Seconds = "10", Live;

        /// The reaction files to run for each event tag.
        reactor: ReactorMap = "[]", Live;
        /// The number of events that may wait for the reactor. Further events get no reaction, and
        /// are counted as dropped.
        reactor_worker_hwm: Bounded<1, 10_000_000> = "10000", Live;

        /// The directories that the file server serves, for each environment.
        file_roots: Roots = "{base: [/srv/salt, /srv/spm/salt]}", Live, Pillar;
        /// The backends in which the file server looks for a file, in order. Any but `roots` and
        /// `gitfs` [runs in Python](files.md#other-backends).
        fileserver_backend: Vec<Backend> = "[roots]", Live;
        /// The file server hides each path that matches one of these regexes.
        file_ignore_regex: Vec<Regex> = "[]", Live, Pillar;
        /// The file server hides each path that matches one of these globs.
        file_ignore_glob: Vec<String> = "[]", Live, Pillar;
        /// Follow symbolic links, even those that lead out of a root.
        fileserver_followsymlinks: bool = "true", Live;
        /// Leave symbolic links out of file lists.
        fileserver_ignoresymlinks: bool = "false", Live;
        /// Fire `salt/fileserver/*/update` each time `roots` or `gitfs` is checked for changes.
        fileserver_events: bool = "false", Live;
        /// The seconds between checks of `file_roots` for changes, if `fileserver_events` is on.
        roots_update_interval: Seconds = "60", Live;
        /// The most bytes of a file that are sent in one reply.
        file_buffer_size: Bounded<1, 33_554_432> = "1048576", Live;
        /// The hash that is used for served files, the job cache's directories and key
        /// fingerprints.
        hash_type: HashType = "sha256", Live;
        /// Let minions upload files, which are stored in `cachedir/minions/ID/files`.
        file_recv: bool = "false", Live;
        /// The size of the largest file that a minion may upload, in MiB.
        file_recv_max_size: Bounded<0, 100_000_000> = "100", Live;

        /// The repositories that the `gitfs` backend serves. Each can override the other `gitfs_`
        /// settings.
        gitfs_remotes: Vec<Value> = "[]", Live;
        /// The path under `salt://` at which a remote's files appear.
        gitfs_mountpoint: Option<String> = "''", Live;
        /// The `ref`, `root` and `mountpoint` to use for particular environments.
        gitfs_saltenv: Map = "[]", Live;
        /// If this is set, only the environments that match it are served from git.
        gitfs_saltenv_whitelist: Vec<NamePattern> = "[]", Live;
        /// The environments that match this are not served from git.
        gitfs_saltenv_blacklist: Vec<NamePattern> = "[]", Live;
        /// Do not turn every branch and tag into an environment.
        gitfs_disable_saltenv_mapping: bool = "false", Live;
        /// The branch or tag that is served as the environment `base`.
        gitfs_base: String = "master", Live;
        /// The branch or tag to serve if a remote lacks the one that is asked for.
        gitfs_fallback: Option<String> = "''", Live;
        /// The directory in the repository that files are served from.
        gitfs_root: Option<String> = "''", Live;
        /// The seconds between fetches of each gitfs remote.
        gitfs_update_interval: Seconds = "60", Live;
        /// The refspecs that are fetched from each gitfs remote.
        gitfs_refspecs: Vec<String> =
            "['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']", Live;
        /// The kinds of ref that a name is looked up as, in order.
        gitfs_ref_types: Vec<String> = "[branch, tag, sha]", Live;
        /// Verify the certificates of https remotes.
        gitfs_ssl_verify: bool = "true", Live;
        /// The proxy through which http and https remotes are fetched.
        gitfs_proxy: Option<Secret> = "''", Live;
        /// The user name for https remotes.
        gitfs_user: Option<String> = "''", Live;
        /// The password of `gitfs_user`.
        gitfs_password: Option<Secret> = "''", Live;
        /// Allow `gitfs_password` to be sent over plain http.
        gitfs_insecure_auth: bool = "false", Live;
        /// The path of the private key for ssh remotes. The key must have no passphrase.
        gitfs_privkey: Option<String> = "''", Live;

        /// The directories that hold pillar files, for each environment.
        pillar_roots: Roots = "{base: [/srv/pillar, /srv/spm/pillar]}", Live, Pillar;
        /// The only pillar environment to use for a minion that sets no `pillarenv` of its own.
        pillarenv: Option<String> = "null", Live, Pillar;
        /// Use a minion's `saltenv` as its `pillarenv`.
        pillarenv_from_saltenv: bool = "false", Live, Pillar;
        /// The `saltenv` to use for a minion that sets none.
        saltenv: Option<String> = "null", Live, Pillar;
        /// The older name of `saltenv`. It is used only if `saltenv` is unset.
        environment: Option<String> = "null", Live, Pillar;
        /// The way in which the data of several pillar files is merged.
        pillar_source_merging_strategy: MergeStrategy = "smart", Live, Pillar;
        /// When pillar data is merged, join two lists instead of keeping only the later one.
        pillar_merge_lists: bool = "false", Live, Pillar;
        /// Let an included pillar file override the file that includes it.
        pillar_includes_override_sls: bool = "false", Live, Pillar;
        /// If a pillar file fails to render, put the reason only in the master's log. The minion is
        /// told only that it failed.
        pillar_safe_render_error: bool = "true", Live, Pillar;
        /// Make `pillar.get` fail in a pillar file if it is given no default.
        pillar_raise_on_missing: bool = "false", Live, Pillar;
        /// The renderers for a file that has no `#!` line. `jinja`, `yaml`, `json` and `gpg` need
        /// no Python.
        renderer: String = "jinja|yaml", Live, Pillar;
        /// If this is set, pillar files may use only these renderers.
        renderer_whitelist: Vec<NamePattern> = "[]", Live, Pillar;
        /// Pillar files may not use these renderers.
        renderer_blacklist: Vec<NamePattern> = "[]", Live, Pillar;
        /// The Jinja options for top files and templates.
        jinja_env: JinjaOptions = "{}", Live, Pillar;
        /// The Jinja options for SLS files.
        jinja_sls_env: JinjaOptions = "{}", Live, Pillar;
        /// Remove the newline after a Jinja block tag.
        jinja_trim_blocks: bool = "false", Live, Pillar;
        /// Remove the indentation before a Jinja block tag.
        jinja_lstrip_blocks: bool = "false", Live, Pillar;
        /// The name of the top file, both for states and for pillar.
        state_top: String = "top.sls", Live, Pillar;
        /// The order in which environments are merged.
        env_order: Vec<String> = "[]", Live, Pillar;

        /// The directory of the master's GPG keys. If unset, it is `gpgkeys` in the configuration
        /// directory.
        gpg_keydir: Option<String> = "null", Live, Pillar;
        /// Fail a pillar if gpg cannot decrypt one of its values, instead of serving the
        /// ciphertext. If unset, it is false for Salt 3006 and true for 3008.
        gpg_decrypt_must_succeed: Value = "null", Live, Pillar;
        /// The paths in the finished pillar whose values are decrypted. A path may name its
        /// renderer. Any renderer but `gpg` needs Python.
        decrypt_pillar: Value = "[]", Live, Pillar;
        /// The renderer for a path in `decrypt_pillar` that names none.
        decrypt_pillar_default: String = "gpg", Live, Pillar;
        /// What separates the keys of a path in `decrypt_pillar`.
        decrypt_pillar_delimiter: String = "':'", Live, Pillar;
        /// The renderers that `decrypt_pillar` may use.
        decrypt_pillar_renderers: Vec<String> = "[gpg]", Live, Pillar;

        /// The external pillars. `git` and `gpg` need no Python. Any other runs in Salt's Python,
        /// in its place in the order.
        ext_pillar: Vec<Value> = "[]", Live, Pillar;
        /// The branch to use for a pillar remote that names none.
        git_pillar_branch: String = "master", Live, Pillar;
        /// The pillar environment that the remotes provide. If unset, it follows from the name of
        /// the branch.
        git_pillar_env: Option<String> = "''", Live, Pillar;
        /// Let the pillar remotes of one environment include each other's files.
        git_pillar_includes: bool = "true", Live, Pillar;
        /// The branch or tag that provides the pillar environment `base`.
        git_pillar_base: String = "master", Live, Pillar;
        /// The branch or tag to use if a pillar remote lacks the one that is asked for.
        git_pillar_fallback: Option<String> = "''", Live, Pillar;
        /// The directory in the repository that holds the pillar files.
        git_pillar_root: Option<String> = "''", Live, Pillar;
        /// The seconds between fetches of each pillar remote.
        git_pillar_update_interval: Seconds = "60", Live, Pillar;
        /// The refspecs that are fetched from each pillar remote.
        git_pillar_refspecs: Vec<String> =
            "['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']", Live, Pillar;
        /// The kinds of ref that a name is looked up as, in order.
        git_pillar_ref_types: Vec<String> = "[branch, tag, sha]", Live, Pillar;
        /// Verify the certificates of https remotes.
        git_pillar_ssl_verify: bool = "true", Live, Pillar;
        /// The proxy through which http and https remotes are fetched.
        git_pillar_proxy: Option<Secret> = "''", Live, Pillar;
        /// The user name for https remotes.
        git_pillar_user: Option<String> = "''", Live, Pillar;
        /// The password of `git_pillar_user`.
        git_pillar_password: Option<Secret> = "''", Live, Pillar;
        /// Allow `git_pillar_password` to be sent over plain http.
        git_pillar_insecure_auth: bool = "false", Live, Pillar;
        /// The path of the private key for ssh remotes. The key must have no passphrase.
        git_pillar_privkey: Option<String> = "''", Live, Pillar;

        /// Tells minions to use only the top file of this environment.
        state_top_saltenv: Value = "null", Live;
        /// Tells minions how to merge the top files of several environments.
        top_file_merging_strategy: Value = "merge", Live;
        /// Tells minions which environment's top file to use for an environment that has none.
        default_top: Value = "base", Live;
        /// Tells minions to stop a state run at its first failure.
        failhard: Value = "false", Live;
        /// Tells minions to run states in the order in which they are written.
        state_auto_order: Value = "true", Live;
        /// Tells minions to fire an event after each state.
        state_events: Value = "false", Live;
        /// Tells minions to combine states, such as package installs, where they can.
        state_aggregate: Value = "false", Live;

        /// The settings that only saltern has. Salt's own commands ignore this key.
        saltern: SalternSettings = "{}", Live;
    }
    derived {
        /// The remotes of `gitfs_remotes` and `ext_pillar`, with their defaults filled in.
        git: Remotes,
        /// What the settings ask of Salt's Python.
        plugins: Plugins,
    }
}

settings! {
    /// The settings under the key `saltern`.
    pub struct SalternSettings {
        /// The release series of the Salt commands on this machine. It decides the format of the
        /// event bus and of the cache. If unset, it is detected from `saltern.python` or from the
        /// `salt` on `PATH`, and is 3008 if that fails.
        salt_version: Series = "null", Live, Pillar;
        /// The Python interpreter that has Salt installed, which runs Salt's plug-ins. If unset,
        /// that of the `salt` on `PATH` is used. With `false`, no Python is run.
        python: Option<PathBuf> = "null", Live, Pillar;
        /// The number of pillars, top files and reactions that Python may render at once. It may
        /// check as many logins at once too.
        python_renders: Bounded<1, 256> = "4", Live;
        /// Let a Python process that has done the pieces of one pillar do those of the next, if the
        /// first has left nothing behind. If false, each pillar gets a new process.
        python_reuse: bool = "true", Live;
        /// The time that Python may take for one render or login before it is killed.
        python_timeout: Duration = "55s", Live;
        /// The number of runner and wheel functions that may run at once.
        python_runs: Bounded<1, 1024> = "32", Live;
        /// The time that a runner or wheel function may take before it is killed.
        run_timeout: Duration = "24h", Live;
        /// The number of events, jobs and returns that may wait for each returner. Further ones are
        /// dropped and counted.
        returner_backlog: Bounded<1, 10_000_000> = "100000", Live;
        /// Reload automatically when a configuration file changes.
        watch: bool = "false", Live;
        /// The format of log lines.
        log_format: LogFormat = "text", Live;
        /// The address at which Prometheus metrics and `GET /healthz` are served. If unset, they
        /// are not.
        metrics: Option<SocketAddr> = "null", Live;
        /// The number of keys that may be pending in `minions_pre`, or be rejected automatically.
        /// Further keys are not stored.
        max_pending_keys: Bounded<1, 10_000_000> = "20000", Live;
        /// The ids of the [syndics](syndics.md). Only these may return results for other minions.
        syndics: Vec<String> = "[]", Live;
        /// The number of connections that one IP address may have open. A minion has two, and more
        /// while it runs jobs.
        max_connections_per_address: Bounded<1, 10_000_000> = "40000", Live;
        /// After a reload, run `saltutil.refresh_pillar` on the minions whose pillar the reload
        /// changed.
        refresh_pillar: bool = "true", Live;
        /// The number of minions each second that are told to refresh their pillar after a reload.
        refreshes_per_second: Bounded<1, 100_000> = "50", Live;
        /// Serve saltern's minion extension from the file server. Minions need it to reload, to
        /// announce a leave and to take part in rollouts.
        minion_extension: bool = "true", Live;
        /// Send one `test.echo` down each new connection, to learn which minion it belongs to. If
        /// this is off, only an overdue leave makes a member failed, and no job can be queued.
        probes: bool = "true", Live;
        /// The seconds of silence after which a minion's connection is pinged. The minion then has
        /// the same time to answer, but at least 3 seconds and at most 30.
        heartbeat: Bounded<1, 3600> = "60", Live;
        /// The time that minions have to reconnect after the master starts. Until it is over, they
        /// keep their earlier status.
        reconnect_grace: Duration = "60s", Live;
        /// The number of members of each nodegroup that must stay alive. Leaves and rollouts
        /// respect it.
        availability: Availability = "{}", Live;
        /// The services whose changes saltern rolls out to minions.
        services: Services = "{}", Live;
        /// The time between checks that each member's services are up to date, when nothing is
        /// known to have changed.
        drift_check: Duration = "30m", Live;
        /// The number of days for which [the audit log](audit.md) is kept. With 0, it is kept for
        /// ever.
        audit_days: Bounded<0, 36_500> = "90", Live;
        /// Makes this master one of [a cluster](cluster.md). A reload can change only `etcd`,
        /// `tls`, `min_alive` and `engines`.
        cluster: Option<ClusterSettings> = "null", Live;
        /// Where [the HTTP API and the console](console.md) are served. If unset, they are not.
        http: Option<HttpSettings> = "null", Live;
    }
}

impl Setting for SalternSettings {
    fn kind() -> String {
        Map::kind()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let settings = value.as_map().ok_or_else(|| Self::mismatch(value))?;
        Self::parse_fields(settings).map_err(|mut invalid| invalid.swap_remove(0))
    }
}

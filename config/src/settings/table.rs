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
use crate::git::Remotes;
use crate::plugins::Plugins;
use crate::reactor::ReactorMap;
use crate::services::Services;

settings! {
    /// One generation of the configuration. It never changes; a reload makes another.
    pub struct Config {
        /// The account to switch to, if started as root. Unset, the master stays who it is.
        user: Option<String> = "null", Restart;
        /// Put in front of every path below, except the file and pillar roots.
        root_dir: PathBuf = "/", Restart;
        /// Where the master's keys and the minions' keys are.
        pki_dir: PathBuf = "/etc/salt/pki/master", Restart;
        /// Where jobs, minion data and saltern's own state are.
        cachedir: PathBuf = "/var/cache/salt/master", Restart;
        /// Where the event bus and the control socket are. As in Salt, a path that is over 10 characters longer than `cachedir` gives way to `cachedir/.salt-unix`.
        sock_dir: PathBuf = "/var/run/salt/master", Restart;
        /// Where the `queue` runner keeps its queues. It is created at a start.
        sqlite_queue_dir: PathBuf = "/var/cache/salt/master/queues", Live;
        /// At a start, close `pki_dir` to all but its owner if its mode is more open than 0750.
        verify_env: bool = "true", Live;
        /// Holds the master's process id while it runs.
        pidfile: PathBuf = "/var/run/salt-master.pid", Live;
        /// How many worker processes answer requests.
        worker_threads: Bounded<1, 256> = "5", Live;
        /// The limit on descriptors to ask for. The system's hard limit caps it.
        max_open_files: Bounded<0, 1_000_000_000> = "100000", Live;

        /// The address to listen on.
        interface: Interface = "0.0.0.0", Live, Pillar;
        /// With `interface` at 0.0.0.0, listen on IPv6 as well.
        ipv6: bool = "false", Live;
        /// The port on which jobs go out.
        publish_port: Port = "4505", Live, Pillar;
        /// The port on which requests and returns come in.
        ret_port: Port = "4506", Live, Pillar;
        /// How many connections may wait to be accepted.
        zmq_backlog: Bounded<1, 1_000_000> = "1000", Live;
        /// Send glob, regex and list jobs only to the minions that they match. Minions must set it too.
        zmq_filtering: bool = "false", Live;
        /// Use TCP keepalive on new connections.
        tcp_keepalive: bool = "true", Live;
        /// Seconds of silence before the first keepalive probe; -1 for the system's default.
        tcp_keepalive_idle: Bounded<-1, 32767> = "300", Live;
        /// Seconds between keepalive probes; -1 for the system's default.
        tcp_keepalive_intvl: Bounded<-1, 32767> = "-1", Live;
        /// Unanswered probes before a connection is dropped; -1 for the system's default.
        tcp_keepalive_cnt: Bounded<-1, 127> = "-1", Live;

        /// What is logged to standard error.
        log_level: LogLevel = "warning", Live;
        /// The log file. If it is moved or deleted, a new one is begun.
        log_file: Option<LogTarget> = "/var/log/salt/master", Live;
        /// The directory of a `log_file` that is not absolute.
        log_dir: Option<PathBuf> = "null", Live;
        /// What is logged to the file; `log_level` if unset.
        log_level_logfile: Option<LogLevel> = "null", Live;

        /// Accept every new key.
        auto_accept: bool = "false", Live;
        /// Accept every key, even in place of one that is accepted or rejected. Never safe on a real network.
        open_mode: bool = "false", Live;
        /// A file of ids, globs or regexes whose new keys are accepted.
        autosign_file: Option<PathBuf> = "null", Live;
        /// A file of ids, globs or regexes whose new keys are rejected. It wins over every way of accepting.
        autoreject_file: Option<PathBuf> = "null", Live;
        /// A directory with a file for each grain, listing the values that get a new key accepted.
        autosign_grains_dir: Option<PathBuf> = "null", Live;
        /// Minutes for which a file in `minions_autosign` counts; 0 for ever.
        autosign_timeout: Bounded<0, 100_000_000> = "120", Live;
        /// Trust an autosign file that its group can write.
        permissive_pki_access: bool = "false", Live;
        /// Fire `salt/auth` for each sign-in.
        auth_events: bool = "true", Live;
        /// The values of `act`, such as `pend`, for which that event has the minion's `autosign_grains`.
        auth_events_autosign_grains: Vec<String> = "[]", Live;
        /// Let a minion delete its own key.
        allow_minion_key_revoke: bool = "true", Live;
        /// Keep the grains, pillar and mine of a minion whose key is deleted.
        preserve_minion_cache: bool = "false", Live;
        /// Rotate the publish key when a minion's key is deleted.
        rotate_aes_key: bool = "true", Live;
        /// Rotate the publish and session keys at this age; 0 for never.
        publish_session: Seconds = "86400", Live;
        /// Ping every minion after a rotation, so that all sign in at once.
        ping_on_rotate: bool = "false", Live;
        /// Bits in the master's key, when one has to be made.
        keysize: Bounded<2048, 16384> = "2048", Live;
        /// The passphrase of `master.pem`, which is read at the start.
        key_pass: Option<Secret> = "null", Live;
        /// Send a signature of the master's public key, for minions that set `verify_master_pubkey_sign`.
        master_sign_pubkey: bool = "false", Live;
        /// The name, in `pki_dir`, of the key that makes that signature. It is created if it is missing.
        master_sign_key_name: String = "master_sign", Live;
        /// The passphrase of that key.
        signing_key_pass: Option<Secret> = "null", Live;
        /// Use a signature that was made beforehand, so that the signing key can be kept elsewhere.
        master_use_pubkey_signature: bool = "false", Live;
        /// The name, in `pki_dir`, of that signature. Unset, it is the one file whose name ends in `_pubkey_signature`.
        master_pubkey_signature: Option<String> = "null", Live;
        /// Refuse a request whose timestamp is older than this; 0 for no limit. Clocks must agree.
        request_server_ttl: Seconds = "0", Live;
        /// Sign each job.
        sign_pub_messages: bool = "true", Live;
        /// How jobs are signed.
        publish_signing_algorithm: Signing = "PKCS1v15-SHA1", Live;
        /// Drop returns that carry no signature.
        require_minion_sign_messages: bool = "false", Live;
        /// Drop returns whose signature is wrong, rather than only logging them.
        drop_messages_signature_fail: bool = "false", Live;

        /// Which functions other local users may publish, and to which minions.
        publisher_acl: PublisherAcl = "{}", Live;
        /// The `users` who may publish nothing, and the `modules` that nobody may.
        publisher_acl_blacklist: Blacklist = "{}", Live;
        /// Apply `publisher_acl` to those who come through sudo as well.
        sudo_acl: bool = "false", Live;
        /// Which minions may publish which functions to others.
        peer: PeerAcl = "{}", Live;
        /// Which minions may read which mine functions.
        mine_get: FunctionsByMinion = "{'.*': ['.*']}", Live;
        /// The external pillars that a minion may ask for. `git` is never run on demand.
        on_demand_ext_pillar: Vec<String> = "[libvirt, virtkey]", Live, Pillar;

        /// Fire `salt/presence/present` each minute, and `salt/presence/change` at each change.
        presence_events: bool = "false", Live;
        /// Named targets.
        nodegroups: Nodegroups = "{}", Live, Pillar;
        /// Keep returns in the job cache.
        job_cache: bool = "true", Live;
        /// Record when each job's last return came.
        job_cache_store_endtime: bool = "false", Live;
        /// How long jobs stay in the cache; 0 for ever.
        keep_jobs_seconds: Seconds = "86400", Live;
        /// The older form of `keep_jobs_seconds`, in hours. It counts only if that has its default.
        keep_jobs: Hours = "24", Live;
        /// Keep each minion's grains and pillar, which targeting by them needs.
        minion_data_cache: bool = "true", Live;
        /// Fire an event when a minion's cached data is refreshed.
        minion_data_cache_events: bool = "true", Live;
        /// Keep mine data even without `minion_data_cache`.
        enforce_mine_cache: bool = "false", Live;
        /// Bytes of data in an event, beyond which its largest values are trimmed.
        max_event_size: Bounded<1024, 60_000_000> = "1048576", Live;
        /// Sent with each job, for minions that have several masters.
        master_id: Option<String> = "null", Live;
        /// How long `saltern run` waits before it asks silent minions whether they are still working.
        timeout: Seconds = "5", Live;
        /// How long `saltern run` waits for the answer to that.
        gather_job_timeout: Seconds = "10", Live;

        /// What to do when an event fires.
        reactor: ReactorMap = "[]", Live;
        /// How many events may wait for their reactions. Further ones are dropped and counted.
        reactor_worker_hwm: Bounded<1, 10_000_000> = "10000", Live;

        /// The directories that the file server serves.
        file_roots: Roots = "{base: [/srv/salt, /srv/spm/salt]}", Live, Pillar;
        /// Where the file server looks, in order.
        fileserver_backend: Vec<Backend> = "[roots]", Live;
        /// Files not to serve, by regex.
        file_ignore_regex: Vec<Regex> = "[]", Live, Pillar;
        /// Files not to serve, by glob.
        file_ignore_glob: Vec<String> = "[]", Live, Pillar;
        /// Follow links, even out of a root.
        fileserver_followsymlinks: bool = "true", Live;
        /// Leave links out of file lists.
        fileserver_ignoresymlinks: bool = "false", Live;
        /// Fire `salt/fileserver/*/update` at each look for changes.
        fileserver_events: bool = "false", Live;
        /// With `fileserver_events`, how often `file_roots` is looked through.
        roots_update_interval: Seconds = "60", Live;
        /// Bytes of a file in one reply.
        file_buffer_size: Bounded<1, 33_554_432> = "1048576", Live;
        /// The hash of served files, of job directories and of key fingerprints.
        hash_type: HashType = "sha256", Live;
        /// Let minions upload files to `cachedir/minions/ID/files`.
        file_recv: bool = "false", Live;
        /// The largest upload, in MiB.
        file_recv_max_size: Bounded<0, 100_000_000> = "100", Live;

        /// The repositories of the `gitfs` backend. Each can override the settings below.
        gitfs_remotes: Vec<Value> = "[]", Live;
        /// Put in front of the paths of their files.
        gitfs_mountpoint: Option<String> = "''", Live;
        /// The `ref`, `root` and `mountpoint` of particular environments.
        gitfs_saltenv: Map = "[]", Live;
        /// If set, the only environments that are served from git.
        gitfs_saltenv_whitelist: Vec<NamePattern> = "[]", Live;
        /// Environments that are not served from git.
        gitfs_saltenv_blacklist: Vec<NamePattern> = "[]", Live;
        /// Do not make an environment of every branch and tag.
        gitfs_disable_saltenv_mapping: bool = "false", Live;
        /// The branch or tag that is the environment `base`.
        gitfs_base: String = "master", Live;
        /// The revision to use where the one wanted is missing.
        gitfs_fallback: Option<String> = "''", Live;
        /// The directory in a repository that holds the files.
        gitfs_root: Option<String> = "''", Live;
        /// How often the remotes are fetched.
        gitfs_update_interval: Seconds = "60", Live;
        /// What is fetched.
        gitfs_refspecs: Vec<String> = "['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']", Live;
        /// What a revision's name may be, in order.
        gitfs_ref_types: Vec<String> = "[branch, tag, sha]", Live;
        /// Check the certificates of https remotes.
        gitfs_ssl_verify: bool = "true", Live;
        /// The proxy for http and https remotes.
        gitfs_proxy: Option<Secret> = "''", Live;
        /// The login for https remotes.
        gitfs_user: Option<String> = "''", Live;
        /// Its password.
        gitfs_password: Option<Secret> = "''", Live;
        /// Allow that password to be sent over plain http.
        gitfs_insecure_auth: bool = "false", Live;
        /// The key for ssh remotes. It must have no passphrase.
        gitfs_privkey: Option<String> = "''", Live;

        /// The directories that hold pillar.
        pillar_roots: Roots = "{base: [/srv/pillar, /srv/spm/pillar]}", Live, Pillar;
        /// The one pillar environment to use, when a minion names none.
        pillarenv: Option<String> = "null", Live, Pillar;
        /// Use a minion's `saltenv` as its `pillarenv`.
        pillarenv_from_saltenv: bool = "false", Live, Pillar;
        /// The `saltenv` of a minion that names none.
        saltenv: Option<String> = "null", Live, Pillar;
        /// The older name of `saltenv`. It counts only if that is unset.
        environment: Option<String> = "null", Live, Pillar;
        /// How the data of several pillar files is merged.
        pillar_source_merging_strategy: MergeStrategy = "smart", Live, Pillar;
        /// Join lists when merging, rather than replacing them.
        pillar_merge_lists: bool = "false", Live, Pillar;
        /// Let included pillar files win over the file that includes them.
        pillar_includes_override_sls: bool = "false", Live, Pillar;
        /// Tell a minion only that a pillar file failed, and keep the reason for the master's log.
        pillar_safe_render_error: bool = "true", Live, Pillar;
        /// Fail a pillar file that calls `pillar.get` with no default.
        pillar_raise_on_missing: bool = "false", Live, Pillar;
        /// The renderers of a file that names none. `jinja`, `yaml` and `json` are native.
        renderer: String = "jinja|yaml", Live, Pillar;
        /// If set, the only renderers that pillar may use.
        renderer_whitelist: Vec<NamePattern> = "[]", Live, Pillar;
        /// Renderers that pillar may not use.
        renderer_blacklist: Vec<NamePattern> = "[]", Live, Pillar;
        /// Jinja options for top files and templates.
        jinja_env: JinjaOptions = "{}", Live, Pillar;
        /// Jinja options for SLS files.
        jinja_sls_env: JinjaOptions = "{}", Live, Pillar;
        /// Drop the newline after a Jinja tag.
        jinja_trim_blocks: bool = "false", Live, Pillar;
        /// Drop the indentation before a Jinja tag.
        jinja_lstrip_blocks: bool = "false", Live, Pillar;
        /// The name of the top file, for states and for pillar.
        state_top: String = "top.sls", Live, Pillar;
        /// The order in which environments are merged.
        env_order: Vec<String> = "[]", Live, Pillar;

        /// External pillars. `git` is native; any other sends every pillar to Python.
        ext_pillar: Vec<Value> = "[]", Live, Pillar;
        /// The branch of a pillar remote that names none.
        git_pillar_branch: String = "master", Live, Pillar;
        /// The environment of pillar remotes, in place of their branch's name.
        git_pillar_env: Option<String> = "''", Live, Pillar;
        /// Let the remotes of one environment include each other's files.
        git_pillar_includes: bool = "true", Live, Pillar;
        /// The branch or tag that is the environment `base`.
        git_pillar_base: String = "master", Live, Pillar;
        /// The revision to use where the one wanted is missing.
        git_pillar_fallback: Option<String> = "''", Live, Pillar;
        /// The directory in a repository that holds the pillar.
        git_pillar_root: Option<String> = "''", Live, Pillar;
        /// How often the remotes are fetched.
        git_pillar_update_interval: Seconds = "60", Live, Pillar;
        /// What is fetched.
        git_pillar_refspecs: Vec<String> = "['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']", Live, Pillar;
        /// What a revision's name may be, in order.
        git_pillar_ref_types: Vec<String> = "[branch, tag, sha]", Live, Pillar;
        /// Check the certificates of https remotes.
        git_pillar_ssl_verify: bool = "true", Live, Pillar;
        /// The proxy for http and https remotes.
        git_pillar_proxy: Option<Secret> = "''", Live, Pillar;
        /// The login for https remotes.
        git_pillar_user: Option<String> = "''", Live, Pillar;
        /// Its password.
        git_pillar_password: Option<Secret> = "''", Live, Pillar;
        /// Allow that password to be sent over plain http.
        git_pillar_insecure_auth: bool = "false", Live, Pillar;
        /// The key for ssh remotes. It must have no passphrase.
        git_pillar_privkey: Option<String> = "''", Live, Pillar;

        /// Passed on to minions: the one environment whose top file counts.
        state_top_saltenv: Value = "null", Live;
        /// Passed on to minions: how top files are merged.
        top_file_merging_strategy: Value = "merge", Live;
        /// Passed on to minions: the top file for environments that have none.
        default_top: Value = "base", Live;
        /// Passed on to minions: stop a state run at its first failure.
        failhard: Value = "false", Live;
        /// Passed on to minions: run states in the order written.
        state_auto_order: Value = "true", Live;
        /// Passed on to minions: fire an event after each state.
        state_events: Value = "false", Live;
        /// Passed on to minions: combine states where they can be.
        state_aggregate: Value = "false", Live;

        /// The settings that Salt lacks. Stock commands ignore this key.
        saltern: SalternSettings = "{}", Live;
    }
    derived {
        /// From `gitfs_remotes`, `ext_pillar` and the settings that they default to.
        git: Remotes,
        /// From the settings that Salt's Python serves.
        plugins: Plugins,
    }
}

settings! {
    /// What is under the key `saltern`.
    pub struct SalternSettings {
        /// The series of the stock commands on this machine, which decides the event bus framing and the cache layout.
        /// Unset, it is detected from `python` or from the `salt` on `PATH`, and is otherwise 3008.
        salt_version: Series = "null", Live, Pillar;
        /// The Python in which Salt is installed, for its plug-ins. Unset, it is that of the `salt` on `PATH`; false, none is run.
        python: Option<PathBuf> = "null", Live, Pillar;
        /// How many pillars, tops and reactions Python renders at once, and how many logins it checks.
        python_renders: Bounded<1, 256> = "4", Live;
        /// How long one of those may take before it is killed.
        python_timeout: Duration = "55s", Live;
        /// How many runner and wheel functions run at once.
        python_runs: Bounded<1, 1024> = "32", Live;
        /// How long one of those may take before it is killed.
        run_timeout: Duration = "24h", Live;
        /// How many events, jobs and returns may wait for each returner. Further ones are dropped and counted.
        returner_backlog: Bounded<1, 10_000_000> = "100000", Live;
        /// Reload when the files change.
        watch: bool = "false", Live;
        /// The form of log lines.
        log_format: LogFormat = "text", Live;
        /// Serve Prometheus metrics at this address.
        metrics: Option<SocketAddr> = "null", Live;
        /// How many keys may wait in `minions_pre`, or be rejected by rule. Further ones are not stored.
        max_pending_keys: Bounded<1, 10_000_000> = "20000", Live;
        /// How many connections one address may have. A minion has two, and more while it works.
        max_connections_per_address: Bounded<1, 10_000_000> = "40000", Live;
        /// After a reload, have the minions whose pillar it changed fetch theirs.
        refresh_pillar: bool = "true", Live;
        /// How many minions are asked to do so each second.
        refreshes_per_second: Bounded<1, 100_000> = "50", Live;
        /// Serve the extension with which minions reload, announce a leave and take part in rollouts.
        minion_extension: bool = "true", Live;
        /// Ask each connection whose it is, with one `test.echo`. Without that, no minion is known to have failed, and no job can be queued.
        probes: bool = "true", Live;
        /// Seconds of silence after which a minion is pinged. It then has as long again to answer, but from 3 to 30.
        heartbeat: Bounded<1, 3600> = "60", Live;
        /// How long minions have to connect again after the master has started.
        reconnect_grace: Duration = "60s", Live;
        /// How many members of each nodegroup must stay alive, for leaves and rollouts.
        availability: Availability = "{}", Live;
        /// The services whose changes are rolled out.
        services: Services = "{}", Live;
        /// How often each member is checked even though nothing is known to have changed.
        drift_check: Duration = "30m", Live;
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

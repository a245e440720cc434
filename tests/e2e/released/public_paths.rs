//! Every path that was public in a release. If this file stops compiling, so may someone's program.
//! Re-export what you move, and never remove a line here.

#![expect(unused_imports, reason = "the imports are the test")]

const _: () = {
    use saltern::main;
};
const _: () = {
    use saltern::client::block_on;
};
const _: () = {
    use saltern::client::bus::{EventReader, fire};
};
const _: () = {
    use saltern::client::control::{Control, NoMaster, site};
};
const _: () = {
    use saltern::client::minion::{Exchange, Identity, Minion, Session, SignIn, Subscription};
};
const _: () = {
    use saltern::client::publisher::{Job, Published, Publisher};
};
const _: () = {
    use saltern::client::socket::Socket;
};
const _: () = {
    use saltern::swarm::{Balance, Count, EDITION_GROUP, Ledger, Plan, Swarm, Tally};
};
const _: () = {
    use saltern_common::{
        GitSource, InvalidId, Jid, JidSequence, Map, MinionId, Series, Value, lock, map,
    };
};
const _: () = {
    use saltern_common::child_log::{ChildLog, MAX_LINE};
};
const _: () = {
    use saltern_common::crypto::{
        Encryption, Error, HashType, PrivateKey, PublicKey, SealingKey, Secret, Signing, base64,
        clean_pem, fingerprint, from_base64, nonce, same_bytes, sha256,
    };
};
const _: () = {
    use saltern_common::duration::parse;
};
const _: () = {
    use saltern_common::event::{
        Event, FrameError, MAX_FRAME, TRIMMED, frame, frame_for_reader, take_body,
    };
};
const _: () = {
    use saltern_common::glob::{has_wildcards, matches};
};
const _: () = {
    use saltern_common::impact::{Impact, Membership, Question};
};
const _: () = {
    use saltern_common::ipc::{
        Answer, BATCH_TIME, Call, Crew, Effect, Errand, Generation, JOBS_PER_EVENT, Keys, Lane,
        Notice, Publication, Question, ROLLOUT_USER, Request, RequestId, Response, Snapshot,
        ToMaster, ToWorker, decode, encode,
    };
};
const _: () = {
    use saltern_common::msgpack::{
        Error, MAX_DEPTH, MAX_VALUES, decode, decode_map, encode, encode_map, encode_maps, measure,
        peek,
    };
};
const _: () = {
    use saltern_common::probe::{is_one, job, nonce};
};
const _: () = {
    use saltern_common::python::{equal, float, quote, repr, str};
};
const _: () = {
    use saltern_common::regex::{Error, NamePattern, Regex};
};
const _: () = {
    use saltern_common::target::{
        DataPattern, Dialect, Error, Mode, Nodegroups, Subject, Target, traverse,
    };
};
const _: () = {
    use saltern_common::text::{NotUtf8, decode_file, printable};
};
const _: () = {
    use saltern_common::zmtp::{
        Decoder, Error, Incoming, MAX_MESSAGE, MAX_PARTS, SocketType, handshake, leading_frame,
        message, ping, pong, subscribe,
    };
};
const _: () = {
    use saltern_config::{
        Config, Files, Loaded, NO_PYTHON, Origin, Place, Problem, Provenance, ReadFile, Report,
        Shown, Source, Support, Whereabouts, expand_glob, read_plainly, support, support_of,
    };
};
const _: () = {
    use saltern_config::acl::{Blacklist, FunctionsByMinion, Grant, PeerAcl, PublisherAcl};
};
const _: () = {
    use saltern_config::availability::{Availability, Portion};
};
const _: () = {
    use saltern_config::diff::{Change, changes};
};
const _: () = {
    use saltern_config::git::{Place, Remote, Remotes};
};
const _: () = {
    use saltern_config::plugins::{Engine, Plugin, Plugins, concerns_host};
};
const _: () = {
    use saltern_config::reactor::ReactorMap;
};
const _: () = {
    use saltern_config::sdb::references;
};
const _: () = {
    use saltern_config::secrets::{MASK, mask, mask_strictly, mask_url};
};
const _: () = {
    use saltern_config::services::{JOB_PREFIX, Policy, Service, Services, check_health};
};
const _: () = {
    use saltern_config::settings::{
        Applies, Backend, Bounded, Config, Declaration, Hours, Interface, Invalid, JinjaOptions,
        LogFormat, LogLevel, LogTarget, MergeStrategy, Own, Port, Roots, Seconds, Setting,
        declaration,
    };
};
const _: () = {
    use saltern_config::yaml::{
        Error, Lines, MAX_ALIAS_BYTES, MAX_DEPTH, emit, job_arguments, keywords, parse,
        parse_with_lines, resolve,
    };
};
const _: () = {
    use saltern_host::{Heard, Host, OpenCall, compile};
};
const _: () = {
    use saltern_master::{Options, run};
};
const _: () = {
    use saltern_master::control::{locator, parse, socket_path};
};
const _: () = {
    use saltern_master::control::protocol::{
        Command, CrashLoop, Generations, HistoryEntry, MemberList, MemberStatus, Outcome, Presence,
        PythonStatus, ReloadReport, RemoteStatus, Remotes, ReturnerStatus, RolloutJob, RolloutList,
        RolloutMember, RolloutStatus, Selection, ServiceStatus, Site, Status, UpgradeReport,
        VERSION, Verdict, WorkerState, WorkerStatus, Workers,
    };
};
const _: () = {
    use saltern_master::signals::{Signals, block, unblock};
};
const _: () = {
    use saltern_master::upgrade::{check_hand_over, stand_trial};
};
const _: () = {
    use saltern_render::{
        Compiled, Error, FileSource, Rendered, Request, STACK_SIZE, compile, first_use_of_python,
        merge, render_reaction, vet_reaction,
    };
};
const _: () = {
    use saltern_store::{
        Environments, Error, JobCache, KeyState, KeyStore, Kind, MinionData, ROTATION_REQUEST,
        Result,
    };
};
const _: () = {
    use saltern_store::disk::{
        At, Draft, Error, PRIVATE_DIR, PRIVATE_FILE, Result, SHARED_DIR, SHARED_FILE, create_dir,
        list, read, read_text, read_value, remove, sync,
    };
};
const _: () = {
    use saltern_store::extension::{install, roots};
};
const _: () = {
    use saltern_store::git::{Mirror, Refs};
};
const _: () = {
    use saltern_store::master_key::load_or_create;
};
const _: () = {
    use saltern_store::user_keys::{ensure, read};
};
const _: () = {
    use saltern_worker::{
        assess_impact, changed_keys, compile_pillar, files_that_need_python, missing_service_files,
        pillar_call, run,
    };
};

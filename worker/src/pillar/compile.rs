//! Compiles one pillar, with gpg and Python as the renderer's helpers.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use saltern_common::{Map, Value, map, msgpack, python};
use saltern_config::Config;
use saltern_render::{
    Compiled, Decryption, Error, FileSource, Helpers, Piece, Request, TopMatches,
    compile_with_helpers,
};

use super::gpg::Keyring;
use super::session::Session;
use super::trees::{Trees, local_tree};
use crate::files;

/// A pillar is begun again this often if a root is swapped meanwhile. The last try stands, and it
/// has read one release too.
const MAX_NEW_STARTS: usize = 2;
/// No further run of gpg is begun after this. Its plaintexts are kept for the minion's next try.
const MAX_GPG_TIME: Duration = Duration::from_secs(30);
const MAX_LOGGED_LINES: usize = 1000;

/// A pillar, and how it came about.
#[derive(Default)]
pub struct Outcome {
    pub compiled: Compiled,
    /// What Python has done, in order.
    pub pieces: Vec<PieceCost>,
    /// The lines that templates have logged.
    pub logged: Vec<(log::Level, String)>,
    /// The errors that plug-ins have logged. They are in the log already.
    pub plugin_errors: Vec<String>,
    /// Whether gpg could not decrypt a value, whether or not that was an error.
    pub has_undecrypted: bool,
}

pub struct PieceCost {
    pub piece: Piece,
    pub time: Duration,
}

/// The pillar has a secret that is not known yet, and gpg may not be run.
#[derive(Debug, thiserror::Error)]
#[error("it needs gpg")]
pub(super) struct GpgWanted;

/// Gives the session for a call of the plug-in host with these arguments.
type OpenSession<'a> = dyn FnMut(&Map) -> Result<Session> + 'a;

pub(super) struct Compiler<'a> {
    pub(super) config: &'a Config,
    pub(super) settings: &'a Map,
    pub(super) request: &'a Request<'a>,
    pub(super) extra_minion_data: &'a Value,
    pub(super) may_run_gpg: bool,
    /// How often this pillar has been begun in an earlier handling of its request.
    pub(super) tries_before: usize,
}

/// One try at a pillar.
struct Render<'a, 'open> {
    compiler: &'a Compiler<'a>,
    trees: &'a Trees<'a>,
    keyring: OnceCell<Keyring>,
    state: RefCell<State<'a, 'open>>,
}

#[derive(Default)]
struct State<'a, 'open> {
    open_session: Option<&'a mut OpenSession<'open>>,
    session: Option<Session>,
    gpg_time: Duration,
    outcome: Outcome,
    /// Why the render cannot go on. Every helper is then unavailable, so the renderer gives up.
    halt: Option<anyhow::Error>,
}

impl From<Compiled> for Outcome {
    fn from(compiled: Compiled) -> Self {
        Self { compiled, ..Self::default() }
    }
}

/// Compiles a pillar from `pillar_roots`, and then from each git remote. `settings` is what
/// templates see as `opts`. A pillar that needs Python or gpg is refused.
pub fn compile_pillar(config: &Config, settings: &Map, request: &Request<'_>) -> Compiled {
    compile_without_side_effects(config, settings, request)
        .unwrap_or_else(|| Compiled::refused(GpgWanted.to_string()))
}

/// Does as [`compile_pillar`], but returns `None` if the pillar would have to run gpg.
pub(crate) fn compile_without_side_effects(
    config: &Config,
    settings: &Map,
    request: &Request<'_>,
) -> Option<Compiled> {
    Compiler::new(config, settings, request).compile(None).ok().map(|outcome| outcome.compiled)
}

/// Compiles a pillar as a master would. `start_python` is given the arguments of a
/// [`PIECES_CALL`](saltern_common::ipc::PIECES_CALL), and returns that call's first note.
pub fn compile_with_pieces(
    config: &Config,
    settings: &Map,
    request: &Request<'_>,
    mut start_python: impl FnMut(&Map) -> Result<Value>,
) -> Result<Outcome> {
    let mut open_session = |arguments: &Map| {
        Session::connect(&start_python(arguments)?, config.saltern.python_timeout)
    };
    let compiler = Compiler { may_run_gpg: true, ..Compiler::new(config, settings, request) };
    compiler.compile(Some(&mut open_session))
}

/// Returns what the top files in `pillar_roots` assign to a minion, unless they fail to render.
pub(crate) fn top_matches(
    config: &Config,
    settings: &Map,
    request: &Request<'_>,
) -> Option<TopMatches> {
    saltern_render::top_matches(config, settings, &local_tree(config, request), request)
}

impl<'a> Compiler<'a> {
    fn new(config: &'a Config, settings: &'a Map, request: &'a Request<'a>) -> Self {
        let extra_minion_data = &Value::Nil;
        Self { config, settings, request, extra_minion_data, may_run_gpg: false, tries_before: 0 }
    }

    pub(super) fn compile(&self, open_session: Option<&mut OpenSession<'_>>) -> Result<Outcome> {
        if let Some(setting) = self.config.plugins.takes_every_pillar {
            return Ok(Compiled::refused(format!("`{setting}` needs Salt's Python")).into());
        }
        let mut open_session = open_session.filter(|_| self.may_ask_for_pieces());
        let mut tries = self.tries_before;
        loop {
            let trees = match Trees::of(self.config, self.request) {
                Ok(trees) => trees,
                Err(error) => return Ok(Compiled::refused(format!("{error:#}")).into()),
            };
            let state = State { open_session: open_session.as_deref_mut(), ..State::default() };
            let render = Render {
                compiler: self,
                trees: &trees,
                keyring: OnceCell::new(),
                state: state.into(),
            };
            let outcome = render.run()?;
            if tries >= MAX_NEW_STARTS || !trees.has_new_release() {
                return Ok(outcome);
            }
            tries += 1;
        }
    }

    /// `pillar_cache` is there to run plug-ins seldom, and Salt can cache only a whole pillar.
    fn may_ask_for_pieces(&self) -> bool {
        let backend = self.settings.text("pillar_cache_backend").unwrap_or("disk");
        let is_cached = self.settings.field("pillar_cache").is_truthy() && backend == "disk";
        self.config.saltern.python.is_some() && !is_cached
    }
}

impl Render<'_, '_> {
    fn run(self) -> Result<Outcome> {
        let Compiler { config, settings, request, .. } = *self.compiler;
        // An external pillar is sure to need Python, so nothing is rendered twice for it.
        if config.plugins.has("ext_pillar") {
            self.ensure_session(&mut self.state.borrow_mut())?;
        }
        let as_source = |tree| tree as &dyn FileSource;
        let git: Vec<Vec<_>> =
            self.trees.git.iter().map(|entry| entry.iter().map(as_source).collect()).collect();
        let compiled =
            compile_with_helpers(config, settings, &self.trees.local, &git, request, &self);

        let State { halt, outcome, .. } = self.state.into_inner();
        halt.map_or(Ok(Outcome { compiled, ..outcome }), Err)
    }

    /// Opens the session if there can be one, and tells Python whose pillar this is.
    fn ensure_session(&self, state: &mut State<'_, '_>) -> Result<()> {
        let Some(open) = state.open_session.take() else { return Ok(()) };
        let Compiler { config, request, extra_minion_data, .. } = *self.compiler;
        let (_, pillarenv) = request.environments(config);
        // The host keeps what it builds from these for later minions, so they say nothing of this
        // one.
        let session = open(&map! {
            "saltenv" => request.saltenv,
            "pillarenv" => request.pillarenv,
            "git" => self.trees.describe_git(pillarenv),
        })?;
        let introduction = map! {
            "minion" => request.minion,
            "grains" => msgpack::encode(request.grains),
            "extra_minion_data" => extra_minion_data,
            "releases" => self.trees.describe_releases(),
        };
        let answer = session.ask(&introduction).context("in Python")?;
        ensure!(
            answer.field("error").is_nil(),
            "in Python: {}",
            python::str(answer.field("error"))
        );
        state.session = Some(session);
        Ok(())
    }

    fn ask(&self, state: &mut State<'_, '_>, piece: Piece, request: &Map) -> Result<Option<Map>> {
        self.ensure_session(state)?;
        let Some(session) = &state.session else { return Ok(None) };
        let began = Instant::now();
        let answer = session.ask(request).with_context(|| {
            Error { cause: format!("`{}` in Python", piece.name), ..piece.reason.clone() }
                .to_string()
        })?;

        let outcome = &mut state.outcome;
        outcome.pieces.push(PieceCost { piece, time: began.elapsed() });
        outcome.has_undecrypted |= answer.field("undecrypted").is_truthy();
        let logged = answer.field("logged").as_list().unwrap_or_default();
        outcome.plugin_errors.extend(logged.iter().map(python::str));
        Ok(Some(answer))
    }

    fn run_gpg(&self, state: &mut State<'_, '_>, ciphertext: &[u8]) -> Result<Decryption> {
        let Compiler { config, settings, may_run_gpg, .. } = *self.compiler;
        let keyring = self.keyring.get_or_init(|| Keyring::open(config, settings));
        if let Some(known) = keyring.known(ciphertext) {
            return Ok(known);
        }
        ensure!(may_run_gpg, GpgWanted);
        let most = MAX_GPG_TIME.as_secs();
        ensure!(
            state.gpg_time < MAX_GPG_TIME,
            "gpg has taken more than {most} s for its new secrets"
        );

        let began = Instant::now();
        let decryption = keyring.decrypt(ciphertext)?;
        state.gpg_time += began.elapsed();
        state.outcome.has_undecrypted |= matches!(decryption, Decryption::Failed(_));
        Ok(decryption)
    }

    fn unless_halted<T>(&self, help: impl FnOnce(&mut State<'_, '_>) -> Result<T>) -> Option<T> {
        let mut state = self.state.borrow_mut();
        if state.halt.is_some() {
            return None;
        }
        help(&mut state).map_err(|error| state.halt = Some(error)).ok()
    }
}

impl State<'_, '_> {
    /// As for plug-ins, only the first line is kept.
    fn log(&mut self, level: log::Level, message: &str) {
        if level <= log::max_level().max(log::LevelFilter::Warn)
            && self.outcome.logged.len() < MAX_LOGGED_LINES
        {
            let line = message.lines().next().unwrap_or_default();
            self.outcome.logged.push((level, format!("{line:.1000}")));
        }
    }
}

impl Helpers for Render<'_, '_> {
    fn ask_python(&self, piece: Piece, request: &Map) -> Option<Map> {
        self.unless_halted(|state| self.ask(state, piece, request)).flatten()
    }

    fn decrypt(&self, ciphertext: &[u8]) -> Option<Decryption> {
        self.unless_halted(|state| self.run_gpg(state, ciphertext))
    }

    fn served_file(&self, environment: &str, path: &str) -> Option<Vec<u8>> {
        // Only Python knows what a backend that is a plug-in has.
        let config = Some(self.compiler.config).filter(|it| it.plugins.file_backends.is_empty())?;
        let found = files::find_served(config, environment, path).ok()??;
        files::read_template(&found).ok()
    }

    fn in_release(&self, path: &Path) -> PathBuf {
        self.trees.in_release(path)
    }

    /// The lines wait for the end, because a render that begins again would repeat them.
    fn log(&self, level: log::Level, message: &str) {
        self.state.borrow_mut().log(level, message);
    }
}

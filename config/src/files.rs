//! Reads `master` and what it includes, and merges them as Salt does.
//!
//! Unlike Salt, a file that cannot be read or parsed is never skipped: on a reload, that would
//! silently drop its settings.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use saltern_common::{Map, Value, python, text};

use crate::{Problem, paths, yaml};

const MAX_TOTAL_BYTES: u64 = 16 << 20;
/// The most memory that the settings may take, with every alias expanded.
const MAX_EXPANDED_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 4096;
const MAX_INCLUDE_DEPTH: usize = 16;
const DEFAULT_INCLUDE: &str = "master.d/*.conf";

/// A function that reads an open file, up to a number of bytes. The master passes one that also
/// notices whether the file is being written.
pub type ReadFile<'a> = &'a dyn Fn(&Path, &File, u64) -> io::Result<Vec<u8>>;

/// The [`ReadFile`] that only reads.
pub fn read_plainly(_path: &Path, file: &File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The settings of one file, before they are merged.
#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    pub settings: Value,
    lines: yaml::Lines,
}

/// One place where a setting is given a value.
#[derive(Debug)]
pub struct Origin<'a> {
    pub file: &'a Path,
    pub line: Option<usize>,
    pub value: &'a Value,
}

/// All that was read from a configuration directory.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// The merged settings, as written.
    pub settings: Map,
    /// The files, in rising order of precedence.
    pub sources: Vec<Source>,
    /// Every path and glob that was looked for, found or not.
    pub patterns: Vec<PathBuf>,
    /// The values of `sdb://` references, which only Salt can find.
    pub looked_up: Map,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl Files {
    pub fn read(dir: &Path) -> Self {
        Self::read_with(dir, &read_plainly)
    }

    pub fn read_with(dir: &Path, read_file: ReadFile<'_>) -> Self {
        let main = dir.join("master");
        let mut reader = Reader {
            files: Self::default(),
            read_file,
            ancestors: Vec::new(),
            bytes_left: MAX_TOTAL_BYTES,
            memory_left: MAX_EXPANDED_BYTES,
            opened: 0,
        };

        reader.files.patterns.push(main.clone());
        let mut settings =
            if main.symlink_metadata().is_ok() { reader.read_settings(&main) } else { Map::new() };
        reader.ancestors.extend(fs::canonicalize(&main));

        let default_include =
            settings.get("default_include").cloned().unwrap_or(DEFAULT_INCLUDE.into());
        let include = settings.field("include").clone();
        for (key, patterns) in [("default_include", default_include), ("include", include)] {
            let first = reader.files.sources.len();
            let included = reader.include(key, &patterns, &main);
            reader.files.warn_of_replaced(&settings, &included, first);
            settings.extend(included);
        }

        let mut files = reader.files;
        if files.sources.is_empty() && files.errors.is_empty() {
            files.errors.push(Problem::at(
                &main,
                None,
                "no such file; create it (it may be empty), or name another directory with -c",
            ));
        }
        // A file that is included many times has its problems reported only once.
        for problems in [&mut files.errors, &mut files.warnings] {
            let mut seen = HashSet::new();
            problems.retain(|problem| seen.insert(problem.to_string()));
        }
        files.settings = settings;
        files
    }

    /// Lays the settings of command-line flags over those of the files.
    pub fn with_overrides(mut self, overrides: &Map) -> Self {
        for (key, value) in overrides.iter() {
            if self.settings.get(key).is_none_or(|written| written == value) {
                continue;
            }
            let key = python::str(key);
            self.warnings.push(self.problem(
                std::slice::from_ref(&key),
                format!("`{key}` is overridden by a flag that the master was started with"),
            ));
        }
        if !overrides.is_empty() {
            self.settings.extend(overrides.clone());
            self.sources.push(Source {
                path: "(command line)".into(),
                settings: overrides.clone().into(),
                lines: yaml::Lines::new(),
            });
        }
        self
    }

    /// Returns every place where `path` is set. The last one wins.
    pub fn origins(&self, path: &[String]) -> Vec<Origin<'_>> {
        self.sources.iter().filter_map(|source| source.origin(path)).collect()
    }

    /// Returns a problem that points at the last file to set `path`. If no file sets it, the
    /// longest prefix of `path` that is set counts.
    pub fn problem(&self, path: &[String], message: impl Into<String>) -> Problem {
        match (1..=path.len()).rev().find_map(|len| self.origins(&path[..len]).pop()) {
            Some(origin) => Problem::at(origin.file, origin.line, message),
            None => Problem::new(message),
        }
    }

    /// Warns of each map or list in `before` that an included file replaces rather than extends.
    fn warn_of_replaced(&mut self, before: &Map, included: &Map, first_included: usize) {
        for (key, old) in before.iter() {
            let is_collection = matches!(old, Value::Map(_) | Value::List(_)) && old.is_truthy();
            let is_replaced = included.get(key).is_some_and(|new| new != old);
            if !is_collection || !is_replaced || key.as_str() == Some("include") {
                continue;
            }
            let path = [python::str(key)];
            if let Some(loser) =
                self.sources[..first_included].iter().rev().find_map(|source| source.origin(&path))
            {
                let place = format!("{}:{}", loser.file.display(), loser.line.unwrap_or(1));
                let message = format!(
                    "`{}` here replaces the whole of the one at {place}; \
                     only files in master.d merge with each other",
                    path[0]
                );
                self.warnings.push(self.problem(&path, message));
            }
        }
    }
}

impl Source {
    fn origin(&self, path: &[String]) -> Option<Origin<'_>> {
        let value = path.iter().try_fold(&self.settings, |value, step| child(value, step))?;
        let line = (1..=path.len()).rev().find_map(|len| self.lines.get(&path[..len]).copied());
        Some(Origin { file: &self.path, line, value })
    }
}

/// Returns the entry of a map whose key prints as `name`, even if that key is not text.
fn child<'a>(parent: &'a Value, name: &str) -> Option<&'a Value> {
    let map = parent.as_map()?;
    let prints_as_name = |key: &Value| key.as_str().is_none() && python::str(key) == name;
    map.get(name)
        .or_else(|| map.iter().find_map(|(key, value)| prints_as_name(key).then_some(value)))
}

struct Reader<'a> {
    files: Files,
    read_file: ReadFile<'a>,
    /// The files whose includes are being read.
    ancestors: Vec<PathBuf>,
    /// What is left of [`MAX_TOTAL_BYTES`].
    bytes_left: u64,
    /// What is left of [`MAX_EXPANDED_BYTES`].
    memory_left: usize,
    opened: usize,
}

impl Reader<'_> {
    /// Files merge deeply with each other, but what a file includes replaces its keys whole.
    fn include(&mut self, key: &str, patterns: &Value, from: &Path) -> Map {
        let mut merged = Map::new();
        for path in self.included_paths(key, patterns, from) {
            let real = fs::canonicalize(&path).unwrap_or_else(|_| path.clone());
            if self.ancestors.contains(&real) || self.ancestors.len() > MAX_INCLUDE_DEPTH {
                let message = format!(
                    "including {} makes a loop, or nests deeper than {MAX_INCLUDE_DEPTH} files",
                    path.display()
                );
                self.files.errors.push(self.problem_in(from, key, message));
                continue;
            }

            self.opened += 1;
            if self.opened > MAX_FILES {
                // Only the first file over the limit is reported.
                if self.opened == MAX_FILES + 1 {
                    let message = format!("more than {MAX_FILES} files are included");
                    self.files.errors.push(Problem::at(from, None, message));
                }
                break;
            }

            let mut settings = self.read_settings(&path);
            self.ancestors.push(real);
            let nested = self.include("include", &settings.field("include").clone(), &path);
            self.ancestors.pop();
            settings.extend(nested);

            // A scheduled job is replaced whole, not merged with its namesake.
            if let (Some(Value::Map(jobs)), Value::Map(newer)) =
                (merged.get_mut("schedule"), settings.field("schedule"))
            {
                jobs.extend(newer.clone());
            }
            merged.merge(settings, true);
        }
        merged
    }

    fn included_paths(&mut self, key: &str, patterns: &Value, from: &Path) -> Vec<PathBuf> {
        let patterns = match patterns {
            _ if !patterns.is_truthy() => &[],
            Value::List(patterns) => &patterns[..],
            single => std::slice::from_ref(single),
        };
        let mut paths = Vec::new();
        for pattern in patterns {
            let Some(pattern) = pattern.as_str() else {
                self.files.errors.push(self.problem_in(
                    from,
                    key,
                    format!("`{key}` must be a path or a list of paths"),
                ));
                continue;
            };
            let dir = from.parent().unwrap_or(from);
            let pattern = paths::expand_home(pattern);
            self.files.patterns.push(dir.join(&pattern));
            match paths::expand_glob(dir, &pattern) {
                Ok(found) if found.is_empty() && key == "include" => {
                    self.files.warnings.push(self.problem_in(
                        from,
                        key,
                        format!("no file matches the include `{pattern}`"),
                    ));
                }
                Ok(found) => paths.extend(found),
                Err(cause) => self.files.errors.push(self.problem_in(from, key, cause)),
            }
        }
        paths
    }

    fn problem_in(&self, file: &Path, key: &str, message: String) -> Problem {
        let source = self.files.sources.iter().find(|source| source.path == file);
        Problem::at(file, source.and_then(|source| source.origin(&[key.into()])?.line), message)
    }

    /// Reads one file and records it as a source. A file that fails is recorded as an error, and
    /// gives no settings.
    fn read_settings(&mut self, path: &Path) -> Map {
        if self.memory_left == 0 {
            // The file that used up the memory has been reported already.
            return Map::new();
        }
        match self.parse(path) {
            Ok((settings, lines)) => {
                self.files.sources.push(Source {
                    path: path.into(),
                    settings: settings.clone().into(),
                    lines,
                });
                settings
            }
            Err(problem) => {
                self.files.errors.push(problem);
                Map::new()
            }
        }
    }

    fn parse(&mut self, path: &Path) -> Result<(Map, yaml::Lines), Problem> {
        let bytes = self
            .read_bytes(path)
            .map_err(|error| Problem::at(path, None, format!("cannot read the file: {error}")))?;
        let text = text::decode_file(&bytes)
            .map_err(|error| Problem::at(path, Some(error.line), error.to_string()))?;
        let parsed = yaml::parse_within(&text, &mut self.memory_left)
            .map_err(|error| Problem::at(path, Some(error.line), error.message))?;

        match parsed {
            (Value::Map(settings), lines) => Ok((settings, lines)),
            (empty, lines) if !empty.is_truthy() => Ok((Map::new(), lines)),
            (other, _) => {
                let line = text.lines().position(|line| {
                    !line.trim().is_empty() && !line.trim().starts_with(['#', '%'])
                });
                let message = format!(
                    "the file holds {}, not settings; write `name: value`, with a space after the \
                     colon",
                    other.kind()
                );
                Err(Problem::at(path, line.map(|index| index + 1), message))
            }
        }
    }

    fn read_bytes(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        // Without O_NONBLOCK, opening a named pipe would hang the reload.
        let file =
            OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
        if !file.metadata()?.is_file() {
            // A link to /dev/null is the usual way to switch a drop-in off.
            let is_switched_off = fs::canonicalize(path)? == Path::new("/dev/null");
            return if is_switched_off {
                Ok(Vec::new())
            } else {
                Err(io::Error::other("it is not a regular file"))
            };
        }
        let bytes = (self.read_file)(path, &file, self.bytes_left + 1)?;
        let too_large = || {
            io::Error::other(format!("all the files together exceed {} MiB", MAX_TOTAL_BYTES >> 20))
        };
        self.bytes_left = self.bytes_left.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        Ok(bytes)
    }
}

//! The entries of `ext_pillar`, each in its place in the order.

use saltern_common::{Map, Series, Value, python};
use saltern_config::yaml::SharedDocument;

use super::layer::Layer;
use super::{Compiler, Request};
use crate::FileSource;
use crate::error::{Error, Result, unsupported};
use crate::helpers::{Piece, PieceKind};
use crate::pieces::External;

/// The pillar, on its way through the external pillars.
struct Progress {
    pillar: Layer,
    /// The pillar of the files alone, if Python has yet to be sent it and will need it.
    from_files: Option<Layer>,
    /// Whether nothing has been merged into the pillar of the files. In Salt, the two are then one.
    is_from_files: bool,
    is_in_python: bool,
}

impl Compiler<'_> {
    /// `git` has the trees of each `git` entry.
    pub(super) fn add_external(
        &mut self,
        from_files: Layer,
        git: &[Vec<&dyn FileSource>],
    ) -> Result<Layer> {
        let config = self.renderer.config;
        let is_shown =
            config.saltern.salt_version == Series::V3008 && config.plugins.has("ext_pillar");
        let mut progress = Progress {
            from_files: is_shown.then(|| from_files.clone()),
            is_from_files: self.request.overrides.is_empty(),
            is_in_python: false,
            pillar: self.merged(from_files, self.overrides())?,
        };

        let mut git = git.iter();
        let mut trees_before = 0;
        for (entry, position) in config.ext_pillar.iter().zip(0..) {
            let Some((name, _)) = entry.as_map().and_then(|sources| sources.first()) else {
                continue;
            };
            match python::str(name).as_str() {
                "git" => {
                    let trees = git.next().map_or(&[][..], Vec::as_slice);
                    let data = self.compile_git(trees, trees_before)?;
                    trees_before += trees.len() as u32;
                    self.merge_into(&mut progress, data)?;
                }
                // Only Python can look inside the objects that it holds.
                "gpg" if !self.renderer.is_replaced("pillar", "gpg") && !self.has_stand_ins() => {
                    self.decrypt_all(&mut progress)?;
                }
                name => self.run_in_python(&mut progress, name, position)?,
            }
        }
        Ok(progress.pillar)
    }

    fn merge_into(&self, progress: &mut Progress, data: Layer) -> Result<()> {
        if !data.is_empty() {
            progress.pillar = self.merged(std::mem::take(&mut progress.pillar), data)?;
            progress.is_from_files = false;
            progress.is_in_python = false;
        }
        Ok(())
    }

    fn compile_git(&mut self, trees: &[&dyn FileSource], trees_before: u32) -> Result<Layer> {
        if self.renderer.pieces.has_diverged() {
            return unsupported(
                "git_pillar after a file that has changed `grains`, `pillar` or `opts`",
            );
        }
        let mut merged = Layer::default();
        for (tree, number) in trees.iter().zip(trees_before + 1..) {
            let request = Request {
                saltenv: tree.environments().first().map(|(name, _)| *name),
                pillarenv: self.pillarenv,
                overrides: &Map::new(),
                ..*self.request
            };
            let outer = &self.renderer;
            let mut compiler = Compiler::new(outer.config, outer.salt.settings, *tree, &request)
                .with_helpers(outer.helpers, number);

            let mut part = compiler.render_files()?;
            compiler.add_messages(&mut part);
            if compiler.renderer.pieces.has_diverged() {
                return unsupported("a file in git that changes `grains`, `pillar` or `opts`");
            }
            self.git_has_stand_ins |= compiler.renderer.pieces.has_stand_ins();
            self.failures.append(&mut compiler.failures);
            merged = self.merged(merged, part)?;
        }
        Ok(merged)
    }

    /// Salt's external pillar `gpg` decrypts the pillar in place, and then merges it with itself.
    fn decrypt_all(&mut self, progress: &mut Progress) -> Result<()> {
        let mut document = progress.pillar.to_document(&self.renderer.budget)?;
        self.renderer.check_gpg(document.value.as_map().unwrap_or(&Map::new()))?;
        if let Err(error) = self.renderer.decrypt(&mut document.value, "pillar") {
            self.record_failure(format!("Failed to load ext_pillar gpg: {}", error.cause), error)?;
        }
        progress.pillar = self.layer(document)?;
        if progress.is_from_files && progress.from_files.is_some() {
            progress.from_files = Some(progress.pillar.clone());
        }
        progress.is_from_files = false;
        progress.is_in_python = false;
        Ok(())
    }

    fn run_in_python(&mut self, progress: &mut Progress, name: &str, position: u32) -> Result<()> {
        let budget = &self.renderer.budget;
        let pillar = (!progress.is_in_python).then(|| progress.pillar.to_document(budget));
        let from_files = progress.from_files.take().filter(|_| !progress.is_from_files);
        let from_files = from_files.map(|layer| layer.to_document(budget)).transpose()?;
        let reason = Error::unsupported(format!("the external pillar `{name}`"));
        let piece = Piece { kind: PieceKind::ExtPillar, name: name.into(), reason };
        let External { changed, data, errors, is_missing } =
            self.renderer.pieces.external(piece, position, pillar.transpose()?, from_files)?;
        progress.is_in_python = true;

        if is_missing {
            // Salt would leave the source out, and the minion would run its states without it.
            self.missing.push(format!("The master cannot load the external pillar '{name}'"));
        }
        for message in errors {
            // As with all that a plug-in says, only the first line is for the log.
            self.failures.push(Error::new(message.lines().next().unwrap_or_default()));
            self.messages.push(message);
        }
        if let Some(changed) = changed {
            self.check_nothing_is_removed(progress, &changed.value)?;
            progress.pillar = self.layer(changed)?;
        }
        match data {
            Some(data) if data.value.as_map().is_none() => {
                Err(Error::new(format!("the external pillar `{name}` must return a dict")))
            }
            Some(data) => {
                let data = self.layer(data)?;
                self.merge_into(progress, data)
            }
            None => Ok(()),
        }
    }

    /// In the end, Salt 3008 puts back the top-level keys of the files.
    fn check_nothing_is_removed(&self, progress: &Progress, changed: &Value) -> Result<()> {
        if self.renderer.config.saltern.salt_version == Series::V3006 || progress.is_from_files {
            return Ok(());
        }
        let before = progress.pillar.clone().into_map(&self.renderer.budget)?;
        let is_kept = |key| changed.as_map().is_some_and(|changed| changed.contains_key(key));
        if before.keys().all(is_kept) {
            return Ok(());
        }
        unsupported("an external pillar that removes a key after another has run")
    }

    fn layer(&self, document: SharedDocument) -> Result<Layer> {
        match document.value {
            Value::Map(data) => Ok(Layer::new(self.renderer.config, data, &document.identities)),
            _ => Err(Error::new("an external pillar has returned something that is not a map")),
        }
    }
}

//! What has to be asked of Salt before a configuration can be called valid.

use std::path::Path;
use std::time::Duration;

use saltern_common::ipc::Call;
use saltern_common::{Value, map, python};
use saltern_config::plugins::Plugin;
use saltern_config::{Files, Loaded, Report};

use crate::Host;

const DEADLINE: Duration = Duration::from_secs(60);

/// As [`Loaded::compile`], but first has Salt look up the `sdb://` values.
pub fn compile(mut files: Files, config_dir: &Path) -> Result<Loaded, Report> {
    let references = files.unknown_references();
    if let Some(((setting, _), python)) =
        references.first().zip(files.python()).filter(|_| files.errors.is_empty())
    {
        let mut settings = files.settings.clone();
        settings.take("include");
        let call = Call::new(
            "look_up",
            &map! { "references" => references.iter().map(|(_, reference)| reference).collect::<Value>() },
        );
        let found = Host::new(python, settings, config_dir, &std::env::temp_dir())
            .call(&call, DEADLINE)
            .map_err(|error| {
                files.problem(
                    std::slice::from_ref(setting),
                    format!("`{setting}`: cannot look up its `sdb://` value: {error:#}"),
                )
            })?;
        // One that is not found stays as it was written.
        let or_itself = |(reference, value): (Value, Value)| {
            (reference.clone(), if value.is_nil() { reference } else { value })
        };
        files.looked_up.extend(found.into_map().unwrap_or_default().into_iter().map(or_itself));
    }
    Loaded::compile(files)
}

impl Host {
    /// Starts the process, and loads each plug-in that the settings name.
    pub fn warm(&self, loaded: &Loaded) -> Result<(), Report> {
        let wanted = &loaded.config.plugins.named;
        let problem = |plugin: &Plugin, cause: String| {
            let Plugin { setting, function, .. } = plugin;
            loaded.files.problem(
                &[(*setting).into()],
                format!("`{setting}`: cannot load `{function}`: {cause}"),
            )
        };
        let pairs = wanted.iter().map(|plugin| Value::from_iter([plugin.kind, &plugin.function]));
        let open =
            self.open(&Call::new("load_plugins", &map! { "wanted" => pairs.collect::<Value>() }));
        let mut loading = None;
        let faults = open
            .and_then(|mut open| open.follow(DEADLINE, |index| loading = index.as_int::<usize>()));
        let problems: Vec<_> = match (faults, loading.and_then(|index| wanted.get(index))) {
            (Ok(faults), _) => (faults.into_map().unwrap_or_default().iter())
                .filter_map(|(index, cause)| {
                    Some(problem(wanted.get(index.as_int::<usize>()?)?, python::str(cause)))
                })
                .collect(),
            (Err(error), Some(plugin)) => vec![problem(plugin, format!("{error:#}"))],
            (Err(error), None) => {
                let message = format!("{error:#}; `saltern.python` must be a Python that has Salt");
                vec![loaded.files.problem(&["saltern".into(), "python".into()], message)]
            }
        };
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Report { errors: problems, warnings: Vec::new() })
        }
    }
}

//! The new binary's proof, in a process of its own, that it could take over.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use saltern_host::Host;
use saltern_store::disk::At;

use super::{HandOver, Settings, in_memory};
use crate::premises::private_dir;
use crate::shared::Shared;

const DEADLINE: Duration = Duration::from_secs(150);
const VERDICT: &str = "saltern can take over";

/// Gives the very file that has passed, which nobody can then swap for another.
pub(crate) fn try_binary(shared: &Shared, settings: &Settings) -> Result<File> {
    let path = &shared.binary;
    let (mut binary, mut magic) = (File::open(path).at(path)?, [0; 4]);
    // A script could end without running saltern, and take the master's pid with it.
    ensure!(
        binary.read_exact(&mut magic).is_ok() && magic == *b"\x7fELF",
        "{} is not a binary",
        path.display()
    );

    // Only the standard descriptors are inherited: the child is run from 0, and reads its sample from 1.
    let file = |content: &[u8]| in_memory(content).context("cannot prepare the trial");
    let (sample, mut said) = (file(&HandOver::new(settings.clone()).encode()?)?, file(b"")?);
    let mut trial = Command::new(super::path_of(0));
    trial.arg0("saltern").arg("stand-trial").env_remove("NOTIFY_SOCKET");
    trial.stdin(binary.try_clone()?).stdout(sample).stderr(Stdio::from(said.try_clone()?));
    let (mut trial, began) = (trial.spawn().at(path)?, Instant::now());
    let status = loop {
        match trial.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() > DEADLINE || shared.is_stopping() => trial.kill()?,
            None => {}
        }
        thread::sleep(Duration::from_millis(5));
    };
    let mut text = Vec::new();
    said.rewind().and_then(|()| said.take(4096).read_to_end(&mut text))?;
    match String::from_utf8_lossy(&text).trim() {
        text if status.success() && text.ends_with(VERDICT) => Ok(binary),
        "" => bail!("{} did not pass its trial ({status})", path.display()),
        text => bail!("{} did not pass its trial: {}", path.display(), text.replace("error: ", "")),
    }
}

/// The other side of [`try_binary`]. It changes nothing.
pub fn stand_trial() -> Result<()> {
    let settings =
        HandOver::decode(&fs::read(super::path_of(std::io::stdout().as_raw_fd()))?)?.settings;
    saltern_host::compile(settings.on_disk()?, &settings.config_dir)?;
    let loaded = settings.running()?;
    let config = &loaded.config;
    crate::logging::Outputs::open(config)?;
    tempfile::tempfile_in(private_dir(&config.sock_dir))
        .context("the workers' socket could not be made")?;
    if let Some(host) = Host::of(&loaded, &settings.config_dir, &std::env::temp_dir())
        .filter(|_| Host::is_needed(&loaded))
    {
        // A plug-in that does not load is no worse off under this binary.
        host.survey(&loaded)?;
    }
    eprintln!("{VERDICT}");
    Ok(())
}

//! The new binary's proof, in a process of its own, that it could take over.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use saltern_host::Host;
use saltern_store::disk::At;
use tokio_util::sync::CancellationToken;

use super::exec::{in_memory, path_of};
use super::{hand_over, settings};
use crate::format::v1::Settings;
use crate::sys::dirs::private_dir;
use crate::sys::logging::Outputs;

const DEADLINE: Duration = Duration::from_secs(150);
const MAX_OUTPUT: u64 = 4096;
/// The last words of a binary that has passed.
const PASSED: &str = "saltern can take over";

/// Returns the very file that has passed, which nobody can then swap for another.
pub(crate) fn try_binary(
    path: &Path,
    settings: &Settings,
    stop: &CancellationToken,
) -> Result<File> {
    let mut binary = File::open(path).at(path)?;
    let mut magic = [0; 4];
    // A script could end without running saltern, and take the master's pid with it.
    let is_binary = binary.read_exact(&mut magic).is_ok() && magic == *b"\x7fELF";
    ensure!(is_binary, "{} is not a binary", path.display());

    let memory_file = |content: &[u8]| in_memory(content).context("cannot prepare the trial");
    let sample = memory_file(&hand_over::encode(&hand_over::sample(settings.clone()))?)?;
    let mut output = memory_file(b"")?;
    // Only the standard descriptors are inherited. So the child is run from descriptor 0, and reads
    // its sample from descriptor 1.
    let child = Command::new(path_of(0))
        .arg0("saltern")
        .arg("stand-trial")
        .env_remove("NOTIFY_SOCKET")
        .stdin(binary.try_clone()?)
        .stdout(sample)
        .stderr(output.try_clone()?)
        .spawn()
        .at(path)?;
    let status = wait(child, stop)?;

    let mut text = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT).read_to_end(&mut text)?;
    match String::from_utf8_lossy(&text).trim() {
        text if status.success() && text.ends_with(PASSED) => Ok(binary),
        "" => bail!("{} did not pass its trial ({status})", path.display()),
        text => bail!("{} did not pass its trial: {}", path.display(), text.replace("error: ", "")),
    }
}

fn wait(mut child: Child, stop: &CancellationToken) -> io::Result<ExitStatus> {
    let began = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if began.elapsed() > DEADLINE || stop.is_cancelled() {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// The new binary's side of the trial. It changes nothing.
pub fn stand_trial() -> Result<()> {
    let sample = fs::read(path_of(io::stdout().as_raw_fd()))?;
    let settings = hand_over::decode(&sample)?.settings;
    saltern_host::compile(settings::read_files(&settings)?, &settings.config_dir)?;

    let loaded = settings::in_force(&settings)?;
    Outputs::open(&loaded.config)?;
    tempfile::tempfile_in(private_dir(&loaded.config.sock_dir))
        .context("the workers' socket could not be made")?;
    if Host::is_needed(&loaded)
        && let Some(host) = Host::of(&loaded, &settings.config_dir, &std::env::temp_dir())
    {
        // The host must start, but a plug-in that does not load is no worse off under this binary.
        host.check_plugins(&loaded)?;
    }
    eprintln!("{PASSED}");
    Ok(())
}

//! A new binary under the same pid. It first proves itself in a [`trial`]; then the hub packs a
//! [`hand_over`] and runs it by `exec`; and on its [`arrival`] it can still go back.

mod arrival;
mod hand_over;
mod trial;

use std::env;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::sys::memfd::{MFdFlags, memfd_create};
use saltern_common::{Map, Value};
use tokio::sync::oneshot;

pub(crate) use arrival::Arrival;
pub use hand_over::check_hand_over;
pub(crate) use hand_over::{Carried, HandOver, Pieces, Settings};
pub use trial::stand_trial;

use crate::control::protocol::UpgradeReport;
use crate::hub::Input;
use crate::net::Listeners;
use crate::os::Exec;
use crate::shared::Shared;
use crate::signals::Signals;

/// `PID:DESCRIPTOR:DESCRIPTOR`, of the hand-over and of the old binary. The pid is there because
/// plug-ins inherit the environment.
const HAND_OVER: &str = "SALTERN_HAND_OVER";
/// Why the binary that was tried has given way to the old one.
const FAILURE: &str = "SALTERN_UPGRADE_FAILURE";

/// Nobody, for a signal.
#[derive(Default)]
pub(crate) struct Asker {
    pub(crate) connection: Option<OwnedFd>,
    pub(crate) refusal: Option<oneshot::Sender<UpgradeReport>>,
}

/// What the reloader, which is at rest until this is over, gives the hub.
pub(crate) struct Order {
    pub(crate) binary: File,
    pub(crate) settings: Settings,
    pub(crate) listeners: Listeners,
    pub(crate) asker: Option<OwnedFd>,
    pub(crate) waiting_reloads: crossbeam_channel::Receiver<()>,
    pub(crate) waiting_upgrades: crossbeam_channel::Receiver<Asker>,
    pub(crate) failure: oneshot::Sender<anyhow::Error>,
}

/// Returns only if the old binary serves on.
pub(crate) fn attempt(
    shared: &Shared,
    settings: Settings,
    listeners: &Listeners,
    asker: Asker,
    signals: &Signals,
) {
    let error = match trial::try_binary(shared, &settings) {
        Err(error) => error,
        Ok(binary) => {
            let (failure, failed) = oneshot::channel();
            let order = Order {
                binary,
                settings,
                listeners: listeners.clone(),
                asker: asker.connection,
                waiting_reloads: signals.reload.clone(),
                waiting_upgrades: signals.upgrade.clone(),
                failure,
            };
            let _ = shared.hub.blocking_send(Input::Upgrade(order.into()));
            failed.blocking_recv().unwrap_or_else(|_| anyhow::anyhow!("the master is stopping"))
        }
    };
    let report = report("refused", Some(format!("{error:#}")));
    let (tag, data) = announce(&report);
    let _ = shared.hub.blocking_send(Input::Fire(tag, data));
    asker.refusal.map(|refusal| refusal.send(report));
}

pub(crate) fn report(result: &str, reason: Option<String>) -> UpgradeReport {
    UpgradeReport {
        result: result.into(),
        release: env!("CARGO_PKG_VERSION").into(),
        reason,
        connections: 0,
        pause_ms: 0.0,
    }
}

/// Logs the report, and returns its event.
pub(crate) fn announce(report: &UpgradeReport) -> (String, Map) {
    match &report.reason {
        Some(reason) => log::error!(
            "upgrade {}, and saltern {} serves on: {reason}",
            report.result,
            report.release
        ),
        None => log::info!(
            "upgraded to saltern {}, with {} connections",
            report.release,
            report.connections
        ),
    }
    (
        format!("saltern/upgrade/{}", report.result),
        Value::from_json(&serde_json::json!(report)).into_map().unwrap_or_default(),
    )
}

/// By the name that the master was started under, so that a link which is moved counts.
pub(crate) fn binary_path() -> io::Result<PathBuf> {
    let name = PathBuf::from(env::args_os().next().unwrap_or_default());
    let on_path = || {
        env::split_paths(&env::var_os("PATH")?)
            .map(|dir| dir.join(&name))
            .find(|path| path.is_file())
    };
    let found = if name.components().count() > 1 { Some(name.clone()) } else { on_path() };
    found.map_or_else(env::current_exe, std::path::absolute)
}

fn in_memory(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"saltern-hand-over", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content).map(|()| file)
}

fn path_of(descriptor: RawFd) -> String {
    format!("/proc/self/fd/{descriptor}")
}

/// This command line again, with `binary` as the program.
fn exec(
    binary: RawFd,
    [hand_over, old_binary]: [RawFd; 2],
    mut descriptors: Vec<RawFd>,
    failure: Option<&str>,
) -> io::Result<Exec> {
    let text = |text: OsString| CString::new(text.into_vec());
    let own = [
        (HAND_OVER, Some(format!("{}:{hand_over}:{old_binary}", std::process::id()))),
        (FAILURE, failure.map(|cause| cause.replace('\0', " "))),
    ];
    let inherited = env::vars_os().filter(|(name, _)| name != HAND_OVER && name != FAILURE);
    let variables = inherited
        .chain(own.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))));
    let environment = variables
        .map(|(name, value)| text([name, value].join("=".as_ref())))
        .collect::<Result<_, _>>()?;
    descriptors.extend([hand_over, old_binary]);
    Ok(Exec::new(
        CString::new(path_of(binary))?,
        env::args_os().map(text).collect::<Result<_, _>>()?,
        environment,
        descriptors,
    ))
}

/// Returns only if it failed.
pub(crate) fn depart(binary: &File, old_binary: &File, hand_over: &HandOver) -> io::Error {
    let attempt = || {
        let packed = in_memory(&hand_over.encode().map_err(io::Error::other)?)?;
        let exec = exec(
            binary.as_raw_fd(),
            [packed.as_raw_fd(), old_binary.as_raw_fd()],
            hand_over.descriptors().collect(),
            None,
        )?;
        log::logger().flush();
        Ok(exec.run())
    };
    attempt().unwrap_or_else(|error| error)
}

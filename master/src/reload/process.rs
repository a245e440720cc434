//! The settings that belong to the master's process, and take effect as a generation is committed.

use saltern_config::Config;
use saltern_store::disk;

use crate::events::sockets;
use crate::sys::setup;

/// None of this is worth rejecting a reload for, so a failure is only logged.
pub(super) fn adjust(before: &Config, after: &Config) {
    setup::raise_descriptor_limit(after);
    if let Err(error) = sockets::update_mode(after) {
        log::warn!("{error}");
    }
    if let Err(error) = move_pid_file(before, after) {
        log::warn!("{error}");
    }
}

fn move_pid_file(before: &Config, after: &Config) -> disk::Result<()> {
    if after.pidfile != before.pidfile {
        setup::write_pid_file(&after.pidfile)?;
        disk::remove(&before.pidfile)?;
    }
    Ok(())
}

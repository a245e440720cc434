//! Asks a process of its own which minions a change of the settings touches.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use saltern_common::impact::{Impact, ImpactQuery};
use saltern_common::ipc;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::processes::own_binary;

const DEADLINE: Duration = Duration::from_secs(300);

/// This must run on the main thread, because the process dies with the thread that spawned it.
pub(crate) async fn assess(query: &ImpactQuery) -> Result<Impact> {
    let mut child = own_binary()
        .args(["impact", &std::process::id().to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let exchange = async {
        child.stdin.take().context("no pipe")?.write_all(&ipc::encode(query)).await?;
        anyhow::Ok(child.wait_with_output().await?)
    };
    let output = timeout(DEADLINE, exchange).await.context("it takes too long")??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", output.status, complaint.trim());
    Ok(ipc::decode(&output.stdout)?)
}

//! Asks a helper process whom a reload touches, and has those minions refresh their pillar.

use std::cell::RefCell;
use std::process::Stdio;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use saltern_common::impact::{Impact, Question};
use saltern_common::{Value, ipc};
use saltern_config::diff::Change;
use saltern_config::settings;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::hub::Input;
use crate::shared::Shared;

const DEADLINE: Duration = Duration::from_secs(300);
/// So many generations are compared at once when reloads come faster than they are assessed.
const MAX_BEFORE: usize = 8;
/// Reloads often come in runs, and a minion need only refresh after the last.
const SETTLING: Duration = Duration::from_millis(500);
const NAMES_OF_PILLAR_SETTINGS: [&str; 10] = [
    "pillar",
    "nodegroups",
    "renderer",
    "jinja",
    "saltenv",
    "state_top",
    "env_order",
    "file_ignore",
    "file_roots",
    "interface",
];

/// A key that is not ours counts too, because a template can read it from `opts`.
pub(crate) fn may_touch_minions(changes: &[Change]) -> bool {
    let counts = |name: &str| {
        settings::declaration(name).is_none()
            || name.ends_with("_port")
            || NAMES_OF_PILLAR_SETTINGS.iter().any(|part| name.contains(part))
    };
    // These decide who compiles a pillar, and by the rules of which series.
    let is_of_salt = |path: &str| matches!(path, "saltern.python" | "saltern.salt_version");
    changes.iter().any(|change| counts(&change.setting) || is_of_salt(&change.path))
}

/// Must run on the main thread: the helper dies with the thread that spawned it.
pub(crate) async fn assess(question: &Question) -> Result<Impact> {
    let mut helper = Command::new("/proc/self/exe");
    helper
        .arg0("saltern")
        .args(["impact", &std::process::id().to_string()])
        .env_remove("NOTIFY_SOCKET");
    let mut helper = helper
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let answer = async {
        helper.stdin.take().context("no pipe")?.write_all(&ipc::encode(question)).await?;
        anyhow::Ok(helper.wait_with_output().await?)
    };
    let answer = timeout(DEADLINE, answer).await.context("it takes too long")??;
    ensure!(
        answer.status.success(),
        "{}: {}",
        answer.status,
        String::from_utf8_lossy(&answer.stderr).trim()
    );
    Ok(ipc::decode(&answer.stdout)?)
}

#[derive(Default)]
pub(crate) struct Refresher {
    /// The settings that minions may still have their pillar from.
    before: RefCell<Vec<Bytes>>,
    /// Those that the refresh which is under way began with.
    in_hand: RefCell<Vec<Bytes>>,
    stirred: Notify,
}

impl Refresher {
    pub(crate) fn spawn(shared: &Arc<Shared>) -> Rc<Self> {
        let (refresher, shared) = (Rc::<Self>::default(), Arc::clone(shared));
        let own = Rc::clone(&refresher);
        spawn_local(async move {
            while !shared.is_stopping() {
                own.stirred.notified().await;
                sleep(SETTLING).await;
                own.refresh(&shared).await.unwrap_or_else(|error| {
                    log::error!("no pillar was refreshed after the reload: {error:#}")
                });
                own.in_hand.take();
            }
        });
        refresher
    }

    pub(crate) fn outstanding(&self) -> Vec<Bytes> {
        [self.in_hand.borrow().clone(), self.before.borrow().clone()].concat()
    }

    pub(crate) fn outdate(&self, settings: Bytes) {
        let mut before = self.before.borrow_mut();
        // The oldest stays: it is the one that most minions have.
        if before.len() == MAX_BEFORE {
            before.remove(1);
        }
        before.push(settings);
        self.stirred.notify_one();
    }

    async fn refresh(&self, shared: &Shared) -> Result<()> {
        let question = Question {
            before: self.before.take(),
            after: shared.running().snapshot.settings.clone(),
        };
        self.in_hand.replace(question.before.clone());
        if question.before.is_empty() {
            return Ok(());
        }
        let impact = assess(&question).await?;
        let mut waiting: Vec<_> = impact.pillar.into_keys().chain(impact.python).collect();
        log::info!("the reload changed the pillar of {} minions", waiting.len());
        while !waiting.is_empty() && shared.running().config().saltern.refresh_pillar {
            let count =
                waiting.len().min(shared.running().config().saltern.refreshes_per_second.count());
            let minions = waiting.drain(..count).map(|id| Value::from(&id)).collect();
            shared
                .hub
                .send(Input::Publish {
                    kind: "list",
                    target: minions,
                    function: "saltutil.refresh_pillar",
                })
                .await?;
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use saltern_config::{diff, yaml};

    use super::*;

    #[test]
    fn of_salterns_own_settings_only_the_choice_of_salt_may_change_a_pillar() {
        let touches = |setting: &str| {
            let [old, new] = ["saltern: {}", &format!("saltern: {{{setting}}}")]
                .map(|text| yaml::parse(text).unwrap().into_map().unwrap());
            may_touch_minions(&diff::changes(&old, &new))
        };
        assert!(touches("python: /opt/salt/bin/python3"));
        assert!(touches("salt_version: 3006"));
        assert!(!touches("python_runs: 2"));
    }
}

//! Has the workers find out which minions a change of the settings touches, a slice at a time.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use saltern_common::impact::{Impact, ImpactQuery};
use saltern_common::{MinionId, Value, ipc, map};
use saltern_protocol::Progress;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::WorkerClient;
use crate::sys::turns;

const DEADLINE: Duration = Duration::from_secs(3600);
/// A worker is offered this many minions at once, and hands back those that it has no time for.
const SLICE: usize = 200;

struct Assessment {
    workers: WorkerClient,
    /// A worker compiles the settings once for all slices with this number.
    number: u64,
    query: Vec<u8>,
    /// The minions that no worker has at present.
    waiting: RefCell<Vec<MinionId>>,
    impact: RefCell<Impact>,
    progress: Rc<Cell<Progress>>,
}

/// Keeps `parallel` workers busy, and `progress` up to date. Dropping the future ends the work.
pub(crate) async fn assess(
    workers: &WorkerClient,
    parallel: usize,
    query: &ImpactQuery,
    progress: Rc<Cell<Progress>>,
) -> Result<Impact> {
    let ids = workers.select("glob", "*".into()).await?;
    let total = ids.len();
    progress.set(Progress { done: 0, total });
    let assessment = Rc::new(Assessment {
        workers: workers.clone(),
        number: RandomState::new().hash_one(()),
        query: ipc::encode(query).into(),
        waiting: ids.into(),
        impact: RefCell::default(),
        progress,
    });

    let mut tasks = JoinSet::new();
    for _ in 0..parallel {
        tasks.spawn_local(Rc::clone(&assessment).work(total.div_ceil(parallel).min(SLICE)));
    }
    let all = async {
        while let Some(ended) = tasks.join_next().await {
            ended??;
        }
        anyhow::Ok(())
    };
    timeout(DEADLINE, all).await.context("it takes more than an hour")??;

    let impact = assessment.impact.take();
    Ok(turns::aside_if_large(total, move || sorted(impact)).await)
}

impl Assessment {
    async fn work(self: Rc<Self>, slice_size: usize) -> Result<()> {
        loop {
            let mut slice = turns::take_last(&mut self.waiting.borrow_mut(), slice_size);
            if slice.is_empty() {
                return Ok(());
            }
            let request = map! {
                "cmd" => "impact",
                "number" => self.number,
                "minions" => slice.iter().collect::<Value>(),
                "query" => self.query.clone(),
            };
            let answer = self.workers.ask(&request).await?;
            let count: usize = answer.field("count").as_int().unwrap_or(0);
            ensure!((1..=slice.len()).contains(&count), "a worker's answer covers no minion");

            let impact = ipc::decode(answer.field("impact").as_bytes().unwrap_or_default())?;
            self.impact.borrow_mut().merge(impact);
            self.waiting.borrow_mut().extend(slice.drain(count..));
            self.progress.update(|before| Progress { done: before.done + count, ..before });
        }
    }
}

/// Slices end in any order.
fn sorted(mut impact: Impact) -> Impact {
    for membership in impact.nodegroups.values_mut() {
        membership.joined.sort();
        membership.left.sort();
    }
    impact.unknown.sort();
    impact.python.sort();
    impact
}

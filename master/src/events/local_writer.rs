//! The program at the other end of a connection to the bus.

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use saltern_store::Person;

/// A plug-in's process is never further below the master than this.
const MAX_DEPTH: usize = 8;

#[derive(Clone)]
pub(crate) struct LocalWriter(Shared<LocalBoxFuture<'static, Option<Person>>>);

impl LocalWriter {
    /// This looks at the process at once, because a command may exit as soon as it has written.
    pub(super) fn look_at(uid: u32, pid: i32) -> Self {
        let look = move || (!is_below_master(pid)).then(|| Person::behind(uid, Some(pid)));
        let looked = tokio::task::spawn_blocking(look);
        Self(looked.map(|person| person.ok().flatten()).boxed_local().shared())
    }

    /// Returns `None` for a plug-in, behind which there is only whoever started the master.
    pub(crate) async fn person(self) -> Option<Person> {
        self.0.await
    }
}

fn is_below_master(pid: i32) -> bool {
    let ancestry = std::iter::successors(Some(pid), |pid| Person::parent_of(*pid));
    ancestry.take(MAX_DEPTH).any(|pid| u32::try_from(pid) == Ok(std::process::id()))
}

//! Lists the members, each with what the index knows of it.

use std::collections::BTreeMap;
use std::time::Duration;

use saltern_common::{MinionId, glob};
use saltern_protocol::{MemberReport, MemberReports, MemberStatus, Presence, Selection};
use tokio::time::timeout;

use super::handlers::{Handlers, Result};
use crate::index::unexplained;
use crate::shared::CommandError;
use crate::sys::turns;

/// A disk that hangs must not hide who is up.
const INDEX_PATIENCE: Duration = Duration::from_secs(3);

impl Handlers {
    /// An empty list of `statuses` stands for all of them.
    pub(super) async fn list_members(
        &self,
        selection: Selection,
        statuses: Vec<Presence>,
    ) -> Result<MemberReports> {
        let all = self.members.list(&selection).await?;
        let lists_others = statuses.is_empty();
        let sort = move || {
            let totals = count_statuses(&all);
            let is_listed =
                |it: &MemberStatus| statuses.is_empty() || statuses.contains(&it.status);
            let listed: Vec<_> = all.into_iter().filter(is_listed).collect();
            (totals, listed.clone(), listed)
        };
        let (totals, listed, spare) = turns::aside(sort).await;

        let is_wanted = move |id: &MinionId| lists_others && names(&selection, id);
        let explained = timeout(INDEX_PATIENCE, self.index.explain(listed, is_wanted)).await;
        let finish = move || {
            let mut reports =
                explained.ok().and_then(Result::ok).unwrap_or_else(|| MemberReports {
                    members: spare.into_iter().map(unexplained).collect(),
                    unaccepted: Vec::new(),
                    totals: BTreeMap::new(),
                });
            reports.totals.extend(totals);
            reports
        };
        Ok(turns::aside(finish).await)
    }

    pub(super) async fn show_member(&self, id: &str) -> Result<MemberReport> {
        let unknown = || {
            CommandError::NotFound(format!(
                "no minion has offered a key as {id}; see whether salt-minion runs there, under \
                 that id, and can reach the master"
            ))
        };
        let id = MinionId::parse(id).map_err(|_| unknown())?;
        let report = self.index.explain_one(self.members.describe(&id)).await?;
        if report.key == "none" && report.cause.is_none() {
            return Err(unknown());
        }
        Ok(report)
    }
}

fn count_statuses(members: &[MemberStatus]) -> [(String, usize); Presence::ALL.len()] {
    let count = |status| members.iter().filter(|member| member.status == status).count();
    Presence::ALL.map(|status| (status.name().into(), count(status)))
}

/// A minion that is no member has no grains, so only a target of ids can name it.
fn names(selection: &Selection, id: &MinionId) -> bool {
    match selection.kind.as_str() {
        "glob" => glob::matches(&selection.target, id.as_str()),
        "list" => selection.target.split(',').any(|name| name == id.as_str()),
        _ => false,
    }
}

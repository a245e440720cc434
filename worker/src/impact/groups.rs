//! Which nodegroups a minion joins or leaves.

use std::collections::BTreeSet;

use saltern_common::MinionId;
use saltern_common::impact::Impact;
use saltern_common::target::{MinionView, ParseOptions, Target};
use saltern_config::Config;

/// The nodegroups whose members may differ.
pub(super) struct Nodegroups(Vec<Nodegroup>);

/// A nodegroup has no target where it is missing or broken.
struct Nodegroup {
    name: String,
    before: Option<Target>,
    after: Option<Target>,
}

impl Nodegroups {
    /// Returns the nodegroups that are written differently, and those that go by pillar.
    pub(super) fn that_may_change(before: &Config, after: &Config) -> Self {
        let sides = [&before.nodegroups, &after.nodegroups];
        let names: BTreeSet<_> = sides.iter().flat_map(|groups| groups.names()).collect();
        let matches_pillar = |word: &String| word.starts_with(['I', 'J']) && word.contains('@');
        let mut changeable = Vec::new();
        for name in names {
            let [old, new] = sides.map(|groups| groups.expand("nodegroup", &name.into()).ok());
            if old != new || new.iter().flatten().any(matches_pillar) {
                let [before, after] = sides.map(|groups| {
                    Target::parse("nodegroup", &name.into(), ParseOptions::new(groups)).ok()
                });
                changeable.push(Nodegroup { name: name.into(), before, after });
            }
        }
        Self(changeable)
    }

    /// Adds to `impact` the nodegroups that the minion joins or leaves.
    pub(super) fn compare<View: MinionView>(
        &self,
        id: &MinionId,
        old: &View,
        new: &View,
        impact: &mut Impact,
    ) {
        for group in &self.0 {
            let was_in = group.before.as_ref().is_some_and(|target| target.matches(old));
            let is_in = group.after.as_ref().is_some_and(|target| target.matches(new));
            if was_in == is_in {
                continue;
            }
            let membership = impact.nodegroups.entry(group.name.clone()).or_default();
            if is_in {
                membership.joined.push(id.clone());
            } else {
                membership.left.push(id.clone());
            }
        }
    }
}

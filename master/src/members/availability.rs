//! Whether a member can be spared.

use saltern_common::MinionId;

/// The most members that a reason names.
const MAX_NAMED: usize = 5;

/// A nodegroup of `saltern.availability`.
pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) min_alive: usize,
    /// The ids are sorted.
    pub(crate) members: Vec<MinionId>,
}

/// Returns why `id` must stay, if it must. A member that is down already can always be spared.
pub(crate) fn objection(
    groups: &[Group],
    id: &MinionId,
    is_up: impl Fn(&MinionId) -> bool,
) -> Option<String> {
    if !is_up(id) {
        return None;
    }
    for group in groups.iter().filter(|group| group.members.binary_search(id).is_ok()) {
        let others = group.members.iter().filter(|other| *other != id);
        let staying = others.clone().filter(|other| is_up(other)).count();
        if staying >= group.min_alive {
            continue;
        }
        let Group { name, min_alive, .. } = group;
        let mut reason = format!("{name} must keep {min_alive} alive, and would have {staying}");
        let down = others.filter(|other| !is_up(other)).take(MAX_NAMED);
        let down: Vec<_> = down.map(MinionId::as_str).collect();
        if !down.is_empty() {
            reason += &format!(" (down or away: {})", down.join(", "));
        }
        return Some(reason);
    }
    None
}

//! Whether a member can be spared.

use saltern_common::MinionId;

pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) min_alive: usize,
    /// Sorted.
    pub(crate) members: Vec<MinionId>,
}

/// Why `id` must stay, if it must. One that is down already costs nothing more.
pub(crate) fn objection(
    groups: &[Group],
    id: &MinionId,
    is_up: impl Fn(&MinionId) -> bool,
) -> Option<String> {
    groups.iter().filter(|group| is_up(id) && group.members.binary_search(id).is_ok()).find_map(
        |group| {
            let others = group.members.iter().filter(|other| *other != id);
            let staying = others.clone().filter(|other| is_up(other)).count();
            (staying < group.min_alive).then(|| {
                let down: Vec<_> =
                    others.filter(|other| !is_up(other)).take(5).map(MinionId::as_str).collect();
                let away = if down.is_empty() {
                    String::new()
                } else {
                    format!(" (down or away: {})", down.join(", "))
                };
                format!(
                    "{} must keep {} alive, and would have {staying}{away}",
                    group.name, group.min_alive
                )
            })
        },
    )
}

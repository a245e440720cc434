//! What only `saltern check` fails on, in a configuration that a master can start with.

use crate::acl::flaws;
use crate::git::{ASKED_FOR, Remote};
use crate::{Loaded, Report};

/// Reports, for `check`, the entries that do not have Salt's effect. They are among the warnings of
/// `loaded` too.
pub fn access_lists(loaded: &Loaded) -> Report {
    Report { warnings: Vec::new(), ..flaws(&loaded.files, &loaded.config.nodegroups) }
}

/// Reports, for `check`, the remotes that saltern serves but with which salt-master and Salt's
/// runners would fail.
pub fn git_remotes(loaded: &Loaded) -> Report {
    let remotes = loaded.config.git.pillar.iter().flatten();
    let refused = remotes.filter(|remote| remote.has_own_base && remote.branch != ASKED_FOR);
    let problem = |remote: &Remote| {
        let message = format!(
            "`ext_pillar`: Salt cannot load git_pillar, because the remote for `{}` has a `base`, \
             which needs the branch `{ASKED_FOR}`; use `env` to name its environment",
            remote.branch
        );
        loaded.files.problem(&["ext_pillar".into()], message)
    };
    Report { errors: refused.map(problem).collect(), warnings: Vec::new() }
}
